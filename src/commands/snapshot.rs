//! `sentinel snapshot`: records the hashes of the project's files.

use std::path::PathBuf;

use anyhow::Result;
use sentinel_agent::receipt::{ReceiptSnapshot, default_paths::get_default_snapshot_path, to_snapshot_path};
use sentinel_util::text::escape_unprintable;

use crate::cli::{
    context::CommandContext,
    output::{format_count, write_output_file},
};

#[derive(clap::Args)]
pub(crate) struct SnapshotArgs {
    /// The directory [default: the project]
    path: Option<PathBuf>,
    /// The output file [default: .sentinel/snapshot.local.json]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub(crate) fn run(context: &CommandContext, args: SnapshotArgs) -> Result<()> {
    let project = context.open_project_at(args.path.as_deref())?;
    let output_path = match args.out {
        Some(path) => path,
        None => {
            project.initialize()?;
            get_default_snapshot_path(&project)
        }
    };
    let snapshot = ReceiptSnapshot::capture(&project.root)?
        .exclude_paths(to_snapshot_path(&project.root, &output_path).as_slice());
    write_output_file(&output_path, &serde_json::to_string_pretty(&snapshot)?)?;
    context.print_report(&snapshot, |snapshot| {
        escape_unprintable(&format!(
            "[OK] Listed {} in {}.",
            format_count(snapshot.files.len(), "file"),
            output_path.display()
        ))
    })
}
