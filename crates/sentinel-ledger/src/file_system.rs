//! Detects a SQLite ledger on a network file system.
//!
//! SQLite's write-ahead log is coordinated through shared memory and file locks, neither of which is reliable there.
//! Processes on two machines could each spend the whole budget, or corrupt the file.

use std::path::Path;

use crate::error::LedgerErrorKind;

/// File system types as the mount table names them. `9p` and `virtiofs` are omitted because sandboxes and virtual
/// machines use them for storage that one kernel mounts.
const NETWORK_FILE_SYSTEMS: [&str; 24] = [
    "afpfs",
    "afs",
    "beegfs",
    "ceph",
    "cifs",
    "coda",
    "fuse.blobfuse2",
    "fuse.ceph-fuse",
    "fuse.gcsfuse",
    "fuse.glusterfs",
    "fuse.gvfsd-fuse",
    "fuse.juicefs",
    "fuse.rclone",
    "fuse.s3fs",
    "fuse.sshfs",
    "gfs2",
    "gpfs",
    "lustre",
    "nfs",
    "nfs4",
    "ocfs2",
    "smb3",
    "smbfs",
    "webdav",
];

/// Fails if `ledger_path`, or its directory when it does not exist yet, is on a network file system.
pub(crate) fn check_local_file_system(ledger_path: &Path) -> Result<(), LedgerErrorKind> {
    let file_system_type = get_file_system_type(ledger_path).or_else(|| get_file_system_type(ledger_path.parent()?));
    match file_system_type {
        Some(name) if NETWORK_FILE_SYSTEMS.contains(&name.as_str()) => Err(LedgerErrorKind::Unavailable(format!(
            "it is on a network file system ({name}), where SQLite's locking is unreliable; move the home directory to \
             a local disk and set SENTINEL_HOME, or set url under [ledger] to use PostgreSQL"
        ))),
        _ => Ok(()),
    }
}

#[cfg(not(target_vendor = "apple"))]
fn get_file_system_type(path: &Path) -> Option<String> {
    use rustix::fs::{major, minor, stat};

    let device_id = stat(path).ok()?.st_dev;
    let device = format!("{}:{}", major(device_id), minor(device_id));
    let mount = sentinel_util::mount_table::read_mounts().ok()?.into_iter().find(|mount| mount.device == device)?;
    Some(mount.filesystem_type)
}

#[cfg(target_vendor = "apple")]
fn get_file_system_type(path: &Path) -> Option<String> {
    let name = rustix::fs::statfs(path).ok()?.f_fstypename;
    Some(name.into_iter().take_while(|byte| *byte != 0).map(|byte| char::from(byte as u8)).collect())
}
