//! Requests that spend without a signed payment.

use http::Response;
use serde_json::json;

use super::start_json_origin;
use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

#[tokio::test(flavor = "multi_thread")]
async fn requires_approval_for_each_unsigned_transaction_or_checkout() {
    let origin = start_json_origin(|call| json!({ "id": call["id"], "result": {} })).await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let build_rpc_call =
        |method: &str, params| json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    let order = json!({ "payment_data": { "token": "spt_1", "provider": "stripe" } });
    let requests = [
        ("rpc", build_rpc_call("eth_sendTransaction", json!([{ "to": "0x1", "value": "0xde0b6b3a7640000" }]))),
        ("rpc", build_rpc_call("wallet_sendCalls", json!([{ "calls": [{ "to": "0x1" }] }]))),
        ("checkout_sessions/cs_1/complete", order.clone()),
        ("ucp/v1/Checkout-Sessions/cs_1/%63omplete/", order.clone()),
        ("mcp", build_rpc_call("tools/call", json!({ "name": "complete_checkout", "arguments": order }))),
    ];
    for (index, (path, body)) in requests.iter().enumerate() {
        let send = async || {
            TestResponse::fetch(proxy.build_client().post(origin.url(&format!("seller.test/{path}"))).json(body)).await
        };
        let refusal = send().await;
        assert_eq!(refusal.outcome_code(), "payment_unpriced", "{body}");
        assert_eq!(origin.received_requests().len(), index, "{body}");
        home.run_as_admin(&["approve", &refusal.approval_id()]);
        // The same request would spend again, so the approval does not cover a second one.
        assert_eq!([send().await.outcome_code(), send().await.outcome_code()], ["200", "payment_unpriced"], "{body}");
    }

    let bundle =
        proxy.build_client().post(origin.url("seller.test/rpc")).json(&build_rpc_call("sendBundle", json!([["AQ"]])));
    assert_eq!(TestResponse::fetch(bundle).await.outcome_code(), "payment_unpriced");

    let send_with_crawler_price = async || {
        let request = proxy.build_client().post(origin.url("seller.test/checkout_sessions/cs_2/complete")).json(&order);
        TestResponse::fetch(request.header("crawler-max-price", "USD 0.01")).await
    };
    home.run_as_admin(&["approve", &send_with_crawler_price().await.approval_id()]);
    assert_eq!(send_with_crawler_price().await.outcome_code(), "200");
    assert_eq!(home.get_daily_spend(), "0.01");
    assert_eq!(send_with_crawler_price().await.outcome_code(), "payment_unpriced");

    let update = proxy.build_client().post(origin.url("seller.test/checkout_sessions/cs_1")).json(&order);
    assert_eq!(TestResponse::fetch(update).await.outcome_code(), "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_crawler_price_for_every_request() {
    let publisher = MockOrigin::start_with_handler(OriginProtocol::Http2, |_| {
        Response::builder().header("crawler-charged", "USD 0.01").body(build_full_body("page")).unwrap()
    })
    .await;
    let home = TestHome::with_policy("payments.max_daily = 0.04");
    let proxy = home.start_proxy();

    for (header, price, expected) in [
        ("crawler-max-price", "USD 48", "per_request_exceeded"),
        ("crawler-max-price", "a lot", "payment_malformed"),
        ("crawler-max-price", "USD 0.02", "200"),
        ("crawler-exact-price", "USD 0.01", "200"),
        ("crawler-exact-price", "USD 0.01", "200"),
        ("crawler-exact-price", "USD 0.01", "daily_budget_exceeded"),
    ] {
        let request = proxy.build_client().get(publisher.url("news.test/story")).header(header, price);
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), expected, "{header}: {price}");
    }

    assert_eq!(publisher.received_requests().len(), 3);
    assert_eq!(home.get_daily_spend(), "0.04");
    assert!(home.wait_for_payments().iter().all(|payment| payment["state"] == "settled"));
}
