//! Recognizes a payment that an agent has received as a seller, and now submits to a facilitator.

use sentinel_core::{
    payment::{Payment, credential::PaymentCredential},
    policy::Policy,
};
use sentinel_ledger::RequestInfo;

/// Returns whether `payment` is embedded in a body and moves money only to one of the owner's `receiving_addresses`.
pub(crate) fn is_received_payment(credential: &PaymentCredential, payment: &Payment, policy: &Policy) -> bool {
    // A split, an escrow fee or a token allowance could move money to someone other than the payee.
    let pays_only_payee = matches!(payment.scheme, "exact" | "upto" | "batch-settlement")
        && payment.unpriced_effects.is_none()
        && !payment.terms.has_splits();
    matches!(credential, PaymentCredential::Meta(..))
        && pays_only_payee
        && policy.payments.receiving_addresses.iter().any(|address| address.as_str() == payment.terms.pay_to)
}

/// Returns whether `request` carries `credential` in its body to an x402 facilitator's endpoint.
pub(crate) fn is_facilitator_call(request: &RequestInfo, credential: &PaymentCredential) -> bool {
    matches!(credential, PaymentCredential::Meta(..))
        && (request.path.ends_with("/verify") || request.path.ends_with("/settle"))
}

#[cfg(test)]
mod tests {
    use alloy_primitives::{B256, U256};
    use sentinel_core::{
        payment::{PaymentTerms, credential::X402_META_KEY},
        testing::parse_policy,
    };

    use super::*;

    const RECEIVING_ADDRESS: &str = "4Nd1mBQtrMJVYVfKf2PJy9NZUZdTAsp7D4xWLs4gDB4T";

    #[test]
    fn meters_split_payment_to_receiving_address() {
        let policy = parse_policy(&format!("payments.receiving_addresses = ['{RECEIVING_ADDRESS}']"));
        let network = "solana:5eykt4UsFv8P8NJdTREpY1vzqKqZKvdp";
        let asset = policy.assets.iter_by_network(network).next().unwrap().clone();
        let credential = PaymentCredential::Meta(X402_META_KEY, "{}".into());
        let mut payment = Payment {
            protocol: "x402",
            version: Some(2),
            scheme: "exact",
            method: "spl-transfer",
            terms: PaymentTerms::new(asset, RECEIVING_ADDRESS.into(), U256::from(1_000_000)),
            payer: "payer".into(),
            nonce: "1".into(),
            valid_before: None,
            fingerprint: B256::ZERO,
            is_signature_verified: true,
            channel_update: None,
            unpriced_effects: None,
            allowance_extensions: Vec::new(),
            details: Vec::new(),
        };
        assert!(is_received_payment(&credential, &payment, &policy));

        payment.terms.split_count = 1;
        assert!(!is_received_payment(&credential, &payment, &policy));
    }
}
