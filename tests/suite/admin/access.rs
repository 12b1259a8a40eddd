//! Authentication and request validation on the admin port.

use std::fs;

use serde_json::json;

use crate::support::{binary::TestHome, origin::MockOrigin, wait_until, x402::*};

/// Returns the method and path of each endpoint in `docs/dashboard.md`, with sample values for its placeholders.
fn list_documented_endpoints() -> Vec<String> {
    let rows = include_str!("../../../docs/dashboard.md").lines().filter_map(|line| line.strip_prefix("| `"));
    let lines = rows.filter_map(|row| row.split('`').next()).filter(|line| line.contains(" /"));
    lines.map(|line| line.replace("ID", "1").replace("HOST", "a.test").replace("KIND/NAME", "plan/a")).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn requires_token_on_every_endpoint_and_never_logs_it() {
    let home = TestHome::with_policy("");
    let (proxy, admin) = home.start_proxy_with_admin(&[]);

    assert_eq!(list_documented_endpoints().len(), 24);
    for endpoint in list_documented_endpoints() {
        let token_in_cookie =
            admin.build_unauthenticated_request(&endpoint).header("cookie", format!("token={}", admin.token));
        let token_in_query = admin.build_unauthenticated_request(&format!("{endpoint}?token={}", admin.token));
        for request in [
            admin.build_unauthenticated_request(&endpoint),
            admin.build_unauthenticated_request(&endpoint).bearer_auth(&admin.token[1..]),
            token_in_cookie,
            token_in_query,
        ] {
            assert_eq!(TestResponse::fetch(request).await.status, 401, "{endpoint}");
        }

        let response = TestResponse::fetch(admin.build_request(&endpoint).json(&json!({}))).await;
        assert!([200, 404, 422, 400].contains(&response.status), "{endpoint}: {response:?}");
        assert!(!response.headers.contains_key("set-cookie"));
        assert!(!response.headers.contains_key("access-control-allow-origin"));
    }

    proxy.wait_for_log_event("event", "resumed");
    assert!(!format!("{}{}", proxy.startup_info, proxy.log()).contains(&admin.token));

    let page = TestResponse::fetch(admin.build_unauthenticated_request("GET /")).await;
    assert_eq!(page.status, 200);
    assert!(
        page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'; script-src 'self';")
    );

    let metrics = TestResponse::fetch(admin.build_request("GET /metrics")).await;
    assert!(String::from_utf8_lossy(&metrics.body).contains("sentinel_ledger_up 1"));
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_session_on_every_admin_port_until_token_changes() {
    let home = TestHome::with_policy("");
    let (_proxy, proxy_admin) = home.start_proxy_with_admin(&[]);
    let (_ui, ui_admin) = home.start_ui(&[]);

    let session = proxy_admin.post("session", json!({})).await.parse_json()["session"].as_str().unwrap().to_owned();
    let get_status = async |endpoint, bearer: &str| {
        TestResponse::fetch(ui_admin.build_unauthenticated_request(endpoint).bearer_auth(bearer)).await.status
    };
    assert_eq!(get_status("GET /api/status", &session).await, 200);
    assert_eq!(get_status("POST /api/session", &session).await, 401);

    fs::write(home.file_path("admin.token"), "another\n").unwrap();
    for (bearer, expected) in [(session.as_str(), 401), (&proxy_admin.token, 401), ("another", 200)] {
        assert_eq!(get_status("GET /api/status", bearer).await, expected);
    }

    fs::write(home.file_path("admin.token"), "\n").unwrap();
    assert_eq!(get_status("GET /api/status", "another").await, 503);
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_invalid_host_origin_body_size_and_query_despite_token() {
    let home = TestHome::with_policy("");
    let (_proxy, admin) = home.start_proxy_with_admin(&["--admin-host", "spend.test,sidecar"]);

    for (endpoint, header, value, expected_status) in [
        ("GET /api/status", "host", "rebound.test", 421),
        ("GET /", "host", "rebound.test", 421),
        ("POST /api/pause", "origin", "http://127.0.0.1:1", 403),
        ("GET /api/status", "host", "spend.test", 200),
        ("GET /metrics", "host", "sidecar:4317", 200),
        ("GET /api/status", "origin", "https://spend.test", 200),
        ("GET /healthz", "host", "rebound.test", 200),
        ("GET /readyz", "host", "rebound.test", 200),
    ] {
        let response = TestResponse::fetch(admin.build_request(endpoint).header(header, value)).await;
        assert_eq!(response.status, expected_status, "{endpoint} {value}");
    }

    assert_eq!(home.run_json(&["spend"])["paused"], false);
    assert_eq!(admin.post("check", json!({ "command": "a".repeat(66_000) })).await.status, 413);

    for (path, expected_message) in [
        ("payments?limit=501", "from 1 to 500"),
        ("payments?since=soon", "since: give a UTC date"),
        ("payments?agnet=a", "agnet"),
        ("payments/first", "first"),
        ("history?days=0", "from 1 to 366"),
    ] {
        let response = TestResponse::fetch(admin.build_request(&format!("GET /api/{path}"))).await;
        assert_eq!(response.status, 400, "{response:?}");
        assert!(response.parse_json()["message"].as_str().unwrap().contains(expected_message), "{response:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn blocks_proxied_requests_to_admin_port_under_any_policy() {
    let home = TestHome::with_policy("");
    let (proxy, proxy_admin) = home.start_proxy_with_admin(&[]);
    let (_ui, ui_admin) = home.start_ui(&[]);
    // The parent proxy is a mock that would answer any request.
    let parent = MockOrigin::start_seller().await;

    for admin in [&proxy_admin, &ui_admin] {
        for parent_rule in [String::new(), format!("network.parent_proxy = 'http://{}'", parent.address)] {
            let alias = format!("network.hosts.'alias.test' = '{}'", admin.address);
            home.write_policy(&format!("network.allow_private = ['127.0.0.0/8', 'localhost']\n{alias}\n{parent_rule}"));
            // This request makes the proxy reload the edited policy.
            proxy_admin.get("status").await;
            for host in [&admin.address, &admin.address.replace("127.0.0.1", "localhost"), "alias.test"] {
                let request = proxy.build_client().get(format!("http://{host}/api/status")).bearer_auth(&admin.token);
                assert_eq!(TestResponse::fetch(request).await.outcome_code(), "admin_port", "{host} {parent_rule}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn blocks_admin_host_while_any_process_serves_it() {
    let ingress = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let name = format!("spend.test:{}", ingress.address.port());
    let (proxy, _) = home.start_proxy_with_admin(&["--admin-host", &name]);
    let list_lock_files = || fs::read_dir(home.file_path("live")).unwrap().flatten().map(|entry| entry.file_name());
    // A second process serves the same host and then exits. The proxy must restore the lock file.
    let (mut ui, _) = home.start_ui(&["--admin-host", &name]);

    ui.send_signal(rustix::process::Signal::TERM);
    assert!(ui.wait_for_exit().success());

    wait_until("the admin host's lock file exists again", || {
        list_lock_files().find(|name| name.to_string_lossy().starts_with("admin-at-"))
    });
    assert_eq!(send_get(&proxy.build_client(), &ingress.url("spend.test/free")).await.outcome_code(), "admin_port");
    assert_eq!(send_get(&proxy.build_client(), &ingress.url("shop.test/free")).await.outcome_code(), "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn evicts_idle_connections_but_not_authenticated_ones() {
    use std::io::{ErrorKind::WouldBlock, Read, Write};

    let home = TestHome::with_policy("");
    let (_proxy, admin) = home.start_proxy_with_admin(&[]);

    let connect = || std::net::TcpStream::connect(&admin.address).unwrap();
    let mut authenticated_connection = connect();
    let body = r#"{"command":"ls"}"#;
    let mut buffer = [0; 25];
    let head = format!(
        "POST /api/check HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\nexpect: 100-continue\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n",
        admin.token,
        body.len()
    );
    authenticated_connection.write_all(head.as_bytes()).unwrap();
    authenticated_connection.read_exact(&mut buffer).unwrap();
    assert_eq!(&buffer, b"HTTP/1.1 100 Continue\r\n\r\n");

    // These connections reach the port's limit. If the health check had waited for the idle timeout instead of evicting
    // the oldest connection, the newest would be closed too.
    let idle_connections: Vec<_> = (0..63).map(|_| connect()).collect();
    assert_eq!(TestResponse::fetch(admin.build_unauthenticated_request("GET /healthz")).await.status, 200);

    idle_connections[62].set_nonblocking(true).unwrap();
    assert_eq!(idle_connections[0].peek(&mut [0]).unwrap(), 0);
    assert_eq!(idle_connections[62].peek(&mut [0]).unwrap_err().kind(), WouldBlock);

    authenticated_connection.write_all(body.as_bytes()).unwrap();
    authenticated_connection.read_exact(&mut buffer).unwrap();
    assert!(buffer.starts_with(b"HTTP/1.1 200"));
}
