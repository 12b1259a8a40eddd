//! Runs one round of an outcome: reserves it in the log, runs the agent, evaluates the result and records it.

use std::{ffi::OsString, fs::File, time::Duration};

use sentinel_ledger::LedgerLocation;
use sentinel_project::{Project, ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord, plan::Slug};
use serde_json::Value;

use super::{
    OutcomeError, OutcomeEvaluation, OutcomeEvent, OutcomeEventKind, OutcomeState, acquire_outcome_lock,
    scope::format_violations, scope_checker::ScopeChecker,
};
use crate::{
    runner,
    runner::{
        AgentCost, AgentError, AgentInvocation, AgentLauncher, AgentRunResult, log_integrity::LogIntegrityGuard,
        prompt::AgentPromptBuilder,
    },
};

/// Runs the rounds of an outcome while holding the project's outcome lock.
pub struct OutcomeRunner<'a> {
    project: &'a Project,
    /// The time limit of each agent, check or metric command.
    timeout: Duration,
    /// The outcome's state as of the last event.
    pub outcome: OutcomeState,
    scope_checker: Option<ScopeChecker<'a>>,
    _lock: File,
}

impl<'a> OutcomeRunner<'a> {
    /// Takes the lock and loads the active outcome `name`, or the latest one. Any interrupted round is charged, from
    /// `ledger` if it is accessible, and recorded as failed, which may end the outcome. `timeout` applies to each
    /// command.
    pub fn acquire(
        project: &'a Project,
        name: Option<&Slug>,
        ledger: Option<&LedgerLocation>,
        timeout: Duration,
    ) -> Result<Self, OutcomeError> {
        OutcomeState::find(&project.read_log()?, name)?;
        let lock = acquire_outcome_lock(project)?;
        let log = project.audit_log()?;
        log.ensure_intact()?;
        let outcome = OutcomeState::find(&log, name)?.require_active()?;
        let mut runner = Self { project, timeout, outcome, scope_checker: None, _lock: lock };
        for round in runner.outcome.rounds.clone().into_iter().filter(|round| round.evaluation.is_none()) {
            let measured =
                ledger.zip(round.run_id.as_deref()).and_then(|(ledger, run_id)| runner::read_run_spend(ledger, run_id));
            let cost = AgentCost::calculate(measured, None, round.budget_usd, round.is_sandboxed);
            runner.finish_round(round.id, None, cost, OutcomeEvaluation::not_evaluated("the round was interrupted"))?;
        }

        if runner.outcome.termination.is_none() {
            runner.scope_checker = ScopeChecker::load(project, &runner.outcome)?;
        }
        Ok(runner)
    }

    /// Runs the next round. Without a `launcher`, only the check runs. Does nothing if the outcome has been stopped
    /// meanwhile.
    pub fn run_round(&mut self, launcher: Option<&AgentLauncher>) -> Result<(), OutcomeError> {
        let command = self.outcome.spec.agent_command.clone();
        if launcher.is_some() {
            self.ensure_agent_can_start()?;
        }

        let mut log = self.project.lock_log()?;
        self.reload_outcome(&log)?;
        // Merged git branches or another runner may have used up the limits without recording a stop reason.
        if self.outcome.termination.is_some() || self.stop_if_limits_exhausted(&mut log)? {
            return Ok(());
        }

        let run_id = launcher.and_then(AgentLauncher::generate_run_id);
        let budget = launcher.and(self.outcome.remaining_usd());
        let prompt = build_round_prompt(&self.outcome);
        let is_sandboxed = launcher.is_some_and(|launcher| launcher.sandbox_mode.is_sandboxed());
        let reservation = OutcomeEventKind::RoundReserved { run_id: run_id.clone(), budget_usd: budget, is_sandboxed };
        let round_id = self.append_event(&mut log, reservation)?;
        let log_guard = LogIntegrityGuard::capture(self.project, &log)?;
        drop(log);

        let run_id = run_id.as_deref();
        let agent_run = match (launcher, command.as_deref()) {
            (Some(launcher), Some(command)) => Some(launcher.launch(AgentInvocation {
                command,
                working_directory: &self.project.root,
                prompt: &prompt,
                budget,
                timeout: self.timeout,
                run_id,
            })),
            _ => None,
        };

        // Restore the log even if the launch failed.
        let is_tampered = log_guard.restore_if_tampered(is_forged_entry)?;
        let agent_run = agent_run.transpose()?;

        let check_prefix = match launcher {
            Some(launcher) => launcher.build_check_prefix(run_id, budget).map_err(AgentError::Io)?,
            None => Vec::new(),
        };
        let evaluation = if is_tampered {
            OutcomeEvaluation::tampered()
        } else {
            evaluate_with_log_guard(
                self.project,
                &self.outcome,
                self.scope_checker.as_mut(),
                &check_prefix,
                self.timeout,
                &log_guard,
            )?
        };

        let cost = match (launcher, &agent_run) {
            (Some(launcher), Some(agent_run)) => launcher.recalculate_cost(agent_run, run_id, budget),
            _ => AgentCost::default(),
        };
        self.finish_round(round_id, agent_run, cost, evaluation)
    }

