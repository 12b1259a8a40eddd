//! Tests of applying a batch, and of the conditions that reject it as a whole.

use serde_json::json;

use super::*;

const HELLO_SHA256: &str = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03";

#[test]
fn applies_sample_batch_and_records_hashes() {
    let project = TestProject::with_files(&[]);

    let report = apply_batch(&project, include_str!("file-actions.txt"), &["--json", "--agent", "a1", "--model", "m1"])
        .assert_exit_code(0)
        .parse_json();
    assert_eq!(
        [project.read_file("notes/greeting.txt"), project.read_file("notes/bare.txt")],
        ["hello\n", "first\n  second, indented"]
    );

    let file = &report["files"][0];
    assert_eq!(
        json!([file["status"], file["before"], file["after"], report["files"][2]["status"]]),
        json!(["verified", null, HELLO_SHA256, "noop"])
    );

    let record = project.run_json(&["swd", "show"]);
    assert_eq!(
        json!([record["batch"], record["agent"], record["model"], record["files"][0]["after"]]),
        json!([report["id"], "a1", "m1", HELLO_SHA256])
    );

    let memory = project.read_file("MEMORY.md");
    assert!(memory.contains("CREATE: notes/greeting.txt"), "{memory}");
    assert!(memory.contains(HELLO_SHA256), "{memory}");
    project.run(&["verify", "log"]).assert_exit_code(0);
}

#[test]
fn rejects_batch_with_malformed_oversized_or_escaping_action() {
    let project = TestProject::with_files(&[]);

    for (invalid_action, expected_error) in [
        (format_create_action("b").replace("[/FILE_ACTION]", ""), "cut off"),
        (format_action("CREATE", "b", &"x".repeat(200_001)), "200001 bytes"),
        (format_create_action("b").replace("DESCRIPTION: why\n", ""), "DESCRIPTION is missing"),
        (format_create_action("c/../../b"), "could leave the project"),
    ] {
        assert_rejected(&project, format_create_action("a") + &invalid_action, &[], 1, expected_error);
        project
            .run(&["swd", "validate", "--file", project.home.file_path("batch.txt").to_str().unwrap()])
            .assert_exit_code(1);
    }

    assert!(!project.file_path(".sentinel").exists());
    apply_batch(&project, format_action("CREATE", "b", &"x".repeat(200_000)), &[]).assert_exit_code(0);
    project
        .run(&["swd", "validate", "--file", project.home.file_path("batch.txt").to_str().unwrap()])
        .assert_exit_code(0);
}

#[test]
fn treats_nested_action_block_as_content() {
    let project = TestProject::with_files(&[]);
    let text = format!("For example:\n{}That is all.", format_create_action("inner"));

    apply_batch(&project, format_action("CREATE", "guide.md", &text), &[]).assert_exit_code(0);
    assert_eq!(snapshot_files(&project), [("guide.md".into(), Some(text.into()))].into());
}

#[test]
fn checks_content_hash_against_content_or_existing_file() {
    let project = TestProject::with_files(&[("old", "other\n"), ("same", "hello\n")]);
    let add_content_hash =
        |batch: String| batch.replace("CONTENT:", &format!("CONTENT_HASH: {}\nCONTENT:", HELLO_SHA256.to_uppercase()));

    assert_rejected(&project, add_content_hash(format_create_action("a")), &[], 1, "does not match the content");
    assert_rejected(
        &project,
        add_content_hash(format_action("CREATE", "a", "hello\n")).replace('\n', "\r\n"),
        &[],
        1,
        "CRLF",
    );
    assert_rejected(
        &project,
        add_content_hash(format_action("DELETE", "old", "")),
        &["--allow-risky"],
        1,
        "does not match the file",
    );
    apply_batch(&project, add_content_hash(format_action("DELETE", "same", "")), &["--allow-risky"])
        .assert_exit_code(0);
    assert!(!project.file_path("same").exists());
}

#[test]
fn rejects_invalid_utf8() {
    let batch: Vec<_> =
        format_action("CREATE", "a", "#").bytes().map(|byte| if byte == b'#' { 0xff } else { byte }).collect();
    assert_rejected(&TestProject::with_files(&[]), batch, &[], 1, "UTF-8");
}

