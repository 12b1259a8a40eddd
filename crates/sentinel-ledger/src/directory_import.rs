//! Validates a signed provider directory and imports its scores.

use alloy_primitives::Address;
use jiff::{SignedDuration, Timestamp, civil::Date};
use sentinel_core::directory::{
    ProviderDirectory, get_day_start,
    reputation::{MAX_AGE, extract_scores},
};
use serde::Serialize;

use crate::{LedgerTransaction, SqlResult, reputation::DirectoryImportOutcome};

/// How far the issuer's clock may be ahead of this machine's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// The result of importing a directory.
#[derive(Serialize)]
pub struct DirectoryImportSummary {
    /// The checksummed address that signed the directory.
    pub signer: String,
    /// The directory's issue date.
    pub issued: Date,
    /// The directory's serial number within that date.
    pub serial: u32,
    /// The number of hosts whose scores are used.
    #[serde(rename = "hosts")]
    pub host_count: usize,
    /// `false` if the same directory had already been imported.
    pub changed: bool,
}

/// The reason why a correctly signed directory is not imported.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryImportError {
    /// The issue date is in the future.
    #[error("it is dated {0}, which is in the future")]
    IssuedInFuture(Date),
    /// The issue date is too old for the scores to have any weight.
    #[error("it is dated {0}, and a directory counts for only {days} days", days = MAX_AGE.as_hours() / 24)]
    Expired(Date),
    /// A directory from the same signer that is at least as new has been imported.
    #[error(
        "it is number {serial} of {issued}, and no newer than this signer's number {stored_serial} of {stored_issued}, which stays"
    )]
    Superseded {
        /// The rejected directory's issue date.
        issued: Date,
        /// The rejected directory's serial number.
        serial: u32,
        /// The stored directory's issue date.
        stored_issued: Date,
        /// The stored directory's serial number.
        stored_serial: u32,
    },
}

/// Checks that `directory` is neither expired nor dated after `now`.
pub fn validate_issue_date(directory: &ProviderDirectory, now: Timestamp) -> Result<(), DirectoryImportError> {
    let age = now.duration_since(get_day_start(directory.issued));
    // The scores of a future-dated directory would never decay, and no correctly dated one could replace it.
    if age < -MAX_CLOCK_SKEW {
        return Err(DirectoryImportError::IssuedInFuture(directory.issued));
    }
    if age >= MAX_AGE {
        return Err(DirectoryImportError::Expired(directory.issued));
    }
    Ok(())
}

/// Imports `directory`, whose signature by the trusted address `signer` the caller has verified.
///
/// The outer error is a database failure, and the inner error is the reason that the directory was rejected.
pub fn import_verified_directory(
    transaction: &LedgerTransaction,
    signer: Address,
    directory: &ProviderDirectory,
) -> SqlResult<Result<DirectoryImportSummary, DirectoryImportError>> {
    let ProviderDirectory { issued, serial, .. } = *directory;
    Ok(match transaction.import_directory(signer, directory)? {
        DirectoryImportOutcome::Stale { issued: stored_issued, serial: stored_serial } => {
            Err(DirectoryImportError::Superseded { issued, serial, stored_issued, stored_serial })
        }
        outcome => Ok(DirectoryImportSummary {
            signer: signer.to_string(),
            issued,
            serial,
            host_count: extract_scores(directory).count(),
            changed: outcome == DirectoryImportOutcome::Imported,
        }),
    })
}
