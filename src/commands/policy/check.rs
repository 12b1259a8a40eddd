//! `sentinel policy check`: loads a policy as the proxy would, and summarizes it.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use sentinel_config::{ConfigError, PolicyFile};
use sentinel_core::policy::{Policy, collect_warnings};
use serde_json::{Value, json};

use crate::cli::{
    context::CommandContext,
    error::{Failure, format_error, print_error},
    output::{escape_path, format_fields, print_line},
};

pub(super) fn run(context: &CommandContext, path: Option<PathBuf>) -> Result<ExitCode> {
    ensure!(path.is_some() || !context.is_inside_run(), "inside `sentinel run`, name the file to check");
    let file = match path {
        Some(path) => PolicyFile { path, is_required: true, ..context.policy.clone() },
        None => context.policy.clone(),
    };
    let policy = match file.load_config() {
        Ok(config) => config.policy,
        Err(error) => return report_invalid_policy(context, &file, error),
    };

    let summary = summarize_policy(&policy, &file);
    let exists = file.path.exists();
    let warnings = collect_warnings(&policy);
    let report = json!({
        "ok": true,
        "file": exists.then(|| file.path.to_string_lossy()),
        "policy": summary,
        "warnings": warnings,
    });
    context.print_report(&report, |_| {
        let verdict = match (exists, file.overrides.variable_names().next()) {
            (true, _) => "is valid",
            (false, None) => "does not exist, so the defaults apply",
            (false, Some(_)) => "does not exist, so the variables and the defaults apply",
        };
        let warnings: String = warnings.iter().map(|warning| format!("\nwarning: {warning}")).collect();
        format!("{} {verdict}.\n\n{}{warnings}", escape_path(&file.path), format_fields(&summary))
    })?;
    Ok(ExitCode::SUCCESS)
}

fn report_invalid_policy(context: &CommandContext, file: &PolicyFile, error: ConfigError) -> Result<ExitCode> {
    let mut report = json!({ "ok": false, "file": file.path.to_string_lossy(), "line": null, "key": null });
    if let ConfigError::Invalid { line, key, .. } = &error {
        report["line"] = json!(line);
        report["key"] = json!(key);
    }
    let message = format_error(error.into());
    if context.json {
        report["error"] = json!(message);
        print_line(&format!("{report:#}"))?;
    } else {
        print_error(&message);
    }
    Ok(Failure::CheckFailed.into())
}

fn summarize_policy(policy: &Policy, file: &PolicyFile) -> Value {
    let payments = &policy.payments;
    json!({
        "mode": policy.mode,
        "strategy": payments.strategy,
        "max_daily_usd": payments.max_daily,
        "max_per_request_usd": payments.max_per_request,
        "approval_above_usd": payments.approval_above,
        "trial_max_daily_usd": payments.unknown.max_daily,
        "trusted_domains": payments.trusted_domains.len(),
        "denied_domains": payments.denied_domains.len() + policy.network.denied_domains.len(),
        "agents": policy.agents.len(),
        "routes": policy.routes.groups.len(),
        "rpc_nodes": policy.rpc.nodes.len(),
        "own_assets": policy.assets.custom_asset_count(),
        "webhook": policy.alerts.webhook.is_some(),
        "set_by_variables": file.overrides.variable_names().collect::<Vec<_>>(),
    })
}
