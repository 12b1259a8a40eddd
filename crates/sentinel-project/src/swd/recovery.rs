//! Recovers an interrupted batch by completing it or rolling it back. Every step is idempotent, so recovery can itself
//! be interrupted.

use std::{fmt, io, path::Path};

use sentinel_util::hash::sha256_hex;

use super::{
    BatchReceipt, EditError, EditErrorCode, RelativePath, SwdError,
    commit::write_or_remove_file,
    file_tree::NoFollowTree,
    journal,
    journal::{JournalStore, PENDING_JOURNAL_NAME, UndoJournal},
    memory_row,
    memory_row::MemoryRowState,
    plan::{MAX_BUFFERED_BYTES, content_bytes},
    rules,
};
use crate::{Project, ProjectError};

/// An interrupted batch that has been recovered.
#[derive(Debug)]
pub struct RecoveredBatch {
    pub(crate) batch_id: String,
    pub(crate) outcome: RecoveryOutcome,
}

#[derive(Debug)]
pub(crate) enum RecoveryOutcome {
    Completed,
    /// The batch was rolled back, except for these files, which another process has modified since.
    RolledBack(Vec<EditError>),
}

/// Recovers a batch that a crash interrupted, or waits for one that is in progress. If there is no pending journal,
/// it makes only one system call.
///
/// `protected_paths` are sentinel's home directory and policy file. A journal that names them is rejected.
pub fn recover_batch(project: &Project, protected_paths: &[&Path]) -> Result<Option<RecoveredBatch>, SwdError> {
    if !journal::has_pending_journal(project) {
        return Ok(None);
    }
    let tree = NoFollowTree::open(&project.root).map_err(SwdError::RecoveryFailed)?;
    let journal_store = JournalStore::lock(&tree).map_err(SwdError::RecoveryFailed)?;
    match resolve_pending_journal(project, &tree, &journal_store, protected_paths) {
        // The files are consistent, and commands must keep working so that the log can be repaired.
        Err(SwdError::Project(ProjectError::CorruptLog { .. })) => Ok(None),
        result => result,
    }
}

/// Recovers the pending batch, if any. Fails if its journal was not written in this copy of the project, or names a
/// protected path.
pub(super) fn resolve_pending_journal(
    project: &Project,
    tree: &NoFollowTree,
    journal_store: &JournalStore,
    protected_paths: &[&Path],
) -> Result<Option<RecoveredBatch>, SwdError> {
    let Some(journal) = UndoJournal::load(tree, PENDING_JOURNAL_NAME).map_err(SwdError::RecoveryFailed)? else {
        return Ok(None);
    };
    let protected_paths: Vec<_> = protected_paths
        .iter()
        .filter_map(|path| path.canonicalize().ok())
        .filter(|path| !project.root.starts_with(path))
        .collect();
    let is_protected = |path: &RelativePath| {
        rules::find_builtin_violation(&project.root, path, true).is_some()
            || protected_paths.iter().any(|protected| project.root.join(path.as_str()).starts_with(protected))
    };
    let is_foreign = journal.directory_id != journal_store.directory_id || journal::is_tracked_by_git(project);
    if is_foreign
        || journal.original_files.iter().map(|(path, _)| path).chain(&journal.created_directories).any(is_protected)
    {
        let cause = "its journal was not written by sentinel in this copy of the project";
        return Err(SwdError::RecoveryFailed(io::Error::other(cause)));
    }
    let outcome = complete_or_roll_back(project, tree, journal_store, &journal)?;
    Ok(Some(RecoveredBatch { batch_id: journal.receipt.batch_id, outcome }))
}

/// Completes the batch of `journal` if it is in the log or has its row in `MEMORY.md`, and rolls it back otherwise.
pub(super) fn complete_or_roll_back(
    project: &Project,
    tree: &NoFollowTree,
    journal_store: &JournalStore,
    journal: &UndoJournal,
) -> Result<RecoveryOutcome, SwdError> {
    if project.read_log()?.iter_by_subject::<BatchReceipt>(&journal.receipt.batch_id).next().is_some() {
        return journal_store
            .commit_pending(journal)
            .map(|()| RecoveryOutcome::Completed)
            .map_err(SwdError::RecoveryFailed);
    }
    match memory_row::get_row_state(tree, journal).map_err(SwdError::RecoveryFailed)? {
        MemoryRowState::Absent => {
            return roll_back_batch(tree, journal_store, journal)
                .map(RecoveryOutcome::RolledBack)
                .map_err(SwdError::RecoveryFailed);
        }
        MemoryRowState::Partial => memory_row::append_row(project, journal)
            .map_err(|error| SwdError::RecoveryFailed(io::Error::other(error)))?,
        MemoryRowState::Complete => {}
    }
    complete_batch(project, journal_store, journal).map(|()| RecoveryOutcome::Completed)
}

/// Appends the receipt and commits the journal of a batch that has its row in `MEMORY.md`.
pub(super) fn complete_batch(
    project: &Project,
    journal_store: &JournalStore,
    journal: &UndoJournal,
) -> Result<(), SwdError> {
    project.lock_log()?.append(journal.receipt.clone())?;
    journal_store.commit_pending(journal).map_err(SwdError::RecoveryFailed)
}

/// Restores the original files. A file that another process has modified is not restored, and its original content
/// is saved in the journal directory. Returns an error for each such file.
fn roll_back_batch(
    tree: &NoFollowTree,
    journal_store: &JournalStore,
    journal: &UndoJournal,
) -> io::Result<Vec<EditError>> {
    let temp_name = journal.temp_file_name();
    let mut conflicts = Vec::new();
    let mut accessible_paths = Vec::new();
    for (index, (file, (path, before))) in journal.receipt.files.iter().zip(&journal.original_files).enumerate().rev() {
        let add_path = |cause: io::Error| io::Error::new(cause.kind(), format!("{path}: {cause}"));
        let current_hash =
            tree.read_file(path, MAX_BUFFERED_BYTES).ok().map(|content| content_bytes(&content).map(sha256_hex));
        if current_hash.is_some() {
            tree.remove_sibling(path, &temp_name).map_err(add_path)?;
            accessible_paths.push(path);
        }
        if current_hash.as_ref() == Some(&file.hash_after) {
            write_or_remove_file(tree, path, before, &temp_name).map_err(add_path)?;
        } else if current_hash.as_ref() != Some(&file.hash_before) {
            let name = format!("{}-{index}.old", journal.receipt.batch_id);
            let backup =
                before.as_ref().map(|original| journal_store.write_file(&name, original.bytes.clone())).transpose()?;
            let backup_hint = backup.map(|backup| format!("; its original content is in {backup}")).unwrap_or_default();
            conflicts.push(
                EditErrorCode::WriteFailed
                    .with_path(path, format!("something else has changed it, so it was left as it is{backup_hint}")),
            );
        }
    }

    for directory in journal.created_directories.iter().rev() {
        tree.remove_empty_directory(directory);
    }
    tree.sync_parents(accessible_paths.into_iter())?;
    journal_store.discard_pending()?;
    Ok(conflicts)
}

impl fmt::Display for RecoveredBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Batch {} was interrupted, and has been ", self.batch_id)?;
        match &self.outcome {
            RecoveryOutcome::Completed => formatter.write_str("completed."),
            RecoveryOutcome::RolledBack(conflicts) => {
                formatter.write_str("rolled back.")?;
                for error in conflicts {
                    write!(formatter, "\n  {error}")?;
                }
                Ok(())
            }
        }
    }
}
