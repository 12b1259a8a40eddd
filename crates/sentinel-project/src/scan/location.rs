//! Converts offsets to lines and columns, and parses the comments that suppress findings.

use std::{collections::HashMap, sync::LazyLock};

use memchr::{memchr_iter, memrchr};
use regex::bytes::{Regex, RegexBuilder};
use sentinel_core::detect::find_enclosing_lines;

static SUPPRESSION_COMMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?:sentinel|gitleaks):allow\b(?:=([\w.,-]*\w))?";
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
});

/// A forward-only cursor, so that locating many offsets takes a single pass over the text.
pub(crate) struct LineColumnCursor<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
    column: usize,
}

impl<'a> LineColumnCursor<'a> {
    pub(crate) fn new(text: &'a [u8]) -> Self {
        Self { text, offset: 0, line: 1, column: 1 }
    }

    /// Returns the 1-based line and column of `offset`, which must not precede the previous offset.
    pub(crate) fn advance_to(&mut self, offset: usize) -> (usize, usize) {
        let mut skipped = &self.text[self.offset..offset];
        if let Some(newline) = memrchr(b'\n', skipped) {
            self.line += memchr_iter(b'\n', skipped).count();
            self.column = 1;
            skipped = &skipped[newline + 1..];
        }
        // Columns count characters, so UTF-8 continuation bytes are skipped.
        self.column += skipped.iter().filter(|byte| *byte & 0xc0 != 0x80).count();
        self.offset = offset;
        (self.line, self.column)
    }
}

/// The comma-separated rule IDs that are suppressed on each line. An empty list suppresses all rules.
#[derive(Default)]
pub(crate) struct InlineSuppressions<'a>(HashMap<usize, &'a [u8]>);

impl<'a> InlineSuppressions<'a> {
    /// Finds the suppression comments in `text`. A comment applies to its own line, and also to the next line if no
    /// code precedes it.
    pub(crate) fn parse(text: &'a [u8]) -> Self {
        let mut lines = HashMap::new();
        let mut cursor = LineColumnCursor::new(text);
        for groups in SUPPRESSION_COMMENT.captures_iter(text) {
            let comment = groups.get_match().range();
            let rule_ids = groups.get(1).map_or(&[][..], |rule_ids| rule_ids.as_bytes());
            let (line, _) = cursor.advance_to(comment.start);
            let before = &text[find_enclosing_lines(text, comment.clone()).start..comment.start];
            lines.insert(line, rule_ids);
            if !before.iter().any(u8::is_ascii_alphanumeric) {
                lines.insert(line + 1, rule_ids);
            }
        }
        Self(lines)
    }

    pub(crate) fn is_suppressed(&self, line: usize, rule: &str) -> bool {
        let lists_rule =
            |rule_ids: &[u8]| rule_ids.split(|byte| *byte == b',').any(|rule_id| rule_id == rule.as_bytes());
        self.0.get(&line).is_some_and(|rule_ids| rule_ids.is_empty() || lists_rule(rule_ids))
    }
}
