//! Tests of maps, reviews, designs, research, lineage, workspaces, memories, lessons and routing advice.

mod designs;
mod maps;
mod notes;
mod reviews;
mod workspaces;

use std::{fs, io::Write};

use crate::support::{binary::CommandOutput, project::TestProject, terminal::TestPseudoTerminal};

/// A check that passes if `state.txt` contains `good`.
const CHECK_COMMAND: &str = "grep -q good state.txt";
const ADMIN_TOKEN: &str = "a-throwaway-admin-token";

/// Splits `command_line` at whitespace, except inside single quotes.
fn split_args(command_line: &str) -> Vec<&str> {
    let parts = command_line.split('\'').enumerate();
    parts
        .flat_map(|(index, part)| if index % 2 == 1 { vec![part] } else { part.split_whitespace().collect() })
        .collect()
}

#[track_caller]
fn run_ok(project: &TestProject, command_line: &str) -> String {
    project.run(&split_args(command_line)).assert_exit_code(0).stdout
}

#[track_caller]
fn run_json(project: &TestProject, command_line: &str) -> serde_json::Value {
    project.run_json(&split_args(command_line))
}

/// Asserts that `command_line` exits with 1, prints `expected_error` and leaves the evidence log unchanged.
#[track_caller]
fn assert_rejected(project: &TestProject, command_line: &str, expected_error: &str) {
    assert_rejected_with(project, expected_error, || project.run(&split_args(command_line)));
}

/// Like [`assert_rejected`], for a command that `run` executes.
#[track_caller]
fn assert_rejected_with(project: &TestProject, expected_error: &str, run: impl FnOnce() -> CommandOutput) {
    let read_log = || fs::read(project.file_path(".sentinel/log.jsonl")).unwrap_or_default();
    let before = read_log();
    let stderr = run().assert_exit_code(1).stderr;
    assert!(stderr.contains(expected_error), "{stderr}");
    assert!(before == read_log(), "the rejected command changed the evidence log");
}

/// Stores `ADMIN_TOKEN` in the home, and runs `command_line` with `token` in `SENTINEL_ADMIN_TOKEN`.
fn run_with_token(project: &TestProject, command_line: &str, token: &str) -> CommandOutput {
    fs::write(project.home.file_path("admin.token"), ADMIN_TOKEN).unwrap();
    CommandOutput::capture(project.build_command(&split_args(command_line)).env("SENTINEL_ADMIN_TOKEN", token))
}

/// Runs `command_line` with a pseudoterminal as its standard input, on which `input` has been typed.
fn run_on_terminal(project: &TestProject, command_line: &str, input: &str) -> CommandOutput {
    let mut terminal = TestPseudoTerminal::open();
    terminal.master.write_all(input.as_bytes()).unwrap();
    CommandOutput::capture(project.build_command(&split_args(command_line)).stdin(terminal.slave()))
}

/// Runs `command_line` inside `sentinel run`, like an agent that has obtained the valid admin token.
fn run_inside_sentinel_run(project: &TestProject, command_line: &str) -> CommandOutput {
    fs::write(project.home.file_path("admin.token"), ADMIN_TOKEN).unwrap();
    let token_assignment = format!("SENTINEL_ADMIN_TOKEN={ADMIN_TOKEN}");
    let run_args = ["run", "--no-isolate", "--", "env", &token_assignment, env!("CARGO_BIN_EXE_sentinel")];
    project.run(&[&run_args[..], &split_args(command_line)].concat())
}
