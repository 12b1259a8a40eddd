//! Model responses are metered while they stream, without being modified, delayed or stored.

use std::fs;

use super::*;
use crate::support::{
    raw::{self, ManualOrigin, RawHttpConnection},
    x402::*,
};

const STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const FIRST_EVENT: &str = "data: {\"model\":\"m\",\"choices\":[{\"delta\":{\"content\":\"12345678\"}}]}\n\n";
const LAST_EVENTS: &str = "data: {\"usage\":{\"prompt_tokens\":1000,\"completion_tokens\":100}}\n\ndata: [DONE]\n\n";

/// Sends a chat request and reads all of it at the origin. Returns the client's and the server's connection.
async fn start_chat_call(
    proxy: &crate::support::binary::ProxyProcess,
    manual_origin: &ManualOrigin,
) -> (RawHttpConnection, RawHttpConnection) {
    let mut client = RawHttpConnection::open(proxy, &manual_origin.origin).await;
    let body = format!("{:<400}", build_chat_request("m").to_string());
    client.send_request_head("POST /v1/chat/completions", "Content-Length: 400\r\n").await;
    client.send(&body).await;
    let (mut server, _) = manual_origin.accept_request().await;
    assert_eq!(server.read_bytes(400).await, body.as_bytes());
    (client, server)
}

