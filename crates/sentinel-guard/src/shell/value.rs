//! Abstract values: what is known about a word, a variable or a program's output before the command runs.

use sentinel_util::text::quote_untrusted;

/// A private-use character that stands for unknown text. The grammar treats it as a letter, so it survives reparsing.
pub(crate) const UNKNOWN_MARKER: char = '\u{e000}';

/// Partially known text, with the origin of its data.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct AbstractValue {
    /// The text, with [`UNKNOWN_MARKER`] in place of each unknown part.
    pub text: String,
    pub origin: ValueOrigin,
}

/// The taint of a value, in ascending order of severity. A value built from several takes the maximum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ValueOrigin {
    /// None of the origins below.
    #[default]
    Local,
    /// Environment variables that may hold secrets.
    Environment,
    /// The output of a decoder, such as `base64 --decode`.
    Decoded,
    /// Data from the network.
    Downloaded,
}

impl AbstractValue {
    pub(crate) fn from_text(text: impl Into<String>) -> Self {
        Self { text: text.into(), origin: ValueOrigin::Local }
    }

    pub(crate) fn unknown(origin: ValueOrigin) -> Self {
        Self { text: UNKNOWN_MARKER.into(), origin }
    }

    pub(crate) fn is_known(&self) -> bool {
        !self.text.contains(UNKNOWN_MARKER)
    }

    /// Returns a value that has `text` and the origin of `self`.
    pub(crate) fn with_text(&self, text: impl Into<String>) -> Self {
        Self { text: text.into(), origin: self.origin }
    }

    /// Appends the text of `suffix` and merges its origin.
    pub(crate) fn push(&mut self, suffix: &Self) {
        self.text.push_str(&suffix.text);
        self.origin = self.origin.max(suffix.origin);
    }

    pub(crate) fn join(values: &[Self], separator: &str) -> Self {
        let texts: Vec<_> = values.iter().map(|value| value.text.as_str()).collect();
        Self { text: texts.join(separator), origin: merge_origins(values) }
    }
}

/// Returns the most severe origin among `values`.
pub(crate) fn merge_origins<'a>(values: impl IntoIterator<Item = &'a AbstractValue>) -> ValueOrigin {
    values.into_iter().map(|value| value.origin).max().unwrap_or_default()
}

/// Quotes `text` for a message, showing unknown parts as `$...`.
pub(crate) fn quote_for_message(text: &str) -> String {
    quote_untrusted(&text.replace(UNKNOWN_MARKER, "$..."))
}

/// Expands the backslash escapes that `$'...'`, `printf` and `echo -e` accept.
pub(crate) fn expand_escapes(text: &str) -> String {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('\\') {
        expanded.push_str(before);
        let parse_code_point = |prefix_length: usize, max_digits: usize, radix: u32| {
            let digit_count = after[prefix_length..]
                .chars()
                .take(max_digits)
                .take_while(|character| character.is_digit(radix))
                .count();
            let code = u32::from_str_radix(&after[prefix_length..prefix_length + digit_count], radix).ok();
            (code.and_then(char::from_u32).unwrap_or(UNKNOWN_MARKER), prefix_length + digit_count)
        };
        let (character, length) = match after.chars().next() {
            Some('n') => ('\n', 1),
            Some('t') => ('\t', 1),
            Some('x') => parse_code_point(1, 2, 16),
            Some('u') => parse_code_point(1, 4, 16),
            Some('U') => parse_code_point(1, 8, 16),
            Some('0'..='7') => parse_code_point(0, 3, 8),
            Some('a' | 'b' | 'c' | 'e' | 'E' | 'f' | 'r' | 'v') => (UNKNOWN_MARKER, 1),
            Some(character @ ('\\' | '\'' | '"')) => (character, 1),
            _ => ('\\', 0),
        };
        expanded.push(character);
        rest = &after[length..];
    }
    expanded + rest
}

/// Expands `a{b,c}` in `text`. Returns `None` if the result would exceed `max_words`.
pub(crate) fn expand_braces(text: &str, max_words: usize) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut pending = vec![text.to_owned()];
    while let Some(text) = pending.pop() {
        let innermost = text.match_indices('}').find_map(|(end, _)| {
            let start = text[..end].rfind(['{', '}']).filter(|start| text[*start..].starts_with('{'))?;
            text[start..end].contains(',').then_some((start, end))
        });
        let Some((start, end)) = innermost else {
            words.push(text);
            continue;
        };
        for alternative in text[start + 1..end].rsplit(',') {
            pending.push([&text[..start], alternative, &text[end + 1..]].concat());
            if words.len() + pending.len() > max_words {
                return None;
            }
        }
    }
    Some(words)
}
