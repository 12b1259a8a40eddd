//! `sentinel campaign`: works through a long list of tasks, each verified like a plan's step.

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use sentinel_config::read_text_from;
use sentinel_project::{
    plan,
    plan::{PlanDraft, PlanError, PlanKind, PlanSelector, Slug, StepSpec, import},
};
use sentinel_util::text::escape_unprintable;
use serde_json::json;

use super::{
    plan::{
        format,
        shared::{self, SharedPlanCommand},
        verify,
    },
    step::{self, StepRequirementArgs, StepTransitionArgs},
};
use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{format_count, join_escaped_lines},
};

/// The number of most recent lessons that are printed with a task.
const MAX_LESSONS: usize = 50;

#[derive(clap::Args)]
pub(crate) struct CampaignArgs {
    #[command(subcommand)]
    command: CampaignCommand,
    /// The campaign [default: the active one]
    #[arg(long, global = true, value_name = "NAME")]
    campaign: Option<Slug>,
}

#[derive(clap::Subcommand)]
enum CampaignCommand {
    /// Create a campaign, which becomes the active one
    #[command(alias = "create")]
    Start {
        /// The campaign's goal
        goal: String,
        /// The campaign's name [default: derived from the goal]
        #[arg(long)]
        name: Option<Slug>,
        #[command(flatten)]
        tasks: TaskListArgs,
    },
    /// Add tasks at the end
    Add(TaskListArgs),
    /// Start the next task and print it, with the lessons so far; exits with 2 if none is ready and not all are done
    Next,
    /// Start a task and run its check, or verify all tasks with --all; exits with 2 on a failure
    Verify(verify::VerifyStepArgs),
    /// Start a task, complete it with evidence, or abandon it
    Task {
        #[command(flatten)]
        transition: StepTransitionArgs,
        /// A lesson to show with every later task
        #[arg(long, value_name = "TEXT")]
        lesson: Option<String>,
    },
    /// Record a lesson, which is shown with every later task
    Learn {
        /// A lesson to show with every later task
        lesson: String,
    },
    #[command(flatten)]
    Shared(SharedPlanCommand),
}

#[derive(clap::Args)]
#[command(mut_arg("verify", |verify| verify.help("The check of each task that has none; {task} stands for its title")))]
struct TaskListArgs {
    /// A file of tasks, or - for standard input: one on each line, a task file, or JSON as for --tasks
    #[arg(long)]
    file: Option<PathBuf>,
    /// A list of titles, or of steps as for `plan create`
    #[arg(long, value_name = "JSON", conflicts_with = "file")]
    tasks: Option<String>,
    /// One task; may be repeated
    #[arg(long, value_name = "TITLE")]
    task: Vec<String>,
    #[command(flatten)]
    requirements: StepRequirementArgs,
}

pub(crate) fn run(context: &CommandContext, args: CampaignArgs) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let kind = PlanKind::Campaign;
    let name = args.campaign.as_ref();
    let selector = PlanSelector { project, kind, name };
    match args.command {
        CampaignCommand::Start { goal, name, tasks } => {
            let (steps, warnings) = tasks.read_tasks(false)?;
            let draft = PlanDraft { kind, goal, name, steps, ..PlanDraft::default() };
            let plan = plan::create_plan(project, &mut project.lock_log()?, draft)?;
            let headline = format!("Started campaign {} with {}.", plan.name, format_count(plan.steps.len(), "task"));
            shared::report_added_steps(context, plan, 1, &headline, warnings)
        }
        CampaignCommand::Add(tasks) => add_tasks(context, selector, tasks),
        CampaignCommand::Next => start_next_task(context, selector),
        CampaignCommand::Verify(args) => verify::run(context, selector, &args),
        CampaignCommand::Task { transition, lesson } => {
            step::transition_step(context, selector, &transition, lesson.as_deref())
        }
        CampaignCommand::Learn { lesson } => {
            let (mut log, mut plan) = selector.load_for_update()?;
            plan::add_note(&mut log, &mut plan, &lesson)?;
            context.print_report(&format::build_summary_json(&plan), |_| {
                format!("[OK] {} has {}.", plan.name, format_count(plan.notes.len(), "lesson"))
            })?;
            Ok(ExitCode::SUCCESS)
        }
        CampaignCommand::Shared(command) => shared::run(context, kind, command.with_default_name(name)),
    }
}

