//! On SIGTERM, in-flight requests finish and nothing else delays the exit.

use rustix::process::Signal;

use super::*;
use crate::support::{origin::MockOrigin, raw::*};

fn assert_exits_gracefully(mut proxy: ProxyProcess) {
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
    // The proxy logs `cut_off` when the drain timeout aborts a request.
    assert!(!proxy.log().contains("cut_off"));
}

#[tokio::test(flavor = "multi_thread")]
async fn finishes_in_flight_requests_and_closes_idle_connections() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;

    let mut idle_connections = [
        RawHttpConnection::connect_to_proxy(&proxy).await,
        RawHttpConnection::open(&proxy, &origin).await,
        RawHttpConnection::open_tunnel(&proxy, "a.test:1").await,
    ];
    assert_eq!(idle_connections[1].get("/").await.text(), "ok");

    let _idle_http2 = connect_http2(&proxy, &origin).await;
    let (mut client, mut server) =
        start_exchange(&proxy, OriginProtocol::Http1, "POST /", "Content-Length: 2\r\n").await;

    proxy.send_signal(Signal::TERM);
    for connection in &mut idle_connections {
        assert!(connection.is_at_eof().await);
    }

    client.send("ab").await;
    assert_eq!(server.read_bytes(2).await, b"ab");

    server.send(OK_RESPONSE).await;
    let response = client.read_message().await;
    assert_eq!(response.text(), "ok");
    assert_eq!(response.header("connection"), Some("close"));

    drop(client);
    assert_exits_gracefully(proxy);
}

#[tokio::test(flavor = "multi_thread")]
async fn completes_downloads_during_drain() {
    let body = generate_test_bytes(8 << 20);
    let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, |_| {
        http::Response::new(crate::support::origin::build_full_body(generate_test_bytes(8 << 20)))
    })
    .await;
    let (_home, proxy) = start_proxy("");

    let mut http1_client = RawHttpConnection::open(&proxy, &origin).await;
    http1_client.send_request_head("GET /", "").await;
    http1_client.read_head().await;
    let mut http2_response = proxy.build_client_with("", "h2").get(origin.url("a.test")).send().await.unwrap();

    proxy.send_signal(Signal::TERM);
    proxy.wait_for_log_event("event", "draining");
    assert!(http1_client.read_to_end_slowly().await == body);

    drop(http1_client);
    let mut received = Vec::new();
    while let Some(chunk) = http2_response.chunk().await.unwrap() {
        received.extend_from_slice(&chunk);
    }
    assert!(received == body);
    assert_exits_gracefully(proxy);
}

#[tokio::test(flavor = "multi_thread")]
async fn aborts_request_that_exceeds_drain_timeout() {
    let home = TestHome::with_policy("");
    let mut proxy = home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--drain", "1s"]);

    let (mut client, _server) = start_exchange(&proxy, OriginProtocol::Plaintext, "GET /", "").await;
    proxy.send_signal(Signal::TERM);
    assert!(client.is_at_eof().await);
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
    proxy.wait_for_log_event("event", "cut_off");
}
