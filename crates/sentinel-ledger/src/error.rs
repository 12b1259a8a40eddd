//! The errors of a statement and of the ledger, and the classification that decides how the writer recovers.

use std::fmt;

use rusqlite::{ErrorCode, types::FromSqlError};
use tokio_postgres::error::{Severity, SqlState};

use crate::{backend::postgres, schema::CURRENT_FORMAT};

pub(crate) const MISSING_LEDGER_HINT: &str = "put it back, or start a new one with `sentinel init`";
const UNMODIFIED_NOTICE: &str = "It has been left as it is";
/// The SQLSTATE classes that a statement's own values cause: data exception, integrity constraint violation, program
/// limit exceeded, and an exception raised by a trigger.
const REJECTED_SQLSTATE_CLASSES: [&str; 4] = ["22", "23", "54", "P0"];

/// The result of a statement.
pub type SqlResult<T> = Result<T, SqlError>;

/// The failure of a statement. It fails the whole transaction.
#[derive(Debug, thiserror::Error)]
pub enum SqlError {
    /// SQLite returned an error.
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    /// PostgreSQL or its driver returned an error.
    #[error("{}", postgres::describe_error(.0))]
    Postgres(#[from] tokio_postgres::Error),
    /// A stored value does not have the expected type or syntax.
    #[error("a stored value cannot be read: {0}")]
    InvalidValue(#[from] FromSqlError),
    /// The server could not be reached, or did not respond in time.
    #[error("{0}")]
    Unreachable(String),
}

/// The failure to open a ledger or to commit a transaction. It holds its cause as text, since every job of a batch
/// receives a clone.
#[derive(Clone, Debug, thiserror::Error)]
pub struct LedgerError {
    pub(crate) location: String,
    pub(crate) is_file: bool,
    pub(crate) kind: LedgerErrorKind,
}

#[derive(Clone, Debug)]
pub(crate) enum LedgerErrorKind {
    /// The database is damaged, or is not a ledger.
    Corrupt(String),
    /// The ledger has this format, which is newer than [`CURRENT_FORMAT`].
    UnsupportedVersion(usize),
    /// The disk is full, and the transaction was rolled back.
    DiskFull(String),
    /// A statement was rejected for its values, or a job panicked. The transaction was rolled back.
    Rejected(String),
    /// Any other failure. The transaction may have committed.
    Unavailable(String),
}

impl LedgerErrorKind {
    pub(crate) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }

    /// Returns whether one job may have caused the error, so that other jobs can still succeed.
    pub(crate) fn may_be_job_specific(&self) -> bool {
        matches!(self, Self::Rejected(_) | Self::Corrupt(_))
    }
}

impl fmt::Display for LedgerError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the ledger {} ", self.location)?;
        match &self.kind {
            LedgerErrorKind::Corrupt(cause) => {
                write!(formatter, "is damaged ({cause}). {UNMODIFIED_NOTICE}: restore it from a backup")?;
                if self.is_file {
                    formatter.write_str(", or move it and its -wal file away and run `sentinel init`")?;
                }
                Ok(())
            }
            LedgerErrorKind::UnsupportedVersion(format) => write!(
                formatter,
                "has format {format}, and this sentinel reads up to {CURRENT_FORMAT}. {UNMODIFIED_NOTICE}: upgrade \
                 sentinel"
            ),
            LedgerErrorKind::DiskFull(cause)
            | LedgerErrorKind::Rejected(cause)
            | LedgerErrorKind::Unavailable(cause) => write!(formatter, "cannot be used: {cause}"),
        }
    }
}

impl From<SqlError> for LedgerErrorKind {
    fn from(error: SqlError) -> Self {
        let cause = error.to_string();
        match &error {
            SqlError::Sqlite(error) => classify_sqlite_error(error, cause),
            SqlError::Postgres(error) => classify_postgres_error(error, cause),
            SqlError::InvalidValue(_) => Self::Corrupt(cause),
            SqlError::Unreachable(_) => Self::Unavailable(cause),
        }
    }
}

fn classify_sqlite_error(error: &rusqlite::Error, cause: String) -> LedgerErrorKind {
    match error.sqlite_error_code() {
        // `Unknown` is the code of a missing table or column.
        None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
            LedgerErrorKind::Corrupt(cause)
        }
        Some(ErrorCode::DiskFull) => LedgerErrorKind::DiskFull(cause),
        Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::TypeMismatch) => {
            LedgerErrorKind::Rejected(cause)
        }
        Some(_) => LedgerErrorKind::Unavailable(cause),
    }
}

fn classify_postgres_error(error: &tokio_postgres::Error, cause: String) -> LedgerErrorKind {
    let Some(error) = error.as_db_error() else { return LedgerErrorKind::Unavailable(cause) };
    let code = error.code();
    if matches!(*code, SqlState::UNDEFINED_TABLE | SqlState::UNDEFINED_COLUMN | SqlState::DATA_CORRUPTED) {
        LedgerErrorKind::Corrupt(cause)
    } else if error.parsed_severity() != Some(Severity::Error) {
        // A server that panics, as it may on a full disk, may have committed first.
        LedgerErrorKind::Unavailable(cause)
    } else if *code == SqlState::DISK_FULL {
        LedgerErrorKind::DiskFull(cause)
    } else if REJECTED_SQLSTATE_CLASSES.iter().any(|class| code.code().starts_with(class)) {
        LedgerErrorKind::Rejected(cause)
    } else {
        LedgerErrorKind::Unavailable(cause)
    }
}
