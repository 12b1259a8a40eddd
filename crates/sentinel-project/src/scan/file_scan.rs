//! Applies the scan rules to one file's path and content.

use std::{
    cell::LazyCell,
    cmp::Reverse,
    collections::{HashMap, HashSet},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use alloy_primitives::hex;
use memchr::memmem;
use sentinel_core::{
    detect::{DetectionMatch, DetectionRule, find_enclosing_lines},
    secrets,
};
use sentinel_util::text::{escape_unprintable, truncate_chars};
use sha2::{Digest, Sha256};

use super::{
    RuleCategory, RuleSeverity, ScanFinding, SkippedScanPath,
    file_reader::ScanFileContent,
    location::{InlineSuppressions, LineColumnCursor},
    report::ScanSkipDetail,
    rules::{ScanRules, TEST_FILE_KIND},
};
use crate::workspace::format_path;

const MAX_EXCERPT_CHARS: usize = 160;
/// The start of a Rust test module, which by convention is at the end of the file that it tests.
const RUST_TEST_MODULE_MARKER: &[u8] = b"\n#[cfg(test)]\nmod ";
/// The number of hash bytes in a finding's fingerprint.
const FINGERPRINT_BYTES: usize = 16;

/// The results of scanning one or more files.
#[derive(Default)]
pub(crate) struct FileScanResults {
    pub findings: Vec<ScanFinding>,
    pub skipped: Vec<SkippedScanPath>,
    /// The number of findings that inline comments suppressed.
    pub inline_suppressed_count: usize,
    pub file_count: usize,
    pub byte_count: usize,
}

impl FileScanResults {
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.findings.extend(other.findings);
        self.skipped.extend(other.skipped);
        Self {
            inline_suppressed_count: self.inline_suppressed_count + other.inline_suppressed_count,
            file_count: self.file_count + other.file_count,
            byte_count: self.byte_count + other.byte_count,
            ..self
        }
    }
}

/// Scans the decoded text of a file and, for UTF-16, also its raw bytes. A finding in both is reported once.
/// `is_untrusted` disables inline suppressions.
pub(crate) fn scan_file_content(
    rules: &ScanRules,
    path: &Path,
    content: Result<ScanFileContent, ScanSkipDetail>,
    is_untrusted: bool,
) -> FileScanResults {
    let ScanFileContent { text, undecoded_bytes, truncation } = match content {
        Ok(content) => content,
        Err(detail) => return scan_file_text(rules, path, Err(detail), is_untrusted),
    };
    let mut results = scan_file_text(rules, path, Ok(text), is_untrusted);
    if let Some(undecoded_bytes) = undecoded_bytes {
        let decoded_fingerprints: HashSet<_> =
            results.findings.iter().map(|finding| finding.fingerprint.clone()).collect();
        let raw_results = scan_file_text(rules, path, Ok(&undecoded_bytes), is_untrusted);
        results.findings.extend(
            raw_results.findings.into_iter().filter(|finding| !decoded_fingerprints.contains(&finding.fingerprint)),
        );
        results.inline_suppressed_count += raw_results.inline_suppressed_count;
    }
    if let Some(detail) = truncation {
        results.skipped.push(SkippedScanPath { path: format_path(path), detail });
    }
    results
}

/// Scans one text. If `content` is an error, the file is reported as skipped and only its path is checked.
pub(crate) fn scan_file_text(
    rules: &ScanRules,
    path: &Path,
    content: Result<&[u8], ScanSkipDetail>,
    is_untrusted: bool,
) -> FileScanResults {
    let mut results = FileScanResults::default();
    let text = match content {
        Ok(text) => {
            results.file_count = 1;
            results.byte_count = text.len();
            text
        }
        Err(detail) => {
            results.skipped.push(SkippedScanPath { path: format_path(path), detail });
            &[]
        }
    };
    let path_bytes = path.as_os_str().as_bytes();
    let (detections, secret_ranges) = find_reportable_matches(rules, path_bytes, text);
    if detections.is_empty() {
        return results;
    }

    let suppressions = if is_untrusted { InlineSuppressions::default() } else { InlineSuppressions::parse(text) };
    let masked_path = secrets::mask_secrets(&format_path(path), &[]);
    let mut cursor = LineColumnCursor::new(text);
    let mut occurrence_counts = HashMap::new();
    for (severity, detection) in detections {
        let rule = detection.rule;
        let location =
            if rule.is_content_rule() { Some(cursor.advance_to(detection.capture_range.start)) } else { None };
        if location.is_some_and(|(line, _)| suppressions.is_suppressed(line, &rule.id)) {
            results.inline_suppressed_count += 1;
            continue;
        }

        let excerpt_range =
            if rule.category == RuleCategory::Secret { &detection.match_range } else { &detection.capture_range };
        let excerpt = secret_ranges.build_masked_excerpt(text, excerpt_range);
        // A password could be recovered from its hash by guessing, so only high-entropy secrets are hashed.
        let secret = if rule.unguessable { &text[detection.capture_range.clone()] } else { &[] };
        let identity = Sha256::digest([rule.id.as_bytes(), path_bytes, excerpt.as_bytes(), secret].join(&0));
        let occurrence = occurrence_counts.entry(identity).and_modify(|count| *count += 1).or_insert(1_usize);
        results.findings.push(ScanFinding {
            rule: rule.id.clone(),
            category: rule.category,
            severity,
            message: if rule.description.is_empty() { rule.id.clone() } else { rule.description.clone() },
            path: masked_path.clone(),
            line: location.map(|(line, _)| line),
            column: location.map(|(_, column)| column),
            excerpt,
            fingerprint: format!("{}:{occurrence}", hex::encode(&identity[..FINGERPRINT_BYTES])),
        });
    }
    results
}

