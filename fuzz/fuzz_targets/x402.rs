//! Fuzzes the decoder of x402 payments, as JSON and as a header value.

#![no_main]

use sentinel_core::{
    asset::AssetRegistry,
    payment::{decode_header, x402},
};
use sentinel_fuzz::assert_payment_invariants;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let assets = AssetRegistry::default();
    assert_payment_invariants(x402::decode_payment(data, &assets, &[]));
    assert_payment_invariants(decode_header(data, &assets, &[]));
});
