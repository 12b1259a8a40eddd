//! Runs a command inside another `sentinel run`. The enclosing run's proxy enforces the nested run's narrower budget.

use std::env;

use super::{RunError, RunOptions, RunOutcome, build_child_environment, spawn_unsandboxed};
use crate::{
    control::{ControlRequest, RunMembership, client::ControlClient},
    environment::wrappers::RuntimeWrappers,
};

/// Runs the command in `options` inside the run that `parent` connects to, and waits for it to exit.
pub fn run_nested(parent: &ControlClient, options: &RunOptions) -> Result<RunOutcome, RunError> {
    if !options.allowed_local_ports.is_empty()
        || !options.allowed_tcp_endpoints.is_empty()
        || options.log_path.is_some()
    {
        return Err(RunError::NestedAccess);
    }
    if !options.read_only_paths.is_empty() || options.hides_denied_paths {
        return Err(RunError::NestedPaths);
    }

    let mut connection = parent.connect_blocking()?;
    let request = if options.has_budget() {
        ControlRequest::OpenNestedRun { budget: options.budget, model_budget: options.model_budget }
    } else {
        ControlRequest::JoinRun
    };
    let membership: RunMembership = connection.send_request(request)?;
    if options.agent.as_ref().is_some_and(|agent| *agent != membership.agent) {
        return Err(RunError::NestedAgent(membership.agent));
    }
    if options.has_budget() && options.is_sandboxed && !membership.is_sandboxed {
        return Err(RunError::ParentNotSandboxed);
    }

    let variables = membership.environment.build_variables();
    let wrappers = RuntimeWrappers::create(&env::temp_dir(), &variables)?;
    let mut child = spawn_unsandboxed(&options.argv, build_child_environment(&variables, &[], &wrappers))?;
    let status = sentinel_sandbox::wait_forwarding_signals(&mut child)?;

    let spend = if options.has_budget() { connection.send_request(ControlRequest::GetRunSummary).ok() } else { None };
    Ok(RunOutcome { status, spend })
}
