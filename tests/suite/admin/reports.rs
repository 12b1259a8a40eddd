//! Reports on the admin port, compared with the output of the equivalent commands.

use sentinel_core::refusal::RefusalCode;
use serde_json::{Value, json};

use crate::support::{
    SeededRng,
    binary::TestHome,
    payment_fixture::{PaymentFixture, minutes_ago},
    project::TestProject,
    x402::TestResponse,
};

/// Returns `field` of each element of the JSON array `rows`.
fn get_column(rows: &Value, field: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn history_sums_spend_by_day_and_host() {
    let home = TestHome::with_policy("");
    let minutes_per_day = 24 * 60;
    home.insert_payments(&[
        PaymentFixture::new("old.test", 99, minutes_ago(9 * minutes_per_day)),
        PaymentFixture::new("a.test", 3, minutes_ago(4 * minutes_per_day)).with_receipt("0x1"),
        PaymentFixture::new("b.test", 20, minutes_ago(2 * minutes_per_day)),
        PaymentFixture::new("a.test", 4, minutes_ago(2 * minutes_per_day)).with_receipt("0x2"),
    ]);
    let (_ui, admin) = home.start_ui(&[]);

    let history = admin.get("history?days=7").await;
    let list_nonzero_days = |series: &Value| {
        series["daily_usd"].as_array().unwrap().iter().filter(|usd| *usd != "0.00").cloned().collect::<Value>()
    };
    assert_eq!(history["total"], json!({ "usd": "0.27", "payments": 3 }));
    assert_eq!(list_nonzero_days(&history), json!(["0.03", "0.24"]));
    assert_eq!(get_column(&history["hosts"], "name"), ["b.test", "a.test"]);
    assert_eq!(list_nonzero_days(&history["hosts"][1]), json!(["0.03", "0.04"]));
    // `at_least` is true if there were too many undelivered payments to sum, so that `usd` is a lower bound.
    assert_eq!(history["undelivered"], json!({ "usd": "0.20", "payments": 1, "at_least": false }));
    assert_eq!(admin.get("undelivered").await["payments"], home.run_json(&["payments", "list", "--undelivered"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn pagination_returns_each_decision_once() {
    let home = TestHome::with_policy("");
    let mut rng = SeededRng(10);
    let start_time = minutes_ago(0);
    let mut fixture = PaymentFixture::new("a.test", 1, start_time);
    home.write_ledger(|ledger| {
        for number in 0..60_u8 {
            // Many records share a timestamp, and timestamps are not monotonic.
            fixture.timestamp = start_time - jiff::SignedDuration::from_secs(rng.next_below(3) as i64);
            fixture.request.path = format!("/{number}");
            fixture.payment.fingerprint = [number; 32].into();
            if rng.next_below(2) == 0 {
                fixture.write_to_ledger(ledger)?;
            } else {
                let refusal = RefusalCode::Paused.with_message("Paused.");
                ledger.record_refusal(&fixture.request, None, &refusal, fixture.timestamp)?;
            }
        }
        Ok(())
    });
    let (_ui, admin) = home.start_ui(&[]);

    for limit in [1, 7, 60, 500] {
        let mut request_numbers = Vec::new();
        let mut cursor = Some(String::new());
        while let Some(cursor_query) = cursor {
            let page = admin.get(&format!("decisions?limit={limit}{cursor_query}")).await;
            for decision in page["decisions"].as_array().unwrap() {
                let path = decision.get("payment").unwrap_or(&decision["refusal"])["path"].as_str().unwrap();
                request_numbers.push(path[1..].parse::<u8>().unwrap());
            }
            let format_parameter = |(name, id): (&String, &Value)| id.as_i64().map(|id| format!("&{name}={id}"));
            cursor = page["next"].as_object().map(|next| next.iter().filter_map(format_parameter).collect());
        }

        request_numbers.sort();
        assert_eq!(request_numbers, Vec::from_iter(0..60), "{limit}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn csv_export_matches_cli_and_escapes_formulas() {
    let home = TestHome::with_policy("");
    let mut fixture = PaymentFixture::new("a.test", 1, minutes_ago(1)).with_receipt("=HYPERLINK(\"x\")");
    // The export spans more than one page.
    home.write_ledger(|ledger| {
        for number in 0..2100_u64 {
            fixture.payment.fingerprint = alloy_primitives::U256::from(number).into();
            fixture.write_to_ledger(ledger)?;
        }
        Ok(())
    });
    let (_ui, admin) = home.start_ui(&[]);

    let response = TestResponse::fetch(admin.build_request("GET /api/payments.csv?host=a.test")).await;
    let csv = String::from_utf8(response.body.into()).unwrap();
    assert!(csv == home.run(&["payments", "list", "--csv"]).assert_exit_code(0).stdout);
    assert_eq!(csv.matches("\"'=HYPERLINK").count(), 2100);

    let page = admin.get("payments?limit=2&before=3").await;
    assert_eq!(get_column(&page["payments"], "id"), [2, 1]);
    assert_eq!(admin.get("payments?host=b.test").await, json!({ "payments": [], "next": null }));
}

#[tokio::test(flavor = "multi_thread")]
async fn policy_endpoints_redact_secrets_and_checks_match_cli() {
    let home = TestHome::with_policy(
        "network.parent_proxy = 'http://user:hunter2@parent.test:1'
         payments.denied_domains = ['*.casino.test']
         commands.allowed = ['curl -u me:hunter2 a.test']
         agents.coder = { token = 'hunter2', max_daily = 0.01 }
         rpc.'eip155:1' = 'https://node.test/hunter2'
         routes = [{ name = 'r', endpoints = [{ url = 'https://a.test/hunter2hunter2hunter2/', secret = 'hunter2' }] }]
         mcp.upstreams = [{ id = 'm', command = 'm', args = ['hunter2'], env = { KEY = 'hunter2' } }]",
    );
    let (_proxy, admin) = home.start_proxy_with_admin(&[]);

    let policy = admin.get("policy").await;
    let routes = admin.get("routes").await;
    let status = admin.get("status").await;
    assert!(!format!("{policy}{routes}{status}").contains("hunter2"), "{policy}{routes}");
    assert_eq!(policy["policy"]["payments"]["denied_domains"]["first"], json!(["*.casino.test"]));
    assert_eq!(routes[0]["endpoints"][0]["url"], "https://a.test/*");
    assert_eq!(status["spend"]["agents"][0]["name"], "coder");

    let unknown_agent_request = json!({ "payment": { "domain": "a.test", "amount_usd": "0.02", "agent": "codr" } });
    assert_eq!(
        admin.post("check", unknown_agent_request).await.parse_json()["message"],
        "name one of the policy's agents: coder"
    );

    let payment = json!({ "payment": { "domain": "a.test", "amount_usd": "0.02", "agent": "coder" } });
    for (check_request, command, decision) in [
        (payment, vec!["check-payment", "--domain", "a.test", "--amount", "0.02", "--agent", "coder"], "block"),
        (json!({ "command": "git push" }), vec!["check-command", "git push"], "approval_required"),
        (json!({ "command": "sentinel ui" }), vec!["check-command", "sentinel ui"], "block"),
        (json!({ "read": ".env" }), vec!["check-file", "--path", ".env"], "block"),
        (json!({ "host": "a.test" }), vec!["check-network", "--domain", "a.test"], "allow"),
    ] {
        let verdict = admin.post("check", check_request).await.parse_json();
        assert_eq!(verdict, home.run(&[&["--json"], &command[..]].concat()).parse_json());
        assert_eq!(verdict["decision"], decision);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn plan_endpoints_report_evidence_and_staleness() {
    let project = TestProject::with_files(&[("app", "good")]);
    let (_ui, admin) = project.home.start_ui(&["--project", project.root().to_str().unwrap()]);

    assert_eq!(admin.get("plans").await["plans"], json!([]));
    assert!(!project.file_path(".sentinel").exists());

    let steps = json!([{ "title": "Mend", "verify_command": "grep good app" }, { "title": "Tell" }]).to_string();
    for args in [
        &["plan", "create", "Ship", "--steps", &steps][..],
        &["plan", "verify", "1"],
        &["step", "1", "completed", "done"],
    ] {
        project.run(args).assert_exit_code(0);
    }

    let page = admin.get("plans/plan/ship?limit=1").await;
    assert_eq!(page["steps"][0]["run"]["stdout"], "good\n");
    assert_eq!(page["next"], 1);
    assert_eq!(admin.get("plans/plan/ship?after=1").await["steps"][0]["step"]["title"], "Tell");
    assert_eq!(admin.get("plans").await["items"][0]["verdict"], "proven");

    project.write_file("app", "changed");
    assert_eq!(admin.get("plans").await["items"][0]["verdict"], "stale");
}
