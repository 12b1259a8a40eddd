//! Rebuilds the current state of a plan by replaying its events.

use std::collections::HashMap;

use jiff::Timestamp;
use sentinel_util::text::{find_closest_match, truncate_chars};
use serde::Serialize;

use super::{
    PlanArchetype, PlanError, PlanKind, Slug, StepCompletion, StepSpec, StepState, build_refusal,
    event::{PlanEvent, PlanEventEntry, StepKey},
    test_tracking::WorkspaceCheckpoint,
};
use crate::{ProjectError, ProjectLog, lineage::PinnedParent};

const RECORD_ID_PREFIX_CHARS: usize = 16;

/// The current state of a plan or a campaign.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// Whether it is a plan or a campaign.
    pub kind: PlanKind,
    /// The name, which is unique within its kind.
    pub name: Slug,
    /// What the plan is meant to achieve.
    pub goal: String,
    /// The plan's workflow.
    pub archetype: PlanArchetype,
    /// The documents that the plan derives from.
    pub parents: Vec<PinnedParent>,
    /// Context for the steps: a map's decisions, or a campaign's lessons.
    pub notes: Vec<String>,
    /// The file that the plan was imported from.
    pub source: Option<String>,
    /// When the plan was created.
    pub created_at: Timestamp,
    /// Whether commands apply to this plan by default.
    pub active: bool,
    /// Whether the plan is archived.
    pub archived: bool,
    /// The steps in ID order. [`PlanStatus`](super::PlanStatus) serializes them.
    #[serde(skip)]
    pub steps: Vec<PlanStep>,
    /// The log position of the latest step completion.
    #[serde(skip)]
    pub(super) last_completion_position: usize,
    /// For each record that added steps, the amount by which a merge shifted their IDs.
    #[serde(skip)]
    id_offsets: HashMap<String, usize>,
}

/// The current state of a step.
#[derive(Clone, Debug, Serialize)]
pub struct PlanStep {
    /// The 1-based ID.
    pub id: usize,
    /// The specification.
    #[serde(flatten)]
    pub spec: StepSpec,
    /// The state.
    #[serde(rename = "status")]
    pub state: StepState,
    /// The result given with the latest transition.
    pub result: Option<String>,
    /// The evidence, if the step is completed.
    pub completion: Option<StepCompletion>,
    /// The identifier by which events refer to the step. Unlike `id`, it does not change in a merge.
    #[serde(skip)]
    pub(super) key: StepKey,
    /// The log position from which check runs count: where the step was added or last changed state.
    #[serde(skip)]
    pub(super) start_position: usize,
    #[serde(skip)]
    pub(super) checkpoints: StepCheckpoints,
}

/// The state of the tests at each significant event of a step.
#[derive(Clone, Debug)]
pub(super) struct StepCheckpoints {
    pub(crate) added: LoggedCheckpoint,
    /// The first start only, so that restarting a step cannot hide test changes.
    pub(crate) started: Option<LoggedCheckpoint>,
    pub(crate) completed: Vec<LoggedCheckpoint>,
    pub(crate) failing_runs: Vec<WorkspaceCheckpoint>,
}

/// A checkpoint and the log position of the event that recorded it.
#[derive(Clone, Debug)]
pub(super) struct LoggedCheckpoint {
    pub(crate) position: usize,
    pub(crate) checkpoint: WorkspaceCheckpoint,
}

impl PlanStep {
    /// Returns whether the step was started, and was then neither completed nor failed or skipped with a reason.
    pub(crate) fn is_unfinished(&self) -> bool {
        let is_deferred_without_reason =
            self.state == StepState::Pending || self.state == StepState::Skipped && self.result.is_none();
        self.state == StepState::InProgress || is_deferred_without_reason && self.checkpoints.started.is_some()
    }
}

