//! `sentinel telemetry`: enables, disables, clears and shows local request telemetry.

use anyhow::Result;
use jiff::Timestamp;
use sentinel_config::edit;
use sentinel_core::{host::Host, timestamp_arg};
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_table_or, format_time},
};

const NO_DATA_MESSAGE: &str =
    "No requests have been counted. `sentinel telemetry status` says whether telemetry is on.";

#[derive(clap::Args)]
pub(crate) struct TelemetryArgs {
    #[command(subcommand)]
    command: TelemetryCommand,
}

#[derive(clap::Subcommand)]
enum TelemetryCommand {
    /// Show whether telemetry is on, and how much data is stored
    Status,
    /// Start recording how hosts respond; the data stays on this machine
    Enable,
    /// Stop recording, and keep the existing data until it expires
    Disable,
    /// Delete the recorded data
    Clear,
    /// Show requests, failures and latency for each host
    Summary {
        /// From this UTC time, or from a duration ago
        #[arg(long, value_name = "TIME", value_parser = timestamp_arg::parse_since)]
        since: Option<Timestamp>,
    },
    /// List the counts minute by minute, newest first
    Events {
        /// Only this host
        #[arg(long, alias = "domain")]
        host: Option<Host>,
        /// The maximum number of rows
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
}

pub(crate) fn run(context: &CommandContext, args: TelemetryArgs) -> Result<()> {
    let retention_start = context.policy.load_policy()?.telemetry.retention.subtract_from(Timestamp::now());
    match args.command {
        TelemetryCommand::Status => print_status(context, retention_start),
        TelemetryCommand::Enable | TelemetryCommand::Disable => {
            context.home.initialize()?;
            edit::set_telemetry(&context.policy, matches!(args.command, TelemetryCommand::Enable))?;
            print_status(context, retention_start)
        }
        TelemetryCommand::Clear => {
            context.write_ledger(|transaction| {
                transaction.prune_telemetry(Timestamp::MAX)?;
                transaction.prune_unpaid_hosts(Timestamp::MAX)
            })?;
            print_status(context, retention_start)
        }
        TelemetryCommand::Summary { since } => {
            print_summary(context, since.map_or(retention_start, |since| since.max(retention_start)))
        }
        TelemetryCommand::Events { host, limit } => print_events(context, retention_start, host, limit),
    }
}

/// Prints whether telemetry is enabled, and how many requests it has recorded since `retention_start`.
fn print_status(context: &CommandContext, retention_start: Timestamp) -> Result<()> {
    let settings = context.policy.load_policy()?.telemetry;
    let hosts = context.read_ledger(|transaction| transaction.summarize_telemetry_by_host(retention_start))?;
    let request_count = hosts.iter().map(|host| host.requests).sum::<i64>();
    let retention = settings.retention.to_string();
    let status =
        json!({ "enabled": settings.enabled, "retention": retention, "requests": request_count, "hosts": hosts.len() });
    context.print_report(&status, |_| {
        let state = if settings.enabled { "on" } else { "off" };
        let requests = format_count(request_count, "request");
        let hosts = format_count(hosts.len(), "host");
        format!("Telemetry is {state}. It holds counts of {requests} to {hosts}, keeps them for {retention}, and sends them nowhere.")
    })
}

/// Prints the totals of each host since `since`.
fn print_summary(context: &CommandContext, since: Timestamp) -> Result<()> {
    let summaries = context.read_ledger(|transaction| transaction.summarize_telemetry_by_host(since))?;
    let rows = summaries.iter().map(|summary| {
        vec![
            summary.host.clone(),
            summary.requests.to_string(),
            summary.challenges.to_string(),
            summary.paid.to_string(),
            summary.failed.to_string(),
            format!("{:.1}", summary.mean_latency_ms),
            format!("{:.1}", summary.max_latency_ms),
        ]
    });
    let header = ["HOST", "REQUESTS", "402", "PAID", "FAILED", "MEAN MS", "MAX MS"];
    context.print_report(&summaries, |_| format_table_or(NO_DATA_MESSAGE, &header, rows))
}

/// Prints up to `limit` per-minute counts since `since`, for `host` or else for every host.
fn print_events(context: &CommandContext, since: Timestamp, host: Option<Host>, limit: u32) -> Result<()> {
    let host = host.map(String::from);
    let events = context.read_ledger(|transaction| transaction.list_telemetry_events(since, host.as_deref(), limit))?;
    let rows = events.iter().map(|event| {
        vec![
            format_time(event.timestamp),
            format!("{} {}{}", event.method, event.host, event.path),
            if event.paid { "paid" } else { "free" }.into(),
            event.outcome.clone(),
            event.requests.to_string(),
            format!("{:.1}", event.mean_latency_ms),
        ]
    });
    let header = ["MINUTE (UTC)", "REQUEST", "KIND", "OUTCOME", "COUNT", "MEAN MS"];
    context.print_report(&events, |_| format_table_or(NO_DATA_MESSAGE, &header, rows))
}
