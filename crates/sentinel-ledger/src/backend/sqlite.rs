//! The SQLite backend.
//!
//! SQLite treats an empty or missing file as a new database, which would read as nothing spent. A ledger is therefore
//! created under a temporary name and then moved to its path. Any other file at that path causes an error, and is
//! not modified.

use std::{
    fs, io,
    ops::ControlFlow,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{
    Connection, OpenFlags, Statement, ToSql, TransactionBehavior,
    config::DbConfig,
    types::{Assign, Null},
};

use super::{Backend, BatchQuery, BatchStatement, Durability, RowVisitor, SqlExecutor, TransactionMode};
use crate::{
    LedgerTransaction, SqlError, SqlResult,
    error::{LedgerErrorKind, MISSING_LEDGER_HINT},
    schema::{CURRENT_FORMAT, SQLITE_MIGRATIONS, check_format, migrate_rows},
    sql::{OwnedParams, SqlRow, SqlValue},
};

/// "SNTL", in the file's header.
const APPLICATION_ID: u32 = 0x534e_544c;
/// The suffix of an empty file which records that a home directory has had a ledger.
const CREATED_MARKER_SUFFIX: &str = ".made";
/// SQLite treats a file that is smaller than its smallest page as new, and deletes its write-ahead log.
const MIN_FILE_BYTES: u64 = 512;
/// Another process's transaction is short, so the lock is polled often, for about ten seconds in total.
const BUSY_RETRY_DELAY: Duration = Duration::from_millis(1);
const MAX_BUSY_RETRIES: i32 = 10_000;
const STATEMENT_CACHE_CAPACITY: usize = 96;

pub(crate) struct SqliteBackend {
    connection: Connection,
    path: PathBuf,
    /// The inode that `path` had when it was opened.
    inode: u64,
    /// The connection's current `synchronous` setting.
    durability: Durability,
}

impl SqliteBackend {
    /// Opens and migrates the ledger at `path`. With `may_create`, creates it if none has ever existed there.
    pub(crate) fn open(path: &Path, may_create: bool) -> Result<Self, LedgerErrorKind> {
        if may_create {
            create_if_never_used(path)?;
        }
        let metadata = fs::metadata(path).map_err(LedgerErrorKind::unavailable)?;
        if metadata.len() < MIN_FILE_BYTES {
            return Err(LedgerErrorKind::Corrupt(format!("it holds only {} bytes", metadata.len())));
        }

        let mut backend = Self {
            connection: open_connection(path)?,
            path: path.into(),
            inode: metadata.ino(),
            durability: Durability::Synced,
        };
        if backend.read_supported_format()? < CURRENT_FORMAT {
            run_migrations(&mut backend.connection)?;
        }
        Ok(backend)
    }

    fn read_supported_format(&self) -> Result<usize, LedgerErrorKind> {
        let is_ledger = self.read_pragma("PRAGMA application_id")? == APPLICATION_ID;
        let format = if is_ledger { self.read_pragma("PRAGMA user_version")? as usize } else { 0 };
        check_format(format)?;
        Ok(format)
    }

    fn read_pragma(&self, sql: &str) -> SqlResult<u32> {
        Ok(self.connection.prepare_cached(sql)?.query_row((), |row| row.get(0))?)
    }

    fn set_durability(&mut self, durability: Durability) -> SqlResult<()> {
        if durability != self.durability {
            let level = if durability == Durability::Synced { "FULL" } else { "NORMAL" };
            self.connection.pragma_update(None, "synchronous", level)?;
            self.durability = durability;
        }
        Ok(())
    }
}

impl Backend for SqliteBackend {
    fn begin(
        &mut self,
        mode: TransactionMode,
        queries: &mut [&mut dyn BatchQuery],
    ) -> Result<Vec<String>, LedgerErrorKind> {
        match mode {
            TransactionMode::Read => self.executor().execute("BEGIN DEFERRED", &[])?,
            TransactionMode::Write(durability) => {
                self.set_durability(durability)?;
                self.executor().execute("BEGIN IMMEDIATE", &[])?;
            }
        }
        // SQLite would keep writing to an unlinked file, which no other process can see.
        if !fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.inode) {
            return Err(LedgerErrorKind::unavailable("it was removed or replaced"));
        }
        // A newer sentinel may migrate the ledger while this one runs.
        self.read_supported_format()?;
        self.connection.query_batch(queries)?;
        Ok(Vec::new())
    }

    fn executor(&self) -> &dyn SqlExecutor {
        &self.connection
    }

    fn commit(&self) -> SqlResult<()> {
        self.executor().execute("COMMIT", &[])
    }

    fn roll_back(&self) {
        if !self.connection.is_autocommit() {
            let _ = self.executor().execute("ROLLBACK", &[]);
        }
    }

    /// Processes that share a file detect each other with lock files instead.
    fn register_instance(&mut self, _instance_id: &str) -> Result<(), LedgerErrorKind> {
        Ok(())
    }

    /// Checkpoints the write-ahead log if no other connection is open.
    fn close(self: Box<Self>) {
        let _ = self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false);
    }
}

impl SqlExecutor for Connection {
    fn execute(&self, sql: &str, params: &[SqlValue]) -> SqlResult<()> {
        let mut statement = self.prepare_cached(sql)?;
        bind_params(&mut statement, params)?;
        statement.raw_execute()?;
        Ok(())
    }

