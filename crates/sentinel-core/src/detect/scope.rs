//! Selects the byte ranges of a text in which a rule's pattern runs.

use std::ops::Range;

use memchr::{memchr, memrchr};
use serde::Deserialize;

/// The limit on context before and after a match, since a minified file is a single line.
const MAX_CONTEXT_BYTES: usize = 1000;

/// The minimum length of a Markdown code fence.
const MIN_FENCE_LENGTH: usize = 3;

/// The parts of a text that a rule searches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleScope {
    /// Each line that contains a keyword, with its continuation lines.
    #[default]
    Line,
    /// The whole text.
    File,
    /// The `run` and `script` values of a workflow.
    #[serde(rename = "steps")]
    WorkflowSteps,
    /// The lines of a document that are outside its fenced code.
    Prose,
}

impl RuleScope {
    /// Returns the ranges of `text` to search when no keyword position narrows the search.
    pub(super) fn select_ranges(self, text: &[u8]) -> Vec<Range<usize>> {
        match self {
            Self::Line | Self::File => std::iter::once(0..text.len()).collect(),
            Self::WorkflowSteps => filter_lines(text, build_workflow_step_filter()),
            Self::Prose => filter_lines(text, build_prose_filter()),
        }
    }
}

/// Returns the range of each line of `text` that satisfies `is_selected`, including its line terminator.
fn filter_lines(text: &[u8], mut is_selected: impl FnMut(&[u8]) -> bool) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    let mut start = 0;
    for line in text.split_inclusive(|byte| *byte == b'\n') {
        let end = start + line.len();
        if is_selected(line) {
            ranges.push(start..end);
        }
        start = end;
    }
    ranges
}

/// Returns a stateful predicate for the lines of `run` and `script` values. A value continues while its lines are
/// indented more than its key.
fn build_workflow_step_filter() -> impl FnMut(&[u8]) -> bool {
    let mut key_column = None;
    move |line| {
        let indent = line.len() - line.trim_ascii_start().len();
        if indent < line.len() && key_column.is_none_or(|column| indent <= column) {
            let column = line.iter().take_while(|byte| b" -".contains(byte)).count();
            key_column = [&b"run:"[..], b"script:"].iter().any(|key| line[column..].starts_with(key)).then_some(column);
        }
        key_column.is_some()
    }
}

/// Returns a stateful predicate for the lines outside fenced code blocks.
fn build_prose_filter() -> impl FnMut(&[u8]) -> bool {
    let mut open_fence = None;
    move |line| {
        let line = line.trim_ascii_start();
        let fence = line.first().filter(|marker| b"`~".contains(marker));
        let fence = fence.map(|marker| (*marker, line.iter().take_while(|byte| *byte == marker).count()));
        match (open_fence, fence.filter(|(_, length)| *length >= MIN_FENCE_LENGTH)) {
            (None, None) => return true,
            (None, fence) => open_fence = fence,
            (Some((marker, length)), Some(fence)) if fence.0 == marker && fence.1 >= length => open_fence = None,
            _ => {}
        }
        false
    }
}

/// Returns the range of the line that contains `offset`, extended over each line that ends in a continuation character.
pub(super) fn find_enclosing_statement(text: &[u8], offset: usize) -> Range<usize> {
    let start = memrchr(b'\n', &text[..offset]).map_or(0, |newline| newline + 1);
    let mut search_start = offset;
    loop {
        let end = memchr(b'\n', &text[search_start..]).map_or(text.len(), |length| search_start + length);
        let is_continued = text[search_start..end].trim_ascii_end().last().is_some_and(|last| br"\=:|(".contains(last));
        if end == text.len() || !is_continued {
            return start..end;
        }
        search_start = end + 1;
    }
}

/// Returns the range of the lines that contain `range`, limited to `MAX_CONTEXT_BYTES` on each side.
pub fn find_enclosing_lines(text: &[u8], range: Range<usize>) -> Range<usize> {
    let window_start = range.start.saturating_sub(MAX_CONTEXT_BYTES);
    let window_end = text.len().min(range.end + MAX_CONTEXT_BYTES);
    let start =
        memrchr(b'\n', &text[window_start..range.start]).map_or(window_start, |newline| window_start + newline + 1);
    start..memchr(b'\n', &text[range.end..window_end]).map_or(window_end, |length| range.end + length)
}
