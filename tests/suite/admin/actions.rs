//! Owner actions on the admin port, and their effect on the proxy.

use serde_json::json;

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    x402::*,
};

#[tokio::test(flavor = "multi_thread")]
async fn approval_endpoints_match_cli_commands() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let (_ui, admin) = home.start_ui(&[]);
    let client = proxy.build_client();

    for (host, action, body, expected_outcomes) in [
        ("once", "approve", json!({}), ["200", "unknown_trial_exceeded", "unknown_trial_exceeded"]),
        ("allowed", "approve", json!({ "up_to": "0.20", "for": "2h" }), ["200", "200", "unknown_trial_exceeded"]),
        ("trusted", "approve", json!({ "trust": true }), ["200"; 3]),
        ("denied", "deny", json!({}), ["approval_denied"; 3]),
    ] {
        let url = seller.url(&format!("{host}.test/report?price=100000"));
        let id = send_get(&client, &url).await.approval_id();
        assert_eq!(admin.get("approvals").await, home.run_json(&["approvals"]));

        // A rejected approval changes neither the approval request nor the policy.
        let insufficient_approval =
            admin.post(&format!("approvals/{id}/approve"), json!({ "up_to": "0.09", "trust": true })).await;
        assert_eq!(insufficient_approval.status, 409);
        assert_eq!(send_get(&client, &url).await.approval_id(), id);

        assert_eq!(admin.post(&format!("approvals/{id}/{action}"), body).await.status, 200);

        for expected in expected_outcomes {
            assert_eq!(fetch_with_payment(&client, &url).await.outcome_code(), expected, "{host}");
        }
    }

    assert_eq!(admin.post("approvals/ffffff0/approve", json!({})).await.status, 404);
    let payment_details = admin.get("payments/1").await;
    // `basis` is the reason that the payment was allowed.
    assert_eq!([&payment_details["approval"]["state"], &payment_details["payment"]["basis"]], ["used", "approval"]);
    // `presentations` is the number of requests that carried this authorization.
    assert_eq!(payment_details["repeats"]["presentations"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn pauses_and_resumes_while_policy_is_invalid() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.max_daily = 7");
    let proxy = home.start_proxy();
    let (_ui, admin) = home.start_ui(&[]);

    // `policy_fault` is the error message from loading an invalid policy file.
    assert_eq!(admin.get("status").await["policy_fault"], json!(null));
    home.write_policy("payments.max_dayly = 9");
    for (action, expected) in [("pause", "paused"), ("resume", "200")] {
        assert_eq!(admin.post(action, json!({})).await.status, 200);
        assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("shop.test/"), 1).await, expected);
    }

    let status = admin.get("status").await;
    assert!(status["policy_fault"].as_str().unwrap().contains("max_dayly"));
    assert_eq!(status["spend"]["max_daily_usd"], "7.00");
}

#[tokio::test(flavor = "multi_thread")]
async fn revoked_mandate_covers_no_payment() {
    let signer = sentinel_core::payment::evm::EvmSigner::new([1; 32]).unwrap().address();
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&format!("payments.mandate_signers = ['{signer}']"));
    let mut create_command = home.build_command(&["mandate", "create", "--cap", "1", "--domains", "shop.test"]);
    CommandOutput::capture(create_command.env("SENTINEL_MANDATE_KEY", "01".repeat(32))).assert_exit_code(0);
    let (proxy, admin) = home.start_proxy_with_admin(&[]);

    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("shop.test/"), 5).await, "200");
    let mandates = admin.get("mandates").await;
    assert_eq!(mandates, home.run_json(&["mandate", "list"]));
    assert_eq!(mandates[0]["spent_usd"], "0.05");

    assert_eq!(admin.post(&format!("mandates/{}/revoke", "0".repeat(64)), json!({})).await.status, 404);
    let revoked = admin.post(&format!("mandates/{}/revoke", mandates[0]["id"].as_str().unwrap()), json!({})).await;
    assert_eq!(revoked.parse_json()["status"], "revoked");
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("shop.test/"), 5).await, "unknown_trial_exceeded");
}
