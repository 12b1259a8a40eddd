use proptest::prelude::*;
use sentinel_test_util::{any_json_value, build_proptest_config};
use serde_json::json;

use super::*;

fn build_challenge() -> Value {
    json!({ "x402Version": 2, "accepts": [{ "scheme": "exact" }] })
}

fn build_task(state: &str, metadata: &Value) -> Value {
    json!({ "id": "t1", "status": { "state": state, "message": { "metadata": metadata } } })
}

/// Returns the names of the properties that hold for `response`.
fn describe_response(response: &RpcResponse) -> String {
    let properties = [
        ("failed", response.is_failure),
        ("requires_payment", response.requires_payment),
        ("progress", response.is_progress),
        ("challenge", response.challenge.is_some() || !response.mpp_challenges.is_empty()),
        ("settled", response.receipt.as_ref().is_some_and(|receipt| receipt.is_success)),
    ];
    properties.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect::<Vec<_>>().join(" ")
}

#[test]
fn parses_each_form_of_mcp_response() {
    let challenge = build_challenge();
    let receipt = json!({ "success": true, "transaction": "0xabc" });
    let challenge_properties = "failed requires_payment challenge";
    for (message, expected) in [
        (json!({ "result": { "structuredContent": challenge, "isError": true } }), challenge_properties),
        (
            json!({ "result": { "isError": true, "content": [{ "text": challenge.to_string() }] } }),
            challenge_properties,
        ),
        (json!({ "result": { "isError": true, "content": [{}, { "text": challenge.to_string() }] } }), "failed"),
        (json!({ "result": { "isError": true, "_meta": { "x402/error": challenge } } }), challenge_properties),
        (json!({ "result": { "structuredContent": challenge } }), ""),
        (json!({ "result": { "_meta": { "x402/payment-response": receipt } }, "error": null }), "settled"),
        (json!({ "result": { "_meta": { "x402.payment-response": receipt } } }), "settled"),
        (json!({ "result": { "_meta": { "org.paymentauth/receipt": { "status": "success" } } } }), "settled"),
        (json!({ "result": "0x1", "_meta": { "org.paymentauth/receipt": { "status": "success" } } }), "settled"),
        (json!({ "error": { "code": -32042 } }), "failed requires_payment"),
        (json!({ "error": { "code": -32042, "data": { "challenges": [{}] } } }), challenge_properties),
        (
            json!({ "result": { "_meta": { "org.paymentauth/payment-required": { "challenges": [{}] } } } }),
            challenge_properties,
        ),
        (json!({ "error": { "code": -32603 } }), "failed"),
        (json!({ "result": { "_meta": {} } }), ""),
    ] {
        let descriptions: Vec<_> =
            RpcResponse::parse_all(message.to_string().as_bytes()).iter().map(describe_response).collect();
        assert_eq!(descriptions, [expected], "{message}");
    }
}

#[test]
fn parses_a2a_tasks_over_json_rpc_and_rest() {
    let required = json!({ "x402.payment.status": "payment-required", "x402.payment.required": build_challenge() });
    let receipts = json!({ "x402.payment.receipts": [{ "success": false }, { "success": true }] });
    for (task, expected) in [
        (build_task("input-required", &required), "failed requires_payment challenge"),
        (build_task("TASK_STATE_WORKING", &json!({})), "progress"),
        (build_task("TASK_STATE_COMPLETED", &receipts), "settled"),
        (build_task("failed", &json!({ "x402.payment.status": "payment-failed" })), "failed requires_payment"),
    ] {
        for (message, expected_id) in [
            (json!({ "id": 7, "result": task }), json!(7)),
            (json!({ "result": { "task": task }, "id": 7 }), json!(7)),
            (json!({ "task": task }), Value::Null),
            (task.clone(), Value::Null),
        ] {
            let response = RpcResponse::parse_all(message.to_string().as_bytes()).pop().unwrap();
            assert_eq!(describe_response(&response), expected, "{message}");
            assert_eq!((response.id, response.task_id.as_deref()), (expected_id, Some("t1")), "{message}");
        }
    }
}

proptest! {
    #![proptest_config(build_proptest_config(128))]

    #[test]
    fn finds_each_response_once_for_any_content_and_chunk_size(
        content in any_json_value(), chunk_bytes in 1..60usize, line_ending in "\r?\n", is_batch: bool,
    ) {
        let messages = [
            json!({ "method": "m", "params": content }),
            json!({ "result": { "structuredContent": content, "content": content }, "id": 1 }),
            json!({ "id": 2, "error": { "data": content } }),
        ];
        let events = messages
            .iter()
            .map(|message| format!(": note\nid: 7\ndata: {message}\n\n").replace('\n', &line_ending));
        let body = if is_batch { json!(messages).to_string() } else { events.collect() };
        let mut reader = RpcResponseReader::default();
        body.as_bytes().chunks(chunk_bytes).for_each(|chunk| reader.feed(chunk));
        let responses = reader.take_responses();
        let outcomes: Vec<_> = responses.iter().map(|response| (response.id.as_u64(), response.is_failure)).collect();
        prop_assert_eq!(outcomes, [(Some(1), false), (Some(2), true)]);
    }
}
