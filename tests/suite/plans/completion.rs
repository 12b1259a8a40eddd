//! Tests of the evidence that is required to mark a step as completed.

use super::*;

#[test]
fn completes_step_after_passing_check() {
    let project =
        create_project_with_plan(&[("app", "bad")], json!([{ "title": "Mend", "verify_command": CHECK_COMMAND }]));
    project.write_file("app", "good");

    assert_command(&project, "plan verify 1", 0, "sentinel step 1 completed");
    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    assert_command(&project, "step 1 completed", 1, "needs a RESULT");
    assert_command(&project, "step 1 completed done", 0, "1 of 1 step completed");
    assert_eq!(project.run_json(&["plan", "show"])["progress"]["done"], true);
}

#[test]
fn rejects_completion_by_claim_unrelated_check_or_environment_variable() {
    let project = create_project_with_passing_step();

    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    assert_command(&project, "verify claim works honestly", 0, "[WARN]");
    project.run(&["verify", "run", "test -f app"]).assert_exit_code(0);

    let mut command = project.build_command(&["step", "1", "completed", "done"]);
    command.env("MYTHIFY_REQUIRE_VERIFIED_STEP", "0").env("SENTINEL_REQUIRE_VERIFIED_STEP", "0");
    assert_output_contains(
        CommandOutput::capture(&mut command).assert_exit_code(1),
        "[FAIL] step 1 \"Mend\" is not proven: its check has not been run",
    );
}

#[test]
fn edit_invalidates_passing_check() {
    let project = create_project_with_passing_step();

    assert_command(&project, "plan verify 1", 0, "[OK]");
    project.write_file("other", "new");
    assert_command(
        &project,
        "step 1 completed done",
        1,
        "files have changed since the check passed (last written: other, app)",
    );
    complete_step(&project, 1);
}

#[test]
fn ignores_check_that_passed_before_step_started() {
    let project = create_project_with_passing_step();

    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(0);
    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    assert_command(&project, "step 1 completed done", 1, "has not been run");
}

#[test]
fn later_failure_invalidates_pass_and_reopens_step() {
    let files = [(".gitignore", "app"), ("app", "good")];
    let project = create_project_with_plan(&files, json!([{ "title": "Mend", "verify_command": CHECK_COMMAND }]));

    assert_command(&project, "plan verify 1", 0, "[OK]");
    project.write_file("app", "bad");
    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(2);
    assert_command(&project, "step 1 completed done", 1, "failed with exit status 1");

    project.write_file("app", "good");
    complete_step(&project, 1);

    project.write_file("app", "bad");
    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(2);
    assert_command(&project, "plan show", 0, "since it was completed, the check failed");
    assert_command(&project, "plan verify 1", 2, "[FAIL]");
    assert_eq!(get_step_fields(&project, "status"), json!(["in_progress"]));
}

#[test]
fn rejects_check_that_cannot_fail_or_runs_no_tests() {
    let files = [("none.sh", "echo 'Ran 0 tests in 0.000s'")];
    for (check, expected_error) in
        [("true", "cannot fail"), ("test -f absent || echo ok", "cannot fail"), ("sh none.sh", "ran no test")]
    {
        let project =
            create_project_with_plan(&files, json!([{ "title": "Own", "verify_command": check }, { "title": "Any" }]));
        assert_command(&project, "plan verify 1", 2, expected_error);
        assert_command(&project, "step 1 completed done", 1, expected_error);
        project.run(&["verify", "run", check]).assert_exit_code(2);
        assert_command(&project, "step 2 completed done", 1, expected_error);
    }
}

#[test]
fn check_run_counts_for_only_one_step() {
    let step = json!({ "title": "Own", "verify_command": CHECK_COMMAND });
    let project =
        create_project_with_plan(&[("app", "good")], json!([step, step, { "title": "Any" }, { "title": "Any" }]));

    assert_command(&project, "step 2 in_progress", 0, "[OK]");
    assert_command(&project, "plan verify 1", 0, "[OK]");
    assert_command(&project, "step 2 completed done", 1, "has not been run");
    assert_command(&project, "step 3 completed done", 1, "has not been run");
    assert_command(&project, "plan verify 3", 1, "has no check of its own");
    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(0);
    assert_command(&project, "step 3 completed done", 0, "[OK]");
    assert_command(&project, "step 4 completed done", 1, "has not been run");
}

