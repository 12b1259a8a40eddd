//! Model spend in `stats`, in the summary of a run, and in the cost of an outcome's round.

use std::path::Path;

use jiff::Timestamp;
use sentinel_core::{
    model::{MeteredCall, TokenUsage},
    money::Usd,
};
use sentinel_ledger::{
    JobLabel, Principal, RunContext, corrections::PaymentResolution, model_usage::MAX_DISTINCT_MODELS,
};

use super::*;
use crate::support::{
    payment_fixture::{PaymentFixture, minutes_ago},
    project::TestProject,
};

const MINUTES_PER_DAY: i64 = 24 * 60;

/// Returns the principal of `agent` in a run of `program` in the directory `project`.
fn create_principal(agent: &str, project: &str, program: &str) -> Principal {
    let mut run = RunContext::new(None);
    run.job = Some(JobLabel::new(Path::new(project), program));
    Principal { agent: agent.parse().unwrap(), runs: vec![run] }
}

/// Writes a call of `model` to the ledger. `cents` is `None` for an unpriced model.
fn record_model_call(home: &TestHome, principal: &Principal, model: &str, cents: Option<u64>, timestamp: Timestamp) {
    let usage = TokenUsage { input: 1, cache_read: 2, cache_write: 3, output: 4, ..TokenUsage::default() };
    let call =
        MeteredCall { model: model.parse().unwrap(), usage, cost: cents.map(Usd::from_cents), is_estimated: false };
    home.write_ledger(|ledger| ledger.record_model_call(principal, &principal.get_job(), &call, timestamp));
}

