//! Tests of facts and lessons, which are stored as rows of `MEMORY.md`.

use std::{os::unix::fs::symlink, process::Stdio};

use super::*;

/// User-written Markdown with a BOM, CRLF line endings, and table rows that must not be parsed as memory entries.
const PROSE: &str = "\u{feff}# Mine\r\n\r\n| When | What | Who |\r\n|---|---|---|\r\n| 2026-01-01 10:00:00 | DELETE: x | me |\r\n\r\n\
                     ```\r\n| 2026-01-01 10:00:00 | fact | sample | no |\r\n```\r\nNo final line break";

fn get_memory_values(project: &TestProject) -> Value {
    get_column(&project.run_json(&["memory", "get"]), "value")
}

/// Returns a project with an evidence log from version 0.1.0, and the memories and lessons that 0.1.0 listed.
fn create_legacy_project() -> (TestProject, Value, Value) {
    let project = TestProject::with_files(&[(".sentinel/log.jsonl", include_str!("samples/released-log.jsonl"))]);
    let listings = [include_str!("samples/released-memories.json"), include_str!("samples/released-lessons.json")];
    let [memories, lessons] = listings.map(|text| serde_json::from_str(text).unwrap());
    (project, memories, lessons)
}

#[test]
fn manual_edits_take_effect() {
    let project = TestProject::with_files(&[]);

    run_ok(&project, &["memory", "set", "db", "SQLite"]);
    run_ok(&project, &["lesson", "add", "Pin it", "CI broke", "--tags", "ci"]);
    run_ok(&project, &["memory", "set", "db", "Oracle"]);
    assert!(!project.read_file("MEMORY.md").contains("SQLite"));

    replace_in_memory(&project, "Oracle", "Sybase");
    assert_eq!(get_memory_values(&project), json!(["Sybase"]));

    replace_in_memory(&project, "| ci | CI broke |", "| CI, Rust | It broke |\n\nA note.\n| | By hand | | a \\| b |");
    assert_eq!(get_column(&project.run_json(&["lesson", "list", "--tag", "rust"]), "detail"), json!(["It broke"]));
    assert!(run_ok(&project, &["prompt"]).stdout.contains("By hand: a | b"));

    replace_in_memory(&project, "| fact | db | Sybase |", "| Decision | port | 5432 |\n| | wish | a | b |");
    assert_eq!(get_memory_values(&project), json!(["5432"]));
    assert!(run_ok(&project, &["memory", "get"]).stderr.contains("line 6: its category is not"));

    replace_in_memory(&project, "| | wish |", "2027-01-01 | fact |");
    assert!(run_ok(&project, &["memory", "get"]).stderr.contains("line 6: it does not start with |, as"));

    fs::remove_file(project.file_path("MEMORY.md")).unwrap();
    assert_eq!([get_memory_values(&project), project.run_json(&["summary"])["lessons"].clone()], [json!([]), json!(0)]);
}

#[test]
fn migrates_legacy_log_completely_and_once() {
    let (project, memories, lessons) = create_legacy_project();

    assert!(run_ok(&project, &["prompt"]).stdout.contains("database: Postgres"));
    assert!(!project.file_path("MEMORY.md").exists());
    assert_eq!(project.run_json(&["memory", "get"]), memories);
    assert_eq!(project.run_json(&["lesson", "list"]), lessons);
    run_ok(&project, &["verify", "log"]);

    let memory_only_project = TestProject::with_files(&[("MEMORY.md", &project.read_file("MEMORY.md"))]);
    assert_eq!(memory_only_project.run_json(&["memory", "get"]), memories);

    for field in ["title", "detail", "tags", "at"] {
        assert_eq!(get_column(&memory_only_project.run_json(&["lesson", "list"]), field), get_column(&lessons, field));
    }

    replace_in_memory(&project, "| database |", "| renamed |");
    assert_eq!(project.run_json(&["memory", "get", "database"]), json!([]));
}

#[test]
fn crash_during_migration_creates_no_duplicates() {
    let (project, ..) = create_legacy_project();
    let (crashed_project, memories, lessons) = create_legacy_project();

    run_ok(&project, &["lesson", "list"]);
    crashed_project.write_file("MEMORY.md", project.read_file("MEMORY.md"));
    assert_eq!(
        [crashed_project.run_json(&["memory", "get"]), crashed_project.run_json(&["lesson", "list"])],
        [memories, lessons]
    );
    assert_eq!(crashed_project.read_file("MEMORY.md"), project.read_file("MEMORY.md"));
}

