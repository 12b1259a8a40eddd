//! Outcome loops: an agent works in rounds until a check passes or a limit is reached.

mod evaluation;
mod event;
mod round;
pub mod scope;
mod scope_checker;
mod state;

use std::fs::File;

use sentinel_core::money::Usd;
use sentinel_project::{
    Project, ProjectError, ProjectRecord,
    plan::Slug,
    records::{RecordError, validation},
};

pub use self::{
    evaluation::OutcomeEvaluation,
    event::{OutcomeEvent, OutcomeEventKind, OutcomeSpec},
    round::{OutcomeRunner, audit_outcome},
    state::{OutcomeRound, OutcomeState, OutcomeStatus, OutcomeStopReason, OutcomeTermination},
};
use self::{event::SupersededOutcome, scope_checker::ScopeChecker};
use crate::runner::{AgentError, log_integrity};

pub(crate) const MAX_ROUNDS: u32 = 1000;

/// An error in starting, running or stopping an outcome.
#[derive(Debug, thiserror::Error)]
pub enum OutcomeError {
    /// An argument is invalid.
    #[error(transparent)]
    Input(#[from] RecordError),
    /// The project has no outcome.
    #[error("there is no outcome yet; make one with `sentinel outcome start`")]
    NoOutcomes,
    /// No outcome has this name.
    #[error("there is no outcome named {0}")]
    NotFound(Slug),
    /// The name is already in use.
    #[error("there is already an outcome named {0}; choose another --name")]
    AlreadyExists(Slug),
    /// A new outcome cannot start while this one is active.
    #[error("the outcome {0} is still active; stop it, or give --supersede with a reason")]
    StillActive(Slug),
    /// The operation needs an active outcome.
    #[error("the outcome {0} has ended; `sentinel outcome check --audit` runs its check again")]
    AlreadyEnded(Slug),
    /// An audit needs an outcome that has ended.
    #[error("the outcome {0} has not ended, so there is nothing to audit; leave out --audit")]
    NotEnded(Slug),
    /// The outcome has no agent command to run.
    #[error("the outcome {0} has no --agent; do the work yourself, and then run `sentinel outcome check`")]
    NoAgent(Slug),
    /// Another process is running a round.
    #[error("a round is running in this project; wait for it to end")]
    Locked,
    /// The files violate the scope before the agent starts. Holds the formatted violations.
    #[error("the scope is already broken: {0}. Revert those changes, or start again with --supersede")]
    ScopeAlreadyViolated(String),
    /// The agent could not be started.
    #[error(transparent)]
    Agent(#[from] AgentError),
    /// The project's state could not be read or written.
    #[error(transparent)]
    Project(#[from] ProjectError),
}

/// Starts an outcome and returns it with the frozen patterns that match no file. `supersede` is the reason for
/// replacing an active outcome, and is required if there is one.
pub fn start_outcome(
    project: &Project,
    spec: OutcomeSpec,
    name: Option<Slug>,
    supersede: Option<&str>,
) -> Result<(OutcomeState, Vec<String>), OutcomeError> {
    let spec = validate_spec(spec)?;
    let supersede = validation::sanitize_optional_text("--supersede", supersede)?;
    project.initialize()?;
    let _lock = acquire_outcome_lock(project)?;
    let scope_checker =
        if spec.scope.is_unrestricted() { None } else { Some(ScopeChecker::capture_baseline(project, &spec.scope)?) };

    let mut log = project.lock_log()?;
    let active_outcome = OutcomeState::find_latest(&log)?.filter(|outcome| outcome.termination.is_none());
    let supersedes = match (active_outcome, supersede) {
        (Some(active), Some(reason)) => Some(SupersededOutcome { name: active.name, reason }),
        (Some(active), None) => return Err(OutcomeError::StillActive(active.name)),
        (None, _) => None,
    };
    let is_taken =
        |name: &Slug| log.iter_by_subject::<OutcomeEvent>(&OutcomeEvent::format_subject(name)).next().is_some();
    let name = match name {
        Some(name) if is_taken(&name) => return Err(OutcomeError::AlreadyExists(name)),
        name => name.unwrap_or_else(|| Slug::generate_unique(&spec.goal, "outcome", is_taken)),
    };

    let (baseline, unmatched_patterns) = match scope_checker {
        Some(scope_checker) => (Some(scope_checker.save_baseline()?), scope_checker.find_unmatched_patterns()),
        None => (None, Vec::new()),
    };
    log.append(OutcomeEvent { name: name.clone(), kind: OutcomeEventKind::Started { spec, baseline, supersedes } })?;
    Ok((OutcomeState::find(&log, Some(&name))?, unmatched_patterns))
}

/// Stops the outcome `name`, or the latest one, for `reason`. A running round finishes, but no other follows.
pub fn stop_outcome(project: &Project, name: Option<&Slug>, reason: &str) -> Result<OutcomeState, OutcomeError> {
    let reason = validation::sanitize_text("--reason", reason)?;
    // Fail on an unknown outcome before the log is locked.
    OutcomeState::find(&project.read_log()?, name)?;
    let mut log = project.lock_log()?;
    let name = OutcomeState::find(&log, name)?.require_active()?.name;
    log.append(OutcomeEvent { name: name.clone(), kind: OutcomeEventKind::Stopped { reason } })?;
    OutcomeState::find(&log, Some(&name))
}

/// Takes the lock that lets only one round run at a time, because all rounds share one working tree.
fn acquire_outcome_lock(project: &Project) -> Result<File, OutcomeError> {
    log_integrity::try_acquire_lock(project, "outcome")?.ok_or(OutcomeError::Locked)
}

/// Validates the limits in `spec`, and returns it with its text and commands sanitized.
fn validate_spec(spec: OutcomeSpec) -> Result<OutcomeSpec, RecordError> {
    if !(1..=MAX_ROUNDS).contains(&spec.max_iterations) {
        return validation::reject_input(format!("--max-iterations must be from 1 to {MAX_ROUNDS}"));
    }
    if spec.max_cost_usd == Some(Usd::ZERO) {
        return validation::reject_input("--max-cost must be more than zero");
    }
    if spec.escalate_after == Some(0) {
        return validation::reject_input("--escalate-after must be more than zero");
    }

    if spec.metric_floor.is_some() && spec.metric_command.is_none() {
        return validation::reject_input("--metric-floor needs --metric");
    }
    if spec.metric_floor.is_some_and(|floor| !floor.is_finite()) {
        return validation::reject_input("--metric-floor must be a number");
    }

    let validate_optional_command = |flag, command: &Option<String>| {
        command.as_deref().map(|command| validation::validate_command(flag, command)).transpose()
    };
    Ok(OutcomeSpec {
        goal: validation::sanitize_text("the goal", &spec.goal)?,
        success_criteria: validation::sanitize_text("--success", &spec.success_criteria)?,
        verify_command: validation::validate_check_command("--verify", &spec.verify_command)?,
        agent_command: validate_optional_command("--agent", &spec.agent_command)?,
        metric_command: validate_optional_command("--metric", &spec.metric_command)?,
        ..spec
    })
}
