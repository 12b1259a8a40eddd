//! Replaces `/proc` and `/dev` and makes `/sys` read-only, so that they expose no other process, disk or terminal.

use std::{
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::symlink,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, open},
    mount::{MountFlags, mount},
    process::geteuid,
};

use super::{
    error_context::SandboxResultExt,
    mounts::{self, PathDescriptor},
    paths::HostMountTable,
};

/// The entries of `/dev` that programs need, or that give no access to disks, input devices or a network.
const ALLOWED_DEVICES: [&str; 14] = [
    "null",
    "zero",
    "full",
    "random",
    "urandom",
    "tty",
    "shm",
    "hugepages",
    "kvm",
    "snd",
    "dri",
    "kfd",
    "dxg",
    "accel",
];
const ALLOWED_DEVICE_PREFIXES: [&str; 2] = ["nvidia", "video"];
const DEV_SYMLINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// File systems that expose the host's processes and devices if they are also mounted elsewhere, such as in a chroot.
const MASKED_FILESYSTEM_TYPES: [&str; 3] = ["proc", "devtmpfs", "devpts"];
/// File systems whose files configure the kernel.
const READ_ONLY_FILESYSTEM_TYPES: [&str; 10] =
    ["sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "binfmt_misc", "bpf", "configfs", "securityfs", "efivarfs"];

/// Mounts a `/proc` that lists only the sandbox's processes.
pub(super) fn replace_proc() -> io::Result<()> {
    Ok(mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)?)
}

/// Replaces `/dev` and restricts the kernel file systems in `mount_table`.
///
/// Returns a terminal descriptor that must stay open while the command runs.
pub(super) fn restrict_kernel_filesystems(mount_table: &HostMountTable) -> io::Result<Option<OwnedFd>> {
    // The kernel refuses to rename or delete a mount point only if it is mounted in the caller's namespace. In a mount
    // namespace of its own, the command could detach every mount and then rename or delete a protected path through a
    // directory descriptor that it opened earlier.
    let namespace_limit = Path::new("/proc/sys/user/max_mnt_namespaces");
    fs::write(namespace_limit, "0").with_path(namespace_limit)?;

    let is_root = geteuid().is_root();
    let reserved_terminal = replace_dev()?;
    for mount in mount_table.mounts.iter().filter(|mount| mount.filesystem_type != "autofs") {
        let mount_point = &mount.mount_point;
        let filesystem_type = mount.filesystem_type.as_str();
        if mount_point.starts_with("/proc") || mount_point.starts_with("/dev") {
            continue;
        }
        if MASKED_FILESYSTEM_TYPES.contains(&filesystem_type) && mount_point.exists() {
            mounts::mask_path(mount_point, 0o555)?;
        } else if READ_ONLY_FILESYSTEM_TYPES.contains(&filesystem_type) || mount_point.starts_with("/sys") {
            mounts::add_mount_flags_if_visible(mount_point, MountFlags::RDONLY)?;
        } else if is_root {
            // A block device node can exist in any directory.
            mounts::add_mount_flags_if_visible(mount_point, MountFlags::NODEV)?;
        }
    }
    if is_root {
        make_proc_read_only()?;
    }
    Ok(reserved_terminal)
}

/// Makes the kernel settings in `/proc` read-only. Many require only user id 0, and no capability.
fn make_proc_read_only() -> io::Result<()> {
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if entry.file_name() != "1" && !entry.file_type()?.is_symlink() {
            mounts::mount_read_only(&entry.path(), &HostMountTable::default())?;
        }
    }
    Ok(())
}

/// Mounts a `/dev` with only the allowed devices, and returns the descriptor from [`preserve_terminal_path`].
fn replace_dev() -> io::Result<Option<OwnedFd>> {
    let dev = Path::new("/dev");
    let host_dev = PathDescriptor::open(dev)?;
    mounts::mount_empty_tmpfs(dev, 0o755)?;
    for entry in fs::read_dir(host_dev.to_proc_path())? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_allowed = ALLOWED_DEVICES.contains(&name.as_str())
            || ALLOWED_DEVICE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if is_allowed && entry.path().exists() {
            mounts::create_and_bind_mount(&entry.path(), &dev.join(name))?;
        }
    }
    for (name, target) in DEV_SYMLINKS {
        symlink(target, dev.join(name))?;
    }

    // A new devpts instance hides the owner's other terminals, whose input any process that opens them could read.
    let pts = dev.join("pts");
    fs::create_dir(&pts)?;
    mount("devpts", &pts, "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, c"newinstance,ptmxmode=0666,mode=0620")
        .with_path(&pts)?;
    // The command inherits its terminal's descriptor, so a failure affects only programs that open it by path.
    Ok(preserve_terminal_path(&host_dev).unwrap_or_default())
}

/// Mounts the command's terminal at its original path, which `tty` prints and `GPG_TTY` holds.
///
/// Returns the master descriptor that keeps that path allocated, if it is in `/dev/pts`.
fn preserve_terminal_path(host_dev: &PathDescriptor) -> io::Result<Option<OwnedFd>> {
    let terminal_path = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter(|descriptor| rustix::termios::isatty(descriptor))
        .find_map(get_descriptor_path);
    let Some(path) = terminal_path else { return Ok(None) };
    let source = host_dev.to_proc_path().join(path.strip_prefix("/dev").map_err(io::Error::other)?);

    // An entry in /dev/pts exists only while that terminal is open, and the kernel allocates the lowest free number.
    let mut masters = Vec::new();
    while path.starts_with("/dev/pts") && !path.exists() {
        masters.push(open("/dev/ptmx", OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?);
    }
    mounts::create_and_bind_mount(&source, &path)?;
    Ok(masters.pop())
}

fn get_descriptor_path(descriptor: BorrowedFd) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", descriptor.as_raw_fd())).ok()
}
