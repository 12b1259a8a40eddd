//! Scans a directory tree for secrets, risky commands, prompt injection and unsafe workflows.
//!
//! A scan needs no key, home directory or network. No file can abort it, and everything that it skips or suppresses is
//! accounted for in the report.

mod baseline;
mod file_reader;
mod file_scan;
mod git_diff;
mod location;
mod prose;
mod report;
mod review;
mod rules;
mod sarif;
#[cfg(test)]
mod tests;
mod walk;

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use rayon::prelude::*;
use sentinel_config::ConfigError;
pub use sentinel_core::detect::{RuleCategory, RuleSeverity};
use sentinel_core::secrets;
use sentinel_util::{sync::lock, text::escape_unprintable};

pub use self::{
    baseline::ScanBaseline,
    report::{
        FailureThreshold, ScanFinding, ScanReport, ScanSkipReason, ScanSummary, SkippedScanPath, SuppressionCounts,
    },
    review::{DiffScanReport, review_diff},
    sarif::to_sarif,
};
use self::{file_scan::FileScanResults, rules::ScanRules, walk::ScanFileList};

/// An error that prevents a scan from running.
#[derive(Debug, thiserror::Error)]
pub enum ScanError {
    /// The path to scan cannot be resolved.
    #[error("cannot scan {}: {cause}", path.display())]
    Target {
        /// The path as given.
        path: PathBuf,
        /// The underlying error.
        cause: io::Error,
    },
    /// A rule file, prose list or baseline is invalid.
    #[error("{}: {}", path.display(), escape_unprintable(reason))]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// Git could not compute the diff.
    #[error("cannot tell what has changed: {0}")]
    Git(String),
    /// A configuration file could not be read.
    #[error(transparent)]
    Config(#[from] ConfigError),
}

/// The options of a scan.
#[derive(Clone, Debug, Default)]
pub struct ScanOptions {
    /// The lowest severity that fails the scan.
    pub fail_on: FailureThreshold,
    /// Additional rule files, in gitleaks format.
    pub rule_files: Vec<PathBuf>,
    /// Whether to check documents for canned phrases and decorative symbols.
    pub check_prose: bool,
    /// A file that extends or replaces the built-in prose list.
    pub prose_list_path: Option<PathBuf>,
    /// The accepted findings.
    pub baseline: ScanBaseline,
    /// Whether to disregard ignore files and inline suppressions, for a tree that someone else wrote.
    pub is_untrusted: bool,
    /// Whether to also scan installed packages and tool caches.
    pub include_caches: bool,
}

/// Scans the directory or file at `path`.
pub fn scan_path(path: &Path, options: &ScanOptions) -> Result<ScanReport, ScanError> {
    scan_with_progress(path, options, |_| ())
}

/// Like [`scan_path`], but calls `progress` with the total file count after each file, from any thread.
pub fn scan_with_progress(
    path: &Path,
    options: &ScanOptions,
    progress: impl Fn(usize) + Sync,
) -> Result<ScanReport, ScanError> {
    let target = path.canonicalize().map_err(|cause| ScanError::Target { path: path.to_owned(), cause })?;
    let root = walk::find_scan_root(&target);
    let (rules, file_list) =
        rayon::join(|| ScanRules::load(options), || ScanFileList::collect(&root, &target, options));
    let rules = rules?;
    let accepted = options.baseline.load_fingerprints(&root)?;

    // Each thread reuses one buffer, because faulting in fresh memory costs more than reading a file into it.
    let buffers: Vec<_> = (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect();
    let results = file_list.files.par_iter().map(|file| {
        let buffer = &mut lock(&buffers[rayon::current_thread_index().unwrap_or(0)]);
        let content = if file.is_symlink {
            Err(ScanSkipReason::Symlink.into())
        } else {
            file_reader::read_content(&root, &file.path, &rules, buffer)
        };
        let results = file_scan::scan_file_content(&rules, &file.path, content, options.is_untrusted);
        progress(file_list.files.len());
        results
    });
    let results = results.reduce(FileScanResults::default, FileScanResults::merge);
    Ok(build_report(&root, results, &accepted, file_list, options))
}

/// Removes the findings whose fingerprints are in `accepted`, and sorts and summarizes the rest.
fn build_report(
    root: &Path,
    results: FileScanResults,
    accepted: &HashSet<String>,
    file_list: ScanFileList,
    options: &ScanOptions,
) -> ScanReport {
    let FileScanResults { mut findings, mut skipped, inline_suppressed_count, file_count, byte_count } = results;
    let total_count = findings.len();
    findings.retain(|finding| !accepted.contains(&finding.fingerprint));
    let suppressed = SuppressionCounts {
        inline: inline_suppressed_count,
        baseline: total_count - findings.len(),
        ignored_paths: file_list.count_ignored(),
    };
    findings.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));

    skipped.extend(file_list.skipped);
    for entry in &mut skipped {
        entry.path = secrets::mask_secrets(&entry.path, &[]);
    }
    skipped.sort_by(|a, b| a.path.cmp(&b.path));

    let summary = ScanSummary::from_findings(&findings, options.fail_on, file_count, byte_count);
    ScanReport {
        ok: summary.failing_count == 0,
        root: crate::workspace::format_path(root),
        summary,
        findings,
        suppressed,
        skipped,
    }
}
