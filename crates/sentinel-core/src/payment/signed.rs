//! The protocol-independent result of verifying a signature.

use alloy_primitives::B256;
use serde_json::Value;

use super::{
    ChannelUpdate, Payment, PaymentTerms,
    unpriced::{UnpricedEffect, UnpricedEffects},
};

/// A [`Payment`] without its protocol-level fields. Each field has the same meaning as in `Payment`.
pub(crate) struct SignedPayment {
    pub method: &'static str,
    pub terms: PaymentTerms,
    pub payer: String,
    pub nonce: String,
    pub valid_before: Option<u64>,
    pub fingerprint: B256,
    pub is_signature_verified: bool,
    pub channel_update: Option<ChannelUpdate>,
    pub unpriced_effects: Option<UnpricedEffects>,
    pub details: Vec<(&'static str, Value)>,
}

impl SignedPayment {
    /// Creates a payment with a verified signature, no deadline and no other effects.
    pub(crate) fn new(
        method: &'static str,
        terms: PaymentTerms,
        payer: String,
        nonce: String,
        fingerprint: B256,
    ) -> Self {
        Self {
            method,
            terms,
            payer,
            nonce,
            valid_before: None,
            fingerprint,
            is_signature_verified: true,
            channel_update: None,
            unpriced_effects: None,
            details: Vec::new(),
        }
    }

    /// Appends `effect` to the effects that have no price.
    pub(crate) fn add_unpriced_effect(&mut self, effect: UnpricedEffect) {
        match &mut self.unpriced_effects {
            Some(effects) => effects.push(effect),
            None => self.unpriced_effects = Some(effect.into()),
        }
    }

    /// Adds the protocol-level fields.
    pub(crate) fn into_payment(self, protocol: &'static str, version: Option<u8>, scheme: &'static str) -> Payment {
        let Self {
            method,
            terms,
            payer,
            nonce,
            valid_before,
            fingerprint,
            is_signature_verified,
            channel_update,
            unpriced_effects,
            details,
        } = self;
        Payment {
            protocol,
            version,
            scheme,
            method,
            terms,
            payer,
            nonce,
            valid_before,
            fingerprint,
            is_signature_verified,
            channel_update,
            unpriced_effects,
            allowance_extensions: Vec::new(),
            details,
        }
    }
}
