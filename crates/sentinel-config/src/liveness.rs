//! Liveness markers for processes. Each is a locked file, which the kernel unlocks however the process exits.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use alloy_primitives::hex;
use sentinel_core::host::HostPort;
use sha2::{Digest, Sha256};

/// The directory that contains the lock files of one home's processes.
#[derive(Clone)]
pub struct LivenessLocks(pub PathBuf);

/// A held lock. Dropping it releases the lock and removes the file.
pub struct LivenessGuard {
    _lock: File,
    path: PathBuf,
}

impl LivenessLocks {
    /// Creates and locks the file `name`, replacing any existing one.
    pub fn acquire(&self, name: &str) -> io::Result<LivenessGuard> {
        fs::create_dir_all(&self.0)?;
        // The file is locked before it is renamed into place, so it is never observed unlocked.
        let staged = tempfile::NamedTempFile::new_in(&self.0)?;
        let path = self.0.join(name);
        staged.as_file().lock()?;
        Ok(LivenessGuard { _lock: staged.persist(&path)?, path })
    }

    /// Returns whether a running process holds the lock `name`.
    pub fn is_held(&self, name: &str) -> bool {
        is_locked(&self.0.join(name))
    }

    /// Removes the unlocked files that killed processes left, among those whose names start with `prefix`. Such names
    /// must never be reused.
    pub fn remove_stale(&self, prefix: &str) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(prefix) && !is_locked(&entry.path()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// Returns the name of the lock that an admin server holds while it listens on `port`.
pub fn format_admin_port_lock_name(port: u16) -> String {
    format!("admin-{port}")
}

/// Returns the name of the additional lock held when `port` listens on a non-loopback address, as in a multi-host
/// deployment (a fleet).
pub fn format_fleet_port_lock_name(port: u16) -> String {
    format!("admin-{port}-fleet")
}

/// Returns the name of the lock for an `endpoint` at which an admin server is reachable. It is hashed, because a host
/// name can exceed the file name limit.
pub fn format_admin_endpoint_lock_name(endpoint: &HostPort) -> String {
    format!("admin-at-{}", hex::encode(&Sha256::digest(endpoint.to_string())[..16]))
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl Drop for LivenessGuard {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
