//! `sentinel check-file`: evaluates a file access against the guard rules.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use sentinel_guard::{FileAccessMode, GuardIntent};

use super::check_command::{EXIT_CODES_HELP, report_intent};
use crate::cli::context::CommandContext;

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES_HELP)]
pub(crate) struct CheckFileArgs {
    /// The file, which need not exist
    #[arg(long)]
    path: PathBuf,
    /// The kind of access
    #[arg(long, value_enum, default_value = "read")]
    operation: FileAccessMode,
}

pub(crate) fn run(context: &CommandContext, args: CheckFileArgs) -> Result<ExitCode> {
    report_intent(context, &GuardIntent::File { path: args.path, operation: args.operation })
}
