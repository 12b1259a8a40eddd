//! Serializable lists of a workspace's files and hashes, and the differences between two of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    path::{Component, Path},
    sync::LazyLock,
};

use alloy_primitives::hex;
use ignore::gitignore::Gitignore;
use jiff::Timestamp;
use rayon::prelude::*;
use sentinel_project::{
    workspace,
    workspace::{SnapshotScope, format_path, hash_reader},
};
use serde::{Deserialize, Serialize};

use super::ReceiptError;

const SNAPSHOT_SCHEMA_URL: &str = "https://mythos.dev/schemas/snapshot.v0.json";

/// The paths that mythos-sentinel, an earlier tool with a compatible format, omits from its snapshots.
static MYTHOS_IGNORE_PATTERNS: LazyLock<Gitignore> = LazyLock::new(|| {
    let directories = "node_modules dist build coverage .next .turbo .vercel .cache .mythos/reports .mythos/snapshots";
    let files = "*.png *.jpg *.jpeg *.gif *.webp *.ico *.pdf *.zip *.gz *.tar *.lock *.sarif mythos-receipt.json";
    let directories = directories.split(' ').map(|directory| format!("/{directory}/"));
    workspace::compile_patterns(&directories.chain(files.split(' ').map(String::from)).collect::<Vec<_>>())
});

/// The files of a workspace at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptSnapshot {
    /// The URL of the format's schema.
    #[serde(default)]
    pub schema: String,
    /// When the snapshot was taken.
    pub created_at: Timestamp,
    /// The absolute path of the workspace.
    #[serde(default)]
    pub root: String,
    /// The workspace digest to which evidence is bound. A snapshot from mythos-sentinel has none.
    #[serde(rename = "tree", skip_serializing_if = "Option::is_none")]
    pub tree_digest: Option<String>,
    /// The files.
    pub files: Vec<SnapshotFileEntry>,
}

/// One file in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotFileEntry {
    /// The path, relative to the workspace root.
    pub path: String,
    /// The size in bytes.
    pub size: u64,
    /// The SHA-256 of the content, in hex.
    pub sha256: String,
    /// `executable`, `link` or `unreadable`, or `None` for a regular, non-executable file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

/// The differences between two snapshots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptDiff {
    /// The files that are only in the later snapshot.
    pub added: Vec<SnapshotFileEntry>,
    /// The files that differ.
    pub modified: Vec<ModifiedFileEntry>,
    /// The files that are only in the earlier snapshot.
    pub deleted: Vec<SnapshotFileEntry>,
    /// The total number of added, modified and deleted files.
    pub changed_count: usize,
}

/// A file that differs between two snapshots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModifiedFileEntry {
    /// The earlier entry.
    pub before: SnapshotFileEntry,
    /// The later entry.
    pub after: SnapshotFileEntry,
}

impl ReceiptSnapshot {
    /// Hashes every source file in `directory`. It uses no cache and writes nothing.
    pub fn capture(directory: &Path) -> Result<Self, ReceiptError> {
        let root =
            directory.canonicalize().map_err(|cause| ReceiptError::Read { path: directory.to_owned(), cause })?;
        let created_at = Timestamp::now();
        let snapshot = workspace::WorkspaceSnapshot::capture(&root, SnapshotScope::Sources, None)?;
        let files = snapshot.build_manifest(|_| true).0.into_par_iter().map(|(path, hash)| {
            let (sha256, kind) =
                hash.split_once('+').map_or((&*hash, None), |(sha256, kind)| (sha256, Some(kind.into())));
            let size = fs::symlink_metadata(root.join(&path)).map_or(0, |metadata| metadata.len());
            SnapshotFileEntry { path, size, sha256: sha256.into(), kind }
        });

        let files = files.collect();
        Ok(Self {
            schema: SNAPSHOT_SCHEMA_URL.into(),
            created_at,
            root: format_path(&root),
            tree_digest: Some(snapshot.digest()),
            files,
        })
    }

    /// Reads the snapshot file at `path`.
    pub fn load(path: &Path) -> Result<Self, ReceiptError> {
        super::parse_document(path, &super::read_document(path)?, "snapshot")
    }

    /// Removes `paths`, such as the files that hold a snapshot or a receipt, which cannot list themselves.
    pub fn exclude_paths(mut self, paths: &[String]) -> Self {
        self.files.retain(|file| !paths.contains(&file.path));
        self
    }

    /// Converts this snapshot of `root` to the conventions of `reference`. They differ only if `reference` is from
    /// mythos-sentinel, which includes files that git ignores, and omits links, images and build output.
    pub(super) fn normalize_to_match(mut self, reference: &Self, root: &Path) -> Self {
        if reference.tree_digest.is_some() || self.tree_digest.take().is_none() {
            return self;
        }
        let reference_paths: BTreeSet<_> = reference.files.iter().map(|file| &*file.path).collect();
        let is_ignored_by_mythos = |file: &SnapshotFileEntry| {
            MYTHOS_IGNORE_PATTERNS.matched_path_or_any_parents(&file.path, false).is_ignore()
        };
        self.files.retain(|file| {
            file.kind.as_deref() != Some("link")
                && (reference_paths.contains(&*file.path) || !is_ignored_by_mythos(file))
        });

        for file in &mut self.files {
            file.kind = None;
        }
        let present_paths: BTreeSet<_> = self.files.iter().map(|file| &*file.path).collect();
        let missing_files: Vec<_> =
            reference_paths.difference(&present_paths).filter_map(|path| read_file_entry(root, path)).collect();
        self.files.extend(missing_files);
        self
    }

    /// Returns the changes since `before`, in path order.
    pub(crate) fn diff_from(&self, before: &Self) -> ReceiptDiff {
        let mut old_files = before.index_by_path();
        let new_files = self.index_by_path();
        let mut diff = ReceiptDiff::default();
        for (path, file) in new_files {
            match old_files.remove(path) {
                None => diff.added.push(file.clone()),
                Some(old_file) if old_file != file => {
                    diff.modified.push(ModifiedFileEntry { before: old_file.clone(), after: file.clone() })
                }
                Some(_) => {}
            }
        }
        diff.deleted = old_files.into_values().cloned().collect();
        diff.changed_count = diff.added.len() + diff.modified.len() + diff.deleted.len();
        diff
    }

    fn index_by_path(&self) -> BTreeMap<&str, &SnapshotFileEntry> {
        self.files.iter().map(|file| (file.path.as_str(), file)).collect()
    }
}

impl ReceiptDiff {
    /// Maps each changed path to `added`, `modified` or `deleted`.
    pub fn changes_by_path(&self) -> BTreeMap<&str, &'static str> {
        let added = self.added.iter().map(|file| (&*file.path, "added"));
        let modified = self.modified.iter().map(|change| (&*change.after.path, "modified"));
        added.chain(modified).chain(self.deleted.iter().map(|file| (&*file.path, "deleted"))).collect()
    }
}

/// Hashes the regular file `path`, which an untrusted snapshot names. Returns `None` rather than read outside `root`.
fn read_file_entry(root: &Path, path: &str) -> Option<SnapshotFileEntry> {
    let has_only_normal_components = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    let resolved_path = root.join(path).canonicalize().ok()?;
    if !has_only_normal_components || resolved_path != root.join(path) || !resolved_path.is_file() {
        return None;
    }
    let file = File::open(resolved_path).ok()?;
    Some(SnapshotFileEntry {
        path: path.into(),
        size: file.metadata().ok()?.len(),
        sha256: hex::encode(hash_reader(file).ok()?),
        kind: None,
    })
}
