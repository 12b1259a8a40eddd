//! Starts, verifies and completes steps.

use std::{ffi::OsString, time::Duration};

use super::{
    Plan, PlanError, PlanKind, Slug, StepState, build_refusal,
    completion::ListStaleFiles,
    event::PlanEvent,
    spec::sanitize_text,
    test_tracking::{CurrentWorkspace, is_test_failure},
};
use crate::{
    Project, ProjectLog, ProjectLogEntry,
    verify::{CheckRequest, CheckRun},
};

/// Selects a plan or a campaign in a project.
#[derive(Clone, Copy)]
pub struct PlanSelector<'a> {
    /// The project.
    pub project: &'a Project,
    /// Whether to select a plan or a campaign.
    pub kind: PlanKind,
    /// The name, or `None` for the active one.
    pub name: Option<&'a Slug>,
}

impl PlanSelector<'_> {
    /// Locks the log and loads the plan. This does not create a log in a project that has none.
    pub fn load_for_update(&self) -> Result<(ProjectLog, Plan), PlanError> {
        let log = if self.project.exists() { self.project.lock_log() } else { self.project.read_log() }?;
        let plan = Plan::find(&log, self.kind, self.name)?;
        Ok((log, plan))
    }
}

/// Moves the step `id` to `new_state`, and returns the updated plan. Completing a step requires a passing run of its
/// check. `result` is required for a completed or failed step, and `lesson` is added to the plan's notes.
pub fn set_step_state(
    selector: PlanSelector,
    id: usize,
    new_state: StepState,
    result: Option<&str>,
    lesson: Option<&str>,
) -> Result<Plan, PlanError> {
    let sanitize = |text: Option<&str>, label| {
        let text = text.filter(|text| !text.trim().is_empty());
        text.map(|text| sanitize_text(text, label)).transpose()
    };
    let result = sanitize(result, "the result")?;
    let lesson = sanitize(lesson, "the lesson")?;
    if result.is_none() && matches!(new_state, StepState::Completed | StepState::Failed) {
        return Err(PlanError::Invalid(format!("`{new_state}` needs a RESULT: a few words on what happened")));
    }
    let (mut log, mut plan) = selector.load_for_update()?;
    plan.transition_step(selector.project, &mut log, id, new_state, result, lesson)?;
    Ok(plan)
}

/// Starts the first ready step, unless a step is already in progress. [`Plan::find_next_step`] then returns that step.
pub fn start_next_step(selector: PlanSelector) -> Result<Plan, PlanError> {
    let (mut log, mut plan) = selector.load_for_update()?;
    if let Some(id) = plan.find_next_step().map(|step| step.id) {
        plan.transition_step(selector.project, &mut log, id, StepState::InProgress, None, None)?;
    }
    Ok(plan)
}

/// Starts the step `id` and runs its check, prefixed with `launcher`. A completed step stays completed if the check
/// passes, and is reopened otherwise.
///
/// Returns the run and the plan's name, because another plan may have become active while the check ran.
pub fn verify_step(
    selector: PlanSelector,
    id: usize,
    timeout: Duration,
    launcher: &[OsString],
) -> Result<(Slug, ProjectLogEntry<CheckRun>), PlanError> {
    let project = selector.project;
    let (mut log, mut plan) = selector.load_for_update()?;
    plan.ensure_not_archived()?;
    let step = plan.get_step(id)?.clone();
    let Some(command) = &step.spec.verify_command else {
        let label = plan.format_step_label(&step);
        let verify_command = plan.format_verify_command(&step);
        return Err(build_refusal(
            "no_check",
            format!("{label} has no check of its own; prove it with `{verify_command}`"),
        ));
    };
    if step.state != StepState::Completed {
        plan.transition_step(project, &mut log, id, StepState::InProgress, None, None)?;
    }

    drop(log);
    let (entry, _) =
        CheckRequest { command, claim: Some(&step.spec.title), timeout, owner: Some(plan.format_check_owner(&step)) }
            .run_with_launcher(launcher, project)?;

    let is_expected_failure = step.spec.fail_first && is_test_failure(&entry.record);
    let should_reopen = step.state == StepState::Completed && entry.record.failure_reason().is_some();
    if is_expected_failure || should_reopen {
        let mut log = project.lock_log()?;
        let workspace = CurrentWorkspace::capture(project)?;
        if should_reopen {
            let event = PlanEvent::StepTransitioned {
                step: step.key.clone(),
                to: StepState::InProgress,
                result: None,
                checkpoint: None,
                completion: None,
                lesson: None,
            };
            plan.record_event(&mut log, event)?;
        }
        if is_expected_failure && workspace.tree_digest == entry.record.tree_digest {
            plan.record_event(
                &mut log,
                PlanEvent::CheckFailed { step: step.key, checkpoint: workspace.save_checkpoint()? },
            )?;
        }
    }
    Ok((plan.name, entry))
}

impl Plan {
    /// Records the transition of the step `id` to `new_state`, if the rules for that state allow it.
    pub(super) fn transition_step(
        &mut self,
        project: &Project,
        log: &mut ProjectLog,
        id: usize,
        new_state: StepState,
        result: Option<String>,
        lesson: Option<String>,
    ) -> Result<(), PlanError> {
        self.ensure_not_archived()?;
        let step = self.get_step(id)?;
        let (checkpoint, completion) = match new_state {
            StepState::Completed if step.state == new_state => {
                return Err(build_refusal(
                    "already_completed",
                    format!("{} is already completed", self.format_step_label(step)),
                ));
            }
            StepState::Completed => {
                let workspace = CurrentWorkspace::capture(project)?;
                let completion = self.evaluate_completion(log, step, &workspace, ListStaleFiles::Yes)?;
                (Some(workspace.save_checkpoint()?), Some(completion))
            }
            StepState::InProgress => {
                self.ensure_unblocked(step)?;
                if step.state == new_state {
                    // The step is not restarted, so that an earlier passing run still counts.
                    if let Some(note) = lesson {
                        self.record_event(log, PlanEvent::NoteAdded { note })?;
                    }
                    return Ok(());
                }
                self.ensure_no_regressed_dependencies(log, step)?;
                match step.checkpoints.started {
                    Some(_) => (None, None),
                    None => (Some(CurrentWorkspace::capture(project)?.save_checkpoint()?), None),
                }
            }
            StepState::Pending | StepState::Failed | StepState::Skipped => (None, None),
        };
        let event = PlanEvent::StepTransitioned {
            step: step.key.clone(),
            to: new_state,
            result,
            checkpoint,
            completion,
            lesson,
        };
        Ok(self.record_event(log, event)?)
    }
}
