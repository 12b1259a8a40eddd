//! The report on a batch, for a user, a program or a model.

use std::time::Duration;

use sentinel_util::hash::sha256_hex;
use serde::Serialize;
use similar::TextDiff;

use super::{
    EditAction, EditCheckResult, EditError, EditErrorCode, MAX_CONTENT_BYTES, MalformedBatch, MemoryFileOperation,
    error,
    plan::{PlannedChange, content_bytes},
};
use crate::verify::mask_secrets;

/// After this time the diff algorithm returns a correct diff that may not be minimal.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_DIFF_INPUT_BYTES: usize = 5 * MAX_CONTENT_BYTES;

/// The result of applying a batch.
#[derive(Clone, Debug, Serialize)]
pub struct EditReport {
    /// Whether the batch was applied, or would be in a dry run. If not, no file has changed.
    pub ok: bool,
    /// Whether this was a dry run.
    pub dry_run: bool,
    /// The batch's ID, if it changed a file.
    #[serde(rename = "id")]
    pub batch_id: Option<String>,
    /// The result of each action.
    pub files: Vec<FileEditResult>,
    /// The reasons why the batch was rejected.
    #[serde(rename = "problems")]
    pub errors: Vec<EditError>,
    /// The checks that ran.
    pub checks: Vec<EditCheckResult>,
}

/// The result of one action.
#[derive(Clone, Debug, Serialize)]
pub struct FileEditResult {
    /// The path relative to the project root.
    pub path: String,
    /// The requested operation.
    pub operation: MemoryFileOperation,
    /// The action's description.
    pub description: String,
    /// What happened to the file.
    pub status: FileEditStatus,
    /// The SHA-256 before the action, if the file exists.
    #[serde(rename = "before")]
    pub hash_before: Option<String>,
    /// The SHA-256 after the action, if the file exists.
    #[serde(rename = "after")]
    pub hash_after: Option<String>,
    /// A unified diff with secrets masked. Control characters are not escaped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
    /// The unmasked diff, if it differs. An approver must see it, because a command can be disguised as a secret.
    #[serde(skip)]
    pub unmasked_diff: Option<String>,
}

/// What happened to one file of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileEditStatus {
    /// The file was written and read back.
    Verified,
    /// The action does not change the file.
    Noop,
    /// The file would be written, but this is a dry run.
    Planned,
    /// The action has an error.
    Failed,
    /// The action is valid, but the batch was rejected.
    Skipped,
}

impl EditReport {
    pub(super) fn new(dry_run: bool) -> Self {
        Self { ok: false, dry_run, batch_id: None, files: Vec::new(), errors: Vec::new(), checks: Vec::new() }
    }

    /// Creates the report for `input` that was rejected before planning.
    pub fn from_malformed(input: MalformedBatch, dry_run: bool) -> Self {
        Self { errors: input.0, ..Self::new(dry_run) }
    }

    /// Returns the most severe error code. `ApprovalRequired` means that the batch is valid but needs approval.
    pub fn most_severe_code(&self) -> Option<EditErrorCode> {
        self.errors.iter().map(|error| error.code).max()
    }

    /// Returns the message that asks the model to correct a rejected batch, or `None` if the batch succeeded.
    pub fn build_correction_prompt(&self) -> Option<String> {
        let failed_checks = self.checks.iter().filter(|check| !check.passed);
        let output: String =
            failed_checks.map(|check| format!("\n\nThe check printed:\n{}{}", check.stdout, check.stderr)).collect();
        (!self.ok).then(|| error::build_correction_prompt(&self.errors) + &output)
    }

    /// Replaces the diffs with their unmasked versions. Show the result only to an approver, and never record it.
    pub fn into_unmasked(mut self) -> Self {
        for file in &mut self.files {
            if let Some(diff) = file.unmasked_diff.take() {
                file.diff = Some(diff);
            }
        }
        self
    }

    /// Sets `ok` and the final status of each file.
    pub(super) fn finalize(mut self) -> Self {
        self.ok = self.errors.is_empty();
        for file in &mut self.files {
            file.status = match file.status {
                _ if self.errors.iter().any(|error| error.path.as_ref() == Some(&file.path)) => FileEditStatus::Failed,
                FileEditStatus::Planned if !self.ok => FileEditStatus::Skipped,
                FileEditStatus::Planned if !self.dry_run => FileEditStatus::Verified,
                status => status,
            };
        }
        self
    }
}

impl FileEditResult {
    /// Describes `change`. The diff is included only if `is_readable`.
    pub(super) fn from_change(change: &PlannedChange, operation: MemoryFileOperation, is_readable: bool) -> Self {
        let status = change.status();
        let unmasked_diff = (is_readable && status == FileEditStatus::Planned).then(|| build_unified_diff(change));
        let diff = unmasked_diff.as_deref().map(mask_secrets);
        Self {
            path: change.path.to_string(),
            operation,
            description: change.description.clone(),
            status,
            hash_before: content_bytes(&change.before).map(sha256_hex),
            hash_after: content_bytes(&change.after).map(sha256_hex),
            unmasked_diff: unmasked_diff.filter(|unmasked_diff| Some(unmasked_diff) != diff.as_ref()),
            diff,
        }
    }

    pub(super) fn from_failed_action(action: &EditAction) -> Self {
        let path = action.path.to_string();
        let description = action.description.clone();
        Self {
            path,
            operation: action.operation,
            description,
            status: FileEditStatus::Failed,
            hash_before: None,
            hash_after: None,
            diff: None,
            unmasked_diff: None,
        }
    }
}

fn build_unified_diff(change: &PlannedChange) -> String {
    let sides = [("a", content_bytes(&change.before)), ("b", content_bytes(&change.after))];
    let [old_label, new_label] =
        sides.map(|(side, bytes)| bytes.map_or("/dev/null".into(), |_| format!("{side}/{}", change.path)));
    let texts = sides.map(|(_, bytes)| {
        let bytes = bytes.unwrap_or_default();
        if bytes.len() <= MAX_DIFF_INPUT_BYTES { str::from_utf8(bytes).ok() } else { None }
    });
    let [Some(old), Some(new)] = texts else {
        return format!("Binary or large files {old_label} and {new_label} differ\n");
    };
    TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(old, new)
        .unified_diff()
        .header(&old_label, &new_label)
        .to_string()
}
