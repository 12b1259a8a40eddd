//! Sentinel's client for language models. It streams responses, falls back to the next provider on failure, and admits
//! and records every call through [`ModelAccounting`].

mod accounting;
mod call;
mod connector;
mod provider;
mod request_builder;
mod response_parser;

use std::time::{Duration, Instant};

use sentinel_core::{
    model::{EffortLevel, MeteredCall, ModelName, ModelProvider},
    policy::SecretString,
};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

pub use self::{
    accounting::ModelAccounting,
    connector::ProviderConnector,
    provider::{ProviderPreference, find_provider},
};
use self::{call::ProviderFailure, provider::ConfiguredProvider};

/// The maximum number of calls to each provider for one response.
const MAX_ATTEMPTS_PER_PROVIDER: u32 = 3;
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A provider whose `Retry-After` exceeds this is not retried.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// Shorter API keys are placeholders for local servers, and may occur in any text.
const MIN_KEY_BYTES: usize = 12;

/// The reason why the client produced no complete response.
#[derive(Debug, thiserror::Error)]
pub enum LlmError {
    /// No provider is configured. Holds the names of the API key variables.
    #[error("no model provider is set up; set one of {0}, or for a local server OPENAI_BASE_URL")]
    NoProvider(String),
    /// A provider or the client's runtime is misconfigured.
    #[error("{0}")]
    Setup(String),
    /// A model budget is used up.
    #[error("{0}")]
    BudgetExhausted(String),
    /// Every provider failed. Holds the last error of each.
    #[error("no provider answered: {0}")]
    AllProvidersFailed(String),
    /// The response was truncated for this reason.
    #[error("the reply was truncated, since {0}")]
    Truncated(String),
    /// The call was cancelled.
    #[error("the reply was stopped")]
    Cancelled,
    /// The ledger could not admit or record the call.
    #[error("model spend cannot be recorded")]
    Accounting(#[source] sentinel_net::transport::BoxError),
}

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LlmMessage {
    /// The author of the message.
    pub role: MessageRole,
    /// The text of the message.
    pub content: String,
}

/// The author of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MessageRole {
    /// The user, or sentinel.
    User,
    /// The model.
    Assistant,
}

/// A provider-independent request. Its JSON form is part of the response cache key.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct LlmRequest<'a> {
    #[serde(rename = "system")]
    pub(crate) system_prompt: &'a str,
    pub(crate) messages: &'a [LlmMessage],
    pub(crate) effort: EffortLevel,
    pub(crate) max_output_tokens: Option<u64>,
    /// The time limit of each call, from its start to its last byte.
    pub(crate) timeout: Option<Duration>,
    /// Whether to ask the provider to cache the prompt, because the conversation may continue.
    #[serde(rename = "goes_on")]
    pub(crate) use_prompt_cache: bool,
}

/// A model's response.
#[derive(Clone, Debug)]
pub struct LlmResponse {
    /// The text, without any reasoning.
    pub text: String,
    /// The reason why the response ended before the model finished, if it did.
    pub truncation_reason: Option<String>,
    /// The provider that responded.
    pub provider: String,
    /// The model that was requested.
    pub model: ModelName,
}

/// Progress while a response is requested.
pub enum LlmEvent<'a> {
    /// A call was admitted and is about to be sent.
    CallStarted {
        /// The provider being called.
        provider: &'a str,
        /// The requested model.
        model: &'a ModelName,
    },
    /// More response text arrived.
    TextDelta(&'a str),
    /// A call was priced. This is also sent for a call that failed or was cancelled midway.
    Cost(&'a MeteredCall),
    /// A call failed and another follows. The text received so far must be discarded.
    CallFailed {
        /// The provider that failed.
        provider: &'a str,
        /// The failure, phrased to follow the provider's name.
        cause: &'a str,
        /// The provider that is tried next.
        next_provider: &'a str,
    },
}

/// A blocking client for the configured model providers.
pub struct LlmClient<'a> {
    /// The providers in the order in which they are tried. Never empty.
    providers: Vec<ConfiguredProvider>,
    /// The API key of every known provider, with the name of its environment variable.
    api_keys: Vec<(String, SecretString)>,
    connector: ProviderConnector,
    accounting: Box<dyn ModelAccounting + 'a>,
}

impl<'a> LlmClient<'a> {
    /// Selects from `known_providers` those that the environment configures, ordered by `preference`. Fails with
    /// [`LlmError::NoProvider`] if there are none.
    pub fn new(
        known_providers: &[ModelProvider],
        preference: ProviderPreference,
        connector: ProviderConnector,
        accounting: impl ModelAccounting + 'a,
    ) -> Result<Self, LlmError> {
        let providers =
            provider::select_providers(known_providers, preference, &connector, |name| std::env::var(name).ok())?;
        let read_key = |name: &String| Some((name.clone(), SecretString::new(std::env::var(name).ok()?.trim())));
        let api_keys = known_providers.iter().filter_map(|provider| read_key(provider.key_env.as_ref()?)).collect();
        Ok(Self { providers, api_keys, connector, accounting: Box::new(accounting) })
    }

