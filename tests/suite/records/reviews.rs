//! Tests of `sentinel review`: risks, their checks and the proof depth.
//!
//! The proof depth rates the evidence: 1 stated, 2 located in the code, 3 argued, 4 verified by a check, and 5 verified
//! at runtime. A `blast-radius` review lists what a change could break. Its merge command is the check that must
//! pass before merging, and a risk's disposition is its status: `unproven`, `confirmed` or `cleared`.

use serde_json::{Value, json};

use super::*;

const REVIEW_COMMAND: &str = "review blast-radius --status pass --path state.txt --safety-fact 'it stays good'";
const RISK_CHECK: &str = "test ! -e ignored/trouble";

fn create_project() -> TestProject {
    TestProject::with_git_repository(&[("state.txt", "good\n"), ("src/a.rs", "1\n2\n3"), (".gitignore", "ignored/\n")])
}

/// Returns a default risk, with the fields in `overrides` replaced, as single-quoted JSON.
fn format_risk(overrides: Value) -> String {
    let mut risk =
        json!({ "failure_mode": "loss", "path": "src/a.rs", "line": 3, "likelihood": "low", "impact": "high" });
    risk.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    format!("'{risk}'")
}

/// Returns the latest review's verdict, depth and risk dispositions, as a JSON array.
#[track_caller]
fn get_review_status(project: &TestProject) -> Value {
    let review = run_json(project, "review show");
    let risks: Vec<_> = review["risks"].as_array().unwrap().iter().map(|risk| &risk["disposition"]).collect();
    json!([review["verdict"], review["depth"], risks])
}

#[test]
fn each_risk_check_must_pass() {
    let project = create_project();
    let risk = format_risk(json!({ "check": RISK_CHECK }));

    run_ok(
        &project,
        &format!("{REVIEW_COMMAND} --name r --proof-depth 2 --merge-command '{CHECK_COMMAND}' --risk {risk}"),
    );
    assert_eq!(get_review_status(&project), json!(["warn", 2, ["unproven"]]));
    assert_rejected(&project, &format!("{REVIEW_COMMAND} --name r"), "already a review named r");

    project.write_file("ignored/trouble", "");
    project.run(&split_args("review prove r")).assert_exit_code(2);
    assert_eq!(get_review_status(&project), json!(["warn", 2, ["unproven"]]));

    fs::remove_file(project.file_path("ignored/trouble")).unwrap();
    assert_eq!(run_json(&project, "review prove r")["runs"].as_array().unwrap().len(), 2);
    assert_eq!(get_review_status(&project), json!(["pass", 4, ["cleared"]]));

    project.write_file("ignored/trouble", "");
    project.run(&["verify", "run", RISK_CHECK]).assert_exit_code(2);
    assert_eq!(get_review_status(&project), json!(["warn", 2, ["unproven"]]));
}

#[test]
fn always_passing_or_substituted_check_does_not_increase_proof_depth() {
    let project = create_project();

    assert_rejected(&project, &format!("{REVIEW_COMMAND} --merge-command true"), "cannot fail");
    assert_rejected(&project, &format!("{REVIEW_COMMAND} --merge-command '{CHECK_COMMAND} || true'"), "cannot fail");
    assert_rejected(
        &project,
        &format!("{REVIEW_COMMAND} --risk {}", format_risk(json!({ "check": "true" }))),
        "cannot fail",
    );
    project.run(&split_args(&format!("{REVIEW_COMMAND} --proof-depth 4"))).assert_exit_code(2);
    run_ok(&project, REVIEW_COMMAND);
    assert_rejected(&project, "review prove", "no merge command");
    project.run(&split_args("review prove --command true")).assert_exit_code(2);
    assert_rejected_with(&project, "cannot fail", || {
        run_with_token(&project, "review prove --command true --mode runtime", ADMIN_TOKEN)
    });
    assert_eq!(get_review_status(&project), json!(["warn", 1, []]));

    run_ok(&project, &format!("{REVIEW_COMMAND} --merge-command 'grep -q better state.txt'"));
    project.run(&["review", "prove", "--command", CHECK_COMMAND]).assert_exit_code(2);
    assert_eq!(get_review_status(&project), json!(["warn", 1, []]));
}

#[test]
fn runtime_depth_requires_user_confirmation_of_command() {
    let project = create_project();
    let prove_command = "review prove --mode runtime";

    run_ok(&project, &format!("{REVIEW_COMMAND} --merge-command '{CHECK_COMMAND}'"));
    assert_rejected(&project, prove_command, "confirm it on a terminal");
    assert_rejected_with(&project, "inside `sentinel run`", || run_inside_sentinel_run(&project, prove_command));
    assert!(run_on_terminal(&project, prove_command, "y\n").assert_exit_code(0).stderr.contains(CHECK_COMMAND));
    assert_eq!(get_review_status(&project), json!(["pass", 5, []]));
    assert_eq!(project.run_json(&["review", "prove", "--command", RISK_CHECK])["depth"], 4);
}

