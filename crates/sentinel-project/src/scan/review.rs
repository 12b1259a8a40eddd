//! Scans what a diff introduces. Ignore files are disregarded, because the diff may have changed them.

use std::{collections::HashSet, path::Path};

use ignore::gitignore::Gitignore;
use rayon::prelude::*;
use sentinel_core::secrets;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    RuleCategory, RuleSeverity, ScanError, ScanFinding, ScanOptions, ScanReport, ScanSkipReason, file_reader,
    file_scan,
    file_scan::FileScanResults,
    git_diff::{GitDiff, GitDiffEntry},
    rules::ScanRules,
    walk::ScanFileList,
};
use crate::workspace::{compile_patterns, format_path};

/// The suffix of a warning's fingerprint. A baseline cannot accept a warning, because a changed baseline file could
/// then suppress the warning about that change.
const WARNING_FINGERPRINT_SUFFIX: &str = ":changed";

/// The result of scanning a diff.
#[derive(Debug, Serialize)]
pub struct DiffScanReport {
    /// The base commit, or `None` if there is no earlier commit and every file is new.
    pub base: Option<String>,
    /// The number of files that differ from the base.
    #[serde(rename = "changed")]
    pub changed_file_count: usize,
    /// The findings that the diff introduces.
    #[serde(flatten)]
    pub report: ScanReport,
}

/// The contents of `config/review.toml`.
#[derive(Deserialize)]
struct SensitivePathConfig {
    #[serde(rename = "surfaces")]
    rules: Vec<SensitivePathRule>,
}

/// Paths for which any change produces a warning.
#[derive(Deserialize)]
struct SensitivePathRule {
    rule: String,
    message: String,
    paths: Vec<String>,
}

/// Scans the changes in the checkout at `root` since `base`, which defaults to the parent of `HEAD`.
pub fn review_diff(root: &Path, base: Option<&str>, options: &ScanOptions) -> Result<DiffScanReport, ScanError> {
    let diff = GitDiff::compute(root, base)?;
    let rules = ScanRules::load(options)?;
    let SensitivePathConfig { rules: sensitive_paths } =
        toml::from_str(include_str!("../../../../config/review.toml")).expect("config/review.toml is valid");
    let sensitive_paths: Vec<(Gitignore, _)> =
        sensitive_paths.iter().map(|sensitive| (compile_patterns(&sensitive.paths), sensitive)).collect();

    let existing_files = diff.files.par_iter().filter(|file| !file.is_deleted);
    let results =
        existing_files.map_init(Vec::new, |buffer, file| scan_changed_file(root, &diff, &rules, file, buffer));
    let mut results = results.try_reduce(FileScanResults::default, |a, b| Ok(a.merge(b)))?;
    for file in &diff.files {
        let matched =
            sensitive_paths.iter().find(|(paths, _)| paths.matched_path_or_any_parents(&file.path, false).is_ignore());
        if let Some((_, sensitive)) = matched {
            results.findings.push(build_warning(&file.path, &sensitive.rule, &sensitive.message));
        }
    }

    let mut accepted = options.baseline.load_fingerprints(root)?;
    accepted.retain(|fingerprint| !fingerprint.ends_with(WARNING_FINGERPRINT_SUFFIX));
    let report = super::build_report(root, results, &accepted, ScanFileList::default(), options);
    Ok(DiffScanReport { changed_file_count: diff.files.len(), base: diff.base, report })
}

/// Scans `file`, keeps the findings that its base version did not have, and adds warnings about risky changes.
fn scan_changed_file(
    root: &Path,
    diff: &GitDiff,
    rules: &ScanRules,
    file: &GitDiffEntry,
    buffer: &mut Vec<u8>,
) -> Result<FileScanResults, ScanError> {
    let path = &file.path;
    let is_package = file.path.ends_with("package.json");
    let content = if root.join(path).is_symlink() {
        Err(ScanSkipReason::Symlink.into())
    } else {
        file_reader::read_content(root, path, rules, buffer)
    };
    let text = content.as_ref().map_or(&[][..], |content| content.text);
    let mut results = file_scan::scan_file_content(rules, path, content, false);
    if results.findings.is_empty() && results.inline_suppressed_count == 0 && !is_package {
        return Ok(results);
    }

    let mut base_text = diff.read_base_content(file)?;
    let base_text = file_reader::normalize_text(&mut base_text);
    let base_results = file_scan::scan_file_text(rules, path, Ok(base_text), false);
    remove_preexisting_findings(&mut results.findings, &base_results.findings, text, base_text);
    for finding in &mut results.findings {
        if finding.category == RuleCategory::Lifecycle && !finding.excerpt.starts_with("\"prepare\"") {
            finding.severity = finding.severity.max(RuleSeverity::High);
        }
    }

    let parse_scripts =
        |text| serde_json::from_slice::<Value>(text).ok().and_then(|package| package.get("scripts").cloned());
    if is_package && parse_scripts(base_text) != parse_scripts(text) {
        results.findings.push(build_warning(path, "script-changed", "The package's scripts have changed"));
    }
    if results.inline_suppressed_count > base_results.inline_suppressed_count {
        results.findings.push(build_warning(path, "finding-excused", "A new comment suppresses a finding"));
    }
    Ok(results)
}

/// Removes the `findings` in `text` that are also among the `base_findings` in `base_text`.
fn remove_preexisting_findings(
    findings: &mut Vec<ScanFinding>,
    base_findings: &[ScanFinding],
    text: &[u8],
    base_text: &[u8],
) {
    let base_fingerprints: HashSet<_> = base_findings.iter().map(|finding| &finding.fingerprint).collect();
    let is_newline = |byte: &u8| *byte == b'\n';
    let base_lines: HashSet<_> = base_text.split(is_newline).collect();
    let lines: Vec<_> = text.split(is_newline).collect();
    findings.retain(|finding| {
        let Some(line_number) = finding.line else { return true };
        // A fingerprint excludes passwords, so a changed password has the same fingerprint as the old one.
        let is_line_changed = lines.get(line_number - 1).is_none_or(|line| !base_lines.contains(line));
        !base_fingerprints.contains(&finding.fingerprint) || finding.category == RuleCategory::Secret && is_line_changed
    });
}

fn build_warning(path: &Path, rule: &str, message: &str) -> ScanFinding {
    let path = secrets::mask_secrets(&format_path(path), &[]);
    ScanFinding {
        rule: rule.into(),
        category: RuleCategory::File,
        severity: RuleSeverity::Medium,
        message: message.into(),
        fingerprint: format!("{rule}:{path}{WARNING_FINGERPRINT_SUFFIX}"),
        path,
        line: None,
        column: None,
        excerpt: String::new(),
    }
}
