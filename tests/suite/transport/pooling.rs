//! Upstream connections are pooled, and a closed one fails a request only if a retry would be unsafe.

use std::time::Duration;

use tokio::task::JoinSet;

use super::*;
use crate::support::{
    SeededRng,
    origin::{MockOrigin, build_full_body},
    raw::*,
    x402::*,
};

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_first_requests_share_one_http2_connection() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;
    let client = proxy.build_client();

    let mut request_tasks = JoinSet::new();
    for _ in 0..64 {
        request_tasks.spawn(TestResponse::fetch(client.get(origin.url("a.test"))));
    }
    assert!(request_tasks.join_all().await.iter().all(|response| response.body == "ok"));
    assert_eq!(origin.connection_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn reuses_upstream_connection_across_clients() {
    let (_home, proxy) = start_proxy("");
    for protocol in ALL_PROTOCOLS {
        let origin = MockOrigin::start_echo(protocol).await;
        for alpn in ["http/1.1", "h2", "http/1.1", "h2"] {
            let post = proxy.build_client_with("", alpn).post(origin.url("a.test")).body("body");
            assert_eq!(TestResponse::fetch(post).await.body, "body");
        }
        assert_eq!(origin.connection_count(), 1, "{protocol:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_download_does_not_block_other_streams() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, |_| {
        http::Response::new(build_full_body(generate_test_bytes(4 << 20)))
    })
    .await;

    let mut client = connect_http2(&proxy, &origin).await;
    let mut stalled_responses = Vec::new();
    let mut send_request =
        || await_with_timeout(client.send_request(build_http2_request("GET", &origin, "/"), true).unwrap().0);
    for _ in 0..4 {
        stalled_responses.push(send_request().await.unwrap());
    }

    for response in [send_request().await.unwrap(), stalled_responses.remove(0)] {
        assert!(read_http2_body(response.into_body()).await.unwrap().0 == generate_test_bytes(4 << 20));
    }
    assert_eq!(origin.connection_count(), 1);
}

/// Reads HTTP/2 frames from `server` up to and including the HEADERS frame of `stream_id`.
async fn read_until_headers_frame(server: &mut RawHttpConnection, stream_id: u8) {
    const FRAME_HEADER_LENGTH: usize = 9;
    const HEADERS_FRAME_TYPE: u8 = 1;
    loop {
        let head = server.read_bytes(FRAME_HEADER_LENGTH).await;
        server.read_bytes(usize::from(head[1]) << 8 | usize::from(head[2])).await;
        if head[3] == HEADERS_FRAME_TYPE && head[8] == stream_id {
            return;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn goaway_retries_only_unprocessed_requests() {
    // Raw HTTP/2 frames: empty SETTINGS, GOAWAY with last stream 3, and a 204 response that ends stream 1.
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GOAWAY_AFTER_STREAM_3: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0];
    const NO_CONTENT_ON_STREAM_1: [u8; 10] = [0, 0, 1, 1, 5, 0, 0, 0, 1, 0x89];
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http2).await;

    let post =
        |body| tokio::spawn(TestResponse::fetch(proxy.build_client().post(origin.url("a.test")).body::<&str>(body)));
    let completed_request = post("first");
    let mut server = origin.accept().await;
    // Skip the client's connection preface.
    server.read_bytes(24).await;
    server.send(SETTINGS).await;
    read_until_headers_frame(&mut server, 1).await;
    let accepted_request = post("second");
    read_until_headers_frame(&mut server, 3).await;
    let unprocessed_request = post("third");
    read_until_headers_frame(&mut server, 5).await;
    server.send(GOAWAY_AFTER_STREAM_3).await;

    let (request, mut responder) = origin.accept_http2().await.accept_stream().await;
    assert_eq!(read_http2_body(request.into_body()).await.unwrap().0, b"third");

    responder.send_response(build_status_response(201), true).unwrap();
    server.send(NO_CONTENT_ON_STREAM_1).await;
    assert_eq!(completed_request.await.unwrap().status, 204);
    assert_eq!(unprocessed_request.await.unwrap().status, 201);

    drop(server);
    assert_eq!(accepted_request.await.unwrap().outcome_code(), "connection_broken");
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_only_safe_requests_when_pooled_connection_closes() {
    let (home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;

    let payment = format!("Payment-Signature: {}\r\n", encode_json_header(&sign_payment_cents(1)));
    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    for (method_and_target, headers, body, is_retried) in [
        ("GET /", "", "", true),
        ("PUT /", "Content-Length: 4\r\n", "body", true),
        ("POST /", "Content-Length: 4\r\n", "body", false),
        ("GET /", &payment, "", false),
    ] {
        // Put a connection into the pool.
        client.send_request_head("GET /", "").await;
        let mut server = origin.accept_request().await.0;
        server.send(OK_RESPONSE).await;
        client.read_message().await;

        // The origin closes that connection after it has read the next request.
        client.send_request_head(method_and_target, headers).await;
        client.send(body).await;
        server.read_message().await;
        drop(server);
        if is_retried {
            let mut server = origin.accept().await;
            assert_eq!(server.read_message().await.text(), body);
            server.send("HTTP/1.1 204 X\r\nConnection: close\r\n\r\n").await;
        }
        let response = client.read_message().await;
        let expected = if is_retried { "204" } else { "connection_broken" };
        assert_eq!(response.outcome_code(), expected, "{method_and_target}");
        assert_eq!(response.text().contains("may pay twice"), headers == payment);
    }

    assert_eq!(home.wait_for_payments()[0]["state"], "unknown");
    assert_eq!(home.get_daily_spend(), "0.01");
    assert_eq!(origin.connection_count(), 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn does_not_reuse_connection_closed_while_idle() {
    let (home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Plaintext).await;

    let payment = format!("Payment-Signature: {}\r\n", encode_json_header(&sign_payment_cents(1)));
    for (method_and_target, headers) in
        [("GET /", ""), ("GET /", ""), ("POST /", "Content-Length: 0\r\n"), ("GET /", &payment)]
    {
        // The round trip of a new CONNECT follows the origin's close, so the proxy has seen the close by then.
        let mut client = RawHttpConnection::open(&proxy, &origin).await;
        client.send_request_head(method_and_target, headers).await;
        let mut server = origin.accept_request().await.0;
        server.send(OK_RESPONSE).await;
        assert_eq!(client.read_message().await.text(), "ok");
    }
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn get_requests_survive_race_with_idle_close() {
    const IDLE_TIMEOUT: Duration = Duration::from_millis(100);
    let (_home, proxy) = start_proxy("");
    let mut clients = JoinSet::new();
    let origin = MockOrigin::start_raw(OriginProtocol::Plaintext, async |io| {
        let mut server = RawHttpConnection::new(io);
        let mut timeout = crate::support::TEST_TIMEOUT;
        while tokio::time::timeout(timeout, server.is_at_eof()).await == Ok(false) {
            server.read_head().await;
            server.send(OK_RESPONSE).await;
            timeout = IDLE_TIMEOUT;
        }
    })
    .await;

    for number in 0..8 {
        let client = proxy.build_client();
        let url = origin.url(&format!("host{number}.test"));
        let mut rng = SeededRng(number);
        clients.spawn(async move {
            for _ in 0..8 {
                assert_eq!(send_get(&client, &url).await.outcome_code(), "200");
                // The next request arrives between 3 ms before and 2 ms after the origin closes the connection.
                let delay = IDLE_TIMEOUT - Duration::from_millis(3) + Duration::from_micros(rng.next_below(5000));
                tokio::time::sleep(delay).await;
            }
        });
    }
    clients.join_all().await;
}
