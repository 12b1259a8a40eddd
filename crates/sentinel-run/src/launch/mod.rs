//! Runs a command under a budget, for `sentinel run`.
//!
//! A top-level run starts its own proxy and, by default, a sandbox. A nested run uses the proxy of the enclosing run.

mod nested;
mod sandbox;
mod top_level;

use std::{
    env,
    ffi::OsString,
    io,
    path::PathBuf,
    process::{Child, Command, ExitStatus},
};

use sentinel_config::ConfigError;
use sentinel_core::{
    host::{HostError, HostPort},
    money::Usd,
    policy::AgentName,
};
use sentinel_net::transport::BoxError;
use sentinel_proxy::{reports::spend::RunSpendSummary, server::ProxyOpenError};
use sentinel_sandbox::SandboxError;

pub use self::{
    nested::run_nested,
    top_level::{RunHooks, run_top_level},
};
use crate::{
    control::client::ControlError,
    environment::{EnvironmentVariables, wrappers::RuntimeWrappers},
    setup::UnlistedAgentError,
};

/// The command to run, and the limits that apply to it.
pub struct RunOptions {
    /// The program and its arguments. Must not be empty.
    pub argv: Vec<OsString>,
    /// The agent whose name and budget apply.
    pub agent: Option<AgentName>,
    /// The limit on this run's payments.
    pub budget: Option<Usd>,
    /// The limit on this run's model calls.
    pub model_budget: Option<Usd>,
    /// The ports on the host's loopback interface that the command may reach.
    pub allowed_local_ports: Vec<u16>,
    /// The endpoints to which raw TCP is relayed without inspection.
    pub allowed_tcp_endpoints: Vec<HostPort>,
    /// Whether the command runs in a sandbox. Otherwise only environment variables direct it to the proxy.
    pub is_sandboxed: bool,
    /// The file to which the caller logs decisions. The command cannot modify it.
    pub log_path: Option<PathBuf>,
    /// Other paths that the command cannot modify.
    pub read_only_paths: Vec<PathBuf>,
    /// Whether the files that the policy's `filesystem.deny` matches are hidden from the command.
    pub hides_denied_paths: bool,
    /// The run's id in the ledger. Defaults to a random id.
    pub run_id: Option<String>,
    /// The program name under which spend is recorded. Defaults to the first element of `argv`.
    pub program_name: Option<OsString>,
}

impl RunOptions {
    /// Returns whether the run has a payment budget or a model budget of its own.
    pub fn has_budget(&self) -> bool {
        self.budget.is_some() || self.model_budget.is_some()
    }
}

/// The result of a command that was started and has exited.
pub struct RunOutcome {
    /// The command's exit status.
    pub status: ExitStatus,
    /// The run's spend. `None` if the ledger cannot be read, or if a nested run has no budget of its own.
    pub spend: Option<RunSpendSummary>,
}

/// An error from starting or supervising a run.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    /// The sandbox cannot be created, or the command cannot be executed.
    #[error(transparent)]
    Spawn(#[from] SandboxError),
    /// A nested run was given an option that would widen its access.
    #[error("a run inside another can only narrow the budget; --allow-local, --allow-tcp and --log are the owner's")]
    NestedAccess,
    /// A nested run was given paths to protect, which requires a new sandbox.
    #[error("a run inside another cannot protect more paths, so it does not accept --read-only or --hide-denied")]
    NestedPaths,
    /// A nested run named an agent other than the given agent of the enclosing run.
    #[error("a run inside another spends as the same agent, {0}")]
    NestedAgent(AgentName),
    /// A nested run requires a sandbox, but the enclosing run has none.
    #[error("the enclosing run is not sandboxed, so this one cannot be; add --no-isolate to use only proxy variables")]
    ParentNotSandboxed,
    /// The runtime wrappers cannot be written.
    #[error("cannot write the runtime wrappers")]
    WriteWrappers(#[source] io::Error),
    /// The paths to hide cannot be listed.
    #[error(transparent)]
    DeniedPaths(BoxError),
    /// The agent is not in the policy.
    #[error(transparent)]
    UnlistedAgent(#[from] UnlistedAgentError),
    /// The proxy cannot be started.
    #[error(transparent)]
    Proxy(#[from] ProxyOpenError),
    /// A file in the home cannot be written.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The enclosing run cannot be reached, or rejected a request.
    #[error(transparent)]
    Control(#[from] ControlError),
    /// The sandbox returned a listener for an invalid host.
    #[error(transparent)]
    Host(#[from] HostError),
    /// A socket or process operation failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Builds the command's environment: this process's variables, without sentinel's settings and `secret_names`, plus
/// `proxy_variables` and a `PATH` that starts with `wrappers`.
fn build_child_environment(
    proxy_variables: &EnvironmentVariables,
    secret_names: &[String],
    wrappers: &RuntimeWrappers,
) -> Vec<(OsString, OsString)> {
    let mut overrides: Vec<(&str, OsString)> =
        proxy_variables.iter().map(|(name, value)| (*name, value.into())).collect();
    if let Some(path) = wrappers.build_path_variable() {
        overrides.push(("PATH", path));
    }

    let is_removed = |name: &str| {
        // npm reads its variables case-insensitively, so an inherited one in another case could take precedence.
        let is_overridden = overrides.iter().any(|(override_name, _)| {
            *override_name == name || (override_name.starts_with("npm_") && override_name.eq_ignore_ascii_case(name))
        });
        is_overridden || name.starts_with("SENTINEL_") || secret_names.iter().any(|secret_name| secret_name == name)
    };
    let mut environment: Vec<_> = env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_removed)).collect();
    environment.extend(overrides.into_iter().map(|(name, value)| (name.into(), value)));
    environment
}

fn spawn_unsandboxed(argv: &[OsString], environment: Vec<(OsString, OsString)>) -> Result<Child, SandboxError> {
    let program = &argv[0];
    Command::new(program)
        .args(&argv[1..])
        .env_clear()
        .envs(environment)
        .spawn()
        .map_err(|error| SandboxError::from_spawn_error(program, &error))
}
