//! Tests that the output names the next command to run, and that the named command works.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use clap::Parser;

use crate::support::{binary::TestHome, origin::MockOrigin, project::TestProject, x402::*};

#[tokio::test(flavor = "multi_thread")]
async fn approval_request_hints_lead_to_approval() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let id = send_get(&proxy.build_client(), &seller.url("shop.test/report?price=100000")).await.approval_id();

    let output_contains =
        |command: &str, expected: &str| home.run(&[command]).assert_exit_code(0).stdout.contains(expected);
    assert!(output_contains("spend", "`sentinel approvals`"));
    assert!(output_contains("approvals", "`sentinel approve ID`"));
    assert!(home.run(&["approve", &id]).assert_exit_code(1).stderr.contains("--token-file or SENTINEL_ADMIN_TOKEN"));

    home.run_as_admin(&["approve", &id]);
    assert!(!output_contains("approvals", "`sentinel approve ID`"));
    home.run(&["pause"]).assert_exit_code(0);
    assert!(output_contains("spend", "`sentinel resume`"));
}

#[test]
fn plan_hints_lead_to_verified_receipt() {
    let project = TestProject::with_files(&[("a.txt", "bug")]);

    let run_ok = |args: &[&str]| project.run(args).assert_exit_code(0).stdout;
    let create_output = run_ok(&["plan", "create", "Mend it"]);
    assert!(create_output.contains("`sentinel snapshot`"), "{create_output}");
    assert!(create_output.contains("`sentinel plan add-step"), "{create_output}");
    run_ok(&["snapshot"]);
    assert!(!run_ok(&["plan", "create", "Mend it well"]).contains("snapshot"));
    run_ok(&["plan", "add-step", "Mend", "--verify", "grep mended a.txt"]);

    project.write_file("a.txt", "mended");
    assert!(project.run(&["plan", "verify"]).assert_exit_code(2).stderr.contains("--all"));
    run_ok(&["plan", "verify", "1"]);
    run_ok(&["step", "1", "done", "Mended"]);
    assert!(run_ok(&["status"]).contains("1 of 1 step completed"));

    let verify_latest_args = ["verify", "--receipt", "latest"];
    assert!(project.run(&verify_latest_args).assert_exit_code(1).stderr.contains("`sentinel receipt` makes one"));
    run_ok(&["receipt"]);

    project.write_file("a.txt", "mended again");
    project.run(&verify_latest_args).assert_exit_code(4);

    let receipt = run_ok(&["receipt"]);
    run_ok(&verify_latest_args);

    // The last command in backticks is the one that verifies this receipt.
    let hinted_command = receipt.rsplit('`').nth(1).unwrap().replacen("sentinel", env!("CARGO_BIN_EXE_sentinel"), 1);
    let home = project.home.file_path("");
    let output = project.run_shell(&format!("{hinted_command} --home '{}'", home.display()));
    assert!(output.stdout.contains("[OK] The files are as"));
}

#[test]
fn env_hint_includes_custom_home() {
    let home = TestHome::empty();
    let mut proxy = home.build_command(&["proxy", "--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(proxy.stdout.take().unwrap()).lines().map_while(Result::ok);
    let hint = lines.find(|line| line.contains("sentinel env"));
    proxy.kill().unwrap();
    proxy.wait().unwrap();
    let directory = home.file_path("ca.pem").parent().unwrap().display().to_string();

    assert!(hint.unwrap().contains(&format!("sentinel env --home '{directory}' --listen")));
}

#[test]
fn every_check_option_accepts_verify_flag() {
    for command_line in ["swd apply --stdin", "chat hello", "plan add-step title", "fanout merge"] {
        let args = ["sentinel"].into_iter().chain(command_line.split(' ')).chain(["--verify", "make test"]);
        assert!(sentinel::commands::Cli::try_parse_from(args).is_ok(), "{command_line}");
    }
}
