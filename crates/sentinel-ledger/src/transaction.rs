//! An open transaction, and the helpers with which each table's module runs statements in it.

use std::{ops::ControlFlow, path::Path};

use crate::{
    SqlResult,
    backend::{BatchStatement, RowVisitor, SqlExecutor},
    sql::{FromColumn, OwnedParams, SqlRow, SqlValue},
};

/// An open transaction. If any of its methods fails, the transaction must be rolled back.
pub struct LedgerTransaction<'a> {
    pub(crate) executor: &'a dyn SqlExecutor,
    pub(crate) home_directory: &'a Path,
    pub(crate) connected_instances: Vec<String>,
}

impl<'a> LedgerTransaction<'a> {
    /// Wraps `executor` for statements that are run while a ledger is opened or migrated.
    pub(crate) fn from_executor(executor: &'a dyn SqlExecutor) -> Self {
        Self { executor, home_directory: Path::new(""), connected_instances: Vec::new() }
    }

    /// Returns sentinel's home directory.
    pub fn home_directory(&self) -> &Path {
        self.home_directory
    }

    /// Returns the ids of the other instances that were connected to PostgreSQL when this write transaction began.
    pub fn connected_instances(&self) -> &[String] {
        &self.connected_instances
    }

    /// Checks every page of a SQLite file, and returns the first problem.
    pub fn check_integrity(&self) -> SqlResult<Option<String>> {
        self.executor.check_integrity()
    }

    pub(crate) fn execute(&self, sql: &str, params: &[SqlValue]) -> SqlResult<()> {
        self.executor.execute(sql, params)
    }

    /// Executes `statement` for each element of `rows`. No two elements may change the same row.
    pub(crate) fn execute_batch(
        &self,
        statement: BatchStatement,
        rows: impl IntoIterator<Item = OwnedParams>,
    ) -> SqlResult<()> {
        let rows: Vec<_> = rows.into_iter().collect();
        if rows.is_empty() { Ok(()) } else { self.executor.execute_batch(statement, rows) }
    }

    /// Returns the number of rows that `sql` returns.
    pub(crate) fn count_rows(&self, sql: &str, params: &[SqlValue]) -> SqlResult<usize> {
        Ok(self.query_all(sql, params, |_| Ok(()))?.len())
    }

    /// Returns whether `sql` returns a row.
    pub(crate) fn has_row(&self, sql: &str, params: &[SqlValue]) -> SqlResult<bool> {
        Ok(self.query_optional(sql, params, |_| Ok(()))?.is_some())
    }

    /// Returns the first column of the first row.
    pub(crate) fn query_value<T: FromColumn>(&self, sql: &str, params: &[SqlValue]) -> SqlResult<Option<T>> {
        self.query_optional(sql, params, |row| row.get(0))
    }

    /// Returns the first row, converted by `read_row`.
    pub(crate) fn query_optional<T>(
        &self,
        sql: &str,
        params: &[SqlValue],
        mut read_row: impl FnMut(&SqlRow) -> SqlResult<T>,
    ) -> SqlResult<Option<T>> {
        let mut value = None;
        self.executor.query(sql, params, &mut |row| {
            value = Some(read_row(row)?);
            Ok(ControlFlow::Break(()))
        })?;
        Ok(value)
    }

    /// Returns every row, converted by `read_row`.
    pub(crate) fn query_all<T>(
        &self,
        sql: &str,
        params: &[SqlValue],
        mut read_row: impl FnMut(&SqlRow) -> SqlResult<T>,
    ) -> SqlResult<Vec<T>> {
        let mut values = Vec::new();
        self.executor.query(sql, params, &mut |row| {
            values.push(read_row(row)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(values)
    }

    /// Calls `visit` for each row, in constant memory.
    pub(crate) fn for_each_row(
        &self,
        sql: &str,
        params: &[SqlValue],
        mut visit: impl FnMut(&SqlRow) -> SqlResult<()>,
    ) -> SqlResult<()> {
        self.try_for_each_row(sql, params, &mut |row| visit(row).map(ControlFlow::Continue))
    }

    /// Calls `visit` for each row until it breaks, in constant memory.
    pub(crate) fn try_for_each_row(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()> {
        self.executor.stream(sql, params, visit)
    }
}
