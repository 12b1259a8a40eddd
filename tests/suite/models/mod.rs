//! Tests of model calls: metering, budgets and reports.

mod budgets;
mod reports;
mod streaming;

use http::Response;
use serde_json::{Value, json};

use crate::support::{
    binary::TestHome,
    encodings::TestBodyEncoding,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    wait_until,
    x402::TestResponse,
};

/// Prices the model `m` so that a call answered by [`build_chat_reply`] costs 0.10 USD.
const PRICE_POLICY: &str = "models.prices.m = { input = 50, output = 500 }\n";
const CHAT_ENDPOINT: &str = "a.test/v1/chat/completions";

fn build_chat_request(model: &str) -> Value {
    json!({ "messages": [{ "role": "user", "content": "PRIVATE prompt" }], "model": model })
}

fn build_chat_reply(model: &Value) -> Value {
    let usage = json!({ "prompt_tokens": 1000, "completion_tokens": 100 });
    json!({ "model": model, "choices": [{ "message": { "content": "PRIVATE answer" } }], "usage": usage })
}

/// Starts a provider that answers a chat request as the requested model, and any other request with `{}`.
async fn start_provider(protocol: OriginProtocol) -> MockOrigin {
    MockOrigin::start_with_handler(protocol, |request| {
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let reply = if body.get("messages").is_some() { build_chat_reply(&body["model"]) } else { json!({}) };
        Response::new(build_full_body(reply.to_string()))
    })
    .await
}

/// Sends a chat request for `model`, and returns the outcome code.
async fn call_model(client: &reqwest::Client, url: &str, model: &str) -> String {
    TestResponse::fetch(client.post(url).json(&build_chat_request(model))).await.outcome_code()
}

/// Waits until `call_count` calls are recorded, asserts that there are no more, and returns the output of `stats`.
#[track_caller]
fn wait_for_call_count(home: &TestHome, call_count: usize) -> Value {
    let stats = wait_until("the calls are recorded", || {
        let stats = home.run_json(&["stats"]);
        (stats["total"]["calls"].as_u64() >= Some(call_count as u64)).then_some(stats)
    });
    assert_eq!(stats["total"]["calls"], call_count, "{stats}");
    stats
}

/// Returns the `fields` of each of `rows`, joined with spaces.
fn format_rows(rows: &Value, fields: &[&str]) -> Vec<String> {
    let format_fields =
        |row: &Value| fields.iter().map(|field| row[field].to_string().replace('"', "")).collect::<Vec<_>>();
    rows.as_array().unwrap().iter().map(|row| format_fields(row).join(" ")).collect()
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    TestBodyEncoding::Gzip(0).encode(bytes)
}
