//! Snapshots of a project's files, whose digest binds evidence to a state of the workspace. A snapshot does not
//! require git, and never relies on git to tell whether a file has changed.

mod build_invalidation;
mod build_outputs;
pub mod denied_paths;
mod fingerprint;
pub mod git;
mod ignore_rules;
mod manifest;
#[cfg(test)]
mod tests;
mod tree;

use std::{
    borrow::Cow,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use alloy_primitives::hex;
use rustix::fs::{Mode, OFlags};
use sentinel_util::hash::sha256_hex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub(crate) use self::fingerprint::mix_checksum;
pub use self::{
    build_outputs::BuildOutputMatcher,
    fingerprint::StatFingerprint,
    ignore_rules::{compile_patterns, is_tool_cache},
    manifest::{FileManifest, ManifestChange},
    tree::hash_reader,
};
use self::{
    ignore_rules::IgnoreRules,
    tree::{DirectoryNode, FileNode, FileNodeKind, TreeChanges},
};

/// A file or directory could not be read while taking a snapshot.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct WorkspaceError {
    path: PathBuf,
    cause: io::Error,
}

/// Which files a snapshot includes. Tool caches and sentinel's own state are always excluded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotScope {
    /// The files that no `.gitignore` excludes, and all files that git tracks.
    Sources,
    /// Ignored files too, and git's hooks and configuration.
    AllFiles,
}

/// The hashes of a project's files. Dropping it saves the fingerprint cache.
pub struct WorkspaceSnapshot {
    root: PathBuf,
    scope: SnapshotScope,
    /// The file that stores `state` between commands.
    cache_path: Option<PathBuf>,
    state: SnapshotState,
    /// Whether `state` has no changes that are missing from the cache file.
    is_saved: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct SnapshotState {
    /// The version of the built-in rules. A cache from other rules may list other files.
    #[serde(rename = "rules")]
    rules_version: String,
    #[serde(rename = "top")]
    root_directory: DirectoryNode,
    /// The tracked files that the directory walk excludes, each named by its path from the root.
    #[serde(rename = "tracked")]
    tracked_ignored_files: Vec<FileNode>,
    /// The fingerprint of the git index from which those files were listed.
    #[serde(rename = "index")]
    git_index_fingerprint: u64,
}

impl WorkspaceSnapshot {
    /// Hashes the files in `scope` under `root`. A missing, corrupt or read-only cache at `cache_path` only makes this
    /// slower.
    pub fn capture(root: &Path, scope: SnapshotScope, cache_path: Option<PathBuf>) -> Result<Self, WorkspaceError> {
        let rules_version = concat!(env!("CARGO_PKG_VERSION"), include_str!("../../../../config/workspace.toml"));
        let cached_state =
            cache_path.as_ref().and_then(|path| decode_with_checksum::<SnapshotState>(&fs::read(path).ok()?));
        let state = cached_state
            .filter(|state| state.rules_version == rules_version)
            .unwrap_or(SnapshotState { rules_version: rules_version.into(), ..SnapshotState::default() });
        let mut snapshot = Self { root: root.to_owned(), scope, cache_path, state, is_saved: true };
        snapshot.refresh()?;
        Ok(snapshot)
    }

    /// Rescans the files, and returns those that were created, written or removed since the last scan, even if their
    /// content was restored.
    pub fn refresh(&mut self) -> Result<Vec<String>, WorkspaceError> {
        let rules = IgnoreRules::for_root(&self.root, self.scope);
        let now = SystemTime::now();
        // `cache_path` is restored only on success, so that the inconsistent digests of a failed scan are not saved.
        let cache_path = self.cache_path.take();
        let walk_changes = self.state.root_directory.refresh(&rules, false, now)?;
        let mut changes = self.state.refresh_tracked(&rules, walk_changes.rules_changed, now)?.merge(walk_changes);
        self.cache_path = cache_path;
        self.is_saved &= !changes.is_dirty;
        changes.touched_paths.sort_unstable();
        changes.touched_paths.dedup();
        Ok(changes.touched_paths)
    }

    /// Ensures that no build tool mistakes its output from an older version of a source for an up-to-date build.
    pub(crate) fn invalidate_stale_builds(&mut self) -> Result<(), WorkspaceError> {
        let mut has_touched_files = false;
        self.state.root_directory.drain_edited_files(&mut self.root.clone(), &mut |path| {
            has_touched_files |= build_invalidation::invalidate_build_cache(path);
            self.is_saved = false;
        });
        if has_touched_files {
            self.refresh()?;
        }
        Ok(())
    }

    /// Returns the digest of the snapshot. It depends only on the files, and not on the root's location.
    pub fn digest(&self) -> String {
        let tracked_digest = tree::hash_directory(&self.state.tracked_ignored_files, &[]);
        sha256_hex([self.state.root_directory.digest, tracked_digest].as_flattened())
    }

