//! The mount operations from which the sandbox is built. Every error includes the path.

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::symlink,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, open, statvfs},
    mount::{MountFlags, mount, mount_bind_recursive, mount_remount},
};

use super::{
    error_context::SandboxResultExt,
    paths::{HostMountTable, PathResolution, VisitedPath, is_under_any},
};

/// An `O_PATH` descriptor, which keeps a file, directory or symlink accessible after its path is masked.
pub(super) struct PathDescriptor(OwnedFd);

impl PathDescriptor {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).map(Self).with_path(path)
    }

    /// Returns the path in `/proc` that refers to this descriptor.
    pub(super) fn to_proc_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Recursively bind-mounts `source` at `target`. A symlink at `target` is mounted over, not followed.
pub(super) fn bind_mount(source: &Path, target: &Path) -> io::Result<()> {
    mount_bind_recursive(source, PathDescriptor::open(target)?.to_proc_path()).with_path(target)
}

/// Bind-mounts `source` at `target`, creating the mount point if needed. `target` must be on one of the sandbox's own
/// file systems.
pub(super) fn create_and_bind_mount(source: &Path, target: &Path) -> io::Result<()> {
    if !target.exists() {
        if source.is_dir() {
            fs::create_dir(target).with_path(target)?;
        } else {
            File::create_new(target).with_path(target)?;
        }
    }
    bind_mount(source, target)
}

/// Mounts an empty tmpfs with the permissions `mode` over the directory `path`.
pub(super) fn mount_empty_tmpfs(path: &Path, mode: u32) -> io::Result<()> {
    let options = CString::new(format!("mode={mode:o}"))?;
    mount("sentinel", path, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options).with_path(path)
}

/// Masks `path`: a directory with an empty one that has the permissions `directory_mode`, and anything else as
/// [`mask_file`] does.
pub(super) fn mask_path(path: &Path, directory_mode: u32) -> io::Result<()> {
    if path.is_dir() { mount_empty_tmpfs(path, directory_mode) } else { mask_file(path) }
}

/// Masks the non-directory `path` with a device node that not even root can open.
pub(super) fn mask_file(path: &Path) -> io::Result<()> {
    bind_mount(Path::new("/dev/null"), path)?;
    add_mount_flags(path, MountFlags::RDONLY | MountFlags::NODEV)
}

/// Makes `path` read-only, along with each mount that `mount_table` lists under it.
pub(super) fn mount_read_only(path: &Path, mount_table: &HostMountTable) -> io::Result<()> {
    bind_mount(path, path)?;
    add_mount_flags(path, MountFlags::RDONLY)?;
    mount_table
        .list_mounts_under(path)
        .try_for_each(|mount| add_mount_flags_if_visible(&mount.mount_point, MountFlags::RDONLY))
}

/// Adds `flags` to the mount at `path`.
pub(super) fn add_mount_flags(path: &Path, flags: MountFlags) -> io::Result<()> {
    // The kernel rejects a remount that clears a flag set by the host. `statvfs` reports these four flags with the
    // same values that `mount` takes.
    let lockable_flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let reported_flags = statvfs(path).with_path(path)?.f_flag.bits() as u32;
    let current_flags = MountFlags::from_bits_retain(reported_flags) & lockable_flags;
    if current_flags.contains(flags) {
        return Ok(());
    }
    mount_remount(path, MountFlags::BIND | current_flags | flags, "").with_path(path)
}

/// Adds `flags` to a mount from the host's mount table.
///
/// Succeeds without effect if `mount_point` is now beneath another mount or in a directory that cannot be searched,
/// because the command cannot access it either.
pub(super) fn add_mount_flags_if_visible(mount_point: &Path, flags: MountFlags) -> io::Result<()> {
    match add_mount_flags(mount_point, flags) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput || statvfs(mount_point).is_err() => Ok(()),
        result => result,
    }
}

/// Calls `operation` on each of `paths`, and ignores `NotFound`: a path may already be masked, or may be removed on
/// the host at any time.
pub(super) fn for_each_existing_path<'a>(
    paths: impl IntoIterator<Item = &'a PathBuf>,
    operation: impl Fn(&Path) -> io::Result<()>,
) -> io::Result<()> {
    paths.into_iter().try_for_each(|path| match operation(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    })
}

/// Calls `mask`, which mounts empty directories over `directories`, and then makes each of `preserved_paths` resolve
/// to the same file as before.
pub(super) fn mask_directories_except(
    directories: &[PathBuf],
    preserved_paths: &[PathResolution],
    mask: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let mut affected_paths: Vec<_> = preserved_paths
        .iter()
        .filter(|resolution| resolution.visited_paths.iter().any(|visited| is_under_any(&visited.path, directories)))
        .filter_map(|resolution| Some((resolution, PathDescriptor::open(&resolution.resolved_path).ok()?)))
        .collect();
    affected_paths.sort_by_key(|(resolution, _)| &resolution.resolved_path);

    mask()?;

    for (resolution, source) in affected_paths {
        let target = &resolution.resolved_path;
        for visited in &resolution.visited_paths {
            if visited.path != *target && is_under_any(&visited.path, directories) {
                recreate_path_component(visited)?;
            }
        }
        if is_under_any(target, directories) && !directories.contains(target) {
            create_and_bind_mount(&source.to_proc_path(), target)?;
        }
    }
    Ok(())
}

/// Creates the directory or symlink `visited` in the empty directory that masks it, unless it already exists.
fn recreate_path_component(visited: &VisitedPath) -> io::Result<()> {
    let path = &visited.path;
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    match &visited.symlink_target {
        Some(target) => symlink(target, path).with_path(path),
        None => fs::create_dir(path).with_path(path),
    }
}
