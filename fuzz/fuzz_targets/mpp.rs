//! Fuzzes the decoder of MPP credentials, as JSON and as an `Authorization` header.

#![no_main]

use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use sentinel_core::{
    asset::AssetRegistry,
    payment::{decode_header, headers::find_payment_header, mpp},
};
use sentinel_fuzz::assert_payment_invariants;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let assets = AssetRegistry::default();
    assert_payment_invariants(mpp::decode_credential(data, &assets, &[]));

    let Ok(value) = HeaderValue::from_bytes(data) else { return };
    let headers = HeaderMap::from_iter([(AUTHORIZATION, value)]);
    if let Ok(Some(payment_header)) = find_payment_header(&headers) {
        let decoded = decode_header(payment_header.as_bytes(), &assets, &[]);
        assert!(decoded.iter().all(|payment| payment.protocol == "mpp"));
        assert_payment_invariants(decoded);
    }
});
