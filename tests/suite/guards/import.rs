//! Tests of `sentinel init --from`, which converts a `mythos.policy.json` file to a sentinel policy.
//!
//! In the JSON report, `not_carried` lists the keys that could not be converted.

use std::fs;

use super::*;

const POLICY_FILE: &str = "mythos.policy.json";
const POLICY: &str = r#"{"version": "0.10", "mode": "enforce", "findings": {"warnOn": ["medium"]},
    "commands": {"blockedPatterns": ["make\\s+deploy"]}, "payments": {"x402": {"maxPerRequestUSDC": 0.01}}}"#;

#[test]
fn enforces_converted_policy_and_lists_unsupported_keys() {
    let project = TestProject::with_files(&[(POLICY_FILE, &format!("\u{feff}{POLICY}"))]);

    let output = project.run(&["init", "--from", POLICY_FILE]).assert_exit_code(0).stdout;
    assert!(output.contains("Not carried over:\n  findings.warnOn"), "{output}");
    project.run(&["policy", "check"]).assert_exit_code(0);
    project.run(&["check-command", "make deploy"]).assert_exit_code(3);
    project.run(&["check-payment", "--domain", "seller.test", "--amount", "0.015"]).assert_exit_code(3);
}

#[test]
fn replaces_policy_only_with_force_and_valid_file() {
    let project = TestProject::with_files(&[(POLICY_FILE, POLICY), ("bad.json", r#"{"mode": "off"}"#)]);
    project.home.write_policy("");
    let read_policy = || fs::read_to_string(project.home.file_path("sentinel.toml")).unwrap();
    let original_policy = read_policy();

    assert!(project.run(&["init", "--from", POLICY_FILE]).assert_exit_code(1).stderr.contains("--force"));
    let stderr = project.run(&["init", "--from", "bad.json", "--force"]).assert_exit_code(1).stderr;
    assert!(stderr.contains("bad.json: mode: "));
    assert_eq!(read_policy(), original_policy);
    assert_eq!(
        project.run_json(&["init", "--from", POLICY_FILE, "--force"])["not_carried"][0]["key"],
        "findings.warnOn"
    );
    assert!(read_policy().contains("max_per_request = 0.01"));
    project.run(&["init", "--force"]).assert_exit_code(0);
    assert_eq!(read_policy(), sentinel_config::DEFAULT_POLICY);
}
