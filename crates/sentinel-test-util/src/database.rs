//! Runs the tests on PostgreSQL when `TEST_POSTGRES` holds a server's URL, as it does under `scripts/postgres`.

use std::{
    process::{self, Command},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

/// Creates an empty PostgreSQL schema and returns its URL. Returns `None` if `TEST_POSTGRES` is unset, which selects
/// SQLite.
pub fn create_test_database() -> Option<String> {
    Some(create_schema(&std::env::var("TEST_POSTGRES").ok()?))
}

/// Creates a uniquely named schema on the server at `server_url`, and returns a URL that selects it.
pub fn create_schema(server_url: &str) -> String {
    static SCHEMA_COUNTER: AtomicU32 = AtomicU32::new(0);
    let name = format!("test_{}_{}", process::id(), SCHEMA_COUNTER.fetch_add(1, Relaxed));
    run_psql(server_url, &format!("CREATE SCHEMA {name}"));
    let separator = if server_url.contains('?') { '&' } else { '?' };
    format!("{server_url}{separator}options=-csearch_path%3D{name}")
}

/// Runs `sql` with `psql` on the database at `url`, and returns its trimmed output. Panics if the command fails.
pub fn run_psql(url: &str, sql: &str) -> String {
    let output = Command::new("psql").args(["-XqAt", "-c", sql, url]).output().expect("psql is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
