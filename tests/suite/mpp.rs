//! Filtering of MPP (Machine Payments Protocol) challenges before they reach the agent.

use base64::prelude::*;
use http::{HeaderMap, HeaderValue};
use sentinel_core::{
    asset::AssetRegistry,
    payment::{challenge::Challenge, http_auth::AuthChallenges, receipt::SettlementReceipt},
};
use serde_json::json;

use crate::support::{
    SeededRng,
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol},
    x402::*,
};

/// Returns the `WWW-Authenticate` challenge that `label` names. A number selects an EVM charge of that many cents.
///
/// `pull` and `either` are Tempo charges that allow only pull mode or any mode. `foreign` is a Tempo charge with
/// another chain's token, `split` has an empty split, and `hash` also accepts a transaction hash as its credential.
fn format_challenge(label: &str) -> String {
    let tempo_token = "0x20c0000000000000000000000000000000000000";
    let (method, currency, details) = match label {
        "bearer" => return r#"Bearer realm="a, \"Payment b\"""#.into(),
        "l402" => return r#"L402 macaroon="m", invoice="lnbc1""#.into(),
        "X-Pay" | "Payment-Authorization" => return format!(r#"{}, header="{label}""#, format_challenge("1")),
        "pull" => ("tempo", json!(tempo_token), json!({ "chainId": 42431, "supportedModes": ["pull"] })),
        "either" => ("tempo", json!(tempo_token), json!({ "chainId": 42431 })),
        "foreign" => ("tempo", build_offer(1)["asset"].clone(), json!({ "chainId": 84532 })),
        "split" => {
            ("tempo", json!(tempo_token), json!({ "chainId": 42431, "supportedModes": ["pull"], "splits": [{}] }))
        }
        "hash" => (
            "evm",
            build_offer(1)["asset"].clone(),
            json!({ "chainId": 84532, "credentialTypes": ["authorization", "hash"] }),
        ),
        _ => {
            ("evm", build_offer(1)["asset"].clone(), json!({ "chainId": 84532, "credentialTypes": ["authorization"] }))
        }
    };
    let amount = (label.parse().unwrap_or(1) * ATOMIC_UNITS_PER_CENT).to_string();
    let recipient = &build_offer(1)["payTo"];
    let request = json!({ "amount": amount, "currency": currency, "recipient": recipient, "methodDetails": details });
    let request = BASE64_URL_SAFE_NO_PAD.encode(request.to_string());
    format!(r#"Payment id="{label}",  description="a, \"b\"", method={method}, intent="charge", request="{request}""#)
}

fn build_headers(name: &'static str, value: &[u8]) -> HeaderMap {
    HeaderMap::from_iter([(name.parse().unwrap(), HeaderValue::from_bytes(value).unwrap())])
}

/// Starts a seller that reads the price in cents of its x402 offer from the path, and the labels of its other
/// challenges from the query.
async fn start_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http1, |request| {
        let cents: u64 = request.uri().path()[1..].parse().unwrap();
        let mut response = build_402_response(&[build_offer_cents(cents)]);
        let line = request.uri().query().unwrap().split(',').map(format_challenge).collect::<Vec<_>>().join(", ");
        response.headers_mut().append("www-authenticate", line.parse().unwrap());
        response
    })
    .await
}

