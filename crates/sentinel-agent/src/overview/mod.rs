//! Summarizes the state of a project's work for a reader who does not read the code. This module only reports.
//!
//! Text from the log is passed on unescaped, so the caller must escape it before printing.

pub mod activity;
mod assessment;
pub mod prompt;
pub mod totals;
pub mod warnings;

use sentinel_project::{
    Project, ProjectLog, ProjectLogEntry,
    plan::{Plan, PlanKind, PlanProgress, PlanStatus, PlanStep, StepState},
    records::{Result, map, map::DecisionMap},
    verify::{AttestedClaim, CheckRun},
};
use serde::Serialize;

use self::assessment::EvidenceAssessor;
pub use self::assessment::{EvidenceStatus, OverviewItem};
use crate::{fanout::FanoutState, outcome::OutcomeState};

/// The active work in a project, and how well the evidence supports it.
#[derive(Serialize)]
pub struct ProjectOverview {
    /// The reason why the log cannot be trusted, if it is corrupt.
    #[serde(rename = "damage")]
    pub log_corruption: Option<String>,
    /// The active plan.
    pub plan: Option<PlanStatus>,
    /// The active campaign.
    pub campaign: Option<CampaignSummary>,
    /// The latest outcome.
    pub outcome: Option<OutcomeState>,
    /// The latest fanout, if it has unmerged work.
    pub fanout: Option<FanoutState>,
    /// The latest decision map, if it has an open question.
    pub map: Option<DecisionMap>,
    /// Each piece of finished or ongoing work, with the status of its evidence.
    pub items: Vec<OverviewItem>,
    /// The suggested next action.
    #[serde(rename = "next")]
    pub next_action: String,
    /// The totals of items and records.
    pub counts: OverviewCounts,
    /// The most recent check run.
    #[serde(skip)]
    pub last_check: Option<ProjectLogEntry<CheckRun>>,
    /// The digest of the workspace, if it had to be computed.
    #[serde(skip)]
    tree_digest: Option<String>,
}

/// A campaign with its progress. It may have thousands of tasks, so they are counted and not assessed.
#[derive(Serialize)]
pub struct CampaignSummary {
    /// The campaign.
    #[serde(flatten)]
    pub plan: Plan,
    /// Its task counts.
    pub progress: PlanProgress,
}

/// The totals in a [`ProjectOverview`].
#[derive(Serialize)]
pub struct OverviewCounts {
    /// The number of verified items.
    #[serde(rename = "proven")]
    pub verified: usize,
    /// The number of items whose evidence is stale.
    pub stale: usize,
    /// The number of unverified items.
    #[serde(rename = "unproven")]
    pub unverified: usize,
    /// The number of check runs in the log.
    pub checks: usize,
    /// The number of unchecked claims in the log.
    pub claims: usize,
    /// The number of records in the log.
    pub records: usize,
}

impl ProjectOverview {
    /// Builds the overview of `project` from `log`. It takes at most one workspace snapshot, and reads only the records
    /// of active work and the last run of each check.
    pub fn build(project: &Project, log: &ProjectLog) -> Result<Self> {
        let plan = sentinel_project::plan::get_active_plan_status(project, log)?;
        let campaign = Plan::active(log, PlanKind::Campaign)?
            .map(|plan| CampaignSummary { progress: plan.compute_progress(), plan });
        let fanout = FanoutState::iter_all(log).next().transpose()?;
        let fanout = fanout.filter(|fanout| !fanout.is_cleaned && fanout.unmerged_tasks().next().is_some());
        let outcome = OutcomeState::find_latest(log)?;
        let last_check = log.iter_records::<CheckRun>().next_back().transpose()?;

        let mut assessor = EvidenceAssessor::new(project, log, plan.as_ref().and_then(|plan| plan.tree_digest.clone()));
        let mut items = plan.as_ref().map_or(Ok(Vec::new()), |plan| assessor.assess_steps(plan))?;
        items.extend(outcome.as_ref().map(|outcome| assessor.assess_outcome(outcome)).transpose()?);
        items.extend(last_check.as_ref().map(|entry| assessor.assess_last_check(entry)).transpose()?);
        let count_items = |verdict| items.iter().filter(|item| item.verdict == verdict).count();
        let counts = OverviewCounts {
            verified: count_items(EvidenceStatus::Verified),
            stale: count_items(EvidenceStatus::Stale),
            unverified: count_items(EvidenceStatus::Unverified),
            checks: log.count_records::<CheckRun>(),
            claims: log.count_records::<AttestedClaim>(),
            records: log.next_position(),
        };

        let log_corruption = log.ensure_intact().err().map(|log_corruption| log_corruption.to_string());
        let map = map::find_active_map(log)?;
        let tree_digest = assessor.tree_digest;
        let overview = Self {
            log_corruption,
            plan,
            campaign,
            outcome,
            fanout,
            map,
            items,
            next_action: String::new(),
            counts,
            last_check,
            tree_digest,
        };
        Ok(Self { next_action: overview.suggest_next_action(), ..overview })
    }