/// Sends the response head and [`FIRST_EVENT`] from `server`, and reads them at `client`.
async fn begin_stream(client: &mut RawHttpConnection, server: &mut RawHttpConnection) {
    server.send(STREAM_HEAD).await;
    client.read_head().await;
    // The first half of the event is forwarded before the second half is sent.
    for fragment in <[&str; 2]>::from(FIRST_EVENT.split_at(20)) {
        server.send_chunk(fragment).await;
        assert_eq!(client.read_chunk().await, fragment.as_bytes());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn meters_every_protocol_and_encoding_without_modifying_or_storing_content() {
    let home = TestHome::with_database(None, PRICE_POLICY);
    let proxy = home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--log-level", "trace"]);

    let large_reply = set_json_pointer(build_chat_reply(&json!("m")), "/choices", json!(["PRIVATE ".repeat(200_000)]))
        .to_string()
        .into_bytes();
    let stream = [FIRST_EVENT, LAST_EVENTS].concat().into_bytes();
    let zstd = zstd::encode_all(&stream[..], 1).unwrap();
    let mut call_count = 0;

    for (encoding, body) in [
        ("gzip", compress_gzip(&large_reply)),
        ("gzip", compress_gzip(&stream)),
        ("zstd", zstd),
        ("identity", large_reply),
    ] {
        for (protocol, alpn) in [
            (OriginProtocol::Plaintext, "http/1.1"),
            (OriginProtocol::Http1, "h2"),
            (OriginProtocol::Http2, "http/1.1"),
            (OriginProtocol::Http2, "h2"),
        ] {
            let response_body = body.clone();
            let handler = move |_: &_| {
                Response::builder()
                    .header("content-encoding", encoding)
                    .body(build_full_body(response_body.clone()))
                    .unwrap()
            };
            let origin = MockOrigin::start_with_handler(protocol, handler).await;
            let request =
                proxy.build_client_with("", alpn).post(origin.url(CHAT_ENDPOINT)).json(&build_chat_request("m"));
            assert!(TestResponse::fetch(request).await.body == body);
            assert_eq!(origin.received_requests()[0].body(), &build_chat_request("m").to_string());
            call_count += 1;
        }
    }

    let fields = ["name", "model_usd", "input_tokens", "output_tokens", "estimated_calls"];
    assert_eq!(format_rows(&wait_for_call_count(&home, call_count)["models"], &fields), ["m 1.60 16000 1600 0"]);

    let ledger_bytes = ["ledger.db", "ledger.db-wal"].map(|name| fs::read(home.file_path(name)).unwrap()).concat();
    assert!(memchr::memmem::find(&ledger_bytes, b"PRIVATE").is_none());
    assert!(!proxy.log().contains("PRIVATE"));
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_call_before_forwarding_last_event() {
    let manual_origin = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy(&format!("{PRICE_POLICY}models.max_daily = 0.1"));
    let proxy = home.start_proxy();

    let (mut client, mut server) = start_chat_call(&proxy, &manual_origin).await;
    begin_stream(&mut client, &mut server).await;
    server.send_chunk(LAST_EVENTS).await;
    assert_eq!(client.read_chunk().await, LAST_EVENTS.as_bytes());

    let outcome = call_model(&proxy.build_client(), &manual_origin.origin.url(CHAT_ENDPOINT), "m").await;
    assert_eq!(outcome, "model_budget_exceeded");
}

#[tokio::test(flavor = "multi_thread")]
async fn estimates_usage_of_call_that_reports_none() {
    for rules in ["", "models.max_daily = 5"] {
        let manual_origin = ManualOrigin::start(OriginProtocol::Http1).await;
        let home = TestHome::with_policy(&format!("{PRICE_POLICY}{rules}"));
        let proxy = home.start_proxy();

        let wait_for_estimates = |call_count| {
            let fields = ["estimated_calls", "input_tokens", "output_tokens", "model_usd"];
            format_rows(&wait_for_call_count(&home, call_count)["models"], &fields)
        };

        // An HTTP/2 client cancels explicitly, whereas one that closes an HTTP/1 connection may still be reading.
        let mut sender = raw::connect_http2(&proxy, &manual_origin).await;
        let mut send = async || {
            let request = raw::build_http2_request("POST", &manual_origin, "/v1/chat/completions");
            let (response, mut stream) = sender.send_request(request, false).unwrap();
            stream.send_data(format!("{:>400}", build_chat_request("m").to_string()).into(), true).unwrap();
            let (mut server, _) = manual_origin.accept_request().await;
            assert_eq!(server.read_chunk().await.len(), 400);
            (response, server)
        };

        // The client cancels during the response.
        let (response, mut server) = send().await;
        server.send(STREAM_HEAD).await;
        server.send_chunk(FIRST_EVENT).await;
        assert_eq!(raw::read_http2_data(response.await.unwrap().body_mut()).await.unwrap().unwrap(), FIRST_EVENT);

        // The proxy closes the upstream connection, which stops the generation.
        let _ = server.read_to_end().await;
        assert_eq!(wait_for_estimates(1), ["1 100 2 0.006"]);

        // The origin disconnects during the response.
        let (mut client, mut server) = start_chat_call(&proxy, &manual_origin).await;
        begin_stream(&mut client, &mut server).await;
        drop(server);
        assert_eq!(wait_for_estimates(2), ["2 200 4 0.012"]);

        // The client cancels before the response starts.
        let (response, _silent_server) = send().await;
        drop(response);
        assert_eq!(wait_for_estimates(3), ["3 300 4 0.017"]);
        assert!(home.run(&["stats"]).stdout.contains("0.017 USD in 3 model calls (3 estimated)"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn does_not_count_errors_or_non_model_requests() {
    let origin = start_provider(OriginProtocol::Http2).await;
    let home = TestHome::with_policy(PRICE_POLICY);
    let failing_origin = MockOrigin::start_with_handler(OriginProtocol::Http2, |_| {
        Response::builder().status(429).body(build_full_body("{}")).unwrap()
    })
    .await;
    let proxy = home.start_proxy();
    let (_socket, closed_port) = raw::reserve_closed_port();
    let client = proxy.build_client();

    assert_eq!(call_model(&client, &failing_origin.url(CHAT_ENDPOINT), "m").await, "429");
    assert_ne!(call_model(&client, &format!("https://a.test:{closed_port}/v1/chat/completions"), "m").await, "200");
    assert_eq!(call_model(&client, &origin.url("a.test/v1/messages/count_tokens"), "m").await, "200");

    TestResponse::fetch(client.post(origin.url("a.test/channels/1/messages")).json(&json!({ "content": "hi" }))).await;
    assert_eq!(call_model(&client, &origin.url(CHAT_ENDPOINT), "last").await, "200");
    assert_eq!(format_rows(&wait_for_call_count(&home, 1)["models"], &["name"]), ["last"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn paid_call_counts_once_and_ignored_payment_does_not_hide_usage() {
    let handler = |request: &http::Request<_>| {
        if has_payment_header(request) {
            Response::new(build_full_body(build_chat_reply(&json!("m")).to_string()))
        } else {
            build_402_response(&[build_offer_cents(1)])
        }
    };
    let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, handler).await;
    let home = TestHome::with_policy(PRICE_POLICY);
    let origin_with_receipts =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(200, true, "{}")).await;
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let send_paid_call = async |url: String| {
        let request = client
            .post(url)
            .json(&build_chat_request("m"))
            .header("payment-signature", encode_json_header(&sign_payment_cents(1)));
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), "200");
    };

    assert_eq!(call_model(&client, &origin.url(CHAT_ENDPOINT), "m").await, "402");
    send_paid_call(origin.url(CHAT_ENDPOINT)).await;
    send_paid_call(origin_with_receipts.url("b.test/v1/chat/completions")).await;
    send_paid_call(origin.url("c.test/v1/chat/completions")).await;

    let stats = wait_for_call_count(&home, 1);
    assert_eq!(format_rows(&stats["agents"], &["x402_usd", "model_usd", "estimated_calls"]), ["0.03 0.10 0"]);
}

/// Usage is serialized when it crosses the control socket of `sentinel run`.
#[test]
fn usage_with_invalid_model_name_survives_serialization() {
    use sentinel_core::model::{MeteredCall, ModelRegistry, UsageAccumulator};

    let mut accumulator = UsageAccumulator::default();
    accumulator.record_event(&super::build_chat_reply(&"Large 2 (beta)".into()));
    let accumulator: UsageAccumulator = serde_json::from_str(&serde_json::to_string(&accumulator).unwrap()).unwrap();
    let call = ModelRegistry::default().meter_call(&accumulator, None, Default::default());
    let call: MeteredCall = serde_json::from_str(&serde_json::to_string(&call).unwrap()).unwrap();

    assert_eq!(call.model.as_str(), "(other)");
    assert_eq!(call.usage.input, 1000);
    assert_eq!(call.cost, None);
}
