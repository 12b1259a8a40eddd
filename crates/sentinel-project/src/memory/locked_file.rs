//! Locked access to `MEMORY.md`, which is either appended to in one write or replaced atomically.
//!
//! The file stays in one *epoch* for as long as only sentinel's appends modify it. A cache built in the current epoch
//! is updated by reading only the appended bytes.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use sentinel_config::home::{PUBLIC_FILE_MODE, write_cache_file};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{MEMORY_FILE_NAME, MemoryContents, MemoryError, Result, parser::MemoryParserState, writer::MemoryWriter};
use crate::{
    Project, ProjectError, io_error_at,
    ownership::copy_ownership,
    workspace::{StatFingerprint, decode_with_checksum, encode_with_checksum, mix_checksum},
};

const MAX_FILE_BYTES: usize = 256 << 20;
const METADATA_CACHE_PATH: &str = "cache/memory.mark";
const CONTENTS_CACHE_PATH: &str = "cache/memory.contents";
const STAGING_PATH: &str = "cache/memory.next";
/// Below this size, parsing the new bytes is faster than saving the contents cache.
const CACHE_THRESHOLD_BYTES: usize = 32 << 10;

/// The open `MEMORY.md`. No other sentinel process reads or writes it until this is dropped.
pub(crate) struct LockedMemoryFile<'a> {
    project: &'a Project,
    file: File,
    metadata: MemoryFileMetadata,
    /// The contents, if opening the file had to parse all of it.
    parsed_contents: Option<MemoryContents>,
}

/// The cached identity of the file, and the parser state at its end.
#[derive(Default, Serialize, Deserialize)]
struct MemoryFileMetadata {
    #[serde(rename = "stamp")]
    fingerprint: u64,
    epoch: u64,
    #[serde(rename = "end")]
    parser_state: MemoryParserState,
}

impl<'a> LockedMemoryFile<'a> {
    /// Opens and locks the file. Returns `None` if it does not exist.
    pub(crate) fn open_for_read(project: &'a Project) -> Result<Option<Self>> {
        match Self::open(project, File::options().read(true).custom_flags(libc::O_NONBLOCK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => Ok(Some(result.map_err(io_error_at(&get_memory_path(project)))?)),
        }
    }

    /// Opens and locks the file for appending, creating it if necessary. Fails if it is a symbolic link.
    pub(crate) fn open_for_write(project: &'a Project) -> Result<Self> {
        reject_symlink(project)?;
        project.initialize()?;
        let mut options = File::options();
        options
            .read(true)
            .append(true)
            .create(true)
            .mode(PUBLIC_FILE_MODE)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
        Ok(Self::open(project, &options).map_err(io_error_at(&get_memory_path(project)))?)
    }

    fn open(project: &'a Project, options: &fs::OpenOptions) -> io::Result<Self> {
        let file = loop {
            let file = options.open(get_memory_path(project))?;
            if !file.metadata()?.is_file() {
                return Err(io::Error::other("it is not a file"));
            }
            file.lock()?;
            // The previous lock holder may have replaced the file.
            if fs::metadata(get_memory_path(project))?.ino() == file.metadata()?.ino() {
                break file;
            }
        };
        let fingerprint = read_fingerprint(&file)?;
        let mut locked = Self { project, file, metadata: MemoryFileMetadata::default(), parsed_contents: None };
        match locked
            .load_cache::<MemoryFileMetadata>(METADATA_CACHE_PATH)
            .filter(|metadata| metadata.fingerprint == fingerprint.hash)
        {
            Some(metadata) => locked.metadata = metadata,
            None => locked.start_epoch(fingerprint)?,
        }
        Ok(locked)
    }

    /// Parses the whole file and starts a new epoch, which invalidates all derived caches.
    fn start_epoch(&mut self, fingerprint: StatFingerprint) -> io::Result<()> {
        let bytes = self.read_range(0, self.file.metadata()?.len() as usize)?;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(io::Error::other("it is saved as UTF-16; save it as UTF-8"));
        }
        let contents = MemoryContents::parse(&bytes);
        let nanos = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        self.metadata = MemoryFileMetadata {
            fingerprint: fingerprint.hash,
            epoch: mix_checksum(fingerprint.hash, nanos),
            parser_state: contents.parser_state.clone(),
        };
        if bytes.len() > CACHE_THRESHOLD_BYTES {
            self.save_cache(CONTENTS_CACHE_PATH, &(self.metadata.epoch, &contents));
        }
        // This is false if the file is so recent that another edit could leave the same fingerprint.
        if fingerprint.is_up_to_date(fingerprint) {
            self.save_cache(METADATA_CACHE_PATH, &self.metadata);
        }
        self.parsed_contents = Some(contents);
        Ok(())
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.metadata.epoch
    }

