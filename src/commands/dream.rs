//! `sentinel dream`: replaces the old actions in MEMORY.md with a summary.

use anyhow::{Context as _, Result};
use sentinel_agent::llm::{LlmError, ProviderPreference};
use sentinel_core::model::EffortLevel;
use sentinel_project::memory::{
    COMPACTION_THRESHOLD_ROWS, MEMORY_FILE_NAME, MemoryCompaction, RECENT_ROW_COUNT, SummarySource,
};
use sentinel_util::text::escape_unprintable;
use serde::Serialize;

use crate::cli::{context::CommandContext, output::format_count};

#[derive(clap::Args)]
pub(crate) struct DreamArgs {
    /// Compact even if there are 100 rows or fewer
    #[arg(long)]
    force: bool,
    /// Show what would be compressed; call no model and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Default, Serialize)]
struct DreamReport {
    dry_run: bool,
    /// The number of rows before compaction.
    rows: usize,
    /// The number of rows that the summary replaces.
    compressed: usize,
    /// How the summary was generated.
    author: Option<SummarySource>,
    summary: Option<String>,
    /// The path of the file that preserves the original text, or `None` if nothing was written.
    archive: Option<String>,
}

pub(crate) fn run(context: &CommandContext, args: DreamArgs) -> Result<()> {
    let project = context.open_project()?;
    let (rows, compaction) = MemoryCompaction::prepare(&project, args.force)?;
    let mut report = DreamReport { dry_run: args.dry_run, rows, ..DreamReport::default() };
    let Some(compaction) = compaction else { return context.print_report(&report, format_report) };

    let model_summary = if args.dry_run { None } else { request_model_summary(context, &compaction)? };
    let (summary, source) =
        model_summary.unwrap_or_else(|| (compaction.digest.format_summary(), SummarySource::Digest));
    if !args.dry_run {
        report.archive = Some(compaction.apply(&summary, source)?);
    }
    report.compressed = compaction.digest.row_count;
    report.summary = Some(summary);
    report.author = Some(source);
    context.print_report(&report, format_report)
}

/// Asks a model to summarize the rows of `compaction`. Returns `None` if no model provider is configured.
fn request_model_summary(
    context: &CommandContext,
    compaction: &MemoryCompaction,
) -> Result<Option<(String, SummarySource)>> {
    let mut client = match context.create_model_client("dream", ProviderPreference::default()) {
        Err(error) if matches!(error.downcast_ref(), Some(LlmError::NoProvider(_))) => return Ok(None),
        result => result?,
    };
    compaction
        .request_summary(|instructions, digest| client.complete_prompt(instructions, digest, EffortLevel::Low))
        .map(Some)
        .with_context(|| format!("{MEMORY_FILE_NAME} was left as it is"))
}

fn format_report(DreamReport { rows, compressed, author, summary, archive, .. }: &DreamReport) -> String {
    let total_rows = format_count(rows, "row");
    let compressed_rows = format_count(compressed, "row");
    let verdict = match archive {
        None if *compressed > 0 => {
            format!("[OK] Would compress {compressed_rows} and keep the last {RECENT_ROW_COUNT}. Nothing was changed.")
        }
        None if *rows <= RECENT_ROW_COUNT => {
            format!(
                "[OK] Nothing to compress: {MEMORY_FILE_NAME} has {total_rows}, and the last {RECENT_ROW_COUNT} stay."
            )
        }
        None => format!(
            "[OK] {MEMORY_FILE_NAME} has {total_rows}; compaction runs above {COMPACTION_THRESHOLD_ROWS}, or with --force."
        ),
        Some(archive) => {
            format!(
                "[OK] Compressed {compressed_rows} and kept the last {RECENT_ROW_COUNT}. The old text is in {archive}."
            )
        }
    };
    let summary_lines = summary.as_deref().unwrap_or_default().lines();
    let mut lines: Vec<_> = summary_lines.map(|line| format!("  | {}", escape_unprintable(line))).collect();
    if archive.is_some() && *author == Some(SummarySource::Digest) {
        lines.push("[WARN] No model provider is set up, so the summary is a plain digest.".into());
    }
    lines.push(verdict);
    lines.join("\n")
}
