//! Formats plans, campaigns and their steps.

use sentinel_project::plan::{Plan, PlanKind, PlanStatus, PlanStep, StepState, StepStatus, TestChanges};
use serde_json::{Value, json};

use crate::cli::output::{format_count, join_escaped_lines};

/// The maximum number of changed test files that are named.
pub(crate) const MAX_LISTED_TEST_FILES: usize = 20;
/// The maximum number of steps that `show` prints without `--all`.
const MAX_LISTED_STEPS: usize = 40;

/// Serializes `plan` with its progress and the id of its next step.
pub(crate) fn build_summary_json(plan: &Plan) -> Value {
    let mut summary = json!(plan);
    summary["progress"] = json!(plan.compute_progress());
    summary["next"] = json!(plan.find_next_step().map(|step| step.id));
    summary
}

pub(super) fn format_plan_status(PlanStatus { plan, steps, .. }: &PlanStatus, shows_all: bool) -> String {
    let mut lines = vec![format!("{}{}: {}", plan.name, if plan.archived { " (archived)" } else { "" }, plan.goal)];
    lines.extend(plan.parents.iter().map(|pin| format!("Made from {}", pin.parent)));
    lines.extend(plan.notes.iter().map(|note| format!("- {note}")));

    let mut listed_steps: Vec<_> = steps.iter().collect();
    listed_steps.sort_by_key(|status| get_display_rank(status));
    listed_steps.truncate(if shows_all { usize::MAX } else { MAX_LISTED_STEPS });
    listed_steps.sort_by_key(|status| status.step.id);
    lines.extend(listed_steps.iter().flat_map(|status| format_step(status)));
    if listed_steps.len() < steps.len() {
        lines.push(format!("     and {} more, which --all shows", steps.len() - listed_steps.len()));
    }

    lines.push(format_next_action(plan));
    join_escaped_lines(lines)
}

/// Ranks the steps of a truncated list: in progress, then needing attention, then pending, then verified.
fn get_display_rank(status: &StepStatus) -> u8 {
    match status.step.state {
        StepState::InProgress => 0,
        StepState::Pending => 2,
        StepState::Completed if status.is_verified && status.test_changes.is_empty() => 3,
        _ => 1,
    }
}

fn format_step(status: &StepStatus) -> Vec<String> {
    let step = &status.step;
    let state = match step.state {
        _ if status.ready => "ready".into(),
        StepState::Pending => {
            format!("waits for {}", status.blocked_by.iter().map(usize::to_string).collect::<Vec<_>>().join(", "))
        }
        StepState::Skipped => "skipped, not done".into(),
        state => state.to_string(),
    };
    let mut details = format_step_details(step);
    details.extend(status.blocking_reason.iter().map(|reason| format!("[WARN] {reason}.")));
    details.extend(format_test_warnings(&status.test_changes));

    let mut lines = vec![format!("{:>3}. [{state}] {}", step.id, step.spec.title)];
    lines.extend(details.iter().map(|detail| format!("     {detail}")));
    lines
}

/// Returns one unescaped line for each note, field and requirement of `step`.
pub(crate) fn format_step_details(step: &PlanStep) -> Vec<String> {
    let spec = &step.spec;
    let slice = step.spec.vertical_slice.as_ref();
    let fields = [
        ("Criteria", spec.success_criteria.as_ref()),
        ("Slice", slice.map(|slice| &slice.result)),
        ("Check", spec.verify_command.as_ref().or(step.completion.as_ref().map(|completion| &completion.command))),
        ("Result", step.result.as_ref()),
    ];

    let mut lines = spec.notes.clone();
    lines.extend(fields.into_iter().filter_map(|(label, value)| Some(format!("{label}: {}", value?))));
    if let Some(slice) = slice {
        lines.extend(slice.manual_checks.iter().map(|check| format!("By hand: {check}")));
    }
    if spec.freeze_tests {
        lines.push("Its tests are frozen.".into());
    }
    if spec.fail_first {
        lines.push("Its tests must fail before they pass.".into());
    }
    lines
}

pub(crate) fn format_test_warnings(tests: &TestChanges) -> Vec<String> {
    tests.describe_changes(MAX_LISTED_TEST_FILES).iter().map(|change| format!("[WARN] Tests: {change}.")).collect()
}

/// Formats the progress of `plan`, as in "2 of 4 steps completed, 1 skipped".
pub(super) fn format_progress(plan: &Plan) -> String {
    let progress = plan.compute_progress();
    let mut text =
        format!("{} of {} completed", progress.completed, format_count(progress.total, plan.kind.item_name()));
    for (count, state) in [(progress.failed, "failed"), (progress.skipped, "skipped")] {
        if count > 0 {
            text += &format!(", {count} {state}");
        }
    }
    text
}

/// Formats the progress of `plan`, followed by what to do next.
pub(crate) fn format_next_action(plan: &Plan) -> String {
    let next_action = match plan.find_next_step() {
        Some(step) => format!("Next is {}.", plan.format_step_label(step)),
        None if plan.steps.is_empty() && plan.kind == PlanKind::Plan => {
            "Add one with `sentinel plan add-step TITLE --verify COMMAND`.".into()
        }
        None if plan.compute_progress().done => {
            format!("`sentinel {} verify --all` proves them together.", plan.kind.name())
        }
        None => "It is not done, and nothing is ready.".into(),
    };
    format!("{}. {next_action}", format_progress(plan))
}
