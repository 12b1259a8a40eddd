//! `sentinel ca`: manages the certificate authority.

use anyhow::Result;
use sentinel_net::ca::CertificateAuthority;
use sentinel_util::hash::sha256_hex;
use serde_json::json;

use crate::cli::{confirm::OwnerArgs, context::CommandContext, output::escape_path};

#[derive(clap::Args)]
pub(crate) struct CaArgs {
    #[command(subcommand)]
    command: CaCommand,
}

#[derive(clap::Subcommand)]
enum CaCommand {
    /// Replace ca.pem and ca.key with a new CA; a running proxy reloads it automatically
    Rotate(OwnerArgs),
}

pub(crate) fn run(context: &CommandContext, args: CaArgs) -> Result<()> {
    let CaCommand::Rotate(owner) = &args.command;
    let home = &context.home;
    home.initialize()?;
    owner.confirm(context, "Delete the CA's key and make a new CA? Running agents will need a restart.")?;
    let sha256 = sha256_hex(&CertificateAuthority::rotate(home)?.certificates()[0]);
    let path = home.ca_certificate_path();
    context.print_report(&json!({ "ca": path, "sha256": sha256 }), |_| {
        format!(
            "The new CA is in {}, with SHA-256 {sha256}.\n\
             A running proxy uses it for new connections in about a second.\n\
             Restart the agents that are running, and replace the old CA wherever you installed or copied it.",
            escape_path(&path)
        )
    })
}
