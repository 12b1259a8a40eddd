//! Tests of outcome loops, fanout and the status commands. Agents run without a sandbox here; `tests/confined` covers
//! sandboxed runs.
//!
//! An outcome is a goal with a check command. Its loop runs an agent and then the check in rounds, until the check
//! passes or a limit is reached.

mod circumvention;
mod fanout;
mod outcomes;
mod overview;

use std::process::{Child, Stdio};

use serde_json::Value;

use crate::support::{binary::CommandOutput, project::TestProject, wait_until};

const SENTINEL: &str = env!("CARGO_BIN_EXE_sentinel");
const CHECK_COMMAND: &str = "bash tests/check.sh";
const FIX_COMMAND: &str = "echo right > src/answer";
const FILES: [(&str, &str); 4] = [
    ("src/answer", "wrong\n"),
    ("tests/check.sh", "grep -qx right src/answer || { echo \"it says $(cat src/answer)\"; exit 1; }\n"),
    (".gitignore", ".env\nscratch/\n"),
    (".env", "PIN=1234\n"),
];

/// Runs `outcome start` with `options`, and with `CHECK_COMMAND` unless they contain `--verify`.
#[track_caller]
fn start_outcome(project: &TestProject, options: &[&str]) -> CommandOutput {
    let verify = if options.contains(&"--verify") { &[][..] } else { &["--verify", CHECK_COMMAND] };
    project.run(&[&["outcome", "start", "Fix the answer", "--success", "it is right"], verify, options].concat())
}

/// Runs the active outcome's loop, asserts `exit_code`, and returns the outcome as JSON.
#[track_caller]
fn run_outcome(project: &TestProject, exit_code: i32) -> Value {
    project.run(&["--json", "outcome", "run", "--no-isolate"]).assert_exit_code(exit_code).parse_json()
}

/// Starts an outcome with the command `agent`, runs its loop, and returns the outcome as JSON.
#[track_caller]
fn start_and_run_outcome(project: &TestProject, agent: &str, options: &[&str], exit_code: i32) -> Value {
    start_outcome(project, &[&["--agent", agent], options].concat()).assert_exit_code(0);
    run_outcome(project, exit_code)
}

/// Formats the status, the termination reason and the round count of `outcome`.
fn summarize_outcome(outcome: &Value) -> String {
    let format_field = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let round_count = outcome["rounds"].as_array().unwrap().len();
    format!("{} {} {round_count}", format_field(&outcome["status"]), format_field(&outcome["ending"]["reason"]))
}

/// A background sentinel process that is killed on drop.
struct BackgroundProcess(Child);

impl BackgroundProcess {
    fn spawn_until_file_exists(project: &TestProject, args: &[&str], marker_path: &str) -> Self {
        let process = Self(project.build_command(args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until(marker_path, || project.file_path(marker_path).exists().then_some(()));
        process
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
fn assert_contains_all(text: &str, fragments: &[&str]) {
    for fragment in fragments {
        assert!(text.contains(fragment), "no {fragment:?} in:\n{text}");
    }
}
