//! The PostgreSQL backend. Writers are serialized by one table lock, as they are in SQLite, so every rule holds for any
//! number of proxies.

mod connection;
mod pooler;
mod session;
mod tls;

use std::time::Duration;

use sentinel_core::policy::LedgerUrl;
use sentinel_util::random;

pub(crate) use self::connection::{PgValue, describe_error};
use self::{connection::PgConnection, session::PgSession};
use super::{Backend, BatchQuery, Durability, SqlExecutor, TransactionMode};
use crate::{
    LedgerTransaction, SqlResult,
    error::{LedgerErrorKind, MISSING_LEDGER_HINT},
    schema::{CURRENT_FORMAT, POSTGRES_MIGRATIONS, check_format, migrate_rows},
    sql::{FromColumn, SqlRow, params},
};

/// A proxy that freezes or disconnects while it holds the lock loses it within seconds, and `synchronous_commit` is
/// never off by default. The planner is restricted to indexes, since a plan that is cached while a table is small
/// stays in use when it is large.
const SESSION_SETTINGS_SQL: &str = "
    SET lock_timeout = '8s'; SET idle_in_transaction_session_timeout = '5s'; SET jit = off;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET cursor_tuple_fraction = 1;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
/// Each statement after the lock sees everything that was committed before it.
const BEGIN_SYNCED_SQL: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; LOCK sentinel_ledger IN EXCLUSIVE MODE";
const BEGIN_UNSYNCED_SQL: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off; LOCK sentinel_ledger IN EXCLUSIVE MODE";
const BEGIN_READ_SQL: &str = "
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL enable_seqscan = on; SET LOCAL enable_bitmapscan = on;
    SET LOCAL enable_hashjoin = on; SET LOCAL enable_mergejoin = on";
/// The advisory lock, whose key is "SNTL", prevents two processes from creating the tables at once.
const BEGIN_MIGRATION_SQL: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 0; SET LOCAL enable_seqscan = on;
    SELECT pg_advisory_xact_lock(x'534e544c'::bigint)";
const SELECT_FORMAT_SQL: &str = "SELECT format FROM sentinel_ledger";
/// Selects the instances whose advisory locks are held. It runs only under the write lock, so no two connections probe
/// at once. A connection can always acquire its own lock, so the result omits this instance.
const SELECT_CONNECTED_INSTANCES_SQL: &str = "SELECT name FROM carriers WHERE NOT pg_try_advisory_xact_lock(key)";

/// The timeout of one round trip of a write. It exceeds `lock_timeout`, and is less than the timeout of a job.
const WRITE_TIMEOUT: Duration = Duration::from_secs(9);
/// The timeout of one round trip of a report or a migration.
const LONG_QUERY_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct PostgresBackend {
    url: LedgerUrl,
    session: PgSession,
    registration: Option<InstanceRegistration>,
}

/// A row of `carriers`, the table of connected proxy instances. An instance holds a shared advisory lock on `lock_key`
/// while it is connected.
struct InstanceRegistration {
    instance_id: String,
    lock_key: i64,
}

impl PostgresBackend {
    /// Connects to `url` and migrates the ledger. With `may_create`, creates the tables if there are none.
    pub(crate) fn open(url: &LedgerUrl, may_create: bool) -> Result<Self, LedgerErrorKind> {
        let mut session = open_session(url)?;
        check_encoding(&session)?;
        match read_format(&session)? {
            0 if !may_create => {
                return Err(LedgerErrorKind::Unavailable(format!("it is missing; {MISSING_LEDGER_HINT}")));
            }
            0..CURRENT_FORMAT => run_migrations(&mut session)?,
            format => check_format(format)?,
        }
        Ok(Self { url: url.clone(), session, registration: None })
    }

    fn try_begin(
        &mut self,
        mode: TransactionMode,
        queries: &mut [&mut dyn BatchQuery],
    ) -> Result<Vec<String>, LedgerErrorKind> {
        let is_write = mode != TransactionMode::Read;
        self.session.timeout = if is_write { WRITE_TIMEOUT } else { LONG_QUERY_TIMEOUT };
        self.session.queue_script(match mode {
            TransactionMode::Read => BEGIN_READ_SQL,
            TransactionMode::Write(Durability::Synced) => BEGIN_SYNCED_SQL,
            TransactionMode::Write(Durability::Unsynced) => BEGIN_UNSYNCED_SQL,
        });
        let format_index = self.session.queue_statement(SELECT_FORMAT_SQL, &[]);
        let instances_index =
            if is_write { Some(self.session.queue_statement(SELECT_CONNECTED_INSTANCES_SQL, &[])) } else { None };
        let queries_index = self.session.queue_queries(queries);
        let results = self.session.flush()?;

        // A newer sentinel may migrate the ledger while this one runs.
        let formats: Vec<u32> = read_first_column(&results[format_index])?;
        check_format(formats.first().map_or(0, |format| *format as usize))?;
        session::distribute_rows(queries, &results[queries_index..])?;
        match instances_index {
            Some(index) => Ok(read_first_column(&results[index])?),
            None => Ok(Vec::new()),
        }
    }

