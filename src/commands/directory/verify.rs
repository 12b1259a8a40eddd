//! `sentinel directory verify`: checks the signature of a directory or a badge.

use std::{path::Path, process::ExitCode};

use alloy_primitives::Address;
use anyhow::Result;
use jiff::civil::Date;
use sentinel_core::directory::{DirectoryDocument, DirectoryFormat, DirectoryProvider};
use serde::Serialize;

use super::{parse_signed_document, report_unverified};
use crate::cli::{context::CommandContext, input::read_file, output::format_count};

#[derive(Serialize)]
struct VerifyReport<'a> {
    verified: bool,
    format: DirectoryFormat,
    signer: String,
    /// Whether the policy's `[directory] signers` includes the signer.
    signer_listed: bool,
    issued: Date,
    providers: &'a [DirectoryProvider],
}

pub(crate) fn run(context: &CommandContext, file: &Path, expected_signer: Option<Address>) -> Result<ExitCode> {
    let (document, signer) = match parse_signed_document(&read_file(file)?) {
        Ok(signed_document) => signed_document,
        Err(error) => return report_unverified(context, &error.to_string()),
    };
    if let Some(expected_signer) = expected_signer
        && expected_signer != signer
    {
        return report_unverified(context, &format!("it is signed by {signer}, not by {expected_signer}"));
    }
    let (format, issued) = match &document {
        DirectoryDocument::Directory(directory) => (DirectoryFormat::Directory, directory.issued),
        DirectoryDocument::Badge(badge) => (DirectoryFormat::Badge, badge.issued),
    };
    let signer_listed = context.policy.load_policy()?.directory.signers.contains(&signer);
    let signer = signer.to_string();
    let providers = document.providers();
    let report = VerifyReport { verified: true, format, signer, signer_listed, issued, providers };
    context.print_report(&report, |report| {
        let trust_note = match (signer_listed, expected_signer) {
            (true, _) => " That is one of your signers.",
            (false, Some(_)) => "",
            (false, None) => " Anyone can sign, and that address is not one of your signers.",
        };
        let description = describe_document(&document);
        format!("Verified: {description}, issued on {issued}.\nIt is signed by {}.{trust_note}", report.signer)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn describe_document(document: &DirectoryDocument) -> String {
    match document {
        DirectoryDocument::Directory(directory) => {
            format!("a directory of {}", format_count(directory.providers.len(), "provider"))
        }
        DirectoryDocument::Badge(badge) => {
            let DirectoryProvider { domain, score, testnet, .. } = &badge.provider;
            let network = if *testnet { " on testnets" } else { "" };
            format!("a badge that gives {domain} a RouteScore of {score}{network}")
        }
    }
}
