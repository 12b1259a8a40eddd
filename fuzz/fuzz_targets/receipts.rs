//! Fuzzes the parser of imported receipts. No query string is retained, every line number is within the file, and the
//! result does not depend on line endings.

#![no_main]

use std::sync::LazyLock;

use sentinel_core::{
    asset::AssetRegistry,
    payment::external_receipt::{ReceiptDefaults, normalize_id, parse_receipts},
};

static ASSETS: LazyLock<AssetRegistry> = LazyLock::new(AssetRegistry::default);

libfuzzer_sys::fuzz_target!(|text: &str| {
    let defaults = ReceiptDefaults::default();
    let line_numbers = 1..=text.split('\n').count();
    let receipts = match parse_receipts(text, &ASSETS, &defaults) {
        Ok(receipts) => receipts,
        Err(error) => {
            assert!(line_numbers.contains(&error.line), "{error}");
            return;
        }
    };

    assert!(receipts.is_sorted_by_key(|receipt| receipt.line_number));
    for receipt in &receipts {
        assert!(line_numbers.contains(&receipt.line_number));
        assert!(!receipt.id.is_empty());
        assert_eq!(receipt.id, normalize_id(&receipt.id));
        assert!(receipt.transaction.as_ref().is_none_or(|transaction| *transaction == receipt.id));
        assert!(receipt.path.as_ref().is_none_or(|path| !path.contains(['?', '#'])));
    }
    assert_eq!(parse_receipts(&text.replace('\n', "\r\n"), &ASSETS, &defaults).unwrap(), receipts);
});
