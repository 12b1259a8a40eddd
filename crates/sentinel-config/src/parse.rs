//! Deserializes user-written TOML and JSON, with errors that name the file, line and key.

use std::{fmt::Display, path::Path};

use sentinel_util::text::{append_likely_cause, find_closest_match};
use serde_path_to_error::Segment;

use crate::ConfigError;

/// Prefixes of the type names in serde's errors, each with its replacement for users.
const TYPE_DESCRIPTIONS: [(&str, &str); 9] = [
    ("struct ", "a table"),
    ("i64", "a whole number"),
    ("u8", "a whole number"),
    ("u16", "a whole number"),
    ("u32", "a whole number"),
    ("u64", "a whole number"),
    ("usize", "a whole number"),
    ("f64", "a number, without quotes"),
    ("a sequence", "a list in brackets"),
];

enum TomlPathSegment<'a> {
    Key(&'a str),
    Index(usize),
}

/// TOML text, with the path to use in error messages.
#[derive(Clone, Copy)]
pub(crate) struct TomlDocument<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

impl TomlDocument<'_> {
    pub(crate) fn parse<T: serde::de::DeserializeOwned>(self) -> Result<T, ConfigError> {
        let toml = toml::Deserializer::parse(self.text).map_err(|error| self.build_syntax_error(&error))?;
        serde_path_to_error::deserialize(toml).map_err(|error| {
            // The parser's span for an invalid list item covers the whole list, so the item is located by its path.
            let segments = error.path().iter().map_while(|segment| match segment {
                Segment::Seq { index } => Some(TomlPathSegment::Index(*index)),
                Segment::Map { key } => Some(TomlPathSegment::Key(key)),
                _ => None,
            });
            let offset = self.find_offset(segments).or(error.inner().span().map(|span| span.start));
            self.build_error_at(
                offset.unwrap_or(0),
                error.path().to_string(),
                rewrite_serde_message(error.inner().message()),
            )
        })
    }

    /// Returns an error for the value at `keys`, for validation that happens after parsing.
    pub(crate) fn build_error(self, keys: &[&str], message: impl Display) -> ConfigError {
        let offset = self.find_offset(keys.iter().copied().map(TomlPathSegment::Key));
        self.build_error_at(offset.unwrap_or(0), keys.join("."), message.to_string())
    }

    /// Returns the byte offset of the value at the path `segments`.
    fn find_offset<'k>(self, mut segments: impl Iterator<Item = TomlPathSegment<'k>>) -> Option<usize> {
        let document = toml_edit::Document::parse(self.text).ok()?;
        let item = segments.try_fold(document.as_item(), |item, segment| match segment {
            TomlPathSegment::Key(key) => item.get(key).or_else(|| item.get(key.parse::<usize>().ok()?)),
            TomlPathSegment::Index(index) => item.get(index),
        });
        Some(item?.span()?.start)
    }

    /// Converts a syntax error. Invalid TOML has no key path, so the error names the text before the `=` on the line.
    /// The text after it may be a secret.
    fn build_syntax_error(self, error: &toml::de::Error) -> ConfigError {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.get_line_number(offset) - 1).unwrap_or_default();
        let is_key = |key: &&str| key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let key = line.split_once('=').map(|(key, _)| key.trim()).filter(is_key).unwrap_or("not valid TOML");
        self.build_error_at(
            offset,
            key.to_owned(),
            append_likely_cause(error.message(), self.text, self.get_line_number(offset)),
        )
    }

    fn build_error_at(self, offset: usize, key: String, message: String) -> ConfigError {
        ConfigError::Invalid { path: self.path.to_owned(), line: self.get_line_number(offset), key, message }
    }

    fn get_line_number(self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }
}

/// The reason that user-written JSON is invalid. It omits serde's own error, which may quote a misplaced secret.
#[derive(Debug, thiserror::Error)]
pub enum JsonParseError {
    /// The syntax or a value is invalid.
    #[error("{}line {line}, column {column}: {message}", key_path.as_ref().map(|path| format!("{path}, ")).unwrap_or_default())]
    Invalid {
        /// The path of the invalid value, or `None` if it is the root or is unknown.
        key_path: Option<String>,
        /// The one-based line number.
        line: usize,
        /// The column number.
        column: usize,
        /// The description of the error.
        message: String,
    },
    /// Text follows the JSON value. Holds the description of the error.
    #[error("{0}")]
    TrailingText(String),
}

/// Deserializes user-written JSON. The error message gives the key path, line and column, and suggests the closest
/// match for an unknown key.
pub fn parse_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, JsonParseError> {
    let mut json = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let line = error.inner().line();
        let column = error.inner().column();
        let message = rewrite_serde_message(
            error.inner().to_string().trim_end_matches(&format!(" at line {line} column {column}")),
        );
        let message = append_likely_cause(message, text, line);
        let key_path = Some(error.path().to_string()).filter(|path| !matches!(path.as_str(), "." | "?"));
        JsonParseError::Invalid { key_path, line, column, message }
    })?;
    json.end().map_err(|error| JsonParseError::TrailingText(append_likely_cause(&error, text, error.line())))?;
    Ok(value)
}

/// Rewrites a serde `message` for users. An unknown field or variant gets a suggestion, and a type mismatch omits the
/// value.
pub(super) fn rewrite_serde_message(message: &str) -> String {
    let kind = match message.split_once(" `") {
        Some(("unknown field", _)) => "key",
        Some(("unknown variant", _)) => "value",
        _ => return rewrite_type_mismatch(message),
    };
    let mut quoted_names = message.split('`').skip(1).step_by(2);
    let unknown_name = quoted_names.next().unwrap_or_default();
    let valid_names: Vec<&str> = quoted_names.collect();
    match find_closest_match(unknown_name, valid_names.iter().copied()) {
        Some(suggestion) => format!("unknown {kind} `{unknown_name}`; did you mean `{suggestion}`?"),
        None => format!("unknown {kind} `{unknown_name}`; expected one of {}", valid_names.join(", ")),
    }
}

/// Keeps only the expected type of a type mismatch. serde quotes the actual value, which may be a misplaced secret.
fn rewrite_type_mismatch(message: &str) -> String {
    let Some((_, expected)) = message.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected "))
    else {
        return message.to_owned();
    };
    let description = TYPE_DESCRIPTIONS.iter().find(|(prefix, _)| expected.starts_with(prefix));
    format!("expected {}", description.map_or(expected, |(_, description)| description))
}
