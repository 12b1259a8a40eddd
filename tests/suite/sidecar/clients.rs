//! Tests of `--allow-clients` and of the health check.

use std::net::SocketAddr;

use tokio::{io::AsyncReadExt, net::TcpSocket};

use super::start_proxy_with_env;
use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::{MockOrigin, OriginProtocol},
    raw::reserve_closed_port,
    x402::send_get,
};

/// Connects to `proxy` from 127.0.0.2, sends nothing, and returns everything that the proxy writes.
#[cfg(target_os = "linux")]
async fn read_from_unlisted_address(proxy: SocketAddr) -> String {
    let socket = TcpSocket::new_v4().unwrap();
    let mut text = String::new();
    socket.bind(([127, 0, 0, 2], 0).into()).unwrap();
    socket.connect(proxy).await.unwrap().read_to_string(&mut text).await.unwrap();
    text
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn rejects_unlisted_client_across_policy_reloads() {
    let origin = MockOrigin::start_echo(OriginProtocol::Http1).await;
    let home = TestHome::with_policy("agents.bot.token = 't'");
    let proxy = start_proxy_with_env(&home, &[("SENTINEL_ALLOW_CLIENTS", "10.0.0.0/8, 127.0.0.1")]);
    let url = origin.url("a.test");

    assert_eq!(send_get(&proxy.build_client_with("bot:t@", "http/1.1"), &url).await.status, 200);
    assert!(read_from_unlisted_address(proxy.address).await.contains("sentinel-error: client_not_allowed"));
    assert_eq!(proxy.wait_for_log_event("event", "client_refused")["peer"], "127.0.0.2");

    home.write_policy("");
    proxy.wait_for_log_event("event", "policy_applied");
    assert!(read_from_unlisted_address(proxy.address).await.starts_with("HTTP/1.1 403"));
}

#[test]
fn invalid_client_list_fails_startup() {
    for list in ["10.0.0.0/33", "agents.local", "10.0.0.0/8,,"] {
        let output =
            TestHome::empty().run(&["proxy", "--listen", "127.0.0.1:0", "--allow-clients", list]).assert_exit_code(2);
        assert!(output.stderr.contains("neither an address nor a CIDR"), "{}", output.stderr);
    }

    let public_listener_output =
        CommandOutput::capture(TestHome::empty().build_command(&["proxy"]).env("SENTINEL_LISTEN", "0.0.0.0:0"));
    assert!(public_listener_output.assert_exit_code(1).stderr.contains("--allow-clients"));
}

#[test]
fn health_distinguishes_liveness_from_readiness() {
    let home = TestHome::empty();
    std::fs::write(home.file_path("ledger.db"), "this is no ledger").unwrap();
    let proxy = start_proxy_with_env(&home, &[("SENTINEL_ADMIN", "127.0.0.1:0")]);

    let admin = proxy.startup_info["admin"].as_str().unwrap();
    assert_eq!(home.run_json(&["health", "--admin", admin])["state"], "running");
    assert!(home.run(&["health", "--ready", "--admin", admin]).assert_exit_code(1).stderr.contains("not ready"));
    assert!(home.run(&["health", "--admin", "off"]).assert_exit_code(1).stderr.contains("needs the admin port"));

    let (_socket, closed_port) = reserve_closed_port();
    let output = home.run(&["health", "--admin", &format!("127.0.0.1:{closed_port}")]).assert_exit_code(1);
    assert!(output.stderr.contains("no proxy answers"), "{}", output.stderr);
}
