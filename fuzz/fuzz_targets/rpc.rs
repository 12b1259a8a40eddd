//! Fuzzes the decoder of JSON-RPC calls that send a transaction, with the input as the call's parameters and as the
//! raw transaction.

#![no_main]

use base64::{Engine, prelude::BASE64_STANDARD};
use sentinel_core::{asset::AssetRegistry, payment::rpc::decode_send_call};
use sentinel_fuzz::assert_payment_invariants;

/// One method for each parameter layout that the decoder supports.
const SEND_METHODS: [&str; 5] = [
    "eth_sendRawTransaction",
    "eth_sendPrivateTransaction",
    "sendTransaction",
    "eth_sendBundle",
    "eth_sendTransaction",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let assets = AssetRegistry::default();
    for method in SEND_METHODS {
        assert_payment_invariants(decode_send_call(method, data, &assets));
    }

    let hex = alloy_primitives::hex::encode(data);
    let base64 = BASE64_STANDARD.encode(data);
    for (method, params) in [
        ("eth_sendRawTransaction", format!(r#"["0x{hex}"]"#)),
        ("sendTransaction", format!(r#"["{base64}",{{"encoding":"base64"}}]"#)),
    ] {
        let decoded = decode_send_call(method, params.as_bytes(), &assets);
        assert!(decoded.is_ok(), "every raw transaction must decode as a priced or an unpriced payment");
        assert_payment_invariants(decoded);
    }
});
