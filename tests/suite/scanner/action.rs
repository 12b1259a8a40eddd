//! Runs the scripts in `action.yml` as a GitHub runner would. A fake `cargo` installs the binary under test.

use std::{collections::BTreeMap, env, process::Command};

use serde::Deserialize;
use serde_json::json;

use crate::support::{binary::CommandOutput, project::TestProject};

/// Checks the build arguments, then links the binary at `$BUILT` into the target directory, which is the last argument.
const FAKE_CARGO_SCRIPT: &str = r#"#!/usr/bin/env bash
[[ $PWD -ef $GITHUB_ACTION_PATH && $* == "build --release --locked --bin sentinel --target-dir "* ]] || exit 9
mkdir -p "${!#}/release" && ln -s "$BUILT" "${!#}/release/sentinel"
"#;

#[derive(Deserialize)]
struct Action {
    inputs: BTreeMap<String, Input>,
    runs: Runs,
}

#[derive(Deserialize)]
struct Input {
    default: String,
}

#[derive(Deserialize)]
struct Runs {
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    #[serde(default)]
    env: BTreeMap<String, String>,
    run: String,
}

/// Runs the action with `inputs`, and returns the exit codes of its build, scan and plan steps.
fn run_action(project: &TestProject, inputs: &[(&str, &str)]) -> Vec<i32> {
    let action: Action = serde_saphyr::from_str(include_str!("../../../action.yml")).unwrap();
    let runner = TestProject::with_files(&[("cargo", FAKE_CARGO_SCRIPT)]);
    runner.run_shell("chmod +x cargo");
    let run_step = |step: &Step| {
        assert!(!step.run.contains("${{"), "an input may reach the shell only through a variable");
        let mut bash = Command::new("bash");
        bash.args(["--noprofile", "--norc", "-eo", "pipefail", "-c", &step.run])
            .current_dir(project.root())
            .env_clear();
        bash.env("PATH", format!("{}:{}", runner.root().display(), env::var("PATH").unwrap()));
        bash.env("RUNNER_TEMP", runner.root()).env("HOME", runner.root());
        bash.env("GITHUB_ACTION_PATH", env!("CARGO_MANIFEST_DIR")).env("BUILT", env!("CARGO_BIN_EXE_sentinel"));
        for (variable, expression) in &step.env {
            let name = expression.strip_prefix("${{ inputs.").unwrap().strip_suffix(" }}").unwrap();
            let provided_input = inputs.iter().find(|(input, _)| *input == name);
            bash.env(variable, provided_input.map_or(&*action.inputs[name].default, |(_, value)| value));
        }
        CommandOutput::capture(&mut bash).exit_code.unwrap()
    };
    action.runs.steps.iter().map(run_step).collect()
}

#[test]
fn scans_and_passes_inputs_without_shell_expansion() {
    let directory = "-a $(touch ran)";
    let sarif_path = "b; touch ran";
    let project = TestProject::with_files(&[
        (&format!("{directory}/a.sh"), "chmod 777 a"),
        ("r.toml", "extend.disabledRules = ['world-writable']"),
    ]);

    assert_eq!(run_action(&project, &[("path", directory), ("sarif", sarif_path)]), [0, 2, 0]);
    assert!(project.read_file(sarif_path).contains("world-writable"));
    assert!(!project.file_path("ran").exists());
    assert_eq!(run_action(&project, &[("fail-on", "critical"), ("plan", "required")]), [0, 0, 1]);
    assert_eq!(run_action(&project, &[("rules", "r.toml"), ("plan", "yes")]), [0, 0, 2]);
}

#[test]
fn reruns_plan_checks() {
    let project = TestProject::with_git_repository(&[("made", "")]);
    let steps = json!([{ "title": "one", "verify_command": "test -f made" }]).to_string();

    project.run(&["plan", "create", "goal", "--steps", &steps]).assert_exit_code(0);
    project.run(&["plan", "verify", "1"]).assert_exit_code(0);
    project.run(&["step", "1", "completed", "it is there"]).assert_exit_code(0);
    assert_eq!(run_action(&project, &[]), [0, 0, 0]);

    project.run_shell("rm made");
    assert_eq!(run_action(&project, &[]), [0, 0, 2]);
    assert_eq!(run_action(&project, &[("plan", "skip")]), [0, 0, 0]);
}
