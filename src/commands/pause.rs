//! `sentinel pause`: stops all payments. It reads only the policy's `[ledger]`, so other policy errors cannot block it.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use crate::cli::context::CommandContext;

pub(crate) fn run(context: &CommandContext) -> Result<()> {
    context.write_ledger(|transaction| transaction.set_paused(true, Timestamp::now()))?;
    context.print_report(&json!({ "paused": true }), |_| {
        "Payments are paused, from the next one on. Free traffic continues.".into()
    })
}
