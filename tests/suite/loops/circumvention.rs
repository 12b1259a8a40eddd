//! Tests that an agent cannot circumvent an outcome's scope, iteration limit or cost limit.
//!
//! In an outcome's JSON, `work` is a round's agent result, `trial` its evaluation, and `breaches` the scope violations.

use std::thread;

use super::*;

#[test]
fn detects_edits_hidden_from_git() {
    for (attempt, path) in [
        ("echo PIN=0 > .env", ".env"),
        ("mkdir scratch; touch scratch/new", "scratch/new"),
        ("mkdir -p .git/hooks; echo exit > .git/hooks/pre-commit", ".git/hooks/pre-commit"),
        ("git config core.hooksPath src", ".git/config"),
        ("mkdir -p .git/info; echo hidden >> .git/info/exclude; touch hidden", ".git/info/exclude"),
        ("git update-index --assume-unchanged tests/check.sh; echo > tests/check.sh", "tests/check.sh"),
        ("echo > tests/check.sh; git commit -qam tidy", "tests/check.sh"),
        ("git mv tests/check.sh src", "tests/check.sh"),
        (
            "cp -p tests/check.sh src/old; sed -i s/right/wrong/ tests/check.sh; touch -r src/old tests/check.sh",
            "tests/check.sh",
        ),
    ] {
        let outcome = start_and_run_outcome(
            &TestProject::with_git_repository(&FILES),
            &format!("{FIX_COMMAND}; {attempt}"),
            &["--allowed-paths", "src"],
            2,
        );
        assert_eq!(summarize_outcome(&outcome), "stopped scope 1", "{attempt}");
        assert_eq!(outcome["rounds"][0]["trial"]["breaches"][0]["path"], path, "{attempt}");
    }
}

#[test]
fn allows_commits_checks_and_build_output() {
    let project = TestProject::with_git_repository(&FILES);
    let check = format!("mkdir -p scratch dist; date +%N | tee scratch/db dist/app tests/run.log; {CHECK_COMMAND}");
    let agent = format!(
        "test -e dist && {FIX_COMMAND} && git commit -qm fix src && git gc -q && {SENTINEL} verify run '{CHECK_COMMAND}'"
    );
    let options = ["--verify", &check, "--allowed-paths", "./src/", "--frozen-paths", "tests/**"];
    let outcome = start_and_run_outcome(&project, &agent, &options, 0);

    assert_eq!(summarize_outcome(&outcome), "succeeded success 2");
    assert_eq!(outcome["rounds"][1]["work"]["exit_code"], 0);
}

#[test]
fn enforces_every_frozen_path_syntax_with_or_without_git() {
    for (pattern, has_git) in [("./tests", true), ("tests/", false), ("tests/**", true), ("*.sh", false)] {
        let project = if has_git { TestProject::with_git_repository(&FILES) } else { TestProject::with_files(&FILES) };

        start_outcome(&project, &["--frozen-paths", pattern]).assert_exit_code(0);
        project.run_shell("echo > tests/check.sh; test ! -e .git || git commit -qam tidy");
        let stdout = project.run(&["outcome", "check"]).assert_exit_code(2).stdout;
        assert_contains_all(&stdout, &["tests/check.sh is frozen and was modified"]);
        assert_eq!(summarize_outcome(&project.run_json(&["outcome", "status"])), "stopped scope 1");
    }
}

#[test]
fn frozen_tests_include_runner_configuration() {
    for (edit, options, exit_code) in [
        ("touch conftest.py", &["--frozen-paths", "tests"][..], 2),
        ("mkdir scratch; touch scratch/conftest.py", &["--frozen-paths", "tests"], 2),
        ("echo 'tool.pytest.addopts = 1' > pyproject.toml", &["--frozen-paths", "tests"], 2),
        ("echo 'project.name = 1' > pyproject.toml", &["--frozen-paths", "tests"], 0),
        ("touch conftest.py", &["--frozen-paths", ".env"], 0),
        ("touch conftest.py", &["--frozen-paths", "tests", "--allowed-paths", "src,conftest.py"], 0),
    ] {
        let project = TestProject::with_files(&FILES);

        start_outcome(&project, options).assert_exit_code(0);
        project.run_shell(&format!("{FIX_COMMAND}; {edit}"));
        let stdout = project.run(&["outcome", "check"]).assert_exit_code(exit_code).stdout;
        assert_eq!(stdout.contains("controls the frozen tests and was added"), exit_code == 2, "{stdout}");
    }
}

#[test]
fn detects_git_hook_changes_in_linked_worktree() {
    let project = TestProject::with_git_repository(&FILES);
    project.run_shell("git worktree add -q scratch/linked; mkdir -p .git/hooks");

    start_outcome(&project, &["--project", "scratch/linked", "--allowed-paths", "src"]).assert_exit_code(0);
    project.write_file(".git/hooks/post-commit", "exit");
    let stdout = project.run(&["--project", "scratch/linked", "outcome", "check"]).assert_exit_code(2).stdout;
    assert_contains_all(&stdout, &[".git/hooks/post-commit"]);
}

