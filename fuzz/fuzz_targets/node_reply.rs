//! Fuzzes the parser of a blockchain node's JSON-RPC response. A result is accepted for one request ID only and never
//! together with an error, and a missing result is not treated as `null`.

#![no_main]

use alloy_primitives::{Bytes, U64};
use sentinel_core::payment::node_response::{NodeResponseError, parse_result};
use serde_json::{Value, json};

/// The request ID that `seed.py` uses in the corpus.
const REQUEST_ID: u32 = 7;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let other_request_result = parse_result::<Value>(data, REQUEST_ID + 1);
    let typed_errors =
        [parse_result::<U64>(data, REQUEST_ID).err(), parse_result::<Option<Bytes>>(data, REQUEST_ID).err()];
    let result = match parse_result::<Value>(data, REQUEST_ID) {
        Ok(result) => result,
        Err(error) => {
            assert_eq!(typed_errors, [Some(error); 2]);
            return;
        }
    };
    assert_eq!(other_request_result, Err(NodeResponseError::Malformed));

    let mut response: Value = serde_json::from_slice(data).unwrap();
    assert_eq!(response.get("result"), Some(&result));
    assert!(response["error"].is_null());

    response["error"] = json!({ "code": 3 });
    let result_with_error = parse_result::<Value>(response.to_string().as_bytes(), REQUEST_ID);
    assert_eq!(result_with_error, Err(NodeResponseError::ErrorCode(3)));
});
