//! `sentinel ledger`: backs up, restores or moves the ledger.

use std::path::PathBuf;

use anyhow::Result;
use sentinel_ledger::{copy, relocation::move_ledger_to_postgres};
use sentinel_util::text::escape_unprintable;
use serde_json::json;

use crate::cli::{context::CommandContext, output::format_count};

#[derive(clap::Subcommand)]
pub(crate) enum LedgerCommand {
    /// Copy a consistent snapshot of the ledger to a new SQLite file, while proxies keep running
    Backup {
        /// A file that does not exist yet
        file: PathBuf,
    },
    /// Copy a backup into a ledger that has no records
    Restore {
        /// A file that `ledger backup` wrote
        file: PathBuf,
    },
    /// Move this home's SQLite ledger into the PostgreSQL database that the policy names
    Move,
}

pub(crate) fn run(context: &CommandContext, command: LedgerCommand) -> Result<()> {
    context.home.initialize()?;
    let location = context.get_ledger_location()?;
    let mut destination = location.to_string();
    let mut note = "";
    let row_counts = match command {
        LedgerCommand::Backup { file } => {
            destination = file.display().to_string();
            copy::create_backup(&location, &std::path::absolute(file)?)?
        }
        LedgerCommand::Restore { file } => copy::restore_backup(&file, &location)?,
        LedgerCommand::Move => {
            note = " The old file is kept with .moved after its name. Restart any proxy that was using it.";
            move_ledger_to_postgres(&location, &context.policy.path)?
        }
    };
    let payments = format_count(row_counts.get("payments").copied().unwrap_or_default(), "payment");
    context.print_report(&json!({ "to": destination, "rows": row_counts }), |_| {
        format!("Copied the ledger, with {payments}, to {}.{note}", escape_unprintable(&destination))
    })
}
