//! Configures and starts the processes of `sentinel mcp`: the relayed servers, and the checks that tools run.

pub mod check_sandbox;
pub mod exec;
pub mod settings;

use std::{
    env,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use sentinel_agent::runner::{AgentError, AgentLaunchConfig, AgentLauncher, AgentSandboxMode};
use sentinel_core::policy::{
    SecretString,
    mcp::{McpPolicy, McpUpstreamConfig},
};
use sentinel_proxy::gate::stdio::StdioServerHost;
use sentinel_util::shell::quote_shell_word;

use self::settings::{SENTINEL_SERVER_ID, build_upstream_config};
use crate::relay::ServerLaunchConfig;

/// An error from preparing the relayed servers.
#[derive(Debug, thiserror::Error)]
pub enum ServerLaunchError {
    /// `sentinel run` cannot start a server with the given options.
    #[error("{}", .0.format_message("a server", "--as"))]
    Sandbox(AgentError),
    /// The path of the running executable cannot be determined.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A server's launch parameters cannot be serialized.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

/// Builds the launch configuration of each server that `sentinel mcp proxy` relays.
pub struct ServerLauncher<'a> {
    /// The command that runs `sentinel mcp launch` inside a run.
    argv: Vec<OsString>,
    base_directory: &'a Path,
    /// Whether the servers should have been sandboxed, but the sandbox is unavailable.
    is_sandbox_missing: bool,
}

impl<'a> ServerLauncher<'a> {
    /// Prepares to start servers inside the enclosing `sentinel run`, or each in a new run if there is none.
    ///
    /// Relative working directories are resolved against `base_directory`. Logs a warning if there is no sandbox.
    pub fn prepare(config: AgentLaunchConfig, base_directory: &'a Path) -> Result<Self, ServerLaunchError> {
        let expects_sandbox = !config.no_isolate && config.control_client.is_none();
        let launcher = AgentLauncher::prepare(config, base_directory).map_err(ServerLaunchError::Sandbox)?;
        if let AgentSandboxMode::Disabled(reason) = &launcher.sandbox_mode {
            tracing::warn!(
                event = "unconfined",
                "The servers are not confined ({reason}), so they can bypass the proxy and read sentinel's files."
            );
        }
        let shell_command = format!("exec {} mcp launch", quote_shell_word(&env::current_exe()?.to_string_lossy()));
        Ok(Self {
            argv: launcher.build_argv(launcher.generate_run_id().as_deref(), None, &shell_command)?,
            base_directory,
            is_sandbox_missing: expects_sandbox && !launcher.sandbox_mode.is_sandboxed(),
        })
    }

    /// Returns a configuration for each upstream in `settings`, and one for sentinel's own tools if they are exposed.
    ///
    /// Sentinel's tools operate on the project at `project_root`.
    pub fn build_server_configs(
        &self,
        settings: &McpPolicy,
        project_root: &Path,
    ) -> Result<Vec<ServerLaunchConfig>, ServerLaunchError> {
        let mut configs = Vec::new();
        for upstream in &settings.upstreams {
            configs.push(self.build_server_config(upstream, settings)?);
        }
        if settings.expose_sentinel_tools {
            let config = self.build_server_config(&self.build_sentinel_upstream(project_root)?, settings)?;
            configs.push(ServerLaunchConfig { is_sentinel: true, ..config });
        }
        Ok(configs)
    }

    fn build_server_config(
        &self,
        upstream: &McpUpstreamConfig,
        settings: &McpPolicy,
    ) -> Result<ServerLaunchConfig, ServerLaunchError> {
        let working_directory = resolve_working_directory(upstream, self.base_directory);
        Ok(ServerLaunchConfig {
            id: upstream.id.clone(),
            host: StdioServerHost::from_upstream(upstream, &working_directory),
            argv: self.argv.clone(),
            env_var: (exec::LAUNCH_VARIABLE, exec::encode_launch_request(upstream, &working_directory)?),
            working_directory,
            start_timeout: upstream.start_timeout.unwrap_or(settings.start_timeout).duration(),
            is_sentinel: false,
        })
    }

    /// Describes `sentinel mcp` as one more upstream server.
    fn build_sentinel_upstream(&self, project_root: &Path) -> io::Result<McpUpstreamConfig> {
        let program = env::current_exe()?.to_string_lossy().into_owned();
        let args = ["mcp", "--project", &project_root.to_string_lossy()].map(String::from).into();
        let mut upstream = build_upstream_config(SENTINEL_SERVER_ID, program, args);
        if self.is_sandbox_missing {
            upstream.env.insert(check_sandbox::UNSANDBOXED_VARIABLE.into(), SecretString::new("1"));
        }
        Ok(upstream)
    }
}

/// Returns the working directory of `upstream`: its `cwd` resolved against `base_directory`.
pub fn resolve_working_directory(upstream: &McpUpstreamConfig, base_directory: &Path) -> PathBuf {
    match &upstream.cwd {
        Some(directory) => base_directory.join(directory),
        None => base_directory.to_owned(),
    }
}
