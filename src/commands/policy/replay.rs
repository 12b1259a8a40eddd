//! `sentinel policy replay`: shows how another policy would have decided the recorded payments and refusals.

use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use sentinel_config::PolicyFile;
use sentinel_core::{money::AmountTotal, timestamp_arg};
use sentinel_proxy::reports::replay::{ReplayChange, ReplayChangeKind, ReplayReport, replay_history};

use crate::cli::{context::CommandContext, output::format_table};

const MAX_CHANGES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct ReplayArgs {
    /// The proposed policy
    file: PathBuf,
    /// Report from this UTC date or time on, or from a duration ago, such as 7d
    #[arg(long, value_name = "WHEN", value_parser = timestamp_arg::parse_since)]
    since: Option<Timestamp>,
}

pub(crate) fn run(context: &CommandContext, args: ReplayArgs) -> Result<()> {
    context.require_owner()?;
    let policy = PolicyFile::from_path(args.file).load_policy()?;
    context.print_report(
        &context.read_ledger(|transaction| replay_history(transaction, &policy, args.since))?,
        format_replay,
    )
}

fn format_replay(replay: &ReplayReport) -> String {
    let totals = [
        ("paid", replay.paid),
        ("would have paid", replay.would_pay),
        (get_change_label(ReplayChangeKind::NewlyBlocked), replay.newly_blocked),
        (get_change_label(ReplayChangeKind::NewlyRequiresApproval), replay.newly_requires_approval),
        (get_change_label(ReplayChangeKind::NewlyPaid), replay.newly_paid),
        ("still refused", replay.still_refused),
        ("refused, and not replayed", replay.not_replayed),
    ];
    let build_total_row =
        |(name, sum): (&str, AmountTotal)| vec![name.to_owned(), sum.usd.to_string(), sum.count.to_string()];
    let build_change_row = |ReplayChange { kind, host, code, sum }: &ReplayChange| {
        [build_total_row((get_change_label(*kind), *sum)), vec![host.clone(), code.as_str().into()]].concat()
    };
    let change_rows = replay.changes.iter().take(MAX_CHANGES_SHOWN).map(build_change_row);
    let changes = if replay.changes.is_empty() {
        "This policy would have allowed the same payments.".into()
    } else {
        format_table(&["LARGEST CHANGES", "USD", "CALLS", "HOST", "RULE"], change_rows)
    };
    let caveats: String = replay.caveats.iter().map(|caveat| format!("\n- {caveat}")).collect();
    format!(
        "{}\n\n{changes}\n\nWhat a replay cannot know:{caveats}",
        format_table(&["", "USD", "CALLS"], totals.map(build_total_row))
    )
}

fn get_change_label(kind: ReplayChangeKind) -> &'static str {
    match kind {
        ReplayChangeKind::NewlyBlocked => "newly blocked",
        ReplayChangeKind::NewlyRequiresApproval => "newly needs approval",
        ReplayChangeKind::NewlyPaid => "newly paid",
    }
}
