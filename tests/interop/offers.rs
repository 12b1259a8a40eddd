//! How the official buyers handle a challenge that is filtered, refused or held for approval.

use crate::{
    harness::{buyer::SdkBuyer, seller::SdkSeller},
    support::x402::TRUSTED_SELLER_POLICY,
};

#[tokio::test(flavor = "multi_thread")]
async fn only_the_offer_within_the_limit_is_paid() {
    let seller = SdkSeller::start().await;
    let home = seller.create_home(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    for buyer in SdkBuyer::UNMODIFIED_CLIENTS {
        buyer.run_purchases(&proxy, "/multi", 1, 1).assert_outcomes(&[("paid", 1)]);
    }
    seller.assert_paid(&home, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn upto_scheme_is_counted_at_its_maximum() {
    let seller = SdkSeller::start().await;
    let home = seller.create_home("payments.max_daily = 0.03");
    let proxy = home.start_proxy();
    for buyer in SdkBuyer::UNMODIFIED_CLIENTS {
        buyer.run_purchases(&proxy, "/upto", 1, 1).assert_outcomes(&[("paid", 1)]);
    }
    SdkBuyer::Fetch.run_purchases(&proxy, "/upto", 1, 1).assert_outcomes(&[("daily_budget_exceeded", 1)]);
    seller.assert_paid(&home, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn approved_request_is_paid_once() {
    let seller = SdkSeller::start().await;
    let home = seller.create_home("payments.strategy = 'strict'");
    let proxy = home.start_proxy();
    for (paid_before, buyer) in (0..).zip(SdkBuyer::UNMODIFIED_CLIENTS) {
        let pending_purchase = buyer.run_purchases(&proxy, "/exact", 1, 1);
        assert_eq!(pending_purchase.signed_count, 0, "{buyer:?}");
        seller.assert_paid(&home, paid_before).await;

        home.run_as_admin(&["approve", pending_purchase.parse_first_body()["approval_id"].as_str().unwrap()]);
        buyer.run_purchases(&proxy, "/exact", 2, 1).assert_outcomes(&[("paid", 1), ("host_untrusted", 1)]);
    }
    seller.assert_paid(&home, 3).await;
}
