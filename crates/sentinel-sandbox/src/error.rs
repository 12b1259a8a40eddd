//! Errors that prevent a sandboxed command from starting.

use std::{ffi::OsStr, fmt, io};

use serde::{Deserialize, Serialize};

/// The reason that a command did not start. No process is left running after any of these.
///
/// Causes are stored as text because the error is serialized from the supervisor process to its caller.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum SandboxError {
    /// The operating system does not support or permit the sandbox.
    #[error("the sandbox is unavailable: cannot {step}: {reason}")]
    Unavailable {
        /// The setup step that failed.
        step: SandboxSetupStep,
        /// The operating system's error message.
        reason: String,
        /// Instructions for making the sandbox available.
        hint: String,
    },
    /// The sandbox cannot be enforced with the configured paths, ports or inherited descriptors.
    #[error("cannot {step}: {reason}")]
    InvalidConfig {
        /// The setup step that failed.
        step: SandboxSetupStep,
        /// The offending value and what is wrong with it.
        reason: String,
        /// Instructions for correcting the configuration.
        hint: String,
    },
    /// The program does not exist. Shells exit with 127 in this case.
    #[error("{command}: command not found")]
    CommandNotFound {
        /// The program name as it was given.
        command: String,
    },
    /// The program exists but cannot be executed. Shells exit with 126 in this case.
    #[error("{command}: cannot execute: {reason}")]
    NotExecutable {
        /// The program name as it was given.
        command: String,
        /// The operating system's error message.
        reason: String,
    },
}

impl SandboxError {
    /// Classifies the `error` that spawning `program` returned.
    pub fn from_spawn_error(program: &OsStr, error: &io::Error) -> Self {
        let command = program.to_string_lossy().into_owned();
        match error.kind() {
            io::ErrorKind::NotFound => Self::CommandNotFound { command },
            _ => Self::NotExecutable { command, reason: error.to_string() },
        }
    }

    /// Returns instructions for the user, in complete sentences, if the error has any.
    pub fn hint(&self) -> Option<&str> {
        match self {
            Self::Unavailable { hint, .. } | Self::InvalidConfig { hint, .. } => Some(hint),
            Self::CommandNotFound { .. } | Self::NotExecutable { .. } => None,
        }
    }
}

/// A step of sandbox setup. It displays as a verb phrase that follows "cannot".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SandboxSetupStep {
    /// Spawning the supervisor and exchanging messages with it.
    Start,
    /// Resolving the protected paths.
    Paths,
    /// Checking the file descriptors that the command would inherit.
    Descriptors,
    /// Creating the namespaces.
    Namespaces,
    /// Writing the user and group id maps.
    IdMapping,
    /// Configuring the loopback interface and the DNS server.
    Network,
    /// Binding the listeners in the network namespace.
    Listeners,
    /// Mounting `/proc` for the PID namespace.
    ProcMount,
    /// Creating all other mounts.
    Mounts,
    /// Changing to the working directory.
    WorkingDirectory,
    /// Dropping capabilities and installing the seccomp filter.
    Privileges,
}

impl fmt::Display for SandboxSetupStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Start => "start the sandbox supervisor",
            Self::Paths => "protect a path",
            Self::Descriptors => "pass on the open file descriptors",
            Self::Namespaces => "create namespaces",
            Self::IdMapping => "map user and group ids",
            Self::Network => "set up the private network",
            Self::Listeners => "listen inside the private network",
            Self::ProcMount => "mount a private /proc",
            Self::Mounts => "set up the private mounts",
            Self::WorkingDirectory => "enter the working directory",
            Self::Privileges => "drop privileges",
        })
    }
}
