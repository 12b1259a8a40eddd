//! Tests that offer filtering and admission agree on x402 payment requirements, and accept standard sellers' offers.

mod agreement;
mod free_access;
mod gateway;
mod solana;
mod validity;

use sentinel_core::{
    asset::AssetRegistry,
    payment::{
        Payment,
        challenge::{Challenge, Offer},
        x402,
    },
    refusal::Refusal,
};
use serde_json::{Value, json};

/// Parses `offer` in a challenge of x402 `version`, as offer filtering does.
fn parse_offer(offer: &Value, version: &Value) -> Result<Offer, Refusal> {
    let challenge = json!({ "x402Version": version, "accepts": [offer] }).to_string();
    Challenge::from_json(challenge.as_bytes()).unwrap().list_offers(&AssetRegistry::default()).remove(0)
}

/// Decodes `payment` as admission does when it has seen no challenge.
fn decode_payment(payment: &Value) -> Result<Payment, Refusal> {
    x402::decode_payment(payment.to_string().as_bytes(), &AssetRegistry::default(), &[])
}

/// Returns a payment that Circle's client made.
fn load_gateway_payment() -> Value {
    serde_json::from_str(include_str!("../../vectors/circle-gateway.json")).unwrap()
}

/// Returns the payments that the official Solana client made, under the keys `v0`, `v1` and `splits`.
fn load_solana_payments() -> Value {
    serde_json::from_str(include_str!("../../vectors/solana-v1-and-splits.json")).unwrap()
}
