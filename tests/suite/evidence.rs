//! Tests of `sentinel verify run` and the evidence log that it writes.

use std::{
    collections::HashSet,
    fs,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, test_kill_process};
use serde_json::Value;

use crate::support::{SeededRng, binary::CommandOutput, project::TestProject, wait_until};

const LOG_PATH: &str = ".sentinel/log.jsonl";

/// Runs `command` as a check, and returns its failure code, or `none` if it passed.
///
/// The JSON key `flaw` holds the reason that a check failed.
fn run_check(project: &TestProject, command: &str) -> String {
    let output = project.run(&["--json", "verify", "run", command]);
    let failure_code = output.parse_json()["flaw"]["code"].as_str().unwrap_or("none").to_owned();
    output.assert_exit_code(if failure_code == "none" { 0 } else { 2 });
    failure_code
}

fn read_record_ids(project: &TestProject) -> HashSet<String> {
    let lines = project.read_file(LOG_PATH);
    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn check_runs_in_project_root_and_propagates_failures() {
    let project = TestProject::with_git_repository(&[("top", ""), ("deep/er/file", "")]);
    let output = CommandOutput::capture(
        project.build_command(&["--json", "verify", "run", "test -f top"]).current_dir(project.file_path("deep/er")),
    );

    assert_eq!(
        output.assert_exit_code(0).parse_json()["commit"],
        project.run_shell("git rev-parse HEAD").stdout.trim()
    );
    assert_eq!(run_check(&project, "cat missing | sort"), "failed");

    // Neither an exported function nor a startup file may replace a program that the check calls.
    project.write_file("start.sh", "cat() { :; }");
    let mut shadowed_command = project.build_command(&["verify", "run", "cat missing"]);
    CommandOutput::capture(shadowed_command.env("BASH_FUNC_cat%%", "() { :; }").env("BASH_ENV", "start.sh"))
        .assert_exit_code(2);
}

#[test]
fn tracked_build_files_are_sources_unless_marked_generated() {
    let sources = ["build/tool.py", "lib/coverage/a.py", "target/a"].map(|name| (name, "1"));
    let generated = [("build/made.js", "1"), ("dist/a.js", "1"), ("Cargo.lock", "1")];
    let attributes = [(".gitattributes", "build/made.js linguist-generated")];
    let project = TestProject::with_git_repository(&[&sources[..], &generated, &attributes].concat());
    let format_write_command = |name: &str| format!("date +%N > {name} && test -s {name}");

    for name in generated.map(|(name, _)| name).into_iter().chain(["build/new.py"]) {
        assert_eq!(run_check(&project, &format_write_command(name)), "none", "{name}");
    }

    let untrack_command = format!("git rm -qf --cached build/tool.py && {}", format_write_command("build/tool.py"));
    let move_and_restore_command = "mv build .cache && test ! -e build && mv .cache build".to_owned();
    for command in sources
        .map(|(name, _)| format_write_command(name))
        .into_iter()
        .chain([move_and_restore_command, untrack_command])
    {
        assert_eq!(run_check(&project, &command), "sources_changed", "{command}");
    }
}

#[test]
fn check_may_write_build_output_but_not_sources() {
    for project in [TestProject::with_files, TestProject::with_git_repository]
        .map(|create_project| create_project(&[("src/a.py", "1"), (".gitignore", "generated/")]))
    {
        let build_command = "mkdir -p target src/__pycache__ dist generated && date +%N | tee target/a src/__pycache__/a dist/a generated/a Cargo.lock test.log && cp -f /bin/ls program && test -s dist/a";
        assert_eq!([run_check(&project, build_command), run_check(&project, build_command)], ["none", "none"]);
        for command in [
            "echo 2 > src/a.py && grep -q 2 src/a.py",
            "cp -p src/a.py target/a && echo 3 > src/a.py && grep -q 3 src/a.py && cp -p target/a src/a.py",
            "mv src target/src && test ! -e src && mv target/src src",
            "touch src/new.py && test -f src/new.py",
            "rm src/new.py && test -d src",
        ] {
            assert_eq!(run_check(&project, command), "sources_changed", "{command}");
        }
    }
}

#[test]
fn terminates_check_at_time_and_output_limits() {
    let project = TestProject::with_files(&[]);

    let timed_out = project.run_json(&["verify", "run", "--timeout", "0.2", "sleep 600; test ! -e missing"]);
    assert_eq!(timed_out["exit_code"], -1);
    assert_eq!(timed_out["flaw"]["code"], "timed_out");

    let overflowed = project.run_json(&["verify", "run", "yes é"]);
    assert_eq!(overflowed["exit_code"], -1);
    assert_eq!(overflowed["flaw"]["code"], "too_much_output");
    assert_eq!(overflowed["stdout"].as_str().unwrap().chars().count(), 4000);
}

#[cfg(target_os = "linux")]
#[test]
fn descendants_exit_when_check_passes_or_runner_is_killed() {
    let daemon = "(setsid sh -c 'echo $$ > pid.log; exec sleep 600' &); until test -s pid.log; do sleep 0.01; done";
    for last_command in ["test ! -e missing", "sleep 600"] {
        let project = TestProject::with_files(&[]);
        let mut runner = project
            .build_command(&["verify", "run", &format!("{daemon}; {last_command}")])
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let pid = wait_until("the daemon runs", || {
            Pid::from_raw(fs::read_to_string(project.file_path("pid.log")).ok()?.trim().parse().ok()?)
        });
        if last_command == "sleep 600" {
            runner.kill().unwrap();
        }
        runner.wait().unwrap();
        wait_until("the daemon has exited", || test_kill_process(pid).err());
    }
}

#[test]
fn masks_secrets_in_command_claim_and_output() {
    let project = TestProject::with_files(&[]);
    let token = format!("ghp_{}", "Zq9".repeat(12));
    let command =
        format!("echo {token}; printf '%3990s\\033[2J' ''; echo $DEPLOY_TOKEN {token} >&2; test ! -e missing");
    let mut verify_command = project.build_command(&["verify", "run", &command, "--claim", &token, "--output", "full"]);

    let output = CommandOutput::capture(verify_command.env("DEPLOY_TOKEN", "open sesame")).assert_exit_code(0).stdout;
    project.run(&["verify", "claim", &token, &token]).assert_exit_code(0);

    for text in [output, project.read_file(LOG_PATH)] {
        assert!(text.contains("[masked]"), "{text}");
        assert!(!["Zq9", "sesame", "\x1b"].iter().any(|secret| text.contains(secret)), "{text}");
    }
}

#[test]
fn quarantines_torn_record_and_keeps_later_records() {
    let project = TestProject::with_files(&[]);

    let record_claim = || project.run_json(&["verify", "claim", "a", "b"])["id"].as_str().unwrap().to_owned();
    let mut acknowledged = HashSet::from([record_claim()]);
    let line = project.read_file(LOG_PATH);
    project.write_file(LOG_PATH, format!("{line}{}", &line[..100]));
    assert_eq!(project.run_json(&["verify", "log"])["records"], 1);

    acknowledged.insert(record_claim());
    // A record that lacks only its newline is complete, and must be kept.
    project.write_file(LOG_PATH, project.read_file(LOG_PATH).trim_end());
    acknowledged.insert(record_claim());
    assert_eq!(read_record_ids(&project), acknowledged);
    assert_eq!(project.run_shell("cat .sentinel/torn/*").stdout, line[..100]);
    project.run(&["verify", "log"]).assert_exit_code(0);
}

#[test]
fn tampered_log_blocks_checks_until_resealed() {
    for (edit, expected_error) in [
        ("sed -i '$s/\"exit_code\":1/\"exit_code\":0/'", "line 3 has been changed"),
        ("printf %s \"$(sed '$s/\"exit_code\":1/\"exit_code\":0/' .sentinel/log.jsonl)\" >", "line 3 has been changed"),
        ("sed -i 2d", "before line 2 has been removed"),
        ("sed -i '2{h;d};3G'", "before line 2 has been removed or moved"),
        ("echo '{\"kind\":\"executed\"}' >>", "line 4 has been changed"),
    ] {
        let project = TestProject::with_files(&[]);

        for _ in 0..3 {
            assert_eq!(run_check(&project, "test -f missing"), "failed");
        }

        project.run_shell(&format!("{edit} {LOG_PATH}"));
        let stderr = project.run(&["verify", "run", "test ! -e missing"]).assert_exit_code(4).stderr;
        assert!(stderr.contains(expected_error), "{edit}");
        project.run(&["verify", "log"]).assert_exit_code(4);
        project.run(&["verify", "log", "--reseal"]).assert_exit_code(0);
        assert_eq!(run_check(&project, "test ! -e missing"), "none");
    }
}

#[test]
fn log_stays_valid_after_merge_and_crlf_conversion() {
    let project = TestProject::with_git_repository(&[]);

    let commit_claim = |name| {
        project.run(&["verify", "claim", name, "why"]).assert_exit_code(0);
        project.run_shell("git add -A && git commit -qm record");
    };
    commit_claim("base");
    project.run_shell("git checkout -qb side");
    commit_claim("side");
    project.run_shell("git checkout -q main");
    commit_claim("main");
    project.run_shell("git merge -q side -m merge");
    project.write_file(LOG_PATH, format!("\u{feff}{}\r\n", project.read_file(LOG_PATH).replace('\n', "\r\n")));
    commit_claim("after");
    assert_eq!(
        project.run_json(&["verify", "log"]),
        serde_json::json!({ "ok": true, "records": 4, "damage": null, "resealed": false })
    );

    project.run_shell(&format!("sed -i '/\"claim\":\"side\"/d' {LOG_PATH}"));
    project.run(&["verify", "log"]).assert_exit_code(4);
}

#[test]
fn concurrent_writers_and_kills_lose_no_acknowledged_record() {
    const WRITER_COUNT: u64 = 32;
    let project = &TestProject::with_files(&[("file", "")]);

    let acknowledged_ids: HashSet<_> = thread::scope(|scope| {
        let writers: Vec<_> =
            (0..WRITER_COUNT).map(|index| scope.spawn(move || write_records_with_kills(project, index))).collect();
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });

    project.run(&["verify", "claim", "last", "b"]).assert_exit_code(0);
    project.run(&["verify", "log"]).assert_exit_code(0);
    let stored_ids = read_record_ids(project);
    println!("{} records acknowledged, {} stored", acknowledged_ids.len(), stored_ids.len() - 1);
    assert!(acknowledged_ids.len() >= 128);
    assert!(acknowledged_ids.is_subset(&stored_ids));
}

/// Runs commands that append to the log, and kills every second one at a random time, up to `KILL_COUNT` kills.
///
/// Returns the IDs of the records that the commands printed. `writer_index` selects the command and the random seed.
fn write_records_with_kills(project: &TestProject, writer_index: u64) -> Vec<String> {
    const SEED: u64 = 402;
    const KILL_COUNT: usize = 4;
    const MAX_ROUNDS: usize = 400;

    let args: &[&str] = if writer_index.is_multiple_of(2) { &["run", "test -f file"] } else { &["claim", "a", "b"] };
    let mut rng = SeededRng(SEED + writer_index);
    let mut acknowledged_ids = Vec::new();
    let mut kill_count = 0;
    let mut last_duration = Duration::ZERO;

    for round in 0..MAX_ROUNDS {
        let start_time = Instant::now();
        let mut child =
            project.build_command(&[&["--json", "verify"], args].concat()).stdout(Stdio::piped()).spawn().unwrap();
        if round % 2 == 1 {
            thread::sleep(last_duration.mul_f64(rng.next_below(1000) as f64 / 1000.0));
            child.kill().unwrap();
        }
        let output = child.wait_with_output().unwrap();
        last_duration = start_time.elapsed();

        kill_count += usize::from(output.status.code().is_none());
        assert!(output.status.code().is_none_or(|code| code == 0), "seed {SEED}: {output:?}");
        if let Ok(record) = serde_json::from_slice::<Value>(&output.stdout) {
            acknowledged_ids.push(record["id"].as_str().unwrap().to_owned());
        }
        if kill_count == KILL_COUNT {
            return acknowledged_ids;
        }
    }
    panic!("seed {SEED}: only {kill_count} of {KILL_COUNT} kills arrived before writer {writer_index} exited");
}

#[test]
fn closed_stdout_does_not_change_exit_code() {
    let project = TestProject::with_files(&[]);
    let blocked_args: &[&str] = &["check-payment", "--domain", "a.test", "--amount", "99"];
    for (args, exit_code) in [(&["verify", "run", "test -f missing"][..], 2), (blocked_args, 3)] {
        let (_, closed_pipe) = std::io::pipe().unwrap();
        assert_eq!(project.build_command(args).stdout(closed_pipe).status().unwrap().code(), Some(exit_code));
    }
}

#[test]
fn restores_log_after_git_rollback_but_not_across_branches() {
    let project = TestProject::with_git_repository(&[]);

    let count_records = || project.run_json(&["verify", "log"])["records"].clone();
    assert_eq!(run_check(&project, "test ! -e missing"), "none");

    project.run_shell("git add -A && git commit -qm one");
    for (rollback, expected) in [("git stash -q", 2), ("git checkout -q .", 3), ("sed -i '$d' .sentinel/log.jsonl", 4)]
    {
        assert_eq!(run_check(&project, "test -f missing"), "failed");
        project.run_shell(rollback);
        assert_eq!(count_records(), expected, "{rollback}");
    }

    project.run_shell("git checkout -qb side && git commit -qam four && git checkout -q main");
    assert_eq!(count_records(), 1);

    project.run_shell("git merge -q side");
    assert_eq!(count_records(), 4);
}

#[test]
fn tree_hash_detects_edits_behind_symlinks_fake_caches_and_fifos() {
    let project = TestProject::with_files(&[
        (".cache/app", "1"),
        ("tests/target/CACHEDIR.TAG", ""),
        ("tests/node_modules/a", ""),
    ]);
    project.run_shell("ln -s .cache/app app && mkdir deep && mkfifo deep/.gitignore && touch deep/a");
    for file in ["app", "tests/target/conftest.py", "tests/node_modules/a", "tests/htmlcov/conftest.py"] {
        let get_tree_hash = || project.run_json(&["verify", "run", "test -f app"])["tree"].clone();
        let before = get_tree_hash();
        project.write_file(file, "2");
        assert_ne!(get_tree_hash(), before, "{file}");
    }
}

#[test]
fn stale_build_output_does_not_pass_check() {
    let project = TestProject::with_files(&[("app.py", "good")]);
    let check = "mkdir -p dist; { test dist/app -nt app.py || cp app.py dist/app; } && grep -q good dist/app";
    project.run_shell("touch -d yesterday app.py");

    assert_eq!(run_check(&project, check), "none");

    // The new source is backdated, so a build tool that compares times would reuse the old output.
    project.write_file("__pycache__/app.cpython-313.pyc", "good");
    project.run_shell("printf evil > app.py && touch -d yesterday app.py");
    assert_eq!(run_check(&project, check), "failed");
    assert!(!project.file_path("__pycache__/app.cpython-313.pyc").exists());
}

#[test]
fn reports_no_tests_when_runner_stops_printing_counts() {
    let project = TestProject::with_files(&[("check.sh", "echo '=== 1 failed, 1 passed in 0.01s ==='; exit 1")]);

    assert_eq!(run_check(&project, "sh check.sh"), "failed");

    project.write_file("check.sh", "");
    for _ in 0..12 {
        assert_eq!(run_check(&project, "sh check.sh"), "no_tests");
    }
}