    /// Returns the contents, parsing only the bytes that the cache does not cover.
    pub(crate) fn load_contents(&mut self) -> Result<MemoryContents> {
        if let Some(contents) = self.parsed_contents.take() {
            return Ok(contents);
        }
        let cached =
            self.load_cache::<(u64, MemoryContents)>(CONTENTS_CACHE_PATH).filter(|(epoch, _)| *epoch == self.epoch());
        let mut contents = cached.unwrap_or_default().1;
        let new_bytes = self.read_from_offset(contents.parser_state.offset)?;
        contents.parse_chunk(&new_bytes);
        if new_bytes.len() > CACHE_THRESHOLD_BYTES {
            self.save_cache(CONTENTS_CACHE_PATH, &(self.epoch(), &contents));
        }
        Ok(contents)
    }

    pub(crate) fn read_from_offset(&self, offset: usize) -> Result<Vec<u8>> {
        Ok(self.read_range(offset, self.metadata.parser_state.offset).map_err(self.map_io_error())?)
    }

    /// Appends the entries that `write` produces, and syncs them to disk.
    pub(crate) fn append(mut self, write: impl FnOnce(&mut MemoryWriter)) -> Result<()> {
        let is_new = self.metadata.parser_state.offset == 0;
        self.append_without_sync(write)?;
        self.file.sync_data().map_err(self.map_io_error())?;
        if is_new { self.sync_directory() } else { Ok(()) }
    }

    /// Like [`append`](Self::append), but without syncing, for entries that may be lost in a power failure.
    pub(crate) fn append_without_sync(&mut self, write: impl FnOnce(&mut MemoryWriter)) -> Result<()> {
        let mut writer = MemoryWriter::from_parser_state(&self.metadata.parser_state);
        write(&mut writer);
        Ok(self.append_bytes(&writer.into_bytes()).map_err(self.map_io_error())?)
    }

    fn append_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        let is_unmodified = read_fingerprint(&self.file)?.hash == self.metadata.fingerprint;
        check_size_limit(length as usize + bytes.len())?;
        if let Err(error) = self.file.write_all(bytes) {
            let _ = self.file.set_len(length);
            return Err(error);
        }
        self.parsed_contents = None;
        self.metadata.parser_state.parse_chunk(bytes, |_, _| {});