impl Plan {
    /// Loads the plan `name`, or the active plan if `name` is `None`. Fails if there is no such plan.
    pub fn find(log: &ProjectLog, kind: PlanKind, name: Option<&Slug>) -> Result<Self, PlanError> {
        let kind_name = kind.name();
        let Some(name) = name else {
            let create_verb = if kind == PlanKind::Plan { "create" } else { "start" };
            let message = format!(
                "no {kind_name} is active; `sentinel {kind_name} {create_verb} GOAL` creates one, and `sentinel \
                 {kind_name} switch NAME` activates one"
            );
            return Self::active(log, kind)?.ok_or_else(|| build_refusal("none_active", message));
        };
        let Some(mut plan) = Self::load_by_name(log, kind, name)? else {
            let plans = Self::load_all(log, kind)?;
            let suggestion = find_closest_match(name, plans.iter().map(|plan| &*plan.name))
                .map(|suggestion| format!("; did you mean {suggestion}?"));
            return Err(build_refusal(
                "unknown_name",
                format!("there is no {kind_name} named {name}{}", suggestion.unwrap_or_default()),
            ));
        };
        plan.active = !plan.archived && find_selected_plan_name(log, kind)?.as_ref() == Some(name);
        Ok(plan)
    }

    /// Loads the most recently created or activated plan, unless it is archived.
    pub fn active(log: &ProjectLog, kind: PlanKind) -> Result<Option<Self>, ProjectError> {
        let plan =
            find_selected_plan_name(log, kind)?.map(|name| Self::load_by_name(log, kind, &name)).transpose()?.flatten();
        Ok(plan.filter(|plan| !plan.archived).map(|plan| Self { active: true, ..plan }))
    }

    /// Loads all plans of `kind`, oldest first. This reads every record of that kind.
    pub fn load_all(log: &ProjectLog, kind: PlanKind) -> Result<Vec<Self>, ProjectError> {
        let mut plans = Self::replay_events(log, kind, None)?;
        let selected_name = find_selected_plan_name(log, kind)?;
        for plan in &mut plans {
            plan.active = !plan.archived && selected_name.as_ref() == Some(&plan.name);
        }
        Ok(plans)
    }

    fn load_by_name(log: &ProjectLog, kind: PlanKind, name: &Slug) -> Result<Option<Self>, ProjectError> {
        Ok(Self::replay_events(log, kind, Some(&kind.format_subject(name)))?.pop())
    }

    fn replay_events(log: &ProjectLog, kind: PlanKind, subject: Option<&str>) -> Result<Vec<Self>, ProjectError> {
        let mut plans = Vec::<Self>::new();
        let mut indexes_by_name = HashMap::<Slug, usize>::new();
        for entry in kind.iter_events(log, subject) {
            let entry = entry?;
            if let Some(index) = indexes_by_name.get(&entry.record.0) {
                plans[*index].apply_event(entry);
            } else if let Some(plan) = Self::from_creation_event(kind, entry) {
                indexes_by_name.insert(plan.name.clone(), plans.len());
                plans.push(plan);
            }
        }
        Ok(plans)
    }

    /// Builds a plan from `entry`, or returns `None` if it is not a creation event.
    pub(super) fn from_creation_event(kind: PlanKind, entry: PlanEventEntry) -> Option<Self> {
        let (name, PlanEvent::Created { goal, archetype, source, .. }) = &entry.record else { return None };
        let mut plan = Self {
            kind,
            name: name.clone(),
            goal: goal.clone(),
            archetype: *archetype,
            parents: Vec::new(),
            notes: Vec::new(),
            source: source.clone(),
            created_at: entry.timestamp,
            active: true,
            archived: false,
            steps: Vec::new(),
            last_completion_position: 0,
            id_offsets: HashMap::new(),
        };
        plan.apply_event(entry);
        Some(plan)
    }

    /// Appends `event` to `log` and applies it to this plan.
    pub(super) fn record_event(&mut self, log: &mut ProjectLog, event: PlanEvent) -> Result<(), ProjectError> {
        let entry = self.kind.append_event(log, &self.name, event)?;
        self.apply_event(entry);
        Ok(())
    }

