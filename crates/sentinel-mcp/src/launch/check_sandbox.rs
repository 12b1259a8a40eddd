//! Sandboxes the checks that MCP tools run, because analyzing a command's text cannot keep it from editing the policy.

use std::{env, ffi::OsString, io, path::Path};

use sentinel_agent::runner::{AgentError, AgentLaunchConfig, AgentLauncher, AgentSandboxMode};
use sentinel_config::{ConfigError, PolicyFile, home::HomeDirectory};
use sentinel_core::policy::EnforcementMode;
use sentinel_sandbox::SandboxError;

/// The variable that an MCP proxy sets for sentinel's own tools if it should have sandboxed them but could not.
pub(super) const UNSANDBOXED_VARIABLE: &str = "MCP_PROXY_UNCONFINED";

const OPT_OUT_HINT: &str = "The check was not run. The owner can set `confine_checks = false` under [mcp] in the policy, \
                            which lets a check read and change sentinel's own files.";

/// The reason why a check cannot be run in a sandbox.
#[derive(Debug, thiserror::Error)]
pub enum CheckSandboxError {
    /// The enclosing run has no sandbox, although it should have one.
    #[error("the sandbox is unavailable. {OPT_OUT_HINT}")]
    ParentNotSandboxed,
    /// This machine does not support the sandbox.
    #[error("{0}. {hint} {OPT_OUT_HINT}", hint = .0.hint().unwrap_or_default())]
    Unsupported(SandboxError),
    /// The launcher disabled the sandbox, for the given reason.
    #[error("{0}. {OPT_OUT_HINT}")]
    Disabled(String),
    /// `sentinel run` cannot start a check, for example because `check_agent` is not in the policy.
    #[error("{}", .0.format_message("the check", "`check_agent` under [mcp]"))]
    Launch(AgentError),
    /// The policy cannot be loaded.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The path of the running executable cannot be determined.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Checks that the enclosing run provides the sandbox that `confine_checks` requires.
pub fn require_parent_sandbox() -> Result<(), CheckSandboxError> {
    if env::var_os(UNSANDBOXED_VARIABLE).is_some() {
        return Err(CheckSandboxError::ParentNotSandboxed);
    }
    Ok(())
}

/// Returns the `sentinel run` command prefix that runs a check in a new sandbox, in the project at `project_root`.
///
/// The check's payments are charged to the policy's `check_agent`. Denied paths are hidden unless the policy is in
/// monitor mode.
pub fn build_sandbox_prefix(
    home: &HomeDirectory,
    policy_file: &PolicyFile,
    project_root: &Path,
) -> Result<Vec<OsString>, CheckSandboxError> {
    sentinel_sandbox::probe_sandbox_support().map_err(CheckSandboxError::Unsupported)?;
    let policy = policy_file.load_policy()?;

    let config = AgentLaunchConfig {
        home,
        policy_path: policy_file.is_required.then_some(policy_file.path.as_path()),
        ledger_location: None,
        control_client: None,
        agent_name: policy.mcp.check_agent,
        allow_local: Vec::new(),
        allow_tcp: Vec::new(),
        no_isolate: false,
        read_only_paths: Vec::new(),
    };
    let mut launcher = AgentLauncher::prepare(config, project_root).map_err(CheckSandboxError::Launch)?;
    if let AgentSandboxMode::Disabled(reason) = &launcher.sandbox_mode {
        return Err(CheckSandboxError::Disabled(reason.clone()));
    }
    launcher.hides_denied_paths = policy.mode == EnforcementMode::Enforce;
    Ok(launcher.build_command_prefix(launcher.generate_run_id().as_deref(), None)?)
}
