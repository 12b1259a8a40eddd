//! `sentinel workspace`: validates and shows a workspace of several git checkouts.

use anyhow::Result;
use sentinel_project::records::repositories;
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    output::{TextBuilder, format_variant},
};

#[derive(clap::Subcommand)]
pub(crate) enum WorkspaceCommand {
    /// Check .sentinel/workspace.json and workspace.local.json, and show their merged rules
    Show,
}

pub(crate) fn run(context: &CommandContext, WorkspaceCommand::Show: WorkspaceCommand) -> Result<()> {
    let (root, workspace) = repositories::load_workspace_config(&context.open_project()?)?;
    let mut report = json!(workspace);
    report["root"] = root.to_string_lossy().into();
    context.print_report(&report, |_| {
        let mut text = TextBuilder::default();
        let join_paths = |paths: &[String]| (!paths.is_empty()).then(|| paths.join(", "));
        text.add_line(format!("[OK] The workspace at {} is valid.", root.display()));
        text.add_detail("task isolation", Some(format_variant(workspace.task_isolation)));
        text.add_detail("frozen", join_paths(&workspace.frozen_paths));
        for (name, is_allowed) in &workspace.authorization {
            text.add_detail(name, Some(if *is_allowed { "authorized" } else { "not authorized" }));
        }
        for repository in &workspace.repositories {
            let primary = if repository.primary { " (primary)" } else { "" };
            text.add_line(format!("  {}{primary} at {}", repository.id, repository.path));
            text.add_detail("allowed", join_paths(&repository.allowed_paths));
        }
        text.build()
    })
}
