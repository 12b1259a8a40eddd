//! Escapes and truncates untrusted text for display, and suggests corrections for invalid input.

/// The maximum number of characters of untrusted text that a message quotes.
const MAX_QUOTED_CHARS: usize = 80;
/// The number of characters in an abbreviated id.
const ABBREVIATED_ID_CHARS: usize = 12;
/// The Jaro-Winkler similarity that a candidate must exceed to be suggested.
const MIN_SIMILARITY: f64 = 0.7;

/// Returns `text` with an escape sequence for each character for which [`is_unprintable`] is true.
pub fn escape_unprintable(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Returns whether `character` is a control, bidirectional or zero-width character, which could move a terminal's
/// cursor, reorder a line or hide text.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
        )
}

/// Returns `text` truncated, escaped and in double quotes, for use in a message.
pub fn quote_untrusted(text: &str) -> String {
    let prefix = truncate_chars(text, MAX_QUOTED_CHARS);
    format!("\"{}{}\"", escape_unprintable(prefix), if prefix.len() < text.len() { "..." } else { "" })
}

/// Returns the first `max_chars` characters of `text`.
pub fn truncate_chars(text: &str, max_chars: usize) -> &str {
    text.char_indices().nth(max_chars).map_or(text, |(end, _)| &text[..end])
}

/// Returns a prefix of the hash `id` that is long enough to distinguish it in a listing.
pub fn abbreviate_id(id: &str) -> &str {
    truncate_chars(id, ABBREVIATED_ID_CHARS)
}

/// Returns the one of `candidates` that is most similar to `word`, if any is similar enough to suggest.
pub fn find_closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate))
        .filter(|(similarity, _)| *similarity > MIN_SIMILARITY)
        .max_by(|(left, _), (right, _)| left.total_cmp(right))
        .map(|(_, candidate)| candidate)
}

/// Formats a parser's `error` at the one-based `line_number` of `text`, and appends the likely cause if it is a common
/// one.
///
/// Text pasted from a web page or a chat can look valid, and the parser's message alone would not explain the failure.
pub fn append_likely_cause(error: impl std::fmt::Display, text: &str, line_number: usize) -> String {
    let line = text.lines().nth(line_number.saturating_sub(1)).unwrap_or_default().trim_start_matches([' ', '\t']);
    let cause = if text.trim().is_empty() {
        "it is empty"
    } else if line.contains('\u{a0}') {
        "the line has a no-break space, where a regular space may be intended"
    } else if line.starts_with("//") || line.starts_with("/*") {
        "remove the comment, which this format does not allow"
    } else if line.starts_with("```") {
        "remove the Markdown fence"
    } else {
        return error.to_string();
    };
    format!("{error}; {cause}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_terminal_control_characters() {
        assert_eq!(escape_unprintable("a\x1b[2J\r\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\r\n\u{9b}\u{202e}é");
    }

    #[test]
    fn truncates_at_character_boundary() {
        assert_eq!(quote_untrusted(&"é".repeat(81)), format!("\"{}...\"", "é".repeat(80)));
    }

    #[test]
    fn suggests_only_similar_candidates() {
        let keys = ["max_daily", "max_per_request", "strategy"];
        assert_eq!(find_closest_match("Max_Dayly", keys), Some("max_daily"));
        assert_eq!(find_closest_match("colour", keys), None);
    }
}
