//! Relayed connections: WebSockets and `network.tunnel` hosts. No other traffic is relayed.

use http::Version;
use hyper_util::rt::TokioIo;

use super::*;
use crate::support::{
    origin::{MockOrigin, ORIGIN_CA, build_full_body},
    raw::*,
    x402::*,
};

const UPGRADE_HEADERS: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n";
const SWITCHING_RESPONSE: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
const TUNNEL_POLICY: &str = "network.tunnel = ['a.test']";

/// Returns an unmasked binary WebSocket frame with `payload`.
fn build_binary_frame(payload: impl AsRef<[u8]>) -> Vec<u8> {
    [&[0x82, 127], &(payload.as_ref().len() as u64).to_be_bytes()[..], payload.as_ref()].concat()
}

/// Completes a WebSocket handshake through `proxy`, and returns the client's and the server's connection.
async fn open_websocket(proxy: &ProxyProcess, protocol: OriginProtocol) -> (RawHttpConnection, RawHttpConnection) {
    let (mut client, mut server) = start_exchange(proxy, protocol, "GET /", UPGRADE_HEADERS).await;
    server.send([SWITCHING_RESPONSE.as_bytes(), &build_binary_frame("hello")].concat()).await;
    assert_eq!(client.read_head().await.status(), 101);
    assert_eq!(client.read_bytes(15).await, build_binary_frame("hello"));
    (client, server)
}

/// Opens a tunnel through `proxy` to a new origin, and returns the client's and the server's connection.
async fn open_raw_tunnel(proxy: &ProxyProcess) -> (RawHttpConnection, RawHttpConnection) {
    let origin = ManualOrigin::start(OriginProtocol::Plaintext).await;
    (RawHttpConnection::open(proxy, &origin).await, origin.accept().await)
}

