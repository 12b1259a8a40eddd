//! With a parent proxy, every request goes through it or fails.

use super::*;
use crate::support::{origin::MockOrigin, raw::*, x402::*};

/// Returns a policy that uses the proxy at `parent`. The tests request `localhost` as their external host, since a name
/// in `network.hosts` bypasses the parent proxy.
fn format_parent_policy(parent: impl std::fmt::Display) -> String {
    format!("network.parent_proxy = 'http://corp:p%40ss@{parent}'\nnetwork.allow_private = ['localhost']\n")
}

const PARENT_AUTHORIZATION: Option<&str> = Some("Basic Y29ycDpwQHNz");

#[tokio::test(flavor = "multi_thread")]
async fn sends_host_name_and_parent_credentials_to_parent_proxy() {
    let parent = ManualOrigin::start(OriginProtocol::Plaintext).await;
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;
    let (_home, proxy) = start_proxy(&(format_parent_policy(parent.address) + "agents.ann.token = 'a'"));
    let client = proxy.build_client_with("ann:a@", "h2");

    let response = tokio::spawn(TestResponse::fetch(client.get(origin.url("localhost"))));
    let (mut tunnel, request) = parent.accept_request().await;
    assert!(request.head.starts_with(&format!("CONNECT {} HTTP/1.1", origin.authority("localhost"))));
    assert_eq!(request.header("proxy-authorization"), PARENT_AUTHORIZATION);

    tunnel.send("HTTP/1.0 200 Connection established\r\n\r\n").await;
    let mut upstream = tokio::net::TcpStream::connect(origin.address).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut tunnel.0, &mut upstream).await });
    assert_eq!(response.await.unwrap().body, "ok");
    assert!(!origin.received_requests()[0].headers().keys().any(|name| name == "proxy-authorization" || name == "via"));

    let url = format!("http://{}/a?b", origin.authority("localhost"));
    let response = tokio::spawn(TestResponse::fetch(client.get(&url)));
    let (mut server, request) = parent.accept_request().await;
    assert!(request.head.starts_with(&format!("GET {url} HTTP/1.1")));
    assert!(!request.head.contains("YW5uOmE="));
    assert_eq!(request.header("proxy-authorization"), PARENT_AUTHORIZATION);

    server.send(OK_RESPONSE).await;
    assert_eq!(response.await.unwrap().body, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn never_bypasses_refusing_or_unreachable_parent_proxy() {
    let refusing_parent = MockOrigin::start_with_handler(OriginProtocol::Plaintext, |_| {
        build_status_response(407).map(|()| crate::support::origin::build_full_body(""))
    })
    .await;
    let (_socket, port) = reserve_closed_port();

    for (parent, expected_message) in
        [(refusing_parent.address.to_string(), "credentials"), (format!("127.0.0.1:{port}"), "reached")]
    {
        let (_home, proxy) = start_proxy(&format_parent_policy(parent));
        for protocol in HTTP1_PROTOCOLS {
            let origin = MockOrigin::start_echo(protocol).await;
            let response = send_get(&proxy.build_client(), &origin.url("localhost")).await;
            assert_eq!(response.outcome_code(), "parent_proxy_failed");
            assert_eq!(origin.connection_count(), 0);
            assert!(response.parse_json()["message"].as_str().unwrap().contains(expected_message), "{response:?}");
        }
        assert!(!proxy.log().contains("p@ss"));
        assert!(!proxy.log().contains("p%40ss"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_parent_proxy_loop() {
    let (home, proxy) = start_proxy("");
    apply_policy(&home, &proxy, &format_parent_policy(proxy.address));
    for protocol in HTTP1_PROTOCOLS {
        let origin = MockOrigin::start_echo(protocol).await;
        let response = send_get(&proxy.build_client(), &origin.url("localhost")).await;
        assert!(response.parse_json()["message"].as_str().unwrap().contains("leads back"), "{response:?}");
        assert_eq!(origin.connection_count(), 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn trusts_intercepting_parent_through_extra_roots() {
    let (parent_home, parent) = start_proxy("network.allow_private = ['localhost']");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;
    let (home, proxy) = start_proxy(&format_parent_policy(parent.address));

    assert_eq!(send_get(&proxy.build_client(), &origin.url("localhost")).await.outcome_code(), "tls_failed");
    std::fs::copy(parent_home.file_path("ca.pem"), home.file_path("origin.pem")).unwrap();
    proxy.wait_for_log_event("event", "policy_applied");
    assert_eq!(send_get(&proxy.build_client(), &origin.url("localhost")).await.body, "ok");
    assert_eq!(send_get(&proxy.build_client(), &origin.url("127.0.0.1")).await.outcome_code(), "private_address");
}
