//! Runs a command in a sandbox whose only network access is a set of listeners that the caller accepts on.
//!
//! The command keeps its user id, its files and its terminal. It loses the host's network, the paths that
//! [`SandboxConfig`] protects, the Unix sockets of services that could start a process outside, and visibility of all
//! other processes. Either every restriction applies or the command does not start. The sandbox restricts egress and
//! is not a general file system sandbox: the command can still write a file that a process outside later executes.
//!
//! ```text
//! caller ─ supervisor ─┬─ reaper ─ command
//!                      └ new user, mount, network, PID and IPC namespaces
//! ```
//!
//! The supervisor is this binary, executed again. To the caller it is an ordinary child process that forwards signals
//! to the command and exits with the command's status. The reaper is PID 1 in the sandbox. It completes the setup and
//! answers DNS queries.
//!
//! [`process`] runs a command without a sandbox, with a timeout and an output limit.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]
#![allow(unsafe_code)]

mod error;
#[cfg(target_os = "linux")]
mod linux;
pub mod process;
mod sandbox_config;
mod wait;

use std::{net::TcpListener, path::Path, process::Child};

pub use error::{SandboxError, SandboxSetupStep};
#[cfg(target_os = "linux")]
use linux::launch_sandbox;
pub use sandbox_config::{CONTROL_ADDRESS, PROXY_ADDRESS, SandboxConfig, SandboxListenerKind};
pub use wait::{exit_with_status, wait_forwarding_signals};

/// Holds the sources of generated mounts. It is in the sandbox's `/dev`, and is masked before the command starts.
const STAGING_DIRECTORY: &str = "/dev/.sentinel";

/// A command that is running in a sandbox.
#[derive(Debug)]
pub struct SandboxedProcess {
    /// The supervisor process, to pass to [`wait_forwarding_signals`]. Killing it kills every process in the sandbox.
    pub child: Child,
    /// The blocking listeners in the sandbox's network. Several may have the same kind.
    pub listeners: Vec<(SandboxListenerKind, TcpListener)>,
}

/// Runs the supervisor and never returns if [`spawn_sandboxed`] started this process; otherwise does nothing.
///
/// Call this first in `main`, before any thread or runtime starts.
pub fn run_supervisor_if_requested() {
    #[cfg(target_os = "linux")]
    linux::run_supervisor_if_requested();
}

/// Returns whether this process runs in a sandbox, regardless of its environment variables.
pub fn is_sandboxed() -> bool {
    Path::new(STAGING_DIRECTORY).exists()
}

/// Starts the command in `config`, and returns once it has been executed.
///
/// Blocks for a few milliseconds. Any thread may call it.
pub fn spawn_sandboxed(config: SandboxConfig) -> Result<SandboxedProcess, SandboxError> {
    if config.argv.is_empty() {
        return Err(SandboxError::CommandNotFound { command: String::new() });
    }
    launch_sandbox(config)
}

/// Checks that the sandbox works on this system by setting one up without a command.
pub fn probe_sandbox_support() -> Result<(), SandboxError> {
    let mut sandbox = launch_sandbox(SandboxConfig::default())?;
    // Setup has succeeded, so the supervisor's exit status is irrelevant.
    let _ = sandbox.child.wait();
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn launch_sandbox(_config: SandboxConfig) -> Result<SandboxedProcess, SandboxError> {
    Err(SandboxError::Unavailable {
        step: SandboxSetupStep::Namespaces,
        reason: format!("they are a feature of Linux, and this is {}", std::env::consts::OS),
        hint: "Run sentinel in a Linux virtual machine, or as a sidecar to the agent's container.".into(),
    })
}
