//! Decides whether an agent may end its turn.

use sentinel_util::text::escape_unprintable;

use crate::{
    Project, ProjectError,
    plan::{Plan, PlanKind, PlanStatus, StepState, StepStatus},
};

/// The maximum number of steps listed in one response.
const MAX_LISTED_STEPS: usize = 5;

/// Returns why the agent may not stop, or `None` if every started step is verified. All plans are checked, so that
/// switching plans does not bypass the hook.
///
/// `was_blocked_before` does not unblock an unfinished step, or stopping twice would bypass the hook. The agent can
/// always mark the step as failed. Problems that the agent may be unable to fix are reported only once: an unreadable
/// project, or a completed step whose check now fails.
pub(crate) fn find_block_reason(
    projects: &[Project],
    was_blocked_before: bool,
) -> Result<Option<String>, ProjectError> {
    let mut reasons = Vec::new();
    let mut last_error = None;
    for project in projects {
        let first_index = reasons.len();
        match collect_block_reasons(project, was_blocked_before, &mut reasons) {
            Ok(()) => {}
            Err(error) if !was_blocked_before => {
                reasons
                    .push(format!("Nothing is proven; tell the user that {}.", escape_unprintable(&error.to_string())));
            }
            Err(ProjectError::CorruptLog { .. }) => {}
            Err(error) => last_error = Some(error),
        }
        if projects.len() > 1
            && let Some(first) = reasons.get_mut(first_index)
        {
            first.insert_str(0, &format!("In {}: ", escape_unprintable(&project.root.to_string_lossy())));
        }
    }

    if reasons.len() > MAX_LISTED_STEPS {
        let omitted_count = reasons.split_off(MAX_LISTED_STEPS).len();
        reasons.push(format!("The same applies to {omitted_count} more."));
    }
    if reasons.is_empty() {
        return last_error.map_or(Ok(None), Err);
    }
    Ok(Some(format!("sentinel: the work is not done.\n{}", reasons.join("\n"))))
}

/// Appends to `reasons` the required action for each unverified step in the unarchived plans and campaigns.
fn collect_block_reasons(
    project: &Project,
    was_blocked_before: bool,
    reasons: &mut Vec<String>,
) -> Result<(), ProjectError> {
    let log = project.read_log()?;
    log.ensure_intact()?;
    let plans = Plan::load_all(&log, PlanKind::Plan)?.into_iter().chain(Plan::load_all(&log, PlanKind::Campaign)?);
    for plan in plans.filter(|plan| !plan.archived) {
        let PlanStatus { plan, steps, .. } = PlanStatus::compute(project, &log, plan)?;
        let actions = steps.iter().filter_map(|status| describe_required_action(&plan, status, was_blocked_before));
        reasons.extend(actions.map(|action| escape_unprintable(&action)));
    }
    Ok(())
}

/// Returns what the agent has to do about a step, or `None` if the step does not block it.
fn describe_required_action(
    plan: &Plan,
    StepStatus { step, blocking_reason, .. }: &StepStatus,
    was_blocked_before: bool,
) -> Option<String> {
    let label = plan.format_step_label(step);
    let verify_command = plan.format_verify_command(step);
    let blocking_reason = match step.state {
        StepState::InProgress => blocking_reason.clone()?,
        StepState::Completed if !was_blocked_before => {
            let reason = blocking_reason.as_ref()?;
            return Some(format!(
                "{label} is no longer verified: {reason}. Fix it and run `{verify_command}`, or tell the user."
            ));
        }
        state if step.is_unfinished() => {
            format!("{label} was started, and is now {state}. Check it with `{verify_command}`")
        }
        _ => return None,
    };
    let complete_command = plan.format_transition_command(step, "completed \"RESULT\"");
    let fail_command = plan.format_transition_command(step, "failed \"WHY\"");
    Some(format!(
        "{blocking_reason}. Once it passes, run `{complete_command}`. If you cannot make it pass, or need the user's \
         answer first, run `{fail_command}` and tell the user that it is not done."
    ))
}
