//! Tests of `sentinel plan import`, which reads the task files of other tools, such as godplans and godaudits.

use super::*;

const PLAN: &str = "\u{feff}---\nname: Notes app\nprogress:\n  tasks_done: 0\n---\n# Keep notes\n\n\
- [x] GP-1 Folder\n  - Verify: `test -d notes`\n- [x] GP-2 Index\n  - Depends on: GP-1\n  - Verify: `test -f notes/index`\n";
const AUDIT: &str =
    "#### F-SEC-1 Debug is on [High | Certain | S]\n- Status: open\n\n- [ ] GA-1 Turn it off\n  - Fixes: F-SEC-1\n";

#[test]
fn checked_task_stays_pending_until_its_check_passes() {
    let project = TestProject::with_files(&[(".godplans/PLAN.mdx", PLAN), ("notes/a", "")]);

    assert_output_contains(assert_command(&project, "plan import", 0, "as plan notes-app"), "[WARN] tasks_done says");
    assert_eq!(get_step_fields(&project, "status"), json!(["pending", "pending"]));
    assert_command(&project, "step 1 completed ticked", 1, "has not been run");
    assert_command(&project, "plan verify 2", 1, "depends on step 1");
    assert_command(&project, "plan verify --all", 2, "1 of 2 steps proven");
    assert_eq!(get_step_fields(&project, "status"), json!(["completed", "pending"]));
    assert_eq!(project.read_file(".godplans/PLAN.mdx"), PLAN);
}

#[test]
fn discovers_task_files_and_rejects_ambiguous_or_repeated_import() {
    let project = TestProject::with_files(&[]);

    assert_command(&project, "plan import", 1, "found no task file");
    project.write_file(
        "specs/001-notes/tasks.md",
        "# Tasks: Notes\n- [ ] T001 [P] [US1] Model\n- [ ] T002 View (depends on T001)\n",
    );
    assert_command(&project, "plan import", 0, "Imported 2 tasks as plan tasks-notes");
    assert_eq!(get_step_fields(&project, "waits_for"), json!([[], [1]]));

    project.write_file(".godplans/PLAN.md", PLAN);
    project.write_file(".godaudits/AUDIT.mdx", AUDIT);
    assert_command(&project, "plan import", 1, "choose one");
    assert_command(&project, "plan import --source godaudits", 0, "Imported 1 task");
    assert_command(&project, "plan show", 0, "F-SEC-1 Debug is on");
    assert_command(&project, "plan import ./.godaudits/AUDIT.mdx", 1, "give --name");
    assert_command(&project, "plan import .godaudits/AUDIT.mdx --name again", 0, "plan again");
}

#[test]
fn invalid_task_file_creates_no_plan() {
    let project =
        TestProject::with_files(&[("empty.md", "# Nothing\n"), ("lost.md", &PLAN.replace("on: GP-1", "on: GP-7"))]);
    project.write_file("binary.md", b"- [ ] T1 \xff");

    for (file, expected_error) in [
        ("empty", "has no task"),
        ("lost", "lost.md:11: GP-2 depends on"),
        ("binary", "UTF-8"),
        ("absent", "cannot read"),
    ] {
        assert_command(&project, &format!("plan import {file}.md"), 1, expected_error);
    }

    assert!(!project.file_path(".sentinel").exists());
}
