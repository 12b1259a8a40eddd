//! `sentinel summary`: counts the project's records by kind.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_agent::overview::totals::{CheckTotals, FanoutTotals, OutcomeTotals, PlanTotals, ProjectTotals};
use sentinel_util::text::escape_unprintable;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_table},
    records::get_log_exit_code,
};

pub(crate) fn run(context: &CommandContext) -> Result<ExitCode> {
    let project = context.open_project()?;
    let log = project.read_log()?;
    context.print_report(&ProjectTotals::from_log(&log)?, format_totals)?;
    Ok(get_log_exit_code(&log))
}

fn format_totals(totals: &ProjectTotals) -> String {
    let CheckTotals { passed, failed: checks_failed, inconclusive, .. } = totals.checks;
    let OutcomeTotals { active, succeeded, failed, stopped, .. } = totals.outcomes;
    let FanoutTotals { tasks, merged, .. } = totals.fanouts;
    let format_progress = |plans: &PlanTotals, item| {
        format!("{} done; {} of {} {item}s completed", plans.done, plans.completed, plans.steps)
    };
    let rows = [
        (
            "Checks",
            totals.checks.total,
            format!("{passed} passed, {checks_failed} failed, {inconclusive} proved nothing"),
        ),
        ("Claims", totals.claims, "unverified statements, never proof".into()),
        ("Plans", totals.plans.total, format_progress(&totals.plans, "step")),
        ("Campaigns", totals.campaigns.total, format_progress(&totals.campaigns, "task")),
        (
            "Outcomes",
            totals.outcomes.total,
            format!("{succeeded} succeeded, {failed} failed, {stopped} stopped, {active} active"),
        ),
        ("Fanouts", totals.fanouts.total, format!("{merged} of {tasks} tasks merged")),
        ("Maps", totals.maps, String::new()),
        ("Reviews", totals.reviews, String::new()),
        ("Designs", totals.designs, String::new()),
        ("Research", totals.research, String::new()),
        ("Memories", totals.memories, String::new()),
        ("Lessons", totals.lessons, String::new()),
    ];
    let rows = rows.into_iter().filter(|(_, count, _)| *count > 0);
    let table = format_table(&[], rows.map(|(name, count, detail)| vec![name.into(), count.to_string(), detail]));
    let footer = match &totals.log_corruption {
        Some(corruption) => format!("[FAIL] These totals may be wrong: {}.", escape_unprintable(corruption)),
        None => format!(
            "[OK] The log holds {}. Agents have cost {} USD.",
            format_count(totals.records, "record"),
            totals.cost_usd
        ),
    };
    format!("{table}\n{footer}").trim_start().to_owned()
}
