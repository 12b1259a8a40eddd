//! Runs a check, and records its result as evidence that is bound to the files it ran on.

pub mod evidence;

use std::{env, ffi::OsString, sync::LazyLock, time::Duration};

use sentinel_core::secrets;
use sentinel_guard::check;
use sentinel_sandbox::process::{ProcessJob, ProcessOutput, TerminationReason, build_shell_argv};
use sentinel_util::hash::sha256_hex;
use serde::{Deserialize, Serialize};

use crate::{
    Project, ProjectError, ProjectLogEntry, ProjectRecord,
    workspace::{BuildOutputMatcher, SnapshotScope},
};

/// The timeout of a check unless the caller sets another.
pub const DEFAULT_CHECK_TIMEOUT: Duration = Duration::from_secs(300);
/// The number of trailing characters that are recorded from each output stream.
const MAX_RECORDED_OUTPUT_CHARS: usize = 4000;
/// The number of trailing bytes that are masked. It exceeds the recorded length, because a secret may start before the
/// recorded part.
const MASK_WINDOW_BYTES: usize = 64 * 1024;
const MAX_RECORDED_CHANGES: usize = 20;
/// The maximum length of [`CheckRun::test_count_peaks`].
const MAX_TEST_COUNT_PEAKS: usize = 32;

/// A check to run.
pub struct CheckRequest<'a> {
    /// The shell command.
    pub command: &'a str,
    /// What a pass is claimed to show.
    pub claim: Option<&'a str>,
    /// How long the command may run.
    pub timeout: Duration,
    /// What the check is run for, such as `plan:export/2`.
    pub owner: Option<String>,
}

/// The log record of a check run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckRun {
    /// The command, with secrets masked.
    pub command: String,
    /// The command's [`hash_command`] digest.
    pub command_sha256: String,
    /// What a pass is claimed to show, with secrets masked.
    pub claim: Option<String>,
    /// What the check was run for.
    pub owner: Option<String>,
    /// The command's exit code.
    pub exit_code: i32,
    /// Why the command was killed, if it was.
    #[serde(rename = "cut_off")]
    pub termination_reason: Option<TerminationReason>,
    /// The run time in milliseconds.
    pub duration_ms: u64,
    /// The digest of the workspace after the run.
    #[serde(rename = "tree")]
    pub tree_digest: String,
    /// The commit that was checked out.
    pub commit: Option<String>,
    /// The first few source files that were written during the run.
    #[serde(rename = "changed")]
    pub changed_paths: Vec<String>,
    /// Why the command would pass on any code, if it would.
    #[serde(rename = "cannot_fail")]
    pub always_passes_reason: Option<String>,
    /// The number of tests that ran, if the runner reports one.
    pub tests_run: Option<u64>,
    /// The earlier runs of this command that ran more tests than every run since, as pairs of how many runs ago and
    /// how many tests. This gives the maximum over any recent range of runs from a single record.
    #[serde(rename = "peaks", default, skip_serializing_if = "Vec::is_empty")]
    pub test_count_peaks: Vec<(usize, u64)>,
    /// The masked end of standard output.
    pub stdout: String,
    /// The masked end of standard error.
    pub stderr: String,
}

/// An unverified statement, which never counts as evidence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttestedClaim {
    /// The statement.
    pub claim: String,
    /// What its author offers in support.
    pub evidence: String,
}

impl CheckRun {
    /// Iterates over `test_count_peaks`, oldest first, and then over this run's own count.
    pub(crate) fn iter_test_counts(&self) -> impl Iterator<Item = (usize, u64)> {
        self.test_count_peaks.iter().copied().chain(self.tests_run.map(|count| (0, count)))
    }

    /// Returns the `test_count_peaks` to record for the next run of this command, which ran `next_count` tests.
    fn compute_next_peaks(&self, next_count: u64) -> Vec<(usize, u64)> {
        self.iter_test_counts()
            .filter(|(_, count)| *count > next_count)
            .map(|(runs_ago, count)| (runs_ago + 1, count))
            .take(MAX_TEST_COUNT_PEAKS)
            .collect()
    }
}

impl ProjectRecord for CheckRun {
    const KIND: &'static str = "executed";