    fn apply_event(&mut self, entry: PlanEventEntry) {
        let position = entry.position;
        let record_id = truncate_chars(&entry.id, RECORD_ID_PREFIX_CHARS);
        match entry.record.1 {
            // If two branches each created a plan with this name, the merged plan has the steps of both.
            PlanEvent::Created { parents, notes, steps, checkpoint, .. } => {
                self.parents.extend(parents);
                self.notes.extend(notes);
                self.append_steps(record_id, 1, steps, LoggedCheckpoint { position, checkpoint });
            }
            PlanEvent::StepsAdded { first_id, steps, checkpoint } => {
                self.append_steps(record_id, first_id, steps, LoggedCheckpoint { position, checkpoint })
            }
            PlanEvent::StepTransitioned { step, to, result, checkpoint, completion, lesson } => {
                self.notes.extend(lesson);
                let Some(step) = self.find_step_by_key(&step) else { return };
                let logged = checkpoint.map(|checkpoint| LoggedCheckpoint { position, checkpoint });
                step.checkpoints.started = step.checkpoints.started.take().or(logged.clone());
                step.state = to;
                step.result = result;
                step.completion = completion;
                step.start_position = position;
                if to == StepState::Completed {
                    step.checkpoints.completed.extend(logged);
                    self.last_completion_position = position;
                }
            }
            PlanEvent::CheckFailed { step, checkpoint } => {
                if let Some(step) = self.find_step_by_key(&step) {
                    step.checkpoints.failing_runs.push(checkpoint);
                }
            }
            PlanEvent::NoteAdded { note } => self.notes.push(note),
            PlanEvent::Switched => self.archived = false,
            PlanEvent::Archived => {
                self.archived = true;
                self.active = false;
            }
        }
    }

    /// Appends the steps that the record `added_by` numbered from `first_id`. If a merge has put other steps before
    /// them, their IDs and their dependencies on each other are shifted.
    fn append_steps(&mut self, added_by: &str, first_id: usize, specs: Vec<StepSpec>, added: LoggedCheckpoint) {
        let id_offset = (self.steps.len() + 1).saturating_sub(first_id);
        self.id_offsets.insert(added_by.to_owned(), id_offset);
        for (index, mut spec) in specs.into_iter().enumerate() {
            for dependency in &mut spec.depends_on {
                if *dependency >= first_id {
                    *dependency = dependency.saturating_add(id_offset);
                }
            }
            self.steps.push(PlanStep {
                id: self.steps.len() + 1,
                spec,
                state: StepState::Pending,
                result: None,
                completion: None,
                key: StepKey { id: first_id.saturating_add(index), added_by: added_by.to_owned() },
                start_position: added.position,
                checkpoints: StepCheckpoints {
                    added: added.clone(),
                    started: None,
                    completed: Vec::new(),
                    failing_runs: Vec::new(),
                },
            });
        }
    }

    fn find_step_by_key(&mut self, key: &StepKey) -> Option<&mut PlanStep> {
        let index = key.id.checked_add(*self.id_offsets.get(&key.added_by)?)?.checked_sub(1)?;
        self.steps.get_mut(index).filter(|step| step.key == *key)
    }

    /// Returns the step with the 1-based `id`, or an `unknown_step` refusal.
    pub fn get_step(&self, id: usize) -> Result<&PlanStep, PlanError> {
        self.steps.get(id.wrapping_sub(1)).ok_or_else(|| {
            let kind = self.kind.name();
            let item_name = self.kind.item_name();
            build_refusal(
                "unknown_step",
                format!("{kind} {} has no {item_name} {id}; it has {}", self.name, self.steps.len()),
            )
        })
    }

    /// Returns the dependencies of `step` that are not completed. A skipped step is not completed.
    pub(crate) fn find_incomplete_dependencies(&self, step: &PlanStep) -> Vec<usize> {
        let is_completed = |id: &usize| self.get_step(*id).is_ok_and(|step| step.state == StepState::Completed);
        step.spec.depends_on.iter().copied().filter(|id| !is_completed(id)).collect()
    }

    fn is_ready(&self, step: &PlanStep) -> bool {
        step.state == StepState::Pending && self.find_incomplete_dependencies(step).is_empty()
    }

    /// Returns the step in progress, or else the first step that is ready to start.
    pub fn find_next_step(&self) -> Option<&PlanStep> {
        let in_progress = self.steps.iter().find(|step| step.state == StepState::InProgress);
        in_progress.or_else(|| self.steps.iter().find(|step| self.is_ready(step)))
    }
}

/// Returns the name of the most recently created or activated plan.
fn find_selected_plan_name(log: &ProjectLog, kind: PlanKind) -> Result<Option<Slug>, ProjectError> {
    for entry in kind.iter_events(log, None).rev() {
        if let (name, PlanEvent::Created { .. } | PlanEvent::Switched) = entry?.record {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
