//! Pins what payments through a proxy produce: refusals, the admin API, metrics, log events, alerts and ledger rows.

use std::time::Duration;

use jiff::Timestamp;
use regex::Regex;
use reqwest::Client;
use rustix::process::Signal;
use serde_json::json;

use super::{
    read_list,
    recorder::Recorder,
    responses::{record_proxy_error, record_response},
    seller::start_seller,
};
use crate::support::{
    admin::AdminTestClient,
    binary::ProxyProcess,
    node::MockEvmNode,
    origin::{MockOrigin, OriginProtocol},
    payment_fixture::{PaymentFixture, minutes_ago},
    x402::{
        ATOMIC_UNITS_PER_CENT, TestResponse, build_offer, encode_json_header, fetch_with_payment, send_get,
        send_payment, sign_offer,
    },
};

/// The mandate signer is the address of the private key 1.
const POLICY: &str = "
    network.denied_domains = ['denied.test']
    payments.trusted_domains = ['seller.test']
    payments.mandate_signers = ['0x7E5F4552091A69125d5DfCb7b8C2659029395Bdf']
    models.max_daily = 20
    telemetry.enabled = true
    agents.bot = { token = 'secret', max_daily = 1, max_per_request = 0.25, model_max_daily = 5 }
    agents.small = { token = 'small-secret', max_daily = 0.01 }
";

#[tokio::test(flavor = "multi_thread")]
async fn payments_and_admin_api_match_snapshot() {
    wait_if_near_utc_midnight().await;
    let seller = start_seller().await;
    let webhook = MockOrigin::start_echo(OriginProtocol::Http1).await;
    let node = MockEvmNode::start().await;
    // The finalized block is 300 seconds behind the clock, so no payment expires on the chain, even on a slow machine.
    node.chain().lag_seconds = 300;
    let endpoints = [seller.url("primary.test/unavailable/"), seller.url("seller.test/fallback/")];
    let mut recorder = Recorder::new(&format!(
        "{POLICY}alerts.webhook = '{}'\nroutes = [{{ name = 'search', endpoints = {endpoints:?} }}]",
        webhook.url("chat.test/hook")
    ));
    let mut variables = vec![("SELLER_URL".to_owned(), seller.url("seller.test/a"))];
    recorder.run_script("payments_setup", &variables);

    let home = &recorder.project.home;
    let project_root = recorder.project.root().to_str().unwrap();
    let (mut proxy, admin) = home.start_proxy_with_admin(&["--project", project_root]);
    recorder.record_json("sentinel proxy", &proxy.startup_info);
    let approval_ids = send_payments(&mut recorder, &proxy, &seller).await;
    // An expired authorization, for `reconcile` to release.
    recorder.project.home.insert_payments(&[PaymentFixture::new("expired.test", 1, minutes_ago(10))]);
    call_admin_api(&mut recorder, &admin, "admin_writes.txt", &approval_ids).await;
    let client = proxy.build_client_with("bot:secret@", "http/1.1");
    for (host, expected) in [("ask0", "200"), ("ask1", "approval_denied"), ("ask2", "200")] {
        assert_eq!(
            fetch_with_payment(&client, &seller.url(&format!("{host}.test/a?price=100000"))).await.outcome_code(),
            expected
        );
    }
    recorder.project.home.wait_for_payments();
    record_metrics(&mut recorder, &admin).await;
    variables.push(("ADMIN_ADDRESS".into(), admin.address.clone()));
    recorder.run_script("payments_health", &variables);

    // Stopping the proxy flushes its alerts, telemetry and log, so that what follows does not depend on timing.
    proxy.wait_for_log_event("event", "budget_warning");
    proxy.send_signal(Signal::TERM);
    assert!(proxy.wait_for_exit().success());
    // `answered` reports the owner's decision on an approval request, and `barred` reports a blocked connection.
    let event_names = [
        "answered",
        "barred",
        "budget_warning",
        "decision",
        "draining",
        "fallback",
        "host_trusted",
        "paused",
        "resumed",
    ];
    recorder.record_log_events(&proxy.log(), &event_names);
    for request in webhook.received_requests() {
        recorder.record_json("webhook", &serde_json::from_slice(request.body()).unwrap());
    }

    let home = &recorder.project.home;
    let (ui, admin) = home.start_ui(&["--project", recorder.project.root().to_str().unwrap()]);
    recorder.record_json("sentinel ui", &ui.startup_info);
    call_admin_api(&mut recorder, &admin, "admin_reads.txt", &approval_ids).await;
    let mandate_id = admin.get("mandates").await[0]["id"].as_str().unwrap().to_owned();
    let revoked = admin.post(&format!("mandates/{mandate_id}/revoke"), json!({})).await;
    record_response(&mut recorder, "POST /api/mandates/{id}/revoke", &revoked);
    ui.wait_for_log_event("event", "mandate_revoked");
    recorder.record_log_events(&ui.log(), &["mandate_revoked"]);
    drop(ui);
    // The script resolves the pending approvals and unknown payments, so those states are recorded first.
    recorder.record_ledger_rows();

    variables.push(("NODE_RULE".into(), node.format_rpc_policy()));
    variables.push(("APPROVAL_IDS".into(), approval_ids.join(" ")));
    variables.push(("PAYMENT_HEADER".into(), encode_json_header(&sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT)))));
    recorder.run_script("payments", &variables);
    recorder.record_ledger_rows();
    recorder.assert_snapshot("payments");
}

