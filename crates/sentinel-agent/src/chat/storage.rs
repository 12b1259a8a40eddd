//! The directories under `.sentinel/chat`, which are ignored by git and inaccessible to other users.

use std::{
    cmp::Reverse,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use sentinel_config::home;
use sentinel_project::{Project, io_error_at};

use super::ChatError;

const PRIVATE_DIRECTORY_MODE: u32 = 0o700;
/// The number of path components that sentinel controls in `.sentinel/chat/<name>`.
const STORAGE_PATH_DEPTH: usize = 3;

/// One directory of JSON files under `.sentinel/chat`.
pub(crate) struct ChatStorageDirectory {
    chat_root: PathBuf,
    path: PathBuf,
}

impl ChatStorageDirectory {
    pub(crate) fn new(project: &Project, name: &str) -> Self {
        let chat_root = project.state_path("chat");
        Self { path: chat_root.join(name), chat_root }
    }

    pub(crate) fn file_path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Atomically writes `content` to the file `name`, and deletes all but the newest `max_files` files.
    pub(crate) fn write_and_prune(&self, name: &str, content: &[u8], max_files: usize) -> Result<(), ChatError> {
        // A checkout may contain a symbolic link, which would redirect these writes and deletions.
        if let Some(link) = self.path.ancestors().take(STORAGE_PATH_DEPTH).find(|directory| directory.is_symlink()) {
            return Err(io_error_at(link)(io::Error::other("it is a symbolic link")).into());
        }
        if let Some(state_directory) = self.chat_root.parent() {
            fs::create_dir_all(state_directory).map_err(io_error_at(&self.chat_root))?;
        }

        DirBuilder::new()
            .recursive(true)
            .mode(PRIVATE_DIRECTORY_MODE)
            .create(&self.path)
            .map_err(io_error_at(&self.path))?;
        let ignore_file = self.chat_root.join(".gitignore");

        // Git does not read a `.gitignore` that is a symbolic link.
        if ignore_file.is_symlink() || !fs::read(&ignore_file).is_ok_and(|patterns| patterns == b"*\n") {
            home::replace_atomically(&ignore_file, b"*\n", home::PRIVATE_FILE_MODE)?;
        }

        home::replace_atomically(&self.file_path(name), content, home::PRIVATE_FILE_MODE)?;
        for old_path in
            self.list_newest_first().into_iter().skip(max_files).filter(|old_path| !old_path.ends_with(name))
        {
            let _ = fs::remove_file(old_path);
        }
        Ok(())
    }

    pub(crate) fn list_newest_first(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        let mut paths: Vec<_> = files.map(|file| file.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.sort_by_cached_key(|path| Reverse((path.metadata().and_then(|file| file.modified()).ok(), path.clone())));
        paths
    }
}
