//! The mppx client buys from the mppx seller. Only the Tempo node is a mock.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::{SELLER_URL, SdkSeller, format_cents},
    },
    support::{
        binary::{ProxyProcess, TestHome},
        x402::{ATOMIC_UNITS_PER_CENT, TRUSTED_SELLER_POLICY},
    },
};

/// The seller's process also serves the mock Tempo node.
const NODE_URL: &str = "https://node.test/rpc";

/// A response or a streamed token. If `status` is `None`, `body` is an error message.
#[derive(Debug, Deserialize)]
struct PurchaseResult {
    status: Option<u16>,
    body: String,
}

struct MppFixture {
    proxy: ProxyProcess,
    home: TestHome,
    seller: SdkSeller,
}

impl MppFixture {
    /// Starts the seller and a proxy that trusts it, with a daily budget of `budget_cents`.
    async fn start(budget_cents: u64) -> Self {
        let seller = SdkSeller::start_script("mpp-seller.mjs").await;
        let node_rule = seller.build_policy("").replace("seller.test", "node.test");
        let home = seller.create_home(&format!(
            "{node_rule}{TRUSTED_SELLER_POLICY}payments.max_daily = {}",
            format_cents(budget_cents)
        ));
        Self { proxy: home.start_proxy(), home, seller }
    }

    /// Runs `mpp-buyer.mjs`, and returns how many purchases succeeded and the text of each that failed.
    fn run_purchases(&self, transport: &str, wallet: &str, path: &str, count: u64) -> (usize, Vec<String>) {
        let script = format!("{SOURCE_DIRECTORY}/sdk/mpp-buyer.mjs");
        let command =
            ["node", &script, transport, wallet, NODE_URL, &format!("{SELLER_URL}{path}"), &count.to_string()];
        let output =
            InteropEnvironment::new().run_through_proxy(&self.proxy, &command).assert_exit_code(0).parse_json();
        let results: Vec<PurchaseResult> = serde_json::from_value(output).unwrap();
        let (paid, failed): (Vec<_>, Vec<_>) = results.into_iter().partition(|result| result.status == Some(200));
        (paid.len(), failed.into_iter().map(|result| result.body).collect())
    }

    /// Checks that the ledger and the chain agree on `cents`, of which `settled_cents` have reached the seller.
    async fn assert_spent(&self, cents: u64, settled_cents: u64) {
        let report = self.seller.fetch_report().await;
        let actual = (self.home.get_daily_spend(), report.signed_total_atomic, report.settled_total_atomic);
        assert_eq!(actual, (format_cents(cents), cents * ATOMIC_UNITS_PER_CENT, settled_cents * ATOMIC_UNITS_PER_CENT));
    }
}

/// Asserts that `expected_count` purchases were paid, and that the only error contains `expected_error`.
#[track_caller]
fn assert_stopped((paid_count, errors): (usize, Vec<String>), expected_count: usize, expected_error: &str) {
    let is_expected = matches!(&errors[..], [error] if error.contains(expected_error));
    assert!(paid_count == expected_count && is_expected, "{paid_count} paid, errors {errors:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_default_charge_is_paid_until_the_budget_is_exhausted() {
    let fixture = MppFixture::start(6).await;
    for (wallet, path) in
        [("default", "/sponsored"), ("default", "/split"), ("default", "/evm"), ("access-key", "/charge")]
    {
        assert_eq!(fixture.run_purchases("fetch", wallet, path, 1), (1, vec![]), "{wallet} {path}");
    }
    assert_stopped(fixture.run_purchases("fetch", "default", "/charge", 3), 2, "daily_budget_exceeded");
    assert_eq!(fixture.run_purchases("fetch", "default", "/zero", 1), (1, vec![]));
    fixture.assert_spent(6, 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn push_mode_charge_is_counted_once() {
    let fixture = MppFixture::start(11).await;
    assert_eq!(fixture.run_purchases("fetch", "push", "/split", 1), (1, vec![]));
    assert_stopped(fixture.run_purchases("fetch", "push", "/nickel", 3), 2, "daily_budget_exceeded");
    fixture.assert_spent(11, 11).await;
    assert_eq!(fixture.home.wait_for_payments().len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn request_session_spends_its_whole_deposit() {
    let fixture = MppFixture::start(6).await;
    assert_stopped(fixture.run_purchases("fetch", "default", "/session", 7), 6, "daily_budget_exceeded");
    fixture.assert_spent(6, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn streamed_session_stops_at_the_budget_and_still_closes() {
    let fixture = MppFixture::start(15).await;
    assert_eq!(fixture.run_purchases("sse", "access-key", "/sponsored-stream", 100), (8, vec![]));
    fixture.assert_spent(9, 8).await;
    assert_stopped(fixture.run_purchases("sse", "default", "/stream", 100), 6, "Top-up POST failed with status 403");
    fixture.assert_spent(15, 14).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn websocket_session_stops_at_the_budget() {
    let fixture = MppFixture::start(14).await;
    assert_eq!(fixture.run_purchases("websocket", "default", "/socket", 100), (8, vec![]));
    fixture.assert_spent(9, 8).await;
    let payments = fixture.home.wait_for_payments();
    let is_complete = |payment: &Value| payment["state"] == "settled" && payment["delivery"] == "delivered";
    assert!(payments.iter().all(is_complete), "{payments:?}");

    assert_stopped(
        fixture.run_purchases("websocket", "default", "/socket", 100),
        3,
        "Top-up POST failed with status 403",
    );
    // Two cents are left, so the challenge is forwarded, and the three-cent deposit is refused on the WebSocket.
    let (paid_count, errors) = fixture.run_purchases("websocket", "default", "/socket", 100);
    assert!(paid_count == 0 && errors[0].contains("would exceed the daily budget"), "{errors:?}");
    fixture.assert_spent(12, 11).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn mcp_charges_and_sessions_share_the_budget() {
    let fixture = MppFixture::start(10).await;
    assert_eq!(fixture.run_purchases("mcp", "default", "/mcp#session", 3), (3, vec![]));
    assert_eq!(fixture.run_purchases("mcp", "push", "/mcp#nickel", 1), (1, vec![]));
    assert_stopped(fixture.run_purchases("mcp", "default", "/mcp#charge", 3), 2, "daily_budget_exceeded");
    assert_stopped(fixture.run_purchases("mcp", "default", "/mcp#session", 1), 0, "daily_budget_exceeded");
    fixture.assert_spent(10, 7).await;
}
