//! Parses the `request` of an MPP challenge, and decides whether its terms are payable.
//!
//! In pull mode the seller broadcasts the signed payment. In push mode the client broadcasts it and sends its hash.

use std::sync::Arc;

use sentinel_util::text::quote_untrusted;

use super::decode_base64url;
use crate::{
    asset::{Asset, AssetRegistry},
    payment::{
        PaymentTerms,
        chain::KnownChain,
        json::{JsonFields, StrictJson, refuse_ambiguous, refuse_unsupported},
        tempo::{self, channel::ESCROW_ADDRESS, transfer::RecipientAmounts},
    },
    refusal::Refusal,
};

/// The EVM credential types in which the seller broadcasts, so that no money moves before a request is admitted.
const EVM_PULL_CREDENTIAL_TYPES: [&str; 3] = ["authorization", "permit2", "transaction"];
/// The most splits that the Tempo charge specification allows.
const MAX_SPLIT_COUNT: usize = 10;

/// The terms of a challenge that sentinel can meter.
pub(crate) struct MppRequest<'a> {
    /// The payment method and intent.
    pub intent: MppIntent,
    /// The network of `terms.asset`.
    pub chain: KnownChain<'a>,
    /// The total of a charge, or the price of one unit of a session.
    pub terms: PaymentTerms,
}

/// A supported combination of a challenge's `method` and `intent`.
pub(crate) enum MppIntent {
    /// One EIP-3009 authorization.
    EvmCharge,
    /// One Tempo transaction that pays these recipients.
    TempoCharge(RecipientAmounts),
    /// Vouchers on a TIP-1034 channel.
    TempoSession,
}

impl<'a> MppRequest<'a> {
    /// Parses the request of `challenge`. Returns a refusal that names the cause if no payment for it can be metered.
    pub(crate) fn parse(challenge: JsonFields, assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        let parse_request = match (challenge.get_string("method")?, challenge.get_string("intent")?) {
            ("evm", "charge") => Self::parse_evm_charge,
            ("tempo", "charge") => Self::parse_tempo_charge,
            ("tempo", "session") => Self::parse_tempo_session,
            (method, "charge" | "session") => {
                return Err(refuse_unsupported(&format!("the MPP method {}", quote_untrusted(method))));
            }
            (_, intent) => return Err(refuse_unsupported(&format!("the MPP intent {}", quote_untrusted(intent)))),
        };
        // The request is base64url in a header, and plain JSON in an MCP message.
        let Some(encoded) = challenge.get("request")?.and_then(StrictJson::as_str) else {
            return parse_request(challenge.get_object("request")?, assets);
        };
        let decoded = decode_base64url(encoded.as_bytes())
            .ok_or_else(|| challenge.build_field_error("request", "is not base64url"))?;
        parse_request(JsonFields::from_json(&StrictJson::parse(&decoded)?, "request")?, assets)
    }

    /// Checks that the token and payee of `signed` are those of this request.
    pub(crate) fn verify_destination(&self, signed: &PaymentTerms) -> Result<(), Refusal> {
        let PaymentTerms { asset, pay_to, .. } = signed;
        if asset.network != self.terms.asset.network {
            return Err(refuse_request_mismatch(&asset.network, "methodDetails.chainId"));
        }
        if *asset != self.terms.asset {
            return Err(refuse_request_mismatch(&asset.address, "currency"));
        }
        if *pay_to != self.terms.pay_to {
            return Err(refuse_request_mismatch(pay_to, "recipient"));
        }
        Ok(())
    }

    /// Checks that the token, payee and amount of `signed` are those of this request.
    pub(crate) fn verify_terms(&self, signed: &PaymentTerms) -> Result<(), Refusal> {
        if signed.atomic_amount != self.terms.atomic_amount {
            return Err(refuse_request_mismatch(&signed.atomic_amount.to_string(), "amount"));
        }
        self.verify_destination(signed)
    }

