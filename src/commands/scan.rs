//! `sentinel scan`: scans files for secrets, risky commands, prompt injection and unsafe workflows.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use sentinel_project::{
    scan,
    scan::{FailureThreshold, ScanBaseline, ScanFinding, ScanOptions, ScanReport, ScanSummary, SuppressionCounts},
};
use sentinel_util::text::escape_unprintable;
use serde_json::to_string_pretty;

use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{format_count, print_line, write_output_file},
};

/// The maximum number of findings in the text output. `--json` lists every finding.
const MAX_FINDINGS_SHOWN: usize = 200;
/// The maximum number of partly scanned files that are named in the text output.
const MAX_GAPS_SHOWN: usize = 20;
/// A scan of fewer files finishes before a progress bar could be read.
const MIN_FILES_FOR_PROGRESS_BAR: usize = 2000;

#[derive(clap::Args)]
pub(crate) struct ScanArgs {
    /// A directory or a file [default: the working directory, or --project]
    path: Option<PathBuf>,
    /// Write SARIF 2.1.0
    #[arg(long)]
    sarif: bool,
    /// Write the report here, as SARIF or else as JSON, and print the findings
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The minimum severity that fails: critical, high, medium, low or none
    #[arg(long, value_name = "SEVERITY", default_value_t)]
    fail_on: FailureThreshold,
    /// More rules, in gitleaks's format; may be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Also check documents for canned phrases and decorative symbols
    #[arg(long)]
    prose: bool,
    /// A file of custom phrases and symbols; implies --prose
    #[arg(long, value_name = "FILE")]
    prose_list: Option<PathBuf>,
    /// The file of accepted findings [default: .sentinel/scan-baseline.json]
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Replace the baseline with this scan's findings
    #[arg(long, conflicts_with_all = ["sarif", "out", "no_suppress"])]
    update_baseline: bool,
    /// Disregard the tree's ignore files, inline comments and baseline, as for untrusted code; implies --all
    #[arg(long)]
    no_suppress: bool,
    /// Also scan node_modules, virtual environments and other caches
    #[arg(long)]
    all: bool,
}

pub(crate) fn run(context: &CommandContext, args: ScanArgs) -> Result<ExitCode> {
    let baseline = match args.baseline.clone() {
        Some(path) if !args.update_baseline => ScanBaseline::Path(path),
        None if !args.update_baseline && !args.no_suppress => ScanBaseline::ProjectDefault,
        _ => ScanBaseline::None,
    };
    let options = ScanOptions {
        fail_on: args.fail_on,
        rule_files: args.rules,
        check_prose: args.prose || args.prose_list.is_some(),
        prose_list_path: args.prose_list,
        baseline,
        is_untrusted: args.no_suppress,
        include_caches: args.all || args.no_suppress,
    };
    let report = scan_with_progress_bar(args.path.or(context.project.clone()).unwrap_or(".".into()), &options)?;

    if args.update_baseline {
        let path = args.baseline.unwrap_or_else(|| ScanBaseline::default_path(report.root.as_ref()));
        return write_baseline(context, &report, &path).map(|()| ExitCode::SUCCESS);
    }

    let is_sarif = args.sarif
        || args.out.as_ref().is_some_and(|out| out.extension().is_some_and(|extension| extension == "sarif"));
    let serialize_report =
        || if is_sarif { to_string_pretty(&scan::to_sarif(&report)) } else { to_string_pretty(&report) };
    match &args.out {
        Some(output_path) => {
            write_output_file(output_path, &serialize_report()?)?;
            context.print_report(&report, format_scan_report)?;
        }
        None if is_sarif => print_line(&serialize_report()?)?,
        None => context.print_report(&report, format_scan_report)?,
    }
    Ok(to_exit_code(report.ok, Failure::CheckFailed))
}

/// Writes a baseline to `path` that accepts every finding in `report`.
fn write_baseline(context: &CommandContext, report: &ScanReport, path: &Path) -> Result<()> {
    write_output_file(path, &to_string_pretty(&ScanBaseline::build_from_report(report))?)?;
    let accepted = report.findings.len();
    let path = path.to_string_lossy();
    context.print_report(&serde_json::json!({ "accepted": accepted, "baseline": path }), |_| {
        format!("[OK] Accepted {} in {}.", format_count(accepted, "finding"), escape_unprintable(&path))
    })
}

