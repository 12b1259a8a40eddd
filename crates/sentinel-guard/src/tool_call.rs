//! Converts a Claude Code tool call into a [`GuardIntent`].

use serde_json::Value;

use crate::{FileAccessMode, GuardIntent};

/// The Claude Code hook event that fires before a tool runs.
pub const HOOK_EVENT: &str = "PreToolUse";
/// The hook matcher that selects the guarded tools.
pub const HOOK_TOOL_MATCHER: &str = "Bash|Monitor|PowerShell|Write|Edit|MultiEdit|NotebookEdit|Read|Grep|WebFetch";

/// The reason why a tool call cannot be checked.
#[derive(Debug, thiserror::Error)]
pub enum ToolCallError {
    /// A required input field is missing, empty or not a string.
    #[error("the input of {tool} has no string value for {key}")]
    MissingInput {
        /// The name of the tool.
        tool: String,
        /// The name of the field.
        key: &'static str,
    },
    /// The command is PowerShell, for which there is no parser.
    #[error("sentinel reads the commands of Bash, and not those of PowerShell")]
    UnsupportedShell,
}

/// Returns the intent of calling `tool` with `input`, or `None` if the tool is not guarded.
pub fn parse_tool_intent(tool: &str, input: &Value) -> Result<Option<GuardIntent>, ToolCallError> {
    let get_text = |key: &'static str| match input[key].as_str() {
        Some(text) if !text.is_empty() => Ok(text.to_owned()),
        _ => Err(ToolCallError::MissingInput { tool: tool.to_owned(), key }),
    };
    let build_file_intent = |path: String, operation| GuardIntent::File { path: path.into(), operation };

    let intent = match tool {
        "Bash" => GuardIntent::Command(get_text("command")?),
        "Monitor" => match input["ws"]["url"].as_str() {
            Some(url) if input["command"].is_null() => GuardIntent::Url(url.into()),
            _ => GuardIntent::Command(get_text("command")?),
        },
        "PowerShell" => return Err(ToolCallError::UnsupportedShell),
        "Grep" => build_file_intent(get_text("path").unwrap_or_else(|_| ".".into()), FileAccessMode::Read),
        "Read" => build_file_intent(get_text("file_path")?, FileAccessMode::Read),
        "Write" | "Edit" | "MultiEdit" => build_file_intent(get_text("file_path")?, FileAccessMode::Write),
        "NotebookEdit" => {
            let path = get_text("notebook_path").or_else(|error| get_text("file_path").or(Err(error)))?;
            build_file_intent(path, FileAccessMode::Write)
        }
        "WebFetch" => GuardIntent::Url(get_text("url")?),
        _ => return Ok(None),
    };
    Ok(Some(intent))
}
