//! Implements `sentinel mcp launch`, the step between `sentinel run` and a relayed server.
//!
//! A server's own environment variables are set only in this step. They therefore never reach a process with access to
//! sentinel's home directory, and `${NAME}` cannot expand to one of sentinel's secrets. A nested `sentinel run` then
//! sets the proxy variables, which take precedence over the server's.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    env,
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use sentinel_core::policy::mcp::McpUpstreamConfig;
use sentinel_run::environment::wrappers;
use serde::{Deserialize, Serialize};

use crate::config::expand_variables;

/// The variable that holds the launch request. In an argument, its API keys would be visible in the process list.
/// The server inherits it with an empty value.
pub(super) const LAUNCH_VARIABLE: &str = "MCP_PROXY_LAUNCH";

#[derive(Serialize, Deserialize)]
struct LaunchRequest {
    argv: Vec<String>,
    /// The directory in which the server is started.
    #[serde(rename = "folder")]
    working_directory: OsString,
    env: BTreeMap<String, String>,
}

/// An error from [`exec_server`].
#[derive(Debug, thiserror::Error)]
pub enum ExecServerError {
    /// The environment holds no valid launch request.
    #[error("this command is a step of `sentinel mcp proxy`")]
    MissingRequest,
    /// The path of the running executable cannot be determined.
    #[error(transparent)]
    CurrentExecutable(#[from] io::Error),
    /// The server cannot be started in the given working directory.
    #[error("cannot start the server in {}", .0.display())]
    Exec(PathBuf, #[source] io::Error),
}

/// Replaces this process with the server that the launch request in the environment describes.
///
/// Returns only on failure.
pub fn exec_server() -> Result<Infallible, ExecServerError> {
    let json = env::var(LAUNCH_VARIABLE).map_err(|_| ExecServerError::MissingRequest)?;
    let request: LaunchRequest = serde_json::from_str(&json).map_err(|_| ExecServerError::MissingRequest)?;
    let expand =
        |text: &String| expand_variables(text, |name| if name == LAUNCH_VARIABLE { None } else { env::var(name).ok() });
    let variables = request
        .env
        .iter()
        .filter(|(name, _)| !name.starts_with("SENTINEL_"))
        .map(|(name, value)| (name, expand(value)));

    // The nested run of a server that was killed leaves its wrapper directory behind.
    wrappers::remove_stale_directories(&env::temp_dir());

    let error = Command::new(env::current_exe()?)
        .args(["run", "--"])
        .args(request.argv.iter().map(expand))
        .envs(variables)
        .env(LAUNCH_VARIABLE, "")
        .current_dir(&request.working_directory)
        .exec();
    Err(ExecServerError::Exec(request.working_directory.into(), error))
}

/// Returns whether this process is, or descends from, a server that `sentinel mcp proxy` started.
pub fn is_relayed_server() -> bool {
    env::var_os(LAUNCH_VARIABLE).is_some()
}

/// Returns the value of [`LAUNCH_VARIABLE`] that starts `upstream` in `working_directory`.
pub(super) fn encode_launch_request(
    upstream: &McpUpstreamConfig,
    working_directory: &Path,
) -> serde_json::Result<String> {
    serde_json::to_string(&LaunchRequest {
        argv: [&upstream.command].into_iter().chain(&upstream.args).cloned().collect(),
        working_directory: working_directory.into(),
        env: upstream.env.iter().map(|(name, value)| (name.clone(), value.expose().to_owned())).collect(),
    })
}
