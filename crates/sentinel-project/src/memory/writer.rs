//! Formats entries so that they parse correctly after any preceding text.

use std::fmt::Write;

use super::{
    entry::{ExpectedFileState, MemoryFact, MemoryLesson, MemoryTable, format_timestamp, get_current_timestamp},
    parser::{FILE_COMMENT_PREFIX, MemoryParserState},
    table_cell::escape_cell,
};

/// A buffer of text to append to `MEMORY.md`.
pub(crate) struct MemoryWriter {
    text: String,
    /// The table that the last line belongs to.
    adjacent_table: Option<MemoryTable>,
    /// Whether the last line is not blank.
    follows_text: bool,
    uses_crlf: bool,
}

impl MemoryWriter {
    /// Creates a writer that continues after `parser_state`, first ending any unterminated line, code block or
    /// comment.
    pub(crate) fn from_parser_state(parser_state: &MemoryParserState) -> Self {
        let MemoryParserState { adjacent_table, follows_text, uses_crlf, .. } = *parser_state;
        let mut writer = Self { text: String::new(), adjacent_table, follows_text, uses_crlf };
        if parser_state.lacks_newline {
            writer.text.push('\n');
        }
        match &parser_state.closing_delimiter {
            Some(delimiter) => writer.write_line(delimiter),
            None if parser_state.offset == 0 => writer.write_line("# Project memory"),
            None => {}
        }
        writer
    }

    /// Appends to `text` the entries that `write` produces. `parser_state` may have parsed any prefix of `text`.
    pub(crate) fn append_to(text: &mut Vec<u8>, parser_state: &mut MemoryParserState, write: impl FnOnce(&mut Self)) {
        parser_state.parse_chunk(&text[parser_state.offset..], |_, _| {});
        let mut writer = Self::from_parser_state(parser_state);
        write(&mut writer);
        text.extend(writer.into_bytes());
    }

    /// Formats `fact` as a replacement for `row`, with the same line ending.
    pub(crate) fn format_replacement_row(row: &[u8], fact: &MemoryFact) -> Vec<u8> {
        let uses_crlf = row.ends_with(b"\r\n");
        let mut writer =
            Self { text: String::new(), adjacent_table: Some(MemoryTable::Facts), follows_text: true, uses_crlf };
        writer.write_fact(fact);
        writer.into_bytes()
    }

    /// Writes an action row. `action` and `result` must already be escaped.
    pub(crate) fn write_action(&mut self, action: &str, result: &str) {
        self.write_row(MemoryTable::Actions, &[&format_timestamp(Some(get_current_timestamp())), action, result]);
    }

    pub(crate) fn write_fact(&mut self, MemoryFact { key, value, category, timestamp }: &MemoryFact) {
        self.write_row(
            MemoryTable::Facts,
            &[&format_timestamp(*timestamp), category.name(), &escape_cell(key), &escape_cell(value)],
        );
    }

    pub(crate) fn write_lesson(&mut self, MemoryLesson { title, detail, tags, timestamp }: &MemoryLesson) {
        let tags: Vec<_> = tags.iter().map(|tag| escape_cell(tag).replace(',', "&#44;")).collect();
        self.write_row(
            MemoryTable::Lessons,
            &[&format_timestamp(*timestamp), &escape_cell(title), &tags.join(", "), &escape_cell(detail)],
        );
    }

    pub(crate) fn write_file_state(&mut self, path: &str, file: &ExpectedFileState) {
        let size = file.size.map(|size| size.to_string());
        let fields = [
            ("op", Some(&*file.operation)),
            ("path", Some(path)),
            ("exists", Some(if file.exists { "true" } else { "false" })),
            ("sha256", file.sha256.as_deref()),
            ("size", size.as_deref()),
            // `doubt` is the stored name of the entry's warning.
            ("doubt", file.warning.map(|warning| warning.name())),
        ];
        self.write_comment(FILE_COMMENT_PREFIX, &fields);
    }

    /// Writes a comment that starts with `opening` and has a `key=value` line for each field that has a value.
    pub(crate) fn write_comment(&mut self, opening: &str, fields: &[(&str, Option<&str>)]) {
        self.ensure_blank_line();
        self.write_line(opening);
        for (key, value) in fields.iter().filter_map(|(key, value)| Some((key, escape_cell((*value)?)))) {
            let _ = writeln!(self.text, "{key}={value}");
        }
        self.write_line("-->");
    }

    /// Writes the header of `table`, unless the last line already belongs to that table.
    pub(crate) fn start_table(&mut self, table: MemoryTable) {
        if self.adjacent_table != Some(table) {
            self.ensure_blank_line();
            self.write_line(&format!(
                "| {} |\n|{}",
                table.column_names().join(" | "),
                "---|".repeat(table.column_names().len())
            ));
        }
        self.adjacent_table = Some(table);
    }

    pub(crate) fn ensure_blank_line(&mut self) {
        if self.follows_text {
            self.write_line("");
        }
    }

    pub(crate) fn write_line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
        self.adjacent_table = None;
        self.follows_text = !line.is_empty();
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        if self.uses_crlf { self.text.replace('\n', "\r\n") } else { self.text }.into_bytes()
    }

    fn write_row(&mut self, table: MemoryTable, cells: &[&str]) {
        self.start_table(table);
        let _ = writeln!(self.text, "| {} |", cells.join(" | "));
    }
}
