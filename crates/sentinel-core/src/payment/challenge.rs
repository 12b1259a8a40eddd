//! Parses, prices and filters the offers in an x402 challenge.
//!
//! A seller compares the offer that a payment echoes with its own, so filtering preserves the bytes of each offer that
//! it retains.

use std::fmt;

use alloy_primitives::U256;
use base64::prelude::*;
use serde::{Deserialize, Deserializer, Serializer, de};
use serde_json::value::RawValue;

use super::{
    PaymentTerms,
    json::{JsonFields, StrictJson},
    x402::{PaymentMechanism, PaymentRequirements, check_payment_size, decode_standard_base64, parse_version},
};
use crate::{asset::AssetRegistry, refusal::Refusal};

/// The maximum number of offers in a challenge. Real challenges have a few, and one with more is not parsed.
pub const MAX_OFFERS: usize = 256;
const MAX_MIME_TYPE_BYTES: usize = 128;
const VERSION_KEY: &str = "x402Version";
/// A challenge with no `x402Version` is read as this version.
const DEFAULT_VERSION: u8 = 2;

/// A payable offer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The price and the payee. The amount is the maximum charge for `upto`, and the price of one request for a
    /// channel.
    pub terms: PaymentTerms,
    /// The deposit that the seller requests from a client whose channel is new or exhausted.
    pub min_deposit: Option<U256>,
    /// The validity period of a payment for this offer.
    pub max_timeout_seconds: Option<u64>,
    /// The advertised MIME type of the response.
    pub mime_type: Option<String>,
    /// The signing mechanism that pays an x402 offer, or `None` for an offer of another protocol.
    pub mechanism: Option<PaymentMechanism>,
}

impl Offer {
    pub(super) fn from_terms(terms: PaymentTerms) -> Self {
        Self { terms, min_deposit: None, max_timeout_seconds: None, mime_type: None, mechanism: None }
    }

    /// Returns the name and version of the token's EIP-712 domain, if a client signs in that domain.
    pub fn get_token_domain(&self) -> Option<(&str, &str)> {
        let domain = self.mechanism.as_ref()?.get_token_domain()?;
        Some((&domain.name, &domain.version))
    }

    /// Parses one entry of `accepts`. `default_mime_type` applies if the entry has no `mimeType`.
    fn parse(
        json: &RawValue,
        version: u8,
        default_mime_type: Option<&str>,
        assets: &AssetRegistry,
    ) -> Result<Self, Refusal> {
        let json = json.get().as_bytes();
        // From version 2, a payment echoes its offer, so the offer must fit the size limit of a payment.
        let json = StrictJson::parse(if version == 1 { json } else { check_payment_size(json)? })?;
        let offer = JsonFields::from_json(&json, "offer")?;
        let PaymentRequirements { mechanism, asset, payee, amount, validity_seconds } =
            PaymentRequirements::parse(offer, version, assets)?;
        let terms = PaymentTerms {
            asset,
            pay_to: payee.ok_or_else(|| offer.build_field_error("payTo", "is missing"))?,
            atomic_amount: amount.ok_or_else(|| offer.build_field_error("amount", "is missing"))?,
            split_count: mechanism.split_count(),
        };
        let min_deposit = match mechanism {
            // `minDeposit` is a hint, which clients ignore if it is malformed.
            PaymentMechanism::BatchSettlement(_) => {
                offer.get_object_or_empty("extra")?.get_optional_u256("minDeposit").ok().flatten()
            }
            _ => None,
        };
        let mime_type = offer
            .get_optional_string("mimeType")
            .ok()
            .flatten()
            .or(default_mime_type)
            .filter(|mime_type| (1..=MAX_MIME_TYPE_BYTES).contains(&mime_type.len()))
            .map(String::from);
        Ok(Self { terms, min_deposit, max_timeout_seconds: validity_seconds, mime_type, mechanism: Some(mechanism) })
    }
}

/// An x402 challenge with at least one offer.
pub struct Challenge {
    members: Vec<(String, Box<RawValue>)>,
    /// The unparsed offers from the `accepts` array.
    accepts: Vec<Box<RawValue>>,
}

