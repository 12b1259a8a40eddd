//! `sentinel commands`: lists every command by group, with its one-line description.

use anyhow::Result;
use clap::CommandFactory;
use serde::Serialize;

use super::Cli;
use crate::cli::{context::CommandContext, help::COMMAND_GROUPS, output::format_table};

#[derive(Serialize)]
struct CommandEntry {
    group: &'static str,
    name: &'static str,
    about: String,
}

pub(super) fn run(context: &CommandContext) -> Result<()> {
    let cli = Cli::command();
    let build_entry =
        |group, name| Some(CommandEntry { group, name, about: cli.find_subcommand(name)?.get_about()?.to_string() });
    let names = COMMAND_GROUPS.iter().flat_map(|(group, names)| names.split(' ').map(move |name| (*group, name)));
    let entries: Vec<_> = names.filter_map(|(group, name)| build_entry(group, name)).collect();
    context.print_report(&entries, |entries| {
        let groups = entries.chunk_by(|first, second| first.group == second.group).map(|entries| {
            let rows = entries.iter().map(|entry| vec![format!("  {:13}", entry.name), entry.about.clone()]);
            format!("{}:\n{}", entries[0].group, format_table(&[], rows))
        });
        groups.collect::<Vec<_>>().join("\n\n")
    })
}
