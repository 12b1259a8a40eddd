//! Decides whether a check counts as evidence, for example to complete a plan step: its latest run must have passed,
//! been able to fail, and run on the current files.

use sentinel_sandbox::process::{MAX_OUTPUT_BYTES, TerminationReason};
use sentinel_util::text::escape_unprintable;
use serde::Serialize;

use super::{CheckRun, hash_command};
use crate::{ProjectError, ProjectLog, ProjectLogEntry};

/// The conditions that a check run must meet to count as evidence.
#[derive(Clone, Copy)]
pub struct EvidenceRequirement<'a> {
    /// The required command. With `None`, it is the command that ran last.
    pub command: Option<&'a str>,
    /// The work item that needs the evidence, such as `plan:export/2`. A passing run for another owner does not count,
    /// but a failing one does.
    pub owner: &'a str,
    /// The log position at which the work began. Earlier runs do not count.
    pub start_position: usize,
    /// The current digest of the workspace.
    pub tree_digest: &'a str,
}

/// Why there is no valid evidence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case", tag = "code", content = "detail")]
pub enum CheckFailureReason {
    /// No run of the check qualifies.
    #[error("its check has not been run")]
    NotRun,
    /// The check exited with this status.
    #[error("the check failed with exit status {0}")]
    Failed(i32),
    /// The check exceeded its timeout.
    #[error("the check timed out")]
    TimedOut,
    /// The check exceeded the output limit.
    #[error("the check printed more than {} MiB", MAX_OUTPUT_BYTES >> 20)]
    #[serde(rename = "too_much_output")]
    OutputLimitExceeded,
    /// The command would pass on any code, for this reason.
    #[error("the check cannot fail, so it proves nothing: {}", escape_unprintable(.0))]
    CannotFail(String),
    /// The check passed without running a test.
    #[error("the check ran no test, or hid the count that its runner prints, so it proves nothing")]
    NoTests,
    /// These source files changed during the run.
    #[error("sources changed while the check ran ({}); if these are build output, list them in .gitignore and commit their removal from git", escape_unprintable(&.0.join(", ")))]
    SourcesChanged(Vec<String>),
    /// The check passed on a different tree.
    #[error("files have changed since the check passed")]
    Stale,
}

impl CheckRun {
    /// Returns why the run is not evidence even for the tree that it ran on, or `None` if it is.
    pub fn failure_reason(&self) -> Option<CheckFailureReason> {
        match self.termination_reason {
            Some(TerminationReason::TimedOut) => Some(CheckFailureReason::TimedOut),
            Some(TerminationReason::OutputLimitExceeded) => Some(CheckFailureReason::OutputLimitExceeded),
            None if self.exit_code != 0 => Some(CheckFailureReason::Failed(self.exit_code)),
            None if !self.changed_paths.is_empty() => {
                Some(CheckFailureReason::SourcesChanged(self.changed_paths.clone()))
            }
            None if self.tests_run == Some(0) => Some(CheckFailureReason::NoTests),
            None => self.always_passes_reason.clone().map(CheckFailureReason::CannotFail),
        }
    }
}

/// Returns the run that satisfies `requirement`, or the reason why there is none. The outer error is an unreadable or
/// corrupt log.
pub fn find_passing_run(
    log: &ProjectLog,
    requirement: EvidenceRequirement,
) -> Result<Result<ProjectLogEntry<CheckRun>, CheckFailureReason>, ProjectError> {
    log.ensure_intact()?;
    let start_position = requirement.start_position.max(log.first_trusted_position());
    let matches_owner = |run: &CheckRun| run.owner.as_deref().is_none_or(|owner| owner == requirement.owner);
    let command_hash = match requirement.command {
        Some(command) => Some(hash_command(command)),
        None => {
            find_latest_run(log.iter_records(), start_position, matches_owner)?.map(|entry| entry.record.command_sha256)
        }
    };
    let Some(command_hash) = command_hash else { return Ok(Err(CheckFailureReason::NotRun)) };

    let Some(entry) = find_latest_run(log.iter_by_subject(&command_hash), start_position, |run| {
        matches_owner(run) || run.failure_reason().is_some()
    })?
    else {
        return Ok(Err(CheckFailureReason::NotRun));
    };
    if let Some(failure) = entry.record.failure_reason() {
        return Ok(Err(failure));
    }
    if entry.record.tree_digest != requirement.tree_digest {
        return Ok(Err(CheckFailureReason::Stale));
    }
    Ok(Ok(entry))
}

/// Returns the last of `runs` at or after `start_position` for which `is_relevant` holds.
fn find_latest_run(
    runs: impl DoubleEndedIterator<Item = Result<ProjectLogEntry<CheckRun>, ProjectError>>,
    start_position: usize,
    is_relevant: impl Fn(&CheckRun) -> bool,
) -> Result<Option<ProjectLogEntry<CheckRun>>, ProjectError> {
    let mut recent =
        runs.rev().take_while(|entry| entry.as_ref().map_or(true, |entry| entry.position >= start_position));
    recent.find(|entry| entry.as_ref().map_or(true, |entry| is_relevant(&entry.record))).transpose()
}
