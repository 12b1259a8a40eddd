//! Tests the MCP server and proxy with the official MCP clients, and with a paid tool on the official x402 SDK.

use serde_json::{Value, json};

use crate::{
    harness::{
        buyer::{PurchaseResults, SdkBuyer},
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::{SELLER_URL, SdkSeller},
        server::ExternalServer,
    },
    support::{binary::TestHome, origin::OriginProtocol},
};

const TEN_CENT_BUDGET_POLICY: &str = "payments.max_daily = 0.1";

fn get_script_path(name: &str) -> String {
    format!("{SOURCE_DIRECTORY}/sdk/{name}")
}

/// Makes `calls` to the stdio server `server_argv` with the official client, and returns its tools and results.
fn run_client_session(environment: &InteropEnvironment, home: &TestHome, calls: &Value, server_argv: &[&str]) -> Value {
    let client_script = get_script_path("mcp-client.mjs");
    let calls = calls.to_string();
    environment
        .run_with_home(home, &[&["node", &client_script, &calls], server_argv].concat())
        .assert_exit_code(0)
        .parse_json()
}

/// Writes `servers.json` with one stdio seller. Only the egress proxy resolves the host of its facilitator.
fn write_server_config(environment: &InteropEnvironment) {
    let facilitator_url = format!("{SELLER_URL}/facilitator");
    let seller = json!({ "command": "python", "args": [get_script_path("mcp_seller.py"), "stdio", facilitator_url] });
    environment.write_file("servers.json", json!({ "mcpServers": { "weather": seller } }).to_string());
}

#[test]
fn official_client_lists_and_calls_every_tool() {
    let environment = InteropEnvironment::new();
    environment.write_file("notes.txt", "done");
    let calls = json!([
        ["sentinel_scan_path", {}],
        ["sentinel_check_x402_payment", { "domain": "api.exa.ai", "amountUSDC": 0.01 }],
        ["sentinel_recommend_x402_service", { "category": "web_search", "maxPriceUSDC": 0.05 }],
        ["sentinel_route_x402_service", { "category": "web_search" }],
        ["sentinel_list_service_categories", {}],
        ["sentinel_parse_x402_receipt", { "receipt": { "success": true, "transaction": "0xabc" } }],
        ["sentinel_score_x402_domain", { "domain": "api.exa.ai" }],
        ["sentinel_check_command", { "command": "ls" }],
        ["sentinel_check_file", { "path": "notes.txt", "operation": "write" }],
        ["sentinel_check_network", { "domain": "seller.test" }],
        ["sentinel_snapshot", {}],
        ["sentinel_plan", { "action": "create", "goal": "Notes", "steps": [{ "title": "Write", "verify_command": "grep -q done notes.txt" }] }],
        ["sentinel_verify", { "step": 1 }],
        ["sentinel_step", { "step": 1, "state": "completed", "result": "written" }],
        ["sentinel_claim", { "claim": "It reads well", "evidence": "I read it" }],
        ["sentinel_map", { "action": "create", "text": "More notes" }],
        ["sentinel_memory", { "action": "set", "key": "a", "value": "b" }],
        ["sentinel_swd_apply", { "actions": [{ "path": "new.txt", "operation": "CREATE", "description": "New", "content": "a" }] }],
        ["sentinel_status", {}],
        ["sentinel_spend", {}],
    ]);

    let report = run_client_session(&environment, &TestHome::with_policy(""), &calls, &["sentinel", "mcp"]);

    let calls = calls.as_array().unwrap();
    let listed_tools = report["tools"].as_array().unwrap();
    assert_eq!(listed_tools.len(), calls.len());
    for (call, result) in calls.iter().zip(report["results"].as_array().unwrap()) {
        assert!(listed_tools.contains(&call[0]) && result["isError"] == false, "{call}: {result}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn official_client_accepts_merged_tool_lists_and_refusals() {
    let seller = SdkSeller::start().await;
    let environment = InteropEnvironment::new();
    write_server_config(&environment);
    let calls = json!([
        ["read_file", { "path": "a" }],
        ["read_file", { "path": ".env" }],
        ["sentinel_check_file", { "path": ".env" }],
    ]);
    let home = seller.create_home("mcp.expose_sentinel_tools = true");

    let report =
        run_client_session(&environment, &home, &calls, &["sentinel", "mcp", "proxy", "--config", "servers.json"]);

    let get_result_text = |index: usize| report["results"][index]["content"][0]["text"].as_str().unwrap();
    assert_eq!(get_result_text(0), "The text of a", "{report}");
    assert!(get_result_text(1).contains("sentinel_refused"), "{report}");
    assert!(get_result_text(2).contains("block"), "{report}");
}

/// Spends four cents over HTTP, and then calls a paid tool twenty times concurrently under `launcher`.
async fn assert_tool_shares_budget_with_http(launcher: &[&str]) {
    let seller = SdkSeller::start().await;
    let environment = InteropEnvironment::new();
    let home = seller.create_home(TEN_CENT_BUDGET_POLICY);
    let proxy = home.start_proxy();
    SdkBuyer::Fetch.run_purchases(&proxy, "/exact", 4, 1).assert_outcomes(&[("paid", 4)]);

    write_server_config(&environment);
    let buyer_argv =
        ["python", &get_script_path("mcp_buyer.py"), "20", "sentinel", "mcp", "proxy", "--config", "servers.json"];
    PurchaseResults::from(environment.run_with_home(&home, &[launcher, &buyer_argv].concat()))
        .assert_outcomes(&[("paid", 6), ("daily_budget_exceeded", 14)]);

    SdkBuyer::Fetch.run_purchases(&proxy, "/exact", 1, 1).assert_outcomes(&[("daily_budget_exceeded", 1)]);
    seller.assert_paid(&home, 10).await;
    assert!(home.wait_for_payments().iter().all(|payment| payment["delivery"] == "delivered"));
}

#[tokio::test(flavor = "multi_thread")]
async fn paid_tool_shares_the_budget_with_http() {
    assert_tool_shares_budget_with_http(&[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn paid_tool_shares_the_budget_with_http_inside_a_run() {
    assert_tool_shares_budget_with_http(&["sentinel", "run", "--"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn paid_tool_over_streamable_http_stops_at_the_budget() {
    for response_format in ["sse", "json"] {
        let seller = SdkSeller::start().await;
        let facilitator = format!("http://127.0.0.1:{}/facilitator", seller.port());
        let server = ExternalServer::start(
            OriginProtocol::Http1,
            &["python", &get_script_path("mcp_seller.py"), response_format, &facilitator],
        )
        .await;
        let home = TestHome::with_policy(&format!(
            "network.hosts.'mcp.test' = '{}'\n{TEN_CENT_BUDGET_POLICY}",
            server.origin.address
        ));
        let proxy = home.start_proxy();

        let purchases = InteropEnvironment::new()
            .run_through_proxy(&proxy, &["python", &get_script_path("mcp_buyer.py"), "20", "https://mcp.test/mcp"]);

        PurchaseResults::from(purchases).assert_outcomes(&[("paid", 10), ("daily_budget_exceeded", 10)]);
        seller.assert_paid(&home, 10).await;
        assert!(
            home.wait_for_payments()
                .iter()
                .all(|payment| payment["state"] == "settled" && payment["delivery"] == "delivered")
        );
    }
}