    fn execute_batch(&self, statement: BatchStatement, rows: Vec<OwnedParams>) -> SqlResult<()> {
        let mut statement = self.prepare_cached(statement.sql)?;
        for params in &rows {
            bind_params(&mut statement, params)?;
            statement.raw_execute()?;
        }
        Ok(())
    }

    fn query(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()> {
        let mut statement = self.prepare_cached(sql)?;
        bind_params(&mut statement, params)?;
        visit_rows(&mut statement, visit)
    }

    fn stream(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()> {
        self.query(sql, params, visit)
    }

    fn query_batch(&self, queries: &mut [&mut dyn BatchQuery]) -> SqlResult<()> {
        for query in queries {
            let mut statement = self.prepare_cached(query.statement().sql)?;
            for key_index in 0..query.keys().len() {
                bind_params(&mut statement, &query.keys()[key_index])?;
                visit_rows(&mut statement, &mut |row| query.add_row(key_index, row).map(ControlFlow::Continue))?;
            }
            query.finish();
        }
        Ok(())
    }

    fn check_integrity(&self) -> SqlResult<Option<String>> {
        let finding: String = self.query_row("PRAGMA quick_check(1)", (), |row| row.get(0))?;
        Ok((finding != "ok").then_some(finding))
    }
}

/// Binds `params` by name. To SQLite `$2` is a name, whose index depends on where it first appears.
fn bind_params(statement: &mut Statement, params: &[SqlValue]) -> SqlResult<()> {
    for index in 1..=statement.parameter_count() {
        let name = statement.parameter_name(index).unwrap_or_default();
        let number = name.strip_prefix('$').and_then(|digits| digits.parse::<usize>().ok());
        let Some(value) = number.and_then(|number| params.get(number.checked_sub(1)?)) else {
            return Err(SqlError::Sqlite(rusqlite::Error::InvalidParameterName(name.into())));
        };
        statement.raw_bind_parameter(index, value)?;
    }
    Ok(())
}

fn visit_rows(statement: &mut Statement, visit: RowVisitor) -> SqlResult<()> {
    let mut rows = statement.raw_query();
    let mut column_names = Vec::new();
    let mut is_first_row = true;
    while let Some(row) = rows.next()? {
        // Most statements return one row, for which copying the names would cost more than it saves.
        if !is_first_row && column_names.is_empty() {
            column_names = row.as_ref().column_names().map(String::from).collect();
        }
        is_first_row = false;
        if visit(&SqlRow::Sqlite(row, &column_names))?.is_break() {
            break;
        }
    }
    Ok(())
}

impl ToSql for SqlValue<'_> {
    fn to_sql(&self, target: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null(_) => Null.to_sql(target),
            Self::Integer(number) => number.to_sql(target),
            Self::Text(text) => text.to_sql(target),
            Self::Blob(bytes) => bytes.to_sql(target),
        }
    }
}

/// Removes the marker of a ledger at `path` that no longer exists, so that a new one may be created.
pub(crate) fn clear_stale_marker(path: &Path) {
    if fs::symlink_metadata(path).is_err() {
        let _ = fs::remove_file(append_path_suffix(path, CREATED_MARKER_SUFFIX));
    }
}

pub(crate) fn append_path_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn open_connection(path: &Path) -> SqlResult<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(path, flags)?;
    // Closing must not write to a file that turns out to be damaged or too new.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.busy_handler(Some(|retry_count| {
        std::thread::sleep(BUSY_RETRY_DELAY);
        retry_count < MAX_BUSY_RETRIES
    }))?;
    connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
    connection
        .execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 16777216")?;
    Ok(connection)
}

/// Creates a ledger at `path` if there is none. Fails if one existed there before.
fn create_if_never_used(path: &Path) -> Result<(), LedgerErrorKind> {
    // The marker and the write-ahead log are checked first, because a concurrent process creates the ledger before
    // either of them.
    let marker_path = append_path_suffix(path, CREATED_MARKER_SUFFIX);
    let was_used = append_path_suffix(path, "-wal").exists() || marker_path.exists();
    if fs::symlink_metadata(path).is_ok() {
        return Ok(());
    }
    if was_used {
        return Err(LedgerErrorKind::Unavailable(format!("it is missing; {MISSING_LEDGER_HINT}")));
    }
    create_database(path).map_err(LedgerErrorKind::unavailable)?;
    fs::write(marker_path, "").map_err(LedgerErrorKind::unavailable)
}

fn create_database(path: &Path) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    let (file, temporary_path) = tempfile::NamedTempFile::new_in(directory)?.into_parts();
    initialize_database(&temporary_path).map_err(io::Error::other)?;
    file.sync_all()?;
    drop(file);
    match temporary_path.persist_noclobber(path) {
        Ok(()) => Ok(()),
        // Another process created it first.
        Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(failure) => Err(failure.error),
    }
}

fn initialize_database(path: &Path) -> SqlResult<()> {
    let mut connection = Connection::open(path)?;
    connection.execute_batch(&format!("PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID}"))?;
    run_migrations(&mut connection)?;
    Ok(connection.pragma_update(None, "journal_mode", "WAL")?)
}

/// Applies the migrations that the database lacks, in one transaction.
pub(crate) fn run_migrations(connection: &mut Connection) -> SqlResult<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let initial_format: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    for (format, sql) in (1..).zip(SQLITE_MIGRATIONS).skip(initial_format as usize) {
        transaction.execute_batch(sql)?;
        migrate_rows(&LedgerTransaction::from_executor(&*transaction), format)?;
        transaction.pragma_update(None, "user_version", format)?;
    }
    Ok(transaction.commit()?)
}
