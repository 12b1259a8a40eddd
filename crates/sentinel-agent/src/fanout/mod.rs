//! Runs several agents in parallel, each in its own git worktree. Their work reaches the user's checkout only after the
//! merged tree passes a check.

mod clean;
mod git;
mod merge;
mod run;
mod state;

use std::{fs::File, path::PathBuf};

use sentinel_project::{Project, ProjectError, plan::Slug, records::RecordError};

pub use self::{
    clean::{RetainedArtifact, clean_fanout},
    git::GitRepository,
    merge::{FanoutMergeOptions, merge_fanout},
    run::{FanoutSpec, list_protected_paths, run_fanout},
    state::{
        FanoutEvent, FanoutEventKind, FanoutMergeResult, FanoutState, FanoutTask, FanoutTaskResult, FanoutTaskSpec,
        MergeRefusal,
    },
};
use crate::runner::{AgentError, log_integrity};

pub(crate) const MAX_TASKS: usize = 32;
/// The parent of all worktrees. It is inside `.sentinel`, so that snapshots exclude them.
const WORKTREES_DIRECTORY: &str = "worktrees";

/// An error in running, merging or cleaning a fanout.
#[derive(Debug, thiserror::Error)]
pub enum FanoutError {
    /// The project has no fanout.
    #[error("there is no fanout yet; make one with `sentinel fanout run`")]
    NoFanouts,
    /// No fanout has this name.
    #[error("there is no fanout named {0}")]
    NotFound(Slug),
    /// The name is already in use.
    #[error("there is already a fanout named {0}; choose another --name")]
    AlreadyExists(Slug),
    /// Another process is running, merging or cleaning this fanout.
    #[error("the fanout {0} is in use by another process; wait for it to finish")]
    Locked(Slug),
    /// The project root is not the root of a git checkout with a commit.
    #[error("a fanout needs the project to be the top of a git checkout that has a commit")]
    NoCheckout,
    /// This tracked file differs from `HEAD`.
    #[error(
        "{0} has changes that are not committed, so the checked tree would differ from your checkout; commit them first"
    )]
    UncommittedChanges(String),
    /// `HEAD` changed while the merged tree was being checked.
    #[error("the checkout moved to another commit during the check, so nothing was merged; merge again")]
    HeadMoved,
    /// No selected task has an unmerged commit.
    #[error("there is nothing to merge: no task has changes that your branch lacks")]
    NothingToMerge,
    /// The check modified the project log.
    #[error(
        "the log was changed or removed while the merged tree was checked; it was restored, and nothing was merged"
    )]
    LogTampered,
    /// A git command failed.
    #[error("git {command} failed: {cause}")]
    Git {
        /// The git subcommand.
        command: String,
        /// The end of its error output, with secrets masked.
        cause: String,
    },
    /// An argument is invalid.
    #[error(transparent)]
    Input(#[from] RecordError),
    /// An agent could not be started.
    #[error(transparent)]
    Agent(#[from] AgentError),
    /// The project's state could not be read or written.
    #[error(transparent)]
    Project(#[from] ProjectError),
}

/// Returns whether a process is currently running, merging or cleaning the fanout `name`.
pub fn is_locked(project: &Project, name: &Slug) -> bool {
    matches!(acquire_fanout_lock(project, name), Err(FanoutError::Locked(_)))
}

fn acquire_fanout_lock(project: &Project, name: &Slug) -> Result<File, FanoutError> {
    log_integrity::try_acquire_lock(project, &format!("fanout-{name}"))?
        .ok_or_else(|| FanoutError::Locked(name.clone()))
}

fn get_worktree_path(project: &Project, fanout: &Slug, task: &str) -> PathBuf {
    project.state_path(WORKTREES_DIRECTORY).join(&**fanout).join(task)
}
