//! Payments inside MCP and A2A messages, between each library's own client and server.

use crate::{
    harness::{
        buyer::PurchaseResults,
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        network::run_with_loopback_only,
        seller::SdkSeller,
    },
    support::{binary::ProxyProcess, x402::TRUSTED_SELLER_POLICY},
};

/// Buys `count` forecasts for `city` through `proxy`.
/// `client_arguments` are CLIENT and FLAG of `sdk/messages/buyer.mjs`.
fn buy_forecasts(proxy: &ProxyProcess, city: &str, count: u64, client_arguments: &[&str]) -> PurchaseResults {
    let script = format!("{SOURCE_DIRECTORY}/sdk/messages/buyer.mjs");
    InteropEnvironment::new()
        .run_through_proxy(proxy, &[&["node", &script, city, &count.to_string()], client_arguments].concat())
        .into()
}

/// Checks the quoted price, a pause, retries, the daily budget and the receipts with one client.
async fn assert_client_is_metered(client_arguments: &[&str]) {
    let seller = SdkSeller::start_script("messages/seller.mjs").await;
    let home = seller.create_home(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.04"));
    let proxy = home.start_proxy();

    buy_forecasts(&proxy, "Oslo", 1, &[client_arguments, &["overpay"]].concat()).assert_outcomes(&[("above_quote", 1)]);

    home.run(&["pause"]).assert_exit_code(0);
    buy_forecasts(&proxy, "Oslo", 1, client_arguments).assert_outcomes(&[("paused", 1)]);
    seller.assert_paid(&home, 0).await;
    home.run_as_admin(&["resume"]);

    // The seller fails twice for this city. The buyer signs three times, and the proxy resends the first authorization.
    let retries = buy_forecasts(&proxy, "Atlantis", 3, client_arguments);
    retries.assert_outcomes(&[("forecast_failed", 2), ("paid", 1)]);
    assert_eq!(retries.signed_count, 3);
    seller.assert_paid(&home, 1).await;

    buy_forecasts(&proxy, "Oslo", 5, client_arguments).assert_outcomes(&[("paid", 3), ("daily_budget_exceeded", 2)]);
    seller.assert_paid(&home, 4).await;
    let payments = home.wait_for_payments();
    assert_eq!(payments.len(), 4);
    for payment in payments {
        assert_eq!([&payment["state"], &payment["delivery"]], ["settled", "delivered"], "{payment}");
        assert!(payment["transaction"].as_str().is_some_and(|hash| hash.starts_with("0x")), "{payment}");
    }
}

#[test]
fn official_x402_mcp_client_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["official"]));
}

#[test]
fn cloudflare_agents_client_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["agents"]));
}

#[test]
fn x402_mcp_package_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["x402-mcp"]));
}

#[test]
fn a2a_over_json_rpc_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["a2a"]));
}

#[test]
fn a2a_over_streaming_json_rpc_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["a2a", "streaming"]));
}

#[test]
fn a2a_over_rest_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["a2a", "rest"]));
}

#[test]
fn a2a_over_streaming_rest_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["a2a", "rest", "streaming"]));
}

#[test]
fn a2a_x402_package_is_metered() {
    run_with_loopback_only(assert_client_is_metered(&["a2a", "a2a-x402"]));
}
