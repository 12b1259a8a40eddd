//! The guard, scan and snapshot tools. Their names and arguments are compatible with mythos-sentinel, an earlier tool.

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use schemars::JsonSchema;
use sentinel_agent::receipt::ReceiptSnapshot;
use sentinel_core::{refusal::PolicyDecision, secrets::MASK_PLACEHOLDER};
use sentinel_guard::{FileAccessMode, GuardIntent};
use sentinel_project::scan;
use serde::Deserialize;
use serde_json::json;

use super::{McpTool, McpToolResult, build_result_json, get_working_directory, resolve_readable_path};
use crate::McpBackend;

/// The maximum number of findings, and of skipped files, that are listed. The summary counts all of them.
const MAX_LISTED_ENTRIES: usize = 200;

pub(crate) fn build_tools() -> Vec<McpTool> {
    vec![
        McpTool::new_read_only(
            "check_command",
            "Say whether a shell command is allowed, blocked or needs approval. It is not run.",
            |backend, CheckCommandParams { command }| check_intent(backend, GuardIntent::Command(command)),
        ),
        McpTool::new_read_only(
            "check_file",
            "Say whether a file may be read or written.",
            |backend, CheckFileParams { path, operation }| {
                check_intent(backend, GuardIntent::File { path, operation: operation.unwrap_or(FileAccessMode::Read) })
            },
        ),
        McpTool::new_read_only(
            "check_network",
            "Say whether a host may be reached.",
            |backend, CheckNetworkParams { domain }| check_intent(backend, GuardIntent::Url(domain)),
        ),
        McpTool::new_read_only(
            "scan_path",
            "Scan a directory or a file for secrets, risky commands, prompt injection and unsafe workflows.",
            scan_path,
        ),
        McpTool::new_read_only(
            "snapshot",
            "List the files of a directory with their hashes, to compare with later.",
            take_snapshot,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct CheckCommandParams {
    command: String,
}

#[derive(Deserialize, JsonSchema)]
struct CheckFileParams {
    path: PathBuf,
    #[serde(default)]
    #[schemars(with = "String", extend("enum" = ["read", "write"], "default" = "read"))]
    operation: Option<FileAccessMode>,
}

#[derive(Deserialize, JsonSchema)]
struct CheckNetworkParams {
    /// A host or a URL.
    domain: String,
}

#[derive(Deserialize, JsonSchema)]
struct SnapshotParams {
    /// By default, the working directory.
    path: Option<PathBuf>,
}

#[derive(Deserialize, JsonSchema)]
struct ScanPathParams {
    /// By default, the working directory.
    path: Option<PathBuf>,
    /// Disregard ignore files and inline suppressions, as for an untrusted tree.
    #[serde(default)]
    distrust: bool,
}

fn check_intent(backend: &dyn McpBackend, intent: GuardIntent) -> McpToolResult {
    let verdict = backend.check_intent(&intent, &get_working_directory(backend)?)?;
    Ok(build_result_json(verdict.decision == PolicyDecision::Allow, verdict))
}

fn scan_path(backend: &dyn McpBackend, ScanPathParams { path, distrust }: ScanPathParams) -> McpToolResult {
    let mut report = scan::scan_path(
        &resolve_readable_path(backend, path)?,
        &scan::ScanOptions { is_untrusted: distrust, ..Default::default() },
    )?;
    let omitted_findings = report.findings.len().saturating_sub(MAX_LISTED_ENTRIES);
    let omitted_skipped = report.skipped.len().saturating_sub(MAX_LISTED_ENTRIES);
    report.findings.truncate(MAX_LISTED_ENTRIES);
    report.skipped.truncate(MAX_LISTED_ENTRIES);
    let root = PathBuf::from(&report.root);
    for finding in &mut report.findings {
        if is_read_denied(backend, &root, &finding.path)? {
            finding.line = Default::default();
            finding.column = Default::default();
            finding.excerpt = Default::default();
            finding.fingerprint = Default::default();
        }
    }

    let mut report = build_result_json(report.ok, report);
    // `left_off` holds the number of entries that were omitted from each list.
    report["left_off"] = json!({ "findings": omitted_findings, "skipped": omitted_skipped });
    Ok(report)
}

fn take_snapshot(backend: &dyn McpBackend, SnapshotParams { path }: SnapshotParams) -> McpToolResult {
    let mut snapshot = ReceiptSnapshot::capture(&resolve_readable_path(backend, path)?)?;
    let root = Path::new(&snapshot.root);
    let files = std::mem::take(&mut snapshot.files);
    let files = files.into_par_iter().map(|file| {
        Ok(if is_read_denied(backend, root, &file.path)? {
            json!({ "path": file.path, "withheld": true })
        } else {
            json!(file)
        })
    });

    let files = files.collect::<McpToolResult<Vec<_>>>()?;
    // A short secret could also be brute-forced from the digest of the whole tree.
    if files.iter().any(|file| file["withheld"] == true) {
        snapshot.tree_digest = None;
    }

    let mut report = build_result_json(true, snapshot);
    report["files"] = files.into();
    Ok(report)
}

/// Returns whether everything but the `name` of a file must be withheld. A masked or escaped name counts as denied,
/// because the guards cannot match it to the real path.
fn is_read_denied(backend: &dyn McpBackend, root: &Path, name: &str) -> McpToolResult<bool> {
    let path = root.join(name);
    Ok(name.contains(MASK_PLACEHOLDER)
        || path.to_string_lossy().contains('\\')
        || backend.check_intent(&GuardIntent::File { path, operation: FileAccessMode::Read }, root)?.decision
            != PolicyDecision::Allow)
}
