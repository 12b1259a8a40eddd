//! `sentinel check-network`: evaluates a host against the network rules.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_core::host::Host;
use sentinel_guard::GuardIntent;

use super::check_command::{EXIT_CODES_HELP, report_intent};
use crate::cli::context::CommandContext;

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES_HELP)]
pub(crate) struct CheckNetworkArgs {
    /// The host, which is not resolved
    #[arg(long, value_name = "HOST")]
    domain: Host,
}

pub(crate) fn run(context: &CommandContext, args: CheckNetworkArgs) -> Result<ExitCode> {
    report_intent(context, &GuardIntent::Host(args.domain))
}
