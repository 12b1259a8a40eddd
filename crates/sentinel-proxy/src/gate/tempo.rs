//! The admission rules that are specific to MPP on Tempo.
//!
//! One transfer can arrive as a transaction at a node, as a credential and as a hash. One session sends many
//! credentials to one URL, and only its deposits add to the spend.

use sentinel_core::{
    payment::{
        Payment,
        challenge::Offer,
        credential::PaymentCredential,
        tempo::{TempoOperation, is_tempo_network},
    },
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::{
    LedgerState, RequestInfo, channels::ChannelTotalsUpdate, purchase_locks::PurchaseKey, reservations::CountedPayment,
};

use super::{admission::AdmissionInput, compute_sha256};

/// Returns whether `payment`, which is already `counted_payment`, may be sent to a different host than it first was.
/// A Tempo transaction executes once, whether the client or the seller submits it to a node.
pub(super) fn may_change_host(payment: &Payment, counted_payment: &CountedPayment) -> bool {
    TempoOperation::from_payment(payment).is_some_and(|operation| {
        operation == TempoOperation::Hash || payment.protocol == "rpc" || counted_payment.scheme == "transfer"
    })
}

/// Requests the rows that [`is_offer_free`] reads.
pub(super) fn request_offer_rows(state: &mut LedgerState, request: &RequestInfo, offer: &Offer) {
    if offer.min_deposit.is_some() {
        state.request_session_balance(request, &offer.terms);
    }
}

/// Returns whether `offer` can be paid without adding to the spend: a Tempo charge of zero, or a session whose counted
/// deposit covers another unit.
pub(super) fn is_offer_free(state: &LedgerState, request: &RequestInfo, offer: &Offer) -> bool {
    if !is_tempo_network(&offer.terms.asset.network) {
        return false;
    }
    match offer.min_deposit {
        None => offer.terms.atomic_amount.is_zero(),
        Some(_) => state.get_session_balance(request, &offer.terms) >= offer.terms.atomic_amount,
    }
}

/// Returns whether `payment` adds nothing to the spend: a `Proof`, which transfers no funds, or a channel update within
/// the deposit that is already counted.
pub(super) fn is_payment_free(payment: &Payment, channel_update: Option<&ChannelTotalsUpdate>) -> bool {
    match TempoOperation::from_payment(payment) {
        Some(TempoOperation::Proof) => true,
        Some(_) => {
            payment.unpriced_effects.is_none() && channel_update.is_some_and(ChannelTotalsUpdate::is_within_deposit)
        }
        None => false,
    }
}

/// Returns the precheck refusal of `input`, for a payment whose amount is bounded by one that is already counted. Such a
/// payment need not match an offer, even if its signature cannot be checked.
pub(super) fn get_counted_precheck_refusal(input: &AdmissionInput) -> Option<Refusal> {
    let is_tempo = TempoOperation::from_payment(&input.payment).is_some();
    input.precheck_refusal.clone().filter(|refusal| !is_tempo || refusal.code != RefusalCode::ChallengeNotSeen)
}

/// Returns the purchase that the payment of `input` locks while it is undelivered.
pub(super) fn identify_purchase(input: &AdmissionInput) -> PurchaseKey {
    let AdmissionInput { payment, purchase, .. } = input;
    match TempoOperation::from_payment(payment) {
        // A retried `Open` would fund a second channel. Its key is distinct, so it is never a retry of a charge.
        Some(TempoOperation::Open) => PurchaseKey {
            request_hash: compute_sha256(&[b"session", purchase.request_hash.as_slice()].concat()),
            ..*purchase
        },
        // Vouchers are cumulative and a top-up stays in the same channel, so none of these is a retry of another.
        Some(TempoOperation::TopUp | TempoOperation::Voucher | TempoOperation::Close | TempoOperation::Proof) => {
            PurchaseKey { request_hash: payment.fingerprint, ..*purchase }
        }
        _ => *purchase,
    }
}

/// Returns whether an undelivered authorization may be sent instead of the payment of `input`. A client tracks the
/// channel that it opened and the transaction that it submitted to an RPC node, so neither can be replaced.
pub(super) fn is_replaceable(input: &AdmissionInput) -> bool {
    input.node_request.is_none()
        && !matches!(TempoOperation::from_payment(&input.payment), Some(TempoOperation::Open | TempoOperation::Hash))
}

/// Returns whether a successful status delivers the purchase of `input`, before the response has ended. A client that
/// stops reading a stream still has the channel that it opened, so its next `Open` is not a retry.
pub(super) fn is_delivered_by_status(input: &AdmissionInput) -> bool {
    matches!(input.credential, PaymentCredential::Header(..))
        && TempoOperation::from_payment(&input.payment) == Some(TempoOperation::Open)
}