    /// Fails if the outcome has no agent command, or if the files already violate its scope.
    fn ensure_agent_can_start(&mut self) -> Result<(), OutcomeError> {
        if self.outcome.spec.agent_command.is_none() {
            return Err(OutcomeError::NoAgent(self.outcome.name.clone()));
        }
        let Some(scope_checker) = &mut self.scope_checker else { return Ok(()) };
        let violations = scope_checker.find_violations()?;
        if !violations.is_empty() {
            return Err(OutcomeError::ScopeAlreadyViolated(format_violations(&violations)));
        }
        Ok(())
    }

    /// Appends the result of the round `round_id` to the log, with the reason to stop if there is one.
    fn finish_round(
        &mut self,
        round_id: String,
        agent_run: Option<AgentRunResult>,
        cost: AgentCost,
        evaluation: OutcomeEvaluation,
    ) -> Result<(), OutcomeError> {
        let baseline = self.scope_checker.as_ref().map(ScopeChecker::save_baseline).transpose()?;
        let mut log = self.project.lock_log()?;
        self.reload_outcome(&log)?;
        let stop_reason = self.outcome.determine_stop_reason(&evaluation, cost.charged_usd);
        self.append_event(
            &mut log,
            OutcomeEventKind::RoundFinished { round_id, agent_run, cost, evaluation, baseline, stop_reason },
        )?;
        Ok(())
    }

    fn stop_if_limits_exhausted(&mut self, log: &mut ProjectLog) -> Result<bool, OutcomeError> {
        let is_exhausted =
            self.outcome.determine_stop_reason(&OutcomeEvaluation::default(), Default::default()).is_some();
        if is_exhausted {
            self.append_event(log, OutcomeEventKind::Stopped { reason: "its limits were already used up".into() })?;
        }
        Ok(is_exhausted)
    }

    /// Appends an event of `kind` to `log`, reloads the outcome, and returns the record's ID.
    fn append_event(&mut self, log: &mut ProjectLog, kind: OutcomeEventKind) -> Result<String, OutcomeError> {
        let entry = log.append(OutcomeEvent { name: self.outcome.name.clone(), kind })?;
        self.reload_outcome(log)?;
        Ok(entry.id)
    }

    fn reload_outcome(&mut self, log: &ProjectLog) -> Result<(), OutcomeError> {
        self.outcome = OutcomeState::find(log, Some(&self.outcome.name))?;
        Ok(())
    }
}

