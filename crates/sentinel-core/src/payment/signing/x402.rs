//! Builds the x402 payment for an offer: its payload, its echo of the challenge, and its extensions.

use std::sync::Arc;

use alloy_primitives::{Address, hex};
use base64::prelude::*;
use http::HeaderName;
use serde_json::{Map, Value, json};

use super::{
    ChainState, DEFAULT_VALIDITY_SECONDS, NodeQuery, OfferPreference, OfferProtocol, SignableOffer, SigningContext,
    SigningError, WalletKeys, chain_state::FundingSource, evm::EvmTransfer, solana::SolanaTransfer,
};
use crate::{
    asset::AssetRegistry,
    payment::{
        challenge::{Challenge, Offer},
        credential::PaymentCredential,
        headers::PAYMENT_SIGNATURE,
        x402::{PaymentMechanism, SigningDomain, TransferMethod, allowance_extensions::EIP2612_EXTENSION},
    },
    refusal::Refusal,
};

const V1_PAYMENT_HEADER: HeaderName = HeaderName::from_static("x-payment");
const IDENTIFIER_EXTENSION: &str = "payment-identifier";
/// Circle's client sets `validAfter` to this many seconds before the current time.
const GATEWAY_BACKDATE_SECONDS: u64 = 600;

/// An x402 challenge with the validation result of each of its offers.
pub(crate) struct ParsedX402Challenge {
    json: Arc<Value>,
    version: u8,
    offers: Vec<Result<Offer, Refusal>>,
}

/// One offer of a challenge, and how the wallet pays it.
pub(crate) struct X402Offer<'a> {
    challenge: Arc<Value>,
    version: u8,
    /// The index of the offer in the challenge's `accepts`.
    index: usize,
    method: X402SigningMethod<'a>,
}

