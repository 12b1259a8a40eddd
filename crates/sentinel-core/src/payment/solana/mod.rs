//! Decodes Solana transactions that make one payment, optionally with a compute budget and memos.
//!
//! A transaction does not name its cluster, but its mint determines it: no registered mint exists on both mainnet and a
//! test cluster.

mod transaction;
mod transfer;

use alloy_primitives::U256;
use solana_address::Address;

pub(crate) use self::{
    transaction::{SolanaInstruction, SolanaTransaction, get_transaction_id},
    transfer::SplTransfer,
};
use super::{json::JsonFields, split};
use crate::refusal::Refusal;

/// The original token program and Token-2022.
pub(crate) const TOKEN_PROGRAMS: [Address; 2] = [
    Address::from_str_const("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA"),
    Address::from_str_const("TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb"),
];
pub(super) const ASSOCIATED_TOKEN_PROGRAM: Address =
    Address::from_str_const("ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL");
pub(super) const SYSTEM_PROGRAM: Address = Address::from_str_const("11111111111111111111111111111111");
pub(super) const COMPUTE_BUDGET_PROGRAM: Address =
    Address::from_str_const("ComputeBudget111111111111111111111111111111");
pub(super) const MEMO_PROGRAM: Address = Address::from_str_const("MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr");

// The first byte of an instruction's data, which selects the instruction within its program.
pub(super) const SET_COMPUTE_UNIT_LIMIT: u8 = 2;
pub(super) const SET_COMPUTE_UNIT_PRICE: u8 = 3;
const CREATE: u8 = 0;
pub(super) const CREATE_IDEMPOTENT: u8 = 1;
const TRANSFER: u8 = 3;
pub(super) const TRANSFER_CHECKED: u8 = 12;

/// The network's size limit for a legacy or version 0 transaction.
pub(crate) const MAX_TRANSACTION_BYTES: usize = 1232;
/// The maximum number of recipients that the `exact` scheme allows in addition to `payTo`.
pub(crate) const MAX_SPLITS: usize = 8;

/// One recipient's part of a payment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SolanaRecipient {
    /// The owner's address in an offer, and the token account in a transaction.
    pub address: Address,
    /// The amount in atomic units.
    pub amount: u64,
}

/// Returns the payee of a payment to `recipients`, as [`split::format_payee`] defines it.
pub(crate) fn format_payee(recipients: &[SolanaRecipient]) -> String {
    let shares: Vec<_> = recipients.iter().map(|recipient| (recipient.address, U256::from(recipient.amount))).collect();
    split::format_payee(&shares, shares.iter().map(|(_, amount)| amount).sum())
}

/// Returns the Solana address under `key`.
pub(crate) fn parse_address(fields: JsonFields, key: &str) -> Result<Address, Refusal> {
    fields.get_string(key)?.parse().map_err(|_| fields.build_field_error(key, "is not a Solana address"))
}

/// Returns the Solana address under `key`, if there is one.
pub(crate) fn parse_optional_address(fields: JsonFields, key: &str) -> Result<Option<Address>, Refusal> {
    fields.get_optional_string(key)?.map(|_| parse_address(fields, key)).transpose()
}

/// Returns the associated token account of `owner` for `mint` under the token `program`.
pub(crate) fn derive_token_account(owner: &Address, program: &Address, mint: &Address) -> Option<Address> {
    derive_program_address(&[owner.as_ref(), program.as_ref(), mint.as_ref()], &ASSOCIATED_TOKEN_PROGRAM)
}

pub(crate) fn derive_program_address(seeds: &[&[u8]], program: &Address) -> Option<Address> {
    Address::try_find_program_address(seeds, program).map(|(address, _)| address)
}
