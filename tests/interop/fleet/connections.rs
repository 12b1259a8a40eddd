//! The connection to PostgreSQL: TLS, round trip counts, and a ledger that is incompatible, damaged or missing.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use sentinel_ledger::{
    Durability, LedgerState, LedgerStore, LedgerTransaction, payments::PaymentOutcome, reservations::Reservation,
};
use sentinel_proxy::gate::simulator::find_alternative_services;

use super::create_homes;
use crate::support::{
    binary::TestHome,
    database::run_psql,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    payment_fixture::{PaymentFixture, minutes_ago},
    postgres::{TestPostgresServer, format_postgres_url},
    wait_until,
    x402::*,
};

#[test]
fn tls_is_verified_and_errors_omit_the_password() {
    let server = TestPostgresServer::start();
    let ip = server.address.ip();
    let port = server.address.port();
    let root_path = server.certificate_path();
    let run_spend = |password: &str, host: &str, extra_parameters: &str| {
        let url = format!("postgres://sentinel:{password}@{host}:{port}/sentinel?hostaddr={ip}{extra_parameters}");
        TestHome::with_database(Some(url), "").run(&["spend"])
    };
    let root_parameter = &format!("&sslrootcert={}", root_path.display());
    run_spend("sentinel", "db.test", root_parameter).assert_exit_code(0);

    for (password, host, extra_parameters, cause) in [
        ("sentinel", "db.test", "", "UnknownIssuer"),
        ("sentinel", "db.test", "&sslmode=require", "UnknownIssuer"),
        ("sentinel", "other.test", root_parameter, "not valid for name"),
        ("PRIVATE", "db.test", root_parameter, "password authentication failed"),
    ] {
        let stderr = run_spend(password, host, extra_parameters).assert_exit_code(1).stderr;
        assert!(stderr.contains(cause) && !stderr.contains(&format!(":{password}@")), "{stderr}");
    }
}

#[test]
fn rejects_database_without_utf8_encoding() {
    let server = TestPostgresServer::start();
    run_psql(
        &server.superuser_url(),
        "CREATE DATABASE latin OWNER sentinel ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0",
    );
    let home = TestHome::with_database(Some(format!("postgres://sentinel:sentinel@{}/latin", server.address)), "");
    assert!(home.run(&["spend"]).assert_exit_code(1).stderr.contains("its encoding is LATIN1"));
}

/// Relays one connection to `server_address`. Returns the relay's address and its count of round trips, which is the
/// number of times that the client sends data after receiving some.
fn start_counting_relay(server_address: SocketAddr) -> (SocketAddr, Arc<AtomicU32>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let relay_address = listener.local_addr().unwrap();
    let round_trips = Arc::new(AtomicU32::new(0));
    let counter = round_trips.clone();
    thread::spawn(move || {
        let (client, _) = listener.accept().unwrap();
        let server = TcpStream::connect(server_address).unwrap();
        let has_response = Arc::new(AtomicBool::new(true));

        let response_flag = has_response.clone();
        spawn_copy(client.try_clone().unwrap(), server.try_clone().unwrap(), move || {
            if response_flag.swap(false, SeqCst) {
                counter.fetch_add(1, SeqCst);
            }
        });
        spawn_copy(server, client, move || {
            // The delay lets all of the client's pipelined messages arrive before the response is forwarded.
            thread::sleep(Duration::from_millis(20));
            has_response.store(true, SeqCst);
        });
    });
    (relay_address, round_trips)
}

