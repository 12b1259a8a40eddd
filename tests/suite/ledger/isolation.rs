//! A failed search for alternative services does not block payments, and an unresponsive database delays neither a
//! refusal nor shutdown beyond a timeout.

use std::{
    fs,
    net::TcpListener,
    time::{Duration, Instant},
};

use rusqlite::Connection;
use rustix::process::Signal;

use crate::support::{binary::TestHome, origin::MockOrigin, x402::*};

const SERVICES_YAML: &str = "services:
  - { name: Refused, category: images, domain: refused.test, priceUSDC: 0.01 }
  - { name: Alternative, category: images, domain: alternative.test, priceUSDC: 0.01 }
";

fn execute_sql(home: &TestHome, sql: &str) {
    Connection::open(home.file_path("ledger.db")).unwrap().execute_batch(sql).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn computes_alternatives_outside_the_write_transaction() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_database(None, "");
    let services_path = home.file_path("services.yml");
    fs::write(&services_path, SERVICES_YAML).unwrap();
    home.run(&["routescore", "import", services_path.to_str().unwrap()]).assert_exit_code(0);
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let refused_url = seller.url("refused.test/");
    let response = send_payment(&client, &refused_url, &sign_offer(&build_offer(10 * ATOMIC_UNITS_PER_CENT))).await;
    assert!(String::from_utf8_lossy(&response.body).contains("alternative.test"), "{:?}", response.body);

    // Only the search for alternatives reads this row. In the write transaction, its error would stop all payments.
    execute_sql(&home, "UPDATE services SET url = 'invalid url' WHERE host = 'alternative.test'");
    assert_eq!(send_payment_cents(&client, &refused_url, 10).await, "unknown_trial_exceeded");
    assert_eq!(send_payment_cents(&client, &seller.url("a.test/"), 1).await, "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn refuses_payment_and_shuts_down_promptly_when_database_is_unresponsive() {
    let seller = MockOrigin::start_seller().await;
    let silent_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://sentinel@{}/ledger?connect_timeout=120", silent_server.local_addr().unwrap());
    let home = TestHome::with_database(Some(url), "");
    let mut proxy = home.start_proxy();

    let payment_start = Instant::now();
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("a.test/"), 1).await, "ledger_unavailable");
    assert!(payment_start.elapsed() < Duration::from_secs(15), "{:?}", payment_start.elapsed());

    let stop_start = Instant::now();
    proxy.send_signal(Signal::TERM);
    proxy.wait_for_exit();
    assert!(stop_start.elapsed() < Duration::from_secs(17), "{:?}", stop_start.elapsed());
}
