//! Tests of upgrading a ledger that 0.2.0 wrote: in SQLite, or in PostgreSQL when run by `scripts/postgres`.

use std::{collections::BTreeMap, fs, process::Command};

use http::Method;
use rusqlite::{Connection, types::Value as SqlValue};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::fixtures::assert_json_contains;
use crate::support::{
    binary::{CommandOutput, ProxyProcess, TestHome},
    database::run_psql,
    origin::{MockOrigin, OriginProtocol},
    x402::{TestResponse, build_receipt_response},
};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.2.0/full-ledger");
/// The segment of each request's path that the ledger stores as `*`.
const API_KEY: &str = "0123456789abcdef0123456789abcdef";
/// The number of tables in ledger format 3, without the two that only PostgreSQL has.
const TABLE_COUNT: usize = 20;

/// A paid request for which 0.2.0 stored an approval request.
#[derive(Deserialize)]
struct RecordedRequest {
    name: String,
    /// The state of the approval request: `pending`, `approved` or `denied`.
    state: String,
    /// The refusal code that caused the approval request.
    code: String,
    method: String,
    url: String,
    headers: BTreeMap<String, String>,
    body: String,
}

/// The output of version 0.2.0 while it wrote the SQLite or the PostgreSQL ledger.
#[derive(Deserialize)]
struct RecordedOutput {
    /// The approval IDs, keyed by request name.
    approval_ids: BTreeMap<String, String>,
    /// The JSON outputs, keyed by command line.
    commands: BTreeMap<String, Value>,
}

/// A proxy on an upgraded copy of the ledger, and a seller that accepts every payment.
struct UpgradedProxy {
    proxy: ProxyProcess,
    home: TestHome,
    seller: MockOrigin,
}

impl UpgradedProxy {
    async fn start() -> Self {
        let seller =
            MockOrigin::start_with_handler(OriginProtocol::Plaintext, |_| build_receipt_response(200, true, "goods"))
                .await;
        let home = create_home();
        home.write_policy(&format!("{}network.hosts.'seller.test' = '{}'", read_fixture("rules.toml"), seller.address));
        let proxy = home.start_proxy();
        home.run_as_admin(&["resume"]);
        Self { proxy, home, seller }
    }

    async fn send_request(&self, request: &RecordedRequest, url: &str) -> TestResponse {
        let method: Method = request.method.parse().unwrap();
        let mut builder = self.proxy.build_client().request(method, url).body(request.body.clone());
        for (name, value) in &request.headers {
            builder = builder.header(name, value);
        }
        TestResponse::fetch(builder).await
    }

    fn get_approval_id(&self, request: &RecordedRequest) -> String {
        read_recorded_output(&self.home).approval_ids[&request.name].clone()
    }

    /// Asserts that `request` reaches the seller, and that its stored approval is what admitted it.
    async fn assert_admitted(&self, request: &RecordedRequest) {
        assert_eq!(self.send_request(request, &request.url).await.outcome_code(), "200", "{}", request.name);
        assert_eq!(self.seller.received_requests().len(), 1, "{}", request.name);
        let query =
            format!("SELECT id FROM approvals WHERE state = 'used' AND id = '{}'", self.get_approval_id(request));
        assert_eq!(query_rows(&self.home, &query).len(), 1, "{}", request.name);
    }
}

fn read_fixture(name: &str) -> String {
    fs::read_to_string(format!("{FIXTURE_DIRECTORY}/{name}")).unwrap()
}

fn parse_fixture<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_str(&read_fixture(name)).unwrap()
}

fn read_recorded_output(home: &TestHome) -> RecordedOutput {
    parse_fixture(if home.database_url.is_some() { "postgres.json" } else { "sqlite.json" })
}

fn read_requests(state: &str) -> Vec<RecordedRequest> {
    let mut requests: Vec<RecordedRequest> = parse_fixture("requests.json");
    requests.retain(|request| request.state == state);
    assert!(!requests.is_empty(), "requests.json has no request in state {state}");
    requests
}

/// Creates a home with a copy of the ledger, which is still in format 3.
fn create_home() -> TestHome {
    let home = TestHome::with_policy(&read_fixture("rules.toml"));
    let Some(url) = &home.database_url else {
        fs::copy(format!("{FIXTURE_DIRECTORY}/ledger.db"), home.file_path("ledger.db")).unwrap();
        return home;
    };
    // The dump names the schema `public`, and each test has a schema of its own.
    let schema = run_psql(url, "SELECT current_schema()");
    fs::write(home.file_path("ledger.sql"), read_fixture("ledger.sql").replace("public.", &format!("{schema}.")))
        .unwrap();
    let mut restore = Command::new("psql");
    restore.args(["-Xq1", "-v", "ON_ERROR_STOP=1", "-f"]).arg(home.file_path("ledger.sql")).arg(url);
    CommandOutput::capture(&mut restore).assert_exit_code(0);
    home
}