#[test]
fn preserves_prose_byte_for_byte_without_parsing_it() {
    let project = TestProject::with_files(&[("MEMORY.md", PROSE)]);
    project.run_shell("chmod 600 MEMORY.md");

    for args in [["set", "a", "1"], ["set", "b", "2"], ["set", "a", "3"], ["clear", "--", "b"]] {
        run_ok(&project, &[&["memory"], &args[..]].concat());
    }

    assert_eq!(project.run_json(&["verify"])["summary"]["verified"], 0);
    assert_eq!(get_memory_values(&project), json!(["3"]));

    let text = project.read_file("MEMORY.md");
    assert!(text.starts_with(PROSE), "{text}");
    assert!(!text.replace("\r\n", "").contains('\n'), "{text}");

    project.run_shell("ls -l MEMORY.md | grep -q '^-rw-------'");
}

#[test]
fn reads_but_never_writes_symlinked_memory_file() {
    let (project, memories, _) = create_legacy_project();
    let rows = format_row("chat: old", "✅").repeat(30);
    project.write_file("NOTES.md", &rows);
    symlink("NOTES.md", project.file_path("MEMORY.md")).unwrap();

    for args in [&["memory", "set", "a", "b"][..], &["lesson", "add", "a", "b"], &["dream", "--force"]] {
        assert!(project.run(args).assert_exit_code(1).stderr.contains("symbolic link"));
    }

    assert!(run_ok(&project, &["verify"]).stderr.contains("No row was added"));
    assert_eq!(project.run_json(&["memory", "get"]), memories);
    assert!(project.file_path("MEMORY.md").is_symlink());
    assert_eq!(project.read_file("NOTES.md"), rows);

    fs::remove_file(project.file_path("NOTES.md")).unwrap();
    project.run(&["memory", "set", "a", "b"]).assert_exit_code(1);
    assert!(!project.file_path("NOTES.md").exists());
}

#[test]
fn rejects_utf16_file_without_modifying_it() {
    let project = TestProject::with_files(&[]);
    project.write_file("MEMORY.md", b"\xff\xfe#\0");

    assert!(project.run(&["memory", "set", "a", "b"]).assert_exit_code(1).stderr.contains("UTF-16"));
    assert_eq!(fs::read(project.file_path("MEMORY.md")).unwrap(), b"\xff\xfe#\0");
}

#[test]
fn concurrent_appends_and_replacements_lose_nothing() {
    let project = TestProject::with_files(&[]);

    run_ok(&project, &["memory", "set", "shared", "start"]);
    let spawn_command = |args: &[&str]| project.build_command(args).stdout(Stdio::null()).spawn().unwrap();
    let names: Vec<_> = (0..8).map(|index| format!("n{index}")).collect();
    let children = names.iter().flat_map(|name| {
        [
            spawn_command(&["memory", "set", name, "v"]),
            spawn_command(&["memory", "set", "shared", name]),
            spawn_command(&["lesson", "add", name, "d"]),
        ]
    });
    let children: Vec<_> = children.collect();
    let mut file_count = 0;
    for mut child in children {
        while child.try_wait().unwrap().is_none() && file_count < 500 {
            file_count += 1;
            create_and_record_files(&project, &[&format!("file{file_count}")]);
        }
        assert!(child.wait().unwrap().success());
    }

    let summary = project.run_json(&["summary"]);
    assert_eq!([&summary["memories"], &summary["lessons"]], [9, 8]);
    assert_eq!(project.run_json(&["verify"])["summary"]["verified"], file_count);
}

#[test]
fn never_writes_through_symlink_in_state_directory() {
    for (link, target) in [
        (".sentinel", ""),
        (".sentinel/log.jsonl", "mine"),
        (".sentinel/cache", ""),
        (".sentinel/cache/journal.jsonl", "mine"),
        (".sentinel/dreams", ""),
    ] {
        let project = TestProject::with_files(&[("MEMORY.md", &format_row("chat: old", "✅").repeat(30))]);
        let external_project = TestProject::with_files(&[("mine", "precious")]);
        fs::create_dir_all(project.file_path(link).parent().unwrap()).unwrap();
        symlink(external_project.root().join(target), project.file_path(link)).unwrap();

        for args in [&["memory", "set", "a", "b"][..], &["memory", "search", "a"], &["verify", "run", "ls"]] {
            assert!(project.run(args).assert_exit_code(1).stderr.contains("symbolic link"), "{link}: {args:?}");
        }

        project.run(&["verify"]);
        assert_eq!(external_project.run_shell("ls -A").stdout, "mine\n", "{link}");
        assert_eq!(external_project.read_file("mine"), "precious", "{link}");
    }
}
