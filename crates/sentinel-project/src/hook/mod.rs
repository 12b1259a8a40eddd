//! Integration with coding agents: the hooks that Claude Code calls, and the rules and skills that an agent reads.

mod file_edit;
pub mod guidance;
mod json_edit;
pub mod settings;
mod stop;

use std::{
    env,
    path::{Path, PathBuf},
};

use sentinel_config::ConfigError;
use sentinel_guard::tool_call;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::file_edit::{HookEditEffect, HookFileEdit};
use crate::{Project, ProjectError, swd, swd::SwdError};

/// The installed hook events, each with its tool matcher. `sentinel_guard` handles the second event.
const HOOK_EVENTS: [(&str, Option<&str>); 2] =
    [("Stop", None), (tool_call::HOOK_EVENT, Some(tool_call::HOOK_TOOL_MATCHER))];

/// An error from handling or installing a hook.
#[derive(Debug, thiserror::Error)]
pub enum HookError {
    /// Standard input is not a valid hook event.
    #[error("standard input is not the JSON of a hook: {0}")]
    InvalidInput(serde_json::Error),
    /// A user's file has unexpected content and was not modified.
    #[error("{} was left as it is: {reason}", path.display())]
    InvalidFile {
        /// The path relative to the project root.
        path: PathBuf,
        /// What is wrong with the content.
        reason: InvalidFileError,
    },
    /// A file could not be read or written.
    #[error(transparent)]
    File(#[from] ConfigError),
    /// The project could not be opened.
    #[error(transparent)]
    Project(#[from] ProjectError),
    /// An interrupted edit batch could not be recovered.
    #[error(transparent)]
    Swd(#[from] SwdError),
}

/// Why a settings file or a rule file cannot be edited.
#[derive(Debug, thiserror::Error)]
pub enum InvalidFileError {
    /// The settings are not valid JSON.
    #[error("it is not JSON: {0}")]
    Syntax(serde_json::Error),
    /// The insertion point was not found in the JSON text.
    #[error("it is not JSON")]
    MemberNotFound,
    /// The top-level value is not an object.
    #[error("it is not a JSON object")]
    NotAnObject,
    /// The `hooks` member is not an object.
    #[error("`hooks` is not an object")]
    HooksNotAnObject,
    /// The entry for this event is not an array.
    #[error("`hooks.{0}` is not a list")]
    EventNotAnArray(&'static str),
    /// Removing the hook did not shorten the text.
    #[error("sentinel's hook is formatted in a way that cannot be removed automatically")]
    HookNotRemovable,
    /// The markers around the rules block are unpaired, repeated or out of order.
    #[error("it must have one {begin} and then one {end}, or neither")]
    UnbalancedMarkers {
        /// The opening marker.
        begin: &'static str,
        /// The closing marker.
        end: &'static str,
    },
}

/// The fields of a hook event that sentinel uses. Unknown fields are ignored, because Claude Code keeps adding them.
#[derive(Deserialize)]
struct HookInput {
    hook_event_name: Option<String>,
    cwd: Option<PathBuf>,
    /// Whether a `Stop` hook has already blocked the agent from ending this turn.
    stop_hook_active: Option<bool>,
}

/// Handles the hook event in `input`, and returns the JSON to print, or `None` to let the agent continue.
///
/// `explicit_root` overrides project discovery. `protected_paths` are sentinel's home directory and policy file.
pub fn handle_hook_event(
    input: &str,
    explicit_root: Option<&Path>,
    protected_paths: &[&Path],
) -> Result<Option<Value>, HookError> {
    let input: HookInput = serde_json::from_str(input).map_err(HookError::InvalidInput)?;
    match input.hook_event_name.as_deref().unwrap_or("Stop") {
        "Stop" => {
            let projects = find_projects(&input, explicit_root)?;
            for project in &projects {
                swd::recover_batch(project, protected_paths)?;
            }
            let reason = stop::find_block_reason(&projects, input.stop_hook_active == Some(true))?;
            Ok(reason.map(|reason| json!({ "decision": "block", "reason": reason })))
        }
        // This includes `SubagentStop`: a subagent is not responsible for its parent's plan step.
        _ => Ok(None),
    }
}

/// Returns the projects of the agent's current and initial directories, so that changing directory does not bypass the
/// hook.
fn find_projects(input: &HookInput, explicit_root: Option<&Path>) -> Result<Vec<Project>, ProjectError> {
    let directories = input.cwd.clone().into_iter().chain(env::var_os("CLAUDE_PROJECT_DIR").map(PathBuf::from));
    let mut projects: Vec<_> =
        directories.filter_map(|directory| Some(Project::find_enclosing(&directory.canonicalize().ok()?))).collect();
    if explicit_root.is_some() || projects.is_empty() {
        projects = vec![Project::find(explicit_root)?];
    }
    projects.dedup_by(|a, b| a.root == b.root);
    projects.retain(Project::exists);
    Ok(projects)
}