/// Copies `source` to `destination` on a new thread, and calls `before_write` for each chunk.
fn spawn_copy(mut source: TcpStream, mut destination: TcpStream, before_write: impl Fn() + Send + 'static) {
    thread::spawn(move || {
        let mut buffer = [0; 65_536];
        while let length @ 1.. = source.read(&mut buffer)? {
            before_write();
            destination.write_all(&buffer[..length])?;
        }
        io::Result::Ok(())
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn payment_and_its_outcome_take_two_round_trips_each() {
    let server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let (relay_address, round_trips) = start_counting_relay(server.address);
    let direct_home = TestHome::with_database(Some(server.url()), "");
    let relayed_home = TestHome::with_database(Some(format_postgres_url(relay_address)), "");
    let proxy = relayed_home.start_proxy();
    let mut round_trip_counts = Vec::new();

    for _ in 0..6 {
        let initial_count = round_trips.load(SeqCst);
        assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("a.test/"), 1).await, "200");
        direct_home.wait_for_payments();
        round_trip_counts.push(round_trips.load(SeqCst) - initial_count);
    }

    // Use the minimum: the first payment prepares statements, and periodic maintenance overlaps some of the others.
    assert_eq!(round_trip_counts.iter().min(), Some(&4), "{round_trip_counts:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn model_call_is_recorded_in_two_round_trips() {
    let reply = r#"{"model":"m","usage":{"prompt_tokens":7,"completion_tokens":1}}"#;
    let provider =
        MockOrigin::start_with_handler(OriginProtocol::Plaintext, move |_| http::Response::new(build_full_body(reply)))
            .await;
    let server = TestPostgresServer::start();
    let (relay_address, round_trips) = start_counting_relay(server.address);
    let direct_home = TestHome::with_database(Some(server.url()), "");
    let relayed_home = TestHome::with_database(Some(format_postgres_url(relay_address)), "");
    let proxy = relayed_home.start_proxy();
    let mut round_trip_counts = Vec::new();
    direct_home.run(&["spend"]).assert_exit_code(0);

    for call_count in 1..=6 {
        let initial_count = round_trips.load(SeqCst);
        let request = proxy.build_client().post(provider.url("a.test/v1/chat/completions")).body(r#"{"model":"m"}"#);
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), "200");
        wait_until("the call is recorded", || {
            (direct_home.run_json(&["stats"])["total"]["input_tokens"] == 7 * call_count).then_some(())
        });
        round_trip_counts.push(round_trips.load(SeqCst) - initial_count);
    }

    assert_eq!(round_trip_counts.iter().min(), Some(&2), "{round_trip_counts:?}");
}

#[test]
fn payment_batch_takes_two_round_trips() {
    let server = TestPostgresServer::start();
    let (relay_address, round_trips) = start_counting_relay(server.address);
    let home = TestHome::with_database(Some(format_postgres_url(relay_address)), "");
    let mut store = LedgerStore::open(&home.ledger_location()).unwrap();
    let mut count_round_trips = |batch_size| {
        let batch: Vec<_> =
            (0..batch_size).map(|index| PaymentFixture::new(&format!("{index}.test"), 1, minutes_ago(0))).collect();
        let mut state = LedgerState::default();
        for fixture in &batch {
            state.request_reservation(&fixture.request, fixture.timestamp);
        }
        let reserve_batch = |_: &LedgerTransaction, state: &mut LedgerState| {
            for PaymentFixture { request, payment, allow_reason, timestamp, .. } in &batch {
                let verdict = &Ok(*allow_reason);
                let reservation = Reservation {
                    request,
                    payment,
                    terms: &payment.terms,
                    verdict,
                    approval_id: None,
                    mandate_ids: &[],
                };
                let payment_id = state.reserve_payment(reservation, *timestamp);
                state.settle_payment(payment_id, &PaymentOutcome::default());
            }
            Ok(())
        };

        let initial_count = round_trips.load(SeqCst);
        store.write_state(Durability::Synced, state, reserve_batch).unwrap();
        round_trips.load(SeqCst) - initial_count
    };

    // The first batch prepares the statements.
    count_round_trips(1);
    assert_eq!(count_round_trips(50), 2);
}

#[test]
fn alternatives_among_64_hosts_take_six_round_trips() {
    let server = TestPostgresServer::start();
    let [direct_home] = create_homes(&server, "");
    let services_path = direct_home.file_path("services.yml");
    let format_service =
        |index| format!("  - {{ name: S, category: search, domain: s{index}.test, priceUSDC: 0.01 }}\n");
    std::fs::write(&services_path, format!("services:\n{}", (0..64).map(format_service).collect::<String>())).unwrap();
    direct_home.run(&["routescore", "import", services_path.to_str().unwrap()]).assert_exit_code(0);

    let (relay_address, round_trips) = start_counting_relay(server.address);
    let relayed_home = TestHome::with_database(Some(format_postgres_url(relay_address)), "");
    let mut store = LedgerStore::open(&relayed_home.ledger_location()).unwrap();
    let PaymentFixture { request, timestamp, .. } = PaymentFixture::new("s0.test", 1, minutes_ago(0));
    let find_alternatives = |transaction: &LedgerTransaction| {
        find_alternative_services(transaction, &Default::default(), &request.principal, &request.origin, "/", timestamp)
    };

    // The first search prepares the statements.
    store.read(find_alternatives).unwrap();
    let initial_count = round_trips.load(SeqCst);
    assert_eq!(store.read(find_alternatives).unwrap().len(), 3);
    assert_eq!(round_trips.load(SeqCst) - initial_count, 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn newer_damaged_or_missing_ledger_blocks_payments() {
    let server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let [home] = create_homes(&server, "");
    let proxy = home.start_proxy();
    let url = seller.url("a.test/");
    assert_eq!(send_payment_cents(&proxy.build_client(), &url, 1).await, "200");
    home.wait_for_payments();

    for (break_sql, repair_sql, reason) in [
        (
            "UPDATE sentinel_ledger SET format = format + 90",
            "UPDATE sentinel_ledger SET format = format - 90",
            "upgrade",
        ),
        ("UPDATE totals SET usd = 'x' || usd", "UPDATE totals SET usd = substr(usd, 2)", "is damaged"),
        (
            "ALTER SCHEMA public RENAME TO away; CREATE SCHEMA public",
            "DROP SCHEMA public; ALTER SCHEMA away RENAME TO public",
            "it is missing",
        ),
    ] {
        run_psql(&server.url(), break_sql);
        assert!(home.run(&["spend"]).assert_exit_code(1).stderr.contains(reason), "{reason}");
        for _ in 0..2 {
            assert_eq!(send_payment_cents(&proxy.build_client(), &url, 1).await, "ledger_unavailable", "{reason}");
        }
        run_psql(&server.url(), repair_sql);
    }

    assert_eq!(send_payment_cents(&proxy.build_client(), &url, 1).await, "200");
    assert_eq!(home.get_daily_spend(), "0.02");
}

#[test]
fn nul_in_seller_text_is_stored_as_replacement_character() {
    let server = TestPostgresServer::start();
    let [home] = create_homes(&server, "");
    home.insert_payments(&[PaymentFixture::new("a.test", 1, minutes_ago(0)).with_receipt("a\0b")]);
    assert_eq!(home.get_payment_column("transaction"), ["a\u{fffd}b"]);
}
