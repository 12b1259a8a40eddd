//! Tests of an outcome's life cycle and of each condition that ends it.
//!
//! In an outcome's JSON, `work` is a round's agent result and `trial` is its evaluation. The confinement kind `own`
//! means that the round started its own sandbox.

use std::fs;

use super::*;
use crate::support::{binary::TestHome, origin::MockOrigin, x402::*};

#[test]
fn passes_goal_and_last_failure_to_agent() {
    let project = TestProject::with_files(&FILES);
    let agent = format!(
        "cmp - $AGENT_BRIEF && cp $AGENT_BRIEF brief && grep -q 'it says wrong' brief && {FIX_COMMAND}; exit 9"
    );
    let goal = "Fix $(touch injected) it\n## Rules";

    project
        .run(&["outcome", "start", goal, "--success", "right", "--verify", CHECK_COMMAND, "--agent", &agent])
        .assert_exit_code(0);
    let stdout = project.run(&["outcome", "run", "--no-isolate"]).assert_exit_code(0).stdout;
    assert_contains_all(
        &stdout,
        &["[WARN] The agent is not confined", "[FAIL] Round 1", "[OK] Round 2", "exited with 9", "succeeded"],
    );
    assert_contains_all(
        &project.read_file("brief"),
        &["# Round 2 of 3", "| Fix $(touch injected) it\n| ## Rules\n", "| it says wrong"],
    );
    assert!(!project.file_path("injected").exists());
    let stdout = project.run(&["outcome", "results"]).assert_exit_code(0).stdout;
    assert_contains_all(&stdout, &["  | it says wrong", "Rounds used: 2 of 3"]);
    assert_contains_all(&project.run(&["outcome", "run"]).assert_exit_code(1).stderr, &["has ended"]);
}

#[test]
fn reports_whether_agent_was_sandboxed() {
    let project = TestProject::with_files(&FILES);

    start_outcome(&project, &["--agent", FIX_COMMAND]).assert_exit_code(0);
    let mut command = project.build_command(&["--json", "outcome", "run"]);
    let output =
        CommandOutput::capture(command.env("XDG_DATA_HOME", project.home.file_path("data"))).assert_exit_code(0);
    let is_confined = output.parse_json()["rounds"][0]["work"]["confinement"]["kind"] == "own";
    assert_eq!(is_confined, !output.stderr.contains("is not confined"), "{}", output.stderr);
}

#[test]
fn each_limit_ends_loop_in_precedence_order() {
    let expensive_agent = format!("echo SENTINEL_COST=9; {FIX_COMMAND}");
    for (agent, options, exit_code, expected) in [
        ("exit 0", &["--max-iterations", "2"][..], 2, "failed rounds 2"),
        ("exit 0", &["--escalate-after", "2"], 2, "stopped escalation 2"),
        ("exit 0", &["--escalate-after", "1", "--max-iterations", "1"], 2, "failed rounds 1"),
        ("echo MYTHIFY_COST=2.5 >&2", &["--max-cost", "5"], 2, "failed cost 2"),
        ("exit 0", &["--max-cost", "2"], 2, "failed cost 2"),
        (&expensive_agent, &["--max-cost", "1"], 0, "succeeded success 1"),
        (FIX_COMMAND, &["--allowed-paths", "docs"], 2, "stopped scope 1"),
    ] {
        assert_eq!(
            summarize_outcome(&start_and_run_outcome(&TestProject::with_files(&FILES), agent, options, exit_code)),
            expected,
            "{agent} {options:?}"
        );
    }
}

#[test]
fn success_requires_metric_to_reach_minimum() {
    let project = TestProject::with_files(&FILES);
    let options = ["--metric", "echo p95: $(wc -l < src/lines) of 9", "--metric-floor", "2"];
    let outcome = start_and_run_outcome(&project, &format!("{FIX_COMMAND}; echo >> src/lines"), &options, 0);

    assert_eq!(outcome["rounds"][0]["trial"]["failure"], "the metric is 1, below the floor of 2");
    assert_eq!(summarize_outcome(&outcome), "succeeded success 2");
    assert_eq!(outcome["rounds"][1]["trial"]["score"], 2.0);

    for (metric, expected_error) in
        [("echo none", "no number"), ("echo 5; exit 3", "status 3"), ("echo 5 | tee src/answer", "changed src/answer")]
    {
        start_outcome(&project, &["--metric", metric, "--metric-floor", "-1", "--max-iterations", "1"])
            .assert_exit_code(0);
        assert_contains_all(&project.run(&["outcome", "check"]).assert_exit_code(2).stdout, &[expected_error]);
    }
}

