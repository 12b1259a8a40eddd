//! Tests of deployment features: alerts, health checks, settings from the environment, and the client allowlist.

mod alerts;
mod clients;
mod settings;

use crate::support::binary::{ProxyProcess, TestHome};

/// Starts a proxy on an ephemeral port with the environment `variables`.
fn start_proxy_with_env(home: &TestHome, variables: &[(&str, &str)]) -> ProxyProcess {
    let mut command = home.build_command(&["--json", "proxy"]);
    command.env("SENTINEL_LISTEN", "127.0.0.1:0").envs(variables.iter().copied());
    ProxyProcess::start(command)
}
