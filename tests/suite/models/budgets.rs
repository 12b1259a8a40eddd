//! Model budgets, and requests that could bypass them.

use std::fs;

use super::*;
use crate::support::{
    raw::{ManualOrigin, RawHttpConnection},
    x402::*,
};

/// Returns a policy with the test model's price and a daily model budget of `limit` USD.
fn format_budget_policy(limit: &str) -> String {
    format!("{PRICE_POLICY}models.max_daily = {limit}\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn exhausted_model_budget_rejects_calls_in_every_proxy_but_not_payments() {
    let rules = "agents.ann = { token = 'a', model_max_daily = 0.15 }\nagents.bob.token = 'b'";
    let origin = start_provider(OriginProtocol::Http2).await;
    let home = TestHome::with_policy(&(format_budget_policy("0.3") + rules));
    let first_proxy = home.start_proxy();
    let second_proxy = home.start_proxy();
    let url = origin.url(CHAT_ENDPOINT);
    let ann = first_proxy.build_client_with("ann:a@", "h2");
    let bob = second_proxy.build_client_with("bob:b@", "http/1.1");

    for expected in ["200", "200", "agent_model_budget_exceeded"] {
        assert_eq!(call_model(&ann, &url, "m").await, expected);
    }
    assert_eq!(call_model(&bob, &url, "x").await, "model_unpriced");
    assert_eq!(call_model(&bob, &url, "m").await, "200");

    let refusal = TestResponse::fetch(bob.post(&url).json(&build_chat_request("m"))).await;
    assert_eq!(refusal.status, 403);
    assert_eq!(refusal.parse_json()["code"], "model_budget_exceeded");
    assert_eq!(refusal.parse_json()["message"], "Today's model budget of 0.30 USD is spent: calls have cost 0.30 USD.");
    assert_eq!(origin.received_requests().len(), 3);

    let non_model_request = bob.post(origin.url("a.test/channels/1/messages")).json(&json!({ "content": "hi" }));
    assert_eq!(TestResponse::fetch(non_model_request).await.outcome_code(), "200");
    assert_eq!(fetch_with_payment(&bob, &MockOrigin::start_seller().await.url("a.test/")).await.outcome_code(), "200");

    let spend = home.run(&["spend"]).assert_exit_code(0).stdout;
    assert!(
        spend.contains("Models: 0.30 of 0.30 USD in 3 model calls\n  ann: 0.20 of 0.15 USD in 2 model calls"),
        "{spend}"
    );
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_unpriced_or_unmetered_calls_before_sending() {
    let origin = start_provider(OriginProtocol::Http2).await;
    let provider_rule = format!("models.providers.own = {{ base_url = '{}', model = 'm' }}", origin.url("own.test/v1"));
    let home = TestHome::with_policy(&(format_budget_policy("5") + &provider_rule));
    let proxy = home.start_proxy();
    let client = proxy.build_client_with("", "h2");

    let priced = build_chat_request("m").to_string().into_bytes();
    let unpriced = build_chat_request("x").to_string().into_bytes();
    let large_unpriced =
        set_json_pointer(build_chat_request("x"), "/messages", "x".repeat(2 << 20)).to_string().into_bytes();

    for (target, encoding, body, expected_code) in [
        ("a.test//V1/%6dessages/", "identity", unpriced.clone(), "model_unpriced"),
        (CHAT_ENDPOINT, "gzip", compress_gzip(&unpriced), "model_unpriced"),
        (CHAT_ENDPOINT, "identity", large_unpriced, "model_unpriced"),
        (CHAT_ENDPOINT, "compress", priced.clone(), "model_unmetered"),
        (CHAT_ENDPOINT, "identity", br#"{"model":"m","messages":[],"model":"x"}"#.into(), "model_unmetered"),
        ("a.test/v1/responses", "identity", br#"{"model":"m","input":"","background":true}"#.into(), "model_unmetered"),
        ("a.test/v1/messages/batches", "identity", b"{}".into(), "model_unmetered"),
        ("own.test/v1/responses", "identity", br#"{"prompt":{"id":"stored"}}"#.into(), "model_unmetered"),
        ("own.test/v1/images/generations", "identity", priced.clone(), "model_unmetered"),
    ] {
        let request = client.post(origin.url(target)).header("content-encoding", encoding).body(body);
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), expected_code, "{target} {encoding}");
    }

    let mut connection = RawHttpConnection::open(&proxy, &origin).await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
    connection.send_request_head("GET /v1/realtime?model=m", upgrade).await;
    assert_eq!(connection.read_message().await.outcome_code(), "model_unmetered");
    assert_eq!(origin.connection_count(), 0);

    let compressed =
        client.post(origin.url(CHAT_ENDPOINT)).header("content-encoding", "gzip").body(compress_gzip(&priced));
    assert_eq!(TestResponse::fetch(compressed).await.outcome_code(), "200");
    assert_eq!(origin.received_requests()[0].body(), &compress_gzip(&priced));
    assert_eq!(call_model(&client, &origin.url("own.test/v1/messages/count_tokens"), "x").await, "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn aborts_streaming_body_at_rejected_model_name() {
    let manual_origin = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy(&format_budget_policy("5"));
    let proxy = home.start_proxy();

    let mut client = RawHttpConnection::open(&proxy, &manual_origin.origin).await;
    client.send_request_head("POST /v1/messages", "Transfer-Encoding: chunked\r\n").await;
    client.send_chunk(r#"{"messages":[],"#).await;
    let (mut server, _) = manual_origin.accept_request().await;
    assert_eq!(server.read_chunk().await, br#"{"messages":[],"#);

    client.send_chunk(r#""model":"x"}"#).await;
    assert_eq!(client.read_message().await.outcome_code(), "model_unpriced");
    assert!(server.read_to_end().await.unwrap_or_default().is_empty());
    wait_for_call_count(&home, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn monitor_mode_records_verdict_and_forwards_call() {
    let origin = start_provider(OriginProtocol::Http2).await;
    let home = TestHome::with_policy(&(format_budget_policy("0") + "mode = 'monitor'"));
    let proxy = home.start_proxy();
    assert_eq!(call_model(&proxy.build_client(), &origin.url(CHAT_ENDPOINT), "m").await, "200");
    assert_eq!(proxy.wait_for_log_event("code", "model_budget_exceeded")["forwarded"], true);
    assert_eq!(wait_for_call_count(&home, 1)["total"]["model_usd"], "0.10");
}

#[tokio::test(flavor = "multi_thread")]
async fn ledger_outage_rejects_only_budgeted_calls_and_loses_no_usage() {
    let rules = "agents.ann = { token = 'a', model_max_daily = 5 }\nagents.bob.token = 'b'";
    let origin = start_provider(OriginProtocol::Http2).await;
    let home = TestHome::with_database(None, &format!("{PRICE_POLICY}{rules}"));
    let proxy = home.start_proxy();
    let url = origin.url(CHAT_ENDPOINT);

    let [ann, bob] = ["ann:a@", "bob:b@"].map(|agent| proxy.build_client_with(agent, "h2"));
    fs::rename(home.file_path("ledger.db"), home.file_path("away")).unwrap();
    for _ in 0..2 {
        assert_eq!(call_model(&bob, &url, "m").await, "200");
        assert_eq!(call_model(&ann, &url, "m").await, "ledger_unavailable");
    }

    fs::rename(home.file_path("away"), home.file_path("ledger.db")).unwrap();
    assert_eq!(call_model(&ann, &url, "m").await, "200");
    assert_eq!(format_rows(&wait_for_call_count(&home, 3)["agents"], &["name", "model_usd"]), ["bob 0.20", "ann 0.10"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_budgeted_calls_when_ledger_writes_fail() {
    let origin = start_provider(OriginProtocol::Http2).await;
    let home = TestHome::with_database(None, &format_budget_policy("5"));
    let proxy = home.start_proxy();
    let url = origin.url(CHAT_ENDPOINT);

    let execute_sql =
        |sql| rusqlite::Connection::open(home.file_path("ledger.db")).unwrap().execute_batch(sql).unwrap();
    execute_sql("CREATE TRIGGER full BEFORE INSERT ON model_totals BEGIN SELECT raise(ABORT, 'full'); END");
    for expected in ["200", "ledger_unavailable", "ledger_unavailable"] {
        assert_eq!(call_model(&proxy.build_client(), &url, "m").await, expected);
    }

    execute_sql("DROP TRIGGER full");
    assert_eq!(call_model(&proxy.build_client(), &url, "m").await, "200");
    assert_eq!(wait_for_call_count(&home, 2)["total"]["model_usd"], "0.20");
}

#[tokio::test(flavor = "multi_thread")]
async fn limits_concurrent_budgeted_calls_to_64() {
    let barrier = std::sync::Arc::new(tokio::sync::Barrier::new(64));
    let origin = MockOrigin::start_streaming(OriginProtocol::Http2, move |_| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            Ok(Response::new(build_full_body(build_chat_reply(&json!("m")).to_string())))
        }
    })
    .await;
    let home = TestHome::with_policy(&format_budget_policy("0.1"));
    let proxy = home.start_proxy();
    let url = origin.url(CHAT_ENDPOINT);
    let client = proxy.build_client();

    let outcomes = futures_util::future::join_all((0..80).map(|_| call_model(&client, &url, "m"))).await;
    let count_outcomes = |outcome| outcomes.iter().filter(|actual| *actual == outcome).count();
    assert_eq!([count_outcomes("200"), count_outcomes("model_budget_exceeded")], [64, 16]);
}
