//! `sentinel swd apply`, `validate` and `undo`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use sentinel_project::{
    swd,
    swd::{EditBatch, EditOptions, EditReport, LATEST_BATCH, MalformedBatch},
};
use serde_json::json;

use super::{format_diffs, format_edit_report, get_edit_exit_code};
use crate::cli::{args::TimeoutArgs, context::CommandContext, input::read_file_or_stdin, output::format_count};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if the batch is malformed or cannot be done, 2 if a check fails, 3 if it is blocked, \
                        and 5 if it needs approval. No file has changed then."
)]
pub(crate) struct ApplyArgs {
    #[command(flatten)]
    source: BatchInputArgs,
    /// Show the diffs and run the checks, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Allow deletes, and changes to scripts, build files and whatever else needs approval
    #[arg(long)]
    allow_risky: bool,
    /// A command that must first pass in a scratch copy with the batch applied; may be repeated
    #[arg(long = "check", alias = "verify", value_name = "CMD")]
    checks: Vec<String>,
    /// Run the checks in .mythos/policy.json too
    #[arg(long)]
    run_checks: bool,
    #[command(flatten)]
    timeout: TimeoutArgs,
    /// The agent that wrote the batch, to be recorded with it
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// The model that wrote it
    #[arg(long, value_name = "ID")]
    model: Option<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct BatchInputArgs {
    /// Read the batch from standard input
    #[arg(long)]
    stdin: bool,
    /// Read it from a file
    #[arg(long)]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct UndoArgs {
    /// A prefix of the batch id; `latest` is the newest batch that is neither undone nor an undo
    #[arg(default_value = LATEST_BATCH)]
    id: String,
    /// Apply the undo; without this the diffs are only shown, and the exit code is 1
    #[arg(long)]
    yes: bool,
    /// Only show the diffs, and exit with 0 if the undo would succeed
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
}

pub(crate) fn apply_batch(context: &CommandContext, args: ApplyArgs) -> Result<ExitCode> {
    let ApplyArgs { source, dry_run, allow_risky, checks, run_checks, timeout, agent, model } = args;
    let options =
        EditOptions { dry_run, allow_risky, agent, model, checks, run_checks, timeout: Some(timeout.duration) };
    let report = match source.read_batch()? {
        Ok(batch) => context.create_editor()?.apply_batch(&batch, &options)?,
        Err(malformed) => EditReport::from_malformed(malformed, dry_run),
    };
    print_edit_report(context, report)
}

pub(crate) fn validate_batch(context: &CommandContext, source: &BatchInputArgs) -> Result<ExitCode> {
    let batch = match source.read_batch()? {
        Ok(batch) => batch,
        Err(malformed) => return print_edit_report(context, EditReport::from_malformed(malformed, true)),
    };
    let actions = batch.actions.iter().map(|action| json!({ "path": action.path, "operation": action.operation }));
    let report = json!({ "ok": true, "actions": actions.collect::<Vec<_>>(), "problems": [] });
    context.print_report(&report, |_| {
        format!("[OK] The batch is well formed, with {}.", format_count(batch.actions.len(), "action"))
    })?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn undo_batch(context: &CommandContext, args: &UndoArgs) -> Result<ExitCode> {
    let report = context.create_editor()?.undo(&args.id, !args.yes)?;
    let needs_confirmation = report.ok && !args.yes && !args.dry_run;
    let exit_code = print_edit_report(context, report)?;
    ensure!(!needs_confirmation, "nothing was undone; add --yes to do it");
    Ok(exit_code)
}

impl BatchInputArgs {
    fn read_batch(&self) -> Result<Result<EditBatch, MalformedBatch>> {
        Ok(swd::parse_input(&read_file_or_stdin(self.file.as_deref().unwrap_or(Path::new("-")))?))
    }
}

/// Prints `report`, with its diffs if it is a dry run, and returns the matching exit code.
fn print_edit_report(context: &CommandContext, mut report: EditReport) -> Result<ExitCode> {
    if !report.dry_run {
        for file in &mut report.files {
            file.diff = None;
        }
    }
    context
        .print_report(&report, |report| [format_diffs(report), vec![format_edit_report(report)]].concat().join("\n"))?;
    Ok(report.most_severe_code().map_or(ExitCode::SUCCESS, get_edit_exit_code))
}
