//! Tests that the proxy is transparent to ordinary traffic. Many cover defects that were seen in other proxies.

mod bodies;
mod certificates;
mod custom_ca;
mod drain;
mod early_responses;
mod failures;
mod headers;
mod hosts;
mod parent_proxy;
mod pooling;
mod protocols;
mod relays;
#[cfg(target_os = "linux")]
mod resources;
mod rotation;
mod rules;
mod streams;

use crate::support::{
    binary::{ProxyProcess, TestHome},
    origin::OriginProtocol,
    raw::{ManualOrigin, RawHttpConnection},
};

/// Starts a proxy with the policy `rules`. The caller must keep the home, since dropping it deletes its files.
fn start_proxy(rules: &str) -> (TestHome, ProxyProcess) {
    let home = TestHome::with_policy(rules);
    let proxy = home.start_proxy();
    (home, proxy)
}

/// Sends an HTTP/1.1 request head through `proxy` to a new origin. Returns the client's and the server's connection
/// after the server has read the head.
async fn start_exchange(
    proxy: &ProxyProcess,
    protocol: OriginProtocol,
    method_and_target: &str,
    headers: &str,
) -> (RawHttpConnection, RawHttpConnection) {
    let origin = ManualOrigin::start(protocol).await;
    let mut client = RawHttpConnection::open(proxy, &origin).await;
    client.send_request_head(method_and_target, headers).await;
    (client, origin.accept_request().await.0)
}

const HTTP1_PROTOCOLS: [OriginProtocol; 2] = [OriginProtocol::Plaintext, OriginProtocol::Http1];
const ALL_PROTOCOLS: [OriginProtocol; 3] = [OriginProtocol::Plaintext, OriginProtocol::Http1, OriginProtocol::Http2];

/// Replaces the policy with `rules`, and waits until `proxy` has reloaded it.
fn apply_policy(home: &TestHome, proxy: &ProxyProcess, rules: &str) {
    let count_reloads = || proxy.log().matches("policy_applied").count();
    let initial_count = count_reloads();
    home.write_policy(rules);
    crate::support::wait_until("the policy is reloaded", || (count_reloads() > initial_count).then_some(()));
}
