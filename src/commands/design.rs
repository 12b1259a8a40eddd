//! `sentinel design`: records alternative solutions to a problem, and a person's approval of one.

use anyhow::Result;
use sentinel_project::records::{
    design,
    design::{DesignAlternative, DesignDocument, NumberedAlternative},
    find_aggregate,
};

use crate::cli::{
    confirm::{OwnerArgs, OwnerConfirmation},
    context::CommandContext,
    output::TextBuilder,
    records::{NewRecordArgs, print_records},
};

#[derive(clap::Args)]
pub(crate) struct DesignArgs {
    #[command(subcommand)]
    command: DesignCommand,
    /// The design to work on [default: the newest]
    #[arg(long, global = true, value_name = "NAME")]
    design: Option<String>,
}

#[derive(clap::Subcommand)]
enum DesignCommand {
    /// Start a design
    Create {
        /// The design's title
        title: String,
        /// The problem that the design must solve
        #[arg(long, value_name = "TEXT")]
        problem: String,
        #[command(flatten)]
        record: NewRecordArgs,
    },
    /// Add an alternative solution, with its own interface
    Alternative {
        #[command(flatten)]
        alternative: DesignAlternative,
        /// Select this alternative
        #[arg(long)]
        select: bool,
    },
    /// Approve a design, which only a person can do
    Approve {
        /// The design [default: the newest]
        name: Option<String>,
        /// The reason for the approval
        #[arg(long, value_name = "TEXT")]
        note: String,
        /// The alternative to choose, such as A2 [default: the one that is selected]
        #[arg(long, value_name = "ID")]
        select: Option<String>,
        #[command(flatten)]
        owner: OwnerArgs,
    },
    /// Show a design and its alternatives
    Show {
        /// The design [default: the newest]
        name: Option<String>,
    },
    /// List the designs, newest first
    List,
}

pub(crate) fn run(context: &CommandContext, args: DesignArgs) -> Result<()> {
    let project = &context.open_project()?;
    let default_name = args.design.as_deref();
    match args.command {
        DesignCommand::Create { title, problem, record } => {
            let name = record.name.as_deref().or(default_name);
            let design = design::create_design(project, name, &title, &problem, &record.parents)?;
            context.print_report(&design, |design| format!("[OK] Created the design {}.", design.name))
        }
        DesignCommand::Alternative { alternative, select } => {
            let design = design::propose_alternative(project, default_name, &alternative, select)?;
            context.print_report(&design, |design| {
                let selection_note = if select { ", and selected it" } else { "" };
                format!("[OK] Added A{} to the design {}{selection_note}.", design.alternatives.len(), design.name)
            })
        }
        DesignCommand::Approve { name, note, select, owner } => {
            let name = name.as_deref().or(default_name);
            let confirmation = &OwnerConfirmation::new(context, &owner);
            let design = design::approve_design(project, name, &note, select.as_deref(), confirmation)?;
            context.print_report(&design, |design| format!("[OK] The design {} is approved.", design.name))
        }
        DesignCommand::Show { name } => {
            let design = find_aggregate(&project.read_log()?, name.as_deref().or(default_name))?;
            context.print_report(&design, format_design)
        }
        DesignCommand::List => print_records(context, &["DESIGN", "STATE", "ALTERNATIVES", "TITLE"], build_row),
    }
}

fn build_row(design: &DesignDocument) -> Vec<String> {
    let alternative_count = design.alternatives.len();
    vec![design.name.clone(), get_state_name(design).into(), alternative_count.to_string(), design.title.clone()]
}

fn get_state_name(design: &DesignDocument) -> &'static str {
    if design.approval.is_some() { "approved" } else { "draft" }
}

fn format_design(design: &DesignDocument) -> String {
    let mut text = TextBuilder::default();
    text.add_line(format!("Design {} ({}): {}", design.name, get_state_name(design), design.title));
    text.add_detail("problem", Some(&design.problem)).add_detail("a person confirmed", design.approval.as_ref());
    for NumberedAlternative { id, alternative } in &design.alternatives {
        let selected = if design.selected.as_ref() == Some(id) { " (selected)" } else { "" };
        text.add_line(format!("  {id}{selected} {}", alternative.title)).add_details(alternative);
    }
    text.build()
}
