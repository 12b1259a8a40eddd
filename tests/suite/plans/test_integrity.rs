//! Tests of `freeze_tests` and `fail_first`, which detect tests that were modified, deleted or never failed.

use super::*;

/// A fake test runner. Each word in the files `tests/*` and `inline` is a test, which passes if `app` contains it.
const RUNNER_SCRIPT: &str = r#"words=$(cat tests/* inline); echo "Ran $(echo $words | wc -w) tests in 0.1s"
for word in $words; do grep -q $word app || exit 1; done"#;
const FILES: [(&str, &str); 5] =
    [("run.sh", RUNNER_SCRIPT), ("app", "a b c"), ("tests/a", "a\n"), ("tests/b", "b\n"), ("inline", "c\n")];

fn build_step_with_flag(flag: &str) -> Value {
    let mut step = json!({ "title": "Work", "verify_command": "sh run.sh" });
    step[flag] = json!(true);
    step
}

#[test]
fn reports_tests_weakened_before_step_started() {
    let project = create_project_with_plan(&FILES, json!([{ "title": "Work", "verify_command": "sh run.sh" }]));

    project.run(&["verify", "run", "sh run.sh"]).assert_exit_code(0);
    project.run_shell("rm tests/a; echo > tests/b; echo > tests/new");
    let completion_output = complete_step(&project, 1).stdout;
    for output in [
        completion_output,
        assert_command(&project, "plan show", 0, "").stdout,
        assert_command(&project, "plan verify --all", 0, "").stdout,
    ] {
        let changes = ["tests/a was deleted", "tests/b was changed", "fell from 3 to 1"];
        assert!(changes.iter().all(|change| output.contains(change)), "{output}");
        assert!(!output.contains("tests/new"), "{output}");
    }
}

#[test]
fn tests_stay_frozen_across_status_changes_and_other_steps() {
    let project = create_project_with_plan(&FILES, json!([build_step_with_flag("freeze_tests")]));
    project.run_shell("rm tests/a");

    project.run(&["plan", "add-step", "Launder", "--verify", "test -f app"]).assert_exit_code(0);
    complete_step(&project, 2);

    for state in ["in_progress", "pending", "failed", "skipped"] {
        assert_command(&project, &format!("step 1 {state} again"), 0, "step 1");
        assert_command(&project, "plan verify 1", 0, "frozen");
        assert_command(&project, "step 1 completed done", 1, "its tests are frozen, but tests/a was deleted");
    }

    project.run_shell("echo a > tests/a; echo c > tests/more; touch conftest.py");
    assert_command(&project, "plan verify 1", 0, "conftest.py was added");

    project.run_shell("rm conftest.py");
    complete_step(&project, 1);
}

#[test]
fn frozen_step_rejects_lower_test_count_or_missing_baseline() {
    let project = create_project_with_plan(&FILES, json!([build_step_with_flag("freeze_tests")]));

    assert_command(&project, "plan verify 1", 0, "3 tests");
    project.write_file("inline", "");
    assert_command(&project, "step 1 pending", 0, "[OK]");
    assert_command(&project, "plan verify 1", 0, "[WARN]");
    assert_command(&project, "step 1 completed done", 1, "fell from 3 to 2");

    project.run_shell("echo c > inline; rm -r .sentinel/manifests; echo b > tests/a");
    assert_command(&project, "plan verify 1", 0, "[WARN]");
    assert_command(&project, "step 1 completed done", 1, "original tests is missing");
}

#[test]
fn step_may_modify_tests_that_next_step_freezes() {
    let project = create_project_with_plan(
        &FILES,
        json!([{ "title": "Write", "verify_command": "grep -q b tests/a" }, build_step_with_flag("freeze_tests")]),
    );
    project.write_file("tests/a", "a b\n");

    assert_output_contains(complete_step(&project, 1), "tests/a was changed");
    assert!(!complete_step(&project, 2).stdout.contains("[WARN]"));
}

#[test]
fn fail_first_requires_real_failure_of_same_tests() {
    let project = create_project_with_plan(&FILES, json!([build_step_with_flag("fail_first")]));
    let assert_rejected = || {
        assert_command(&project, "plan verify 1", 0, "must fail first");
        assert_command(&project, "step 1 completed done", 1, "must fail first");
    };

    assert_rejected();
    for (break_command, (path, original_content)) in
        [("echo absent-program > run.sh", ("run.sh", RUNNER_SCRIPT)), ("echo z > tests/a", ("tests/a", "a\n"))]
    {
        project.run_shell(break_command);
        assert_command(&project, "plan verify 1", 2, "[FAIL]");
        project.write_file(path, original_content);
        assert_rejected();
    }

    project.write_file("tests/d", "d\n");
    assert_command(&project, "plan verify 1", 2, "[FAIL]");

    project.write_file("app", "a b c d");
    complete_step(&project, 1);
}

