//! Content-addressed storage for data that is too large for a log record. Each blob is a JSON file named by its
//! SHA-256, and the record stores that ID.

use std::{fs, path::PathBuf};

use sentinel_config::home;
use sentinel_util::hash::sha256_hex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Project, ProjectError, io_error_at, workspace::FileManifest};

/// A type that can be stored as a blob.
pub trait StoredBlob: Serialize + DeserializeOwned {
    /// The subdirectory of `.sentinel` that holds blobs of this type.
    const DIRECTORY: &'static str;
    /// Whether the blobs are hidden from git and unreadable by other users.
    const IS_PRIVATE: bool;
}

impl StoredBlob for FileManifest {
    const DIRECTORY: &'static str = "manifests";
    const IS_PRIVATE: bool = false;
}

impl Project {
    /// Stores `blob` and returns its ID. A missing or corrupt file with that ID is rewritten.
    pub fn store_blob<T: StoredBlob>(&self, blob: &T) -> Result<String, ProjectError> {
        let id = compute_blob_id(blob);
        let directory = self.state_path(T::DIRECTORY);
        fs::create_dir_all(&directory).map_err(io_error_at(&directory))?;
        if T::IS_PRIVATE {
            home::replace_atomically(&directory.join(".gitignore"), b"*\n", home::PUBLIC_FILE_MODE)?;
        }
        if self.load_blob::<T>(&id).is_err() {
            let json = serde_json::to_vec_pretty(blob).expect("a blob contains only strings");
            let mode = if T::IS_PRIVATE { home::PRIVATE_FILE_MODE } else { home::PUBLIC_FILE_MODE };
            home::replace_atomically(&self.blob_path::<T>(&id), &json, mode)?;
        }
        Ok(id)
    }

    /// Loads the blob `id`. Fails if its file is missing or its content does not hash to `id`.
    pub fn load_blob<T: StoredBlob>(&self, id: &str) -> Result<T, ProjectError> {
        let path = self.blob_path::<T>(id);
        let blob = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        blob.filter(|blob| compute_blob_id(blob) == id).ok_or(ProjectError::MissingManifest(path))
    }

    fn blob_path<T: StoredBlob>(&self, id: &str) -> PathBuf {
        self.state_path(&format!("{}/{id}.json", T::DIRECTORY))
    }
}

/// Hashes the compact JSON form of `blob`, so that git's line ending conversion does not change the ID.
fn compute_blob_id(blob: &impl Serialize) -> String {
    sha256_hex(serde_json::to_vec(blob).expect("a blob contains only strings"))
}
