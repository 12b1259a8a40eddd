//! Settings from the environment.

use std::fs;

use super::start_proxy_with_env;
use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    x402::{TRUSTED_SELLER_POLICY, send_payment_cents},
};

const OWNER_TOKEN: &str = "the-owners-own-token";
const AGENT_CHOSEN_TOKEN: &str = "a-token-that-an-agent-chose";

fn run_with_env(home: &TestHome, variables: &[(&str, &str)], args: &[&str]) -> CommandOutput {
    CommandOutput::capture(home.build_command(args).envs(variables.iter().copied()))
}

#[tokio::test(flavor = "multi_thread")]
async fn environment_override_survives_policy_edit() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let variables = [("SENTINEL__PAYMENTS__MAX_DAILY", "0.05")];
    let proxy = start_proxy_with_env(&home, &variables);
    let client = proxy.build_client();
    let url = seller.url("seller.test");

    assert_eq!(send_payment_cents(&client, &url, 6).await, "daily_budget_exceeded");

    home.write_policy(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 99\npayments.max_per_request = 0.04"));
    assert_eq!(send_payment_cents(&client, &url, 5).await, "per_request_exceeded");
    assert_eq!(send_payment_cents(&client, &url, 4).await, "200");
    assert_eq!(send_payment_cents(&client, &url, 2).await, "daily_budget_exceeded");

    let report = run_with_env(&home, &variables, &["--json", "policy", "check"]).assert_exit_code(0).parse_json();
    assert_eq!(report["policy"]["max_daily_usd"], "0.05");
    assert_eq!(report["policy"]["set_by_variables"][0], variables[0].0);
}

#[test]
fn reloads_secret_file_without_policy_file() {
    let home = TestHome::empty();
    fs::write(home.file_path("token"), "first").unwrap();
    let proxy = start_proxy_with_env(&home, &[("SENTINEL__AGENTS__BOT__TOKEN_FILE", "token")]);
    fs::write(home.file_path("token"), "second").unwrap();
    proxy.wait_for_log_event("event", "policy_applied");
}

#[test]
fn misspelled_variable_fails_startup() {
    for name in ["SENTINEL__PAYMENTS__MAX_DAYLY", "SENTINEL_PAYMENTS_MAX_DAILY"] {
        let output =
            run_with_env(&TestHome::empty(), &[(name, "1")], &["proxy", "--listen", "127.0.0.1:0"]).assert_exit_code(1);
        assert!(output.stderr.contains(name), "{}", output.stderr);
        assert!(output.stderr.contains("did you mean"), "{}", output.stderr);
    }
}

#[test]
fn rejects_policy_edit_that_variable_overrides() {
    let home = TestHome::with_policy("");
    let original_policy = fs::read(home.file_path("sentinel.toml")).unwrap();
    let output =
        run_with_env(&home, &[("SENTINEL__TELEMETRY__ENABLED", "false")], &["telemetry", "enable"]).assert_exit_code(1);
    assert!(output.stderr.contains("SENTINEL__TELEMETRY__ENABLED: this variable sets"), "{}", output.stderr);
    assert_eq!(fs::read(home.file_path("sentinel.toml")).unwrap(), original_policy);
}

