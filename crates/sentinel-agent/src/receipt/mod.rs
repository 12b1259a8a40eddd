//! Work receipts, which record what changed in a workspace, which checks ran on it, and what was spent meanwhile.
//!
//! The format is a superset of that of the earlier tool mythos-sentinel, whose receipts and snapshots can be read too.

mod checks;
pub mod default_paths;
mod snapshot;
mod spend;
mod verify;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use sentinel_config::read_text_with_limit;
use sentinel_core::attest::canonical::canonicalize_json_without_key;
use sentinel_project::{
    Project, ProjectError, ProjectRecord, STATE_DIRECTORY_NAME, scan,
    scan::ScanError,
    verify::mask_secrets,
    workspace::{WorkspaceError, format_path},
};
use sentinel_util::{
    hash::sha256_hex,
    text::{append_likely_cause, escape_unprintable},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::{
    checks::ReceiptCheck,
    snapshot::{ReceiptDiff, ReceiptSnapshot, SnapshotFileEntry},
    spend::{ReceiptSpend, ReceiptSpendSource},
    verify::{ReceiptIntegrity, ReceiptVerification, verify_receipt},
};

const RECEIPT_SCHEMA_URL: &str = "https://mythos.dev/schemas/agent-receipt.v0.json";
const SCANNER_NAME: &str = "sentinel";
/// The size limit of a document, which allows for two snapshots of a million files.
const MAX_FILE_BYTES: u64 = 512 << 20;

/// An error in issuing or verifying a receipt.
#[derive(Debug, thiserror::Error)]
pub enum ReceiptError {
    /// A file or directory could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The path that was read.
        path: PathBuf,
        /// The I/O error.
        cause: io::Error,
    },
    /// A file is not a valid receipt or snapshot.
    #[error("{} is not a {kind}: {}", path.display(), escape_unprintable(reason))]
    Invalid {
        /// The file.
        path: PathBuf,
        /// The expected kind of document.
        kind: &'static str,
        /// The parse error.
        reason: String,
    },
    /// The workspace could not be hashed.
    #[error(transparent)]
    Workspace(#[from] WorkspaceError),
    /// The project log could not be read or written.
    #[error(transparent)]
    Project(#[from] ProjectError),
    /// The security scan failed.
    #[error(transparent)]
    Scan(#[from] ScanError),
}

/// The record of one piece of work.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkReceipt {
    /// The URL of the format's schema.
    pub schema: String,
    /// When the receipt was issued.
    pub created_at: Timestamp,
    /// Who did the work.
    pub agent: ReceiptAgent,
    /// The project root.
    pub workspace: String,
    /// The issuer's description of the work.
    pub summary: String,
    /// The files that changed.
    pub diff: ReceiptDiff,
    /// The result of the security scan.
    pub verification: ReceiptScanSummary,
    /// The latest run of each check since the first snapshot.
    #[serde(default)]
    pub checks: Vec<ReceiptCheck>,
    /// What was spent.
    pub spend: Option<ReceiptSpend>,
    /// The workspace files that hold the snapshots and the receipt itself.
    #[serde(rename = "leftOut", default)]
    pub excluded_paths: Vec<String>,
    /// The workspace before and after the work.
    pub snapshots: ReceiptSnapshots,
    /// The SHA-256 of the other fields as canonical JSON. A receipt from mythos-sentinel has none.
    pub digest: Option<String>,
}

/// The agent's identity, as stated by the issuer and not verified.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReceiptAgent {
    /// The agent's name.
    pub name: String,
    /// The model provider.
    pub provider: String,
    /// The tool that ran the agent.
    pub tool: String,
}

/// The result of the security scan in a receipt.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptScanSummary {
    /// The name of the scanner.
    pub scanner: String,
    /// The number of findings.
    pub finding_count: usize,
    /// The severity of the worst finding, or `none`.
    pub highest_severity: Option<String>,
    /// Whether the scan passed.
    pub ok: bool,
    /// The number of suppressed findings and ignored paths.
    #[serde(rename = "suppressed", default)]
    pub suppressed_count: usize,
}

/// The workspace before and after the work.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReceiptSnapshots {
    /// The snapshot taken before the work.
    pub before: ReceiptSnapshot,
    /// The snapshot taken after the work.
    pub after: ReceiptSnapshot,
}

/// The inputs of [`WorkReceipt::issue`].
pub struct WorkReceiptInput<'a> {
    /// The snapshot taken before the work.
    pub before: ReceiptSnapshot,
    /// The snapshot taken after the work, or `None` to take one now.
    pub after: Option<ReceiptSnapshot>,
    /// A description of the work.
    pub summary: &'a str,
    /// Who did the work.
    pub agent: ReceiptAgent,
    /// What was spent.
    pub spend: ReceiptSpend,
    /// The files in which the snapshots and the receipt are stored.
    pub excluded_files: Vec<&'a Path>,
}

