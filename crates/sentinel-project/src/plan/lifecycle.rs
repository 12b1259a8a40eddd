//! Creates, extends, activates and archives plans. Each function takes the locked log and appends one record.

use sentinel_util::text::quote_untrusted;

use super::{
    Plan, PlanArchetype, PlanError, PlanKind, Slug, StepSpec, StepState, build_refusal, dependency_order,
    event::PlanEvent,
    spec::{sanitize_required_text, sanitize_text},
    test_tracking::CurrentWorkspace,
};
use crate::{
    Project, ProjectLog,
    lineage::{LineageRef, pin_parent},
};

const MAX_STEPS: usize = 50_000;

/// The input for [`create_plan`].
#[derive(Default)]
pub struct PlanDraft {
    /// Whether to create a plan or a campaign.
    pub kind: PlanKind,
    /// What the plan is meant to achieve.
    pub goal: String,
    /// The name, which must be unused. By default it is derived from the goal.
    pub name: Option<Slug>,
    /// The workflow, which determines the fields that steps require.
    pub archetype: PlanArchetype,
    /// The steps, usually from [`parse_steps`](super::parse_steps).
    pub steps: Vec<StepSpec>,
    /// Context for the steps, such as a map's decisions.
    pub notes: Vec<String>,
    /// The documents that the plan derives from, which must exist.
    pub parents: Vec<LineageRef>,
    /// The file that the plan is imported from.
    pub source: Option<String>,
}

/// Validates `draft`, creates the plan and makes it the active one.
pub fn create_plan(project: &Project, log: &mut ProjectLog, draft: PlanDraft) -> Result<Plan, PlanError> {
    let PlanDraft { kind, archetype, .. } = draft;
    let goal = sanitize_required_text(&draft.goal, "the goal")?;
    let is_taken = |name: &Slug| kind.iter_events(log, Some(&kind.format_subject(name))).next_back().is_some();
    let name = draft.name.unwrap_or_else(|| Slug::generate_unique(&goal, kind.name(), is_taken));
    if is_taken(&name) {
        return Err(build_refusal("name_taken", format!("there is already a {} named {name}", kind.name())));
    }

    let notes = draft.notes.iter().map(|note| sanitize_text(note, "a note")).collect::<Result<Vec<_>, _>>();
    let event = PlanEvent::Created {
        goal,
        archetype,
        parents: draft.parents.iter().map(|parent| pin_parent(log, parent)).collect::<Result<_, _>>()?,
        notes: notes?,
        source: draft.source,
        steps: validate_steps(kind, archetype, &[], draft.steps)?,
        checkpoint: CurrentWorkspace::capture(project)?.save_checkpoint()?,
    };
    Ok(Plan::from_creation_event(kind, kind.append_event(log, &name, event)?).expect("the event is a creation"))
}

/// Validates `steps` and appends them to `plan`.
pub fn add_steps(
    project: &Project,
    log: &mut ProjectLog,
    plan: &mut Plan,
    steps: Vec<StepSpec>,
) -> Result<(), PlanError> {
    plan.ensure_not_archived()?;
    let existing_steps: Vec<_> = plan.steps.iter().map(|step| &step.spec).collect();
    let first_id = existing_steps.len() + 1;
    let steps = validate_steps(plan.kind, plan.archetype, &existing_steps, steps)?;
    let checkpoint = CurrentWorkspace::capture(project)?.save_checkpoint()?;
    Ok(plan.record_event(log, PlanEvent::StepsAdded { first_id, steps, checkpoint })?)
}

/// Adds `text` to the notes of `plan`, which are shown with every later step.
pub fn add_note(log: &mut ProjectLog, plan: &mut Plan, text: &str) -> Result<(), PlanError> {
    plan.ensure_not_archived()?;
    let note = sanitize_required_text(text, "the lesson")?;
    Ok(plan.record_event(log, PlanEvent::NoteAdded { note })?)
}

/// Makes `plan` the active one, unarchiving it if necessary.
pub fn activate_plan(log: &mut ProjectLog, plan: &mut Plan) -> Result<(), PlanError> {
    if !plan.active {
        plan.record_event(log, PlanEvent::Switched)?;
        plan.active = true;
    }
    Ok(())
}

/// Archives `plan`. Fails while a step is unfinished, because that step would disappear without a recorded result.
pub fn archive_plan(log: &mut ProjectLog, plan: &mut Plan) -> Result<(), PlanError> {
    plan.ensure_not_archived()?;
    if let Some(step) = plan.steps.iter().find(|step| step.is_unfinished()) {
        let label = plan.format_step_label(step);
        let fail_command = plan.format_transition_command(step, "failed \"WHY\"");
        let state = if step.state == StepState::InProgress { "is in progress" } else { "was started" };
        return Err(build_refusal(
            "in_progress",
            format!("{label} {state}; complete it, or mark it as failed with `{fail_command}`"),
        ));
    }
    Ok(plan.record_event(log, PlanEvent::Archived)?)
}

/// Validates `new_steps` as additions to `existing_steps`, and returns them sanitized.
fn validate_steps(
    kind: PlanKind,
    archetype: PlanArchetype,
    existing_steps: &[&StepSpec],
    new_steps: Vec<StepSpec>,
) -> Result<Vec<StepSpec>, PlanError> {
    let item_name = kind.item_name();
    let total = existing_steps.len() + new_steps.len();
    if total > MAX_STEPS {
        return Err(PlanError::Invalid(format!("{total} {item_name}s are too many; the limit is {MAX_STEPS}")));
    }
    let mut validated = Vec::with_capacity(new_steps.len());
    for (id, spec) in (existing_steps.len() + 1..).zip(new_steps) {
        if let Some(dependency) = spec.depends_on.iter().find(|dependency| !(1..=total).contains(dependency)) {
            return Err(PlanError::Invalid(format!(
                "{item_name} {id}: it depends on {item_name} {dependency}, but the ids run from 1 to {total}"
            )));
        }
        validated
            .push(spec.validate(archetype).map_err(|error| PlanError::Invalid(format!("{item_name} {id}: {error}")))?);
    }

    let all_steps: Vec<_> = existing_steps.iter().copied().chain(&validated).collect();
    let dependencies: Vec<_> = all_steps.iter().map(|spec| spec.depends_on.as_slice()).collect();
    if let Err(cycle) = dependency_order::sort_topologically(&dependencies) {
        let ids: Vec<_> = cycle.iter().map(usize::to_string).collect();
        let title = quote_untrusted(&all_steps[cycle[0] - 1].title);
        return Err(PlanError::Invalid(format!(
            "{item_name} {} {title} is in a dependency cycle: {}",
            cycle[0],
            ids.join(" -> ")
        )));
    }
    Ok(validated)
}
