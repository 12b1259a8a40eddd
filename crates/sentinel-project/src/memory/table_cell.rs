//! Escapes arbitrary text as a table cell or a comment value, and unescapes it. Markdown renders the escapes as the
//! original text.

use std::{borrow::Cow, fmt::Write};

use sentinel_util::text::is_unprintable;

const NAMED_ESCAPES: [(&str, char); 5] = [("&amp;", '&'), ("&lt;", '<'), ("&gt;", '>'), ("<br>", '\n'), ("\\|", '|')];
/// The number of decimal digits in the largest code point.
const MAX_CODE_POINT_DIGITS: usize = 7;

/// Escapes only the characters that could end a line, cell or comment, open a tag, or be lost to trimming.
pub(crate) fn escape_cell(text: &str) -> String {
    let mut cell = String::with_capacity(text.len());
    for (offset, character) in text.char_indices() {
        let before = &text[..offset];
        let after = &text[offset + character.len_utf8()..];
        match character {
            '\n' => cell.push_str("<br>"),
            '&' if parse_escape_sequence(&text[offset..]).is_some() => cell.push_str("&amp;"),
            '<' if after.starts_with(|next: char| next.is_ascii_alphabetic() || "!/?".contains(next)) => {
                cell.push_str("&lt;");
            }
            '>' if before.ends_with("--") || before.ends_with("--!") => cell.push_str("&gt;"),
            _ if character == '|'
                || is_unprintable(character)
                || character.is_whitespace() && (before.is_empty() || after.is_empty()) =>
            {
                let _ = write!(cell, "&#{};", u32::from(character));
            }
            _ => cell.push(character),
        }
    }
    cell
}

/// Reverses [`escape_cell`].
pub(crate) fn unescape_cell(mut cell: &str) -> Cow<'_, str> {
    let mut text = String::new();
    while let Some(offset) = memchr::memchr3(b'&', b'<', b'\\', cell.as_bytes()) {
        let (character, length) = parse_escape_sequence(&cell[offset..]).unwrap_or((cell.as_bytes()[offset].into(), 1));
        text.push_str(&cell[..offset]);
        text.push(character);
        cell = &cell[offset + length..];
    }
    if text.is_empty() { cell.into() } else { (text + cell).into() }
}

/// If `text` starts with an escape sequence, returns the character that it encodes and its length in bytes.
fn parse_escape_sequence(text: &str) -> Option<(char, usize)> {
    let named =
        NAMED_ESCAPES.iter().find(|(name, _)| text.starts_with(name)).map(|(name, character)| (*character, name.len()));
    named.or_else(|| {
        let rest = text.strip_prefix("&#")?;
        let digit_count = rest.bytes().take(MAX_CODE_POINT_DIGITS).take_while(u8::is_ascii_digit).count();
        rest[digit_count..]
            .starts_with(';')
            .then_some((char::from_u32(rest[..digit_count].parse().ok()?)?, "&#;".len() + digit_count))
    })
}

/// Splits a `line` that starts with `|` into trimmed, still escaped cells. Returns `None` unless it also ends with
/// `|`.
pub(crate) fn split_row(line: &str) -> Option<Vec<&str>> {
    let mut cells = Vec::with_capacity(4);
    let mut start = 1;
    for pipe in memchr::memchr_iter(b'|', line.as_bytes()).skip(1).filter(|pipe| line.as_bytes()[pipe - 1] != b'\\') {
        cells.push(line[start..pipe].trim());
        start = pipe + 1;
    }
    (start == line.len()).then_some(cells)
}
