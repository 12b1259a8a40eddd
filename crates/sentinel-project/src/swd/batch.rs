//! A batch of edit actions, and the validation that does not depend on the files.

use std::collections::HashSet;

use schemars::JsonSchema;
use sentinel_util::{hash::sha256_hex, text::quote_untrusted};
use serde::Deserialize;

use super::{EditError, EditErrorCode, InvalidPathError, MalformedBatch, MemoryFileOperation, RelativePath};
use crate::memory::ParseOperationError;

/// The maximum number of actions in a batch.
pub const MAX_ACTIONS: usize = 500;
/// The maximum size of one action's content.
pub const MAX_CONTENT_BYTES: usize = 200_000;
const SHA256_HEX_DIGITS: usize = 64;

/// A validated set of actions that are applied together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EditBatch {
    /// The actions. The list is empty for text that contains no block.
    pub actions: Vec<EditAction>,
    /// The request that the batch responds to.
    pub request: Option<String>,
    /// The author's summary of the change.
    pub summary: Option<String>,
    /// The agent that wrote the batch.
    pub agent: Option<String>,
    /// The model that wrote the batch.
    pub model: Option<String>,
}

/// A validated operation on one file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EditAction {
    /// The file.
    pub path: RelativePath,
    /// What to do with the file.
    pub operation: MemoryFileOperation,
    /// Whether the author expects the file to change.
    pub intent: EditIntent,
    /// Why the action is needed.
    pub description: String,
    /// The complete new content.
    pub content: Option<String>,
    /// The expected SHA-256 of `content`, or of the existing file if there is no content.
    pub content_hash: Option<String>,
}

/// Whether an action is expected to change its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EditIntent {
    /// The file must change.
    Mutate,
    /// The file must not change.
    Noop,
    /// Either result is acceptable.
    Unknown,
}

/// An action as it was written.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RawEditAction {
    /// From the project's root.
    pub path: String,
    #[schemars(extend("enum" = ["CREATE", "MODIFY", "DELETE", "READ"]))]
    #[expect(missing_docs, reason = "a doc comment would change the MCP tool's schema")]
    pub operation: String,
    /// MUTATE, NOOP or UNKNOWN.
    pub intent: Option<String>,
    /// One line that says why.
    pub description: String,
    /// The whole new file.
    pub content: Option<String>,
    /// The SHA-256 of the content in hex, or of the file as it is when there is no content.
    pub content_hash: Option<String>,
}

