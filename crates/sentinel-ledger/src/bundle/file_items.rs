//! Converts files into bundle items. A bundle holds a file's name and SHA-256 hash, never its contents.

use std::{
    fs,
    fs::File,
    io,
    io::Read,
    path::{Path, PathBuf},
};

use alloy_primitives::hex;
use sentinel_config::read_text;
use sentinel_core::attest::{BundleItem, BundleItemKind, canonical::canonicalize_json};
use sha2::{Digest, Sha256};

use super::BundleError;

const READ_BUFFER_BYTES: usize = 64 * 1024;

/// A file and the bundle item that represents it.
pub struct FileItem {
    /// The path from which the file was read.
    pub path: PathBuf,
    /// The file's name and hash.
    pub item: BundleItem,
}

/// Hashes the work receipt at `path` as canonical JSON, so that whitespace and key order do not affect the hash.
pub fn hash_work_receipt(path: &Path) -> Result<FileItem, BundleError> {
    let text = read_text(path).map_err(|error| BundleError::Read(path.to_owned(), error))?;
    let canonical_json =
        canonicalize_json(&text).map_err(|error| BundleError::InvalidWorkReceipt(path.to_owned(), error))?;
    Ok(build_file_item(BundleItemKind::WorkReceipt, path, Sha256::new_with_prefix(canonical_json)))
}

/// Hashes the regular file at `path` byte for byte.
pub fn hash_file(path: &Path) -> Result<FileItem, BundleError> {
    let hasher = hash_contents(path).map_err(|error| BundleError::Read(path.to_owned(), error))?;
    Ok(build_file_item(BundleItemKind::File, path, hasher))
}

fn hash_contents(path: &Path) -> io::Result<Sha256> {
    // Reading a device may never end, and opening a pipe may block forever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = File::open(path)?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; READ_BUFFER_BYTES];
    while let byte_count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..byte_count]);
    }
    Ok(hasher)
}

fn build_file_item(kind: BundleItemKind, path: &Path, hasher: Sha256) -> FileItem {
    let mut item = BundleItem::new(kind, hex::encode(hasher.finalize()));
    // The directory is omitted because it would reveal the layout of the owner's machine.
    item.set_field("name", path.file_name().unwrap_or_default().to_string_lossy());
    FileItem { path: path.to_owned(), item }
}