#[test]
fn rejects_impossible_edits_in_dry_and_real_runs() {
    let project = TestProject::with_files(&[("old", "old"), ("folder/file", "")]);
    project.run_shell("mkfifo pipe");
    for (invalid_action, expected_error) in [
        (format_create_action("old"), "it exists"),
        (format_action("MODIFY", "absent", "x"), "cannot be modified"),
        (format_action("DELETE", "absent", ""), "cannot be deleted"),
        (format_action("MODIFY", "old", "old"), "intent is MUTATE"),
        (format_action("MODIFY", "old", "x").replace("CONTENT:", "INTENT: NOOP\nCONTENT:"), "intent is NOOP"),
        (format_action("DELETE", "folder", ""), "it is a directory"),
        (format_create_action("old/below"), "old is not a directory"),
        (format_action("MODIFY", "pipe", "x"), "not a regular file"),
    ] {
        assert_rejected(
            &project,
            format_create_action("new/a") + &invalid_action,
            &["--allow-risky"],
            1,
            expected_error,
        );
    }
}

#[test]
fn dry_run_prints_escaped_diff_and_writes_nothing() {
    let project = TestProject::with_files(&[("a", "one\ntwo\n")]);

    let output = apply_batch(&project, format_action("MODIFY", "a", "one\n\t\x1b[2J\n"), &["--dry-run"])
        .assert_exit_code(0)
        .stdout;
    assert!(output.starts_with("--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n one\n-two\n+\t\\u{1b}[2J\n"), "{output}");
    assert_eq!(fs::read_dir(project.root()).unwrap().count(), 1);
    assert_eq!(project.read_file("a"), "one\ntwo\n");
}

#[test]
fn rolls_back_batch_that_cannot_be_recorded() {
    let project = TestProject::with_files(&[("a", "old")]);
    project.write_file("MEMORY.md", b"\xff\xfe#\0");
    let before = snapshot_files(&project);

    let message = apply_batch(&project, format_action("MODIFY", "a", "new") + &format_create_action("x/y/z"), &[])
        .assert_exit_code(1)
        .stdout;
    assert!(message.contains("UTF-16"), "{message}");
    assert_eq!(snapshot_files(&project), before);
    assert_eq!(project.run_json(&["swd", "list"])["total"], json!(0));
}

#[test]
fn exactly_one_concurrent_batch_creates_shared_file() {
    let project = TestProject::with_files(&[]);
    let threads = (0..6).map(|index| {
        let batch_path = project.home.file_path(&format!("{index}.txt"));
        fs::write(
            &batch_path,
            format_create_action(&format!("own{index}")) + &format_action("CREATE", "shared", &index.to_string()),
        )
        .unwrap();
        let mut command = project.build_command(&["swd", "apply", "--file", batch_path.to_str().unwrap()]);
        std::thread::spawn(move || CommandOutput::capture(&mut command).exit_code)
    });
    let exit_codes: Vec<_> = threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect();

    assert_eq!(exit_codes.iter().filter(|exit_code| **exit_code == Some(0)).count(), 1);
    assert!(snapshot_files(&project).keys().eq([&format!("own{}", project.read_file("shared")), "shared"]));
}

#[test]
fn keeps_old_content_out_of_git_and_secrets_out_of_records() {
    let project = TestProject::with_git_repository(&[("a", "former text")]);
    let secret = format!("ghp_{}", "aB3dE6gH9".repeat(4));
    let batch = json!({ "summary": secret, "actions": [{ "path": "a", "operation": "MODIFY", "description": secret, "content": secret }] });

    apply_batch(&project, batch.to_string(), &["--check", &format!("echo {secret}")]).assert_exit_code(0);
    let staged = project.run_shell("git add -A && git diff --cached --text -- . ':!a'").stdout;
    assert!(staged.contains("edited"), "{staged}");
    assert!(!staged.contains("former text"), "{staged}");
    assert!(!staged.contains(&secret), "{staged}");
}
