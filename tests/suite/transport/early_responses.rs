//! Informational responses, and final responses that arrive before the request has ended.

use std::future::poll_fn;

use super::*;
use crate::support::{origin::MockOrigin, raw::*};

const EXPECT_CONTINUE_HEADERS: &str = "Expect: 100-continue\r\nContent-Length: 5\r\n";

#[tokio::test(flavor = "multi_thread")]
async fn sends_100_continue_once_with_or_without_origin_support() {
    let (_home, proxy) = start_proxy("");
    for interim in ["HTTP/1.1 100 Continue\r\n\r\n", ""] {
        let (mut client, mut server) =
            start_exchange(&proxy, OriginProtocol::Http1, "PUT /", EXPECT_CONTINUE_HEADERS).await;
        server.send(interim).await;
        assert_eq!(client.read_head().await.status(), 100);
        client.send("hello").await;
        assert_eq!(server.read_bytes(5).await, b"hello");
        server.send(OK_RESPONSE).await;
        let response = client.read_message().await;
        assert_eq!(response.text(), "ok");
        assert_eq!(response.header("connection"), None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rejection_instead_of_continue_skips_upload_and_closes_connection() {
    let (_home, proxy) = start_proxy("");
    let (mut client, mut server) =
        start_exchange(&proxy, OriginProtocol::Http1, "PUT /", EXPECT_CONTINUE_HEADERS).await;
    server.send("HTTP/1.1 401 Unauthorized\r\nContent-Length: 2\r\n\r\nno").await;
    let response = client.read_message().await;
    assert_eq!(response.status(), 401);
    assert_eq!(response.text(), "no");
    assert_eq!(response.header("connection"), Some("close"));

    drop(client);
    assert!(server.is_at_eof().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_informational_responses_to_http1_and_http2_clients() {
    let (_home, proxy) = start_proxy("");
    let hints = "HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\nConnection: keep-alive\r\n\r\n";
    let (mut client, mut server) = start_exchange(&proxy, OriginProtocol::Http1, "GET /", "").await;
    server.send(hints).await;
    assert_eq!(client.read_head().await.head, "HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n");

    server.send(OK_RESPONSE).await;
    assert_eq!(client.read_message().await.text(), "ok");

    // An HTTP/2 client with an HTTP/1.1 origin.
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;
    let mut put = build_http2_request("PUT", &origin, "/");
    put.headers_mut().insert("expect", "100-continue".parse().unwrap());
    let (mut response, _upload) = connect_http2(&proxy, &origin).await.send_request(put, false).unwrap();
    let mut server = origin.accept_request().await.0;
    for (interim, expected_status) in [(hints, 103), ("HTTP/1.1 100 Continue\r\n\r\n", 100)] {
        server.send(interim).await;
        let informational = await_with_timeout(poll_fn(|cx| response.poll_informational(cx))).await;
        assert_eq!(informational.unwrap().unwrap().status(), expected_status);
    }

    // An HTTP/1.1 client with an HTTP/2 origin.
    let origin = ManualOrigin::start(OriginProtocol::Http2).await;
    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send_request_head("GET /", "").await;
    let (_request, mut responder) = origin.accept_http2().await.accept_stream().await;
    responder.send_informational(build_status_response(103)).unwrap();
    assert_eq!(client.read_head().await.status(), 103);

    responder.send_response(build_status_response(204), true).unwrap();
    assert_eq!(client.read_head().await.status(), 204);
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_mid_upload_rejection_when_origin_disconnects() {
    let (_home, proxy) = start_proxy("");
    let body = generate_test_bytes(4 << 20);
    for protocol in HTTP1_PROTOCOLS {
        let origin = MockOrigin::start_raw(protocol, async |io| {
            let mut server = RawHttpConnection::new(io);
            server.read_head().await;
            server.read_bytes(300_000).await;
            server.send("HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno").await;
        })
        .await;

        // Whether the proxy next writes or reads is a race, so the exchange is repeated. Like most clients, this one
        // writes the whole body before it reads.
        for _ in 0..15 {
            let mut client = RawHttpConnection::open(&proxy, &origin).await;
            client.send_request_head("PUT /", &format!("Content-Length: {}\r\n", body.len())).await;
            client.send(&body).await;
            let response = client.read_message().await;
            assert_eq!(response.status(), 413);
            assert_eq!(response.text(), "no");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_mid_upload_rejection_from_http2_origin() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_streaming(OriginProtocol::Http2, async |_| {
        Ok(http::Response::builder().status(401).body(crate::support::origin::build_full_body("no")).unwrap())
    })
    .await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send_request_head("PUT /", "Content-Length: 9000000\r\n").await;
    client.send(generate_test_bytes(4 << 20)).await;
    let response = client.read_message().await;
    assert_eq!(response.status(), 401);
    assert_eq!(response.text(), "no");

    let (response, mut upload) =
        connect_http2(&proxy, &origin).await.send_request(build_http2_request("PUT", &origin, "/"), false).unwrap();
    // The response may already have arrived and closed the stream.
    drop(upload.send_data(generate_test_bytes(4 << 20), false));
    let response = await_with_timeout(response).await.unwrap();
    assert_eq!(response.status(), 401);
    assert_eq!(read_http2_body(response.into_body()).await.unwrap().0, b"no");
}

#[tokio::test(flavor = "multi_thread")]
async fn continues_upload_after_early_response_while_origin_reads() {
    let (_home, proxy) = start_proxy("");
    let (mut client, mut server) =
        start_exchange(&proxy, OriginProtocol::Http1, "PUT /", "Content-Length: 5\r\n").await;
    server.send(OK_RESPONSE).await;
    assert_eq!(client.read_message().await.text(), "ok");

    client.send("hello").await;
    assert_eq!(server.read_bytes(5).await, b"hello");

    let origin = ManualOrigin::start(OriginProtocol::Http2).await;
    let (response, mut upload) =
        connect_http2(&proxy, &origin).await.send_request(build_http2_request("PUT", &origin, "/"), false).unwrap();
    let (request, mut responder) = origin.accept_http2().await.accept_stream().await;
    responder.send_response(build_status_response(202), true).unwrap();
    assert_eq!(await_with_timeout(response).await.unwrap().status(), 202);

    upload.send_data("hello".into(), true).unwrap();
    assert_eq!(read_http2_body(request.into_body()).await.unwrap().0, b"hello");
}
