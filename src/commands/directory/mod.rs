//! `sentinel directory`: builds, verifies and imports signed directories of providers.

mod build;
mod import;
mod verify;

use std::{path::PathBuf, process::ExitCode};

use alloy_primitives::Address;
use anyhow::Result;
use sentinel_core::directory::{DirectoryDocument, DirectoryVerificationError};

use crate::cli::{context::CommandContext, error::Failure};

#[derive(clap::Args)]
pub(crate) struct DirectoryArgs {
    #[command(subcommand)]
    command: DirectoryCommand,
}

#[derive(clap::Subcommand)]
enum DirectoryCommand {
    /// Write approximate statistics for each paid host, as JSON, a page and badges; nothing is uploaded
    Build(build::BuildArgs),
    /// Check the signature on a directory or a badge
    #[command(after_help = "Exits with 4 if it does not verify.")]
    Verify {
        /// A directory.json, or a badge's .json or .svg
        file: PathBuf,
        /// Accept only this signer
        #[arg(long, value_name = "ADDRESS")]
        signer: Option<Address>,
    },
    /// Use a directory from one of the policy's signers to set initial scores
    #[command(after_help = "Exits with 4 if it does not verify.")]
    Import {
        /// A signed directory.json
        file: PathBuf,
    },
}

pub(crate) fn run(context: &CommandContext, args: DirectoryArgs) -> Result<ExitCode> {
    match args.command {
        DirectoryCommand::Build(args) => build::run(context, args).map(|()| ExitCode::SUCCESS),
        DirectoryCommand::Verify { file, signer } => verify::run(context, &file, signer),
        DirectoryCommand::Import { file } => import::run(context, &file),
    }
}

/// Parses `text`, and returns the document with the address that signed it.
fn parse_signed_document(text: &str) -> Result<(DirectoryDocument, Address), DirectoryVerificationError> {
    let document = DirectoryDocument::parse(text)?;
    let signer = document.verify()?;
    Ok((document, signer))
}

fn report_unverified(context: &CommandContext, reason: &str) -> Result<ExitCode> {
    context.print_report(&serde_json::json!({ "verified": false, "reason": reason }), |_| {
        format!("Not verified: {reason}.")
    })?;
    Ok(Failure::Unverified.into())
}
