//! `sentinel directory import`: imports the scores of a directory from a trusted signer.

use std::{path::Path, process::ExitCode};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use sentinel_core::directory::DirectoryDocument;
use sentinel_ledger::directory_import::{import_verified_directory, validate_issue_date};

use super::{parse_signed_document, report_unverified};
use crate::cli::{context::CommandContext, input::read_file, output::format_count};

pub(super) fn run(context: &CommandContext, path: &Path) -> Result<ExitCode> {
    let (directory, signer) = match parse_signed_document(&read_file(path)?) {
        Ok((DirectoryDocument::Directory(directory), signer)) => (directory, signer),
        // Whoever supplies badges individually could withhold the unfavourable ones.
        Ok((DirectoryDocument::Badge(_), _)) => {
            bail!("{} is a badge, and only a whole directory can be imported", path.display())
        }
        Err(error) => return report_unverified(context, &error.to_string()),
    };
    ensure!(
        context.policy.load_policy()?.directory.signers.contains(&signer),
        "it is signed by {signer}, which is not among the signers under [directory] in {}",
        context.policy.path.display()
    );
    validate_issue_date(&directory, Timestamp::now())?;

    let summary = context.write_ledger(|transaction| import_verified_directory(transaction, signer, &directory))??;
    context.print_report(&summary, |summary| {
        if !summary.changed {
            return "This directory has been imported already.".into();
        }
        format!(
            "Imported the scores that {signer} issued for {} on {}.",
            format_count(summary.host_count, "host"),
            summary.issued
        )
    })?;
    Ok(ExitCode::SUCCESS)
}
