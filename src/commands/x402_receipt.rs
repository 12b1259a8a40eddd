//! `sentinel x402-receipt`: imports and lists the receipts of payments that were made outside sentinel.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use sentinel_core::{
    host::Host,
    money::Usd,
    payment::{external_receipt, external_receipt::ReceiptDefaults},
};
use sentinel_ledger::{
    receipt_import::{ReceiptImport, ReceiptImportSummary, ReceiptTotals, sum_receipts},
    receipts::ReceiptRecord,
};

use crate::cli::{
    context::CommandContext,
    input::read_file_or_stdin,
    output::{format_count, format_table, format_time},
};

#[derive(clap::Args)]
pub(crate) struct X402ReceiptArgs {
    #[command(subcommand)]
    command: X402ReceiptCommand,
}

#[derive(clap::Subcommand)]
enum X402ReceiptCommand {
    /// Count each receipt once against the budget of its day; one invalid receipt rejects all
    Ingest {
        /// JSON, JSON Lines, or a PAYMENT-RESPONSE value on each line; - reads standard input
        #[arg(long)]
        file: PathBuf,
        /// The default host, for receipts without one
        #[arg(long, value_name = "HOST")]
        domain: Option<Host>,
        /// The default amount, for receipts without one
        #[arg(long, value_name = "USD")]
        amount: Option<Usd>,
    },
    /// List the latest receipts, newest first
    List {
        /// The maximum number to list
        #[arg(long, default_value_t = 50, value_name = "N")]
        limit: u32,
    },
    /// Sum the receipts by status and by host
    Summary,
}

pub(crate) fn run(context: &CommandContext, args: X402ReceiptArgs) -> Result<()> {
    match args.command {
        X402ReceiptCommand::Ingest { file, domain, amount } => {
            ingest_receipts(context, &file, &ReceiptDefaults { host: domain, amount_usd: amount })
        }
        X402ReceiptCommand::List { limit } => list_receipts(context, limit),
        X402ReceiptCommand::Summary => print_totals(context),
    }
}

fn ingest_receipts(context: &CommandContext, path: &Path, defaults: &ReceiptDefaults) -> Result<()> {
    let text = read_file_or_stdin(path)?;
    let build_line_error =
        |line: usize, message: &str| anyhow!("{}:{line}: {message}. Nothing was ingested.", path.display());
    let receipts = external_receipt::parse_receipts(&text, &context.policy.load_policy()?.assets, defaults)
        .map_err(|error| build_line_error(error.line, &error.message))?;
    ensure!(!receipts.is_empty(), "{} holds no receipt", path.display());

    let import = context
        .read_ledger(|transaction| ReceiptImport::prepare(transaction, &receipts, Timestamp::now()))?
        .map_err(|error| build_line_error(error.line_number, &error.to_string()))?;
    let summary = context.write_ledger(|transaction| import.apply(transaction))?;
    context.print_report(&summary, |ReceiptImportSummary { added, repeated, in_ledger, added_usd }| {
        let added = format_count(added, "new receipt");
        format!("{added}, {repeated} seen before, {in_ledger} already in the ledger. {added_usd} USD more is counted.")
    })
}

fn list_receipts(context: &CommandContext, limit: u32) -> Result<()> {
    let mut records = Vec::new();
    context.read_ledger(|transaction| transaction.for_each_receipt(limit, |record| records.push(record)))?;
    context.print_report(&records, |records| {
        if records.is_empty() {
            return "No receipt has been ingested.".into();
        }
        let build_row = |record: &ReceiptRecord| {
            let destination = format!("{}{}", record.host, record.path.as_deref().unwrap_or_default());
            vec![
                format_time(record.timestamp),
                record.amount_usd.to_string(),
                record.status.clone(),
                destination,
                record.id.clone(),
            ]
        };
        format_table(&["TIME (UTC)", "USD", "STATUS", "TO", "ID"], records.iter().map(build_row))
    })
}

fn print_totals(context: &CommandContext) -> Result<()> {
    context.print_report(&context.read_ledger(sum_receipts)?, |ReceiptTotals { total, statuses, hosts }| {
        let mut sections = vec![format!("{} USD in {}.", total.usd, format_count(total.count, "receipt"))];
        for (heading, subtotals) in [("STATUS", statuses), ("HOST", hosts)] {
            if !subtotals.is_empty() {
                let rows = subtotals
                    .iter()
                    .map(|(name, subtotal)| vec![name.clone(), subtotal.usd.to_string(), subtotal.count.to_string()]);
                sections.push(format_table(&[heading, "USD", "RECEIPTS"], rows));
            }
        }
        sections.join("\n\n")
    })
}
