//! Tests of the command, file and network guards. The commands in these tests are only evaluated, never executed.

mod hook;
mod import;

use serde_json::{Value, json};

use crate::support::{binary::CommandOutput, project::TestProject};

#[test]
fn check_commands_exit_with_decision_and_have_no_side_effects() {
    let project = TestProject::with_files(&[(".env", "")]);
    project.home.write_policy("network.denied_domains = ['bad.test']\ncommands.blocked = ['make deploy']");
    let policy = project.home.file_path("sentinel.toml");
    let cases: [(&[&str], i32, &str); 11] = [
        (&["check-command", "--", "touch made"], 0, "allowed"),
        (&["check-command", "--", "make", "-s", "deploy"], 3, "command_blocked"),
        (&["check-command", "git push"], 5, "command_approval"),
        (&["check-command", "cat .env"], 3, "file_denied"),
        (&["check-command", "echo 'open"], 5, "command_unparsed"),
        (&["check-file", "--path", "src/a.rs", "--operation", "write"], 0, "allowed"),
        (&["check-file", "--path", "../a.rs", "--operation", "write"], 5, "file_not_allowed"),
        (&["check-file", "--path", policy.to_str().unwrap(), "--operation", "write"], 3, "sentinel_file"),
        (&["check-network", "--domain", "good.test"], 0, "allowed"),
        (&["check-network", "--domain", "API.bad.test."], 3, "host_denied"),
        (&["check-network", "--domain", "localhost"], 3, "private_address"),
    ];

    for (args, exit_code, code) in cases {
        assert_eq!(
            project.run(&[&["--json"], args].concat()).assert_exit_code(exit_code).parse_json()["code"],
            code,
            "{args:?}"
        );
    }

    assert!(!project.file_path("made").exists());
    assert!(!project.home.file_path("ledger.db").exists());
    assert!(project.run(&["check-command", " "]).assert_exit_code(1).stderr.contains("the command is empty"));
}

#[test]
fn monitor_mode_warns_and_invalid_policy_fails() {
    let project = TestProject::with_files(&[]);
    project.home.write_policy("mode = 'monitor'");

    let output = project.run(&["check-file", "--path", ".env"]).assert_exit_code(0).stdout;
    assert!(output.starts_with("allow: The owner has denied"), "{output}");
    assert!(output.contains("Monitor mode"), "{output}");

    project.home.write_policy("commands.blocked_patterns = ['(']");
    let error = project.run(&["check-command", "ls"]).assert_exit_code(1).stderr;
    assert!(error.contains("sentinel.toml:3: commands.blocked_patterns[0]"), "{error}");
}

#[test]
fn checks_inside_run_use_outer_policy_and_home() {
    let project = TestProject::with_files(&[]);
    std::fs::write(project.home.file_path("sentinel.toml"), "commands.blocked = ['make deploy']").unwrap();
    let script =
        r#"unset SENTINEL_HOME; "$0" check-command "make deploy"; "$0" check-file --path "$1"; "$0" check-command ls"#;
    let token_path = project.home.file_path("admin.token");
    let inner_command = ["sh", "-c", script, env!("CARGO_BIN_EXE_sentinel"), token_path.to_str().unwrap()];

    let output = project.run(&[&["run", "--no-isolate", "--"], &inner_command[..]].concat()).assert_exit_code(0).stdout;
    let decisions: Vec<_> = output.lines().filter_map(|line| line.split(':').next()).collect();
    assert_eq!(decisions, ["block", "block", "allow"], "{output}");
}
