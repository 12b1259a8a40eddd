//! The `[mcp]` table: the upstream servers of `mcp proxy`, and how their tool calls are handled.

use std::{collections::BTreeMap, fmt, path::PathBuf, str::FromStr};

use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

use super::{AgentName, PolicyDuration, SecretString};
use crate::refusal::PolicyDecision;

/// The maximum length of a server ID. It leaves space for a digest in a DNS label.
const MAX_ID_BYTES: usize = 40;

/// The `[mcp]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpPolicy {
    /// The decision for a tool call in which no command, file or host is recognized.
    pub default_action: PolicyDecision,
    /// When tool names are prefixed with their server ID.
    pub tool_names: ToolNamingMode,
    /// Whether the tools of `sentinel mcp` are listed beside those of the servers.
    pub expose_sentinel_tools: bool,
    /// Whether the verification commands (checks) that sentinel's MCP tools run must be sandboxed.
    pub confine_checks: bool,
    /// The agent whose name and budget apply to checks that tools run.
    pub check_agent: Option<AgentName>,
    /// The timeout for a server's response to its first request.
    pub start_timeout: PolicyDuration,
    /// How long a server may send no message about a pending request.
    pub call_timeout: PolicyDuration,
    /// The servers to proxy.
    pub upstreams: Vec<McpUpstreamConfig>,
}

impl Default for McpPolicy {
    fn default() -> Self {
        Self {
            default_action: PolicyDecision::Allow,
            tool_names: ToolNamingMode::default(),
            expose_sentinel_tools: false,
            confine_checks: true,
            check_agent: None,
            start_timeout: PolicyDuration::from_secs(30),
            call_timeout: PolicyDuration::from_secs(120),
            upstreams: Vec::new(),
        }
    }
}

/// When a tool name is rewritten to `ID__NAME`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolNamingMode {
    /// Only names that collide are prefixed.
    #[default]
    PreserveUnlessCollision,
    /// Every name is prefixed.
    Prefix,
}

/// An MCP server that communicates over standard input and output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpUpstreamConfig {
    /// The identifier of the server.
    pub id: McpServerId,
    /// The program to run.
    pub command: String,
    /// The program's arguments.
    #[serde(default)]
    pub args: Vec<String>,
    /// The program's working directory.
    pub cwd: Option<PathBuf>,
    /// The program's environment variables. They may contain secrets, so they are never serialized, even for a process
    /// inside `sentinel run`.
    #[serde(default, skip_serializing)]
    pub env: BTreeMap<String, SecretString>,
    /// Overrides [`McpPolicy::start_timeout`] for this server.
    pub start_timeout: Option<PolicyDuration>,
}

/// A server ID of letters, digits, `_` and `-`, which is valid in both tool names and host names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct McpServerId(String);

/// The text is not a valid server ID.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not a server's id; use up to {MAX_ID_BYTES} letters, digits, '_' or '-'", quote_untrusted(.0))]
pub struct InvalidMcpServerId(String);

impl McpServerId {
    /// Converts a server `name` from another program's configuration to the closest valid ID.
    pub fn from_name_lossy(name: &str) -> Self {
        let id = name
            .chars()
            .map(|character| if is_valid_id_char(character) { character } else { '_' })
            .take(MAX_ID_BYTES)
            .collect::<String>();
        Self(if id.is_empty() { "server".into() } else { id })
    }

    /// Returns the ID.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_valid_id_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || character == '-'
}

impl FromStr for McpServerId {
    type Err = InvalidMcpServerId;

    fn from_str(text: &str) -> Result<Self, InvalidMcpServerId> {
        let id = Self::from_name_lossy(text);
        if id.0 != text {
            return Err(InvalidMcpServerId(text.to_owned()));
        }
        Ok(id)
    }
}

impl TryFrom<String> for McpServerId {
    type Error = InvalidMcpServerId;

    fn try_from(text: String) -> Result<Self, InvalidMcpServerId> {
        text.parse()
    }
}

impl fmt::Display for McpServerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
