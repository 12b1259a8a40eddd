//! `sentinel fanout`: runs agents in parallel worktrees, and merges their work.

use std::{path::Path, process::ExitCode};

use anyhow::{Result, anyhow};
use sentinel_agent::{
    fanout,
    fanout::{
        FanoutMergeOptions, FanoutMergeResult, FanoutSpec, FanoutState, FanoutTask, FanoutTaskResult, FanoutTaskSpec,
        MergeRefusal, RetainedArtifact,
    },
};
use sentinel_config::parse_json;
use sentinel_core::money::Usd;
use sentinel_project::{Project, plan::Slug};
use sentinel_util::text::{abbreviate_id, escape_unprintable};
use serde_json::json;

use super::outcome::format_agent_run;
use crate::cli::{
    args::{AgentLaunchArgs, ScopeArgs, TimeoutArgs},
    context::CommandContext,
    error::{Failure, report_rejection, to_exit_code},
    input::read_file,
    output::{format_count, format_last_lines},
};

const MAX_OUTPUT_LINES: usize = 15;

#[derive(clap::Subcommand)]
pub(crate) enum FanoutCommand {
    /// Run agents in parallel, each in its own worktree; exits with 2 if one of them fails
    Run(Box<RunArgs>),
    /// Show how each task ended, and whether it is merged
    Status(FanoutNameArgs),
    /// Show the files that each task changed, and what its agent printed
    Results(FanoutNameArgs),
    /// Merge the tasks, check the result, and only then update your branch; exits with 2 on a conflict or a failure
    Merge {
        #[command(flatten)]
        selector: FanoutNameArgs,
        /// Only these tasks
        #[arg(long = "task", value_name = "A,B", value_delimiter = ',')]
        tasks: Vec<Slug>,
        /// A check for the merged tree, besides any that the fanout has
        #[arg(long, value_name = "CMD")]
        verify: Option<String>,
        #[command(flatten)]
        timeout: TimeoutArgs,
    },
    /// Remove the worktrees and the merged branches; other work stays on its branch
    Clean {
        #[command(flatten)]
        selector: FanoutNameArgs,
        /// Remove a worktree even if it holds files that git ignores
        #[arg(long)]
        discard_ignored: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct FanoutNameArgs {
    /// The fanout [default: the newest]
    name: Option<Slug>,
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// The goal that all the agents share
    goal: Option<String>,
    /// The command of one task; its prompt is on standard input, and in the file $AGENT_BRIEF
    #[arg(long = "agent", value_name = "CMD", required_unless_present = "tasks")]
    agents: Vec<String>,
    /// Tasks as [{"agent", "name", "goal", "budget"}], or a file that holds them
    #[arg(long, value_name = "JSON|FILE")]
    tasks: Option<String>,
    /// The budget of each task that does not set its own
    #[arg(long, value_name = "USD", allow_hyphen_values = true)]
    budget: Option<Usd>,
    /// The check that the merged tree has to pass
    #[arg(long, value_name = "CMD")]
    verify: Option<String>,
    #[command(flatten)]
    paths: ScopeArgs,
    /// The fanout's name [default: derived from the goal]
    #[arg(long)]
    name: Option<Slug>,
    #[command(flatten)]
    timeout: TimeoutArgs,
    #[command(flatten)]
    launch: AgentLaunchArgs,
}

pub(crate) fn run(context: &CommandContext, command: FanoutCommand) -> Result<ExitCode> {
    let project = context.open_project()?;
    project.read_log()?.ensure_intact()?;
    report_rejection(context, dispatch_command(context, &project, command))
}

fn dispatch_command(context: &CommandContext, project: &Project, command: FanoutCommand) -> Result<ExitCode> {
    let print_fanout = |selector: FanoutNameArgs, is_detailed| {
        let fanout = FanoutState::find(&project.read_log()?, selector.name.as_ref())?;
        context.print_report(&fanout, |fanout| {
            format_fanout(fanout, is_detailed, fanout::is_locked(project, &fanout.name))
        })
    };
    match command {
        FanoutCommand::Run(args) => return run_fanout(context, project, *args),
        FanoutCommand::Status(selector) => print_fanout(selector, false)?,
        FanoutCommand::Results(selector) => print_fanout(selector, true)?,
        FanoutCommand::Merge { selector, tasks, verify, timeout } => {
            let options = FanoutMergeOptions {
                name: selector.name.as_ref(),
                tasks: &tasks,
                verify_command: verify.as_deref(),
                timeout: timeout.duration,
            };
            let merge = fanout::merge_fanout(project, options)?;
            context.print_report(&merge, format_merge)?;
            return Ok(to_exit_code(merge.commit.is_some(), Failure::CheckFailed));
        }
        FanoutCommand::Clean { selector, discard_ignored } => {
            let (name, retained) = fanout::clean_fanout(project, selector.name.as_ref(), discard_ignored)?;
            context.print_report(&json!({ "name": name, "kept": retained }), |_| {
                let lines =
                    retained.iter().map(format_retained).chain([format!("[OK] Cleaned up after the fanout {name}.")]);
                lines.collect::<Vec<_>>().join("\n")
            })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn run_fanout(context: &CommandContext, project: &Project, args: RunArgs) -> Result<ExitCode> {
    let mut tasks: Vec<_> =
        args.agents.into_iter().map(|agent| FanoutTaskSpec { name: None, agent, goal: None, budget: None }).collect();
    if let Some(argument) = &args.tasks {
        tasks.extend(parse_tasks_argument(argument)?);
    }
    let scope = args.paths.parse_scope(project)?;
    let spec = FanoutSpec {
        name: args.name,
        goal: args.goal,
        verify_command: args.verify,
        default_budget: args.budget,
        scope,
        tasks,
    };
    let launcher = args.launch.create_launcher(context, project, fanout::list_protected_paths(project)?)?;

    let (fanout, uncommitted_file) = fanout::run_fanout(project, spec, &launcher, args.timeout.duration)?;
    if let Some(file) = uncommitted_file {
        let file = escape_unprintable(&file);
        context.print_progress(&format!(
            "[WARN] The agents started from your last commit, without your changes to {file}."
        ))?;
    }
    context.print_report(&fanout, |fanout| format_fanout(fanout, false, false))?;
    Ok(to_exit_code(
        fanout.tasks.iter().all(|task| task.result.as_ref().is_some_and(has_succeeded)),
        Failure::CheckFailed,
    ))
}

/// Parses the value of `--tasks`, which is either JSON or the path of a JSON file.
fn parse_tasks_argument(argument: &str) -> Result<Vec<FanoutTaskSpec>> {
    if argument.trim_start().starts_with(['[', '{']) {
        return parse_json(argument).map_err(|error| anyhow!("--tasks: {error}"));
    }
    parse_json(&read_file(Path::new(argument))?).map_err(|error| anyhow!("{argument}: {error}"))
}

fn has_succeeded(result: &FanoutTaskResult) -> bool {
    result.error.is_none() && result.agent_run.as_ref().is_some_and(|agent_run| agent_run.exit_code == 0)
}

fn format_fanout(fanout: &FanoutState, is_detailed: bool, is_running: bool) -> String {
    let mut lines: Vec<_> = fanout.tasks.iter().flat_map(|task| format_task(task, is_detailed, is_running)).collect();
    lines.extend(fanout.merges.last().map(format_merge));
    let name = &fanout.name;
    let cost = fanout.total_cost_usd();
    lines.push(match fanout.unmerged_tasks().count() {
        0 => format!("[OK] The fanout {name} cost {cost} USD, and has nothing left to merge."),
        unmerged_count => format!(
            "[WARN] The fanout {name} cost {cost} USD. The work of {} is unverified until `sentinel fanout merge {name}` passes.",
            format_count(unmerged_count, "task")
        ),
    });
    lines.join("\n")
}

fn format_task(task: &FanoutTask, is_detailed: bool, is_running: bool) -> Vec<String> {
    let location = if task.is_merged { "merged".into() } else { format!("on {}", escape_unprintable(&task.branch)) };
    let Some(result) = &task.result else {
        let state = if is_running { "is running" } else { "was interrupted; its changes are kept" };
        return vec![format!("[WARN] {} {state} ({location}).", task.name)];
    };
    let marker = if has_succeeded(result) { "[OK]" } else { "[FAIL]" };
    let files = format_count(result.changed_file_count, "file");
    let agent_note = result.agent_run.as_ref().map(|run| format!(" It {}.", format_agent_run(run))).unwrap_or_default();
    let error_note =
        result.error.as_ref().map(|error| format!(" But {}.", escape_unprintable(error))).unwrap_or_default();
    let mut lines = vec![format!("{marker} {} changed {files} ({location}).{agent_note}{error_note}", task.name)];
    if is_detailed {
        lines.extend(result.files.iter().map(|file| format!("  - {}", escape_unprintable(file))));
    }
    if let Some(run) = &result.agent_run
        && (is_detailed || !has_succeeded(result))
    {
        let streams = [&run.stdout, &run.stderr].into_iter().filter(|stream| !stream.trim().is_empty());
        lines.extend(streams.map(|stream| format_last_lines(stream, MAX_OUTPUT_LINES)));
    }
    lines
}

fn format_merge(merge: &FanoutMergeResult) -> String {
    let Some(refusal) = &merge.refusal else {
        let tasks = merge.tasks.iter().map(|task| &**task).collect::<Vec<_>>().join(", ");
        let commit = escape_unprintable(abbreviate_id(merge.commit.as_deref().unwrap_or_default()));
        return format!("[OK] Merged {tasks} as {commit}. The check passed on the merged tree.");
    };
    let output = match refusal {
        MergeRefusal::CheckFailed { output, .. } if !output.is_empty() => {
            format_last_lines(output, MAX_OUTPUT_LINES) + "\n"
        }
        _ => String::new(),
    };
    let hint = match refusal {
        MergeRefusal::Conflict { .. } => {
            " Merge the others with --task, and then merge your branch into that task's worktree."
        }
        _ => "",
    };
    format!("{output}[FAIL] Nothing was merged: {refusal}.{hint}")
}

fn format_retained(retained: &RetainedArtifact) -> String {
    escape_unprintable(&match retained {
        RetainedArtifact::Branch { branch } => format!("[WARN] Kept the branch {branch}, whose work is not merged."),
        RetainedArtifact::Worktree { directory, files } => format!(
            "[WARN] Kept {directory}, since no commit holds {}. Copy any files you need, then pass --discard-ignored.",
            files.join(", ")
        ),
    })
}
