//! Prevents the command from inheriting file descriptors that would bypass the sandbox.
//!
//! A descriptor stays in the mount and network namespaces in which it was opened. A directory descriptor gives access
//! to every hidden path, a file can be reopened for writing through `/proc`, and most sockets can be reconnected.

use std::{
    fs,
    os::fd::{BorrowedFd, RawFd},
    path::Path,
};

use rustix::{
    fs::{FileType, OFlags, fcntl_getfl, fstat, major, minor},
    io::{FdFlags, fcntl_setfd},
    net::{
        AddressFamily, SocketType, getpeername,
        sockopt::{socket_acceptconn, socket_domain, socket_type},
    },
};

use super::{
    error_context::{SandboxResultExt, build_config_error},
    mount_layout::MountLayout,
};
use crate::{SandboxError, SandboxSetupStep};

const STANDARD_STREAM_NAMES: [&str; 3] = ["standard input", "standard output", "standard error"];
const MEMORY_DEVICE_MAJOR: u32 = 1;
/// The minor numbers of `/dev/null`, `/dev/zero`, `/dev/full`, `/dev/random` and `/dev/urandom`.
const SAFE_MEMORY_DEVICE_MINORS: [u32; 5] = [3, 5, 7, 8, 9];
/// The major and minor numbers of `/dev/ptmx`. The holder of a terminal's master side can inject input.
const PTY_MASTER_DEVICE: (u32, u32) = (5, 2);

/// Sets close-on-exec on every descriptor that is unsafe to inherit.
///
/// Fails if a standard stream is unsafe, because the command cannot run without it.
pub(super) fn restrict_inherited_descriptors(layout: &MountLayout) -> Result<(), SandboxError> {
    for entry in fs::read_dir("/proc/self/fd").with_step(SandboxSetupStep::Start)? {
        let entry = entry.with_step(SandboxSetupStep::Start)?;
        let Some(raw_fd) = entry.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()) else { continue };
        let target = fs::read_link(entry.path()).with_step(SandboxSetupStep::Start)?;
        // SAFETY: the kernel has just listed the descriptor, and the only thread closes none during this loop.
        let descriptor = unsafe { BorrowedFd::borrow_raw(raw_fd) };

        let stream_name = STANDARD_STREAM_NAMES.get(raw_fd as usize);
        if is_safe_to_inherit(descriptor, &target, stream_name.is_some(), layout).unwrap_or(false) {
            continue;
        }
        if let Some(stream_name) = stream_name {
            let reason = format!("{stream_name} is {}, which would bypass the sandbox", target.display());
            let hint = "Connect it through a pipe instead.";
            return Err(build_config_error(SandboxSetupStep::Descriptors, reason, hint));
        }
        fcntl_setfd(descriptor, FdFlags::CLOEXEC).with_step(SandboxSetupStep::Start)?;
    }
    Ok(())
}

/// Returns whether the command may inherit `descriptor`, whose link in `/proc/self/fd` points to `target`.
fn is_safe_to_inherit(
    descriptor: BorrowedFd,
    target: &Path,
    is_standard_stream: bool,
    layout: &MountLayout,
) -> rustix::io::Result<bool> {
    let stat = fstat(descriptor)?;
    let flags = fcntl_getfl(descriptor)?;
    if flags.contains(OFlags::PATH) {
        return Ok(false);
    }

    // The target of a namespace, pidfd or other anonymous descriptor is not an absolute path.
    let is_kernel_object = !target.has_root() || target.starts_with("/proc") || target.starts_with("/sys");
    let device_major = major(stat.st_rdev);
    let device_minor = minor(stat.st_rdev);
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::Fifo => true,
        FileType::RegularFile if is_kernel_object => false,
        // The owner may deliberately redirect output to a log in a protected directory.
        FileType::RegularFile => !layout.is_protected(target) || (is_standard_stream && flags.contains(OFlags::WRONLY)),
        FileType::CharacterDevice if device_major == MEMORY_DEVICE_MAJOR => {
            SAFE_MEMORY_DEVICE_MINORS.contains(&device_minor)
        }
        FileType::CharacterDevice => {
            rustix::termios::isatty(descriptor) && (device_major, device_minor) != PTY_MASTER_DEVICE
        }
        // Node.js and systemd give their children connected Unix sockets instead of pipes.
        FileType::Socket => is_standard_stream && is_connected_unix_socket(descriptor)?,
        _ => false,
    })
}

/// Returns whether `socket` is a connection-oriented Unix socket with a peer, which cannot be reconnected.
fn is_connected_unix_socket(socket: BorrowedFd) -> rustix::io::Result<bool> {
    Ok(socket_domain(socket)? == AddressFamily::UNIX
        && socket_type(socket)? != SocketType::DGRAM
        && !socket_acceptconn(socket)?
        && getpeername(socket).is_ok())
}
