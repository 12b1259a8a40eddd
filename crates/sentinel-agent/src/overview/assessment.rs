//! Assesses how well the recorded evidence supports each piece of work.

use std::collections::HashMap;

use sentinel_project::{
    Project, ProjectError, ProjectLog, ProjectLogEntry,
    plan::{PlanStatus, StepState, StepStatus, was_reverified},
    verify::{
        CheckRun,
        evidence::{CheckFailureReason, EvidenceRequirement, find_passing_run},
        hash_command,
    },
    workspace::SnapshotScope,
};
use sentinel_util::text::quote_untrusted;
use serde::Serialize;

use crate::outcome::{OutcomeState, OutcomeStatus};

/// The maximum number of changed test files that an item names.
const MAX_REPORTED_TEST_FILES: usize = 5;

/// A plan step, outcome or check, with the status of its evidence.
#[derive(Clone, Debug, Serialize)]
pub struct OverviewItem {
    /// A noun phrase that identifies the item.
    #[serde(rename = "what")]
    pub label: String,
    /// The step's ID, if the item is a step of the active plan.
    #[serde(rename = "step")]
    pub step_id: Option<usize>,
    /// The status of its evidence.
    pub verdict: EvidenceStatus,
    /// An explanation of `verdict`.
    #[serde(rename = "why")]
    pub reason: Option<String>,
    /// The changes to its tests that may have weakened them.
    pub test_changes: Vec<String>,
}

/// Whether a check supports an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EvidenceStatus {
    /// Its check passed on the current files.
    #[serde(rename = "proven")]
    Verified,
    /// Its check passed, but the files have changed since.
    Stale,
    /// Its check has not passed.
    #[serde(rename = "unproven")]
    Unverified,
}

/// A status with its explanation.
type EvidenceAssessment = (EvidenceStatus, Option<String>);

/// Assesses items against the log, computing the workspace digest at most once.
pub(super) struct EvidenceAssessor<'a> {
    project: &'a Project,
    log: &'a ProjectLog,
    pub(crate) tree_digest: Option<String>,
    /// Assessments by command hash, since many steps may share a command.
    cache: HashMap<String, EvidenceAssessment>,
}

impl<'a> EvidenceAssessor<'a> {
    pub(crate) fn new(project: &'a Project, log: &'a ProjectLog, tree_digest: Option<String>) -> Self {
        Self { project, log, tree_digest, cache: HashMap::new() }
    }

    /// Assesses the steps in `status` that have been started.
    pub(crate) fn assess_steps(&mut self, status: &PlanStatus) -> Result<Vec<OverviewItem>, ProjectError> {
        let started_steps = status.steps.iter().filter(|step_status| step_status.step.state != StepState::Pending);
        let assess_step = |step_status: &StepStatus| {
            let step = &step_status.step;
            let (verdict, reason) = match (&step.completion, &step_status.blocking_reason) {
                (_, Some(blocking_reason)) => {
                    let reason = blocking_reason
                        .strip_prefix(&format!("{} is not proven: ", status.plan.format_step_label(step)));
                    let is_stale =
                        reason.is_some_and(|reason| reason.starts_with(&CheckFailureReason::Stale.to_string()));
                    let verdict = if is_stale { EvidenceStatus::Stale } else { EvidenceStatus::Unverified };
                    (verdict, Some(reason.unwrap_or(blocking_reason).into()))
                }
                (Some(completion), None) => self.assess_command(&completion.command)?,
                (None, None) if step_status.is_verified => {
                    (EvidenceStatus::Verified, Some("it is ready to be completed".into()))
                }
                (None, None) => (EvidenceStatus::Unverified, Some(format!("it is marked {}", step.state))),
            };
            let label = status.plan.format_step_label(step);
            let test_changes = step_status.test_changes.describe_changes(MAX_REPORTED_TEST_FILES);
            Ok(OverviewItem { label, step_id: Some(step.id), verdict, reason, test_changes })
        };
        started_steps.map(assess_step).collect()
    }

