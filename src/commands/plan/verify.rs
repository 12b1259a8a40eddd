//! `sentinel plan verify` and `sentinel campaign verify`: run the check of one step, or of every step.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_guard::check;
use sentinel_project::{
    plan,
    plan::{Plan, PlanSelector, PlanStatus, StepState},
};
use sentinel_util::text::quote_untrusted;
use serde_json::json;

use super::format::{MAX_LISTED_TEST_FILES, format_test_warnings};
use crate::cli::{
    args::TimeoutArgs,
    check_report::CheckReport,
    context::CommandContext,
    error::Failure,
    output::{format_count, join_escaped_lines, print_line},
};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct VerifyStepArgs {
    /// The step's id
    #[arg(required_unless_present = "all")]
    id: Option<usize>,
    /// Audit the log and run every check again, as in CI; exits with 2 unless all are completed and pass
    #[arg(long, conflicts_with = "id")]
    all: bool,
    #[command(flatten)]
    timeout: TimeoutArgs,
}

pub(crate) fn run(context: &CommandContext, selector: PlanSelector, args: &VerifyStepArgs) -> Result<ExitCode> {
    let Some(id) = args.id else { return verify_all_steps(context, selector, args) };
    let (name, entry) = plan::verify_step(selector, id, args.timeout.duration, &[])?;
    let no_tests_hint = check::get_no_tests_hint(&entry.record.stdout).map(String::from);
    let check_report = CheckReport::new(entry);
    let log = selector.project.read_log()?;
    let plan = Plan::find(&log, selector.kind, Some(&name))?;
    let PlanStatus { plan, steps, .. } = PlanStatus::compute(selector.project, &log, plan)?;
    let status = &steps[plan.get_step(id)?.id - 1];
    let mut report = serde_json::to_value(&check_report)?;
    report["step"] = json!(status);
    context.print_report(&report, |_| {
        let hint = match &status.blocking_reason {
            _ if !check_report.passed => no_tests_hint,
            _ if status.step.state != StepState::InProgress => None,
            Some(reason) => Some(format!("[WARN] Still, {reason}.")),
            None => Some(format!(
                "Complete it with `{}`.",
                plan.format_transition_command(&status.step, "completed \"RESULT\"")
            )),
        };
        let notes = join_escaped_lines(format_test_warnings(&status.test_changes).into_iter().chain(hint));
        [check_report.format(), notes].join("\n").trim_end().to_owned()
    })?;
    Ok(check_report.exit_code())
}

fn verify_all_steps(context: &CommandContext, selector: PlanSelector, args: &VerifyStepArgs) -> Result<ExitCode> {
    let reverification = plan::reverify_plan(selector, args.timeout.duration, |entry| {
        if !context.json {
            // A closed pipe must not turn a failure into a pass.
            let _ = print_line(&CheckReport::new(entry.clone()).format());
        }
    })?;
    let print_result = context.print_report(&reverification, |reverification| {
        let item = selector.kind.item_name();
        let mut lines = Vec::new();
        for verdict in &reverification.steps {
            let label = format!("{item} {} {}", verdict.id, quote_untrusted(&verdict.title));
            lines.extend(verdict.blocking_reason.iter().map(|reason| format!("[FAIL] {label}: {reason}.")));
            for change in verdict.test_changes.describe_changes(MAX_LISTED_TEST_FILES) {
                lines.push(format!("[WARN] During {label}, {change}."));
            }
        }
        let verified_count = reverification.steps.iter().filter(|verdict| verdict.is_verified).count();
        let total = format_count(reverification.steps.len(), item);
        let marker = if reverification.ok { "[OK]" } else { "[FAIL]" };
        let checks = format_count(reverification.checks_run, "check");
        lines.push(format!("{marker} {}: {verified_count} of {total} proven, by {checks}.", reverification.name));
        join_escaped_lines(lines)
    });
    if reverification.ok { print_result.map(|()| ExitCode::SUCCESS) } else { Ok(Failure::CheckFailed.into()) }
}
