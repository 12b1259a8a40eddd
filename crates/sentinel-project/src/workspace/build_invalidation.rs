//! Build tools detect changed sources by modification time. This module makes them notice the edits that they would
//! miss.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

/// Forces a rebuild of `path`, whose content has changed since the last check. Returns whether its modification time
/// was updated.
pub(crate) fn invalidate_build_cache(path: &Path) -> bool {
    // Python compares modification times in whole seconds, so its bytecode is deleted.
    if path.extension().is_some_and(|extension| extension == "py")
        && let Some(stem) = path.file_stem()
    {
        let bytecode_files = fs::read_dir(path.with_file_name("__pycache__")).into_iter().flatten().flatten();
        let prefix = format!("{}.", stem.to_string_lossy());
        for stale in bytecode_files.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)) {
            let _ = fs::remove_file(stale.path());
        }
    }
    // A file that was moved into place or backdated looks older to make and cargo than their previous output.
    let is_backdated = path
        .symlink_metadata()
        .is_ok_and(|metadata| (metadata.mtime(), metadata.mtime_nsec()) < (metadata.ctime(), metadata.ctime_nsec()));
    let build_timespec = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let now = Timestamps { last_access: build_timespec(UTIME_OMIT), last_modification: build_timespec(UTIME_NOW) };
    is_backdated && rustix::fs::utimensat(CWD, path, &now, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}
