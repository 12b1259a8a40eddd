//! The official buyers attempt 200 purchases of one cent, 64 at a time, and stop at exactly the budget.

use std::thread;

use crate::harness::{
    buyer::{PurchaseResults, SdkBuyer},
    seller::{HALF_DOLLAR_BUDGET_POLICY, SdkSeller},
};

const PURCHASE_COUNT: u64 = 200;
const CONCURRENCY: u64 = 64;

/// Divides the purchases among `proxy_count` proxies that share one home, with one buyer for each. Asserts that
/// `expected_cents` purchases are paid, and that the rest are refused with `refusal_code`.
async fn assert_stops_at(
    buyer: SdkBuyer,
    path: &str,
    rules: &str,
    proxy_count: u64,
    expected_cents: u64,
    refusal_code: &str,
) {
    let seller = SdkSeller::start().await;
    let home = seller.create_home(rules);
    let proxies: Vec<_> = (0..proxy_count).map(|_| home.start_proxy()).collect();

    let purchases = thread::scope(|scope| {
        let spawn_buyer = |proxy| {
            scope.spawn(move || {
                buyer.run_purchases(proxy, path, PURCHASE_COUNT / proxy_count, CONCURRENCY / proxy_count)
            })
        };
        let buyer_threads: Vec<_> = proxies.iter().map(spawn_buyer).collect();
        buyer_threads.into_iter().map(|handle| handle.join().unwrap()).reduce(PurchaseResults::merge).unwrap()
    });

    seller.assert_paid(&home, expected_cents).await;
    purchases.assert_outcomes(&[("paid", expected_cents), (refusal_code, PURCHASE_COUNT - expected_cents)]);
}

/// Defines the module `$name`, which runs every budget test with `$buyer`.
macro_rules! define_budget_tests {
    ($name:ident, $buyer:expr) => {
        mod $name {
            use super::*;

            #[tokio::test(flavor = "multi_thread")]
            async fn eip3009_stops_at_the_budget() {
                assert_stops_at($buyer, "/exact", HALF_DOLLAR_BUDGET_POLICY, 1, 50, "daily_budget_exceeded").await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn permit2_stops_at_the_budget() {
                assert_stops_at($buyer, "/permit2", HALF_DOLLAR_BUDGET_POLICY, 1, 50, "daily_budget_exceeded").await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn two_proxies_share_the_budget() {
                assert_stops_at($buyer, "/exact", HALF_DOLLAR_BUDGET_POLICY, 2, 50, "daily_budget_exceeded").await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn unknown_seller_stops_at_the_trial_pool() {
                assert_stops_at($buyer, "/exact", "", 1, 25, "trial_pool_exhausted").await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn two_proxies_share_the_trial_pool() {
                assert_stops_at($buyer, "/exact", "", 2, 25, "trial_pool_exhausted").await;
            }
        }
    };
}

define_budget_tests!(fetch, SdkBuyer::Fetch);
define_budget_tests!(requests, SdkBuyer::Requests);
define_budget_tests!(httpx, SdkBuyer::Httpx);
