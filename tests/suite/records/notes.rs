//! Tests of memories, lessons and routing advice.

use serde_json::{Value, json};

use super::*;

/// Runs `command_line` and returns `field` of each row in its output, as a JSON array.
fn get_column(project: &TestProject, command_line: &str, field: &str) -> Value {
    run_json(project, command_line).as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn sets_replaces_searches_and_clears_memory() {
    let project = TestProject::with_files(&[]);

    run_ok(&project, "memory set database SQLite");
    run_ok(&project, "memory set database Postgres --category decision");
    run_ok(&project, "memory set offset -1");
    assert!(run_ok(&project, "memory set db_password hunter2").contains("masked"));
    assert!(!project.read_file(".sentinel/log.jsonl").contains("hunter2"));
    assert_eq!(get_column(&project, "memory get", "value"), json!(["Postgres", "[masked]", "-1"]));
    assert_eq!(get_column(&project, "memory get POSTGRES", "key"), json!(["database"]));
    assert_eq!(get_column(&project, "memory get --category decision", "key"), json!(["database"]));

    assert_rejected(&project, "memory set empty ' '", "the value is empty");
    assert_rejected(&project, "memory clear databse", "did you mean \"database\"");
    project.run(&split_args("memory clear")).assert_exit_code(2);
    run_ok(&project, "memory clear database");
    assert_eq!(run_json(&project, "memory clear --all")["cleared"], json!(["db_password", "offset"]));
    assert_eq!(run_json(&project, "memory get"), json!([]));
}

#[test]
fn global_lessons_are_shared_across_projects_but_hidden_inside_run() {
    let project = TestProject::with_files(&[]);
    let other_directory = tempfile::tempdir().unwrap();

    run_ok(&project, "lesson add Here detail --tags 'CI, rust,'");
    run_ok(&project, "lesson add Everywhere detail --global --tags rust");
    assert_eq!(get_column(&project, "lesson list --tag Rust", "scope"), json!(["project", "global"]));
    assert_eq!(get_column(&project, "lesson list --tag ci", "title"), json!(["Here"]));

    let list_command = format!("lesson list --project '{}'", other_directory.path().display());
    assert_eq!(get_column(&project, &list_command, "title"), json!(["Everywhere"]));

    let expected_error = "not available inside `sentinel run`";
    assert_rejected_with(&project, expected_error, || {
        run_inside_sentinel_run(&project, "lesson add Planted detail --global")
    });

    let listing = run_inside_sentinel_run(&project, "lesson list").assert_exit_code(0);
    assert!(listing.stdout.contains("Here"));
    assert!(!listing.stdout.contains("Everywhere"));
    assert!(listing.stderr.contains(expected_error));
}

#[test]
fn advice_and_list_commands_write_nothing() {
    let project = TestProject::with_files(&[]);

    let route = run_json(&project, "route 'Implement CSV export' --model-profile fast --failure-count 1");
    assert_eq!([&route["route"], &route["model_profile"]], ["plan", "balanced"]);
    assert!(
        run_ok(&project, "classify fix a typo --failure-count 5").contains("strong, up from utility after 5 failures")
    );
    assert_eq!(run_json(&project, "classify anything --model-profile max")["model_profile"], "max");
    assert_eq!(run_json(&project, "loop-fit 'fix every failing test'")["fit"], "loop");
    assert_rejected(&project, "route ...", "no words");

    for record_type in ["map", "review", "design", "research", "lesson"] {
        assert_eq!(run_json(&project, &format!("{record_type} list")), json!([]));
    }

    for directory in [project.root(), &project.home.file_path("")] {
        assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
    }
}
