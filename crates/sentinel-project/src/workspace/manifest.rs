//! A list of files and their hashes, which can be stored and compared.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Maps each path, relative to the root, to the SHA-256 of its content. The hash of a regular, non-executable
/// file has no suffix. Any other hash ends in `+executable`, `+link` or `+unreadable`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileManifest(pub BTreeMap<String, String>);

/// How a file differs between two manifests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ManifestChange {
    /// The file is only in the newer manifest.
    Added,
    /// The file has a different hash.
    Modified,
    /// The file is only in the older manifest.
    Deleted,
}

impl FileManifest {
    /// Returns the changes from `old` to this manifest, sorted by path.
    pub fn diff_from(&self, old: &Self) -> BTreeMap<String, ManifestChange> {
        let deleted =
            old.0.keys().filter(|path| !self.0.contains_key(*path)).map(|path| (path.clone(), ManifestChange::Deleted));
        let written = self.0.iter().filter_map(|(path, hash)| match old.0.get(path) {
            None => Some((path.clone(), ManifestChange::Added)),
            Some(old_hash) => (old_hash != hash).then(|| (path.clone(), ManifestChange::Modified)),
        });
        deleted.chain(written).collect()
    }
}
