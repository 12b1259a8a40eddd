//! Parses a campaign's tasks from JSON, from a task file, or from one title per line.

use sentinel_config::parse_json;
use sentinel_util::shell::quote_shell_word_if_needed;

use super::{
    error::TaskFileError,
    markdown,
    markdown::{parse_checkbox, strip_list_marker},
    task_file,
};
use crate::plan::{PlanError, StepSpec, parse_steps};

/// The placeholder for the task's title in a check command.
const TASK_PLACEHOLDER: &str = "{task}";

/// Returns the tasks in `text` and any warnings. `source` names the input in error messages.
pub fn parse_task_list(text: &str, source: &str) -> Result<(Vec<StepSpec>, Vec<String>), PlanError> {
    let trimmed = text.trim_start();
    let first_array_char = trimmed.strip_prefix('[').and_then(|rest| rest.trim_start().chars().next());
    let steps = if first_array_char == Some('"') {
        let titles: Vec<String> = parse_json(text).map_err(|cause| PlanError::Invalid(format!("{source}: {cause}")))?;
        titles.iter().map(|title| build_task(title)).collect()
    } else if matches!(first_array_char, Some('{' | ']')) || trimmed.starts_with('{') {
        parse_steps(text, source)?
    } else {
        return parse_markdown_tasks(text).map_err(|error| PlanError::Invalid(format!("{source}:{error}")));
    };
    Ok((steps, Vec::new()))
}

/// Parses `text` as a task file, or as one title per line if it has no task with an ID.
fn parse_markdown_tasks(text: &str) -> Result<(Vec<StepSpec>, Vec<String>), TaskFileError> {
    let file = task_file::parse_task_file(text)?;
    if !file.steps.is_empty() {
        return Ok((file.steps, file.warnings));
    }

    let (_, lines) = markdown::parse_document(text)?;
    let is_heading = |line: &str| line.starts_with('#') && !line[1..].starts_with(|c: char| c.is_ascii_digit());
    let steps =
        lines.into_iter().map(|(_, line)| line.trim_start()).filter(|line| !line.is_empty() && !is_heading(line)).map(
            |line| match parse_checkbox(line) {
                Some((is_checked, title)) => StepSpec { is_marked_done: is_checked, ..build_task(title) },
                None => build_task(strip_list_marker(line).unwrap_or(line)),
            },
        );
    Ok((steps.collect(), Vec::new()))
}

fn build_task(title: &str) -> StepSpec {
    StepSpec { title: title.into(), ..StepSpec::default() }
}

/// Sets `check` as the command of `task` unless it has one, replacing `{task}` with the shell-quoted title. Fails if
/// the placeholder is itself quoted or escaped.
pub fn apply_default_check(task: StepSpec, check: Option<&str>) -> Result<StepSpec, PlanError> {
    let Some(check) = check else { return Ok(task) };
    if task.verify_command.is_some() {
        return Ok(task);
    }
    // Enclosing quotes would cancel the title's own quoting, and the title could then run as shell code.
    if check.match_indices(TASK_PLACEHOLDER).any(|(offset, _)| ends_in_quote_or_escape(&check[..offset])) {
        return Err(PlanError::Invalid(format!(
            "--verify: write {TASK_PLACEHOLDER} outside any quotes, since it is quoted automatically"
        )));
    }
    Ok(StepSpec {
        verify_command: Some(check.replace(TASK_PLACEHOLDER, &quote_shell_word_if_needed(task.title.trim()))),
        ..task
    })
}

/// Returns whether the shell code `prefix` ends inside quotes or directly after an escaping backslash.
fn ends_in_quote_or_escape(prefix: &str) -> bool {
    let mut chars = prefix.chars();
    let mut open_quote = None;
    while let Some(c) = chars.next() {
        match (open_quote, c) {
            (None | Some('"'), '\\') => {
                let escaped_char = chars.next();
                if escaped_char.is_none() {
                    return true;
                }
            }
            (None, '"' | '\'' | '`') => open_quote = Some(c),
            _ if open_quote == Some(c) => open_quote = None,
            _ => {}
        }
    }
    open_quote.is_some()
}
