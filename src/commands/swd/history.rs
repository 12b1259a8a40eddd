//! `sentinel swd list`, `show` and `verify`.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::swd::{AppliedBatch, BatchVerification, EditVerificationStatus, FileReceipt, LATEST_BATCH};
use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde_json::json;

use super::abbreviate_hash;
use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{format_table, format_time},
};

const FILE_COLUMNS: [&str; 5] = ["Operation", "Path", "Before", "After", "Description"];
const MAX_LISTED_CHARS: usize = 60;

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// The maximum number of batches to list
    #[arg(long, default_value_t = 20, value_name = "N")]
    limit: usize,
}

#[derive(clap::Args)]
pub(crate) struct BatchIdArgs {
    /// A prefix of the batch id
    #[arg(default_value = LATEST_BATCH)]
    id: String,
}

#[derive(clap::Args)]
pub(crate) struct ShowArgs {
    #[command(flatten)]
    batch: BatchIdArgs,
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub(crate) fn list_batches(context: &CommandContext, args: &ListArgs) -> Result<ExitCode> {
    let mut batches = context.create_editor()?.list_batches()?;
    let total = batches.len();
    batches.truncate(args.limit);
    context.print_report(&json!({ "batches": batches, "total": total }), |_| {
        let rows = batches.iter().map(build_list_row);
        let table = format_table(&["Batch", "Time", "Files", "State", "Agent", "About"], rows);
        match total - batches.len() {
            _ if total == 0 => "No batch has been applied.".into(),
            0 => table,
            omitted_count => format!("{table}\nAnd {omitted_count} more; raise --limit to see them."),
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn build_list_row(AppliedBatch { applied_at, receipt, undone_by }: &AppliedBatch) -> Vec<String> {
    let description = receipt.summary.as_ref().or(receipt.files.first().map(|file| &file.description));
    let state = if undone_by.is_some() { "undone" } else { "applied" };
    vec![
        receipt.batch_id.clone(),
        format_time(*applied_at),
        receipt.files.len().to_string(),
        state.into(),
        receipt.agent.clone().unwrap_or_default(),
        truncate_chars(description.map_or("", String::as_str), MAX_LISTED_CHARS).into(),
    ]
}

pub(crate) fn show_batch(context: &CommandContext, args: &ShowArgs) -> Result<ExitCode> {
    context.print_report(&context.create_editor()?.find_batch(&args.batch.id)?, |batch| {
        let batch_rows = build_batch_rows(batch);
        let files = batch.receipt.files.iter().map(build_file_row);
        if args.markdown {
            format!(
                "## Batch of edits\n\n{}\n\n{}",
                format_markdown_table(&["Field", "Value"], batch_rows),
                format_markdown_table(&FILE_COLUMNS, files)
            )
        } else {
            format!("{}\n\n{}", format_table(&[], batch_rows), format_table(&FILE_COLUMNS, files))
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn verify_batch(context: &CommandContext, args: &BatchIdArgs) -> Result<ExitCode> {
    let verification = context.create_editor()?.verify_batch(&args.id)?;
    context.print_report(&verification, |BatchVerification { ok, batch_id: batch, files }| {
        let rows = files.iter().map(|file| vec![get_status_name(file.status).into(), file.path.clone()]);
        let (marker, verb) = if *ok { ("[OK]", "are") } else { ("[FAIL]", "are no longer") };
        format!(
            "{}\n{marker} The files {verb} as batch {} left them.",
            format_table(&[], rows),
            escape_unprintable(batch)
        )
    })?;
    Ok(to_exit_code(verification.ok, Failure::Unverified))
}

fn get_status_name(status: EditVerificationStatus) -> &'static str {
    match status {
        EditVerificationStatus::Verified => "verified",
        EditVerificationStatus::Drifted => "drifted",
        EditVerificationStatus::Missing => "missing",
    }
}

fn build_batch_rows(AppliedBatch { applied_at, receipt, undone_by }: &AppliedBatch) -> Vec<Vec<String>> {
    let values = [
        ("batch", &Some(receipt.batch_id.clone())),
        ("time", &Some(format_time(*applied_at))),
        ("undoes", &receipt.reverted_batch_id),
        ("undone by", undone_by),
        ("agent", &receipt.agent),
        ("model", &receipt.model),
        ("request", &receipt.request),
        ("summary", &receipt.summary),
        ("commit", &receipt.commit),
    ];
    let checks = receipt.checks.iter().map(|check| vec!["check".into(), check.clone()]);
    values.into_iter().filter_map(|(name, value)| Some(vec![name.into(), value.clone()?])).chain(checks).collect()
}

fn build_file_row(file: &FileReceipt) -> Vec<String> {
    [
        file.operation.as_str(),
        &file.path,
        abbreviate_hash(&file.hash_before),
        abbreviate_hash(&file.hash_after),
        &file.description,
    ]
    .map(String::from)
    .into()
}

/// Formats a Markdown table. Each cell is a code span, so that it cannot become a link, a mention or HTML.
fn format_markdown_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let format_cell = |cell: &String| format!("`{}`", escape_unprintable(cell).replace('`', "'").replace('|', "∣"));
    let rows =
        rows.into_iter().map(|row| format!("\n| {} |", row.iter().map(format_cell).collect::<Vec<_>>().join(" | ")));
    format!("| {} |\n|{}{}", header.join(" | "), "---|".repeat(header.len()), rows.collect::<String>())
}
