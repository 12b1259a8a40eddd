//! The rules that decide whether a step may be started or completed.

use super::{Plan, PlanError, PlanStep, StepCompletion, TestChanges, build_refusal, test_tracking::CurrentWorkspace};
use crate::{
    ProjectError, ProjectLog, ProjectLogEntry,
    verify::{
        CheckRun,
        evidence::{CheckFailureReason, EvidenceRequirement, find_passing_run},
        hash_command,
    },
};

/// The maximum number of files or steps listed in a refusal.
const MAX_LISTED_ITEMS: usize = 10;
/// The number of recently changed files listed when a passing run is stale.
const MAX_RECENT_FILES: usize = 3;

/// Whether the refusal for a stale run lists the most recently changed files, which requires a `stat` of every file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListStaleFiles {
    Yes,
    No,
}

impl Plan {
    /// Returns the evidence on which `step` can be completed in `workspace`, or a refusal that says how to proceed.
    pub(super) fn evaluate_completion(
        &self,
        log: &ProjectLog,
        step: &PlanStep,
        workspace: &CurrentWorkspace,
        list_stale_files: ListStaleFiles,
    ) -> Result<StepCompletion, PlanError> {
        self.ensure_unblocked(step)?;
        self.ensure_no_regressed_dependencies(log, step)?;

        let entry = self.require_passing_run(log, step, workspace, list_stale_files)?;
        let run = entry.record;
        if hash_command(&run.command) != run.command_sha256 {
            let reason = "its check holds a secret, so it cannot be kept and run again; read that from a variable";
            return Err(self.refuse_completion(step, "secret_in_check", &format!("{reason}: `{}`", run.command)));
        }

        let test_changes = workspace.compute_test_changes(log, self, step, Some(&run))?;
        self.ensure_test_changes_allowed(step, &test_changes)?;
        if step.spec.fail_first {
            self.ensure_failed_first(step, workspace)?;
        }
        Ok(StepCompletion { evidence_id: entry.id, command: run.command, tests_run: run.tests_run, test_changes })
    }

    /// Returns the run that shows the check of `step` passing in `workspace`.
    fn require_passing_run(
        &self,
        log: &ProjectLog,
        step: &PlanStep,
        workspace: &CurrentWorkspace,
        list_stale_files: ListStaleFiles,
    ) -> Result<ProjectLogEntry<CheckRun>, PlanError> {
        let command = step.spec.verify_command.as_deref();
        let start_position = match command {
            Some(_) => step.start_position,
            // A step without its own check must not reuse the run that completed another step.
            None => step.start_position.max(self.last_completion_position),
        };
        let owner = &self.format_check_owner(step);
        let requirement = EvidenceRequirement { command, owner, start_position, tree_digest: &workspace.tree_digest };
        let failure = match find_passing_run(log, requirement)? {
            Ok(entry) => return Ok(entry),
            Err(failure) => failure,
        };

        let mut reason = failure.to_string();
        if list_stale_files == ListStaleFiles::Yes && failure == CheckFailureReason::Stale {
            let recent_paths = workspace.list_recently_modified(MAX_RECENT_FILES);
            if !recent_paths.is_empty() {
                reason = format!("{reason} (last written: {})", recent_paths.join(", "));
            }
        }
        let verify_command = self.format_verify_command(step);
        Err(self.refuse_completion(step, "unproven", &format!("{reason}. Check it with `{verify_command}`")))
    }

    /// Fails if `changes` modify frozen tests or hide source files.
    fn ensure_test_changes_allowed(&self, step: &PlanStep, changes: &TestChanges) -> Result<(), PlanError> {
        let verify_command = self.format_verify_command(step);
        if step.spec.freeze_tests && !changes.is_empty() {
            let changes = changes.describe_changes(MAX_LISTED_ITEMS).join(", ");
            let reason = format!("its tests are frozen, but {changes}. Restore them, and run `{verify_command}`");
            return Err(self.refuse_completion(step, "tests_frozen", &reason));
        }
        if !changes.newly_ignored.is_empty() {
            let paths = changes.newly_ignored[..changes.newly_ignored.len().min(MAX_LISTED_ITEMS)].join(", ");
            let reason = format!(
                "a new ignore rule hides {paths}, so edits there are not detected. Remove the rule, and run \
                 `{verify_command}`"
            );
            return Err(self.refuse_completion(step, "sources_hidden", &reason));
        }
        Ok(())
    }

