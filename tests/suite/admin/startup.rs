//! Selection of the admin port, and the login links and demo mode of `sentinel ui`.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use rustix::process::Signal;

use crate::support::{
    admin::AdminTestClient,
    binary::{ProxyProcess, TestHome},
    terminal::TestPseudoTerminal,
    wait_until,
    x402::TestResponse,
};

#[tokio::test(flavor = "multi_thread")]
async fn falls_back_from_busy_default_port_but_fails_on_busy_explicit_port() {
    let home = TestHome::with_policy("");
    // If the bind fails, another process holds the port, which also makes the default port busy.
    let _listener = TcpListener::bind("127.0.0.1:4317");
    let mut command = home.build_command(&["--json", "proxy", "--listen", "127.0.0.1:0"]);
    command.env_remove("SENTINEL_ADMIN");

    let proxy = ProxyProcess::start(command);
    let address = proxy.startup_info["admin"].as_str().unwrap();
    assert_eq!(AdminTestClient::new(address, home.file_path("admin.token")).get("status").await["demo"], false);

    let output = home.run(&["proxy", "--listen", "127.0.0.1:0", "--admin", address]).assert_exit_code(1);
    assert!(output.stderr.contains("see --admin"));
}

#[tokio::test(flavor = "multi_thread")]
async fn issues_single_use_login_link_only_to_terminal() {
    let home = TestHome::with_policy("");
    let browser = home.file_path("browser");
    let opened_link_file = home.file_path("opened");
    fs::write(&browser, format!("#!/bin/sh\necho \"$1\" > {}\n", opened_link_file.display())).unwrap();
    fs::set_permissions(&browser, fs::Permissions::from_mode(0o755)).unwrap();
    let build_ui_command = || {
        let mut command = home.build_command(&["--json", "ui", "--listen", "127.0.0.1:0", "--open"]);
        command.env("BROWSER", &browser);
        command
    };
    let take_opened_link = || {
        let link = wait_until("a link is opened", || {
            fs::read_to_string(&opened_link_file).ok().filter(|link| link.ends_with('\n'))
        });
        fs::remove_file(&opened_link_file).unwrap();
        link.trim().to_owned()
    };

    // With piped output, the link contains no login ticket.
    let piped_ui = ProxyProcess::start(build_ui_command());
    let expected_url = format!("http://{}/", piped_ui.address);
    assert_eq!(take_opened_link(), expected_url);
    assert_eq!(piped_ui.startup_info["url"], expected_url);

    // On a terminal, each link contains a ticket that creates one session and grants nothing else.
    let terminal = TestPseudoTerminal::open();
    let mut ui = tokio::process::Command::from(build_ui_command());
    let _ui = ui.stdin(terminal.slave()).stdout(terminal.slave()).kill_on_drop(true).spawn().unwrap();
    let first_line = BufReader::new(&terminal.master).lines().next().unwrap().unwrap();
    let startup_info: serde_json::Value = serde_json::from_str(&first_line).unwrap();
    let admin = AdminTestClient::new(startup_info["listen"].as_str().unwrap(), home.file_path("admin.token"));
    for link in [take_opened_link().as_str(), startup_info["url"].as_str().unwrap()] {
        let ticket = link.split_once("#ticket=").unwrap().1;
        for (endpoint, expected_status) in
            [("GET /api/status", 401), ("POST /api/session", 200), ("POST /api/session", 401)]
        {
            let response = TestResponse::fetch(admin.build_unauthenticated_request(endpoint).bearer_auth(ticket)).await;
            assert_eq!(response.status, expected_status, "{endpoint}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn demo_populates_every_page_and_removes_its_files() {
    let home = TestHome::empty();
    let (mut ui, admin) = home.start_ui(&["--demo"]);

    for (path, pointer) in [
        ("history", "/agents/2"),
        ("history", "/model_spend/models/2"),
        ("approvals", "/1"),
        ("undelivered", "/payments/0"),
        ("decisions?only=refusals", "/decisions/2"),
        ("scores", "/5"),
        ("routes", "/1"),
        ("mandates", "/1"),
        ("plans", "/plans/0"),
    ] {
        assert!(admin.get(path).await.pointer(pointer).is_some(), "{path} {pointer}");
    }

    let directory = Path::new(ui.startup_info["token_file"].as_str().unwrap()).parent().unwrap().to_owned();
    ui.send_signal(Signal::INT);
    assert!(ui.wait_for_exit().success());
    assert!(!directory.exists());
    assert!(fs::read_dir(home.file_path("")).unwrap().next().is_none());
}
