//! An incremental parser for `MEMORY.md`, which separates entries from the user's text. Entries are written by
//! sentinel or by mythos-router, an earlier tool with the same format.

use std::{borrow::Cow, ops::Range};

use serde::{Deserialize, Serialize};

use super::{
    MemoryFileOperation,
    entry::{
        ActionRow, ExpectedFileState, FactCategory, FileEntryWarning, MemoryFact, MemoryLesson, MemoryTable,
        parse_timestamp,
    },
    table_cell::{split_row, unescape_cell},
};

pub(crate) const FILE_COMMENT_PREFIX: &str = "<!-- mythos:file";
pub(crate) const META_COMMENT_PREFIX: &str = "<!-- mythos:meta";
/// The heading of a summary that the compaction command, `sentinel dream`, wrote.
pub(crate) const SUMMARY_HEADING: &str = "Dream Summary";
pub(crate) const UTF8_BOM: &[u8] = "\u{feff}".as_bytes();
/// The minimum length of a Markdown code fence or horizontal rule.
const MIN_DELIMITER_LENGTH: usize = 3;
/// The format of a row's timestamp, where `0` matches any digit.
const TIMESTAMP_TEMPLATE: &str = "0000-00-00 00:00:00";

/// One line of the file, or one multi-line entry comment.
pub(crate) enum MemoryItem<'a> {
    Blank,
    /// A table's header row or the separator below it.
    Header(MemoryTable),
    Action(ActionRow<'a>),
    Fact(MemoryFact),
    Lesson(MemoryLesson),
    File(String, ExpectedFileState),
    /// A comment with the commit and the branch of an action.
    Meta,
    SummaryHeading,
    /// One line of a compaction summary.
    Summary(&'a str),
    Prose(&'a str),
    /// Text that resembles an entry but cannot be parsed, with the error message.
    Malformed(String),
}

/// The context that the text parsed so far establishes for the text that follows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct MemoryParserState {
    /// The number of bytes parsed.
    pub(crate) offset: usize,
    #[serde(rename = "lines")]
    line_count: usize,
    /// The most recently opened table. Its rows may continue after comments and prose.
    #[serde(rename = "table")]
    current_table: Option<MemoryTable>,
    /// Whether the parser is inside a table that sentinel does not own.
    in_other_table: bool,
    /// Whether the parser is inside a compaction summary.
    in_summary: bool,
    /// The delimiter that closes the open code block or comment.
    #[serde(rename = "closer")]
    pub(crate) closing_delimiter: Option<String>,
    /// The table that the last line belongs to.
    #[serde(rename = "touches")]
    pub(crate) adjacent_table: Option<MemoryTable>,
    /// Whether the last line is not blank.
    pub(crate) follows_text: bool,
    pub(crate) lacks_newline: bool,
    pub(crate) uses_crlf: bool,
}

impl MemoryParserState {
    /// Parses `bytes`, which continue the text parsed so far, and calls `visit` with each item and its range in
    /// `bytes`.
    pub(crate) fn parse_chunk(&mut self, bytes: &[u8], mut visit: impl FnMut(Range<usize>, MemoryItem)) {
        let mut start = if self.offset == 0 && bytes.starts_with(UTF8_BOM) { UTF8_BOM.len() } else { 0 };
        while start < bytes.len() {
            let (line, mut end) = read_line_at(bytes, start);
            // The terminator of a line from the previous chunk is not counted again.
            self.line_count += usize::from(!(self.lacks_newline && line.is_empty()));
            let text = line.trim();
            let line_number = self.line_count;
            let item = match self.closing_delimiter.take() {
                Some(delimiter) => self.parse_block_line(text, delimiter),
                None if text.starts_with('|') => self.parse_row(text, matches!(line, Cow::Owned(_)), &bytes[end..]),
                None if is_entry_comment(text) => self.parse_comment(text, bytes, &mut end),
                None if self.adjacent_table.is_some() && text.matches('|').count() > 1 => {
                    MemoryItem::Malformed("it does not start with |, as a table row must".into())
                }
                None => self.parse_prose(text),
            };

            self.in_other_table &= text.starts_with('|');
            self.follows_text = !text.is_empty();
            self.adjacent_table = match item {
                MemoryItem::Header(table) => Some(table),
                MemoryItem::Action(_) | MemoryItem::Fact(_) | MemoryItem::Lesson(_) => self.adjacent_table,
                _ => None,
            };
            self.lacks_newline = !matches!(bytes[end - 1], b'\n' | b'\r');
            self.uses_crlf = bytes[..end].ends_with(b"\r\n") || self.lacks_newline && self.uses_crlf;
            match item {
                MemoryItem::Malformed(message) => {
                    visit(start..end, MemoryItem::Malformed(format!("line {line_number}: {message}")))
                }
                item => visit(start..end, item),
            }
            start = end;
        }
        self.offset += bytes.len();
    }

    /// Parses a line inside a code block or comment that ends with `delimiter`.
    fn parse_block_line<'a>(&mut self, text: &'a str, delimiter: String) -> MemoryItem<'a> {
        let is_fence = text.starts_with(&delimiter) && text.bytes().all(|byte| byte == delimiter.as_bytes()[0]);
        let is_closing = if delimiter == "-->" { text.contains("-->") } else { is_fence };
        self.closing_delimiter = (!is_closing).then_some(delimiter);
        MemoryItem::Prose(text)
    }

    fn parse_prose<'a>(&mut self, text: &'a str) -> MemoryItem<'a> {
        let Some(first) = text.chars().next() else { return MemoryItem::Blank };
        let (marker, rest) = text.split_at(text.len() - text.trim_start_matches(first).len());
        match first {
            '`' | '~' if marker.len() >= MIN_DELIMITER_LENGTH && !rest.contains('`') => {
                self.closing_delimiter = Some(marker.into())
            }
            '<' if text.starts_with("<!--") && !text.contains("-->") => self.closing_delimiter = Some("-->".into()),
            '#' if rest.to_lowercase().contains(&SUMMARY_HEADING.to_lowercase()) => {
                self.in_summary = true;
                return MemoryItem::SummaryHeading;
            }
            '-' if marker.len() >= MIN_DELIMITER_LENGTH && rest.is_empty() => self.in_summary = false,
            _ => {}
        }
        if self.in_summary { MemoryItem::Summary(text.trim_start_matches(['>', ' '])) } else { MemoryItem::Prose(text) }
    }

    /// Parses a line that starts with `|`. `is_lossy` means that it contained invalid UTF-8, and `following` is the
    /// rest of the chunk.
    fn parse_row<'a>(&mut self, text: &'a str, is_lossy: bool, following: &[u8]) -> MemoryItem<'a> {
        let cells = split_row(text).unwrap_or_default();
        let is_header_of = |table: &MemoryTable| {
            let columns = table.column_names();
            columns.len() == cells.len() && columns.iter().zip(&cells).all(|(a, b)| a.eq_ignore_ascii_case(b))
        };
        if let Some(table) = MemoryTable::ALL.into_iter().find(is_header_of) {
            self.current_table = Some(table);
            self.in_other_table = false;
            self.in_summary = false;
            return MemoryItem::Header(table);
        }
        if let Some(table) = self.current_table
            && is_table_separator(text.as_bytes())
        {
            return MemoryItem::Header(table);
        }
        if is_table_separator(following) {
            self.current_table = None;
            self.in_other_table = true;
        }
        if self.in_other_table {
            return self.parse_prose(text);
        }

        let unescape = |cell: &str| unescape_cell(cell).into_owned();
        let category = cells.get(1).and_then(|name| FactCategory::from_name(name));
        match (self.current_table, &cells[..], category) {
            (table, &[timestamp, action, result], _)
                if is_timestamp(timestamp) || table == Some(MemoryTable::Actions) =>
            {
                self.in_summary = false;
                MemoryItem::Action(ActionRow { timestamp, action, result })
            }
            (None, ..) => self.parse_prose(text),
            _ if is_lossy => MemoryItem::Malformed("it is not UTF-8; save the file as UTF-8".into()),
            (Some(MemoryTable::Lessons), &[timestamp, title, tags, detail], _) if !title.is_empty() => {
                let tags = tags.split(',').map(str::trim).filter(|tag| !tag.is_empty());
                let tags = tags.map(|tag| unescape_cell(tag).to_lowercase()).collect();
                MemoryItem::Lesson(MemoryLesson {
                    title: unescape(title),
                    detail: unescape(detail),
                    tags,
                    timestamp: parse_timestamp(timestamp),
                })
            }
            (_, &[timestamp, _, key, value], Some(category)) if !key.is_empty() => MemoryItem::Fact(MemoryFact {
                key: unescape(key),
                value: unescape(value),
                category,
                timestamp: parse_timestamp(timestamp),
            }),
            (Some(MemoryTable::Facts), &[_, _, _, _], None) => {
                MemoryItem::Malformed("its category is not fact, decision, discovery or state".into())
            }
            (Some(table), ..) => MemoryItem::Malformed(format!(
                "it is not a row of the form | {} |; escape | in a cell as \\|",
                table.column_names().join(" | ")
            )),
        }
    }

    /// Parses the fields of an entry comment and advances `end` past them. An unclosed comment consumes only its own
    /// fields.
    fn parse_comment(&mut self, opening: &str, bytes: &[u8], end: &mut usize) -> MemoryItem<'static> {
        let mut file =
            ExpectedFileState { operation: "".into(), exists: true, sha256: None, size: None, warning: None };
        let mut path = String::new();
        self.in_summary = false;
        loop {
            let (line, next) = read_line_at(bytes, *end);
            let text = line.trim();
            let field = line.split_once('=');
            let is_comment_line = text.is_empty() || text == "-->" || field.is_some() && !text.starts_with('|');
            if next == *end || !is_comment_line {
                return MemoryItem::Malformed("its comment is not closed by -->".into());
            }
            *end = next;
            self.line_count += 1;
            let Some((key, value)) = field.map(|(key, value)| (key.trim(), value.trim())) else {
                if text.is_empty() { continue } else { break }
            };
            let has_key = |name: &str| key.eq_ignore_ascii_case(name);
            if has_key("op") {
                file.operation = MemoryFileOperation::from_name(value).map_or("", MemoryFileOperation::as_str).into();
            } else if has_key("path") {
                path = unescape_cell(value).into_owned();
            } else if has_key("exists") {
                file.exists = !value.eq_ignore_ascii_case("false");
            } else if has_key("sha256") && !value.is_empty() {
                file.sha256 = Some(value.to_ascii_lowercase());
            } else if has_key("size") {
                file.size = value.parse().ok();
            } else if has_key("doubt") {
                // `doubt` is the stored name of the entry's warning.
                file.warning =
                    FileEntryWarning::ALL.into_iter().find(|warning| value.eq_ignore_ascii_case(warning.name()));
            }
        }

        if opening.eq_ignore_ascii_case(META_COMMENT_PREFIX) {
            MemoryItem::Meta
        } else if path.is_empty() {
            MemoryItem::Malformed("its comment has no path".into())
        } else {
            MemoryItem::File(path, file)
        }
    }
}

