//! Decodes the Tempo blockchain's transaction type and identifies its sender.
//!
//! A sponsor is a second account that signs the transaction to pay its network fee.

use std::borrow::Borrow;

use alloy_primitives::{Address, B256, Bytes, keccak256};
use alloy_rlp::{Decodable, EMPTY_LIST_CODE, EMPTY_STRING_CODE, Header, PayloadView};

use super::{TempoOperation, get_chain};
use crate::{
    asset::AssetRegistry,
    payment::{
        PaymentTerms,
        chain::KnownChain,
        evm,
        json::{refuse_malformed, refuse_unsupported},
        signed::SignedPayment,
        unpriced::{UnpricedEffect, UnpricedEffects},
    },
    refusal::Refusal,
};

/// The type byte of Tempo's own transactions.
pub(crate) const TRANSACTION_TYPE: u8 = 0x76;
/// The type byte of the same fields when a client sends them to a sponsor that has not yet signed for the fee.
pub(crate) const SPONSOR_REQUEST_TYPE: u8 = 0x78;
/// The index of the fee token among the fields of a transaction.
const FEE_TOKEN_INDEX: usize = 10;
/// The index of the sponsor's signature, or of its placeholder.
const SPONSOR_INDEX: usize = 11;
/// Fees are paid in a stablecoin and priced in 10^-18 USD. A maximum fee above 0.01 USD requires approval.
pub(crate) const MAX_FEE_ATTO_USD: u128 = 10_000_000_000_000_000;

/// A signed Tempo transaction.
pub(crate) struct TempoTransaction<'a> {
    /// The network that the signed chain id names.
    pub chain: KnownChain<'a>,
    /// The calls, which execute atomically.
    pub calls: Vec<ContractCall>,
    /// The account that the calls spend from.
    pub sender: Address,
    /// The hash of the serialized transaction, which a node and a block explorer use.
    pub hash: B256,
    /// The hash of the signed fields and the sender. Unlike `hash`, a sponsor's signature does not change it.
    pub expiring_nonce_hash: B256,
    /// The hash that the sender signed.
    digest: B256,
    /// The deadline in Unix seconds, if the transaction has one.
    valid_before: Option<u64>,
    unpriced_effects: Option<UnpricedEffects>,
}

/// A call that transfers no native value.
pub(crate) struct ContractCall {
    /// The contract that is called.
    pub target: Address,
    /// The ABI-encoded selector and arguments.
    pub input: Bytes,
}

impl<'a> TempoTransaction<'a> {
    /// Decodes `bytes` as a transaction of type 0x76, or of type 0x78 for a sponsor.
    pub(crate) fn decode(bytes: &[u8], assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        let [TRANSACTION_TYPE | SPONSOR_REQUEST_TYPE, body @ ..] = bytes else {
            return Err(refuse_unsupported("a transaction that is not of Tempo's own type"));
        };
        let refuse_unknown_fields = || refuse_unsupported("a Tempo transaction that has unknown fields");
        let mut fields = decode_list(body)?;
        let signature = fields.pop().ok_or_else(refuse_unknown_fields)?;
        let &[chain_id, _, max_fee, gas, calls, _, _, _, valid_before, _, _, sponsor, delegations, ref rest @ ..] =
            &fields[..]
        else {
            return Err(refuse_unknown_fields());
        };
        let key_authorization = match rest {
            [] => None,
            [authorization] => Some(keccak256(authorization)),
            _ => return Err(refuse_unknown_fields()),
        };
        if delegations != [EMPTY_LIST_CODE] {
            return Err(refuse_unsupported("a Tempo transaction that delegates an account"));
        }
        let chain = get_chain(decode_value(chain_id)?, assets)?;

        let is_sponsored = sponsor != [EMPTY_STRING_CODE];
        let preimage = encode_for_signing(fields, is_sponsored);
        let digest = keccak256(&preimage);
        let signature: Bytes = decode_value(signature)?;
        let sender =
            extract_sender(digest, &signature).ok_or_else(|| chain.build_signature_mismatch("a known payer"))?;

        // A sponsor's signature is a list. If it is already present, the sponsor may be the sender's own second key.
        let awaits_sponsor = is_sponsored && decode_list(sponsor).is_err();
        let max_total_fee = decode_value::<u128>(max_fee)?.saturating_mul(decode_value::<u64>(gas)?.into());
        let mut unpriced_effects = Vec::new();
        if !awaits_sponsor && max_total_fee > MAX_FEE_ATTO_USD {
            unpriced_effects.push(UnpricedEffect::HighTempoFee);
        }
        if let Some(authorization_hash) = key_authorization {
            unpriced_effects.push(UnpricedEffect::AccessKeyAuthorization { authorization_hash });
        }

        Ok(Self {
            chain,
            calls: decode_list(calls)?.into_iter().map(ContractCall::decode).collect::<Result<_, _>>()?,
            sender,
            hash: keccak256(bytes),
            expiring_nonce_hash: keccak256([&preimage, sender.as_slice()].concat()),
            digest,
            valid_before: Some(decode_value(valid_before)?).filter(|deadline| *deadline != 0),
            unpriced_effects: UnpricedEffects::new(unpriced_effects),
        })
    }

