//! Request lines and headers are forwarded as they were sent.

use super::*;
use crate::support::{origin::MockOrigin, raw::*};

const TARGETS: [&str; 8] = [
    "/a/../b/./c//d",
    "//double",
    "/%2e%2E/%2f%zz?%41=%",
    "/a?",
    "/a;b=c?d=e&d=f+g?h",
    "/{a}|[b]^\"c\"?d={e}|[f]^`\\",
    "/caf\u{e9}?\u{e9}",
    "/@a:b,c!$&'()*~",
];

#[tokio::test(flavor = "multi_thread")]
async fn does_not_normalize_request_targets() {
    let (_home, proxy) = start_proxy("");
    for protocol in ALL_PROTOCOLS {
        let origin = MockOrigin::start_echo(protocol).await;
        let mut tunnel_client = RawHttpConnection::open(&proxy, &origin).await;
        let mut direct_client = RawHttpConnection::connect_to_proxy(&proxy).await;
        let get_last_target =
            || origin.received_requests().pop().unwrap().uri().path_and_query().unwrap().as_str().to_owned();
        let root = origin.url("a.test").trim_end_matches('/').to_owned();
        for target in TARGETS {
            assert_eq!(tunnel_client.get(target).await.status(), 200, "{protocol:?}");
            assert_eq!(get_last_target(), target, "{protocol:?}");
            assert_eq!(direct_client.get(&format!("{root}{target}")).await.status(), 200);
            assert_eq!(get_last_target(), target);
        }

        for (suffix_without_path, expected) in [("", "/"), ("?a", "/?a")] {
            assert_eq!(direct_client.get(&format!("{root}{suffix_without_path}")).await.status(), 200);
            assert_eq!(get_last_target(), expected);
        }

        tunnel_client.send_request_head("OPTIONS *", "").await;
        assert_eq!(tunnel_client.read_message().await.status(), 200);
        assert_eq!(get_last_target(), "*");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn preserves_header_case_order_and_duplicates_and_strips_hop_by_hop_headers() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    let end_to_end_headers =
        "zZ-Last: 1\r\nhOST: a.test\r\nX-Twice: b\r\nx-twice: a\r\nEmpty: \r\nAccept-Encoding: x\r\n";
    let hop_by_hop_headers = "Connection: X-Hop\r\nX-Hop: 1\r\nProxy-Connection: keep-alive\r\nKeep-Alive: 5\r\n";
    client.send(format!("PurGE / HTTP/1.1\r\n{hop_by_hop_headers}{end_to_end_headers}\r\n")).await;
    let (mut server, request) = origin.accept_request().await;
    assert_eq!(request.head.replace("Empty:\r", "Empty: \r"), format!("PurGE / HTTP/1.1\r\n{end_to_end_headers}"));

    let end_to_end_headers =
        "Set-Cookie: b=2\r\nset-COOKIE: a=1\r\nETag: \"\u{e9}\"\r\nContent-Length: 2\r\nAge: 1\r\n";
    server.send(format!("HTTP/1.1 299 Fine By Me\r\n{hop_by_hop_headers}{end_to_end_headers}\r\nok")).await;
    assert_eq!(client.read_message().await.head, format!("HTTP/1.1 299 Fine By Me\r\n{end_to_end_headers}"));
}

#[tokio::test(flavor = "multi_thread")]
async fn bodyless_responses_keep_both_connections_usable() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;

    let mut http1_client = RawHttpConnection::open(&proxy, &origin).await;
    let mut http2_client = connect_http2(&proxy, &origin).await;
    http1_client.send_request_head("GET /", "").await;
    let mut server = origin.accept_request().await.0;
    server.send(OK_RESPONSE).await;
    http1_client.read_message().await;

    for (method, status, framing) in [
        ("HEAD", 200, "Content-Length: 1234\r\n"),
        ("HEAD", 200, "Transfer-Encoding: chunked\r\n"),
        ("GET", 204, ""),
        ("GET", 304, "Content-Length: 1234\r\n"),
    ] {
        let reply = format!("HTTP/1.1 {status} X\r\n{framing}\r\n");
        http1_client.send_request_head(&format!("{method} /"), "").await;
        server.read_head().await;
        server.send(&reply).await;
        let response = http1_client.read_head().await;
        assert_eq!(response.status(), status);

        if method == "HEAD" {
            assert_eq!(response.header("content-length").is_some(), framing.contains("1234"));
        }

        let response = http2_client.send_request(build_http2_request(method, &origin, "/"), true).unwrap().0;
        server.read_head().await;
        server.send(&reply).await;
        let response = await_with_timeout(response).await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(read_http2_body(response.into_body()).await.unwrap().0, b"");
    }
    assert_eq!(origin.connection_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn refusal_of_head_request_has_no_body() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;

    let head = http::Request::head("https://b.test/").body(()).unwrap();
    let response =
        await_with_timeout(connect_http2(&proxy, &origin).await.send_request(head, true).unwrap().0).await.unwrap();
    assert_eq!(response.status(), 421);
    assert_eq!(read_http2_body(response.into_body()).await.unwrap().0, b"");
}

#[tokio::test(flavor = "multi_thread")]
async fn answers_pipelined_requests_in_order_for_any_segmentation() {
    let (_home, proxy) = start_proxy("");
    let format_request = |number: usize| match number % 3 {
        0 => format!("POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 3\r\n\r\n{number:03}"),
        1 => format!(
            "POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n{number:03}\r\n0\r\n\r\n"
        ),
        _ => "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n".into(),
    };
    let requests = (0..60).map(format_request).collect::<String>();
    let mut rng = crate::support::SeededRng(1);
    for protocol in ALL_PROTOCOLS {
        let origin = MockOrigin::start_echo(protocol).await;
        for max_segment_length in [7, 200, 100_000] {
            let mut client = RawHttpConnection::open(&proxy, &origin).await;
            let mut remaining = requests.as_bytes();
            while let Some(segment @ [_, ..]) =
                remaining.split_off(..remaining.len().min(1 + rng.next_below(max_segment_length) as usize))
            {
                client.send(segment).await;
            }

            for number in 0..60 {
                let expected = if number % 3 == 2 { "ok".into() } else { format!("{number:03}") };
                assert_eq!(client.read_message().await.text(), expected, "{protocol:?} {max_segment_length}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_large_heads_and_rejects_oversized_ones_early() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;

    let mut client = RawHttpConnection::open(&proxy, &origin).await;
    let large_value = "x".repeat(60_000);
    client
        .send_request_head(&format!("GET /{large_value}"), &format!("A: {large_value}\r\nB: {large_value}\r\n"))
        .await;
    let (mut server, request) = origin.accept_request().await;
    assert_eq!(request.header("b"), Some(&*large_value));

    server.send(format!("HTTP/1.1 204 X\r\nA: {large_value}\r\nB: {large_value}\r\n\r\n")).await;
    assert_eq!(client.read_head().await.header("b"), Some(&*large_value));

    client.send_request_head("GET /", "").await;
    server.read_head().await;
    drop(server.try_send(format!("HTTP/1.1 200 OK\r\nA: {}", large_value.repeat(10))).await);
    assert_eq!(client.read_message().await.outcome_code(), "connection_broken");

    for (head, status) in [
        (format!("GET / HTTP/1.1\r\nA: {}", large_value.repeat(10)), 431),
        (format!("GET / HTTP/1.1\r\n{}", "A: b\r\n".repeat(300)), 431),
        (format!("GET /{large_value}{large_value} HTTP/1.1\r\n\r\n"), 414),
        ("POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n".into(), 400),
    ] {
        let mut client = RawHttpConnection::open(&proxy, &origin).await;
        client.send(head).await;
        assert_eq!(client.read_message().await.status(), status);
        assert!(client.is_at_eof().await);
    }

    let mut oversized_request = build_http2_request("GET", &origin, "/");
    for _ in 0..5 {
        oversized_request.headers_mut().append("a", large_value.parse().unwrap());
    }

    // After one round trip the client knows the maximum frame size, so it stays within the limit on the number of
    // frames.
    let mut client = connect_http2(&proxy, &origin).await;
    let misdirected_request = http::Request::get("https://b.test/").body(()).unwrap();
    await_with_timeout(client.send_request(misdirected_request, true).unwrap().0).await.unwrap();
    let response = client.send_request(oversized_request, true).unwrap().0;
    assert_eq!(await_with_timeout(response).await.unwrap().status(), 431);
    assert_eq!(origin.connection_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn times_out_slowly_sent_request_head() {
    let (_home, proxy) = start_proxy("network.idle_timeout = '1s'");
    let origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;

    let send_slowly = async |preceding_request: &str| {
        let mut client = RawHttpConnection::open(&proxy, &origin).await;
        client.send(format!("{preceding_request}GET / HTTP/1.1\r\nA: ")).await;
        while client.try_send("a").await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let chunked = "POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    await_with_timeout(async { tokio::join!(send_slowly(""), send_slowly(chunked)) }).await;
    assert_eq!(origin.received_requests().len(), 1);
}
