//! The decision map tool. It cannot resolve a ticket that needs a person's confirmation.
//!
//! A *ticket* is an open question, and a *fog* item is a question that is still too vague to be a ticket. A *grilling*
//! ticket is answered by interviewing the user.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use sentinel_project::{
    Project,
    plan::StepSpec,
    records::{
        confirmation::UserConfirmation,
        find_aggregate, map,
        map::{DecisionMap, NewTicketArgs, TicketResolutionArgs, TicketType},
    },
};
use serde::Deserialize;

use super::{
    McpTool, McpToolResult, build_check_report, build_result_json, ensure_command_allowed,
    plans::{ensure_checks_allowed, parse_slug, steps_schema},
    require_argument, resolve_timeout,
};
use crate::{BackendError, McpBackend};

pub(crate) fn build_tools() -> Vec<McpTool> {
    let description = "Work through the decisions that stand between an idea and a plan. Claim a ticket, verify it if it has a \
                 check, and resolve it. Grilling and prototype tickets are the owner's to resolve.";
    vec![McpTool::new_read_only("map", description, handle_map_call).with_destructive_hint()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MapToolAction {
    Create,
    Show,
    Fog,
    ScopeOut,
    Ticket,
    Claim,
    Release,
    Verify,
    Resolve,
    Promote,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MapToolParams {
    action: MapToolAction,
    /// By default the newest map.
    map: Option<String>,
    /// The destination for create, the note for fog and scope_out, the title for ticket, or the answer for resolve.
    text: Option<String>,
    /// Such as T1, for claim, release, verify and resolve.
    ticket: Option<String>,
    /// For ticket: research, task, grilling or prototype.
    #[serde(rename = "type")]
    #[schemars(with = "Option<String>")]
    kind: Option<TicketType>,
    /// For ticket: those that must be resolved first.
    #[serde(default)]
    blocked_by: Vec<String>,
    /// For ticket: a check that must pass before it is resolved.
    verify_command: Option<String>,
    /// For ticket and scope_out: the fog that it replaces, such as F1.
    from_fog: Option<String>,
    /// For scope_out.
    reason: Option<String>,
    /// For verify; by default 300.
    timeout_seconds: Option<NonZeroU32>,
    /// For promote: the new plan's name.
    plan: Option<String>,
    #[serde(default)]
    #[schemars(schema_with = "steps_schema")]
    steps: Vec<StepSpec>,
}

/// Refuses every confirmation, since no person is present.
struct NonInteractivePrompt;

impl UserConfirmation for NonInteractivePrompt {
    fn confirm(&self, _: &str) -> Result<(), BackendError> {
        Err("a tool cannot confirm on behalf of a person".into())
    }
}

fn handle_map_call(backend: &dyn McpBackend, params: MapToolParams) -> McpToolResult {
    let project = &backend.open_project()?;
    let name = params.map.as_deref();
    let require_text = || require_argument(params.text.clone(), "text");
    let require_ticket = || require_argument(params.ticket.as_deref(), "ticket");
    let map: DecisionMap = match params.action {
        MapToolAction::Create => map::create_map(project, name, &require_text()?, &[], &[])?,
        MapToolAction::Show => find_aggregate(&project.read_log()?, name)?,
        MapToolAction::Fog => map::add_fog(project, name, require_text()?)?,
        MapToolAction::ScopeOut => {
            let note = require_text()?;
            let reason = require_argument(params.reason, "reason")?;
            map::add_exclusion(project, name, &note, &reason, params.from_fog.as_deref())?
        }
        MapToolAction::Ticket => map::add_ticket(project, name, &build_new_ticket(backend, &params)?)?,
        MapToolAction::Claim => map::claim_ticket(project, name, require_ticket()?, "agent")?,
        MapToolAction::Release => map::release_ticket(project, name, require_ticket()?)?,
        MapToolAction::Verify => return verify_ticket(backend, project, &params),
        MapToolAction::Resolve => {
            let resolution = TicketResolutionArgs {
                answer: require_text()?,
                gist: None,
                human_input: None,
                out_of_scope: false,
                fog: Vec::new(),
                scope_out: Vec::new(),
            };
            map::resolve_ticket(project, name, require_ticket()?, &resolution, &NonInteractivePrompt)?
        }
        MapToolAction::Promote => {
            ensure_checks_allowed(backend, &params.steps)?;
            let plan = map::promote_map(project, name, parse_slug(params.plan)?, params.steps)?;
            return Ok(build_result_json(true, plan));
        }
    };
    Ok(build_result_json(true, map))
}

/// Builds the ticket that `params` describes. Fails unless the guards allow its check.
fn build_new_ticket(backend: &dyn McpBackend, params: &MapToolParams) -> McpToolResult<NewTicketArgs> {
    if let Some(command) = &params.verify_command {
        ensure_command_allowed(backend, command)?;
    }
    Ok(NewTicketArgs {
        title: require_argument(params.text.clone(), "text")?,
        kind: require_argument(params.kind, "type")?,
        question: None,
        blocked_by: params.blocked_by.clone(),
        verify: params.verify_command.clone(),
        from_fog: params.from_fog.clone(),
        mode: None,
    })
}

/// Runs the check of the ticket that `params` names, if the guards allow it, and returns the check's report.
fn verify_ticket(backend: &dyn McpBackend, project: &Project, params: &MapToolParams) -> McpToolResult {
    let map: DecisionMap = find_aggregate(&project.read_log()?, params.map.as_deref())?;
    let ticket_id = require_argument(params.ticket.as_deref(), "ticket")?;
    if let Some(command) = &map.get_ticket(ticket_id)?.spec.verify_command {
        ensure_command_allowed(backend, command)?;
    }
    let timeout = resolve_timeout(params.timeout_seconds);
    let launcher = backend.create_sandbox_launcher()?;
    Ok(build_check_report(map::verify_ticket(project, Some(&map.name), ticket_id, timeout, &launcher)?))
}
