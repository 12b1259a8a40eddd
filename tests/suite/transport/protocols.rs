//! Every client protocol works with every origin protocol.

use http::Version;

use super::*;
use crate::support::{origin::MockOrigin, raw::*};

#[tokio::test(flavor = "multi_thread")]
async fn every_http1_request_form_reaches_every_origin() {
    let (_home, proxy) = start_proxy("");
    let body = generate_test_bytes(300_000);
    for protocol in ALL_PROTOCOLS {
        let origin = MockOrigin::start_echo(protocol).await;
        for version in ["1.1", "1.0"] {
            let tunnelled = (RawHttpConnection::open(&proxy, &origin).await, "/p?q".to_owned());
            for (mut client, target) in
                [tunnelled, (RawHttpConnection::connect_to_proxy(&proxy).await, origin.url("a.test/p?q"))]
            {
                for _ in 0..2 {
                    let headers = format!("Connection: keep-alive\r\nContent-Length: {}", body.len());
                    client.send(format!("POST {target} HTTP/{version}\r\nHost: a.test\r\n{headers}\r\n\r\n")).await;
                    client.send(&body).await;
                    let response = client.read_message().await;
                    assert!(
                        response.head.starts_with(&format!("HTTP/{version} 200")),
                        "{protocol:?} {}",
                        response.head
                    );
                    assert!(response.body == body, "{protocol:?} {target} {version}");
                }
            }
        }

        let expected = if protocol == OriginProtocol::Http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        for request in origin.received_requests() {
            assert_eq!(request.version(), expected);
            assert_eq!(request.uri().path_and_query().unwrap().as_str(), "/p?q");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http2_reaches_every_origin_with_independent_upstream_negotiation() {
    let (_home, proxy) = start_proxy("");
    let body = generate_test_bytes(3 << 20);
    for protocol in ALL_PROTOCOLS {
        let origin = MockOrigin::start_echo(protocol).await;
        let mut post = build_http2_request("POST", &origin, "/p");
        post.headers_mut().append("cookie", "a=1".parse().unwrap());
        post.headers_mut().append("cookie", "b=2".parse().unwrap());
        let (response, mut upload) = connect_http2(&proxy, &origin).await.send_request(post, false).unwrap();
        upload.send_data(body.clone(), true).unwrap();
        let echoed_body = read_http2_body(await_with_timeout(response).await.unwrap().into_body()).await.unwrap().0;
        assert!(echoed_body == body, "{protocol:?}");

        let received = &origin.received_requests()[0];
        if protocol == OriginProtocol::Http1 {
            assert_eq!(received.version(), Version::HTTP_11);
            assert_eq!(received.headers()["host"], origin.authority("a.test"));
            assert_eq!(received.headers()["cookie"], "a=1; b=2");
        } else {
            assert_eq!(received.version(), Version::HTTP_2);
            assert_eq!(received.uri().to_string(), origin.url("a.test/p"));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http10_needs_no_host_header_and_receives_no_chunks() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Plaintext).await;

    let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
    client.send(format!("GET {} HTTP/1.0\r\n\r\n", origin.url("a.test/"))).await;
    let (mut server, request) = origin.accept_request().await;
    assert_eq!(request.header("host"), Some(&*origin.authority("a.test")));

    server.send(format!("{CHUNKED_RESPONSE_HEAD}2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")).await;
    assert_eq!(client.read_to_end().await.unwrap(), b"HTTP/1.0 200 OK\r\n\r\nabc");
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_request_pipelined_after_connect() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;

    let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
    let connect = format!("CONNECT {} HTTP/1.0\r\n\r\n", origin.authority("a.test"));
    client.send(connect + "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").await;
    assert_eq!(client.read_head().await.status(), 200);
    assert_eq!(client.read_message().await.text(), "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn challenges_unauthenticated_connect_and_accepts_retry_on_same_socket() {
    let (_home, proxy) = start_proxy("agents.ann.token = 'a'");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;

    let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
    let authority = origin.authority("a.test");
    let challenge = client.send_connect(&authority).await;
    assert_eq!(challenge.status(), 407);
    assert!(challenge.header("proxy-authenticate").unwrap().starts_with("Basic "));
    assert!(challenge.header("content-length").is_some());
    assert!(challenge.header("connection").is_none());

    let credentials = "Proxy-Authorization: Basic YW5uOmE=\r\n";
    client.send(format!("CONNECT {authority} HTTP/1.1\r\n{credentials}\r\n")).await;
    assert_eq!(client.read_head().await.status(), 200);

    let mut client = RawHttpConnection::new(client.handshake_tls(proxy.build_tls_config(&[]), "a.test").await.unwrap());
    assert_eq!(client.get("/").await.text(), "ok");

    let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
    assert_eq!(client.get(&origin.url("a.test/")).await.status(), 407);

    client.send_request_head(&format!("GET {}", origin.url("a.test/")), credentials).await;
    assert_eq!(client.read_message().await.text(), "ok");
    assert!(origin.received_requests().iter().all(|request| !request.headers().contains_key("proxy-authorization")));
}
