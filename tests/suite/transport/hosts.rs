//! Any valid host is reachable, and a request reaches only the host that the policy checked.

use super::*;
use crate::support::{origin::MockOrigin, raw::*};

async fn get_with_host(client: &mut RawHttpConnection, target: &str, host: &str) -> RawHttpMessage {
    client.send(format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
    client.read_message().await
}

#[tokio::test(flavor = "multi_thread")]
async fn intercepts_unusual_host_names_and_preserves_spelling() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http1).await;

    let longest_host = format!("{0}.{0}.{0}.{1}.test", "a".repeat(63), "b".repeat(56));
    for host in
        ["_a.b_c.test", &longest_host, "xn--bcher-kva.test", "a.test.", "MiXed.Test", "r3---sn-a.test", "1.2.test"]
    {
        let authority = origin.authority(host);
        let tls = RawHttpConnection::open_tunnel(&proxy, &authority)
            .await
            .handshake_tls(proxy.build_tls_config(&[]), host)
            .await;
        let mut client = RawHttpConnection::new(tls.unwrap());
        assert_eq!(get_with_host(&mut client, "/", &authority).await.text(), "ok", "{host}");
        assert_eq!(origin.received_requests().pop().unwrap().headers()["host"], authority);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn label_with_leading_or_trailing_hyphen_works_in_plaintext_and_suggests_tunnel_for_tls() {
    let (_home, proxy) = start_proxy("network.tunnel = ['t.test']");
    let origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;

    for label in ["-a", "a-"] {
        let authority = origin.authority(&format!("{label}.test"));
        let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
        assert_eq!(get_with_host(&mut client, &format!("http://{authority}/"), &authority).await.text(), "ok");

        let response = get_with_host(&mut client, &format!("https://{authority}/"), &authority).await;
        assert_eq!(response.outcome_code(), "tls_failed", "{}", response.text());
        assert!(response.text().contains("network.tunnel"), "{}", response.text());

        let authority = origin.authority(&format!("{label}.t.test"));
        let mut tunnel = RawHttpConnection::open_tunnel(&proxy, &authority).await;
        assert_eq!(get_with_host(&mut tunnel, "/", &authority).await.text(), "ok");
    }

    // rustls cannot send such a name, so a malformed ClientHello makes the handshake fail instead.
    RawHttpConnection::open_tunnel(&proxy, "a-.test:1").await.send([0x16, 3, 1, 0, 4, 1, 0, 0, 0]).await;
    let event = proxy.wait_for_log_event("event", "handshake_failed");
    assert!(event["message"].as_str().unwrap().contains("network.tunnel"));
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_request_for_another_host_as_misdirected() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;

    let tunnel_authority = origin.authority("a.test");
    let other_authority = origin.authority("b.test");
    let mut tunnel_client = RawHttpConnection::open(&proxy, &origin).await;
    let mut direct_client = RawHttpConnection::connect_to_proxy(&proxy).await;
    for host in [&other_authority, "a.test:1", "", &format!("b.test@{tunnel_authority}")] {
        assert_eq!(get_with_host(&mut tunnel_client, "/", host).await.status(), 421, "{host}");
        assert_eq!(get_with_host(&mut direct_client, &origin.url("a.test/"), host).await.status(), 421, "{host}");
    }

    let response = get_with_host(&mut tunnel_client, &origin.url("b.test/"), &tunnel_authority).await;
    assert_eq!(response.outcome_code(), "host_mismatch");

    let two_hosts = format!("{tunnel_authority}\r\nHost: {other_authority}");
    assert_eq!(get_with_host(&mut tunnel_client, "/", &two_hosts).await.status(), 400);

    let mut client = connect_http2(&proxy, &origin).await;
    for (authority, host) in [(&other_authority, &tunnel_authority), (&tunnel_authority, &other_authority)] {
        let get = http::Request::get(format!("https://{authority}/")).header("host", host).body(()).unwrap();
        assert_eq!(await_with_timeout(client.send_request(get, true).unwrap().0).await.unwrap().status(), 421);
    }
    assert_eq!(origin.connection_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_target_without_valid_origin() {
    let (_home, proxy) = start_proxy("");
    for target in ["/", "ftp://a.test/", "http://u:p@a.test/", "http://a..test/"] {
        let response = RawHttpConnection::connect_to_proxy(&proxy).await.get(target).await;
        assert_eq!(response.outcome_code(), "bad_request", "{target}");
    }

    for authority in ["a.test", "a.test:99999", "a..test:1"] {
        let response = RawHttpConnection::connect_to_proxy(&proxy).await.send_connect(authority).await;
        assert_eq!(response.status(), 400, "{authority}");
    }

    let response = RawHttpConnection::open_tunnel(&proxy, "a.test:1").await.send_connect("b.test:1").await;
    assert_eq!(response.outcome_code(), "bad_request");
}
