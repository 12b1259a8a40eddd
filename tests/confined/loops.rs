//! Outcome loops and fanout, with their agents confined.
//!
//! In the shell scripts, `$S` is the fixture's root directory.

use serde_json::Value;

use crate::{
    egress::prepare_payments,
    fixture::{SandboxFixture, for_each_user},
    support::origin::MockOrigin,
};

const SENTINEL: &str = "$S/bin/sentinel --json --policy $S/etc/policy.toml";

fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Starts an outcome whose agent pays one cent twice per round, without the proxy variables, and reports no cost.
fn start_overspending_outcome(fixture: &SandboxFixture, seller: &MockOrigin) {
    fixture.set_rules(&format!("network.hosts.test = '{}'", seller.address));
    let pay_command = "pay 'env -i' https://a.test/";
    let agent_script = format!("{}{pay_command}; {pay_command}; echo SENTINEL_COST=0", prepare_payments(fixture, 8));
    std::fs::write(fixture.path("work/agent.sh"), agent_script).unwrap();

    let limits = "--max-cost 0.03 --max-iterations 9";
    fixture.run_unconfined(&format!(
        "{SENTINEL} outcome start buy --success x --verify 'test -e x' --agent 'sh agent.sh' {limits}"
    ));
}

/// Asserts that `outcome` ended at its cost limit in the second round, with the confinement kind `confinement`:
/// `own` if the loop created the agent's sandbox, or `shared` if the agent used that of an outer `sentinel run`.
#[track_caller]
fn assert_stopped_at_three_cents(outcome: &Value, confinement: &str) {
    // In the JSON, `ending` is the outcome's termination, and a round's `work` is the result of its agent command.
    assert_eq!((&outcome["ending"]["reason"], &outcome["cost_usd"]), (&"cost".into(), &"0.03".into()), "{outcome:#}");
    let work = &outcome["rounds"][1]["work"];
    assert_eq!(work["stdout"], "goods\nrun_budget_exceeded\nSENTINEL_COST=0\n");
    assert_eq!(work["confinement"]["kind"], confinement);
}

#[tokio::test(flavor = "multi_thread")]
async fn spend_is_measured_regardless_of_agent_report() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        start_overspending_outcome(fixture, &seller);
        let stdout = fixture.run_unconfined(&format!("{SENTINEL} outcome run --as ann; test $? = 2"));
        assert_stopped_at_three_cents(&parse_json(&stdout), "own");
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn loop_inside_a_run_is_measured_by_the_outer_proxy() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        start_overspending_outcome(fixture, &seller);
        let stdout = fixture.run_confined("$S/bin/sentinel --json outcome run; test $? = 2");
        assert_stopped_at_three_cents(&parse_json(&stdout), "shared");
    });
}

#[test]
fn confined_agent_reads_prompt_and_runs_checks_but_cannot_reach_ledger_or_loop() {
    for_each_user(|fixture| {
        let agent = "grep -q mend && grep -q mend $AGENT_BRIEF && ! cat $S/link/home/ledger.db && ! kill -0 $LOOP \
                     && touch done && $S/bin/sentinel verify run \"test -e done\"";
        fixture.run_unconfined(&format!(
            "{SENTINEL} outcome start mend --success x --verify 'test -e done' --agent '{agent}' --max-cost 1"
        ));

        let outcome =
            parse_json(&fixture.run_unconfined(&format!("export LOOP=$$; exec {SENTINEL} outcome run --as ann")));
        assert_eq!((&outcome["rounds"][0]["work"]["exit_code"], &outcome["cost_usd"]), (&0.into(), &"0.00".into()));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn check_and_metric_share_agent_sandbox_and_budget() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        fixture.set_rules(&format!("network.hosts.test = '{}'", seller.address));
        let pay_command = "pay 'env -i' https://a.test/";
        let check = format!("{}{pay_command}; {pay_command}; ! cat $S/etc/token", prepare_payments(fixture, 2));
        std::fs::write(fixture.path("work/check.sh"), check).unwrap();
        fixture.run_unconfined("echo used > .gitignore");

        let start_command = format!("{SENTINEL} outcome start buy --success x --agent true --max-iterations 1");
        fixture.run_unconfined(&format!(
            "{start_command} --verify 'sh check.sh' --metric '! cat $S/etc/token' --max-cost 0.01"
        ));
        let outcome = parse_json(&fixture.run_unconfined(&format!("{SENTINEL} outcome run --as ann")));

        assert_eq!(
            (&outcome["cost_usd"], &outcome["rounds"][0]["work"]["cost"]["charged_usd"]),
            (&"0.01".into(), &"0.00".into())
        );
        fixture.run_unconfined("grep -qF 'goods\\nrun_budget_exceeded' .sentinel/log.jsonl");

        // This check passes only outside the sandbox.
        fixture.run_unconfined(&format!("{start_command} --verify 'cat $S/etc/token'"));
        fixture.run_unconfined(&format!("{SENTINEL} outcome run --as ann --no-isolate-check"));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn fanout_tasks_have_separate_budgets_and_cannot_modify_log_or_hooks() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        fixture.set_rules(&format!("network.hosts.test = '{}'", seller.address));
        prepare_payments(fixture, 6);
        let agent = r#"for line in $*; do curl -so /dev/null -H "payment-signature: $(sed -n ${line}p payments)" https://a.test/$line; done
            ! (: > $S/work/.sentinel/log.jsonl) && ! touch $S/work/.git/hooks/pre-commit && ! git config a.b c &&
            touch made$1 && git add . && git commit -qm made"#;
        std::fs::write(fixture.path("work/agent.sh"), agent).unwrap();
        fixture.run_unconfined(
            "git init -q; git config user.name t; git config user.email t@example.com; git add .; git commit -qm start",
        );

        let tasks = r#"[{"agent": "sh agent.sh 1 2 3"}, {"agent": "sh agent.sh 4 5 6", "budget": "0.02"}]"#;
        let fanout = parse_json(
            &fixture.run_unconfined(&format!("{SENTINEL} fanout run --as ann --budget 0.01 --tasks '{tasks}'")),
        );

        // `product` is the task's result, and `work` is the record of its agent command.
        let get_cost =
            |task_index: usize| fanout["tasks"][task_index]["product"]["work"]["cost"]["measured_usd"].clone();
        assert_eq!([get_cost(0), get_cost(1)], ["0.01", "0.02"]);
        fixture.run_unconfined(&format!("{SENTINEL} fanout merge --verify 'ls made1 made4' && ls made1 made4"));
    });
}

#[test]
fn read_only_option_protects_a_path() {
    for_each_user(|fixture| {
        fixture.run_unconfined("mkdir kept");
        fixture.run_unconfined(&format!(
            "{} sh -c '! touch kept/a && ! mv kept moved && touch other'",
            fixture.format_launcher("--read-only kept")
        ));
    });
}