#[test]
fn source_changes_make_review_stale_but_build_output_does_not() {
    let project = create_project();
    let format_build_command = |name| format!("{CHECK_COMMAND} && mkdir -p build && echo $RANDOM > build/{name}");
    let risk = format_risk(json!({ "check": format_build_command("b") }));

    run_ok(
        &project,
        &format!("{REVIEW_COMMAND} --name first --merge-command '{}' --risk {risk}", format_build_command("a")),
    );
    for _ in 0..2 {
        run_ok(&project, "review prove");
        assert_eq!(get_review_status(&project), json!(["pass", 4, ["cleared"]]));
    }

    let count_stale_reviews = || {
        let project = sentinel_project::Project { root: project.root().into() };
        let tree_hash = project.take_snapshot(sentinel_project::workspace::SnapshotScope::Sources).unwrap().digest();
        sentinel_project::records::review::find_stale_reviews(&project.read_log().unwrap(), &tree_hash).unwrap().len()
    };
    assert_eq!(count_stale_reviews(), 0);

    project.write_file("src/a.rs", "changed");
    assert_rejected(&project, "review prove", "is stale");
    project.run(&["verify", "run", &format_build_command("b")]).assert_exit_code(0);
    assert_eq!(get_review_status(&project), json!(["warn", 1, ["unproven"]]));
    assert_eq!(count_stale_reviews(), 1);
    assert!(run_ok(&project, "review list").contains("stale"));

    run_ok(&project, &format!("{REVIEW_COMMAND} --merge-command '{CHECK_COMMAND} && echo more >> src/a.rs'"));
    assert_eq!(count_stale_reviews(), 0, "the same paths were reviewed again");
    project.run(&split_args("review prove")).assert_exit_code(2);
    assert_eq!(run_json(&project, "review show")["stale"], true);
}

#[test]
fn clearing_risk_requires_pass_on_current_files() {
    let project = create_project();

    let record_check = |command| project.run_json(&["verify", "run", command])["id"].clone();
    let format_cleared_review =
        |id: &Value| format!("{REVIEW_COMMAND} --cleared {}", format_risk(json!({ "evidence_id": id })));
    let stale_id = record_check(CHECK_COMMAND);
    project.write_file("new.txt", "");
    let passing_id = record_check(CHECK_COMMAND);
    for (id, expected_error) in [
        (json!("0123456789abcdef"), "no check was recorded"),
        (run_json(&project, "verify claim safe trust")["id"].clone(), "no check was recorded"),
        (record_check("grep -q better state.txt"), "the check failed"),
        (record_check("true"), "cannot fail"),
        (stale_id, "files have changed"),
    ] {
        assert_rejected(&project, &format_cleared_review(&id), expected_error);
    }

    let mismatched_risk = format_risk(json!({ "evidence_id": passing_id, "check": RISK_CHECK }));
    assert_rejected(&project, &format!("{REVIEW_COMMAND} --cleared {mismatched_risk}"), "another command");

    let confirmed_risk = format_risk(json!({ "disposition": "confirmed", "check": CHECK_COMMAND }));
    let output =
        run_ok(&project, &format!("{REVIEW_COMMAND} --risk {confirmed_risk} --cleared {}", format_risk(json!({}))));
    assert!(output.starts_with("[WARN]"), "{output}");
    assert_eq!(get_review_status(&project), json!(["warn", 1, ["confirmed", "unproven"]]));
    run_ok(&project, &format_cleared_review(&json!(passing_id.as_str().unwrap()[..12])));
    assert_eq!(get_review_status(&project), json!(["pass", 1, ["cleared"]]));
}

#[test]
fn paths_and_lines_must_exist_or_be_known_deletions() {
    let project = create_project();
    let external_file = tempfile::NamedTempFile::new().unwrap();
    project.write_file("ignored/x", "1\n");
    std::os::unix::fs::symlink(external_file.path(), project.file_path("link")).unwrap();

    for (path, expected_error) in [
        ("src/b.rs", "not among the project's sources"),
        ("sr", "not among the project's sources"),
        ("gone/*", "not among the project's sources"),
        ("ignored/x", "not among the project's sources"),
        ("../x", "outside the project"),
        ("link", "outside the project"),
    ] {
        assert_rejected(&project, &format!("{REVIEW_COMMAND} --path {path}"), expected_error);
    }

    let format_review = |overrides| format!("{REVIEW_COMMAND} --risk {}", format_risk(overrides));
    assert_rejected(&project, &format_review(json!({ "line": 4 })), "--risk 1: \"src/a.rs\" has no line 4; it has 3");
    assert_rejected(&project, &format_review(json!({ "line": 0 })), "has no line 0");
    assert_rejected(&project, &format_review(json!({ "path": "src" })), "not a text file");
    assert_rejected(&project, &format_review(json!({ "chek": CHECK_COMMAND })), "did you mean `check`");
    assert_rejected(&project, &format_review(json!({ "impact": "hihg" })), "did you mean `high`");
    assert_eq!(run_json(&project, &format!("{REVIEW_COMMAND} --path ./src/"))["paths"], json!(["src", "state.txt"]));

    for deletion in ["rm -r src", "git commit -qam gone"] {
        project.run_shell(deletion);
        run_ok(&project, &format!("{} --path src", format_review(json!({}))));
        assert_rejected(&project, &format_review(json!({ "line": 4 })), "it has 3");
    }
}

#[test]
fn prove_command_rejects_quality_review() {
    let project = create_project();
    let create_command = "review create --status pass --path src --interface-depth a --locality b --seam-count c \
        --deletion-cost d --invalid-state-exclusion e --test-validity f";

    assert_rejected(&project, &format!("{create_command} --finding vague"), "is not \"path:line: text\"");
    assert_rejected(&project, &format!("{create_command} --finding 'src/a.rs:9: far'"), "has no line 9");

    let output = run_ok(&project, &format!("{create_command} --finding 'src/a.rs:2: note: too deep'"));
    assert!(output.contains("never proof"), "{output}");
    assert!(output.contains("src/a.rs:2: note: too deep"), "{output}");
    assert_rejected(&project, &format!("review prove --command '{CHECK_COMMAND}'"), "is an opinion");
    assert_eq!(get_review_status(&project), json!(["pass", null, []]));
}