/// Sleeps into the next UTC day if this one is about to end, because daily budgets would reset during the test.
async fn wait_if_near_utc_midnight() {
    const SECONDS_PER_DAY: u64 = 24 * 60 * 60;
    const MAX_TEST_DURATION: Duration = Duration::from_mins(3);

    let elapsed_seconds = Timestamp::now().as_second().unsigned_abs() % SECONDS_PER_DAY;
    let remaining = Duration::from_secs(SECONDS_PER_DAY - elapsed_seconds);
    if remaining <= MAX_TEST_DURATION {
        tokio::time::sleep(remaining).await;
    }
}

/// Sends requests with each kind of outcome, and returns the ids of five pending approval requests.
async fn send_payments(recorder: &mut Recorder, proxy: &ProxyProcess, seller: &MockOrigin) -> Vec<String> {
    let client = proxy.build_client_with("bot:secret@", "http/1.1");
    for (target, expected) in [
        ("seller.test/a", "200"),
        ("seller.test/undelivered", "500"),
        ("trial.test/a", "200"),
        ("mandated.test/a?price=50000", "200"),
        ("primary.test/unavailable/a", "200"),
    ] {
        assert_eq!(fetch_with_payment(&client, &seller.url(target)).await.outcome_code(), expected, "{target}");
    }
    let small_client = proxy.build_client_with("small:small-secret@", "http/1.1");
    assert_eq!(fetch_with_payment(&small_client, &seller.url("seller.test/small")).await.outcome_code(), "200");
    call_model(&client, seller, "gpt-4o").await;

    for response in [
        fetch_with_payment(&small_client, &seller.url("seller.test/small-again")).await,
        send_payment(
            &client,
            &seller.url("seller.test/expensive"),
            &sign_offer(&build_offer(100 * ATOMIC_UNITS_PER_CENT)),
        )
        .await,
        send_get(&client, "http://denied.test/").await,
        send_get(&proxy.build_client(), "http://denied.test/").await,
        call_model(&client, seller, "unpriced-model").await,
    ] {
        record_proxy_error(recorder, &response);
    }
    let mut approval_ids = Vec::new();
    for index in 0..5 {
        let response = fetch_with_payment(&client, &seller.url(&format!("ask{index}.test/a?price=100000"))).await;
        record_proxy_error(recorder, &response);
        approval_ids.push(response.approval_id());
    }
    approval_ids
}

async fn call_model(client: &Client, seller: &MockOrigin, model: &str) -> TestResponse {
    let body = json!({ "model": model, "messages": [{ "role": "user", "content": "Hello" }] });
    TestResponse::fetch(client.post(seller.url("model.test/v1/chat/completions")).json(&body)).await
}

/// Sends each `METHOD PATH [BODY]` line of the file `list_name`. In a path, `{N}` stands for `approval_ids[N]`.
async fn call_admin_api(recorder: &mut Recorder, admin: &AdminTestClient, list_name: &str, approval_ids: &[String]) {
    for line in read_list(list_name) {
        let (route, body) = line.split_once(" {").map_or((&*line, None), |(route, body)| (route, Some(body)));
        let mut request_line = route.to_owned();
        for (index, id) in approval_ids.iter().enumerate() {
            request_line = request_line.replace(&format!("{{{index}}}"), id);
        }
        let mut request = admin.build_request(&request_line);
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(format!("{{{body}"));
        }
        record_response(recorder, route, &TestResponse::fetch(request).await);
    }
    record_response(
        recorder,
        "GET /api/status without a token",
        &TestResponse::fetch(admin.build_unauthenticated_request("GET /api/status")).await,
    );
}

/// Records each metric's name, type and labels. The labels of `decisions_total` list every refusal code.
async fn record_metrics(recorder: &mut Recorder, admin: &AdminTestClient) {
    let response = TestResponse::fetch(admin.build_request("GET /metrics")).await;
    assert_eq!(response.status, 200);
    let version = Regex::new(r#"version="[^"]*""#).unwrap();
    for line in String::from_utf8_lossy(&response.body).lines() {
        if line.starts_with("# TYPE") || line.starts_with("# UNIT") {
            recorder.record_line("metric", line);
        } else if !line.starts_with('#') {
            let (series, _value) = line.rsplit_once(' ').unwrap();
            recorder.record_line("metric", &version.replace(series, "version"));
        }
    }
}
