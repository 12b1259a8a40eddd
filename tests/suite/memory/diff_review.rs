//! Tests of `sentinel verify --ci`, which reviews the changes since a base commit.

use super::*;

/// Formats a line of code that assigns a fake GitHub token. Each `seed` produces a different token.
fn format_token_assignment(seed: &str) -> String {
    format!("token = \"ghp_{seed}{}\"\n", "x7Kq2Lm9Vb4Nc8Rt5Zw3Hd6Jf1Gs0Pye")
}

fn commit_files(project: &TestProject, files: &[(&str, &str)]) {
    for (name, text) in files {
        project.write_file(name, text);
    }
    project.run_shell("git add -A && git commit -qm change");
}

#[track_caller]
fn run_ci_review(project: &TestProject, args: &[&str], exit_code: i32) -> CommandOutput {
    CommandOutput::capture(
        project.build_command(&[&["--json", "verify", "--ci"], args].concat()).env_remove("GITHUB_BASE_REF"),
    )
    .assert_exit_code(exit_code)
}

#[test]
fn reports_only_findings_introduced_by_diff() {
    let project = TestProject::with_git_repository(&[("old.py", &format_token_assignment("Aa1B")), (".env", "A=1")]);

    assert_eq!(run_ci_review(&project, &[], 2).parse_json()["base"], Value::Null);
    project.run_shell("git checkout -qb work && git rm -q .env");
    commit_files(&project, &[("old.py", &format!("import os\n{}", format_token_assignment("Aa1B")))]);
    assert_eq!(run_ci_review(&project, &["--strict"], 0).parse_json()["changed"], 2);

    commit_files(&project, &[("new.py", &format_token_assignment("Cc2D"))]);
    commit_files(&project, &[("README.md", "Hello.")]);
    run_ci_review(&project, &[], 0);
    let output = run_ci_review(&project, &["--base", "main"], 2);
    assert_eq!(get_column(&output.parse_json()["findings"], "path"), json!(["new.py"]));
    assert!(!output.stdout.contains("Cc2D"));
    CommandOutput::capture(project.build_command(&["verify", "--ci"]).env("GITHUB_BASE_REF", "main"))
        .assert_exit_code(2);

    project.write_file("uncommitted.py", format_token_assignment("Ee3F"));
    run_ci_review(&project, &[], 2);
    assert!(!project.file_path("MEMORY.md").exists());
}

#[test]
fn high_findings_fail_and_warnings_fail_only_when_strict() {
    let suppressed_line = format_token_assignment("Aa1B").replace('\n', " # sentinel:allow\n");
    let project = TestProject::with_git_repository(&[]);
    for (path, text, exit_code, rule) in [
        (".env", "A=1", 2, "env-file"),
        ("id_rsa", "x", 2, "ssh-key-file"),
        ("package.json", r#"{"scripts": {"postinstall": "node x.js"}}"#, 2, "lifecycle-script"),
        ("package.json", r#"{"scripts": {"postinstall": "node x.js", "a": "b"}}"#, 0, "script-changed"),
        (".github/workflows/ci.yml", "on: push", 0, "workflow-changed"),
        ("scripts/deploy", "x", 0, "script-changed"),
        ("app/Dockerfile", "FROM scratch", 0, "container-changed"),
        (".mythos/policy.json", "{}", 0, "policy-changed"),
        ("a.py", &suppressed_line, 0, "finding-excused"),
    ] {
        commit_files(&project, &[(path, text)]);
        assert_eq!(run_ci_review(&project, &[], exit_code).parse_json()["findings"][0]["rule"], rule);
        run_ci_review(&project, &["--strict"], 2);
    }
}

#[test]
fn diff_cannot_suppress_its_own_findings() {
    let project = TestProject::with_git_repository(&[]);
    commit_files(
        &project,
        &[("a.py", &format_token_assignment("Aa1B")), (".mythosignore", "*"), (".gitattributes", "* -diff")],
    );
    run_ci_review(&project, &[], 2);

    run_ok(&project, &["scan", "a.py", "--update-baseline"]);
    assert_eq!(run_ci_review(&project, &[], 0).parse_json()["suppressed"]["baseline"], 1);
    assert!(run_ci_review(&project, &["--strict"], 2).stdout.contains("scan-baseline.json"));
}

#[test]
fn memory_file_produces_no_findings() {
    let project = TestProject::with_git_repository(&[]);
    create_and_record_files(&project, &["src/key.rs", "src/token.rs"]);

    run_ok(&project, &["memory", "set", "db", "Postgres"]);
    run_ci_review(&project, &["--strict"], 0);
}

#[test]
fn unresolvable_base_is_an_error() {
    let project = TestProject::with_git_repository(&[]);
    commit_files(&project, &[("a", "")]);

    for base in ["--base=nowhere", "--base=--output=made"] {
        assert!(run_ci_review(&project, &[base], 1).stderr.contains("is not a commit"));
    }

    project.run_shell("git clone -q --depth 1 \"file://$PWD\" shallow");
    assert!(run_ci_review(&project, &["--project", "shallow"], 1).stderr.contains("shallow"));
    assert!(run_ci_review(&TestProject::with_files(&[]), &[], 1).stderr.contains("cannot tell what has changed"));
}