/// Asserts that `response` is a 402 with exactly the challenges in `labels`, and with an x402 challenge if `has_x402`.
#[track_caller]
fn assert_challenges(response: &TestResponse, has_x402: bool, labels: &[&str]) {
    let lines: Vec<_> =
        response.headers.get_all("www-authenticate").iter().map(|line| line.to_str().unwrap()).collect();
    let expected: Vec<_> = labels.iter().map(|label| format_challenge(label)).collect();
    assert_eq!(response.status, 402);
    assert_eq!(response.headers.contains_key("payment-required"), has_x402);
    assert_eq!(lines.join(", "), expected.join(", "));
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_only_meterable_and_permitted_challenges() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let fetch_challenges = async |offers: &str| send_get(&client, &seller.url(&format!("a.test/{offers}"))).await;
    assert_challenges(&fetch_challenges("1?2,pull").await, true, &["2", "pull"]);
    let response = fetch_challenges("1?50,either,foreign,bearer,2,l402,hash,split").await;
    assert_challenges(&response, true, &["either", "bearer", "2"]);
    assert_challenges(&fetch_challenges("1?X-Pay,Payment-Authorization").await, true, &["Payment-Authorization"]);
    assert_challenges(&fetch_challenges("50?1").await, false, &["1"]);
    assert_challenges(&fetch_challenges("1?50").await, true, &[]);
    assert_eq!(fetch_challenges("50?foreign,50").await.outcome_code(), "per_request_exceeded");

    let refusal = fetch_challenges("20?10").await;
    assert!(refusal.parse_json()["message"].as_str().unwrap().starts_with("0.10 USD"), "{refusal:?}");

    home.run_as_admin(&["approve", &refusal.approval_id()]);
    assert_challenges(&fetch_challenges("20?10").await, false, &["10"]);

    // The response to a payment is never replaced with a refusal, but its unpriced offers are still removed.
    let response = send_payment(&client, &seller.url("a.test/50?foreign,l402,50"), &sign_payment_cents(1)).await;
    assert_challenges(&response, true, &["50"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn monitor_mode_forwards_every_challenge() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("mode = 'monitor'");
    let proxy = home.start_proxy();
    let response = send_get(&proxy.build_client(), &seller.url("a.test/50?foreign,l402")).await;
    assert_challenges(&response, true, &["foreign", "l402"]);
}

#[test]
fn rejects_ambiguous_challenge() {
    let cheap = format_challenge("1");
    let expensive = format_challenge("50");
    let request = &expensive[expensive.find("request").unwrap()..];
    for line in
        [format!("{cheap}, {request}"), format!("{cheap}, REQUEST{}", &request[7..]), format!("{cheap} {request}")]
    {
        let offers = AuthChallenges::from_headers(&build_headers("www-authenticate", line.as_bytes()))
            .list_offers(&AssetRegistry::default());
        assert!(matches!(offers[..], [Err(_)]), "{line}");
    }
}

#[test]
fn filtering_corrupted_challenge_leaves_only_retained_offers() {
    let mut rng = SeededRng(402);
    let assets = AssetRegistry::default();
    let line = ["1", "bearer", "foreign", "l402", "pull"].map(format_challenge).join(", ");
    let x402 = build_challenge(&[
        build_offer_cents(1),
        set_json_pointer(build_offer(1), "/scheme", "barter"),
        build_offer_cents(2),
    ])
    .to_string();

    for _ in 0..2000 {
        let mut headers = build_headers("www-authenticate", &rng.mutate_bytes(line.as_bytes()));
        let challenges = AuthChallenges::from_headers(&headers);
        let mut offers = challenges.list_offers(&assets);
        challenges.retain_offers(&mut headers, &offers.iter().map(Result::is_ok).collect::<Vec<_>>());
        offers.retain(Result::is_ok);
        assert_eq!(AuthChallenges::from_headers(&headers).list_offers(&assets), offers, "{headers:?}");

        let Some(challenge) = Challenge::from_json(&rng.mutate_bytes(x402.as_bytes())) else { continue };
        let mut offers = challenge.list_offers(&assets);
        let filtered = Challenge::from_json(&challenge.to_json(&offers.iter().map(Result::is_ok).collect::<Vec<_>>()));
        offers.retain(Result::is_ok);
        assert_eq!(filtered.map_or(Vec::new(), |filtered| filtered.list_offers(&assets)), offers);
    }
}

#[test]
fn corrupted_receipt_yields_only_alphanumeric_transaction_ids() {
    let json =
        json!({ "success": true, "status": "success", "transaction": "0xabc", "reference": "0xabc" }).to_string();
    let mut rng = SeededRng(402);
    let mut transaction_ids = Vec::new();
    for _ in 0..2000 {
        let corrupted = rng.mutate_bytes(json.as_bytes());
        let receipts = [SettlementReceipt::from_x402(&corrupted), SettlementReceipt::from_mpp(&corrupted)];
        transaction_ids.extend(receipts.into_iter().filter_map(|receipt| receipt?.transaction_id));
    }

    assert!(transaction_ids.len() > 1000);
    assert!(transaction_ids.concat().bytes().all(|byte| byte.is_ascii_alphanumeric()));
}
