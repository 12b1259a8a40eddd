//! Performs one call to one provider: admission, request, streaming and accounting. Redirects are not followed, so an
//! API key is never sent to another origin.

use std::{sync::Arc, time::Duration};

use http::{
    Response, StatusCode,
    header::{CONTENT_LENGTH, RETRY_AFTER},
};
use http_body_util::{BodyExt, Full, Limited};
use sentinel_core::{
    model::{METERING_COUNTED_VALUE, METERING_HEADER, ModelCallUsage, TokenEstimate},
    refusal::RefusalCode,
    secrets,
};
use sentinel_net::{
    transport::{BoxBody, format_root_cause},
    upstream::{
        OutboundRequest, SendTracker, UpstreamBody, UpstreamError, UpstreamRequestKind, fetch::NoopInformationalSink,
    },
};
use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde_json::Value;
use tokio::time::{error::Elapsed, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    LlmClient, LlmError, LlmEvent, LlmRequest, LlmResponse,
    connector::get_proxy_from_env,
    provider::ConfiguredProvider,
    request_builder,
    response_parser::{LlmResponseParser, extract_error_message},
};

/// The time limit for the response head and between body chunks. A model may reason for minutes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ERROR_BYTES: usize = 64 * 1024;
const MAX_CAUSE_CHARS: usize = 400;
const BUDGET_EXCEEDED_CODES: [RefusalCode; 3] =
    [RefusalCode::ModelBudgetExceeded, RefusalCode::AgentModelBudgetExceeded, RefusalCode::RunModelBudgetExceeded];

/// A failure of one provider, after which another provider may still succeed.
pub(crate) struct ProviderFailure {
    /// The failure, phrased to follow the provider's name.
    pub(crate) cause: String,
    /// The minimum delay before a retry, or `None` if a retry would fail again.
    pub(crate) retry_after: Option<Duration>,
}

enum LlmCallError {
    Provider(ProviderFailure),
    Fatal(LlmError),
}

/// The state of a call. It outlives the call's future, so that a cancelled call can still be accounted for.
#[derive(Default)]
struct LlmCallProgress {
    send_tracker: SendTracker,
    /// Whether the request failed or got an error status, neither of which is billed.
    is_rejected: bool,
    /// Whether a sentinel proxy records the cost of this call, so that the client must not record it again.
    is_metered_by_proxy: bool,
    parser: LlmResponseParser,
}

impl LlmClient<'_> {
    /// Calls `provider` once. The outer error ends the request, and the inner one allows a fallback.
    pub(super) async fn call_provider(
        &self,
        provider: &ConfiguredProvider,
        request: LlmRequest<'_>,
        cancellation: &CancellationToken,
        on_event: &mut dyn FnMut(LlmEvent),
    ) -> Result<Result<LlmResponse, ProviderFailure>, LlmError> {
        let model = provider.model(request.effort);
        match self.accounting.check_budget(model).map_err(LlmError::Accounting)? {
            Some(refusal) if BUDGET_EXCEEDED_CODES.contains(&refusal.code) => {
                return Err(LlmError::BudgetExhausted(refusal.message));
            }
            Some(refusal) => {
                return Ok(Err(ProviderFailure { cause: format!("was not called: {refusal}"), retry_after: None }));
            }
            None => on_event(LlmEvent::CallStarted { provider: provider.name(), model }),
        }

        let body = request_builder::build_request_body(provider, request).to_string();
        let mut progress = LlmCallProgress::default();
        let prompt_bytes = body.len() as u64;
        let call_timeout = request.timeout.unwrap_or(Duration::MAX);
        let exchange = timeout(call_timeout, self.send_and_read_response(provider, body, &mut progress, on_event));
        let result = match cancellation.run_until_cancelled(exchange).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => {
                Err(build_permanent_error(format!("did not finish within {} ms", call_timeout.as_millis())))
            }
            None => Err(LlmCallError::Fatal(LlmError::Cancelled)),
        };

        let LlmCallProgress { send_tracker, is_rejected, is_metered_by_proxy, parser } = progress;
        let LlmResponseParser { text, reported_usage, reasoning_bytes, .. } = parser;
        if send_tracker.has_started_writing() && !is_rejected {
            let estimate = TokenEstimate::from_byte_counts(prompt_bytes, (text.len() + reasoning_bytes) as u64);
            let usage =
                ModelCallUsage { reported_usage, requested_model: model.clone(), estimate, is_metered_by_proxy };
            on_event(LlmEvent::Cost(&self.accounting.record_usage(usage).map_err(LlmError::Accounting)?));
        }

        match result {
            Ok(truncation_reason) => {
                Ok(Ok(LlmResponse { text, truncation_reason, provider: provider.name().into(), model: model.clone() }))
            }
            Err(LlmCallError::Fatal(error)) => Err(error),
            Err(LlmCallError::Provider(failure)) => {
                Ok(Err(ProviderFailure { cause: self.sanitize_error_message(&failure.cause), ..failure }))
            }
        }
    }

    /// Sends `body` and streams the response into `progress`. Returns the truncation reason, if there is one.
    async fn send_and_read_response(
        &self,
        provider: &ConfiguredProvider,
        body: String,
        progress: &mut LlmCallProgress,
        on_event: &mut dyn FnMut(LlmEvent),
    ) -> Result<Option<String>, LlmCallError> {
        // Until the response shows otherwise, assume that any proxy is sentinel's, which also meters abandoned calls.
        progress.is_metered_by_proxy = matches!(get_proxy_from_env(&provider.url.origin), Ok(Some(_)));

        let response = timeout(IDLE_TIMEOUT, self.send_request(provider, body, &progress.send_tracker))
            .await
            .map_err(to_timeout_error)?;
        let response = response.inspect_err(|_| progress.is_rejected = true)?;
        if !response.status().is_success() {
            progress.is_rejected = true;
            return Err(timeout(IDLE_TIMEOUT, classify_error_response(response)).await.map_err(to_timeout_error)?);
        }

        // Compare the value, because a gateway that echoes the request's headers has metered nothing.
        progress.is_metered_by_proxy =
            response.headers().get(METERING_HEADER).is_some_and(|value| value == METERING_COUNTED_VALUE);
        progress.parser = LlmResponseParser::new(response.headers());
        read_response_body(response.into_body(), &mut progress.parser, on_event).await
    }

    async fn send_request(
        &self,
        provider: &ConfiguredProvider,
        body: String,
        send_tracker: &SendTracker,
    ) -> Result<Response<UpstreamBody>, LlmCallError> {
        let to_permanent_error =
            |cause: &dyn std::fmt::Display| build_permanent_error(format!("cannot be called: {cause}"));
        let origin = &provider.url.origin;
        let head = request_builder::build_request_head(provider);
        let head = head.header(CONTENT_LENGTH, body.len()).header(METERING_HEADER, "ask").body(());
        let outbound = OutboundRequest {
            head: &head.map_err(|error| to_permanent_error(&error))?.into_parts().0,
            authority: &origin.authority().parse().map_err(|error| to_permanent_error(&error))?,
            kind: UpstreamRequestKind::Standard,
            send_tracker,
            is_idempotent: false,
            informational_sink: Arc::new(NoopInformationalSink),
        };

        let pool = self.connector.create_pool(origin).map_err(|cause| to_permanent_error(&cause))?;
        let response = pool.send_request(outbound, Some(BoxBody::new(Full::from(body).map_err(Into::into)))).await;
        response.map_err(|failure| match failure {
            UpstreamError::Tls(_) | UpstreamError::Refused(_) | UpstreamError::ConnectTimeout(_) => {
                to_permanent_error(&failure)
            }
            _ => build_transient_error(format!("is unreachable: {failure}")),
        })
    }

    /// Masks, truncates and escapes `cause`. Some servers echo the API key that they reject.
    fn sanitize_error_message(&self, cause: &str) -> String {
        let masked =
            secrets::mask_secrets(cause, &self.secret_keys().map(|(_, key)| key.to_owned()).collect::<Vec<_>>());
        escape_unprintable(truncate_chars(masked.trim_end_matches('.'), MAX_CAUSE_CHARS))
    }
}

