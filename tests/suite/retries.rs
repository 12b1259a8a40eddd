//! A retried purchase is not charged twice.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol},
    raw::{ManualOrigin, RawHttpConnection},
    x402::*,
};

/// Starts a seller that charges `cents` and answers each payment with the status in the returned atomic, initially
/// `status`.
async fn start_seller(status: u16, cents: u64) -> (MockOrigin, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(status));
    let paid_status = status.clone();
    let handler = move |request: &http::Request<_>| {
        if !has_payment_header(request) {
            return build_402_response(&[build_offer_cents(cents)]);
        }
        let status = paid_status.load(SeqCst);
        build_receipt_response(status, status == 200, "goods")
    };
    (MockOrigin::start_with_handler(OriginProtocol::Http1, handler).await, status)
}

/// Returns the number of distinct authorizations that `seller` received.
fn count_authorizations(seller: &MockOrigin) -> usize {
    seller
        .received_requests()
        .iter()
        .filter_map(|request| request.headers().get("payment-signature"))
        .collect::<HashSet<_>>()
        .len()
}

fn format_payment_header(payment: &Value) -> String {
    format!("payment-signature: {}\r\n", encode_json_header(payment))
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_is_charged_once_even_when_budget_is_exhausted() {
    for status in [500, 503, 408, 429] {
        let (seller, paid_status) = start_seller(status, 1).await;
        let home = TestHome::with_policy("payments.max_daily = 0.01");
        let proxy = home.start_proxy();
        let client = proxy.build_client();
        let url = seller.url("s.test/a");

        for _ in 0..3 {
            assert_eq!(fetch_with_payment(&client, &url).await.status, status);
        }

        paid_status.store(200, SeqCst);
        assert_eq!(fetch_with_payment(&client, &url).await.body, "goods");

        let payments = home.wait_for_payments();
        assert_eq!(count_authorizations(&seller), 1);
        assert_eq!(payments.len(), 1);
        assert_eq!(payments[0]["delivery"], "delivered");
        // Once the purchase is delivered, the same request is a new purchase.
        assert_eq!(fetch_with_payment(&client, &url).await.outcome_code(), "daily_budget_exceeded");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn requires_approval_after_seller_rejects_first_authorization() {
    let (seller, paid_status) = start_seller(402, 1).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client_with("", "h2");
    let url = seller.url("s.test/a");

    assert_eq!(fetch_with_payment(&client, &url).await.status, 402);

    let mut approval_ids = HashSet::new();
    for _ in 0..9 {
        let refusal = fetch_with_payment(&client, &url).await;
        assert_eq!(refusal.outcome_code(), "payment_unresolved");
        assert!(refusal.parse_json()["message"].as_str().unwrap().contains("Payment 1 "));
        approval_ids.insert(refusal.approval_id());
    }
    assert_eq!(approval_ids.len(), 1);
    assert_eq!(count_authorizations(&seller), 1);
    assert_eq!(home.get_daily_spend(), "0.01");

    let id = approval_ids.iter().next().unwrap();
    assert!(home.run(&["approve", id, "--up-to", "1"]).assert_exit_code(1).stderr.contains("only be approved once"));

    home.run_as_admin(&["approve", id]);
    paid_status.store(200, SeqCst);
    for expected_count in [2, 3] {
        assert_eq!(fetch_with_payment(&client, &url).await.status, 200);
        assert_eq!(count_authorizations(&seller), expected_count);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_needs_no_second_approval_but_respects_pause() {
    let (seller, paid_status) = start_seller(500, 10).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("s.test/a");

    home.run_as_admin(&["approve", &send_get(&client, &url).await.approval_id()]);
    assert_eq!(fetch_with_payment(&client, &url).await.status, 500);

    paid_status.store(200, SeqCst);
    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(send_payment_cents(&client, &url, 10).await, "paused");

    home.run_as_admin(&["resume"]);
    assert_eq!(fetch_with_payment(&client, &url).await.status, 200);
    assert_eq!(count_authorizations(&seller), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn different_query_body_method_or_payer_is_new_purchase() {
    let (seller, _) = start_seller(500, 1).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("s.test/a");

    let other_key = sentinel::demo::buyer::generate_ephemeral_key();
    for (request, key, expected_count) in [
        (client.post(&url).body("one"), &*BUYER_KEY, 1),
        (client.post(&url).body("one"), &BUYER_KEY, 1),
        (client.post(&url).body("two"), &BUYER_KEY, 2),
        (client.put(&url).body("one"), &BUYER_KEY, 3),
        (client.post(format!("{url}?b")).body("one"), &BUYER_KEY, 4),
        (client.post(&url).body("one"), &other_key, 5),
    ] {
        let payment = sentinel::demo::buyer::sign_offer(key, &build_offer_cents(1)).unwrap();
        let response = TestResponse::fetch(request.header("payment-signature", encode_json_header(&payment))).await;
        assert_eq!(response.status, 500);
        assert_eq!(count_authorizations(&seller), expected_count);
    }
    assert!(seller.received_requests().iter().all(|request| request.body().len() == 3));
}

#[tokio::test(flavor = "multi_thread")]
async fn deduplicates_in_flight_purchase_only_after_client_or_proxy_is_gone() {
    let seller = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy("");
    let mut proxy = home.start_proxy();
    let other_proxy = home.start_proxy();

    let send = async |proxy, payment: &Value| {
        let mut client = RawHttpConnection::open(proxy, &seller.origin).await;
        client.send_request_head("GET /a", &format_payment_header(payment)).await;
        client
    };
    let accept_payment = async || {
        let (connection, request) = seller.accept_request().await;
        (connection, decode_json_header(request.header("payment-signature").unwrap()))
    };
    let [first_payment, second_payment, retry_payment, later_payment] = [(); 4].map(|()| sign_payment_cents(1));

    // While the first client waits, an identical request is a separate purchase.
    let mut disconnecting_client = send(&proxy, &first_payment).await;
    let _unanswered_server = accept_payment().await;
    let mut waiting_client = send(&other_proxy, &second_payment).await;
    let (mut server, received_payment) = accept_payment().await;
    assert_eq!(received_payment, second_payment);

    server.send("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").await;
    assert_eq!(waiting_client.read_message().await.status(), 200);

    // After the first client disconnects, a retry resends its authorization.
    disconnecting_client.shutdown_write().await;
    let retrying_client = send(&proxy, &retry_payment).await;
    let (_unanswered_retry_server, received_payment) = accept_payment().await;
    assert_eq!(received_payment, first_payment);

    // No other process has that authorization, so a retry through another proxy needs approval.
    proxy.send_signal(Signal::KILL);
    drop((disconnecting_client, retrying_client));
    let restarted_proxy = home.start_proxy();
    for running_proxy in [&other_proxy, &restarted_proxy] {
        assert_eq!(send(running_proxy, &later_payment).await.read_message().await.outcome_code(), "payment_unresolved");
    }
    assert_eq!(home.wait_for_payments()[0]["state"], "unknown");
    assert_eq!(home.get_daily_spend(), "0.02");
    proxy.wait_for_exit();
}

#[tokio::test(flavor = "multi_thread")]
async fn disconnected_held_request_does_not_consume_approval() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.approval_wait = '1m'");
    let proxy = home.start_proxy();

    let mut client = RawHttpConnection::open(&proxy, &seller).await;
    client.send_request_head("GET /a", &format_payment_header(&sign_payment_cents(10))).await;
    let id = proxy.wait_for_log_event("event", "held")["approval_id"].as_str().unwrap().to_owned();
    drop(client);
    proxy.wait_for_log_event("event", "decision");
    home.run_as_admin(&["approve", &id]);
    assert_eq!(seller.paid_request_count(), 0);
    assert_eq!(home.run_json(&["approvals"])[0]["state"], "approved");
}

#[tokio::test(flavor = "multi_thread")]
async fn changed_payee_requires_one_approval() {
    let rules = "payments.trusted_domains = ['test']\npayments.rotating_payees = ['rotates.test']";
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(rules);
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let pay_payee = async |host: &str, digit: &str| {
        let offer = set_json_pointer(build_offer_cents(1), "/payTo", format!("0x{}", digit.repeat(40)));
        send_payment(&client, &seller.url(host), &sign_offer(&offer)).await
    };
    for host in ["a.test", "rotates.test"] {
        assert_eq!(pay_payee(host, "2").await.outcome_code(), "200");
    }
    assert_eq!(pay_payee("rotates.test", "3").await.outcome_code(), "200");
    assert_eq!(send_get(&client, &seller.url("a.test")).await.outcome_code(), "payee_changed");

    home.run_as_admin(&["approve", &pay_payee("a.test", "3").await.approval_id()]);
    for digit in ["3", "3", "2"] {
        assert_eq!(pay_payee("a.test", digit).await.outcome_code(), "200");
    }
}
