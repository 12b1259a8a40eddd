//! State that one proxy records applies to every proxy on the same database.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use http::Response;
use rustix::process::Signal;

use super::create_homes;
use crate::{
    harness::{
        buyer::{PurchaseResults, SdkBuyer},
        seller::{HALF_DOLLAR_BUDGET_POLICY, SdkSeller},
    },
    support::{
        binary::TestHome,
        origin::{MockOrigin, OriginProtocol, build_full_body},
        postgres::TestPostgresServer,
        wait_until,
        x402::*,
    },
};

#[tokio::test(flavor = "multi_thread")]
async fn four_proxies_and_64_official_buyers_stop_at_exactly_the_budget() {
    let server = TestPostgresServer::start();
    let seller = SdkSeller::start().await;
    let homes: [TestHome; 4] = create_homes(&server, &seller.build_policy(HALF_DOLLAR_BUDGET_POLICY));
    let proxies = homes.each_ref().map(TestHome::start_proxy);

    let purchases = thread::scope(|scope| {
        let buyers =
            proxies.each_ref().map(|proxy| scope.spawn(move || SdkBuyer::Fetch.run_purchases(proxy, "/exact", 50, 16)));
        buyers.into_iter().map(|buyer| buyer.join().unwrap()).reduce(PurchaseResults::merge).unwrap()
    });

    purchases.assert_outcomes(&[("paid", 50), ("daily_budget_exceeded", 150)]);
    for home in &homes {
        seller.assert_paid(home, 50).await;
        assert!(!home.file_path("ledger.db").exists());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn approvals_pauses_authorizations_and_scores_are_shared() {
    let server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let [first_home, second_home] = create_homes(&server, "");
    let proxies = [&first_home, &second_home].map(TestHome::start_proxy);
    let [first_client, second_client] = proxies.each_ref().map(|proxy| proxy.build_client());
    let url = seller.url("a.test/?price=100000");

    let approval_id = fetch_with_payment(&first_client, &url).await.approval_id();
    assert_eq!(fetch_with_payment(&second_client, &url).await.approval_id(), approval_id);
    second_home.run_as_admin(&["approve", &approval_id]);
    assert_eq!(fetch_with_payment(&first_client, &url).await.outcome_code(), "200");
    assert_eq!(fetch_with_payment(&second_client, &url).await.outcome_code(), "unknown_trial_exceeded");

    let payment = sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT));
    for client in [&first_client, &second_client] {
        assert_eq!(send_payment(client, &seller.url("a.test/b"), &payment).await.outcome_code(), "200");
    }
    assert_eq!(
        send_payment(&second_client, &seller.url("b.test/b"), &payment).await.outcome_code(),
        "authorization_reused"
    );
    assert_eq!((first_home.wait_for_payments().len(), second_home.get_daily_spend().as_str()), (2, "0.11"));
    assert_eq!(second_home.run_json(&["routescore", "explain", "a.test"])["testnet"]["paid_calls"], 2);

    first_home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(send_payment_cents(&second_client, &url, 1).await, "paused");
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_through_another_proxy_does_not_pay_twice() {
    let server = TestPostgresServer::start();
    let failing_seller =
        MockOrigin::start_with_handler(OriginProtocol::Http1, |_| build_receipt_response(500, true, "")).await;
    let homes: [TestHome; 2] = create_homes(&server, "");
    let proxies = homes.each_ref().map(TestHome::start_proxy);
    let url = failing_seller.url("a.test/");

    assert_eq!(send_payment_cents(&proxies[0].build_client(), &url, 1).await, "500");
    homes[0].wait_for_payments();
    assert_eq!(send_payment_cents(&proxies[1].build_client(), &url, 1).await, "payment_unresolved");
    assert_eq!(failing_seller.paid_request_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn in_flight_purchase_blocks_duplicates_only_after_its_proxy_dies() {
    let server = TestPostgresServer::start();
    let has_arrived = Arc::new(AtomicBool::new(false));
    let arrival_flag = has_arrived.clone();
    let seller = MockOrigin::start_streaming(OriginProtocol::Http1, move |_| {
        let is_first = !arrival_flag.swap(true, SeqCst);
        async move { if is_first { std::future::pending().await } else { Ok(Response::new(build_full_body("goods"))) } }
    })
    .await;
    let homes: [TestHome; 2] = create_homes(&server, "");
    let [mut first_proxy, second_proxy] = homes.each_ref().map(TestHome::start_proxy);
    let url = seller.url("a.test/");

    // The seller never responds to the first payment.
    let payment_header = encode_json_header(&sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT)));
    tokio::spawn(first_proxy.build_client().get(&url).header("payment-signature", payment_header).send());
    wait_until("the first payment has arrived", || has_arrived.load(SeqCst).then_some(()));
    assert_eq!(send_payment_cents(&second_proxy.build_client(), &url, 1).await, "200");

    first_proxy.send_signal(Signal::KILL);
    first_proxy.wait_for_exit();
    // The surviving proxy marks the killed proxy's payment as undelivered.
    assert_eq!(homes[1].get_payment_column("delivery"), ["undelivered", "delivered"]);
    assert_eq!(send_payment_cents(&second_proxy.build_client(), &url, 1).await, "payment_unresolved");
}
