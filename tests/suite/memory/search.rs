//! Tests of `sentinel memory search` and its full-text index.

use super::*;

const INDEX_PATH: &str = ".sentinel/cache/memory.db";

/// Returns the kind of each entry that matches `query`.
fn search_kinds(project: &TestProject, query: &str) -> Value {
    get_column(&run_ok(project, &["--json", "memory", "search", "--", query]).parse_json(), "kind")
}

#[test]
fn finds_every_entry_kind() {
    let project =
        TestProject::with_git_repository(&[("MEMORY.md", &format!("Deploys go out on Fridays.\n{MYTHOS_MEMORY}"))]);

    assert_eq!(search_kinds(&project, "LIVE greeting"), json!(["action"]));
    run_ok(&project, &["memory", "set", "café", "数据库是主库", "--category", "decision"]);
    run_ok(&project, &["lesson", "add", "Pin it", "It broke", "--tags", "toolchain"]);

    create_and_record_files(&project, &["src/odd;name.rs"]);
    for (query, kind) in [
        ("friday", "note"),
        ("cafe", "decision"),
        ("数据库", "decision"),
        ("toolchain", "lesson"),
        ("odd;name.rs", "file"),
    ] {
        assert_eq!(search_kinds(&project, query), json!([kind]), "{query}");
    }

    assert_eq!(project.run_json(&["memory", "search", "notes", "--limit", "2"]).as_array().unwrap().len(), 2);
    project.run_shell(&format!("test -s {INDEX_PATH} && git check-ignore -q {INDEX_PATH}"));
}

#[test]
fn treats_query_operators_as_plain_text() {
    let project = TestProject::with_files(&[]);

    run_ok(&project, &["memory", "set", "one", "c++ does NOT say \"don't\" near(x) text:y"]);
    run_ok(&project, &["memory", "set", "two", "say less"]);

    for query in ["c++", "NOT", "say NOT does", "\"don't", "NEAR(x", "text:y", "-does", "^does *", "{text}: y"] {
        assert_eq!(search_kinds(&project, query), json!(["fact"]), "{query}");
    }

    for query in ["one OR two", "les*", "' OR 1=1 --"] {
        assert_eq!(search_kinds(&project, query), json!([]), "{query}");
    }

    assert!(project.run(&["memory", "search", "\"*"]).assert_exit_code(1).stderr.contains("a letter or a digit"));
}

#[test]
fn rebuilds_stale_missing_or_corrupt_index() {
    let project = TestProject::with_files(&[("MEMORY.md", MYTHOS_MEMORY)]);

    run_ok(&project, &["memory", "set", "db", "Oracle"]);
    assert_eq!(search_kinds(&project, "oracle"), json!(["fact"]));

    replace_in_memory(&project, "Oracle", "Sybase");
    assert_eq!([search_kinds(&project, "oracle"), search_kinds(&project, "sybase")], [json!([]), json!(["fact"])]);

    let original_index = fs::read(project.file_path(INDEX_PATH)).unwrap();
    // Mapping each byte to one character allows a string replacement in the binary file.
    let modified_index =
        String::from_iter(original_index.iter().map(|byte| char::from(*byte))).replace("Sybase", "Forged");
    let modified_index: Vec<_> = modified_index.chars().map(|character| character as u8).collect();
    assert_ne!(modified_index, original_index);

    for corrupt_bytes in [&b""[..], b"no database", &original_index[..original_index.len() / 2], &modified_index] {
        project.write_file(INDEX_PATH, corrupt_bytes);
        assert_eq!(get_column(&project.run_json(&["memory", "search", "sybase"]), "text"), json!(["Sybase"]));
    }

    for corrupt_command in ["for f in .sentinel/cache/memory.*; do echo x > $f; done", "rm -r .sentinel"] {
        project.run_shell(corrupt_command);
        assert_eq!(search_kinds(&project, "sybase"), json!(["fact"]));
        assert!(fs::read(project.file_path(INDEX_PATH)).unwrap().starts_with(b"SQLite format 3"));
    }

    run_ok(&project, &["memory", "clear", "db"]);
    assert_eq!(search_kinds(&project, "sybase"), json!([]));
}

#[test]
fn does_not_serve_cached_entries_after_rollback_and_append() {
    let filler_rows = format_row("chat: filler", "✅").repeat(1000);
    let project = TestProject::with_files(&[("MEMORY.md", &filler_rows)]);
    for value in ["first", "other"] {
        project.write_file("MEMORY.md", &filler_rows);
        run_ok(&project, &["memory", "set", "key", value]);
        assert_eq!(get_column(&project.run_json(&["memory", "search", "key"]), "text"), json!([value]));
        assert_eq!(get_column(&project.run_json(&["memory", "get"]), "value"), json!([value]));
    }
}