#[test]
fn check_runs_round_without_agent_and_audit_keeps_status() {
    let project = TestProject::with_files(&FILES);

    start_outcome(&project, &["--frozen-paths", "tests", "--allowed-paths", "src"]).assert_exit_code(0);
    assert_contains_all(&project.run(&["outcome", "run"]).assert_exit_code(1).stderr, &["no --agent"]);
    assert_contains_all(&project.run(&["outcome", "check", "--audit"]).assert_exit_code(1).stderr, &["has not ended"]);
    assert_eq!(
        summarize_outcome(&project.run(&["--json", "outcome", "check"]).assert_exit_code(2).parse_json()),
        "active - 1"
    );

    project.run_shell(FIX_COMMAND);
    project.run(&["outcome", "check"]).assert_exit_code(0);

    project.write_file("later-work", "");
    project.run(&["outcome", "check", "--audit"]).assert_exit_code(0);

    project.run_shell("echo wrong > src/answer");
    assert_contains_all(&project.run(&["outcome", "check", "--audit"]).assert_exit_code(2).stdout, &["exit status 1"]);

    project.write_file("tests/check.sh", "exit 0");
    assert_contains_all(
        &project.run(&["outcome", "check", "--audit"]).assert_exit_code(2).stdout,
        &["tests/check.sh is frozen"],
    );
    assert_eq!(summarize_outcome(&project.run_json(&["outcome", "status"])), "succeeded success 2");
    let stdout = project.run(&["status"]).assert_exit_code(0).stdout;
    assert_contains_all(&stdout, &["Unproven: the outcome fix-the-answer: in its last audit"]);
}

#[test]
fn allows_one_active_outcome() {
    let project = TestProject::with_files(&FILES);

    assert_contains_all(&project.run(&["outcome", "status"]).assert_exit_code(1).stderr, &["no outcome yet"]);
    assert_contains_all(
        &start_outcome(&project, &["--frozen-paths", "test"]).assert_exit_code(0).stdout,
        &["test covers no file"],
    );
    assert_contains_all(&start_outcome(&project, &[]).assert_exit_code(1).stderr, &["still active"]);
    let stderr = start_outcome(&project, &["--supersede", "x", "--name", "Fix the answer"]).assert_exit_code(1).stderr;
    assert_contains_all(&stderr, &["already an outcome"]);
    let stdout = start_outcome(&project, &["--supersede", "a better check"]).assert_exit_code(0).stdout;
    assert_contains_all(&stdout, &["fix-the-answer-2"]);

    let superseded = project.run(&["outcome", "status", "fix-the-answer"]).assert_exit_code(0).stdout;
    assert_contains_all(&superseded, &["superseded (by fix-the-answer-2, because a better check)"]);
    project.run(&["outcome", "check", "fix-the-answer"]).assert_exit_code(1);
    project.run(&["outcome", "stop", "--reason", "no time"]).assert_exit_code(0);
    project.run(&["outcome", "stop", "--reason", "again"]).assert_exit_code(1);
    assert_eq!(summarize_outcome(&project.run_json(&["outcome", "status"])), "stopped manual 0");
}

#[test]
fn rejects_invalid_options_without_creating_state() {
    let project = TestProject::with_files(&FILES);
    for (options, expected_error) in [
        (["--max-iterations", "0"], "from 1 to"),
        (["--max-iterations", "-2"], "from 1 to"),
        (["--max-cost", "-1"], "more than zero"),
        (["--max-cost", "nan"], "not an amount"),
        (["--escalate-after", "0"], "more than zero"),
        (["--metric-floor", "3"], "needs --metric"),
        (["--verify", "true"], "cannot fail"),
        (["--agent", " "], "is empty"),
        (["--agent", "DB_PASSWORD=hunter2 work"], "holds a secret"),
        (["--frozen-paths", "../tests"], "outside the project"),
    ] {
        assert_contains_all(&start_outcome(&project, &options).assert_exit_code(1).stderr, &[expected_error]);
    }
    assert!(!project.file_path(".sentinel").exists());
}