/// Returns the rows of `query` in sorted order, with `|` between the columns.
fn query_rows(home: &TestHome, query: &str) -> Vec<String> {
    let mut rows: Vec<String> = match &home.database_url {
        Some(url) => run_psql(url, query).lines().map(String::from).collect(),
        None => {
            let connection = Connection::open(home.file_path("ledger.db")).unwrap();
            let mut statement = connection.prepare(query).unwrap();
            statement.query_map([], format_sqlite_row).unwrap().map(Result::unwrap).collect()
        }
    };
    rows.sort();
    rows
}

fn format_sqlite_row(row: &rusqlite::Row) -> rusqlite::Result<String> {
    let mut columns = Vec::new();
    for index in 0..row.as_ref().column_count() {
        columns.push(match row.get(index)? {
            SqlValue::Text(text) => text,
            value => format!("{value:?}"),
        });
    }
    Ok(columns.join("|"))
}

/// Returns each table's name and its quoted column names, with `|` between them.
fn list_tables(home: &TestHome) -> Vec<String> {
    let query = if home.database_url.is_some() {
        r#"SELECT table_name, string_agg('"' || column_name || '"', ',') FROM information_schema.columns
           WHERE table_schema = current_schema() AND table_name NOT IN ('sentinel_ledger', 'carriers') GROUP BY 1"#
    } else {
        r#"SELECT t.name, group_concat('"' || c.name || '"') FROM sqlite_schema t, pragma_table_info(t.name) c
           WHERE t.type = 'table' GROUP BY 1"#
    };
    query_rows(home, query)
}

#[test]
fn migration_keeps_every_row_of_every_table() {
    let original = create_home();
    let migrated = create_home();
    assert_eq!(migrated.run_json(&["spend"])["paused"], true);
    let tables = list_tables(&original);
    assert_eq!(tables.len(), TABLE_COUNT);
    for table in &tables {
        let (name, columns) = table.split_once('|').unwrap();
        let expected = query_rows(&original, &format!("SELECT {columns} FROM {name}"));
        assert!(!expected.is_empty(), "the fixture has no row in {name}");
        let columns = columns.replace(r#""binding""#, "coalesce(request_digest, binding)");
        assert_eq!(query_rows(&migrated, &format!("SELECT {columns} FROM {name}")), expected, "{name}");
    }
    assert_eq!(
        query_rows(&migrated, "SELECT id FROM approvals WHERE request_digest IS NOT NULL"),
        query_rows(&original, "SELECT id FROM approvals WHERE code IN ('payment_unresolved', 'payment_unpriced')"),
    );
}

#[test]
fn command_output_matches_0_2_0() {
    let home = create_home();
    let commands = read_recorded_output(&home).commands;
    assert!(!commands.is_empty());
    for (command, expected) in &commands {
        assert_json_contains(&home.run_json(&command.split(' ').collect::<Vec<_>>()), expected, command);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn pending_request_matches_its_payment_and_admits_it_once_approved() {
    // Some requests carry the same authorization, so each is admitted on its own copy of the ledger.
    for request in read_requests("pending") {
        let upgraded = UpgradedProxy::start().await;
        let approval_id = upgraded.get_approval_id(&request);
        let response = upgraded.send_request(&request, &request.url).await;
        assert_eq!(response.outcome_code(), request.code, "{}", request.name);
        assert_eq!(response.approval_id(), approval_id, "{}", request.name);
        upgraded.home.run_as_admin(&["approve", &approval_id]);
        upgraded.assert_admitted(&request).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn approved_request_admits_its_payment() {
    for request in read_requests("approved") {
        UpgradedProxy::start().await.assert_admitted(&request).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn denied_request_blocks_its_payment() {
    let upgraded = UpgradedProxy::start().await;
    for request in read_requests("denied") {
        assert_eq!(
            upgraded.send_request(&request, &request.url).await.outcome_code(),
            "approval_denied",
            "{}",
            request.name
        );
    }
    assert!(upgraded.seller.received_requests().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn approval_does_not_cover_a_path_that_differs_only_in_a_redacted_segment() {
    let upgraded = UpgradedProxy::start().await;
    // At another URL, an unresolved payment's retry would be a different purchase, which needs no approval.
    for request in read_requests("approved").iter().filter(|request| request.code != "payment_unresolved") {
        let mut approval_ids = vec![upgraded.get_approval_id(request)];
        // The second URL must not match the request that this build stores for the first, either.
        for digit in ["1", "2"] {
            let url = request.url.replace(API_KEY, &digit.repeat(API_KEY.len()));
            let response = upgraded.send_request(request, &url).await;
            assert_eq!(response.outcome_code(), request.code, "{}", request.name);
            assert!(!approval_ids.contains(&response.approval_id()), "{}", request.name);
            approval_ids.push(response.approval_id());
        }
    }
    assert!(upgraded.seller.received_requests().is_empty());
}