    /// Returns this transaction as a payment of `terms`.
    ///
    /// The chain, token and amount are fields of the transaction, so they are known for every type of signature. If a
    /// passkey's or an access key's signature is invalid, the transaction transfers nothing.
    pub(crate) fn to_signed_payment(
        &self,
        operation: TempoOperation,
        terms: PaymentTerms,
        nonce: B256,
    ) -> SignedPayment {
        let fingerprint = keccak256([self.digest.as_slice(), self.sender.as_slice()].concat());
        let signed =
            SignedPayment::new(operation.as_str(), terms, self.sender.to_string(), nonce.to_string(), fingerprint);
        SignedPayment { valid_before: self.valid_before, unpriced_effects: self.unpriced_effects.clone(), ..signed }
    }
}

impl ContractCall {
    fn decode(item: &[u8]) -> Result<Self, Refusal> {
        match decode_list(item)?[..] {
            [target, [EMPTY_STRING_CODE], input] => {
                Ok(Self { target: decode_value(target)?, input: decode_value(input)? })
            }
            _ => Err(refuse_unsupported("a Tempo call that transfers native value or has unknown fields")),
        }
    }
}

/// Returns the bytes that the sender signs. A sponsored sender signs neither the sponsor's field nor the fee token.
pub(crate) fn encode_for_signing(mut fields: Vec<&[u8]>, is_sponsored: bool) -> Vec<u8> {
    if is_sponsored {
        fields[FEE_TOKEN_INDEX] = &[EMPTY_STRING_CODE];
        fields[SPONSOR_INDEX] = &[0];
    }
    encode_list(&[TRANSACTION_TYPE], &fields)
}

/// Returns `prefix` followed by the RLP list of `items`, each of which is already encoded.
pub(crate) fn encode_list(prefix: &[u8], items: &[impl Borrow<[u8]>]) -> Vec<u8> {
    let payload = items.concat();
    let mut bytes = prefix.to_vec();
    Header { list: true, payload_length: payload.len() }.encode(&mut bytes);
    bytes.extend(payload);
    bytes
}

/// Returns the account that `signature` spends from. A secp256k1 signature is recovered; the other types state it.
fn extract_sender(digest: B256, signature: &[u8]) -> Option<Address> {
    const P256: u8 = 1;
    const WEBAUTHN: u8 = 2;
    const KEYCHAIN_V1: u8 = 3;
    const KEYCHAIN_V2: u8 = 4;
    const CONFIGURABLE_ACCOUNT: u8 = 5;

    if signature.len() == evm::EOA_SIGNATURE_BYTES {
        return evm::recover_signer(digest, signature);
    }
    match signature {
        // Both end with the public key, which in a P-256 signature is followed by a pre-hash flag.
        [P256, data @ .., _] | [WEBAUTHN, data @ ..] => Some(Address::from_raw_public_key(data.last_chunk::<64>()?)),
        [KEYCHAIN_V1 | KEYCHAIN_V2, data @ ..] => data.first_chunk().map(Address::from),
        [CONFIGURABLE_ACCOUNT, data @ ..] => decode_value(decode_list(data).ok()?.first()?).ok(),
        _ => None,
    }
}

/// Returns the members of an RLP list, each still encoded.
fn decode_list(mut list: &[u8]) -> Result<Vec<&[u8]>, Refusal> {
    match Header::decode_raw(&mut list) {
        Ok(PayloadView::List(items)) if list.is_empty() => Ok(items),
        _ => Err(refuse_malformed("a list in its transaction is not RLP")),
    }
}

fn decode_value<T: Decodable>(item: &[u8]) -> Result<T, Refusal> {
    alloy_rlp::decode_exact(item)
        .map_err(|error| refuse_malformed(format_args!("a field of its transaction is invalid ({error})")))
}
