//! Tracks how the tests changed while a step was being implemented.
//!
//! A step with `freeze_tests` set has *frozen* tests, which must not be modified or deleted.

use std::{
    cell::OnceCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
};

use sentinel_guard::check;
use serde::{Deserialize, Serialize};

use super::{
    Plan, PlanStep,
    file_classifier::{
        hash_runner_sections, is_code_file, is_ignore_file, is_runner_config, is_shared_config, is_test_file,
    },
    state::LoggedCheckpoint,
};
use crate::{
    Project, ProjectError, ProjectLog,
    verify::{CheckRun, hash_command},
    workspace::{BuildOutputMatcher, FileManifest, ManifestChange, SnapshotScope, WorkspaceSnapshot},
};

/// The maximum number of files listed in one record.
const MAX_RECORDED_FILES: usize = 200;
/// The maximum number of code paths in a checkpoint. Paths nearest to the root take precedence.
const MAX_CODE_PATHS: usize = 2000;
/// Shells use this exit code and higher ones for a command that could not be run or was killed by a signal.
const FIRST_SHELL_EXIT_CODE: i32 = 126;

/// The workspace at one point in time: its digest, and the blob ID of the manifest of its tests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct WorkspaceCheckpoint {
    #[serde(rename = "tree")]
    pub(crate) tree_digest: String,
    #[serde(rename = "tests")]
    pub(crate) test_manifest_id: String,
    /// The blob ID of a manifest of code paths. It has no hashes, so it rarely changes.
    #[serde(rename = "code")]
    pub(crate) code_manifest_id: Option<String>,
}

/// Changes that may have weakened the tests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TestChanges {
    /// Tests that were modified or deleted, and runner configuration that was added. Deleted files come first.
    pub files: Vec<(String, ManifestChange)>,
    /// Code files that still exist, but that a new ignore rule excludes from snapshots.
    #[serde(rename = "hidden", default)]
    pub newly_ignored: Vec<String>,
    /// The number of changed files that are not listed in `files`.
    #[serde(rename = "more")]
    pub omitted_count: usize,
    /// The earlier and the current number of tests run, if the number decreased.
    #[serde(rename = "fall")]
    pub test_count_decrease: Option<(u64, u64)>,
    /// Whether the manifest of the original tests is missing.
    #[serde(rename = "baseline_lost")]
    pub is_baseline_missing: bool,
}

/// A snapshot of the workspace, for comparison with a step's checkpoints.
pub(super) struct CurrentWorkspace<'a> {
    project: &'a Project,
    snapshot: WorkspaceSnapshot,
    pub(crate) tree_digest: String,
    test_manifest: OnceCell<FileManifest>,
    outputs: BuildOutputMatcher<'a>,
}

impl<'a> CurrentWorkspace<'a> {
    pub(crate) fn capture(project: &'a Project) -> Result<Self, ProjectError> {
        let snapshot = project.take_snapshot(SnapshotScope::Sources)?;
        Ok(Self {
            project,
            tree_digest: snapshot.digest(),
            snapshot,
            test_manifest: OnceCell::new(),
            outputs: BuildOutputMatcher::new(&project.root),
        })
    }

    /// Stores the manifests of the tests and the code. Build output is excluded now instead of at comparison time, so
    /// that a test cannot escape notice by being replaced with a compiled program.
    pub(crate) fn save_checkpoint(&self) -> Result<WorkspaceCheckpoint, ProjectError> {
        let mut tests = self.test_manifest().clone();
        tests.0.retain(|path, _| !self.outputs.is_build_output(path));
        let mut code: Vec<_> = self.snapshot.build_manifest(is_code_file).0.into_keys().collect();
        code.sort_by_cached_key(|path| path.matches('/').count());
        let code = FileManifest(code.into_iter().take(MAX_CODE_PATHS).map(|path| (path, String::new())).collect());
        Ok(WorkspaceCheckpoint {
            tree_digest: self.tree_digest.clone(),
            test_manifest_id: self.project.store_blob(&tests)?,
            code_manifest_id: Some(self.project.store_blob(&code)?),
        })
    }

    fn test_manifest(&self) -> &FileManifest {
        self.test_manifest.get_or_init(|| {
            let mut tests = self.snapshot.build_manifest(|path| is_test_file(path) || affects_test_selection(path));
            hash_runner_sections(&self.project.root, &mut tests, |_| true);
            tests
        })
    }

