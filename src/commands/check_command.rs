//! `sentinel check-command`: evaluates a shell command against the guard rules.

use std::{io, process::ExitCode};

use anyhow::{Context as _, Result, ensure};
use sentinel_config::read_text_from;
use sentinel_guard::GuardIntent;

use crate::cli::{context::CommandContext, error::get_decision_exit_code};

pub(super) const EXIT_CODES_HELP: &str = "Exits with 0 if it is allowed, 3 if blocked, and 5 if it needs approval.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES_HELP)]
pub(crate) struct CheckCommandArgs {
    /// The shell command; several words are joined by spaces, and - reads it from standard input
    #[arg(required = true, value_name = "COMMAND")]
    words: Vec<String>,
}

pub(crate) fn run(context: &CommandContext, args: CheckCommandArgs) -> Result<ExitCode> {
    let mut command = args.words.join(" ");
    if command == "-" {
        command = read_text_from(io::stdin()).context("cannot read the command")?;
    }
    ensure!(!command.trim().is_empty(), "the command is empty");
    report_intent(context, &GuardIntent::Command(command))
}

/// Evaluates `intent`, prints the verdict, and returns the matching exit code.
pub(super) fn report_intent(context: &CommandContext, intent: &GuardIntent) -> Result<ExitCode> {
    let verdict = context.check_intent(intent)?;
    context.print_report(&verdict, |verdict| format!("{}: {}", verdict.decision.as_str(), verdict.message))?;
    Ok(get_decision_exit_code(verdict.decision))
}