/// Returns the matches to report with their severities, and the ranges of all secrets, including allowlisted ones.
fn find_reportable_matches<'a>(
    rules: &'a ScanRules,
    path: &[u8],
    text: &[u8],
) -> (Vec<(RuleSeverity, DetectionMatch<'a>)>, SecretRanges) {
    let kinds = rules.classify_file(path, text);
    let is_applicable = |rule: &DetectionRule| {
        kinds.get_severity(rule).is_some() && rule.path.as_ref().is_none_or(|pattern| pattern.is_match(path))
    };
    let mut detections = rules.detector.find_matches(text, is_applicable);
    let path_rules = rules.detector.rules().iter().filter(|rule| !rule.is_content_rule() && is_applicable(rule));
    detections.extend(path_rules.map(|rule| DetectionMatch { rule, match_range: 0..0, capture_range: 0..0 }));
    let secret_ranges = SecretRanges::from_matches(&detections);

    let test_module_start = LazyCell::new(|| if path.ends_with(b".rs") { find_rust_test_module(text) } else { None });
    let get_severity = |detection: &DetectionMatch| match *test_module_start {
        Some(start) if detection.capture_range.start > start => {
            detection.rule.severity_by_file_kind.get(TEST_FILE_KIND).copied().or(kinds.get_severity(detection.rule))
        }
        _ => kinds.get_severity(detection.rule),
    };
    let reportable = detections
        .into_iter()
        .filter(|detection| detection.is_reportable(path, text, &rules.allowlists))
        .filter_map(|detection| Some((get_severity(&detection)?, detection)));
    (deduplicate_matches(reportable.collect()), secret_ranges)
}

/// Returns the offset of the first inline test module. `mod tests;` does not count, because it only names another
/// file.
fn find_rust_test_module(text: &[u8]) -> Option<usize> {
    memmem::find_iter(text, RUST_TEST_MODULE_MARKER)
        .find(|start| text[find_enclosing_lines(text, *start..start + RUST_TEST_MODULE_MARKER.len())].ends_with(b"{"))
}

/// Sorts `detections` by position. Of overlapping matches in one category, it keeps the most severe, and then the
/// earliest rule.
fn deduplicate_matches(mut detections: Vec<(RuleSeverity, DetectionMatch)>) -> Vec<(RuleSeverity, DetectionMatch)> {
    detections.sort_by_key(|(severity, detection)| {
        (
            detection.rule.is_content_rule(),
            detection.capture_range.start,
            Reverse(*severity),
            std::ptr::from_ref(detection.rule),
        )
    });
    detections.dedup_by(|(severity, detection), (previous_severity, previous)| {
        detection.rule.category == previous.rule.category
            && detection.capture_range.start < previous.capture_range.end
            && severity <= previous_severity
    });
    detections
}

/// The sorted, disjoint ranges in which any rule matched a secret, even an allowlisted or suppressed one.
struct SecretRanges(Vec<Range<usize>>);

impl SecretRanges {
    fn from_matches(detections: &[DetectionMatch]) -> Self {
        let secrets = detections.iter().filter(|detection| detection.rule.category == RuleCategory::Secret);
        let mut ranges: Vec<_> = secrets.map(|detection| detection.capture_range.clone()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|range, previous| {
            let overlaps = range.start <= previous.end;
            if overlaps {
                previous.end = previous.end.max(range.end);
            }
            overlaps
        });
        Self(ranges)
    }

    /// Returns `excerpt_range` of `text` with secrets masked. The rest of the line is omitted, because it may contain
    /// a secret that no rule recognizes.
    fn build_masked_excerpt(&self, text: &[u8], excerpt_range: &Range<usize>) -> String {
        let candidates = &self.0[self.0.partition_point(|range| range.end <= excerpt_range.start)..];
        let overlapping = candidates.iter().take_while(|range| range.start < excerpt_range.end);
        let overlapping = overlapping.map(|range| {
            range.start.saturating_sub(excerpt_range.start)..range.end.min(excerpt_range.end) - excerpt_range.start
        });
        let masked =
            secrets::mask_secrets(&secrets::mask_ranges(&text[excerpt_range.clone()], overlapping.collect()), &[]);
        escape_unprintable(truncate_chars(
            &masked.split_ascii_whitespace().collect::<Vec<_>>().join(" "),
            MAX_EXCERPT_CHARS,
        ))
    }
}
