//! The layout of sentinel's home directory, and atomic file writes.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use etcetera::BaseStrategy;
use sentinel_core::policy::SecretString;
use sentinel_util::random;

use crate::{ConfigError, PolicyFile, liveness::LivenessLocks, read_text};

/// The name of the CA bundle in the public directory.
pub const CA_BUNDLE_FILE_NAME: &str = "ca-bundle.pem";
/// The mode of files that only the owner may read.
pub const PRIVATE_FILE_MODE: u32 = 0o600;
/// The mode of files that every user may read.
pub const PUBLIC_FILE_MODE: u32 = 0o644;

const HOME_DIRECTORY_MODE: u32 = 0o700;
const ADMIN_TOKEN_BYTES: usize = 24;

/// The absolute path of the directory that contains sentinel's state.
#[derive(Clone, Debug)]
pub struct HomeDirectory(PathBuf);

impl HomeDirectory {
    /// Returns `explicit_path`, or otherwise `sentinel` in the platform's data directory. It does not create the
    /// directory.
    pub fn locate(explicit_path: Option<PathBuf>) -> Result<Self, ConfigError> {
        let get_default_path =
            || Some(etcetera::base_strategy::choose_native_strategy().ok()?.data_dir().join("sentinel"));
        let path = explicit_path.or_else(get_default_path).ok_or(ConfigError::NoHomeDirectory)?;
        std::path::absolute(&path).map(Self).map_err(|cause| ConfigError::Read { path, cause })
    }

    /// Creates the directory, accessible only to its owner.
    pub fn create_directory(&self) -> Result<(), ConfigError> {
        DirBuilder::new()
            .recursive(true)
            .mode(HOME_DIRECTORY_MODE)
            .create(&self.0)
            .map_err(|cause| ConfigError::Write { path: self.0.clone(), cause })
    }

    /// Creates the directory and the admin token, if they do not exist.
    pub fn initialize(&self) -> Result<(), ConfigError> {
        self.create_directory()?;
        let path = self.admin_token_path();
        if !path.exists() {
            create_if_absent(
                &path,
                format!("{}\n", random::generate_hex::<ADMIN_TOKEN_BYTES>()).as_bytes(),
                PRIVATE_FILE_MODE,
            )?;
        }
        Ok(())
    }

    /// Returns the directory's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the policy at `explicit_path`, or otherwise the optional one in this directory. The working directory is
    /// never searched, because an agent can write to it.
    pub fn resolve_policy_file(&self, explicit_path: Option<PathBuf>) -> PolicyFile {
        let is_required = explicit_path.is_some();
        PolicyFile {
            is_required,
            ..PolicyFile::from_path(explicit_path.unwrap_or_else(|| self.0.join("sentinel.toml")))
        }
    }

    /// Returns the path of the CA certificate.
    pub fn ca_certificate_path(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// Returns the path of the CA's private key.
    pub fn ca_key_path(&self) -> PathBuf {
        self.0.join("ca.key")
    }

    /// Returns the directory that a sandboxed agent may read, which contains the CA bundle and the shims.
    pub fn public_directory(&self) -> PathBuf {
        self.0.join("public")
    }

    /// Returns the path of the bundle of the CA and the system roots, for tools whose setting replaces their trust
    /// store.
    pub fn ca_bundle_path(&self) -> PathBuf {
        self.public_directory().join(CA_BUNDLE_FILE_NAME)
    }

    /// Returns the liveness locks of the processes that use this home.
    pub fn liveness_locks(&self) -> LivenessLocks {
        LivenessLocks(self.0.join("live"))
    }

    /// Returns the path of the SQLite ledger.
    pub fn ledger_path(&self) -> PathBuf {
        self.0.join("ledger.db")
    }

    /// Returns the path of the admin API token.
    pub fn admin_token_path(&self) -> PathBuf {
        self.0.join("admin.token")
    }

    /// Reads the admin API token. Fails if the file is unreadable or empty.
    pub fn read_admin_token(&self) -> Result<SecretString, ConfigError> {
        let path = self.admin_token_path();
        match read_text(&path) {
            Ok(text) if text.trim().is_empty() => Err(ConfigError::MissingOrEmpty(path)),
            Ok(text) => Ok(SecretString::new(text.trim())),
            Err(cause) => Err(ConfigError::Read { path, cause }),
        }
    }
}

/// Atomically creates `path` with `content` and `mode`, unless it exists. Returns whether it was created.
pub fn create_if_absent(path: &Path, content: &[u8], mode: u32) -> Result<bool, ConfigError> {
    match write_temporary_file(path, content, Permissions::from_mode(mode))
        .and_then(|file| Ok(file.persist_noclobber(path)?))
    {
        Ok(_) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(cause) => Err(ConfigError::Write { path: path.to_owned(), cause }),
    }
}

/// Atomically replaces `path` with `content`. An existing file keeps its permissions, and a new one gets `mode`.
pub fn replace_atomically(path: &Path, content: &[u8], mode: u32) -> Result<(), ConfigError> {
    let permissions = fs::metadata(path).map_or(Permissions::from_mode(mode), |metadata| metadata.permissions());
    let result = write_temporary_file(path, content, permissions).and_then(|file| Ok(file.persist(path)?));
    result.map(drop).map_err(|cause| ConfigError::Write { path: path.to_owned(), cause })
}

/// Writes `content` to `path` without replacing its inode. A sandbox protects the existing file from an agent, and
/// would not protect a new file of the same name.
pub fn overwrite_in_place(path: &Path, content: &[u8]) -> Result<(), ConfigError> {
    if create_if_absent(path, content, PRIVATE_FILE_MODE).unwrap_or(false) {
        return Ok(());
    }
    write_existing_file(path, content).map_err(|cause| ConfigError::Write { path: path.to_owned(), cause })
}

fn write_existing_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    file.write_all(content)?;
    file.set_len(content.len() as u64)?;
    file.sync_all()
}

/// Writes and syncs a temporary file in the same directory as `path`.
fn write_temporary_file(path: &Path, content: &[u8], permissions: Permissions) -> io::Result<tempfile::NamedTempFile> {
    let mut file = tempfile::NamedTempFile::new_in(get_parent_directory(path))?;
    file.write_all(content)?;
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Takes an advisory lock on the parent directory of `path`, which excludes other sentinel processes until the returned
/// file is dropped.
pub fn lock_parent_directory(path: &Path) -> Result<File, ConfigError> {
    let directory = get_parent_directory(path);
    File::open(directory)
        .and_then(|handle| handle.lock().map(|()| handle))
        .map_err(|cause| ConfigError::Write { path: directory.to_owned(), cause })
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes `content` to `path` without syncing it to disk. Readers never see a partial file.
pub fn write_cache_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let directory = get_parent_directory(path);
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    // Removing the old file first avoids the flush that ext4 performs when a rename replaces a file.
    let _ = fs::remove_file(path);
    file.persist(path)?;
    Ok(())
}
