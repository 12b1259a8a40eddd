//! A mock model provider that returns queued responses in the format of the API that is called.

use std::{
    collections::VecDeque,
    process::Command,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Response;
use http_body_util::StreamBody;
use hyper::body::Frame;
use sentinel_net::transport::BoxBody;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::origin::{MockOrigin, OriginProtocol, build_full_body};

/// One provider name for each supported API.
pub(crate) const PROVIDER_NAMES: [&str; 2] = ["anthropic", "openai"];
/// The usage that every response reports: 600 uncached input tokens, 300 cached input tokens and 100 output tokens.
pub(crate) const TOKENS_PER_CALL: u64 = 1000;

/// A response for a [`MockLlmProvider`] to stream.
#[derive(Clone)]
pub(crate) enum MockLlmResponse {
    /// The text, followed by a normal stop.
    Complete(String),
    /// The text, followed by a stop at the token limit.
    LengthLimited(String),
    /// The text, after which the stream ends without a stop reason.
    Interrupted(String),
    /// The text, after which the stream stays open but sends no more data.
    Stalled(String),
    /// An HTTP status with an error message.
    HttpError(u16, String),
}

/// Returns a complete response with `text`.
pub(crate) fn build_text_response(text: impl Into<String>) -> MockLlmResponse {
    MockLlmResponse::Complete(text.into())
}

/// Formats a `FILE_ACTION` block that applies `operation` to `path`. An empty `content` is omitted.
pub(crate) fn format_action_block(operation: &str, path: &str, content: &str) -> String {
    let content = if content.is_empty() { String::new() } else { format!("CONTENT:\n{content}\n") };
    format!("[FILE_ACTION: {path}]\nOPERATION: {operation}\nDESCRIPTION: as asked\n{content}[/FILE_ACTION]\n")
}

/// A server for the Anthropic and OpenAI APIs. It has its own runtime, so synchronous tests can use it.
pub(crate) struct MockLlmProvider {
    pub origin: MockOrigin,
    queued_responses: Arc<Mutex<VecDeque<MockLlmResponse>>>,
    _runtime: Runtime,
}

impl MockLlmProvider {
    pub(crate) fn start(protocol: OriginProtocol) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let queued_responses = Arc::<Mutex<VecDeque<MockLlmResponse>>>::default();
        let queue = queued_responses.clone();
        let origin = runtime.block_on(MockOrigin::start_with_handler(protocol, move |request| {
            let response = queue
                .lock()
                .unwrap()
                .pop_front()
                .unwrap_or(MockLlmResponse::HttpError(400, "The script has ended".into()));
            let body: Value = serde_json::from_slice(request.body()).unwrap();
            build_response(response, request.uri().path().ends_with("/v1/messages"), &body["model"])
        }));
        Self { origin, queued_responses, _runtime: runtime }
    }

    /// Appends `responses` to the queue. A request that finds the queue empty receives HTTP 400.
    pub(crate) fn enqueue_responses(&self, responses: impl IntoIterator<Item = MockLlmResponse>) {
        self.queued_responses.lock().unwrap().extend(responses);
    }

    /// Returns the environment variables that configure this server, reached as `host`, as `provider`.
    pub(crate) fn build_env_vars(&self, provider: &str, host: &str) -> [(String, String); 2] {
        let prefix = provider.to_uppercase();
        let path = if provider == "anthropic" { "" } else { "v1" };
        [
            (prefix.clone() + "_BASE_URL", self.origin.url(&format!("{host}/{path}"))),
            (prefix + "_API_KEY", format_fake_api_key(provider)),
        ]
    }

    /// Returns policy lines that resolve the real providers' host names to this server.
    pub(crate) fn build_host_overrides(&self) -> String {
        let hosts = ["api.anthropic.com", "api.openai.com", "api.deepseek.com"];
        hosts.map(|host| format!("network.hosts.'{host}' = '{}'\n", self.origin.address)).concat()
    }

    /// Returns the JSON body of each request so far.
    pub(crate) fn received_requests(&self) -> Vec<Value> {
        self.origin.received_requests().iter().map(|request| serde_json::from_slice(request.body()).unwrap()).collect()
    }

    /// Returns the content of the last message in the request at `request_index`.
    #[track_caller]
    pub(crate) fn get_last_message(&self, request_index: usize) -> String {
        self.received_requests()[request_index]["messages"].as_array().unwrap().last().unwrap()["content"]
            .as_str()
            .unwrap()
            .into()
    }
}

