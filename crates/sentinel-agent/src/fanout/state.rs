//! The log events of a fanout, and the state obtained by replaying them.

use std::fmt;

use jiff::Timestamp;
use sentinel_core::money::Usd;
use sentinel_project::{ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord, plan::Slug};
use sentinel_util::text::escape_unprintable;
use serde::{Deserialize, Serialize};

use super::FanoutError;
use crate::{
    outcome::scope::{EditScope, ScopeViolation, format_violations},
    runner::AgentRunResult,
};

/// A task as given on the command line or in a tasks file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FanoutTaskSpec {
    /// The name, or `None` to number the task.
    pub name: Option<Slug>,
    /// The shell command that starts the agent.
    pub agent: String,
    /// What this agent should do.
    pub goal: Option<String>,
    /// The agent's spending limit.
    pub budget: Option<Usd>,
}

/// A log record about a fanout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FanoutEvent {
    /// The fanout.
    pub name: Slug,
    /// What happened.
    #[serde(flatten)]
    pub kind: FanoutEventKind,
}

/// The lifecycle events of a fanout.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum FanoutEventKind {
    /// The fanout was created.
    Started {
        /// The goal that all tasks share.
        goal: Option<String>,
        /// The commit from which every task starts.
        #[serde(rename = "base")]
        base_commit: String,
        /// The check that the merged tree must pass.
        #[serde(rename = "verify")]
        verify_command: Option<String>,
        /// The paths that the agents may change.
        scope: EditScope,
        /// The tasks, without results.
        tasks: Vec<FanoutTask>,
    },
    /// The agent of a task exited.
    Finished {
        /// The name of the task.
        task: Slug,
        /// What the agent produced.
        #[serde(rename = "product")]
        result: FanoutTaskResult,
    },
    /// A merge was attempted.
    Merged(FanoutMergeResult),
    /// All worktrees were removed.
    Cleaned,
}

impl ProjectRecord for FanoutEvent {
    const KIND: &'static str = "fanout";

    fn subject(&self) -> String {
        Self::format_subject(&self.name)
    }
}

/// The current state of a fanout.
#[derive(Clone, Debug, Serialize)]
pub struct FanoutState {
    /// The fanout's name.
    pub name: Slug,
    /// When the fanout was created.
    pub started_at: Timestamp,
    /// The goal that all tasks share.
    pub goal: Option<String>,
    /// The commit from which every task started.
    #[serde(rename = "base")]
    pub base_commit: String,
    /// The check that the merged tree must pass.
    #[serde(rename = "verify")]
    pub verify_command: Option<String>,
    /// The paths that the agents may change.
    #[serde(flatten)]
    pub scope: EditScope,
    /// The tasks, in their original order.
    pub tasks: Vec<FanoutTask>,
    /// Every merge attempt, oldest first.
    pub merges: Vec<FanoutMergeResult>,
    /// Whether the worktrees were removed.
    #[serde(rename = "cleaned")]
    pub is_cleaned: bool,
}

/// One agent's part of a fanout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FanoutTask {
    /// The name, which is unique in the fanout.
    pub name: Slug,
    /// The shell command that starts the agent.
    #[serde(rename = "agent")]
    pub agent_command: String,
    /// What this agent should do.
    pub goal: Option<String>,
    /// The agent's spending limit.
    pub budget_usd: Option<Usd>,
    /// The branch that receives the agent's work.
    pub branch: String,
    /// The ID of the agent's run in the ledger.
    #[serde(rename = "run")]
    pub run_id: Option<String>,
    /// The agent's result. It is `None` while the agent runs, or if sentinel was killed before it exited.
    #[serde(rename = "product")]
    pub result: Option<FanoutTaskResult>,
    /// Whether the task is part of a merge that passed its check.
    #[serde(rename = "merged")]
    pub is_merged: bool,
}

/// What the agent of a task produced.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FanoutTaskResult {
    /// The agent's exit status, output and cost, if it started.
    #[serde(rename = "work")]
    pub agent_run: Option<AgentRunResult>,
    /// The commit that holds its work.
    pub commit: Option<String>,
    /// The number of files that differ from the base commit.
    #[serde(rename = "files_changed")]
    pub changed_file_count: usize,
    /// The first few changed files.
    pub files: Vec<String>,
    /// The error in starting the agent or in collecting its work.
    #[serde(rename = "fault")]
    pub error: Option<String>,
}

/// One merge attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FanoutMergeResult {
    /// The tasks that had something to merge.
    pub tasks: Vec<Slug>,
    /// The check for the merged tree.
    #[serde(rename = "verify")]
    pub verify_command: String,
    /// The ID of the check's log record, if the check ran.
    #[serde(rename = "evidence")]
    pub verification_id: Option<String>,
    /// The commit to which the checkout was fast-forwarded, unless the merge was refused.
    pub commit: Option<String>,
    /// The reason why the merge was refused.
    pub refusal: Option<MergeRefusal>,
}

