//! The event sourcing that maps, reviews, designs and research share: each has a name, and its state is rebuilt by
//! replaying its records.

use std::collections::HashSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{RecordError, Result};
use crate::{
    Project, ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord,
    lineage::{LineageError, LineageKind, LineageRef, PinnedParent, pin_parent},
    plan::{Slug, SlugError},
};

/// A named document whose state is the result of applying its events in order.
pub trait Aggregate: Sized {
    /// The document kind, which is also the kind of its records.
    const KIND: LineageKind;
    /// The payload of its records.
    type Event: Serialize + DeserializeOwned;

    /// Returns an empty document if `event` is a creation event. The event is then also passed to
    /// [`apply_event`](Self::apply_event).
    fn from_creation_event(name: &str, timestamp: Timestamp, event: &Self::Event) -> Option<Self>;

    /// Applies `event` from the log position `position`. An event that is invalid in the current state, as can happen
    /// after a merge, is ignored.
    fn apply_event(&mut self, event: Self::Event, position: usize);

    /// Returns the document's name.
    fn name(&self) -> &str;
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct AggregateRecord<T: Aggregate> {
    name: String,
    #[serde(flatten)]
    event: T::Event,
}

impl<T: Aggregate> ProjectRecord for AggregateRecord<T> {
    const KIND: &'static str = T::KIND.name();

    fn subject(&self) -> String {
        build_lineage_ref::<T>(&self.name).to_string()
    }
}

/// Loads the document `name`, or the newest one if `name` is `None`. Fails if there is no such document.
pub fn find_aggregate<T: Aggregate>(log: &ProjectLog, name: Option<&str>) -> Result<T> {
    let Some(name) = name else { return iter_aggregates(log).next().ok_or(RecordError::NoneCreated(T::KIND))? };
    let name = parse_slug(name)?;
    Ok(load_aggregate(log, &name)?.ok_or_else(|| LineageError::NotFound(build_lineage_ref::<T>(&name)))?)
}

/// Iterates over the documents of type `T`, newest first, loading each lazily.
pub fn iter_aggregates<T: Aggregate>(log: &ProjectLog) -> impl Iterator<Item = Result<T>> {
    let mut seen_names = HashSet::new();
    let mut load_if_created = move |entry: ProjectLogEntry<AggregateRecord<T>>| {
        let AggregateRecord { name, event } = entry.record;
        let is_creation = T::from_creation_event(&name, entry.timestamp, &event).is_some();
        if is_creation && seen_names.insert(name.clone()) { load_aggregate(log, &name) } else { Ok(None) }
    };
    log.iter_records()
        .rev()
        .filter_map(move |entry| entry.and_then(&mut load_if_created).map_err(RecordError::from).transpose())
}

fn load_aggregate<T: Aggregate>(log: &ProjectLog, name: &str) -> Result<Option<T>, ProjectError> {
    let mut document = None;
    for entry in log.iter_by_subject::<AggregateRecord<T>>(&build_lineage_ref::<T>(name).to_string()) {
        let ProjectLogEntry { record: AggregateRecord { event, .. }, timestamp, position, .. } = entry?;
        document = document.or_else(|| T::from_creation_event(name, timestamp, &event));
        if let Some(document) = &mut document {
            document.apply_event(event, position);
        }
    }
    Ok(document)
}

/// Creates a document from the event that `build_event` returns for the pinned `parents`. `explicit_name` must be
/// unused. Without it, the name is derived from `title`.
pub(super) fn create_aggregate<T: Aggregate>(
    project: &Project,
    explicit_name: Option<&str>,
    title: &str,
    parents: &[LineageRef],
    build_event: impl FnOnce(Vec<PinnedParent>) -> T::Event,
) -> Result<T> {
    let explicit_name = explicit_name.map(parse_slug).transpose()?;
    let mut log = project.lock_log()?;
    let is_taken = |name: &Slug| {
        log.iter_by_subject::<AggregateRecord<T>>(&build_lineage_ref::<T>(name).to_string()).next().is_some()
    };
    let name = explicit_name.unwrap_or_else(|| Slug::generate_unique(title, T::KIND.name(), is_taken));
    if is_taken(&name) {
        return Err(RecordError::DuplicateName(build_lineage_ref::<T>(&name)));
    }
    let pins = parents.iter().map(|parent| pin_parent(&log, parent)).collect::<Result<_, _>>()?;
    log.append(AggregateRecord::<T> { name: name.to_string(), event: build_event(pins) })?;
    find_aggregate(&log, Some(&name))
}

fn parse_slug(name: &str) -> Result<Slug> {
    name.parse().map_err(|error: SlugError| RecordError::InvalidInput(error.to_string()))
}

/// Locks the log, appends the event that `decide` returns for the document `name`, and returns the updated document.
pub(super) fn update_aggregate<T: Aggregate>(
    project: &Project,
    name: Option<&str>,
    decide: impl FnOnce(&T, &ProjectLog) -> Result<T::Event>,
) -> Result<T> {
    if !project.exists() {
        return Err(RecordError::NoneCreated(T::KIND));
    }
    let mut log = project.lock_log()?;
    let mut document: T = find_aggregate(&log, name)?;
    let event = decide(&document, &log)?;
    let entry = log.append(AggregateRecord::<T> { name: document.name().into(), event })?;
    document.apply_event(entry.record.event, entry.position);
    Ok(document)
}

pub(super) fn build_lineage_ref<T: Aggregate>(name: &str) -> LineageRef {
    LineageRef { kind: T::KIND, id: name.into() }
}

/// Generates the key by which records refer to an item. An ID such as `T3` is a list position, which a merge can
/// change.
pub(super) fn generate_item_key() -> String {
    sentinel_util::random::generate_hex::<6>()
}
