//! Endpoints for the project's plans and campaigns, with the evidence for each step. They never run a check.

use axum::{Json, extract::State};
use sentinel_agent::overview::ProjectOverview;
use sentinel_project::{
    Project, ProjectLog,
    plan::{Plan, PlanKind, PlanStatus, Slug, StepStatus},
    verify::{CheckRun, hash_command},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AdminStateExtractor, ApiResult, MAX_ROW_LIMIT, PathParamsResult, QueryParamsResult, validate_row_limit};
use crate::{AdminState, error::AdminApiError};

impl AdminState {
    pub(super) fn require_project(&self) -> Result<&Project, AdminApiError> {
        self.project.as_ref().ok_or_else(|| AdminApiError::not_found("there is no project; name one with --project"))
    }
}

pub(crate) async fn list_plans(State(admin): AdminStateExtractor) -> ApiResult {
    let response = admin.run_blocking_read(|admin, _| {
        let project = admin.require_project()?;
        let log = project.read_log()?;
        let mut plans = [Plan::load_all(&log, PlanKind::Plan)?, Plan::load_all(&log, PlanKind::Campaign)?].concat();
        plans.sort_by_key(|plan| std::cmp::Reverse((plan.active, plan.created_at)));
        let plans = plans
            .iter()
            .take(MAX_ROW_LIMIT as usize)
            .map(|plan| json!({ "plan": plan, "progress": plan.compute_progress() }));
        let ProjectOverview { log_corruption, items, next_action, counts, .. } =
            ProjectOverview::build(project, &log).map_err(AdminApiError::internal)?;
        Ok(json!({
            "project": project.root.to_string_lossy(),
            "damage": log_corruption,
            "next": next_action,
            "counts": counts,
            "items": items,
            "plans": plans.collect::<Value>(),
        }))
    });
    response.await.map(Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StepPaginationParams {
    /// The number of steps to skip.
    #[serde(default)]
    after: usize,
    limit: Option<u32>,
}

pub(crate) async fn get_plan(
    State(admin): AdminStateExtractor,
    path: PathParamsResult<(PlanKind, String)>,
    pagination: QueryParamsResult<StepPaginationParams>,
) -> ApiResult {
    let (kind, name) = path?.0;
    let StepPaginationParams { after, limit } = pagination?.0;
    let name = name.parse::<Slug>().map_err(AdminApiError::bad_request)?;
    let limit = validate_row_limit(limit)? as usize;

    let response = admin.run_blocking_read(move |admin, _| {
        let project = admin.require_project()?;
        let log = project.read_log()?;
        let PlanStatus { plan, progress, steps, .. } =
            PlanStatus::compute(project, &log, Plan::find(&log, kind, Some(&name))?)?;
        let step_details = steps.iter().skip(after).take(limit).map(|step| build_step_details(&log, step));
        let next = Some(after.saturating_add(limit)).filter(|next| *next < steps.len());
        Ok(json!({ "plan": plan, "progress": progress, "steps": step_details.collect::<Result<Value, _>>()?, "next": next }))
    });
    response.await.map(Json)
}

/// Returns a step's `status` with the latest run of its check, and the reason that the run failed if it did.
fn build_step_details(log: &ProjectLog, status: &StepStatus) -> Result<Value, AdminApiError> {
    let step = &status.step;
    let command = step.completion.as_ref().map(|completion| &completion.command).or(step.spec.verify_command.as_ref());
    let run =
        command.and_then(|command| log.iter_by_subject::<CheckRun>(&hash_command(command)).next_back()).transpose()?;
    let failure_reason = run.as_ref().and_then(|run| run.record.failure_reason()).map(|reason| reason.to_string());
    Ok(json!({ "step": status, "run": run, "flaw": failure_reason }))
}
