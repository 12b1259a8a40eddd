//! Receipts: the log record of each batch, with its author and file hashes but never its content.

use std::collections::HashMap;

use sentinel_util::{
    hash::sha256_hex,
    text::{quote_untrusted, truncate_chars},
};
use serde::{Deserialize, Serialize};

use super::{
    BatchEditor, EditCheckResult, MemoryFileOperation, RelativePath, SwdError,
    plan::{MAX_BUFFERED_BYTES, PlannedChange, content_bytes},
};
use crate::{ProjectLog, ProjectLogEntry, ProjectRecord, verify::mask_secrets};

/// The name that selects the newest batch.
pub const LATEST_BATCH: &str = "latest";
const MAX_NOTE_CHARS: usize = 500;

/// The record of an applied batch. Its text is masked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BatchReceipt {
    /// The batch's random ID.
    #[serde(rename = "batch")]
    pub batch_id: String,
    /// The ID of the batch that this one undoes.
    #[serde(rename = "undoes")]
    pub reverted_batch_id: Option<String>,
    /// The agent that wrote the batch.
    pub agent: Option<String>,
    /// The model that wrote the batch.
    pub model: Option<String>,
    /// The request that the batch responds to.
    pub request: Option<String>,
    /// The author's summary of the change.
    pub summary: Option<String>,
    /// The commit that was checked out.
    pub commit: Option<String>,
    /// The files that changed.
    pub files: Vec<FileReceipt>,
    /// The commands that passed in a scratch copy. They are not evidence about the project itself.
    pub checks: Vec<String>,
}

/// The record of one changed file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileReceipt {
    /// The masked path relative to the project root.
    pub path: String,
    /// What was done to the file.
    pub operation: MemoryFileOperation,
    /// Why it was done.
    pub description: String,
    /// The SHA-256 before the batch, or `None` if the file was created.
    #[serde(rename = "before")]
    pub hash_before: Option<String>,
    /// The SHA-256 after the batch, or `None` if the file was deleted.
    #[serde(rename = "after")]
    pub hash_after: Option<String>,
    /// The size in bytes after the batch.
    pub size: u64,
}

/// A batch in the log, and whether it has been undone.
#[derive(Clone, Debug, Serialize)]
pub struct AppliedBatch {
    /// When the batch was recorded.
    #[serde(rename = "at")]
    pub applied_at: jiff::Timestamp,
    /// The batch's receipt.
    #[serde(flatten)]
    pub receipt: BatchReceipt,
    /// The ID of the batch that undid this one.
    pub undone_by: Option<String>,
}

/// The comparison of a batch's files with its receipt.
#[derive(Debug, Serialize)]
pub struct BatchVerification {
    /// Whether every file matches.
    pub ok: bool,
    /// The batch's ID.
    #[serde(rename = "batch")]
    pub batch_id: String,
    /// The result for each file.
    pub files: Vec<EditFileVerification>,
}

/// The comparison of one file with its receipt.
#[derive(Debug, Serialize)]
pub struct EditFileVerification {
    /// The path relative to the project root.
    pub path: String,
    /// The result.
    pub status: EditVerificationStatus,
    /// The hash in the receipt, or `None` if the batch deleted the file.
    #[serde(rename = "expected")]
    pub expected_hash: Option<String>,
    /// The current hash, or `None` if the file is missing or unreadable.
    #[serde(rename = "found")]
    pub actual_hash: Option<String>,
}

/// Whether a file matches its receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EditVerificationStatus {
    /// The file is as the batch left it.
    Verified,
    /// The file differs or cannot be read.
    Drifted,
    /// The file should exist but does not.
    Missing,
}

impl ProjectRecord for BatchReceipt {
    const KIND: &'static str = "edited";

    fn subject(&self) -> String {
        self.batch_id.clone()
    }
}

