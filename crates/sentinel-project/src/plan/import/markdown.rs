//! Parses the subset of Markdown that task files use.

use serde_json::Value;

use super::error::{TaskFileError, TaskFileErrorKind};

const COMMENT_START: &str = "<!--";
const COMMENT_END: &str = "-->";
const MIN_FENCE_LENGTH: usize = 3;

/// A line and its 1-based number.
pub(crate) type NumberedLine<'a> = (usize, &'a str);

/// Returns the YAML frontmatter of `text`, which is null if there is none, and every line after it.
pub fn parse_frontmatter(text: &str) -> Result<(Value, Vec<NumberedLine<'_>>), TaskFileError> {
    let lines: Vec<NumberedLine> =
        (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim_end)).collect();
    let leading_blank_count = lines.iter().take_while(|(_, line)| line.is_empty()).count();
    let body = &lines[leading_blank_count..];
    let &[(start_line, "---"), ref rest @ ..] = body else { return Ok((Value::Null, body.to_vec())) };
    let Some(end) = rest.iter().position(|(_, line)| *line == "---") else {
        return Err(TaskFileErrorKind::UnclosedFrontmatter.at_line(start_line));
    };

    // Leading newlines make the YAML parser's line numbers match those of the file.
    let yaml = "\n".repeat(start_line) + &rest[..end].iter().map(|(_, line)| *line).collect::<Vec<_>>().join("\n");
    let frontmatter = serde_saphyr::from_str(&yaml).map_err(|error| {
        let summary = error.to_string().lines().next().unwrap_or_default().to_owned();
        TaskFileErrorKind::InvalidFrontmatter(summary).at_line(start_line)
    })?;
    Ok((frontmatter, rest[end + 1..].to_vec()))
}

/// Returns the frontmatter of `text`, and the lines that are outside code blocks and comments.
pub(crate) fn parse_document(text: &str) -> Result<(Value, Vec<NumberedLine<'_>>), TaskFileError> {
    let (frontmatter, body) = parse_frontmatter(text)?;
    let mut lines = Vec::new();
    // The line number and the opening delimiter of the current code block or comment.
    let mut open_block: Option<(usize, &str)> = None;
    for (line_number, line) in body {
        let text = line.trim_start();
        if let Some((_, delimiter)) = open_block {
            let is_closed = if delimiter == COMMENT_START {
                text.contains(COMMENT_END)
            } else {
                text.starts_with(delimiter) && parse_code_fence(text) == Some(text)
            };
            if is_closed {
                open_block = None;
            }
        } else if text.starts_with(COMMENT_START) {
            if !text.contains(COMMENT_END) {
                open_block = Some((line_number, COMMENT_START));
            }
        } else if let Some(fence) = parse_code_fence(text) {
            open_block = Some((line_number, fence));
        } else {
            lines.push((line_number, line));
        }
    }
    match open_block {
        Some((line_number, delimiter)) => {
            Err(TaskFileErrorKind::UnclosedBlock(delimiter.to_owned()).at_line(line_number))
        }
        None => Ok((frontmatter, lines)),
    }
}

/// Returns the run of backticks or tildes if `text` starts with a code fence.
fn parse_code_fence(text: &str) -> Option<&str> {
    let marker = text.chars().next().filter(|marker| "`~".contains(*marker))?;
    let (delimiter, rest) = text.split_at(text.len() - text.trim_start_matches(marker).len());
    (delimiter.len() >= MIN_FENCE_LENGTH && !rest.contains('`')).then_some(delimiter)
}

/// Returns the text after a list marker such as `- `, `* ` or `1. `.
pub(crate) fn strip_list_marker(text: &str) -> Option<&str> {
    let strip_number =
        || Some(text.trim_start_matches(|c: char| c.is_ascii_digit())).filter(|rest| rest.len() < text.len());
    let rest = text.strip_prefix(['-', '*', '+']).or_else(|| strip_number()?.strip_prefix(['.', ')']))?;
    rest.starts_with(char::is_whitespace).then(|| rest.trim_start())
}

/// Parses a task list item, and returns whether it is checked and the text after the checkbox.
pub(crate) fn parse_checkbox(text: &str) -> Option<(bool, &str)> {
    let (marker, rest) = strip_list_marker(text)?.strip_prefix('[')?.split_once(']')?;
    (marker.chars().count() <= 1 && !rest.starts_with('('))
        .then(|| (marker.eq_ignore_ascii_case("x"), rest.trim_start()))
}

/// Returns the command in the code spans of `text`, and any prose after it. Several commands are joined with `&&`.
pub(crate) fn parse_inline_command(text: &str) -> (String, &str) {
    let (delimiter, rest) = text.split_at(text.len() - text.trim_start_matches('`').len());
    if delimiter.is_empty() {
        return (text.into(), "");
    }
    let Some((inside, after)) = rest.rsplit_once(delimiter) else { return (text.into(), "") };

    let pieces: Vec<_> = inside.split(delimiter).collect();
    let is_conjunction =
        |piece: &&str| ["", "and", "then", "and then", "&&"].contains(&piece.trim_matches([' ', ',', ';']));
    if pieces.len() % 2 == 1 && pieces.len() > 1 && pieces.iter().skip(1).step_by(2).all(is_conjunction) {
        return (pieces.iter().step_by(2).map(|piece| format!("({piece})")).collect::<Vec<_>>().join(" && "), after);
    }
    // In "`make` prints `ok`" only the first span is a command. In "`test `date` = x`" the inner backticks belong to
    // the shell.
    match rest.split_once(delimiter) {
        Some((first, prose)) if prose.starts_with(' ') && !first.ends_with(' ') => (first.into(), prose),
        _ => (inside.trim().into(), after),
    }
}
