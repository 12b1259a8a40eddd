//! Records an action in `MEMORY.md`, with the resulting state of each file.

use sentinel_util::{
    hash::sha256_hex,
    text::{quote_untrusted, truncate_chars},
};
use serde::{Deserialize, Serialize};

use super::{
    Result, contents::LEGACY_MAX_CELL_UTF16_UNITS, entry::ExpectedFileState, locked_file::LockedMemoryFile,
    parser::META_COMMENT_PREFIX, table_cell::escape_cell, writer::MemoryWriter,
};
use crate::{Project, verify::mask_secrets};

const MAX_CELL_CHARS: usize = 500;

/// An action to record.
#[derive(Clone, Debug, Default)]
pub struct MemoryAction {
    /// A description such as `chat: where should greetings live`. It follows the file names, and may be empty if there
    /// are files.
    pub description: String,
    /// The result, such as `✅ verified` or `❌ rolled back`.
    pub result: String,
    /// The affected files. Include only those that are now in the stated state, because `sentinel verify` compares the
    /// workspace with them.
    pub files: Vec<RecordedFileState>,
    /// The checked-out commit.
    pub commit: Option<String>,
    /// The checked-out branch.
    pub branch: Option<String>,
}

/// The state of a file after an action.
#[derive(Clone, Debug)]
pub struct RecordedFileState {
    /// What the action did to the file.
    pub operation: MemoryFileOperation,
    /// The path relative to the project root.
    pub path: String,
    /// Whether the file exists.
    pub exists: bool,
    /// The SHA-256 of the content, in hex.
    pub sha256: Option<String>,
    /// The size in bytes.
    pub size: Option<u64>,
}

/// An operation on a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum MemoryFileOperation {
    /// The file is created.
    Create,
    /// The content is replaced.
    Modify,
    /// The file is deleted.
    Delete,
    /// The file is only read.
    Read,
}

/// An error from parsing a [`MemoryFileOperation`].
#[derive(Debug, thiserror::Error)]
pub enum ParseOperationError {
    /// The text is empty.
    #[error("OPERATION is missing")]
    Missing,
    /// The text names no operation.
    #[error("OPERATION is {}, not CREATE, MODIFY, DELETE or READ", quote_untrusted(.0))]
    Unknown(String),
}

/// Appends the row and the comments for `action` in one write, with its text masked and escaped. The caller may hold
/// the log's lock.
pub fn append_action(project: &Project, action: &MemoryAction) -> Result<()> {
    let description = sanitize_cell_text(&action.description);
    let result = sanitize_cell_text(&action.result);
    LockedMemoryFile::open_for_write(project)?.append(|writer| action.write_entry(writer, &description, &result))
}

impl MemoryAction {
    fn write_entry(&self, writer: &mut MemoryWriter, description: &str, result: &str) {
        let mut parts = self.format_file_labels();
        if !description.is_empty() {
            parts.push(description.to_owned());
        }
        writer.write_action(&parts.join("; "), result);
        for RecordedFileState { operation, path, exists, sha256, size } in self.files.iter().cloned() {
            writer.write_file_state(
                &path,
                &ExpectedFileState { operation: operation.as_str().into(), exists, sha256, size, warning: None },
            );
        }
        if self.commit.is_some() || self.branch.is_some() {
            writer.write_comment(
                META_COMMENT_PREFIX,
                &[("commit", self.commit.as_deref()), ("branch", self.branch.as_deref())],
            );
        }
    }

    /// Returns `OPERATION: path` labels for the paths that fit in a cell and need no escaping, followed by a count of
    /// the rest. The file comments list every path.
    fn format_file_labels(&self) -> Vec<String> {
        let mut remaining_length = LEGACY_MAX_CELL_UTF16_UNITS;
        let plain_files =
            self.files.iter().filter(|file| !file.path.contains([';', ':']) && escape_cell(&file.path) == file.path);
        let fitting_labels =
            plain_files.map(|file| format!("{}: {}", file.operation.as_str(), file.path)).map_while(|name| {
                remaining_length = remaining_length.checked_sub(name.len() + "; ".len())?;
                Some(name)
            });
        let mut labels: Vec<_> = fitting_labels.collect();
        match self.files.len() - labels.len() {
            0 => {}
            1 => labels.push("1 file named below".into()),
            omitted_count => labels.push(format!("{omitted_count} files named below")),
        }
        labels
    }
}

/// Masks, truncates and escapes `text`, so that no part of the cell parses as `CREATE: path`.
fn sanitize_cell_text(text: &str) -> String {
    let masked = mask_secrets(text.trim());
    let head = truncate_chars(&masked, MAX_CELL_CHARS);
    let cell = escape_cell(&format!("{head}{}", if head.len() < masked.len() { "..." } else { "" }));
    let ends_with_operation = |text: &str| {
        let text = text.trim_end().to_ascii_uppercase();
        MemoryFileOperation::ALL.iter().any(|operation| text.ends_with(operation.as_str()))
    };
    let parts = cell.split_inclusive(':').map(|part| match part.strip_suffix(':') {
        Some(before) if ends_with_operation(before) => format!("{before}&#58;"),
        _ => part.to_owned(),
    });
    parts.collect()
}

impl RecordedFileState {
    /// Describes a file with the content `bytes`, or a missing file if `bytes` is `None`.
    pub fn from_content(operation: MemoryFileOperation, path: impl Into<String>, bytes: Option<&[u8]>) -> Self {
        let (sha256, size) = bytes.map(|bytes| (sha256_hex(bytes), bytes.len() as u64)).unzip();
        Self { operation, path: path.into(), exists: bytes.is_some(), sha256, size }
    }
}

impl MemoryFileOperation {
    const ALL: [Self; 4] = [Self::Create, Self::Modify, Self::Delete, Self::Read];

    /// Returns the upper-case name used in `MEMORY.md` and in edit batches.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Modify => "MODIFY",
            Self::Delete => "DELETE",
            Self::Read => "READ",
        }
    }

    pub(super) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|operation| operation.as_str().eq_ignore_ascii_case(name))
    }
}

impl std::str::FromStr for MemoryFileOperation {
    type Err = ParseOperationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::from_name(text).ok_or_else(|| match text {
            "" => ParseOperationError::Missing,
            _ => ParseOperationError::Unknown(text.to_owned()),
        })
    }
}
