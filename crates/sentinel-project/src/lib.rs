//! A project's `.sentinel` directory and the features built on it: the evidence log, workspace snapshots, checks,
//! plans, memory, edit batches and the scanner.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

mod blob_store;
mod hash_chain;
pub mod hook;
mod journal;
pub mod lineage;
mod log;
mod log_index;
pub mod memory;
mod ownership;
pub mod plan;
pub mod records;
pub mod scan;
pub mod swd;
pub mod triage;
pub mod verify;
pub mod workspace;

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use alloy_primitives::hex;
use sentinel_config::{ConfigError, home};

pub(crate) use self::hash_chain::ResealRecord;
pub use self::{
    blob_store::StoredBlob,
    hash_chain::LogCorruption,
    log::{ProjectLog, ProjectLogEntry, ProjectRecord},
};
use crate::{
    log::{IndexSource, LogAccess},
    workspace::{SnapshotScope, WorkspaceError, WorkspaceSnapshot, find_git_directory},
};

/// The directory in the project root that holds the log, the blobs and the git-ignored caches.
pub const STATE_DIRECTORY_NAME: &str = ".sentinel";
/// The name of the log file in the state directory.
pub const LOG_FILE_NAME: &str = "log.jsonl";

/// An error from accessing a project's state.
#[derive(Debug, thiserror::Error)]
pub enum ProjectError {
    /// A file operation failed.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// The underlying error.
        cause: io::Error,
    },
    /// The log's hash chain is broken.
    #[error("{}: {corruption}. Restore it from git, or accept the loss with `sentinel verify log --reseal`, after which every check has to run again", path.display())]
    CorruptLog {
        /// The log file.
        path: PathBuf,
        /// The first break in the chain. It is also the source, so that callers can detect it in an error chain.
        #[source]
        corruption: LogCorruption,
    },
    /// A record does not match the schema of its kind.
    #[error("record {id} is not a {kind} record that this sentinel can read ({cause}); upgrade sentinel")]
    UnreadableRecord {
        /// The record's ID.
        id: String,
        /// The expected kind.
        kind: &'static str,
        /// The deserialization error.
        cause: serde_json::Error,
    },
    /// A record of this many bytes exceeds the size limit.
    #[error("a record of {0} bytes is too large; the limit is {MAX} MiB", MAX = log::MAX_RECORD_BYTES >> 20)]
    RecordTooLarge(usize),
    /// The blob at this path is missing or does not match its hash.
    #[error("{} is missing or has been changed, so there is nothing to compare with", .0.display())]
    MissingManifest(PathBuf),
    /// The workspace could not be scanned.
    #[error(transparent)]
    Workspace(#[from] WorkspaceError),
    /// A state file could not be written.
    #[error(transparent)]
    Write(#[from] ConfigError),
}

/// A project directory. Its state directory may not exist yet.
#[derive(Clone, Debug)]
pub struct Project {
    /// The project's root directory.
    pub root: PathBuf,
}

impl Project {
    /// Returns the project at `explicit_root`, or else the project that encloses the current directory. Creates
    /// nothing.
    pub fn find(explicit_root: Option<&Path>) -> Result<Self, ProjectError> {
        let start = explicit_root
            .map_or_else(env::current_dir, Path::canonicalize)
            .map_err(io_error_at(explicit_root.unwrap_or(Path::new("."))))?;
        Ok(if explicit_root.is_some() { Self { root: start } } else { Self::find_enclosing(&start) })
    }

    /// Returns the nearest ancestor of `start` that has a log or is a git checkout, or `start` itself if there is
    /// none.
    pub fn find_enclosing(start: &Path) -> Self {
        let is_root = |directory: &&Path| {
            directory.join(STATE_DIRECTORY_NAME).join(LOG_FILE_NAME).exists() || directory.join(".git").exists()
        };
        Self { root: start.ancestors().find(is_root).unwrap_or(start).to_owned() }
    }

    /// Returns the path of `name` in the state directory.
    pub fn state_path(&self, name: &str) -> PathBuf {
        self.root.join(STATE_DIRECTORY_NAME).join(name)
    }

    /// Returns whether the project has a log.
    pub fn exists(&self) -> bool {
        self.state_path(LOG_FILE_NAME).exists()
    }

    /// Creates the state directory and any of its initial files that are missing.
    pub fn initialize(&self) -> Result<(), ProjectError> {
        self.reject_symlinks()?;
        fs::create_dir_all(self.state_path("cache")).map_err(io_error_at(&self.state_path("")))?;
        // Each record lists its parents, so git can merge two branches by concatenating their lines.
        let files = [
            (".gitignore", "/cache/\n/torn/\n*.local.json\n"),
            (".gitattributes", "log.jsonl merge=union\n"),
            (LOG_FILE_NAME, ""),
        ];
        for (name, content) in files.into_iter().filter(|(name, _)| !self.state_path(name).exists()) {
            home::create_if_absent(&self.state_path(name), content.as_bytes(), home::PUBLIC_FILE_MODE)?;
        }
        Ok(())
    }

    /// Fails if the state directory or an entry in it is a symbolic link. A checkout could contain one, through which
    /// a file elsewhere would be written or truncated. Skills and settings are only read, so they may be links.
    pub(crate) fn reject_symlinks(&self) -> Result<(), ProjectError> {
        let state_directory = self.root.join(STATE_DIRECTORY_NAME);
        let cache_directory = self.state_path("cache");
        let is_read_only =
            |path: &Path| path.ends_with("skills") || path.extension().is_some_and(|extension| extension == "json");
        let symlink = if state_directory.is_symlink() {
            Some(state_directory)
        } else {
            let entries = [&state_directory, &cache_directory].into_iter().flat_map(fs::read_dir).flatten().flatten();
            entries
                .filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_symlink()))
                .map(|entry| entry.path())
                .find(|path| path.starts_with(&cache_directory) || !is_read_only(path))
        };
        let Some(path) = symlink else { return Ok(()) };
        let cause = io::Error::other("it is a symbolic link; remove it, or replace it with a copy");
        Err(ProjectError::Io { path, cause })
    }

    /// Returns whether caches may be written to the state directory.
    pub(crate) fn is_cache_enabled(&self) -> bool {
        self.exists() && self.reject_symlinks().is_ok()
    }

    /// Opens the log for reading. It may be corrupt, so call [`ProjectLog::ensure_intact`] before deciding anything
    /// from it.
    pub fn read_log(&self) -> Result<ProjectLog, ProjectError> {
        ProjectLog::open(self, LogAccess::Read, IndexSource::Cache)
    }

    /// Like [`read_log`](Self::read_log), but verifies every line instead of trusting the cached index.
    pub fn audit_log(&self) -> Result<ProjectLog, ProjectError> {
        ProjectLog::open(self, LogAccess::Read, IndexSource::FullScan)
    }

    /// Opens the log for writing, and fails if it is corrupt. Other processes can neither read nor append until the
    /// result is dropped, so do not run a command while holding it.
    pub fn lock_log(&self) -> Result<ProjectLog, ProjectError> {
        self.initialize()?;
        let log = ProjectLog::open(self, LogAccess::Write, IndexSource::Cache)?;
        log.ensure_intact()?;
        Ok(log)
    }

    /// Acknowledges and returns the corruption in the log, if any. Earlier check runs then no longer count as
    /// evidence.
    pub fn reseal_log(&self) -> Result<Option<LogCorruption>, ProjectError> {
        self.initialize()?;
        let mut log = ProjectLog::open(self, LogAccess::Write, IndexSource::FullScan)?;
        let Some(corruption) = log.corruption().cloned() else { return Ok(None) };
        log.append(ResealRecord { corruption: corruption.to_string() })?;
        Ok(Some(corruption))
    }

    /// Deletes the journal, so that records removed by a deliberate rollback of the log are not restored.
    pub fn delete_journal(&self) {
        let _ = fs::remove_file(self.state_path(journal::JOURNAL_PATH));
    }

    /// Takes a snapshot of the files in `scope`, using the fingerprint cache if it is enabled.
    pub fn take_snapshot(&self, scope: SnapshotScope) -> Result<WorkspaceSnapshot, ProjectError> {
        let cache = self.state_path(if scope == SnapshotScope::Sources { "cache/sources" } else { "cache/everything" });
        Ok(WorkspaceSnapshot::capture(&self.root, scope, self.is_cache_enabled().then_some(cache))?)
    }

    /// Returns the hash of the checked-out commit. It is informational, and no decision depends on it.
    pub fn read_head_commit(&self) -> Option<String> {
        let git_directory = find_git_directory(&self.root)?;
        let head = fs::read_to_string(git_directory.join("HEAD")).ok()?;
        let commit = match head.trim().strip_prefix("ref: ") {
            Some(reference) => resolve_git_reference(&git_directory, reference)?,
            None => head,
        };
        hex::decode(commit.trim()).is_ok().then(|| commit.trim().to_owned())
    }
}

/// Returns the commit that `reference` points to, from its loose file or from `packed-refs`.
fn resolve_git_reference(git_directory: &Path, reference: &str) -> Option<String> {
    // A linked worktree shares the references of the main checkout.
    let common_directory = match fs::read_to_string(git_directory.join("commondir")) {
        Ok(relative_path) => git_directory.join(relative_path.trim()),
        Err(_) => git_directory.to_owned(),
    };
    if let Ok(commit) = fs::read_to_string(common_directory.join(reference)) {
        return Some(commit);
    }
    let packed_refs = fs::read_to_string(common_directory.join("packed-refs")).ok()?;
    packed_refs.lines().find_map(|line| line.strip_suffix(reference)?.strip_suffix(' ')).map(String::from)
}

/// Returns a function that converts an I/O error into a [`ProjectError::Io`] for `path`.
pub fn io_error_at(path: &Path) -> impl Fn(io::Error) -> ProjectError + use<> {
    let path = path.to_owned();
    move |cause| ProjectError::Io { path: path.clone(), cause }
}
