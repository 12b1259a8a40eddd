//! Formats the result of a recorded check, for every command that runs one.

use std::process::ExitCode;

use sentinel_project::{
    ProjectLogEntry,
    verify::{CheckRun, evidence::CheckFailureReason},
};
use sentinel_util::text::{abbreviate_id, escape_unprintable, truncate_chars};
use serde::Serialize;

use crate::cli::{
    error::{Failure, to_exit_code},
    output::{format_count, format_last_lines},
};

/// The number of trailing lines that are printed from each output stream of a failed check.
const MAX_OUTPUT_LINES: usize = 30;
/// The length at which a command is truncated in a message.
pub(crate) const MAX_COMMAND_CHARS: usize = 200;

/// A check's log entry and its verdict.
#[derive(Serialize)]
pub(crate) struct CheckReport {
    pub passed: bool,
    /// Why the check does not count as passed, or `None` if it passed.
    #[serde(rename = "flaw")]
    failure_reason: Option<CheckFailureReason>,
    #[serde(flatten)]
    entry: ProjectLogEntry<CheckRun>,
}

impl CheckReport {
    /// Derives the verdict from `entry`.
    pub(crate) fn new(entry: ProjectLogEntry<CheckRun>) -> Self {
        let failure_reason = entry.record.failure_reason();
        Self { passed: failure_reason.is_none(), failure_reason, entry }
    }

    /// Returns success if the check passed.
    pub(crate) fn exit_code(&self) -> ExitCode {
        to_exit_code(self.passed, Failure::CheckFailed)
    }

    /// Formats the verdict as one line.
    pub(crate) fn format_headline(&self) -> String {
        let run = &self.entry.record;
        let command = escape_unprintable(truncate_chars(&run.command, MAX_COMMAND_CHARS));
        let id = abbreviate_id(&self.entry.id);
        if let Some(reason) = &self.failure_reason {
            return format!("[FAIL] `{command}`: {reason}. Recorded as {id}.");
        }
        let tests = run.tests_run.map(|count| format!(", {}", format_count(count, "test"))).unwrap_or_default();
        format!("[OK] `{command}` passed in {:.1} s{tests}. Recorded as {id}.", run.duration_ms as f64 / 1e3)
    }

    /// Formats the verdict, preceded by the end of the output if the check failed.
    pub(crate) fn format(&self) -> String {
        let mut lines = Vec::new();
        for stream in [&self.entry.record.stdout, &self.entry.record.stderr] {
            if !self.passed && !stream.trim().is_empty() {
                lines.push(format_last_lines(stream, MAX_OUTPUT_LINES));
            }
        }
        lines.push(self.format_headline());
        lines.join("\n")
    }
}
