//! `sentinel payments release`: stops counting a payment, after the owner confirms.

use anyhow::Result;
use jiff::Timestamp;
use sentinel_ledger::{
    manual_release::{find_releasable_payment, release_as_owner},
    payments::{PaymentRecord, PaymentState},
};

use crate::cli::{confirm::OwnerArgs, context::CommandContext, output::format_time};

#[derive(clap::Args)]
pub(crate) struct ReleaseArgs {
    /// The payment's id
    id: i64,
    /// The reason, which is stored with the payment
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub(super) fn run(context: &CommandContext, args: &ReleaseArgs) -> Result<()> {
    context.require_owner()?;
    let id = args.id;
    let payment = context.read_ledger(|transaction| find_releasable_payment(transaction, id))??;
    let question =
        format!("{} Release payment {id}, {} USD to {}?", format_risk(&payment), payment.amount_usd, payment.host);
    args.owner.confirm(context, &question)?;

    let payment = context
        .write_ledger(|transaction| release_as_owner(transaction, id, args.reason.as_deref(), Timestamp::now()))??;
    context.print_report(&payment, |payment| {
        format!("Released payment {id}: {} USD no longer counts.", payment.amount_usd)
    })
}

/// Explains why the seller may have received, or may still receive, the money of `payment`.
fn format_risk(payment: &PaymentRecord) -> String {
    match Timestamp::from_second(payment.valid_before) {
        _ if payment.state == PaymentState::Settled => "The seller reported this payment as settled.".into(),
        Ok(deadline) if deadline < Timestamp::now() => {
            "The payment has expired, but may have been settled before that.".into()
        }
        Ok(deadline) => format!("The seller can still settle it, until {} UTC.", format_time(deadline)),
        Err(_) => "The seller may still be able to settle it.".into(),
    }
}
