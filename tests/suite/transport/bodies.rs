//! A body is forwarded completely, or its truncation is visible to the receiver.

use bytes::Bytes;
use http::HeaderMap;

use super::*;
use crate::support::raw::*;

fn build_checksum_trailers() -> HeaderMap {
    HeaderMap::from_iter([("x-sum".parse().unwrap(), "7".parse().unwrap())])
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_http1_chunks_and_trailers_in_both_directions() {
    let (_home, proxy) = start_proxy("");
    let headers = "TE: trailers\r\nTrailer: X-Sum\r\nTransfer-Encoding: chunked\r\n";
    let body = "2;note=1\r\nab\r\n1\r\nc\r\n0\r\nX-Sum: 7\r\n\r\n";
    for protocol in HTTP1_PROTOCOLS {
        let origin = ManualOrigin::start(protocol).await;
        let mut client = RawHttpConnection::open(&proxy, &origin).await;
        client.send_request_head("GET /", headers).await;
        client.send(body).await;
        let mut server = origin.accept().await;
        let request = server.read_message().await;
        server.send(format!("HTTP/1.1 200 OK\r\n{headers}\r\n{body}")).await;
        for message in [request, client.read_message().await] {
            assert_eq!(message.text(), "abc");
            assert_eq!(message.trailers, "x-sum: 7\r\n");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_trailers_between_http1_client_and_http2_origin() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http2).await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send_request_head("POST /", "TE: trailers\r\nTransfer-Encoding: chunked\r\n").await;
    client.send("3\r\nabc\r\n0\r\nX-Sum: 7\r\n\r\n").await;
    let (request, mut responder) = origin.accept_http2().await.accept_stream().await;
    assert_eq!(read_http2_body(request.into_body()).await.unwrap(), (b"abc".into(), build_checksum_trailers()));

    // HTTP/2 allows `content-length` together with trailers, and HTTP/1.1 does not.
    let head = http::Response::builder().header("trailer", "x-sum").header("content-length", 3).body(()).unwrap();
    let mut reply = responder.send_response(head, false).unwrap();
    reply.send_data("def".into(), false).unwrap();
    reply.send_trailers(build_checksum_trailers()).unwrap();
    let response = client.read_message().await;
    assert_eq!(response.text(), "def");
    assert_eq!(response.trailers, "x-sum: 7\r\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_trailers_between_http2_client_and_http1_origin() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;

    let mut post = build_http2_request("POST", &origin, "/");
    post.headers_mut().insert("trailer", "x-sum".parse().unwrap());
    post.headers_mut().insert("content-length", 3.into());
    let (response, mut upload) = connect_http2(&proxy, &origin).await.send_request(post, false).unwrap();
    upload.send_data("abc".into(), false).unwrap();
    upload.send_trailers(build_checksum_trailers()).unwrap();
    let mut server = origin.accept().await;
    let request = server.read_message().await;
    assert_eq!(request.text(), "abc");
    assert_eq!(request.trailers, "x-sum: 7\r\n");

    server.send(format!("{CHUNKED_RESPONSE_HEAD}3\r\ndef\r\n0\r\nX-Sum: 7\r\n\r\n")).await;
    assert_eq!(
        read_http2_body(await_with_timeout(response).await.unwrap().into_body()).await.unwrap(),
        (b"def".into(), build_checksum_trailers())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_close_delimited_response_and_keeps_client_connection() {
    let (_home, proxy) = start_proxy("");
    let body = generate_test_bytes(200_000);
    for protocol in HTTP1_PROTOCOLS {
        let origin = ManualOrigin::start(protocol).await;
        let mut client = RawHttpConnection::open(&proxy, &origin).await;
        for version in ["1.0", "1.1"] {
            client.send_request_head("GET /", "").await;
            let mut server = origin.accept_request().await.0;
            let serve = async {
                server.send([format!("HTTP/{version} 200 OK\r\n\r\n").as_bytes(), &body].concat()).await;
                drop(server);
            };
            assert!(tokio::join!(client.read_message(), serve).0.body == body);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_reader_receives_full_response_after_origin_closes() {
    let (_home, proxy) = start_proxy("");
    // The largest bodies exceed the kernel's socket buffers. In the last case, the request body is sent only after the
    // response has started.
    for (length, headers, half_close) in [
        (1 << 20, "Connection: close\r\n", false),
        (1 << 20, "", true),
        (8 << 20, "Connection: close\r\n", true),
        (8 << 20, "Content-Length: 5\r\n", true),
    ] {
        for protocol in HTTP1_PROTOCOLS {
            let (mut client, mut server) = start_exchange(&proxy, protocol, "POST /", headers).await;
            let body = generate_test_bytes(length);
            server.send(format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n")).await;
            assert_eq!(client.read_head().await.status(), 200);

            if headers.starts_with("Content-Length") {
                client.send("hello").await;
                server.read_bytes(5).await;
            }
            if half_close {
                client.shutdown_write().await;
            }
            let serve = async {
                server.send(&body).await;
                drop(server);
            };
            let received = tokio::join!(client.read_to_end_slowly(), serve).0;
            assert!(received == body, "{protocol:?} {headers:?}: {} of {length}", received.len());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn client_may_half_close_before_response_starts() {
    let (_home, proxy) = start_proxy("");
    let body = generate_test_bytes(1 << 20);
    for protocol in HTTP1_PROTOCOLS {
        let (mut client, mut server) = start_exchange(&proxy, protocol, "GET /", "").await;
        client.shutdown_write().await;
        let reply = [b"HTTP/1.1 200 OK\r\nContent-Length: 1048576\r\n\r\n", &*body].concat();
        assert!(tokio::join!(client.read_message(), server.send(reply)).0.body == body);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn upstream_abort_reaches_http1_client_after_preceding_bytes() {
    let (_home, proxy) = start_proxy("");
    for protocol in HTTP1_PROTOCOLS {
        for truncated_response in
            [format!("{CHUNKED_RESPONSE_HEAD}3\r\nabc\r\n"), "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc".into()]
        {
            let (mut client, mut server) = start_exchange(&proxy, protocol, "GET /", "").await;
            // A malformed chunk header causes an abort in the same read as the preceding bytes.
            let suffix = if truncated_response.starts_with(CHUNKED_RESPONSE_HEAD) { "?" } else { "" };
            server.send(format!("{truncated_response}{suffix}")).await;
            drop(server);
            assert_eq!(client.read_head().await.status(), 200);

            let body = truncated_response.split_once("\r\n\r\n").unwrap().1;
            assert_eq!(client.read_bytes(body.len()).await, body.as_bytes());
            assert!(client.is_at_eof().await);
        }
    }
}

/// An HTTP/1.0 client would interpret a graceful close as the end of the body.
#[tokio::test(flavor = "multi_thread")]
async fn upstream_abort_resets_http10_client() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Plaintext).await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send("GET / HTTP/1.0\r\n\r\n").await;
    let mut server = origin.accept_request().await.0;
    server.send(format!("{CHUNKED_RESPONSE_HEAD}3\r\nabc\r\n")).await;
    client.read_head().await;
    assert_eq!(client.read_bytes(3).await, b"abc");

    drop(server);
    assert_eq!(client.read_to_end().await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_upstream_reset_to_http2_client() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http2).await;

    let response =
        connect_http2(&proxy, &origin).await.send_request(build_http2_request("GET", &origin, "/"), true).unwrap().0;
    let mut reply =
        origin.accept_http2().await.accept_stream().await.1.send_response(build_status_response(200), false).unwrap();
    reply.send_data("abc".into(), false).unwrap();
    let mut body = await_with_timeout(response).await.unwrap().into_body();
    assert_eq!(read_http2_data(&mut body).await.unwrap().unwrap(), Bytes::from("abc"));

    reply.send_reset(h2::Reason::ENHANCE_YOUR_CALM);
    assert_eq!(read_http2_body(body).await.unwrap_err().reason(), Some(h2::Reason::ENHANCE_YOUR_CALM));
}

#[tokio::test(flavor = "multi_thread")]
async fn aborted_upload_never_appears_complete() {
    let (_home, proxy) = start_proxy("");
    let (mut client, mut server) =
        start_exchange(&proxy, OriginProtocol::Http1, "POST /", "Transfer-Encoding: chunked\r\n").await;
    client.send_chunk("abc").await;
    assert_eq!(server.read_chunk().await, b"abc");

    drop(client);
    assert!(server.is_at_eof().await);

    // An HTTP/2 origin sees the abort as a stream reset.
    let origin = ManualOrigin::start(OriginProtocol::Http2).await;
    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    client.send_request_head("POST /", "Transfer-Encoding: chunked\r\n").await;
    let (request, _responder) = origin.accept_http2().await.accept_stream().await;
    drop(client);
    assert!(read_http2_body(request.into_body()).await.unwrap_err().is_reset());
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_unsupported_transfer_coding_in_both_directions() {
    let (_home, proxy) = start_proxy("");
    let (mut client, mut server) = start_exchange(&proxy, OriginProtocol::Plaintext, "GET /", "").await;
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n1\r\na\r\n0\r\n\r\n").await;
    assert_eq!(client.read_message().await.outcome_code(), "connection_broken");
    client.send_request_head("POST /", "Transfer-Encoding: gzip, chunked\r\n").await;
    assert_eq!(client.read_message().await.outcome_code(), "bad_request");
}