    /// Returns the code files of `checkpoint` that still exist but are no longer sources, or `None` if its manifest is
    /// missing.
    fn find_newly_ignored_code(&self, checkpoint: &WorkspaceCheckpoint) -> Option<Vec<String>> {
        let root = &self.project.root;
        let code = self.project.load_blob::<FileManifest>(checkpoint.code_manifest_id.as_ref()?).ok()?.0;
        let current_sources = self.snapshot.build_manifest(|path| code.contains_key(path)).0;
        let is_hidden = |path: &String| {
            !current_sources.contains_key(path) && root.join(path).is_file() && !self.outputs.is_build_output(path)
        };
        Some(code.into_keys().filter(is_hidden).collect())
    }

    /// Returns up to `limit` paths, most recently changed first. It stats every file, so use it only to explain a
    /// refusal.
    pub(crate) fn list_recently_modified(&self, limit: usize) -> Vec<String> {
        let mut paths: Vec<_> = self.snapshot.build_manifest(|_| true).0.into_keys().collect();
        let read_metadata = |path: &String| self.project.root.join(path).symlink_metadata().ok();
        paths.sort_by_cached_key(|path| {
            Reverse(read_metadata(path).map(|metadata| (metadata.ctime(), metadata.ctime_nsec())))
        });
        paths.truncate(limit);
        paths
    }

    /// Returns the test changes since `checkpoint`, or `None` if its manifest is missing.
    fn diff_tests_since(&self, checkpoint: &WorkspaceCheckpoint) -> Option<BTreeMap<String, ManifestChange>> {
        if checkpoint.tree_digest == self.tree_digest {
            return Some(BTreeMap::new());
        }
        let mut changes = self.test_manifest().diff_from(&self.project.load_blob(&checkpoint.test_manifest_id).ok()?);
        changes.retain(|path, change| *change != ManifestChange::Added || !self.outputs.is_build_output(path));
        Some(changes)
    }

    /// Returns whether the current tests have failed for `step` on a different tree.
    pub(crate) fn has_failing_run(&self, step: &PlanStep) -> bool {
        let has_same_tests = |failing_run: &WorkspaceCheckpoint| {
            self.diff_tests_since(failing_run).is_some_and(|changes| changes.keys().all(|path| is_ignore_file(path)))
        };
        step.checkpoints
            .failing_runs
            .iter()
            .rev()
            .any(|failing_run| failing_run.tree_digest != self.tree_digest && has_same_tests(failing_run))
    }

    /// Returns whether the tree is the same as at the start of `step`, in which case any failure since then was
    /// introduced and reverted.
    pub(crate) fn is_unchanged_since_baseline(&self, plan: &Plan, step: &PlanStep) -> bool {
        find_baseline_checkpoint(plan, step).checkpoint.tree_digest == self.tree_digest
    }

    /// Returns how the tests changed during `step`. If `run` is given, its test count is compared with earlier runs.
    pub(crate) fn compute_test_changes(
        &self,
        log: &ProjectLog,
        plan: &Plan,
        step: &PlanStep,
        run: Option<&CheckRun>,
    ) -> Result<TestChanges, ProjectError> {
        let baseline = find_baseline_checkpoint(plan, step);
        let started = step.checkpoints.started.as_ref().filter(|started| started.checkpoint != baseline.checkpoint);
        let mut changes = TestChanges::default();
        let mut files = BTreeMap::new();
        let mut newly_ignored = BTreeSet::new();
        for LoggedCheckpoint { checkpoint, .. } in started.into_iter().chain([baseline]) {
            let mut diff = self.diff_tests_since(checkpoint);
            // A frozen test that was already modified at the start must be restored, which is not another change.
            if step.spec.freeze_tests
                && *checkpoint != baseline.checkpoint
                && let Some(diff) = &mut diff
            {
                let baseline_tests =
                    self.project.load_blob::<FileManifest>(&baseline.checkpoint.test_manifest_id).unwrap_or_default();
                diff.retain(|path, _| !baseline_tests.0.contains_key(path) && !affects_test_selection(path));
            }
            changes.is_baseline_missing |= diff.is_none();
            if diff.iter().flatten().any(|(path, _)| is_ignore_file(path)) {
                let code = self.find_newly_ignored_code(checkpoint);
                changes.is_baseline_missing |= code.is_none();
                newly_ignored.extend(code.into_iter().flatten());
            }
            let may_weaken_tests = |(path, change): &(String, ManifestChange)| {
                *change != ManifestChange::Added || affects_test_selection(path)
            };
            files.extend(diff.into_iter().flatten().filter(may_weaken_tests));
        }

        changes.newly_ignored = newly_ignored.into_iter().take(MAX_RECORDED_FILES).collect();
        changes.omitted_count = files.len().saturating_sub(MAX_RECORDED_FILES);
        changes.files = files.into_iter().collect();
        changes.files.sort_by_key(|(_, change)| *change != ManifestChange::Deleted);
        changes.files.truncate(MAX_RECORDED_FILES);
        if let Some(run) = run {
            let max_count = find_max_test_count(log, &run.command, baseline)?;
            changes.test_count_decrease = max_count.zip(run.tests_run).filter(|(max_count, count)| count < max_count);
        }
        Ok(changes)
    }
}

