//! Collects the reasons to doubt that work reported as done is really done.

use std::{collections::HashSet, fs};

use sentinel_project::{
    Project, ProjectLog, lineage,
    lineage::{LineageKind, LineageRef},
    plan::{PlanStatus, StepState},
    records::{Result, review, review::CodeReview},
    verify::{AttestedClaim, CheckRun, evidence::CheckFailureReason},
    workspace::SnapshotScope,
};
use sentinel_util::text::quote_untrusted;
use serde::Serialize;

use super::{EvidenceStatus, ProjectOverview};

/// The number of recent check runs that are examined.
const MAX_RECENT_CHECKS: usize = 200;

/// One reason to doubt the work.
#[derive(Debug, Serialize)]
pub struct OverviewWarning {
    /// A stable identifier of the kind of warning.
    pub code: &'static str,
    /// An explanation for the user.
    pub message: String,
}

#[derive(Default)]
struct OverviewWarningList(Vec<OverviewWarning>);

impl OverviewWarningList {
    fn add(&mut self, code: &'static str, message: impl Into<String>) {
        self.0.push(OverviewWarning { code, message: message.into() });
    }
}

/// Returns the warnings for `project`, most severe first.
pub fn collect_warnings(project: &Project, log: &ProjectLog) -> Result<Vec<OverviewWarning>> {
    let overview = ProjectOverview::build(project, log)?;
    let mut warnings = OverviewWarningList::default();
    add_log_warnings(project, log, &overview, &mut warnings);
    for item in &overview.items {
        match item.verdict {
            EvidenceStatus::Verified => {}
            EvidenceStatus::Stale => warnings.add("stale", item.format_summary()),
            EvidenceStatus::Unverified => warnings.add("unproven", item.format_summary()),
        }
        if let Some(message) = item.format_test_changes() {
            warnings.add("tests_changed", message);
        }
    }

    add_evidence_warnings(log, &mut warnings)?;
    add_agent_warnings(&overview, &mut warnings);
    if let Some(status) = &overview.plan {
        add_plan_warnings(log, status, &mut warnings)?;
    }
    if sentinel_project::records::iter_aggregates::<CodeReview>(log).next().is_some() {
        let tree_digest = match overview.tree_digest {
            Some(digest) => digest,
            None => project.take_snapshot(SnapshotScope::Sources)?.digest(),
        };
        for review in review::find_stale_reviews(log, &tree_digest)? {
            warnings.add("stale_review", format!("Files have changed since the review {}.", review.name));
        }
    }
    Ok(warnings.0)
}

fn add_log_warnings(
    project: &Project,
    log: &ProjectLog,
    overview: &ProjectOverview,
    warnings: &mut OverviewWarningList,
) {
    if let Some(corruption) = &overview.log_corruption {
        warnings.add("chain_broken", format!("The log's hash chain is broken. {corruption}."));
    }
    if log.first_trusted_position() > 0 {
        warnings.add("resealed", "The log was once damaged, and no check from before then counts.");
    }
    // `.sentinel/torn` is the quarantine directory for truncated or tampered log records.
    if fs::read_dir(project.state_path("torn")).is_ok_and(|mut files| files.next().is_some()) {
        warnings.add("set_aside", "Records that were truncated or tampered with have been moved to .sentinel/torn.");
    }
}

fn add_evidence_warnings(log: &ProjectLog, warnings: &mut OverviewWarningList) -> Result<()> {
    let mut seen_commands = HashSet::new();
    let mut last_run_position = None;
    for entry in log.iter_records::<CheckRun>().rev().take(MAX_RECENT_CHECKS) {
        let entry = entry?;
        // The most recent run is already one of the overview's items.
        let is_last = *last_run_position.get_or_insert(entry.position) == entry.position;
        let is_latest_of_command = seen_commands.insert(entry.record.command_sha256.clone());
        if is_latest_of_command
            && !is_last
            && let Some(failure_reason) = entry.record.failure_reason()
        {
            let code = if matches!(failure_reason, CheckFailureReason::CannotFail(_) | CheckFailureReason::NoTests) {
                "empty_check"
            } else {
                "failed_check"
            };
            warnings.add(code, format!("When {} last ran, {failure_reason}.", quote_untrusted(&entry.record.command)));
        }
    }

    let last_claim = log.iter_records::<AttestedClaim>().next_back().transpose()?;
    if let Some(claim) = last_claim
        && Some(claim.position) > last_run_position
    {
        warnings.add(
            "only_claimed",
            format!("{} is an unchecked claim; no check has run since.", quote_untrusted(&claim.record.claim)),
        );
    }
    Ok(())
}

fn add_agent_warnings(overview: &ProjectOverview, warnings: &mut OverviewWarningList) {
    if let Some(outcome) = &overview.outcome {
        let mut agent_runs = outcome.rounds.iter().filter_map(|round| round.agent_run.as_ref());
        if agent_runs.any(|agent_run| !agent_run.sandbox_mode.is_sandboxed()) {
            let message =
                format!("The agent of the outcome {} was not confined, so it may have cost more.", outcome.name);
            warnings.add("not_confined", message);
        }
        if let Some(round) = outcome.rounds.iter().find(|round| round.evaluation.is_none()) {
            let message =
                format!("Round {} of the outcome {} is running, or was interrupted.", round.number, outcome.name);
            warnings.add("open_round", message);
        }
    }

    if let Some(fanout) = &overview.fanout {
        warnings.add("unmerged", format!("The fanout {} has work that is neither merged nor proven.", fanout.name));
    }
}

fn add_plan_warnings(
    log: &ProjectLog,
    PlanStatus { plan, steps, .. }: &PlanStatus,
    warnings: &mut OverviewWarningList,
) -> Result<()> {
    for step in steps.iter().map(|status| &status.step).filter(|step| step.state != StepState::Completed) {
        if step.spec.is_marked_done {
            warnings.add(
                "only_ticked",
                format!("The imported file marks {} as done, but nothing proves it.", plan.format_step_label(step)),
            );
        }
        if step.spec.verify_command.is_none() && step.state != StepState::Skipped {
            warnings.add(
                "no_check",
                format!(
                    "Any passing check would complete {}, which has none of its own.",
                    plan.format_step_label(step)
                ),
            );
        }
    }

    let links = lineage::get_lineage_status(log, &LineageRef { kind: LineageKind::Plan, id: plan.name.to_string() })?;
    for link in links.into_iter().filter(|link| link.stale) {
        warnings.add(
            "stale_parent",
            format!("{} has changed since the plan {} was made from it.", link.pin.parent, plan.name),
        );
    }
    Ok(())
}
