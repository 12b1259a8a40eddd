//! The interface that each database implements.
//!
//! Statements are written in the SQL that both databases accept, with parameters named `$1`, `$2` and so on, and are
//! sent exactly as written.

pub(crate) mod postgres;
pub(crate) mod sqlite;

use std::ops::ControlFlow;

use crate::{
    SqlResult,
    error::LedgerErrorKind,
    sql::{OwnedParams, SqlRow, SqlValue},
};

/// The durability level of a committed transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// The commit survives a process exit, but not always a power failure. For writes whose loss costs no money.
    Unsynced,
    /// The data is synced to disk before the commit returns.
    Synced,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TransactionMode {
    /// Reads one snapshot, and blocks no writer.
    Read,
    /// Holds the ledger's only write lock from before the first read.
    Write(Durability),
}

/// A connection to a ledger.
pub(crate) trait Backend: Send {
    /// Begins a transaction, checks the ledger's format and runs `queries`, all in one round trip.
    ///
    /// For a write on PostgreSQL, returns the ids of the other instances that are connected to it.
    fn begin(
        &mut self,
        mode: TransactionMode,
        queries: &mut [&mut dyn BatchQuery],
    ) -> Result<Vec<String>, LedgerErrorKind>;

    /// Returns the executor for the statements of the open transaction.
    fn executor(&self) -> &dyn SqlExecutor;

    fn commit(&self) -> SqlResult<()>;

    /// Rolls back the open transaction, if there is one.
    fn roll_back(&self);

    /// Makes `instance_id` visible to other connections as connected, for as long as this one is open.
    fn register_instance(&mut self, instance_id: &str) -> Result<(), LedgerErrorKind>;

    fn close(self: Box<Self>);
}

/// Receives each row of a query, and returns whether to continue.
pub(crate) type RowVisitor<'a> = &'a mut dyn FnMut(&SqlRow) -> SqlResult<ControlFlow<()>>;

/// Runs statements, in order. A write may be deferred until the next query or the commit, which then reports its error.
pub(crate) trait SqlExecutor {
    fn execute(&self, sql: &str, params: &[SqlValue]) -> SqlResult<()>;

    /// Executes `statement` for each element of `rows`. No two elements may change the same row.
    fn execute_batch(&self, statement: BatchStatement, rows: Vec<OwnedParams>) -> SqlResult<()>;

    /// Runs a query whose result is small enough to buffer.
    fn query(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()>;

    /// Runs a query in constant memory, however many rows it returns.
    fn stream(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()>;

    /// Runs all of `queries` in one round trip.
    fn query_batch(&self, queries: &mut [&mut dyn BatchQuery]) -> SqlResult<()>;

    /// Returns the first problem that a check of the database's storage finds.
    fn check_integrity(&self) -> SqlResult<Option<String>>;
}

/// A statement that is run for many sets of parameters at once.
#[derive(Clone, Copy)]
pub(crate) struct BatchStatement<'a> {
    /// The statement for one set of parameters.
    pub sql: &'a str,
    /// The equivalent for PostgreSQL that takes an array for each parameter. It saves the server's cost per statement
    /// on the payment path. Without it, `sql` is pipelined.
    ///
    /// A query's last column is the 1-based index of the parameters that produced the row. Its subquery ends in
    /// `OFFSET 0`, which forces an index probe per key however small the planner estimates the table to be.
    pub array_sql: Option<&'a str>,
}

impl<'a> BatchStatement<'a> {
    pub(crate) const fn new(sql: &'a str) -> Self {
        Self { sql, array_sql: None }
    }

    pub(crate) const fn with_array_form(self, array_sql: &'a str) -> Self {
        Self { array_sql: Some(array_sql), ..self }
    }
}

/// A query for several keys, and the destination of its rows.
pub(crate) trait BatchQuery {
    fn statement(&self) -> BatchStatement<'static>;

    /// Returns the parameters of each key.
    fn keys(&self) -> &[OwnedParams];

    /// Receives a row of the key at `key_index`.
    fn add_row(&mut self, key_index: usize, row: &SqlRow) -> SqlResult<()>;

    /// Marks every key as loaded.
    fn finish(&mut self);
}
