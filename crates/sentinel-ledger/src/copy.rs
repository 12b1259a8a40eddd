//! Copies a whole ledger between databases, for a backup, a restore or a move to PostgreSQL.

use std::{collections::BTreeMap, fs, io, mem, path::Path};

use rusqlite::{Connection, types::ValueRef};

use crate::{
    Durability, LedgerError, LedgerLocation, LedgerStore, LedgerTransaction, SqlResult,
    backend::{
        BatchStatement,
        sqlite::{self, append_path_suffix},
    },
    sql::{SqlRow, SqlType, SqlValue, params},
};

/// The suffix that is appended to the SQLite file's name when PostgreSQL replaces it.
const MOVED_SUFFIX: &str = ".moved";
/// The suffixes of a SQLite database's files.
const DATABASE_FILE_SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];
/// The number of rows that are inserted together.
const INSERT_BATCH_SIZE: usize = 2000;

/// The number of rows in each table, by table name.
pub type TableRowCounts = BTreeMap<String, u64>;

/// Atomically writes one snapshot of `source` to a new SQLite file at `backup_path`, without blocking writers.
pub fn create_backup(source: &LedgerLocation, backup_path: &Path) -> Result<TableRowCounts, LedgerError> {
    let backup = LedgerLocation::file(backup_path);
    let build_io_error = |cause: io::Error| backup.build_unavailable_error(cause);
    if fs::symlink_metadata(backup_path).is_ok() {
        return Err(backup.build_unavailable_error("that file exists, and a backup never overwrites a file"));
    }
    let mut source_store = LedgerStore::open_existing(source)?;
    let staging_directory = tempfile::tempdir_in(backup.directory()).map_err(build_io_error)?;
    let staged = LedgerLocation::file(&staging_directory.path().join("ledger.db"));
    // Only this process opens the staged file, so a backup may be written to a network file system.
    let mut target_store = LedgerStore::connect(&staged, true)?;
    let row_counts = source_store
        .read(|source| Ok(target_store.write(Durability::Synced, |target| copy_tables(source, target))))??;
    target_store.close();

    let staged_path = tempfile::TempPath::try_from_path(staged.file).map_err(build_io_error)?;
    staged_path.persist_noclobber(backup_path).map_err(|failure| build_io_error(failure.error))?;
    Ok(row_counts)
}

/// Copies the backup at `backup_path` into `target`, which must have no records.
pub fn restore_backup(backup_path: &Path, target: &LedgerLocation) -> Result<TableRowCounts, LedgerError> {
    let backup = LedgerLocation::file(backup_path);
    let build_io_error = |cause: io::Error| backup.build_unavailable_error(cause);
    // Opening a ledger may migrate it, so a copy of the backup is opened.
    let staging_directory = tempfile::tempdir_in(target.directory()).map_err(build_io_error)?;
    let staged_path = staging_directory.path().join(backup_path.file_name().unwrap_or_default());
    fs::copy(backup_path, &staged_path).map_err(build_io_error)?;
    let log_path = append_path_suffix(backup_path, "-wal");
    if log_path.exists() {
        fs::copy(log_path, append_path_suffix(&staged_path, "-wal")).map_err(build_io_error)?;
    }
    let mut source_store = LedgerStore::open_existing(&LedgerLocation::file(&staged_path))
        .map_err(|error| backup.build_error(error.kind))?;

    LedgerStore::clear_stale_markers(target);
    let mut target_store = LedgerStore::open(target)?;
    let row_counts = source_store.read(|source| Ok(copy_into_empty_ledger(source, &mut target_store, target)))??;
    target_store.close();
    Ok(row_counts)
}

/// Moves the SQLite ledger of `location` into its PostgreSQL database. The file is locked throughout and is renamed at
/// the end, so a proxy that still has it open cannot count a payment that other proxies would not see.
pub fn move_to_server(location: &LedgerLocation) -> Result<TableRowCounts, LedgerError> {
    let mut source_store = LedgerStore::open_existing(&LedgerLocation::file(&location.file))?;
    let mut target_store = LedgerStore::connect(location, true)?;
    let mut copy_and_archive = |source: &LedgerTransaction| {
        let row_counts = copy_into_empty_ledger(source, &mut target_store, location)?;
        archive_file(&location.file)?;
        Ok(row_counts)
    };
    let row_counts = source_store.write(Durability::Synced, |source| Ok(copy_and_archive(source)))??;
    // Opening records that this home directory uses the server.
    LedgerStore::open(location)?;
    Ok(row_counts)
}

/// Archives the file of `location` if it has no records. Otherwise fails, since the server would lack their spend.
pub(crate) fn archive_file_if_empty(location: &LedgerLocation) -> Result<(), LedgerError> {
    let archive_if_empty = |transaction: &LedgerTransaction| {
        if is_ledger_empty(transaction)? {
            return Ok(archive_file(&location.file));
        }
        let cause = "this home has a ledger of its own with records in it; `sentinel ledger move` brings them along";
        Ok(Err(location.build_unavailable_error(cause)))
    };
    let result = LedgerStore::open_existing(&LedgerLocation::file(&location.file))
        .and_then(|mut store| store.write(Durability::Synced, archive_if_empty)?);
    // Another process may have archived it first.
    if location.file.exists() { result } else { Ok(()) }
}

