//! The `[network]` rules apply to every request form, and to connections that are already open.

use super::*;
use crate::support::{origin::MockOrigin, x402::send_get};

#[tokio::test(flavor = "multi_thread")]
async fn applies_host_rules_to_connect_and_absolute_urls() {
    let rules = "network.block_unknown = true
                 network.allowed_domains = ['a.test']
                 network.denied_domains = ['no.a.test']
                 network.tunnel = ['no.a.test', 'b.test']";
    let (_home, proxy) = start_proxy(rules);
    let origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;

    for (host, expected) in [("yes.a.test", "200"), ("X.No.a.test.", "host_denied"), ("b.test", "host_not_allowed")] {
        let response = RawHttpConnection::connect_to_proxy(&proxy).await.send_connect(&origin.authority(host)).await;
        assert_eq!(response.outcome_code(), expected);
        assert_eq!(send_get(&proxy.build_client(), &origin.url(host)).await.outcome_code(), expected);
    }
    assert_eq!(origin.connection_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_private_address_after_resolution_in_any_notation() {
    let (_home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;
    let (_tunnel_home, tunnel_proxy) = start_proxy("network.tunnel = ['localhost', '127.0.0.1']");

    for host in ["localhost", "LOCALHOST.", "127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"] {
        let authority = origin.authority(host);
        let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
        for scheme in ["http", "https"] {
            client.send(format!("GET {scheme}://{authority}/ HTTP/1.1\r\n\r\n")).await;
            assert_eq!(client.read_message().await.outcome_code(), "private_address", "{host}");
        }
        let response = RawHttpConnection::connect_to_proxy(&tunnel_proxy).await.send_connect(&authority).await;
        assert_eq!(response.outcome_code(), "private_address", "{host}");
    }
    assert_eq!(origin.connection_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn policy_edit_applies_to_open_tunnels_and_pooled_connections() {
    let (home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;

    let authority = origin.authority("localhost");
    let tls = RawHttpConnection::open_tunnel(&proxy, &authority)
        .await
        .handshake_tls(proxy.build_tls_config(&[]), "localhost")
        .await;
    let mut client = RawHttpConnection::new(tls.unwrap());

    for (rules, expected) in [
        ("network.allow_private = ['127.0.0.1/32']", "200"),
        ("", "private_address"),
        ("network.allow_private = ['127.0.0.1']", "200"),
        ("network.allow_private = ['127.0.0.1']\nnetwork.denied_domains = ['localhost']", "host_denied"),
        ("network.allow_private = ['localhost']\nnetwork.denied_domains = ['127.0.0.1', '::1']", "host_denied"),
        ("network.block_unknown = true", "host_not_allowed"),
    ] {
        apply_policy(&home, &proxy, rules);
        client.send(format!("GET / HTTP/1.1\r\nHost: {authority}\r\n\r\n")).await;
        assert_eq!(client.read_message().await.outcome_code(), expected, "{rules}");
    }
    assert_eq!(origin.received_requests().len(), 2);
}
