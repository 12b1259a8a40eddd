//! A payment in the form in which a request carries it, before it is decoded.

use std::borrow::Cow;

use bytes::Bytes;
use http::HeaderName;

use super::{
    Payment, challenge::Offer, decode_header, http_auth::extract_mpp_token, mpp, purchase::PurchaseId, rpc, unsigned,
    x402,
};
use crate::{asset::AssetRegistry, refusal::Refusal};

/// The key of an x402 payment in the `_meta` of an MCP message.
pub const X402_META_KEY: &str = "x402/payment";
/// The key of an MPP credential in the `_meta` of an MCP message.
pub const MPP_META_KEY: &str = "org.paymentauth/credential";

/// An undecoded payment. It contains a signature, so it does not implement `Debug`.
#[derive(Clone)]
pub enum PaymentCredential {
    /// The name and the value of a request header.
    Header(HeaderName, Bytes),
    /// A JSON value in a body. The key names the protocol, as it does in an MCP message's `_meta`.
    Meta(&'static str, Bytes),
    /// The method and the parameters of a call that sends a transaction to a node.
    Rpc(String, Bytes),
    /// A request that completes a checkout, with the digest of its content.
    Checkout(Bytes),
}

impl PaymentCredential {
    /// Returns the credential of a request that completes the checkout `purchase`.
    pub fn for_checkout(purchase: PurchaseId) -> Self {
        Self::Checkout(Bytes::copy_from_slice(purchase.get_digest().as_slice()))
    }

    /// Returns the raw header value, JSON value or digest.
    pub fn as_bytes(&self) -> &Bytes {
        let (Self::Header(_, bytes) | Self::Meta(_, bytes) | Self::Rpc(_, bytes) | Self::Checkout(bytes)) = self;
        bytes
    }

    /// Returns whether every request with this credential spends again, because no signed nonce limits it to one use.
    pub fn is_reusable(&self) -> bool {
        match self {
            Self::Header(name, _) => unsigned::is_crawler_price_header(name),
            Self::Meta(..) => false,
            Self::Rpc(method, _) => !rpc::carries_signed_transaction(method),
            Self::Checkout(_) => true,
        }
    }

    /// Returns whether `self` and `other` hold the same JSON, however each is encoded.
    pub fn has_same_json(&self, other: &Self) -> bool {
        let parse_json = |credential: &Self| serde_json::from_slice::<serde_json::Value>(&credential.to_json()).ok();
        parse_json(self).is_some_and(|json| Some(json) == parse_json(other))
    }

    /// Returns the JSON of an x402 or MPP payment. In a body it may be an object, or a string that holds JSON, base64
    /// or the value of a header.
    pub fn to_json(&self) -> Cow<'_, [u8]> {
        let text = match self {
            Self::Header(_, value) => value.to_vec(),
            _ => match serde_json::from_slice::<String>(self.as_bytes()) {
                Ok(text) => text.into_bytes(),
                Err(_) => return Cow::Borrowed(self.as_bytes()),
            },
        };
        Cow::Owned(decode_base64(extract_mpp_token(&text).unwrap_or(&text)).unwrap_or(text))
    }

    /// Returns this payment as a JSON value that can replace `original` in a body.
    pub fn to_replacement_for(&self, original: &Self) -> Bytes {
        match self {
            Self::Header(_, value) if original.as_bytes().starts_with(b"\"") => {
                serde_json::Value::from(String::from_utf8_lossy(value)).to_string().into()
            }
            Self::Header(..) => self.to_json().into_owned().into(),
            _ => self.as_bytes().clone(),
        }
    }

    /// Returns the resource URL that an x402 payment states. No signature covers it.
    pub fn parse_resource_url(&self) -> Option<url::Url> {
        let payment: serde_json::Value =
            serde_json::from_slice(&x402::decode_standard_base64(self.as_bytes())?).ok()?;
        payment["resource"]["url"].as_str()?.parse().ok()
    }

    /// Decodes, verifies and prices the payment. `recent_offers` holds the offers that the host made recently.
    pub fn decode(&self, assets: &AssetRegistry, recent_offers: &[Offer]) -> Result<Payment, Refusal> {
        match self {
            Self::Header(name, value) if unsigned::is_crawler_price_header(name) => {
                unsigned::decode_crawler_price(value)
            }
            Self::Header(_, value) => decode_header(value, assets, recent_offers),
            Self::Meta(X402_META_KEY, _) => x402::decode_payment(&self.to_json(), assets, recent_offers),
            Self::Meta(..) => mpp::decode_credential(&self.to_json(), assets, recent_offers),
            Self::Rpc(method, params) => rpc::decode_send_call(method, params, assets),
            Self::Checkout(digest) => Ok(unsigned::describe_checkout(digest)),
        }
    }
}

/// Decodes base64 in either alphabet, with or without padding.
pub(super) fn decode_base64(text: &[u8]) -> Option<Vec<u8>> {
    x402::decode_standard_base64(text).or_else(|| mpp::decode_base64url(text))
}
