//! Fuzzes the mandate parser, in file and header syntax. Serializing a mandate in either syntax and parsing it again
//! preserves its message, signature, ID and signer.

#![no_main]

use sentinel_core::mandate::document::MandateDocument;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(document) = MandateDocument::parse(data) else { return };
    let get_id_and_signer =
        |document: MandateDocument| document.into_mandate().ok().map(|mandate| (mandate.id, mandate.signer));
    let serializations = [document.to_header_value(), document.to_typed_data().to_string()];
    let expected_message = document.message.clone();
    let expected_signature = document.signature.clone();
    let expected_id_and_signer = get_id_and_signer(document);

    for text in serializations {
        let reparsed = MandateDocument::parse(text.as_bytes()).unwrap();
        assert_eq!(reparsed.message, expected_message);
        assert_eq!(reparsed.signature, expected_signature);
        assert_eq!(get_id_and_signer(reparsed), expected_id_and_signer);
    }
});
