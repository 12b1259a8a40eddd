//! Evaluates a `PreToolUse` hook event against the guard rules.

use std::{env, path::PathBuf};

use anyhow::{Context as _, Result, anyhow};
use sentinel_core::refusal::PolicyDecision;
use sentinel_guard::{GuardVerdict, tool_call};
use sentinel_project::Project;
use sentinel_util::text::escape_unprintable;
use serde_json::{Value, json};

use crate::cli::{context::CommandContext, error::format_error, output::print_stderr};

/// Returns whether `event` should be handled by [`build_response`].
pub(crate) fn is_tool_event(event: &Value) -> bool {
    event["hook_event_name"].as_str().map_or(event.get("tool_name").is_some(), |name| name == tool_call::HOOK_EVENT)
}

/// Returns the hook's response, which denies a call that cannot be evaluated.
///
/// An allowed call gets no response, because an explicit `allow` would skip the user's own permission prompt.
pub(super) fn build_response(context: &CommandContext, event: &Value) -> Option<Value> {
    let GuardVerdict { decision, code, message, unenforced_decision } = match evaluate_tool_call(context, event) {
        Ok(verdict) => verdict?,
        Err(error) => {
            let reason = format!(
                "this call cannot be evaluated, so tell the owner: {}",
                escape_unprintable(&format_error(error))
            );
            return Some(build_decision("deny", &reason));
        }
    };
    match decision {
        PolicyDecision::Block => Some(build_decision(
            "deny",
            &format!("{message} Do not try another way to do it; tell the owner. ({code})"),
        )),
        PolicyDecision::ApprovalRequired => Some(build_decision("ask", &format!("{message} ({code})"))),
        PolicyDecision::Allow => {
            if unenforced_decision.is_some() {
                print_stderr(&format!("sentinel: {message} ({code})"));
            }
            None
        }
    }
}

fn build_decision(decision: &str, reason: &str) -> Value {
    json!({ "hookSpecificOutput": {
        "hookEventName": tool_call::HOOK_EVENT,
        "permissionDecision": decision,
        "permissionDecisionReason": format!("sentinel: {reason}"),
    }})
}

/// Returns `None` for a tool to which no guard rule applies.
fn evaluate_tool_call(context: &CommandContext, event: &Value) -> Result<Option<GuardVerdict>> {
    let tool_name = event["tool_name"].as_str().context("the hook's input has no tool_name")?;
    let Some(intent) = tool_call::parse_tool_intent(tool_name, &event["tool_input"]).map_err(|error| anyhow!(error))?
    else {
        return Ok(None);
    };
    let working_directory = event["cwd"].as_str().map_or_else(env::current_dir, std::path::absolute)?;
    // The project is the one in which the agent started, so that changing directory grants access to no other.
    let start_directory = env::var_os("CLAUDE_PROJECT_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
    let project = match context.project {
        Some(_) => context.open_project()?,
        None => Project::find_enclosing(start_directory.as_ref().unwrap_or(&working_directory)),
    };
    context.check_intent_at(&project.root, &working_directory, &intent).map(Some)
}
