//! Parses the receipt in a paid response. The seller writes it and it is unsigned, so it does not prove settlement.

use alloy_primitives::U256;
use http::HeaderMap;
use serde_json::Value;

use super::{
    headers::{PAYMENT_RECEIPT, PAYMENT_RESPONSE, X_PAYMENT_RESPONSE},
    mpp::decode_base64url,
    unsigned::parse_crawler_price,
    x402::decode_standard_base64,
};
use crate::money::parse_atomic_amount;

/// A length that exceeds the transaction id of every chain.
const MAX_TRANSACTION_ID_BYTES: usize = 128;

/// The outcome of a payment, as the seller reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SettlementReceipt {
    /// Whether the seller reports that the payment settled.
    pub is_success: bool,
    /// The id of the settlement transaction, if the receipt has a well-formed one.
    pub transaction_id: Option<String>,
    /// The charge that the seller claims for an `upto` payment, in atomic units. A channel's receipt puts the deposit
    /// here instead.
    pub amount: Option<U256>,
}

impl SettlementReceipt {
    /// Parses the crawler, x402 or MPP receipt in `headers`. Returns `None` if it is absent or malformed.
    pub fn from_headers(headers: &HeaderMap) -> Option<Self> {
        if let Some(charge) = headers.get("crawler-charged") {
            return Some(Self {
                is_success: true,
                transaction_id: None,
                amount: parse_crawler_price(charge.as_bytes()),
            });
        }
        match headers.get(PAYMENT_RESPONSE).or_else(|| headers.get(X_PAYMENT_RESPONSE)) {
            Some(value) => Self::from_x402(&decode_standard_base64(value.as_bytes())?),
            None => Self::from_mpp(&decode_base64url(headers.get(PAYMENT_RECEIPT)?.as_bytes())?),
        }
    }

    /// Parses an x402 settlement response. Returns `None` if `json` has no boolean `success`.
    pub fn from_x402(json: &[u8]) -> Option<Self> {
        let receipt: Value = serde_json::from_slice(json).ok()?;
        let amount = receipt["amount"].as_str().and_then(|amount| parse_atomic_amount(amount).ok());
        Some(Self {
            is_success: receipt["success"].as_bool()?,
            transaction_id: parse_transaction_id(&receipt["transaction"]),
            amount,
        })
    }

    /// Parses an MPP receipt. Returns `None` if `json` has no string `status`.
    pub fn from_mpp(json: &[u8]) -> Option<Self> {
        let receipt: Value = serde_json::from_slice(json).ok()?;
        Some(Self {
            is_success: receipt["status"].as_str()? == "success",
            transaction_id: parse_transaction_id(&receipt["reference"]),
            amount: None,
        })
    }
}

fn parse_transaction_id(value: &Value) -> Option<String> {
    value.as_str().filter(|text| is_transaction_id(text)).map(str::to_owned)
}

/// Returns whether `text` has the form of a transaction id. The ledger stores it, so arbitrary text is rejected.
pub(super) fn is_transaction_id(text: &str) -> bool {
    (1..=MAX_TRANSACTION_ID_BYTES).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
