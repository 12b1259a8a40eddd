//! Option groups that several commands accept.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use sentinel_agent::{
    outcome::scope::EditScope,
    runner::{AgentLaunchConfig, AgentLauncher},
};
use sentinel_config::keys;
use sentinel_core::{
    host::HostPort,
    payment::evm::EvmSigner,
    policy::{AgentName, PolicyDuration},
};
use sentinel_project::Project;
use sentinel_util::text::escape_unprintable;

use crate::cli::{context::CommandContext, input::read_file};

/// The address on which the proxy listens by default.
pub(crate) const DEFAULT_LISTEN_ADDRESS: &str = "127.0.0.1:8402";
const KEYSTORE_PASSWORD_VARIABLE: &str = "SENTINEL_KEYSTORE_PASSWORD";

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct TimeoutArgs {
    /// Timeout for each command, in seconds or as a duration such as 10m
    #[arg(long = "timeout", default_value = "300", value_name = "TIME", value_parser = parse_timeout)]
    pub duration: Duration,
}

/// Parses `text` as a number of seconds, or else as a duration with a unit. Rejects zero.
fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = match text.trim().parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(duration)) => duration,
        _ => text.parse::<PolicyDuration>().map_err(anyhow::Error::msg)?.duration(),
    };
    ensure!(!timeout.is_zero(), "the timeout must be more than zero");
    Ok(timeout)
}

#[derive(clap::Args)]
pub(crate) struct KeyArgs {
    /// Sign with this keystore, in the format of geth, Foundry and `sentinel wallet new`
    #[arg(long, value_name = "FILE")]
    keystore: Option<PathBuf>,
    /// A file with the keystore's password [or set SENTINEL_KEYSTORE_PASSWORD]
    #[arg(long, value_name = "FILE", requires = "keystore")]
    password_file: Option<PathBuf>,
}

impl KeyArgs {
    /// Loads the signing key from `--keystore`, or else from the hex in the environment variable `key_variable`.
    ///
    /// Returns `None` if neither is set.
    pub(crate) fn load_signer(&self, key_variable: &str) -> Result<Option<EvmSigner>> {
        let Some(keystore) = &self.keystore else {
            let signer = env::var_os(key_variable).map(|hex| keys::parse_hex_signer(&hex.to_string_lossy()));
            return signer.transpose().map_err(|error| anyhow!("{key_variable}: {error}"));
        };
        // An unreadable keystore is reported before a missing password.
        read_file(keystore)?;
        let password = match &self.password_file {
            Some(path) => read_file(path)?,
            None => env::var(KEYSTORE_PASSWORD_VARIABLE).map_err(|_| {
                anyhow!("give the keystore's password in --password-file or {KEYSTORE_PASSWORD_VARIABLE}")
            })?,
        };
        keys::decrypt_keystore(keystore, password.trim()).map(Some).map_err(|error| anyhow!(error))
    }
}

#[derive(clap::Args)]
pub(crate) struct NetworkAccessArgs {
    /// Let the command reach this port of the host's loopback; HTTP requests to it are still metered
    #[arg(long = "allow-local", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub local_ports: Vec<u16>,
    /// Relay raw TCP, such as ssh, to this endpoint, with no payment control
    #[arg(long = "allow-tcp", value_name = "HOST:PORT")]
    pub tcp_endpoints: Vec<HostPort>,
}

#[derive(clap::Args)]
pub(crate) struct AgentLaunchArgs {
    /// The agent in the policy whose budget and name apply
    #[arg(long = "as", value_name = "NAME")]
    agent_name: Option<AgentName>,
    #[command(flatten)]
    network_access: NetworkAccessArgs,
    /// Do not sandbox the agent, such as one that has its own sandbox; it can then bypass the proxy
    #[arg(long)]
    no_isolate: bool,
}

impl AgentLaunchArgs {
    /// Creates a launcher for agents in `project`, and prints a warning if they will not have their own sandbox.
    pub(crate) fn create_launcher<'a>(
        self,
        context: &'a CommandContext,
        project: &Project,
        read_only_paths: Vec<PathBuf>,
    ) -> Result<AgentLauncher<'a>> {
        let config = AgentLaunchConfig {
            ledger_location: context.get_local_ledger_location()?,
            agent_name: self.agent_name,
            allow_local: self.network_access.local_ports,
            allow_tcp: self.network_access.tcp_endpoints,
            no_isolate: self.no_isolate,
            read_only_paths,
            ..context.build_launch_config()
        };
        let launcher = AgentLauncher::prepare(config, &project.root)?;
        if let Some(warning) = launcher.sandbox_mode.format_warning() {
            context.print_progress(&format!("[WARN] {}", escape_unprintable(&warning)))?;
        }
        Ok(launcher)
    }
}

#[derive(clap::Args)]
pub(crate) struct ScopeArgs {
    /// The only files, directories or globs that may change, relative to the project root
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    allowed_paths: Vec<String>,
    /// Files, directories or globs that must not change
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    frozen_paths: Vec<String>,
}

impl ScopeArgs {
    /// Parses the allowed and frozen paths, which are relative to the root of `project`.
    pub(crate) fn parse_scope(&self, project: &Project) -> Result<EditScope> {
        EditScope::parse(&project.root, &self.allowed_paths, &self.frozen_paths).map_err(|error| anyhow!(error))
    }
}
