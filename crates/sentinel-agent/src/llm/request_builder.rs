//! Builds requests for the Anthropic and OpenAI APIs.

use http::{
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
    request::Builder,
};
use sentinel_core::model::ModelApi;
use serde_json::{Value, json};

use super::{LlmRequest, provider::ConfiguredProvider};

const ANTHROPIC_HOST: &str = "api.anthropic.com";
/// The API version of the SDK against whose types the requests and streams are tested.
const ANTHROPIC_VERSION: &str = "2026-10-21";
/// Anthropic's API requires `max_tokens`. The other providers apply their own default.
const ANTHROPIC_DEFAULT_MAX_TOKENS: u64 = 32_000;

pub(crate) fn build_request_head(provider: &ConfiguredProvider) -> Builder {
    let mut head = http::Request::post(provider.url.path_and_query.expose())
        .header(USER_AGENT, "sentinel")
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "text/event-stream, application/json");
    let is_anthropic = provider.api() == ModelApi::Anthropic;
    if is_anthropic {
        head = head.header("anthropic-version", ANTHROPIC_VERSION);
    }
    let Some(key) = provider.api_key() else { return head };
    // Both official SDKs send a bearer token. Some Anthropic-compatible servers read only `x-api-key`.
    if is_anthropic && provider.url.origin.host().to_string() != ANTHROPIC_HOST {
        head = head.header("x-api-key", key);
    }
    head.header(AUTHORIZATION, format!("Bearer {key}"))
}

pub(crate) fn build_request_body(provider: &ConfiguredProvider, request: LlmRequest) -> Value {
    let mut body = json!({ "model": provider.model(request.effort), "stream": true });
    let mut messages: Vec<_> = request.messages.iter().map(|message| json!(message)).collect();
    if provider.api() == ModelApi::Anthropic {
        body["max_tokens"] = request.max_output_tokens.unwrap_or(ANTHROPIC_DEFAULT_MAX_TOKENS).into();
        body["system"] = request.system_prompt.into();
        if request.use_prompt_cache {
            body["cache_control"] = json!({ "type": "ephemeral" });
        }
    } else {
        body["stream_options"] = json!({ "include_usage": true });
        messages.insert(0, json!({ "role": "system", "content": request.system_prompt }));
        if let Some(limit) = request.max_output_tokens {
            // OpenAI's reasoning models reject `max_tokens`, and many other servers ignore `max_completion_tokens`.
            let is_openai = provider.name() == "openai" && !provider.url.origin.host().is_localhost();
            body[if is_openai { "max_completion_tokens" } else { "max_tokens" }] = limit.into();
        }
    }
    body["messages"] = messages.into();
    body
}
