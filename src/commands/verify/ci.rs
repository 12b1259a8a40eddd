//! `sentinel verify --ci`: scans the changes since a base commit.

use std::{env, process::ExitCode};

use anyhow::Result;
use sentinel_project::scan::{DiffScanReport, FailureThreshold, RuleSeverity, ScanOptions, review_diff};
use sentinel_util::text::abbreviate_id;

use crate::{
    cli::{
        context::CommandContext,
        error::{Failure, to_exit_code},
        output::format_count,
    },
    commands::scan::format_scan_details,
};

#[derive(clap::Args)]
pub(crate) struct CiArgs {
    /// Scan what has changed since a base commit; exits with 2 on a high or critical finding
    #[arg(long, conflicts_with = "receipt")]
    pub ci: bool,
    /// The branch or commit to compare with [default: $GITHUB_BASE_REF, or else HEAD~1]
    #[arg(long, value_name = "REF", requires = "ci")]
    base: Option<String>,
    /// Fail on a medium finding too, such as a changed workflow, script, container or policy
    #[arg(long, requires = "ci")]
    strict: bool,
}

pub(crate) fn run(context: &CommandContext, args: CiArgs) -> Result<ExitCode> {
    let base = args.base.or_else(|| env::var("GITHUB_BASE_REF").ok().filter(|name| !name.is_empty()));
    let fail_on = if args.strict { FailureThreshold(Some(RuleSeverity::Medium)) } else { FailureThreshold::default() };
    let diff_report = review_diff(
        &context.open_project()?.root,
        base.as_deref(),
        &ScanOptions { fail_on, ..ScanOptions::default() },
    )?;
    context.print_report(&diff_report, format_diff_report)?;
    Ok(to_exit_code(diff_report.report.ok, Failure::CheckFailed))
}

fn format_diff_report(DiffScanReport { base, changed_file_count, report }: &DiffScanReport) -> String {
    let findings = format_count(report.summary.finding_count, "finding");
    let failing = report.summary.failing_count;
    let marker = if report.ok { "OK" } else { "FAIL" };
    let base_name = base.as_deref().map_or("the start", abbreviate_id);
    let verdict = format!(
        "[{marker}] {findings} in {} changed since {base_name}; {failing} failing.",
        format_count(changed_file_count, "file")
    );
    [format_scan_details(report), vec![verdict]].concat().join("\n")
}