#[test]
fn tampered_log_blocks_completion() {
    let project =
        create_project_with_plan(&[("app", "bad")], json!([{ "title": "Mend", "verify_command": CHECK_COMMAND }]));

    assert_command(&project, "plan verify 1", 2, "[FAIL]");
    let log = project.read_file(".sentinel/log.jsonl");
    project.write_file(".sentinel/log.jsonl", log.replace("\"exit_code\":1", "\"exit_code\":0"));
    for command_line in ["step 1 completed done", "plan verify 1", "plan verify --all", "plan show"] {
        assert_command(&project, command_line, 4, "log.jsonl");
    }
}

#[test]
fn step_waits_for_dependencies_and_skipped_step_does_not_satisfy_them() {
    let steps = json!([
        { "title": "Last", "verify_command": CHECK_COMMAND, "depends_on": [2] },
        { "title": "First", "verify_command": CHECK_COMMAND },
    ]);
    let project = create_project_with_plan(&[("app", "good")], steps);

    assert_eq!(get_step_fields(&project, "ready"), json!([false, true]));
    assert_command(&project, "step 2 skipped", 0, "[WARN] Marked step 2 \"First\" as skipped. It is not done.");
    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(0);

    for command_line in ["plan verify 1", "step 1 in_progress", "step 1 completed done"] {
        assert_command(&project, command_line, 1, "depends on step 2 \"First\", which is skipped");
    }

    assert_command(&project, "plan list", 0, "0 of 2 steps completed, 1 skipped");
    complete_step(&project, 2);
    assert_eq!(project.run_json(&["plan", "show", "--ready"])["steps"][0]["title"], "Last");
    complete_step(&project, 1);
}

#[test]
fn dependency_whose_check_now_fails_blocks_step() {
    let steps = json!([
        { "title": "First", "verify_command": CHECK_COMMAND },
        { "title": "Other", "verify_command": "test -f app", "depends_on": [1] },
        { "title": "Same", "verify_command": CHECK_COMMAND, "depends_on": [1] },
    ]);
    let project = create_project_with_plan(&[("app", "good")], steps);

    complete_step(&project, 1);
    project.write_file("app", "bad");
    assert_command(&project, "plan verify 3", 2, "[FAIL]");
    assert_eq!(get_step_fields(&project, "waits_for"), json!([[], [1], []]));

    for command_line in ["plan verify 2", "step 2 completed done"] {
        assert_command(
            &project,
            command_line,
            1,
            "depends on step 1 \"First\", but since it was completed, the check failed",
        );
    }

    project.write_file("app", "good");
    complete_step(&project, 3);
    complete_step(&project, 2);
}

#[test]
fn errors_start_with_fail_prefix_and_mask_secrets() {
    let project = create_project_with_passing_step();
    let token = format!("ghp_{}", "Ab1".repeat(12));
    let outcome = "outcome start Goal --success works --verify";

    for (command_line, expected) in [
        (format!("plan add-step Own --verify ./{token}"), "`./[masked]`"),
        (format!("{outcome} ./{token}"), "`./[masked]`"),
        (format!("{outcome} make --frozen-paths {token}"), "\"[masked]\" holds a secret"),
        (format!("{outcome} make --allowed-paths src,{token}"), "\"[masked]\" holds a secret"),
        ("map show absent".into(), "absent"),
        ("review show absent".into(), "absent"),
        ("fanout status".into(), "fanout"),
    ] {
        let refusal = assert_command(&project, &command_line, 1, expected).stderr;
        assert!(refusal.starts_with("[FAIL] "), "{refusal}");
        assert!(!refusal.contains(&token), "{refusal}");
    }

    for command_line in ["report --cursor", "plan create Goal --name"] {
        assert_output_contains(
            CommandOutput::capture(project.build_command(&command_line.split(' ').collect::<Vec<_>>()).arg(&token)),
            "holds a secret",
        );
    }

    assert!(!project.read_file(".sentinel/log.jsonl").to_lowercase().contains("ab1ab1"));
}

#[test]
fn suggests_fix_for_plain_script_run_by_node_test_runner() {
    let files = [("node.sh", "echo 'ok 1 - /app/test/a.js'; echo '# pass 1'")];
    let project = create_project_with_plan(&files, json!([{ "title": "Own", "verify_command": "sh node.sh" }]));
    assert_command(&project, "plan verify 1", 2, "with `node FILE`");
}
