//! Commits an edit plan: writes the journal, writes the files, reads them back, and records the batch in `MEMORY.md`
//! and the log.
//!
//! The row in `MEMORY.md` is the commit point. The next lock holder completes a batch that has its row and rolls back
//! one that does not, so a failed batch and a killed one are recovered by the same code.

use std::io;

use super::{
    BatchEditor, BatchReceipt, EditError, EditErrorCode, EditReport, RelativePath, SwdError,
    file_tree::{EditFileContent, NoFollowTree},
    journal,
    journal::{JournalStore, UndoJournal},
    memory_row,
    plan::{EditPlan, MAX_BUFFERED_BYTES, PlannedChange, content_bytes},
    recovery::{RecoveryOutcome, complete_batch, complete_or_roll_back, resolve_pending_journal},
};
use crate::io_error_at;

impl BatchEditor<'_> {
    /// Commits `plan`, using `draft` for the receipt's metadata. Writes nothing in a dry run or if `report` has an
    /// error.
    ///
    /// The guard is not called here, because it may open the project and would then wait for the lock.
    pub(super) fn commit_plan(
        &self,
        tree: &NoFollowTree,
        plan: &EditPlan,
        draft: BatchReceipt,
        mut report: EditReport,
    ) -> Result<EditReport, SwdError> {
        if !report.errors.is_empty() || plan.changes.is_empty() {
            return Ok(report.finalize());
        }
        self.project.read_log()?.ensure_intact()?;
        report.errors.extend(memory_row::find_write_error(tree).into_iter().chain(journal::find_write_error(tree)));
        if report.dry_run || !report.errors.is_empty() {
            return Ok(report.finalize());
        }

        let io_error = io_error_at(&self.project.state_path("undo"));
        let journal_store = JournalStore::lock(tree).map_err(&io_error)?;
        resolve_pending_journal(&self.project, tree, &journal_store, &[])?;
        // Detect an unwritable log now, before any file has changed.
        drop(self.project.lock_log()?);
        let stale_changes = plan.changes.iter().filter(|change| !has_content(tree, &change.path, &change.before));
        report.errors.extend(stale_changes.map(|change| {
            EditErrorCode::PreconditionFailed.with_path(&change.path, "another process changed it concurrently")
        }));
        if !report.errors.is_empty() {
            return Ok(report.finalize());
        }

        let receipt =
            BatchReceipt { commit: self.project.read_head_commit(), ..draft }.finalize(&plan.changes, &report.checks);
        let journal = UndoJournal::new(receipt, plan, journal_store.directory_id);
        journal_store.write_pending(&journal).map_err(&io_error)?;
        let result = write_changes(tree, plan, &journal.temp_file_name())
            .and_then(|()| memory_row::append_row(&self.project, &journal));
        match result {
            Ok(()) => complete_batch(&self.project, &journal_store, &journal).map_err(|cause| {
                SwdError::LogAppendFailed { batch: journal.receipt.batch_id.clone(), cause: Box::new(cause) }
            })?,
            Err(error) => {
                if let RecoveryOutcome::RolledBack(rollback_errors) =
                    complete_or_roll_back(&self.project, tree, &journal_store, &journal)?
                {
                    report.errors.extend([error].into_iter().chain(rollback_errors));
                }
            }
        }
        report.batch_id = report.errors.is_empty().then_some(journal.receipt.batch_id);
        Ok(report.finalize())
    }
}

/// Writes every change in `plan` through the temporary file `temp_name`, syncs it and verifies it by reading it back.
pub(crate) fn write_changes(tree: &NoFollowTree, plan: &EditPlan, temp_name: &str) -> Result<(), EditError> {
    let build_write_error = |change: &PlannedChange, cause: io::Error| {
        EditErrorCode::WriteFailed.with_path(&change.path, format!("it cannot be written: {cause}"))
    };
    for change in &plan.changes {
        write_or_remove_file(tree, &change.path, &change.after, temp_name)
            .map_err(|cause| build_write_error(change, cause))?;
    }
    for directory in plan.directories_to_remove.iter().rev() {
        tree.remove_empty_directory(directory);
    }

    let paths = plan.changes.iter().map(|change| &change.path).chain(&plan.directories_to_create);
    tree.sync_parents(paths)
        .map_err(|cause| EditErrorCode::WriteFailed.with_message(format!("the files cannot be synced: {cause}")))?;

    match plan.changes.iter().find(|change| !has_content(tree, &change.path, &change.after)) {
        Some(change) => {
            Err(EditErrorCode::WriteFailed.with_path(&change.path, "it did not read back as it was written"))
        }
        None => Ok(()),
    }
}

/// Writes `content` to `path`, or removes the file if `content` is `None`.
pub(crate) fn write_or_remove_file(
    tree: &NoFollowTree,
    path: &RelativePath,
    content: &Option<EditFileContent>,
    temp_name: &str,
) -> io::Result<()> {
    match content {
        Some(content) => tree.write_file(path, content, temp_name),
        None => tree.remove_sibling(path, path.file_name()),
    }
}

fn has_content(tree: &NoFollowTree, path: &RelativePath, content: &Option<EditFileContent>) -> bool {
    tree.read_file(path, MAX_BUFFERED_BYTES).is_ok_and(|current| content_bytes(&current) == content_bytes(content))
}
