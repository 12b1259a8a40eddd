//! `sentinel swd` (Strict Write Discipline): applies a model's file edits atomically, and lists, verifies or reverts
//! them.

mod apply;
mod history;

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::swd::{EditErrorCode, EditReport, FileEditStatus};
use sentinel_util::text::{abbreviate_id, escape_unprintable};

use crate::cli::{
    context::CommandContext,
    error::Failure,
    output::{format_count, format_table},
};

#[derive(clap::Subcommand)]
pub(crate) enum SwdCommand {
    /// Apply a batch of FILE_ACTION blocks or JSON
    Apply(apply::ApplyArgs),
    /// Check that a batch is well formed, without looking at the project
    Validate(apply::BatchInputArgs),
    /// List the batches that have been applied, newest first
    List(history::ListArgs),
    /// Show a batch, with the hashes of its files
    Show(history::ShowArgs),
    /// Check the log, and that a batch's files are as it left them; exits with 4 if not
    Verify(history::BatchIdArgs),
    /// Revert a batch
    Undo(apply::UndoArgs),
}

pub(crate) fn run(context: &CommandContext, command: SwdCommand) -> Result<ExitCode> {
    match command {
        SwdCommand::Apply(args) => apply::apply_batch(context, args),
        SwdCommand::Validate(args) => apply::validate_batch(context, &args),
        SwdCommand::List(args) => history::list_batches(context, &args),
        SwdCommand::Show(args) => history::show_batch(context, &args),
        SwdCommand::Verify(args) => history::verify_batch(context, &args),
        SwdCommand::Undo(args) => apply::undo_batch(context, &args),
    }
}

/// Returns the exit code for a batch that was rejected with `code`.
pub(crate) fn get_edit_exit_code(code: EditErrorCode) -> ExitCode {
    match code {
        EditErrorCode::CheckFailed => Failure::CheckFailed.into(),
        EditErrorCode::Blocked => Failure::Blocked.into(),
        EditErrorCode::ApprovalRequired => Failure::ApprovalRequired.into(),
        EditErrorCode::Malformed | EditErrorCode::PreconditionFailed | EditErrorCode::WriteFailed => {
            Failure::Error.into()
        }
    }
}

/// Returns the escaped lines of each diff in `report`, with a warning after any diff that masks a secret.
pub(super) fn format_diffs(report: &EditReport) -> Vec<String> {
    let mut lines = Vec::new();
    for file in &report.files {
        let Some(diff) = &file.diff else { continue };
        lines.extend(escape_lines(diff));
        if file.unmasked_diff.is_some() {
            lines.push(format!("[WARN] {}: this diff masks what looks like a secret, which may be code.", file.path));
        }
    }
    lines
}

/// Formats the files, checks, errors and result of a batch.
pub(crate) fn format_edit_report(report: &EditReport) -> String {
    let mut lines = Vec::new();
    let rows = report.files.iter().map(|file| {
        let hashes = format!("{} -> {}", abbreviate_hash(&file.hash_before), abbreviate_hash(&file.hash_after));
        vec![get_status_name(file.status).into(), file.operation.as_str().into(), file.path.clone(), hashes]
    });
    if !report.files.is_empty() {
        lines.push(format_table(&[], rows));
    }
    for check in &report.checks {
        if check.passed {
            lines.push(format!("[OK] The check passed: {}", escape_unprintable(&check.command)));
        } else {
            lines.extend(escape_lines(&check.stdout).chain(escape_lines(&check.stderr)));
        }
    }
    lines.extend(report.errors.iter().map(|error| format!("[FAIL] {error}")));
    let changed = format_count(report.files.iter().filter(|file| file.status != FileEditStatus::Noop).count(), "file");
    lines.push(match (&report.batch_id, report.most_severe_code()) {
        (Some(id), _) => format!("[OK] Batch {id} changed {changed}."),
        (None, None) if report.dry_run => format!("[OK] It would change {changed}. Nothing was written."),
        (None, None) => "[OK] The batch changes no file.".into(),
        (None, Some(EditErrorCode::ApprovalRequired)) => {
            "No file was changed. A person can allow this with --allow-risky.".into()
        }
        (None, Some(_)) => "No file was changed.".into(),
    });
    lines.join("\n")
}

fn get_status_name(status: FileEditStatus) -> &'static str {
    match status {
        FileEditStatus::Verified => "verified",
        FileEditStatus::Noop => "noop",
        FileEditStatus::Planned => "planned",
        FileEditStatus::Failed => "failed",
        FileEditStatus::Skipped => "skipped",
    }
}

fn abbreviate_hash(hash: &Option<String>) -> &str {
    hash.as_deref().map_or("none", abbreviate_id)
}

/// Splits `text` into lines, and escapes their unprintable characters except tabs.
fn escape_lines(text: &str) -> impl Iterator<Item = String> {
    text.split_terminator('\n').map(|line| line.split('\t').map(escape_unprintable).collect::<Vec<_>>().join("\t"))
}