#[tokio::test(flavor = "multi_thread")]
async fn relays_websocket_to_origin_that_also_offers_http2() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_streaming(OriginProtocol::Http2, async |mut request| {
        if request.version() == Version::HTTP_2 {
            return Ok(http::Response::new(build_full_body("h2")));
        }
        let key = request.headers()["sec-websocket-key"].clone();
        tokio::spawn(async move {
            let (mut reader, mut writer) =
                tokio::io::split(TokioIo::new(hyper::upgrade::on(&mut request).await.unwrap()));
            tokio::io::copy(&mut reader, &mut writer).await
        });
        let response = http::Response::builder().status(101).header("connection", "upgrade");
        Ok(response.header("upgrade", "websocket").header("sec-websocket-accept", key).body(build_full_body(""))?)
    })
    .await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    assert_eq!(client.get("/").await.text(), "h2");

    client.send_request_head("GET /", UPGRADE_HEADERS).await;
    let response = client.read_head().await;
    assert_eq!(response.status(), 101);
    assert_eq!(response.header("sec-websocket-accept"), Some("a2V5"));

    for frame in [generate_test_bytes(1), generate_test_bytes(60_000)].map(build_binary_frame) {
        client.send(&frame).await;
        assert!(client.read_bytes(frame.len()).await == frame);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn checks_payment_on_handshake_and_forwards_declined_upgrade() {
    let (home, proxy) = start_proxy("payments.max_daily = 0.01");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;

    let build_paid_headers =
        || format!("{UPGRADE_HEADERS}Payment-Signature: {}\r\n", encode_json_header(&sign_payment_cents(1)));
    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send_request_head("GET /", &build_paid_headers()).await;
    let (mut server, request) = origin.accept_request().await;
    server.send(SWITCHING_RESPONSE).await;
    assert!(request.header("payment-signature").is_some());
    assert_eq!(client.read_head().await.status(), 101);
    assert_eq!(home.get_daily_spend(), "0.01");

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send_request_head("GET /", &build_paid_headers()).await;
    assert_eq!(client.read_message().await.outcome_code(), "daily_budget_exceeded");
    assert_eq!(origin.connection_count(), 1);

    client.send_request_head("GET /", UPGRADE_HEADERS).await;
    origin.accept_request().await.0.send("HTTP/1.1 426 Upgrade Required\r\nContent-Length: 2\r\n\r\nno").await;
    assert_eq!(client.read_message().await.text(), "no");

    client.send_request_head("GET /", &build_paid_headers()).await;
    assert_eq!(client.read_message().await.outcome_code(), "daily_budget_exceeded");
}

#[tokio::test(flavor = "multi_thread")]
async fn non_websocket_upgrade_opens_no_tunnel() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Plaintext).await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    for (offered, forwarded) in [("h2c", None), ("h2c, websocket", Some("websocket"))] {
        let headers = format!("Connection: Upgrade, HTTP2-Settings\r\nUpgrade: {offered}\r\nHTTP2-Settings: AA\r\n");
        client.send_request_head("GET /", &headers).await;
        let (mut server, request) = origin.accept_request().await;
        assert_eq!(request.header("upgrade"), forwarded);
        assert_eq!(request.header("http2-settings"), None);
        server.send(SWITCHING_RESPONSE.replace("websocket", "h2c")).await;
        assert_eq!(client.read_message().await.outcome_code(), "connection_broken");
        assert!(server.is_at_eof().await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_half_close_in_one_direction_only() {
    let (_home, proxy) = start_proxy("");
    let (_tunnel_home, tunnel_proxy) = start_proxy(TUNNEL_POLICY);

    let body = build_binary_frame(generate_test_bytes(1 << 20));
    for client_first in [true, false] {
        let plaintext_connections = open_websocket(&proxy, OriginProtocol::Plaintext).await;
        let tls_connections = open_websocket(&proxy, OriginProtocol::Http1).await;
        for (client, server) in [plaintext_connections, tls_connections, open_raw_tunnel(&tunnel_proxy).await] {
            let (mut closing_side, mut responding_side) =
                if client_first { (client, server) } else { (server, client) };
            closing_side.send(build_binary_frame("last")).await;
            closing_side.shutdown_write().await;
            assert_eq!(responding_side.read_to_end().await.unwrap(), build_binary_frame("last"));

            let respond = async {
                responding_side.send(&body).await;
                responding_side.shutdown_write().await;
                drop(responding_side);
            };
            assert!(tokio::join!(closing_side.read_to_end_slowly(), respond).0 == body);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_reset_through_tunnel() {
    let (_home, proxy) = start_proxy(TUNNEL_POLICY);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client =
        RawHttpConnection::open_tunnel(&proxy, &format!("a.test:{}", listener.local_addr().unwrap().port())).await;
    await_with_timeout(listener.accept()).await.unwrap().0.set_zero_linger().unwrap();
    assert_eq!(client.read_to_end().await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test(flavor = "multi_thread")]
async fn tunnel_preserves_origin_certificate_and_allows_server_first_protocols() {
    let (_home, proxy) = start_proxy(TUNNEL_POLICY);
    let origin = MockOrigin::start_echo(OriginProtocol::Http1).await;

    let tunnel = RawHttpConnection::open_tunnel(&proxy, &origin.authority("a.test")).await;
    let mut client = RawHttpConnection::new(
        tunnel.handshake_tls(build_tls_config_with_roots(ORIGIN_CA.certificates()), "a.test").await.unwrap(),
    );
    assert_eq!(client.get("/").await.text(), "ok");

    let (mut client, mut server) = open_raw_tunnel(&proxy).await;
    server.send("220 ready").await;
    assert_eq!(client.read_bytes(9).await, b"220 ready");

    let (_socket, port) = reserve_closed_port();
    let response = RawHttpConnection::connect_to_proxy(&proxy).await.send_connect(&format!("a.test:{port}")).await;
    assert_eq!(response.outcome_code(), "connect_failed");
}

#[tokio::test(flavor = "multi_thread")]
async fn closes_relay_when_policy_no_longer_allows_it() {
    for (initial_rules, revoking_rules) in
        [(TUNNEL_POLICY, ""), ("", "network.denied_domains = ['a.test']"), ("", "agents.ann.token = 'a'")]
    {
        let (home, proxy) = start_proxy(initial_rules);
        let (mut client, mut server) = if initial_rules == TUNNEL_POLICY {
            open_raw_tunnel(&proxy).await
        } else {
            open_websocket(&proxy, OriginProtocol::Http1).await
        };
        // An unrelated edit leaves the relay open.
        apply_policy(&home, &proxy, &format!("{initial_rules}\npayments.max_daily = 1"));
        client.send(build_binary_frame("a")).await;
        assert_eq!(server.read_bytes(11).await, build_binary_frame("a"));

        apply_policy(&home, &proxy, revoking_rules);
        drop(client.try_send(build_binary_frame("b")).await);
        assert!(server.is_at_eof().await, "{revoking_rules}");
        assert!(client.is_at_eof().await, "{revoking_rules}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_non_http_connect_and_names_tunnel_setting() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Plaintext).await;

    for first_bytes in [&b"SSH-2.0-OpenSSH_9.6\r\n"[..], b"\0\0\0\x08\x04\xd2\x16\x2f", b"*1\r\n$4\r\nPING\r\n"] {
        let mut client = RawHttpConnection::open(&proxy, &origin).await;
        client.send(first_bytes).await;
        let response = client.read_message().await;
        assert_eq!(response.status(), 403);
        assert_eq!(response.outcome_code(), "not_http");
        assert!(response.text().contains("a.test in network.tunnel"));
        assert!(client.is_at_eof().await);
    }
    assert_eq!(origin.connection_count(), 0);
}
