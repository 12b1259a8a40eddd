//! Tests of `MEMORY.md`, drift detection, diff review and memory compaction.

mod diff_review;
mod dream;
mod drift;
mod facts;
mod search;

use std::fs;

use sentinel_project::memory::{MemoryAction, MemoryFileOperation, RecordedFileState, append_action};
use serde_json::{Value, json};

use crate::support::{binary::CommandOutput, project::TestProject};

/// A `MEMORY.md` in the format of mythos-router, a tool that sentinel is compatible with.
const MYTHOS_MEMORY: &str = include_str!("samples/mythos.md");
const TABLE_HEADER: &str = "| Timestamp | Action | Verified Result |\n|---|---|---|\n";

#[track_caller]
fn run_ok(project: &TestProject, args: &[&str]) -> CommandOutput {
    project.run(args).assert_exit_code(0)
}

/// Returns `field` of each object in `rows`, as a JSON array.
fn get_column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

/// Formats a row of the action table in `MEMORY.md`, with a fixed timestamp.
fn format_row(action: &str, result: &str) -> String {
    format!("| 2026-02-03 09:16:10 | {action} | {result} |\n")
}

fn replace_in_memory(project: &TestProject, from: &str, to: &str) {
    let text = project.read_file("MEMORY.md");
    assert!(text.contains(from), "{text}");
    project.write_file("MEMORY.md", text.replace(from, to));
}

/// Creates each of `paths` with its own path as content, and records them in `MEMORY.md` as one action.
fn create_and_record_files(project: &TestProject, paths: &[&str]) {
    for path in paths {
        project.write_file(path, path);
    }
    let files = paths
        .iter()
        .map(|path| RecordedFileState::from_content(MemoryFileOperation::Create, *path, Some(path.as_bytes())))
        .collect();
    let action = MemoryAction { result: "✅ verified".into(), files, ..MemoryAction::default() };
    append_action(&sentinel_project::Project { root: project.root().into() }, &action).unwrap();
}