#[test]
fn overrides_apply_to_run_but_not_to_agent_environment_or_demo() {
    let home = TestHome::empty();
    let variables = [
        ("SENTINEL__PAYMENTS__MAX_DAILY", "0.03"),
        ("SENTINEL__AGENTS__BOT__TOKEN", "sesame"),
        ("SENTINEL_SET_ADMIN_TOKEN", "sesame-for-the-admin"),
    ];
    let script = format!("env; SENTINEL__PAYMENTS__MAX_DAILY=99 '{}' spend --json", env!("CARGO_BIN_EXE_sentinel"));

    let output = run_with_env(&home, &variables, &["run", "--agent", "bot", "--no-isolate", "--", "sh", "-c", &script]);
    let stdout = output.assert_exit_code(0).stdout;
    assert!(stdout.contains(r#""max_daily_usd": "0.03""#));
    assert!(!stdout.contains("sesame"));
    assert!(!stdout.contains("SENTINEL__"));

    let demo_report = run_with_env(&home, &variables, &["--json", "demo"]).assert_exit_code(0).parse_json();
    assert_eq!(demo_report["ledger_usd"], "0.26");
}

#[test]
fn sets_admin_token_on_new_home_and_requires_current_token_to_replace_it() {
    let home = TestHome::empty();
    fs::write(home.file_path("given"), format!("\u{feff}{OWNER_TOKEN}\r\n")).unwrap();
    let token_path = home.file_path("given").to_str().unwrap().to_owned();
    // The second start finds the same token already set.
    for _ in 0..2 {
        let proxy = start_proxy_with_env(&home, &[("SENTINEL_SET_ADMIN_TOKEN_FILE", &token_path)]);
        assert!(!proxy.log().contains(OWNER_TOKEN));
    }

    let can_resume_with = |token| {
        let resumed = run_with_env(&home, &[("SENTINEL_ADMIN_TOKEN", token)], &["resume"]).exit_code == Some(0);
        home.run(&["pause"]).assert_exit_code(0);
        resumed
    };

    home.run(&["pause"]).assert_exit_code(0);
    assert!(can_resume_with(OWNER_TOKEN));

    let agent_variables =
        [("SENTINEL_SET_ADMIN_TOKEN", AGENT_CHOSEN_TOKEN), ("SENTINEL_ADMIN_TOKEN", AGENT_CHOSEN_TOKEN)];
    for args in [&["resume"][..], &["init"], &["proxy", "--listen", "127.0.0.1:0"]] {
        assert!(run_with_env(&home, &agent_variables, args).assert_exit_code(1).stderr.contains("admin token"));
    }
    assert!(can_resume_with(OWNER_TOKEN));
    assert!(!can_resume_with(AGENT_CHOSEN_TOKEN));

    run_with_env(&home, &[agent_variables[0], ("SENTINEL_ADMIN_TOKEN", OWNER_TOKEN)], &["init"]).assert_exit_code(0);
    assert!(can_resume_with(AGENT_CHOSEN_TOKEN));
    assert!(!can_resume_with(OWNER_TOKEN));
}

#[test]
fn rejects_weak_admin_token() {
    for token in ["", "short", "long enough, but with spaces"] {
        let home = TestHome::empty();
        let stderr = run_with_env(&home, &[("SENTINEL_SET_ADMIN_TOKEN", token)], &["init"]).assert_exit_code(1).stderr;
        assert!(stderr.contains("16 to"), "{stderr}");
        assert!(!home.file_path("admin.token").exists());
    }
}

#[test]
fn pause_does_not_fall_back_to_sqlite_when_ledger_url_is_invalid() {
    let home = TestHome::with_database(None, "");
    home.run(&["pause"]).assert_exit_code(0);
    for rules in ["ledger.url_env = 'NOT_SET_0'", "[ ledger ]\nurl = 'mysql://db'", "[ledger]\nurl = 'postgres://"] {
        home.write_policy(rules);
        assert!(home.run(&["pause"]).assert_exit_code(1).stderr.contains("url"), "{rules}");
    }

    // An invalid policy that configures no ledger server does not prevent a pause.
    home.write_policy("# [ledger]\nbroken =");
    home.run(&["pause"]).assert_exit_code(0);
    home.write_policy("");
    run_with_env(&home, &[("SENTINEL__LEDGER__URL", "db.test")], &["pause"]).assert_exit_code(1);
}

#[test]
fn error_omits_secret_given_as_variable_name_or_path() {
    for (name, value) in [
        ("SENTINEL__LEDGER__URL_ENV", "postgres://me:PRIVATE@db.test/books"),
        ("SENTINEL__LEDGER__URL_FILE", "postgres://me:PRIVATE@db.test/books"),
        ("SENTINEL__ALERTS__WEBHOOK_FILE", "https://chat.test/PRIVATE"),
        ("SENTINEL__AGENTS__BOT__TOKEN_ENV", "a-PRIVATE-token"),
        ("SENTINEL__WALLET__KEY_ENV", "0xPRIVATE"),
    ] {
        let stderr =
            run_with_env(&TestHome::empty(), &[(name, value)], &["policy", "check"]).assert_exit_code(2).stderr;
        assert!(stderr.contains(name), "{stderr}");
        assert!(stderr.contains("not the secret"), "{stderr}");
        assert!(!stderr.contains("PRIVATE"), "{stderr}");
    }
}