    /// Writes this instance's row and acquires its lock, and deletes the rows of instances that have disconnected.
    fn write_registration(&self) -> SqlResult<()> {
        let Some(InstanceRegistration { instance_id, lock_key }) = &self.registration else { return Ok(()) };
        self.session.queue_script(BEGIN_UNSYNCED_SQL);
        let sql = "DELETE FROM carriers WHERE name = $1 OR pg_try_advisory_xact_lock(key)";
        self.session.execute(sql, params![instance_id])?;
        self.session.execute("INSERT INTO carriers VALUES ($1, $2)", params![instance_id, lock_key])?;
        self.session.execute("SELECT pg_advisory_lock_shared($1)", params![lock_key])?;
        self.commit()
    }
}

impl Backend for PostgresBackend {
    fn begin(
        &mut self,
        mode: TransactionMode,
        queries: &mut [&mut dyn BatchQuery],
    ) -> Result<Vec<String>, LedgerErrorKind> {
        let result = self.try_begin(mode, queries);
        if result.is_ok() || !self.session.is_closed() {
            return result;
        }
        // The server closed the connection while it was idle. Reconnect, so that the payment is not refused.
        self.session = open_session(&self.url)?;
        self.write_registration()?;
        self.try_begin(mode, queries)
    }

    fn executor(&self) -> &dyn SqlExecutor {
        &self.session
    }

    fn commit(&self) -> SqlResult<()> {
        self.session.run_script("COMMIT")
    }

    fn roll_back(&self) {
        self.session.clear_queue();
        let _ = self.session.run_script("ROLLBACK");
    }

    fn register_instance(&mut self, instance_id: &str) -> Result<(), LedgerErrorKind> {
        let lock_key = i64::from_le_bytes(random::generate_bytes());
        self.registration = Some(InstanceRegistration { instance_id: instance_id.to_owned(), lock_key });
        Ok(self.write_registration()?)
    }

    fn close(self: Box<Self>) {}
}

fn read_first_column<T: FromColumn>(rows: &[tokio_postgres::Row]) -> SqlResult<Vec<T>> {
    rows.iter().map(|row| SqlRow::Postgres(row).get(0)).collect()
}

fn open_session(url: &LedgerUrl) -> Result<PgSession, LedgerErrorKind> {
    let connection = PgConnection::connect(url)?;
    pooler::check_dedicated_session(&connection, url)?;
    let session = PgSession::new(connection, WRITE_TIMEOUT);
    session.run_script(SESSION_SETTINGS_SQL)?;
    Ok(session)
}

/// Fails if the database's encoding rejects some characters, since an agent's path or a seller's text may contain any.
fn check_encoding(session: &PgSession) -> Result<(), LedgerErrorKind> {
    let sql = "SELECT current_setting('server_encoding')";
    let encoding: String = LedgerTransaction::from_executor(session).query_value(sql, &[])?.unwrap_or_default();
    match encoding.as_str() {
        "UTF8" | "SQL_ASCII" => Ok(()),
        _ => Err(LedgerErrorKind::Unavailable(format!(
            "its encoding is {encoding}; create the database with ENCODING 'UTF8'"
        ))),
    }
}

/// Returns the ledger's format, or 0 if the current schema has no ledger.
fn read_format(session: &PgSession) -> SqlResult<usize> {
    let transaction = LedgerTransaction::from_executor(session);
    let sql = "SELECT 1 FROM pg_tables WHERE tablename = 'sentinel_ledger' AND schemaname = current_schema()";
    if !transaction.has_row(sql, &[])? {
        return Ok(0);
    }
    Ok(transaction.query_value::<u32>(SELECT_FORMAT_SQL, &[])?.unwrap_or_default() as usize)
}

/// Applies the migrations that the database lacks, in one transaction.
fn run_migrations(session: &mut PgSession) -> SqlResult<()> {
    session.timeout = LONG_QUERY_TIMEOUT;
    session.run_script(BEGIN_MIGRATION_SQL)?;
    let initial_format = read_format(session)?;
    if initial_format > 0 {
        session.run_script("LOCK sentinel_ledger IN EXCLUSIVE MODE")?;
    }
    for (format, sql) in (1..).zip(POSTGRES_MIGRATIONS).skip(initial_format) {
        session.run_script(sql)?;
        migrate_rows(&LedgerTransaction::from_executor(session), format)?;
        session.execute("UPDATE sentinel_ledger SET format = $1", params![format])?;
    }
    session.run_script("COMMIT")
}
