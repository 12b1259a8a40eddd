//! Changes to a payment after it was sent: a result from the chain, a release by the owner, or a charge that is below
//! the signed maximum.
//!
//! The `proof` column stores a [`PaymentResolution`], and `proved_ms` stores the time of that resolution.

use alloy_primitives::U256;
use jiff::Timestamp;
use sentinel_core::{
    money::Usd,
    score::{CallValue, DeliveryResult},
};

use crate::{
    LedgerTransaction, SqlResult,
    payments::{DeliveryState, PaymentRecord, PaymentState, read_payment_row},
    sql::{params, string_enum},
    totals::{SpendTotal, to_utc_date},
};

string_enum! {
    /// The final result of a payment, after which the chain is not queried for it again.
    PaymentResolution {
        /// The chain shows that its nonce was used.
        NonceUsed = "used",
        /// The chain shows that it expired unspent.
        Expired = "expired",
        /// The owner released it.
        ReleasedByOwner = "owner",
    }
}

impl LedgerTransaction<'_> {
    /// Counts the `upto` payment with `id` as `charged_atomic`, if that lowers it and it has no resolution.
    pub fn lower_charge(&self, id: i64, charged_atomic: U256) -> SqlResult<()> {
        let Some(payment) = self.get_unreconciled_payment(id)? else { return Ok(()) };
        if payment.compute_charge_usd(charged_atomic).is_none_or(|usd| usd >= payment.amount_usd) {
            return Ok(());
        }
        // A charge of zero leaves the nonce unused. It is therefore accepted only if the authorization was sent once
        // (`presentations` is the send count), and the fingerprint is cleared so that a resend is counted again.
        let clear_fingerprint_sql = "UPDATE payments SET fingerprint = NULL
                                     WHERE id = $1 AND presentations = 1 AND delivery = 'delivered' RETURNING id";
        if charged_atomic.is_zero() && !self.has_row(clear_fingerprint_sql, params![id])? {
            return Ok(());
        }
        self.set_charge(&payment, charged_atomic)
    }

    /// Records that the chain shows the nonce of the payment with `id` as used, and returns the updated payment.
    ///
    /// `charge` is the transaction that used the nonce and the amount that it moved. It overrides the seller's receipt.
    pub fn confirm_payment(
        &self,
        id: i64,
        charge: Option<(&str, U256)>,
        evidence: &str,
        now: Timestamp,
    ) -> SqlResult<Option<PaymentRecord>> {
        let Some(payment) = self.get_unreconciled_payment(id)? else { return Ok(None) };
        // These statuses did not lower the seller's score, since nothing showed that it had collected the payment.
        let was_rejected = payment.state == PaymentState::Unknown && matches!(payment.status, Some(402 | 408 | 429));
        if was_rejected && payment.delivery == DeliveryState::Undelivered {
            self.record_seller_failure(&payment, now)?;
        }
        let (transaction_id, charged_atomic) = charge.unzip();
        if let Some(charged_atomic) = charged_atomic {
            self.set_charge(&payment, charged_atomic)?;
        }
        self.query_optional(
            "UPDATE payments SET state = 'settled', transaction_id = coalesce($1, transaction_id),
                                 proof = 'used', evidence = $2, proved_ms = $3
             WHERE id = $4 RETURNING *",
            params![transaction_id, evidence, now, id],
            read_payment_row,
        )
    }

    /// Removes the sent payment with `id` from its totals, and returns the updated payment. Returns `None` if it is
    /// already resolved, or if a later payment on its channel depends on it.
    ///
    /// A single-use approval stays used, since the agent did send what was approved. The authorization is counted again
    /// if it is ever resent.
    pub fn release_payment(
        &self,
        id: i64,
        resolution: PaymentResolution,
        evidence: &str,
        now: Timestamp,
    ) -> SqlResult<Option<PaymentRecord>> {
        let Some(payment) = self.get_unreconciled_payment(id)? else { return Ok(None) };
        if !self.revert_channel_update(id)? {
            return Ok(None);
        }
        // A false receipt may have raised the seller's score, unless it was for a charge of zero.
        let had_false_receipt = resolution == PaymentResolution::Expired && payment.state == PaymentState::Settled;
        if had_false_receipt && payment.amount_usd > Usd::ZERO {
            self.record_seller_failure(&payment, now)?;
        }

        self.release_purchase_lock(id)?;
        self.replace_in_totals(&payment, SpendTotal::default())?;
        self.query_optional(
            "UPDATE payments SET state = 'released', fingerprint = NULL, proof = $1, evidence = $2, proved_ms = $3,
                                 delivery = CASE delivery WHEN 'pending' THEN 'undelivered' ELSE delivery END
             WHERE id = $4 RETURNING *",
            params![resolution, evidence, now, id],
            read_payment_row,
        )
    }

    fn record_seller_failure(&self, payment: &PaymentRecord, now: Timestamp) -> SqlResult<()> {
        let value = CallValue::Paid { usd: payment.amount_usd, is_testnet: payment.testnet };
        self.update_evidence(&payment.host, |evidence| evidence.record_calls(value, DeliveryResult::Failed, 1, now))
    }

    fn get_unreconciled_payment(&self, id: i64) -> SqlResult<Option<PaymentRecord>> {
        let payment = self.get_payment(id)?;
        Ok(payment.filter(|payment| payment.state != PaymentState::Released && payment.resolution.is_none()))
    }

    fn set_charge(&self, payment: &PaymentRecord, charged_atomic: U256) -> SqlResult<()> {
        let Some(charged_usd) = payment.compute_charge_usd(charged_atomic) else { return Ok(()) };
        self.execute(
            "UPDATE payments SET signed_usd = coalesce(signed_usd, amount_usd), amount_usd = $1, charged_atomic = $2
             WHERE id = $3",
            params![charged_usd, charged_atomic.to_string(), payment.id],
        )?;
        self.replace_in_totals(payment, SpendTotal::from_payment(charged_usd))
    }

    /// Replaces `payment` with `replacement` in each of its totals and in its allowance.
    fn replace_in_totals(&self, payment: &PaymentRecord, replacement: SpendTotal) -> SqlResult<()> {
        let original = SpendTotal::from_payment(payment.amount_usd);
        let day = to_utc_date(payment.timestamp);
        self.update_totals(payment.list_scopes(), day, |total| total.saturating_sub(original) + replacement)?;
        match &payment.approval_id {
            Some(id) => self.update_allowance_spent(id, |spent| spent.saturating_sub(original.usd) + replacement.usd),
            None => Ok(()),
        }
    }
}

impl PaymentRecord {
    /// Returns the value of `charged_atomic` at the price that the payment was admitted at, or `None` unless this is an
    /// `upto` payment whose signature covers that amount.
    fn compute_charge_usd(&self, charged_atomic: U256) -> Option<Usd> {
        if self.scheme != "upto" {
            return None;
        }
        let signed_atomic = self.amount_atomic.parse().ok()?;
        self.signed_usd.unwrap_or(self.amount_usd).prorate(charged_atomic, signed_atomic)
    }
}
