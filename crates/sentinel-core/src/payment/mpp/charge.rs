//! Prices the credential of an MPP charge.

use alloy_primitives::{Address, U256, keccak256};
use alloy_sol_types::{Eip712Domain, SolStruct, sol};
use sentinel_util::text::quote_untrusted;

use super::request::{MppRequest, refuse_request_mismatch};
use crate::{
    asset::{AssetRegistry, parse_evm_address},
    payment::{
        PaymentTerms,
        authorization::{DomainHints, Eip3009Authorization, EvmSignature},
        challenge::Offer,
        json::{JsonFields, refuse_ambiguous, refuse_unsupported},
        signed::SignedPayment,
        tempo::{
            TempoOperation,
            envelope::TempoTransaction,
            transfer::{RecipientAmounts, price_transfers},
        },
    },
    refusal::Refusal,
};

sol! {
    struct Proof {
        address account;
        string challengeId;
        string realm;
    }
}

/// Prices the EIP-3009 authorization in `credential`. `recent_offers` holds the offers that the host made recently.
pub(crate) fn price_evm_charge(
    credential: JsonFields,
    request: &MppRequest,
    recent_offers: &[Offer],
) -> Result<SignedPayment, Refusal> {
    let payload = credential.get_object("payload")?;
    match payload.get_string("type")? {
        "authorization" => payload.reject_keys(["hash"])?,
        "hash" => return Err(refuse_unsupported("an MPP evm push payment, which was made on chain beforehand")),
        credential_type => return Err(refuse_credential_type(credential_type)),
    }
    let hints =
        DomainHints { chain: request.chain, token: Some(request.terms.asset.clone()), domain: None, recent_offers };
    let signed =
        Eip3009Authorization::parse(payload)?.verify_direct_transfer(&EvmSignature::parse(payload)?, &hints)?;
    request.verify_terms(&signed.terms)?;
    Ok(SignedPayment { method: "evm/authorization", ..signed })
}

/// Prices the transaction, hash or proof in `credential`. `expected` holds the amount that the challenge requests for
/// each recipient.
pub(crate) fn price_tempo_charge(
    credential: JsonFields,
    request: &MppRequest,
    expected: &RecipientAmounts,
    assets: &AssetRegistry,
) -> Result<SignedPayment, Refusal> {
    let payload = credential.get_object("payload")?;
    match payload.get_string("type")? {
        "transaction" => {
            payload.reject_keys(["hash"])?;
            let transaction = TempoTransaction::decode(&payload.get_hex_bytes("signature")?, assets)?;
            if transaction.calls.len() > 1 && expected.transfer_count() == 1 {
                return Err(refuse_unsupported("a Tempo charge without splits that is not a single token transfer"));
            }
            let (signed, actual) = price_transfers(&transaction)?;
            request.verify_terms(&signed.terms)?;
            if actual != *expected {
                return Err(refuse_request_mismatch("another distribution of the amount", "methodDetails.splits"));
            }
            Ok(signed)
        }
        "hash" => price_hash(credential, request),
        "proof" => price_proof(credential, request),
        credential_type => Err(refuse_credential_type(credential_type)),
    }
}

/// Prices a transaction hash at the terms of its challenge. It cannot be verified offline, so the result has
/// `is_signature_verified` unset.
fn price_hash(credential: JsonFields, request: &MppRequest) -> Result<SignedPayment, Refusal> {
    let payload = credential.get_object("payload")?;
    payload.reject_keys(["signature"])?;
    let hash = payload.get_b256("hash")?;
    let payer = parse_source(credential)?.map_or_else(|| "unknown".to_owned(), |payer| payer.to_string());
    let PaymentTerms { asset, pay_to, atomic_amount, .. } = &request.terms;
    let fingerprint = keccak256(format!("{hash}/{}/{}/{pay_to}/{atomic_amount}", asset.network, asset.address));

    let mut signed =
        SignedPayment::new(TempoOperation::Hash.as_str(), request.terms.clone(), payer, hash.to_string(), fingerprint);
    signed.is_signature_verified = false;
    signed.details.push(("transaction", hash.to_string().into()));
    Ok(signed)
}

/// Verifies the identity proof that a client sends for a charge of zero.
fn price_proof(credential: JsonFields, request: &MppRequest) -> Result<SignedPayment, Refusal> {
    let payload = credential.get_object("payload")?;
    payload.reject_keys(["hash"])?;
    if !request.terms.atomic_amount.is_zero() {
        return Err(refuse_ambiguous("a proof pays nothing, but request.amount is not zero"));
    }

    let account = parse_source(credential)?.ok_or_else(|| credential.build_field_error("source", "is missing"))?;
    let challenge = credential.get_object("challenge")?;
    let proof = Proof {
        account,
        challengeId: challenge.get_string("id")?.into(),
        realm: challenge.get_string("realm")?.into(),
    };

    let chain_id = U256::from(request.chain.get_evm_chain_id()?);
    let domain = Eip712Domain::new(Some("MPP".into()), Some("3".into()), Some(chain_id), None, None);
    let digest = proof.eip712_signing_hash(&domain);
    let signature = EvmSignature::parse(payload)?;
    if !signature.may_be_signed_by(account, digest) {
        return Err(request.chain.build_signature_mismatch(account));
    }
    Ok(signature.to_signed_payment(
        digest,
        TempoOperation::Proof.as_str(),
        request.terms.clone(),
        account,
        digest.to_string(),
    ))
}

/// Returns the address at the end of the `did:pkh` identifier in the credential's `source`, if there is one.
fn parse_source(credential: JsonFields) -> Result<Option<Address>, Refusal> {
    let Some(source) = credential.get_optional_string("source")? else { return Ok(None) };
    let address = source.rsplit_once(':').and_then(|(_, address)| parse_evm_address(address));
    address.map(Some).ok_or_else(|| credential.build_field_error("source", "does not end with an address"))
}

fn refuse_credential_type(credential_type: &str) -> Refusal {
    refuse_unsupported(&format!("an MPP credential of type {}", quote_untrusted(credential_type)))
}
