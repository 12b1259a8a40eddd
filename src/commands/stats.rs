//! `sentinel stats`: shows model and x402 spend by agent, project, command and model.

use std::num::NonZeroU32;

use anyhow::Result;
use sentinel_ledger::model_usage::ModelCallSummary;
use sentinel_proxy::reports::stats::{SpendStats, SpendStatsRow};
use sentinel_run::query::ReportQuery;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_first_rows},
    spend_format::{format_inexact_calls, format_model_spend},
};

#[derive(clap::Args)]
pub(crate) struct StatsArgs {
    /// Count only the last N UTC days, today included [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), allow_hyphen_values = true)]
    days: Option<u32>,
}

pub(crate) fn run(context: &CommandContext, args: StatsArgs) -> Result<()> {
    context.print_report(
        &context.run_query(ReportQuery::Stats { days: args.days.and_then(NonZeroU32::new) })?,
        format_stats,
    )
}

fn format_stats(stats: &SpendStats) -> String {
    let SpendStatsRow { total_usd, x402_usd, payments, model_usd, calls, unpriced_calls, estimated_calls, .. } =
        stats.total;
    let period = stats.since.map_or("All time".into(), |since| format!("Since {since} (UTC)"));
    let summary = ModelCallSummary { usd: model_usd.unwrap_or_default(), calls, unpriced_calls, estimated_calls };
    let payment_count = format_count(payments, "payment");
    let model_spend = format_model_spend(summary, None).unwrap_or_else(|| "no model calls".into());
    let at_least = if unpriced_calls > 0 { "at least " } else { "" };
    let mut sections =
        vec![format!("{period}: {at_least}{total_usd} USD; {x402_usd} USD in {payment_count}, and {model_spend}")];
    for (heading, rows) in [("AGENT", &stats.agents), ("PROJECT", &stats.projects), ("COMMAND", &stats.commands)] {
        let build_row = |row: &SpendStatsRow| build_cells(row, &[&row.x402_usd, &row.payments]);
        sections.extend(format_first_rows(&[heading, "MODEL USD", "CALLS", "X402 USD", "PAYMENTS"], rows, build_row));
    }
    let build_row = |row: &SpendStatsRow| {
        build_cells(row, &[&row.input_tokens, &row.cache_read_tokens, &row.cache_write_tokens, &row.output_tokens])
    };
    let header = ["MODEL", "USD", "CALLS", "INPUT", "CACHE READ", "CACHE WRITE", "OUTPUT"];
    sections.extend(format_first_rows(&header, &stats.models, build_row));
    sections.join("\n\n")
}

/// Returns the name, model spend and call count of `row`, followed by `extra_cells`.
fn build_cells(row: &SpendStatsRow, extra_cells: &[&dyn ToString]) -> Vec<String> {
    let name = row.name.clone().unwrap_or_else(|| "-".into());
    let usd = row.model_usd.map_or("unpriced".into(), |usd| usd.to_string());
    let unpriced = if row.model_usd.is_some() { row.unpriced_calls } else { 0 };
    let calls = format!("{}{}", row.calls, format_inexact_calls(unpriced, row.estimated_calls));
    [name, usd, calls].into_iter().chain(extra_cells.iter().map(|cell| cell.to_string())).collect()
}
