//! Checks scope by comparing the hashes of the restricted files with a baseline taken when the outcome started.
//!
//! It does not ask git what changed, and reads no cache that the agent could have written.

use std::{collections::BTreeSet, fs};

use sentinel_project::{
    Project, ProjectError, StoredBlob,
    plan::file_classifier::{hash_runner_sections, is_runner_config, is_test_file},
    workspace::{
        BuildOutputMatcher, FileManifest, ManifestChange, SnapshotScope, WorkspaceSnapshot, find_git_directory,
    },
};
use sentinel_util::{hash::sha256_hex, random};
use serde::{Deserialize, Serialize};

use super::{
    OutcomeState,
    scope::{EditScope, ScopeRestriction, ScopeViolation, is_git_metadata_path},
};

/// Compares a project's restricted files with their baseline.
pub(crate) struct ScopeChecker<'a> {
    project: &'a Project,
    scope: EditScope,
    snapshot: WorkspaceSnapshot,
    outputs: BuildOutputMatcher<'a>,
    baseline: ScopeBaseline,
    /// Whether to enforce only the frozen paths, as an audit does.
    is_frozen_only: bool,
}

/// The hashes of the restricted files. They include ignored files such as `.env`, from whose hash a short secret could
/// be brute-forced. The blob is therefore ignored by git, and `salt` prevents the same attack on its content-derived
/// name, which appears in the log.
#[derive(Default, Serialize, Deserialize)]
struct ScopeBaseline {
    salt: String,
    files: FileManifest,
    /// The files that the check has written.
    #[serde(rename = "byproducts")]
    check_outputs: BTreeSet<String>,
    /// Whether any test file is frozen, which also freezes the test runners' configuration.
    #[serde(rename = "holds_tests", default)]
    has_frozen_tests: bool,
}

impl StoredBlob for ScopeBaseline {
    const DIRECTORY: &'static str = "scope";
    const IS_PRIVATE: bool = true;
}

impl<'a> ScopeChecker<'a> {
    /// Creates a checker whose baseline is the current state of the files that `scope` restricts.
    pub(crate) fn capture_baseline(project: &'a Project, scope: &EditScope) -> Result<Self, ProjectError> {
        let mut checker = Self::from_baseline(
            project,
            scope,
            ScopeBaseline { salt: random::generate_hex::<16>(), ..ScopeBaseline::default() },
        )?;
        let frozen = checker.snapshot.build_manifest(|path| {
            is_test_file(path) && scope.find_restriction(path) == Some(ScopeRestriction::Frozen)
        });
        checker.baseline.has_frozen_tests = !frozen.0.is_empty();
        checker.baseline.files = checker.hash_restricted_files()?;
        Ok(checker)
    }

    /// Loads the stored baseline of `outcome`. Returns `None` if the outcome has no scope.
    pub(crate) fn load(project: &'a Project, outcome: &OutcomeState) -> Result<Option<Self>, ProjectError> {
        let Some(name) = &outcome.baseline else { return Ok(None) };
        Self::from_baseline(project, &outcome.spec.scope, project.load_blob(name)?).map(Some)
    }

    fn from_baseline(project: &'a Project, scope: &EditScope, baseline: ScopeBaseline) -> Result<Self, ProjectError> {
        let snapshot = WorkspaceSnapshot::capture(&project.root, SnapshotScope::AllFiles, None)?;
        Ok(Self {
            project,
            scope: scope.clone(),
            snapshot,
            outputs: BuildOutputMatcher::new(&project.root),
            baseline,
            is_frozen_only: false,
        })
    }

    pub(crate) fn with_frozen_only(self) -> Self {
        Self { is_frozen_only: true, ..self }
    }

    /// Stores the baseline, overwriting any tampered copy, and returns its name.
    pub(crate) fn save_baseline(&self) -> Result<String, ProjectError> {
        self.project.store_blob(&self.baseline)
    }

    pub(crate) fn find_violations(&mut self) -> Result<Vec<ScopeViolation>, ProjectError> {
        self.hash_restricted_files().map(|current_files| self.compare_with_baseline(&current_files))
    }

