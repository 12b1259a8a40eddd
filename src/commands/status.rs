//! `sentinel status`: shows which work is proven, stale or unproven.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_agent::overview::{EvidenceStatus, OverviewCounts, ProjectOverview};

use crate::cli::{
    context::CommandContext,
    output::{format_count, join_escaped_lines},
    records::get_log_exit_code,
};

pub(crate) fn run(context: &CommandContext) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let log = project.read_log()?;
    context.print_report(&ProjectOverview::build(project, &log)?, format_overview_status)?;
    Ok(get_log_exit_code(&log))
}

fn format_overview_status(overview: &ProjectOverview) -> String {
    let mut lines: Vec<_> =
        overview.log_corruption.iter().map(|corruption| format!("[FAIL] Nothing is proven: {corruption}.")).collect();
    lines.extend(overview.format_summary_lines());
    for item in &overview.items {
        let marker = if item.verdict == EvidenceStatus::Verified { "[OK]" } else { "[WARN]" };
        lines.push(format!("{marker} {}", item.format_summary()));
        lines.extend(item.format_test_changes().map(|changes| format!("[WARN] {changes}")));
    }
    let OverviewCounts { verified, stale, unverified, checks, claims, .. } = overview.counts;
    let checks = format_count(checks, "check");
    let claims = format_count(claims, "claim");
    lines.push(format!("Next: {}", overview.next_action));
    lines.push(format!("{verified} proven, {stale} stale, {unverified} unproven. On record: {checks} and {claims}."));
    join_escaped_lines(lines)
}
