//! `sentinel prompt`: prints the state of the work as a prompt for a new agent.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_agent::overview::{ProjectOverview, prompt};
use serde_json::json;

use crate::cli::{context::CommandContext, records::get_log_exit_code};

pub(crate) fn run(context: &CommandContext) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let log = project.read_log()?;
    let prompt = prompt::build_overview_prompt(&log, &ProjectOverview::build(project, &log)?)?;
    context.print_report(&json!({ "prompt": prompt }), |_| prompt.trim_end().to_owned())?;
    Ok(get_log_exit_code(&log))
}
