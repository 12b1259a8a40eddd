//! `MEMORY.md`: a project's actions, facts and lessons, in a file that users read and edit.
//!
//! The file is the source of truth, and everything derived from it is a cache. It has its own lock, which is always
//! taken after the log's lock, never before it.
//!
//! The format is compatible with the files of mythos-router, an earlier tool.

mod action;
mod action_digest;
mod compaction;
mod contents;
mod drift;
mod entry;
mod locked_file;
mod parser;
mod prompt_context;
mod search;
mod store;
mod table_cell;
#[cfg(test)]
mod tests;
mod untracked_filter;
mod update;
mod writer;

use std::path::PathBuf;

pub(crate) use self::store::MemoryStore;
pub use self::{
    action::{MemoryAction, MemoryFileOperation, ParseOperationError, RecordedFileState, append_action},
    compaction::{COMPACTION_THRESHOLD_ROWS, MemoryCompaction, SummarySource},
    contents::{MemoryContents, RECENT_ROW_COUNT},
    drift::{DriftCounts, DriftReport},
    entry::{FactCategory, MemoryFact, MemoryLesson},
    prompt_context::build_prompt_context,
    search::search_memory,
    store::{LessonRecord, LessonScope, load_memory, open_migrated_log, read_memory},
};
use crate::ProjectError;

/// The name of the memory file in the project root.
pub const MEMORY_FILE_NAME: &str = "MEMORY.md";

/// A result whose error defaults to [`MemoryError`].
pub type Result<T, E = MemoryError> = std::result::Result<T, E>;

/// An error from accessing `MEMORY.md`.
#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    /// The file is a symbolic link.
    #[error("{} is a symbolic link, which sentinel never writes through; replace it with a regular file", .0.display())]
    Symlink(PathBuf),
    /// The file changed between reading and replacing it.
    #[error("{MEMORY_FILE_NAME} was edited concurrently, so it was not modified; run the command again")]
    ConcurrentModification,
    /// Compaction would have changed the facts, lessons or file states.
    #[error(
        "{MEMORY_FILE_NAME} would parse differently without its old rows, so it was not modified; fix what `sentinel \
         verify` warns of"
    )]
    LossyCompaction,
    /// The query has no words, or more than this maximum.
    #[error("a search takes from 1 to {0} words, each with a letter or a digit")]
    InvalidQuery(usize),
    /// The search index failed.
    #[error("cannot search {MEMORY_FILE_NAME}: {0}")]
    Index(rusqlite::Error),
    /// The file or the log could not be accessed.
    #[error(transparent)]
    Project(#[from] ProjectError),
}

// `#[from]` would also make the error a source, and an error chain would then print its message twice.
impl From<rusqlite::Error> for MemoryError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Index(error)
    }
}
