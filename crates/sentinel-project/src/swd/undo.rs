//! Undoes a batch by applying its inverse as a new batch, so an undo is equally crash-safe and can itself be undone.

use sentinel_util::hash::sha256_hex;

use super::{
    AppliedBatch, BatchEditor, BatchReceipt, EditError, EditErrorCode, EditReport, FileEditResult, FileReceipt,
    LATEST_BATCH, RelativePath, SwdError,
    file_tree::{EditFileContent, NoFollowTree},
    journal::{MAX_RETAINED_JOURNALS, UndoJournal},
    plan::{EditPlan, MAX_BUFFERED_BYTES, PlannedChange, content_bytes, read_within_budget},
    project_policy::ProjectPolicy,
    receipt::select_batch,
    recover_batch,
};
use crate::{io_error_at, verify::mask_secrets};

impl BatchEditor<'_> {
    /// Undoes the batch `name`. Here [`LATEST_BATCH`] selects the newest batch that is neither undone nor an undo.
    ///
    /// A person requests the undo, so it needs no further approval, but blocked paths stay blocked.
    pub fn undo(&self, name: &str, dry_run: bool) -> Result<EditReport, SwdError> {
        recover_batch(&self.project, &[])?;
        let tree = self.open_tree()?;
        let mut batches = self.list_batches()?;
        if name.trim().eq_ignore_ascii_case(LATEST_BATCH) {
            batches.retain(|batch| batch.undone_by.is_none() && batch.receipt.reverted_batch_id.is_none());
        }
        let AppliedBatch { receipt, undone_by, .. } = select_batch(batches.clone(), name)?;
        let reject = |error: EditError| Ok(EditReport::from_malformed(error.into(), dry_run));
        if let Some(undo_batch_id) = undone_by {
            return reject(
                EditErrorCode::PreconditionFailed
                    .with_message(format!("batch {} was already undone, by {undo_batch_id}", receipt.batch_id)),
            );
        }

        let policy = match ProjectPolicy::load(&self.project) {
            Ok(policy) => policy,
            Err(error) => return reject(error),
        };
        let journal =
            UndoJournal::load(&tree, &receipt.batch_id).map_err(io_error_at(&self.project.state_path("undo")))?;
        let Some(journal) = journal.filter(|journal| journal.receipt.files == receipt.files) else {
            return reject(EditErrorCode::PreconditionFailed.with_message(format!(
                "what batch {} replaced is not in .sentinel/undo; it is kept only where the batch was applied, and for \
                 the last {MAX_RETAINED_JOURNALS} batches at most",
                receipt.batch_id
            )));
        };

        let mut plan = EditPlan { directories_to_remove: journal.created_directories, ..EditPlan::default() };
        let mut report = EditReport::new(dry_run);
        let mut remaining_bytes = MAX_BUFFERED_BYTES;
        for (file, (path, original)) in receipt.files.iter().zip(journal.original_files) {
            if let Some(violation) = self.find_violation(&policy, &path, file.operation)
                && violation.code == EditErrorCode::Blocked
            {
                report.errors.push(violation);
                continue;
            }
            let current = match read_if_unchanged(&tree, &path, file, &batches, &receipt, &mut remaining_bytes) {
                Ok(current) => current,
                Err(error) => {
                    report.errors.push(error);
                    continue;
                }
            };
            let current_mode = current.as_ref().and_then(|content| content.mode);
            let after = original.map(|content| EditFileContent { mode: current_mode.or(content.mode), ..content });
            let change =
                PlannedChange { path, description: format!("Undo of {}", receipt.batch_id), before: current, after };
            report.files.push(FileEditResult::from_change(&change, change.operation(), self.can_show_diff(&change)));
            report.errors.extend(plan.add_change(&tree, change).err());
        }

        let draft = BatchReceipt { reverted_batch_id: Some(receipt.batch_id), ..BatchReceipt::default() };
        self.commit_plan(&tree, &plan, draft, report)
    }
}

/// Reads `path`, and fails unless it is still in the state that `file` of `receipt` records.
fn read_if_unchanged(
    tree: &NoFollowTree,
    path: &RelativePath,
    file: &FileReceipt,
    batches: &[AppliedBatch],
    receipt: &BatchReceipt,
    remaining_bytes: &mut u64,
) -> Result<Option<EditFileContent>, EditError> {
    let content = read_within_budget(tree, path, remaining_bytes)?;
    if content_bytes(&content).map(sha256_hex) != file.hash_after {
        let reason = explain_drift(batches, receipt, &mask_secrets(path.as_str()), content.is_some());
        return Err(EditErrorCode::PreconditionFailed.with_path(path, reason));
    }
    Ok(content)
}

/// Explains why `path` differs from the state that `receipt` records, naming a later batch if one changed it.
fn explain_drift(batches: &[AppliedBatch], receipt: &BatchReceipt, path: &str, exists: bool) -> String {
    let mut later = batches.iter().take_while(|batch| batch.receipt.batch_id != receipt.batch_id).filter(|batch| {
        batch.undone_by.is_none()
            && batch.receipt.reverted_batch_id.is_none()
            && batch.receipt.files.iter().any(|file| file.path == path)
    });
    match later.next() {
        Some(later) => format!("batch {} has changed it since; undo that one first", later.receipt.batch_id),
        None if exists => "it has been changed since the batch, and that work would be lost".into(),
        None => "it has been removed since the batch".into(),
    }
}
