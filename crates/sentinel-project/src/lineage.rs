//! Tracks which documents a document was derived from, and whether they have changed since. Lineage is informational
//! and blocks nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use sentinel_util::{
    hash::sha256_hex,
    text::{find_closest_match, quote_untrusted},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Project, ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord};

/// An error from reading or extending a lineage.
#[derive(Debug, thiserror::Error)]
pub enum LineageError {
    /// The document does not exist.
    #[error("there is no {} named {}", .0.kind, quote_untrusted(&.0.id))]
    NotFound(LineageRef),
    /// The link would make a document its own ancestor.
    #[error("{child} cannot derive from {parent}, since it would then derive from itself")]
    Cycle {
        /// The document being linked.
        child: LineageRef,
        /// The parent that already descends from `child`.
        parent: LineageRef,
    },
    /// The log could not be accessed.
    #[error(transparent)]
    Project(#[from] ProjectError),
}

/// An error from parsing a [`LineageKind`] or a [`LineageRef`].
#[derive(Debug, thiserror::Error)]
pub enum ParseLineageError {
    /// The text names no kind.
    #[error("unknown kind {}; {hint}", quote_untrusted(text))]
    UnknownKind {
        /// The rejected text.
        text: String,
        /// The closest kind, or the list of all kinds.
        hint: String,
    },
    /// The text lacks the colon or the ID.
    #[error("{} is not KIND:ID, such as design:export", quote_untrusted(.0))]
    MissingId(String),
}

/// The kind of a document that can have a lineage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LineageKind {
    /// A research document.
    Research,
    /// A decision map.
    Map,
    /// A design document.
    Design,
    /// A plan.
    Plan,
    /// A `sentinel outcome` loop, which is iterated until its check passes.
    Outcome,
    /// A code review.
    Review,
}

/// A reference to a document, written `KIND:ID`. That string is also the subject of the document's log records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LineageRef {
    /// The document's kind.
    pub kind: LineageKind,
    /// The document's name, in lower case.
    pub id: String,
}

/// A parent document *pinned* at a specific revision, so that a later change to it can be detected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedParent {
    /// The parent document.
    pub parent: LineageRef,
    /// The hash of the parent's records when it was pinned.
    pub revision: String,
}

/// A pinned parent and its current status.
#[derive(Debug, Serialize)]
pub struct LineageLink {
    /// The parent and its pinned revision.
    #[serde(flatten)]
    pub pin: PinnedParent,
    /// Whether the parent has changed since it was pinned.
    pub stale: bool,
}

#[derive(Serialize, Deserialize)]
struct ParentsAttachedRecord {
    child: LineageRef,
    parents: Vec<PinnedParent>,
}

impl ProjectRecord for ParentsAttachedRecord {
    const KIND: &'static str = "lineage";

    fn subject(&self) -> String {
        self.child.to_string()
    }
}

/// Pins `parents` to `child` at their current revisions, and returns all links of `child`. Fails if a document does
/// not exist or a link would form a cycle.
pub fn attach_parents(
    project: &Project,
    child: &LineageRef,
    parents: &[LineageRef],
) -> Result<Vec<LineageLink>, LineageError> {
    let mut log = if project.exists() { project.lock_log() } else { project.read_log() }?;
    pin_parent(&log, child)?;
    for parent in parents {
        if descends_from(&log, parent, child)? {
            return Err(LineageError::Cycle { child: child.clone(), parent: parent.clone() });
        }
    }
    let parents = parents.iter().map(|parent| pin_parent(&log, parent)).collect::<Result<_, _>>()?;
    log.append(ParentsAttachedRecord { child: child.clone(), parents })?;
    get_lineage_status(&log, child)
}

/// Returns whether `document` is `ancestor` or derives from it.
fn descends_from(log: &ProjectLog, document: &LineageRef, ancestor: &LineageRef) -> Result<bool, ProjectError> {
    let mut visited = BTreeSet::new();
    let mut pending = vec![document.clone()];
    while let Some(current) = pending.pop() {
        if current == *ancestor {
            return Ok(true);
        }
        if visited.insert(current.clone()) {
            pending.extend(load_pinned_parents(log, &current)?.into_keys());
        }
    }
    Ok(false)
}

