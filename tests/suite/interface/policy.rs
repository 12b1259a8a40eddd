//! Pins the policy's keys. An unknown key is an error, so a key that is renamed no longer loads.

use std::fs;

use super::read_list;
use crate::support::binary::{CommandOutput, TestHome};

const PRIVATE_KEY: &str = "0x0000000000000000000000000000000000000000000000000000000000000001";
const LOOPBACK_URL: &str = "http://127.0.0.1:1/";
const DATABASE_URL: &str = "postgres://test@127.0.0.1:1/test";

#[test]
fn every_policy_key_is_accepted() {
    let home = TestHome::with_policy("");
    let password_path = home.file_path("password");
    fs::write(&password_path, PRIVATE_KEY).unwrap();
    home.run(&["wallet", "new", "--password-file", password_path.to_str().unwrap()]).assert_exit_code(0);
    home.run(&["wallet", "new", "--solana"]).assert_exit_code(0);
    let mut failures = Vec::new();
    for policy in read_list("policy_keys.txt") {
        let output = check_policy(&home, &policy);
        if output.exit_code != Some(0) {
            failures.push(format!("{policy}\n{}", output.stderr));
        }
    }
    assert!(failures.is_empty(), "these policies were rejected:\n{}", failures.join("\n"));
    check_policy(&home, "payments.no_such_key = 1").assert_exit_code(2);
}

/// Runs `policy check` on `policy`. Each secret exists as an environment variable and as a file. No URL is contacted.
fn check_policy(home: &TestHome, policy: &str) -> CommandOutput {
    let solana_key = fs::read_to_string(home.file_path("solana-keypair.json")).unwrap();
    let secrets = [
        ("TEST_KEY", PRIVATE_KEY),
        ("TEST_SOLANA_KEY", &solana_key),
        ("TEST_URL", LOOPBACK_URL),
        ("TEST_DATABASE", DATABASE_URL),
    ];
    for (name, value) in secrets {
        fs::write(home.file_path(name), value).unwrap();
    }
    fs::write(home.file_path("sentinel.toml"), policy.replace("; ", "\n")).unwrap();
    CommandOutput::capture(home.build_command(&["policy", "check"]).envs(secrets))
}
