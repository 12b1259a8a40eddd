//! Verifies a whole plan again by running its checks. No earlier run is trusted, so forging one gains nothing.

use std::{collections::HashMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Plan, PlanError, PlanSelector, PlanStep, Slug, StepState, TestChanges, dependency_order};
use crate::{
    Project, ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord,
    verify::{
        CheckRequest, CheckRun,
        evidence::{CheckFailureReason, EvidenceRequirement, find_passing_run},
    },
    workspace::{BuildOutputMatcher, SnapshotScope},
};

/// The result of [`reverify_plan`].
#[derive(Serialize)]
pub struct PlanReverification {
    /// The plan's name.
    pub name: Slug,
    /// Whether the plan has steps, and each is completed and has just passed its check.
    pub ok: bool,
    /// The number of distinct commands that were run.
    pub checks_run: usize,
    /// The result for each step, in ID order.
    pub steps: Vec<StepVerdict>,
}

/// The result of verifying one step again.
#[derive(Serialize)]
pub struct StepVerdict {
    /// The step's ID.
    pub id: usize,
    /// The step's title.
    pub title: String,
    /// The step's state after verification.
    pub status: StepState,
    /// Whether the step is completed and its check passed.
    #[serde(rename = "proven")]
    pub is_verified: bool,
    /// Why the step is not verified.
    #[serde(rename = "obstacle")]
    pub blocking_reason: Option<String>,
    /// The record ID of the check run.
    #[serde(rename = "evidence")]
    pub evidence_id: Option<String>,
    /// The test changes that were recorded when the step was completed.
    #[serde(rename = "tests")]
    pub test_changes: TestChanges,
}

/// Records that passing runs also apply to a later tree, which differs from theirs only in build output.
#[derive(Serialize, Deserialize)]
struct ReverificationRecord {
    #[serde(rename = "tree")]
    tree_digest: String,
    #[serde(rename = "runs")]
    run_ids: Vec<String>,
}

impl ProjectRecord for ReverificationRecord {
    const KIND: &'static str = "reproved";

    fn subject(&self) -> String {
        self.tree_digest.clone()
    }
}

/// The result of running one distinct check command.
struct CheckOutcome {
    run_id: String,
    /// Why the run does not satisfy its step.
    failure: Option<CheckFailureReason>,
}

/// A run that passed, and the digest of the workspace after it finished.
struct PassingRun {
    id: String,
    tree_digest: String,
}

/// Audits the log, runs each distinct check of the plan once, and passes each run to `on_run`. A step that was marked
/// as done in an imported file is completed if its check passes.
pub fn reverify_plan(
    selector: PlanSelector,
    timeout: Duration,
    mut on_run: impl FnMut(&ProjectLogEntry<CheckRun>),
) -> Result<PlanReverification, PlanError> {
    let project = selector.project;
    let log = project.audit_log()?;
    log.ensure_intact()?;
    let mut plan = Plan::find(&log, selector.kind, selector.name)?;
    let start_position = log.next_position();
    let mut snapshot = project.take_snapshot(SnapshotScope::Sources)?;
    let dependencies: Vec<_> = plan.steps.iter().map(|step| step.spec.depends_on.as_slice()).collect();
    let step_ids =
        dependency_order::sort_topologically(&dependencies).unwrap_or_else(|_| (1..=dependencies.len()).collect());

    let mut outcomes = HashMap::new();
    let mut passing_runs = Vec::new();
    let mut verdicts = Vec::new();
    for id in step_ids {
        let step = plan.get_step(id)?.clone();
        let command = get_check_command(&step);
        if let Some(command) = command
            && !outcomes.contains_key(command)
        {
            let (entry, _) = CheckRequest { command, claim: None, timeout, owner: None }.run(project)?;
            on_run(&entry);
            // The run is evaluated on its own final tree, because the next check may write build output.
            let tree_digest = &entry.record.tree_digest;
            let owner = &plan.format_check_owner(&step);
            let requirement = EvidenceRequirement { command: Some(command), owner, start_position, tree_digest };
            let failure = find_passing_run(&project.read_log()?, requirement)?.err();
            if entry.record.failure_reason().is_none() {
                passing_runs.push(PassingRun { id: entry.id.clone(), tree_digest: tree_digest.clone() });
            }
            outcomes.insert(command.to_owned(), CheckOutcome { run_id: entry.id, failure });
        }
        let outcome = command.and_then(|command| outcomes.get(command));
        verdicts.push(evaluate_step(project, &mut plan, &step, outcome)?);
    }

    // If a check changed a source file, the checks before it did not test the final sources.
    let touched_paths = snapshot.refresh().map_err(ProjectError::from)?;
    let outputs = BuildOutputMatcher::new(&project.root);
    if let Some(path) = touched_paths.iter().find(|path| !outputs.is_build_output(path)) {
        for verdict in verdicts.iter_mut().filter(|verdict| verdict.is_verified) {
            verdict.is_verified = false;
            verdict.blocking_reason = Some(format!("{}, {path} among them", CheckFailureReason::Stale));
        }
    } else {
        record_reverification(project, passing_runs, snapshot.digest())?;
    }

    verdicts.sort_by_key(|verdict| verdict.id);
    let ok = !verdicts.is_empty() && verdicts.iter().all(|verdict| verdict.is_verified);
    Ok(PlanReverification { name: plan.name, ok, checks_run: outcomes.len(), steps: verdicts })
}

