//! All traffic from a confined run goes through the proxy, or to exactly the endpoints that the owner allowed.
//!
//! In the shell scripts, `$S` is the fixture's root directory, and `$RUN` runs a command under `sentinel run`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    fixture::{SandboxFixture, capture_failure, for_each_user, run_successfully},
    support::{
        origin::{MockOrigin, OriginProtocol, build_full_body},
        x402::*,
    },
};

/// Writes `count` signed payments of one cent to `work/payments`, and returns the definition of a shell function.
///
/// The function, `pay PREFIX CURL_ARGUMENT...`, sends the next payment with curl and prints the refusal code or the
/// response body. `PREFIX` is the command that curl runs under, such as `env -i`.
pub(crate) fn prepare_payments(fixture: &SandboxFixture, count: usize) -> &'static str {
    let headers: String =
        (0..count).map(|_| encode_json_header(&sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT))) + "\n").collect();
    fixture.run_unconfined("touch payments; true > used");
    std::fs::write(fixture.path("work/payments"), headers).unwrap();
    r#"pay() { under=$1; shift; echo >> used
        $under curl -gsS -H "payment-signature: $(sed -n "$(wc -l < used)p" payments)" "$@" | sed 's/.*"code":"\([a-z_]*\)".*/\1/' | grep .
    }
    "#
}

/// Starts a seller that accepts any payment, and serves requests without one for free.
async fn start_permissive_seller(protocol: OriginProtocol) -> MockOrigin {
    MockOrigin::start_with_handler(protocol, |request| {
        if has_payment_header(request) {
            build_receipt_response(200, true, "goods")
        } else {
            http::Response::new(build_full_body("free"))
        }
    })
    .await
}

/// Starts a TCP server that sends `greeting` and then echoes its input.
async fn start_echo_server(greeting: &'static str) -> MockOrigin {
    MockOrigin::start_raw(OriginProtocol::Plaintext, move |mut stream| async move {
        let mut buffer = [0; 64];
        let _ = stream.write_all(greeting.as_bytes()).await;
        while let Ok(count @ 1..) = stream.read(&mut buffer).await {
            let _ = stream.write_all(&buffer[..count]).await;
        }
    })
    .await
}

/// Returns a shell command that runs the Python `statements` with the socket `s` connected to `host` and `port`.
fn format_socket_command(host: &str, port: u16, statements: &str) -> String {
    format!("python3 -c 'import socket, time; s = socket.create_connection((\"{host}\", {port})); {statements}'\n")
}

/// Python statements that send one line on the socket `s` and print the reply.
const PING: &str = r#"s.sendall(b"PING\n"); print(s.makefile().readline().strip())"#;

