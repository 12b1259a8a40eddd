//! Lets the owner release a payment that the ledger counts but the seller did not settle.

use jiff::Timestamp;
use sentinel_util::text::truncate_chars;

use crate::{
    LedgerTransaction, SqlResult,
    corrections::PaymentResolution,
    payments::{PaymentRecord, PaymentState},
};

const MAX_REASON_CHARS: usize = 500;

/// The reason why a payment cannot be released. Each variant holds the payment's id.
#[derive(Debug, thiserror::Error)]
pub enum ReleaseError {
    /// The payment does not exist.
    #[error("there is no payment {0}")]
    NotFound(i64),
    /// The payment was released earlier.
    #[error("payment {0} has already been released")]
    AlreadyReleased(i64),
    /// Reconciliation found the payment on the chain.
    #[error("the chain shows that payment {0} was used, so it stays counted")]
    SettledOnChain(i64),
    /// A later voucher depends on the payment, or it was updated concurrently.
    #[error("payment {0} is unchanged: a later voucher on its channel depends on it, or it was updated concurrently")]
    Conflict(i64),
}

/// Returns the payment with `id` if the owner may release it. The outer error is a database failure.
pub fn find_releasable_payment(
    transaction: &LedgerTransaction,
    id: i64,
) -> SqlResult<Result<PaymentRecord, ReleaseError>> {
    Ok(match transaction.get_payment(id)? {
        None => Err(ReleaseError::NotFound(id)),
        Some(payment) if payment.state == PaymentState::Released => Err(ReleaseError::AlreadyReleased(id)),
        Some(payment) if payment.resolution.is_some() => Err(ReleaseError::SettledOnChain(id)),
        Some(payment) => Ok(payment),
    })
}

/// Releases the payment with `id`, records the owner's `reason`, and returns the updated payment.
///
/// The outer error is a database failure.
pub fn release_as_owner(
    transaction: &LedgerTransaction,
    id: i64,
    reason: Option<&str>,
    now: Timestamp,
) -> SqlResult<Result<PaymentRecord, ReleaseError>> {
    let reason = truncate_chars(reason.unwrap_or("no reason was given"), MAX_REASON_CHARS);
    let payment = transaction.release_payment(id, PaymentResolution::ReleasedByOwner, reason, now)?;
    Ok(payment.ok_or(ReleaseError::Conflict(id)))
}