/// The log record of a receipt. It is used to detect a receipt that was edited and given a new digest.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReceiptIssuedRecord {
    pub(crate) created_at: Timestamp,
    pub(crate) digest: String,
    pub(crate) summary: String,
}

impl ProjectRecord for ReceiptIssuedRecord {
    const KIND: &'static str = "receipt";

    fn subject(&self) -> String {
        self.created_at.to_string()
    }
}

impl WorkReceipt {
    /// Scans `project`, collects its checks, and returns a receipt whose digest is recorded in the log.
    pub fn issue(project: &Project, input: WorkReceiptInput) -> Result<Self, ReceiptError> {
        let excluded_paths: Vec<_> =
            input.excluded_files.iter().filter_map(|path| to_snapshot_path(&project.root, path)).collect();
        let (before, after) = match input.after {
            Some(after) => (input.before.normalize_to_match(&after, &project.root), after),
            None => (input.before, ReceiptSnapshot::capture(&project.root)?),
        };

        // Create `.sentinel` first. The scan uses it to find the root, and must behave the same at verification.
        project.initialize()?;
        let checks = checks::find_checks_between(&project.read_log()?, &before, &after)?;
        let before = before.exclude_paths(&excluded_paths);
        let after = after.exclude_paths(&excluded_paths);
        let ReceiptAgent { name, provider, tool } = input.agent;
        let mut receipt = Self {
            schema: RECEIPT_SCHEMA_URL.into(),
            created_at: Timestamp::now(),
            agent: ReceiptAgent {
                name: mask_secrets(&name),
                provider: mask_secrets(&provider),
                tool: mask_secrets(&tool),
            },
            workspace: format_path(&project.root),
            summary: mask_secrets(input.summary),
            diff: after.clone().normalize_to_match(&before, &project.root).diff_from(&before),
            verification: ReceiptScanSummary::from_report(&scan::scan_path(
                &project.root,
                &scan::ScanOptions::default(),
            )?),
            checks,
            spend: Some(input.spend),
            excluded_paths,
            snapshots: ReceiptSnapshots { before, after },
            digest: None,
        };

        let digest = compute_receipt_digest(&serde_json::to_string(&receipt).expect("a receipt has only string keys"))
            .expect("a receipt is within the JSON depth limit");
        let created_at = receipt.created_at;
        let summary = receipt.summary.clone();
        project.lock_log()?.append(ReceiptIssuedRecord { created_at, digest: digest.clone(), summary })?;
        receipt.digest = Some(digest);
        Ok(receipt)
    }
}

impl ReceiptScanSummary {
    fn from_report(report: &scan::ScanReport) -> Self {
        Self {
            scanner: SCANNER_NAME.into(),
            finding_count: report.summary.finding_count,
            highest_severity: Some(
                report.summary.highest_severity.map_or("none".into(), |severity| severity.to_string()),
            ),
            ok: report.ok,
            suppressed_count: report.suppressed.inline + report.suppressed.baseline + report.suppressed.ignored_paths,
        }
    }
}

/// Returns the name of `path`, which need not exist, in a snapshot of `root`. Returns `None` if it is outside `root` or
/// inside `.sentinel`.
pub fn to_snapshot_path(root: &Path, path: &Path) -> Option<String> {
    let path = std::path::absolute(path).ok()?;
    let mut ancestors = path.ancestors().skip(1);
    let resolved_path = ancestors
        .find_map(|directory| Some(directory.canonicalize().ok()?.join(path.strip_prefix(directory).ok()?)))?;
    resolved_path.strip_prefix(root).ok().filter(|name| !name.starts_with(STATE_DIRECTORY_NAME)).map(format_path)
}

fn compute_receipt_digest(receipt: &str) -> serde_json::Result<String> {
    Ok(sha256_hex(canonicalize_json_without_key(receipt, "digest")?))
}

fn read_document(path: &Path) -> Result<String, ReceiptError> {
    let text = File::open(path).and_then(|file| read_text_with_limit(file, MAX_FILE_BYTES));
    text.map_err(|cause| ReceiptError::Read { path: path.to_owned(), cause })
}

fn parse_document<T: DeserializeOwned>(path: &Path, text: &str, kind: &'static str) -> Result<T, ReceiptError> {
    serde_json::from_str(text).map_err(|error| ReceiptError::Invalid {
        path: path.to_owned(),
        kind,
        reason: append_likely_cause(&error, text, error.line()),
    })
}
