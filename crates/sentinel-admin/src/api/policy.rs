//! Endpoints that show the active policy and evaluate a payment, command, file access or host against it.
//!
//! The keys to show are listed explicitly, so that a secret added to the policy later is not exposed.

use std::path::PathBuf;

use axum::{Json, extract::State};
use sentinel_core::{
    host::Host,
    policy::{
        AgentPolicy, Policy, collect_warnings,
        guards::{ArgvPattern, CommandRegex},
    },
};
use sentinel_guard::{ExecutionContext, FileAccessMode, GuardIntent};
use sentinel_project::verify::mask_secrets;
use sentinel_proxy::reports::spend::PaymentCheckRequest;
use sentinel_run::query::ReportQuery;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AdminStateExtractor, ApiResult, JsonBodyResult, run_query};
use crate::error::AdminApiError;

/// The maximum number of entries returned for each list. A policy may deny hundreds of thousands of hosts.
const MAX_LIST_ENTRIES: usize = 200;

pub(crate) async fn get_policy(State(admin): AdminStateExtractor) -> ApiResult {
    let response = admin.run_blocking_read(|admin, policy| {
        let path = &admin.policy_file.path;
        let file = path.exists().then(|| path.to_string_lossy());
        Ok(json!({ "file": file, "warnings": collect_warnings(policy), "policy": build_redacted_policy(policy) }))
    });
    response.await.map(Json)
}

fn build_redacted_policy(policy: &Policy) -> Value {
    let Policy { payments, network, commands, filesystem, .. } = policy;
    let unknown_hosts = &payments.unknown;
    let thresholds = &payments.route_score;
    let summarize_argv_patterns = |patterns: &[ArgvPattern]| {
        summarize_list(patterns.iter().map(|pattern| mask_secrets(pattern.as_str())).collect())
    };
    let summarize_regexes = |patterns: &[CommandRegex]| {
        summarize_list(patterns.iter().map(|pattern| mask_secrets(pattern.as_str())).collect())
    };
    let agents = policy.agents.iter().map(|(name, AgentPolicy { max_daily, max_per_request, model_max_daily, .. })| {
        let rates = policy.resolve_rate_limits(name);
        json!({
            "name": name,
            "max_daily": max_daily,
            "max_per_request": max_per_request,
            "model_max_daily": model_max_daily,
            "requests_per_minute": rates.requests_per_minute,
            "payments_per_minute": rates.payments_per_minute,
        })
    });
    json!({
        "mode": policy.mode,
        "wallet": policy.wallet.is_some(),
        "agents": agents.collect::<Value>(),
        "payments": {
            "strategy": payments.strategy,
            "max_daily": payments.max_daily,
            "max_per_request": payments.max_per_request,
            "approval_above": payments.approval_above,
            "max_validity": payments.max_validity.to_string(),
            "approval_wait": payments.approval_wait.to_string(),
            "approval_expiry": payments.approval_expiry.to_string(),
            "require_mandate": payments.require_mandate,
            "trusted_domains": summarize_list(payments.trusted_domains.list_patterns()),
            "denied_domains": summarize_list(payments.denied_domains.list_patterns()),
            "rotating_payees": summarize_list(payments.rotating_payees.list_patterns()),
            "unmetered_rpc": summarize_list(payments.unmetered_rpc.list_patterns()),
            "receiving_addresses": summarize_list(payments.receiving_addresses.iter().map(|address| address.as_str().into()).collect()),
            "mandate_signers": summarize_list(payments.mandate_signers.iter().map(ToString::to_string).collect()),
        },
        "payments.unknown": {
            "allow_trial": unknown_hosts.allow_trial,
            "max_daily": unknown_hosts.max_daily,
            "max_per_request": unknown_hosts.max_per_request,
            "approval_above": unknown_hosts.approval_above,
        },
        "payments.route_score": {
            "auto_allow_min": thresholds.auto_allow_min,
            "approval_below": thresholds.approval_below,
            "block_below": thresholds.block_below,
        },
        "models": { "max_daily": policy.models.max_daily },
        "network": {
            "block_unknown": network.block_unknown,
            "allowed_domains": summarize_list(network.allowed_domains.list_patterns()),
            "denied_domains": summarize_list(network.denied_domains.list_patterns()),
            "allow_private": summarize_list(network.allow_private.patterns()),
            "tunnel": summarize_list(network.tunnel.list_patterns()),
            "idle_timeout": network.idle_timeout.to_string(),
        },
        "commands": {
            "blocked": summarize_argv_patterns(&commands.blocked),
            "approval": summarize_argv_patterns(&commands.approval),
            "allowed": summarize_argv_patterns(&commands.allowed),
            "blocked_patterns": summarize_regexes(&commands.blocked_patterns),
            "approval_patterns": summarize_regexes(&commands.approval_patterns),
        },
        "filesystem": {
            "deny": summarize_list(filesystem.deny.patterns()),
            "allow_read": summarize_list(filesystem.allow_read.patterns()),
            "allow_write": summarize_list(filesystem.allow_write.patterns()),
            "approval_write": summarize_list(filesystem.approval_write.patterns()),
            "allow_temp": filesystem.allow_temp,
        },
    })
}

/// Returns the number of `entries` and the first [`MAX_LIST_ENTRIES`] of them.
fn summarize_list(entries: Vec<String>) -> Value {
    json!({ "count": entries.len(), "first": entries[..entries.len().min(MAX_LIST_ENTRIES)] })
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PolicyCheckRequest {
    Payment(PaymentCheckRequest),
    Command(String),
    Read(PathBuf),
    Write(PathBuf),
    Host(Host),
}

/// Returns the policy's verdict on the request, without running, paying or recording anything.
pub(crate) async fn check_policy(
    State(admin): AdminStateExtractor,
    body: JsonBodyResult<PolicyCheckRequest>,
) -> ApiResult {
    let intent = match body?.0 {
        PolicyCheckRequest::Payment(payment) => {
            if let Some(agent) = payment.agent.clone() {
                let reject_agent =
                    |names| AdminApiError::bad_request(format!("name one of the policy's agents: {names}"));
                admin
                    .run_blocking_read(move |_, policy| policy.find_agent(Some(&agent)).map(drop).map_err(reject_agent))
                    .await?;
            }
            return run_query(&admin, ReportQuery::Check(payment)).await;
        }
        PolicyCheckRequest::Command(text) if text.trim().is_empty() => {
            return Err(AdminApiError::bad_request("the command is empty"));
        }
        PolicyCheckRequest::Command(text) => GuardIntent::Command(text),
        PolicyCheckRequest::Read(path) => GuardIntent::File { path, operation: FileAccessMode::Read },
        PolicyCheckRequest::Write(path) => GuardIntent::File { path, operation: FileAccessMode::Write },
        PolicyCheckRequest::Host(host) => GuardIntent::Host(host),
    };
    let verdict = admin.run_blocking_read(move |admin, policy| {
        let root = &admin.require_project()?.root;
        let context = ExecutionContext::new(root, root, &[admin.home.path(), &admin.policy_file.path]);
        Ok(json!(sentinel_guard::check_intent(policy, &context, &intent)))
    });
    verdict.await.map(Json)
}
