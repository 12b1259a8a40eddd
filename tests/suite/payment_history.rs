//! Tests of payment history: `payments list`, `policy replay` and ingestion of external receipts.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    payment_fixture::{PaymentFixture, minutes_ago},
    x402::*,
};

fn get_payment_ids(rows: &Value) -> Vec<i64> {
    rows.as_array().unwrap().iter().map(|payment| payment["id"].as_i64().unwrap()).collect()
}

#[test]
fn time_filter_finds_every_payment_after_clock_is_set_back() {
    let home = TestHome::with_policy("");
    let days = [1, 1, 3, 2, 2, 5, 1, 3, 6];
    let create_payment_on_day =
        |day: &i64| PaymentFixture::new("a.test", 1, format!("2026-03-0{day}T12:00:00Z").parse().unwrap());
    // The second transaction begins in the middle of a day.
    for batch in days.chunks(4) {
        home.insert_payments(&batch.iter().map(create_payment_on_day).collect::<Vec<_>>());
    }

    for (first, last) in [(1, 1), (2, 2), (2, 3), (3, 9), (4, 4), (5, 5), (6, 9), (7, 9)] {
        let [since, until] = [first, last].map(|day| format!("2026-03-0{day}"));
        let expected = (1..=9).rev().filter(|id| (first..=last).contains(&days[*id as usize - 1]));
        let rows = home.run_json(&["payments", "list", "--since", &since, "--until", &until]);
        assert_eq!(get_payment_ids(&rows), expected.collect::<Vec<i64>>(), "{since} to {until}");
    }
}

#[test]
fn payments_list_applies_filters_and_restricts_agent_to_its_payments() {
    let home = TestHome::with_policy("");
    let mut payments = [
        PaymentFixture::new("seller.test", 1, "2026-03-01T23:59:59Z".parse().unwrap()).with_receipt("0xa"),
        PaymentFixture::new("api.seller.test", 1, "2026-03-02T00:00:00Z".parse().unwrap()),
        PaymentFixture::new("reseller.test", 1, minutes_ago(1)),
    ];
    payments[2].request.principal.agent = "ann".parse().unwrap();
    payments[2].request.path = "+1+1,\"\n".into();
    home.insert_payments(&payments);

    for (filter, expected) in [
        ("--host Seller.test", &[2, 1][..]),
        ("--agent ann", &[3]),
        ("--state settled", &[1]),
        ("--undelivered --agent default", &[2]),
        ("--until 2026-03-01", &[1]),
        ("--since 2026-03-02", &[3, 2]),
        ("--since 1h", &[3]),
    ] {
        let args: Vec<_> = ["payments", "list"].into_iter().chain(filter.split(' ')).collect();
        assert_eq!(get_payment_ids(&home.run_json(&args)), expected, "{filter}");
    }

    let csv = home.run(&["payments", "list", "--csv"]).assert_exit_code(0).stdout;
    let rows: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!(rows.len(), 3);
    assert_eq!(&rows[0][4], "'+1+1,\"\\n");
    assert_eq!(&rows[0][5], "0.01");

    let list_args =
        ["run", "--no-isolate", "--agent", "ann", "--", env!("CARGO_BIN_EXE_sentinel"), "payments", "list", "--json"];
    let list_ids_as_agent =
        |filter: &[&str]| get_payment_ids(&home.run(&[&list_args, filter].concat()).assert_exit_code(0).parse_json());
    assert_eq!(list_ids_as_agent(&["--all"]), [3]);
    assert_eq!(list_ids_as_agent(&["--agent", "default"]), Vec::<i64>::new());
}

#[test]
fn export_includes_each_payment_once() {
    let home = TestHome::with_policy("");
    let mut fixture = PaymentFixture::new("seller.test", 1, minutes_ago(1));
    home.write_ledger(|ledger| {
        for deadline in 0..2001 {
            fixture.payment.valid_before = Some(deadline);
            fixture.write_to_ledger(ledger)?;
        }
        Ok(())
    });

    assert_eq!(get_payment_ids(&home.run_json(&["payments", "list", "--all"])), (1..=2001).rev().collect::<Vec<_>>());
    assert_eq!(home.run(&["payments", "list", "--csv"]).stdout.lines().count(), 2002);
}

