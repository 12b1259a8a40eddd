//! `sentinel payments list`: lists payments or refusals as a table, JSON or CSV.

use std::{
    io,
    io::{BufWriter, Write},
};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use sentinel_core::{host::Host, timestamp_arg};
use sentinel_ledger::{
    payments::{PaymentRecord, PaymentState},
    refusals::RefusalRecord,
    search::HistoryFilter,
};
use sentinel_run::query::ReportQuery;
use sentinel_util::csv_export::{CsvExporter, EXPORT_PAGE_SIZE, PAYMENT_COLUMNS, REFUSAL_COLUMNS};
use serde::{Serializer as _, ser::SerializeSeq as _};

use crate::cli::{
    context::CommandContext,
    output::{format_table, format_time, print_line},
};

const DEFAULT_LIMIT: u32 = 50;

#[derive(Default, clap::Args)]
pub(crate) struct ListArgs {
    /// The maximum number to list [default: 50, or all with --csv]
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// List all that match
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Only this agent's payments
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only payments to this host or its subdomains
    #[arg(long)]
    host: Option<Host>,
    /// Only payments in this state
    #[arg(long, value_parser = build_state_parser())]
    state: Option<PaymentState>,
    /// From this UTC date or time, or from a duration ago such as 7d
    #[arg(long, value_name = "WHEN", value_parser = timestamp_arg::parse_since)]
    since: Option<Timestamp>,
    /// Up to this time, or to the end of this date
    #[arg(long, value_name = "WHEN", value_parser = timestamp_arg::parse_until)]
    until: Option<Timestamp>,
    /// Only payments that count as paid, although no complete response reached the agent
    #[arg(long)]
    undelivered: bool,
    /// List refusals instead of payments
    #[arg(long, conflicts_with_all = ["state", "undelivered"])]
    refused: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

fn build_state_parser() -> impl TypedValueParser<Value = PaymentState> {
    let states = [PaymentState::Reserved, PaymentState::Settled, PaymentState::Unknown, PaymentState::Released];
    PossibleValuesParser::new(states.map(PaymentState::as_str))
        .try_map(|name| serde_json::from_value::<PaymentState>(name.into()))
}

pub(super) fn run(context: &CommandContext, args: ListArgs) -> Result<()> {
    let ListArgs { limit, all, agent, host, state, since, until, undelivered, refused, csv } = args;
    ensure!(!(csv && context.json), "give --csv or --json, not both");
    let limit = limit.unwrap_or(if all || csv { u32::MAX } else { DEFAULT_LIMIT });
    let filter = HistoryFilter { agent, host, since, until, state, undelivered, ..HistoryFilter::default() };

    if refused {
        print_refusals(context, filter, limit, csv)
    } else if csv {
        let mut exporter = CsvExporter::for_stdout(PAYMENT_COLUMNS)?;
        for_each_payment(context, filter, limit, |record| exporter.write_record(&record))?;
        exporter.finish()
    } else if context.json {
        print_payments_as_json(context, filter, limit)
    } else {
        print_payment_tables(context, filter, limit)
    }
}

fn print_refusals(context: &CommandContext, filter: HistoryFilter, limit: u32, is_csv: bool) -> Result<()> {
    let is_filtered = filter != HistoryFilter::default();
    let records: Vec<RefusalRecord> = if context.is_inside_run() {
        context.run_query(ReportQuery::Refusals { limit, filter })?
    } else {
        context.read_ledger(|transaction| transaction.find_refusals(&filter, limit))?
    };
    if !is_csv {
        return context.print_report(&records, |records| format_refusals(records, is_filtered));
    }
    let mut exporter = CsvExporter::for_stdout(REFUSAL_COLUMNS)?;
    for record in &records {
        exporter.write_record(record)?;
    }
    exporter.finish()
}

fn print_payments_as_json(context: &CommandContext, filter: HistoryFilter, limit: u32) -> Result<()> {
    let mut serializer = serde_json::Serializer::pretty(BufWriter::new(io::stdout()));
    let mut array = serializer.serialize_seq(None)?;
    // The errors are converted to `io::Error` so that a closed pipe is recognized.
    for_each_payment(context, filter, limit, |record| {
        Ok(array.serialize_element(&record).map_err(io::Error::from)?)
    })?;
    array.end().map_err(io::Error::from)?;
    let mut stdout = serializer.into_inner();
    writeln!(stdout)?;
    Ok(stdout.flush()?)
}

/// Prints one table for each page of payments, because a table is laid out in memory.
fn print_payment_tables(context: &CommandContext, filter: HistoryFilter, limit: u32) -> Result<()> {
    let is_filtered = filter != HistoryFilter::default();
    let mut records = Vec::new();
    for_each_payment(context, filter, limit, |record| {
        if records.len() == EXPORT_PAGE_SIZE as usize {
            print_line(&format_payments(&records, is_filtered))?;
            records.clear();
        }
        records.push(record);
        Ok(())
    })?;
    print_line(&format_payments(&records, is_filtered))
}

/// Calls `visit` with up to `remaining` payments that match `filter`, newest first, loading one page at a time.
fn for_each_payment(
    context: &CommandContext,
    mut filter: HistoryFilter,
    mut remaining: u32,
    mut visit: impl FnMut(PaymentRecord) -> Result<()>,
) -> Result<()> {
    while remaining > 0 {
        let limit = remaining.min(EXPORT_PAGE_SIZE);
        let page: Vec<PaymentRecord> = if context.is_inside_run() {
            context.run_query(ReportQuery::Payments { limit, filter: filter.clone() })?
        } else {
            // Reading directly avoids converting each record to JSON and back.
            context.read_ledger(|transaction| transaction.find_payments(&filter, limit))?
        };
        remaining = if page.len() < limit as usize { 0 } else { remaining - limit };
        filter.before_id = page.last().map(|record| record.id);
        page.into_iter().try_for_each(&mut visit)?;
    }
    Ok(())
}

fn format_payments(records: &[PaymentRecord], is_filtered: bool) -> String {
    if records.is_empty() {
        return if is_filtered { "No payment matches." } else { "No payments yet." }.into();
    }
    let build_row = |record: &PaymentRecord| {
        vec![
            record.id.to_string(),
            format_time(record.timestamp),
            record.agent.clone(),
            record.amount_usd.to_string(),
            record.state.as_str().into(),
            record.delivery.as_str().into(),
            record.allow_reason.clone(),
            format!("{}{}", record.host, record.path),
        ]
    };
    format_table(
        &["ID", "TIME (UTC)", "AGENT", "USD", "MONEY", "DELIVERY", "BASIS", "TO"],
        records.iter().map(build_row),
    )
}

fn format_refusals(records: &[RefusalRecord], is_filtered: bool) -> String {
    if records.is_empty() {
        return if is_filtered { "No refusal matches." } else { "No payment has been refused." }.into();
    }
    let build_row = |record: &RefusalRecord| {
        let amount = record.amount_usd.map_or("?".into(), |amount| amount.to_string());
        vec![
            format_time(record.timestamp),
            record.agent.clone(),
            amount,
            record.code.clone(),
            format!("{}{}", record.host, record.path),
        ]
    };
    format_table(&["TIME (UTC)", "AGENT", "USD", "CODE", "TO"], records.iter().map(build_row))
}
