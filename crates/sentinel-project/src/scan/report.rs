//! The report of a scan. It never contains a secret.

use std::{cmp::Reverse, fmt, io, str::FromStr};

use serde::Serialize;

use super::{RuleCategory, RuleSeverity};

/// The result of a scan.
#[derive(Debug, Serialize)]
pub struct ScanReport {
    /// Whether no finding reaches the failure threshold.
    pub ok: bool,
    /// The directory that all paths are relative to.
    pub root: String,
    /// The totals.
    pub summary: ScanSummary,
    /// The findings, most severe first.
    pub findings: Vec<ScanFinding>,
    /// The number of suppressed findings and ignored paths.
    pub suppressed: SuppressionCounts,
    /// The paths that were not scanned, or not in full.
    pub skipped: Vec<SkippedScanPath>,
}

/// The totals of a scan.
#[derive(Debug, Serialize)]
pub struct ScanSummary {
    /// The number of files scanned.
    #[serde(rename = "files")]
    pub file_count: usize,
    /// The number of bytes scanned.
    #[serde(rename = "bytes")]
    pub byte_count: usize,
    /// The number of findings reported.
    #[serde(rename = "findings")]
    pub finding_count: usize,
    /// The number of findings that reach the threshold.
    #[serde(rename = "failing")]
    pub failing_count: usize,
    /// The failure threshold.
    pub fail_on: FailureThreshold,
    /// The highest severity of any finding.
    #[serde(rename = "highest")]
    pub highest_severity: Option<RuleSeverity>,
    /// The number of critical findings.
    pub critical: usize,
    /// The number of high-severity findings.
    pub high: usize,
    /// The number of medium-severity findings.
    pub medium: usize,
    /// The number of low-severity findings.
    pub low: usize,
}

/// One match of a rule.
#[derive(Clone, Debug, Serialize)]
pub struct ScanFinding {
    /// The rule's ID.
    pub rule: String,
    /// The rule's category.
    pub category: RuleCategory,
    /// The rule's severity for this kind of file.
    pub severity: RuleSeverity,
    /// The rule's description.
    pub message: String,
    /// The path relative to the scan root.
    pub path: String,
    /// The 1-based line, or `None` for a finding about the whole file.
    pub line: Option<usize>,
    /// The 1-based column in characters, or `None` for a finding about the whole file.
    pub column: Option<usize>,
    /// The matched text, masked and safe to print.
    pub excerpt: String,
    /// An identifier that stays the same when the finding moves within its file.
    pub fingerprint: String,
}

/// The number of findings or paths that each suppression mechanism excluded from a report.
#[derive(Debug, Serialize)]
pub struct SuppressionCounts {
    /// Findings suppressed by inline comments.
    pub inline: usize,
    /// Findings accepted by the baseline.
    pub baseline: usize,
    /// Files and directories excluded by ignore files. They are also listed as skipped.
    pub ignored_paths: usize,
}

/// A path that was not scanned, or not in full.
#[derive(Debug, Serialize)]
pub struct SkippedScanPath {
    /// The path relative to the scan root.
    pub path: String,
    /// Why it was skipped.
    #[serde(flatten)]
    pub detail: ScanSkipDetail,
}

/// Why a path was skipped.
#[derive(Debug, Serialize)]
pub struct ScanSkipDetail {
    /// The category.
    pub reason: ScanSkipReason,
    /// Further details, such as an I/O error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// The category of a skipped path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ScanSkipReason {
    /// It could not be read.
    Unreadable,
    /// Only its beginning was scanned.
    TooLarge,
    /// It is a pipe, a socket or a device.
    #[serde(rename = "special")]
    SpecialFile,
    /// It is a symbolic link.
    #[serde(rename = "link")]
    Symlink,
    /// It is a binary file.
    Binary,
    /// An ignore file excludes it.
    Ignored,
    /// It holds installed packages or a tool's cache.
    Cache,
}

/// The lowest severity that fails a scan. With `None`, no finding does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailureThreshold(pub Option<RuleSeverity>);

impl ScanSummary {
    pub(super) fn from_findings(
        findings: &[ScanFinding],
        fail_on: FailureThreshold,
        file_count: usize,
        byte_count: usize,
    ) -> Self {
        let count_findings = |severity| findings.iter().filter(|finding| finding.severity == severity).count();
        Self {
            file_count,
            byte_count,
            finding_count: findings.len(),
            failing_count: findings.iter().filter(|finding| fail_on.is_reached_by(finding)).count(),
            fail_on,
            highest_severity: findings.iter().map(|finding| finding.severity).max(),
            critical: count_findings(RuleSeverity::Critical),
            high: count_findings(RuleSeverity::High),
            medium: count_findings(RuleSeverity::Medium),
            low: count_findings(RuleSeverity::Low),
        }
    }
}

impl ScanFinding {
    pub(super) fn sort_key(&self) -> impl Ord {
        (Reverse(self.severity), &self.path, self.line, self.column, &self.rule)
    }
}

impl ScanSkipReason {
    /// Returns whether the path was skipped because of an error or a size limit, so that findings may be missing.
    pub fn is_coverage_gap(self) -> bool {
        matches!(self, Self::Unreadable | Self::TooLarge)
    }
}

impl fmt::Display for ScanSkipReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Unreadable => "unreadable",
            Self::TooLarge => "too large",
            Self::SpecialFile => "not a regular file",
            Self::Symlink => "linked",
            Self::Binary => "binary",
            Self::Ignored => "ignored",
            Self::Cache => "of packages or caches",
        })
    }
}

impl fmt::Display for ScanSkipDetail {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.reason)?;
        if let Some(cause) = &self.cause {
            write!(formatter, ": {cause}")?;
        }
        Ok(())
    }
}

impl From<ScanSkipReason> for ScanSkipDetail {
    fn from(reason: ScanSkipReason) -> Self {
        Self { reason, cause: None }
    }
}

impl From<io::Error> for ScanSkipDetail {
    fn from(cause: io::Error) -> Self {
        Self { reason: ScanSkipReason::Unreadable, cause: Some(cause.to_string()) }
    }
}

impl FailureThreshold {
    /// Returns whether `finding` fails the scan. Prose is checked only on request, so it counts at every severity.
    pub fn is_reached_by(self, finding: &ScanFinding) -> bool {
        self.0.is_some_and(|minimum| finding.severity >= minimum || finding.category == RuleCategory::Prose)
    }
}

impl Default for FailureThreshold {
    fn default() -> Self {
        Self(Some(RuleSeverity::High))
    }
}

/// The text is not the name of a [`FailureThreshold`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it must be critical, high, medium, low or none")]
pub struct UnknownThreshold;

impl FromStr for FailureThreshold {
    type Err = UnknownThreshold;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let severities =
            [RuleSeverity::Critical, RuleSeverity::High, RuleSeverity::Medium, RuleSeverity::Low].map(Some);
        let threshold = severities
            .into_iter()
            .chain([None])
            .map(Self)
            .find(|candidate| candidate.to_string().eq_ignore_ascii_case(text.trim()));
        threshold.ok_or(UnknownThreshold)
    }
}

impl fmt::Display for FailureThreshold {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(severity) => severity.fmt(formatter),
            None => formatter.write_str("none"),
        }
    }
}

impl Serialize for FailureThreshold {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
