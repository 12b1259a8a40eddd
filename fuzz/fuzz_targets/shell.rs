//! Fuzzes the shell analysis of the command guard and of the detector of checks that always pass. No command is run.
//! A verdict is safe to print, and no text appended to a destructive command causes that command to be allowed.

#![no_main]

use std::{path::Path, sync::LazyLock};

use sentinel_core::{policy::Policy, refusal::PolicyDecision};
use sentinel_guard::{ExecutionContext, GuardIntent, GuardVerdict, check, check_intent};
use sentinel_util::text::escape_unprintable;

static POLICY: LazyLock<Policy> = LazyLock::new(Policy::default);
static CONTEXT: LazyLock<ExecutionContext> = LazyLock::new(|| {
    let project_root = Path::new("/nonexistent/project");
    ExecutionContext::new(project_root, project_root, &[])
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    check::explain_always_passes(text);
    check::count_tests_run(text, text, "");

    let verdict = check_command(text.into());
    assert_eq!(verdict.message, escape_unprintable(&verdict.message));
    assert_ne!(check_command(format!("rm -rf /nonexistent\n{text}")).decision, PolicyDecision::Allow);
});

/// Returns the guard's verdict on `command` under the default policy.
fn check_command(command: String) -> GuardVerdict {
    check_intent(&POLICY, &CONTEXT, &GuardIntent::Command(command))
}