    /// Calls `visit` for each file, grouped by directory, with its path and its SHA-256. A link or an unreadable file
    /// has no hash.
    pub(crate) fn for_each_file(&self, mut visit: impl FnMut(&str, Option<&[u8; 32]>)) {
        self.for_each_node(&mut |path: &Path, file: &FileNode| {
            let hash = matches!(file.kind, FileNodeKind::Plain | FileNodeKind::Executable).then_some(&file.hash);
            visit(&path.to_str().map_or_else(|| format_path(path).into(), Cow::Borrowed), hash);
        });
    }

    fn for_each_node(&self, visit: &mut impl FnMut(&Path, &FileNode)) {
        self.state.root_directory.for_each_file(Path::new(""), visit);
        for file in self.state.tracked_ignored_files.iter().filter(|file| file.exists()) {
            visit(Path::new(OsStr::from_bytes(&file.name)), file);
        }
    }

    /// Returns a manifest of the files whose paths pass `is_selected`.
    pub fn build_manifest(&self, is_selected: impl Fn(&str) -> bool) -> FileManifest {
        let mut manifest = FileManifest::default();
        self.for_each_node(&mut |path: &Path, file: &FileNode| {
            let path = format_path(path);
            if file.exists() && is_selected(&path) {
                manifest.0.insert(path, hex::encode(file.hash) + file.kind.manifest_suffix());
            }
        });
        manifest
    }
}

impl Drop for WorkspaceSnapshot {
    fn drop(&mut self) {
        if !self.is_saved
            && let Some(path) = &self.cache_path
        {
            let _ = sentinel_config::home::write_cache_file(path, &encode_with_checksum(&self.state));
        }
    }
}

impl SnapshotState {
    /// Updates the tracked files that the directory walk excludes. They are listed again only if the git index or the
    /// ignore rules changed.
    fn refresh_tracked(
        &mut self,
        rules: &IgnoreRules,
        rules_changed: bool,
        now: SystemTime,
    ) -> Result<TreeChanges, WorkspaceError> {
        let index_stat = find_git_directory(rules.root).and_then(|git| rustix::fs::stat(git.join("index")).ok());
        // Git replaces its index with a new file, so even a very recent fingerprint is reliable.
        let index_fingerprint = index_stat.map_or(0, |stat| StatFingerprint::from_stat(&stat, now).hash);
        let mut changes = TreeChanges::default();
        if index_fingerprint != self.git_index_fingerprint || rules_changed {
            let mut names =
                if index_fingerprint == 0 { Vec::new() } else { ignore_rules::list_tracked_ignored_files(rules.root) };
            names.retain(|name| !self.root_directory.contains_file(name));
            tree::reconcile_entries(&mut self.tracked_ignored_files, names, |file| &mut file.name);
            self.git_index_fingerprint = index_fingerprint;
            changes.is_dirty = true;
        }

        let root = rustix::fs::open(rules.root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let root = root.map_err(|errno| WorkspaceError { path: rules.root.to_owned(), cause: errno.into() })?;
        self.tracked_ignored_files
            .iter_mut()
            .try_fold(changes, |changes, file| Ok(changes.merge(file.refresh(&root, rules, now)?)))
    }
}

impl DirectoryNode {
    fn contains_file(&self, path: &[u8]) -> bool {
        match memchr::memchr(b'/', path) {
            Some(slash) => (self.subdirectories.binary_search_by_key(&&path[..slash], |directory| &directory.name))
                .is_ok_and(|index| self.subdirectories[index].contains_file(&path[slash + 1..])),
            None => self.files.binary_search_by_key(&path, |file| &file.name).is_ok(),
        }
    }
}

/// Returns the git directory, with the index and `HEAD`, of the checkout that contains `path`.
pub fn find_git_directory(path: &Path) -> Option<PathBuf> {
    let git = path.ancestors().map(|directory| directory.join(".git")).find(|git| git.exists())?;
    // In a linked worktree or a submodule, `.git` is a file that points to the directory.
    let linked_directory =
        fs::read_to_string(&git).ok().and_then(|text| Some(git.parent()?.join(text.strip_prefix("gitdir:")?.trim())));
    Some(linked_directory.unwrap_or(git))
}

/// Converts `path` to text. A path that is not UTF-8 is escaped, so that distinct paths stay distinct.
pub fn format_path(path: &Path) -> String {
    path.to_str().map_or_else(|| path.as_os_str().as_bytes().escape_ascii().to_string(), String::from)
}

/// Serializes `value` and appends a checksum, because cache files are not synced and may be partially written.
pub(crate) fn encode_with_checksum(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_vec(value).expect("a cache contains only bytes and numbers");
    bytes.extend(compute_checksum(&bytes).to_le_bytes());
    bytes
}

/// Reverses [`encode_with_checksum`]. Returns `None` if `bytes` is corrupt.
pub(crate) fn decode_with_checksum<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (bytes, checksum) = bytes.split_last_chunk()?;
    if compute_checksum(bytes) != u64::from_le_bytes(*checksum) {
        return None;
    }
    postcard::from_bytes(bytes).ok()
}

pub(crate) fn compute_checksum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    words
        .iter()
        .map(|word| u64::from_le_bytes(*word))
        .chain(rest.iter().map(|byte| u64::from(*byte)))
        .fold(1, mix_checksum)
}
