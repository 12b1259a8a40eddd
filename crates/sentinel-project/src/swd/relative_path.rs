//! A path that can only refer to a file below a project's root.

use std::fmt;

use sentinel_util::text::escape_unprintable;
use serde::{Deserialize, Serialize};

const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

/// Why text is not a valid [`RelativePath`].
#[derive(Debug, thiserror::Error)]
pub enum InvalidPathError {
    /// The path exceeds the length limit.
    #[error("the path is longer than 1,024 bytes")]
    TooLong,
    /// The path starts with a slash or a drive letter.
    #[error("the path is absolute; write it from the project's root")]
    Absolute,
    /// The path contains a backslash.
    #[error("the path has a backslash; write / between names")]
    Backslash,
    /// The path contains an unprintable character.
    #[error("the path has a control or invisible character")]
    Unprintable,
    /// The path has no component.
    #[error("the path is empty")]
    Empty,
    /// The path starts with `~`.
    #[error("the path starts in the home directory; write it from the project's root")]
    HomeDirectory,
    /// The path has a `..` component.
    #[error("the path has .. in it, and could leave the project")]
    ParentComponent,
    /// The path ends with a slash.
    #[error("the path names a directory, not a file")]
    TrailingSlash,
    /// A component exceeds the length limit.
    #[error("a name in the path is longer than {MAX_NAME_BYTES} bytes")]
    NameTooLong,
}

/// A normalized path: components joined by single slashes, none of which is `.` or `..`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RelativePath(String);

impl RelativePath {
    /// Returns the path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn file_name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// Iterates over the ancestor directories, outermost first.
    pub(super) fn parent_directories(&self) -> impl DoubleEndedIterator<Item = Self> {
        self.0.match_indices('/').map(|(end, _)| Self(self.0[..end].to_owned()))
    }
}

impl TryFrom<String> for RelativePath {
    type Error = InvalidPathError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let names: Vec<_> = text.split('/').filter(|name| !["", "."].contains(name)).collect();
        let has_drive = matches!(text.as_bytes(), [letter, b':', b'/' | b'\\', ..] if letter.is_ascii_alphabetic());
        match &names[..] {
            _ if text.len() > MAX_PATH_BYTES => Err(InvalidPathError::TooLong),
            _ if text.starts_with('/') || has_drive => Err(InvalidPathError::Absolute),
            _ if text.contains('\\') => Err(InvalidPathError::Backslash),
            _ if escape_unprintable(&text) != text => Err(InvalidPathError::Unprintable),
            [] => Err(InvalidPathError::Empty),
            ["~", ..] => Err(InvalidPathError::HomeDirectory),
            _ if names.contains(&"..") => Err(InvalidPathError::ParentComponent),
            _ if text.ends_with('/') => Err(InvalidPathError::TrailingSlash),
            _ if names.iter().any(|name| name.len() > MAX_NAME_BYTES) => Err(InvalidPathError::NameTooLong),
            _ => Ok(Self(names.join("/"))),
        }
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
