//! Runs checks, which are shell commands that must succeed, in a temporary copy of the project with the batch applied.
//! The project itself is modified only afterwards.

use std::{io, path::Path};

use sentinel_guard::GuardIntent;
use sentinel_sandbox::process::{ProcessJob, TerminationReason, build_shell_argv};
use sentinel_util::{error::format_error_chain, text::quote_untrusted};
use serde::Serialize;

use super::{
    BatchEditor, EditError, EditErrorCode, EditOptions, EditReport, commit,
    file_tree::NoFollowTree,
    plan::EditPlan,
    project_policy::{NamedCheck, ProjectPolicy},
    scratch_copy::ScratchProject,
};
use crate::verify::{DEFAULT_CHECK_TIMEOUT, mask_output_tail, mask_secrets};

/// The result of one check. All text is masked.
#[derive(Clone, Debug, Serialize)]
pub struct EditCheckResult {
    /// The check's name in the project policy.
    pub name: Option<String>,
    /// The shell command.
    pub command: String,
    /// Whether the command exited with 0 within its limits.
    pub passed: bool,
    /// The command's exit code.
    pub exit_code: i32,
    /// Why the command was killed, if it was.
    #[serde(rename = "cut_off")]
    pub termination_reason: Option<TerminationReason>,
    /// The end of standard output.
    pub stdout: String,
    /// The end of standard error.
    pub stderr: String,
}

impl BatchEditor<'_> {
    /// Runs the checks that `options` selects, and adds their results to `report`. Stops at the first failure.
    pub(super) fn run_checks(
        &self,
        plan: &EditPlan,
        policy: &ProjectPolicy,
        options: &EditOptions,
        report: &mut EditReport,
    ) -> Result<(), EditError> {
        let policy_checks = if options.run_checks { &policy.checks[..] } else { &[] };
        if options.run_checks && policy_checks.is_empty() && options.checks.is_empty() {
            return Err(
                EditErrorCode::CheckFailed.with_message("checks were requested, but .mythos/policy.json lists none")
            );
        }
        self.authorize_policy_checks(policy_checks, options)?;

        let policy_checks = policy_checks.iter().map(|check| (check.name.clone(), &check.command));
        let checks: Vec<_> = policy_checks.chain(options.checks.iter().map(|command| (None, command))).collect();
        if checks.is_empty() {
            return Ok(());
        }
        if checks.iter().any(|(_, command)| command.trim().is_empty()) {
            return Err(EditErrorCode::CheckFailed.with_message("a check is empty, so it would always pass"));
        }

        let scratch = ScratchProject::create(self, plan).map_err(build_scratch_error)?;
        let scratch_tree = NoFollowTree::open(&scratch.root).map_err(build_scratch_error)?;
        commit::write_changes(&scratch_tree, plan, ".sentinel-check.tmp")?;
        for (name, command) in checks {
            let result = self.run_check(name, command, &scratch.root, options)?;
            let error = result.to_error();
            report.checks.push(result);
            if let Some(error) = error {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Passes `checks` through the command guard, because they come from the project and not from the user.
    fn authorize_policy_checks(&self, checks: &[NamedCheck], options: &EditOptions) -> Result<(), EditError> {
        for check in checks {
            if let Some((code, message)) = self.check_guard(&GuardIntent::Command(check.command.clone()))
                && (code == EditErrorCode::Blocked || !options.allow_risky)
            {
                let command = quote_untrusted(&mask_secrets(&check.command));
                return Err(code.with_message(format!("the check {command} may not run: {message}")));
            }
        }
        Ok(())
    }

    fn run_check(
        &self,
        name: Option<String>,
        command: &str,
        scratch_root: &Path,
        options: &EditOptions,
    ) -> Result<EditCheckResult, EditError> {
        let launcher =
            (self.launcher)().map_err(|error| EditErrorCode::Blocked.with_message(format_error_chain(&*error)))?;
        let timeout = options.timeout.unwrap_or(DEFAULT_CHECK_TIMEOUT);
        let mut job = ProcessJob::new([launcher, build_shell_argv(command)].concat(), scratch_root, timeout);
        job.env_vars.push(("SENTINEL_PROJECT".into(), scratch_root.into()));
        let output = job.run().map_err(build_scratch_error)?;
        Ok(EditCheckResult {
            name,
            command: mask_secrets(command),
            passed: output.termination_reason.is_none() && output.exit_code == 0,
            exit_code: output.exit_code,
            termination_reason: output.termination_reason,
            stdout: mask_output_tail(&output.stdout),
            stderr: mask_output_tail(&output.stderr),
        })
    }
}

impl EditCheckResult {
    /// Returns the error that rejects the batch, or `None` if the check passed.
    fn to_error(&self) -> Option<EditError> {
        let failure = match self.termination_reason {
            Some(TerminationReason::TimedOut) => "timed out".to_owned(),
            Some(TerminationReason::OutputLimitExceeded) => "exceeded the output limit".to_owned(),
            None if self.exit_code != 0 => format!("exited with {}", self.exit_code),
            None => return None,
        };
        Some(EditErrorCode::CheckFailed.with_message(format!("the check {} {failure}", quote_untrusted(&self.command))))
    }
}

fn build_scratch_error(cause: io::Error) -> EditError {
    EditErrorCode::CheckFailed.with_message(format!("the checks cannot be run in a scratch copy: {cause}"))
}