    /// Like [`find_violations`](Self::find_violations), for use directly after a check that started with no violations.
    /// Build output and ignored files that the check wrote are added to the baseline, unless they modify or delete a
    /// frozen file.
    pub(crate) fn find_violations_after_check(
        &mut self,
        sources: &WorkspaceSnapshot,
    ) -> Result<Vec<ScopeViolation>, ProjectError> {
        let current_files = self.hash_restricted_files()?;
        let mut violations = self.compare_with_baseline(&current_files);
        let paths: BTreeSet<_> = violations.iter().map(|violation| violation.path.clone()).collect();
        let sources = sources.build_manifest(|path| paths.contains(path));
        violations.retain(|ScopeViolation { path, change, rule }| {
            // A deleted file is absent from `sources` even if it was a source.
            let is_ignored = *change != ManifestChange::Deleted && !sources.0.contains_key(path);
            let is_check_output = self.baseline.check_outputs.contains(path)
                || (!is_git_metadata_path(path)
                    && (!is_frozen(*rule) || *change == ManifestChange::Added)
                    && (is_ignored || self.outputs.is_build_output(path)));
            if is_check_output {
                match current_files.0.get(path) {
                    Some(hash) => self.baseline.files.0.insert(path.clone(), hash.clone()),
                    None => self.baseline.files.0.remove(path),
                };
                self.baseline.check_outputs.insert(path.clone());
            }
            !is_check_output
        });
        Ok(violations)
    }

    /// Returns the frozen patterns that match no file, and so may be misspelled.
    pub(crate) fn find_unmatched_patterns(&self) -> Vec<String> {
        let patterns = self.scope.frozen_paths.iter();
        let unmatched = patterns.filter(|pattern| !self.baseline.files.0.keys().any(|path| pattern.matches_path(path)));
        unmatched.map(|pattern| pattern.as_str().to_owned()).collect()
    }

    fn compare_with_baseline(&self, current_files: &FileManifest) -> Vec<ScopeViolation> {
        let to_violation = |(path, change): (String, ManifestChange)| {
            Some(ScopeViolation { rule: self.find_restriction(&path)?, path, change })
        };
        let mut violations: Vec<_> =
            current_files.diff_from(&self.baseline.files).into_iter().filter_map(to_violation).collect();
        violations.retain(|violation| {
            !self.is_frozen_only
                || (is_frozen(violation.rule) && !self.baseline.check_outputs.contains(&violation.path))
        });
        violations
    }

    fn find_restriction(&self, path: &str) -> Option<ScopeRestriction> {
        self.scope.find_restriction(path).or_else(|| {
            let is_allowed = || self.scope.allowed_paths.iter().any(|pattern| pattern.as_str() == path);
            let is_restricted = self.baseline.has_frozen_tests && is_runner_config(path) && !is_allowed();
            (is_restricted && !self.outputs.is_build_output(path)).then_some(ScopeRestriction::TestSettings)
        })
    }

    fn hash_restricted_files(&mut self) -> Result<FileManifest, ProjectError> {
        self.snapshot.refresh()?;
        let mut files = self.snapshot.build_manifest(|path| self.find_restriction(path).is_some());
        hash_runner_sections(&self.project.root, &mut files, |path| self.scope.find_restriction(path).is_none());
        let external_settings = hash_external_git_settings(self.project)?;
        files.0.extend(external_settings.0.into_iter().filter(|(path, _)| self.scope.find_restriction(path).is_some()));
        Ok(files)
    }
}

fn is_frozen(rule: ScopeRestriction) -> bool {
    matches!(rule, ScopeRestriction::Frozen | ScopeRestriction::TestSettings)
}

/// Hashes git's hooks and settings if they are outside the project root, as in a linked worktree or a subdirectory of a
/// checkout.
fn hash_external_git_settings(project: &Project) -> Result<FileManifest, ProjectError> {
    let mut files = FileManifest::default();
    let Some(git_directory) =
        find_git_directory(&project.root).filter(|git_directory| *git_directory != project.root.join(".git"))
    else {
        return Ok(files);
    };
    let common_directory = fs::read_to_string(git_directory.join("commondir"))
        .map_or(git_directory.clone(), |common_directory| git_directory.join(common_directory.trim()));
    for name in ["hooks", "info"].into_iter().filter(|name| common_directory.join(name).is_dir()) {
        let manifest = WorkspaceSnapshot::capture(&common_directory.join(name), SnapshotScope::AllFiles, None)?
            .build_manifest(|_| true);
        files.0.extend(manifest.0.into_iter().map(|(path, hash)| (format!(".git/{name}/{path}"), hash)));
    }

    let config = fs::read(common_directory.join("config")).ok();
    files.0.extend(config.map(|config| (".git/config".into(), sha256_hex(config))));
    Ok(files)
}
