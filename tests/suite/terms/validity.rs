//! Offers whose signatures stay valid for days.

use jiff::{SignedDuration, Timestamp};
use sentinel_ledger::purchase_locks::PurchaseKey;

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol},
    payment_fixture::PaymentFixture,
    x402::*,
};

/// Starts a seller whose offer has the `maxTimeoutSeconds` in the request's query.
async fn start_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        if has_payment_header(request) {
            return build_receipt_response(200, true, "goods");
        }
        let timeout_seconds: u64 = request.uri().query().unwrap().parse().unwrap();
        build_402_response(&[set_json_pointer(build_offer_cents(1), "/maxTimeoutSeconds", timeout_seconds)])
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn default_policy_accepts_validity_of_days() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    for (timeout_seconds, expected) in
        [(86_400, "200"), (604_900, "200"), (30 * 86_400, "200"), (365 * 86_400, "validity_too_long")]
    {
        let response =
            fetch_with_payment(&proxy.build_client(), &seller.url(&format!("seller.test/?{timeout_seconds}"))).await;
        assert_eq!(response.outcome_code(), expected, "{timeout_seconds}");
    }
    assert_eq!(home.get_daily_spend(), "0.03");
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_and_reports_explicit_one_hour_limit() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("payments.max_validity = '1h'");
    let proxy = home.start_proxy();
    let response = fetch_with_payment(&proxy.build_client(), &seller.url("seller.test/?86400")).await;
    assert_eq!(response.outcome_code(), "validity_too_long");
    assert!(home.run_json(&["policy", "check"])["warnings"].to_string().contains("payments.max_validity"));
}

#[test]
fn undelivered_payment_locks_purchase_until_authorization_expires() {
    let home = TestHome::with_policy("");
    let start_time = Timestamp::now();
    let purchase = PurchaseKey::default();
    let deadline = (start_time + SignedDuration::from_hours(7 * 24)).as_second().cast_unsigned();
    home.write_ledger(|ledger| {
        let payment_id = PaymentFixture::new("seller.test", 1, start_time).write_to_ledger(ledger)?;
        ledger.acquire_purchase_lock(payment_id, purchase, "proxy", Some(deadline), start_time)
    });
    let count_locks = |minutes| {
        let query_time = start_time + SignedDuration::from_mins(minutes);
        home.write_ledger(|ledger| ledger.list_purchase_locks(purchase.request_hash, query_time)).len()
    };
    assert_eq!(count_locks(7 * 24 * 60 - 1), 1);
    assert_eq!(count_locks(7 * 24 * 60 + 1), 0);
}
