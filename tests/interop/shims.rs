//! Each client uses the proxy under `run --no-isolate`, and each part of a shim is still required by some client.
//!
//! A shim is a script that `sentinel run` preloads into Node.js or Python to configure the proxy for HTTP clients.

use http::Response;

use crate::{
    harness::{
        agent::{INTERCEPTED_HOST, InteropAgent},
        environment::SOURCE_DIRECTORY,
    },
    support::origin::{MockOrigin, OriginProtocol, build_full_body},
};

/// Whether a client needs the shim, because the proxy environment variables alone do not make it use the proxy.
#[derive(Clone, Copy, PartialEq)]
enum Shim {
    Required,
    NotRequired,
}

/// Runs `script` with each of `clients`, with and without the shim that `shim_variable` loads.
async fn assert_clients_use_proxy(runtime: &str, script: &str, shim_variable: &str, clients: &[(&str, Shim)]) {
    let origin =
        MockOrigin::start_with_handler(OriginProtocol::Http1, |_| Response::new(build_full_body("hello"))).await;
    let agent = InteropAgent::new(&origin);
    let script_path = format!("{SOURCE_DIRECTORY}/tools/{script}");
    // Only the proxy resolves this host.
    let url = format!("https://{INTERCEPTED_HOST}/");
    for (client, shim) in clients {
        let run_client = |prefix: &[&str]| {
            let launcher = ["sentinel", "run", "--no-isolate", "--"];
            agent
                .environment
                .run_with_home(&agent.home, &[&launcher, prefix, &[runtime, &script_path, client, &url]].concat())
        };
        assert_eq!(run_client(&[]).assert_exit_code(0).stdout, "hello\n", "{client}");
        let uses_proxy_without_shim = run_client(&["env", "-u", shim_variable]).stdout == "hello\n";
        assert_eq!(uses_proxy_without_shim, *shim == Shim::NotRequired, "{client} without {shim_variable}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn node_clients_use_the_proxy() {
    let clients = [
        ("fetch", Shim::NotRequired),
        ("global-agent", Shim::NotRequired),
        ("global-dispatcher", Shim::Required),
        ("custom-agent", Shim::Required),
        ("no-agent", Shim::Required),
    ];
    assert_clients_use_proxy("node", "get.mjs", "NODE_OPTIONS", &clients).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn python_clients_use_the_proxy() {
    let clients = [("httpx", Shim::Required), ("httpx2", Shim::Required), ("aiohttp", Shim::Required)];
    assert_clients_use_proxy("python", "get_with_transport.py", "PYTHONPATH", &clients).await;
}
