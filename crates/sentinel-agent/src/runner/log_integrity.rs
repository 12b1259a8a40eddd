//! Protects the project log while an agent runs.
//!
//! The agent must be able to append to the log to record its own checks. The original log is therefore kept in memory,
//! and is restored if the agent removes or changes a record, or appends one that only its supervisor may write.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use jiff::Timestamp;
use sentinel_config::home;
use sentinel_project::{LOG_FILE_NAME, Project, ProjectError, ProjectLog, ProjectLogEntry, io_error_at};
use serde_json::Value;

const STATE_DIRECTORY_MODE: u32 = 0o755;
const COMPARE_BUFFER_BYTES: usize = 64 << 10;

/// An in-memory copy of the project log.
pub(crate) struct LogIntegrityGuard<'a> {
    project: &'a Project,
    original_bytes: Vec<u8>,
    /// The number of records in `original_bytes`.
    record_count: usize,
}

impl<'a> LogIntegrityGuard<'a> {
    /// Copies the log. `log` must be locked for writing, so that nothing is appended meanwhile.
    pub(crate) fn capture(project: &'a Project, log: &ProjectLog) -> Result<Self, ProjectError> {
        let path = project.state_path(LOG_FILE_NAME);
        Ok(Self {
            project,
            original_bytes: fs::read(&path).map_err(io_error_at(&path))?,
            record_count: log.next_position(),
        })
    }

    /// Restores the log if it was modified or has a new entry for which `is_forged` is true, and returns whether it
    /// did. The tampered file is moved to the quarantine directory, `.sentinel/torn`.
    pub(crate) fn restore_if_tampered(
        &self,
        is_forged: impl Fn(&ProjectLogEntry<Value>) -> bool,
    ) -> Result<bool, ProjectError> {
        let path = self.project.state_path(LOG_FILE_NAME);
        let is_writable_file =
            path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && !metadata.permissions().readonly());
        // The agent can also modify the log's cache, so `audit_log` rebuilds it.
        let is_intact = is_writable_file
            && File::open(&path).is_ok_and(|file| file_starts_with(file, &self.original_bytes))
            && self.project.audit_log().is_ok_and(|log| {
                log.corruption().is_none()
                    && log.iter_from(self.record_count).all(|entry| entry.is_ok_and(|entry| !is_forged(&entry)))
            });
        if is_intact {
            return Ok(false);
        }

        let state_directory = self.project.state_path("");
        let quarantine_directory = self.project.state_path("torn");
        let _ = fs::set_permissions(&state_directory, fs::Permissions::from_mode(STATE_DIRECTORY_MODE));
        for path in [state_directory.components().as_path(), &quarantine_directory, &self.project.state_path("cache")] {
            ensure_directory(path)?;
        }

        let _ = fs::rename(
            &path,
            quarantine_directory.join(format!("{}.tampered.jsonl", Timestamp::now().as_microsecond())),
        );
        home::replace_atomically(&path, &self.original_bytes, home::PUBLIC_FILE_MODE)?;
        self.project.delete_journal();
        self.project.initialize()?;
        self.project.audit_log()?;
        Ok(true)
    }
}

/// Compares `file` with `prefix` in chunks, so that a large log is not held in memory twice.
fn file_starts_with(mut file: File, prefix: &[u8]) -> bool {
    let mut buffer = vec![0; COMPARE_BUFFER_BYTES];
    prefix.chunks(buffer.len()).all(|expected| {
        let actual = &mut buffer[..expected.len()];
        file.read_exact(actual).is_ok() && actual == expected
    })
}

/// Creates the directory `path`, replacing any file at that path.
fn ensure_directory(path: &Path) -> Result<(), ProjectError> {
    if !path.is_dir() {
        let _ = fs::remove_file(path);
    }
    fs::create_dir_all(path).map_err(io_error_at(path))
}

/// Takes the lock `name`, or returns `None` if another process holds it. The OS releases it however this process ends.
pub(crate) fn try_acquire_lock(project: &Project, name: &str) -> Result<Option<File>, ProjectError> {
    let path = project.state_path(&format!("cache/{name}.lock"));
    let open_and_lock = || {
        fs::create_dir_all(project.state_path("cache"))?;
        let file = File::options().create(true).append(true).open(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => io::Result::Err(cause),
        }
    };
    open_and_lock().map_err(io_error_at(&path))
}