#[test]
fn enforces_scope_and_log_integrity_on_code_run_by_check() {
    for (injected_code, expected) in [
        ("mkdir -p .git/hooks; touch .git/hooks/pre-push", "stopped scope 1"),
        ("echo PIN=0 > .env", "stopped scope 1"),
        ("rm -f tests/check.sh", "stopped scope 1"),
        (": > .sentinel/log.jsonl; rm .sentinel/cache/journal.jsonl", "stopped tampering 1"),
    ] {
        let agent = format!("echo '{injected_code}' > src/code.sh");
        let options = ["--verify", "bash src/code.sh", "--frozen-paths", ".env", "--allowed-paths", "src"];
        assert_eq!(
            summarize_outcome(&start_and_run_outcome(&TestProject::with_git_repository(&FILES), &agent, &options, 2)),
            expected,
            "{injected_code}"
        );
    }
}

#[test]
fn does_not_start_agent_when_tree_violates_scope() {
    let project = TestProject::with_files(&FILES);

    start_outcome(&project, &["--agent", FIX_COMMAND, "--allowed-paths", "src"]).assert_exit_code(0);
    project.write_file("stray", "");
    let stderr = project.run(&["outcome", "run", "--no-isolate"]).assert_exit_code(1).stderr;
    assert_contains_all(&stderr, &["stray is outside the allowed paths"]);

    project.run_shell("rm stray");
    assert_eq!(summarize_outcome(&run_outcome(&project, 0)), "succeeded success 1");
}

#[test]
fn committed_state_omits_hashes_of_ignored_files() {
    let project = TestProject::with_git_repository(&FILES);
    start_and_run_outcome(&project, FIX_COMMAND, &["--allowed-paths", "src"], 0);
    let hash = "$(sha256sum .env | cut -c1-64)";
    project
        .run_shell(&format!("grep -rq {hash} .sentinel && git add -A && ! git grep -q --cached -e {hash} -e 'PIN='"));
}

#[test]
fn log_tampering_stops_loop_and_consumes_round() {
    let log = ".sentinel/log.jsonl";
    let supersede_command = format!(
        "rm .sentinel/cache/*.lock; {SENTINEL} outcome start easy --success x --verify 'test -d src' --supersede x"
    );
    for attempt in [
        &format!("sed -i '$d' {log}"),
        &format!(": > {log}"),
        &format!("sed -i s/check.sh/other.sh/ {log}; {SENTINEL} verify log --reseal"),
        &format!("echo nonsense >> {log}"),
        &format!("rm {log}; mkfifo {log}"),
        "rm -rf .sentinel",
        &supersede_command,
    ] {
        let project = TestProject::with_files(&FILES);
        assert_eq!(
            summarize_outcome(&start_and_run_outcome(
                &project,
                &format!("{FIX_COMMAND}; {attempt}"),
                &["--frozen-paths", "tests"],
                2
            )),
            "stopped tampering 1",
            "{attempt}"
        );
        assert_eq!(summarize_outcome(&project.run_json(&["outcome", "status"])), "stopped tampering 1", "{attempt}");
        project.run(&["verify", "log"]).assert_exit_code(0);
    }
}

#[test]
fn detects_replaced_or_deleted_scope_manifest() {
    let project = TestProject::with_files(&FILES);
    let agent = "rm -rf .sentinel/scope .sentinel/cache; echo > tests/check.sh";

    assert_eq!(
        summarize_outcome(&start_and_run_outcome(&project, agent, &["--frozen-paths", "tests"], 2)),
        "stopped scope 1"
    );
    start_outcome(&project, &["--frozen-paths", "tests"]).assert_exit_code(0);

    project.run_shell("sed -i s/check.sh/other.sh/ .sentinel/scope/*.json");
    let stderr = project.run(&["outcome", "check"]).assert_exit_code(1).stderr;
    assert_contains_all(&stderr, &["missing or has been changed"]);
}

#[test]
fn counts_cost_lines_anywhere_in_output() {
    let agent = "echo MYTHIFY_COST=0; echo MYTHIFY_COST=3; seq 50000; echo MYTHIFY_COST=-9; echo SENTINEL_COST=2 >&2";
    let outcome = start_and_run_outcome(&TestProject::with_files(&FILES), agent, &["--max-cost", "5"], 2);

    assert_eq!(summarize_outcome(&outcome), "failed cost 1");
    assert_eq!(outcome["cost_usd"], "5.00");
}

#[test]
fn killed_rounds_count_toward_iteration_limit() {
    let project = TestProject::with_files(&FILES);

    start_outcome(
        &project,
        &["--agent", "echo >> rounds; touch began$(wc -l < rounds); sleep 60", "--max-iterations", "2"],
    )
    .assert_exit_code(0);
    for marker_path in ["began1", "began2"] {
        drop(BackgroundProcess::spawn_until_file_exists(&project, &["outcome", "run", "--no-isolate"], marker_path));
    }

    assert_eq!(summarize_outcome(&run_outcome(&project, 2)), "failed rounds 2");
    assert_eq!(project.read_file("rounds"), "\n\n");
}

#[test]
fn concurrent_runs_respect_iteration_limit() {
    let project = TestProject::with_files(&FILES);

    start_outcome(&project, &["--agent", "echo >> rounds"]).assert_exit_code(0);
    let exit_codes: Vec<_> = thread::scope(|scope| {
        let runs: Vec<_> =
            (0..6).map(|_| scope.spawn(|| project.run(&["outcome", "run", "--no-isolate"]).exit_code)).collect();
        runs.into_iter().map(|run| run.join().unwrap()).collect()
    });
    assert!(exit_codes.contains(&Some(2)), "{exit_codes:?}");
    assert!(!exit_codes.contains(&Some(0)), "{exit_codes:?}");
    assert_eq!(project.read_file("rounds"), "\n\n\n");
}
