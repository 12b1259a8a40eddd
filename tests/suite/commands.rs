//! Tests of the commands that set up, query and document the proxy.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use clap::CommandFactory;

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    x402::*,
};

#[test]
fn demo_reports_each_decision_and_leaves_no_files() {
    let home = TestHome::empty();

    let demo = home.run_json(&["demo"]);
    let outcomes: Vec<_> =
        demo["steps"].as_array().unwrap().iter().map(|step| step["outcome"].as_str().unwrap()).collect();
    assert_eq!(outcomes.join(" "), "paid unknown_trial_exceeded paid host_denied paid paid paid daily_budget_exceeded");
    assert_eq!([&demo["ledger_usd"], &demo["seller_usd"]], ["0.26", "0.26"]);
    assert_eq!(fs::read_dir(home.file_path("")).unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn proxy_starts_without_setup_and_logs_each_decision() {
    let parent_home = TestHome::empty();
    let home = parent_home.file_path("it's/new");
    let mut proxy = parent_home.build_command(&["--home", home.to_str().unwrap(), "proxy", "--listen", "127.0.0.1:0"]);
    let mut proxy = proxy.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    // The banner is a shell script that exports the proxy settings.
    let banner = BufReader::new(proxy.stdout.take().unwrap()).lines().map(Result::unwrap);
    let banner: Vec<_> = banner.take_while(|line| !line.contains("only a request")).collect();
    let script = format!("{}\necho \"$HTTPS_PROXY\"; head -n 1 \"$SSL_CERT_FILE\"", banner.join("\n"));
    let script_output = CommandOutput::capture(Command::new("sh").args(["-c", &script])).stdout;
    let (url, first_line) = script_output.split_once('\n').unwrap();

    let tls_config = rustls::ClientConfig::builder_with_provider(sentinel_net::transport::tls::get_crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let client = reqwest::Client::builder()
        .proxy(reqwest::Proxy::all(url).unwrap())
        .tls_backend_preconfigured(tls_config)
        .build()
        .unwrap();
    let outcome = send_payment_cents(&client, "http://localhost:1/a?b", 30).await;
    let log_line = BufReader::new(proxy.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    proxy.kill().unwrap();
    proxy.wait().unwrap();

    assert_eq!(first_line, "-----BEGIN CERTIFICATE-----\n");
    assert_eq!(outcome, "per_request_exceeded");
    assert_eq!(
        log_line.split_once(' ').unwrap().1,
        "block  0.30 USD  default -> localhost/a  per_request_exceeded: \
         0.30 USD to localhost is above the 0.25 USD limit for one payment."
    );

    for (name, mode) in
        [("", 0o700), ("ca.key", 0o600), ("ledger.db", 0o600), ("admin.token", 0o600), ("ca.pem", 0o644)]
    {
        assert_eq!(fs::metadata(home.join(name)).unwrap().permissions().mode() & 0o777, mode, "{name}");
    }
}

#[test]
fn concurrent_init_creates_one_ca_and_one_ledger() {
    let home = TestHome::empty();
    let children: Vec<_> =
        (0..8).map(|_| home.build_command(&["init"]).stdout(Stdio::null()).spawn().unwrap()).collect();

    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    fs::write(home.file_path("sentinel.toml"), "payments.max_daily = 7").unwrap();
    assert_eq!(home.run_json(&["init"])["policy_written"], false);
    assert_eq!(home.run_json(&["spend"])["max_daily_usd"], "7.00");
}

#[tokio::test(flavor = "multi_thread")]
async fn check_payment_matches_proxy_and_reserves_nothing() {
    let rules = format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.3\npayments.denied_domains = ['bad.test']");
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&rules);
    let proxy = home.start_proxy();

    for (host, cents, exit_code) in
        [("Seller.Test.", 20, 0), ("seller.test", 11, 3), ("new.test", 3, 5), ("bad.test", 1, 3), ("new.test", 2, 0)]
    {
        let check = home
            .run(&["check-payment", "--json", "--domain", host, "--amount", &format!("0.{cents:02}")])
            .assert_exit_code(exit_code)
            .parse_json();
        assert_eq!(
            send_payment_cents(&proxy.build_client(), &seller.url(host), cents).await,
            check["code"].as_str().unwrap_or("200")
        );
    }

    let check_payment = |extra_args: &[&str]| {
        home.run(&[&["check-payment", "--domain", "seller.test", "--amount"], extra_args].concat())
    };
    check_payment(&["0.09", "--daily-spent", "0"]).assert_exit_code(3);
    check_payment(&["0.01", "--daily-spent", "0.3"]).assert_exit_code(3);
    check_payment(&["0.01", "--route-score", "50"]).assert_exit_code(5);
    assert!(check_payment(&["-1"]).assert_exit_code(2).stderr.contains("is not an amount"));
    assert_eq!(home.get_daily_spend(), "0.22");
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_are_formatted_and_escape_untrusted_text() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("a.test/x"), 1).await, "200");
    home.wait_for_payments();
    rusqlite::Connection::open(home.file_path("ledger.db"))
        .unwrap()
        .execute("UPDATE payments SET path = ?", ["/\u{9b}2J\u{202e}"])
        .unwrap();
    let run_normalized =
        |args: &[&str]| home.run(args).assert_exit_code(0).stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(run_normalized(&["payments"]).ends_with(r"default 0.01 settled delivered trial a.test/\u{9b}2J\u{202e}"));
    assert!(run_normalized(&["payments", "show", "1"]).contains(r"path /\u{9b}2J\u{202e} amount_usd 0.01"));
    assert!(run_normalized(&["spend"]).contains("0.01 of 5.00 USD in 1 payment; 4.99 USD left"));
    assert!(home.run(&["payments", "show", "2"]).assert_exit_code(1).stderr.contains("there is no payment 2"));
    assert!(home.run(&["payments", "decode", "!"]).assert_exit_code(1).stderr.contains("not standard base64"));
}

#[tokio::test(flavor = "multi_thread")]
async fn readiness_fails_without_ledger_while_liveness_passes() {
    let home = TestHome::with_database(None, "");
    let proxy = home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
    let client =
        reqwest::Client::builder().no_proxy().tls_backend_preconfigured(proxy.build_tls_config(&[])).build().unwrap();
    let get_status = async |path| {
        send_get(&client, &format!("http://{}/{path}", proxy.startup_info["admin"].as_str().unwrap())).await.status
    };

    assert_eq!(get_status("healthz").await, 200);
    assert_eq!(get_status("readyz").await, 200);

    fs::remove_file(home.file_path("ledger.db")).unwrap();
    assert_eq!(get_status("healthz").await, 200);
    assert_eq!(get_status("readyz").await, 503);
}

#[test]
fn completions_include_subcommands() {
    for shell in ["bash", "zsh", "fish"] {
        let stdout = TestHome::empty().run(&["completions", shell]).assert_exit_code(0).stdout;
        assert!(stdout.contains("check-payment"), "{shell}");
    }
}

/// `UPDATE_DOCS=1 cargo test reference` rewrites the page.
#[test]
fn command_reference_matches_help_text() {
    fn append_help(command: &mut clap::Command, page: &mut String) {
        let name = command.get_bin_name().unwrap_or("sentinel").to_owned();
        let help = command.clone().term_width(110).render_help().to_string();
        // The options that every command takes are shown once, at the top.
        let is_included = |section: &&str| name == "sentinel" || !section.starts_with("Options for every command");
        let sections: Vec<_> = help.trim().split("\n\n").filter(is_included).collect();
        let lines: Vec<_> = sections.join("\n\n").lines().map(|line| line.trim_end().to_owned()).collect();
        page.push_str(&format!("\n## {name}\n\n```text\n{}\n```\n", lines.join("\n")));
        for subcommand in command.get_subcommands_mut().filter(|subcommand| subcommand.get_name() != "help") {
            append_help(subcommand, page);
        }
    }
    let mut page = String::from(
        "# Commands\n\nThis page is generated from `--help`.\n\n\
         Exit codes: 0 fine; 1 an error or a refusal; 2 wrong usage or a failed check; 3 blocked; 4 it does not verify;\n\
         5 approval required.\n",
    );
    let mut root = sentinel::commands::Cli::command();
    root.build();
    append_help(&mut root, &mut page);
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/commands.md");

    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }

    assert!(
        fs::read_to_string(path).unwrap() == page,
        "docs/commands.md is out of date: UPDATE_DOCS=1 cargo test reference"
    );
}
