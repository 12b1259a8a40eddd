use base64::prelude::*;
use proptest::prelude::*;
use sentinel_test_util::{any_json_value, build_proptest_config};
use serde_json::{Value, json};

use super::{PaymentKind::*, *};

const SIGNATURE_PREFIX: &str = "0xfeedface";

fn build_payment() -> Value {
    let authorization = json!({ "from": "0x1", "validBefore": "9", "nonce": "0x2" });
    json!({ "payload": { "signature": format!("{SIGNATURE_PREFIX:0<132}"), "authorization": authorization }, "x402Version": 2 })
}

fn scan_chunks(body: &str, meter_rpc: bool, chunk_bytes: usize) -> PaymentScanner {
    let mut scanner = PaymentScanner::new(meter_rpc);
    body.as_bytes().chunks(chunk_bytes).for_each(|chunk| scanner.feed(chunk));
    scanner.finish();
    scanner
}

/// Returns request bodies, each with the kind of payment that it contains.
fn list_cases() -> Vec<(String, Option<PaymentKind>)> {
    let payment = build_payment();
    let encoded = BASE64_STANDARD.encode(payment.to_string());
    let credential = json!({ "challenge": { "intent": "charge" }, "payload": {} });
    let header = format!("Payment {}", BASE64_URL_SAFE_NO_PAD.encode(credential.to_string()));
    let challenge = json!({ "x402Version": 2, "accepts": [{ "scheme": "exact" }] });
    let schema = json!({ "x402Version": {}, "payload": {}, "signature": {}, "validBefore": {} });
    let values = [
        (json!({ "params": { "_meta": { "progressToken": 1, "x402/payment": {} } } }), Some(X402)),
        (json!({ "params": { "_meta": { "x402.payment": "anything" } } }), Some(X402)),
        (json!({ "params": { "message": { "metadata": { "x402.payment.payload": payment } } } }), Some(X402)),
        (json!({ "_meta": { "org.paymentauth/credential": {} } }), Some(Mpp)),
        (json!({ "x402Version": 2, "paymentPayload": payment, "paymentRequirements": {} }), Some(X402)),
        (json!({ "x402Version": 1, "paymentHeader": encoded }), Some(X402)),
        (json!([[{ "a": { "accepted": {}, "payload": { "transaction": "AQ" } } }]]), Some(X402)),
        (json!({ "a": { "X402_VERSION": "2", "Payload": {} } }), Some(X402)),
        (json!({ "a": [credential] }), Some(Mpp)),
        (json!({ "mpp": "authorization", "authorization": header }), Some(Mpp)),
        (json!({ "a": payment["payload"] }), Some(BareAuthorization)),
        (json!({ "params": ["0x02f8"], "Method": "eth_sendRawTransaction" }), Some(SendTransaction)),
        (json!({ "a": { "b": { "params": [], "method": "wallet_sendCalls" } } }), Some(SendTransaction)),
        (json!({ "params": { "name": "t", "arguments": { "pay": payment } } }), Some(X402)),
        (json!({ "messages": [{ "payment": payment }] }), Some(X402)),
        (json!({ "input": payment }), Some(X402)),
        (json!({ "params": { "arguments": { "payment": payment.to_string() } } }), Some(X402)),
        (json!({ "messages": [{ "role": "user", "metadata": { "payment": encoded } }] }), Some(X402)),
        (json!({ "input": [{ "payment": encoded }] }), Some(X402)),
        (json!({ "input": [{ "json": { "payment": payment } }] }), Some(X402)),
        (json!({ "tools": [{ "name": "buy", "arguments": { "_meta": { "x402/payment": payment } } }] }), Some(X402)),
        // A conversation with a model only quotes a payment.
        (json!({ "messages": [{ "content": payment.to_string() }, { "content": encoded }] }), None),
        (json!({ "messages": [{ "content": [{ "input": payment }] }] }), None),
        (json!({ "request": { "contents": [{ "parts": [{ "functionCall": { "args": { "a": payment } } }] }] } }), None),
        (json!({ "messages": [{ "input": { "method": "sendTransaction", "params": [] } }] }), None),
        (json!({ "messages": [{ "tool_calls": [{ "function": { "arguments": payment.to_string() } }] }] }), None),
        (json!({ "messages": [{ "content": [{ "toolResult": { "content": [{ "json": payment }] } }] }] }), None),
        (json!({ "input": [{ "arguments": payment.to_string() }, { "output": encoded }, encoded] }), None),
        (json!({ "prompt": [{ "content": [{ "type": "tool-call", "input": payment }] }] }), None),
        (json!({ "chat_history": [{ "message": encoded, "tool_calls": [{ "parameters": payment }] }] }), None),
        (json!({ "type": "conversation.item.create", "item": { "output": encoded } }), None),
        (json!({ "tools": [{ "input_schema": { "examples": [payment] } }], "input": payment.to_string() }), None),
        (json!({ "permitted": true, "valid_before": 1, "signature": "Regards" }), None),
        // These only resemble a payment.
        (json!({ "a": challenge, "b": BASE64_STANDARD.encode(challenge.to_string()) }), None),
        (json!({ "properties": schema }), None),
        (json!({ "content": BASE64_STANDARD.encode(json!({ "fixture": payment }).to_string()) }), None),
        (json!({ "method": "eth_call", "id": "eth_sendRawTransaction" }), None),
        (json!({ "event": { "method": "sendTransaction" } }), None),
        (json!({ "params": { "_meta": { "a": "x402/payment" }, "arguments": { "x402/payment": 1 } } }), None),
        (json!({ "result": { "_meta": { "x402/payment-response": {} } } }), None),
        (json!({ "mpp": "message", "data": "authorization", "subject": "Payment due" }), None),
    ];
    let sources = [
        ("\u{feff}{\"params\":{\"\\u005fmeta\" : {\"x402\\u002fpayment\" : \"{}\"}}}", Some(X402)),
        (r#"[{"method":"eth_call"},{"id":"\\","method":"sendTransactio\u006e"}]"#, Some(SendTransaction)),
        (r#"text {"method":"sendTransaction"}"#, None),
        ("}]}]", None),
    ];
    let values = values.into_iter().map(|(value, kind)| (value.to_string(), kind));
    values.chain(sources.map(|(source, kind)| (source.to_owned(), kind))).collect()
}

#[test]
fn recognizes_payments_for_any_chunk_size() {
    for (body, expected) in list_cases() {
        for chunk_bytes in [1, 2, 7, 64, usize::MAX] {
            let scanner = scan_chunks(&body, true, chunk_bytes);
            let kinds: Vec<_> = scanner.findings().iter().map(|finding| finding.kind).collect();
            assert_eq!((scanner.has_payment(), &kinds[..]), (expected.is_some(), expected.as_slice()), "{body}");
        }
    }
}

#[test]
fn ignores_only_transactions_when_rpc_is_unmetered() {
    for (body, kind) in list_cases() {
        let expected = kind.is_some_and(|kind| kind != SendTransaction);
        assert_eq!(scan_chunks(&body, false, 9).has_payment(), expected, "{body}");
    }
}

#[test]
fn distinguishes_envelopes_from_ordinary_json() {
    for prefix in [r#"{"model":"#, "[1", r#"[{"role":"#, r#"{"id":1}"#, "text"] {
        assert!(!scan_chunks(prefix, true, 1).is_open_envelope(), "{prefix}");
    }
    for prefix in ["", " [ {", r#"{"jsonrpc":"2.0","id":1,"params":{"model":1},"extra":"#, r#"{"message":{"role":"#] {
        assert!(scan_chunks(prefix, true, 1).is_open_envelope(), "{prefix}");
    }
}

#[test]
fn finds_payment_at_any_nesting_depth() {
    let nest = |inner: &str| format!("{}{inner}{}", r#"{"a":["#.repeat(5_000), "]}".repeat(5_000));
    let nested_payment = nest(&build_payment().to_string());
    let payment_with_nested_member = format!(r#"{{"x402Version":2,"a":{},"payload":{{}}}}"#, nest("1"));
    for (body, expected) in [(nested_payment, true), (payment_with_nested_member, true), (nest("1"), false)] {
        assert_eq!(scan_chunks(&body, true, 1000).has_payment(), expected);
    }
}

#[test]
fn selects_envelope_of_message_with_payment() {
    let build_call = |id: u32, meta: Value| {
        let params = json!({ "_meta": meta, "name": format!("t{id}") });
        json!({ "params": params, "method": "tools/call", "id": id })
    };
    let batch =
        json!([build_call(1, json!({})), build_call(2, json!({ "x402/payment": {} })), build_call(3, json!({}))]);
    let scanner = scan_chunks(&batch.to_string(), true, 5);
    let envelope = scanner.envelope();
    assert_eq!((envelope.get_id(), envelope.get_tool_name(), envelope.is_in_batch), (json!(2), Some("t2"), true));
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn never_forwards_signature_before_recognizing_payment(
        siblings in prop::collection::vec((any_json_value(), any::<bool>()), 0..6),
        is_encoded: bool,
        chunk_bytes in 1..80usize,
    ) {
        let payment =
            if is_encoded { BASE64_STANDARD.encode(build_payment().to_string()).into() } else { build_payment() };
        let body = siblings.into_iter().fold(json!({ "p": payment }), |inner, (sibling, is_array)| {
            if is_array { json!([sibling, inner, sibling]) } else { json!({ "a": sibling, "b": inner, "c": sibling }) }
        });
        let body = body.to_string();
        let signature_offset = body.find(SIGNATURE_PREFIX).or_else(|| Some(body.find("\"eyJ")? + 4)).unwrap() as u64;
        let mut scanner = PaymentScanner::new(true);
        for chunk in body.as_bytes().chunks(chunk_bytes) {
            scanner.feed(chunk);
            let sendable_length = scanner.get_undecided_offset().unwrap_or(scanner.offset());
            prop_assert!(scanner.has_payment() || sendable_length <= signature_offset);
        }
        let [finding] = scanner.findings() else { panic!("expected one finding in {body}") };
        prop_assert_eq!(&body[finding.span.start as usize..finding.span.end as usize], payment.to_string());
    }

    #[test]
    fn escapes_do_not_change_finding_count(text in r#"[\\"a\n]{0,300}"#, chunk_bytes in 1..80usize) {
        let payment = json!({ "_meta": { "x402/payment": {} } });
        let body = json!({ "a": format!("{text}{payment}{text}"), "params": payment });
        prop_assert_eq!(scan_chunks(&body.to_string(), true, chunk_bytes).findings().len(), 1);
    }

    #[test]
    fn finds_payment_after_arbitrary_text(text in ".{0,400}") {
        let body = json!({ "a": text, &text: [text], "params": { "_meta": { "x402/payment": {} } } });
        prop_assert_eq!(scan_chunks(&body.to_string(), true, 99).findings().len(), 1);
    }
}
