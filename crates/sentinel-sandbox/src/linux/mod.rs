//! The caller's side of sandbox setup: spawns the supervisor, writes its id maps and receives the listeners.

mod channel;
mod descriptors;
mod dns;
mod error_context;
mod kernel_filesystems;
mod mount_layout;
mod mounts;
mod network;
mod paths;
mod privileges;
mod reaper;
mod seccomp;
mod signals;
mod sockets;
mod supervisor;
mod terminal;

use std::{
    env, fs, io,
    net::TcpListener,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::{self, Child, Command},
};

use channel::IpcChannel;
use error_context::SandboxResultExt;
use rustix::{
    io::{Errno, FdFlags, fcntl_setfd},
    process::{getegid, geteuid},
};
use serde::{Deserialize, Serialize};

use crate::{SandboxConfig, SandboxError, SandboxListenerKind, SandboxSetupStep, SandboxedProcess};

/// The supervisor's `argv[0]`. Its only argument is the descriptor number of its channel.
const SUPERVISOR_ARGV0: &str = "sentinel-confine";

/// A message that the supervisor or the reaper sends to the caller during setup.
#[derive(Serialize, Deserialize)]
enum SandboxSetupMessage {
    /// The namespaces exist, and the supervisor is waiting for its id maps.
    NamespacesCreated,
    /// A listener is bound. Its descriptor accompanies the message.
    Listener(SandboxListenerKind),
    /// The command has been executed.
    Started,
    Failed(SandboxError),
}

/// Spawns the supervisor and completes the setup of the sandbox that `config` describes.
pub(crate) fn launch_sandbox(config: SandboxConfig) -> Result<SandboxedProcess, SandboxError> {
    let (channel, mut child) = spawn_supervisor().with_step(SandboxSetupStep::Start)?;
    match run_setup_handshake(&channel, &child, &config) {
        Ok(listeners) => Ok(SandboxedProcess { child, listeners }),
        Err(error) => {
            // Closing the channel makes a supervisor that is still in setup restore the terminal and exit.
            drop(channel);
            let _ = child.wait();
            Err(error)
        }
    }
}

/// Runs the supervisor and never returns if `argv[0]` is [`SUPERVISOR_ARGV0`].
pub(crate) fn run_supervisor_if_requested() {
    let mut args = env::args_os();
    if args.next().is_none_or(|name| name != SUPERVISOR_ARGV0) {
        return;
    }

    let raw_fd = args.next().and_then(|argument| argument.to_str()?.parse::<RawFd>().ok());
    let is_open = |raw_fd: &RawFd| fs::read_link(format!("/proc/self/fd/{raw_fd}")).is_ok();
    let Some(raw_fd) = raw_fd.filter(is_open) else { process::exit(1) };
    // SAFETY: the descriptor is open, and no other code in this process has run that could own it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(raw_fd) };
    supervisor::run_supervisor(IpcChannel::from(descriptor))
}

fn spawn_supervisor() -> io::Result<(IpcChannel, Child)> {
    let (caller_end, supervisor_end) = IpcChannel::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0(SUPERVISOR_ARGV0).arg(supervisor_end.as_fd().as_raw_fd().to_string());

    // The reaper inherits this environment and runs in the sandbox, so it must not receive the caller's secrets.
    let inherited_names = sockets::SOCKET_PATH_ENV_VARS.into_iter().chain(["LD_LIBRARY_PATH"]);
    command.env_clear().envs(inherited_names.filter_map(|name| Some((name, env::var_os(name)?))));

    // SAFETY: the closure makes one async-signal-safe system call.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&supervisor_end, FdFlags::empty())?)) };
    Ok((caller_end, command.spawn()?))
}

/// Sends `config`, acknowledges each setup message, and returns the listeners once the command has started.
fn run_setup_handshake(
    channel: &IpcChannel,
    supervisor: &Child,
    config: &SandboxConfig,
) -> Result<Vec<(SandboxListenerKind, TcpListener)>, SandboxError> {
    channel.send(config).with_step(SandboxSetupStep::Start)?;
    let mut listeners = Vec::new();
    loop {
        let (message, descriptor) = channel.receive_with_descriptor().with_step(SandboxSetupStep::Start)?;
        match message {
            SandboxSetupMessage::NamespacesCreated => {
                write_id_maps(supervisor.id()).with_step(SandboxSetupStep::IdMapping)?;
            }
            SandboxSetupMessage::Listener(kind) => {
                // The kernel discards the descriptor if the receiver is at its limit of open files.
                let descriptor = descriptor.ok_or(Errno::MFILE).with_step(SandboxSetupStep::Start)?;
                listeners.push((kind, descriptor.into()));
            }
            SandboxSetupMessage::Started => return Ok(listeners),
            SandboxSetupMessage::Failed(error) => return Err(error),
        }
        channel.send(&()).with_step(SandboxSetupStep::Start)?;
    }
}

/// Writes identity mappings for the user namespace of `supervisor_pid`.
///
/// Root maps every id, so that it can still access other users' files. Any other user maps only its own id, which is
/// all that the kernel permits.
fn write_id_maps(supervisor_pid: u32) -> io::Result<()> {
    let write_proc_file = |name: &str, text: &str| fs::write(format!("/proc/{supervisor_pid}/{name}"), text);
    let try_map_all_ids = |name: &str| -> io::Result<bool> {
        let identity_map = build_identity_map(&fs::read_to_string(format!("/proc/self/{name}"))?);
        Ok(geteuid().is_root() && write_proc_file(name, &identity_map).is_ok())
    };

    if !try_map_all_ids("uid_map")? {
        write_proc_file("uid_map", &format!("{0} {0} 1", geteuid().as_raw()))?;
    }
    if !try_map_all_ids("gid_map")? {
        write_proc_file("setgroups", "deny")?;
        write_proc_file("gid_map", &format!("{0} {0} 1", getegid().as_raw()))?;
    }
    Ok(())
}

/// Returns an id map that maps each range of `caller_map` to itself.
fn build_identity_map(caller_map: &str) -> String {
    let map_range = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [first_id, _, id_count] => Some(format!("{first_id} {first_id} {id_count}\n")),
        _ => None,
    };
    caller_map.lines().filter_map(map_range).collect()
}