        let new_metadata = self.file.metadata()?;
        // Backdating ensures that an edit within the same clock tick still changes the fingerprint.
        let is_backdated = self.file.set_modified(new_metadata.modified()? - Duration::from_nanos(1)).is_ok();
        if is_unmodified && is_backdated && new_metadata.len() == self.metadata.parser_state.offset as u64 {
            self.metadata.fingerprint = read_fingerprint(&self.file)?.hash;
            self.save_cache(METADATA_CACHE_PATH, &self.metadata);
        }
        Ok(())
    }

    /// Atomically replaces the file with `bytes`. Editors take no lock, so this fails if the file changed after it was
    /// read.
    ///
    /// `home::replace_atomically` cannot be used here: it stages next to the target, does not preserve the owner, and
    /// allows no check between the write and the rename.
    pub(crate) fn replace(self, bytes: &[u8]) -> Result<()> {
        // The file is staged outside the workspace, where a running check would see it as a changed source.
        let staging_path = self.project.state_path(STAGING_PATH);
        self.write_staging_file(&staging_path, bytes).map_err(self.map_io_error())?;

        let current_fingerprint = rustix::fs::lstat(get_memory_path(self.project))
            .map(|stat| StatFingerprint::from_stat(&stat, SystemTime::now()).hash);
        if current_fingerprint != Ok(self.metadata.fingerprint) {
            return Err(MemoryError::ConcurrentModification);
        }
        fs::rename(&staging_path, get_memory_path(self.project)).map_err(self.map_io_error())?;
        self.sync_directory()
    }

    /// Writes `bytes` to `path` with the owner and permissions of the current file, and syncs it.
    fn write_staging_file(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        check_size_limit(bytes.len())?;
        let _ = fs::remove_file(path);
        let mut file = File::create_new(path)?;
        let metadata = self.file.metadata()?;
        // Otherwise root, for example in a container, would take over the user's file.
        copy_ownership(&file, metadata.uid(), metadata.gid());
        file.set_permissions(metadata.permissions())?;
        file.write_all(bytes)?;
        file.sync_all()
    }

    /// Loads the cache `cache_name` if it is intact and was written by this version of sentinel.
    pub(crate) fn load_cache<T: DeserializeOwned>(&self, cache_name: &str) -> Option<T> {
        let (version, value): (String, T) = decode_with_checksum(&fs::read(self.project.state_path(cache_name)).ok()?)?;
        (version == env!("CARGO_PKG_VERSION")).then_some(value)
    }

    /// Saves `value` as the cache `cache_name`. Errors are ignored, because they only slow down the next command.
    pub(crate) fn save_cache(&self, cache_name: &str, value: &impl Serialize) {
        if self.project.is_cache_enabled() {
            let _ = write_cache_file(
                &self.project.state_path(cache_name),
                &encode_with_checksum(&(env!("CARGO_PKG_VERSION"), value)),
            );
        }
    }

    fn read_range(&self, start: usize, end: usize) -> io::Result<Vec<u8>> {
        check_size_limit(end)?;
        let mut bytes = vec![0; end.saturating_sub(start)];
        self.file.read_exact_at(&mut bytes, start as u64).map(|()| bytes)
    }

    fn sync_directory(&self) -> Result<()> {
        Ok(File::open(&self.project.root).and_then(|directory| directory.sync_all()).map_err(self.map_io_error())?)
    }

    fn map_io_error(&self) -> impl Fn(io::Error) -> ProjectError + use<> {
        io_error_at(&get_memory_path(self.project))
    }
}

/// Returns the current contents of `MEMORY.md`, which are empty if the file does not exist.
pub(crate) fn read_memory_file(project: &Project) -> Result<MemoryContents> {
    LockedMemoryFile::open_for_read(project)?
        .map_or_else(|| Ok(MemoryContents::default()), |mut file| file.load_contents())
}

pub(crate) fn reject_symlink(project: &Project) -> Result<()> {
    if get_memory_path(project).is_symlink() { Err(MemoryError::Symlink(get_memory_path(project))) } else { Ok(()) }
}

fn get_memory_path(project: &Project) -> PathBuf {
    project.root.join(MEMORY_FILE_NAME)
}

fn read_fingerprint(file: &File) -> io::Result<StatFingerprint> {
    Ok(StatFingerprint::from_stat(&rustix::fs::fstat(file)?, SystemTime::now()))
}

fn check_size_limit(length: usize) -> io::Result<()> {
    if length > MAX_FILE_BYTES {
        let message =
            format!("it may not be larger than {} MiB; `sentinel dream` keeps it short", MAX_FILE_BYTES >> 20);
        return Err(io::Error::other(message));
    }
    Ok(())
}
