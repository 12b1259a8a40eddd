//! Compares the workspace with the file states recorded in `MEMORY.md`.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Component, Path},
};

use alloy_primitives::hex;
use sentinel_util::text::quote_untrusted;
use serde::Serialize;

use super::{
    MEMORY_FILE_NAME, MemoryAction, MemoryFileOperation, RecordedFileState, Result, append_action,
    entry::{ExpectedFileState, FileEntryWarning},
    locked_file,
    locked_file::LockedMemoryFile,
    untracked_filter::UntrackedFileFilter,
};
use crate::{
    Project,
    workspace::{SnapshotScope, hash_reader},
};

/// The differences between the workspace and the recorded file states.
#[derive(Debug, Default, Serialize)]
pub struct DriftReport {
    /// Whether no file has drifted and none is missing.
    pub ok: bool,
    /// The number of files in each category.
    pub summary: DriftCounts,
    /// The paths that match their recorded state.
    pub verified: Vec<String>,
    /// The files that differ from their recorded state.
    pub drifted: Vec<DriftedFile>,
    /// The paths that are recorded as existing but do not exist.
    pub missing: Vec<String>,
    /// The paths with no recorded state, up to the requested limit.
    pub untracked: Vec<String>,
    /// Messages about entries that could not be read and were not checked.
    pub warnings: Vec<String>,
}

/// The number of files in each category of a [`DriftReport`].
#[derive(Debug, Default, Serialize)]
pub struct DriftCounts {
    /// Files that match their recorded state.
    pub verified: usize,
    /// Verified files that have no recorded hash and are only known to exist.
    pub unhashed: usize,
    /// Files that differ from their recorded state.
    pub drifted: usize,
    /// Recorded files that do not exist.
    pub missing: usize,
    /// Files with no recorded state.
    pub untracked: usize,
}

/// A file that differs from its recorded state.
#[derive(Debug, Serialize)]
pub struct DriftedFile {
    /// The path relative to the project root.
    pub path: String,
    /// How the file differs.
    pub reason: DriftReason,
    /// The recorded hash.
    pub recorded_sha256: Option<String>,
    /// The current hash, if the file is readable.
    pub sha256: Option<String>,
}

/// How a file differs from its recorded state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum DriftReason {
    #[error("has changed since it was recorded")]
    Changed,
    #[error("was recorded as deleted, but exists")]
    Reappeared,
    #[error("has no hash, and its last row is not marked as verified")]
    Unconfirmed,
    #[error("is no longer a readable regular file")]
    NotAFile,
}

#[derive(Clone, Copy)]
enum ObservedFileState {
    Absent,
    /// A regular file with this SHA-256.
    File([u8; 32]),
    /// A symbolic link, a directory or an unreadable file.
    Other,
}

impl DriftReport {
    /// Checks every recorded file. All untracked files are counted, and at most `max_untracked` are listed.
    pub fn compute(project: &Project, max_untracked: usize) -> Result<Self> {
        let (snapshot, contents) =
            rayon::join(|| project.take_snapshot(SnapshotScope::Sources), || locked_file::read_memory_file(project));
        let contents = contents?;
        let mut untracked_filter = UntrackedFileFilter::load(project)?;
        let root = project.root.canonicalize().unwrap_or_else(|_| project.root.clone());
        let mut report = Self { warnings: contents.collect_warnings(), ..Self::default() };
        let mut recorded = Vec::new();
        for (path, expected) in &contents.files {
            match to_project_relative(&root, path) {
                Some(path) => recorded.push((path, expected)),
                None => report
                    .warnings
                    .push(format!("{MEMORY_FILE_NAME} names {}, which is outside the project", quote_untrusted(path))),
            }
        }

        let mut hashes: HashMap<_, _> = recorded.iter().map(|(path, _)| (*path, None)).collect();
        snapshot?.for_each_file(|path, hash| match hashes.get_mut(path) {
            Some(current_hash) => *current_hash = hash.copied(),
            None if untracked_filter.is_ignored(path) => {}
            None => {
                report.summary.untracked += 1;
                if report.untracked.len() < max_untracked {
                    report.untracked.push(path.to_owned());
                }
            }
        });

        for (path, expected) in recorded {
            let observed = hashes[path].map_or_else(|| inspect_file(&root.join(path)), ObservedFileState::File);
            report.classify_file(path, expected, observed);
        }

        report.untracked.sort_unstable();
        report.summary.verified = report.verified.len();
        report.summary.drifted = report.drifted.len();
        report.summary.missing = report.missing.len();
        report.ok = report.drifted.is_empty() && report.missing.is_empty();
        Ok(report)
    }

