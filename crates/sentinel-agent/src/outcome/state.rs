//! The state of an outcome, obtained by replaying its log records.

use std::fmt;

use jiff::Timestamp;
use sentinel_core::money::Usd;
use sentinel_project::{ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord, plan::Slug};
use sentinel_util::text::escape_unprintable;
use serde::{Deserialize, Serialize};

use super::{OutcomeError, OutcomeEvaluation, OutcomeEvent, OutcomeEventKind, OutcomeSpec, scope::format_violations};
use crate::runner::{AgentCost, AgentRunResult};

/// The current state of an outcome.
#[derive(Clone, Debug, Serialize)]
pub struct OutcomeState {
    /// The outcome's name.
    pub name: Slug,
    /// Whether it is active, or how it ended.
    pub status: OutcomeStatus,
    /// Why it ended, or `None` while it is active.
    #[serde(rename = "ending")]
    pub termination: Option<OutcomeTermination>,
    /// When it was created.
    pub started_at: Timestamp,
    /// Its goal, check and limits.
    #[serde(flatten)]
    pub spec: OutcomeSpec,
    /// The sum charged for all rounds.
    pub cost_usd: Usd,
    /// The rounds, oldest first.
    pub rounds: Vec<OutcomeRound>,
    /// The audits, oldest first.
    pub audits: Vec<OutcomeEvaluation>,
    /// The position of its `Started` record in the log.
    #[serde(skip)]
    pub start_position: usize,
    /// The name of the latest scope baseline.
    #[serde(skip)]
    pub baseline: Option<String>,
}

/// One round of an outcome.
#[derive(Clone, Debug, Serialize)]
pub struct OutcomeRound {
    /// The round's number, starting at 1.
    pub number: usize,
    /// The ID of its `RoundReserved` record.
    pub id: String,
    /// When it was reserved.
    #[serde(rename = "at")]
    pub started_at: Timestamp,
    /// The ID of the agent's run in the ledger.
    #[serde(rename = "run")]
    pub run_id: Option<String>,
    /// The budget that remained for it.
    pub budget_usd: Option<Usd>,
    /// Whether the agent ran in a sandbox.
    #[serde(rename = "confined")]
    pub is_sandboxed: bool,
    /// The agent's result, if it ran.
    #[serde(rename = "work")]
    pub agent_run: Option<AgentRunResult>,
    /// The cost of the round.
    pub cost: AgentCost,
    /// The round's evaluation. It is `None` while the round runs, and after an interruption until the next one starts.
    #[serde(rename = "trial")]
    pub evaluation: Option<OutcomeEvaluation>,
}

/// Whether an outcome is active, or how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutcomeStatus {
    /// More rounds may run.
    Active,
    /// A round passed.
    Succeeded,
    /// The cost or round limit was reached.
    Failed,
    /// It ended for any other reason.
    Stopped,
}

/// The reason why an outcome ended, with optional detail.
#[derive(Clone, Debug, Serialize)]
pub struct OutcomeTermination {
    pub(crate) reason: OutcomeStopReason,
    pub(crate) detail: Option<String>,
}

/// The reason why an outcome ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutcomeStopReason {
    /// The log was tampered with.
    Tampering,
    /// A restricted file changed.
    #[serde(rename = "scope")]
    ScopeViolation,
    /// A round passed.
    Success,
    /// `max_cost_usd` was reached.
    #[serde(rename = "cost")]
    CostLimit,
    /// `max_iterations` was reached.
    #[serde(rename = "rounds")]
    RoundLimit,
    /// `escalate_after` was reached.
    Escalation,
    /// It was stopped on request.
    Manual,
    /// A newer outcome replaced it.
    Superseded,
}

impl OutcomeState {
    /// Loads the outcome `name` from `log`, or the latest outcome if `name` is `None`.
    pub fn find(log: &ProjectLog, name: Option<&Slug>) -> Result<Self, OutcomeError> {
        let Some(name) = name else { return Self::find_latest(log)?.ok_or(OutcomeError::NoOutcomes) };
        let state = Self::replay_events(log, name)?;
        let mut outcome = state.ok_or_else(|| OutcomeError::NotFound(name.clone()))?;
        if outcome.termination.is_none() {
            outcome.stop_if_superseded(log)?;
        }
        Ok(outcome)
    }

