//! The tools for plans, and for the evidence that completes their steps.

use std::num::NonZeroU32;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use sentinel_project::{
    Project, plan,
    plan::{Plan, PlanDraft, PlanKind, PlanSelector, PlanStatus, Slug, StepSpec, StepState},
    verify::{AttestedClaim, CheckRequest, mask_secrets},
};
use serde::Deserialize;
use serde_json::json;

use super::{
    McpTool, McpToolResult, build_check_report, build_result_json, ensure_command_allowed, require_argument,
    resolve_timeout,
};
use crate::McpBackend;

pub(crate) fn build_tools() -> Vec<McpTool> {
    vec![
        McpTool::new_read_only("plan", "Create a plan, add steps to it, or show its status.", handle_plan_call)
            .with_write_hint(),
        McpTool::new_read_only(
            "step",
            "Set the state of a plan step. `completed` is refused until its check has passed on the current files.",
            handle_step_call,
        )
        .with_write_hint(),
        McpTool::new_read_only(
            "verify",
            "Run a step's own check, or any command, and record it as evidence about the files as they are.",
            handle_verify_call,
        )
        .with_destructive_hint(),
        McpTool::new_read_only(
            "claim",
            "Record something that you believe but cannot check. It is never proof.",
            handle_claim_call,
        )
        .with_write_hint(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum PlanToolAction {
    Create,
    AddSteps,
    Show,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PlanToolParams {
    action: PlanToolAction,
    /// By default the active plan, or for a new one a name made from its goal.
    plan: Option<String>,
    /// For create.
    goal: Option<String>,
    #[serde(default)]
    #[schemars(schema_with = "steps_schema")]
    steps: Vec<StepSpec>,
}

pub(crate) fn steps_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "array", "items": { "type": "object", "required": ["title"], "properties": {
        "title": { "type": "string" },
        "success_criteria": { "type": "string" },
        "verify_command": { "type": "string", "description": "The shell command that proves it." },
        "depends_on": { "type": "array", "items": { "type": "integer" }, "description": "Steps count from 1." },
        "freeze_tests": { "type": "boolean" },
        "fail_first": { "type": "boolean" },
    } } })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StepToolParams {
    /// Steps count from 1.
    step: usize,
    #[schemars(with = "String", extend("enum" = ["pending", "in_progress", "completed", "failed", "skipped"]))]
    state: StepState,
    /// A summary of the outcome. Required for `completed` and `failed`.
    result: Option<String>,
    /// By default the active plan.
    plan: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct VerifyToolParams {
    /// The step whose check to run.
    step: Option<usize>,
    /// By default the active plan.
    plan: Option<String>,
    /// A shell command to run in the project root, instead of `step`.
    command: Option<String>,
    /// What the command is meant to show.
    claim: Option<String>,
    /// By default 300.
    timeout_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ClaimToolParams {
    claim: String,
    /// Why you believe it.
    evidence: String,
}

pub(crate) fn parse_slug(name: Option<String>) -> McpToolResult<Option<Slug>> {
    Ok(name.map(|name| name.parse()).transpose()?)
}

/// Checks the command of each of `steps` against the guards. `plan verify` later runs stored commands without a guard.
pub(crate) fn ensure_checks_allowed(backend: &dyn McpBackend, steps: &[StepSpec]) -> McpToolResult<()> {
    for command in steps.iter().filter_map(|step| step.verify_command.as_deref()) {
        ensure_command_allowed(backend, command)?;
    }
    Ok(())
}

fn load_plan_status(project: &Project, name: Option<&Slug>) -> McpToolResult<PlanStatus> {
    let log = project.read_log()?;
    Ok(PlanStatus::compute(project, &log, Plan::find(&log, PlanKind::Plan, name)?)?)
}

fn handle_plan_call(
    backend: &dyn McpBackend,
    PlanToolParams { action, plan, goal, steps }: PlanToolParams,
) -> McpToolResult {
    let project = &backend.open_project()?;
    let name = parse_slug(plan)?;
    ensure_checks_allowed(backend, &steps)?;
    let name = match action {
        PlanToolAction::Create => {
            let draft = PlanDraft { goal: require_argument(goal, "goal")?, name, steps, ..PlanDraft::default() };
            Some(plan::create_plan(project, &mut project.lock_log()?, draft)?.name)
        }
        PlanToolAction::AddSteps => {
            let steps = require_argument(Some(steps).filter(|steps| !steps.is_empty()), "steps")?;
            let (mut log, mut plan) =
                PlanSelector { project, kind: PlanKind::Plan, name: name.as_ref() }.load_for_update()?;
            plan::add_steps(project, &mut log, &mut plan, steps)?;
            Some(plan.name)
        }
        PlanToolAction::Show => name,
    };
    Ok(build_result_json(true, load_plan_status(project, name.as_ref())?))
}

fn handle_step_call(
    backend: &dyn McpBackend,
    StepToolParams { step, state, result, plan }: StepToolParams,
) -> McpToolResult {
    let project = &backend.open_project()?;
    let name = parse_slug(plan)?;
    let selector = PlanSelector { project, kind: PlanKind::Plan, name: name.as_ref() };
    let plan = plan::set_step_state(selector, step, state, result.as_deref(), None)?;
    let next_step_id = plan.find_next_step().map(|step| step.id);
    let step = plan.get_step(step)?;
    let progress = plan.compute_progress();
    Ok(json!({ "ok": true, "name": plan.name, "step": step, "progress": progress, "next": next_step_id }))
}

fn handle_verify_call(backend: &dyn McpBackend, params: VerifyToolParams) -> McpToolResult {
    let project = &backend.open_project()?;
    let timeout = resolve_timeout(params.timeout_seconds);
    match (params.step, params.command.as_deref().filter(|command| !command.trim().is_empty())) {
        (None, Some(command)) => {
            ensure_command_allowed(backend, command)?;
            let request = CheckRequest { command, claim: params.claim.as_deref(), timeout, owner: None };
            let (entry, _output) = request.run_with_launcher(&backend.create_sandbox_launcher()?, project)?;
            Ok(build_check_report(entry))
        }
        (Some(id), None) => {
            // Select the plan by name from here on, so that the check that runs is the one that the guards allowed.
            let plan = Plan::find(&project.read_log()?, PlanKind::Plan, parse_slug(params.plan)?.as_ref())?;
            ensure_checks_allowed(backend, std::slice::from_ref(&plan.get_step(id)?.spec))?;
            let (name, entry) = plan::verify_step(
                PlanSelector { project, kind: PlanKind::Plan, name: Some(&plan.name) },
                id,
                timeout,
                &backend.create_sandbox_launcher()?,
            )?;
            let mut report = build_check_report(entry);
            report["step"] =
                json!(load_plan_status(project, Some(&name))?.steps.iter().find(|status| status.step.id == id));
            Ok(report)
        }
        _ => Err("Give either `step` or `command`.".into()),
    }
}

fn handle_claim_call(backend: &dyn McpBackend, ClaimToolParams { claim, evidence }: ClaimToolParams) -> McpToolResult {
    if claim.trim().is_empty() || evidence.trim().is_empty() {
        return Err("A claim and its evidence cannot be empty.".into());
    }
    let record = AttestedClaim { claim: mask_secrets(&claim), evidence: mask_secrets(&evidence) };
    let entry = backend.open_project()?.lock_log()?.append(record)?;
    Ok(build_result_json(true, entry))
}
