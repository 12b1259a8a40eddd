//! Verifies that a receipt is unmodified and that the workspace still matches it.

use std::{collections::HashSet, path::Path};

use sentinel_project::{
    Project, ProjectLog, scan,
    scan::{FailureThreshold, ScanFinding, ScanSummary},
};
use serde::Serialize;

use super::{
    ReceiptCheck, ReceiptDiff, ReceiptError, ReceiptIssuedRecord, ReceiptSnapshot, ReceiptSnapshots, ReceiptSpend,
    SCANNER_NAME, WorkReceipt, checks, compute_receipt_digest, to_snapshot_path,
};

/// The result of verifying a receipt.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptVerification {
    /// Whether the receipt is intact, the workspace matches it, and the scan passes.
    pub ok: bool,
    /// Whether the receipt was modified.
    #[serde(rename = "seal")]
    pub integrity: ReceiptIntegrity,
    /// The files that have changed since the receipt.
    pub drift: ReceiptDiff,
    /// The files that were not compared.
    #[serde(rename = "leftOut")]
    pub excluded_paths: Vec<String>,
    /// The receipt's checks. One is valid only if the receipt is intact, no file has drifted, and the log confirms it.
    pub checks: Vec<ReceiptCheck>,
    /// The spend that the receipt states.
    pub spend: Option<ReceiptSpend>,
    /// The totals of a new security scan.
    pub scan_summary: ScanSummary,
    /// The findings at or above the failure threshold.
    pub failing_findings: Vec<ScanFinding>,
}

/// Whether a receipt is as it was issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "state", content = "reason")]
pub enum ReceiptIntegrity {
    /// It matches its digest, and the project log has that digest.
    Logged,
    /// It matches its digest, but the project has no log to compare with.
    Unlogged,
    /// It is from mythos-sentinel, which writes no digest.
    #[serde(rename = "absent")]
    NoDigest,
    /// It was modified or forged, as this reason explains.
    #[serde(rename = "broken")]
    Invalid(&'static str),
}

/// Verifies the receipt at `path` against `project`, and scans the project with the threshold `fail_on`.
pub fn verify_receipt(
    project: &Project,
    path: &Path,
    fail_on: FailureThreshold,
) -> Result<ReceiptVerification, ReceiptError> {
    let text = super::read_document(path)?;
    let receipt: WorkReceipt = super::parse_document(path, &text, "work receipt")?;
    let log = project.read_log()?;
    let logged_checks = checks::find_checks_between(&log, &receipt.snapshots.before, &receipt.snapshots.after)?;
    let integrity = check_integrity(&log, project.exists(), &receipt, &text)?;
    drop(log);
    let WorkReceipt { snapshots: ReceiptSnapshots { after, .. }, mut excluded_paths, mut checks, spend, .. } = receipt;

    // The receipt may have been moved, so exclude its current path. If it overwrote a file that it lists, that still
    // counts as drift.
    let receipt_path =
        to_snapshot_path(&project.root, path).filter(|name| after.files.iter().all(|file| file.path != *name));
    excluded_paths.extend(receipt_path.filter(|name| !excluded_paths.contains(name)));
    let drift = ReceiptSnapshot::capture(&project.root)?
        .normalize_to_match(&after, &project.root)
        .exclude_paths(&excluded_paths)
        .diff_from(&after);

    let matches_workspace = drift.changed_count == 0 && !matches!(integrity, ReceiptIntegrity::Invalid(_));
    let confirmed: HashSet<_> =
        logged_checks.iter().filter(|check| check.is_valid).map(|check| (&check.record_id, &check.command)).collect();
    for check in &mut checks {
        let is_confirmed =
            integrity == ReceiptIntegrity::Logged && confirmed.contains(&(&check.record_id, &check.command));
        let reason =
            if matches_workspace { "the log does not confirm it" } else { "the receipt does not describe these files" };
        if check.failure_reason.is_none() && !(matches_workspace && is_confirmed) {
            check.failure_reason = Some(reason.into());
        }
        check.is_valid = check.failure_reason.is_none();
    }

    let mut report = scan::scan_path(&project.root, &scan::ScanOptions { fail_on, ..scan::ScanOptions::default() })?;
    report.findings.retain(|finding| fail_on.is_reached_by(finding));
    let ok = matches_workspace && report.ok;
    let scan_summary = report.summary;
    let failing_findings = report.findings;
    Ok(ReceiptVerification { ok, integrity, drift, excluded_paths, checks, spend, scan_summary, failing_findings })
}

/// Compares `receipt`, which was parsed from `text`, with its own digest and with the digest that `log` recorded.
fn check_integrity(
    log: &ProjectLog,
    has_log: bool,
    receipt: &WorkReceipt,
    text: &str,
) -> Result<ReceiptIntegrity, ReceiptError> {
    let issued = log.iter_by_subject::<ReceiptIssuedRecord>(&receipt.created_at.to_string()).next_back().transpose()?;
    // Canonicalization rejects a duplicate key, which two parsers could interpret differently.
    let digest = compute_receipt_digest(text).ok();
    let ReceiptSnapshots { before, after } = &receipt.snapshots;
    let diff = &receipt.diff;
    let has_sentinel_fields = receipt.verification.scanner == SCANNER_NAME
        || receipt.spend.is_some()
        || after.tree_digest.is_some()
        || !receipt.checks.is_empty()
        || !receipt.excluded_paths.is_empty();
    let is_consistent = || {
        let actual_diff = after.diff_from(before);
        actual_diff.changes_by_path() == diff.changes_by_path() && actual_diff.changed_count == diff.changed_count
    };

    Ok(match (&receipt.digest, issued) {
        (Some(_), _) if receipt.digest != digest => ReceiptIntegrity::Invalid("it does not match its digest"),
        (stated_digest, Some(issued)) if stated_digest.as_ref() == Some(&issued.record.digest) => {
            ReceiptIntegrity::Logged
        }
        (_, Some(_)) => ReceiptIntegrity::Invalid("it is not the one that the log recorded"),
        (Some(_), None) if has_log => ReceiptIntegrity::Invalid("this project's log has no record of it"),
        (Some(_), None) => ReceiptIntegrity::Unlogged,
        (None, None) if has_sentinel_fields => ReceiptIntegrity::Invalid("its digest has been removed"),
        (None, None) if !is_consistent() => {
            ReceiptIntegrity::Invalid("its list of changes does not follow from its snapshots")
        }
        (None, None) => ReceiptIntegrity::NoDigest,
    })
}
