//! Prints and formats command output. Table cells are escaped, because paths and messages come from agents and sellers.

use std::{fs, io, io::Write, path::Path};

use anyhow::{Context as _, Result};
use comfy_table::{Table, presets::NOTHING};
use jiff::Timestamp;
use sentinel_util::text::{escape_unprintable, is_unprintable};
use serde::Serialize;
use serde_json::{Value, json};

const MAX_TABLE_ROWS: usize = 20;

/// Prints `text` to standard output. A closed pipe, as after `| head`, is ignored so that the exit code is unchanged.
pub(crate) fn print_line(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

/// Prints `text` to standard error. A failure is ignored, because there is nowhere to report it.
pub(crate) fn print_stderr(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Writes `text` and a newline to `path`, creating its directory. It writes in place, so that `/dev/stdout` works.
pub(crate) fn write_output_file(path: &Path, text: &str) -> Result<()> {
    let format_write_error = || format!("cannot write {}", path.display());
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory).with_context(format_write_error)?;
    }
    fs::write(path, format!("{text}\n")).with_context(format_write_error)
}

/// Escapes the control characters that JSON permits unescaped but a terminal interprets. The value is unchanged.
pub(crate) fn escape_json_for_terminal(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character != '\n' && is_unprintable(character) {
            escaped.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Formats `path` with its unprintable characters escaped.
pub(crate) fn escape_path(path: &Path) -> String {
    escape_unprintable(&path.to_string_lossy())
}

/// Escapes each of `lines`, and joins them with newlines.
pub(crate) fn join_escaped_lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| escape_unprintable(&line)).collect::<Vec<_>>().join("\n")
}

/// Formats `rows` in aligned columns. An empty `header` is omitted.
pub(crate) fn format_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| escape_unprintable(cell)).collect::<Vec<_>>()));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Formats `rows` as a table, or returns `empty_message` if there are none.
pub(crate) fn format_table_or(empty_message: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut rows = rows.peekable();
    if rows.peek().is_none() { empty_message.into() } else { format_table(header, rows) }
}

/// Formats the first `items` as a table that ends with the number omitted. Returns `None` if there are no items.
pub(crate) fn format_first_rows<T>(
    header: &[&str],
    items: &[T],
    build_row: impl Fn(&T) -> Vec<String>,
) -> Option<String> {
    if items.is_empty() {
        return None;
    }
    let mut rows: Vec<_> = items.iter().take(MAX_TABLE_ROWS).map(build_row).collect();
    if items.len() > MAX_TABLE_ROWS {
        rows.push(vec![format!("and {} more", items.len() - MAX_TABLE_ROWS)]);
    }
    Some(format_table(header, rows))
}

/// Formats labels and values in two aligned columns.
pub(crate) fn format_labeled_values<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    format_table(&[], pairs.into_iter().map(|(label, value)| vec![label.to_owned(), value]))
}

/// Formats each serialized field of `record` on its own line, omitting nulls and empty arrays.
pub(crate) fn format_fields(record: &impl Serialize) -> String {
    let Ok(Value::Object(fields)) = serde_json::to_value(record) else { return String::new() };
    let rows = fields.into_iter().filter_map(|(name, value)| match value {
        Value::Null => None,
        Value::Array(items) if items.is_empty() => None,
        Value::String(text) => Some(vec![name, text]),
        value => Some(vec![name, value.to_string()]),
    });
    format_table(&[], rows)
}

/// Formats the last `max_lines` lines of `output`, indented so that they cannot be mistaken for sentinel's verdicts.
pub(crate) fn format_last_lines(output: &str, max_lines: usize) -> String {
    let lines: Vec<_> = output.trim_end().lines().collect();
    let last_lines = &lines[lines.len().saturating_sub(max_lines)..];
    join_escaped_lines(last_lines.iter().map(|line| format!("  | {}", line.replace('\t', "    "))))
}

/// Formats `time` in UTC, to the second.
pub(crate) fn format_time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// Formats `number` with the singular or plural of `noun`, as in "1 payment" and "2 payments".
pub(crate) fn format_count(number: impl ToString, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// Returns the name under which the unit enum `variant` is serialized.
pub(crate) fn get_serialized_name(variant: impl Serialize) -> String {
    json!(variant).as_str().unwrap_or_default().to_owned()
}

/// Formats the serialized name of `variant` with spaces in place of underscores.
pub(crate) fn format_variant(variant: impl Serialize) -> String {
    get_serialized_name(variant).replace('_', " ")
}

/// Builds multi-line text. Each line is escaped, so that recorded text cannot start a line of its own.
#[derive(Default)]
pub(crate) struct TextBuilder {
    lines: Vec<String>,
}

impl TextBuilder {
    pub(crate) fn add_line(&mut self, line: impl AsRef<str>) -> &mut Self {
        self.lines.push(escape_unprintable(line.as_ref()));
        self
    }

    /// Adds an indented `label: value` line if `value` is set.
    pub(crate) fn add_detail(&mut self, label: &str, value: Option<impl AsRef<str>>) -> &mut Self {
        if let Some(value) = value {
            self.add_line(format!("    {label}: {}", value.as_ref()));
        }
        self
    }

    /// Adds a detail for each string field of `record`, except `id` and `title`.
    pub(crate) fn add_details(&mut self, record: &impl Serialize) {
        let Ok(Value::Object(fields)) = serde_json::to_value(record) else { return };
        for (name, value) in fields {
            if name != "id" && name != "title" {
                self.add_detail(&name.replace('_', " "), value.as_str());
            }
        }
    }

    pub(crate) fn build(&self) -> String {
        self.lines.join("\n")
    }
}
