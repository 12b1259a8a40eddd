//! The directory tree of a snapshot, and its incremental update. A file is read, and a directory listed, only if its
//! fingerprint has changed.

use std::{
    ffi::OsStr,
    fs,
    io::{self, Read},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use rayon::prelude::*;
use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags, Stat},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    SnapshotScope, WorkspaceError,
    fingerprint::StatFingerprint,
    ignore_rules::{GITIGNORE_FILE_NAME, IgnoreRules},
};

pub(crate) type ContentHash = [u8; 32];

/// The maximum directory depth. It is far beyond any real project, and keeps the recursion within the stack.
pub(crate) const MAX_DIRECTORY_DEPTH: usize = 200;
/// The minimum number of files in one parallel task. A smaller task costs more to schedule than it saves.
const FILES_PER_TASK: usize = 128;
const READ_BUFFER_BYTES: usize = 32 * 1024;

/// A directory in a snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct DirectoryNode {
    pub name: Vec<u8>,
    #[serde(rename = "stamp")]
    fingerprint: StatFingerprint,
    pub digest: ContentHash,
    /// The files, sorted by name.
    pub files: Vec<FileNode>,
    /// The subdirectories, sorted by name.
    #[serde(rename = "folders")]
    pub subdirectories: Vec<DirectoryNode>,
}

/// A file in a snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct FileNode {
    pub name: Vec<u8>,
    #[serde(rename = "stamp")]
    pub fingerprint: StatFingerprint,
    pub kind: FileNodeKind,
    /// The hash of the content. For a symbolic link it covers the target's path and, in a snapshot of sources, the
    /// content of a target that is a regular file.
    pub hash: ContentHash,
    /// Whether the content has changed since a check last ran.
    pub is_edited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileNodeKind {
    /// A regular, non-executable file.
    #[default]
    Plain,
    Executable,
    Link,
    /// The file cannot be read, so its fingerprint is hashed instead of its content.
    Unreadable,
}

impl FileNodeKind {
    /// Returns the suffix of the file's hash in a manifest.
    pub(crate) fn manifest_suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Executable => "+executable",
            Self::Link => "+link",
            Self::Unreadable => "+unreadable",
        }
    }
}

/// The observed state of a file. The default value represents a missing file.
#[derive(Default)]
struct FileState {
    fingerprint: StatFingerprint,
    kind: FileNodeKind,
    hash: ContentHash,
}

/// The changes that a refresh detected.
#[derive(Default)]
pub(crate) struct TreeChanges {
    /// Whether the cache has to be saved.
    pub(crate) is_dirty: bool,
    /// Whether a `.gitignore` changed.
    pub(crate) rules_changed: bool,
    /// Whether the directory's digest has to be recomputed.
    is_digest_stale: bool,
    /// The files that were created, written or removed, relative to the root. Their content may be unchanged.
    pub(crate) touched_paths: Vec<String>,
}

impl TreeChanges {
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.is_dirty |= other.is_dirty;
        self.rules_changed |= other.rules_changed;
        self.is_digest_stale |= other.is_digest_stale;
        self.touched_paths.extend(other.touched_paths);
        self
    }

    fn from_changed_path(path: &Path) -> Self {
        let touched_paths = vec![super::format_path(path)];
        let rules_changed = path.ends_with(GITIGNORE_FILE_NAME);
        Self { is_dirty: true, rules_changed, is_digest_stale: true, touched_paths }
    }
}