/// Returns whether merely adding `path` can exclude a test from a run or from snapshots.
fn affects_test_selection(path: &str) -> bool {
    is_runner_config(path) || is_ignore_file(path)
}

/// Returns the earliest point at which work on `step` could have begun, because an agent may work before it reports
/// starting. That is when the step was added, or when a preceding step was last completed.
///
/// With frozen tests only the first completion of each step counts. Otherwise, completing an earlier step again would
/// reset the baseline.
fn find_baseline_checkpoint<'p>(plan: &'p Plan, step: &'p PlanStep) -> &'p LoggedCheckpoint {
    let started_position = step.checkpoints.started.as_ref().map_or(usize::MAX, |started| started.position);
    let preceding =
        plan.steps.iter().filter(|candidate| candidate.id < step.id || step.spec.depends_on.contains(&candidate.id));
    let completions_per_step = if step.spec.freeze_tests { 1 } else { usize::MAX };
    let completions = preceding.flat_map(|candidate| candidate.checkpoints.completed.iter().take(completions_per_step));
    let completions = completions.filter(|completion| completion.position < started_position);
    completions.fold(
        &step.checkpoints.added,
        |latest, completion| if completion.position > latest.position { completion } else { latest },
    )
}

/// Returns the highest number of tests that `command` ran since `baseline`, or in its last run on the baseline's tree.
fn find_max_test_count(
    log: &ProjectLog,
    command: &str,
    baseline: &LoggedCheckpoint,
) -> Result<Option<u64>, ProjectError> {
    let digest = hash_command(command);
    let (later_count, preceding) = log.split_at_position::<CheckRun>(&digest, baseline.position)?;
    let last = log.iter_by_subject::<CheckRun>(&digest).next_back().transpose()?;
    let counts =
        last.iter().flat_map(|last| last.record.iter_test_counts()).filter(|(runs_ago, _)| *runs_ago < later_count);
    let baseline_count = preceding
        .filter(|preceding| preceding.record.tree_digest == baseline.checkpoint.tree_digest)
        .and_then(|preceding| preceding.record.tests_run);
    Ok(counts.map(|(_, count)| count).chain(baseline_count).max())
}

/// Returns whether `run` failed because of the code, as opposed to a missing program, a timeout or an empty test
/// selection. Tests that fail to compile or load count as a failure, although the runner reports no count.
pub(super) fn is_test_failure(run: &CheckRun) -> bool {
    let found_no_tests = run.tests_run == Some(0) && check::has_test_summary(&run.stdout, &run.stderr);
    (1..FIRST_SHELL_EXIT_CODE).contains(&run.exit_code) && run.changed_paths.is_empty() && !found_no_tests
}

impl TestChanges {
    /// Returns whether there is no change.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns a short description of each change, naming at most `limit` files of each kind.
    pub fn describe_changes(&self, limit: usize) -> Vec<String> {
        let files = self.files.iter().take(limit).map(|(path, change)| {
            let prefix = if is_shared_config(path) { "the test runner's part of " } else { "" };
            match change {
                ManifestChange::Added => format!("{prefix}{path} was added"),
                ManifestChange::Modified => format!("{prefix}{path} was changed"),
                ManifestChange::Deleted => format!("{prefix}{path} was deleted"),
            }
        });
        let mut descriptions: Vec<_> = files.collect();
        descriptions.extend(self.newly_ignored.iter().take(limit).map(|path| format!("{path} is now ignored")));
        let omitted_count = self.files.len().saturating_sub(limit) + self.omitted_count;
        if omitted_count > 0 {
            descriptions.push(format!("{omitted_count} more were changed"));
        }
        if let Some((previous, current)) = self.test_count_decrease {
            descriptions.push(format!("the number of tests run fell from {previous} to {current}"));
        }
        if self.is_baseline_missing {
            descriptions.push("the manifest of the original tests is missing from .sentinel/manifests".into());
        }
        descriptions
    }
}
