//! Tests of plans, campaigns, the Stop hook and project setup.

mod campaigns;
mod completion;
mod hooks;
mod imports;
mod management;
mod reverification;
mod test_integrity;

use serde_json::{Value, json};

use crate::support::{binary::CommandOutput, project::TestProject};

const CHECK_COMMAND: &str = "grep -q good app";

/// Creates a project without git that contains `files` and a plan named `ship` with `steps`.
fn create_project_with_plan(files: &[(&str, &str)], steps: Value) -> TestProject {
    let project = TestProject::with_files(files);
    project.run(&["plan", "create", "Ship", "--steps", &steps.to_string()]).assert_exit_code(0);
    project
}

/// Creates a project whose plan has one pending step with a check that passes.
fn create_project_with_passing_step() -> TestProject {
    create_project_with_plan(&[("app", "good")], json!([{ "title": "Mend", "verify_command": CHECK_COMMAND }]))
}

/// Runs `command_line`, split at spaces, and asserts `exit_code` and that stdout or stderr contains `expected`.
#[track_caller]
fn assert_command(project: &TestProject, command_line: &str, exit_code: i32, expected: &str) -> CommandOutput {
    assert_output_contains(
        project.run(&command_line.split(' ').collect::<Vec<_>>()).assert_exit_code(exit_code),
        expected,
    )
}

#[track_caller]
fn assert_output_contains(output: CommandOutput, expected: &str) -> CommandOutput {
    assert!(
        output.stdout.contains(expected) || output.stderr.contains(expected),
        "no {expected:?} in\n{}{}",
        output.stdout,
        output.stderr
    );
    output
}

/// Runs the check of step `id`, marks the step as completed, and asserts that both succeed.
#[track_caller]
fn complete_step(project: &TestProject, id: usize) -> CommandOutput {
    assert_command(project, &format!("plan verify {id}"), 0, "[OK]");
    assert_command(project, &format!("step {id} completed done"), 0, "[OK] Completed")
}

/// Returns `field` of each step in the active plan, as a JSON array.
#[track_caller]
fn get_step_fields(project: &TestProject, field: &str) -> Value {
    project.run_json(&["plan", "show"])["steps"].as_array().unwrap().iter().map(|step| step[field].clone()).collect()
}