/// The kind of signature that pays an offer, with its parameters.
enum X402SigningMethod<'a> {
    Eip3009(EvmTransfer<'a>, SigningDomain),
    Gateway(EvmTransfer<'a>, SigningDomain),
    Permit2 {
        transfer: EvmTransfer<'a>,
        /// Present for the `upto` scheme only.
        facilitator: Option<Address>,
        /// The token's domain, if the seller accepts an EIP-2612 permit.
        permit_domain: Option<SigningDomain>,
    },
    Solana(SolanaTransfer<'a>),
}

impl ParsedX402Challenge {
    /// Returns `None` for a challenge that cannot be echoed, because of its version or its nesting depth.
    pub(crate) fn parse(challenge: &Challenge, assets: &AssetRegistry) -> Option<Self> {
        let offers = challenge.list_offers(assets);
        let json = serde_json::from_slice(&challenge.to_json(&vec![true; offers.len()])).ok()?;
        Some(Self { json: Arc::new(json), version: challenge.parse_version().ok()?, offers })
    }

    /// Returns whether the challenge declares the extension `name`. Version 1 has no extensions.
    pub(crate) fn has_extension(&self, name: &str) -> bool {
        self.version > 1 && self.json["extensions"][name].is_object()
    }

    /// Returns each offer as a signable offer, or the reason that the wallet cannot sign it.
    pub(crate) fn list_signable_offers<'a>(
        &self,
        keys: &'a WalletKeys,
    ) -> Vec<Result<SignableOffer<'a>, SigningError>> {
        let build_signable_offer = |(index, offer): (usize, Result<Offer, Refusal>)| {
            let offer = offer?;
            let method = self.select_method(keys, &offer, &self.json["accepts"][index]["extra"])?;
            let preference = match method {
                X402SigningMethod::Eip3009(..) | X402SigningMethod::Solana(_) => OfferPreference::X402Transfer,
                X402SigningMethod::Gateway(..) | X402SigningMethod::Permit2 { .. } => OfferPreference::Prefunded,
            };
            let x402_offer = X402Offer { challenge: self.json.clone(), version: self.version, index, method };
            Ok(SignableOffer { offer, preference, protocol: OfferProtocol::X402(x402_offer) })
        };
        self.offers.iter().cloned().enumerate().map(build_signable_offer).collect()
    }

    /// Selects the signing method for `offer`, whose raw `extra` member is `extra`.
    fn select_method<'a>(
        &self,
        keys: &'a WalletKeys,
        offer: &Offer,
        extra: &Value,
    ) -> Result<X402SigningMethod<'a>, SigningError> {
        let build_transfer = || EvmTransfer::new(keys, &offer.terms, &offer.terms.pay_to);
        let build_permit2 = |facilitator| {
            let transfer = build_transfer()?;
            // A seller omits the token's name and version if the token has no `permit`.
            let permit_domain = match (extra["name"].as_str(), extra["version"].as_str()) {
                (Some(name), Some(version)) if self.has_extension(EIP2612_EXTENSION) => {
                    Some(transfer.build_token_domain(name, version))
                }
                _ => None,
            };
            Ok(X402SigningMethod::Permit2 { transfer, facilitator, permit_domain })
        };
        match &offer.mechanism {
            Some(PaymentMechanism::Exact(TransferMethod::Eip3009(domain))) => {
                Ok(X402SigningMethod::Eip3009(build_transfer()?, domain.clone()))
            }
            Some(PaymentMechanism::Exact(TransferMethod::Permit2)) => build_permit2(None),
            Some(PaymentMechanism::Gateway(domain)) => {
                Ok(X402SigningMethod::Gateway(build_transfer()?, domain.clone()))
            }
            Some(PaymentMechanism::Upto { .. }) if extra["assetTransferMethod"] == "eip3009" => {
                Err(SigningError::Unsupported("upto with the transfer method eip3009"))
            }
            Some(PaymentMechanism::Upto { facilitator: None }) => {
                Err(SigningError::Unsupported("upto without extra.facilitatorAddress"))
            }
            Some(PaymentMechanism::Upto { facilitator }) => build_permit2(*facilitator),
            Some(PaymentMechanism::SolanaExact { fee_payer, transaction_version, recipients }) => {
                SolanaTransfer::new(keys, &offer.terms.asset, *fee_payer, *transaction_version, recipients, extra)
                    .map(X402SigningMethod::Solana)
            }
            _ => Err(SigningError::Unsupported("x402 escrow or channel payments")),
        }
    }
}

