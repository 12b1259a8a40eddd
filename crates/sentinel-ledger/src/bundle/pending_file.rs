//! Creates an output file atomically, without replacing an existing one.

use std::{fs, fs::File, path::Path};

use tempfile::NamedTempFile;

use super::BundleError;

/// A temporary file that is moved to `path` once it is complete.
///
/// It never replaces another file, because the random salts of an overwritten bundle could not be recovered.
pub(super) struct PendingFile<'a> {
    pub(super) path: &'a Path,
    temporary_file: NamedTempFile,
}

impl<'a> PendingFile<'a> {
    /// Creates the temporary file in the directory of `path`. Fails if `path` exists.
    pub(super) fn create(path: &'a Path) -> Result<Self, BundleError> {
        if fs::symlink_metadata(path).is_ok() {
            return Err(BundleError::OutputExists(path.to_owned()));
        }
        // Only the error kind is kept, because the full message names the temporary file and not `path`.
        let temporary_file = NamedTempFile::new_in(path.parent().unwrap_or(path))
            .map_err(|error| BundleError::Write(path.to_owned(), error.kind().into()))?;
        Ok(Self { path, temporary_file })
    }

    pub(super) fn as_file_mut(&mut self) -> &mut File {
        self.temporary_file.as_file_mut()
    }

    /// Syncs the file to disk and moves it to its path.
    pub(super) fn persist(self) -> Result<(), BundleError> {
        let write_error = |error| BundleError::Write(self.path.to_owned(), error);
        self.temporary_file.as_file().sync_all().map_err(write_error)?;
        self.temporary_file.persist_noclobber(self.path).map_err(|failure| write_error(failure.error))?;
        Ok(())
    }
}