impl BatchEditor<'_> {
    /// Returns all applied batches, newest first.
    pub fn list_batches(&self) -> Result<Vec<AppliedBatch>, SwdError> {
        load_applied_batches(&self.project.read_log()?)
    }

    /// Returns the batch for `name`, which is [`LATEST_BATCH`] or a prefix of its ID.
    pub fn find_batch(&self, name: &str) -> Result<AppliedBatch, SwdError> {
        select_batch(self.list_batches()?, name)
    }

    /// Verifies every line of the log, and compares the files of the batch `name` with its receipt.
    pub fn verify_batch(&self, name: &str) -> Result<BatchVerification, SwdError> {
        let AppliedBatch { receipt, .. } = select_batch(load_applied_batches(&self.project.audit_log()?)?, name)?;
        let tree = self.open_tree()?;
        let verify_file = |file: FileReceipt| {
            let path = RelativePath::try_from(file.path.clone()).ok();
            // The outer `None` is an unreadable file, and the inner one a missing file.
            let current_hash = path
                .and_then(|path| tree.read_file(&path, MAX_BUFFERED_BYTES).ok())
                .map(|content| content_bytes(&content).map(sha256_hex));
            let status = match &current_hash {
                Some(current_hash) if *current_hash == file.hash_after => EditVerificationStatus::Verified,
                Some(None) => EditVerificationStatus::Missing,
                _ => EditVerificationStatus::Drifted,
            };
            EditFileVerification {
                path: file.path,
                status,
                expected_hash: file.hash_after,
                actual_hash: current_hash.flatten(),
            }
        };
        let files: Vec<_> = receipt.files.into_iter().map(verify_file).collect();
        Ok(BatchVerification {
            ok: files.iter().all(|file| file.status == EditVerificationStatus::Verified),
            batch_id: receipt.batch_id,
            files,
        })
    }
}

impl BatchReceipt {
    /// Completes a draft receipt: assigns a new ID, adds `changes` and `checks`, and masks and truncates the text.
    pub(super) fn finalize(self, changes: &[PlannedChange], checks: &[EditCheckResult]) -> Self {
        let notes = [self.agent, self.model, self.request, self.summary];
        let [agent, model, request, summary] = notes.map(|text| text.as_deref().map(sanitize_note));
        let files = changes.iter().map(|change| FileReceipt {
            path: mask_secrets(change.path.as_str()),
            operation: change.operation(),
            description: sanitize_note(&change.description),
            hash_before: content_bytes(&change.before).map(sha256_hex),
            hash_after: content_bytes(&change.after).map(sha256_hex),
            size: content_bytes(&change.after).map_or(0, <[u8]>::len) as u64,
        });
        let files = files.collect();
        let checks = checks.iter().map(|check| sanitize_note(&check.command)).collect();
        Self {
            batch_id: sentinel_util::random::generate_hex::<6>(),
            agent,
            model,
            request,
            summary,
            files,
            checks,
            ..self
        }
    }
}

fn sanitize_note(text: &str) -> String {
    truncate_chars(&mask_secrets(text), MAX_NOTE_CHARS).to_owned()
}

fn load_applied_batches(log: &ProjectLog) -> Result<Vec<AppliedBatch>, SwdError> {
    log.ensure_intact()?;
    let mut undo_ids_by_batch = HashMap::new();
    let mut batches = Vec::new();
    for entry in log.iter_records::<BatchReceipt>().rev() {
        let ProjectLogEntry { timestamp: applied_at, record: receipt, .. } = entry?;
        let undone_by = undo_ids_by_batch.remove(&receipt.batch_id);
        // An undo that was itself undone has no effect.
        if undone_by.is_none()
            && let Some(reverted_id) = &receipt.reverted_batch_id
        {
            undo_ids_by_batch.insert(reverted_id.clone(), receipt.batch_id.clone());
        }
        batches.push(AppliedBatch { applied_at, receipt, undone_by });
    }
    Ok(batches)
}

/// Selects a batch from `batches`, which are newest first, by [`LATEST_BATCH`] or by a unique ID prefix.
pub(super) fn select_batch(batches: Vec<AppliedBatch>, name: &str) -> Result<AppliedBatch, SwdError> {
    let name = name.trim().to_lowercase();
    let mut matches =
        batches.into_iter().filter(|batch| name == LATEST_BATCH || batch.receipt.batch_id.starts_with(&name));
    match (matches.next(), matches.next()) {
        (Some(newest), _) if name == LATEST_BATCH => Ok(newest),
        (None, _) if name == LATEST_BATCH => Err(SwdError::NoBatch),
        (Some(batch), None) if !name.is_empty() => Ok(batch),
        (Some(_), Some(_)) => Err(SwdError::AmbiguousBatchId(quote_untrusted(&name))),
        _ => Err(SwdError::BatchNotFound(quote_untrusted(&name))),
    }
}
