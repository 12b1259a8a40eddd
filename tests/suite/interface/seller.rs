//! The upstream server of the proxy scenarios.

use http::Response;
use serde_json::json;

use crate::support::{
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::{
        ATOMIC_UNITS_PER_CENT, build_402_response, build_challenge, build_offer, build_receipt_response,
        has_payment_header,
    },
};

/// Starts a seller that charges the atomic amount in `?price=`, or one cent by default. The request path selects a
/// failure mode or the model API.
pub(crate) async fn start_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        let price = request.uri().query().and_then(|query| query.strip_prefix("price=")?.parse().ok());
        match request.uri().path() {
            "/v1/chat/completions" => {
                let usage = json!({ "prompt_tokens": 900, "completion_tokens": 100 });
                build_response(200, &json!({ "model": "gpt-4o", "choices": [], "usage": usage }).to_string())
                    .map(build_full_body)
            }
            "/unavailable/a" => build_response(503, "{}").map(build_full_body),
            "/unreadable" => build_response(402, "{}").map(build_full_body),
            "/mismatch" => build_402_response(&[build_offer(ATOMIC_UNITS_PER_CENT)])
                .map(|_| build_full_body(build_challenge(&[build_offer(2 * ATOMIC_UNITS_PER_CENT)]).to_string())),
            "/undelivered" if has_payment_header(request) => build_response(500, "{}").map(build_full_body),
            _ if has_payment_header(request) => build_receipt_response(200, true, "goods"),
            _ => build_402_response(&[build_offer(price.unwrap_or(ATOMIC_UNITS_PER_CENT))]),
        }
    })
    .await
}

pub(crate) fn build_response(status: u16, json_body: &str) -> Response<String> {
    Response::builder().status(status).header("content-type", "application/json").body(json_body.into()).unwrap()
}