/// Returns the links from `child` to its parents. Fails if `child` does not exist.
pub fn get_lineage_status(log: &ProjectLog, child: &LineageRef) -> Result<Vec<LineageLink>, LineageError> {
    pin_parent(log, child)?;
    let to_link = |pin: PinnedParent| {
        Ok(LineageLink { stale: compute_revision(log, &pin.parent)?.as_ref() != Some(&pin.revision), pin })
    };
    load_pinned_parents(log, child)?.into_values().map(to_link).collect()
}

/// Returns the latest pin of each parent of `child`, from the `parents` field of its own records and from later
/// attachments.
fn load_pinned_parents(
    log: &ProjectLog,
    child: &LineageRef,
) -> Result<BTreeMap<LineageRef, PinnedParent>, ProjectError> {
    let mut records = log.read_untyped_by_subject(child.kind.name(), &child.to_string())?;
    records.extend(log.read_untyped_by_subject(ParentsAttachedRecord::KIND, &child.to_string())?);
    let pins = records.iter().filter_map(|entry| Vec::<PinnedParent>::deserialize(&entry.record["parents"]).ok());
    Ok(pins.flatten().map(|pin| (pin.parent.clone(), pin)).collect())
}

/// Pins `parent` at its current revision. Fails if it does not exist.
pub(crate) fn pin_parent(log: &ProjectLog, parent: &LineageRef) -> Result<PinnedParent, LineageError> {
    let revision = compute_revision(log, parent)?.ok_or_else(|| LineageError::NotFound(parent.clone()))?;
    Ok(PinnedParent { parent: parent.clone(), revision })
}

/// Hashes the sorted record IDs of `document`, so that merge order is irrelevant. Returns `None` if it has no records.
fn compute_revision(log: &ProjectLog, document: &LineageRef) -> Result<Option<String>, ProjectError> {
    // Activating a plan does not change its revision.
    let is_change = |entry: &ProjectLogEntry<Value>| entry.record["event"] != "switched";
    let records = log.read_untyped_by_subject(document.kind.name(), &document.to_string())?;
    let mut ids: Vec<_> = records.into_iter().filter(is_change).map(|entry| entry.id).collect();
    ids.sort_unstable();
    Ok((!ids.is_empty()).then(|| sha256_hex(ids.concat())))
}

impl LineageKind {
    const ALL: [Self; 6] = [Self::Research, Self::Map, Self::Design, Self::Plan, Self::Outcome, Self::Review];

    /// Returns the name used in references and as the record kind.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Research => "research",
            Self::Map => "map",
            Self::Design => "design",
            Self::Plan => "plan",
            Self::Outcome => "outcome",
            Self::Review => "review",
        }
    }
}

impl FromStr for LineageKind {
    type Err = ParseLineageError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let names = Self::ALL.map(Self::name);
        Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let hint = find_closest_match(text, names)
                .map_or(format!("expected one of {}", names.join(", ")), |suggestion| {
                    format!("did you mean {suggestion}?")
                });
            ParseLineageError::UnknownKind { text: text.to_owned(), hint }
        })
    }
}

impl fmt::Display for LineageKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for LineageRef {
    type Err = ParseLineageError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, id) = text
            .split_once(':')
            .filter(|(_, id)| !id.trim().is_empty())
            .ok_or_else(|| ParseLineageError::MissingId(text.to_owned()))?;
        Ok(Self { kind: kind.parse()?, id: id.trim().to_lowercase() })
    }
}

impl fmt::Display for LineageRef {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.kind, self.id)
    }
}

impl TryFrom<String> for LineageRef {
    type Error = ParseLineageError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<LineageRef> for String {
    fn from(reference: LineageRef) -> Self {
        reference.to_string()
    }
}
