//! Decides which paths and endpoints the sandbox of a top-level run exposes.

use std::path::Path;

use sentinel_config::{ResolvedConfig, admin_token::get_new_token_file, home::HomeDirectory};
use sentinel_sandbox::SandboxConfig;

use super::{RunError, RunHooks, RunOptions};

/// Builds the sandbox configuration for the command in `options`, with an empty environment.
pub(super) fn build_sandbox_config(
    home: &HomeDirectory,
    policy_path: &Path,
    config: &ResolvedConfig,
    options: &RunOptions,
    hooks: &impl RunHooks,
) -> Result<SandboxConfig, RunError> {
    // Files in sentinel's home directory are also listed individually, because each may be a symlink to another path.
    let mut hidden_paths = vec![
        home.path().to_owned(),
        home.ca_key_path(),
        home.ledger_path(),
        home.admin_token_path(),
        policy_path.to_owned(),
    ];
    // The default home is created so that it can be hidden. Otherwise the command could create a policy file there.
    if let Ok(default_home) = HomeDirectory::locate(None)
        && default_home.create_directory().is_ok()
    {
        hidden_paths.push(default_home.path().to_owned());
    }
    if options.hides_denied_paths {
        hidden_paths.extend(hooks.find_denied_paths(&config.policy).map_err(RunError::DeniedPaths)?);
    }
    hidden_paths.extend(get_new_token_file());
    hidden_paths.extend_from_slice(&config.secret_files);
    hidden_paths.retain(|path| path.exists());

    let mut read_only_paths = config.root_certificate_files.clone();
    read_only_paths.extend(options.log_path.clone());
    read_only_paths.extend_from_slice(&options.read_only_paths);
    read_only_paths.push(home.ca_certificate_path());

    Ok(SandboxConfig {
        argv: options.argv.clone(),
        env: Vec::new(),
        hidden_paths,
        read_only_paths,
        public_paths: vec![home.public_directory()],
        trust_store: Some(home.ca_bundle_path().into()),
        allowed_local_ports: options.allowed_local_ports.clone(),
        allowed_tcp_endpoints: options
            .allowed_tcp_endpoints
            .iter()
            .map(|endpoint| (endpoint.host.to_string(), endpoint.port))
            .collect(),
    })
}
