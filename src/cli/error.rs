//! Converts errors and verdicts into messages, hints and exit codes.

use std::{io, process::ExitCode};

use anyhow::Result;
use sentinel_core::refusal::PolicyDecision;
use sentinel_project::{LogCorruption, plan::PlanError};
use sentinel_run::launch::RunError;
use sentinel_sandbox::SandboxError;
use sentinel_util::text::escape_unprintable;
use serde_json::json;

use crate::cli::{context::CommandContext, output::print_stderr};

/// The message for a command that an agent may not use.
pub(crate) const OWNER_ONLY_MESSAGE: &str = "only the owner can do this, outside `sentinel run`";

/// The nonzero exit codes. clap also exits with 2 on a usage error. Codes above 125 follow the shell's conventions.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    Error = 1,
    CheckFailed = 2,
    Blocked = 3,
    Unverified = 4,
    ApprovalRequired = 5,
    NotExecutable = 126,
    CommandNotFound = 127,
    Interrupted = 130,
}

impl From<Failure> for ExitCode {
    fn from(failure: Failure) -> Self {
        Self::from(failure as u8)
    }
}

/// Returns success if `is_success` is set, and otherwise the code of `failure`.
pub(crate) fn to_exit_code(is_success: bool, failure: Failure) -> ExitCode {
    if is_success { ExitCode::SUCCESS } else { failure.into() }
}

/// Returns the exit code of a `check-*` command that reached `decision`.
pub(crate) fn get_decision_exit_code(decision: PolicyDecision) -> ExitCode {
    match decision {
        PolicyDecision::Allow => ExitCode::SUCCESS,
        PolicyDecision::ApprovalRequired => Failure::ApprovalRequired.into(),
        PolicyDecision::Block => Failure::Blocked.into(),
    }
}

/// Prints the `error` that ended a command to standard error, and returns the exit code.
pub(crate) fn report_error(error: &anyhow::Error, is_json: bool) -> ExitCode {
    // The reader closed the pipe because it needs no more output, as `| head` does.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if let Some(RunError::Spawn(error)) = error.downcast_ref() {
        return report_spawn_error(error).into();
    }

    // `LogCorruption` is in the chain so that it can be detected here. The error that wraps it already describes it.
    let (corruption, causes): (Vec<_>, Vec<_>) = error.chain().partition(|cause| cause.is::<LogCorruption>());
    let message = causes.iter().map(ToString::to_string).collect::<Vec<_>>().join(": ");
    if is_json {
        print_stderr(&json!({ "error": message }).to_string());
    } else {
        print_error(&message);
    }
    if corruption.is_empty() { Failure::Error } else { Failure::Unverified }.into()
}

/// Prints why the command of `sentinel run` could not start, with any hint, and returns the matching exit code.
fn report_spawn_error(error: &SandboxError) -> Failure {
    print_error(&error.to_string());
    if let Some(hint) = error.hint() {
        print_stderr(hint);
    }
    match error {
        SandboxError::CommandNotFound { .. } => Failure::CommandNotFound,
        SandboxError::NotExecutable { .. } => Failure::NotExecutable,
        SandboxError::InvalidConfig { .. } => Failure::Error,
        SandboxError::Unavailable { .. } => {
            print_stderr("Or add --no-isolate to use only environment variables, which a program can ignore.");
            Failure::Error
        }
    }
}

/// Prints a rejected request in `result` as a `[FAIL]` line.
///
/// I/O errors, log corruption and all errors under `--json` are returned for [`report_error`].
pub(crate) fn report_rejection(context: &CommandContext, result: Result<ExitCode>) -> Result<ExitCode> {
    let Err(error) = result else { return result };
    if context.json || error.chain().any(|cause| cause.is::<LogCorruption>() || cause.is::<io::Error>()) {
        return Err(error);
    }
    print_stderr(&format!("[FAIL] {}", escape_unprintable(&format_error(error))));
    Ok(Failure::Error.into())
}

/// Prints a [`PlanError`] in `result` as a `[FAIL]` line, or as JSON with its code. Other errors are returned.
pub(crate) fn report_plan_error(context: &CommandContext, result: Result<ExitCode>) -> Result<ExitCode> {
    let Err(error) = result else { return result };
    let error: PlanError = error.downcast()?;
    let code = match error {
        PlanError::Project(error) => return Err(error.into()),
        PlanError::Refused { code, .. } => code,
        _ => "invalid",
    };
    let message = format_error(error.into());
    if context.json {
        print_stderr(&json!({ "error": message, "code": code }).to_string());
    } else {
        print_stderr(&format!("[FAIL] {}", escape_unprintable(&message)));
    }
    Ok(Failure::Error.into())
}

/// Prints `message` to standard error, escaped and prefixed with `error:`.
pub(crate) fn print_error(message: &str) {
    print_stderr(&format!("error: {}", escape_unprintable(message)));
}

/// Formats `error` and its sources on one line.
pub(crate) fn format_error(error: anyhow::Error) -> String {
    format!("{error:#}")
}