pub(crate) fn format_fake_api_key(provider: &str) -> String {
    format!("throwaway-for-{provider}")
}

/// Removes the developer's provider and proxy variables from `command`.
pub(crate) fn remove_provider_env_vars(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        let uppercase_name = name.to_string_lossy().to_uppercase();
        if ["_API_KEY", "_BASE_URL", "_PROXY"].iter().any(|suffix| uppercase_name.ends_with(suffix)) {
            command.env_remove(name);
        }
    }
    command
}

fn build_response(response: MockLlmResponse, is_anthropic: bool, model: &Value) -> Response<BoxBody> {
    let (text, stop_reasons) = match &response {
        MockLlmResponse::Complete(text) => (text, Some(("end_turn", "stop"))),
        MockLlmResponse::LengthLimited(text) => (text, Some(("max_tokens", "length"))),
        MockLlmResponse::Interrupted(text) | MockLlmResponse::Stalled(text) => (text, None),
        MockLlmResponse::HttpError(status, message) => {
            let error = json!({ "type": "error", "error": { "type": "api_error", "message": message } });
            return Response::builder()
                .status(*status)
                .header("location", "/moved")
                .body(build_full_body(error.to_string()))
                .unwrap();
        }
    };
    let fragments: Vec<_> = text.chars().collect::<Vec<_>>().chunks(7).map(String::from_iter).collect();
    let events = if is_anthropic {
        build_anthropic_events(&fragments, stop_reasons.map(|(anthropic_reason, _)| anthropic_reason), model)
    } else {
        build_openai_events(&fragments, stop_reasons.map(|(_, openai_reason)| openai_reason), model)
    };
    let frames = stream::iter(events).map(|event| Ok(Frame::data(Bytes::from(event))));
    let body = frames.chain(stream::pending().take(matches!(response, MockLlmResponse::Stalled(_)).into()));
    Response::builder().header("content-type", "text/event-stream").body(BoxBody::new(StreamBody::new(body))).unwrap()
}

fn build_anthropic_events(fragments: &[String], stop_reason: Option<&str>, model: &Value) -> Vec<String> {
    let usage = json!({ "input_tokens": 600, "cache_read_input_tokens": 300, "output_tokens": 1 });
    let message = json!({
        "id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": [], "stop_reason": null,
        "usage": usage,
    });
    let start = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
    ];
    let format_delta =
        |text| json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": text } });
    let end = stop_reason.map(|reason| {
        [
            json!({ "type": "content_block_stop", "index": 0 }),
            json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": { "output_tokens": 100 } }),
            json!({ "type": "message_stop" }),
        ]
    });
    let events = start.into_iter().chain(fragments.iter().map(format_delta)).chain(end.into_iter().flatten());
    events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).collect()
}

fn build_openai_events(fragments: &[String], stop_reason: Option<&str>, model: &Value) -> Vec<String> {
    let format_chunk = |choices, usage| {
        let chunk = json!({
            "id": "c1", "object": "chat.completion.chunk", "created": 1, "model": model, "choices": choices,
            "usage": usage,
        });
        chunk.to_string()
    };
    let format_choice = |delta, stop_reason| {
        format_chunk(json!([{ "index": 0, "delta": delta, "finish_reason": stop_reason }]), Value::Null)
    };
    let usage = json!({
        "prompt_tokens": 900, "completion_tokens": 100, "total_tokens": TOKENS_PER_CALL,
        "prompt_tokens_details": { "cached_tokens": 300 },
    });
    let start = format_choice(json!({ "role": "assistant" }), None);
    let end =
        stop_reason.map(|_| [format_choice(json!({}), stop_reason), format_chunk(json!([]), usage), "[DONE]".into()]);
    let deltas = fragments.iter().map(|text| format_choice(json!({ "content": text }), None));
    [start].into_iter().chain(deltas).chain(end.into_iter().flatten()).map(|data| format!("data: {data}\n\n")).collect()
}
