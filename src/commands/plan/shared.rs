//! The subcommands that plans and campaigns share: `list`, `show`, `switch` and `archive`.

use std::{collections::HashMap, process::ExitCode};

use anyhow::Result;
use sentinel_guard::check::explain_always_passes;
use sentinel_project::{
    plan,
    plan::{Plan, PlanKind, PlanSelector, PlanStatus, PlanStep, Slug},
};
use serde_json::json;

use super::format::{build_summary_json, format_next_action, format_plan_status, format_progress};
use crate::cli::{
    context::CommandContext,
    output::{format_count, format_table_or, join_escaped_lines},
};

/// The maximum number of warnings about checks that cannot fail.
const MAX_CHECK_WARNINGS: usize = 40;

#[derive(clap::Subcommand)]
pub(crate) enum SharedPlanCommand {
    /// List the plans or campaigns, with their progress
    List,
    /// Show what is proven, what is ready and what is next
    #[command(alias = "status")]
    Show {
        /// The name [default: the active one]
        name: Option<Slug>,
        /// Only the steps that can be started now
        #[arg(long)]
        ready: bool,
        /// Every step, however long the list
        #[arg(long)]
        all: bool,
    },
    /// Activate a plan or campaign, restoring it from the archive if necessary
    Switch {
        /// The name
        name: Slug,
    },
    /// Archive a plan or campaign, whether or not it is done
    Archive {
        /// The name [default: the active one]
        name: Option<Slug>,
    },
}

impl SharedPlanCommand {
    /// Uses `default_name` for a subcommand that was given no name.
    pub(crate) fn with_default_name(mut self, default_name: Option<&Slug>) -> Self {
        if let Self::Show { name, .. } | Self::Archive { name } = &mut self {
            *name = name.take().or(default_name.cloned());
        }
        self
    }
}

pub(crate) fn run(context: &CommandContext, kind: PlanKind, command: SharedPlanCommand) -> Result<ExitCode> {
    let project = &context.open_project()?;
    match command {
        SharedPlanCommand::List => {
            let plans = Plan::load_all(&project.read_log()?, kind)?;
            let summaries: Vec<_> = plans.iter().map(build_summary_json).collect();
            let empty_message = format!("There is no {} yet.", kind.name());
            context.print_report(&summaries, |_| format_table_or(&empty_message, &[], plans.iter().map(build_row)))?;
        }
        SharedPlanCommand::Show { name, ready, all } => {
            let log = project.read_log()?;
            let mut status = PlanStatus::compute(project, &log, Plan::find(&log, kind, name.as_ref())?)?;
            status.steps.retain(|step| step.ready || !ready);
            context.print_report(&status, |status| format_plan_status(status, all))?;
            log.ensure_intact()?;
        }
        SharedPlanCommand::Switch { name } => {
            let (mut log, mut plan) = PlanSelector { project, kind, name: Some(&name) }.load_for_update()?;
            plan::activate_plan(&mut log, &mut plan)?;
            context.print_report(&build_summary_json(&plan), |_| {
                join_escaped_lines([format!("[OK] Switched to {name}."), format_next_action(&plan)])
            })?;
        }
        SharedPlanCommand::Archive { name } => {
            let (mut log, mut plan) = PlanSelector { project, kind, name: name.as_ref() }.load_for_update()?;
            plan::archive_plan(&mut log, &mut plan)?;
            let marker = if plan.compute_progress().done { "[OK]" } else { "[WARN]" };
            context.print_report(&build_summary_json(&plan), |_| {
                format!("{marker} Archived {}, with {}.", plan.name, format_progress(&plan))
            })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn build_row(plan: &Plan) -> Vec<String> {
    let state = match (plan.active, plan.archived) {
        (true, _) => "active",
        (false, true) => "archived",
        (false, false) => "",
    };
    vec![plan.name.to_string(), state.into(), format_progress(plan), plan.goal.clone()]
}

/// Reports the steps of `plan` from `first_id` on as new, with warnings about whatever could prevent their completion.
pub(crate) fn report_added_steps(
    context: &CommandContext,
    plan: Plan,
    first_id: usize,
    headline: &str,
    mut warnings: Vec<String>,
) -> Result<ExitCode> {
    let new_steps = &plan.steps[first_id - 1..];
    warnings.extend(collect_step_warnings(&plan, new_steps));
    let mut report = build_summary_json(&plan);
    report["steps"] = json!(new_steps);
    report["warnings"] = json!(warnings);
    context.print_report(&report, |_| {
        let mut lines = vec![format!("[OK] {headline}")];
        lines.extend(warnings.iter().map(|warning| format!("[WARN] {warning}.")));
        lines.push(format_next_action(&plan));
        join_escaped_lines(lines)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn collect_step_warnings(plan: &Plan, steps: &[PlanStep]) -> Vec<String> {
    // Many steps can share one command, so each command is analyzed once.
    let mut analysis_cache = HashMap::new();
    let check_warnings = steps.iter().filter_map(|step| {
        let command = step.spec.verify_command.as_deref()?;
        let reason = analysis_cache.entry(command).or_insert_with(|| explain_always_passes(command)).as_ref()?;
        Some(format!(
            "The check of {} cannot fail, so it will never complete it: {reason}",
            plan.format_step_label(step)
        ))
    });
    let mut warnings: Vec<_> = check_warnings.take(MAX_CHECK_WARNINGS).collect();

    let unchecked_count = steps.iter().filter(|step| step.spec.verify_command.is_none()).count();
    if unchecked_count > 0 {
        let items = format_count(unchecked_count, plan.kind.item_name());
        warnings.push(format!(
            "No check is stored for {items}, so any passing check from `sentinel verify run` is accepted"
        ));
    }
    let marked_done_count = steps.iter().filter(|step| step.spec.is_marked_done).count();
    if marked_done_count > 0 {
        let items = format_count(marked_done_count, plan.kind.item_name());
        warnings.push(format!(
            "A checked box is not proof, so {items} marked as done will stay pending until verified; see `sentinel {} verify --all`",
            plan.kind.name()
        ));
    }
    warnings
}
