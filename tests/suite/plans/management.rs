//! Tests of creating, switching, archiving and merging plans.
//!
//! A step's `vertical_slice` describes its result and checks. The `design-heavy` archetype (plan type) requires one for
//! each build step.

use super::*;

#[test]
fn rejects_invalid_steps_with_their_location() {
    let project = TestProject::with_files(&[]);

    for (steps, expected_error) in [
        (
            r#"[{"title":"a"},{"title":"b","verify":"make"}]"#,
            "[1].verify, line 1, column 36: unknown key `verify`; did you mean `verify_command`?",
        ),
        (r#"[{"title":"a","phase":"biuld"}]"#, "did you mean `build`?"),
        (r#"[{"title":"a"}"#, "--steps: "),
        (r#"[{"title":" "}]"#, "step 1: the title is empty"),
        (r#"[{"title":"a","depends_on":[0]}]"#, "step 1: it depends on step 0"),
        (r#"[{"title":"a"},{"title":"b","depends_on":[3]},{"title":"c","depends_on":[1,2]}]"#, "cycle: 2 -> 3 -> 2"),
        (r#"[{"title":"a","verify_command":"DB_PASSWORD=hunter2 make"}]"#, "read it from a variable"),
        (r#"[{"title":"a","fail_first":true}]"#, "needs a check of its own"),
        (r#"[{"title":"a","phase":"build"}]"#, "needs a vertical_slice"),
        (r#"[{"title":"a","vertical_slice":{"result":"r"}}]"#, "needs one of automated_checks"),
    ] {
        assert_output_contains(
            project
                .run(&["plan", "create", "Ship", "--archetype", "design-heavy", "--steps", steps])
                .assert_exit_code(1),
            expected_error,
        );
    }

    assert_command(&project, "plan create Ship --design absent", 1, "there is no design named");
    assert_eq!(project.run_json(&["plan", "list"]), json!([]));
}

#[test]
fn stores_vertical_slices_and_parent_records_but_masks_secrets() {
    let project = create_project_with_passing_step();

    project
        .run(&["plan", "create", "Use DB_PASSWORD=hunter2", "--archetype", "design-heavy", "--parent", "plan:ship"])
        .assert_exit_code(0);
    let slice = r#"{"result":"One row","manual_checks":["Open it with DB_PASSWORD=hunter2"]}"#;
    let add_step_args =
        ["plan", "add-step", "Rows\x1b[2J", "--phase", "build", "--vertical-slice", slice, "--verify", "true"];
    assert_output_contains(project.run(&add_step_args).assert_exit_code(0), "[WARN] The check of step 1");

    let output = assert_command(&project, "plan show", 0, "Made from plan:ship").stdout;
    assert!(output.contains("Slice: One row"), "{output}");
    assert!(!output.contains('\x1b'), "{output}");
    assert!(!project.read_file(".sentinel/log.jsonl").contains("hunter2"));
}

#[test]
fn newest_plan_is_active_until_switched() {
    let project = create_project_with_passing_step();

    assert_command(&project, "plan create Ship", 0, "ship-2");
    assert_command(&project, "plan create Other --name ship", 1, "already a plan named ship");
    assert_command(&project, "plan verify 1", 1, "plan ship-2 has no step 1");
    assert_command(&project, "plan verify 1 --plan ship", 0, "\"RESULT\" --plan ship");
    assert_command(&project, "plan archive ship", 1, "is in progress");
    assert_command(&project, "plan archive", 0, "[WARN] Archived ship-2");
    assert_command(&project, "plan show", 1, "no plan is active");
    assert_command(&project, "plan add-step More --plan ship-2", 1, "is archived");
    assert_command(&project, "plan switch shp", 1, "did you mean ship?");
    assert_command(&project, "plan switch ship", 0, "Next is step 1");
    assert_command(&project, "step 1 completed done", 0, "[OK]");
}

#[test]
fn concurrent_writers_lose_no_step() {
    let project = create_project_with_plan(&[], json!([]));
    std::thread::scope(|scope| {
        for index in 0..16 {
            let project = &project;
            scope.spawn(move || assert_command(project, &format!("plan add-step n{index}"), 0, "[OK]"));
        }
    });
    assert_eq!(get_step_fields(&project, "id"), json!((1..=16).collect::<Vec<_>>()));
}

#[test]
fn git_merge_keeps_completion_with_its_step() {
    let project = TestProject::with_git_repository(&[("app", "good")]);

    assert_command(&project, "plan create Ship", 0, "[OK]");
    project.run_shell("git add -A && git commit -qm plan && git switch -qc side");
    project.run(&["plan", "add-step", "Done", "--verify", CHECK_COMMAND]).assert_exit_code(0);
    complete_step(&project, 1);

    project.run_shell("git add -A && git commit -qm side && git switch -q main");
    assert_command(&project, "plan add-step Open", 0, "step 1");

    project.run_shell("git add -A && git commit -qm main && git merge -q --no-edit side");
    assert_eq!(get_step_fields(&project, "title"), json!(["Open", "Done"]));
    assert_eq!(get_step_fields(&project, "status"), json!(["pending", "completed"]));
}