impl DirectoryNode {
    /// Updates this directory and its descendants. `force_relist` means that an ancestor's ignore rules have changed,
    /// so the cached listing is invalid.
    pub(crate) fn refresh(
        &mut self,
        rules: &IgnoreRules,
        mut force_relist: bool,
        now: SystemTime,
    ) -> Result<TreeChanges, WorkspaceError> {
        let path = rules.root.join(&rules.directory);
        let read_error = |cause: io::Error| WorkspaceError { path: path.clone(), cause };
        if rules.directory.components().count() > MAX_DIRECTORY_DEPTH {
            return Err(read_error(io::Error::other(format!(
                "it is more than {MAX_DIRECTORY_DEPTH} directories deep"
            ))));
        }
        let descriptor = match rustix::fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            Ok(descriptor) => descriptor,
            // Like git, skip a directory that is inaccessible, such as a container's volume.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if !self.name.is_empty() => {
                return Ok(self.clear(&rules.directory));
            }
            Err(errno) => return Err(read_error(errno.into())),
        };

        let stat = rustix::fs::fstat(&descriptor).map_err(|errno| read_error(errno.into()))?;
        let fingerprint = StatFingerprint::from_stat(&stat, now);
        let mut changes =
            TreeChanges { is_digest_stale: self.digest == ContentHash::default(), ..TreeChanges::default() };
        // Renaming a directory and then renaming it back changes only its own ctime, and none of its files.
        let was_moved = (stat.st_ctime, stat.st_ctime_nsec) != (stat.st_mtime, stat.st_mtime_nsec);
        if was_moved
            && fingerprint.hash != self.fingerprint.hash
            && self.fingerprint != StatFingerprint::default()
            && !self.name.is_empty()
        {
            changes.touched_paths.push(super::format_path(&rules.directory.join("*")));
        }

        if let Some(gitignore) = self.files.iter_mut().find(|file| file.name == GITIGNORE_FILE_NAME.as_bytes()) {
            changes = changes.merge(gitignore.refresh(&descriptor, rules, now)?);
        }
        if force_relist || changes.rules_changed || !self.fingerprint.is_up_to_date(fingerprint) {
            changes = changes.merge(self.refresh_entries(&path, rules).map_err(read_error)?);
            self.fingerprint = fingerprint;
        }
        let files =
            self.files.par_iter_mut().with_min_len(FILES_PER_TASK).map(|file| file.refresh(&descriptor, rules, now));
        changes = changes.merge(files.try_reduce(TreeChanges::default, |left, right| Ok(left.merge(right)))?);
        self.files.retain(FileNode::exists);
        drop(descriptor);

        force_relist |= changes.rules_changed;
        let directories = self
            .subdirectories
            .par_iter_mut()
            .map(|directory| directory.refresh(&rules.for_subdirectory(&directory.name), force_relist, now));
        changes = changes.merge(directories.try_reduce(TreeChanges::default, |left, right| Ok(left.merge(right)))?);
        if changes.is_digest_stale {
            self.digest = hash_directory(&self.files, &self.subdirectories);
        }
        Ok(changes)
    }

    /// Lists the directory again, preserving the nodes of the entries that still exist.
    fn refresh_entries(&mut self, path: &Path, rules: &IgnoreRules) -> io::Result<TreeChanges> {
        let mut files = Vec::new();
        let mut directories = Vec::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let name = entry.file_name();
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if rules.includes_entry(&name, is_directory) {
                if is_directory { &mut directories } else { &mut files }.push(name.into_encoded_bytes());
            }
        }
        let mut changes = TreeChanges { is_dirty: true, ..TreeChanges::default() };
        for removed in reconcile_entries(&mut self.files, files, |file| &mut file.name) {
            changes =
                changes.merge(TreeChanges::from_changed_path(&rules.directory.join(OsStr::from_bytes(&removed.name))));
        }
        for mut removed in reconcile_entries(&mut self.subdirectories, directories, |directory| &mut directory.name) {
            changes = changes.merge(removed.clear(&rules.directory.join(OsStr::from_bytes(&removed.name))));
        }
        Ok(changes)
    }

    /// Empties the node of a removed or inaccessible directory, and reports its files as changed.
    fn clear(&mut self, path: &Path) -> TreeChanges {
        let mut changes = TreeChanges::default();
        self.for_each_file(path, &mut |path, _| {
            changes = std::mem::take(&mut changes).merge(TreeChanges::from_changed_path(path))
        });
        *self = Self { name: std::mem::take(&mut self.name), digest: hash_directory(&[], &[]), ..Self::default() };
        changes
    }

    /// Calls `visit` with each file that is marked as edited, and clears the mark.
    pub(crate) fn drain_edited_files(&mut self, path: &mut PathBuf, visit: &mut impl FnMut(&Path)) {
        for file in self.files.iter_mut().filter(|file| file.is_edited) {
            file.is_edited = false;
            visit(&path.join(OsStr::from_bytes(&file.name)));
        }
        for directory in &mut self.subdirectories {
            path.push(OsStr::from_bytes(&directory.name));
            directory.drain_edited_files(path, visit);
            path.pop();
        }
    }

    pub(crate) fn for_each_file(&self, path: &Path, visit: &mut impl FnMut(&Path, &FileNode)) {
        for file in &self.files {
            visit(&path.join(OsStr::from_bytes(&file.name)), file);
        }
        for directory in &self.subdirectories {
            directory.for_each_file(&path.join(OsStr::from_bytes(&directory.name)), visit);
        }
    }
}

/// Updates the sorted `items` to have exactly `names`, and returns the removed items. New items have default values.
pub(crate) fn reconcile_entries<T: Default>(
    items: &mut Vec<T>,
    mut names: Vec<Vec<u8>>,
    get_name: fn(&mut T) -> &mut Vec<u8>,
) -> Vec<T> {
    names.sort_unstable();
    let mut old_items = std::mem::take(items).into_iter().peekable();
    let mut removed = Vec::new();
    for name in names {
        while old_items.peek_mut().is_some_and(|item| *get_name(item) < name) {
            removed.extend(old_items.next());
        }
        let exists = old_items.peek_mut().is_some_and(|item| *get_name(item) == name);
        let mut item = if exists { old_items.next().unwrap_or_default() } else { T::default() };
        *get_name(&mut item) = name;
        items.push(item);
    }
    removed.into_iter().chain(old_items).collect()
}

