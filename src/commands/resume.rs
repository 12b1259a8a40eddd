//! `sentinel resume`: allows payments again after `sentinel pause`.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use crate::cli::{confirm::OwnerArgs, context::CommandContext};

#[derive(clap::Args)]
pub(crate) struct ResumeArgs {
    #[command(flatten)]
    owner: OwnerArgs,
}

pub(crate) fn run(context: &CommandContext, args: ResumeArgs) -> Result<()> {
    let report = json!({ "paused": false });
    if !context.read_ledger(|transaction| transaction.is_paused())? {
        return context.print_report(&report, |_| "Payments were not paused.".into());
    }
    args.owner.confirm(context, "Resume payments?")?;
    context.write_ledger(|transaction| transaction.set_paused(false, Timestamp::now()))?;
    context.print_report(&report, |_| "Payments are resumed.".into())
}
