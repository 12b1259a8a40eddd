//! Gives the MCP tools access to the policy, the ledger and the project through the command context.

use std::{ffi::OsString, path::Path, sync::Arc};

use anyhow::Result;
use sentinel_core::{
    payment::{external_receipt, external_receipt::ReceiptDefaults},
    policy::{EnforcementMode, mcp::McpPolicy},
};
use sentinel_guard::{GuardIntent, GuardVerdict};
use sentinel_mcp::{
    BackendError, McpBackend,
    launch::check_sandbox::{build_sandbox_prefix, require_parent_sandbox},
};
use sentinel_project::Project;
use sentinel_run::{control::ControlRequest, query::ReportQuery};
use serde_json::{Value, json};

use crate::cli::context::CommandContext;

/// Implements [`McpBackend`] with the same operations that the commands use.
pub(super) struct CliBackend {
    context: CommandContext,
}

impl CliBackend {
    pub(super) fn new_shared(context: &CommandContext) -> Arc<dyn McpBackend> {
        Arc::new(Self { context: context.clone() })
    }
}

impl McpBackend for CliBackend {
    fn run_query(&self, query: ReportQuery) -> Result<Value, BackendError> {
        Ok(self.context.run_query(query)?)
    }

    fn check_intent(&self, intent: &GuardIntent, working_directory: &Path) -> Result<GuardVerdict, BackendError> {
        let project = self.context.open_project()?;
        Ok(self.context.check_intent_at(&project.root, working_directory, intent)?)
    }

    fn get_settings(&self) -> Result<(McpPolicy, EnforcementMode), BackendError> {
        Ok(load_mcp_settings(&self.context)?)
    }

    fn parse_receipts(&self, text: &str) -> Result<Value, BackendError> {
        Ok(parse_receipts(&self.context, text)?)
    }

    fn open_project(&self) -> Result<Project, BackendError> {
        Ok(self.context.open_project()?)
    }

    fn create_sandbox_launcher(&self) -> Result<Vec<OsString>, BackendError> {
        Ok(build_check_prefix(&self.context)?)
    }
}

/// Returns the policy's `[mcp]` table and its enforcement mode.
pub(super) fn load_mcp_settings(context: &CommandContext) -> Result<(McpPolicy, EnforcementMode)> {
    if let Some(parent_run) = &context.parent_run {
        return Ok(parent_run.connect_blocking()?.send_request(ControlRequest::GetMcpPolicy)?);
    }
    let policy = context.policy.load_policy()?;
    Ok((policy.mcp, policy.mode))
}

fn parse_receipts(context: &CommandContext, text: &str) -> Result<Value> {
    if let Some(parent_run) = &context.parent_run {
        return Ok(parent_run.connect_blocking()?.send_request(ControlRequest::ParseReceipt(text.into()))?);
    }
    let assets = context.policy.load_policy()?.assets;
    Ok(json!(external_receipt::parse_receipts(text, &assets, &ReceiptDefaults::default())?))
}

/// Returns the command prefix that sandboxes a check. It is empty if no new sandbox is required.
fn build_check_prefix(context: &CommandContext) -> Result<Vec<OsString>> {
    let (settings, _) = load_mcp_settings(context)?;
    if !settings.confine_checks {
        return Ok(Vec::new());
    }
    if context.is_inside_run() {
        require_parent_sandbox()?;
        return Ok(Vec::new());
    }
    Ok(build_sandbox_prefix(&context.home, &context.policy, &context.open_project()?.root)?)
}
