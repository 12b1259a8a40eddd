//! File access below one root directory. Paths are resolved one component at a time through directory descriptors, so
//! that no symbolic link is followed, even one that is created concurrently.

use std::{
    collections::HashSet,
    fs::{File, Permissions, TryLockError},
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::{self, Access, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::RelativePath;
use crate::ownership::copy_ownership;

const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The permission bits of a mode, including setuid, setgid and sticky.
const PERMISSION_BITS: u32 = 0o7777;

/// An open root directory.
pub(crate) struct NoFollowTree(OwnedFd);

/// The content and permissions of a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EditFileContent {
    pub bytes: Vec<u8>,
    /// The permission bits, or `None` for a new file, whose mode the umask determines.
    pub mode: Option<u32>,
}

impl NoFollowTree {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(root, DIRECTORY_FLAGS, Mode::empty())?))
    }

    /// Reads the regular file at `path`, or returns `None` if it does not exist. Fails if it exceeds `max_bytes`.
    pub(crate) fn read_file(&self, path: &RelativePath, max_bytes: u64) -> io::Result<Option<EditFileContent>> {
        let Some(directory) = self.open_parent(path)? else { return Ok(None) };
        match get_file_type(&directory, path.file_name())? {
            None => return Ok(None),
            Some(FileType::RegularFile) => {}
            Some(FileType::Symlink) => return Err(io::Error::other("it is a symbolic link")),
            Some(FileType::Directory) => return Err(io::Error::other("it is a directory")),
            Some(_) => return Err(io::Error::other("it is not a regular file")),
        }
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&directory, path.file_name(), flags, Mode::empty())?);
        let metadata = file.metadata()?;
        let mut bytes = Vec::new();
        if metadata.len() > max_bytes || file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
            return Err(io::Error::new(ErrorKind::FileTooLarge, format!("it is larger than {max_bytes} bytes")));
        }
        Ok(Some(EditFileContent { bytes, mode: Some(metadata.mode() & PERMISSION_BITS) }))
    }

    /// Returns the directories that writing `path` would create. Fails if the deepest existing one is not writable.
    pub(crate) fn find_missing_directories(&self, path: &RelativePath) -> io::Result<Vec<RelativePath>> {
        let (directory, missing) = self.open_deepest_ancestor(path, false)?;
        fs::accessat(&directory, ".", Access::WRITE_OK, AtFlags::empty())
            .map_err(|errno| io::Error::other(format!("its directory cannot be written: {errno}")))?;
        Ok(missing)
    }

    /// Fails if `path` exists and is not writable. A rename would replace such a file regardless.
    pub(crate) fn ensure_writable(&self, path: &RelativePath) -> io::Result<()> {
        let Some(directory) = self.open_parent(path)? else { return Ok(()) };
        let Ok(stat) = fs::statat(&directory, path.file_name(), AtFlags::SYMLINK_NOFOLLOW) else { return Ok(()) };
        if stat.st_mode & 0o222 == 0 {
            return Err(io::Error::other("it is read-only"));
        }
        fs::accessat(&directory, path.file_name(), Access::WRITE_OK, AtFlags::empty())
            .map_err(|errno| io::Error::other(format!("it cannot be written: {errno}")))
    }

    /// Atomically replaces `path` by renaming the sibling file `temp_name`, so other hard links to the file are
    /// unaffected.
    pub(crate) fn write_file(&self, path: &RelativePath, content: &EditFileContent, temp_name: &str) -> io::Result<()> {
        let (directory, _) = self.open_deepest_ancestor(path, true)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        // A replacement stays private until it is given the mode of the original.
        let mode = Mode::from_raw_mode(if content.mode.is_some() { 0o600 } else { 0o666 });
        let mut file = File::from(fs::openat(&directory, temp_name, flags, mode)?);
        file.write_all(&content.bytes)?;
        if let Ok(old_stat) = fs::statat(&directory, path.file_name(), AtFlags::SYMLINK_NOFOLLOW) {
            copy_ownership(&file, old_stat.st_uid, old_stat.st_gid);
        }
        if let Some(mode) = content.mode {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        file.sync_all()?;
        Ok(fs::renameat(&directory, temp_name, &directory, path.file_name())?)
    }

    /// Removes the file `name` from the parent directory of `path`, if it exists.
    pub(crate) fn remove_sibling(&self, path: &RelativePath, name: &str) -> io::Result<()> {
        match self.open_parent(path)? {
            Some(directory) if get_file_type(&directory, name)?.is_some() => {
                Ok(fs::unlinkat(&directory, name, AtFlags::empty())?)
            }
            _ => Ok(()),
        }
    }

    /// Returns the name and size of each regular file in the parent directory of `path`, most recently modified first.
    pub(crate) fn list_siblings(&self, path: &RelativePath) -> io::Result<Vec<(String, u64)>> {
        let directory = self.open_parent(path)?.ok_or(ErrorKind::NotFound)?;
        let mut files = Vec::new();
        for entry in fs::Dir::read_from(&directory)? {
            let entry = entry?;
            let stat = fs::statat(&directory, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)?;
            if FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile
                && let Ok(name) = entry.file_name().to_str()
            {
                let modified = (stat.st_mtime, stat.st_mtime_nsec);
                files.push((modified, (name.to_owned(), stat.st_size.unsigned_abs())));
            }
        }
        files.sort_unstable();
        Ok(files.into_iter().rev().map(|(_, file)| file).collect())
    }

    /// Removes the directory `path` if it is empty, ignoring errors.
    pub(crate) fn remove_empty_directory(&self, path: &RelativePath) {
        if let Ok(Some(directory)) = self.open_parent(path) {
            let _ = fs::unlinkat(&directory, path.file_name(), AtFlags::REMOVEDIR);
        }
    }

    /// Syncs the entries of the parent directory of `path` to disk.
    pub(crate) fn sync_parent(&self, path: &RelativePath) -> io::Result<()> {
        Ok(fs::fsync(self.open_deepest_ancestor(path, false)?.0)?)
    }

    /// Calls [`sync_parent`](Self::sync_parent) once for each distinct parent directory of `paths`.
    pub(crate) fn sync_parents<'a>(&self, paths: impl Iterator<Item = &'a RelativePath>) -> io::Result<()> {
        let mut synced = HashSet::new();
        paths
            .filter(|path| synced.insert(path.parent_directories().next_back()))
            .try_for_each(|path| self.sync_parent(path))
    }

    /// Renames `path` to `name` within its directory.
    pub(crate) fn rename_file(&self, path: &RelativePath, name: &str) -> io::Result<()> {
        let directory = self.open_parent(path)?.ok_or(ErrorKind::NotFound)?;
        Ok(fs::renameat(&directory, path.file_name(), &directory, name)?)
    }

    /// Creates the parent directory of `path` and locks it until the returned file is dropped.
    pub(crate) fn lock_parent(&self, path: &RelativePath) -> io::Result<File> {
        let directory = File::from(self.open_deepest_ancestor(path, true)?.0);
        let start_time = Instant::now();
        loop {
            match directory.try_lock() {
                Ok(()) => return Ok(directory),
                Err(TryLockError::WouldBlock) if start_time.elapsed() < LOCK_TIMEOUT => {
                    thread::sleep(LOCK_POLL_INTERVAL)
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::new(
                        ErrorKind::WouldBlock,
                        "another process has held its lock for a minute",
                    ));
                }
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
        }
    }

    /// Opens the parent directory of `path`, or returns `None` if it does not exist.
    fn open_parent(&self, path: &RelativePath) -> io::Result<Option<OwnedFd>> {
        self.open_deepest_ancestor(path, false).map(|(directory, missing)| missing.is_empty().then_some(directory))
    }

    /// Opens the deepest existing ancestor of `path`, and also returns the missing ones. With `create_missing`, they
    /// are created instead.
    fn open_deepest_ancestor(
        &self,
        path: &RelativePath,
        create_missing: bool,
    ) -> io::Result<(OwnedFd, Vec<RelativePath>)> {
        let mut directory = fs::openat(&self.0, ".", DIRECTORY_FLAGS, Mode::empty())?;
        let mut ancestors = path.parent_directories();
        while let Some(ancestor) = ancestors.next() {
            if create_missing && get_file_type(&directory, ancestor.file_name())?.is_none() {
                match fs::mkdirat(&directory, ancestor.file_name(), Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            directory =
                match fs::openat(&directory, ancestor.file_name(), DIRECTORY_FLAGS | OFlags::NOFOLLOW, Mode::empty()) {
                    Ok(inner) => inner,
                    Err(Errno::NOENT) if !create_missing => {
                        return Ok((directory, std::iter::once(ancestor).chain(ancestors).collect()));
                    }
                    Err(Errno::NOTDIR | Errno::LOOP) => {
                        let is_link = get_file_type(&directory, ancestor.file_name())? == Some(FileType::Symlink);
                        let description = if is_link { "a symbolic link" } else { "not a directory" };
                        return Err(io::Error::other(format!("{ancestor} is {description}")));
                    }
                    Err(errno) => return Err(errno.into()),
                };
        }
        Ok((directory, Vec::new()))
    }
}

fn get_file_type(directory: &OwnedFd, name: &str) -> io::Result<Option<FileType>> {
    match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(FileType::from_raw_mode(stat?.st_mode))),
    }
}
