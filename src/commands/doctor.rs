//! `sentinel doctor`: prints a diagnosis of the installation.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_run::doctor::{Diagnostic, DiagnosticStatus, check_installation, probe_http_clients};
use serde_json::json;

use super::env::LIMITATIONS_NOTE;
use crate::{
    cli::{
        args::DEFAULT_LISTEN_ADDRESS,
        context::CommandContext,
        error::{Failure, to_exit_code},
        output::{format_table, get_serialized_name},
    },
    demo::seller::DemoSeller,
};

pub(crate) fn run(context: &CommandContext) -> Result<ExitCode> {
    let mut diagnostics = check_installation(&context.home, &context.policy, DEFAULT_LISTEN_ADDRESS.parse()?);
    diagnostics.extend(probe_http_clients(async |ca| DemoSeller::start(ca, &[]).await)?);

    let is_healthy = diagnostics.iter().all(|diagnostic| diagnostic.status != DiagnosticStatus::Fail);
    context.print_report(&json!({ "ok": is_healthy, "checks": diagnostics, "note": LIMITATIONS_NOTE }), |_| {
        format!("{}\n\n{LIMITATIONS_NOTE}", format_table(&[], diagnostics.iter().map(build_row)))
    })?;
    Ok(to_exit_code(is_healthy, Failure::CheckFailed))
}

fn build_row(diagnostic: &Diagnostic) -> Vec<String> {
    vec![get_serialized_name(diagnostic.status), diagnostic.check.into(), diagnostic.detail.clone()]
}
