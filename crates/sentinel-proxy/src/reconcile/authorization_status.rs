//! Determines the on-chain status of one payment authorization, and applies it to the ledger.

use jiff::{SignedDuration, Timestamp};
use sentinel_ledger::{LedgerTransaction, SqlResult, corrections::PaymentResolution, payments::PaymentRecord};

use super::{
    ReconciledPayment,
    chain::{ChainError, ChainSnapshot, SignedAuthorization},
    upto::{self, SettledCharge},
};

/// A pending payment is checked again after a quarter of its age, clamped to this delay and [`MAX_RECHECK_DELAY`].
const MIN_RECHECK_DELAY: SignedDuration = SignedDuration::from_secs(30);
const MAX_RECHECK_DELAY: SignedDuration = SignedDuration::from_hours(24);
/// The age after which a rejected lookup of an `upto` charge is abandoned, and the payment is confirmed at its recorded
/// amount.
const CHARGE_LOOKUP_TIMEOUT: SignedDuration = SignedDuration::from_hours(7 * 24);

/// The status of an authorization at the finalized block.
pub(crate) enum AuthorizationStatus {
    /// The authorization is still spendable, or its status is unknown.
    Pending,
    /// The nonce is used. An `upto` payment includes its charge, if that was found.
    Used(Option<SettledCharge>),
    /// The authorization expired unused.
    Expired,
}

/// Returns the status of `payment` on `chain`. Without `look_up_charge`, an `upto` payment whose nonce is used remains
/// pending.
pub(crate) async fn fetch_authorization_status(
    chain: &ChainSnapshot,
    payment: &PaymentRecord,
    look_up_charge: bool,
) -> Result<AuthorizationStatus, ChainError> {
    let authorization = SignedAuthorization::from_record(payment).ok_or(ChainError::InvalidAuthorization)?;
    if !chain.is_nonce_used(&authorization).await? {
        if !chain.has_expired(&authorization) {
            return Ok(AuthorizationStatus::Pending);
        }
        chain.check_has_state(authorization.token).await?;
        return Ok(AuthorizationStatus::Expired);
    }
    if payment.scheme != "upto" {
        return Ok(AuthorizationStatus::Used(None));
    }
    if !look_up_charge {
        return Ok(AuthorizationStatus::Pending);
    }
    let is_overdue = chain.time.duration_since(payment.timestamp) > CHARGE_LOOKUP_TIMEOUT;
    match upto::find_charge(chain, payment, &authorization).await {
        Ok(charge) => Ok(AuthorizationStatus::Used(charge)),
        Err(error) if error.is_invalid_response() => Err(error),
        Err(error) if is_overdue && error.is_payment_specific() => Ok(AuthorizationStatus::Used(None)),
        Err(error) => Err(ChainError::ChargeLookup(error.into())),
    }
}

impl AuthorizationStatus {
    /// Records this status for `payment`, with `evidence` as the justification. Returns `None` if the payment remains
    /// pending, or if another process resolved it first.
    pub(crate) fn apply_to_ledger(
        &self,
        transaction: &LedgerTransaction,
        payment: &PaymentRecord,
        evidence: &str,
        now: Timestamp,
    ) -> SqlResult<Option<ReconciledPayment>> {
        let record = match self {
            Self::Pending => {
                let delay = (now.duration_since(payment.timestamp) / 4).clamp(MIN_RECHECK_DELAY, MAX_RECHECK_DELAY);
                transaction.postpone_reconciliation(payment.id, now.checked_add(delay).unwrap_or(Timestamp::MAX))?;
                None
            }
            Self::Used(None) => transaction.confirm_payment(payment.id, None, evidence, now)?,
            Self::Used(Some(SettledCharge { transaction_hash, amount_atomic })) => transaction.confirm_payment(
                payment.id,
                Some((&transaction_hash.to_string(), *amount_atomic)),
                evidence,
                now,
            )?,
            Self::Expired => transaction.release_payment(payment.id, PaymentResolution::Expired, evidence, now)?,
        };
        Ok(record.map(|record| ReconciledPayment {
            previous_state: payment.state,
            previous_usd: payment.amount_usd,
            record,
        }))
    }
}
