//! Detects a connection pooler that shares server sessions between clients, as PgBouncer does in transaction mode.
//!
//! The ledger keeps settings, prepared statements and an advisory lock in its session. Behind such a pooler they would
//! be lost, and would leak to other clients. The queries here change no session state, and run before any that do.

use std::time::Duration;

use sentinel_core::policy::LedgerUrl;
use tokio_postgres::SimpleQueryMessage;

use super::{WRITE_TIMEOUT, connection::PgConnection};
use crate::{SqlResult, error::LedgerErrorKind};

/// A pooler may assign the same backend to a client several times by chance, so the comparison is repeated.
const PROBE_ROUNDS: usize = 4;
/// A session pool with no free backend makes the second client wait. That is not evidence of sharing.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Fails if `connection`, which is connected to `url`, does not have a dedicated server process (backend).
pub(super) fn check_dedicated_session(connection: &PgConnection, url: &LedgerUrl) -> Result<(), LedgerErrorKind> {
    if is_direct_connection(connection)? || !is_backend_shared(connection, url)? {
        return Ok(());
    }
    Err(LedgerErrorKind::Unavailable(
        "its connection pooler shares server sessions between clients, as PgBouncer does with pool_mode = transaction \
         or statement; connect to PostgreSQL directly, or set pool_mode = session"
            .into(),
    ))
}

/// Returns whether the backend received this client's startup message. A pooler applies `application_name` with SET
/// instead, which leaves `reset_val` unchanged.
fn is_direct_connection(connection: &PgConnection) -> SqlResult<bool> {
    let sql = "SELECT reset_val FROM pg_settings WHERE name = 'application_name'";
    Ok(query_text(connection, sql, WRITE_TIMEOUT)? == connection.application_name)
}

/// Returns whether the backend of `connection` changes between statements, or also serves a second client.
fn is_backend_shared(connection: &PgConnection, url: &LedgerUrl) -> SqlResult<bool> {
    let get_backend_pid = |connection, timeout| query_text(connection, "SELECT pg_backend_pid()", timeout);
    let initial_pid = get_backend_pid(connection, WRITE_TIMEOUT)?;
    let second_connection = PgConnection::connect(url).ok();
    let mut probe_connection = second_connection.as_ref();
    for _ in 0..PROBE_ROUNDS {
        match probe_connection.map(|connection| get_backend_pid(connection, PROBE_TIMEOUT)) {
            Some(Ok(second_pid)) if second_pid == initial_pid => return Ok(true),
            Some(Err(_)) => probe_connection = None,
            _ => {}
        }
        if get_backend_pid(connection, WRITE_TIMEOUT)? != initial_pid {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns the first column of the first row. The simple query protocol creates no prepared statement.
fn query_text(connection: &PgConnection, sql: &str, timeout: Duration) -> SqlResult<String> {
    let client = &connection.client;
    let messages = connection.block_on(timeout, async { Ok(client.simple_query(sql).await?) })?;
    let value = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.try_get(0).ok().flatten(),
        _ => None,
    });
    Ok(value.unwrap_or_default().to_owned())
}