    /// Sends a single `prompt` and blocks until the response is complete. A truncated response is an error.
    pub fn complete_prompt(
        &mut self,
        system_prompt: &str,
        prompt: &str,
        effort: EffortLevel,
    ) -> Result<String, LlmError> {
        let messages = &[LlmMessage { role: MessageRole::User, content: prompt.into() }];
        let request = LlmRequest {
            system_prompt,
            messages,
            effort,
            max_output_tokens: None,
            timeout: None,
            use_prompt_cache: false,
        };
        let response = self.stream_response(request, &CancellationToken::new(), &mut |_| {})?;
        match response.truncation_reason {
            Some(reason) => Err(LlmError::Truncated(reason)),
            None => Ok(response.text),
        }
    }

    /// Sends `request` and blocks until it finishes or `cancellation` fires, reporting progress to `on_event`.
    pub(crate) fn stream_response(
        &mut self,
        request: LlmRequest,
        cancellation: &CancellationToken,
        on_event: &mut dyn FnMut(LlmEvent),
    ) -> Result<LlmResponse, LlmError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| LlmError::Setup(error.to_string()))?;
        let response = runtime.block_on(self.call_with_fallback(request, cancellation, on_event));
        // Close the connections without waiting for an abandoned DNS lookup.
        runtime.shutdown_background();
        response
    }

    /// Returns the name, base URL and model at `effort` of each provider, in order of preference.
    pub fn list_providers(&self, effort: EffortLevel) -> impl Iterator<Item = (&str, &str, &ModelName)> {
        self.providers.iter().map(move |provider| (provider.name(), provider.base_url(), provider.model(effort)))
    }

    /// Returns the variable name and value of each API key.
    pub(crate) fn api_keys(&self) -> impl Iterator<Item = (&str, &str)> {
        self.api_keys.iter().map(|(name, key)| (name.as_str(), key.expose()))
    }

    /// Returns the [`api_keys`](Self::api_keys) that have at least [`MIN_KEY_BYTES`].
    pub(crate) fn secret_keys(&self) -> impl Iterator<Item = (&str, &str)> {
        self.api_keys().filter(|(_, key)| key.len() >= MIN_KEY_BYTES)
    }

    /// Tries each provider in turn, and retries those whose failure is transient after a delay.
    async fn call_with_fallback(
        &mut self,
        request: LlmRequest<'_>,
        cancellation: &CancellationToken,
        on_event: &mut dyn FnMut(LlmEvent),
    ) -> Result<LlmResponse, LlmError> {
        // A provider whose circuit breaker is open is tried last, since that is better than failing.
        let mut candidates: Vec<_> = (0..self.providers.len()).collect();
        candidates.sort_by_cached_key(|index| !self.providers[*index].circuit_breaker.allow_request(Instant::now()));
        let mut causes = vec![String::new(); candidates.len()];
        for attempt in 1..=MAX_ATTEMPTS_PER_PROVIDER {
            let mut delay = INITIAL_RETRY_DELAY * attempt;
            let mut retry_candidates = Vec::new();
            for (position, &index) in candidates.iter().enumerate() {
                let result = self.call_provider(&self.providers[index], request, cancellation, on_event).await?;
                let provider = &mut self.providers[index];
                let ProviderFailure { cause, retry_after } = match result {
                    Ok(response) => {
                        provider.circuit_breaker.record_success();
                        return Ok(response);
                    }
                    Err(failure) => failure,
                };
                provider.circuit_breaker.record_failure(false, Instant::now());
                if let Some(retry_delay) = retry_after
                    && retry_delay <= MAX_RETRY_DELAY
                    && attempt < MAX_ATTEMPTS_PER_PROVIDER
                {
                    delay = delay.max(retry_delay);
                    retry_candidates.push(index);
                }
                let provider = self.providers[index].name();
                if let Some(&next) = candidates.get(position + 1).or(retry_candidates.first()) {
                    on_event(LlmEvent::CallFailed {
                        provider,
                        cause: &cause,
                        next_provider: self.providers[next].name(),
                    });
                }
                causes[index] = format!("{provider} {cause}");
            }
            if retry_candidates.is_empty() {
                break;
            }
            candidates = retry_candidates;
            cancellation.run_until_cancelled(tokio::time::sleep(delay)).await.ok_or(LlmError::Cancelled)?;
        }
        Err(LlmError::AllProvidersFailed(causes.join("; ")))
    }
}
