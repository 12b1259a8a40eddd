//! Runs the user's test command when the model finishes, whether or not it changed a file.

use std::{
    ffi::OsString,
    io::ErrorKind,
    ops::ControlFlow::{Break, Continue},
};

use sentinel_project::{
    ProjectError,
    verify::{CheckRequest, CheckRun, evidence::CheckFailureReason},
};

use super::{
    ChatEvent, ChatStopReason, prompt,
    request::{ChatRequestRunner, ChatStepResult},
};
use crate::llm::LlmClient;

impl ChatRequestRunner<'_, '_> {
    /// Runs the tests. Continues with a repair attempt if they fail and attempts remain.
    pub(crate) fn run_tests(&mut self) -> ChatStepResult {
        let session = &mut *self.session;
        let Some(test_config) = &session.settings.test_config else {
            return Ok(Break(ChatStopReason::Done));
        };
        if session.settings.dry_run {
            return Ok(Break(ChatStopReason::Done));
        }
        if self.cancellation.is_cancelled() {
            return Ok(Break(ChatStopReason::Cancelled));
        }

        self.frontend.handle_event(ChatEvent::TestsStarted(&test_config.command));
        // The tests execute code that the model wrote, so remove the secrets from their environment.
        let launcher = build_env_launcher(&session.client, &test_config.excluded_env_vars);
        let check =
            CheckRequest { command: &test_config.command, claim: None, timeout: test_config.timeout, owner: None };
        let entry = match check.run_with_launcher(&launcher, &session.project) {
            Err(ProjectError::Io { cause, .. }) if cause.kind() == ErrorKind::Interrupted => {
                session.conversation.add_notice("The user cancelled the tests.");
                return Ok(Break(ChatStopReason::Cancelled));
            }
            result => result?.0,
        };

        self.frontend.handle_event(ChatEvent::TestsFinished(&entry));
        let max_retries = test_config.max_retries;
        let run = &self.result.test_run.insert(entry).record;
        let Some(failure_reason) = run.failure_reason() else {
            session.conversation.add_notice(&format!("`{}` passed.", run.command));
            return Ok(Break(ChatStopReason::Done));
        };
        let notice = format_failure_notice(run, &failure_reason, self.result.batch_ids.is_empty());
        session.conversation.add_notice(&notice);

        // No edit can fix a command that cannot fail, or one that modifies the sources.
        if self.repair_count == max_retries
            || matches!(failure_reason, CheckFailureReason::CannotFail(_) | CheckFailureReason::SourcesChanged(_))
        {
            return Ok(Break(ChatStopReason::TestsFailed));
        }

        self.repair_count += 1;
        let attempt = self.start_retry(self.repair_count, max_retries);
        self.frontend.handle_event(ChatEvent::RepairStarted(attempt));
        Ok(Continue(()))
    }
}

/// Returns an `env` command prefix that unsets the API keys of `client` and the variables in `excluded_env_vars`.
fn build_env_launcher(client: &LlmClient, excluded_env_vars: &[String]) -> Vec<OsString> {
    let api_key_names = client.api_keys().map(|(name, _)| name);
    let mut launcher = vec![OsString::from("env")];
    for name in api_key_names.chain(excluded_env_vars.iter().map(String::as_str)) {
        launcher.extend(["-u".into(), name.into()]);
    }
    launcher
}

/// Tells the model that `run` failed for `reason`. `is_unchanged` is set if the model has edited no file yet.
fn format_failure_notice(run: &CheckRun, reason: &CheckFailureReason, is_unchanged: bool) -> String {
    let command = &run.command;
    let note = if is_unchanged { " You have changed no file: only a FILE_ACTION block does." } else { "" };
    let output = prompt::wrap_in_code_fence(&[run.stdout.trim_end(), run.stderr.trim_end()].join("\n"));
    format!("`{command}`: {reason}.{note} Fix the cause, and do not weaken the tests. Its output ends:\n{output}")
}
