//! Tests of `sentinel plan verify --all`.

use super::*;

#[test]
fn verifies_fresh_clone_by_running_each_distinct_check_once() {
    let origin = TestProject::with_git_repository(&[("app", "good")]);
    let step = json!({ "title": "Own", "verify_command": format!("echo ran >> runs.log; {CHECK_COMMAND}") });

    origin
        .run(&["plan", "create", "Ship", "--steps", &json!([step, step, { "title": "Any" }]).to_string()])
        .assert_exit_code(0);
    complete_step(&origin, 1);
    complete_step(&origin, 2);
    origin.run(&["verify", "run", "test -s app"]).assert_exit_code(0);
    assert_command(&origin, "step 3 completed done", 0, "[OK]");

    origin.run_shell("rm runs.log && git add -A && git commit -qm done");

    let clone = TestProject::with_files(&[]);
    clone.run_shell(&format!("git clone -q {} .", origin.root().display()));
    assert_command(&clone, "plan verify --all", 0, "[OK] ship: 3 of 3 steps proven, by 2 checks.");
    assert_eq!(clone.read_file("runs.log"), "ran\n");

    clone.write_file("app", "bad");
    assert_command(&clone, "plan verify --all", 2, "[FAIL] ship: 1 of 3 steps proven");
}

#[test]
fn fails_for_pending_skipped_or_unchecked_step() {
    let step = json!({ "title": "Own", "verify_command": CHECK_COMMAND });
    let project = create_project_with_plan(&[("app", "good")], json!([step, step, { "title": "Any" }]));

    assert_command(&project, "step 2 skipped", 0, "[WARN]");
    let mut output = assert_command(&project, "plan verify --all", 2, "0 of 3");
    for expected in ["still pending", "marked as skipped", "has no check"] {
        output = assert_output_contains(output, expected);
    }

    assert_command(&create_project_with_plan(&[], json!([])), "plan verify --all", 2, "0 of 0");
}

#[test]
fn check_that_modifies_sources_invalidates_earlier_checks() {
    let steps =
        json!([{ "title": "A", "verify_command": CHECK_COMMAND }, { "title": "B", "verify_command": "cp b app" }]);
    let project = create_project_with_plan(&[("app", "good"), ("b", "bad")], steps);

    complete_step(&project, 1);
    assert_command(&project, "plan verify --all", 2, "step 1 \"A\": files have changed");
}

#[test]
fn junit_report_files_do_not_invalidate_other_checks() {
    let build_step =
        |report| json!({ "title": "Own", "verify_command": format!("echo $$ > {report}; {CHECK_COMMAND}") });
    let project =
        create_project_with_plan(&[("app", "good")], json!([build_step("junit.xml"), build_step("junit2.xml")]));

    complete_step(&project, 1);
    complete_step(&project, 2);
    assert_command(&project, "plan verify --all", 0, "2 of 2");
    assert_command(&project, "status", 0, "The plan is done and proven");

    project.write_file("app", "good too");
    assert_eq!(project.run_json(&["status"])["counts"]["proven"], 0);
}