    /// Loads the latest outcome, which is the only one that can be active.
    pub(crate) fn find_latest(log: &ProjectLog) -> Result<Option<Self>, ProjectError> {
        iter_start_events(log).next().map_or(Ok(None), |start| Self::replay_events(log, &start?.record.name))
    }

    /// Loads every outcome, newest first.
    pub(crate) fn load_all(log: &ProjectLog) -> Result<Vec<Self>, OutcomeError> {
        iter_start_events(log).map(|start| Self::find(log, Some(&start?.record.name))).collect()
    }

    /// Returns `self`, or [`OutcomeError::AlreadyEnded`] if it has ended.
    pub fn require_active(self) -> Result<Self, OutcomeError> {
        if self.termination.is_none() { Ok(self) } else { Err(OutcomeError::AlreadyEnded(self.name)) }
    }

    /// Summarizes the status, rounds and cost. The text is safe to print.
    pub fn format_summary(&self) -> String {
        let state =
            self.termination.as_ref().map_or("is active, and not yet proven".into(), OutcomeTermination::to_string);
        let limit = self.spec.max_cost_usd.map(|limit| format!(" of {limit}")).unwrap_or_default();
        let name = &self.name;
        let rounds = self.rounds.len();
        let max_rounds = self.spec.max_iterations;
        let cost = self.cost_usd;
        format!("The outcome {name} {state}. Rounds used: {rounds} of {max_rounds}. Cost: {cost}{limit} USD.")
    }

    /// Returns the owner ID under which this outcome's checks are recorded.
    pub(crate) fn check_owner_id(&self) -> String {
        format!("{}/check", OutcomeEvent::format_subject(&self.name))
    }

    pub(crate) fn remaining_usd(&self) -> Option<Usd> {
        self.spec.max_cost_usd.map(|limit| limit.saturating_sub(self.cost_usd))
    }

