//! `sentinel lineage`: pins the parents of a record, and reports whether they have changed.
//!
//! A parent is a record that another was derived from. Pinning a parent stores its current revision.

use anyhow::Result;
use sentinel_project::{
    lineage,
    lineage::{LineageKind, LineageRef},
    plan::Slug,
};
use sentinel_util::text::abbreviate_id;
use serde_json::json;

use crate::cli::{context::CommandContext, output::TextBuilder};

#[derive(clap::Subcommand)]
pub(crate) enum LineageCommand {
    /// Pin a parent at its current revision; repeat to accept its changes
    Attach {
        #[command(flatten)]
        child: ChildArgs,
        /// A record that it is derived from, such as design:export
        #[arg(long = "parent", value_name = "KIND:ID", required = true)]
        parents: Vec<LineageRef>,
    },
    /// Show whether each parent is current or stale; this blocks nothing
    Status(ChildArgs),
}

#[derive(clap::Args)]
pub(crate) struct ChildArgs {
    /// The record's kind: research, map, design, plan, outcome or review
    kind: LineageKind,
    /// The record's name
    id: Slug,
}

pub(crate) fn run(context: &CommandContext, command: LineageCommand) -> Result<()> {
    let (LineageCommand::Attach { child, .. } | LineageCommand::Status(child)) = &command;
    let project = context.open_project()?;
    let child = LineageRef { kind: child.kind, id: child.id.to_string() };
    let links = match &command {
        LineageCommand::Attach { parents, .. } => lineage::attach_parents(&project, &child, parents)?,
        LineageCommand::Status(_) => lineage::get_lineage_status(&project.read_log()?, &child)?,
    };
    let (status, headline) = if links.iter().any(|link| link.stale) {
        ("stale", format!("[WARN] {child} is stale: a parent has changed since it was pinned."))
    } else if links.is_empty() {
        ("none", format!("[OK] {child} has no parent."))
    } else {
        ("current", format!("[OK] {child} is current."))
    };
    context.print_report(&json!({ "child": child, "status": status, "parents": links }), |_| {
        let mut text = TextBuilder::default();
        text.add_line(headline);
        for link in &links {
            let state = if link.stale { "stale" } else { "current" };
            text.add_line(format!("  {} at {}: {state}", link.pin.parent, abbreviate_id(&link.pin.revision)));
        }
        text.build()
    })
}