/// Creates a project whose shell script `./call MODEL` calls a model at `origin` through `http_proxy` and prints the
/// status.
fn create_project_with_call_script(origin: &MockOrigin) -> TestProject {
    let script = r#"#!/usr/bin/env bash
        proxy=${http_proxy#http://} body="{\"model\":\"$1\",\"messages\":[]}"
        address=${proxy#*@} && exec 3<>"/dev/tcp/127.0.0.1/$(tr -dc 0-9 <<<"${address#*:}")"
        printf 'POST URL HTTP/1.1\r\nProxy-Authorization: Basic %s\r\nConnection: close\r\nContent-Length: %s\r\n\r\n%s' \
          "$(printf %s "${proxy%@*}" | base64 | tr -d '\n')" ${#body} "$body" >&3
        reply=$(cat <&3) && echo "${reply:9:3}""#;
    let mut project = TestProject::with_git_repository(&[("call", &script.replace("URL", &origin.url(CHAT_ENDPOINT)))]);
    project.run_shell(&format!("chmod +x call && ln -s '{}' sentinel", env!("CARGO_BIN_EXE_sentinel")));
    project.home = TestHome::with_policy(PRICE_POLICY);
    project
}

#[test]
fn stats_reports_payments_and_model_calls_together() {
    let home = TestHome::with_policy("");
    let now = Timestamp::now();
    assert_eq!(
        home.run(&["stats"]).assert_exit_code(0).stdout,
        "All time: 0.00 USD; 0.00 USD in 0 payments, and no model calls\n"
    );

    let ann = create_principal("ann", "/shop", "/usr/bin/claude");
    let bob = create_principal("bob", "/blog\t\x1b", "KEY=secret codex");
    let create_payment = |principal: &Principal, cents, timestamp| {
        let mut fixture = PaymentFixture::new("a.test", cents, timestamp);
        fixture.request.principal = principal.clone();
        fixture
    };

    home.insert_payments(&[
        create_payment(&ann, 1, now),
        create_payment(&ann, 2, minutes_ago(3 * MINUTES_PER_DAY)),
        PaymentFixture::new("a.test", 4, now),
    ]);
    home.write_ledger(|ledger| {
        let payment_id = create_payment(&ann, 8, now).write_to_ledger(ledger)?;
        ledger.release_payment(payment_id, PaymentResolution::ReleasedByOwner, "unused", now)
    });
    record_model_call(&home, &ann, "big", Some(100), minutes_ago(3 * MINUTES_PER_DAY));
    record_model_call(&home, &ann, "small", Some(10), now);
    record_model_call(&home, &bob, "new", None, now);

    let expected = r"All time: at least 1.17 USD; 0.07 USD in 3 payments, and 1.10 USD in 3 model calls (1 unpriced)

AGENT    MODEL USD  CALLS  X402 USD  PAYMENTS
ann      1.10       2      0.03      2
default  0.00       0      0.04      1
bob      unpriced   1      0.00      0

PROJECT        MODEL USD  CALLS  X402 USD  PAYMENTS
/shop          1.10       2      0.03      2
-              0.00       0      0.04      1
/blog\t\u{1b}  unpriced   1      0.00      0

COMMAND  MODEL USD  CALLS  X402 USD  PAYMENTS
claude   1.10       2      0.03      2
-        0.00       0      0.04      1
KEY      unpriced   1      0.00      0

MODEL  USD       CALLS  INPUT  CACHE READ  CACHE WRITE  OUTPUT
big    1.00      1      1      2           3            4
small  0.10      1      1      2           3            4
new    unpriced  1      1      2           3            4
";
    assert_eq!(home.run(&["stats"]).assert_exit_code(0).stdout, expected);

    let get_total_usd = |days| home.run_json(&["stats", "--days", days])["total"]["total_usd"].clone();
    assert_eq!(["2", "5", "4294967295"].map(get_total_usd), ["0.15", "1.17", "1.17"]);
    assert_eq!(home.run_json(&["stats"])["models"][2]["model_usd"], Value::Null);
    assert_eq!(["0", "-1", "x"].map(|days| home.run(&["stats", "--days", days]).exit_code), [Some(2); 3]);
}

#[test]
fn ledger_with_schema_version_1_reports_payments_and_accepts_model_calls() {
    let home = TestHome::with_database(None, "");
    std::fs::write(home.file_path("ledger.db"), include_bytes!("../../fixtures/0.1.0/ledger.db")).unwrap();
    record_model_call(&home, &create_principal("researcher", "/shop", "x"), "m", Some(100), Timestamp::now());

    let stats = home.run_json(&["stats"]);
    let fields = ["name", "x402_usd", "payments", "model_usd"];
    // The fixture has one payment that was imported from an external receipt, and therefore has no agent (`null`). It
    // also has one released payment, which the totals exclude.
    assert_eq!(format_rows(&stats["agents"], &fields), ["researcher 0.387345 10 1.00", "null 0.02 1 0.00"]);
    assert_eq!(format_rows(&stats["projects"], &fields), ["/shop 0.00 0 1.00", "null 0.407345 11 0.00"]);
    assert_eq!(home.wait_for_payments().len(), 11);
}

#[test]
fn groups_models_over_name_limit_without_losing_cost() {
    let home = TestHome::with_policy("");
    let now = Timestamp::now();
    for number in (0..MAX_DISTINCT_MODELS + 5).chain([0]) {
        record_model_call(&home, &Principal::default(), &format!("m{number}"), Some(1), now);
    }

    let models = format_rows(&home.run_json(&["stats"])["models"], &["name", "model_usd"]);
    assert_eq!(models[0], "(other) 0.05");
    assert_eq!(models[1], "m0 0.02");
    assert_eq!(models.len() as i64, MAX_DISTINCT_MODELS + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn nested_runs_can_only_narrow_model_budget() {
    let origin = start_provider(OriginProtocol::Plaintext).await;
    let project = create_project_with_call_script(&origin);
    record_model_call(&project.home, &create_principal("other", "/theirs", "x"), "m", Some(700), Timestamp::now());
    let script = "./sentinel run --no-isolate --model-budget 0.1 -- sh -c './call m; ./call m' PRIVATE
                  ./sentinel run --no-isolate --model-budget 9 -- sh -c './call m; ./call m'
                  ./sentinel --json stats > stats.json";
    let output =
        project.run(&["run", "--no-isolate", "--budget", "0", "--model-budget", "0.2", "--", "sh", "-c", script]);
    assert_eq!(output.stdout, "200\n403\n200\n403\n", "{}", output.stderr);

    for summary in [
        "spent 0.00 USD in 0 payments, and 0.10 of 0.10 USD in 1 model call; refused 1 request.",
        "spent 0.00 of 0.00 USD in 0 payments, and 0.20 of 0.20 USD in 2 model calls; refused 2 requests.",
        "2  run_model_budget_exceeded  a.test",
    ] {
        assert!(output.stderr.contains(summary), "{}", output.stderr);
    }

    let stats: Value = serde_json::from_str(&project.read_file("stats.json")).unwrap();
    let root = project.root().canonicalize().unwrap();
    assert_eq!(format_rows(&stats["projects"], &["name", "model_usd"]), [format!("{} 0.20", root.display())]);
    assert_eq!(format_rows(&stats["commands"], &["name", "calls"]), ["sh 2"]);

    let unpriced = project.run(&["run", "--no-isolate", "--", "./call", "x"]).stderr;
    assert!(unpriced.contains("and an unknown amount in 1 model call (1 unpriced);"), "{unpriced}");
}

#[tokio::test(flavor = "multi_thread")]
async fn outcome_cost_includes_model_calls() {
    let origin = start_provider(OriginProtocol::Plaintext).await;
    let project = create_project_with_call_script(&origin);
    let limits = ["--agent", "./call m", "--max-cost", "0.2", "--max-iterations", "5"];

    project
        .run(&[&["outcome", "start", "Goal", "--success", "done", "--verify", "test -e done"], &limits[..]].concat())
        .assert_exit_code(0);
    let outcome = project.run_json(&["outcome", "run", "--no-isolate"]);

    assert_eq!(outcome["ending"]["reason"], "cost");
    assert_eq!(outcome["rounds"].as_array().unwrap().len(), 2);
    assert_eq!(format_rows(&wait_for_call_count(&project.home, 2)["commands"], &["name", "model_usd"]), ["call 0.20"]);
}
