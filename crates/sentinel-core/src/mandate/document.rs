//! The serialized form of a mandate: the typed data that `eth_signTypedData_v4` accepts, plus a `signature` field.
//!
//! Only the message and the signature are parsed. A signature made with another domain or other types recovers to an
//! unrelated signer.

use alloy_primitives::{B256, Bytes, U256};
use alloy_sol_types::{SolStruct, sol};
use base64::prelude::*;
use sentinel_util::text::{append_likely_cause, truncate_chars};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use super::{Mandate, MandateError};
use crate::{eip712::SENTINEL_DOMAIN, money::parse_atomic_amount, payment::x402::decode_standard_base64};

/// The size limit of a document, which is enough for a thousand hosts.
const MAX_DOCUMENT_BYTES: usize = 128 * 1024;

const MAX_ERROR_CHARS: usize = 200;

sol! {
    /// The EIP-712 message that the owner signs.
    #[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct SpendMandate {
        /// The agent that may spend.
        string agent;
        /// The host patterns in scope.
        string[] domains;
        /// The service categories in scope.
        string[] categories;
        /// The payee addresses in scope.
        string[] payees;
        /// The network in scope.
        string network;
        /// The limit on a single payment, in millionths of a dollar.
        #[serde(serialize_with = "serialize_decimal", deserialize_with = "deserialize_integer")]
        uint256 maxPerRequestMicroUsd;
        /// The limit on all payments together, in millionths of a dollar.
        #[serde(serialize_with = "serialize_decimal", deserialize_with = "deserialize_integer")]
        uint256 capMicroUsd;
        /// The inclusive start of the validity period, in Unix seconds.
        #[serde(deserialize_with = "deserialize_integer")]
        uint64 notBefore;
        /// The exclusive end of the validity period, in Unix seconds.
        #[serde(deserialize_with = "deserialize_integer")]
        uint64 expiry;
        /// Distinguishes mandates that have identical terms.
        bytes32 salt;
    }
}

/// A parsed mandate that has not been validated.
#[derive(Debug, Deserialize)]
pub struct MandateDocument {
    /// The terms of the mandate.
    pub message: SpendMandate,
    /// The signature, or `None` in an unsigned draft.
    pub signature: Option<Bytes>,
}

impl MandateDocument {
    /// Parses `text` as JSON, or as the base64-encoded JSON used in a header.
    pub fn parse(text: &[u8]) -> Result<Self, MandateError> {
        let build_error = |cause: &str| MandateError::Malformed(truncate_chars(cause, MAX_ERROR_CHARS).into());
        if text.len() > MAX_DOCUMENT_BYTES {
            return Err(build_error(&format!("it is larger than {} KiB", MAX_DOCUMENT_BYTES / 1024)));
        }
        let json = match text.trim_ascii() {
            json @ [b'{', ..] => json.to_vec(),
            encoded => decode_standard_base64(encoded).ok_or_else(|| {
                build_error(&append_likely_cause(
                    "expected JSON, or the base64 of it",
                    &String::from_utf8_lossy(encoded),
                    1,
                ))
            })?,
        };
        let mut reader = serde_json::Deserializer::from_slice(&json);
        let document =
            serde_path_to_error::deserialize(&mut reader).map_err(|error| build_error(&error.to_string()))?;
        reader.end().map(|()| document).map_err(|error| build_error(&error.to_string()))
    }

    /// Recovers the signer and validates the fields. Fails if the document is unsigned.
    pub fn into_mandate(self) -> Result<Mandate, MandateError> {
        Mandate::from_signed_message(self.message, &self.signature.ok_or(MandateError::Unsigned)?)
    }

    /// Returns the EIP-712 typed data as JSON, including the signature if there is one.
    pub fn to_typed_data(&self) -> Value {
        let list_fields = |type_signature: &str| -> Vec<Value> {
            let fields = type_signature.split(['(', ')']).nth(1).unwrap_or_default().split(',');
            fields
                .filter_map(|field| field.split_once(' '))
                .map(|(kind, name)| json!({ "name": name, "type": kind }))
                .collect()
        };
        let mut data = json!({
            "domain": { "name": SENTINEL_DOMAIN.name, "version": SENTINEL_DOMAIN.version },
            "types": {
                "EIP712Domain": list_fields(&SENTINEL_DOMAIN.encode_type()),
                SpendMandate::NAME: list_fields(&SpendMandate::eip712_root_type()),
            },
            "primaryType": SpendMandate::NAME,
            "message": self.message,
        });
        if let Some(signature) = &self.signature {
            data["signature"] = json!(signature);
        }
        data
    }

    /// Returns the message and signature as base64-encoded JSON.
    pub fn to_header_value(&self) -> String {
        BASE64_STANDARD.encode(json!({ "message": self.message, "signature": self.signature }).to_string())
    }
}

/// Returns the normalized form of a full mandate ID, or `None` if `text` is not one.
pub fn parse_mandate_id(text: &str) -> Option<String> {
    text.parse::<B256>().ok().map(super::format_mandate_id)
}

/// Serializes `number` as a string, because JavaScript would round a large JSON number.
fn serialize_decimal<S: Serializer>(number: &U256, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}

/// Deserializes an unsigned integer from a JSON number or a decimal string.
fn deserialize_integer<'de, D: Deserializer<'de>, T: TryFrom<U256>>(deserializer: D) -> Result<T, D::Error> {
    let number = match Value::deserialize(deserializer)? {
        Value::String(text) => parse_atomic_amount(&text).ok(),
        encoded => encoded.as_u64().map(U256::from),
    };
    number.and_then(|number| number.try_into().ok()).ok_or_else(|| de::Error::custom("expected a whole decimal number"))
}