/// Scans `path` with a progress bar, which draws nothing unless standard error is a terminal.
fn scan_with_progress_bar(path: PathBuf, options: &ScanOptions) -> Result<ScanReport> {
    let style = ProgressStyle::with_template("Scanning {wide_bar} {human_pos}/{human_len} files")?;
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()).with_style(style);
    let is_visible = !bar.is_hidden();
    let length_initializer = std::sync::Once::new();
    let report = scan::scan_with_progress(&path, options, |file_count| {
        if is_visible && file_count >= MIN_FILES_FOR_PROGRESS_BAR {
            length_initializer.call_once(|| bar.set_length(file_count as u64));
            bar.inc(1);
        }
    });
    bar.finish_and_clear();
    Ok(report?)
}

fn format_scan_report(report: &ScanReport) -> String {
    let ScanSummary { file_count, finding_count, failing_count, fail_on, critical, high, medium, low, .. } =
        report.summary;
    let mut lines = format_scan_details(report);
    let severities = format_counts([("critical", critical), ("high", high), ("medium", medium), ("low", low)]);
    let summary = severities.map_or("No findings".into(), |severities| {
        format!("{} ({severities})", format_count(finding_count, "finding"))
    });
    let files = format_count(file_count, "file");
    lines.push(match (failing_count, finding_count) {
        (0, 0) => format!("[OK] {summary} in {files}."),
        (0, _) => format!("[OK] {summary} in {files}; none failing with --fail-on {fail_on}."),
        _ => format!("[FAIL] {summary} in {files}; {failing_count} failing with --fail-on {fail_on}."),
    });
    lines.join("\n")
}

/// Returns the lines for the findings of `report`, its skipped files and its suppressed findings.
pub(crate) fn format_scan_details(report: &ScanReport) -> Vec<String> {
    let mut lines = format_findings(&report.findings);
    let gaps: Vec<_> = report.skipped.iter().filter(|skipped| skipped.detail.reason.is_coverage_gap()).collect();
    let gap_lines = gaps
        .iter()
        .map(|gap| escape_unprintable(&format!("[WARN] {} was not scanned in full ({}).", gap.path, gap.detail)));
    lines.extend(gap_lines.take(MAX_GAPS_SHOWN));

    let mut reasons = BTreeMap::new();
    for skipped in &report.skipped {
        *reasons.entry(skipped.detail.reason).or_default() += 1;
    }
    lines.extend(format_counts(reasons).map(|counts| format!("Skipped: {counts}. --json names them.")));
    let SuppressionCounts { inline, baseline, .. } = report.suppressed;
    lines.extend(
        format_counts([("by comments", inline), ("by the baseline", baseline)])
            .map(|counts| format!("Suppressed: {counts}.")),
    );
    lines
}

pub(crate) fn format_findings(findings: &[ScanFinding]) -> Vec<String> {
    let mut lines: Vec<_> = findings.iter().take(MAX_FINDINGS_SHOWN).map(format_finding).collect();
    if findings.len() > MAX_FINDINGS_SHOWN {
        lines.push(format!("And {} more, which --json lists.", findings.len() - MAX_FINDINGS_SHOWN));
    }
    lines
}

fn format_finding(finding: &ScanFinding) -> String {
    let ScanFinding { severity, rule, message, path, excerpt, .. } = finding;
    let position = finding.line.zip(finding.column).map(|(line, column)| format!(":{line}:{column}"));
    let headline = escape_unprintable(&format!("{path}{}: {severity} {rule}: {message}", position.unwrap_or_default()));
    if excerpt.is_empty() { headline } else { format!("{headline}\n  | {excerpt}") }
}

/// Formats the nonzero `counts` as in "2 high, 1 low". Returns `None` if all are zero.
fn format_counts(counts: impl IntoIterator<Item = (impl std::fmt::Display, usize)>) -> Option<String> {
    let parts = counts.into_iter().filter(|(_, count)| *count > 0).map(|(label, count)| format!("{count} {label}"));
    parts.reduce(|text, part| format!("{text}, {part}"))
}
