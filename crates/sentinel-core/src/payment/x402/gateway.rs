//! The `exact` scheme through Circle Gateway, which debits USDC that the payer has deposited in a Gateway Wallet.
//!
//! The message has the EIP-3009 type, but its domain is the Gateway Wallet's and names no token. The Gateway tracks
//! the nonce, so the token contract never reports it as used.

use super::{SigningDomain, X402Envelope, requirements::parse_optional_address};
use crate::{
    asset::{Asset, find_gateway_wallet},
    payment::{
        PaymentTerms,
        authorization::{Eip3009Authorization, EvmSignature},
        chain::KnownChain,
        json::{JsonFields, refuse_unsupported},
        signed::SignedPayment,
    },
    refusal::Refusal,
};

const DOMAIN_NAME: &str = "GatewayWalletBatched";
const DOMAIN_VERSION: &str = "1";

/// The payment's `method`. The ledger reconciles only `eip3009` and `permit2`, so it never queries a token for a
/// Gateway nonce.
const METHOD: &str = "gateway";

/// Circle's client signs with a validity of at least 7 days and 100 seconds, regardless of `maxTimeoutSeconds`.
pub(crate) const MIN_VALIDITY_SECONDS: u64 = 7 * 24 * 60 * 60 + 100;

/// Returns whether an offer's `extra` asks for a Gateway payment.
pub(crate) fn is_requested(extra: JsonFields) -> Result<bool, Refusal> {
    Ok(extra.get_optional_string("name")? == Some(DOMAIN_NAME))
}

/// Returns the signing domain in `extra`, which must belong to the known Gateway Wallet for `asset`.
pub(crate) fn parse_domain(
    extra: JsonFields,
    x402_version: u8,
    asset: &Asset,
    chain: KnownChain,
) -> Result<SigningDomain, Refusal> {
    if x402_version == 1 {
        return Err(refuse_unsupported("a Circle Gateway payment in x402 version 1"));
    }
    if extra.get_optional_string("version")? != Some(DOMAIN_VERSION) {
        return Err(refuse_unsupported(&format!(
            "a Circle Gateway payment whose extra.version is not {DOMAIN_VERSION}"
        )));
    }
    if extra.get_optional_string("assetTransferMethod")? == Some("permit2") {
        return Err(refuse_unsupported("a Circle Gateway payment with the transfer method permit2"));
    }

    let contract = parse_optional_address(extra, "verifyingContract")?
        .ok_or_else(|| extra.build_field_error("verifyingContract", "is missing"))?;
    if find_gateway_wallet(asset) != Some(contract) {
        return Err(refuse_unsupported(&format!(
            "a payment through {contract}, which is not a known Circle Gateway Wallet for {} on {}",
            asset.symbol, asset.network
        )));
    }
    Ok(SigningDomain {
        name: DOMAIN_NAME.into(),
        version: DOMAIN_VERSION.into(),
        chain_id: chain.get_evm_chain_id()?,
        verifying_contract: contract,
    })
}

/// Verifies that the payload's authorization was signed in `domain`, and prices it in the accepted token.
pub(crate) fn decode_payload(envelope: &X402Envelope, domain: &SigningDomain) -> Result<SignedPayment, Refusal> {
    let payload = envelope.get_checked_payload(&["authorization"])?;
    let Eip3009Authorization(message) = Eip3009Authorization::parse(payload.get_object("authorization")?)?;
    let signature = EvmSignature::parse(payload)?;
    let chain = envelope.hints.chain;
    let digest = message.compute_digest(domain.chain_id, domain.verifying_contract, &domain.name, &domain.version);
    if !signature.may_be_signed_by(message.from, digest) {
        return Err(chain.build_signature_mismatch(message.from));
    }

    let asset = chain.find_token(envelope.accepted.get_string("asset")?)?;
    let terms = PaymentTerms::new(asset, message.to.to_string(), message.value);
    Ok(SignedPayment {
        valid_before: Some(message.validBefore.saturating_to()),
        details: vec![("gateway_wallet", domain.verifying_contract.to_string().into())],
        ..signature.to_signed_payment(digest, METHOD, terms, message.from, message.nonce.to_string())
    })
}
