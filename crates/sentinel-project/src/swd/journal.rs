//! Undo journals, which store the content that a batch replaces, in the git-ignored `.sentinel/undo`.
//!
//! A journal is synced to disk as `pending` before any file changes. Once the batch is recorded, the journal is
//! renamed to the batch's ID and is used to undo it.

use std::{collections::BTreeSet, fs::File, io, os::unix::fs::MetadataExt, time::SystemTime};

use sentinel_config::home::PRIVATE_FILE_MODE;
use sentinel_util::hash::sha256_hex;
use serde::{Deserialize, Serialize};

use super::{
    BatchReceipt, EditError, EditErrorCode, RelativePath,
    file_tree::{EditFileContent, NoFollowTree},
    plan::{EditPlan, MAX_BUFFERED_BYTES, content_bytes},
};
use crate::{Project, workspace::git};

const JOURNAL_DIRECTORY: &str = ".sentinel/undo";
pub(crate) const PENDING_JOURNAL_NAME: &str = "pending";
const TEMP_FILE_NAME: &str = "spare";
const MAX_JOURNAL_BYTES: u64 = 2 * MAX_BUFFERED_BYTES;
pub(crate) const MAX_RETAINED_JOURNALS: usize = 200;
/// The total size of retained journals, not counting the newest.
const MAX_RETAINED_BYTES: u64 = 1 << 30;

/// The data needed to roll back or undo one batch.
///
/// It is stored with postcard, which has no field names, so a new field here or in a receipt requires a new format.
#[derive(Serialize, Deserialize)]
pub(crate) struct UndoJournal {
    pub receipt: BatchReceipt,
    /// The unmasked path and the original content of each file in the receipt.
    #[serde(rename = "befores")]
    pub original_files: Vec<(RelativePath, Option<EditFileContent>)>,
    /// The directories that the batch creates.
    #[serde(rename = "made")]
    pub created_directories: BTreeSet<RelativePath>,
    /// The directory in which the journal was written, which distinguishes it from a copied journal.
    #[serde(rename = "origin")]
    pub directory_id: JournalDirectoryId,
}

/// Identifies the directory in which a journal was written, by its inode and creation time, which no copy preserves.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct JournalDirectoryId {
    inode: u64,
    #[serde(rename = "born")]
    creation_time: Option<SystemTime>,
}

/// The locked journal directory. No other batch can be committed in the project until this value is dropped.
pub(crate) struct JournalStore<'a> {
    tree: &'a NoFollowTree,
    _lock: File,
    pub(crate) directory_id: JournalDirectoryId,
}

impl UndoJournal {
    pub(crate) fn new(receipt: BatchReceipt, plan: &EditPlan, directory_id: JournalDirectoryId) -> Self {
        let original_files = plan.changes.iter().map(|change| (change.path.clone(), change.before.clone())).collect();
        Self { receipt, original_files, created_directories: plan.directories_to_create.clone(), directory_id }
    }

    /// Loads the journal `name`, which is [`PENDING_JOURNAL_NAME`] or a batch ID. Fails if it is corrupt.
    pub(crate) fn load(tree: &NoFollowTree, name: &str) -> io::Result<Option<Self>> {
        let Some(stored) = tree.read_file(&build_journal_path(name)?, MAX_JOURNAL_BYTES)? else { return Ok(None) };
        let journal = postcard::from_bytes(&stored.bytes).ok().filter(Self::is_consistent);
        journal.map(Some).ok_or_else(|| io::Error::other(format!("{JOURNAL_DIRECTORY}/{name} is damaged")))
    }

    /// Returns the name of the temporary file through which the batch replaces each file.
    pub(crate) fn temp_file_name(&self) -> String {
        format!(".sentinel-{}.tmp", self.receipt.batch_id)
    }

    /// Returns whether the original contents match the hashes in the receipt.
    fn is_consistent(&self) -> bool {
        let BatchReceipt { batch_id, files, .. } = &self.receipt;
        batch_id.bytes().all(|digit| digit.is_ascii_hexdigit())
            && files.len() == self.original_files.len()
            && files
                .iter()
                .zip(&self.original_files)
                .all(|(file, (_, original))| file.hash_before == content_bytes(original).map(sha256_hex))
    }
}

