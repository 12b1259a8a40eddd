//! The state that results from all entries in `MEMORY.md`.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{
    MEMORY_FILE_NAME, MemoryFileOperation,
    entry::{ActionRow, ExpectedFileState, FileEntryWarning, MemoryFact, MemoryLesson},
    parser::{MemoryItem, MemoryParserState},
    table_cell::unescape_cell,
};

/// The number of latest action rows that a model sees and that compaction preserves.
pub const RECENT_ROW_COUNT: usize = 20;
/// The length, in UTF-16 code units, at which mythos-router, an earlier tool with this format, truncates a cell.
pub(crate) const LEGACY_MAX_CELL_UTF16_UNITS: usize = 120;
const MAX_PARSE_ERRORS: usize = 20;

/// The parsed contents of `MEMORY.md`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemoryContents {
    /// The facts by key. The last row for a key takes precedence.
    pub facts: BTreeMap<String, MemoryFact>,
    /// The lessons, oldest first.
    pub lessons: Vec<MemoryLesson>,
    /// The number of action rows.
    #[serde(rename = "rows")]
    pub action_count: usize,
    /// Messages about the first lines that resemble entries but cannot be parsed.
    #[serde(rename = "problems")]
    parse_errors: Vec<String>,
    /// The latest recorded state of each file, by path.
    pub(super) files: BTreeMap<String, ExpectedFileState>,
    /// The latest action rows, formatted for a prompt.
    #[serde(rename = "recent")]
    pub(super) recent_actions: VecDeque<String>,
    /// The compaction summaries, oldest first.
    pub(super) summaries: Vec<String>,
    /// The parser state at the end of the parsed text.
    #[serde(rename = "end")]
    pub(super) parser_state: MemoryParserState,
}

impl MemoryContents {
    /// Returns a message for each malformed line, and for an unclosed code block or comment.
    pub fn collect_warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> =
            self.parse_errors.iter().map(|error| format!("{MEMORY_FILE_NAME}, {error}")).collect();
        if let Some(delimiter) = &self.parser_state.closing_delimiter {
            warnings.push(format!("{MEMORY_FILE_NAME} lacks a closing {delimiter}, so its end was not read"));
        }
        warnings
    }

    pub(super) fn parse(bytes: &[u8]) -> Self {
        let mut contents = Self::default();
        contents.parse_chunk(bytes);
        contents
    }

    /// Parses `bytes`, which continue the text parsed so far.
    pub(super) fn parse_chunk(&mut self, bytes: &[u8]) {
        let mut parser_state = std::mem::take(&mut self.parser_state);
        parser_state.parse_chunk(bytes, |_, item| match item {
            MemoryItem::Action(row) => self.add_action(row),
            MemoryItem::Fact(fact) => {
                self.facts.insert(fact.key.clone(), fact);
            }
            MemoryItem::Lesson(lesson) => self.lessons.push(lesson),
            MemoryItem::File(path, expected) => {
                self.files.insert(normalize_path(path), expected);
            }
            MemoryItem::SummaryHeading => self.summaries.push(String::new()),
            MemoryItem::Summary(line) => {
                if let Some(summary) = self.summaries.last_mut() {
                    summary.extend([&unescape_cell(line), "\n"]);
                }
            }
            MemoryItem::Malformed(error) if self.parse_errors.len() < MAX_PARSE_ERRORS => self.parse_errors.push(error),
            _ => {}
        });
        self.parser_state = parser_state;
    }

    fn add_action(&mut self, row: ActionRow) {
        self.action_count += 1;
        self.recent_actions.push_back(row.to_prompt_line());
        if self.recent_actions.len() > RECENT_ROW_COUNT {
            self.recent_actions.pop_front();
        }
        for RowPath { operation, path, may_be_truncated } in parse_row_paths(row) {
            let path = normalize_path(path.into());
            let exists = operation != MemoryFileOperation::Delete;
            let warning = if may_be_truncated {
                Some(FileEntryWarning::Truncated)
            } else if row.is_confirmed() {
                None
            } else {
                Some(FileEntryWarning::Unconfirmed)
            };
            // A row overrides a recorded state only if it reliably says that the file was created or deleted.
            let takes_precedence = |recorded: &ExpectedFileState| match recorded.warning {
                None => recorded.exists == exists || warning.is_some() || operation == MemoryFileOperation::Read,
                Some(_) => may_be_truncated,
            };
            if !self.files.get(&path).is_some_and(takes_precedence) {
                let state = ExpectedFileState {
                    operation: operation.as_str().into(),
                    exists,
                    sha256: None,
                    size: None,
                    warning,
                };
                self.files.insert(path, state);
            }
        }
    }
}

/// A file named in an action row.
pub(crate) struct RowPath<'a> {
    pub operation: MemoryFileOperation,
    pub path: &'a str,
    /// Whether the path ends a cell that mythos-router may have truncated.
    pub may_be_truncated: bool,
}

/// Returns the files in a row such as `CREATE: a; MODIFY: b`. Parsing stops at the first other label, such as `chat:`,
/// so free text never names a file.
pub(crate) fn parse_row_paths(row: ActionRow<'_>) -> impl Iterator<Item = RowPath<'_>> {
    let is_at_length_limit = row.action.len() >= LEGACY_MAX_CELL_UTF16_UNITS - 1
        && (LEGACY_MAX_CELL_UTF16_UNITS - 1..=LEGACY_MAX_CELL_UTF16_UNITS).contains(&row.action.encode_utf16().count());
    let last_index = row.action.matches(';').count();
    row.action.split(';').enumerate().map_while(move |(index, part)| {
        let (operation, path) = part.split_once(':').filter(|(_, path)| !path.trim().is_empty())?;
        Some(RowPath {
            operation: MemoryFileOperation::from_name(operation.trim())?,
            path: path.trim(),
            may_be_truncated: is_at_length_limit && index == last_index,
        })
    })
}

/// Removes `.` components and repeated slashes from a relative `path`.
fn normalize_path(path: String) -> String {
    let is_redundant = |part: &&str| matches!(*part, "" | ".");
    if path.starts_with('/') || !path.split('/').any(|part| is_redundant(&part)) {
        return path;
    }
    let parts: Vec<_> = path.split('/').filter(|part| !is_redundant(part)).collect();
    if parts.is_empty() { ".".into() } else { parts.join("/") }
}
