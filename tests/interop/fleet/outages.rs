//! Kills the database and the proxies under load. No payment may be lost, and no free request may fail.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::process::Signal;
use tokio::{task::JoinSet, time::sleep};

use super::create_homes;
use crate::{
    harness::seller::format_cents,
    support::{
        SeededRng,
        binary::{ProxyProcess, TestHome},
        origin::MockOrigin,
        postgres::TestPostgresServer,
        wait_until,
        x402::*,
    },
};

const BUDGET_CENTS: u64 = 2500;
const KILL_COUNT: usize = 4;
const PROXY_COUNT: usize = 4;
const BUYER_COUNT: u64 = 64;

/// The state that the test shares with its load tasks.
#[derive(Default)]
struct LoadCounters {
    should_stop: AtomicBool,
    attempted: AtomicU64,
    /// The number of successful purchases through each proxy.
    paid: [AtomicU64; PROXY_COUNT],
    /// The number of purchases refused with `ledger_unavailable`.
    ledger_unavailable: AtomicU64,
    /// The number of purchases refused with `daily_budget_exceeded`.
    budget_exceeded: AtomicU64,
    free_requests: AtomicU64,
}

/// Waits until `counter` has grown by `increase`. Panics with `description` on timeout.
#[track_caller]
fn wait_for_increase(description: &str, counter: &AtomicU64, increase: u64) {
    let expected = counter.load(Relaxed) + increase;
    wait_until(description, || (counter.load(Relaxed) >= expected).then_some(()));
}

/// Buys a new item for one cent every 50 ms through the proxy at `proxy_index`, and counts the outcomes.
async fn buy_until_stopped(client: reqwest::Client, url: String, counters: Arc<LoadCounters>, proxy_index: usize) {
    while !counters.should_stop.load(Relaxed) {
        let request = client.get(format!("{url}?item={}", counters.attempted.fetch_add(1, Relaxed)));
        let payment_header = encode_json_header(&sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT)));
        let response = request.header("payment-signature", payment_header).send().await;
        // The request fails if the proxy has been killed.
        let body = async { response?.text().await }.await.unwrap_or_default();

        if body == "goods" {
            counters.paid[proxy_index].fetch_add(1, Relaxed);
        } else if body.contains("ledger_unavailable") {
            counters.ledger_unavailable.fetch_add(1, Relaxed);
        } else if body.contains("daily_budget_exceeded") {
            counters.budget_exceeded.fetch_add(1, Relaxed);
        } else {
            assert!(body.is_empty(), "{body}");
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Requests the free resource at `url` every 5 ms, and asserts that each request succeeds.
async fn fetch_until_stopped(client: reqwest::Client, url: String, counters: Arc<LoadCounters>) {
    while !counters.should_stop.load(Relaxed) {
        assert_eq!(send_get(&client, &url).await.body, "gratis");
        counters.free_requests.fetch_add(1, Relaxed);
        sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn killing_the_database_and_proxies_never_exceeds_the_budget() {
    let mut server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let mut rng = SeededRng(5432);
    let homes: [TestHome; PROXY_COUNT] =
        create_homes(&server, &format!("{TRUSTED_SELLER_POLICY}payments.max_daily = '{}'", format_cents(BUDGET_CENTS)));
    let start_proxy =
        |index: usize| homes[index].start_proxy_with_args(&["--listen", &format!("127.0.7.{}:18402", index + 1)]);
    let mut proxies: [ProxyProcess; PROXY_COUNT] = std::array::from_fn(start_proxy);

    let counters = Arc::new(LoadCounters::default());
    let mut tasks = JoinSet::new();
    for index in (0..PROXY_COUNT).cycle().take(BUYER_COUNT as usize) {
        let client = proxies[index].build_client();
        tasks.spawn(buy_until_stopped(client, seller.url("seller.test/a"), counters.clone(), index));
    }
    // The first proxy is never killed, so every free request through it has to succeed.
    tasks.spawn(fetch_until_stopped(proxies[0].build_client(), seller.url("seller.test/free"), counters.clone()));

    for round in 0..=KILL_COUNT {
        for paid_count in &counters.paid {
            wait_for_increase("each proxy pays again", paid_count, 1 + rng.next_below(8));
        }
        if round < KILL_COUNT {
            let killed_index = 1 + rng.next_below(PROXY_COUNT as u64 - 1) as usize;
            proxies[killed_index].send_signal(Signal::KILL);
            server.kill();
            proxies[killed_index].wait_for_exit();
            // The replacement starts while the database is down.
            proxies[killed_index] = start_proxy(killed_index);
            wait_for_increase("payments are refused", &counters.ledger_unavailable, BUYER_COUNT);
            wait_for_increase("free requests succeed", &counters.free_requests, 10);
            server.restart();
        }
    }

    // Spend the rest of the budget.
    while counters.budget_exceeded.load(Relaxed) < BUYER_COUNT {
        wait_for_increase("the buyers make progress", &counters.attempted, BUYER_COUNT);
        assert!(seller.paid_request_count() as u64 <= BUDGET_CENTS);
    }
    counters.should_stop.store(true, Relaxed);
    tasks.join_all().await;

    let payments = homes[0].run_json(&["payments", "list", "--limit", "100000"]);
    let counted_payments = payments.as_array().unwrap().iter().filter(|payment| payment["state"] != "released");
    let counted_nonces: HashSet<_> = counted_payments.map(|payment| payment["nonce"].as_str().unwrap()).collect();
    for request in seller.received_requests().iter().filter(|request| has_payment_header(request)) {
        let payment = decode_json_header(&request.headers()["payment-signature"]);
        let nonce = payment["payload"]["authorization"]["nonce"].as_str().unwrap();
        assert!(counted_nonces.contains(nonce), "the ledger lacks the payment with nonce {nonce}");
    }
    assert_eq!((counted_nonces.len() as u64, homes[3].get_daily_spend()), (BUDGET_CENTS, format_cents(BUDGET_CENTS)));
    let ledger_unavailable = counters.ledger_unavailable.load(Relaxed);
    let free_requests = counters.free_requests.load(Relaxed);
    println!(
        "{KILL_COUNT} kills of PostgreSQL and of a proxy: the seller saw {} cents of the ledger's {BUDGET_CENTS}, \
         {ledger_unavailable} payments were stopped meanwhile, and all {free_requests} free requests passed",
        seller.paid_request_count()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn unresponsive_database_blocks_only_payments() {
    let server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let [home] = create_homes(&server, "");
    let proxy = home.start_proxy();
    let url = seller.url("a.test/");
    assert_eq!(send_payment_cents(&proxy.build_client(), &url, 1).await, "200");
    home.wait_for_payments();

    server.send_signal(Signal::STOP);
    let new_proxy = home.start_proxy();
    assert_eq!(send_get(&new_proxy.build_client(), &seller.url("a.test/free")).await.body, "gratis");
    assert_eq!(send_payment_cents(&proxy.build_client(), &url, 1).await, "ledger_unavailable");

    server.send_signal(Signal::CONT);
    proxy.wait_for_log_event("event", "ledger_recovered");
    assert_eq!(send_payment_cents(&proxy.build_client(), &url, 1).await, "200");
    assert_eq!(home.get_daily_spend(), "0.02");
}
