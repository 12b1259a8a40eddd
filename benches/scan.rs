//! Times `scan` against a ripgrep search for one pattern: `cargo bench --bench scan`. It needs `rg`.
//!
//! The first optional argument is the path of another sentinel binary to measure. The second is the directory to scan,
//! which defaults to the sources in Cargo's registry cache.

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Stdio},
    time::Instant,
};

const ROUND_COUNT: usize = 11;
const PATTERN: &str = "AKIA[0-9A-Z]{16}";

fn main() {
    let mut arguments = env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let sentinel = fs::canonicalize(arguments.next().unwrap_or(env!("CARGO_BIN_EXE_sentinel").into())).unwrap();
    let cargo_home = env::var_os("CARGO_HOME").map_or_else(|| env::home_dir().unwrap().join(".cargo"), PathBuf::from);
    let tree = arguments.next().map_or(cargo_home.join("registry/src"), PathBuf::from);

    // Both commands read every file, regardless of the tree's ignore and suppression files.
    let mut scan = Command::new(sentinel);
    let mut search = Command::new("rg");
    scan.args(["scan", "--no-suppress", "--fail-on", "none", "--json"]).arg(&tree);
    search.args(["--no-config", "--no-ignore", "--hidden", "--glob", "!.git", PATTERN]).arg(&tree);
    let report: serde_json::Value = serde_json::from_slice(&scan.output().unwrap().stdout).unwrap();
    let file_count = &report["summary"]["files"];
    let megabytes = report["summary"]["bytes"].as_u64().unwrap() / 1_000_000;

    let rounds: Vec<_> = (0..ROUND_COUNT).map(|_| [time_command(&mut search), time_command(&mut scan)]).collect();
    let search_ms = compute_median(rounds.iter().map(|round| round[0]));
    let scan_ms = compute_median(rounds.iter().map(|round| round[1]));
    println!("| Text files | MB | `rg`, ms | `scan`, ms | Ratio |\n|---|---|---|---|---|");
    println!("| {file_count} | {megabytes} | {search_ms:.0} | {scan_ms:.0} | {:.2}x |", scan_ms / search_ms);
}

/// Runs `command` and returns its duration in milliseconds.
fn time_command(command: &mut Command) -> f64 {
    let start_time = Instant::now();
    // Capture the output: with stdout redirected to /dev/null, ripgrep would stop at the first match.
    let output = command.stderr(Stdio::inherit()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    // ripgrep exits with status 1 when nothing matches.
    assert!(matches!(output.status.code(), Some(0 | 1)), "{command:?}: {}", output.status);
    start_time.elapsed().as_secs_f64() * 1e3
}

/// Returns the median of `samples`, of which there must be an odd number.
fn compute_median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