/// Returns the line at `start` and the offset of the next line. The line is owned only if it is not valid UTF-8.
fn read_line_at(bytes: &[u8], start: usize) -> (Cow<'_, str>, usize) {
    let end = memchr::memchr2(b'\n', b'\r', &bytes[start..]).map_or(bytes.len(), |length| start + length);
    let next = (end + 1 + usize::from(bytes[end..].starts_with(b"\r\n"))).min(bytes.len());
    let line = &bytes[start..end];
    (str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::Borrowed), next)
}

fn is_entry_comment(text: &str) -> bool {
    [FILE_COMMENT_PREFIX, META_COMMENT_PREFIX].iter().any(|opening| text.eq_ignore_ascii_case(opening))
}

/// Returns whether `bytes` starts with a line such as `|---|:-:|`.
fn is_table_separator(bytes: &[u8]) -> bool {
    let (line, rest) = bytes.split_at(bytes.iter().take_while(|byte| b"|-: \t".contains(byte)).count());
    line.contains(&b'-') && line.contains(&b'|') && matches!(rest.first(), None | Some(b'\n' | b'\r'))
}

fn is_timestamp(cell: &str) -> bool {
    let matches_template =
        |(byte, template): (u8, u8)| if template == b'0' { byte.is_ascii_digit() } else { byte == template };
    cell.len() == TIMESTAMP_TEMPLATE.len() && cell.bytes().zip(TIMESTAMP_TEMPLATE.bytes()).all(matches_template)
}
