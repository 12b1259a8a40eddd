//! MCP over standard streams: sentinel's own [`tools`], and a [`relay`] that guards other servers.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod config;
pub mod convert;
mod intent;
pub mod launch;
mod message;
pub mod relay;
pub mod tools;

use std::{ffi::OsString, iter, path::Path};

use sentinel_core::{
    policy::{EnforcementMode, mcp::McpPolicy},
    refusal::PolicyDecision,
};
use sentinel_guard::{GuardIntent, GuardVerdict};
use sentinel_project::{LogCorruption, Project};
use sentinel_run::query::ReportQuery;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// An error from an [`McpBackend`]. The MCP client receives its message, followed by those of its sources.
pub type BackendError = sentinel_util::error::BoxError;

/// The policy, ledger and project operations that the tools and the relay need. Inside `sentinel run`, the proxy of
/// that run provides the policy and the ledger.
pub trait McpBackend: Send + Sync {
    /// Returns the report that `query` requests, as JSON.
    fn run_query(&self, query: ReportQuery) -> Result<Value, BackendError>;
    /// Checks `intent` against the policy. Relative paths start at `directory`.
    fn check_intent(&self, intent: &GuardIntent, directory: &Path) -> Result<GuardVerdict, BackendError>;
    /// Returns the policy's current MCP settings and enforcement mode.
    fn get_settings(&self) -> Result<(McpPolicy, EnforcementMode), BackendError>;
    /// Parses the payment receipts in `text` into a JSON array.
    fn parse_receipts(&self, text: &str) -> Result<Value, BackendError>;
    /// Returns the project that the tools operate on.
    fn open_project(&self) -> Result<Project, BackendError>;
    /// Returns the argument prefix that sandboxes one check. An error explains why no check may run.
    fn create_sandbox_launcher(&self) -> Result<Vec<OsString>, BackendError>;
}

impl dyn McpBackend + '_ {
    fn run_typed_query<T: DeserializeOwned>(&self, query: ReportQuery) -> Result<T, BackendError> {
        Ok(serde_json::from_value(self.run_query(query)?)?)
    }
}

/// Formats `error` and its sources on one line.
fn format_error_chain(error: BackendError) -> String {
    // The error that wraps a `LogCorruption` already describes it.
    let sources =
        iter::successors(error.source(), |&source| source.source()).filter(|source| !source.is::<LogCorruption>());
    let messages: Vec<_> = iter::once(error.to_string()).chain(sources.map(ToString::to_string)).collect();
    messages.join(": ")
}

/// Formats a guard's verdict in the same JSON shape as a refused payment.
fn build_refusal_json(GuardVerdict { decision, code, message, .. }: &GuardVerdict) -> Value {
    let hint = match decision {
        PolicyDecision::Block => {
            "Nothing was done. Do not retry or work around it; tell the owner if the task needs it."
        }
        _ => "Nothing was done. Ask the owner to do this, or to allow it.",
    };
    json!({ "error": "sentinel_refused", "decision": decision, "code": code, "message": message, "hint": hint })
}
