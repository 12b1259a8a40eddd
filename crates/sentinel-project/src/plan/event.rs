//! The events that the log stores for plans and campaigns.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{PlanArchetype, PlanKind, Slug, StepSpec, TestChanges, test_tracking::WorkspaceCheckpoint};
use crate::{ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord, lineage::PinnedParent};

/// A change to a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum PlanEvent {
    Created {
        goal: String,
        archetype: PlanArchetype,
        parents: Vec<PinnedParent>,
        notes: Vec<String>,
        /// The file that the plan was imported from.
        source: Option<String>,
        steps: Vec<StepSpec>,
        checkpoint: WorkspaceCheckpoint,
    },
    #[serde(rename = "added")]
    StepsAdded {
        #[serde(rename = "first")]
        first_id: usize,
        steps: Vec<StepSpec>,
        checkpoint: WorkspaceCheckpoint,
    },
    #[serde(rename = "moved")]
    StepTransitioned {
        step: StepKey,
        to: StepState,
        result: Option<String>,
        /// The state of the tests when the step was started or completed.
        checkpoint: Option<WorkspaceCheckpoint>,
        completion: Option<StepCompletion>,
        lesson: Option<String>,
    },
    /// The step's check failed because of a test failure, with the tests in `checkpoint`.
    #[serde(rename = "red")]
    CheckFailed {
        step: StepKey,
        checkpoint: WorkspaceCheckpoint,
    },
    #[serde(rename = "noted")]
    NoteAdded {
        note: String,
    },
    /// The plan became the active one.
    Switched,
    Archived,
}

/// Identifies a step by its ID and the record that added it, because two branches may each add a step 3.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StepKey {
    pub id: usize,
    pub added_by: String,
}

/// The state of a plan step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum StepState {
    Pending,
    #[value(alias = "in-progress")]
    InProgress,
    #[value(alias = "done")]
    Completed,
    Failed,
    Skipped,
}

/// The evidence on which a step was completed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepCompletion {
    /// The record ID of the passing run.
    #[serde(rename = "evidence")]
    pub evidence_id: String,
    /// The command of that run.
    pub command: String,
    /// The number of tests that it ran, if the runner reported one.
    pub tests_run: Option<u64>,
    /// How the tests changed during the step.
    #[serde(rename = "tests")]
    pub test_changes: TestChanges,
}

/// A plan event as a log record. `IS_CAMPAIGN` selects the record kind.
#[derive(Serialize, Deserialize)]
pub(super) struct PlanRecord<const IS_CAMPAIGN: bool> {
    name: Slug,
    #[serde(flatten)]
    event: PlanEvent,
}

impl<const IS_CAMPAIGN: bool> ProjectRecord for PlanRecord<IS_CAMPAIGN> {
    const KIND: &'static str = if IS_CAMPAIGN { PlanKind::Campaign.name() } else { PlanKind::Plan.name() };

    fn subject(&self) -> String {
        Self::format_subject(&self.name)
    }
}

pub(super) type PlanEventEntry = ProjectLogEntry<(Slug, PlanEvent)>;
type PlanEventIter<'a> = Box<dyn DoubleEndedIterator<Item = Result<PlanEventEntry, ProjectError>> + 'a>;

impl PlanKind {
    pub(super) fn append_event(
        self,
        log: &mut ProjectLog,
        name: &Slug,
        event: PlanEvent,
    ) -> Result<PlanEventEntry, ProjectError> {
        let name = name.clone();
        match self {
            Self::Plan => log.append(PlanRecord::<false> { name, event }).map(to_event_entry),
            Self::Campaign => log.append(PlanRecord::<true> { name, event }).map(to_event_entry),
        }
    }

    pub(super) fn format_subject(self, name: &Slug) -> String {
        format!("{}:{name}", self.name())
    }

    /// Iterates over the events with `subject`, or over all events if it is `None`, oldest first.
    pub(super) fn iter_events<'a>(self, log: &'a ProjectLog, subject: Option<&'a str>) -> PlanEventIter<'a> {
        match self {
            Self::Plan => iter_plan_events::<false>(log, subject),
            Self::Campaign => iter_plan_events::<true>(log, subject),
        }
    }
}

fn iter_plan_events<'a, const IS_CAMPAIGN: bool>(log: &'a ProjectLog, subject: Option<&'a str>) -> PlanEventIter<'a> {
    match subject {
        Some(subject) => {
            Box::new(log.iter_by_subject::<PlanRecord<IS_CAMPAIGN>>(subject).map(|entry| entry.map(to_event_entry)))
        }
        None => Box::new(log.iter_records::<PlanRecord<IS_CAMPAIGN>>().map(|entry| entry.map(to_event_entry))),
    }
}

fn to_event_entry<const IS_CAMPAIGN: bool>(entry: ProjectLogEntry<PlanRecord<IS_CAMPAIGN>>) -> PlanEventEntry {
    let ProjectLogEntry { id, position, timestamp, kind, subject, record } = entry;
    ProjectLogEntry { id, position, timestamp, kind, subject, record: (record.name, record.event) }
}

impl fmt::Display for StepState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Pending => "pending",
            Self::InProgress => "in progress",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        })
    }
}
