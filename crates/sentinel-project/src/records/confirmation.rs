//! Confirmation of statements that only a person can make. The caller implements the prompt, and this crate decides
//! when it is required.

use sentinel_util::error::BoxError;

use super::{RecordError, Result};

/// A way to ask the user a yes-or-no question.
pub trait UserConfirmation {
    /// Asks `question`, which is safe to print. Any answer other than yes is an error that gives the reason.
    fn confirm(&self, question: &str) -> Result<(), BoxError>;
}

/// Escapes the lines of `question` and asks `confirmer`. Do not hold the log's lock, because the user may take
/// arbitrarily long.
pub(super) fn request_confirmation(confirmer: &dyn UserConfirmation, question: &[String]) -> Result<()> {
    let lines: Vec<_> = question.iter().map(|line| sentinel_util::text::escape_unprintable(line)).collect();
    confirmer.confirm(&lines.join("\n")).map_err(RecordError::NotConfirmed)
}
