//! Times `status`, the overhead of `verify run`, and the drift check beside `git status` on the same tree:
//! `cargo bench --bench companion`.
//!
//! The optional argument is the path of another sentinel binary to measure.

use std::{
    fs,
    io::{BufWriter, Write},
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const ROUND_COUNT: usize = 21;
const CHECK_COMMAND: &str = "test -f part0/module0/file0.rs";

fn main() {
    let binary_argument = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let sentinel = fs::canonicalize(binary_argument.as_deref().unwrap_or(env!("CARGO_BIN_EXE_sentinel"))).unwrap();
    let sentinel = sentinel.to_str().unwrap();
    benchmark_status(sentinel);
    benchmark_memory(sentinel);
}

/// Prints the times of `status` and `verify run` for repositories and evidence logs of two sizes.
fn benchmark_status(sentinel: &str) {
    println!("| Files | Records | Before each call | `git status`, ms | `status` | `verify run` overhead |");
    println!("|---|---|---|---|---|---|");
    for (file_count, record_count) in [(20_000, 10_000), (200_000, 100_000)] {
        let directory = create_repository(file_count);
        let root = directory.path();
        let steps = json!([{ "title": "one", "verify_command": CHECK_COMMAND }, { "title": "two", "verify_command": "test -d part1" }]);
        time_command(root, &[sentinel, "plan", "create", "goal", "--steps", &steps.to_string()]);
        time_command(root, &[sentinel, "plan", "verify", "1"]);
        time_command(root, &[sentinel, "verify", "run", CHECK_COMMAND]);
        repeat_last_record(&root.join(".sentinel/log.jsonl"), record_count);

        let print_row = |state: &str, prepare: &dyn Fn()| {
            let commands: [&[&str]; 4] = [
                &["git", "status"],
                &[sentinel, "status"],
                &[sentinel, "verify", "run", CHECK_COMMAND],
                &["bash", "-c", CHECK_COMMAND],
            ];
            let rounds = (0..=ROUND_COUNT).map(|_| {
                commands.map(|command| {
                    prepare();
                    time_command(root, command)
                })
            });
            let rounds: Vec<_> = rounds.collect();
            // The first round warms the caches and is discarded.
            let [git, status, verify, check_only] =
                std::array::from_fn(|index| compute_median(rounds[1..].iter().map(|round| round[index])));
            let format_relative_to_git = |ms: f64| format!("{ms:.1} ms, {:.2}x", ms / git);
            println!(
                "| {file_count} | {record_count} | {state} | {git:.1} | {} | {} |",
                format_relative_to_git(status),
                format_relative_to_git(verify - check_only)
            );
        };
        print_row("nothing", &|| ());
        print_row("one file is edited", &|| {
            fs::write(root.join("part1/module3/file7.rs"), format!("{:?}", Instant::now())).unwrap()
        });
        write_source_files(root, "untracked", 1000);
        print_row("nothing, with 1,000 untracked files", &|| ());
    }
}

/// Prints the times of the drift check (`verify` without arguments) and of the other commands that read or write
/// MEMORY.md.
fn benchmark_memory(sentinel: &str) {
    println!(
        "\n| Files | Hashed files | Rows | `git status`, ms | `verify` | `memory set`, new key | `memory search` | `memory set`, old key |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for row_count in [2000, 100_000] {
        let directory = create_repository(20_000);
        let root = directory.path();
        write_memory_file(root, row_count);

        let rounds = (0..=ROUND_COUNT).map(|round| {
            let key = format!("key{round}");
            let commands: [&[&str]; 4] = [
                &["git", "status"],
                &[sentinel, "verify"],
                &[sentinel, "memory", "set", &key, "value"],
                &[sentinel, "memory", "search", "module7", "file10"],
            ];
            commands.map(|command| time_command(root, command))
        });
        let rounds: Vec<_> = rounds.collect();
        let [git, verify, set, search] =
            std::array::from_fn(|index| compute_median(rounds[1..].iter().map(|round| round[index])));
        let overwrite = compute_median(
            (0..ROUND_COUNT).map(|_| time_command(root, &[sentinel, "memory", "set", "key0", "another"])),
        );
        let verify = format!("{verify:.1} ms, {:.2}x", verify / git);
        println!(
            "| 20000 | 2000 | {row_count} | {git:.1} | {verify} | {set:.1} ms | {search:.1} ms | {overwrite:.1} ms |"
        );
    }
}

/// Creates a temporary git repository with `file_count` committed files.
fn create_repository(file_count: usize) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    write_source_files(directory.path(), "part", file_count);
    let commit =
        "git init -q && git add -A && git -c gc.auto=0 -c user.name=a -c user.email=a@example.com commit -qm a";
    time_command(directory.path(), &["sh", "-c", commit]);
    directory
}

