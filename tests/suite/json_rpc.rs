//! Payments inside JSON-RPC messages: MCP over HTTP, a blockchain node's API, and WebSockets.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use http::Response;
use serde_json::{Value, json};

use crate::{
    captures::load_capture,
    support::{
        binary::TestHome,
        encodings::TestBodyEncoding,
        origin::{MockOrigin, OriginProtocol, build_full_body},
        raw::{ManualOrigin, RawHttpConnection},
        x402::*,
    },
};

fn build_paid_tool_call(id: u64, city: &str, cents: u64) -> Value {
    let meta = json!({ "x402/payment": sign_payment_cents(cents) });
    let params = json!({ "name": "weather", "arguments": { "city": city }, "_meta": meta });
    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params })
}

fn get_payment(message: &Value) -> &Value {
    &message["params"]["_meta"]["x402/payment"]
}

fn build_paid_reply(id: &Value) -> Value {
    let meta = json!({ "x402/payment-response": { "success": true, "transaction": "0xabc" } });
    json!({ "id": id, "result": { "content": [], "_meta": meta } })
}

/// Returns an `eth_sendRawTransaction` call with a token approval, which cannot be priced.
fn build_raw_transaction_call() -> Value {
    let payment = decode_json_header(load_capture("v2-permit2-erc20-approval").payment());
    let signed_transaction = &payment["extensions"]["erc20ApprovalGasSponsoring"]["info"]["signedTransaction"];
    json!({ "params": [signed_transaction], "method": "eth_sendRawTransaction", "id": 1 })
}

#[tokio::test(flavor = "multi_thread")]
async fn mcp_payments_share_budget_and_retry_resends_first_authorization() {
    for is_sse in [false, true] {
        let is_refusing = Arc::new(AtomicBool::new(false));
        let should_refuse = is_refusing.clone();
        let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
            let id = serde_json::from_slice::<Value>(request.body()).unwrap()["id"].clone();
            let challenge = build_challenge(&[build_offer_cents(1)]);
            let refusal = json!({ "id": id, "result": { "isError": true, "structuredContent": challenge } });
            let reply = if should_refuse.load(SeqCst) { refusal } else { build_paid_reply(&id) };
            let events = format!(
                "data: {{\"method\":\"notifications/progress\"}}\r\n\r\nevent: message\r\ndata: {reply}\r\n\r\n"
            );
            let (content_type, body) =
                if is_sse { ("text/event-stream", events) } else { ("application/json", reply.to_string()) };
            Response::builder().header("content-type", content_type).body(build_full_body(body)).unwrap()
        })
        .await;
        let home = TestHome::with_policy("payments.max_daily = 0.04");
        let proxy = home.start_proxy();
        let client = proxy.build_client();
        let url = seller.url("mcp.test/mcp");

        let call_tool = async |id, city| {
            TestResponse::fetch(client.post(&url).json(&build_paid_tool_call(id, city, 1))).await.outcome_code()
        };
        let get_received_call =
            |index: usize| serde_json::from_slice::<Value>(seller.received_requests()[index].body()).unwrap();

        assert_eq!([call_tool(1, "Oslo").await, call_tool(2, "Oslo").await], ["200", "200"]);
        let first_payment = &home.wait_for_payments()[0];
        assert_eq!(
            [
                &first_payment["state"],
                &first_payment["delivery"],
                &first_payment["transaction"],
                &first_payment["path"]
            ],
            ["settled", "delivered", "0xabc", "/mcp#weather"]
        );

        // The first retry resends the original authorization. After that is refused too, the purchase needs approval.
        is_refusing.store(true, SeqCst);
        assert_eq!(
            [call_tool(3, "Rome").await, call_tool(4, "Rome").await, call_tool(5, "Rome").await],
            ["200", "200", "payment_unresolved"]
        );
        assert_eq!(get_received_call(3)["id"], 4);
        assert_eq!(get_payment(&get_received_call(3)), get_payment(&get_received_call(2)));
        assert_eq!([call_tool(6, "Lima").await, call_tool(7, "Bonn").await], ["200", "daily_budget_exceeded"]);
        assert_eq!(seller.received_requests().len(), 5);
        assert_eq!(home.get_daily_spend(), "0.04");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn checks_body_payment_before_forwarding_and_streams_other_json() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.unmetered_rpc = ['node.test']");
    let proxy = home.start_proxy();

    let build_large_call = |cents| build_paid_tool_call(1, &"x".repeat(1 << 20), cents).to_string();
    let transaction = build_raw_transaction_call().to_string();
    let prompt = json!({ "messages": [{ "content": build_large_call(900) }, { "content": transaction }] }).to_string();
    let gzip = |text: &str| TestBodyEncoding::Gzip(0).encode(text.as_bytes());
    let zstd = |text: &str| zstd::encode_all(text.as_bytes(), 1).unwrap();

    for client in [proxy.build_client(), proxy.build_client_with("", "h2")] {
        for (host, encoding, body, expected) in [
            ("a.test", "identity", build_large_call(1).into_bytes(), "200"),
            ("a.test", "gzip", gzip(&build_large_call(1)), "200"),
            ("a.test", "identity", build_large_call(900).into_bytes(), "per_request_exceeded"),
            ("node.test", "zstd", zstd(&build_large_call(900)), "per_request_exceeded"),
            (
                "a.test",
                "identity",
                json!([build_paid_tool_call(1, "a", 1), build_paid_tool_call(2, "b", 1)]).to_string().into(),
                "payment_ambiguous",
            ),
            ("a.test", "identity", format!("{{}}\n{}", build_large_call(1)).into(), "payment_"),
            ("a.test", "identity", transaction.clone().into_bytes(), "payment_unpriced"),
            ("node.test", "identity", transaction.clone().into_bytes(), "200"),
            ("a.test", "identity", prompt.clone().into_bytes(), "200"),
            ("a.test", "gzip", gzip(&prompt), "200"),
            ("a.test", "gzip", b"not gzip".to_vec(), "200"),
        ] {
            let initial_count = seller.received_requests().len();
            let request = client.post(seller.url(&format!("{host}/free"))).header("content-encoding", encoding);
            let outcome = TestResponse::fetch(request.body(body.clone())).await.outcome_code();
            assert!(outcome.starts_with(expected), "{encoding}: {outcome}, not {expected}");
            let forwarded = seller.received_requests().split_off(initial_count);
            let forwarded_bodies = forwarded.iter().map(|request| &request.body()[..]);
            assert!(forwarded_bodies.eq((expected == "200").then_some(&body[..])));
        }
    }
    assert_eq!(home.get_daily_spend(), "0.04");
}

