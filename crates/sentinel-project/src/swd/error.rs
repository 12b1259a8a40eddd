//! The reasons why a batch is not applied. A message says what is wrong, and never how to disable a rule.

use std::fmt;

use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde::Serialize;

/// The maximum number of errors listed in one message.
const MAX_LISTED_ERRORS: usize = 20;
const MAX_PATH_CHARS: usize = 200;

/// The category of an [`EditError`], ordered from least to most severe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EditErrorCode {
    /// The action needs a person's approval.
    ApprovalRequired,
    /// A check failed or could not be run.
    CheckFailed,
    /// The files are not in the state that the action requires.
    #[serde(rename = "impossible")]
    PreconditionFailed,
    /// A write failed, and the earlier writes were rolled back.
    WriteFailed,
    /// The input is not a valid batch.
    Malformed,
    /// A rule forbids the action.
    Blocked,
}

/// One reason why a batch is not applied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct EditError {
    /// The category.
    pub code: EditErrorCode,
    /// The affected path, if the error concerns one file.
    pub path: Option<String>,
    /// The description, which is safe to print.
    pub message: String,
}

/// The errors in input that is not a valid batch. There is at least one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", format_errors(.0).join("; "))]
pub struct MalformedBatch(pub Vec<EditError>);

impl EditErrorCode {
    pub(super) fn with_path(self, path: impl fmt::Display, message: impl fmt::Display) -> EditError {
        EditError {
            path: Some(escape_unprintable(truncate_chars(&path.to_string(), MAX_PATH_CHARS))),
            ..self.with_message(message)
        }
    }

    pub(super) fn with_message(self, message: impl fmt::Display) -> EditError {
        EditError { code: self, path: None, message: escape_unprintable(&message.to_string()) }
    }
}

impl fmt::Display for EditError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(formatter, "{path}: ")?;
        }
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for EditError {}

impl From<EditError> for MalformedBatch {
    fn from(error: EditError) -> Self {
        Self(vec![error])
    }
}

/// Builds the message that asks a model to correct its batch.
pub(super) fn build_correction_prompt(errors: &[EditError]) -> String {
    let has_denial =
        errors.iter().any(|error| matches!(error.code, EditErrorCode::Blocked | EditErrorCode::ApprovalRequired));
    let hint =
        if has_denial { " Leave out what is blocked or needs approval, and tell the person about it." } else { "" };
    format!(
        "No file was changed, because:\n- {}\nSend the whole batch again, corrected, with the actions that had no \
         error too.{hint}",
        format_errors(errors).join("\n- ")
    )
}

fn format_errors(errors: &[EditError]) -> Vec<String> {
    let omitted_note =
        (errors.len() > MAX_LISTED_ERRORS).then(|| format!("and {} more", errors.len() - MAX_LISTED_ERRORS));
    errors.iter().take(MAX_LISTED_ERRORS).map(EditError::to_string).chain(omitted_note).collect()
}
