//! If the ledger is corrupt or missing, the proxy rejects payments. It never treats such a ledger as empty, and never
//! writes to it.

mod isolation;
mod payee_pins;
mod simulation;

use std::fs;

use rustix::process::Signal;

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

/// Creates a home whose SQLite ledger holds one payment and is not open in any process.
async fn create_home_with_payment(seller: &MockOrigin) -> TestHome {
    let home = TestHome::with_database(None, "");
    let mut proxy = home.start_proxy();
    assert_eq!(fetch_with_payment(&proxy.build_client(), &seller.url("a.test/")).await.outcome_code(), "200");
    proxy.send_signal(Signal::TERM);
    assert!(proxy.wait_for_exit().success());
    home
}

/// A function that damages the ledger, and the message that must report the damage.
type FaultCase = (fn(&TestHome), &'static str);

fn execute_sql(home: &TestHome, sql: &str) {
    rusqlite::Connection::open(home.file_path("ledger.db")).unwrap().execute_batch(sql).unwrap();
}

fn rewrite_ledger_file(home: &TestHome, modify: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(home.file_path("ledger.db")).unwrap();
    modify(&mut bytes);
    fs::write(home.file_path("ledger.db"), bytes).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_corrupt_or_newer_ledger_without_modifying_it() {
    let fault_cases: [FaultCase; 8] = [
        (|home| rewrite_ledger_file(home, Vec::clear), "is damaged"),
        (|home| rewrite_ledger_file(home, |bytes| bytes.fill(b'x')), "is damaged"),
        (|home| rewrite_ledger_file(home, |bytes| bytes.truncate(8192)), "is damaged"),
        (|home| rewrite_ledger_file(home, |bytes| bytes[4096..].fill(0)), "is damaged"),
        (|home| execute_sql(home, "UPDATE totals SET usd = 'lots'"), "is damaged"),
        (|home| execute_sql(home, "DROP TABLE totals"), "is damaged"),
        (|home| execute_sql(home, "PRAGMA application_id = 7"), "not a sentinel ledger"),
        (|home| execute_sql(home, "PRAGMA user_version = 99"), "has format 99"),
    ];
    for (inject_fault, expected_message) in fault_cases {
        let seller = MockOrigin::start_seller().await;
        let home = create_home_with_payment(&seller).await;
        inject_fault(&home);
        let before = fs::read(home.file_path("ledger.db")).unwrap();

        for args in [&["spend"][..], &["check-payment", "--domain", "a.test", "--amount", "0.01"]] {
            let output = home.run(args).assert_exit_code(1);
            assert!(output.stderr.contains(expected_message), "{expected_message}: {}", output.stderr);
            assert!(output.stdout.is_empty(), "{expected_message}: {}", output.stderr);
        }

        let mut proxy = home.start_proxy();
        let client = proxy.build_client();
        assert_eq!(send_get(&client, &seller.url("a.test/")).await.outcome_code(), "ledger_unavailable");
        assert_eq!(send_payment_cents(&client, &seller.url("a.test/"), 1).await, "ledger_unavailable");
        assert_eq!(send_get(&client, &seller.url("a.test/free")).await.body, "gratis");

        let event = proxy.wait_for_log_event("event", "ledger_failed");
        assert!(event["message"].as_str().unwrap().contains(expected_message));

        proxy.send_signal(Signal::TERM);
        proxy.wait_for_exit();
        assert!(fs::read(home.file_path("ledger.db")).unwrap() == before, "{expected_message}: the file was changed");
        assert_eq!(seller.paid_request_count(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_payments_until_moved_ledger_is_restored() {
    let seller = MockOrigin::start_seller().await;
    let home = create_home_with_payment(&seller).await;
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("a.test/");

    assert_eq!(send_payment_cents(&client, &url, 1).await, "200");

    home.wait_for_payments();
    fs::rename(home.file_path("ledger.db"), home.file_path("away")).unwrap();
    for _ in 0..2 {
        assert_eq!(send_payment_cents(&client, &url, 1).await, "ledger_unavailable");
        home.run(&["spend"]).assert_exit_code(1);
    }

    fs::rename(home.file_path("away"), home.file_path("ledger.db")).unwrap();
    assert_eq!(send_payment_cents(&client, &url, 1).await, "200");
    assert_eq!(home.get_daily_spend(), "0.03");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_init_recreates_missing_ledger() {
    let home = create_home_with_payment(&MockOrigin::start_seller().await).await;
    fs::remove_file(home.file_path("ledger.db")).unwrap();
    assert!(home.run(&["spend"]).assert_exit_code(1).stderr.contains("it is missing"));
    home.start_proxy().wait_for_log_event("event", "ledger_failed");
    home.run(&["init"]).assert_exit_code(0);
    assert_eq!(home.get_daily_spend(), "0.00");
}

#[tokio::test(flavor = "multi_thread")]
async fn records_payment_before_seller_receives_it() {
    let home = std::sync::Arc::new(TestHome::with_policy(""));
    let seller_home = home.clone();
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, move |_| {
        http::Response::new(build_full_body(seller_home.get_daily_spend()))
    })
    .await;
    let proxy = home.start_proxy();

    assert_eq!(send_payment(&proxy.build_client(), &seller.url("a.test/"), &sign_payment_cents(1)).await.body, "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn stores_and_logs_no_private_data() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_database(None, "agents.ann.token = 'PRIVATE-token'");
    let proxy = home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--log-level", "trace"]);
    let client = proxy.build_client_with("ann:PRIVATE-token@", "h2");

    let payments = [1, 10, 900].map(sign_payment_cents);
    for payment in &payments {
        let request = client
            .post(seller.url("a.test/path/0xPRIVATEa1b2c3d4e5/bot1:PRIVATE/x;id=PRIVATE?key=PRIVATE-query"))
            .bearer_auth("PRIVATE-bearer")
            .body("PRIVATE-body");
        TestResponse::fetch(request.header("payment-signature", encode_json_header(payment))).await;
    }

    assert_eq!(home.wait_for_payments().len(), 1);
    proxy.wait_for_log_event("code", "per_request_exceeded");

    let stored = ["ledger.db", "ledger.db-wal"].map(|name| fs::read(home.file_path(name)).unwrap());
    let persisted = [stored.concat(), proxy.log().into(), proxy.startup_info.to_string().into()].concat();
    let is_persisted = |needle: &[u8]| memchr::memmem::find(&persisted, needle).is_some();
    assert!(is_persisted(b"/path/*/*/*"));
    assert!(!is_persisted(b"PRIVATE"));

    for signature in payments.iter().map(|payment| payment["payload"]["signature"].as_str().unwrap()) {
        assert!(!is_persisted(&signature.as_bytes()[2..34]));
        assert!(!is_persisted(&alloy_primitives::hex::decode(signature).unwrap()[..16]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn backup_under_load_is_consistent() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 1000"));
    let proxy = home.start_proxy();
    let url = seller.url("seller.test/");
    let client = proxy.build_client();

    assert_eq!(send_payment_cents(&client, &url, 1).await, "200");
    let buyer = tokio::spawn(async move { while send_payment_cents(&client, &url, 1).await == "200" {} });
    let backup = home.file_path("backup.db").display().to_string();
    let payment_count = home.run_json(&["ledger", "backup", &backup])["rows"]["payments"].as_u64().unwrap();
    assert!(payment_count > 0);
    assert!(!buyer.is_finished());
    buyer.abort();

    let restored = TestHome::with_policy("");
    restored.run(&["ledger", "restore", &backup]).assert_exit_code(0);
    assert_eq!(restored.get_daily_spend(), sentinel_core::money::Usd::from_cents(payment_count).to_string());

    fs::write(&backup, "no ledger").unwrap();
    let stderr = TestHome::with_policy("").run(&["ledger", "restore", &backup]).assert_exit_code(1).stderr;
    assert!(stderr.contains("backup.db is damaged"), "{stderr}");
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_payments_after_policy_switches_ledger() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_database(None, "");
    let proxy = home.start_proxy();

    home.write_policy("ledger.url = 'postgres://nobody@127.0.0.1:1/books'");
    let event = proxy.wait_for_log_event("event", "ledger_failed");
    assert!(event["message"].as_str().unwrap().contains("names another ledger"));
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("a.test/"), 1).await, "ledger_unavailable");
}
