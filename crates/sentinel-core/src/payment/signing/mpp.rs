//! Builds the credential for an MPP charge.

use alloy_primitives::{hex, keccak256};
use base64::prelude::*;
use http::{HeaderName, header::AUTHORIZATION};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{
    DEFAULT_VALIDITY_SECONDS, NodeQuery, OfferPreference, OfferProtocol, SignableOffer, SigningContext, SigningError,
    WalletKeys,
    evm::EvmTransfer,
    tempo::{self, TempoCharge},
};
use crate::{
    asset::AssetRegistry,
    payment::{
        PaymentTerms,
        credential::PaymentCredential,
        json::{JsonFields, StrictJson, refuse_malformed},
        mpp,
        x402::SigningDomain,
    },
};

/// An MPP challenge for one charge, and how the wallet pays it.
pub(crate) struct MppCharge<'a> {
    /// The challenge's parameters, which the credential echoes.
    parameters: Value,
    header_name: HeaderName,
    expires_at: Option<Timestamp>,
    transfer: EvmTransfer<'a>,
    method: MppChargeMethod,
}

/// The challenge's `method`, with what its signature needs.
enum MppChargeMethod {
    Evm(SigningDomain),
    Tempo(TempoCharge),
}

/// Returns the signable offer for the challenge whose parameters are the JSON object `parameters_json`.
pub(crate) fn build_signable_offer<'a>(
    keys: &'a WalletKeys,
    parameters_json: &str,
    is_mppx_seller: bool,
    assets: &AssetRegistry,
) -> Result<SignableOffer<'a>, SigningError> {
    let offer = mpp::parse_offer(parameters_json.as_bytes(), assets)?;
    let parameters = unescape_parameters(parameters_json)?;
    let echo = parameters.to_string();
    let echo = StrictJson::parse(echo.as_bytes())?;
    let challenge = JsonFields::from_json(&echo, "challenge")?;

    let (transfer, method) = parse_charge(keys, challenge, &offer.terms)?;
    let preference = match &method {
        MppChargeMethod::Evm(_) if is_mppx_seller => OfferPreference::MppxEvmCharge,
        MppChargeMethod::Tempo(charge) if !charge.is_sponsored => OfferPreference::UnsponsoredCharge,
        _ => OfferPreference::MppCharge,
    };

    let header_name = challenge.get_optional_string("header")?.map_or(Ok(AUTHORIZATION), str::parse);
    let expires_at = challenge.get_optional_string("expires")?.map(str::parse).transpose();
    let charge = MppCharge {
        header_name: header_name.map_err(|_| challenge.build_field_error("header", "is not a header name"))?,
        expires_at: expires_at.map_err(|_| challenge.build_field_error("expires", "is not an RFC 3339 timestamp"))?,
        parameters,
        transfer,
        method,
    };
    Ok(SignableOffer { offer, preference, protocol: OfferProtocol::Mpp(charge) })
}

/// Returns the transfer that pays `terms`, and the signing method that `challenge` selects.
fn parse_charge<'a>(
    keys: &'a WalletKeys,
    challenge: JsonFields,
    terms: &PaymentTerms,
) -> Result<(EvmTransfer<'a>, MppChargeMethod), SigningError> {
    let request_bytes = mpp::decode_base64url(challenge.get_string("request")?.as_bytes());
    let request_bytes = request_bytes.ok_or_else(|| challenge.build_field_error("request", "is not base64url"))?;
    let request_json = StrictJson::parse(&request_bytes)?;
    let request = JsonFields::from_json(&request_json, "request")?;

    let transfer = EvmTransfer::new(keys, terms, request.get_string("recipient")?)?;
    let id = challenge.get_string("id")?;
    let realm = challenge.get_string("realm")?;

    let method = match (challenge.get_string("method")?, challenge.get_string("intent")?) {
        ("evm", "charge") => {
            let domain = terms.asset.list_domains().next();
            let (name, version) = domain.ok_or(SigningError::Unsupported("a token without an EIP-712 domain"))?;
            MppChargeMethod::Evm(transfer.build_token_domain(name, version))
        }
        ("tempo", "charge") => {
            let is_sponsored = serde_json::from_slice::<Value>(&request_bytes)
                .is_ok_and(|request| request["methodDetails"]["feePayer"] == true);
            MppChargeMethod::Tempo(TempoCharge::parse(request, &transfer, id, realm, is_sponsored)?)
        }
        _ => return Err(SigningError::Unsupported("MPP sessions")),
    };
    Ok((transfer, method))
}

impl MppCharge<'_> {
    /// Returns the node queries to run before signing this payment.
    pub(crate) fn list_queries(&self) -> Vec<NodeQuery> {
        let mut queries = vec![NodeQuery::for_evm_balance(self.transfer.token, self.transfer.key.address())];
        if let MppChargeMethod::Tempo(_) = self.method {
            queries.push(NodeQuery::for_gas_price());
        }
        queries
    }

    /// Signs the charge, and returns the credential in the header that the challenge selects.
    pub(crate) fn sign_payment(&self, context: &SigningContext) -> Result<PaymentCredential, SigningError> {
        let payload = match &self.method {
            MppChargeMethod::Evm(domain) => {
                // The seller recomputes the nonce, which binds the authorization to this challenge.
                let nonce = keccak256(json!([self.parameters["id"], self.parameters["realm"]]).to_string());
                let deadline = self.compute_deadline(context, DEFAULT_VALIDITY_SECONDS)?;
                let mut payload = self.transfer.sign_authorization(domain, 0..deadline, nonce).into_flat_json();
                payload["type"] = "authorization".into();
                payload
            }
            MppChargeMethod::Tempo(charge) => {
                let deadline = self.compute_deadline(context, tempo::VALIDITY_SECONDS)?;
                let transaction = charge.sign_transaction(&self.transfer, deadline, context);
                json!({ "type": "transaction", "signature": hex::encode_prefixed(transaction) })
            }
        };
        let source = format!("did:pkh:eip155:{}:{}", self.transfer.chain_id, self.transfer.key.address());
        let credential = json!({ "challenge": self.parameters, "payload": payload, "source": source });
        let value = format!("Payment {}", BASE64_URL_SAFE_NO_PAD.encode(credential.to_string()));
        Ok(PaymentCredential::Header(self.header_name.clone(), value.into()))
    }

    /// Returns the earlier of the challenge's expiry and `max_validity_seconds` from now, in Unix seconds.
    fn compute_deadline(&self, context: &SigningContext, max_validity_seconds: u64) -> Result<u64, SigningError> {
        let deadline = context.get_unix_seconds() + max_validity_seconds;
        match self.expires_at {
            Some(expires_at) if expires_at.as_second() <= context.now.as_second() => {
                Err(SigningError::Expired(expires_at))
            }
            Some(expires_at) => Ok(deadline.min(expires_at.as_second().cast_unsigned())),
            None => Ok(deadline),
        }
    }
}

/// Returns the parameters with each quoted-pair (RFC 9110, section 5.6.4) replaced by its character.
fn unescape_parameters(parameters_json: &str) -> Result<Value, SigningError> {
    let parameters: Map<String, Value> = serde_json::from_str(parameters_json).map_err(refuse_malformed)?;
    let unescape_value = |value: &Value| {
        let mut characters = value.as_str().unwrap_or_default().chars();
        let unescaped = std::iter::from_fn(|| match characters.next()? {
            '\\' => characters.next(),
            character => Some(character),
        });
        unescaped.collect::<String>()
    };
    Ok(parameters.iter().map(|(name, value)| (name, unescape_value(value))).collect())
}