    pub(crate) fn assess_outcome(&mut self, outcome: &OutcomeState) -> Result<OverviewItem, ProjectError> {
        let failed_audit = outcome.audits.last().and_then(|audit| audit.failure_reason.as_ref());
        let last_failure =
            outcome.rounds.iter().rev().find_map(|round| round.evaluation.as_ref()?.failure_reason.clone());
        let assessment = match (outcome.status, failed_audit) {
            (OutcomeStatus::Succeeded, None) => self.assess_command(&outcome.spec.verify_command)?,
            (OutcomeStatus::Succeeded, Some(failure)) => {
                (EvidenceStatus::Unverified, Some(format!("in its last audit, {failure}")))
            }
            _ => (EvidenceStatus::Unverified, Some(last_failure.unwrap_or_else(|| "no round has passed".into()))),
        };
        Ok(build_item(format!("the outcome {}", outcome.name), assessment))
    }

    pub(crate) fn assess_last_check(
        &mut self,
        entry: &ProjectLogEntry<CheckRun>,
    ) -> Result<OverviewItem, ProjectError> {
        let run = &entry.record;
        // Secrets are masked in the recorded command, so it may differ from the one that ran.
        let assessment = if hash_command(&run.command) == run.command_sha256 {
            self.assess_command(&run.command)?
        } else {
            self.assess_run(None, entry)?
        };
        Ok(build_item(format!("the last check, {}", quote_untrusted(&run.command)), assessment))
    }

    /// Assesses the latest run of `command`, regardless of what it was run for.
    fn assess_command(&mut self, command: &str) -> Result<EvidenceAssessment, ProjectError> {
        let digest = hash_command(command);
        if !self.cache.contains_key(&digest) {
            let assessment = match self.log.iter_by_subject::<CheckRun>(&digest).next_back().transpose()? {
                Some(latest) => self.assess_run(Some(command), &latest)?,
                None => (EvidenceStatus::Unverified, Some(CheckFailureReason::NotRun.to_string())),
            };
            self.cache.insert(digest.clone(), assessment);
        }
        Ok(self.cache[&digest].clone())
    }

    fn assess_run(
        &mut self,
        command: Option<&str>,
        entry: &ProjectLogEntry<CheckRun>,
    ) -> Result<EvidenceAssessment, ProjectError> {
        let latest = &entry.record;
        if self.log.corruption().is_some() {
            return Ok((EvidenceStatus::Unverified, Some("the log is damaged".into())));
        }

        // A failed run does not need the workspace digest.
        if self.tree_digest.is_none() && latest.failure_reason().is_none() {
            self.tree_digest = Some(self.project.take_snapshot(SnapshotScope::Sources)?.digest());
        }

        let owner = latest.owner.as_deref().unwrap_or_default();
        let tree_digest = self.tree_digest.as_deref().unwrap_or_default();
        let requirement = EvidenceRequirement { command, owner, start_position: 0, tree_digest };
        let Err(failure_reason) = find_passing_run(self.log, requirement)? else {
            return Ok((EvidenceStatus::Verified, None));
        };
        if failure_reason != CheckFailureReason::Stale {
            return Ok((EvidenceStatus::Unverified, Some(failure_reason.to_string())));
        }

        if was_reverified(self.log, &entry.id, tree_digest)? {
            return Ok((EvidenceStatus::Verified, None));
        }
        Ok((EvidenceStatus::Stale, Some(failure_reason.to_string())))
    }
}

fn build_item(label: String, (verdict, reason): EvidenceAssessment) -> OverviewItem {
    OverviewItem { label, step_id: None, verdict, reason, test_changes: Vec::new() }
}

impl OverviewItem {
    /// Formats the status, label and reason as one sentence.
    pub fn format_summary(&self) -> String {
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let status = match self.verdict {
            EvidenceStatus::Verified => "Proven",
            EvidenceStatus::Stale => "Stale",
            EvidenceStatus::Unverified => "Unproven",
        };
        format!("{status}: {}{reason}.", self.label)
    }

    /// Formats `test_changes` as a sentence, or returns `None` if there are none.
    pub fn format_test_changes(&self) -> Option<String> {
        (!self.test_changes.is_empty()).then(|| format!("During {}, {}.", self.label, self.test_changes.join(", ")))
    }
}
