//! Validates and sanitizes input before it is recorded.

use std::path::{Component, Path};

use sentinel_guard::check;
use sentinel_util::text::quote_untrusted;

use super::{RecordError, Result};
use crate::verify::mask_secrets;

const MAX_TEXT_CHARS: usize = 10_000;
/// The maximum number of values for one repeated argument.
const MAX_LIST_ITEMS: usize = 500;

/// Returns a [`RecordError::InvalidInput`] with `message`.
pub fn reject_input<T>(message: impl Into<String>) -> Result<T> {
    Err(RecordError::InvalidInput(message.into()))
}

/// Returns `text` trimmed and masked. Fails if it is blank or too long, naming it as `label`.
pub fn sanitize_text(label: &str, text: &str) -> Result<String> {
    match text.trim() {
        "" => reject_input(format!("{label} is empty")),
        text if text.chars().count() > MAX_TEXT_CHARS => {
            reject_input(format!("{label} is longer than {MAX_TEXT_CHARS} characters"))
        }
        text => Ok(mask_secrets(text)),
    }
}

/// Like [`sanitize_text`], for an optional value.
pub fn sanitize_optional_text(label: &str, input: Option<&str>) -> Result<Option<String>> {
    input.map(|input| sanitize_text(label, input)).transpose()
}

pub(crate) fn sanitize_texts(label: &str, input: &[String]) -> Result<Vec<String>> {
    check_item_count(label, input)?.iter().map(|input| sanitize_text(label, input)).collect()
}

/// Returns `items`, or fails if there are more than [`MAX_LIST_ITEMS`].
pub(crate) fn check_item_count<'a, T>(label: &str, items: &'a [T]) -> Result<&'a [T]> {
    if items.len() > MAX_LIST_ITEMS {
        reject_input(format!("{label} is given more than {MAX_LIST_ITEMS} times"))
    } else {
        Ok(items)
    }
}

/// Returns `command` trimmed. Fails if it contains a secret, because a stored command must run as written and cannot
/// be masked.
pub fn validate_command(label: &str, command: &str) -> Result<String> {
    let masked = sanitize_text(label, command)?;
    if masked != command.trim() {
        let hint = "pass it in a variable, as in $TOKEN";
        return reject_input(format!("{label} holds a secret, which would be stored; {hint}: `{masked}`"));
    }
    Ok(masked)
}

/// Like [`validate_command`], but also rejects a command that cannot fail.
pub fn validate_check_command(label: &str, input: &str) -> Result<String> {
    let command = validate_command(label, input)?;
    match check::explain_always_passes(&command) {
        Some(reason) => reject_input(format!(
            "{label} {} cannot fail, so it would prove nothing: {reason}",
            quote_untrusted(&command)
        )),
        None => Ok(command),
    }
}

/// Converts an `id` such as `T2`, `t2` or `2` to an index into a list of `length` items whose IDs start with `letter`.
pub(crate) fn parse_item_index(letter: char, id: &str, length: usize) -> Option<usize> {
    let id = id.trim();
    let number: usize = id.strip_prefix([letter, letter.to_ascii_lowercase()]).unwrap_or(id).parse().ok()?;
    number.checked_sub(1).filter(|index| *index < length)
}

/// Normalizes the relative `path` lexically, where `.` is the root. Returns `None` if it is absolute or leaves the
/// root.
pub(crate) fn normalize_relative_path(path: &Path) -> Option<String> {
    let mut parts = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => parts.push(part.to_str()?),
            Component::ParentDir => {
                parts.pop()?;
            }
            Component::CurDir => {}
            Component::RootDir | Component::Prefix(_) => return None,
        }
    }
    Some(if parts.is_empty() { ".".into() } else { parts.join("/") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_item_id_within_bounds() {
        for (id, expected) in
            [("T1", Some(0)), (" t3 ", Some(2)), ("2", Some(1)), ("T0", None), ("T4", None), ("F1", None), ("", None)]
        {
            assert_eq!(parse_item_index('T', id, 3), expected, "{id}");
        }
    }

    #[test]
    fn normalizes_paths_and_rejects_escapes() {
        for (path, expected) in [
            ("./src//a.rs", Some("src/a.rs")),
            ("src/../tests/", Some("tests")),
            ("./", Some(".")),
            ("src/../../a", None),
            ("/a", None),
        ] {
            assert_eq!(normalize_relative_path(Path::new(path)).as_deref(), expected, "{path}");
        }
    }

    #[test]
    fn limits_and_masks_text_but_never_alters_commands() {
        assert_eq!(sanitize_text("it", " DB_PASSWORD=hunter2 ").unwrap(), "DB_PASSWORD=[masked]");
        assert_eq!(sanitize_text("it", " \n").unwrap_err().to_string(), "it is empty");
        assert!(sanitize_text("it", &"é".repeat(MAX_TEXT_CHARS)).is_ok());
        assert!(sanitize_text("it", &"é".repeat(MAX_TEXT_CHARS + 1)).is_err());
        assert!(validate_command("it", "DB_PASSWORD=hunter2 make").unwrap_err().to_string().contains("holds a secret"));
        assert_eq!(validate_command("it", "DB_PASSWORD=$PASS make").unwrap(), "DB_PASSWORD=$PASS make");
    }
}
