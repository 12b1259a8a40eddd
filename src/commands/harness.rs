//! `sentinel harness`: lists warnings that the recorded work may be incomplete.

use anyhow::Result;
use sentinel_agent::overview::warnings;
use serde_json::json;

use crate::cli::{context::CommandContext, output::join_escaped_lines};

pub(crate) fn run(context: &CommandContext) -> Result<()> {
    let project = context.open_project()?;
    let warnings = warnings::collect_warnings(&project, &project.audit_log()?)?;
    context.print_report(&json!({ "ok": warnings.is_empty(), "warnings": warnings }), |_| {
        if warnings.is_empty() {
            return "[OK] There are no warnings.".into();
        }
        join_escaped_lines(warnings.iter().map(|warning| format!("[WARN] {}", warning.message)))
    })
}
