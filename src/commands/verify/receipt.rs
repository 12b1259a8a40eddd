//! `sentinel verify --receipt`: checks a work receipt against the files.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, Result};
use sentinel_agent::receipt::{
    ReceiptError, ReceiptIntegrity, ReceiptVerification, default_paths::find_latest_receipt, verify_receipt,
};
use sentinel_project::scan::FailureThreshold;
use sentinel_util::text::escape_unprintable;
use serde_json::json;

use crate::{
    cli::{
        context::CommandContext,
        error::{Failure, format_error, to_exit_code},
        output::format_count,
    },
    commands::{
        receipt::{format_changes, format_evidence},
        scan::format_findings,
    },
};

#[derive(clap::Args)]
pub(crate) struct VerifyReceiptArgs {
    /// Check a work receipt, or the `latest`, against the files; exits with 4 if either has changed, or if a scan fails
    #[arg(long, value_name = "FILE")]
    pub receipt: Option<PathBuf>,
    /// The directory that the receipt describes [default: the project]
    #[arg(long, value_name = "DIR", requires = "receipt")]
    path: Option<PathBuf>,
    /// The minimum severity of a finding that fails the receipt [default: high]
    #[arg(long, value_name = "SEVERITY", requires = "receipt")]
    fail_on: Option<FailureThreshold>,
}

pub(super) fn run(context: &CommandContext, path: &Path, args: &VerifyReceiptArgs) -> Result<ExitCode> {
    let project = context.open_project_at(args.path.as_deref())?;
    let path = if path.as_os_str() == "latest" && !path.exists() {
        find_latest_receipt(&project)
            .context("there is no receipt in .sentinel/receipts; `sentinel receipt` makes one")?
    } else {
        path.to_owned()
    };
    match verify_receipt(&project, &path, args.fail_on.unwrap_or_default()) {
        Ok(verification) => {
            context.print_report(&verification, format_verification)?;
            Ok(to_exit_code(verification.ok, Failure::Unverified))
        }
        // A receipt that cannot be parsed may have been tampered with, so it is a failed verification.
        Err(error @ ReceiptError::Invalid { .. }) => {
            let reason = format_error(error.into());
            // The JSON key `seal` holds the result of the receipt's integrity check.
            let report = json!({ "ok": false, "seal": { "state": "broken", "reason": reason } });
            context.print_report(&report, |_| escape_unprintable(&format!("[FAIL] {reason}.")))?;
            Ok(Failure::Unverified.into())
        }
        Err(error) => Err(error.into()),
    }
}

fn format_verification(verification: &ReceiptVerification) -> String {
    let mut lines = [format_changes(&verification.drift), format_findings(&verification.failing_findings)].concat();
    match verification.integrity {
        ReceiptIntegrity::Invalid(reason) => lines.push(format!("[FAIL] The receipt has been edited: {reason}.")),
        _ => lines.extend(format_evidence(&verification.checks, verification.spend.as_ref())),
    }
    match verification.integrity {
        ReceiptIntegrity::Unlogged => lines.push("[WARN] The receipt is not recorded in this project's log.".into()),
        ReceiptIntegrity::NoDigest => {
            lines.push("[WARN] The receipt has no digest, so an edit to it might not show.".into())
        }
        ReceiptIntegrity::Logged | ReceiptIntegrity::Invalid(_) => {}
    }
    if !verification.excluded_paths.is_empty() {
        lines.push(escape_unprintable(&format!("Not compared: {}.", verification.excluded_paths.join(", "))));
    }
    if verification.drift.changed_count > 0 {
        let files = format_count(verification.drift.changed_count, "file");
        lines.push(format!("[FAIL] {files} changed since the receipt."));
    }
    if !verification.failing_findings.is_empty() {
        let findings = format_count(verification.failing_findings.len(), "finding");
        lines.push(format!("[FAIL] The scan fails, with {findings}."));
    }
    if verification.ok {
        lines.push("[OK] The files are as the receipt says, and the scan passes.".into());
    }
    lines.join("\n")
}
