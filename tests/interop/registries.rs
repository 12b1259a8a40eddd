//! npm, pip and cargo each download a small package from a loopback registry through sentinel.

use std::fs;

use alloy_primitives::hex;
use http::Response;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    harness::{
        agent::{HOSTS, InteropAgent},
        environment::InteropEnvironment,
    },
    support::origin::{MockOrigin, OriginProtocol, build_full_body},
};

/// Calls `run_test` for each of [`HOSTS`] with its URL, the directory served there, and an agent with no cache.
async fn for_each_registry_host(
    content_type: &'static str,
    run_test: impl Fn(&str, &InteropEnvironment, &InteropAgent),
) {
    for host in HOSTS {
        let registry = InteropEnvironment::new();
        let root = registry.path().to_owned();
        let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
            let file = fs::read(root.join(request.uri().path().trim_matches('/')));
            let response = Response::builder().status(if file.is_ok() { 200 } else { 404 });
            response.header("content-type", content_type).body(build_full_body(file.unwrap_or_default())).unwrap()
        })
        .await;
        run_test(&format!("https://{host}"), &registry, &InteropAgent::new(&origin));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn npm_installs_a_package() {
    for_each_registry_host("application/json", |url, registry, agent| {
        let mut manifest = json!({ "name": "tiny", "version": "1.0.0" });
        registry.write_file("package/package.json", manifest.to_string());
        registry.write_file("package/index.js", "module.exports = 402;");
        registry.run(&["tar", "-czf", "tiny.tgz", "package"]);
        manifest["dist"] = json!({ "tarball": format!("{url}/tiny.tgz") });
        let listing = json!({ "name": "tiny", "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": manifest } });
        registry.write_file("tiny", listing.to_string());

        agent.environment.write_file("package.json", "{}");
        agent.run(&["npm", "install", "--registry", url, "--no-audit", "--no-update-notifier", "tiny"]);
        assert_eq!(agent.environment.run(&["node", "--print", "require('tiny')"]).stdout, "402\n");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pip_installs_a_package() {
    for_each_registry_host("text/html", |url, registry, agent| {
        let wheel = "tiny-1.0-py3-none-any.whl";
        registry.write_file("tiny.py", "print(402)");
        registry.write_file("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n");
        registry
            .write_file("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
        registry.write_file("tiny-1.0.dist-info/RECORD", "");
        registry.run(&["python", "-m", "zipfile", "--create", wheel, "tiny.py", "tiny-1.0.dist-info"]);
        registry.write_file("tiny", format!("<!DOCTYPE html><a href='/{wheel}'>{wheel}</a>"));

        // The machine's own pip.conf may name further indexes.
        let pip_argv = ["env", "PIP_CONFIG_FILE=/dev/null", "python", "-m", "pip", "--disable-pip-version-check"];
        agent.run(&[&pip_argv[..], &["install", "--index-url", url, "--target", "site", "tiny"]].concat());
        assert_eq!(agent.environment.run(&["python", "site/tiny.py"]).stdout, "402\n");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cargo_fetches_a_crate() {
    for_each_registry_host("text/plain", |url, registry, agent| {
        let format_manifest = |name| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
        registry.write_file("tiny-1.0.0/Cargo.toml", format_manifest("tiny"));
        registry.write_file("tiny-1.0.0/src/lib.rs", "");
        registry.run(&["tar", "-czf", "tiny.crate", "tiny-1.0.0"]);
        let checksum = hex::encode(Sha256::digest(fs::read(registry.path().join("tiny.crate")).unwrap()));
        let entry = json!({ "name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum });
        registry.write_file("ti/ny/tiny", entry.to_string());
        registry.write_file("config.json", json!({ "dl": format!("{url}/{{crate}}.crate") }).to_string());

        agent.environment.write_file(".cargo/config.toml", format!("registries.local.index = 'sparse+{url}/'"));
        agent.environment.write_file(
            "Cargo.toml",
            format_manifest("app") + "[dependencies]\ntiny = { version = '1', registry = 'local' }",
        );
        agent.environment.write_file("src/lib.rs", "");
        let stderr = agent.run(&["cargo", "fetch"]).stderr;
        assert!(stderr.contains("Downloaded tiny v1.0.0"), "{stderr}");
    })
    .await;
}
