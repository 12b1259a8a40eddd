//! Invariants that the fuzz targets of the payment decoders share.

use sentinel_core::{money::Usd, payment::Payment, refusal::Refusal};

/// Asserts the invariants that the result of every payment decoder must satisfy.
pub fn assert_payment_invariants(decoded: Result<Payment, Refusal>) {
    let payment = match decoded {
        Ok(payment) => payment,
        Err(refusal) => {
            assert!(!refusal.requires_approval(), "a payment that failed to decode must not be approvable");
            return;
        }
    };

    let terms = &payment.terms;
    assert_eq!(terms.to_usd() == Usd::ZERO, terms.atomic_amount.is_zero(), "a nonzero amount must not round to 0 USD");
    if payment.unpriced_effects.is_none() {
        assert_ne!(payment.scheme, "unpriced");
        assert!(payment.allowance_extensions.iter().all(|extension| extension.allowance_atomic <= terms.atomic_amount));
    }
    if let Some(update) = &payment.channel_update {
        assert!([update.deposit_amount, update.voucher_amount].contains(&terms.atomic_amount));
    }
}
