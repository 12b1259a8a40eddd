//! Promotes a map with no open items to a plan, whose notes list the map's decisions and exclusions.

use sentinel_util::text::truncate_chars;
use serde::{Deserialize, Serialize};

use super::{DecisionMap, MapError};
use crate::{
    Project, ProjectLog, ProjectRecord,
    lineage::{LineageKind, PinnedParent, pin_parent},
    plan,
    plan::{Plan, PlanDraft, Slug, StepSpec},
    records::{Result, aggregate::build_lineage_ref, find_aggregate},
};

const MAX_NOTE_CHARS: usize = 2000;

/// Creates a plan with `steps` from the map `name`. Promoting an unchanged map again requires a `plan_name`.
///
/// Only the plan's creation record is appended. It names the map as its parent.
pub fn promote_map(
    project: &Project,
    name: Option<&str>,
    plan_name: Option<Slug>,
    steps: Vec<StepSpec>,
) -> Result<Plan> {
    let mut log = if project.exists() { project.lock_log() } else { project.read_log() }?;
    let map: DecisionMap = find_aggregate(&log, name)?;
    if !map.list_open_ids().is_empty() {
        return Err(MapError::OpenItems(map.list_open_ids().join(", ")).into());
    }
    let parent = build_lineage_ref::<DecisionMap>(&map.name);
    if let Some(existing_plan) = find_promoted_plan(&log, &pin_parent(&log, &parent)?)?
        && plan_name.is_none()
    {
        return Err(MapError::AlreadyPromoted(existing_plan).into());
    }

    let decisions = map.list_decisions().into_iter().map(|decision| format!("Decided: {decision}"));
    let notes = decisions.chain(map.list_exclusions().into_iter().map(|note| format!("Out of scope: {note}")));
    let notes = notes.map(|note| match truncate_chars(&note, MAX_NOTE_CHARS) {
        head if head.len() < note.len() => format!("{head}... (the rest is in the map {})", map.name),
        _ => note,
    });
    let notes = notes.collect();
    let draft = PlanDraft {
        goal: map.destination,
        name: plan_name,
        steps,
        notes,
        parents: vec![parent],
        ..PlanDraft::default()
    };
    Ok(plan::create_plan(project, &mut log, draft)?)
}

/// The fields of a plan record that identify the plan's parents.
#[derive(Serialize, Deserialize)]
struct PlanOriginRecord {
    name: String,
    #[serde(default)]
    parents: Vec<PinnedParent>,
}

impl ProjectRecord for PlanOriginRecord {
    const KIND: &'static str = LineageKind::Plan.name();

    fn subject(&self) -> String {
        Self::format_subject(&self.name)
    }
}

/// Returns the name of the latest plan that was created from this revision of `map`.
fn find_promoted_plan(log: &ProjectLog, map: &PinnedParent) -> Result<Option<String>> {
    let latest = log
        .iter_records::<PlanOriginRecord>()
        .rfind(|entry| entry.as_ref().map_or(true, |entry| entry.record.parents.contains(map)));
    Ok(latest.transpose()?.map(|entry| entry.record.name))
}