/// Returns the relative path of source file `number`. A module directory has 20 files, and a top-level directory, whose
/// name starts with `prefix`, has 40 modules.
fn build_source_path(prefix: &str, number: usize) -> String {
    format!("{prefix}{}/module{}/file{}.rs", number / 800, number / 20 % 40, number % 20)
}

/// Writes a .gitignore and `file_count` source files of up to 4 KB into `root`.
fn write_source_files(root: &Path, prefix: &str, file_count: usize) {
    fs::write(root.join(".gitignore"), "*.tmp\n/scratch/\n").unwrap();
    for number in 0..file_count {
        let path = root.join(build_source_path(prefix, number));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let content = format!("const N{number}: usize = {number};\n").repeat(1 + number * 7 % 128);
        fs::write(path, content).unwrap();
    }
}

/// Appends `count` copies of the last record to the evidence `log`, each with 1 KB of output. The hash chain follows
/// docs/evidence.md.
fn repeat_last_record(log: &Path, count: usize) {
    let mut record: Value = serde_json::from_str(fs::read_to_string(log).unwrap().lines().last().unwrap()).unwrap();
    let mut id = record.as_object_mut().unwrap().shift_remove("id").unwrap();
    record["data"]["stdout"] = "test module::case ... ok\n".repeat(40).into();
    let mut file = BufWriter::new(fs::File::options().append(true).open(log).unwrap());
    for _ in 0..count {
        record["prev"] = json!([id]);
        let hashed_suffix = &record.to_string()[1..];
        id = alloy_primitives::hex::encode(Sha256::digest(hashed_suffix)).into();
        writeln!(file, "{{\"id\":{id},{hashed_suffix}").unwrap();
    }
}

/// Runs `command_line` in `root`, and returns its duration in milliseconds. Panics if the command fails.
fn time_command(root: &Path, command_line: &[&str]) -> f64 {
    let start_time = Instant::now();
    let status = Command::new(command_line[0])
        .args(&command_line[1..])
        .current_dir(root)
        .stdout(Stdio::null())
        .status()
        .unwrap();
    assert!(status.success(), "{command_line:?}: {status}");
    start_time.elapsed().as_secs_f64() * 1e3
}

fn compute_median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Writes a MEMORY.md of `row_count` rows into `root`. Of these, 2,000 record the hash of every tenth source file.
fn write_memory_file(root: &Path, row_count: usize) {
    let mut memory = String::from("| Timestamp | Action | Verified Result |\n|---|---|---|\n");
    for number in 2000..row_count {
        memory += &format!("| 2026-02-03 09:15:00 | chat: question{number} about the parser | ✅ answered |\n");
    }
    for path in (0..20_000).step_by(10).map(|number| build_source_path("part", number)) {
        let bytes = fs::read(root.join(&path)).unwrap();
        let hash = alloy_primitives::hex::encode(Sha256::digest(&bytes));
        let size = bytes.len();
        memory += &format!("| 2026-02-03 09:16:10 | CREATE: {path} | ✅ verified |\n\n<!-- mythos:file\n");
        memory += &format!("op=CREATE\npath={path}\nexists=true\nsha256={hash}\nsize={size}\n-->\n\n");
    }
    fs::write(root.join("MEMORY.md"), memory).unwrap();
}