    /// Fails unless the current tests failed earlier, and the tree has changed since `step` began.
    fn ensure_failed_first(&self, step: &PlanStep, workspace: &CurrentWorkspace) -> Result<(), PlanError> {
        if !workspace.has_failing_run(step) {
            let reason = format!(
                "its tests, as they are now, must fail first. Run `{}` without the fix, and then with it",
                self.format_verify_command(step)
            );
            return Err(self.refuse_completion(step, "never_failed", &reason));
        }
        if workspace.is_unchanged_since_baseline(self, step) {
            let reason = "it passes on the same files that it began with, so its failure showed nothing that needed \
                          fixing. Add a test that fails on them";
            return Err(self.refuse_completion(step, "nothing_mended", reason));
        }
        Ok(())
    }

    fn refuse_completion(&self, step: &PlanStep, code: &'static str, reason: &str) -> PlanError {
        build_refusal(code, format!("{} is not proven: {reason}", self.format_step_label(step)))
    }

    /// Returns the completed dependencies of `step` whose evidence is no longer valid, each with the reason. A
    /// dependency with the same check as `step` is omitted, because a passing run for `step` restores it too.
    pub(super) fn find_regressed_dependencies(
        &self,
        log: &ProjectLog,
        step: &PlanStep,
    ) -> Result<Vec<(&PlanStep, String)>, ProjectError> {
        let mut regressed = Vec::new();
        for dependency in step.spec.depends_on.iter().filter_map(|id| self.get_step(*id).ok()) {
            let command = dependency.completion.as_ref().map(|completion| &completion.command);
            if command != step.spec.verify_command.as_ref()
                && let Some(reason) = find_regression(log, dependency)?
            {
                regressed.push((dependency, reason));
            }
        }
        Ok(regressed)
    }

    pub(super) fn ensure_no_regressed_dependencies(&self, log: &ProjectLog, step: &PlanStep) -> Result<(), PlanError> {
        let Some((dependency, reason)) = self.find_regressed_dependencies(log, step)?.into_iter().next() else {
            return Ok(());
        };
        let message = format!(
            "{} depends on {}, but {reason}. Check that with `{}`",
            self.format_step_label(step),
            self.format_step_label(dependency),
            self.format_verify_command(dependency)
        );
        Err(build_refusal("blocked", message))
    }

    pub(super) fn ensure_not_archived(&self) -> Result<(), PlanError> {
        if !self.archived {
            return Ok(());
        }
        let kind = self.kind.name();
        let name = &self.name;
        let message = format!("{kind} {name} is archived; `sentinel {kind} switch {name}` reactivates it");
        Err(build_refusal("archived", message))
    }

    /// Fails if a dependency of `step` is not completed.
    pub(super) fn ensure_unblocked(&self, step: &PlanStep) -> Result<(), PlanError> {
        let mut blockers = Vec::new();
        for id in self.find_incomplete_dependencies(step).into_iter().take(MAX_LISTED_ITEMS) {
            let dependency = self.get_step(id)?;
            blockers.push(format!("{}, which is {}", self.format_step_label(dependency), dependency.state));
        }
        if blockers.is_empty() {
            return Ok(());
        }
        Err(build_refusal(
            "blocked",
            format!("{} depends on {}", self.format_step_label(step), blockers.join(", and ")),
        ))
    }
}

/// Returns why the completion of `step` is no longer valid, or `None` if it is valid or the step is not completed.
pub(super) fn find_regression(log: &ProjectLog, step: &PlanStep) -> Result<Option<String>, ProjectError> {
    let Some(completion) = &step.completion else { return Ok(None) };
    let trusted_position = log.first_trusted_position();
    let latest = log.iter_by_subject::<CheckRun>(&hash_command(&completion.command)).next_back().transpose()?;
    Ok(match latest {
        Some(run) if run.position > step.start_position.max(trusted_position) => {
            run.record.failure_reason().map(|failure| format!("since it was completed, {failure}"))
        }
        _ if step.start_position < trusted_position => Some("its check has not run since the log was resealed".into()),
        _ => None,
    })
}
