//! Filtering of x402 offers before they reach the agent.

use http::Response;
use serde_json::{Value, json};

use crate::support::{
    binary::TestHome,
    encodings::TestBodyEncoding,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

/// Starts a seller with one offer for each label in the query: a price in cents, `barter` (an unsupported scheme) or
/// `forever` (a validity of ten years).
async fn start_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        let build_labelled_offer = |label: &str| match label {
            "barter" => set_json_pointer(build_offer(1), "/scheme", "barter"),
            "forever" => set_json_pointer(build_offer(1), "/maxTimeoutSeconds", 315_360_000),
            cents => build_offer_cents(cents.parse().unwrap()),
        };
        build_402_response(&request.uri().query().unwrap().split(',').map(build_labelled_offer).collect::<Vec<_>>())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_allowed_offers_or_requests_approval_for_cheapest() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let fetch_challenge = async |offers: &str| send_get(&client, &seller.url(&format!("a.test/?{offers}"))).await;
    assert_eq!(
        fetch_challenge("50,2,barter,10,forever,1").await.offers(),
        [build_offer_cents(2), build_offer_cents(1)]
    );
    assert_eq!(fetch_challenge("barter,50").await.outcome_code(), "per_request_exceeded");
    assert_eq!(fetch_challenge("barter").await.outcome_code(), "payment_unsupported");
    assert_eq!(fetch_challenge("forever").await.outcome_code(), "validity_too_long");

    let refusal = fetch_challenge("50,20,forever,10").await;
    let id = refusal.approval_id();
    let expected = json!({
        "error": "sentinel_refused",
        "decision": "approval_required",
        "code": "unknown_trial_exceeded",
        "message": "0.10 USD to a.test is above the 0.02 USD trial limit for unknown hosts.",
        "hint": format!("Ask the owner to approve request {id}, then retry."),
        "approval_id": id,
    });
    assert_eq!(refusal.status, 403);
    assert_eq!(refusal.parse_json(), expected);
    assert_eq!(refusal.headers["sentinel-decision"], "approval_required");

    // Offer filtering does not consume the approval.
    home.run_as_admin(&["approve", &id]);
    for _ in 0..2 {
        assert_eq!(fetch_challenge("50,20,10").await.offers(), [build_offer_cents(10)]);
    }
    assert_eq!(home.get_daily_spend(), "0.00");
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_challenge_in_response_to_payment() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let response = send_payment(&proxy.build_client(), &seller.url("a.test/?50,1"), &sign_payment_cents(1)).await;
    assert_eq!(response.offers(), [build_offer_cents(1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_compressed_challenge_and_forwards_oversized_one() {
    let challenge = build_challenge(&[build_offer_cents(50), build_offer_cents(1)]);
    let oversized_body = set_json_pointer(challenge.clone(), "/padding", "x".repeat(2 << 20)).to_string();
    let response_body = oversized_body.clone();
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, move |request| {
        let response = Response::builder().status(402);
        if request.uri().path() == "/huge" {
            return response.body(build_full_body(response_body.clone())).unwrap();
        }
        let compressed = TestBodyEncoding::Gzip(0).encode(challenge.to_string().as_bytes());
        response.header("content-encoding", "gzip").body(build_full_body(compressed)).unwrap()
    })
    .await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let response = send_get(&proxy.build_client(), &seller.url("a.test/")).await;
    assert_eq!(response.parse_json(), build_challenge(&[build_offer_cents(1)]));
    assert_eq!(response.headers.get("content-encoding"), None);
    assert!(send_get(&proxy.build_client(), &seller.url("a.test/huge")).await.body == oversized_body);
}

#[test]
fn refusal_hints_name_no_command_or_setting() {
    for code in sentinel_core::refusal::RefusalCode::ALL {
        let hint = code.with_message("").format_hint();
        assert!(!hint.contains("sentinel"), "{hint}");
        assert!(!hint.contains(['`', '_']), "{hint}");
        assert_eq!(serde_json::to_value(code).unwrap(), Value::from(code.as_str()));
    }
}