impl Challenge {
    /// Parses the base64 `value` of a `PAYMENT-REQUIRED` header. Returns `None` if it is not a challenge.
    pub fn from_header(value: &[u8]) -> Option<Self> {
        Self::from_json(&decode_standard_base64(value)?)
    }

    /// Parses `json`. Returns `None` unless its `accepts` has an object and at most [`MAX_OFFERS`] entries.
    pub fn from_json(json: &[u8]) -> Option<Self> {
        let RawJsonMembers(members) = serde_json::from_slice(json).ok()?;
        // If a key is duplicated, clients use the last value.
        let (_, accepts) = members.iter().rfind(|(key, _)| key == "accepts")?;
        let accepts: Vec<Box<RawValue>> = serde_json::from_str(accepts.get()).ok()?;
        let is_valid = accepts.len() <= MAX_OFFERS && accepts.iter().any(|offer| offer.get().starts_with('{'));
        is_valid.then_some(Self { members, accepts })
    }

    /// Returns each offer in order, or the refusal that explains why it cannot be priced.
    pub fn list_offers(&self, assets: &AssetRegistry) -> Vec<Result<Offer, Refusal>> {
        // Version 2 states the MIME type once, and version 1 in each offer.
        let resource =
            self.find_member("resource").and_then(|json| serde_json::from_str::<serde_json::Value>(json.get()).ok());
        let mime_type = resource.as_ref().and_then(|resource| resource["mimeType"].as_str());
        let version = self.parse_version();
        self.accepts.iter().map(|offer| Offer::parse(offer, version.clone()?, mime_type, assets)).collect()
    }

    /// Returns the challenge's `x402Version`, or the refusal that a payment of that version would get.
    pub(crate) fn parse_version(&self) -> Result<u8, Refusal> {
        let Some(version) = self.find_member(VERSION_KEY) else { return Ok(DEFAULT_VERSION) };
        let json = StrictJson::Object(vec![(VERSION_KEY.into(), StrictJson::parse(version.get().as_bytes())?)]);
        Ok(parse_version(JsonFields::from_json(&json, "challenge")?)?.unwrap_or(DEFAULT_VERSION))
    }

    /// Returns the last top-level member called `name`, which is the one that clients use.
    fn find_member(&self, name: &str) -> Option<&RawValue> {
        self.members.iter().rfind(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    /// Serializes the challenge with only the offers whose index in `keep_mask` is true.
    pub fn to_json(&self, keep_mask: &[bool]) -> Vec<u8> {
        let accepts: Vec<_> = self
            .accepts
            .iter()
            .zip(keep_mask)
            .filter_map(|(offer, is_retained)| is_retained.then_some(offer))
            .collect();
        let accepts = serde_json::value::to_raw_value(&accepts).expect("parsed JSON is serializable");
        let members = self.members.iter().map(|(key, value)| (key, if key == "accepts" { &accepts } else { value }));
        let mut json = Vec::new();
        serde_json::Serializer::new(&mut json).collect_map(members).expect("parsed JSON is serializable");
        json
    }

    /// Returns [`to_json`](Self::to_json) in base64, as the value of a `PAYMENT-REQUIRED` header.
    pub fn to_header(&self, keep_mask: &[bool]) -> String {
        BASE64_STANDARD.encode(self.to_json(keep_mask))
    }
}

/// The members of a JSON object in source order, with unparsed values.
struct RawJsonMembers(Vec<(String, Box<RawValue>)>);

impl<'de> Deserialize<'de> for RawJsonMembers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RawJsonMembers(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for RawJsonMembers {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filtering_preserves_bytes_and_order_of_retained_offers() {
        let json = r#"{"z":1.50,"accepts":[{"b": 1e3, "a":"\u0041"},{"expensive":true},{"c":2}],"a":{"x": []}}"#;
        let filtered = Challenge::from_json(json.as_bytes()).unwrap().to_json(&[true, false, true]);
        assert_eq!(String::from_utf8(filtered).unwrap(), json.replace(r#"{"expensive":true},"#, ""));
    }

    #[test]
    fn rejects_json_without_offers() {
        for json in ["", "{}", "[]", "<html>", r#"{"accepts":[]}"#, r#"{"accepts":["visa"]}"#, r#"{"accepts":{}}"#] {
            assert!(Challenge::from_json(json.as_bytes()).is_none(), "{json}");
        }
    }
}
