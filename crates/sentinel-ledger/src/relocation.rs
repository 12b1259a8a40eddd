//! Checks the preconditions of `sentinel ledger move`, and moves a SQLite ledger into PostgreSQL.

use std::path::{Path, PathBuf};

use crate::{
    LedgerError, LedgerLocation,
    copy::{self, TableRowCounts},
};

/// An error from [`move_ledger_to_postgres`].
#[derive(Debug, thiserror::Error)]
pub enum RelocationError {
    /// The policy at the given path names no PostgreSQL database.
    #[error("first set url under [ledger] in {}", .0.display())]
    NoDatabaseUrl(PathBuf),
    /// The given SQLite file does not exist.
    #[error("there is nothing to move: {} does not exist", .0.display())]
    NoLedgerFile(PathBuf),
    /// The copy failed.
    #[error(transparent)]
    Ledger(#[from] LedgerError),
}

/// Moves the SQLite file of `location` into its PostgreSQL database, and returns the row count of each table.
///
/// `policy_path` is used only in the error message.
pub fn move_ledger_to_postgres(
    location: &LedgerLocation,
    policy_path: &Path,
) -> Result<TableRowCounts, RelocationError> {
    if location.server_url.is_none() {
        return Err(RelocationError::NoDatabaseUrl(policy_path.to_owned()));
    }
    if !location.file.exists() {
        return Err(RelocationError::NoLedgerFile(location.file.clone()));
    }
    Ok(copy::move_to_server(location)?)
}
