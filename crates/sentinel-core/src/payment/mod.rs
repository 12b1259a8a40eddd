//! Finds payments in requests, parses them strictly, and prices what their signatures authorize.
//!
//! A payment that cannot be priced yields a [`Refusal`] that names the cause.

mod authorization;
mod chain;
pub mod challenge;
pub mod credential;
pub mod embedded;
pub mod evm;
pub mod external_receipt;
pub mod headers;
pub mod http_auth;
pub mod json;
pub mod mpp;
pub mod node_response;
pub mod purchase;
pub mod receipt;
pub mod responses;
pub mod rpc;
pub mod scanner;
mod signed;
pub mod signing;
mod solana;
mod split;
pub mod tempo;
mod token_call;
pub mod unpriced;
pub mod unsigned;
pub mod x402;

use std::sync::Arc;

use alloy_primitives::{B256, U256};
use serde_json::Value;

use self::{challenge::Offer, unpriced::UnpricedEffects};
use crate::{
    asset::{Asset, AssetRegistry},
    money::Usd,
    refusal::Refusal,
};

/// Decodes a header `value` that holds an x402 payment or an MPP credential. `recent_offers` holds the offers that the
/// host made recently.
pub fn decode_header(value: &[u8], assets: &AssetRegistry, recent_offers: &[Offer]) -> Result<Payment, Refusal> {
    match http_auth::extract_mpp_token(value) {
        Some(token) => mpp::decode_token(token, assets, recent_offers),
        None => x402::decode_header(value, assets, recent_offers),
    }
}

/// The token, the payee and the amount of a payment or an offer.
#[derive(Clone, Debug, Eq)]
pub struct PaymentTerms {
    /// The token.
    pub asset: Arc<Asset>,
    /// The payee. An EVM address is checksummed, so that equal addresses are equal strings.
    pub pay_to: String,
    /// The total amount in atomic units, including any splits.
    pub atomic_amount: U256,
    /// The number of transfers in addition to the first, each of which may pay a different recipient.
    pub split_count: usize,
}

impl PaymentTerms {
    /// Creates the terms of a payment to a single recipient.
    pub fn new(asset: Arc<Asset>, pay_to: String, atomic_amount: U256) -> Self {
        Self { asset, pay_to, atomic_amount, split_count: 0 }
    }

    /// Returns whether the amount is split between several transfers, so that `pay_to` may not receive all of it.
    pub fn has_splits(&self) -> bool {
        self.split_count > 0
    }

    /// Returns the value of the amount, rounded up.
    pub fn to_usd(&self) -> Usd {
        self.asset.convert_to_usd(self.atomic_amount)
    }
}

/// Ignores `split_count`, because a client that predates splits pays a split offer with a single transfer.
impl PartialEq for PaymentTerms {
    fn eq(&self, other: &Self) -> bool {
        self.asset == other.asset && self.pay_to == other.pay_to && self.atomic_amount == other.atomic_amount
    }
}

/// A decoded payment. It holds no signature, so that none can reach a log or the ledger.
#[derive(Clone, Debug)]
pub struct Payment {
    /// The protocol, such as `x402`, `mpp`, or `rpc` for a transaction that is sent to a node.
    pub protocol: &'static str,
    /// The x402 version. It is `None` for other protocols.
    pub version: Option<u8>,
    /// The scheme or intent, such as `exact` or `charge`.
    pub scheme: &'static str,
    /// The transfer method, such as `eip3009` or `permit2`.
    pub method: &'static str,
    /// The maximum that the signature can transfer, taken from the signed part of the payload.
    pub terms: PaymentTerms,
    /// The address that pays.
    pub payer: String,
    /// The value that identifies the authorization on its chain, such as an EIP-3009 nonce or a transaction hash.
    pub nonce: String,
    /// The deadline in Unix seconds, or `None` if the signed part has none.
    pub valid_before: Option<u64>,
    /// A hash of the payer and of everything that was signed, including the chain and the token. Two requests with the
    /// same fingerprint carry the same authorization, however their JSON is formatted.
    pub fingerprint: B256,
    /// Whether the signed bytes themselves prove the chain and the token. A smart wallet's signature does not.
    pub is_signature_verified: bool,
    /// The effect on a payment channel, if the payment uses one.
    pub channel_update: Option<ChannelUpdate>,
    /// The effects that have no price, which only the owner's approval of this payment can allow.
    pub unpriced_effects: Option<UnpricedEffects>,
    /// The token allowances that accompany the payment.
    pub allowance_extensions: Vec<AllowanceExtension>,
    /// Values specific to this form of payment, for display only. No decision may depend on them.
    pub details: Vec<(&'static str, Value)>,
}

/// The effect of a payment on a channel. The amount spent on a channel is the greater of its total deposits and its
/// highest voucher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChannelUpdate {
    /// The channel id, recomputed from the signed configuration.
    pub id: B256,
    /// The deposit in atomic units, or zero if the payment makes none.
    pub deposit_amount: U256,
    /// The cumulative amount in atomic units that the seller can claim with this voucher.
    pub voucher_amount: U256,
}

/// A second signature, in an x402 extension, that lets Permit2 spend the payer's tokens.
#[derive(Clone, Debug)]
pub struct AllowanceExtension {
    /// The name of the extension.
    pub name: &'static str,
    /// The signed allowance in atomic units.
    pub allowance_atomic: U256,
}
