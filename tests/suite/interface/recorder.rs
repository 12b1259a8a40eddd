//! Runs a scenario in a temporary project and home, and collects the shapes of its outputs.

use std::{collections::BTreeSet, env, fs, process::Command};

use serde_json::Value;

use super::{resolve_path, shape::describe_shape, snapshot::assert_snapshot};
use crate::support::{
    binary::{CommandOutput, TestHome},
    project::TestProject,
};

/// A test project and the snapshot lines recorded in it so far.
pub(crate) struct Recorder {
    pub project: TestProject,
    lines: BTreeSet<String>,
}

impl Recorder {
    /// Creates a git project, and a home with a SQLite ledger and the policy `rules`.
    pub(crate) fn new(rules: &str) -> Self {
        let mut project = TestProject::with_git_repository(&[
            ("src/app.txt", "old\n"),
            ("tests/check.sh", "grep -q new src/app.txt\n"),
        ]);
        project.home = TestHome::with_database(None, rules);
        Self { project, lines: BTreeSet::new() }
    }

    /// Records `text` verbatim.
    pub(crate) fn record_line(&mut self, label: &str, text: &str) {
        self.lines.insert(format!("{label} | {text}"));
    }

    pub(crate) fn record_json(&mut self, label: &str, value: &Value) {
        self.lines.extend(describe_shape(label, value));
    }

    /// Records the shape of each JSON value in `text`.
    pub(crate) fn record_json_stream(&mut self, label: &str, text: &str) {
        for value in serde_json::Deserializer::from_str(text).into_iter() {
            let value = value.unwrap_or_else(|error| panic!("the output of `{label}` is not JSON: {error}\n{text}"));
            self.record_json(label, &value);
        }
    }

    /// Records each of the JSON log lines in `log` whose event is one of `event_names`, and asserts that each occurs.
    pub(crate) fn record_log_events(&mut self, log: &str, event_names: &[&str]) {
        let events: Vec<Value> = log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        for name in event_names {
            assert!(events.iter().any(|event| event["event"] == *name), "event {name} is not in the log:\n{log}");
            for event in events.iter().filter(|event| event["event"] == *name) {
                self.record_json(&format!("log {name}"), event);
            }
        }
    }

    /// Runs `scenarios/<name>.sh` and records its outputs. Its environment has only `variables` and the variables
    /// that `prelude.sh` lists.
    pub(crate) fn run_script(&mut self, name: &str, variables: &[(String, String)]) {
        let home = &self.project.home;
        let records_path = home.file_path(&format!("{name}.records"));
        let mut bash = Command::new("bash");
        bash.args(["-c", r#"source "$1"; source "$2""#, "bash"])
            .args(["prelude", name].map(|script| resolve_path(&format!("scenarios/{script}.sh"))))
            .current_dir(self.project.root())
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap())
            .env("HOME", home.file_path("user"))
            .env("SENTINEL_HOME", home.file_path(""))
            .env("BINARY", env!("CARGO_BIN_EXE_sentinel"))
            .env("RECORDS", &records_path)
            .envs(variables.iter().cloned());
        CommandOutput::capture(&mut bash).assert_exit_code(0);

        for record in fs::read_to_string(records_path).unwrap().split_terminator('\x1e') {
            match record.splitn(3, '\x1f').collect::<Vec<_>>()[..] {
                ["json", label, text] => self.record_json_stream(label, text),
                ["line", label, text] => self.record_line(label, text),
                _ => panic!("scenario {name} wrote a malformed record: {record:?}"),
            }
        }
    }

    /// Asserts that everything recorded so far matches the snapshot `name`.
    #[track_caller]
    pub(crate) fn assert_snapshot(&self, name: &str) {
        assert_snapshot(name, &self.lines);
    }
}
