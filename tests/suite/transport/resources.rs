//! Memory and file descriptors stay bounded and are released. `tests/load` runs the same checks at full size.

use std::process::Command;

use super::*;
use crate::support::{origin::MockOrigin, raw::*, resources::*};

#[tokio::test(flavor = "multi_thread")]
async fn idle_and_disconnecting_clients_leak_nothing() {
    assert_connection_churn_bounded(ClientBehavior::Idle, 30, 16 * 1024).await;
    assert_connection_churn_bounded(ClientBehavior::PartialHead, 100, 40 * 1024).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_readers_apply_backpressure_with_bounded_memory() {
    assert_connection_churn_bounded(ClientBehavior::SlowReader, 8, MIB).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_senders_use_bounded_memory() {
    assert_connection_churn_bounded(ClientBehavior::SlowSender, 8, 96 * 1024).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn large_transfers_use_bounded_memory() {
    assert_transfer_memory_bounded(24 * MIB).await;
}

/// Starts a proxy that has 30 file descriptors for connections, in addition to the 128 that it reserves.
fn start_proxy_with_low_descriptor_limit(home: &TestHome) -> ProxyProcess {
    let proxy_command = home.build_command(&["--json", "proxy", "--listen", "127.0.0.1:0"]);
    let mut command = Command::new("sh");
    command
        .args(["-c", "ulimit -n 158 && exec \"$@\"", "sh"])
        .arg(proxy_command.get_program())
        .args(proxy_command.get_args());
    for (name, value) in proxy_command.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    ProxyProcess::start(command)
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_connection_over_limit_and_keeps_serving_others() {
    let home = TestHome::with_policy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Plaintext).await;
    let proxy = start_proxy_with_low_descriptor_limit(&home);

    let mut clients = Vec::new();
    for _ in 0..20 {
        clients.push(RawHttpConnection::open(&proxy, &origin).await);
    }

    let response = RawHttpConnection::connect_to_proxy(&proxy).await.read_message().await;
    assert_eq!(response.status(), 503);
    assert_eq!(response.outcome_code(), "too_many_connections");
    assert_eq!(clients[0].get("/").await.text(), "ok");

    let socket_count = count_sockets(&proxy);
    clients.truncate(10);
    wait_for_socket_count(&proxy, socket_count - 10);
    assert_eq!(RawHttpConnection::open(&proxy, &origin).await.get("/").await.text(), "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_cannot_exhaust_descriptors_reserved_for_ledger() {
    let home = TestHome::with_policy("");
    let origin = ManualOrigin::start(OriginProtocol::Http1).await;
    let proxy = start_proxy_with_low_descriptor_limit(&home);

    let mut client = connect_http2(&proxy, &origin).await;
    let mut open_streams = Vec::new();
    let mut send_request = || client.send_request(build_http2_request("GET", &origin, "/"), true).unwrap().0;
    for _ in 0..29 {
        open_streams.push((send_request(), origin.accept_request().await));
    }

    let response = await_with_timeout(send_request()).await.unwrap();
    assert_eq!(response.status(), 502);
    assert!(String::from_utf8(read_http2_body(response.into_body()).await.unwrap().0).unwrap().contains("ulimit -n"));
    assert_eq!(RawHttpConnection::connect_to_proxy(&proxy).await.read_message().await.status(), 503);
}