/// Renames the database at `path` to the first unused name with [`MOVED_SUFFIX`].
fn archive_file(path: &Path) -> Result<(), LedgerError> {
    let mut archive_path = append_path_suffix(path, MOVED_SUFFIX);
    let mut sequence_number = 0;
    while archive_path.exists() {
        sequence_number += 1;
        archive_path = append_path_suffix(path, &format!("{MOVED_SUFFIX}.{sequence_number}"));
    }
    for suffix in DATABASE_FILE_SUFFIXES {
        let file_path = append_path_suffix(path, suffix);
        if file_path.exists() {
            fs::rename(file_path, append_path_suffix(&archive_path, suffix))
                .map_err(|cause| LedgerLocation::file(path).build_unavailable_error(cause))?;
        }
    }
    Ok(())
}

fn copy_into_empty_ledger(
    source: &LedgerTransaction,
    target_store: &mut LedgerStore,
    target_location: &LedgerLocation,
) -> Result<TableRowCounts, LedgerError> {
    target_store.write(Durability::Synced, |target| {
        if !is_ledger_empty(target)? {
            let cause = "it has records already, and two ledgers cannot be merged";
            return Ok(Err(target_location.build_unavailable_error(cause)));
        }
        copy_tables(source, target).map(Ok)
    })?
}

fn is_ledger_empty(transaction: &LedgerTransaction) -> SqlResult<bool> {
    for table in list_tables()? {
        if transaction.has_row(&format!("SELECT 1 FROM {} LIMIT 1", table.name), &[])? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn copy_tables(source: &LedgerTransaction, target: &LedgerTransaction) -> SqlResult<TableRowCounts> {
    let mut row_counts = TableRowCounts::new();
    for table in list_tables()? {
        let row_count = copy_table(&table, source, target)?;
        row_counts.insert(table.name, row_count);
    }
    Ok(row_counts)
}

/// Copies the rows of `table`, and returns their number.
fn copy_table(table: &TableSchema, source: &LedgerTransaction, target: &LedgerTransaction) -> SqlResult<u64> {
    let TableSchema { name, columns } = table;
    let column_list = columns.iter().map(|(name, _)| format!("\"{name}\"")).collect::<Vec<_>>().join(", ");
    let param_list = (1..=columns.len()).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ");
    let insert_sql = format!("INSERT INTO {name} ({column_list}) VALUES ({param_list})");
    let array_sql = format!("INSERT INTO {name} ({column_list}) SELECT * FROM unnest({param_list})");
    let insert = BatchStatement::new(&insert_sql).with_array_form(&array_sql);
    // These two tables are listed in the order of insertion, which the copy must preserve.
    let order = if matches!(name.as_str(), "mandates" | "receipts") { "rowid" } else { "1" };

    let mut row_count = 0;
    let mut batch = Vec::new();
    source.for_each_row(&format!("SELECT {column_list} FROM {name} ORDER BY {order}"), &[], |row| {
        let values = columns.iter().enumerate().map(|(index, (_, sql_type))| read_value(row, index, *sql_type));
        batch.push(values.collect::<SqlResult<_>>()?);
        row_count += 1;
        if batch.len() < INSERT_BATCH_SIZE { Ok(()) } else { target.execute_batch(insert, mem::take(&mut batch)) }
    })?;
    target.execute_batch(insert, batch)?;
    Ok(row_count)
}

fn read_value(row: &SqlRow, column_index: usize, sql_type: SqlType) -> SqlResult<SqlValue<'static>> {
    Ok(match (row.get_ref(column_index)?, sql_type) {
        (ValueRef::Null, _) => SqlValue::Null(sql_type),
        (value, SqlType::Integer) => SqlValue::Integer(value.as_i64()?),
        (value, SqlType::Text) => SqlValue::Text(value.as_str()?.to_owned().into()),
        (value, SqlType::Blob) => SqlValue::Blob(value.as_blob()?.to_owned().into()),
    })
}

struct TableSchema {
    name: String,
    /// The name and the type of each stored column.
    columns: Vec<(String, SqlType)>,
}

/// Returns the tables that the migrations create, so that no table can be omitted from a copy.
fn list_tables() -> SqlResult<Vec<TableSchema>> {
    let mut connection = Connection::open_in_memory()?;
    sqlite::run_migrations(&mut connection)?;
    let transaction = LedgerTransaction::from_executor(&connection);
    transaction.query_all("SELECT name FROM sqlite_schema WHERE type = 'table'", &[], |row| {
        let name: String = row.get(0)?;
        let columns = transaction.query_all("SELECT name, type FROM pragma_table_info($1)", params![name], |row| {
            let sql_type = match row.get_str(1)? {
                "INTEGER" => SqlType::Integer,
                "BLOB" => SqlType::Blob,
                _ => SqlType::Text,
            };
            Ok((row.get(0)?, sql_type))
        })?;
        Ok(TableSchema { name, columns })
    })
}
