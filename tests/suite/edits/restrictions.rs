//! Tests of the paths that a batch may not write, or may write only with approval.
//!
//! `.mythos/policy.json` is the policy file of mythos-router, a tool that sentinel is compatible with.

use super::*;

const ALLOW_RISKY: &[&str] = &["--allow-risky"];

#[test]
fn blocks_secret_and_state_files_despite_allow_risky() {
    let project = TestProject::with_files(&[]);
    fs::write(project.home.file_path("sentinel.toml"), "mode = 'monitor'").unwrap();
    let paths = ".mythos/policy.json MEMORY.md memory.MD .claude/settings.json .claude/settings.local.json .claude/hooks/a \
                 .sentinel/log.jsonl a/.sentinel/b .git/hooks/pre-commit .GIT/config .env a/.env.local .ssh/config .npmrc \
                 .ſentinel/log.jsonl .ßh/config tls.key wallet.dat secrets.json";

    for path in paths.split_whitespace() {
        assert_rejected(
            &project,
            format_create_action("a.txt") + &format_create_action(path),
            ALLOW_RISKY,
            3,
            "blocked",
        );
    }

    for path in
        ".env prod.env .aws/credentials a.tfstate .sentinel/undo/a-0.old .sentinel/chat/replies/a.json".split(' ')
    {
        project.write_file(path, "PIN=1");
        let report =
            apply_batch(&project, format_action("READ", path, ""), &["--json"]).assert_exit_code(3).parse_json();
        assert!(report["files"][0]["before"].is_null(), "{report}");
    }
}

#[test]
fn build_files_and_deletions_require_approval() {
    let project = TestProject::with_files(&[("old", "")]);
    let paths = "Makefile build.rs crates/a/build.rs package.json scripts/a run.sh .github/workflows/a.yml Dockerfile \
                 hooks/pre-commit bare/HEAD .gitignore CLAUDE.md agents.md";

    for batch in paths.split(' ').map(format_create_action).chain([format_action("DELETE", "old", "")]) {
        assert_rejected(&project, &batch, &[], 5, "--allow-risky");
        apply_batch(&project, batch, ALLOW_RISKY).assert_exit_code(0);
    }

    project.run(&["check-command", "sentinel swd apply --stdin --allow-risky"]).assert_exit_code(5);
    project.run(&["check-command", "sentinel swd apply --stdin"]).assert_exit_code(0);
}

#[test]
fn enforces_policy_and_ignores_allow_risky_inside_run() {
    let project =
        TestProject::with_files(&[("own.toml", "filesystem = { deny = ['private'], approval_write = ['asked'] }")]);
    let flags = ["--policy", "own.toml", "--allow-risky"];

    assert_rejected(&project, format_create_action("private/a"), &flags, 3, "denied");
    assert_rejected(&project, format_action("MODIFY", "own.toml", ""), &flags, 3, "belongs to sentinel");
    assert_rejected(&project, format_create_action("asked"), &flags[..2], 5, "approves");

    let binary_path = env!("CARGO_BIN_EXE_sentinel");
    let batch_path = project.home.file_path("batch.txt");
    let run_args = [
        "run",
        "--no-isolate",
        "--",
        binary_path,
        "swd",
        "apply",
        "--allow-risky",
        "--file",
        batch_path.to_str().unwrap(),
    ];
    project.run(&[&flags[..2], &run_args].concat()).assert_exit_code(3);
    apply_batch(&project, format_create_action("asked"), &flags).assert_exit_code(0);
}

#[test]
fn never_writes_through_links() {
    let project = TestProject::with_files(&[("real/a", "old")]);
    let external_project = TestProject::with_files(&[("a", "old")]);
    let before = snapshot_files(&external_project);
    let outside_root = external_project.root().display();
    project.run_shell(&format!(
        "ln -s {outside_root} out; ln -s real in; ln -s {outside_root}/a file; ln -s {outside_root}/b dangling; ln {outside_root}/a hard"
    ));

    for batch in [
        format_create_action("out/b"),
        format_create_action("in/b"),
        format_action("MODIFY", "file", "x"),
        format_action("DELETE", "file", ""),
        format_create_action("dangling"),
    ] {
        assert_rejected(&project, batch, ALLOW_RISKY, 1, "symbolic link");
    }

    for state_path in ["MEMORY.md", ".sentinel"] {
        project.run_shell(&format!("ln -s {outside_root} {state_path}"));
        assert_rejected(&project, format_create_action("b"), &[], 1, "symbolic link");
        fs::remove_file(project.file_path(state_path)).unwrap();
    }

    // Modifying a hard link replaces the file, so its other name keeps the old content.
    apply_batch(&project, format_action("MODIFY", "hard", "x"), &[]).assert_exit_code(0);
    // The check replaces the directory with a symlink after the batch has been validated.
    let replace_with_symlink = format!("cd {} && rm -r real && ln -s {outside_root} real", project.root().display());
    apply_batch(&project, format_action("MODIFY", "real/a", "x"), &["--check", &replace_with_symlink])
        .assert_exit_code(1);
    assert_eq!(snapshot_files(&external_project), before);
    assert_eq!(fs::read_dir(external_project.root()).unwrap().count(), 1);
}

