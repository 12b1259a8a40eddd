//! `sentinel step`: changes the state of a plan's step. `sentinel campaign task` shares this code.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::{
    plan,
    plan::{Plan, PlanKind, PlanSelector, PlanStep, Slug, StepSpec, StepState},
};
use sentinel_util::text::abbreviate_id;
use serde_json::json;

use super::plan::format::{format_next_action, format_test_warnings};
use crate::cli::{context::CommandContext, output::join_escaped_lines};

#[derive(clap::Args)]
pub(crate) struct StepArgs {
    #[command(flatten)]
    transition: StepTransitionArgs,
    /// The plan [default: the active one]
    #[arg(long, value_name = "NAME")]
    plan: Option<Slug>,
}

#[derive(clap::Args)]
pub(crate) struct StepTransitionArgs {
    /// The step's id
    id: usize,
    /// The new state; completed requires that the check has passed on the current files
    #[arg(ignore_case = true)]
    state: StepState,
    /// The result, which completed and failed require
    result: Option<String>,
}

/// The evidence that a new step requires.
#[derive(clap::Args)]
pub(crate) struct StepRequirementArgs {
    /// The shell command that verifies the step
    #[arg(long, value_name = "COMMAND")]
    pub verify: Option<String>,
    /// Refuse completion if a test was changed or deleted, or fewer ran
    #[arg(long)]
    pub freeze_tests: bool,
    /// Refuse completion unless the same tests were seen to fail first
    #[arg(long)]
    pub fail_first: bool,
}

impl StepRequirementArgs {
    pub(crate) fn into_step_spec(self) -> StepSpec {
        let Self { verify, freeze_tests, fail_first } = self;
        StepSpec { verify_command: verify, freeze_tests, fail_first, ..StepSpec::default() }
    }
}

pub(crate) fn run(context: &CommandContext, args: StepArgs) -> Result<ExitCode> {
    let selector = PlanSelector { project: &context.open_project()?, kind: PlanKind::Plan, name: args.plan.as_ref() };
    transition_step(context, selector, &args.transition, None)
}

/// Applies `transition` to a step of the selected plan, records any `lesson`, and prints the result.
pub(super) fn transition_step(
    context: &CommandContext,
    selector: PlanSelector,
    transition: &StepTransitionArgs,
    lesson: Option<&str>,
) -> Result<ExitCode> {
    let plan = plan::set_step_state(selector, transition.id, transition.state, transition.result.as_deref(), lesson)?;
    let step = plan.get_step(transition.id)?;
    let next_id = plan.find_next_step().map(|step| step.id);
    let report = json!({ "name": plan.name, "step": step, "progress": plan.compute_progress(), "next": next_id });
    context.print_report(&report, |_| join_escaped_lines(format_transition(&plan, step)))?;
    Ok(ExitCode::SUCCESS)
}

fn format_transition(plan: &Plan, step: &PlanStep) -> Vec<String> {
    let label = plan.format_step_label(step);
    match (&step.completion, step.state) {
        (Some(completion), _) => {
            let headline =
                format!("[OK] Completed {label}, on the evidence of {}.", abbreviate_id(&completion.evidence_id));
            [vec![headline], format_test_warnings(&completion.test_changes), vec![format_next_action(plan)]].concat()
        }
        (_, StepState::InProgress) => {
            vec![format!("[OK] Started {label}. Check it with `{}`.", plan.format_verify_command(step))]
        }
        (_, StepState::Pending) => vec![format!("[OK] Reset {label} to pending."), format_next_action(plan)],
        (_, state) => vec![format!("[WARN] Marked {label} as {state}. It is not done."), format_next_action(plan)],
    }
}
