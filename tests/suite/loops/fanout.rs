//! Tests of `sentinel fanout`, which runs agents in parallel worktrees and merges their changes.

use serde_json::json;

use super::*;

const WORKTREES_DIRECTORY: &str = ".sentinel/worktrees/job";

#[track_caller]
fn run_fanout(project: &TestProject, agents: &[&str], options: &[&str]) -> CommandOutput {
    let agents: Vec<_> = agents.iter().flat_map(|agent| ["--agent", agent]).collect();
    project.run(&[&["fanout", "run", "Do the job", "--name", "job", "--no-isolate"], &agents[..], options].concat())
}

/// Returns the `HEAD` commit, the uncommitted changes and the list of worktrees.
fn describe_checkout(project: &TestProject) -> String {
    project
        .run_shell("git rev-parse HEAD; git status --porcelain -uno; git worktree list --porcelain | grep ^worktree")
        .stdout
}

#[test]
fn runs_agents_concurrently_and_verifies_merged_tree() {
    let project = TestProject::with_git_repository(&FILES);
    // Each agent waits for the other, so the fanout finishes only if they run concurrently.
    let format_barrier = |own_marker, peer_marker| {
        format!("touch ../{own_marker}; until test -e ../{peer_marker}; do sleep 0.02; done; rm ../{peer_marker}")
    };
    let tasks = json!([
        { "name": "Fixer", "agent": format!("{}; {FIX_COMMAND}; {SENTINEL} verify run '{CHECK_COMMAND}'", format_barrier("a", "b")), "budget": 2 },
        { "agent": format!("{}; cat > notes; git add notes; git commit -qm notes", format_barrier("b", "a")), "goal": "Take notes" },
    ]);
    project.write_file("scratch/tasks.json", format!("\u{feff}{tasks:#}\r\n"));

    let stdout =
        run_fanout(&project, &[], &["--tasks", "scratch/tasks.json", "--budget", "0.5", "--verify", CHECK_COMMAND])
            .assert_exit_code(0)
            .stdout;
    assert_contains_all(&stdout, &["not confined", "[OK] fixer changed 1 file", "2 tasks is unverified until"]);
    assert_eq!(project.read_file("src/answer"), "wrong\n");
    assert_eq!(project.run_json(&["status"])["counts"]["checks"], 0);
    let stdout = project.run(&["fanout", "results"]).assert_exit_code(0).stdout;
    assert_contains_all(&stdout, &["  - src/answer", "  - notes", "  | [OK]"]);

    assert_contains_all(&project.run(&["fanout", "merge"]).assert_exit_code(0).stdout, &["[OK] Merged fixer, task-2"]);
    assert_contains_all(&project.read_file("notes"), &["| Do the job", "| Take notes", "at most 0.50 USD"]);
    assert_contains_all(&project.run(&["status"]).assert_exit_code(0).stdout, &["[OK] Proven: the last check"]);
    assert_contains_all(&project.run(&["fanout", "merge"]).assert_exit_code(1).stderr, &["nothing to merge"]);
    project.run(&["fanout", "clean"]).assert_exit_code(0);
    assert_eq!(
        project.run_shell("git branch; git worktree list | wc -l; git ls-files .sentinel").stdout,
        "* main\n1\n"
    );
}

#[test]
fn worktree_memory_changes_do_not_block_merge() {
    let project = TestProject::with_git_repository(&FILES);

    project.run(&["memory", "set", "who", "owner"]).assert_exit_code(0);
    let set_memory = format!("{SENTINEL} memory set who agent$$");
    run_fanout(
        &project,
        &[&format!("{set_memory} && {FIX_COMMAND}"), &format!("{set_memory} && touch more")],
        &["--verify", CHECK_COMMAND],
    )
    .assert_exit_code(0);
    project.run(&["fanout", "merge"]).assert_exit_code(0);
    assert!(project.file_path("more").exists());
    assert_eq!(project.run_json(&["memory", "get"])[0]["value"], "owner");
}

