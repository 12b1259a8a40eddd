//! The entry types of `MEMORY.md`.

use std::borrow::Cow;

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use serde::{Deserialize, Serialize};

use super::table_cell::unescape_cell;

/// The tables that sentinel writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MemoryTable {
    Actions,
    Facts,
    Lessons,
}

impl MemoryTable {
    pub(crate) const ALL: [Self; 3] = [Self::Actions, Self::Facts, Self::Lessons];

    pub(crate) fn column_names(self) -> &'static [&'static str] {
        match self {
            Self::Actions => &["Timestamp", "Action", "Verified Result"],
            Self::Facts => &["Timestamp", "Category", "Key", "Value"],
            Self::Lessons => &["Timestamp", "Lesson", "Tags", "Detail"],
        }
    }
}

/// An action row, with its cells still escaped.
#[derive(Clone, Copy)]
pub(crate) struct ActionRow<'a> {
    pub timestamp: &'a str,
    pub action: &'a str,
    pub result: &'a str,
}

impl ActionRow<'_> {
    /// Formats the row as one unescaped line for a prompt.
    pub(crate) fn to_prompt_line(self) -> String {
        format!("{} {} -> {}", self.timestamp, unescape_cell(self.action), unescape_cell(self.result))
            .replace('\n', " ")
    }

    /// Returns whether the result cell marks the action as verified.
    pub(crate) fn is_confirmed(self) -> bool {
        self.result.contains('✅')
    }
}

/// A value stored under a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryFact {
    /// The key, which is unique in the project.
    pub key: String,
    /// The stored text.
    pub value: String,
    /// The kind of fact.
    pub category: FactCategory,
    /// When the fact was set. A manually written row may omit it.
    #[serde(rename = "at")]
    pub timestamp: Option<Timestamp>,
}

/// The kind of a fact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum FactCategory {
    Fact,
    Decision,
    Discovery,
    State,
}

impl FactCategory {
    /// Returns the name used in the `Category` column.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fact => "fact",
            Self::Decision => "decision",
            Self::Discovery => "discovery",
            Self::State => "state",
        }
    }

    pub(super) fn from_name(name: &str) -> Option<Self> {
        <Self as clap::ValueEnum>::value_variants()
            .iter()
            .copied()
            .find(|category| category.name().eq_ignore_ascii_case(name))
    }
}

/// A lesson row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryLesson {
    /// A short title.
    pub title: String,
    /// The full text.
    pub detail: String,
    /// The tags, in lower case.
    pub tags: Vec<String>,
    /// When the lesson was added. A manually written row may omit it.
    #[serde(rename = "at")]
    pub timestamp: Option<Timestamp>,
}

/// The recorded state of one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ExpectedFileState {
    #[serde(rename = "op")]
    pub operation: Cow<'static, str>,
    pub exists: bool,
    pub sha256: Option<String>,
    pub size: Option<u64>,
    /// Why this state is unreliable, if it is.
    #[serde(rename = "doubt")]
    pub warning: Option<FileEntryWarning>,
}

/// Why a path that appears only in an action row, with no file comment, is unreliable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileEntryWarning {
    /// The row has no ✅.
    Unconfirmed,
    /// The path ends a cell that mythos-router (an earlier tool) truncated, so it may be incomplete.
    #[serde(rename = "Cut")]
    Truncated,
}

impl FileEntryWarning {
    pub(crate) const ALL: [Self; 2] = [Self::Unconfirmed, Self::Truncated];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Unconfirmed => "unconfirmed",
            Self::Truncated => "cut",
        }
    }
}

/// Returns the current time truncated to seconds, the precision of a row.
pub(crate) fn get_current_timestamp() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_second(now.as_second()).unwrap_or(now)
}

pub(crate) fn format_timestamp(timestamp: Option<Timestamp>) -> String {
    timestamp.map(|timestamp| timestamp.strftime("%Y-%m-%d %H:%M:%S%.f").to_string()).unwrap_or_default()
}

/// Parses a timestamp cell. A value without an offset is UTC.
pub(crate) fn parse_timestamp(cell: &str) -> Option<Timestamp> {
    cell.parse().ok().or_else(|| Offset::UTC.to_timestamp(cell.parse::<DateTime>().ok()?).ok())
}
