//! `sentinel outcome`: runs an agent in rounds until a check passes or a limit is reached.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use sentinel_agent::{
    outcome,
    outcome::{OutcomeError, OutcomeEvaluation, OutcomeRound, OutcomeRunner, OutcomeSpec, OutcomeState, OutcomeStatus},
    runner::{AgentLauncher, AgentRunResult},
};
use sentinel_core::money::Usd;
use sentinel_project::{Project, plan::Slug};
use sentinel_sandbox::process::TerminationReason;
use sentinel_util::text::{abbreviate_id, escape_unprintable};
use serde_json::json;

use crate::cli::{
    args::{AgentLaunchArgs, ScopeArgs, TimeoutArgs},
    context::CommandContext,
    error::{Failure, report_rejection, to_exit_code},
    output::{format_count, format_last_lines, format_table},
};

const MAX_OUTPUT_LINES: usize = 15;

#[derive(clap::Subcommand)]
pub(crate) enum OutcomeCommand {
    /// Set a goal, the check that proves it, and the limits of the loop
    Start(Box<StartArgs>),
    /// Run the agent in rounds until the check passes or a limit is reached; exits with 2 unless it succeeds
    Run {
        #[command(flatten)]
        selector: OutcomeNameArgs,
        #[command(flatten)]
        timeout: TimeoutArgs,
        #[command(flatten)]
        launch: AgentLaunchArgs,
        /// Run the check and the metric outside the sandbox, as Docker requires; they run the agent's code
        #[arg(long)]
        no_isolate_check: bool,
    },
    /// Run one round without the agent; exits with 2 unless it passes
    Check {
        #[command(flatten)]
        selector: OutcomeNameArgs,
        /// Re-evaluate an outcome that has ended
        #[arg(long)]
        audit: bool,
        #[command(flatten)]
        timeout: TimeoutArgs,
    },
    /// Show an outcome, and what is left of its limits
    Status(OutcomeNameArgs),
    /// Show each round of an outcome
    Results(OutcomeNameArgs),
    /// End an outcome
    Stop {
        #[command(flatten)]
        selector: OutcomeNameArgs,
        /// The reason for stopping
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct OutcomeNameArgs {
    /// The outcome [default: the newest]
    name: Option<Slug>,
}

#[derive(clap::Args)]
pub(crate) struct StartArgs {
    /// The goal for the agent
    goal: String,
    /// The success criteria, as text
    #[arg(long, value_name = "TEXT")]
    success: String,
    /// The command that verifies the goal
    #[arg(long, value_name = "CMD")]
    verify: String,
    /// The command that does the work; its prompt is on standard input, and in the file $AGENT_BRIEF
    #[arg(long, value_name = "CMD")]
    agent: Option<String>,
    /// The maximum number of rounds
    #[arg(long, default_value_t = 3, value_name = "N", allow_negative_numbers = true)]
    max_iterations: i64,
    /// The maximum total cost of all rounds
    #[arg(long, value_name = "USD", allow_negative_numbers = true)]
    max_cost: Option<String>,
    /// Stop and escalate to a person after this many consecutive failures
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    escalate_after: Option<i64>,
    #[command(flatten)]
    paths: ScopeArgs,
    /// A command whose first number is the round's score
    #[arg(long, value_name = "CMD")]
    metric: Option<String>,
    /// The minimum score that counts as success
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    metric_floor: Option<f64>,
    /// End the active outcome in favour of this one, for this reason
    #[arg(long, value_name = "REASON")]
    supersede: Option<String>,
    /// The outcome's name [default: derived from the goal]
    #[arg(long)]
    name: Option<Slug>,
}

pub(crate) fn run(context: &CommandContext, command: OutcomeCommand) -> Result<ExitCode> {
    let project = context.open_project()?;
    project.read_log()?.ensure_intact()?;
    report_rejection(context, dispatch_command(context, &project, command))
}

fn dispatch_command(context: &CommandContext, project: &Project, command: OutcomeCommand) -> Result<ExitCode> {
    let find_outcome = |selector: &OutcomeNameArgs| OutcomeState::find(&project.read_log()?, selector.name.as_ref());
    match command {
        OutcomeCommand::Start(args) => start_outcome(context, project, *args)?,
        OutcomeCommand::Run { selector, timeout, launch, no_isolate_check } => {
            let outcome = find_outcome(&selector)?.require_active()?;
            ensure!(outcome.spec.agent_command.is_some(), OutcomeError::NoAgent(outcome.name));
            let mut launcher = launch.create_launcher(context, project, Vec::new())?;
            launcher.sandboxes_checks = !no_isolate_check;
            return run_rounds(context, project, &outcome.name, Some(&launcher), timeout);
        }
        OutcomeCommand::Check { selector, audit: false, timeout } => {
            return run_rounds(context, project, &find_outcome(&selector)?.name, None, timeout);
        }
        OutcomeCommand::Check { selector, audit: true, timeout } => {
            let (outcome, evaluation, has_frozen_manifest) =
                outcome::audit_outcome(project, selector.name.as_ref(), timeout.duration)?;
            if !has_frozen_manifest {
                context.print_progress(
                    "[WARN] The list of frozen files is not in this clone, so they were not compared.",
                )?;
            }
            let report = json!({ "name": outcome.name, "status": outcome.status, "audit": evaluation });
            context.print_report(&report, |_| {
                format_evaluation(&format!("The audit of {}", outcome.name), &evaluation, "")
            })?;
            return Ok(to_exit_code(evaluation.passed, Failure::CheckFailed));
        }
        OutcomeCommand::Status(selector) => context.print_report(&find_outcome(&selector)?, format_outcome)?,
        OutcomeCommand::Results(selector) => context.print_report(&find_outcome(&selector)?, format_results)?,
        OutcomeCommand::Stop { selector, reason } => {
            let outcome = outcome::stop_outcome(project, selector.name.as_ref(), &reason)?;
            context.print_report(&outcome, |outcome| format!("[OK] The outcome {} is stopped.", outcome.name))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn start_outcome(context: &CommandContext, project: &Project, args: StartArgs) -> Result<()> {
    // A negative limit becomes zero, which `OutcomeSpec` validation rejects with the same exit code as other errors.
    let clamp_limit = |number: i64| number.clamp(0, u32::MAX.into()) as u32;
    let parse_cost = |text: String| if text.starts_with('-') { Ok(Usd::ZERO) } else { text.parse() };
    let spec = OutcomeSpec {
        scope: args.paths.parse_scope(project)?,
        goal: args.goal,
        success_criteria: args.success,
        verify_command: args.verify,
        agent_command: args.agent,
        max_iterations: clamp_limit(args.max_iterations),
        max_cost_usd: args.max_cost.map(parse_cost).transpose()?,
        escalate_after: args.escalate_after.map(clamp_limit),
        metric_command: args.metric,
        metric_floor: args.metric_floor,
    };
    let (outcome, unmatched_paths) = outcome::start_outcome(project, spec, args.name, args.supersede.as_deref())?;
    let next_command = if outcome.spec.agent_command.is_some() { "run" } else { "check" };
    context.print_report(&outcome, |outcome| {
        format!("[OK] Started the outcome {}. Next: `sentinel outcome {next_command}`", outcome.name)
    })?;
    for path in &unmatched_paths {
        context.print_progress(&format!("[WARN] The frozen path {} covers no file yet.", escape_unprintable(path)))?;
    }
    Ok(())
}

/// Runs rounds until the outcome ends. Without a `launcher`, it runs one round that only evaluates.
fn run_rounds(
    context: &CommandContext,
    project: &Project,
    name: &Slug,
    launcher: Option<&AgentLauncher>,
    timeout: TimeoutArgs,
) -> Result<ExitCode> {
    let ledger = context.get_local_ledger_location()?;
    let mut runner = OutcomeRunner::acquire(project, Some(name), ledger.as_ref(), timeout.duration)?;
    while runner.outcome.termination.is_none() {
        let previous_count = runner.outcome.rounds.len();
        runner.run_round(launcher)?;
        for round in runner.outcome.rounds.iter().skip(previous_count) {
            context.print_progress(&format_round(round))?;
        }
        if launcher.is_none() {
            break;
        }
    }
    context.print_report(&runner.outcome, format_headline)?;
    Ok(to_exit_code(runner.outcome.status == OutcomeStatus::Succeeded, Failure::CheckFailed))
}

fn format_headline(outcome: &OutcomeState) -> String {
    let marker = match outcome.status {
        OutcomeStatus::Succeeded => "[OK]",
        OutcomeStatus::Active => "[WARN]",
        OutcomeStatus::Failed | OutcomeStatus::Stopped => "[FAIL]",
    };
    format!("{marker} {}", outcome.format_summary())
}

fn format_outcome(outcome: &OutcomeState) -> String {
    let spec = &outcome.spec;
    let floor = spec.metric_floor.map(|floor| format!(", at least {floor}")).unwrap_or_default();
    let last_evaluation = outcome.rounds.iter().rev().find_map(|round| round.evaluation.as_ref());
    let rows = [
        ("Goal", Some(spec.goal.clone())),
        ("Success", Some(spec.success_criteria.clone())),
        ("Check", Some(spec.verify_command.clone())),
        ("Agent", spec.agent_command.clone()),
        ("Metric", spec.metric_command.as_ref().map(|metric| format!("{metric}{floor}"))),
        (
            "Escalates",
            spec.escalate_after.map(|max_failures| format!("after {} in a row", format_count(max_failures, "failure"))),
        ),
        ("Last failure", last_evaluation.and_then(|evaluation| evaluation.failure_reason.clone())),
    ];
    let rows = rows.into_iter().chain(spec.scope.format_lines().into_iter().map(|line| ("Scope", Some(line))));
    let rows = rows.filter_map(|(label, text)| Some(vec![label.to_owned(), text?]));
    format!("{}\n{}", format_headline(outcome), format_table(&[], rows))
}

/// Formats each round of `outcome`, its overall result, and each later audit.
fn format_results(outcome: &OutcomeState) -> String {
    let mut lines: Vec<_> = outcome.rounds.iter().map(format_round).collect();
    lines.push(format_headline(outcome));
    lines.extend(outcome.audits.iter().map(|evaluation| format_evaluation("An audit", evaluation, "")));
    lines.join("\n")
}

fn format_round(round: &OutcomeRound) -> String {
    let label = format!("Round {}", round.number);
    let Some(evaluation) = &round.evaluation else { return format!("[WARN] {label} is running, or was interrupted.") };
    let Some(agent_run) = &round.agent_run else { return format_evaluation(&label, evaluation, "") };
    // An agent that failed to start is the most likely cause of a failed round.
    let shows_stderr = !evaluation.passed && agent_run.exit_code != 0 && !agent_run.stderr.trim().is_empty();
    let stderr = if shows_stderr {
        format!("\n{}", format_last_lines(&agent_run.stderr, MAX_OUTPUT_LINES))
    } else {
        String::new()
    };
    format_evaluation(&label, evaluation, &format!(" The agent {}.{stderr}", format_agent_run(agent_run)))
}

fn format_evaluation(label: &str, evaluation: &OutcomeEvaluation, suffix: &str) -> String {
    let score = evaluation.score.map(|score| format!(" Its score is {score}.")).unwrap_or_default();
    let evidence = evaluation
        .verification_id
        .as_deref()
        .map(|id| format!(" Recorded as {}.", abbreviate_id(id)))
        .unwrap_or_default();
    let output = if evaluation.output.is_empty() {
        String::new()
    } else {
        format_last_lines(&evaluation.output, MAX_OUTPUT_LINES) + "\n"
    };
    match &evaluation.failure_reason {
        None => format!("[OK] {label} passed.{score}{evidence}{suffix}"),
        Some(failure) => format!("{output}[FAIL] {label}: {}.{score}{evidence}{suffix}", escape_unprintable(failure)),
    }
}

/// Formats how `agent_run` ended and what it cost, as the predicate of a sentence.
pub(super) fn format_agent_run(agent_run: &AgentRunResult) -> String {
    let termination = match agent_run.termination_reason {
        Some(TerminationReason::TimedOut) => "timed out".into(),
        Some(TerminationReason::OutputLimitExceeded) => "exceeded the output limit".into(),
        None => format!("exited with {}", agent_run.exit_code),
    };
    let measured = match agent_run.cost.measured_usd {
        Some(measured) if measured == agent_run.cost.charged_usd => String::new(),
        Some(measured) => format!(" ({measured} measured)"),
        None => " (not measured)".into(),
    };
    let unconfined = if agent_run.sandbox_mode.is_sandboxed() { "" } else { ", not confined" };
    let unpriced = match agent_run.cost.unpriced_calls {
        0 => String::new(),
        calls => format!(", with {}", format_count(calls, "unpriced model call")),
    };
    format!("{termination} and cost {} USD{measured}{unpriced}{unconfined}", agent_run.cost.charged_usd)
}
