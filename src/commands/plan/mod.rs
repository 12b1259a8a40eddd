//! `sentinel plan`: creates, extends, imports and verifies plans.

pub(super) mod format;
pub(super) mod shared;
pub(super) mod verify;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use sentinel_agent::receipt::default_paths::get_default_snapshot_path;
use sentinel_project::{
    lineage,
    lineage::LineageRef,
    plan,
    plan::{
        PlanArchetype, PlanDraft, PlanKind, PlanSelector, Slug, StepPhase, StepSpec, import, import::TaskFileFormat,
    },
};

use super::step::StepRequirementArgs;
use crate::cli::{context::CommandContext, output::format_count};

#[derive(clap::Args)]
pub(crate) struct PlanArgs {
    #[command(subcommand)]
    command: PlanCommand,
}

#[derive(clap::Subcommand)]
enum PlanCommand {
    /// Create a plan, which becomes the active one
    Create {
        /// The plan's goal
        goal: String,
        /// The steps: [{"title": "...", "verify_command": "...", "depends_on": [1]}]
        #[arg(long, value_name = "JSON")]
        steps: Option<String>,
        /// A file that holds that JSON
        #[arg(long, value_name = "FILE", conflicts_with = "steps")]
        steps_file: Option<PathBuf>,
        /// The plan's name [default: derived from the goal]
        #[arg(long)]
        name: Option<String>,
        /// The plan's archetype; in a design-heavy plan, each build step needs a vertical slice
        #[arg(long, default_value = "direct", ignore_case = true)]
        archetype: PlanArchetype,
        /// The design that the plan implements
        #[arg(long, value_name = "NAME")]
        design: Option<Slug>,
        /// A record that it is derived from; may be repeated
        #[arg(long, value_name = "KIND:ID")]
        parent: Vec<LineageRef>,
    },
    /// Add a step at the end
    AddStep {
        /// The step's title
        title: String,
        /// The step's success criteria, as text
        #[arg(long, value_name = "TEXT")]
        criteria: Option<String>,
        /// The kind of work
        #[arg(long, ignore_case = true)]
        phase: Option<StepPhase>,
        /// {"result": "...", "files": [], "automated_checks": [], "manual_checks": []}
        #[arg(long, value_name = "JSON")]
        vertical_slice: Option<String>,
        /// The steps that must be completed first
        #[arg(long, value_name = "ID,...", value_delimiter = ',')]
        depends_on: Vec<usize>,
        #[command(flatten)]
        requirements: StepRequirementArgs,
        /// The plan [default: the active one]
        #[arg(long, value_name = "NAME")]
        plan: Option<Slug>,
    },
    /// Start a step and run its check, or verify all steps with --all; exits with 2 on a failure
    #[command(override_usage = "sentinel plan verify [OPTIONS] <ID | --all>")]
    Verify {
        #[command(flatten)]
        args: verify::VerifyStepArgs,
        /// The plan [default: the active one]
        #[arg(long, value_name = "NAME")]
        plan: Option<Slug>,
    },
    /// Create a plan from a task file from godplans, godaudits or spec-kit
    Import {
        /// The file [default: .godplans/PLAN.mdx, .godaudits/AUDIT.mdx or specs/*/tasks.md]
        path: Option<PathBuf>,
        /// The format of the task file to look for
        #[arg(long, ignore_case = true)]
        source: Option<TaskFileFormat>,
        /// The plan's name; required to import the same file again
        #[arg(long)]
        name: Option<Slug>,
    },
    #[command(flatten)]
    Shared(shared::SharedPlanCommand),
}

pub(crate) fn run(context: &CommandContext, args: PlanArgs) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let kind = PlanKind::Plan;
    match args.command {
        PlanCommand::Create { goal, steps, steps_file, name, archetype, design, parent: mut parents } => {
            let steps = match steps_file {
                Some(path) => plan::parse_steps(&import::read_task_file(&path)?, &path.to_string_lossy())?,
                None => plan::parse_steps(steps.as_deref().unwrap_or("[]"), "--steps")?,
            };
            parents.extend(design.map(|name| LineageRef { kind: lineage::LineageKind::Design, id: name.to_string() }));
            let name = name.map(|name| name.parse()).transpose().map_err(plan::PlanError::Name)?;
            let draft = PlanDraft { goal, name, archetype, steps, parents, ..PlanDraft::default() };
            let plan = plan::create_plan(project, &mut project.lock_log()?, draft)?;
            let mut headline = format!("Created plan {} with {}.", plan.name, format_count(plan.steps.len(), "step"));
            // A snapshot cannot be taken after the work, so the hint is given now.
            if !get_default_snapshot_path(project).exists() {
                headline += " For a receipt of the work, run `sentinel snapshot` before it begins.";
            }
            shared::report_added_steps(context, plan, 1, &headline, Vec::new())
        }
        PlanCommand::AddStep { title, criteria, phase, vertical_slice, depends_on, requirements, plan } => {
            let vertical_slice = vertical_slice.as_deref().map(plan::parse_slice).transpose()?;
            let step = StepSpec {
                title,
                success_criteria: criteria,
                phase,
                vertical_slice,
                depends_on,
                ..requirements.into_step_spec()
            };
            let (mut log, mut plan) = PlanSelector { project, kind, name: plan.as_ref() }.load_for_update()?;
            plan::add_steps(project, &mut log, &mut plan, vec![step])?;
            drop(log);
            let id = plan.steps.len();
            let headline = format!("Added step {id} to plan {}.", plan.name);
            shared::report_added_steps(context, plan, id, &headline, Vec::new())
        }
        PlanCommand::Verify { args, plan } => {
            verify::run(context, PlanSelector { project, kind, name: plan.as_ref() }, &args)
        }
        PlanCommand::Import { path, source, name } => {
            let (plan, warnings) = import::import_plan(project, path.as_deref(), source, name)?;
            let headline = format!("Imported {} as plan {}.", format_count(plan.steps.len(), "task"), plan.name);
            shared::report_added_steps(context, plan, 1, &headline, warnings)
        }
        PlanCommand::Shared(command) => shared::run(context, kind, command),
    }
}
