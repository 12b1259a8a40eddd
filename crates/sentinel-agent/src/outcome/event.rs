//! The log records of an outcome.

use sentinel_core::money::Usd;
use sentinel_project::{ProjectRecord, plan::Slug};
use serde::{Deserialize, Serialize};

use super::{OutcomeEvaluation, OutcomeStopReason, scope::EditScope};
use crate::runner::{AgentCost, AgentRunResult};

/// The goal, check and limits of an outcome.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutcomeSpec {
    /// What the agent should achieve.
    pub goal: String,
    /// A description of success, recorded as the claim of each check.
    #[serde(rename = "success")]
    pub success_criteria: String,
    /// The shell command that must pass.
    #[serde(rename = "verify")]
    pub verify_command: String,
    /// The shell command that starts the agent, or `None` if the user does the work.
    #[serde(rename = "agent")]
    pub agent_command: Option<String>,
    /// The maximum number of rounds.
    pub max_iterations: u32,
    /// The spending limit over all rounds.
    pub max_cost_usd: Option<Usd>,
    /// The number of failed rounds after which the loop stops for a person to take over.
    pub escalate_after: Option<u32>,
    /// A shell command that prints a score.
    #[serde(rename = "metric")]
    pub metric_command: Option<String>,
    /// The lowest score that passes.
    pub metric_floor: Option<f64>,
    /// The paths that the agent may change.
    #[serde(flatten)]
    pub scope: EditScope,
}

/// A log record about an outcome.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutcomeEvent {
    /// The outcome.
    pub name: Slug,
    /// What happened.
    #[serde(flatten)]
    pub kind: OutcomeEventKind,
}

/// The lifecycle events of an outcome.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "few are in memory at once")]
pub enum OutcomeEventKind {
    /// The outcome was created.
    Started {
        /// Its goal, check and limits.
        #[serde(rename = "terms")]
        spec: OutcomeSpec,
        /// The name of the stored baseline against which scope is checked.
        baseline: Option<String>,
        /// The active outcome that it replaced.
        supersedes: Option<SupersededOutcome>,
    },
    /// A round is about to start. It counts against the limit from here on, even if it is interrupted.
    #[serde(rename = "reserved")]
    RoundReserved {
        /// The ID of the agent's run in the ledger.
        #[serde(rename = "run")]
        run_id: Option<String>,
        /// The budget that remained for the round.
        budget_usd: Option<Usd>,
        /// Whether the agent runs in a sandbox.
        #[serde(rename = "confined")]
        is_sandboxed: bool,
    },
    /// A round was evaluated.
    #[serde(rename = "finished")]
    RoundFinished {
        /// The ID of the round's `RoundReserved` record.
        #[serde(rename = "round")]
        round_id: String,
        /// The agent's result, if it ran.
        #[serde(rename = "work")]
        agent_run: Option<AgentRunResult>,
        /// The cost of the round.
        cost: AgentCost,
        /// The result of the scope check, the check and the metric.
        #[serde(rename = "trial")]
        evaluation: OutcomeEvaluation,
        /// The name of the updated scope baseline.
        baseline: Option<String>,
        /// The reason why this round ended the outcome, if it did.
        #[serde(rename = "verdict")]
        stop_reason: Option<OutcomeStopReason>,
    },
    /// The outcome was stopped on request.
    Stopped {
        /// The explanation that was given.
        reason: String,
    },
    /// An outcome that had ended was evaluated again.
    Audited {
        /// The result of the audit.
        #[serde(rename = "trial")]
        evaluation: OutcomeEvaluation,
    },
}

/// An outcome that a newer one replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SupersededOutcome {
    /// The replaced outcome.
    pub name: Slug,
    /// The explanation given with `--supersede`.
    pub reason: String,
}

impl ProjectRecord for OutcomeEvent {
    const KIND: &'static str = "outcome";

    fn subject(&self) -> String {
        Self::format_subject(&self.name)
    }
}
