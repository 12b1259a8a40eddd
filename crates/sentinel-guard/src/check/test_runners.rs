//! Counts the tests that a check ran, from its output or, if that has no summary, from how it invoked the test runner.

use super::{
    constant_commands::strip_python_version,
    explain_always_passes,
    shell::{ShellScript, SimpleCommand, collect_children},
    test_summary::TestCounter,
};

/// The maximum depth of nested `bash -c` scripts that is searched.
const MAX_SHELL_NESTING: usize = 4;
/// Options that make a runner build or list its tests without running them.
const DRY_RUN_OPTIONS: [&str; 10] = [
    "--no-run",
    "--list",
    "-list",
    "--collect-only",
    "--collectonly",
    "--co",
    "--setup-plan",
    "--fixtures",
    "--listTests",
    "--dry-run",
];

/// One call to a test runner inside a check's command.
struct RunnerInvocation {
    is_dry_run: bool,
    /// Whether the output is piped, captured or written to a file.
    is_output_redirected: bool,
    /// Whether the call runs a package script, which may print no summary.
    is_package_script: bool,
    expected_output: ExpectedRunnerOutput,
}

/// What a runner always prints if it reaches the end of its tests.
#[derive(Clone, Copy)]
enum ExpectedRunnerOutput {
    Optional,
    NonEmpty,
    Summary,
    /// A summary, but only if the standard harness announced its start. A Cargo target may have a custom harness.
    SummaryIfStarted,
}

/// Returns how many tests `command` ran, or `None` if neither the command nor its output determines the count.
///
/// The count is 0 if the command hides the runner's summary or the runner exits before printing it.
pub fn count_tests_run(command: &str, stdout: &str, stderr: &str) -> Option<u64> {
    let counter = TestCounter::from_streams([stdout, stderr]);
    let total = if counter.has_uncounted_tests { None } else { counter.total() };
    // Mocha reports the tests of a dry run as passing.
    if total.is_some() && !command.contains("--dry-run") {
        return total;
    }

    let calls = find_runner_invocations(command, false, 0);
    if !calls.is_empty() && calls.iter().all(|call| call.is_dry_run) {
        return Some(0);
    }
    if total.is_some() || counter.has_uncounted_tests {
        return total;
    }

    let is_summary_hidden =
        calls.iter().any(|call| call.is_output_redirected && (!call.is_package_script || stdout.trim().is_empty()));
    let is_noop_script = counter.npm_script.is_some_and(|script| explain_always_passes(&script).is_some());
    let exited_early = calls.iter().any(|call| match call.expected_output {
        ExpectedRunnerOutput::Optional => false,
        ExpectedRunnerOutput::NonEmpty => stdout.trim().is_empty() && stderr.trim().is_empty(),
        ExpectedRunnerOutput::Summary => true,
        ExpectedRunnerOutput::SummaryIfStarted => stdout.contains("\nrunning "),
    });
    (is_summary_hidden || is_noop_script || exited_early).then_some(0)
}

/// Returns whether `stdout` or `stderr` contains a runner's test count.
pub fn has_test_summary(stdout: &str, stderr: &str) -> bool {
    TestCounter::from_streams([stdout, stderr]).total().is_some()
}

/// Returns advice if `stdout` shows that Node ran files which define no tests.
pub fn get_no_tests_hint(stdout: &str) -> Option<&'static str> {
    let counter = TestCounter::from_streams([stdout, ""]);
    (counter.has_testless_file && counter.total() == Some(0)).then_some(
        "Node found no test() in the files that it ran. Check a plain script of assertions with `node FILE`.",
    )
}