impl<'a> JournalStore<'a> {
    /// Creates and locks the journal directory, and ensures that git ignores it.
    pub(crate) fn lock(tree: &'a NoFollowTree) -> io::Result<Self> {
        let directory = tree.lock_parent(&build_journal_path(PENDING_JOURNAL_NAME)?)?;
        let metadata = directory.metadata()?;
        let journal_store = Self {
            tree,
            _lock: directory,
            directory_id: JournalDirectoryId { inode: metadata.ino(), creation_time: metadata.created().ok() },
        };
        let ignore_all = &b"*\n"[..];
        if content_bytes(&tree.read_file(&build_journal_path(".gitignore")?, MAX_JOURNAL_BYTES)?) != Some(ignore_all) {
            journal_store.write_file(".gitignore", ignore_all.into())?;
            // The directory itself may be new too.
            build_journal_path(PENDING_JOURNAL_NAME)?
                .parent_directories()
                .try_for_each(|directory| tree.sync_parent(&directory))?;
        }
        Ok(journal_store)
    }

    pub(crate) fn write_pending(&self, journal: &UndoJournal) -> io::Result<()> {
        self.write_file(PENDING_JOURNAL_NAME, postcard::to_vec(journal).map_err(io::Error::other)?).map(drop)
    }

    /// Renames the pending journal to its batch's ID, and deletes old journals.
    pub(crate) fn commit_pending(&self, journal: &UndoJournal) -> io::Result<()> {
        self.tree.rename_file(&build_journal_path(PENDING_JOURNAL_NAME)?, &journal.receipt.batch_id)?;
        // The batch is already complete, and the next batch retries the pruning.
        let _ = self.prune_old_journals(&journal.receipt.batch_id);
        Ok(())
    }

    /// Deletes the journals beyond the retention limits. File copies that a rollback saved for the user are preserved.
    fn prune_old_journals(&self, newest: &str) -> io::Result<()> {
        let pending_path = build_journal_path(PENDING_JOURNAL_NAME)?;
        let mut retained_bytes = 0;
        let is_older_journal = |name: &str| {
            name != newest && name.len() == newest.len() && name.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        let older = self.tree.list_siblings(&pending_path)?.into_iter().filter(|(name, _)| is_older_journal(name));
        // The newest journal counts as the first.
        for (count, (name, size)) in (2..).zip(older) {
            retained_bytes += size;
            if count > MAX_RETAINED_JOURNALS || retained_bytes > MAX_RETAINED_BYTES {
                self.tree.remove_sibling(&pending_path, &name)?;
            }
        }
        Ok(())
    }

    pub(crate) fn discard_pending(&self) -> io::Result<()> {
        self.tree.remove_sibling(&build_journal_path(PENDING_JOURNAL_NAME)?, PENDING_JOURNAL_NAME)
    }

    /// Writes the file `name` in the journal directory, syncs it, and returns its path.
    pub(crate) fn write_file(&self, name: &str, bytes: Vec<u8>) -> io::Result<RelativePath> {
        let path = build_journal_path(name)?;
        self.tree.remove_sibling(&path, TEMP_FILE_NAME)?;
        self.tree.write_file(&path, &EditFileContent { bytes, mode: Some(PRIVATE_FILE_MODE) }, TEMP_FILE_NAME)?;
        self.tree.sync_parent(&path).map(|()| path)
    }
}

/// Returns why a journal could not be written, as far as that can be determined without writing.
pub(crate) fn find_write_error(tree: &NoFollowTree) -> Option<EditError> {
    let cause =
        build_journal_path(PENDING_JOURNAL_NAME).and_then(|pending| tree.find_missing_directories(&pending)).err()?;
    Some(
        EditErrorCode::PreconditionFailed
            .with_path(JOURNAL_DIRECTORY, format!("the batch's journal could not be kept there: {cause}")),
    )
}

/// Returns whether a pending journal exists. Every command calls this, so it makes only one system call.
pub(crate) fn has_pending_journal(project: &Project) -> bool {
    project.root.join(JOURNAL_DIRECTORY).join(PENDING_JOURNAL_NAME).symlink_metadata().is_ok()
}

/// Returns whether git tracks the pending journal. Such a journal came with a checkout and cannot be trusted.
pub(crate) fn is_tracked_by_git(project: &Project) -> bool {
    let journal = format!("{JOURNAL_DIRECTORY}/{PENDING_JOURNAL_NAME}");
    !git::read_output_fields(&mut git::build_command(&project.root, ["ls-files", "-z", "--", &journal]), 0).is_empty()
}

fn build_journal_path(name: &str) -> io::Result<RelativePath> {
    format!("{JOURNAL_DIRECTORY}/{name}").try_into().map_err(io::Error::other)
}
