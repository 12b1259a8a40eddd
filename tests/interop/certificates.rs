//! Validates the certificates that a client receives with OpenSSL's strictest checks.

use std::fs;

use http::Response;

use crate::{
    harness::agent::{INTERCEPTED_HOST, InteropAgent, TUNNELLED_HOST},
    support::{
        binary::{CommandOutput, ProxyProcess},
        origin::{MockOrigin, OriginProtocol, build_full_body},
    },
};

const CURL_CERTIFICATE_ERROR: i32 = 60;

#[tokio::test(flavor = "multi_thread")]
async fn intercepted_host_uses_sentinel_ca_and_tunnelled_host_uses_origin_ca() {
    let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, |_| Response::new(build_full_body(""))).await;
    let agent = InteropAgent::new(&origin);
    for (host, issuer, unrelated_root) in
        [(INTERCEPTED_HOST, "ca.pem", "origin.pem"), (TUNNELLED_HOST, "origin.pem", "ca.pem")]
    {
        let chain = agent.run(&["curl", "-sS", "-w", "%{certs}", &format!("https://{host}/")]).stdout;
        agent.environment.write_file("leaf.pem", chain);
        let verify_against = |root_name| {
            let strict_argv = ["openssl", "verify", "-x509_strict", "-auth_level", "2", "-purpose", "sslserver"];
            let mut command = agent.environment.build_command(&strict_argv);
            command.args(["-verify_hostname", host, "-trusted"]).arg(agent.home.file_path(root_name)).arg("leaf.pem");
            CommandOutput::capture(&mut command)
        };

        assert_eq!(verify_against(issuer).assert_exit_code(0).stdout, "leaf.pem: OK\n");
        verify_against(unrelated_root).assert_exit_code(2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn leaf_issued_under_a_wrong_clock_is_reissued() {
    let origin = MockOrigin::start_with_handler(OriginProtocol::Http1, |_| Response::new(build_full_body(""))).await;
    for clock_offset in ["+10d", "-40d"] {
        let agent = InteropAgent::new(&origin);
        let offset_path = agent.environment.path().join("clock-offset");
        fs::write(&offset_path, "+0").unwrap();
        let preload_path = agent.environment.run(&["faketime", "-m", "-f", "+0", "printenv", "LD_PRELOAD"]).stdout;
        let mut command = agent.home.build_command(&["--json", "proxy", "--listen", "127.0.0.1:0"]);
        // Only the proxy's wall clock changes, as under an NTP correction.
        command.env("LD_PRELOAD", preload_path.trim()).env("FAKETIME_TIMESTAMP_FILE", &offset_path);
        command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1"), ("NO_FAKE_STAT", "1")]);
        let proxy = ProxyProcess::start(command);
        let run_curl =
            || agent.environment.run_through_proxy(&proxy, &["curl", "-sS", &format!("https://{INTERCEPTED_HOST}/")]);

        fs::write(&offset_path, clock_offset).unwrap();
        let stderr = run_curl().assert_exit_code(CURL_CERTIFICATE_ERROR).stderr;
        assert!(stderr.contains("not yet valid") || stderr.contains("expired"), "{stderr}");

        fs::write(&offset_path, "+0").unwrap();
        run_curl().assert_exit_code(0);
    }
}
