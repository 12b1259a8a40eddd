//! `sentinel mandate`: creates, adds, lists, verifies and revokes spending mandates.

mod create;
mod format;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use alloy_primitives::Bytes;
use anyhow::{Context as _, Result, ensure};
use jiff::Timestamp;
use sentinel_core::{
    mandate::{
        InvalidReason, Mandate, MandateError,
        document::{MandateDocument, parse_mandate_id},
        lookup::{MandateIdPrefix, reject_mistyped_id},
    },
    policy::Policy,
};
use sentinel_proxy::gate::mandates::{MandateSummary, summarize_mandate};
use sentinel_util::text::{abbreviate_id, escape_unprintable};
use serde_json::json;

use self::format::{format_invalid_reason, format_mandate, format_mandate_list};
use crate::cli::{
    context::CommandContext,
    error::{Failure, format_error, to_exit_code},
    input::read_file_or_stdin,
};

#[derive(clap::Args)]
pub(crate) struct MandateArgs {
    #[command(subcommand)]
    command: MandateCommand,
}

#[derive(clap::Subcommand)]
enum MandateCommand {
    /// Sign a mandate with SENTINEL_MANDATE_KEY or a keystore, and store it; with no key, print typed data to sign
    Create(Box<create::CreateArgs>),
    /// List the mandates, with what each has spent
    List,
    /// Check whether a mandate is in force; exits with 4 if it is not
    Verify {
        /// A mandate's file (- for standard input), or the id of a stored one [default: all that are stored]
        mandate: Option<String>,
    },
    /// Store a mandate that was signed elsewhere
    Add {
        /// Its typed data, or - for standard input
        file: PathBuf,
        /// The wallet's signature, if the file lacks it
        #[arg(long, value_name = "0x...")]
        signature: Option<Bytes>,
    },
    /// Revoke a mandate permanently, whether it is stored or sent in a header
    Revoke {
        /// Its id, a prefix of its id, or its file
        mandate: String,
    },
}

pub(crate) fn run(context: &CommandContext, args: MandateArgs) -> Result<ExitCode> {
    let policy = &context.policy.load_policy()?;
    match args.command {
        MandateCommand::Create(args) => create::run(context, policy, *args).map(|()| ExitCode::SUCCESS),
        MandateCommand::List => print_stored_mandates(context, policy).map(|_| ExitCode::SUCCESS),
        MandateCommand::Verify { mandate: None } => {
            let summaries = print_stored_mandates(context, policy)?;
            Ok(to_exit_code(summaries.iter().all(|summary| summary.is_active), Failure::Unverified))
        }
        MandateCommand::Verify { mandate: Some(reference) } => verify_mandate(context, policy, &reference),
        MandateCommand::Add { file, signature } => add_mandate(context, policy, &file, signature),
        MandateCommand::Revoke { mandate } => revoke_mandate(context, policy, &mandate).map(|()| ExitCode::SUCCESS),
    }
}

/// Prints the summary of every stored mandate, and returns those summaries.
fn print_stored_mandates(context: &CommandContext, policy: &Policy) -> Result<Vec<MandateSummary>> {
    let summaries: Vec<_> = context.read_ledger(|transaction| {
        transaction
            .list_mandates()?
            .iter()
            .map(|mandate| summarize_mandate(transaction, policy, mandate, Timestamp::now()))
            .collect()
    })?;
    context.print_report(&summaries, |summaries| format_mandate_list(summaries))?;
    Ok(summaries)
}

fn verify_mandate(context: &CommandContext, policy: &Policy, reference: &str) -> Result<ExitCode> {
    let mandate = match resolve_mandate(context, reference) {
        Err(error) if error.is::<MandateError>() => return report_not_in_force(context, &format_error(error)),
        result => result?,
    };
    let summary =
        context.read_ledger(|transaction| summarize_mandate(transaction, policy, &mandate, Timestamp::now()))?;
    context.print_report(&summary, format_mandate)?;
    Ok(to_exit_code(summary.is_active, Failure::Unverified))
}

fn add_mandate(context: &CommandContext, policy: &Policy, path: &Path, signature: Option<Bytes>) -> Result<ExitCode> {
    let mut document = read_mandate_file(path)?;
    document.signature = signature.or(document.signature);
    ensure!(document.signature.is_some(), "the mandate has no signature; give one in --signature");
    let mandate = document.into_mandate()?;

    let summary =
        context.read_ledger(|transaction| summarize_mandate(transaction, policy, &mandate, Timestamp::now()))?;
    if let Some(InvalidReason::UntrustedSigner | InvalidReason::Revoked | InvalidReason::Expired) =
        summary.invalid_reason
    {
        return report_not_in_force(
            context,
            &format!("the mandate was not added: {}", format_invalid_reason(&summary)),
        );
    }
    context.write_ledger(|transaction| transaction.add_mandate(&mandate))?;
    context.print_report(&summary, format_mandate)?;
    Ok(ExitCode::SUCCESS)
}

/// Revokes the mandate that `reference` identifies.
///
/// Rejects a mistyped id or an edited file, which would appear to revoke a mandate that in fact stays in force.
fn revoke_mandate(context: &CommandContext, policy: &Policy, reference: &str) -> Result<()> {
    let stored_mandates = context.read_ledger(|transaction| transaction.list_mandates())?;
    let is_stored = |id: &str| stored_mandates.iter().any(|mandate| mandate.id == id);
    let id = match parse_mandate_id(reference.trim()) {
        Some(id) => id,
        None => {
            let mandate = resolve_mandate(context, reference)?;
            let is_authentic = is_stored(&mandate.id) || policy.payments.mandate_signers.contains(&mandate.signer);
            ensure!(is_authentic, "nothing was revoked: {}", InvalidReason::UntrustedSigner);
            mandate.id
        }
    };
    reject_mistyped_id(&id, &stored_mandates).context("nothing was revoked")?;

    context.write_ledger(|transaction| transaction.revoke_mandate(&id, Timestamp::now()))?;
    context.print_report(&json!({ "id": id, "status": "revoked", "was_stored": is_stored(&id) }), |_| {
        if is_stored(&id) {
            return format!("Mandate {} is revoked.", abbreviate_id(&id));
        }
        format!("No stored mandate has the id {id}. If one with that id is ever presented, it will not count.")
    })
}

/// Resolves `reference`, which is either a file or a prefix of a stored id. An existing file takes precedence.
fn resolve_mandate(context: &CommandContext, reference: &str) -> Result<Mandate> {
    let path = Path::new(reference);
    match MandateIdPrefix::parse(reference) {
        Some(prefix) if !path.exists() => {
            prefix.check_length()?;
            Ok(prefix.find_mandate(context.read_ledger(|transaction| transaction.list_mandates())?)?)
        }
        _ => Ok(read_mandate_file(path)?.into_mandate()?),
    }
}

fn read_mandate_file(path: &Path) -> Result<MandateDocument> {
    let text = read_file_or_stdin(path)?;
    MandateDocument::parse(text.as_bytes()).with_context(|| path.display().to_string())
}

fn report_not_in_force(context: &CommandContext, reason: &str) -> Result<ExitCode> {
    context.print_report(&json!({ "in_force": false, "error": reason }), |_| escape_unprintable(reason))?;
    Ok(Failure::Unverified.into())
}