#[tokio::test(flavor = "multi_thread")]
async fn policy_replay_reports_differences_in_usd() {
    let rules = format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.3\n");
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&rules);
    home.insert_payments(&[PaymentFixture::new("seller.test", 25, minutes_ago(2 * 24 * 60))]);
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let unknown_host_url = seller.url("stranger.test/a");

    for _ in 0..3 {
        assert_eq!(send_payment_cents(&client, &unknown_host_url, 3).await, "unknown_trial_exceeded");
    }

    let approval_id = send_payment(&client, &unknown_host_url, &sign_payment_cents(5)).await.approval_id();
    home.run_as_admin(&["approve", &approval_id]);
    assert_eq!(send_payment_cents(&client, &unknown_host_url, 5).await, "200");

    for expected in ["200", "200", "daily_budget_exceeded"] {
        assert_eq!(send_payment_cents(&client, &seller.url("seller.test/a"), 10).await, expected);
    }

    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(send_payment_cents(&client, &unknown_host_url, 1).await, "paused");

    let proposed_path = home.file_path("proposed.toml");
    let replay_policy = |rules: &str| {
        fs::write(&proposed_path, rules).unwrap();
        let report = home.run_json(&["policy", "replay", proposed_path.to_str().unwrap()]);
        // `newly_asked` totals the payments that the proposed policy would hold for approval.
        ["paid", "would_pay", "newly_blocked", "newly_asked", "newly_paid", "still_refused", "not_replayed"]
            .map(|category| report[category]["usd"].as_str().unwrap().to_owned())
    };

    assert_eq!(replay_policy(&rules), ["0.50", "0.50", "0.00", "0.00", "0.00", "0.13", "0.01"]);
    assert_eq!(
        replay_policy("payments.strategy = 'explorer'"),
        ["0.50", "0.63", "0.00", "0.00", "0.13", "0.00", "0.01"]
    );
    assert_eq!(replay_policy("# The defaults."), ["0.50", "0.05", "0.00", "0.45", "0.00", "0.13", "0.01"]);
    assert_eq!(replay_policy(&rules.replace("0.3", "0.2")), ["0.50", "0.15", "0.35", "0.00", "0.00", "0.13", "0.01"]);

    let stdout =
        home.run(&["policy", "replay", proposed_path.to_str().unwrap(), "--since", "1h"]).assert_exit_code(0).stdout;
    let normalized = stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        normalized.contains("newly blocked 0.10 1 seller.test daily_budget_exceeded What a replay cannot"),
        "{stdout}"
    );
}

/// Writes `text` to a file and runs `x402-receipt ingest` on it with `options`.
fn ingest_receipts(home: &TestHome, text: &str, options: &[&str]) -> CommandOutput {
    let file = home.file_path("receipts.jsonl");
    fs::write(&file, text).unwrap();
    home.run(&[&["--json", "x402-receipt", "ingest", "--file", file.to_str().unwrap()], options].concat())
}

#[test]
fn ingested_receipt_counts_once_and_never_refunds_budget() {
    let home = TestHome::with_policy("");
    home.insert_payments(&[PaymentFixture::new("seller.test", 1, minutes_ago(0)).with_receipt("0xAA")]);
    let receipts = [
        json!({ "success": false, "transaction": "0xaa", "network": "base-sepolia" }),
        json!({ "endpoint": "https://a.test/x?key=private", "amountUSDC": 0.02, "transactionHash": "0xBB" }),
        json!({ "domain": "a.test", "amount": "40000", "network": "base", "settlementStatus": "failed" }),
        json!({ "domain": "b.test", "amountUSDC": "1000", "settled": true, "settledAt": "2026-03-01T10:00:00Z" }),
    ];
    let lines = receipts.each_ref().map(Value::to_string).join("\n");
    let build_report = |added, repeated, in_ledger, usd| -> Value {
        json!({ "added": added, "repeated": repeated, "in_ledger": in_ledger, "added_usd": usd })
    };

    assert_eq!(ingest_receipts(&home, &lines, &[]).parse_json(), build_report(3, 0, 1, "1000.06"));

    // The same receipts, as a JSON array with a byte order mark, add nothing.
    let array = format!("\u{feff}{:#}", json!(receipts));
    assert_eq!(ingest_receipts(&home, &array, &[]).parse_json(), build_report(0, 3, 1, "0.00"));

    let header = encode_json_header(&json!({ "success": true, "transaction": "0xbb" }));
    let output = ingest_receipts(&home, &header, &["--domain", "a.test", "--amount", "0.01"]);
    assert_eq!(output.parse_json(), build_report(0, 1, 0, "0.00"));
    assert_eq!(home.get_daily_spend(), "0.07");

    let summary = home.run_json(&["x402-receipt", "summary"]);
    let rows = home.run_json(&["x402-receipt", "list"]);
    assert_eq!(summary["hosts"]["a.test"], json!({ "count": 2, "usd": "0.06" }));
    assert_eq!(rows[1]["path"], "/x");
    assert_eq!(rows[1]["status"], "settled");
}

#[test]
fn reports_line_of_invalid_receipt_and_ingests_nothing() {
    let home = TestHome::with_policy("");
    for (invalid_receipt, expected_message) in [
        (r#"{"domain": "a.test", "amountUSDC": -1}"#, "amountUSDC: \"-1\" is not an amount"),
        (r#"{"domain": "a.test", "amount": "0.01", "network": "base"}"#, "amount: \"0.01\""),
        (r#"{"domain": "a.test", "amount": "500"}"#, "amount: its token is not known"),
        (r#"{"domain": "a.test", "amountUSDC": 1, "amountUSDC": 0}"#, "duplicate field"),
        (
            r#"{"domain": "a.test", "amountUSDC": 1, "settledAt": "2999-01-01T00:00:00Z"}"#,
            "the receipt is dated in the future",
        ),
        (r#"{"domain": "a.test"}"#, "the receipt states no amount"),
        (r#"{"amountUSDC": 1}"#, "the receipt names no host"),
        (r#"{"domain": "a.te"#, "not valid JSON"),
        ("7", "a receipt must be a JSON object"),
    ] {
        let text = format!("{}\n\n{invalid_receipt}", json!({ "domain": "a.test", "amountUSDC": 1 }));
        let output = ingest_receipts(&home, &text, &[]);
        let error: Value = serde_json::from_str(&output.assert_exit_code(1).stderr).unwrap();
        assert!(error["error"].as_str().unwrap().contains(&format!("receipts.jsonl:3: {expected_message}")), "{error}");
    }
    assert_eq!(home.get_daily_spend(), "0.00");
}
