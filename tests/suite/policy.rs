//! Loading and reloading of the policy file.

use std::fs;

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    wait_until,
    x402::*,
};

#[tokio::test(flavor = "multi_thread")]
async fn applies_valid_edit_to_next_payment_and_ignores_invalid_edit() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_database(None, "payments.max_daily = 0.01");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("a.test/");

    let policy_path = home.file_path("sentinel.toml");
    assert_eq!(send_payment_cents(&client, &url, 2).await, "daily_budget_exceeded");

    home.write_policy("payments.max_daily = 0.02");
    assert_eq!(send_payment_cents(&client, &url, 2).await, "200");

    // If it were applied, each of these edits would restore the default budget of five dollars.
    let invalid_edits: [(&dyn Fn(), &str); 3] = [
        (&|| home.write_policy("payments.max_dayly = 9"), "sentinel.toml:3: payments.max_dayly: unknown key"),
        (&|| fs::remove_file(&policy_path).unwrap(), "is missing or empty"),
        (&|| fs::write(&policy_path, "").unwrap(), "sentinel.toml is empty"),
    ];
    for (apply_edit, expected_message) in invalid_edits {
        let log_offset = proxy.log().len();
        apply_edit();
        assert_eq!(send_payment_cents(&client, &url, 1).await, "daily_budget_exceeded");
        wait_until(expected_message, || proxy.log()[log_offset..].contains(expected_message).then_some(()));
    }

    home.write_policy("payments.max_daily = 0.03");
    assert_eq!(send_payment_cents(&client, &url, 1).await, "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn reloads_token_file() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("agents.ann.token_file = 'ann.token'");
    fs::write(home.file_path("ann.token"), "old\n").unwrap();
    let proxy = home.start_proxy();
    let url = seller.url("a.test/free");
    let old_client = proxy.build_client_with("ann:old@", "h2");

    assert_eq!(send_get(&old_client, &url).await.status, 200);
    fs::write(home.file_path("ann.token"), "new\n").unwrap();
    proxy.wait_for_log_event("event", "policy_applied");
    assert_eq!(send_get(&old_client, &url).await.status, 407);
    assert_eq!(send_get(&proxy.build_client_with("ann:new@", "h2"), &url).await.status, 200);
}

#[test]
fn malformed_policy_fails_startup_and_check() {
    let home = TestHome::with_database(None, "payments.max_daily = 'five'");
    for (args, exit_code) in [(&["proxy"][..], 1), (&["spend"], 1), (&["policy", "check"], 2)] {
        let stderr = home.run(args).assert_exit_code(exit_code).stderr;
        assert!(stderr.contains("sentinel.toml:3: payments.max_daily: \"five\" is not an amount"), "{stderr}");
    }

    let error = home.run(&["policy", "check", "--json"]).assert_exit_code(2).parse_json();
    assert_eq!(error["line"], 3);
    assert_eq!(error["key"], "payments.max_daily");
    home.run(&["pause"]).assert_exit_code(0);
}

#[test]
fn blank_policy_fails_every_command_that_loads_it() {
    let commands: [(&[&str], i32); 6] = [
        (&["proxy", "--listen", "127.0.0.1:0"], 1),
        (&["run", "--no-isolate", "--", "true"], 1),
        (&["spend"], 1),
        (&["check-payment", "--domain", "a.test", "--amount", "0.01"], 1),
        (&["telemetry", "enable"], 1),
        (&["policy", "check"], 2),
    ];
    for content in ["", " \r\n\t\n", "\u{feff}", "\u{feff}\n\u{feff}\n"] {
        let home = TestHome::empty();
        home.run(&["init"]).assert_exit_code(0);
        fs::write(home.file_path("sentinel.toml"), content).unwrap();
        for (args, exit_code) in commands {
            let stderr = home.run(args).assert_exit_code(exit_code).stderr;
            assert!(stderr.contains("sentinel.toml is empty"), "{args:?} with {content:?}: {stderr}");
        }
        home.run(&["pause"]).assert_exit_code(0);
        home.run(&["init", "--force"]).assert_exit_code(0);
        home.run(&["policy", "check"]).assert_exit_code(0);
    }
}

#[test]
fn comment_only_policy_selects_defaults() {
    let home = TestHome::empty();
    fs::write(home.file_path("sentinel.toml"), "# The defaults apply.\n").unwrap();
    assert_eq!(home.run_json(&["policy", "check"])["policy"]["max_daily_usd"], "5.00");
}

#[test]
fn ignores_policy_in_working_directory() {
    let home = TestHome::empty();
    let project = TestHome::with_policy("payments.max_daily = 999");

    let get_daily_budget = |args: &[&str]| {
        let output = CommandOutput::capture(home.build_command(args).current_dir(project.file_path("")));
        output.parse_json()["max_daily_usd"].clone()
    };
    assert_eq!(get_daily_budget(&["spend", "--json"]), "5.00");
    assert_eq!(get_daily_budget(&["spend", "--json", "--policy", "sentinel.toml"]), "999.00");

    let stderr = home.run(&["spend", "--policy", "absent.toml"]).assert_exit_code(1).stderr;
    assert!(stderr.contains("cannot read absent.toml"), "{stderr}");
}

#[test]
fn non_loopback_listener_requires_agents() {
    let stderr = TestHome::empty().run(&["proxy", "--listen", "0.0.0.0:0"]).assert_exit_code(1).stderr;
    assert!(stderr.contains("list an agent with a token"), "{stderr}");
}
