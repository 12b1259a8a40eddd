//! `sentinel attest verify`: verifies a bundle or a proof, and optionally its attestation on the chain.

use std::path::PathBuf;

use alloy_primitives::{Address, B256};
use anyhow::{Context as _, Result};
use jiff::Timestamp;
use sentinel_core::attest::{BundleHeader, eas::VerifiedAttestation};
use sentinel_ledger::bundle::{BundleError, VerifiedDocument, verify_document};
use serde::Serialize;

use super::{ConfiguredNode, EasNetwork, FileArgs, format_attestation, format_summary};
use crate::cli::{context::CommandContext, output::format_fields};

#[derive(clap::Args)]
pub(crate) struct VerifyArgs {
    /// A bundle or a proof
    #[arg(value_name = "FILE")]
    document: PathBuf,
    /// Require a signature by this address
    #[arg(long, value_name = "ADDRESS")]
    signer: Option<Address>,
    #[command(flatten)]
    files: FileArgs,
    /// Also check this EAS attestation of it, through the node under [rpc]
    #[arg(long, value_name = "UID")]
    attestation: Option<B256>,
    /// The address that must have made the attestation [default: the bundle's signer]
    #[arg(long, value_name = "ADDRESS", requires = "attestation")]
    attester: Option<Address>,
    /// The chain that has the attestation
    #[arg(long, value_enum, default_value_t, requires = "attestation")]
    network: EasNetwork,
}

#[derive(Serialize)]
struct VerifyReport {
    verified: bool,
    /// Whether the caller required a specific signer or attester.
    pinned: bool,
    #[serde(flatten)]
    document: VerifiedDocument,
    #[serde(skip_serializing_if = "Option::is_none")]
    attestation: Option<VerifiedAttestation>,
}

pub(super) fn run(context: &CommandContext, args: &VerifyArgs) -> Result<()> {
    let document = verify_document(&args.document, args.signer, args.files.hash_files()?)?;
    let attestation =
        args.attestation.map(|uid| verify_attestation(context, args, &document.summary.header, uid)).transpose()?;
    let pinned = args.signer.is_some() || args.attester.is_some();
    context.print_report(&VerifyReport { verified: true, pinned, document, attestation }, format_report)
}

fn verify_attestation(
    context: &CommandContext,
    args: &VerifyArgs,
    header: &BundleHeader,
    uid: B256,
) -> Result<VerifiedAttestation> {
    let attester = args
        .attester
        .or(header.signer)
        .context("the document is not signed, so specify the attester with --attester")?;
    let record = ConfiguredNode::load(context, args.network)?.call(async |node| node.fetch_attestation(uid).await)?;
    Ok(record.verify(header, attester, Timestamp::now()).map_err(BundleError::Verification)?)
}

fn format_report(report: &VerifyReport) -> String {
    let verdict = match &report.document.proven_item {
        Some(item) => format!("Verified: this item is in the bundle below.\n\n{}", format_fields(item)),
        None => "Verified: the bundle's items are those that its root commits to.".to_owned(),
    };
    let mut sections = vec![verdict, format_summary(&report.document.summary)];
    sections.extend(report.attestation.as_ref().map(format_attestation));
    if !report.pinned {
        sections.push(match report.document.summary.header.signer {
            Some(_) => "Anyone can sign a bundle. Give --signer to require the address that you expect.".into(),
            None => "It is not signed, so this shows nothing unless you know its hash from elsewhere.".into(),
        });
    }
    sections.join("\n\n")
}
