//! Times a PreToolUse call of `sentinel hook` beside `sentinel --version`: `cargo bench --bench hook`.
//!
//! The optional argument is the path of another sentinel binary to measure.

use std::{
    fs::{self, File},
    process::Command,
    time::Instant,
};

use serde_json::json;

const ROUND_COUNT: usize = 301;

fn main() {
    let binary_argument = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let sentinel = fs::canonicalize(binary_argument.as_deref().unwrap_or(env!("CARGO_BIN_EXE_sentinel"))).unwrap();
    let home = tempfile::tempdir().unwrap();
    let project = tempfile::tempdir().unwrap();
    let event_path = project.path().join("event.json");
    fs::write(home.path().join("sentinel.toml"), sentinel_config::DEFAULT_POLICY).unwrap();
    // Returns the duration in milliseconds and the standard output.
    let run_sentinel = |argument: &str| {
        let mut command = Command::new(&sentinel);
        command.arg(argument).env("SENTINEL_HOME", home.path()).stdin(File::open(&event_path).unwrap());
        let start_time = Instant::now();
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        (start_time.elapsed().as_secs_f64() * 1e3, output.stdout)
    };

    println!("| Call | `--version`, ms | `hook`, ms | Ratio |\n|---|---|---|---|");
    for (tool, key, text, is_allowed) in [
        ("Bash", "command", "cargo test 2>&1 | tail -20 && git status --short > status.txt", true),
        ("Bash", "command", "sudo env X=1 bash -c 'cd / && rm -rf *'", false),
        ("Write", "file_path", "src/main.rs", true),
        ("Read", "file_path", ".env", false),
        ("WebFetch", "url", "https://docs.example/page", true),
    ] {
        let input = json!({ "hook_event_name": "PreToolUse", "cwd": project.path(), "tool_name": tool, "tool_input": { key: text } });
        fs::write(&event_path, input.to_string()).unwrap();
        // The hook prints nothing when it allows a call.
        assert_eq!(run_sentinel("hook").1.is_empty(), is_allowed, "{text}");
        let rounds: Vec<_> = (0..ROUND_COUNT).map(|_| [run_sentinel("--version").0, run_sentinel("hook").0]).collect();
        let version_ms = compute_median(rounds.iter().map(|round| round[0]));
        let hook_ms = compute_median(rounds.iter().map(|round| round[1]));
        println!(
            "| {tool} `{}` | {version_ms:.2} | {hook_ms:.2} | {:.2}x |",
            text.replace('|', "\\|"),
            hook_ms / version_ms
        );
    }
}

/// Returns the median of `samples`, of which there must be an odd number.
fn compute_median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