    fn subject(&self) -> String {
        self.command_sha256.clone()
    }
}

impl ProjectRecord for AttestedClaim {
    const KIND: &'static str = "attested";

    fn subject(&self) -> String {
        String::new()
    }
}

impl CheckRequest<'_> {
    /// Runs the check in the root of `project` and records it. Also returns the complete, unmasked output.
    pub fn run(self, project: &Project) -> Result<(ProjectLogEntry<CheckRun>, ProcessOutput), ProjectError> {
        self.run_with_launcher(&[], project)
    }

    /// Like [`run`](Self::run), but prefixes the shell with `launcher`, such as `sentinel run --`.
    pub fn run_with_launcher(
        self,
        launcher: &[OsString],
        project: &Project,
    ) -> Result<(ProjectLogEntry<CheckRun>, ProcessOutput), ProjectError> {
        project.initialize()?;
        project.read_log()?.ensure_intact()?;
        let mut snapshot = project.take_snapshot(SnapshotScope::Sources)?;
        snapshot.invalidate_stale_builds()?;

        let output =
            ProcessJob::new([launcher, &build_shell_argv(self.command)].concat(), &project.root, self.timeout).run();
        let output = output.map_err(|cause| ProjectError::Io { path: project.root.clone(), cause })?;

        let build_outputs = BuildOutputMatcher::new(&project.root);
        let changed_sources = snapshot.refresh()?.into_iter().filter(|path| !build_outputs.is_build_output(path));
        let mut log = project.lock_log()?;
        let command_sha256 = hash_command(self.command);
        let previous_run = log.iter_by_subject::<CheckRun>(&command_sha256).next_back().transpose()?;
        let reported_count = check::count_tests_run(self.command, &output.stdout, &output.stderr);
        let test_count_peaks =
            previous_run.map_or_else(Vec::new, |entry| entry.record.compute_next_peaks(reported_count.unwrap_or(0)));
        let tests_run = match reported_count {
            // A runner that used to report a count and now passes without one has exited early.
            None if output.exit_code == 0 && !test_count_peaks.is_empty() => Some(0),
            count => count,
        };

        let run = CheckRun {
            command: mask_secrets(self.command),
            command_sha256,
            claim: self.claim.map(mask_secrets),
            owner: self.owner,
            exit_code: output.exit_code,
            termination_reason: output.termination_reason,
            duration_ms: output.duration.as_millis() as u64,
            tree_digest: snapshot.digest(),
            commit: project.read_head_commit(),
            changed_paths: changed_sources.take(MAX_RECORDED_CHANGES).map(|path| mask_secrets(&path)).collect(),
            always_passes_reason: check::explain_always_passes(self.command),
            tests_run,
            test_count_peaks,
            stdout: mask_output_tail(&output.stdout),
            stderr: mask_output_tail(&output.stderr),
        };
        Ok((log.append(run)?, output))
    }
}

/// Returns the digest that identifies `command`. It hashes the masked text, because a short password could otherwise
/// be recovered by guessing. A NUL prefix distinguishes a masked command from one that literally contains the mask.
pub fn hash_command(command: &str) -> String {
    let masked = mask_secrets(command.trim());
    sha256_hex(if masked == command.trim() { masked } else { format!("\0{masked}") })
}

/// Masks known secret formats and the values of secret environment variables in `text`. All text from a user or a
/// command passes through this before it is recorded.
pub fn mask_secrets(text: &str) -> String {
    static ENVIRONMENT_SECRETS: LazyLock<Vec<String>> = LazyLock::new(|| {
        secrets::collect_secret_values(
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?))),
        )
    });
    secrets::mask_secrets(text, &ENVIRONMENT_SECRETS)
}

/// Returns the end of `stream`, with secrets masked.
pub fn mask_output_tail(stream: &str) -> String {
    let window_start = stream.floor_char_boundary(stream.len().saturating_sub(MASK_WINDOW_BYTES));
    let masked = mask_secrets(&stream[window_start..]);
    let tail_start = masked.char_indices().nth_back(MAX_RECORDED_OUTPUT_CHARS - 1).map_or(0, |(offset, _)| offset);
    masked[tail_start..].to_owned()
}