#[tokio::test(flavor = "multi_thread")]
async fn unpriced_transaction_requires_approval_by_hash() {
    let node = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let send = async || {
        TestResponse::fetch(proxy.build_client().post(node.url("seller.test/free")).json(&build_raw_transaction_call()))
            .await
    };
    let refusal = send().await;
    let hash = alloy_primitives::keccak256(
        alloy_primitives::hex::decode(build_raw_transaction_call()["params"][0].as_str().unwrap()).unwrap(),
    );
    assert!(refusal.parse_json()["message"].as_str().unwrap().contains(&hash.to_string()), "{refusal:?}");
    assert_eq!(node.connection_count(), 0);

    home.run_as_admin(&["approve", &refusal.approval_id()]);
    assert_eq!(send().await.outcome_code(), "200");
    assert_eq!(home.wait_for_payments()[0]["scheme"], "unpriced");
}

/// The second byte of a WebSocket frame that is masked and has a 16-bit length.
const MASKED_16_BIT_LENGTH: u8 = 0xfe;

/// Returns a masked WebSocket frame. `first_byte` holds the FIN bit and the opcode, and `payload` has at most 65,535
/// bytes.
fn build_masked_frame(first_byte: u8, payload: &[u8]) -> Vec<u8> {
    const MASK: [u8; 4] = [1, 2, 3, 4];
    let mut frame = vec![first_byte, MASKED_16_BIT_LENGTH];
    frame.extend((payload.len() as u16).to_be_bytes());
    frame.extend(MASK);
    frame.extend(payload.iter().zip(MASK.iter().cycle()).map(|(byte, mask)| byte ^ mask));
    frame
}

