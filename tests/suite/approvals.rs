//! Owner decisions: approvals, allowances (approvals for several payments up to a limit), denials and `sentinel pause`.

use std::{fs, io::Write};

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    terminal::TestPseudoTerminal,
    wait_until,
    x402::*,
};

/// Costs ten cents, which exceeds the trial limit for unknown hosts.
const EXPENSIVE_RESOURCE: &str = "shop.test/report?price=100000";

#[tokio::test(flavor = "multi_thread")]
async fn identical_requests_share_approval_id_and_approval_covers_one_payment() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url(EXPENSIVE_RESOURCE);

    let id = send_get(&client, &url).await.approval_id();
    assert_eq!(send_payment(&client, &url, &sign_payment_cents(10)).await.approval_id(), id);

    let approvals = home.run_json(&["approvals"]);
    assert_eq!(approvals.as_array().unwrap().len(), 1);
    assert_eq!([&approvals[0]["id"], &approvals[0]["state"], &approvals[0]["path"]], [&id, "pending", "/report"]);

    home.run_as_admin(&["approve", &id.to_uppercase()]);
    let mut concurrent_payments = tokio::task::JoinSet::new();
    for _ in 0..16 {
        let client = client.clone();
        let url = url.clone();
        concurrent_payments.spawn(async move { send_payment_cents(&client, &url, 10).await });
    }
    assert_eq!(concurrent_payments.join_all().await.iter().filter(|outcome| *outcome == "200").count(), 1);

    let spend = home.run_json(&["spend"]);
    assert_eq!([&spend["today_usd"], &spend["trial_usd"]], ["0.10", "0.00"]);
    assert!(home.run(&["approve", &id]).assert_exit_code(1).stderr.contains("its payment has been made"));
}

#[tokio::test(flavor = "multi_thread")]
async fn allowance_ends_at_limit_expiry_or_denial() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("shop.test/other");

    let id = send_get(&client, &seller.url(EXPENSIVE_RESOURCE)).await.approval_id();
    assert!(home.run(&["approve", &id, "--up-to", "0.09"]).assert_exit_code(1).stderr.contains("would not cover"));

    home.run_as_admin(&["approve", &id, "--up-to", "0.25", "--for", "24h"]);

    // The allowance covers neither another payee nor another host.
    let other_payee =
        sign_offer(&set_json_pointer(build_offer_cents(5), "/payTo", "0x2222222222222222222222222222222222222222"));
    assert_eq!(send_payment(&client, &url, &other_payee).await.outcome_code(), "unknown_trial_exceeded");
    assert_eq!(send_payment_cents(&client, &seller.url("else.test/"), 5).await, "unknown_trial_exceeded");

    for (cents, expected) in
        [(10, "200"), (12, "200"), (4, "unknown_trial_exceeded"), (3, "200"), (10, "unknown_trial_exceeded")]
    {
        assert_eq!(send_payment_cents(&client, &url, cents).await, expected);
    }

    // Denying an allowance revokes it.
    let id = send_get(&client, &seller.url(EXPENSIVE_RESOURCE)).await.approval_id();
    home.run_as_admin(&["approve", &id, "--up-to", "1"]);
    assert_eq!(send_payment_cents(&client, &url, 10).await, "200");

    home.run(&["deny", &id]).assert_exit_code(0);

    // An allowance of zero seconds has expired before its first use.
    let expiring_id = send_payment(&client, &url, &sign_payment_cents(10)).await.approval_id();
    home.run_as_admin(&["approve", &expiring_id, "--up-to", "1", "--for", "0s"]);
    assert_eq!(send_payment_cents(&client, &url, 10).await, "unknown_trial_exceeded");
    assert_eq!(home.get_daily_spend(), "0.35");
    assert!(home.run(&["approve", &expiring_id]).assert_exit_code(1).stderr.contains("has expired"));
}

