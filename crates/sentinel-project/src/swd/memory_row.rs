//! Records a batch as a row in `MEMORY.md`, with the hashes that `sentinel verify` compares the files with.

use std::io::{self, ErrorKind};

use memchr::memmem;

use super::{EditError, EditErrorCode, RelativePath, file_tree::NoFollowTree, journal::UndoJournal};
use crate::{
    Project, memory,
    memory::{MemoryAction, RecordedFileState},
};

/// How much of a batch's entry is in `MEMORY.md`.
#[derive(PartialEq, Eq)]
pub(crate) enum MemoryRowState {
    Absent,
    /// The write was interrupted before the last file comment was closed.
    Partial,
    Complete,
}

pub(crate) fn append_row(project: &Project, journal: &UndoJournal) -> Result<(), EditError> {
    let receipt = &journal.receipt;
    let files = receipt.files.iter().zip(&journal.original_files).map(|(file, (path, _))| RecordedFileState {
        operation: file.operation,
        path: path.to_string(),
        exists: file.hash_after.is_some(),
        sha256: file.hash_after.clone(),
        size: file.hash_after.as_ref().map(|_| file.size),
    });
    let undo_description = receipt.reverted_batch_id.as_ref().map(|reverted_id| format!("undo of {reverted_id}"));
    let description = undo_description.or(receipt.summary.clone()).or(receipt.request.clone());
    let action = MemoryAction {
        description: description.map(|description| format!("swd: {description}")).unwrap_or_default(),
        result: format_result_cell(journal),
        files: files.collect(),
        commit: receipt.commit.clone(),
        branch: None,
    };
    memory::append_action(project, &action)
        .map_err(|cause| EditErrorCode::WriteFailed.with_path(memory::MEMORY_FILE_NAME, cause))
}

pub(crate) fn get_row_state(tree: &NoFollowTree, journal: &UndoJournal) -> io::Result<MemoryRowState> {
    let text = tree.read_file(&get_memory_file_path(), u64::from(u32::MAX))?.map(|file| file.bytes).unwrap_or_default();
    Ok(match memmem::rfind(&text, format_result_cell(journal).as_bytes()) {
        None => MemoryRowState::Absent,
        Some(row_offset) if memmem::find_iter(&text[row_offset..], "-->").count() < journal.original_files.len() => {
            MemoryRowState::Partial
        }
        Some(_) => MemoryRowState::Complete,
    })
}

/// Returns why a row could not be appended, as far as that can be determined without writing.
pub(crate) fn find_write_error(tree: &NoFollowTree) -> Option<EditError> {
    // A zero-byte read checks the file's type without loading it.
    let cause =
        tree.read_file(&get_memory_file_path(), 0).err().filter(|cause| cause.kind() != ErrorKind::FileTooLarge);
    let cause = cause.or_else(|| tree.ensure_writable(&get_memory_file_path()).err())?;
    Some(
        EditErrorCode::PreconditionFailed
            .with_path(memory::MEMORY_FILE_NAME, format!("the batch could not be recorded there: {cause}")),
    )
}

fn format_result_cell(journal: &UndoJournal) -> String {
    format!("✅ verified, batch {}", journal.receipt.batch_id)
}

fn get_memory_file_path() -> RelativePath {
    memory::MEMORY_FILE_NAME.to_owned().try_into().expect("the file name is a valid relative path")
}