#[tokio::test(flavor = "multi_thread")]
async fn client_without_proxy_variables_is_intercepted_and_stops_at_budget() {
    let tls_seller = start_permissive_seller(OriginProtocol::Http2).await;
    let plaintext_seller = start_permissive_seller(OriginProtocol::Plaintext).await;
    for_each_user(|fixture| {
        fixture.set_rules(&format!(
            "network.hosts = {{ 's.test' = '{}', 'p.test' = '{}' }}",
            tls_seller.address, plaintext_seller.address
        ));
        let script = "pay 'env -i' https://s.test/; pay 'env -i' --http1.1 https://www.s.test/; pay 'env -i' http://p.test/
            pay env https://s.test:8443/; pay 'env -i' https://s.test/; pay 'env -i' http://p.test/; pay env https://s.test/
            env -i curl -s https://s.test:8443/ || echo closed";

        let mut run =
            fixture.build_confined_command("--budget 0.04", &format!("{}{script}", prepare_payments(fixture, 7)));
        let output = run.output().unwrap();

        let expected = format!("{}{}closed\n", "goods\n".repeat(4), "run_budget_exceeded\n".repeat(3));
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{output:?}");
        let expected_summary = "sentinel: spent 0.04 of 0.04 USD in 4 payments; refused 3 requests.\n       \
                       2  run_budget_exceeded  s.test\n       1  run_budget_exceeded  p.test\n";
        assert_eq!(String::from_utf8_lossy(&output.stderr), expected_summary);
        assert!(fixture.run_unconfined("$S/bin/sentinel spend").contains("0.04 of 5.00 USD"));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn host_rules_apply_to_intercepted_connections() {
    let origin = start_permissive_seller(OriginProtocol::Http1).await;
    for_each_user(|fixture| {
        let rules = "network.denied_domains = ['no.test']\nnetwork.tunnel = ['pinned.test', 'no.test']";
        fixture.set_rules(&format!("network.hosts.test = '{}'\n{rules}", origin.address));
        let curl_without_proxy =
            |arguments: &str| fixture.run_confined(&format!("env -i curl -s {arguments} || echo failed"));

        // This client trusts only the origin's own certificate, which it receives only through a tunnel.
        assert_eq!(curl_without_proxy("--cacert $S/etc/roots.pem https://pinned.test/"), "free");
        assert_eq!(curl_without_proxy("--cacert $S/etc/roots.pem https://other.test/"), "failed");
        assert_eq!(curl_without_proxy("https://no.test/"), "failed");
        assert!(curl_without_proxy("http://no.test/").contains("host_denied"));
        assert!(curl_without_proxy("-H 'Host: no.test' https://other.test/").contains("host_mismatch"));
        assert!(curl_without_proxy("-H 'Host: localhost' http://other.test/").contains("private_address"));
        assert_eq!(curl_without_proxy("-k https://127.84.2.2/"), "failed");
        let ssh_client =
            format_socket_command("other.test", 443, r#"s.sendall(b"SSH-2.0-x\r\n"); print(s.makefile().read())"#);
        assert!(fixture.run_confined(&ssh_client).contains("--allow-tcp HOST:443"));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn allowed_local_port_meters_http_and_relays_other_protocols() {
    let tls_seller = start_permissive_seller(OriginProtocol::Http2).await;
    let plaintext_seller = start_permissive_seller(OriginProtocol::Plaintext).await;

    let echo_server = start_echo_server("").await;
    let greeting_server = start_echo_server("hello\n").await;
    let unlisted_server = start_echo_server("").await;
    let tls_port = tls_seller.address.port();
    let http_port = plaintext_seller.address.port();
    let echo_port = echo_server.address.port();
    let greeting_port = greeting_server.address.port();
    let unlisted_port = unlisted_server.address.port();

    for_each_user(|fixture| {
        let options =
            [tls_port, http_port, echo_port, greeting_port].map(|port| format!("--allow-local {port} ")).concat()
                + "--budget 0.03";
        // A request that is sent long after the connection opens must still be inspected, not relayed.
        let delayed_request = r#"time.sleep(0.3); s.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nX-Payment: ?\r\n\r\n"); print(s.recv(12))"#;
        let script = [
            prepare_payments(fixture, 4).to_owned(),
            format!("pay env https://localhost:{tls_port}/; pay env https://127.0.0.1:{tls_port}/\n"),
            format!("pay env http://127.0.0.1:{http_port}/; pay env http://localhost:{http_port}/\n"),
            format_socket_command("localhost", http_port, delayed_request),
            format_socket_command("localhost", echo_port, PING),
            format_socket_command("127.0.0.1", greeting_port, "print(s.makefile().readline().strip())"),
            format!("curl -s --noproxy '' http://localhost:{unlisted_port}/ | grep -o private_address"),
        ];

        let expected = "goods\ngoods\ngoods\nrun_budget_exceeded\nb'HTTP/1.1 403'\nPING\nhello\nprivate_address";
        assert_eq!(run_successfully(&mut fixture.build_confined_command(&options, &script.concat())), expected);
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn raw_tcp_reaches_only_allowed_endpoints() {
    let git_server = start_echo_server("one ").await;
    let default_server = start_echo_server("other ").await;
    for_each_user(|fixture| {
        let hosts =
            format!("network.hosts = {{ 'git.test' = '{}', test = '{}' }}", git_server.address, default_server.address);
        fixture.set_rules(&format!("{hosts}\nnetwork.denied_domains = ['no.test']"));
        let options = "--allow-tcp Git.Test:22 --allow-tcp db.test:22 --allow-tcp no.test:22";

        let format_ping =
            |host, port| format!("({}) 2>/dev/null | grep . || echo closed\n", format_socket_command(host, port, PING));
        let endpoints = [("git.test", 22), ("db.test", 22), ("git.test", 23), ("else.test", 22), ("no.test", 22)];
        let script = endpoints.map(|(host, port)| format_ping(host, port)).concat();

        assert_eq!(
            run_successfully(&mut fixture.build_confined_command(options, &script)),
            "one PING\nother PING\nclosed\nclosed\nclosed"
        );
    });
}

#[test]
fn admin_port_is_unreachable_with_any_option() {
    for_each_user(|fixture| {
        fixture.set_rules("network.allow_private = ['127.0.0.0/8']\nnetwork.hosts.test = '127.0.0.1'");
        let proxy_command = "exec $S/bin/sentinel --json proxy --listen 127.0.0.1:0 --admin 127.0.0.1:0 > ready";
        let _proxy = fixture.start_server(proxy_command, "work/ready");
        let startup_info: serde_json::Value = crate::support::wait_until("the proxy listens", || {
            serde_json::from_str(&fixture.run_unconfined("cat ready")).ok()
        });
        let admin = startup_info["admin"].as_str().unwrap();
        let port = admin.rsplit(':').next().unwrap();
        assert_eq!(fixture.run_unconfined(&format!("curl -s http://{admin}/healthz")), "ok");

        for (options, url) in [
            (String::new(), format!("--noproxy '' http://{admin}")),
            (String::new(), format!("http://alias.test:{port}")),
            (format!("--allow-local {port}"), format!("http://localhost:{port}")),
            (format!("--allow-tcp raw.test:{port}"), format!("--noproxy '*' http://raw.test:{port}")),
        ] {
            let response = run_successfully(
                &mut fixture.build_confined_command(&options, &format!("curl -s {url}/healthz || echo admin_port")),
            );
            assert!(response.contains("admin_port"), "{url}: {response}");
        }
    });
}

#[test]
fn listener_bind_failure_prevents_start() {
    for_each_user(|fixture| {
        let (exit_code, stderr) =
            capture_failure(&mut fixture.build_confined_command("--allow-tcp 0.0.0.0:22", "touch ran"));
        assert!(exit_code == Some(1) && stderr.contains("0.0.0.0:22"), "{stderr}");
        assert!(!fixture.path("work/ran").exists());
    });
}

#[test]
fn missing_user_namespaces_fail_with_a_hint() {
    for_each_user(|fixture| {
        // The command disables new user namespaces. The limit applies only inside its own temporary namespace.
        let format_restricted_command = |launcher: &str| {
            format!("unshare -Ur sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; {launcher} touch ran'")
        };

        let (exit_code, stderr) = capture_failure(&mut fixture.build_shell_command(&format_restricted_command("$RUN")));
        assert!(
            exit_code == Some(1) && stderr.contains("max_user_namespaces") && stderr.contains("--no-isolate"),
            "{stderr}"
        );
        assert!(!fixture.path("work/ran").exists());

        fixture.run_unconfined(&format!(
            "{} && test -e ran",
            format_restricted_command(&fixture.format_launcher("--no-isolate"))
        ));
    });
}
