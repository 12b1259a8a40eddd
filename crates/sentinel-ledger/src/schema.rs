//! The migrations. A ledger's format is the number of migrations that have been applied to it.

use crate::{LedgerTransaction, SqlResult, approval_migration, error::LedgerErrorKind};

/// The format that this version writes.
pub(crate) const CURRENT_FORMAT: usize = 5;
/// The format that binds an approval to a typed reason instead of a message.
const APPROVAL_REASON_FORMAT: u32 = 4;

/// Concatenates the named files of one directory under `migrations`.
macro_rules! include_migration {
    ($directory:literal: $($name:literal),+) => {
        concat!($(include_str!(concat!("../migrations/", $directory, "/", $name, ".sql"))),+)
    };
}

pub(crate) const SQLITE_MIGRATIONS: [&str; CURRENT_FORMAT] = [
    include_migration!("sqlite/001": "payments", "mandates", "scores", "catalog"),
    include_migration!("sqlite/002": "models", "dashboard"),
    include_migration!("sqlite/003": "days"),
    include_migration!("sqlite/004": "tempo", "approvals"),
    include_migration!("sqlite/005": "purchase_locks"),
];

/// The same tables for PostgreSQL. Text columns have the collation "C", so that they sort by bytes as in SQLite.
pub(crate) const POSTGRES_MIGRATIONS: [&str; CURRENT_FORMAT] = [
    include_migration!("postgres/001": "payments", "mandates", "scores", "catalog", "coordination"),
    include_migration!("postgres/002": "models", "dashboard"),
    include_migration!("postgres/003": "days"),
    include_migration!("postgres/004": "tempo", "approvals"),
    include_migration!("postgres/005": "purchase_locks"),
];

/// Runs the Rust part of the migration to `format`, after that format's SQL and in the same transaction.
pub(crate) fn migrate_rows(transaction: &LedgerTransaction, format: u32) -> SqlResult<()> {
    if format == APPROVAL_REASON_FORMAT { approval_migration::rebind_approvals(transaction) } else { Ok(()) }
}

/// Fails if `format` is 0, which no ledger has, or is newer than [`CURRENT_FORMAT`].
pub(crate) fn check_format(format: usize) -> Result<(), LedgerErrorKind> {
    match format {
        0 => Err(LedgerErrorKind::Corrupt("it is not a sentinel ledger".into())),
        1..=CURRENT_FORMAT => Ok(()),
        _ => Err(LedgerErrorKind::UnsupportedVersion(format)),
    }
}
