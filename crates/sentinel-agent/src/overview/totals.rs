//! Counts everything in a project's log. Unlike an overview, this reads every record.

use sentinel_core::money::Usd;
use sentinel_project::{
    ProjectLog, memory,
    plan::{Plan, PlanKind},
    records,
    records::{RecordError, design::DesignDocument, map::DecisionMap, research::ResearchDocument, review::CodeReview},
    verify::{AttestedClaim, CheckRun, evidence::CheckFailureReason},
};
use serde::Serialize;

use crate::{
    fanout::FanoutState,
    outcome::{OutcomeError, OutcomeState, OutcomeStatus},
};

/// The totals over a project's whole history.
#[derive(Default, Serialize)]
pub struct ProjectTotals {
    /// Check runs.
    pub checks: CheckTotals,
    /// The number of unchecked claims.
    pub claims: usize,
    /// Plans and their steps.
    pub plans: PlanTotals,
    /// Campaigns and their tasks.
    pub campaigns: PlanTotals,
    /// Outcomes by status.
    pub outcomes: OutcomeTotals,
    /// Fanouts and their tasks.
    pub fanouts: FanoutTotals,
    /// The sum charged for outcomes and fanouts.
    pub cost_usd: Usd,
    /// The number of decision maps.
    pub maps: usize,
    /// The number of code reviews.
    pub reviews: usize,
    /// The number of design documents.
    pub designs: usize,
    /// The number of research documents.
    pub research: usize,
    /// The number of stored facts.
    pub memories: usize,
    /// The number of lessons.
    pub lessons: usize,
    /// The number of log records.
    pub records: usize,
    /// The reason why the log cannot be trusted, if it is corrupt.
    #[serde(rename = "damage")]
    pub log_corruption: Option<String>,
}

/// Counts of check runs.
#[derive(Default, Serialize)]
pub struct CheckTotals {
    /// All runs.
    pub total: usize,
    /// Runs that are valid evidence.
    pub passed: usize,
    /// Runs that failed, timed out or exceeded the output limit.
    pub failed: usize,
    /// Runs that exited with 0 but proved nothing.
    #[serde(rename = "empty")]
    pub inconclusive: usize,
}

/// Counts of plans or campaigns.
#[derive(Default, Serialize)]
pub struct PlanTotals {
    /// All plans.
    pub total: usize,
    /// Finished plans.
    pub done: usize,
    /// The steps of all plans.
    pub steps: usize,
    /// Completed steps.
    pub completed: usize,
}

/// Counts of outcomes.
#[derive(Default, Serialize)]
pub struct OutcomeTotals {
    /// All outcomes.
    pub total: usize,
    /// Outcomes that have not ended.
    pub active: usize,
    /// Outcomes in which a round passed.
    pub succeeded: usize,
    /// Outcomes that reached their cost or round limit.
    pub failed: usize,
    /// Outcomes that ended for any other reason.
    pub stopped: usize,
}

/// Counts of fanouts.
#[derive(Default, Serialize)]
pub struct FanoutTotals {
    /// All fanouts.
    pub total: usize,
    /// The tasks of all fanouts.
    pub tasks: usize,
    /// Merged tasks.
    pub merged: usize,
}

impl ProjectTotals {
    /// Computes the totals of `log`.
    pub fn from_log(log: &ProjectLog) -> Result<Self, OutcomeError> {
        let memory_contents = memory::read_memory(log).map_err(RecordError::from)?;
        let mut totals = Self {
            claims: log.count_records::<AttestedClaim>(),
            plans: sum_plan_progress(&Plan::load_all(log, PlanKind::Plan)?),
            campaigns: sum_plan_progress(&Plan::load_all(log, PlanKind::Campaign)?),
            maps: records::iter_aggregates::<DecisionMap>(log).count(),
            reviews: records::iter_aggregates::<CodeReview>(log).count(),
            designs: records::iter_aggregates::<DesignDocument>(log).count(),
            research: records::iter_aggregates::<ResearchDocument>(log).count(),
            memories: memory_contents.facts.len(),
            lessons: memory_contents.lessons.len(),
            records: log.next_position(),
            log_corruption: log.ensure_intact().err().map(|corruption| corruption.to_string()),
            ..Self::default()
        };

        let Self { checks, outcomes, fanouts, cost_usd, .. } = &mut totals;
        for entry in log.iter_records::<CheckRun>() {
            checks.total += 1;
            match entry?.record.failure_reason() {
                None => checks.passed += 1,
                Some(
                    CheckFailureReason::Failed(_)
                    | CheckFailureReason::TimedOut
                    | CheckFailureReason::OutputLimitExceeded,
                ) => checks.failed += 1,
                Some(_) => checks.inconclusive += 1,
            }
        }

        for outcome in OutcomeState::load_all(log)? {
            outcomes.total += 1;
            *cost_usd = *cost_usd + outcome.cost_usd;
            match outcome.status {
                OutcomeStatus::Active => outcomes.active += 1,
                OutcomeStatus::Succeeded => outcomes.succeeded += 1,
                OutcomeStatus::Failed => outcomes.failed += 1,
                OutcomeStatus::Stopped => outcomes.stopped += 1,
            }
        }

        for fanout in FanoutState::iter_all(log) {
            let fanout = fanout?;
            fanouts.total += 1;
            *cost_usd = *cost_usd + fanout.total_cost_usd();
            fanouts.tasks += fanout.tasks.len();
            fanouts.merged += fanout.tasks.iter().filter(|task| task.is_merged).count();
        }
        Ok(totals)
    }
}

fn sum_plan_progress(plans: &[Plan]) -> PlanTotals {
    plans.iter().map(Plan::compute_progress).fold(PlanTotals::default(), |sum, progress| PlanTotals {
        total: sum.total + 1,
        done: sum.done + usize::from(progress.done),
        steps: sum.steps + progress.total,
        completed: sum.completed + progress.completed,
    })
}
