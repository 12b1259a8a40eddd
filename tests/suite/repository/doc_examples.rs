//! Runs the `sh` blocks of the documentation verbatim and in order, in a temporary home and project for each page.
//!
//! An HTML comment on the line above a block changes how it is tested: with `<!-- not run: REASON -->` its command
//! lines are only parsed, and `<!-- given: SHELL -->` runs `SHELL` before it.

use std::{
    env, fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use clap::Parser;
use regex::Regex;

use crate::support::{binary::CommandOutput, project::TestProject};

/// The placeholders in the documentation, and their test values. The private key is the number 1.
const PLACEHOLDERS: [(&str, &str); 3] = [
    ("KEY=0x...", "KEY=0x0000000000000000000000000000000000000000000000000000000000000001"),
    ("--signer 0xYourAddress", "--signer 0x7E5F4552091A69125d5DfCb7b8C2659029395Bdf"),
    ("0xUID", "0x1111111111111111111111111111111111111111111111111111111111111111"),
];

/// Matches a `sentinel` invocation in a shell script.
static INVOCATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?m)(^ *([A-Z_]+=\S* )*|[|&(] ?)sentinel ").unwrap());

/// A fenced shell block in a documentation page.
struct ShellBlock {
    /// The page and line number, as `path:line`.
    location: String,
    script: String,
    /// The shell code of the block's `given` comment, or an empty string.
    setup_script: String,
    /// Whether the commands are executed rather than only parsed.
    is_runnable: bool,
}

/// The number of shell blocks tested, and of `sentinel` invocations in them.
#[derive(Debug, Default)]
struct Coverage {
    block_count: usize,
    command_count: usize,
}

#[test]
fn every_documented_command_runs_or_parses() {
    // Every default service URL points to this listener, so a connection to it reveals a need for the internet.
    let internet_stub = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut failures = Vec::new();
    let mut executed = Coverage::default();
    let mut parsed_only = Coverage::default();

    for page in list_pages() {
        let project = TestProject::with_files(&[]);
        for block in read_shell_blocks(&page) {
            let (output, invocations) = run_block(&project, &block, &internet_stub);
            for error in find_errors(&block, &output, &invocations) {
                failures.push(format!("{}: {error}", block.location));
            }

            let coverage = if block.is_runnable { &mut executed } else { &mut parsed_only };
            coverage.block_count += 1;
            coverage.command_count += invocations.len();
        }
    }

    println!("Executed: {executed:?}. Only parsed: {parsed_only:?}.");
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!(executed.command_count > parsed_only.command_count, "most documented commands should be executed");
    internet_stub.set_nonblocking(true).unwrap();
    assert!(internet_stub.accept().is_err(), "a block that needs the internet should be marked as not run");
}

/// Returns the sorted paths of the Markdown documentation pages.
pub(crate) fn list_pages() -> Vec<PathBuf> {
    let entries = [".", "docs", "certs"].into_iter().flat_map(|directory| fs::read_dir(directory).unwrap());
    let mut pages: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages.sort();
    pages
}

fn read_shell_blocks(page: &Path) -> Vec<ShellBlock> {
    let text = fs::read_to_string(page).unwrap();
    let pattern =
        Regex::new(r"(?m)^(?:<!-- (not run|given): (.+) -->\n)?```(?:sh|bash|shell)\n((?s:.*?))^```$").unwrap();
    let blocks = pattern.captures_iter(&text).map(|captures| {
        let directive = captures.get(1).map(|directive| directive.as_str());
        let script = captures.get(3).unwrap();
        ShellBlock {
            location: format!("{}:{}", page.display(), text[..script.start()].lines().count()),
            script: replace_placeholders(script.as_str()),
            setup_script: if directive == Some("given") { captures[2].into() } else { String::new() },
            is_runnable: directive != Some("not run"),
        }
    });
    blocks.collect()
}

fn replace_placeholders(script: &str) -> String {
    PLACEHOLDERS.iter().fold(script.to_owned(), |script, (placeholder, value)| script.replace(placeholder, value))
}

/// Runs `block` in `project`. Returns its output, and the arguments of each `sentinel` invocation that it reached.
fn run_block(
    project: &TestProject,
    block: &ShellBlock,
    internet_stub: &TcpListener,
) -> (CommandOutput, Vec<Vec<String>>) {
    let calls_path = project.home.file_path("calls");
    let stub_url = format!("http://{}", internet_stub.local_addr().unwrap());
    let url_variables = ["SENTINEL_BAZAAR_URL", "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "DEEPSEEK_BASE_URL"];
    let set_up = if block.is_runnable { "set_up_project" } else { "set_up_parse_only" };
    let script = format!(
        "source \"$TESTS/suite/repository/harness.sh\"\n{set_up}\n{}\n: >\"$CALLS\"\n{}",
        block.setup_script, block.script
    );

    let mut bash = Command::new("bash");
    bash.args(["-c", &script])
        .current_dir(project.root())
        .env_clear()
        .env("PATH", env::var_os("PATH").unwrap())
        .env("HOME", project.home.file_path("user"))
        .env("CALLS", &calls_path)
        .env("BINARY", env!("CARGO_BIN_EXE_sentinel"))
        .env("TESTS", concat!(env!("CARGO_MANIFEST_DIR"), "/tests"))
        .envs(url_variables.map(|name| (name, &stub_url)));
    let output = CommandOutput::capture(&mut bash);

    let calls = fs::read_to_string(calls_path).unwrap_or_default();
    let split_args = |call: &str| call.split_terminator('\0').map(String::from).collect();
    (output, calls.split_terminator('\x1e').map(split_args).collect())
}

/// Describes each problem with a run of `block`: a failure, a command that was not reached, or invalid arguments.
fn find_errors(block: &ShellBlock, output: &CommandOutput, invocations: &[Vec<String>]) -> Vec<String> {
    let mut errors = Vec::new();
    if block.is_runnable && output.exit_code != Some(0) {
        errors.push(format!("exit status {:?}\n{}{}", output.exit_code, output.stdout, output.stderr));
    } else if invocations.len() != INVOCATION.find_iter(&block.script).count() {
        errors.push(format!("only these of its commands were reached: {invocations:?}\n{}", output.stderr));
    }
    for args in invocations {
        if let Err(error) = sentinel::commands::Cli::try_parse_from(args) {
            errors.push(error.to_string());
        }
    }
    errors
}