/// The reason why a merge did not reach the checkout.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "code", rename_all = "snake_case")]
pub enum MergeRefusal {
    /// A task has a merge conflict.
    Conflict {
        /// The task that could not be merged.
        task: Slug,
        /// The first few conflicting files.
        files: Vec<String>,
    },
    /// A task changed files outside the scope.
    #[serde(rename = "scope")]
    ScopeViolation {
        /// The task that changed them.
        task: Slug,
        /// The first few violations.
        #[serde(rename = "breaches")]
        violations: Vec<ScopeViolation>,
    },
    /// The merged tree did not pass the check.
    #[serde(rename = "check")]
    CheckFailed {
        /// The reason why the check did not pass.
        #[serde(rename = "flaw")]
        failure_reason: String,
        /// The end of the check's output.
        output: String,
    },
}

impl FanoutState {
    /// Loads the fanout `name` from `log`, or the latest fanout if `name` is `None`.
    pub fn find(log: &ProjectLog, name: Option<&Slug>) -> Result<Self, FanoutError> {
        match name {
            Some(name) => Self::replay_events(log, name)?.ok_or_else(|| FanoutError::NotFound(name.clone())),
            None => Self::iter_all(log).next().transpose()?.ok_or(FanoutError::NoFanouts),
        }
    }

    /// Lazily loads each fanout in `log`, newest first.
    pub(crate) fn iter_all(log: &ProjectLog) -> impl Iterator<Item = Result<Self, ProjectError>> {
        let replay_if_start = |ProjectLogEntry { record: FanoutEvent { name, kind }, .. }| match kind {
            FanoutEventKind::Started { .. } => Self::replay_events(log, &name),
            _ => Ok(None),
        };
        log.iter_records().rev().filter_map(move |entry| entry.and_then(replay_if_start).transpose())
    }

    /// Returns the tasks that may have unmerged changes.
    pub fn unmerged_tasks(&self) -> impl Iterator<Item = &FanoutTask> {
        let is_empty = |result: &FanoutTaskResult| result.commit.is_some() && result.changed_file_count == 0;
        self.tasks.iter().filter(move |task| !task.is_merged && !task.result.as_ref().is_some_and(is_empty))
    }

    /// Returns the sum charged for all finished tasks.
    pub fn total_cost_usd(&self) -> Usd {
        let agent_runs = self.tasks.iter().filter_map(|task| task.result.as_ref()?.agent_run.as_ref());
        agent_runs.fold(Usd::ZERO, |sum, agent_run| sum + agent_run.cost.charged_usd)
    }

    fn replay_events(log: &ProjectLog, name: &str) -> Result<Option<Self>, ProjectError> {
        let mut state: Option<Self> = None;
        for entry in log.iter_by_subject::<FanoutEvent>(&FanoutEvent::format_subject(name)) {
            let ProjectLogEntry { timestamp: started_at, record: FanoutEvent { name, kind }, .. } = entry?;
            match (kind, &mut state) {
                (FanoutEventKind::Started { goal, base_commit, verify_command, scope, tasks }, _) => {
                    state = Some(Self {
                        name,
                        started_at,
                        goal,
                        base_commit,
                        verify_command,
                        scope,
                        tasks,
                        merges: Vec::new(),
                        is_cleaned: false,
                    });
                }
                (FanoutEventKind::Finished { task, result }, Some(fanout)) => {
                    if let Some(task) = fanout.tasks.iter_mut().find(|candidate| candidate.name == task) {
                        task.result = Some(result);
                    }
                }
                (FanoutEventKind::Merged(merge), Some(fanout)) => {
                    for task in &mut fanout.tasks {
                        task.is_merged |= merge.commit.is_some() && merge.tasks.contains(&task.name);
                    }
                    fanout.merges.push(merge);
                }
                (FanoutEventKind::Cleaned, Some(fanout)) => fanout.is_cleaned = true,
                (_, None) => {}
            }
        }
        Ok(state)
    }
}

impl fmt::Display for MergeRefusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Conflict { task, files } => {
                write!(formatter, "{task} conflicts in {}", escape_unprintable(&files.join(", ")))
            }
            Self::ScopeViolation { task, violations } => {
                write!(formatter, "{task} went out of scope: {}", format_violations(violations))
            }
            Self::CheckFailed { failure_reason, .. } => {
                write!(formatter, "on the merged tree, {}", escape_unprintable(failure_reason))
            }
        }
    }
}