#[test]
fn commits_only_tracked_cache_files() {
    let project = TestProject::with_git_repository(&[FILES[0], FILES[1], (".cache/kept", "old")]);
    let write_caches = "mkdir -p src/__pycache__; echo $$ | tee src/__pycache__/a.pyc b.pyc .cache/new";
    let agents = [
        &*format!("{write_caches}; {FIX_COMMAND}"),
        &format!("{write_caches}; echo new > .cache/kept; touch src/more"),
    ];

    run_fanout(&project, &agents, &["--verify", CHECK_COMMAND]).assert_exit_code(0);
    project.run_shell(write_caches);
    project.run(&["fanout", "merge"]).assert_exit_code(0);

    let tracked = project.run_shell("git ls-files; cat .cache/kept").stdout;
    assert_eq!(tracked, ".cache/kept\nsrc/answer\nsrc/more\ntests/check.sh\nnew\n");
    project.run(&["fanout", "clean"]).assert_exit_code(0);
    assert!(!project.file_path(WORKTREES_DIRECTORY).exists());
}

#[test]
fn conflict_aborts_merge_until_resolved_in_worktree() {
    let project = TestProject::with_git_repository(&FILES);

    run_fanout(&project, &[FIX_COMMAND, "echo other > src/answer; touch extra"], &["--verify", CHECK_COMMAND])
        .assert_exit_code(0);
    let before = describe_checkout(&project);
    let stdout = project.run(&["fanout", "merge"]).assert_exit_code(2).stdout;
    assert_contains_all(&stdout, &["Nothing was merged: task-2 conflicts in src/answer"]);
    assert_eq!(describe_checkout(&project), before);

    project.run(&["fanout", "merge", "--task", "task-1"]).assert_exit_code(0);
    project.run_shell(&format!("cd {WORKTREES_DIRECTORY}/task-2; ! git merge -q main && {FIX_COMMAND}"));
    project.run(&["fanout", "merge"]).assert_exit_code(0);
    assert!(project.file_path("extra").exists());
}

#[test]
fn rejects_merge_when_combined_changes_fail_check() {
    let project = TestProject::with_git_repository(&FILES);

    run_fanout(&project, &["touch a", "touch b"], &["--verify", "test ! -e a -o ! -e b"]).assert_exit_code(0);
    let before = describe_checkout(&project);
    let stdout = project.run(&["fanout", "merge"]).assert_exit_code(2).stdout;
    assert_contains_all(&stdout, &["on the merged tree, the check failed"]);
    project.run(&["fanout", "merge", "--verify", "test -e a"]).assert_exit_code(2);
    let stderr = project.run(&["fanout", "merge", "--verify", "true"]).assert_exit_code(1).stderr;
    assert_contains_all(&stderr, &["cannot fail"]);
    assert_eq!(describe_checkout(&project), before);
}

#[test]
fn merge_requires_check_clean_checkout_and_changes_in_scope() {
    let project = TestProject::with_git_repository(&FILES);
    let hidden_edit = "git update-index --assume-unchanged tests/check.sh; echo > tests/check.sh";

    run_fanout(&project, &[hidden_edit], &["--frozen-paths", "tests"]).assert_exit_code(0);
    assert_contains_all(&project.run(&["fanout", "merge"]).assert_exit_code(1).stderr, &["without a check"]);
    assert_contains_all(
        &project.run(&["fanout", "merge", "--verify", CHECK_COMMAND, "--task", "x"]).assert_exit_code(1).stderr,
        &["it has task-1"],
    );
    let stdout = project.run(&["fanout", "merge", "--verify", CHECK_COMMAND]).assert_exit_code(2).stdout;
    assert_contains_all(&stdout, &["tests/check.sh is frozen"]);

    project.write_file("src/answer", "mine");
    let stderr = project.run(&["fanout", "merge", "--verify", CHECK_COMMAND]).assert_exit_code(1).stderr;
    assert_contains_all(&stderr, &["src/answer has changes"]);
}

#[test]
fn committed_log_is_not_merged_and_does_not_block_merge() {
    let project = TestProject::with_git_repository(&FILES);

    project.run(&["verify", "claim", "a", "b"]).assert_exit_code(0);
    project.run_shell("git add -A; git commit -qm log");
    run_fanout(
        &project,
        &[&format!("{FIX_COMMAND}; {SENTINEL} verify claim forged word; git commit -qam all")],
        &["--verify", CHECK_COMMAND],
    )
    .assert_exit_code(0);
    project.run(&["fanout", "merge"]).assert_exit_code(0);
    assert_eq!(project.run_json(&["summary"])["claims"], 1);
}