/// Why a [`RawEditAction`] is invalid.
#[derive(Debug, thiserror::Error)]
enum InvalidActionError {
    #[error(transparent)]
    Path(#[from] InvalidPathError),
    #[error(transparent)]
    Operation(#[from] ParseOperationError),
    #[error("INTENT is {}, not MUTATE, NOOP or UNKNOWN", quote_untrusted(.0))]
    UnknownIntent(String),
    #[error("DESCRIPTION is missing")]
    MissingDescription,
    #[error("{} takes no CONTENT", .0.as_str())]
    UnexpectedContent(MemoryFileOperation),
    #[error("{} needs CONTENT, the whole new file", .0.as_str())]
    MissingContent(MemoryFileOperation),
    #[error("the content is {0} bytes; the limit is {MAX_CONTENT_BYTES}")]
    ContentTooLarge(usize),
    #[error("CONTENT_HASH is {}, not {SHA256_HEX_DIGITS} hex digits; it may be omitted", quote_untrusted(.0))]
    MalformedHash(String),
    #[error("CONTENT_HASH does not match the content, whose SHA-256 is {actual_hash}{hint}")]
    HashMismatch { actual_hash: String, hint: &'static str },
}

impl EditBatch {
    /// Validates `raw_actions`. One invalid action rejects the whole batch, and the error lists every problem.
    pub fn from_raw_actions(raw_actions: Vec<RawEditAction>) -> Result<Self, MalformedBatch> {
        if raw_actions.len() > MAX_ACTIONS {
            let message = format!("there are {} actions; a batch holds at most {MAX_ACTIONS}", raw_actions.len());
            return Err(EditErrorCode::Malformed.with_message(message).into());
        }
        let mut actions = Vec::new();
        let mut errors = Vec::new();
        for raw_action in raw_actions {
            let path = raw_action.path.clone();
            match raw_action.into_action() {
                Ok(action) => actions.push(action),
                Err(error) => errors.push(EditErrorCode::Malformed.with_path(path, error)),
            }
        }
        let batch = Self { actions, ..Self::default() };
        errors.extend(batch.find_conflicts());
        if errors.is_empty() { Ok(batch) } else { Err(MalformedBatch(errors)) }
    }

    /// Iterates over the `READ` actions.
    pub fn iter_read_actions(&self) -> impl Iterator<Item = &EditAction> {
        self.actions.iter().filter(|action| action.operation == MemoryFileOperation::Read)
    }

    /// Iterates over the actions that create, modify or delete a file.
    pub fn iter_write_actions(&self) -> impl Iterator<Item = &EditAction> {
        self.actions.iter().filter(|action| action.operation != MemoryFileOperation::Read)
    }

    /// Returns an error for each path that is written twice, or that is below another written path.
    pub(super) fn find_conflicts(&self) -> Vec<EditError> {
        let mut written_paths = HashSet::new();
        let mut errors = Vec::new();
        for action in self.iter_write_actions().filter(|action| !written_paths.insert(&action.path)) {
            errors.push(EditErrorCode::Malformed.with_path(&action.path, "it is written twice in one batch"));
        }
        for action in self.iter_write_actions() {
            if let Some(directory) =
                action.path.parent_directories().find(|directory| written_paths.contains(directory))
            {
                errors.push(
                    EditErrorCode::Malformed
                        .with_path(&action.path, format!("the batch also has {directory} as a file")),
                );
            }
        }
        errors
    }
}

impl RawEditAction {
    fn into_action(self) -> Result<EditAction, InvalidActionError> {
        let path = self.path.try_into()?;
        let operation = self.operation.parse()?;
        let intent = match self.intent.map(|intent| intent.to_uppercase()).as_deref() {
            None if operation == MemoryFileOperation::Read => EditIntent::Noop,
            None | Some("MUTATE") => EditIntent::Mutate,
            Some("NOOP") => EditIntent::Noop,
            Some("UNKNOWN") => EditIntent::Unknown,
            Some(unknown) => return Err(InvalidActionError::UnknownIntent(unknown.to_owned())),
        };
        if self.description.trim().is_empty() {
            return Err(InvalidActionError::MissingDescription);
        }
        let content = match (operation, self.content) {
            (MemoryFileOperation::Delete | MemoryFileOperation::Read, Some(text)) if !text.trim().is_empty() => {
                return Err(InvalidActionError::UnexpectedContent(operation));
            }
            (MemoryFileOperation::Delete | MemoryFileOperation::Read, _) => None,
            (MemoryFileOperation::Modify, None) if intent == EditIntent::Noop => None,
            (_, None) => return Err(InvalidActionError::MissingContent(operation)),
            (_, Some(text)) if text.len() > MAX_CONTENT_BYTES => {
                return Err(InvalidActionError::ContentTooLarge(text.len()));
            }
            (_, text) => text,
        };
        let content_hash = self.content_hash.map(|hash| hash.to_lowercase());
        if let Some(hash) = &content_hash {
            validate_content_hash(hash, content.as_deref())?;
        }
        Ok(EditAction { path, operation, intent, description: self.description, content, content_hash })
    }
}

/// Checks that `hash` is a SHA-256 in hex, and that it matches `content` if there is any.
fn validate_content_hash(hash: &str, content: Option<&str>) -> Result<(), InvalidActionError> {
    if hash.len() != SHA256_HEX_DIGITS || !hash.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(InvalidActionError::MalformedHash(hash.to_owned()));
    }
    let Some(content) = content else { return Ok(()) };
    let actual_hash = sha256_hex(content.as_bytes());
    if actual_hash != hash {
        let hint = if content.contains("\r\n") { "; its CRLF line endings are hashed too" } else { "" };
        return Err(InvalidActionError::HashMismatch { actual_hash, hint });
    }
    Ok(())
}