/// Computes a directory's digest from its entries. As in git, a directory that contains no file does not contribute.
pub(crate) fn hash_directory(files: &[FileNode], directories: &[DirectoryNode]) -> ContentHash {
    let mut digest = Sha256::new();
    let empty_digest = ContentHash::from(Sha256::digest([]));
    let files = files.iter().filter(|file| file.exists()).map(|file| (file.kind as u8, &file.name, &file.hash));
    let directories = directories
        .iter()
        .filter(|directory| directory.digest != empty_digest)
        .map(|directory| (b'/', &directory.name, &directory.digest));
    for (kind, name, hash) in files.chain(directories) {
        digest.update([kind]);
        digest.update(hash);
        digest.update(name);
        digest.update([0]);
    }
    digest.finalize().into()
}

impl FileNode {
    /// Returns whether the file existed at the last refresh.
    pub(crate) fn exists(&self) -> bool {
        self.fingerprint != StatFingerprint::default()
    }

    /// Updates the node from the file in `directory`. A missing file, or a special file such as a socket, gets the
    /// default fingerprint.
    pub(crate) fn refresh(
        &mut self,
        directory: &OwnedFd,
        rules: &IgnoreRules,
        now: SystemTime,
    ) -> Result<TreeChanges, WorkspaceError> {
        let name = OsStr::from_bytes(&self.name);
        let FileState { fingerprint, kind, hash } = match self.read_state(directory, rules.scope, now) {
            Ok(state) => state,
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                FileState::default()
            }
            Err(cause) => return Err(WorkspaceError { path: rules.root.join(&rules.directory).join(name), cause }),
        };
        let changes = if fingerprint.hash == self.fingerprint.hash && kind == self.kind && hash == self.hash {
            TreeChanges { is_dirty: fingerprint != self.fingerprint, ..TreeChanges::default() }
        } else {
            TreeChanges::from_changed_path(&rules.directory.join(name))
        };

        self.is_edited |= self.exists() && hash != self.hash;
        self.fingerprint = fingerprint;
        self.kind = kind;
        self.hash = hash;
        Ok(changes)
    }

    /// Returns the file's current state, reading its content only if the fingerprint has changed.
    fn read_state(&self, directory: &OwnedFd, scope: SnapshotScope, now: SystemTime) -> io::Result<FileState> {
        let name = OsStr::from_bytes(&self.name);
        let stat = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let file_type = FileType::from_raw_mode(stat.st_mode);
        // The target of a linked source may be outside the snapshot, so it is tracked through the link.
        let target_stat = if file_type == FileType::Symlink && scope == SnapshotScope::Sources {
            rustix::fs::statat(directory, name, AtFlags::empty())
                .ok()
                .filter(|target| FileType::from_raw_mode(target.st_mode) == FileType::RegularFile)
        } else {
            None
        };
        let mut fingerprint = StatFingerprint::from_stat(&stat, now);
        if let Some(target_stat) = &target_stat {
            fingerprint = fingerprint.combine(StatFingerprint::from_stat(target_stat, now));
        }
        if self.fingerprint.is_up_to_date(fingerprint) {
            return Ok(FileState { fingerprint: self.fingerprint, kind: self.kind, hash: self.hash });
        }

        let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let (kind, hash) = match file_type {
            FileType::Symlink => (FileNodeKind::Link, hash_symlink(directory, name, target_stat)?),
            FileType::RegularFile => match rustix::fs::openat(directory, name, flags, Mode::empty()) {
                Err(Errno::ACCESS) => (FileNodeKind::Unreadable, hash_reader(&fingerprint.hash.to_le_bytes()[..])?),
                result => {
                    let is_executable = Mode::from_raw_mode(stat.st_mode).contains(Mode::XUSR);
                    let kind = if is_executable { FileNodeKind::Executable } else { FileNodeKind::Plain };
                    (kind, hash_reader(fs::File::from(result?))?)
                }
            },
            _ => return Ok(FileState::default()),
        };
        Ok(FileState { fingerprint, kind, hash })
    }
}

/// Hashes the target path of the link `name`, followed by the hash of the target's content if `target_stat` is given
/// and the target is readable.
fn hash_symlink(directory: &OwnedFd, name: &OsStr, target_stat: Option<Stat>) -> io::Result<ContentHash> {
    let target_path = rustix::fs::readlinkat(directory, name, [])?;
    let content_hash = target_stat.and_then(|stat| {
        let file = rustix::fs::openat(directory, name, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty()).ok()?;
        hash_reader(fs::File::from(file).take(stat.st_size.unsigned_abs())).ok()
    });
    hash_reader(target_path.as_bytes().chain(content_hash.as_ref().map_or(&[][..], |hash| hash)))
}

/// Returns the SHA-256 of all bytes from `source`.
pub fn hash_reader(mut source: impl Read) -> io::Result<ContentHash> {
    let mut digest = Sha256::new();
    let mut buffer = [0; READ_BUFFER_BYTES];
    while let length @ 1.. = source.read(&mut buffer)? {
        digest.update(&buffer[..length]);
    }
    Ok(digest.finalize().into())
}
