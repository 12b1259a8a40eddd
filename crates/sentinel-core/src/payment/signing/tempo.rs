//! Builds the Tempo transaction of an MPP charge in pull mode, which the seller broadcasts.

use alloy_primitives::{Address, B256, Bytes, U256, keccak256};
use alloy_rlp::{EMPTY_LIST_CODE, EMPTY_STRING_CODE, encode};
use alloy_sol_types::SolCall;

use super::{SigningContext, SigningError, evm::EvmTransfer};
use crate::{
    payment::{
        json::JsonFields,
        tempo::{
            envelope::{MAX_FEE_ATTO_USD, SPONSOR_REQUEST_TYPE, TRANSACTION_TYPE, encode_for_signing, encode_list},
            transfer::transferWithMemoCall,
        },
        token_call::transferCall,
    },
    refusal::Refusal,
};

/// The validity period of a transaction. A sponsor (a third party that pays the network fee) requires at least 15
/// seconds, and an expiring nonce allows at most 30.
pub(crate) const VALIDITY_SECONDS: u64 = 25;
/// Selects an expiring nonce, so that transactions need no sequence number and can be concurrent.
const EXPIRING_NONCE_KEY: U256 = U256::MAX;
/// The cap on Tempo's base fee (TIP-1067), in 10^-18 USD per unit of gas.
const MAX_BASE_FEE: u128 = 12_000_000_000;
/// The gas limit of one transfer, which covers creating both the sender's account and the recipient's balance. Unused
/// gas is refunded.
const BASE_GAS: u128 = 800_000;
/// The additional gas limit for each split.
const SPLIT_GAS: u128 = 300_000;
/// The highest gas limit that a sponsor using the mppx SDK accepts by default.
const MAX_SPONSORED_GAS: u128 = 2_000_000;
/// The format version of MPP's attribution memo.
const ATTRIBUTION_VERSION: u8 = 1;

/// The calls that pay a Tempo charge.
pub(crate) struct TempoCharge {
    /// Whether the seller pays the network fee.
    pub(crate) is_sponsored: bool,
    /// The input of each call to the token: the transfer to the recipient, then one for each split.
    call_inputs: Vec<Bytes>,
}

impl TempoCharge {
    /// Parses the splits and memos of `request`, whose total is `transfer`. Unless the seller sets a memo, it is
    /// derived from `challenge_id` and `realm`.
    pub(crate) fn parse(
        request: JsonFields,
        transfer: &EvmTransfer,
        challenge_id: &str,
        realm: &str,
        is_sponsored: bool,
    ) -> Result<Self, SigningError> {
        let details = request.get_object_or_empty("methodDetails")?;
        let modes = details.get_array("supportedModes")?;
        if !modes.is_empty() && !modes.iter().any(|mode| mode.as_str() == Some("pull")) {
            return Err(SigningError::Unsupported("a Tempo charge in push mode"));
        }
        if transfer.amount.is_zero() {
            return Err(SigningError::Unsupported("the identity proof that a Tempo charge of zero requires"));
        }

        let mut remainder = transfer.amount;
        let mut call_inputs = Vec::new();
        for split in details.get_array("splits")? {
            let split = JsonFields::from_json(split, "split")?;
            let amount = split.get_u256("amount")?;
            remainder = remainder.saturating_sub(amount);
            call_inputs.push(encode_transfer(split.get_address("recipient")?, amount, parse_memo(split)?));
        }
        let memo = parse_memo(details)?.unwrap_or_else(|| build_attribution_memo(challenge_id, realm));
        call_inputs.insert(0, encode_transfer(transfer.payee, remainder, Some(memo)));
        Ok(Self { is_sponsored, call_inputs })
    }

    /// Returns the signed transaction, which is valid before `deadline` in Unix seconds.
    pub(crate) fn sign_transaction(&self, transfer: &EvmTransfer, deadline: u64, context: &SigningContext) -> Vec<u8> {
        let max_fee_per_gas = context.chain_state.gas_price.unwrap_or(0).max(MAX_BASE_FEE);
        // The wallet's own fee stays within the bound that needs no approval.
        let max_gas = if self.is_sponsored { MAX_SPONSORED_GAS } else { MAX_FEE_ATTO_USD / max_fee_per_gas };
        let gas = max_gas.min(BASE_GAS + SPLIT_GAS * (self.call_inputs.len() as u128 - 1));
        // A random time in the past keeps two purchases with the same memo and deadline distinct.
        let valid_after = U256::from_be_bytes(context.derive_random("nonce").0) % U256::from(deadline / 2 + 1);

        let encode_call = |input| encode_list(&[], &[encode(transfer.token), encode(0u8), encode(input)]);
        let mut fields = vec![
            encode(transfer.chain_id),
            encode(0u8), // max_priority_fee_per_gas
            encode(max_fee_per_gas),
            encode(gas),
            encode_list(&[], &self.call_inputs.iter().map(encode_call).collect::<Vec<_>>()),
            vec![EMPTY_LIST_CODE], // access_list
            encode(EXPIRING_NONCE_KEY),
            encode(0u8), // nonce
            encode(deadline),
            encode(valid_after),
            vec![EMPTY_STRING_CODE], // fee_token: the chain defaults to the token that is transferred
            if self.is_sponsored { encode(transfer.key.address()) } else { vec![EMPTY_STRING_CODE] },
            vec![EMPTY_LIST_CODE], // authorization_list
        ];

        let digest = keccak256(encode_for_signing(fields.iter().map(Vec::as_slice).collect(), self.is_sponsored));
        fields.push(encode(transfer.key.sign_digest(digest).as_slice()));
        let transaction_type = if self.is_sponsored { SPONSOR_REQUEST_TYPE } else { TRANSACTION_TYPE };
        encode_list(&[transaction_type], &fields)
    }
}

/// Returns the 32-byte `memo` in `fields`, if there is one.
fn parse_memo(fields: JsonFields) -> Result<Option<B256>, Refusal> {
    fields.get_optional_string("memo")?.map(|_| fields.get_b256("memo")).transpose()
}

/// Returns MPP's attribution memo: a tag, a version, and hashes of the realm, the client (none) and the challenge id.
fn build_attribution_memo(challenge_id: &str, realm: &str) -> B256 {
    let parts: [&[u8]; 5] = [
        &keccak256("mpp")[..4],
        &[ATTRIBUTION_VERSION],
        &keccak256(realm)[..10],
        &[0; 10],
        &keccak256(challenge_id)[..7],
    ];
    B256::from_slice(&parts.concat())
}

/// Returns the input of a `transferWithMemo` call, or of a `transfer` call if there is no `memo`.
fn encode_transfer(to: Address, amount: U256, memo: Option<B256>) -> Bytes {
    match memo {
        Some(memo) => transferWithMemoCall { to, amount, memo }.abi_encode().into(),
        None => transferCall { to, amount }.abi_encode().into(),
    }
}
