//! Tests of the checks that validate a batch in a temporary copy of the project.

use super::*;

#[test]
fn check_sees_edits_and_cannot_modify_project_by_relative_path() {
    let project = TestProject::with_files(&[("a", "old"), ("gone", "")]);
    let batch = format_action("MODIFY", "a", "new") + &format_action("DELETE", "gone", "");

    assert_rejected(
        &project,
        &batch,
        &["--allow-risky", "--check", "touch b; echo seen $(cat a); false | cat"],
        2,
        "seen new",
    );
    assert_rejected(&project, &batch, &["--allow-risky", "--check", "sleep 60", "--timeout", "0.1"], 2, "timed out");

    let flags =
        ["--json", "--allow-risky", "--check", "grep new a && test ! -e gone && echo spoilt > a", "--check", "pwd"];
    let report = apply_batch(&project, &batch, &flags).assert_exit_code(0).parse_json();
    assert_eq!(snapshot_files(&project), [("a".into(), Some("new".into()))].into());
    assert!(!Path::new(report["checks"][1]["stdout"].as_str().unwrap().trim()).exists());
}

#[test]
fn check_tolerates_symlinks_fifos_and_package_directories() {
    let project = TestProject::with_files(&[
        ("src/a", "old"),
        ("node_modules/p/i.js", "p"),
        ("run", "#!/bin/sh\ngrep new src/a"),
    ]);
    let external_project = TestProject::with_files(&[("far", "far")]);
    let external_path = Path::new("..").join(external_project.root().file_name().unwrap()).join("far");
    project.run_shell(&format!(
        "ln -s src near; ln -s $PWD/src/a full; ln -s {} far; ln -s no dangling",
        external_path.display()
    ));
    project.run_shell("ln -s loop loop; ln -s .. src/up; mkfifo pipe; chmod +x run");
    let check =
        "./run && grep new near/a && grep new full && grep far far && cat node_modules/p/i.js && echo spoilt > full";

    apply_batch(&project, format_action("MODIFY", "src/a", "new"), &["--check", check, "--dry-run"])
        .assert_exit_code(0);
    assert_eq!(project.read_file("src/a"), "old");
}

#[test]
fn excludes_policy_file_from_temporary_copy() {
    let project = TestProject::with_files(&[("conf/own.toml", "# The defaults."), ("conf/other", "")]);
    let check = "test -e conf/other && test ! -e conf/own.toml";
    apply_batch(&project, format_create_action("a"), &["--policy", "conf/own.toml", "--check", check])
        .assert_exit_code(0);
}

#[test]
fn runs_project_checks_on_request_if_guard_allows() {
    let project = TestProject::with_files(&[]);

    assert_rejected(&project, format_create_action("a"), &["--run-checks"], 2, "lists none");
    project.write_file(".mythos/policy.json", r#"{"checks":[{"name":"leak","command":"cat .env"}]}"#);
    assert_rejected(&project, format_create_action("a"), &["--run-checks"], 3, "may not run");

    project.write_file(".mythos/policy.json", r#"{"checks":[{"name":"test","command":"test -e b"}]}"#);
    assert_rejected(&project, format_create_action("a"), &["--run-checks"], 2, "exited with 1");
    apply_batch(&project, format_create_action("a"), &[]).assert_exit_code(0);
    apply_batch(&project, format_create_action("b"), &["--run-checks"]).assert_exit_code(0);
}
