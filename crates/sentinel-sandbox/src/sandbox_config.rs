//! The configuration of a sandbox, and the fixed addresses in its network.

use std::{
    ffi::OsString,
    net::{Ipv4Addr, SocketAddrV4},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

/// The proxy's address in the sandbox.
///
/// A server bound to `0.0.0.0` conflicts with every address, so the port is one that neither a development server nor
/// the kernel's ephemeral range uses.
pub const PROXY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 84, 2, 1), 842);

/// The address at which sentinel's commands in the sandbox reach the control server outside.
pub const CONTROL_ADDRESS: SocketAddrV4 = SocketAddrV4::new(*PROXY_ADDRESS.ip(), 841);

/// A command and the restrictions to apply to it.
///
/// Paths may be relative or contain symlinks. Each must exist, unless the command has no permission to create it.
/// Protection applies to the file that exists at startup, not to one that replaces it from outside, so prefer
/// directories.
// `Debug` is not derived because `env` holds secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SandboxConfig {
    /// The program, which is looked up in the `PATH` of `env`, and its arguments.
    pub argv: Vec<OsString>,
    /// The command's complete environment.
    pub env: Vec<(OsString, OsString)>,
    /// Files and directories that the command can neither read nor modify.
    #[serde(with = "non_utf8_paths")]
    pub hidden_paths: Vec<PathBuf>,
    /// Files and directories that the command cannot modify. One under a hidden directory stays hidden. The running
    /// binary is always included.
    #[serde(with = "non_utf8_paths")]
    pub read_only_paths: Vec<PathBuf>,
    /// Read-only paths that stay readable even under a hidden directory.
    #[serde(with = "non_utf8_paths")]
    pub public_paths: Vec<PathBuf>,
    /// The path of a PEM bundle to mount over the system trust store, for programs that ignore the CA variables.
    pub trust_store: Option<OsString>,
    /// The `localhost` ports that get a [`SandboxListenerKind::Local`] listener.
    pub allowed_local_ports: Vec<u16>,
    /// The hosts (ASCII names or IP literals) and ports that get a [`SandboxListenerKind::Tcp`] listener.
    pub allowed_tcp_endpoints: Vec<(String, u16)>,
}

/// The destination that the command intends to reach when it connects to a listener.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SandboxListenerKind {
    /// The proxy, at [`PROXY_ADDRESS`].
    Proxy,
    /// The control server, at [`CONTROL_ADDRESS`].
    Control,
    /// Any host, which the connection identifies by SNI or by its `Host` header.
    Capture {
        /// The destination port: 80 or 443.
        port: u16,
    },
    /// An entry of [`SandboxConfig::allowed_local_ports`].
    Local {
        /// The port on the host's loopback interface.
        port: u16,
    },
    /// An entry of [`SandboxConfig::allowed_tcp_endpoints`]. One on port 80 or 443 takes precedence over `Capture`.
    Tcp {
        /// The host, spelled as in the configuration.
        host: String,
        /// The destination port.
        port: u16,
    },
}

/// Serializes paths as `OsString`s, because serde rejects a `PathBuf` that is not UTF-8.
mod non_utf8_paths {
    use std::{ffi::OsString, path::PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(paths.iter().map(|path| path.as_os_str()))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::<OsString>::deserialize(deserializer)?.into_iter().map(PathBuf::from).collect())
    }
}
