//! Builds and validates the list of servers that `sentinel mcp proxy` relays.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use sentinel_core::policy::mcp::{McpPolicy, McpServerId, McpUpstreamConfig};

/// The server id that is reserved for sentinel's own tools when they are exposed.
pub(super) const SENTINEL_SERVER_ID: &str = "sentinel";
/// Bounds the process count, because each server is a tree of processes.
const MAX_SERVERS: usize = 64;

/// An error from [`validate_relay_settings`].
#[derive(Debug, thiserror::Error)]
pub enum RelaySettingsError {
    /// No server is configured, and sentinel's own tools are not exposed.
    #[error("there is no server to relay; give its command after `--`, or list some under `mcpServers` in --config")]
    NoServers,
    /// The number of servers exceeds the limit.
    #[error("there are more than {MAX_SERVERS} servers")]
    TooManyServers,
    /// Two servers have the given id, ignoring case.
    #[error("two servers have the id {0}")]
    DuplicateId(McpServerId),
    /// A start timeout or the call timeout is zero.
    #[error("each timeout in [mcp] must be more than zero")]
    ZeroTimeout,
}

/// Describes the server that runs `program` with `args`. Its id is derived from the program's file name.
pub fn build_command_upstream(program: &str, args: &[String]) -> McpUpstreamConfig {
    let name = Path::new(program).file_stem().unwrap_or_default().to_string_lossy();
    build_upstream_config(&name, program.to_owned(), args.to_vec())
}

/// Checks the number of servers in `settings`, the uniqueness of their ids, and the timeouts.
pub fn validate_relay_settings(settings: &McpPolicy) -> Result<(), RelaySettingsError> {
    if settings.upstreams.is_empty() && !settings.expose_sentinel_tools {
        return Err(RelaySettingsError::NoServers);
    }
    if settings.upstreams.len() > MAX_SERVERS {
        return Err(RelaySettingsError::TooManyServers);
    }

    let mut seen_ids = HashSet::new();
    if settings.expose_sentinel_tools {
        seen_ids.insert(SENTINEL_SERVER_ID.to_owned());
    }
    for upstream in &settings.upstreams {
        if !seen_ids.insert(upstream.id.as_str().to_lowercase()) {
            return Err(RelaySettingsError::DuplicateId(upstream.id.clone()));
        }
    }

    let mut timeouts = settings
        .upstreams
        .iter()
        .filter_map(|upstream| upstream.start_timeout)
        .chain([settings.start_timeout, settings.call_timeout]);
    if timeouts.any(|timeout| timeout.duration().is_zero()) {
        return Err(RelaySettingsError::ZeroTimeout);
    }
    Ok(())
}

pub(super) fn build_upstream_config(name: &str, command: String, args: Vec<String>) -> McpUpstreamConfig {
    McpUpstreamConfig {
        id: McpServerId::from_name_lossy(name),
        command,
        args,
        cwd: None,
        env: BTreeMap::new(),
        start_timeout: None,
    }
}