fn add_tasks(context: &CommandContext, selector: PlanSelector, tasks: TaskListArgs) -> Result<ExitCode> {
    let (mut steps, warnings) = tasks.read_tasks(true)?;
    let (mut log, mut plan) = selector.load_for_update()?;
    let existing_count = plan.steps.len();
    let headline = format!("Added {} to {}.", format_count(steps.len(), "task"), plan.name);
    // The dependency ids in the list are relative to its first task, so they are offset.
    for id in steps.iter_mut().flat_map(|step| &mut step.depends_on).filter(|id| **id > 0) {
        *id = id.saturating_add(existing_count);
    }
    plan::add_steps(selector.project, &mut log, &mut plan, steps)?;
    drop(log);
    shared::report_added_steps(context, plan, existing_count + 1, &headline, warnings)
}

fn start_next_task(context: &CommandContext, selector: PlanSelector) -> Result<ExitCode> {
    let plan = plan::start_next_step(selector)?;
    let task = plan.find_next_step();
    let progress = plan.compute_progress();
    let lessons = &plan.notes[plan.notes.len().saturating_sub(MAX_LESSONS)..];
    let report =
        json!({ "name": plan.name, "goal": plan.goal, "task": task, "lessons": lessons, "progress": progress });
    context.print_report(&report, |_| {
        let Some(task) = task else {
            let marker = if progress.done { "[OK]" } else { "[FAIL]" };
            return escape_unprintable(&format!("{marker} {}", format::format_next_action(&plan)));
        };
        let mut lines = vec![
            format!("[OK] Task {} of {}: {}", task.id, progress.total, task.spec.title),
            format!("Goal: {}", plan.goal),
        ];
        lines.extend(format::format_step_details(task));
        lines.extend(lessons.iter().map(|lesson| format!("Lesson: {lesson}")));
        let verify_command = plan.format_verify_command(task);
        let complete_command = plan.format_transition_command(task, "completed \"RESULT\" [--lesson TEXT]");
        lines.push(format!("Do the work, run `{verify_command}`, and then `{complete_command}`."));
        join_escaped_lines(lines)
    })?;
    Ok(to_exit_code(task.is_some() || progress.done, Failure::CheckFailed))
}

impl TaskListArgs {
    /// Returns the tasks from `--file`, `--tasks` and `--task`, and the parser's warnings.
    ///
    /// An empty list is an error if `requires_task` is set or if it came from a file.
    fn read_tasks(self, requires_task: bool) -> Result<(Vec<StepSpec>, Vec<String>)> {
        let (mut tasks, warnings) = match &self.file {
            Some(path) if path.as_os_str() == "-" => {
                import::parse_task_list(&read_text_from(io::stdin())?, "standard input")?
            }
            Some(path) => import::parse_task_list(&import::read_task_file(path)?, &path.to_string_lossy())?,
            None => import::parse_task_list(self.tasks.as_deref().unwrap_or_default(), "--tasks")?,
        };
        tasks.extend(self.task.into_iter().map(|title| StepSpec { title, ..StepSpec::default() }));
        if tasks.is_empty() && (requires_task || self.file.is_some()) {
            return Err(PlanError::Invalid("there is no task in --file, --tasks or --task".into()).into());
        }
        let StepRequirementArgs { verify, freeze_tests, fail_first } = self.requirements;
        let tasks = tasks.into_iter().map(|mut task| {
            task.freeze_tests |= freeze_tests;
            task.fail_first |= fail_first;
            import::apply_default_check(task, verify.as_deref())
        });
        Ok((tasks.collect::<Result<_, _>>()?, warnings))
    }
}
