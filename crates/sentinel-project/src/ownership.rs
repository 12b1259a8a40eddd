//! Preserves a file's owner when the file is replaced by a rename.

use std::{fs::File, os::unix::fs::fchown};

/// Gives `file` the owner `uid` and the group `gid`, as far as permitted. Only root may change the owner, so for other
/// users this falls back to changing the group alone.
pub(crate) fn copy_ownership(file: &File, uid: u32, gid: u32) {
    if fchown(file, Some(uid), Some(gid)).is_err() {
        let _ = fchown(file, None, Some(gid));
    }
}