/// Evaluates an ended outcome again without changing its status. Of the scope, only the frozen paths are enforced. The
/// returned flag is false if they could not be checked, as in another clone, because the baseline is not committed.
pub fn audit_outcome(
    project: &Project,
    name: Option<&Slug>,
    timeout: Duration,
) -> Result<(OutcomeState, OutcomeEvaluation, bool), OutcomeError> {
    let outcome = OutcomeState::find(&project.read_log()?, name)?;
    if outcome.termination.is_none() {
        return Err(OutcomeError::NotEnded(outcome.name));
    }

    let _lock = acquire_outcome_lock(project)?;
    let (mut scope_checker, was_scope_checked) = match ScopeChecker::load(project, &outcome) {
        Err(ProjectError::MissingManifest(_)) => (None, outcome.spec.scope.frozen_paths.is_empty()),
        scope_checker => (scope_checker?.map(ScopeChecker::with_frozen_only), true),
    };
    let log_guard = LogIntegrityGuard::capture(project, &project.lock_log()?)?;
    let evaluation = evaluate_with_log_guard(project, &outcome, scope_checker.as_mut(), &[], timeout, &log_guard)?;
    project.lock_log()?.append(OutcomeEvent {
        name: outcome.name.clone(),
        kind: OutcomeEventKind::Audited { evaluation: evaluation.clone() },
    })?;
    Ok((outcome, evaluation, was_scope_checked))
}

/// Evaluates `outcome` and then verifies the log, because the check runs the agent's code.
fn evaluate_with_log_guard(
    project: &Project,
    outcome: &OutcomeState,
    scope_checker: Option<&mut ScopeChecker>,
    launcher: &[OsString],
    timeout: Duration,
    log_guard: &LogIntegrityGuard,
) -> Result<OutcomeEvaluation, ProjectError> {
    let evaluation = OutcomeEvaluation::evaluate(project, outcome, scope_checker, launcher, timeout);
    if log_guard.restore_if_tampered(is_forged_entry)? { Ok(OutcomeEvaluation::tampered()) } else { evaluation }
}

/// Returns whether `entry` is an outcome event other than a stop, which is the only one that another process may append
/// while the lock is held.
fn is_forged_entry(entry: &ProjectLogEntry<Value>) -> bool {
    let is_stop_event = || {
        matches!(
            serde_json::from_value(entry.record.clone()),
            Ok(OutcomeEvent { kind: OutcomeEventKind::Stopped { .. }, .. })
        )
    };
    entry.kind == OutcomeEvent::KIND && !is_stop_event()
}

/// Builds the agent's prompt for the next round of `outcome`.
fn build_round_prompt(outcome: &OutcomeState) -> String {
    let spec = &outcome.spec;
    let budget = outcome.remaining_usd().map(|remaining| format!("At most {remaining} USD is left to spend."));
    let floor = spec.metric_floor.map(|floor| format!("The metric must print {floor} or more."));
    let scope_rule = (!spec.scope.is_unrestricted())
        .then_some("A change outside the scope ends the loop. Ignored files, and git's hooks and settings, count.");
    let rules = [
        "Work toward the goal, and then exit. Sentinel runs the check, and only a pass counts as done.",
        "Do not weaken the check or its tests, and leave .sentinel alone.",
    ];
    let mut prompt = AgentPromptBuilder::new(&format!("Round {} of {}", outcome.rounds.len() + 1, spec.max_iterations));
    prompt.add_rules("Rules", rules.into_iter().chain(scope_rule).chain(floor.as_deref()).chain(budget.as_deref()));
    prompt
        .add_untrusted_data("Goal", &spec.goal)
        .add_untrusted_data("Success", &spec.success_criteria)
        .add_untrusted_data("Check", &spec.verify_command);
    prompt
        .add_untrusted_data("Metric", spec.metric_command.as_deref().unwrap_or_default())
        .add_untrusted_data("Scope", &spec.scope.format_lines().join("\n"));

    // Skip interrupted rounds, which have no check result.
    let mut evaluations = outcome.rounds.iter().rev().filter_map(|round| round.evaluation.as_ref());
    if let Some(OutcomeEvaluation { failure_reason: Some(failure), output, .. }) =
        evaluations.find(|evaluation| evaluation.verification_id.is_some())
    {
        prompt.add_untrusted_data("Last failure", &format!("{failure}\n{output}"));
    }
    prompt.build()
}
