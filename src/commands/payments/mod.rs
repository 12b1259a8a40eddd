//! `sentinel payments`: lists, shows, releases and decodes payments.

mod list;
mod release;

use std::io::Read;

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use sentinel_core::payment::{decode_header, x402::MAX_PAYMENT_BYTES};
use sentinel_ledger::payments::PaymentRecord;
use sentinel_proxy::reports::spend::describe_payment;
use sentinel_run::{control::ControlRequest, query::ReportQuery};

use crate::cli::{context::CommandContext, output::format_fields};

#[derive(clap::Args)]
pub(crate) struct PaymentsArgs {
    #[command(subcommand)]
    command: Option<PaymentsCommand>,
}

#[derive(clap::Subcommand)]
enum PaymentsCommand {
    /// List the latest payments, newest first
    List(list::ListArgs),
    /// Show every field of one payment
    Show {
        /// The payment's id
        id: i64,
    },
    /// Stop counting a payment that you know was not settled and will not be
    Release(release::ReleaseArgs),
    /// Decode a payment header, expired or not
    Decode {
        /// The value of a PAYMENT-SIGNATURE or X-PAYMENT header, or - to read it from standard input
        header_value: String,
    },
}

pub(crate) fn run(context: &CommandContext, args: PaymentsArgs) -> Result<()> {
    match args.command.unwrap_or_else(|| PaymentsCommand::List(list::ListArgs::default())) {
        PaymentsCommand::List(args) => list::run(context, args),
        PaymentsCommand::Release(args) => release::run(context, &args),
        PaymentsCommand::Show { id } => {
            let record: Option<PaymentRecord> = context.run_query(ReportQuery::Payment { id })?;
            context.print_report(&record.with_context(|| format!("there is no payment {id}"))?, format_fields)
        }
        PaymentsCommand::Decode { header_value } => print_decoded_header(context, header_value),
    }
}

/// Decodes and prints `header_value`, which is read from standard input if it is `-`.
fn print_decoded_header(context: &CommandContext, mut header_value: String) -> Result<()> {
    if header_value == "-" {
        header_value.clear();
        std::io::stdin().take(2 * MAX_PAYMENT_BYTES as u64).read_to_string(&mut header_value)?;
    }
    let header = header_value.trim();
    let description = match &context.parent_run {
        Some(parent_run) => {
            parent_run.connect_blocking()?.send_request(ControlRequest::DecodeHeader(header.to_owned()))?
        }
        None => {
            let payment = decode_header(header.as_bytes(), &context.policy.load_policy()?.assets, &[])?;
            describe_payment(&payment, Timestamp::now())
        }
    };
    context.print_report(&description, format_fields)
}
