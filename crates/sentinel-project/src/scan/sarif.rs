//! Formats a scan report as SARIF 2.1.0, for code scanning services.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{RuleSeverity, ScanFinding, ScanReport};

const PATH_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Converts `report` to a SARIF log. Unreadable and truncated files become tool notifications.
pub fn to_sarif(report: &ScanReport) -> Value {
    // Later entries overwrite earlier ones, so in reverse order each rule is described by its most severe finding.
    let rules: BTreeMap<_, _> = report.findings.iter().rev().map(|finding| (&finding.rule, finding)).collect();
    let notifications =
        report.skipped.iter().filter(|skipped| skipped.detail.reason.is_coverage_gap()).map(|skipped| {
            json!({
                "level": "warning",
                "message": { "text": format!("Not scanned in full ({})", skipped.detail) },
                "locations": [{ "physicalLocation": { "artifactLocation": build_artifact_location(&skipped.path) } }],
            })
        });
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": {
                "name": "sentinel",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": rules.into_values().map(build_rule).collect::<Vec<_>>(),
            } },
            "originalUriBaseIds": { "SRCROOT": { "uri": format!("file://{}/", encode_path(report.root.trim_end_matches('/'))) } },
            "columnKind": "unicodeCodePoints",
            "invocations": [{ "executionSuccessful": true, "toolExecutionNotifications": notifications.collect::<Vec<_>>() }],
            "results": report.findings.iter().map(build_result).collect::<Vec<_>>(),
            "properties": { "summary": report.summary, "suppressed": report.suppressed, "skipped": report.skipped.len() },
        }],
    })
}

fn build_rule(finding: &ScanFinding) -> Value {
    let (level, score) = get_level_and_score(finding.severity);
    json!({
        "id": finding.rule,
        "shortDescription": { "text": finding.message },
        "defaultConfiguration": { "level": level },
        "properties": { "tags": [finding.category], "security-severity": score },
    })
}

fn build_result(finding: &ScanFinding) -> Value {
    let text = if finding.excerpt.is_empty() {
        finding.message.clone()
    } else {
        format!("{}: {}", finding.message, finding.excerpt)
    };
    json!({
        "ruleId": finding.rule,
        "level": get_level_and_score(finding.severity).0,
        // In a SARIF message, brackets denote a link and braces a placeholder.
        "message": { "text": text.replace('[', r"\[").replace(']', r"\]").replace('{', "{{").replace('}', "}}") },
        "locations": [{ "physicalLocation": {
            "artifactLocation": build_artifact_location(&finding.path),
            // GitHub requires a line even for a finding about a whole file.
            "region": { "startLine": finding.line.unwrap_or(1), "startColumn": finding.column.unwrap_or(1) },
        } }],
        "partialFingerprints": { "sentinel/v1": finding.fingerprint },
        "properties": { "severity": finding.severity },
    })
}

/// Returns the SARIF level for `severity`, and the score by which GitHub ranks it.
fn get_level_and_score(severity: RuleSeverity) -> (&'static str, &'static str) {
    match severity {
        RuleSeverity::Critical => ("error", "9.5"),
        RuleSeverity::High => ("error", "8.0"),
        RuleSeverity::Medium => ("warning", "5.5"),
        RuleSeverity::Low => ("note", "2.0"),
    }
}

fn build_artifact_location(path: &str) -> Value {
    json!({ "uri": encode_path(path), "uriBaseId": "SRCROOT" })
}

fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, PATH_ENCODE_SET).to_string()
}