    fn parse_evm_charge(request: JsonFields, assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        let details = request.get_object_or_empty("methodDetails")?;
        if !details.get_array("splits")?.is_empty() {
            return Err(refuse_unsupported("an MPP evm charge that is split between recipients"));
        }
        // A challenge that lists no credential type allows all of them.
        let credential_types: Vec<_> = details.get_array("credentialTypes")?.iter().map(StrictJson::as_str).collect();
        let is_pull = |name: &Option<&str>| name.is_some_and(|name| EVM_PULL_CREDENTIAL_TYPES.contains(&name));
        if credential_types.is_empty() || !credential_types.iter().all(is_pull) {
            return Err(refuse_unsupported("an MPP evm charge that the client may push on chain by itself"));
        }
        if !credential_types.contains(&Some("authorization")) {
            return Err(refuse_unsupported("an MPP evm charge that takes no authorization credential"));
        }

        let chain = KnownChain::from_evm_chain_id(details.get_integer("chainId")?, assets)?;
        let asset = chain.find_token(request.get_string("currency")?)?;
        if asset.eip712_name.is_none() {
            return Err(refuse_unsupported(&format!(
                "an MPP evm charge in {}, whose EIP-712 domain is unknown",
                asset.symbol
            )));
        }
        Ok(Self { intent: MppIntent::EvmCharge, chain, terms: parse_terms(request, asset)? })
    }

    fn parse_tempo_charge(request: JsonFields, assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        let details = request.get_object_or_empty("methodDetails")?;
        let modes = details.get_array("supportedModes")?;
        if !modes.is_empty() && !modes.iter().any(|mode| matches!(mode.as_str(), Some("pull" | "push"))) {
            return Err(refuse_unsupported("an MPP tempo charge that supports neither pull nor push mode"));
        }

        let splits = details.get_array("splits")?;
        if splits.len() > MAX_SPLIT_COUNT {
            return Err(details.build_field_error("splits", format_args!("has more than {MAX_SPLIT_COUNT} entries")));
        }

        let mut distribution = RecipientAmounts::default();
        for split in splits {
            let split = JsonFields::from_json(split, "split")?;
            distribution.add_transfer(split.get_address("recipient")?, split.get_u256("amount")?)?;
        }
        let remainder = request.get_u256("amount")?.checked_sub(distribution.total());
        let remainder =
            remainder.ok_or_else(|| request.build_field_error("amount", "is less than the sum of its splits"))?;
        distribution.add_transfer(request.get_address("recipient")?, remainder)?;

        let chain = parse_tempo_chain(details, assets)?;
        let terms = distribution.to_terms(chain.find_token(request.get_string("currency")?)?);
        Ok(Self { intent: MppIntent::TempoCharge(distribution), chain, terms })
    }

    fn parse_tempo_session(request: JsonFields, assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        let details = request.get_object_or_empty("methodDetails")?;
        if details.get_optional_string("sessionProtocol")? != Some("v2") {
            return Err(refuse_unsupported("an MPP session whose sessionProtocol is not v2"));
        }
        for key in ["escrowContract", "escrow"] {
            if details.get_optional_string(key)?.is_some() && details.get_address(key)? != ESCROW_ADDRESS {
                return Err(refuse_unsupported(&format!(
                    "an MPP session on the unknown escrow {}",
                    details.get_address(key)?
                )));
            }
        }

        let chain = parse_tempo_chain(details, assets)?;
        let terms = parse_terms(request, chain.find_token(request.get_string("currency")?)?)?;
        Ok(Self { intent: MppIntent::TempoSession, chain, terms })
    }
}

/// Returns the refusal of a credential in which `signed_value` differs from the `key` of the challenge's request.
pub(crate) fn refuse_request_mismatch(signed_value: &str, key: &str) -> Refusal {
    refuse_ambiguous(format_args!("{signed_value} was signed, but request.{key} says otherwise"))
}

fn parse_tempo_chain<'a>(details: JsonFields, assets: &'a AssetRegistry) -> Result<KnownChain<'a>, Refusal> {
    tempo::get_chain(details.get_optional_integer("chainId")?.unwrap_or(tempo::MAINNET_CHAIN_ID), assets)
}

fn parse_terms(request: JsonFields, asset: Arc<Asset>) -> Result<PaymentTerms, Refusal> {
    Ok(PaymentTerms::new(asset, request.get_address("recipient")?.to_string(), request.get_u256("amount")?))
}
