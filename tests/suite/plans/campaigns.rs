//! Tests of `sentinel campaign`, which works through a list of tasks and verifies each with a check command.

use super::*;

#[test]
fn verifies_each_task_and_passes_lessons_to_next() {
    let project = TestProject::with_files(&[("list", "a b.txt\nc.txt\n"), ("a b.txt", "old"), ("c.txt", "old")]);

    project.run(&["campaign", "start", "Port", "--file", "list", "--verify", "grep -q new {task}"]).assert_exit_code(0);
    assert_command(&project, "campaign next", 0, "Task 1 of 2: a b.txt");
    assert_command(&project, "campaign verify 1", 2, "[FAIL]");
    assert_command(&project, "campaign task 1 completed done --lesson lie", 1, "task 1 \"a b.txt\" is not proven");

    project.write_file("a b.txt", "new");
    assert_command(&project, "campaign verify 1", 0, "sentinel campaign task 1 completed");
    assert_command(&project, "campaign task 1 completed done --lesson first", 0, "Next is task 2");
    assert_command(&project, "campaign learn second", 0, "2 lessons");

    let next_task = project.run_json(&["campaign", "next"]);
    assert_eq!(next_task["task"]["title"], json!("c.txt"));
    assert_eq!(next_task["lessons"], json!(["first", "second"]));

    assert_command(&project, "campaign task 2 skipped", 0, "It is not done");
    assert_command(&project, "campaign next", 2, "1 of 2 tasks completed, 1 skipped");
    assert_command(&project, "campaign verify --all", 2, "1 of 2 tasks proven");
    assert_command(&project, "plan show", 1, "no plan is active");
}

#[test]
fn dependencies_of_added_tasks_are_relative_to_their_list() {
    let project = TestProject::with_files(&[]);

    assert_command(&project, "campaign start Port --task one", 0, "1 task");
    assert_command(
        &project,
        r#"campaign add --tasks [{"title":"two"},{"title":"three","depends_on":[1]}]"#,
        0,
        "Added 2 tasks",
    );
    assert_command(&project, "campaign show", 0, "[waits for 2] three");
    assert_command(&project, "campaign add", 1, "there is no task");
}

#[test]
fn large_campaign_uses_one_record_and_truncates_output() {
    let build_task =
        |id: usize| json!({ "title": format!("Task {id}"), "depends_on": (id + 1..=5000).take(1).collect::<Vec<_>>() });
    let project = TestProject::with_files(&[
        ("app", "good"),
        ("list", &(1..=5000).map(build_task).collect::<Value>().to_string()),
    ]);

    project.run(&["campaign", "start", "Port", "--file", "list", "--verify", CHECK_COMMAND]).assert_exit_code(0);
    assert_eq!(project.read_file(".sentinel/log.jsonl").lines().count(), 1);
    assert_command(&project, "campaign next", 0, "Task 5000 of 5000");

    let output = assert_command(&project, "campaign status", 0, "5000. [in progress]").stdout;
    assert!(output.lines().count() < 100);
    assert!(output.contains("and 4960 more"));
}