#[tokio::test(flavor = "multi_thread")]
async fn trust_applies_to_next_payment_without_bypassing_daily_budget() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.max_daily = 0.3");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url(EXPENSIVE_RESOURCE);

    home.run_as_admin(&["approve", &send_get(&client, &url).await.approval_id(), "--trust"]);
    for expected in ["200", "200", "200", "daily_budget_exceeded"] {
        assert_eq!(fetch_with_payment(&client, &url).await.outcome_code(), expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn held_request_resumes_with_owner_decision() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.approval_wait = '1m'");
    let proxy = home.start_proxy();

    for (host, action, expected) in [("yes.test", "approve", "200"), ("no.test", "deny", "approval_denied")] {
        let client = proxy.build_client();
        let url = seller.url(&format!("{host}/?price=100000"));
        let held_request = tokio::spawn(async move { fetch_with_payment(&client, &url).await });
        let event = proxy.wait_for_log_event("host", host);
        assert_eq!(event["event"], "held");
        assert!(!held_request.is_finished());
        home.run_as_admin(&[action, event["approval_id"].as_str().unwrap()]);
        assert_eq!(held_request.await.unwrap().outcome_code(), expected);
    }

    // Without a decision, the request is rejected when `approval_wait` elapses.
    home.write_policy("payments.approval_wait = '300ms'");
    let outcome = send_payment_cents(&proxy.build_client(), &seller.url("late.test/"), 10).await;
    assert_eq!(outcome, "unknown_trial_exceeded");
    assert_eq!(seller.paid_request_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn pause_rejects_next_payment_in_every_proxy() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxies = [home.start_proxy(), home.start_proxy()];
    let url = seller.url("a.test/free");

    home.run(&["pause"]).assert_exit_code(0);
    home.run(&["resume"]).assert_exit_code(1);
    for client in proxies.each_ref().map(|proxy| proxy.build_client()) {
        assert_eq!(send_payment_cents(&client, &url, 1).await, "paused");
        assert_eq!(send_get(&client, &url).await.body, "gratis");
    }

    home.run(&["resume", "--token-file", home.file_path("admin.token").to_str().unwrap()]).assert_exit_code(0);
    assert_eq!(send_payment_cents(&proxies[1].build_client(), &url, 1).await, "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn approve_requires_terminal_or_admin_token() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let id = send_get(&proxy.build_client(), &seller.url(EXPENSIVE_RESOURCE)).await.approval_id();
    let get_approval_state = || home.run_json(&["approvals"])[0]["state"].clone();

    fs::write(home.file_path("yes"), "y\n").unwrap();
    let piped_output = CommandOutput::capture(
        home.build_command(&["approve", &id]).stdin(fs::File::open(home.file_path("yes")).unwrap()),
    );
    assert!(piped_output.assert_exit_code(1).stderr.contains("only the owner"));

    for wrong_token in ["", "guess"] {
        let mut command = home.build_command(&["approve", &id, "--trust"]);
        CommandOutput::capture(command.env("SENTINEL_ADMIN_TOKEN", wrong_token)).assert_exit_code(1);
    }
    assert!(!fs::read_to_string(home.file_path("sentinel.toml")).unwrap().contains("shop.test"));

    for (input, exit_code, expected) in [("\n", 1, "pending"), ("y\n", 0, "approved")] {
        assert_eq!(get_approval_state(), "pending");
        let mut terminal = TestPseudoTerminal::open();
        terminal.master.write_all(input.as_bytes()).unwrap();
        let mut command = home.build_command(&["approve", &id]);
        let stderr = CommandOutput::capture(command.stdin(terminal.slave())).assert_exit_code(exit_code).stderr;
        assert!(stderr.contains("Approve one payment of 0.10 USD to shop.test within 1h? [y/N]"), "{stderr}");
        assert_eq!(get_approval_state(), expected);
    }

    wait_until("the approval request is logged", || {
        proxy.log().contains(&format!("sentinel approve {id}")).then_some(())
    });
}