/// Returns the verdict on `step` given the `outcome` of its check, first completing the step if it is marked as done.
fn evaluate_step(
    project: &Project,
    plan: &mut Plan,
    step: &PlanStep,
    outcome: Option<&CheckOutcome>,
) -> Result<StepVerdict, PlanError> {
    let blocking_reason = match (outcome, step.state) {
        (_, StepState::Skipped | StepState::Failed) => Some(format!("it was marked as {}", step.state)),
        (None, _) => Some("it has no check, and is not completed".into()),
        (Some(CheckOutcome { failure: Some(failure), .. }), _) => Some(failure.to_string()),
        (_, StepState::Completed) => None,
        _ if step.spec.is_marked_done => {
            let result = Some("Ticked in the imported file, and its check passed.".into());
            match plan.transition_step(project, &mut project.lock_log()?, step.id, StepState::Completed, result, None) {
                Ok(()) => None,
                Err(PlanError::Refused { message, .. }) => Some(message),
                Err(error) => return Err(error),
            }
        }
        _ => Some(format!("its check passes, but it is still {}", step.state)),
    };

    let PlanStep { spec, state, completion, .. } = plan.get_step(step.id)?.clone();
    Ok(StepVerdict {
        id: step.id,
        title: spec.title,
        status: state,
        is_verified: blocking_reason.is_none(),
        blocking_reason,
        evidence_id: outcome.map(|outcome| outcome.run_id.clone()),
        test_changes: completion.map(|completion| completion.test_changes).unwrap_or_default(),
    })
}

/// Records that those `passing_runs` whose final tree has another digest also apply to `tree_digest`.
fn record_reverification(
    project: &Project,
    passing_runs: Vec<PassingRun>,
    tree_digest: String,
) -> Result<(), ProjectError> {
    let run_ids: Vec<_> =
        passing_runs.into_iter().filter(|run| run.tree_digest != tree_digest).map(|run| run.id).collect();
    if !run_ids.is_empty() {
        project.lock_log()?.append(ReverificationRecord { tree_digest, run_ids })?;
    }
    Ok(())
}

/// Returns whether [`reverify_plan`] made the run `run_id` and finished on `tree_digest`. This is for status reports
/// only, and no decision depends on it.
pub fn was_reverified(log: &ProjectLog, run_id: &str, tree_digest: &str) -> Result<bool, ProjectError> {
    let latest = log.iter_by_subject::<ReverificationRecord>(tree_digest).next_back().transpose()?;
    Ok(latest.is_some_and(|latest| latest.record.run_ids.iter().any(|id| id == run_id)))
}

/// Returns the step's own check, or else the command that it was completed with. A skipped or failed step has none.
fn get_check_command(step: &PlanStep) -> Option<&str> {
    if matches!(step.state, StepState::Skipped | StepState::Failed) {
        return None;
    }
    step.spec.verify_command.as_deref().or(step.completion.as_ref().map(|completion| completion.command.as_str()))
}