impl X402Offer<'_> {
    /// Returns the node queries to run before signing this payment.
    pub(crate) fn list_queries(&self) -> Vec<NodeQuery> {
        match &self.method {
            X402SigningMethod::Eip3009(transfer, _) => {
                vec![NodeQuery::for_evm_balance(transfer.token, transfer.key.address())]
            }
            X402SigningMethod::Gateway(transfer, domain) => {
                vec![NodeQuery::for_gateway_deposit(domain.verifying_contract, transfer.token, transfer.key.address())]
            }
            X402SigningMethod::Permit2 { transfer, permit_domain, .. } => {
                let owner = transfer.key.address();
                let mut queries = vec![
                    NodeQuery::for_evm_balance(transfer.token, owner),
                    NodeQuery::for_permit2_allowance(transfer.token, owner),
                ];
                if permit_domain.is_some() {
                    queries.push(NodeQuery::for_permit_nonce(transfer.token, owner));
                }
                queries
            }
            X402SigningMethod::Solana(transfer) => transfer.list_queries(),
        }
    }

    /// Returns the allowance or deposit that the payment needs. An EIP-2612 permit replaces the allowance.
    pub(crate) fn get_prerequisite(&self, chain_state: &ChainState) -> Option<FundingSource> {
        match &self.method {
            X402SigningMethod::Permit2 { permit_domain: Some(_), .. } if chain_state.permit_nonce.is_some() => None,
            X402SigningMethod::Permit2 { .. } => Some(FundingSource::Permit2Allowance),
            X402SigningMethod::Gateway(..) => Some(FundingSource::GatewayDeposit),
            X402SigningMethod::Eip3009(..) | X402SigningMethod::Solana(_) => None,
        }
    }

    /// Signs `offer`, which is the validated form of this offer.
    pub(crate) fn sign_payment(
        &self,
        offer: &Offer,
        context: &SigningContext,
    ) -> Result<PaymentCredential, SigningError> {
        let now = context.get_unix_seconds();
        let deadline = now.saturating_add(offer.max_timeout_seconds.unwrap_or(DEFAULT_VALIDITY_SECONDS));
        let nonce = context.derive_random("nonce");
        let sign_authorization = |transfer: &EvmTransfer, domain, valid_after| {
            transfer.sign_authorization(domain, valid_after..deadline, nonce).into_payload("authorization")
        };

        let payload = match &self.method {
            X402SigningMethod::Eip3009(transfer, domain) => sign_authorization(transfer, domain, 0),
            X402SigningMethod::Gateway(transfer, domain) => {
                sign_authorization(transfer, domain, now.saturating_sub(GATEWAY_BACKDATE_SECONDS))
            }
            X402SigningMethod::Permit2 { transfer, facilitator, .. } => {
                transfer.sign_permit2(*facilitator, deadline, nonce).into_payload("permit2Authorization")
            }
            X402SigningMethod::Solana(transfer) => {
                json!({ "transaction": BASE64_STANDARD.encode(transfer.sign_transaction(context)?) })
            }
        };

        let accepted = &self.challenge["accepts"][self.index];
        if self.version == 1 {
            let payment = json!({
                "x402Version": 1,
                "scheme": accepted["scheme"],
                "network": accepted["network"],
                "payload": payload,
            });
            return Ok(encode_header(V1_PAYMENT_HEADER, &payment));
        }
        let mut payment = json!({ "x402Version": self.version, "accepted": accepted, "payload": payload });
        if self.challenge["resource"].is_object() {
            payment["resource"] = self.challenge["resource"].clone();
        }
        if let Some(declared) = self.challenge["extensions"].as_object() {
            payment["extensions"] = self.build_extensions(declared, deadline, context).into();
        }
        Ok(encode_header(PAYMENT_SIGNATURE, &payment))
    }

    /// Echoes the `declared` extensions, and adds the client's fields to the two that the wallet implements.
    fn build_extensions(
        &self,
        declared: &Map<String, Value>,
        deadline: u64,
        context: &SigningContext,
    ) -> Map<String, Value> {
        let mut extensions = declared.clone();
        let identifier = format!("pay_{}", hex::encode(&context.derive_random(IDENTIFIER_EXTENSION)[..16]));
        add_client_fields(&mut extensions, IDENTIFIER_EXTENSION, json!({ "id": identifier }));
        // A permit overwrites the allowance, so it must not replace one that already covers the payment.
        if let X402SigningMethod::Permit2 { transfer, permit_domain: Some(domain), .. } = &self.method
            && let Some(nonce) = context.chain_state.permit_nonce
            && context.chain_state.permit2_allowance.is_none_or(|allowance| allowance < transfer.amount)
        {
            let mut fields = transfer.sign_permit(domain, deadline, nonce).into_flat_json();
            fields["version"] = "1".into();
            add_client_fields(&mut extensions, EIP2612_EXTENSION, fields);
        }
        extensions
    }
}

/// Adds `fields` to the `info` of the extension `name`, if it is declared. A seller compares its own fields with the
/// echo, so none is overwritten.
fn add_client_fields(extensions: &mut Map<String, Value>, name: &str, fields: Value) {
    if let Some(Value::Object(extension)) = extensions.get_mut(name)
        && let Value::Object(info) = extension.entry("info").or_insert_with(|| json!({}))
        && let Value::Object(fields) = fields
    {
        for (key, value) in fields {
            info.entry(key).or_insert(value);
        }
    }
}

fn encode_header(name: HeaderName, payment: &Value) -> PaymentCredential {
    PaymentCredential::Header(name, BASE64_STANDARD.encode(payment.to_string()).into())
}
