//! Computes the progress of a plan, and whether each step in progress could be completed now.

use sentinel_util::text::quote_untrusted;
use serde::Serialize;

use super::{
    Plan, PlanError, PlanKind, PlanStep, StepState, TestChanges,
    completion::{ListStaleFiles, find_regression},
    test_tracking::CurrentWorkspace,
};
use crate::{Project, ProjectError, ProjectLog};

/// A plan with the status of each step.
#[derive(Serialize)]
pub struct PlanStatus {
    /// The plan.
    #[serde(flatten)]
    pub plan: Plan,
    /// The number of steps in each state.
    pub progress: PlanProgress,
    /// The step in progress, or else the first step that is ready to start.
    #[serde(rename = "next")]
    pub next_step_id: Option<usize>,
    /// The status of each step, in ID order.
    pub steps: Vec<StepStatus>,
    /// The digest of the workspace, if computing the status required it.
    #[serde(skip)]
    pub tree_digest: Option<String>,
}

/// The number of steps in each state.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PlanProgress {
    /// All steps.
    pub total: usize,
    /// Completed steps.
    pub completed: usize,
    /// Steps in progress.
    pub in_progress: usize,
    /// Steps that are not started.
    pub pending: usize,
    /// Failed steps.
    pub failed: usize,
    /// Skipped steps.
    pub skipped: usize,
    /// Whether the plan has steps and all are completed. A skipped step is not completed.
    pub done: bool,
}

/// A step and what currently blocks it.
#[derive(Serialize)]
pub struct StepStatus {
    /// The step.
    #[serde(flatten)]
    pub step: PlanStep,
    /// Whether the step is pending and nothing blocks it.
    pub ready: bool,
    /// The IDs of the dependencies that are incomplete or have regressed.
    #[serde(rename = "waits_for")]
    pub blocked_by: Vec<usize>,
    /// Whether the step is completed and its check has not failed since, or is in progress and could be completed now.
    #[serde(rename = "proven")]
    pub is_verified: bool,
    /// Why a step that is in progress or completed is not verified, and how to proceed.
    #[serde(rename = "obstacle")]
    pub blocking_reason: Option<String>,
    /// How the tests changed during the step.
    #[serde(rename = "tests")]
    pub test_changes: TestChanges,
}

/// Returns the status of the active plan, or `None` if no plan is active.
pub fn get_active_plan_status(project: &Project, log: &ProjectLog) -> Result<Option<PlanStatus>, ProjectError> {
    Plan::active(log, PlanKind::Plan)?.map(|plan| PlanStatus::compute(project, log, plan)).transpose()
}

impl PlanStatus {
    /// Computes the status of `plan`. The workspace is scanned only if a step is in progress. A corrupt log is not an
    /// error, but no step is verified by it.
    pub fn compute(project: &Project, log: &ProjectLog, plan: Plan) -> Result<Self, ProjectError> {
        let progress = plan.compute_progress();
        let needs_workspace = progress.in_progress > 0 && log.corruption().is_none();
        let workspace = if needs_workspace { Some(CurrentWorkspace::capture(project)?) } else { None };
        let steps = plan
            .steps
            .iter()
            .map(|step| StepStatus::compute(log, &plan, step, workspace.as_ref()))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            next_step_id: plan.find_next_step().map(|step| step.id),
            progress,
            steps,
            plan,
            tree_digest: workspace.map(|workspace| workspace.tree_digest),
        })
    }
}

impl StepStatus {
    fn compute(
        log: &ProjectLog,
        plan: &Plan,
        step: &PlanStep,
        workspace: Option<&CurrentWorkspace>,
    ) -> Result<Self, ProjectError> {
        let (blocking_reason, test_changes) = match (step.state, workspace, &step.completion) {
            (StepState::InProgress | StepState::Completed, ..) if log.corruption().is_some() => {
                (Some("the log is damaged; see `sentinel verify log`".into()), TestChanges::default())
            }
            (StepState::InProgress, Some(workspace), _) => {
                match plan.evaluate_completion(log, step, workspace, ListStaleFiles::No) {
                    Ok(completion) => (None, completion.test_changes),
                    Err(PlanError::Project(error)) => return Err(error),
                    Err(refusal) => (Some(refusal.to_string()), workspace.compute_test_changes(log, plan, step, None)?),
                }
            }
            (_, _, Some(completion)) => {
                // A campaign has too many tasks to look up the latest run of each.
                let should_look_up = plan.kind == PlanKind::Plan || step.start_position < log.first_trusted_position();
                let regression = if should_look_up { find_regression(log, step)? } else { None };
                (regression, completion.test_changes.clone())
            }
            _ => (None, TestChanges::default()),
        };

        let mut blocked_by = plan.find_incomplete_dependencies(step);
        if plan.kind == PlanKind::Plan && step.state == StepState::Pending {
            blocked_by
                .extend(plan.find_regressed_dependencies(log, step)?.into_iter().map(|(dependency, _)| dependency.id));
        }
        Ok(Self {
            step: step.clone(),
            ready: step.state == StepState::Pending && blocked_by.is_empty(),
            blocked_by,
            is_verified: blocking_reason.is_none()
                && matches!(step.state, StepState::InProgress | StepState::Completed),
            blocking_reason,
            test_changes,
        })
    }
}

impl Plan {
    /// Counts the steps in each state.
    pub fn compute_progress(&self) -> PlanProgress {
        let count = |state| self.steps.iter().filter(|step| step.state == state).count();
        let total = self.steps.len();
        let completed = count(StepState::Completed);
        PlanProgress {
            total,
            completed,
            in_progress: count(StepState::InProgress),
            pending: count(StepState::Pending),
            failed: count(StepState::Failed),
            skipped: count(StepState::Skipped),
            done: total > 0 && completed == total,
        }
    }

    /// Returns the owner that is recorded with the check runs of `step`, such as `plan:export/2`.
    pub(super) fn format_check_owner(&self, step: &PlanStep) -> String {
        format!("{}/{}", self.kind.format_subject(&self.name), step.id)
    }

    /// Returns a label such as `step 2 "Write the header"`.
    pub fn format_step_label(&self, step: &PlanStep) -> String {
        format!("{} {} {}", self.kind.item_name(), step.id, quote_untrusted(&step.spec.title))
    }

    /// Returns the command line that runs the check of `step`.
    pub fn format_verify_command(&self, step: &PlanStep) -> String {
        match step.spec.verify_command {
            Some(_) => format!("sentinel {} verify {}{}", self.kind.name(), step.id, self.format_selector_flag()),
            None => "sentinel verify run \"COMMAND\"".into(),
        }
    }

    /// Returns the command line that moves `step` to `state`.
    pub fn format_transition_command(&self, step: &PlanStep, state: &str) -> String {
        let command = if self.kind == PlanKind::Plan { "step" } else { "campaign task" };
        format!("sentinel {command} {} {state}{}", step.id, self.format_selector_flag())
    }

    fn format_selector_flag(&self) -> String {
        if self.active { String::new() } else { format!(" --{} {}", self.kind.name(), self.name) }
    }
}
