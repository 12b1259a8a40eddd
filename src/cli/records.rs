//! Options and output that the commands for project records share.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::{ProjectLog, lineage::LineageRef, memory::MemoryContents, records, records::Aggregate};
use sentinel_util::text::escape_unprintable;
use serde::Serialize;

use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{format_table_or, print_stderr},
};

#[derive(clap::Args)]
pub(crate) struct NewRecordArgs {
    /// A unique name [default: derived from the text]
    #[arg(long)]
    pub name: Option<String>,
    /// A record that this one is derived from, such as research:parsers
    #[arg(long = "parent", value_name = "KIND:ID")]
    pub parents: Vec<LineageRef>,
}

/// Prints every record of type `T` in the project, newest first.
pub(crate) fn print_records<T: Aggregate + Serialize>(
    context: &CommandContext,
    header: &[&str],
    build_row: impl Fn(&T) -> Vec<String>,
) -> Result<()> {
    let records = records::iter_aggregates(&context.open_project()?.read_log()?).collect::<Result<Vec<T>, _>>()?;
    context.print_report(&records, |records| {
        format_table_or(&format!("There is no {} yet.", T::KIND), header, records.iter().map(build_row))
    })
}

/// Prints a warning for the lines of MEMORY.md that could not be parsed.
pub(crate) fn print_memory_warnings(contents: &MemoryContents) {
    for warning in contents.collect_warnings() {
        print_stderr(&escape_unprintable(&format!("[WARN] {warning}.")));
    }
}

/// Returns the exit code of a command that prints its report even if `log` is corrupt.
pub(crate) fn get_log_exit_code(log: &ProjectLog) -> ExitCode {
    to_exit_code(log.corruption().is_none(), Failure::Unverified)
}
