//! Selects the agent that a command runs as, and prepares the environment that directs it to the proxy.

use std::net::SocketAddr;

use sentinel_config::{ConfigError, ResolvedConfig, home::HomeDirectory};
use sentinel_core::policy::{AgentName, AgentPolicy, Policy, UnknownAgentError};
use sentinel_net::ca::CertificateAuthority;

use crate::environment::{self, ProxyEnvironment};

/// The error for an agent name that is missing or not in the policy. It holds the list of valid names.
#[derive(Debug, thiserror::Error)]
#[error("name one of the policy's agents with --agent: {0}")]
pub struct UnlistedAgentError(UnknownAgentError);

/// Returns the policy's entry for the agent `name`, or `None` if the policy lists no agents.
///
/// Fails if the policy lists agents and `name` is not one of them.
pub fn find_listed_agent<'a>(
    policy: &'a Policy,
    name: Option<&AgentName>,
) -> Result<Option<&'a AgentPolicy>, UnlistedAgentError> {
    let entry = policy.find_agent(name).map_err(UnlistedAgentError)?;
    Ok(entry.map(|(_, agent)| agent))
}

/// Writes the certificate files that the proxy variables refer to, and returns the environment for a proxy that
/// listens on `proxy_address`. The environment has no agent credentials and no control socket.
pub fn prepare_environment(
    home: &HomeDirectory,
    ca: &CertificateAuthority,
    config: &ResolvedConfig,
    proxy_address: SocketAddr,
) -> Result<ProxyEnvironment, ConfigError> {
    let public_directory = home.public_directory();
    environment::files::write_public_files(&public_directory, ca.certificates(), &config.extra_roots)?;
    Ok(ProxyEnvironment {
        proxy_address,
        agent: AgentName::default(),
        token: None,
        no_proxy: environment::build_no_proxy(&config.policy.network),
        public_directory,
        control_address: None,
    })
}