/// Returns the test runner calls in `command`, a script at `bash -c` depth `nesting`.
fn find_runner_invocations(command: &str, is_output_redirected: bool, nesting: usize) -> Vec<RunnerInvocation> {
    let runner_keywords = ["test", "jest", "mocha", "npm t", "--if-present"];
    let may_call_runner = nesting <= MAX_SHELL_NESTING && runner_keywords.iter().any(|name| command.contains(name));
    if !may_call_runner {
        return Vec::new();
    }

    let Some(script) = ShellScript::parse(command) else { return Vec::new() };
    let mut invocations = Vec::new();
    let mut pending_nodes = vec![(script.root_node(), is_output_redirected)];
    while let Some((node, is_output_redirected)) = pending_nodes.pop() {
        let words = script.parse_command_words(node);
        let parts = collect_children(node);
        if node.kind() == "command"
            && let Some(call) = SimpleCommand::from_words(&words)
        {
            invocations.extend(parse_runner_invocation(call, is_output_redirected));
            if let Some((_, inline_script)) = call.find_inline_script() {
                invocations.extend(find_runner_invocations(&inline_script.text, is_output_redirected, nesting + 1));
            }
        }
        let redirects_output = match node.kind() {
            "pipeline" | "command_substitution" => true,
            _ => parts.iter().any(|part| part.kind() == "file_redirect" && !script.text(*part).contains(">&")),
        };
        pending_nodes.extend(parts.into_iter().map(|part| (part, is_output_redirected || redirects_output)));
    }
    invocations
}

/// Returns `None` if `call` is not a known test runner, or only prints its help or version.
fn parse_runner_invocation(call: SimpleCommand, is_output_redirected: bool) -> Option<RunnerInvocation> {
    let program = strip_python_version(call.program.rsplit('/').next().unwrap_or_default());
    let arguments = call.argument_texts();
    let words: Vec<_> = std::iter::once(program)
        .chain(arguments.iter().copied().filter(|text| !text.starts_with(['-', '+'])))
        .collect();
    let mut words = words.as_slice();
    while let ["npx" | "bunx" | "python", rest @ ..]
    | ["uv" | "poetry" | "pipenv" | "coverage", "run", rest @ ..]
    | ["pnpm" | "npm", "exec", rest @ ..] = words
    {
        words = rest;
    }

    if arguments.iter().any(|text| ["--version", "--help", "-h"].contains(text)) {
        return None;
    }
    let is_optional = arguments.contains(&"--if-present");
    let (only_lists_tests, is_package_script) = match words {
        ["cargo", "nextest", "list", ..] | ["vitest", "list", ..] => (true, false),
        ["go", "test", ..] => (arguments.contains(&"-c"), false),
        ["cargo", "test" | "nextest", ..] | ["pytest" | "py.test" | "unittest" | "jest" | "vitest" | "mocha", ..] => {
            (false, false)
        }
        ["node", ..] if arguments.contains(&"--test") => (false, false),
        ["npm" | "pnpm" | "yarn", "test" | "t", ..] | ["npm" | "pnpm" | "yarn", "run", "test", ..] => (false, true),
        ["npm" | "pnpm", ..] if is_optional => (false, true),
        _ => return None,
    };

    let has_option = |option: &str| arguments.iter().any(|text| text.split('=').next() == Some(option));
    let expected_output = match words {
        ["pytest" | "py.test", ..] if !is_pytest_summary_suppressed(&arguments) && !has_option("--verbosity") => {
            ExpectedRunnerOutput::Summary
        }
        ["unittest", ..] => ExpectedRunnerOutput::Summary,
        ["cargo", "test", ..] if has_option("--format") => ExpectedRunnerOutput::NonEmpty,
        ["cargo", "test", ..] if has_option("--test") || has_option("--bench") => {
            ExpectedRunnerOutput::SummaryIfStarted
        }
        ["cargo", "test", ..] => ExpectedRunnerOutput::Summary,
        // With `--if-present`, npm prints the name of a script that exists, so no output means no script.
        _ if is_package_script && !is_optional => ExpectedRunnerOutput::Optional,
        _ => ExpectedRunnerOutput::NonEmpty,
    };

    let is_dry_run = only_lists_tests
        || arguments.iter().any(|text| text.split('=').next().is_some_and(|option| DRY_RUN_OPTIONS.contains(&option)));
    Some(RunnerInvocation { is_dry_run, is_output_redirected, is_package_script, expected_output })
}

/// Returns whether `options` contain `-q` at least twice, which suppresses pytest's summary.
fn is_pytest_summary_suppressed(options: &[&str]) -> bool {
    let quiet_counts = options.iter().map(|option| match option.strip_prefix('-') {
        Some("-quiet") => 1,
        Some(letters) if !letters.starts_with('-') => letters.matches('q').count(),
        _ => 0,
    });
    quiet_counts.sum::<usize>() > 1
}
