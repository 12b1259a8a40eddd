//! `sentinel reconcile`: checks unresolved payments against the chain.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use sentinel_config::ResolvedConfig;
use sentinel_ledger::LedgerHandle;
use sentinel_proxy::{reconcile, reconcile::ReconciliationReport};
use serde::Serialize;

use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{format_count, format_time},
    runtime::{block_on, create_upstream_client},
};

#[derive(Serialize)]
struct ReconcileSummary {
    networks: Vec<ReconciliationReport>,
    /// The networks that have unreconciled payments but no configured node.
    without_rpc: Vec<String>,
}

pub(crate) fn run(context: &CommandContext) -> Result<ExitCode> {
    let config = context.policy.load_config()?;
    let rpc = &config.policy.rpc;
    ensure!(
        rpc.list_evm_nodes().next().is_some(),
        "no RPC node is configured: add one under [rpc] in {}, or Base's with `sentinel init --base`",
        context.policy.path.display()
    );
    let mut without_rpc = context.write_ledger(|transaction| {
        for node in rpc.list_evm_nodes() {
            transaction.reset_reconciliation_schedule(&node.network)?;
        }
        transaction.list_unreconciled_networks()
    })?;
    without_rpc.retain(|network| rpc.find_node(network).is_none());

    let ledger = LedgerHandle::start(context.get_ledger_location()?);
    let networks = block_on(reconcile_networks(&ledger, &config));
    ledger.close();

    let summary = ReconcileSummary { networks: networks?, without_rpc };
    context.print_report(&summary, format_summary)?;
    Ok(to_exit_code(summary.networks.iter().all(|report| report.errors.is_empty()), Failure::Error))
}

async fn reconcile_networks(ledger: &LedgerHandle, config: &ResolvedConfig) -> Result<Vec<ReconciliationReport>> {
    let upstream = create_upstream_client(config);
    let mut reports = Vec::new();
    for node in config.policy.rpc.list_evm_nodes() {
        reports.push(reconcile::reconcile_network(ledger, &upstream, node).await?);
    }
    Ok(reports)
}

fn format_summary(summary: &ReconcileSummary) -> String {
    let mut sections: Vec<_> = summary.networks.iter().map(format_network_report).collect();
    for network in &summary.without_rpc {
        sections.push(format!("{network}: there is no node under [rpc], so its payments stay counted as they are."));
    }
    sections.join("\n\n")
}

fn format_network_report(report: &ReconciliationReport) -> String {
    let block_note = match (report.finalized_block, report.finalized_at) {
        (Some(number), Some(time)) => format!(", as of finalized block {number} ({} UTC)", format_time(time)),
        _ => String::new(),
    };
    let outcomes = [
        (report.confirmed, "confirmed: paid, as the seller reported".to_owned()),
        (report.settled, "settled: paid, though the seller did not report it".to_owned()),
        (report.released, format!("released: expired unspent, {} USD restored to the budget", report.released_usd)),
        (report.lowered, format!("lowered to what was charged, {} USD restored to the budget", report.lowered_usd)),
        (report.open.into(), "still open, and counted until the chain confirms or expires them".to_owned()),
    ];

    let mut details = String::new();
    for (count, description) in outcomes {
        if count > 0 {
            details += &format!("\n  {} {description}", format_count(count, "payment"));
        }
    }
    for error in &report.errors {
        details += &format!("\n  error: {error}");
    }
    if details.is_empty() {
        details += " nothing to check.";
    }
    format!("{}{block_note}:{details}", report.network)
}
