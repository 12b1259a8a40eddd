//! The official clients sign a new authorization on every retry. Sentinel forwards only one per purchase.

use crate::{
    harness::{buyer::SdkBuyer, seller::SdkSeller},
    support::x402::{ATOMIC_UNITS_PER_CENT, TRUSTED_SELLER_POLICY},
};

#[tokio::test(flavor = "multi_thread")]
async fn retries_forward_one_authorization_and_are_charged_once() {
    let seller = SdkSeller::start_script("flaky-seller.mjs").await;
    // Disable the score thresholds, or these failures would soon make every purchase require approval.
    let rules = format!("{TRUSTED_SELLER_POLICY}payments.route_score = {{ approval_below = 0, block_below = 0 }}\n");
    let short_timeout_home = seller.create_home(&format!("{rules}network.idle_timeout = '2s'"));
    let default_home = seller.create_home(&rules);
    let short_timeout_proxy = short_timeout_home.start_proxy();
    let default_proxy = default_home.start_proxy();

    let mut purchase_count = 0;
    let mut settled_count = 0;
    for buyer in [SdkBuyer::Fetch, SdkBuyer::Requests] {
        // `sdk/flaky-seller.mjs` defines the failure modes. The mode `lie` sends a failure receipt, and the mode
        // `lose` drops the response after settlement.
        for (failure_mode, failure_count, attempt_count, paid_count) in [
            ("reset", 99, 10, 0),
            ("hang", 99, 10, 0),
            ("error", 99, 10, 0),
            ("lie", 99, 10, 0),
            ("lose", 1, 10, 0),
            ("reset", 2, 3, 1),
            ("hang", 1, 2, 1),
            ("error", 2, 3, 1),
            ("lie", 1, 2, 1),
        ] {
            let proxy = if failure_mode == "hang" { &short_timeout_proxy } else { &default_proxy };
            let path = format!("/exact?fault={failure_mode}&times={failure_count}&by={buyer:?}");
            let results = buyer.run_purchases(proxy, &path, attempt_count, 1);
            let outcomes = results.count_outcomes();
            println!(
                "{buyer:?}, {failure_mode} {failure_count} times: {outcomes:?}, and the buyer signed {}",
                results.signed_count
            );

            purchase_count += 1;
            // In the mode `lose`, the payment settles although the buyer receives no response.
            settled_count += paid_count + u64::from(failure_mode == "lose");
            let report = seller.fetch_report().await;
            assert_eq!((results.signed_count, outcomes.get("paid").copied().unwrap_or(0)), (attempt_count, paid_count));
            assert_eq!(
                (report.authorization_count, report.settled_total_atomic),
                (purchase_count, settled_count * ATOMIC_UNITS_PER_CENT)
            );
        }
    }

    assert_eq!([short_timeout_home.get_daily_spend(), default_home.get_daily_spend()], ["0.04", "0.14"]);
}
