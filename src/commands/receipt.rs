//! `sentinel receipt`: records what changed since a snapshot, which checks ran, and what was spent.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use sentinel_agent::receipt::{
    ReceiptAgent, ReceiptCheck, ReceiptDiff, ReceiptSnapshot, ReceiptSpend, WorkReceipt, WorkReceiptInput,
    default_paths::{build_default_receipt_path, get_default_snapshot_path},
};
use sentinel_ledger::search::HistoryFilter;
use sentinel_proxy::reports::spend::SpendReport;
use sentinel_run::query::ReportQuery;
use sentinel_util::{
    shell::quote_shell_word,
    text::{escape_unprintable, truncate_chars},
};

use crate::cli::{
    check_report::MAX_COMMAND_CHARS,
    context::CommandContext,
    output::{escape_path, format_count, write_output_file},
};

/// The maximum number of paths in the text output. The receipt lists every path.
const MAX_PATHS_SHOWN: usize = 50;

#[derive(clap::Args)]
pub(crate) struct ReceiptArgs {
    /// The snapshot from before the work [default: the one that `sentinel snapshot` last wrote]
    #[arg(long, value_name = "FILE")]
    before: Option<PathBuf>,
    /// A snapshot from after the work [default: the current files]
    #[arg(long, value_name = "FILE")]
    after: Option<PathBuf>,
    /// A summary of the work
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    summary: String,
    /// The agent that did the work
    #[arg(long, value_name = "NAME", default_value = "unknown")]
    agent: String,
    /// The provider of the agent's model
    #[arg(long, value_name = "NAME", default_value = "unknown")]
    provider: String,
    /// The program that ran the agent
    #[arg(long, value_name = "NAME", default_value = "unknown")]
    tool: String,
    /// The directory [default: the project]
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
    /// The output file [default: a new file in .sentinel/receipts]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub(crate) fn run(context: &CommandContext, args: ReceiptArgs) -> Result<()> {
    let project = context.open_project_at(args.path.as_deref())?;
    let default_snapshot_path = get_default_snapshot_path(&project);
    ensure!(
        args.before.is_some() || default_snapshot_path.exists(),
        "there is no snapshot to compare with; run `sentinel snapshot` before the work, or name one with --before"
    );
    let before_path = args.before.unwrap_or(default_snapshot_path);
    let before = ReceiptSnapshot::load(&before_path)?;
    let after = args.after.as_deref().map(ReceiptSnapshot::load).transpose()?;
    let output_path = args.out.unwrap_or_else(|| build_default_receipt_path(&project, Timestamp::now()));

    let input = WorkReceiptInput {
        spend: load_spend(context, before.created_at, after.as_ref().map(|after| after.created_at))?,
        before,
        after,
        summary: &args.summary,
        agent: ReceiptAgent { name: args.agent, provider: args.provider, tool: args.tool },
        excluded_files: [&before_path, &output_path].into_iter().chain(&args.after).map(PathBuf::as_path).collect(),
    };
    let receipt = WorkReceipt::issue(&project, input)?;
    write_output_file(&output_path, &serde_json::to_string_pretty(&receipt)?)?;
    context.print_report(&receipt, |receipt| format_receipt(receipt, &output_path, args.path.as_deref()))
}

/// Returns the spend of the enclosing run or, outside a run, of the given period. It never creates a home.
fn load_spend(context: &CommandContext, since: Timestamp, until: Option<Timestamp>) -> Result<ReceiptSpend> {
    if context.is_inside_run() {
        let report: SpendReport = context.run_query(ReportQuery::Spend)?;
        return Ok(report.runs.last().map(ReceiptSpend::from_run_summary).unwrap_or_default());
    }
    if !context.get_ledger_location()?.may_exist() {
        return Ok(ReceiptSpend::default());
    }
    let filter = HistoryFilter { since: Some(since), until, ..HistoryFilter::default() };
    Ok(ReceiptSpend::from_payments(context.read_ledger(|transaction| transaction.find_payments(&filter, u32::MAX))?))
}

fn format_receipt(receipt: &WorkReceipt, output_path: &Path, project_path: Option<&Path>) -> String {
    let scan = &receipt.verification;
    let mut lines = format_changes(&receipt.diff);
    lines.extend(format_evidence(&receipt.checks, receipt.spend.as_ref()));
    let scan_result = if scan.ok { "passed" } else { "failed" };
    lines.push(format!("Scan: {scan_result}, with {}.", format_count(scan.finding_count, "finding")));

    let marker = if scan.ok { "[OK]" } else { "[WARN]" };
    let changed_files = format_count(receipt.diff.changed_count, "changed file");
    lines.push(format!("{marker} Recorded {changed_files} in {}.", escape_path(output_path)));

    let file = quote_shell_word(&output_path.to_string_lossy());
    let path_flag =
        project_path.map(|path| format!(" --path {}", quote_shell_word(&path.to_string_lossy()))).unwrap_or_default();
    lines.push(escape_unprintable(&format!("Check it with `sentinel verify --receipt {file}{path_flag}`.")));
    lines.join("\n")
}

/// Returns one line for each of the first changed paths in `diff`.
pub(crate) fn format_changes(diff: &ReceiptDiff) -> Vec<String> {
    let changes = diff.changes_by_path().into_iter().take(MAX_PATHS_SHOWN);
    let mut lines: Vec<_> =
        changes.map(|(path, change)| format!("  {change:8}  {}", escape_unprintable(path))).collect();
    if diff.changed_count > MAX_PATHS_SHOWN {
        lines.push(format!("  and {} more", diff.changed_count - MAX_PATHS_SHOWN));
    }
    lines
}

/// Returns one line for each of `checks`, and one for `spend`.
pub(crate) fn format_evidence(checks: &[ReceiptCheck], spend: Option<&ReceiptSpend>) -> Vec<String> {
    let format_check = |check: &ReceiptCheck| {
        let verdict = check
            .failure_reason
            .as_ref()
            .map_or("holds".into(), |failure_reason| format!("does not hold: {failure_reason}"));
        escape_unprintable(&format!("Check `{}` {verdict}.", truncate_chars(&check.command, MAX_COMMAND_CHARS)))
    };
    let mut lines: Vec<_> = checks.iter().map(format_check).collect();
    if checks.is_empty() {
        lines.push("No check was recorded.".into());
    }
    lines.extend(spend.map(|spend| format!("Spent: {spend}.")));
    lines
}