    /// Returns the reason to stop after a round with `evaluation` and `round_cost`, if there is one. A pass ends the
    /// loop, so every earlier round has failed.
    pub(crate) fn determine_stop_reason(
        &self,
        evaluation: &OutcomeEvaluation,
        round_cost: Usd,
    ) -> Option<OutcomeStopReason> {
        let spec = &self.spec;
        let rounds = self.rounds.len();
        let rules = [
            (evaluation.tampered, OutcomeStopReason::Tampering),
            (!evaluation.violations.is_empty(), OutcomeStopReason::ScopeViolation),
            (evaluation.passed, OutcomeStopReason::Success),
            (spec.max_cost_usd.is_some_and(|limit| self.cost_usd + round_cost >= limit), OutcomeStopReason::CostLimit),
            (rounds >= spec.max_iterations as usize, OutcomeStopReason::RoundLimit),
            (spec.escalate_after.is_some_and(|limit| rounds >= limit as usize), OutcomeStopReason::Escalation),
        ];
        rules.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// Replays the events of the outcome `name`. If merged git branches both used the name, the later start wins.
    fn replay_events(log: &ProjectLog, name: &str) -> Result<Option<Self>, ProjectError> {
        let mut state: Option<Self> = None;
        for entry in log.iter_by_subject::<OutcomeEvent>(&OutcomeEvent::format_subject(name)) {
            let ProjectLogEntry { id, timestamp, position, record: OutcomeEvent { name, kind }, .. } = entry?;
            match (kind, &mut state) {
                (OutcomeEventKind::Started { spec, baseline, .. }, _) => {
                    state = Some(Self {
                        name,
                        status: OutcomeStatus::Active,
                        termination: None,
                        started_at: timestamp,
                        spec,
                        cost_usd: Usd::ZERO,
                        rounds: Vec::new(),
                        audits: Vec::new(),
                        start_position: position,
                        baseline,
                    });
                }
                (kind, Some(outcome)) => outcome.apply_event(id, timestamp, kind),
                (_, None) => {}
            }
        }
        Ok(state)
    }

    fn apply_event(&mut self, id: String, timestamp: Timestamp, kind: OutcomeEventKind) {
        match kind {
            OutcomeEventKind::Started { .. } => {}
            OutcomeEventKind::RoundReserved { run_id, budget_usd, is_sandboxed } => {
                let number = self.rounds.len() + 1;
                let cost = AgentCost::default();
                self.rounds.push(OutcomeRound {
                    number,
                    id,
                    started_at: timestamp,
                    run_id,
                    budget_usd,
                    is_sandboxed,
                    agent_run: None,
                    cost,
                    evaluation: None,
                });
            }
            OutcomeEventKind::RoundFinished { round_id, agent_run, cost, evaluation, baseline, stop_reason } => {
                let Some(round) = self.rounds.iter_mut().find(|round| round.id == round_id) else { return };
                let detail = (!evaluation.violations.is_empty()).then(|| format_violations(&evaluation.violations));
                round.agent_run = agent_run;
                round.cost = cost;
                round.evaluation = Some(evaluation);
                self.cost_usd = self.cost_usd + cost.charged_usd;
                if baseline.is_some() {
                    self.baseline = baseline;
                }
                if let Some(reason) = stop_reason {
                    self.terminate(reason, detail);
                }
            }
            OutcomeEventKind::Stopped { reason } => self.terminate(OutcomeStopReason::Manual, Some(reason)),
            OutcomeEventKind::Audited { evaluation } => self.audits.push(evaluation),
        }
    }

    fn stop_if_superseded(&mut self, log: &ProjectLog) -> Result<(), ProjectError> {
        let start_position = self.start_position;
        let later_starts = iter_start_events(log)
            .take_while(|start| start.as_ref().map_or(true, |start| start.position > start_position));
        if let Some(OutcomeEvent { name, kind: OutcomeEventKind::Started { supersedes, .. } }) =
            later_starts.last().transpose()?.map(|next| next.record)
        {
            let reason = supersedes.map(|superseded| format!(", because {}", superseded.reason)).unwrap_or_default();
            self.terminate(OutcomeStopReason::Superseded, Some(format!("by {name}{reason}")));
        }
        Ok(())
    }

    /// Ends the outcome for `reason`, unless it has already ended.
    fn terminate(&mut self, reason: OutcomeStopReason, detail: Option<String>) {
        self.status = self.termination.get_or_insert(OutcomeTermination { reason, detail }).reason.to_status();
    }
}

/// Iterates over the `Started` records in `log`, newest first.
fn iter_start_events(log: &ProjectLog) -> impl Iterator<Item = Result<ProjectLogEntry<OutcomeEvent>, ProjectError>> {
    let is_start_event =
        |entry: &ProjectLogEntry<OutcomeEvent>| matches!(entry.record.kind, OutcomeEventKind::Started { .. });
    log.iter_records().rev().filter(move |entry| entry.as_ref().map_or(true, is_start_event))
}

impl OutcomeStopReason {
    pub(crate) fn to_status(self) -> OutcomeStatus {
        match self {
            Self::Success => OutcomeStatus::Succeeded,
            Self::CostLimit | Self::RoundLimit => OutcomeStatus::Failed,
            _ => OutcomeStatus::Stopped,
        }
    }
}

/// Formats a predicate that follows the outcome's name in a sentence.
impl fmt::Display for OutcomeTermination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self.reason {
            OutcomeStopReason::Tampering => "stopped: sentinel's records were tampered with, and have been restored",
            OutcomeStopReason::ScopeViolation => "stopped: it went out of scope",
            OutcomeStopReason::Success => "succeeded",
            OutcomeStopReason::CostLimit => "failed: its cost limit is used up",
            OutcomeStopReason::RoundLimit => "failed: its rounds are used up",
            OutcomeStopReason::Escalation => "stopped: it keeps failing, so it is escalated to a person",
            OutcomeStopReason::Manual => "stopped on request",
            OutcomeStopReason::Superseded => "stopped: it was superseded",
        })?;
        if let Some(detail) = &self.detail {
            write!(formatter, " ({})", escape_unprintable(detail))?;
        }
        Ok(())
    }
}