#[test]
fn failed_agent_start_consumes_no_round() {
    let project = TestProject::with_files(&FILES);
    fs::write(project.home.file_path("sentinel.toml"), "agents.ann.token = 'a'").unwrap();

    start_outcome(&project, &["--agent", FIX_COMMAND]).assert_exit_code(0);
    let stderr = project.run(&["outcome", "run", "--no-isolate"]).assert_exit_code(1).stderr;
    assert_contains_all(&stderr, &["cannot start the agent"]);
    assert_eq!(
        summarize_outcome(&project.run_json(&["outcome", "run", "--no-isolate", "--as", "ann"])),
        "succeeded success 1"
    );
}

#[test]
fn stop_takes_effect_after_current_round() {
    let project = TestProject::with_files(&FILES);

    start_outcome(&project, &["--agent", "touch began; until test -e go; do sleep 0.02; done"]).assert_exit_code(0);
    let mut loop_process =
        BackgroundProcess::spawn_until_file_exists(&project, &["outcome", "run", "--no-isolate"], "began");
    assert_contains_all(&project.run(&["outcome", "check"]).assert_exit_code(1).stderr, &["a round is running"]);
    project.run(&["outcome", "stop", "--reason", "enough"]).assert_exit_code(0);

    project.write_file("go", "");
    assert_eq!(loop_process.0.wait().unwrap().code(), Some(2));
    assert_eq!(summarize_outcome(&project.run_json(&["outcome", "status"])), "stopped manual 1");
}

/// Returns a seller, a project, and an agent command that pays one cent twice per round and reports a cost of 0.
async fn set_up_paying_agent() -> (MockOrigin, TestProject, String) {
    let seller = MockOrigin::start_seller().await;
    let mut project = TestProject::with_files(&FILES);
    project.home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    project.write_file(
        "payments",
        (0..8).map(|_| encode_json_header(&sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT))) + "\n").collect::<String>(),
    );
    let header = "payment-signature: $(sed -n \"$(wc -l < used)p\" payments)";
    let pay = format!("echo >> used; curl -sS -H \"{header}\" {}", seller.url("seller.test/a"));
    (seller, project, format!("{pay}; {pay}; echo SENTINEL_COST=0"))
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_measured_spend_and_limits_round_to_remaining_budget() {
    let (seller, project, agent) = set_up_paying_agent().await;
    let outcome = start_and_run_outcome(&project, &agent, &["--max-cost", "0.03", "--max-iterations", "9"], 2);

    assert_eq!(summarize_outcome(&outcome), "failed cost 2");
    assert_eq!(outcome["cost_usd"], "0.03");
    assert_contains_all(outcome["rounds"][1]["work"]["stdout"].as_str().unwrap(), &["run_budget_exceeded"]);
    assert_eq!(seller.paid_request_count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_cost_limit_inside_outer_run() {
    let (seller, project, agent) = set_up_paying_agent().await;

    start_outcome(&project, &["--agent", &agent, "--max-cost", "0.03", "--max-iterations", "9"]).assert_exit_code(0);
    let output = project.run(&["run", "--no-isolate", "--", SENTINEL, "--json", "outcome", "run"]).assert_exit_code(2);
    assert_contains_all(&output.stderr, &["the enclosing run is not sandboxed", "spent 0.03 USD"]);
    assert_eq!(summarize_outcome(&output.parse_json()), "failed cost 2");
    assert_eq!(seller.paid_request_count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_spend_of_killed_round() {
    let (seller, project, agent) = set_up_paying_agent().await;
    let agent = format!("{agent}; test -e paid || {{ touch paid; sleep 60; }}");

    start_outcome(&project, &["--agent", &agent, "--max-cost", "0.03", "--max-iterations", "9"]).assert_exit_code(0);
    let loop_process =
        BackgroundProcess::spawn_until_file_exists(&project, &["outcome", "run", "--no-isolate"], "paid");
    // An earlier kill would leave the last purchase undelivered, which would block the next round's purchase.
    project.home.wait_for_payments();
    drop(loop_process);
    let outcome = run_outcome(&project, 2);
    assert_eq!(outcome["rounds"][0]["cost"]["charged_usd"], "0.02");
    assert_eq!(summarize_outcome(&outcome), "failed cost 2");
    assert_eq!(seller.paid_request_count(), 3);
}

#[test]
fn runs_check_after_agent_times_out() {
    let project = TestProject::with_files(&FILES);
    start_outcome(&project, &["--agent", &format!("{FIX_COMMAND}; sleep 60")]).assert_exit_code(0);
    let stdout = project.run(&["outcome", "run", "--no-isolate", "--timeout", "4"]).assert_exit_code(0).stdout;
    assert_contains_all(&stdout, &["The agent timed out"]);
}
