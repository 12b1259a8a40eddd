//! Regression tests for defects that users of other x402 tools have reported.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use http::Response;
use serde_json::{Value, json};

use crate::support::{
    binary::{ProxyProcess, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

const OTHER_PAYEE: &str = "0x2222222222222222222222222222222222222222";

fn start_proxy_and_client(rules: &str) -> (TestHome, ProxyProcess, reqwest::Client) {
    let home = TestHome::with_policy(rules);
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    (home, proxy, client)
}

/// Starts a seller that charges one cent and answers each payment with `build_paid_response`.
async fn start_seller(build_paid_response: fn() -> Response<sentinel_net::transport::BoxBody>) -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http1, move |request| {
        if has_payment_header(request) { build_paid_response() } else { build_402_response(&[build_offer_cents(1)]) }
    })
    .await
}

fn get_state_and_delivery(payment: &Value) -> [&Value; 2] {
    [&payment["state"], &payment["delivery"]]
}

#[tokio::test(flavor = "multi_thread")]
async fn failed_settlement_stays_counted() {
    let seller = start_seller(|| {
        Response::builder().status(402).body(build_full_body(r#"{"error":"Settlement failed"}"#)).unwrap()
    })
    .await;
    let (home, _proxy, client) = start_proxy_and_client("");

    let response = fetch_with_payment(&client, &seller.url("s.test/a")).await;
    assert_eq!(response.status, 402);
    assert_eq!(response.parse_json(), json!({ "error": "Settlement failed" }));
    assert_eq!(get_state_and_delivery(&home.wait_for_payments()[0]), ["unknown", "undelivered"]);
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn records_charged_500_as_settled_and_undelivered() {
    let seller = start_seller(|| build_receipt_response(500, true, "handler failed")).await;
    let (home, _proxy, client) = start_proxy_and_client("");

    let response = fetch_with_payment(&client, &seller.url("s.test/a")).await;
    assert_eq!(response.status, 500);
    assert_eq!(response.body, "handler failed");

    let payment = &home.wait_for_payments()[0];
    assert_eq!(get_state_and_delivery(payment), ["settled", "undelivered"]);
    assert_eq!(payment["transaction"], "0xabc");
    assert_eq!(payment["status"], 500);
}

#[tokio::test(flavor = "multi_thread")]
async fn records_charged_400_as_settled_and_delivered() {
    let seller = start_seller(|| build_receipt_response(400, true, r#"{"error":"no such city"}"#)).await;
    let (home, _proxy, client) = start_proxy_and_client("");
    let response = fetch_with_payment(&client, &seller.url("s.test/a")).await;
    assert_eq!(response.status, 400);
    assert_eq!(response.parse_json(), json!({ "error": "no such city" }));
    assert_eq!(get_state_and_delivery(&home.wait_for_payments()[0]), ["settled", "delivered"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn failed_calls_consume_budget() {
    let seller = start_seller(|| build_receipt_response(500, true, "")).await;
    let (_home, _proxy, client) = start_proxy_and_client("payments.max_daily = 0.05");

    for number in 1..=20 {
        let outcome = send_payment_cents(&client, &seller.url(&format!("s.test/{number}")), 1).await;
        assert_eq!(outcome, if number <= 5 { "500" } else { "daily_budget_exceeded" });
    }
    assert_eq!(seller.paid_request_count(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn approval_covers_only_approved_terms() {
    let price = Arc::new(AtomicU64::new(10 * ATOMIC_UNITS_PER_CENT));
    let current_price = price.clone();
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
        if has_payment_header(request) {
            build_receipt_response(200, true, "")
        } else {
            build_402_response(&[build_offer(current_price.load(SeqCst))])
        }
    })
    .await;
    let home = TestHome::with_policy("agents = { ann.token = 'a', bob.token = 'b' }");
    let proxy = home.start_proxy();
    let url = seller.url("s.test/a");
    let ann = proxy.build_client_with("ann:a@", "h2");
    let bob = proxy.build_client_with("bob:b@", "h2");

    let approved = build_offer_cents(10);
    let id = send_get(&ann, &url).await.approval_id();
    home.run_as_admin(&["approve", &id]);

    // A change of amount, payee, network, path, host or agent needs a new approval.
    price.store(20 * ATOMIC_UNITS_PER_CENT, SeqCst);
    assert_ne!(send_get(&ann, &url).await.approval_id(), id);

    let mainnet_offer = set_json_pointer(approved.clone(), "/network", "eip155:8453");
    let mainnet_offer = set_json_pointer(mainnet_offer, "/asset", "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913");
    for (client, url, terms) in [
        (&ann, url.clone(), build_offer_cents(20)),
        (&ann, url.clone(), build_offer_cents(9)),
        (&ann, url.clone(), set_json_pointer(approved.clone(), "/payTo", OTHER_PAYEE)),
        (&ann, url.clone(), mainnet_offer),
        (&ann, seller.url("s.test/b"), approved.clone()),
        (&ann, seller.url("www.s.test/a"), approved.clone()),
        (&bob, url.clone(), approved.clone()),
    ] {
        assert_ne!(send_payment(client, &url, &sign_offer(&terms)).await.approval_id(), id, "{url} {terms}");
    }

    assert_eq!(seller.paid_request_count(), 0);
    assert_eq!(send_payment(&ann, &url, &sign_offer(&approved)).await.outcome_code(), "200");
    assert_ne!(send_payment(&ann, &url, &sign_offer(&approved)).await.approval_id(), id);
}

#[tokio::test(flavor = "multi_thread")]
async fn checks_signed_offer_instead_of_first_offer() {
    let build_offers = || [set_json_pointer(build_offer(1), "/network", "eip155:999999"), build_offer(5_000_000)];
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http1, move |_| build_402_response(&build_offers())).await;
    let (_home, _proxy, client) = start_proxy_and_client(TRUSTED_SELLER_POLICY);
    let url = seller.url("seller.test/a");

    assert_eq!(send_get(&client, &url).await.outcome_code(), "per_request_exceeded");

    let response = send_payment(&client, &url, &sign_offer(&build_offers()[1])).await;
    assert_eq!(response.outcome_code(), "per_request_exceeded");
    assert_eq!(seller.paid_request_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_conflicting_amounts() {
    let conflicting_offer =
        set_json_pointer(set_json_pointer(build_offer(0), "/amount", ""), "/maxAmountRequired", "1000000000000");
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, move |_| {
        build_402_response(std::slice::from_ref(&conflicting_offer))
    })
    .await;
    let (_home, _proxy, client) = start_proxy_and_client(TRUSTED_SELLER_POLICY);
    let url = seller.url("seller.test/a");

    assert_eq!(send_get(&client, &url).await.outcome_code(), "payment_malformed");

    for (pointer, stated_amount) in [("/accepted/amount", "1"), ("/accepted/maxAmountRequired", "1")] {
        let payment = set_json_pointer(sign_payment_cents(9), pointer, stated_amount);
        assert_eq!(send_payment(&client, &url, &payment).await.outcome_code(), "payment_ambiguous");
    }
    assert_eq!(seller.paid_request_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn recognizes_every_mix_of_v1_and_v2() {
    // The path selects the challenge's location, amount field and network name. The second offer exceeds the
    // per-request limit.
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, |request| {
        let [_, location, field, network] = request.uri().path().split('/').collect::<Vec<_>>()[..] else { panic!() };
        let build_variant_offer = |atomic_amount: u64| {
            let mut offer = set_json_pointer(build_offer(atomic_amount), "/network", network);
            offer.as_object_mut().unwrap().remove("amount");
            set_json_pointer(offer, &format!("/{field}"), atomic_amount.to_string())
        };
        let terms = build_challenge(&[
            build_variant_offer(ATOMIC_UNITS_PER_CENT),
            build_variant_offer(900 * ATOMIC_UNITS_PER_CENT),
        ]);
        let mut response = Response::builder().status(402);
        if location != "body" {
            response = response.header("payment-required", encode_json_header(&terms));
        }
        let body = if location == "header" { String::new() } else { terms.to_string() };
        if has_payment_header(request) {
            build_receipt_response(200, true, "")
        } else {
            response.body(build_full_body(body)).unwrap()
        }
    })
    .await;
    let (home, _proxy, client) = start_proxy_and_client(TRUSTED_SELLER_POLICY);

    for location in ["header", "body", "both"] {
        for (field, network) in ["amount", "maxAmountRequired"]
            .into_iter()
            .flat_map(|field| [(field, "base-sepolia"), (field, "eip155:84532")])
        {
            let url = seller.url(&format!("seller.test/{location}/{field}/{network}"));
            let response = send_get(&client, &url).await;
            assert!(location == "body" || response.offers().len() == 1, "{url}");
            assert!(location == "header" || response.parse_json()["accepts"].as_array().unwrap().len() == 1, "{url}");

            let sign_v1 = || {
                let payload = sign_payment_cents(1)["payload"].take();
                json!({ "x402Version": 1, "scheme": "exact", "network": network, "payload": payload })
            };
            let sign_v2 = || set_json_pointer(sign_payment_cents(1), "/accepted/network", network);
            let duplicate = sign_v2();
            for (legacy_payment, current_payment, expected) in [
                (Some(sign_v2()), None, "200"),
                (None, Some(sign_v1()), "200"),
                (Some(duplicate.clone()), Some(duplicate), "200"),
                (Some(sign_v1()), Some(sign_v2()), "payment_ambiguous"),
            ] {
                let mut request = client.get(&url);
                for (name, payment) in [("x-payment", legacy_payment), ("payment-signature", current_payment)] {
                    if let Some(payment) = payment {
                        request = request.header(name, encode_json_header(&payment));
                    }
                }
                assert_eq!(TestResponse::fetch(request).await.outcome_code(), expected, "{url}");
            }
        }
    }

    assert_eq!(seller.paid_request_count(), 36);
    assert_eq!(home.get_daily_spend(), "0.36");
}

#[tokio::test(flavor = "multi_thread")]
async fn prefers_header_challenge_over_body_and_logs_mismatch() {
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, |request| match request.uri().path() {
        "/empty" => build_402_response(&[build_offer_cents(1)]).map(|_| build_full_body("")),
        "/dear" => build_402_response(&[build_offer_cents(900)])
            .map(|_| build_full_body(build_challenge(&[build_offer_cents(1)]).to_string())),
        _ if has_payment_header(request) => build_receipt_response(200, true, ""),
        _ => build_402_response(&[build_offer_cents(1)])
            .map(|_| build_full_body(build_challenge(&[build_offer(ATOMIC_UNITS_PER_CENT / 10)]).to_string())),
    })
    .await;
    let (home, proxy, client) = start_proxy_and_client("");

    assert_eq!(send_get(&client, &seller.url("s.test/empty")).await.offers(), [build_offer_cents(1)]);
    assert_eq!(send_get(&client, &seller.url("s.test/dear")).await.outcome_code(), "per_request_exceeded");
    assert_eq!(fetch_with_payment(&client, &seller.url("s.test/a")).await.outcome_code(), "200");
    assert_eq!(proxy.wait_for_log_event("event", "challenge_mismatch")["host"], "s.test");
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_402_without_terms_unchanged() {
    const BODIES: [&str; 3] = ["", "<html>Pay up</html>", r#"{"accepts":[]}"#];
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, |request| {
        let body = BODIES[request.uri().query().unwrap().parse::<usize>().unwrap()];
        Response::builder().status(402).header("payment-required", "!not base64!").body(build_full_body(body)).unwrap()
    })
    .await;
    let (home, proxy, client) = start_proxy_and_client("");

    for (number, body) in BODIES.iter().enumerate() {
        let response = send_get(&client, &seller.url(&format!("s.test/a?{number}"))).await;
        assert_eq!(response.status, 402);
        assert_eq!(&*response.body, body.as_bytes());
        assert_eq!(response.headers["payment-required"], "!not base64!");
    }

    proxy.wait_for_log_event("event", "challenge_unread");
    assert_eq!(seller.received_requests().len(), 3);
    assert_eq!(home.get_daily_spend(), "0.00");
}

#[tokio::test(flavor = "multi_thread")]
async fn takes_token_decimals_from_asset_registry() {
    let seller = MockOrigin::start_seller().await;
    let (home, _proxy, client) = start_proxy_and_client(&format!(
        "{TRUSTED_SELLER_POLICY}payments.max_per_request = 5000\npayments.max_daily = 5000"
    ));

    let url = seller.url("seller.test/a?price=1000");
    assert_eq!(send_get(&client, &url).await.offers(), [build_offer(1000)]);

    let response = send_payment(&client, &url, &sign_offer(&build_offer(1_000_000_000))).await;
    assert_eq!(response.outcome_code(), "above_quote");
    assert_eq!(send_payment(&client, &url, &sign_offer(&build_offer(1001))).await.outcome_code(), "above_quote");

    for amount in ["0.01", "1e3", "-1"] {
        let payment = set_json_pointer(sign_offer(&build_offer(1000)), "/payload/authorization/value", amount);
        assert_eq!(send_payment(&client, &url, &payment).await.outcome_code(), "payment_malformed");
    }

    let maximum_payment =
        sign_offer(&set_json_pointer(build_offer(0), "/amount", alloy_primitives::U256::MAX.to_string()));
    let response = send_payment(&client, &seller.url("seller.test/b"), &maximum_payment).await;
    assert_eq!(response.outcome_code(), "per_request_exceeded");

    let unknown_asset_payment = sign_offer(&set_json_pointer(build_offer(1000), "/asset", OTHER_PAYEE));
    assert_eq!(send_payment(&client, &url, &unknown_asset_payment).await.outcome_code(), "unknown_asset");
    assert_eq!(seller.paid_request_count(), 0);

    assert_eq!(send_payment(&client, &url, &sign_offer(&build_offer(999))).await.outcome_code(), "200");
    let eighteen_decimal_offer = set_json_pointer(
        set_json_pointer(build_offer(10u64.pow(16) + 1), "/network", "eip155:4326"),
        "/asset",
        "0xFAfDdbb3FC7688494971a79cc65DCa3EF82079E7",
    );
    let response = send_payment(&client, &seller.url("seller.test/b"), &sign_offer(&eighteen_decimal_offer)).await;
    assert_eq!(response.outcome_code(), "200");
    assert_eq!(home.get_daily_spend(), "0.011");
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_payment_resent_to_another_origin_after_redirect() {
    let redirecting_seller = start_seller(|| build_receipt_response(307, true, "")).await;
    let other_seller = MockOrigin::start_seller().await;
    let (_home, _proxy, client) = start_proxy_and_client("");

    let payment = sign_payment_cents(1);
    assert_eq!(send_payment(&client, &redirecting_seller.url("s.test/a"), &payment).await.status, 307);
    assert_eq!(
        send_payment(&client, &other_seller.url("s.test/a"), &payment).await.outcome_code(),
        "authorization_reused"
    );
    assert_eq!(other_seller.connection_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_and_rejects_unsupported_payment_protocols() {
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, |request| {
        let offers = if request.uri().path() == "/both" { vec![build_offer_cents(1)] } else { Vec::new() };
        let mut response = build_402_response(&offers);
        response.headers_mut().append("www-authenticate", "Payment method=stripe, intent=charge".parse().unwrap());
        response.headers_mut().append("www-authenticate", "L402 macaroon=\"m\", invoice=\"lnbc1\"".parse().unwrap());
        response
    })
    .await;
    let (_home, _proxy, client) = start_proxy_and_client("");

    let response = send_get(&client, &seller.url("s.test/both")).await;
    assert_eq!(response.offers(), [build_offer_cents(1)]);
    assert_eq!(response.headers.get("www-authenticate"), None);
    assert_eq!(send_get(&client, &seller.url("s.test/alone")).await.outcome_code(), "payment_unsupported");

    for (credential, code) in [("Payment eyJ9", "payment_malformed"), ("L402 macaroon:preimage", "payment_unsupported")]
    {
        let request = client.get(seller.url("s.test/both")).header("authorization", credential);
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), code);
    }
    assert_eq!(seller.received_requests().len(), 2);
}
