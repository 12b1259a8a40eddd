//! Fuzzes the reader of bundles, inclusion proofs and work receipts. Canonicalizing the JSON does not change the
//! verification result, and every item of a valid bundle has a valid inclusion proof.

#![no_main]

use alloy_primitives::Address;
use sentinel_core::attest::{BundleFormat, BundleHeader, canonical::canonicalize_json, read_bundle};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(text) = str::from_utf8(data)
        && let Ok(canonical) = canonicalize_json(text)
    {
        assert_eq!(canonicalize_json(&canonical).unwrap(), canonical);
        assert_eq!(serde_json::from_str::<Value>(&canonical).ok(), serde_json::from_str(text).ok());
        assert_eq!(read_verified_header(canonical.as_bytes()), read_verified_header(data));
    }

    let mut items = Vec::new();
    let Ok(bundle) = read_bundle(data, None, |index, item| items.push((index, item))) else { return };
    let unknown_signer = Address::repeat_byte(0x11);
    assert!(read_bundle(data, Some(unknown_signer), |_, _| {}).is_err(), "no known key signs for {unknown_signer}");

    if bundle.format != BundleFormat::Bundle {
        return;
    }
    for (index, item) in items {
        let proof = serde_json::to_vec(&bundle.build_inclusion_proof(index, item).unwrap()).unwrap();
        assert_eq!(read_verified_header(&proof).as_ref(), Some(&bundle.header));
    }
});

/// Returns the header of the document in `json`, or `None` if the document fails verification.
fn read_verified_header(json: &[u8]) -> Option<BundleHeader> {
    read_bundle(json, None, |_, _| {}).ok().map(|bundle| bundle.header)
}