/// Feeds `body` to `parser` until the response is finished, and returns the truncation reason, if there is one.
async fn read_response_body(
    mut body: UpstreamBody,
    parser: &mut LlmResponseParser,
    on_event: &mut dyn FnMut(LlmEvent),
) -> Result<Option<String>, LlmCallError> {
    while !parser.is_finished() {
        let frame = timeout(IDLE_TIMEOUT, body.frame()).await.map_err(to_timeout_error)?;
        let frame = frame.transpose().map_err(|error| {
            build_transient_error(format!("sent an incomplete reply ({})", format_root_cause(&*error)))
        })?;

        let previous_length = parser.text.len();
        parser.feed(frame.as_ref().map(|frame| frame.data_ref().map_or(&[][..], |bytes| bytes)));
        if parser.text.len() > previous_length {
            on_event(LlmEvent::TextDelta(&parser.text[previous_length..]));
        }
        if frame.is_none() {
            break;
        }
    }
    parser.check_completion().map_err(build_transient_error)
}

fn to_timeout_error(_: Elapsed) -> LlmCallError {
    build_permanent_error(format!("sent no data for {} seconds", IDLE_TIMEOUT.as_secs()))
}

/// Converts an HTTP error `response` into a fatal budget error, a transient failure or a permanent failure.
async fn classify_error_response(response: Response<UpstreamBody>) -> LlmCallError {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_ERROR_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let error: Value = serde_json::from_slice(&body).unwrap_or_default();
    let message =
        extract_error_message(&error).unwrap_or(head.status.canonical_reason().unwrap_or("no reason is given"));
    if head.headers.contains_key("sentinel-decision")
        && BUDGET_EXCEEDED_CODES.iter().any(|code| error["code"] == code.as_str())
    {
        return LlmCallError::Fatal(LlmError::BudgetExhausted(escape_unprintable(truncate_chars(
            message,
            MAX_CAUSE_CHARS,
        ))));
    }

    let is_transient = head.status.is_server_error()
        || matches!(head.status, StatusCode::REQUEST_TIMEOUT | StatusCode::CONFLICT | StatusCode::TOO_MANY_REQUESTS);
    let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
    let retry_after = is_transient.then(|| Duration::from_secs(seconds.unwrap_or(0)));
    LlmCallError::Provider(ProviderFailure {
        cause: format!("answered {}: {message}", head.status.as_u16()),
        retry_after,
    })
}

fn build_transient_error(cause: String) -> LlmCallError {
    LlmCallError::Provider(ProviderFailure { cause, retry_after: Some(Duration::ZERO) })
}

fn build_permanent_error(cause: String) -> LlmCallError {
    LlmCallError::Provider(ProviderFailure { cause, retry_after: None })
}