#[test]
fn clean_preserves_unmerged_work() {
    let project = TestProject::with_git_repository(&FILES);
    let agents = [
        "echo 1 > kept; exit 3",
        "git checkout -q --detach; echo 2 > kept; git add kept; git commit -qm away; rm .git",
        "mkdir scratch; echo 3 > scratch/kept",
        "exit 0",
    ];

    assert_contains_all(
        &run_fanout(&project, &agents, &[]).assert_exit_code(2).stdout,
        &["[FAIL] task-1", "exited with 3"],
    );
    project.write_file(&format!("{WORKTREES_DIRECTORY}/task-1/later"), "4\n");
    let stdout = project.run(&["fanout", "clean"]).assert_exit_code(0).stdout;
    assert_contains_all(&stdout, &["branch fanout/job/task-1", "no commit holds scratch/kept"]);

    let print_preserved = format!(
        "git show fanout/job/task-{{1,2}}:kept fanout/job/task-1:later; cat {WORKTREES_DIRECTORY}/*/scratch/kept; ls {WORKTREES_DIRECTORY}"
    );
    assert_eq!(project.run_shell(&print_preserved).stdout, "1\n2\n4\n3\ntask-3\n");
    project.run(&["fanout", "clean", "--discard-ignored"]).assert_exit_code(0);
    assert!(!project.file_path(WORKTREES_DIRECTORY).exists());
    project.run(&["fanout", "merge", "--task", "task-2", "--verify", "grep 2 kept"]).assert_exit_code(0);
}

#[test]
fn merges_work_of_killed_fanout() {
    let project = TestProject::with_git_repository(&FILES);
    let agent = format!("{FIX_COMMAND}; touch began; sleep 60");
    let args = ["fanout", "run", "--name", "job", "--no-isolate", "--agent", &agent, "--verify", CHECK_COMMAND];
    let fanout_process =
        BackgroundProcess::spawn_until_file_exists(&project, &args, &format!("{WORKTREES_DIRECTORY}/task-1/began"));

    assert_contains_all(&project.run(&["fanout", "status"]).assert_exit_code(0).stdout, &["task-1 is running"]);
    assert_contains_all(
        &project.run(&["fanout", "clean"]).assert_exit_code(1).stderr,
        &["is in use by another process"],
    );

    drop(fanout_process);
    assert_contains_all(&project.run(&["fanout", "status"]).assert_exit_code(0).stdout, &["was interrupted"]);
    project.run(&["fanout", "merge"]).assert_exit_code(0);
    assert_eq!(project.read_file("src/answer"), "right\n");
}

#[test]
fn agent_cannot_truncate_log() {
    let project = TestProject::with_git_repository(&FILES);
    let stdout = run_fanout(&project, &[": > ../../../log.jsonl"], &[]).assert_exit_code(2).stdout;
    assert_contains_all(&stdout, &["tampered with"]);
    assert_eq!(project.run_json(&["summary"])["fanouts"]["total"], 1);
}

#[test]
fn invalid_input_starts_no_task() {
    assert_contains_all(
        &run_fanout(&TestProject::with_files(&FILES), &[FIX_COMMAND], &[]).assert_exit_code(1).stderr,
        &["top of a git checkout"],
    );
    let project = TestProject::with_git_repository(&FILES);

    for (tasks, expected_error) in [
        (r#"[{"agent": "a", "budgt": 1}]"#, "did you mean `budget`"),
        (r#"[{"agent": "a", "name": "x"}, {"agent": "b", "name": "X"}]"#, "task 2 is named x"),
        (r#"[{"agent": ""}]"#, "task 1 is empty"),
        ("[]", "from 1 to"),
        ("absent.json", "cannot read absent.json"),
    ] {
        let stderr = run_fanout(&project, &[], &["--tasks", tasks]).assert_exit_code(1).stderr;
        assert_contains_all(&stderr, &[expected_error]);
    }

    assert_eq!(project.run_shell("git branch; cat .sentinel/log.jsonl").stdout, "* main\n");
}
