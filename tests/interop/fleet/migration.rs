//! Moving a SQLite ledger into PostgreSQL, backing it up and restoring it.

use std::{fs, path::Path};

use crate::support::{
    binary::TestHome,
    database::create_schema,
    origin::MockOrigin,
    payment_fixture::{PaymentFixture, minutes_ago},
    postgres::TestPostgresServer,
    x402::*,
};

/// Returns every row of every table of the SQLite database at `path`, formatted and sorted.
fn dump_rows(path: &Path) -> Vec<String> {
    let connection = rusqlite::Connection::open(path).unwrap();
    let query_rows = |sql: &str| -> Vec<Vec<rusqlite::types::Value>> {
        let mut statement = connection.prepare(sql).unwrap();
        let column_count = statement.column_count();
        let rows = statement.query_map((), |row| (0..column_count).map(|index| row.get(index)).collect());
        rows.unwrap().map(Result::unwrap).collect()
    };

    let mut formatted_rows = Vec::new();
    for table in query_rows("SELECT name FROM sqlite_schema WHERE type = 'table'").concat() {
        let rusqlite::types::Value::Text(table) = table else { unreachable!() };
        formatted_rows
            .extend(query_rows(&format!("SELECT * FROM {table}")).iter().map(|row| format!("{table} {row:?}")));
    }
    formatted_rows.sort();
    formatted_rows
}

#[test]
fn ledger_from_a_past_release_survives_move_backup_and_restore() {
    let server = TestPostgresServer::start();
    let mut home = TestHome::with_database(None, "");
    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0/ledger.db"), home.file_path("ledger.db"))
        .unwrap();
    // Insert more rows than are copied in one page.
    home.insert_payments(&(0..2500).map(|_| PaymentFixture::new("a.test", 1, minutes_ago(9))).collect::<Vec<_>>());
    let original_rows = dump_rows(&home.file_path("ledger.db"));
    let original_payments = home.run_json(&["payments", "list", "--limit", "9999"]);

    home.database_url = Some(server.url());
    home.write_policy("");
    assert!(home.run(&["spend"]).assert_exit_code(1).stderr.contains("`sentinel ledger move` brings them along"));
    home.run(&["ledger", "move"]).assert_exit_code(0);
    assert_eq!(home.run_json(&["payments", "list", "--limit", "9999"]), original_payments);
    assert!(!home.file_path("ledger.db").exists() && dump_rows(&home.file_path("ledger.db.moved")) == original_rows);

    let backup_path = home.file_path("backup.db").display().to_string();
    home.run(&["ledger", "backup", &backup_path]).assert_exit_code(0);
    assert!(home.run(&["ledger", "backup", &backup_path]).assert_exit_code(1).stderr.contains("that file exists"));
    assert!(
        home.run(&["ledger", "restore", &backup_path]).assert_exit_code(1).stderr.contains("it has records already")
    );
    let restored_home = TestHome::with_database(Some(create_schema(&server.url())), "");
    restored_home.run(&["ledger", "restore", &backup_path]).assert_exit_code(0);
    assert_eq!(restored_home.run_json(&["payments", "list", "--limit", "9999"]), original_payments);
    assert!(dump_rows(backup_path.as_ref()) == original_rows);

    // Without the database URL, `pause` must fail instead of pausing a SQLite ledger that no proxy uses.
    home.database_url = None;
    home.write_policy("");
    assert!(home.run(&["pause"]).assert_exit_code(1).stderr.contains("this home's ledger is postgres://"));
}

#[tokio::test(flavor = "multi_thread")]
async fn proxy_using_the_moved_file_stops_paying() {
    let server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let mut home = TestHome::with_database(None, "");
    let stale_proxy = home.start_proxy();
    let url = seller.url("a.test/");
    assert_eq!(send_payment_cents(&stale_proxy.build_client(), &url, 1).await, "200");
    home.wait_for_payments();

    home.database_url = Some(server.url());
    home.write_policy("");
    home.run(&["ledger", "move"]).assert_exit_code(0);

    assert_eq!(send_payment_cents(&stale_proxy.build_client(), &url, 1).await, "ledger_unavailable");
    assert_eq!(send_payment_cents(&home.start_proxy().build_client(), &url, 1).await, "200");
    assert_eq!(home.get_daily_spend(), "0.02");
}
