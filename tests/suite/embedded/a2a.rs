//! x402 payments over the Agent2Agent (A2A) protocol, with JSON-RPC and REST, as JSON and as server-sent events.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use http::Response;
use serde_json::{Value, json};

use crate::support::{
    binary::{ProxyProcess, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

const PAYLOAD_KEY: &str = "x402.payment.payload";

/// One of the four ways to carry A2A messages over HTTP.
#[derive(Clone, Copy, Debug)]
struct Binding {
    is_json_rpc: bool,
    is_streaming: bool,
}

const BINDINGS: [Binding; 4] = [
    Binding { is_json_rpc: true, is_streaming: false },
    Binding { is_json_rpc: true, is_streaming: true },
    Binding { is_json_rpc: false, is_streaming: false },
    Binding { is_json_rpc: false, is_streaming: true },
];

/// An agent that creates a task for each unpaid message, and charges one cent for it.
struct Seller {
    origin: MockOrigin,
    binding: Binding,
    /// Whether the agent answers a paid message with the task state `failed`.
    is_failing: Arc<AtomicBool>,
    /// The number of messages sent so far, from which each message ID is derived.
    message_count: AtomicUsize,
}

/// Returns the A2A message in a JSON-RPC or REST request `body`.
fn get_message(body: &Value) -> &Value {
    &body.get("params").unwrap_or(body)["message"]
}

impl Seller {
    async fn start(binding: Binding) -> Self {
        let is_failing = Arc::new(AtomicBool::new(false));
        let should_fail = is_failing.clone();
        let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
            let body: Value = serde_json::from_slice(request.body()).unwrap();
            let message = get_message(&body);
            let (state, metadata) = if message["metadata"][PAYLOAD_KEY].is_null() {
                ("input-required", json!({ "x402.payment.required": build_challenge(&[build_offer_cents(1)]) }))
            } else if should_fail.load(SeqCst) {
                ("failed", json!({}))
            } else {
                ("completed", json!({ "x402.payment.receipts": [{ "success": true, "transaction": "0xabc" }] }))
            };
            let build_reply = |state: &str, metadata: Value| {
                let task_id = message.get("taskId").unwrap_or(&message["messageId"]);
                let task = json!({ "id": task_id, "status": { "state": state, "message": { "metadata": metadata } } });
                if binding.is_json_rpc { json!({ "id": body["id"], "result": task }) } else { json!({ "task": task }) }
            };
            let reply = build_reply(state, metadata);
            let (content_type, text) = if binding.is_streaming {
                ("text/event-stream", format!("data: {}\n\ndata: {reply}\n\n", build_reply("working", json!({}))))
            } else {
                ("application/json", reply.to_string())
            };
            Response::builder().header("content-type", content_type).body(build_full_body(text)).unwrap()
        })
        .await;
        Self { origin, binding, is_failing, message_count: AtomicUsize::new(0) }
    }

    /// Sends `message`, and returns the outcome and the message's id.
    async fn send_message(&self, proxy: &ProxyProcess, mut message: Value) -> (String, String) {
        let message_id = format!("m{}", self.message_count.fetch_add(1, SeqCst));
        message["messageId"] = message_id.clone().into();
        message["role"] = "user".into();
        let mut body = json!({ "message": message });
        if self.binding.is_json_rpc {
            body = json!({ "jsonrpc": "2.0", "id": message_id, "method": "message/send", "params": body });
        }
        let request = proxy.build_client().post(self.origin.url("agent.test/a2a")).json(&body);
        (TestResponse::fetch(request).await.outcome_code(), message_id)
    }

    /// Sends an unpaid message with `text`, and returns the task's id, which equals the message's id.
    async fn create_task(&self, proxy: &ProxyProcess, text: &str) -> String {
        self.send_message(proxy, json!({ "parts": [{ "text": text }] })).await.1
    }

    /// Submits a payment of `cents` for `task_id`, and returns the outcome code.
    async fn pay_task(&self, proxy: &ProxyProcess, task_id: &str, cents: u64) -> String {
        let metadata = json!({ "x402.payment.status": "payment-submitted", PAYLOAD_KEY: sign_payment_cents(cents) });
        let message = json!({ "taskId": task_id, "parts": [{ "text": "Paid." }], "metadata": metadata });
        self.send_message(proxy, message).await.0
    }

    /// Creates a task for `text`, pays `cents` for it, and returns the outcome code.
    async fn buy(&self, proxy: &ProxyProcess, text: &str, cents: u64) -> String {
        self.pay_task(proxy, &self.create_task(proxy, text).await, cents).await
    }

    /// Returns the payments that reached the seller, in order.
    fn list_payments(&self) -> Vec<Value> {
        let bodies =
            self.origin.received_requests().into_iter().map(|request| serde_json::from_slice(request.body()).unwrap());
        bodies.filter_map(|body| get_message(&body)["metadata"].get(PAYLOAD_KEY).cloned()).collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_quote_budget_and_pause() {
    for binding in BINDINGS {
        let seller = Seller::start(binding).await;
        let home = TestHome::with_policy("payments.max_daily = 0.03");
        let proxy = home.start_proxy();

        assert_eq!(seller.pay_task(&proxy, "unseen", 4800).await, "per_request_exceeded", "{binding:?}");
        assert_eq!(seller.buy(&proxy, "a cat", 2).await, "above_quote", "{binding:?}");

        for expected in ["200", "200", "200", "daily_budget_exceeded"] {
            assert_eq!(seller.buy(&proxy, "a cat", 1).await, expected, "{binding:?}");
        }

        home.run(&["pause"]).assert_exit_code(0);
        assert_eq!(seller.buy(&proxy, "a cat", 1).await, "paused", "{binding:?}");

        let payments = home.wait_for_payments();
        assert_eq!(payments.len(), 3);
        assert_eq!(seller.list_payments().len(), 3);

        for payment in payments {
            assert_eq!(
                [&payment["state"], &payment["delivery"], &payment["transaction"]],
                ["settled", "delivered", "0xabc"]
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_with_new_task_is_charged_once() {
    for binding in BINDINGS {
        let seller = Seller::start(binding).await;
        let home = TestHome::with_policy("");
        let proxy = home.start_proxy();

        seller.is_failing.store(true, SeqCst);
        for text in ["a cat", "a dog", "a cat"] {
            assert_eq!(seller.buy(&proxy, text, 1).await, "200", "{binding:?}");
        }

        let payments = seller.list_payments();
        assert_eq!(payments[0], payments[2], "{binding:?}");
        assert_ne!(payments[0], payments[1], "{binding:?}");

        // A second proxy has not seen the task's first message, so the task may retry either undelivered purchase.
        let task_id = seller.create_task(&proxy, "a cat").await;
        assert_eq!(seller.pay_task(&home.start_proxy(), &task_id, 1).await, "payment_unresolved", "{binding:?}");
        assert_eq!(home.get_daily_spend(), "0.02");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn refusal_uses_error_format_of_binding() {
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let post = async |body: &Value| {
        let request = proxy.build_client().post(origin.url("agent.test/a2a")).header("a2a-version", "1.0");
        TestResponse::fetch(request.json(body)).await
    };
    let metadata = json!({ PAYLOAD_KEY: sign_payment_cents(4800) });
    let rest_body = json!({ "message": { "messageId": "m", "role": "ROLE_USER", "parts": [], "metadata": metadata } });
    let json_rpc_body = json!({ "jsonrpc": "2.0", "id": 7, "method": "SendStreamingMessage", "params": rest_body });
    for (body, expected_code) in [(rest_body, 403), (json_rpc_body, -32000)] {
        let reply = post(&body).await.parse_json();
        assert_eq!(reply["error"]["code"], json!(expected_code));
        assert_eq!(reply["id"], body["id"]);
        let refusal: Value = serde_json::from_str(reply["error"]["message"].as_str().unwrap()).unwrap();
        assert_eq!(refusal["code"], "per_request_exceeded");
    }
    assert_eq!(origin.connection_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_integer_validity_timestamps() {
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let post = async |payment: &Value| {
        let body = json!({ "message": { "messageId": "m", "parts": [], "metadata": { PAYLOAD_KEY: payment } } });
        TestResponse::fetch(proxy.build_client().post(origin.url("agent.test/a2a")).json(&body)).await.outcome_code()
    };
    let mut payment = sign_payment_cents(1);
    for key in ["validAfter", "validBefore"] {
        let timestamp = &mut payment["payload"]["authorization"][key];
        *timestamp = timestamp.as_str().unwrap().parse::<u64>().unwrap().into();
    }

    for invalid_timestamp in [json!(1_u64 << 53), json!(1.5), json!(-1)] {
        let invalid_payment =
            set_json_pointer(payment.clone(), "/payload/authorization/validBefore", invalid_timestamp);
        assert_eq!(post(&invalid_payment).await, "payment_malformed");
    }

    let bare_authorization = proxy.build_client().post(origin.url("agent.test/relay")).json(&payment["payload"]);
    assert_eq!(TestResponse::fetch(bare_authorization).await.outcome_code(), "payment_unsupported");
    assert_eq!(post(&payment).await, "200");
    assert_eq!(origin.received_requests().len(), 1);
    assert_eq!(home.get_daily_spend(), "0.01");
}
