//! Collects from the project log the checks that ran during a piece of work.

use std::collections::HashSet;

use jiff::Timestamp;
use sentinel_project::{
    ProjectError, ProjectLog,
    verify::{CheckRun, evidence::CheckFailureReason},
};
use serde::{Deserialize, Serialize};

use super::ReceiptSnapshot;

/// One check run in a receipt.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptCheck {
    /// The ID of its log record.
    #[serde(rename = "record")]
    pub record_id: String,
    /// When it was recorded.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The shell command.
    pub command: String,
    /// What the check was meant to show.
    pub claim: Option<String>,
    /// The command's exit status.
    pub exit_code: i32,
    /// The number of tests that ran, if known.
    pub tests_run: Option<u64>,
    /// Whether it is valid evidence about the files in the final snapshot.
    #[serde(rename = "holds")]
    pub is_valid: bool,
    /// The reason why it is not valid.
    #[serde(rename = "flaw")]
    pub failure_reason: Option<String>,
}

/// Returns the latest run of each command between the snapshots `before` and `after`, oldest first.
pub(crate) fn find_checks_between(
    log: &ProjectLog,
    before: &ReceiptSnapshot,
    after: &ReceiptSnapshot,
) -> Result<Vec<ReceiptCheck>, ProjectError> {
    log.ensure_intact()?;
    let mut checks = Vec::new();
    let mut seen_commands = HashSet::new();
    for entry in log.iter_records::<CheckRun>().rev() {
        let entry = entry?;
        if entry.position < log.first_trusted_position() {
            break;
        }
        // A merged log is not in time order, so an older entry does not end the search.
        if !(before.created_at..=after.created_at).contains(&entry.timestamp) || !seen_commands.insert(entry.subject) {
            continue;
        }
        let run = entry.record;
        let is_stale = after.tree_digest.as_ref() != Some(&run.tree_digest);
        let failure_reason = run.failure_reason().or(is_stale.then_some(CheckFailureReason::Stale));
        checks.push(ReceiptCheck {
            record_id: entry.id,
            timestamp: entry.timestamp,
            command: run.command,
            claim: run.claim,
            exit_code: run.exit_code,
            tests_run: run.tests_run,
            is_valid: failure_reason.is_none(),
            failure_reason: failure_reason.map(|failure_reason| failure_reason.to_string()),
        });
    }
    checks.reverse();
    Ok(checks)
}
