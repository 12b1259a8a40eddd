//! An x402 buyer and seller, which demonstrate the proxy without a network, a wallet or an SDK.

pub mod buyer;
pub mod dashboard;
mod history;
mod sample_project;
pub mod seller;

use serde_json::{Value, json};

/// Base Sepolia, a testnet.
const NETWORK: &str = "eip155:84532";

/// Test USDC on Base Sepolia.
const USDC_ADDRESS: &str = "0x036CbD53842c5426634e7929541eC2318f3dCF7e";

/// Builds an x402 v2 offer for `amount_micros` millionths of a test dollar.
pub fn build_offer(amount_micros: u64) -> Value {
    json!({
        "scheme": "exact",
        "network": NETWORK,
        "amount": amount_micros.to_string(),
        "asset": USDC_ADDRESS,
        "payTo": "0x1111111111111111111111111111111111111111",
        "maxTimeoutSeconds": 300,
        "extra": { "name": "USDC", "version": "2" },
    })
}

/// Encodes `json` as the value of an x402 header.
pub fn encode_json_header(json: &Value) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, json.to_string())
}
