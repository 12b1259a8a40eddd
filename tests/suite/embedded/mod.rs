//! Payments are found by their content, wherever they are in a request.

mod a2a;
mod random_bodies;
mod unsigned;

use std::time::Duration;

use base64::prelude::*;
use http::Response;
use serde_json::{Value, json};

use crate::{
    captures::load_capture,
    support::{
        binary::TestHome,
        encodings::{TestBodyEncoding, TimedUpload},
        origin::{MockOrigin, OriginProtocol, build_full_body},
        raw::RawHttpConnection,
        x402::*,
    },
};

/// Starts an origin that answers each JSON request body with the JSON that `build_reply` returns for it.
async fn start_json_origin(build_reply: impl Fn(Value) -> Value + Send + Sync + 'static) -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
        let reply = build_reply(serde_json::from_slice(request.body()).unwrap_or_default());
        Response::builder().header("content-type", "application/json").body(build_full_body(reply.to_string())).unwrap()
    })
    .await
}

fn build_tool_call(meta: &Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "weather", "_meta": meta } })
}

#[tokio::test(flavor = "multi_thread")]
async fn meters_every_mcp_payment_encoding_with_its_receipt() {
    let encodings: [fn(&Value) -> Value; 3] =
        [Value::clone, |payment| encode_json_header(payment).into(), |payment| payment.to_string().into()];
    for (payment_key, receipt_key) in
        [("x402/payment", "x402/payment-response"), ("x402.payment", "x402.payment-response")]
    {
        let receipt = json!({ receipt_key: { "success": true, "transaction": "0xabc" } });
        let seller = start_json_origin(move |call| json!({ "id": call["id"], "result": { "_meta": receipt } })).await;
        let home = TestHome::with_policy("payments.max_daily = 0.03");
        let proxy = home.start_proxy();

        let mut outcomes = Vec::new();
        for encode in encodings.iter().chain(&encodings) {
            let call = build_tool_call(&json!({ payment_key: encode(&sign_payment_cents(1)) }));
            let request = proxy.build_client().post(seller.url("mcp.test/mcp")).json(&call);
            outcomes.push(TestResponse::fetch(request).await.outcome_code());
        }
        assert_eq!(outcomes, [["200"; 3], ["daily_budget_exceeded"; 3]].concat());

        assert_eq!(home.get_payment_column("state"), ["settled"; 3]);
        assert_eq!(seller.received_requests().len(), 3);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn checks_payment_in_any_envelope_but_ignores_one_in_prompt() {
    let origin = start_json_origin(|_| json!({})).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let post = async |body: &Value| {
        TestResponse::fetch(proxy.build_client().post(origin.url("a.test/x")).json(body)).await.outcome_code()
    };
    let envelopes: [fn(Value) -> Value; 4] = [
        |payment| json!({ "x402Version": 2, "paymentPayload": payment, "paymentRequirements": payment["accepted"] }),
        |payment| json!({ "kind": "order", "items": [{ "checkout": { "proof": payment } }] }),
        |payment| json!({ "url": "https://b.test", "headers": { "PAYMENT-SIGNATURE": encode_json_header(&payment) } }),
        |payment| payment,
    ];
    for wrap in envelopes {
        assert_eq!(post(&wrap(sign_payment_cents(4800))).await, "per_request_exceeded");
        assert_eq!(post(&wrap(sign_payment_cents(1))).await, "200");
    }

    assert_eq!(post(&json!({ "relay": sign_payment_cents(1)["payload"] })).await, "payment_unsupported");
    assert_eq!(origin.received_requests().len(), envelopes.len());
    assert_eq!(home.get_daily_spend(), "0.04");

    home.run(&["pause"]).assert_exit_code(0);
    for wrap in envelopes {
        assert_eq!(post(&wrap(sign_payment_cents(1))).await, "paused");
    }

    // A payment that is only quoted in a model prompt is not a payment.
    let payment = sign_payment_cents(4800);
    let content =
        json!([{ "type": "text", "text": payment.to_string() }, { "type": "tool_use", "input": { "pay": payment } }]);
    assert_eq!(post(&json!({ "model": "m", "messages": [{ "role": "assistant", "content": content }] })).await, "200");
    assert_eq!(home.get_daily_spend(), "0.04");
}

#[tokio::test(flavor = "multi_thread")]
async fn settling_payment_to_receiving_address_is_not_spend() {
    let facilitator = start_json_origin(|_| json!({ "success": true })).await;
    let receiving_address = format!("0x{}", "ab".repeat(20));
    let home = TestHome::with_policy(&format!("payments.receiving_addresses = ['{receiving_address}']"));
    let proxy = home.start_proxy();

    let settle = async |pay_to: &str| {
        let offer = set_json_pointer(build_offer_cents(4800), "/payTo", pay_to);
        let body = json!({ "x402Version": 2, "paymentPayload": sign_offer(&offer) });
        let request = proxy.build_client().post(facilitator.url("facilitator.test/settle")).json(&body);
        TestResponse::fetch(request).await.outcome_code()
    };

    assert_eq!(settle(&receiving_address).await, "200");
    assert_eq!(settle(&format!("0x{}", "cd".repeat(20))).await, "per_request_exceeded");
    assert_eq!(facilitator.received_requests().len(), 1);
    assert_eq!(home.get_daily_spend(), "0.00");

    home.write_policy("payments.receiving_addresses = ['0xabc']");
    assert!(home.run(&["policy", "check"]).assert_exit_code(2).stderr.contains("is neither an EVM address"));
}

#[tokio::test(flavor = "multi_thread")]
async fn scans_body_with_wrong_content_encoding() {
    let seller = start_json_origin(|_| json!({})).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let call = build_tool_call(&json!({ "x402/payment": sign_payment_cents(4800) })).to_string();
    for encoding in [
        TestBodyEncoding::Identity,
        TestBodyEncoding::Gzip(0),
        TestBodyEncoding::Zstd,
        TestBodyEncoding::Brotli,
        TestBodyEncoding::Utf16,
    ] {
        for label in ["gzip", "br", "zstd", "deflate", "utf-8", "identity", "gzip, br"] {
            let request = proxy.build_client().post(seller.url("mcp.test/mcp")).header("content-encoding", label);
            let response = TestResponse::fetch(request.body(encoding.encode(call.as_bytes()))).await;
            assert_eq!(response.outcome_code(), "per_request_exceeded", "{encoding:?} labelled {label}");
        }
    }
    assert_eq!(seller.connection_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn payment_in_header_and_body_counts_once_and_is_replaced_in_both() {
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(503, false, "")).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let post = async |in_header: &Value, in_body: &Value| {
        let request = proxy
            .build_client()
            .post(seller.url("s.test/a"))
            .header("payment-signature", encode_json_header(in_header));
        TestResponse::fetch(request.json(&json!({ "query": "q", "payment": in_body }))).await.outcome_code()
    };
    let first = sign_payment_cents(1);
    let retry = sign_payment_cents(1);

    assert_eq!(post(&first, &retry).await, "payment_unsupported");
    assert_eq!([post(&first, &first).await, post(&retry, &retry).await], ["503", "503"]);

    let resent = &seller.received_requests()[1];
    assert_eq!(decode_json_header(&resent.headers()["payment-signature"]), first);
    assert_eq!(serde_json::from_slice::<Value>(resent.body()).unwrap(), json!({ "query": "q", "payment": first }));
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn binds_challenge_to_tool_when_body_ends_in_later_chunk() {
    let result = json!({ "isError": true, "structuredContent": build_challenge(&[build_offer_cents(1)]) });
    let seller = start_json_origin(move |call| json!({ "id": call["id"], "result": result })).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let send = async |meta: Value| {
        let chunks =
            vec![(Duration::ZERO, build_tool_call(&meta).to_string().into()), (Duration::from_millis(100), Vec::new())];
        let upload =
            TimedUpload { headers: "content-type: application/json\r\n".into(), chunks, declares_length: false };
        upload.send(RawHttpConnection::open(&proxy, &seller).await, "/mcp").await.outcome_code()
    };

    assert_eq!(send(json!({})).await, "200");
    assert_eq!(send(json!({ "x402/payment": sign_payment_cents(2) })).await, "above_quote");
}

#[tokio::test(flavor = "multi_thread")]
async fn meters_mpp_credential_at_json_rpc_root_with_its_receipt() {
    let capture = load_capture("mpp-evm-charge");
    let token = capture.payment().strip_prefix("Payment ").unwrap().to_owned();
    let credential: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
    let meta = json!({ "org.paymentauth/credential": credential });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "eth_getBalance", "params": ["0x1"], "_meta": meta });
    let receipt = json!({ "org.paymentauth/receipt": { "status": "success", "reference": "0xabc" } });
    let node = start_json_origin(move |call| json!({ "id": call["id"], "result": "0x0", "_meta": receipt })).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let send = async || {
        TestResponse::fetch(proxy.build_client().post(node.url("node.test/")).json(&call)).await.outcome_code()
    };

    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(send().await, "paused");

    home.run_as_admin(&["resume"]);
    assert_eq!(send().await, "200");

    let payment = &home.wait_for_payments()[0];
    assert_eq!([&payment["amount_usd"], &payment["state"], &payment["transaction"]], ["0.01", "settled", "0xabc"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn facilitator_call_for_counted_payment_adds_no_charge_or_delivery() {
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(503, false, "")).await;
    let facilitator = start_json_origin(|_| json!({ "success": true })).await;
    let home = TestHome::with_policy("payments.max_daily = 0.01");
    let proxy = home.start_proxy();

    let payment = sign_payment_cents(1);
    assert_eq!(send_payment(&proxy.build_client(), &seller.url("s.test/a"), &payment).await.outcome_code(), "503");

    for (path, expected) in [("verify", "200"), ("settle", "200"), ("other", "authorization_reused")] {
        let request = proxy.build_client().post(facilitator.url(&format!("facilitator.test/{path}")));
        let response = TestResponse::fetch(request.json(&json!({ "x402Version": 2, "paymentPayload": payment }))).await;
        assert_eq!(response.outcome_code(), expected, "{path}");
    }
    assert_eq!(home.get_daily_spend(), "0.01");
    assert_eq!(home.wait_for_payments()[0]["delivery"], "undelivered");
}