#[test]
fn mythos_policy_only_tightens_and_blocks_when_malformed() {
    let project = TestProject::with_files(&[("old", "")]);

    for (policy, batch, exit_code, expected_error) in [
        (r#"{"version":1,"block":["infra/**"]}"#, format_create_action("Infra/a/b"), 3, "blocks"),
        ("\u{feff}{\r\n\"block\":[\"*.{sql,db}\"]}", format_create_action("a/b.sql"), 3, "blocks"),
        (r#"{"confirm":["./src/pay/"]}"#, format_create_action("src/pay/a"), 5, "approval"),
        (r#"{"limits":{"allowDeletes":false}}"#, format_action("DELETE", "old", ""), 3, "no DELETE"),
        (r#"{"limits":{"allowDeletes":true}}"#, format_action("DELETE", "old", ""), 5, "approval"),
        (r#"{"limits":{"maxActions":1}}"#, format_create_action("a") + &format_create_action("b"), 3, "not 2"),
        (r#"{"limits":{"maxActionContentBytes":3}}"#, format_create_action("a"), 3, "4 bytes"),
        (r#"{"limits":{"allowedOperations":["modify"]}}"#, format_create_action("a"), 3, "no CREATE"),
        (r#"{"block":["!.env"]}"#, format_create_action(".env"), 3, "blocked"),
        (r#"{"blok":[]}"#, format_create_action("a"), 3, "unknown field `blok`"),
        (r#"{"block":["[a"]}"#, format_create_action("a"), 3, "until it is fixed"),
        (r#"{"version":2}"#, format_create_action("a"), 3, "version"),
        ("", format_create_action("a"), 3, "until it is fixed"),
    ] {
        project.write_file(".mythos/policy.json", policy);
        assert_rejected(&project, batch, &[], exit_code, expected_error);
    }

    project.write_file(".mythos/policy.json", r#"{"block":["infra/*.tf"],"limits":{"maxActions":1}}"#);
    apply_batch(&project, format_create_action("docs/infra/a.tf"), &[]).assert_exit_code(0);
}

#[test]
fn blocks_git_directory_under_any_name() {
    let project = TestProject::with_files(&[]);
    project.run_shell("git init -q --separate-git-dir=store");
    for batch in [
        format_create_action("store/hooks/update"),
        format_action("MODIFY", "store/config", "x"),
        format_action("READ", "store/config", ""),
    ] {
        assert_rejected(&project, batch, ALLOW_RISKY, 3, "git's own directory");
    }
}

#[test]
fn does_not_replace_read_only_file() {
    let project = TestProject::with_files(&[("a", "old"), ("MEMORY.md", "mine")]);
    project.run_shell("chmod a-w a MEMORY.md");

    assert_rejected(&project, format_action("MODIFY", "a", "new"), ALLOW_RISKY, 1, "a: it is read-only");
    assert_rejected(&project, format_create_action("b"), &[], 1, "recorded there: it is read-only");
}

#[test]
fn warns_when_diff_masks_content() {
    let project = TestProject::with_files(&[]);
    let format_pem_marker = |keyword| format!("# -----{keyword} EC PRIVATE KEY-----");
    let batch = format_action(
        "CREATE",
        "run.sh",
        &format!("{}\necho hidden\n{}", format_pem_marker("BEGIN"), format_pem_marker("END")),
    );

    let output = apply_batch(&project, &batch, &["--dry-run"]).assert_exit_code(5).stdout;
    assert!(!output.contains("hidden"), "{output}");
    assert!(output.contains("run.sh: this diff masks"), "{output}");
    assert!(!apply_batch(&project, &batch, &["--dry-run", "--json"]).stdout.contains("hidden"));
}
