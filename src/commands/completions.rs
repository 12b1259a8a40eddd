//! `sentinel completions`: prints a shell completion script.

use anyhow::Result;
use clap::CommandFactory;

use super::Cli;
use crate::cli::{context::CommandContext, output::print_line};

#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    /// The shell
    shell: clap_complete::Shell,
}

pub(crate) fn run(_context: &CommandContext, args: CompletionsArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "sentinel", &mut script);
    print_line(String::from_utf8(script)?.trim_end())
}