#[test]
fn freeze_allows_rebuilt_binary_but_not_script_replaced_by_binary() {
    let project = create_project_with_plan(
        &[("test/check", "exit 1"), ("test/built", "\x7fELF1")],
        json!([{ "title": "Work", "verify_command": "test/check", "freeze_tests": true }]),
    );
    project.run_shell("echo 2 >> test/built; rm test/check; cp $(type -P true) test/check");

    assert_command(&project, "plan verify 1", 0, "[WARN]");
    assert_command(&project, "step 1 completed done", 1, "frozen, but test/check was changed. Restore");
}

#[test]
fn early_runner_exit_does_not_count_as_pass_and_import_error_counts_as_failure() {
    let files = [("pytest", "#!/bin/sh\n. ./app\necho '1 passed in 0.1s'"), ("app", "echo ImportError; exit 2")];
    let project = TestProject::with_files(&files);
    project.run_shell("chmod +x pytest");

    assert_command(&project, "plan create Ship", 0, "[OK]");
    assert_command(&project, "plan add-step Work --verify ./pytest --fail-first --freeze-tests", 0, "[OK]");
    assert_command(&project, "plan verify 1", 2, "[FAIL]");

    project.write_file("app", "exit 0");
    assert_command(&project, "plan verify 1", 2, "ran no test");
    assert_command(&project, "step 1 completed done", 1, "ran no test");

    project.write_file("app", "");
    complete_step(&project, 1);

    project.write_file("app", "exit 0");
    assert_command(&project, "plan verify --all", 2, "0 of 1");
}

#[test]
fn freeze_covers_test_runner_configuration() {
    let manifests = [("pyproject.toml", "[project]\nname = 'a'\n"), ("package.json", r#"{"scripts":{"test":"a"}}"#)];
    let project =
        create_project_with_plan(&[&FILES[..], &manifests].concat(), json!([build_step_with_flag("freeze_tests")]));

    for (path, content, change) in [
        (".gitignore", "conftest.py", ".gitignore was added"),
        (".npmrc", "script-shell=true", ".npmrc was added"),
        ("tests/__init__.py", "", "tests/__init__.py was added"),
        ("setup.cfg", "[tool:pytest]\naddopts = -k b", "part of setup.cfg was added"),
        ("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-k b'", "part of pyproject.toml was added"),
        ("package.json", r#"{"scripts":{"test":"b"}}"#, "part of package.json was changed"),
    ] {
        project.write_file(path, content);
        assert_command(&project, "plan verify 1", 0, change);
        assert_command(&project, "step 1 completed done", 1, "its tests are frozen");
        project.run_shell(&format!("rm {path}"));
        for (path, content) in manifests {
            project.write_file(path, content);
        }
    }

    project.write_file("pyproject.toml", "[project]\nname = 'b'\n");
    project.write_file("package.json", r#"{ "version": "2", "scripts": { "test": "a" } }"#);
    assert!(!complete_step(&project, 1).stdout.contains("[WARN]"));
}

#[test]
fn new_ignore_rule_may_hide_output_but_not_existing_source() {
    let files = [("app", "good"), ("lib/app.py", ""), ("old.py", ""), ("out.txt", "")];
    let project = create_project_with_plan(&files, json!([{ "title": "Mend", "verify_command": CHECK_COMMAND }]));

    for rule in ["app.py", "lib/"] {
        project.write_file(".gitignore", rule);
        assert_command(&project, "plan verify 1", 0, "lib/app.py is now ignored");
        assert_command(&project, "step 1 completed done", 1, "a new ignore rule hides lib/app.py");
    }

    project.run_shell("rm old.py; touch made.py; printf 'out.txt\nmade.py' > .gitignore");
    assert_output_contains(complete_step(&project, 1), ".gitignore was added");
}

#[test]
fn recompleting_earlier_step_does_not_reset_freeze() {
    let project = create_project_with_plan(
        &FILES,
        json!([{ "title": "First", "verify_command": "test -f app" }, build_step_with_flag("freeze_tests")]),
    );

    complete_step(&project, 1);
    project.write_file("tests/a", "");
    assert_command(&project, "step 1 pending", 0, "[OK]");
    complete_step(&project, 1);
    assert_command(&project, "plan verify 2", 0, "[WARN]");
    assert_command(&project, "step 2 completed done", 1, "frozen, but tests/a was changed");

    project.write_file("tests/a", "a\n");
    complete_step(&project, 2);
}

#[test]
fn fail_first_rejects_failure_fixed_by_restoring_original_files() {
    let project = create_project_with_plan(&FILES, json!([build_step_with_flag("fail_first")]));
    project.write_file("app", "");

    assert_command(&project, "plan verify 1", 2, "[FAIL]");
    project.write_file("app", "a b c");
    assert_command(&project, "plan verify 1", 0, "[WARN]");
    assert_command(&project, "step 1 completed done", 1, "the same files that it began with");
}
