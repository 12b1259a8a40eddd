//! Fuzzes the readers of JSON request and response bodies. The scanner's findings do not depend on chunk boundaries,
//! and the scanner detects every payment that can be extracted.

#![no_main]

use sentinel_core::{
    payment::{embedded::EmbeddedPayment, responses::RpcResponse, scanner::PaymentScanner},
    stream::ChunkReader,
};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let expected = scan_in_chunks(data, usize::MAX);
    for chunk_bytes in [1, 7] {
        let actual = scan_in_chunks(data, chunk_bytes);
        assert_eq!(actual.has_payment(), expected.has_payment());
        assert_eq!(actual.findings(), expected.findings());
        assert_eq!(actual.envelope(), expected.envelope());
    }

    if let Ok(payment) = EmbeddedPayment::from_body(data, true) {
        assert!(expected.has_payment());
        payment.replace_credential(data, &payment.credential);
    }
    RpcResponse::parse_all(data);
});

/// Feeds `body` to a new scanner in chunks of `chunk_bytes`, and returns the finished scanner.
fn scan_in_chunks(body: &[u8], chunk_bytes: usize) -> PaymentScanner {
    let mut scanner = PaymentScanner::new(true);
    for chunk in body.chunks(chunk_bytes) {
        scanner.feed(chunk);
    }
    scanner.finish();
    scanner
}
