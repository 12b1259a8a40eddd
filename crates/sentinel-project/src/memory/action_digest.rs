//! Summarizes action rows by counting them, without a model.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
};

use sentinel_util::text::truncate_chars;

use super::{
    contents::parse_row_paths,
    entry::ActionRow,
    parser::{MemoryItem, MemoryParserState},
    table_cell::unescape_cell,
};

const MAX_LISTED_ITEMS: usize = 10;
const MAX_ROW_CHARS: usize = 300;
/// With rows of maximum length, this is about 30,000 tokens.
const MAX_PROMPT_ROWS: usize = 400;
/// A longer prefix before a colon is prose, not a kind such as `chat`.
const MAX_KIND_BYTES: usize = 12;

/// Statistics about a sequence of action rows.
#[derive(Default)]
pub struct ActionDigest {
    /// The number of rows.
    pub row_count: usize,
    first_timestamp: String,
    last_timestamp: String,
    /// The number of rows whose result is marked as verified.
    confirmed_count: usize,
    counts_by_kind: BTreeMap<String, usize>,
    counts_by_file: BTreeMap<String, usize>,
    /// The latest rows whose result is not marked as verified.
    unconfirmed_rows: VecDeque<String>,
    latest_rows: VecDeque<String>,
}

impl ActionDigest {
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let mut digest = Self::default();
        MemoryParserState::default().parse_chunk(bytes, |_, item| {
            if let MemoryItem::Action(row) = item {
                digest.add_row(row);
            }
        });
        digest
    }

    fn add_row(&mut self, row: ActionRow) {
        if self.row_count == 0 {
            self.first_timestamp = row.timestamp.into();
        }
        self.row_count += 1;
        self.last_timestamp = row.timestamp.into();
        self.confirmed_count += usize::from(row.is_confirmed());
        let mut kind = row
            .action
            .split_once(':')
            .map(|(word, _)| word)
            .filter(|word| word.len() <= MAX_KIND_BYTES)
            .unwrap_or("other");
        for row_path in parse_row_paths(row) {
            kind = "edit";
            *self.counts_by_file.entry(row_path.path.into()).or_default() += usize::from(!row_path.may_be_truncated);
        }
        *self.counts_by_kind.entry(unescape_cell(kind).into()).or_default() += 1;

        let push_bounded = |rows: &mut VecDeque<String>, limit| {
            rows.push_back(truncate_chars(&row.to_prompt_line(), MAX_ROW_CHARS).to_owned());
            rows.drain(..rows.len().saturating_sub(limit));
        };
        push_bounded(&mut self.latest_rows, MAX_PROMPT_ROWS);
        if !row.is_confirmed() {
            push_bounded(&mut self.unconfirmed_rows, MAX_LISTED_ITEMS);
        }
    }

    /// Formats the statistics as text. The same rows always produce the same text.
    pub fn format_summary(&self) -> String {
        let Self { row_count, first_timestamp, last_timestamp, confirmed_count, .. } = self;
        let mut lines = vec![format!(
            "Actions from {first_timestamp} to {last_timestamp}: {row_count}, with {confirmed_count} marked as \
             verified."
        )];
        lines.extend(format_most_frequent(&self.counts_by_kind).map(|kinds| format!("By kind: {kinds}.")));
        lines.extend(format_most_frequent(&self.counts_by_file).map(|files| format!("Files named most: {files}.")));
        lines.extend(self.unconfirmed_rows.iter().map(|row| format!("Not verified: {row}")));
        lines.join("\n")
    }

    /// Formats the input for a summarizing model: the statistics of all rows, followed by the latest rows.
    pub(crate) fn format_model_input(&self) -> String {
        self.latest_rows
            .iter()
            .fold(format!("{}\n\nThe latest of them:", self.format_summary()), |text, row| text + "\n" + row)
    }
}

/// Lists the most frequent names with their counts. Returns `None` if all counts are zero.
fn format_most_frequent(counts: &BTreeMap<String, usize>) -> Option<String> {
    let mut counts: Vec<_> = counts.iter().filter(|(_, count)| **count > 0).collect();
    counts.sort_by_key(|(_, count)| Reverse(**count));
    let items = counts.iter().take(MAX_LISTED_ITEMS).map(|(name, count)| format!("{name} ({count})"));
    items.reduce(|list, item| format!("{list}, {item}"))
}
