//! The baseline: scan findings that a project has accepted.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use sentinel_config::{ConfigError, parse_json, read_text};
use serde::{Deserialize, Serialize};

use super::{ScanError, ScanReport};

const DEFAULT_BASELINE_PATH: &str = ".sentinel/scan-baseline.json";

/// Which baseline a scan uses.
#[derive(Clone, Debug, Default)]
pub enum ScanBaseline {
    /// The project's baseline file, if it exists.
    #[default]
    ProjectDefault,
    /// The baseline file at this path.
    Path(PathBuf),
    /// No baseline.
    None,
}

#[derive(Serialize, Deserialize)]
struct BaselineFile {
    findings: Vec<BaselineEntry>,
}

/// An accepted finding. Only the fingerprint is matched, and the rule and path are for readers of the file.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct BaselineEntry {
    #[serde(default)]
    path: String,
    #[serde(default)]
    rule: String,
    fingerprint: String,
}

impl ScanBaseline {
    /// Returns the path of the baseline file of the project at `root`.
    pub fn default_path(root: &Path) -> PathBuf {
        root.join(DEFAULT_BASELINE_PATH)
    }

    /// Returns the contents of a baseline file that accepts every finding in `report`.
    pub fn build_from_report(report: &ScanReport) -> impl Serialize {
        let mut findings: Vec<_> = report
            .findings
            .iter()
            .cloned()
            .map(|finding| BaselineEntry { path: finding.path, rule: finding.rule, fingerprint: finding.fingerprint })
            .collect();
        findings.sort();
        BaselineFile { findings }
    }

    /// Loads the fingerprints of the accepted findings.
    pub(super) fn load_fingerprints(&self, root: &Path) -> Result<HashSet<String>, ScanError> {
        let path = match self {
            Self::ProjectDefault if Self::default_path(root).is_file() => Self::default_path(root),
            Self::Path(path) => path.clone(),
            Self::ProjectDefault | Self::None => return Ok(HashSet::new()),
        };
        let text = read_text(&path).map_err(|cause| ConfigError::Read { path: path.clone(), cause })?;
        let file: BaselineFile = parse_json(&text)
            .map_err(|error| ScanError::Invalid { path, reason: format!("it is not a baseline: {error}") })?;
        Ok(file.findings.into_iter().map(|entry| entry.fingerprint).collect())
    }
}
