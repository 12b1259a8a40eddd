//! `sentinel policy`: checks a policy file, or replays recorded payments against one.

mod check;
mod replay;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use crate::cli::context::CommandContext;

#[derive(clap::Args)]
pub(crate) struct PolicyArgs {
    #[command(subcommand)]
    command: PolicyCommand,
}

#[derive(clap::Subcommand)]
enum PolicyCommand {
    /// Load a policy as the proxy would, and summarize it; exits with 2 if it does not load
    Check {
        /// The file [default: the policy in use]
        file: Option<PathBuf>,
    },
    /// Show in dollars what another policy would have changed in the recorded payments and refusals
    Replay(replay::ReplayArgs),
}

pub(crate) fn run(context: &CommandContext, args: PolicyArgs) -> Result<ExitCode> {
    match args.command {
        PolicyCommand::Check { file } => check::run(context, file),
        PolicyCommand::Replay(args) => replay::run(context, args).map(|()| ExitCode::SUCCESS),
    }
}
