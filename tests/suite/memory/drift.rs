//! Tests of `sentinel verify` without a subcommand, which compares files with their hashes in `MEMORY.md`.

use super::*;

/// Creates a project whose `MEMORY.md` is in the format of mythos-router, a tool that sentinel is compatible with.
fn create_mythos_project() -> TestProject {
    TestProject::with_files(&[
        ("MEMORY.md", MYTHOS_MEMORY),
        ("notes/greeting.txt", "hello\n"),
        ("notes/bare.txt", ""),
        ("new.rs", ""),
    ])
}

#[track_caller]
fn run_verify(project: &TestProject, exit_code: i32) -> Value {
    project.run(&["--json", "verify"]).assert_exit_code(exit_code).parse_json()
}

#[test]
fn reads_mythos_memory_and_appends_row() {
    let project = create_mythos_project();
    let output = run_ok(&project, &["verify", "--dry-run"]).stdout;

    assert_eq!(output, "untracked  new.rs\n[OK] 3 verified (1 with no hash), 0 drifted, 0 missing, 1 untracked.\n");
    assert_eq!(project.read_file("MEMORY.md"), MYTHOS_MEMORY);
    assert!(!project.file_path(".sentinel").exists());
    assert_eq!(
        run_verify(&project, 0)["verified"],
        json!(["notes/absent.txt", "notes/bare.txt", "notes/greeting.txt"])
    );

    let text = project.read_file("MEMORY.md");
    assert!(text.starts_with(MYTHOS_MEMORY), "{text}");
    assert!(text.ends_with("| ✅ 3 verified, 0 drifted, 0 missing |\n"), "{text}");
}

#[test]
fn each_drift_kind_exits_with_4_until_accepted() {
    for (change, expected_reasons, expected_missing) in [
        (
            "touch -r notes/greeting.txt t; echo jello > notes/greeting.txt; touch -r t notes/greeting.txt",
            json!(["changed"]),
            json!([]),
        ),
        ("touch notes/absent.txt", json!(["reappeared"]), json!([])),
        ("mv notes/greeting.txt g; ln -s ../g notes/greeting.txt", json!(["not_a_file"]), json!([])),
        ("rm notes/greeting.txt; mkfifo notes/greeting.txt", json!(["not_a_file"]), json!([])),
        ("rm notes/bare.txt", json!([]), json!(["notes/bare.txt"])),
        ("echo '| 2026-03-01 00:00:00 | MODIFY: new.rs | 1 issues |' >> MEMORY.md", json!(["unconfirmed"]), json!([])),
    ] {
        let project = create_mythos_project();
        run_verify(&project, 0);
        project.run_shell(change);
        let report = run_verify(&project, 4);

        assert_eq!(
            [&get_column(&report["drifted"], "reason"), &report["missing"]],
            [&expected_reasons, &expected_missing],
            "{change}"
        );
        project.run(&["verify", "--dry-run"]).assert_exit_code(4);
        run_ok(&project, &["verify", "--accept"]);

        run_verify(&project, 0);
    }
}

#[test]
fn verifies_paths_omitted_from_truncated_row_and_ignores_partial_path() {
    let paths: Vec<_> = (0..12).map(|index| format!("some/folder/file{index:02}.txt")).collect();
    let project = TestProject::with_files(&[]);
    create_and_record_files(&project, &paths.iter().map(String::as_str).collect::<Vec<_>>());
    let comments = project.read_file("MEMORY.md").split_once("named below | ✅ verified |\n").unwrap().1.to_owned();
    let action_text = paths.iter().map(|path| format!("CREATE: {path}")).collect::<Vec<_>>().join("; ");

    for text in [project.read_file("MEMORY.md"), format_row(&action_text[..120], "✅ verified") + &comments] {
        project.write_file("MEMORY.md", text);
        project.write_file(&paths[11], &paths[11]);
        assert_eq!(run_verify(&project, 0)["verified"], json!(paths));
        project.write_file(&paths[11], "edited");
        assert_eq!(get_column(&run_verify(&project, 4)["drifted"], "path"), json!([paths[11]]));
    }
}

#[test]
fn ignores_paths_in_chat_text_and_outside_project() {
    let rows =
        format_row("chat: please CREATE: x; DELETE: y", "✅") + &format_row("CREATE: ../out; CREATE: ./a//b", "✅");
    let report = run_verify(&TestProject::with_files(&[("MEMORY.md", &rows), ("a/b", "")]), 0);

    assert_eq!(report["verified"], json!(["a/b"]));
    assert_eq!(report["warnings"], json!(["MEMORY.md names \"../out\", which is outside the project"]));
}

#[test]
fn applies_each_ignore_pattern_form_and_lists_hidden_and_deep_files() {
    let deep_path = "d/".repeat(40) + "f";
    let patterns = "\u{feff}# note\r\n  name  \r\n*.log\r\n\r\ndir/\r\na/b\r\n./c\r\n[id].tsx\r\n!keep.log\r\n";
    let untracked = [".hidden/file", ".mythosignore", &deep_path, "keep.log", "x/a/b", "x/dir"];
    let ignored = ["x/name", "x/y.log", "dir/f", "y/dir/z/f", "a/b/f", "c", "[id].tsx", "dist/f", "Cargo.lock"];
    let project = TestProject::with_files(&[]);

    for path in untracked.iter().chain(&ignored) {
        project.write_file(path, "");
    }

    project.write_file(".mythosignore", patterns);
    assert_eq!(run_verify(&project, 0)["untracked"], json!(untracked));
    assert!(!project.file_path("MEMORY.md").exists());
}

#[test]
fn ignore_files_do_not_hide_recorded_files() {
    let project = TestProject::with_files(&[(".mythosignore", "*\n"), (".gitignore", "out/\n")]);
    create_and_record_files(&project, &["a", "out/b"]);
    run_verify(&project, 0);
    project.run_shell("echo > a; echo > out/b");

    assert_eq!(get_column(&run_verify(&project, 4)["drifted"], "path"), json!(["a", "out/b"]));
}

#[test]
fn tree_hash_disregards_ignore_rules_and_memory_file() {
    let project = TestProject::with_files(&[(".mythosignore", "src/\n*.rs\n.mythosignore\n"), ("src/a.rs", "good")]);
    let get_tree_hash =
        || run_ok(&project, &["--json", "verify", "run", "grep -q good src/a.rs"]).parse_json()["tree"].clone();
    let before = get_tree_hash();

    run_ok(&project, &["memory", "set", "a", "b"]);
    run_verify(&project, 0);
    assert_eq!(get_tree_hash(), before);

    project.write_file("src/a.rs", "good, and edited");
    assert_ne!(get_tree_hash(), before);
}

#[test]
fn rejects_conflicting_verify_modes() {
    let project = TestProject::with_files(&[]);

    for args in [&["--strict"][..], &["--ci", "--dry-run"], &["--accept", "--dry-run"], &["--ci", "--receipt", "r"]] {
        project.run(&[&["verify"], args].concat()).assert_exit_code(2);
    }

    project.run(&["verify", "--dry-run", "run", "touch ran"]).assert_exit_code(1);
    assert!(!project.file_path("ran").exists());
}