    /// Returns one line for each active plan, campaign, outcome, map and fanout.
    pub fn format_summary_lines(&self) -> Vec<String> {
        let plans = self.plan.iter().map(|plan| (&plan.plan, plan.progress));
        let plans = plans.chain(self.campaign.iter().map(|campaign| (&campaign.plan, campaign.progress)));
        let plans = plans.map(|(Plan { kind, name, goal, .. }, PlanProgress { completed, total, .. })| {
            format!(
                "The {} {name} has {completed} of {total} {}{} completed. Its goal: {goal}",
                kind.name(),
                kind.item_name(),
                if total == 1 { "" } else { "s" }
            )
        });

        let map = self.map.iter().map(|map| {
            format!(
                "The map {} still has to resolve {}. Its goal: {}",
                map.name,
                map.list_open_ids().join(", "),
                map.destination
            )
        });

        let fanout = self.fanout.iter().map(|fanout| {
            let unmerged_count = fanout.unmerged_tasks().count();
            let task_count = fanout.tasks.len();
            format!("The fanout {} has {unmerged_count} of {task_count} tasks unmerged, and so unproven.", fanout.name)
        });
        plans.chain(self.outcome.iter().map(OutcomeState::format_summary)).chain(map).chain(fanout).collect()
    }

    /// Suggests an action for the first of these that has one: plan, outcome, campaign, fanout, map.
    fn suggest_next_action(&self) -> String {
        if self.log_corruption.is_some() {
            return "Restore the log from git, or accept the loss with `sentinel verify log --reseal`.".into();
        }
        if let Some(action) = self.plan.as_ref().and_then(suggest_step_action) {
            return action;
        }
        if let Some(outcome) = &self.outcome
            && outcome.termination.is_none()
        {
            let command = if outcome.spec.agent_command.is_some() { "run" } else { "check" };
            return format!("Continue the outcome {}: `sentinel outcome {command}`.", outcome.name);
        }
        if let Some(campaign) = &self.campaign
            && let Some(task) = campaign.plan.find_next_step()
        {
            return format_step_instruction(&campaign.plan, task);
        }
        if let Some(fanout) = &self.fanout {
            return format!("Merge the work with `sentinel fanout merge {}`.", fanout.name);
        }
        if self.map.is_some() {
            return "Resolve the map's open questions; `sentinel map show` lists them.".into();
        }
        self.suggest_idle_action()
    }

    /// Suggests an action for a project in which no work is ready to continue.
    fn suggest_idle_action(&self) -> String {
        let Some(PlanStatus { plan, progress, steps, .. }) = &self.plan else {
            return "Nothing is in progress. `sentinel plan create GOAL` makes a plan.".into();
        };
        let blocked_step = steps
            .iter()
            .map(|step| &step.step)
            .find(|step| matches!(step.state, StepState::Failed | StepState::Skipped));
        let has_unverified_step =
            self.items.iter().any(|item| item.step_id.is_some() && item.verdict != EvidenceStatus::Verified);
        match blocked_step {
            Some(step) => {
                format!("Decide how to handle {}, which is marked {}.", plan.format_step_label(step), step.state)
            }
            None if progress.total == 0 => {
                "Give the plan a step with `sentinel plan add-step TITLE --verify CMD`.".into()
            }
            None if has_unverified_step => {
                "Verify all steps on the current files with `sentinel plan verify --all`.".into()
            }
            None => "The plan is done and proven. `sentinel plan archive` archives it.".into(),
        }
    }
}

/// Suggests what to do about the next step in `status`, or returns `None` if no step is ready.
fn suggest_step_action(status: &PlanStatus) -> Option<String> {
    let next = status.steps.iter().find(|candidate| Some(candidate.step.id) == status.next_step_id)?;
    let plan = &status.plan;
    if !next.is_verified {
        return Some(format_step_instruction(plan, &next.step));
    }
    let command = plan.format_transition_command(&next.step, "completed");
    Some(format!("Complete {} with `{command} RESULT`.", plan.format_step_label(&next.step)))
}

fn format_step_instruction(plan: &Plan, step: &PlanStep) -> String {
    let start_hint = (step.state == StepState::Pending)
        .then(|| format!(" (start it with `{}`)", plan.format_transition_command(step, "in_progress")));
    format!(
        "Work on {}{}, and check it with `{}`.",
        plan.format_step_label(step),
        start_hint.unwrap_or_default(),
        plan.format_verify_command(step)
    )
}