/// Reads one WebSocket frame with a 16-bit length, masked or not, and parses its payload as JSON.
async fn read_json_frame(connection: &mut RawHttpConnection) -> Value {
    let head = connection.read_bytes(4).await;
    let mask = if head[1] == MASKED_16_BIT_LENGTH { connection.read_bytes(4).await } else { vec![0] };
    let payload = connection.read_bytes(u16::from_be_bytes([head[2], head[3]]).into()).await;
    let unmasked: Vec<_> = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
    serde_json::from_slice(&unmasked).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn checks_payments_in_websocket_messages() {
    let seller = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let mut client = RawHttpConnection::open(&proxy, &seller.origin).await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    client.send_request_head("GET /ws", &format!("{upgrade}Sec-WebSocket-Extensions: permessage-deflate\r\n")).await;
    let (mut server, handshake) = seller.accept_request().await;
    assert_eq!(handshake.header("sec-websocket-extensions"), None);

    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\n")).await;
    assert_eq!(client.read_head().await.status(), 101);

    let build_text_frame = |message: &Value| build_masked_frame(0x81, message.to_string().as_bytes());

    // Send the message in two fragments, with a ping between them.
    let expensive_call = build_paid_tool_call(1, "Oslo", 900).to_string();
    let ping = b"\x89\x80\0\0\0\0";
    let first_fragment = build_masked_frame(0x01, &expensive_call.as_bytes()[..200]);
    let last_fragment = build_masked_frame(0x80, &expensive_call.as_bytes()[200..]);
    client.send([&first_fragment[..], ping, &last_fragment].concat()).await;
    let refusal = read_json_frame(&mut client).await;
    assert_eq!(refusal["id"], 1);
    assert_eq!(refusal["error"]["data"]["code"], "per_request_exceeded");

    client.send(build_text_frame(&build_raw_transaction_call())).await;
    assert_eq!(read_json_frame(&mut client).await["error"]["data"]["code"], "payment_unpriced");

    // Only the ping and the admitted call reach the server.
    let cheap_call = build_paid_tool_call(2, "Oslo", 1);
    client.send(build_text_frame(&cheap_call)).await;
    assert_eq!(
        server.read_bytes(6 + build_text_frame(&cheap_call).len()).await,
        [&ping[..], &build_text_frame(&cheap_call)].concat()
    );

    let failure = json!({ "id": 2, "error": { "code": -32603, "message": "x".repeat(200) } });
    server.send(build_text_frame(&failure)).await;
    assert_eq!(read_json_frame(&mut client).await, failure);

    // A retry after the failure carries the first authorization.
    client.send(build_text_frame(&build_paid_tool_call(3, "Oslo", 1))).await;
    let retry = read_json_frame(&mut server).await;
    assert_eq!(retry["id"], 3);
    assert_eq!(get_payment(&retry), get_payment(&cheap_call));

    server.send(build_text_frame(&build_paid_reply(&json!(3)))).await;
    read_json_frame(&mut client).await;
    let payments = crate::support::wait_until("the payment is delivered", || {
        let payments = home.wait_for_payments();
        (payments[0]["delivery"] == "delivered").then_some(payments)
    });
    assert_eq!(payments.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn next_websocket_message_marks_unknown_protocol_payment_delivered() {
    let seller = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let mut client = RawHttpConnection::open(&proxy, &seller.origin).await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    client.send_request_head("GET /ws", upgrade).await;
    let (mut server, _) = seller.accept_request().await;
    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\n")).await;
    assert_eq!(client.read_head().await.status(), 101);

    for _ in 0..2 {
        let order = json!({ "type": "buy", "payment": sign_payment_cents(1) });
        client.send(build_masked_frame(0x81, order.to_string().as_bytes())).await;
        assert_eq!(read_json_frame(&mut server).await, order);
        server.send(build_masked_frame(0x81, json!({ "goods": "x".repeat(200) }).to_string().as_bytes())).await;
        read_json_frame(&mut client).await;
    }

    assert_eq!(home.get_payment_column("delivery"), ["delivered", "delivered"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_tool_quote_and_refuses_in_mcp_format_within_session() {
    let challenge = build_challenge(&[build_offer_cents(1)]);
    let payment_required_reply = json!({ "id": 1, "result": { "isError": true, "structuredContent": challenge } });
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, move |_| {
        Response::builder()
            .header("content-type", "application/json")
            .body(build_full_body(payment_required_reply.to_string()))
            .unwrap()
    })
    .await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let post = |message: Value| proxy.build_client().post(seller.url("mcp.test/mcp")).json(&message);
    TestResponse::fetch(post(json!({ "id": 1, "method": "tools/call", "params": { "name": "weather" } }))).await;

    let without_session = TestResponse::fetch(post(build_paid_tool_call(2, "Oslo", 2))).await;
    assert_eq!(without_session.status, 403);
    assert_eq!(without_session.outcome_code(), "above_quote");

    let request = post(build_paid_tool_call(3, "Oslo", 2)).header("mcp-protocol-version", "2025-11-25");
    let in_session = TestResponse::fetch(request).await;
    let reply = in_session.parse_json();
    assert_eq!(in_session.status, 200);
    assert_eq!(reply["id"], 3);
    assert_eq!(reply["result"]["isError"], true);
    assert!(reply["result"]["content"][0]["text"].as_str().unwrap().contains("above_quote"));
    assert_eq!(seller.received_requests().len(), 1);
    assert_eq!(home.get_daily_spend(), "0.00");
}
