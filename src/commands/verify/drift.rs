//! `sentinel verify` without a subcommand: compares the files with the hashes in MEMORY.md.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::memory::{DriftCounts, DriftReport, MEMORY_FILE_NAME};
use sentinel_util::text::escape_unprintable;
use serde::Serialize;

use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{format_count, join_escaped_lines, print_stderr},
};

/// The maximum number of untracked files in the text output. `--json` lists every file.
const MAX_UNTRACKED_SHOWN: usize = 20;
const MAX_FAILURES_SHOWN: usize = 200;

#[derive(clap::Args)]
#[group(conflicts_with_all = ["receipt", "ci"])]
pub(crate) struct DriftArgs {
    /// Add no row to MEMORY.md
    #[arg(long)]
    dry_run: bool,
    /// Record the drifted and missing files as they are now
    #[arg(long, conflicts_with = "dry_run")]
    accept: bool,
}

impl DriftArgs {
    pub(crate) fn is_any_set(&self) -> bool {
        self.dry_run || self.accept
    }
}

#[derive(Serialize)]
struct DriftOutput {
    #[serde(flatten)]
    drift: DriftReport,
    /// Whether `--accept` recorded the current state of the changed and missing files in MEMORY.md.
    accepted: bool,
}

pub(super) fn run(context: &CommandContext, args: &DriftArgs) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let drift = DriftReport::compute(project, if context.json { usize::MAX } else { MAX_UNTRACKED_SHOWN })?;
    let accepted = args.accept && !drift.ok;
    if accepted {
        drift.accept_changes(project)?;
    } else if !args.dry_run
        && project.root.join(MEMORY_FILE_NAME).exists()
        && let Err(error) = drift.record_result(project)
    {
        // A failure to record the result does not change it.
        print_stderr(&escape_unprintable(&format!("[WARN] No row was added: {error}.")));
    }
    let output = DriftOutput { drift, accepted };
    context.print_report(&output, format_drift)?;
    Ok(to_exit_code(output.drift.ok || accepted, Failure::Unverified))
}

fn format_drift(DriftOutput { drift, accepted }: &DriftOutput) -> String {
    let DriftCounts { verified, unhashed, drifted, missing, untracked } = drift.summary;
    let format_omitted = |total: usize, listed: usize| {
        (total > listed).then(|| format!("And {} more, which --json lists.", total - listed))
    };
    let mut lines: Vec<_> = drift.untracked.iter().map(|path| format!("untracked  {path}")).collect();
    lines.extend(format_omitted(untracked, drift.untracked.len()));
    let failures = drift.drifted.iter().map(|file| format!("drifted    {} {}", file.path, file.reason));
    let failures = failures.chain(drift.missing.iter().map(|path| format!("missing    {path}")));
    lines.extend(failures.take(MAX_FAILURES_SHOWN).chain(format_omitted(drifted + missing, MAX_FAILURES_SHOWN)));
    lines.extend(drift.warnings.iter().map(|warning| format!("[WARN] {warning}.")));
    let unhashed_note = if unhashed > 0 { format!(" ({unhashed} with no hash)") } else { String::new() };
    let counts =
        format!("{verified} verified{unhashed_note}, {drifted} drifted, {missing} missing, {untracked} untracked.");
    lines.push(match drifted + missing {
        0 if verified == 0 => format!("[WARN] {MEMORY_FILE_NAME} records no file, so nothing was compared. {counts}"),
        0 => format!("[OK] {counts}"),
        failures if *accepted => format!("[OK] {counts} Recorded {} as found.", format_count(failures, "file")),
        _ => format!("[FAIL] {counts} If the changes are intended, `sentinel verify --accept` records them."),
    });
    join_escaped_lines(lines)
}
