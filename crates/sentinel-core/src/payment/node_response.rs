//! Parses the JSON-RPC response of a blockchain node.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// The reason that a response has no usable result. It holds no text from the node, which might contain an API key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeResponseError {
    /// The node returned this error code. The response id is not checked, because a node that cannot parse a request
    /// does not know its id.
    ErrorCode(i64),
    /// The response is invalid, has a different id, or has a result of the wrong type.
    Malformed,
}

/// Returns the result in `body`, which must be a response to the request `request_id` and contain no error.
pub fn parse_result<T: DeserializeOwned>(body: &[u8], request_id: u32) -> Result<T, NodeResponseError> {
    let response: Value = serde_json::from_slice(body).or(Err(NodeResponseError::Malformed))?;
    if let Some(code) = response["error"]["code"].as_i64() {
        return Err(NodeResponseError::ErrorCode(code));
    }
    if response["id"] != request_id || !response["error"].is_null() {
        return Err(NodeResponseError::Malformed);
    }
    response.get("result").and_then(|result| T::deserialize(result).ok()).ok_or(NodeResponseError::Malformed)
}

#[cfg(test)]
mod tests {
    use alloy_primitives::U64;
    use proptest::{option, prelude::*, sample::select};
    use sentinel_test_util::build_proptest_config;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn accepts_only_complete_response_with_matching_id(
            id in option::of(select(vec![json!(7), json!(8), json!("7"), json!(null)])),
            result in option::of(select(vec![json!("0x2a"), json!(null), json!("soon"), json!([])])),
            error in option::of(select(vec![json!(null), json!({ "code": -5 }), json!({}), json!("no")])),
            removed_bytes in 1..20usize,
        ) {
            let expected = match (&error, &result) {
                (Some(error), _) if error["code"] == -5 => Err(NodeResponseError::ErrorCode(-5)),
                (None | Some(Value::Null), Some(result)) if id == Some(json!(7)) && result == "0x2a" => {
                    Ok(U64::from(42))
                }
                _ => Err(NodeResponseError::Malformed),
            };
            let fields = [("jsonrpc", Some(json!("2.0"))), ("id", id), ("result", result), ("error", error)];
            let members = fields.into_iter().filter_map(|(name, value)| Some((name, value?)));
            let body = Value::from_iter(members).to_string();
            prop_assert_eq!(parse_result(body.as_bytes(), 7), expected);

            let truncated = &body.as_bytes()[..body.len().saturating_sub(removed_bytes)];
            prop_assert_eq!(parse_result::<Value>(truncated, 7), Err(NodeResponseError::Malformed));
            let batch = format!("[{body}]");
            prop_assert_eq!(parse_result::<Value>(batch.as_bytes(), 7), Err(NodeResponseError::Malformed));
        }
    }
}
