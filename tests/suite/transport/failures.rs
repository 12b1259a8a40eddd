//! Upstream failures are reported to the client with their cause.

use sentinel_net::ca::CertificateAuthority;

use super::*;
use crate::support::{
    origin::{MockOrigin, ORIGIN_CA},
    raw::*,
    x402::{TestResponse, send_get},
};

/// Asserts that `response` is a proxy error with `status` and `code`, whose message contains `expected_message`.
#[track_caller]
fn assert_error(response: &TestResponse, status: u16, code: &str, expected_message: &str) {
    assert_eq!(response.status, status, "{response:?}");
    assert_eq!(response.outcome_code(), code, "{response:?}");
    assert!(response.parse_json()["message"].as_str().unwrap().contains(expected_message), "{response:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_nothing_to_unverifiable_origin() {
    let (_home, proxy) = start_proxy("");
    let untrusted_ca = CertificateAuthority::new_ephemeral().unwrap();
    let wrong_name_origin = MockOrigin::start_with_certificate(&ORIGIN_CA, "b.test").await;
    let untrusted_origin = MockOrigin::start_with_certificate(&untrusted_ca, "a.test").await;
    let plaintext_origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;

    for alpn in ["http/1.1", "h2"] {
        let client = proxy.build_client_with("", alpn);
        let response = send_get(&client, &untrusted_origin.url("a.test")).await;
        assert_error(&response, 502, "tls_failed", "network.extra_roots");

        let response = send_get(&client, &wrong_name_origin.url("a.test")).await;
        assert_error(&response, 502, "tls_failed", "not valid for name");

        let url = format!("https://{}/", plaintext_origin.authority("a.test"));
        assert_error(&send_get(&client, &url).await, 502, "tls_failed", "handshake");
    }
    assert!(plaintext_origin.received_requests().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_cause_of_502() {
    let (_home, proxy) = start_proxy("");
    let (_socket, port) = reserve_closed_port();
    let client = proxy.build_client();

    assert_error(&send_get(&client, &format!("https://a.test:{port}/")).await, 502, "connect_failed", "refused");

    // A DNS label is limited to 63 bytes, so resolution fails without sending a query.
    let unresolvable_url = format!("http://{}.invalid/", "a".repeat(64));
    assert_error(&send_get(&client, &unresolvable_url).await, 502, "dns_failed", "does not resolve");

    let origin = ManualOrigin::start(OriginProtocol::Http1).await;
    for (reply, expected_message) in [
        ("", "closed"),
        ("HTTP/1.1 200 OK\r\nA:", "closed"),
        ("SSH-2.0\r\n", "invalid HTTP"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", "content-length"),
    ] {
        let url = origin.url("a.test");
        let response =
            tokio::join!(send_get(&client, &url), async { origin.accept_request().await.0.send(reply).await }).0;
        assert_error(&response, 502, "connection_broken", expected_message);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn returns_504_for_unresponsive_origin_with_or_without_upload() {
    let (_home, proxy) = start_proxy("network.idle_timeout = '1s'");
    let assert_times_out = async |method_and_target, headers, body| {
        let (mut client, mut server) =
            start_exchange(&proxy, OriginProtocol::Plaintext, method_and_target, headers).await;
        client.send(body).await;
        let response = client.read_message().await;
        assert_eq!(response.status(), 504);
        assert_eq!(response.outcome_code(), "response_timeout");
        assert_eq!(server.read_to_end().await.unwrap(), str::as_bytes(body));
    };
    tokio::join!(assert_times_out("GET /", "", ""), assert_times_out("POST /", "Content-Length: 2\r\n", "ab"));
}