    /// Adds `path` to the verified, drifted or missing files. A possibly truncated path that names no file is ignored.
    fn classify_file(&mut self, path: &str, expected: &ExpectedFileState, observed: ObservedFileState) {
        let sha256 = if let ObservedFileState::File(hash) = observed { Some(hex::encode(hash)) } else { None };
        let reason = match (observed, &expected.sha256) {
            (ObservedFileState::Absent | ObservedFileState::Other, _)
                if expected.warning == Some(FileEntryWarning::Truncated) =>
            {
                return;
            }
            (ObservedFileState::Absent, _) if expected.exists => return self.missing.push(path.into()),
            (ObservedFileState::Absent, _) => None,
            _ if expected.warning == Some(FileEntryWarning::Unconfirmed) => Some(DriftReason::Unconfirmed),
            _ if !expected.exists => Some(DriftReason::Reappeared),
            (_, None) => {
                self.summary.unhashed += 1;
                None
            }
            (ObservedFileState::Other, _) => Some(DriftReason::NotAFile),
            (ObservedFileState::File(_), recorded) => (*recorded != sha256).then_some(DriftReason::Changed),
        };
        let path = path.to_owned();
        let recorded_sha256 = expected.sha256.clone();
        match reason {
            Some(reason) => self.drifted.push(DriftedFile { path, reason, recorded_sha256, sha256 }),
            None => self.verified.push(path),
        }
    }

    /// Appends an action row with the result of this check.
    pub fn record_result(&self, project: &Project) -> Result<()> {
        let DriftCounts { verified, drifted, missing, untracked, .. } = self.summary;
        let action = format!("verify: {} recorded, {untracked} untracked", verified + drifted + missing);
        let mark = if self.ok { '✅' } else { '❌' };
        let result = format!("{mark} {verified} verified, {drifted} drifted, {missing} missing");
        LockedMemoryFile::open_for_write(project)?.append_without_sync(|writer| writer.write_action(&action, &result))
    }

    /// Records the current state of the drifted and missing files as their expected state.
    pub fn accept_changes(&self, project: &Project) -> Result<()> {
        let drifted = self.drifted.iter().map(|DriftedFile { path, sha256, .. }| {
            let size = sha256.as_ref().and_then(|_| Some(project.root.join(path).metadata().ok()?.len()));
            RecordedFileState {
                operation: MemoryFileOperation::Modify,
                path: path.clone(),
                exists: true,
                sha256: sha256.clone(),
                size,
            }
        });
        let missing =
            self.missing.iter().map(|path| RecordedFileState::from_content(MemoryFileOperation::Delete, path, None));
        let files = drifted.chain(missing).collect();
        let description = "verify: accepted as found".into();
        let result = "✅ accepted".into();
        append_action(
            project,
            &MemoryAction { description, result, files, commit: project.read_head_commit(), branch: None },
        )
    }
}

/// Returns `path` relative to `root`, or `None` if it may lead outside `root`.
fn to_project_relative<'a>(root: &Path, path: &'a str) -> Option<&'a str> {
    let path = if path.starts_with('/') { Path::new(path).strip_prefix(root).ok()? } else { Path::new(path) };
    if path.components().any(|component| component == Component::ParentDir) {
        return None;
    }
    path.to_str()
}

/// Inspects a file that has no hash in the snapshot, such as a git-ignored file. Symbolic links are never followed.
fn inspect_file(path: &Path) -> ObservedFileState {
    use io::ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound};
    match path.symlink_metadata() {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename | InvalidInput) => {
            ObservedFileState::Absent
        }
        Ok(metadata) if metadata.is_file() && path.canonicalize().is_ok_and(|canonical| canonical == path) => {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path);
            file.and_then(hash_reader).map_or(ObservedFileState::Other, ObservedFileState::File)
        }
        _ => ObservedFileState::Other,
    }
}
