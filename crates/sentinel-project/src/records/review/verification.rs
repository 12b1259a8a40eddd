//! Runs a review's checks: its merge command, an optional additional command, and the check of each risk.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CodeReview, ReviewBody, ReviewError, ReviewEvent, ReviewStatus};
use crate::{
    Project, ProjectError, ProjectLogEntry,
    records::{
        Result, aggregate::update_aggregate, confirmation, confirmation::UserConfirmation, find_aggregate, validation,
    },
    verify::{CheckRequest, CheckRun},
    workspace::{BuildOutputMatcher, SnapshotScope},
};

/// What a passing check demonstrates. Sentinel cannot tell whether a command exercised the running program, so
/// `Runtime` requires the user's confirmation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum ReviewVerificationMode {
    Executed,
    Runtime,
}

/// Runs all checks of the review `name`, even after one fails, and returns the new status and the runs. `command` runs
/// in addition to the merge command, never instead of it.
pub fn verify_review(
    project: &Project,
    name: Option<&str>,
    command: Option<&str>,
    mode: ReviewVerificationMode,
    timeout: Duration,
    confirmer: &dyn UserConfirmation,
) -> Result<(ReviewStatus, Vec<ProjectLogEntry<CheckRun>>)> {
    let review: CodeReview = find_aggregate(&project.read_log()?, name)?;
    let ReviewBody::BlastRadius { safety_fact, merge_command, .. } = &review.body else {
        return Err(ReviewError::NotVerifiable(review.name).into());
    };
    let command =
        validation::validate_command("--command", command.or(merge_command.as_deref()).ok_or(ReviewError::NoCommand)?)?;
    let mut snapshot = project.take_snapshot(SnapshotScope::Sources)?;
    if review.is_stale(&snapshot.digest()) {
        return Err(ReviewError::Stale(review.name).into());
    }
    if mode == ReviewVerificationMode::Runtime {
        let question = [
            format!("Safety fact: {safety_fact}"),
            format!("Command: {}", validation::validate_check_command("the command", &command)?),
            "Does this command show the fact on the real, running program?".into(),
        ];
        confirmation::request_confirmation(confirmer, &question)?;
    }

    let check =
        |command| CheckRequest { command, claim: Some(safety_fact), timeout, owner: Some(review.format_check_owner()) };
    let runs = review.list_check_commands(&command).into_iter().map(|command| Ok(check(command).run(project)?.0));
    let runs = runs.collect::<Result<Vec<_>>>()?;

    let touched_paths = snapshot.refresh().map_err(ProjectError::from)?;
    let outputs = BuildOutputMatcher::new(&project.root);
    let is_only_build_output = touched_paths.iter().all(|path| outputs.is_build_output(path))
        && runs.iter().all(|run| run.record.changed_paths.is_empty());
    let mut rebuilt_tree_digests = Vec::new();
    if is_only_build_output {
        rebuilt_tree_digests
            .extend(runs.iter().map(|run| run.record.tree_digest.clone()).filter(|digest| review.is_stale(digest)));
        rebuilt_tree_digests.dedup();
    }
    let event = ReviewEvent::Checked { tree_digest: review.tree_digest.clone(), command, mode, rebuilt_tree_digests };
    let review = update_aggregate(project, Some(&review.name), |_: &CodeReview, _| Ok(event))?;
    Ok((review.compute_status(&project.read_log()?, &snapshot.digest())?, runs))
}

impl CodeReview {
    /// Returns the distinct commands that must pass, including `requested_command`.
    pub(super) fn list_check_commands<'a>(&'a self, requested_command: &'a str) -> Vec<&'a str> {
        let ReviewBody::BlastRadius { merge_command, risks, .. } = &self.body else { return Vec::new() };
        let checks = risks.iter().filter_map(|recorded| recorded.risk.check.as_deref());
        let mut seen = std::collections::HashSet::new();
        merge_command
            .as_deref()
            .into_iter()
            .chain([requested_command])
            .chain(checks)
            .filter(|check| seen.insert(*check))
            .collect()
    }
}
