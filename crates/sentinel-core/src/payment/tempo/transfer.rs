//! Prices the TIP-20 transfers of a Tempo transaction.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use alloy_primitives::{Address, U256};
use alloy_sol_types::sol;

use super::{
    TempoOperation,
    envelope::{ContractCall, TempoTransaction},
};
use crate::{
    asset::Asset,
    payment::{
        PaymentTerms,
        json::{refuse_malformed, refuse_unsupported},
        signed::SignedPayment,
        split::format_payee,
        token_call::{decode_call_arguments, transferCall},
    },
    refusal::Refusal,
};

sol! {
    function transferWithMemo(address to, uint256 amount, bytes32 memo);
}

/// The amount that each recipient of a payment receives, in atomic units.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct RecipientAmounts {
    amounts: BTreeMap<Address, U256>,
    total: U256,
    transfer_count: usize,
}

impl RecipientAmounts {
    /// Adds a transfer of `amount` to `recipient`.
    pub(crate) fn add_transfer(&mut self, recipient: Address, amount: U256) -> Result<(), Refusal> {
        self.total = self.total.checked_add(amount).ok_or_else(|| refuse_malformed("its total exceeds 256 bits"))?;
        *self.amounts.entry(recipient).or_default() += amount;
        self.transfer_count += 1;
        Ok(())
    }

    /// Returns the sum of all transfers.
    pub(crate) fn total(&self) -> U256 {
        self.total
    }

    /// Returns the number of transfers that were added.
    pub(crate) fn transfer_count(&self) -> usize {
        self.transfer_count
    }

    /// Returns the terms of a payment of the total in `asset`.
    pub(crate) fn to_terms(&self, asset: Arc<Asset>) -> PaymentTerms {
        // The calls of a transaction may be in any order, so the largest recipient counts as the first.
        let mut recipients: Vec<_> = self.amounts.iter().map(|(address, amount)| (address, *amount)).collect();
        recipients.sort_by_key(|(_, amount)| Reverse(*amount));
        let pay_to = format_payee(&recipients, self.total);
        PaymentTerms { asset, pay_to, atomic_amount: self.total, split_count: self.transfer_count.saturating_sub(1) }
    }
}

/// Prices a transaction whose calls are all transfers of one token, and returns what each recipient receives.
pub(crate) fn price_transfers(transaction: &TempoTransaction) -> Result<(SignedPayment, RecipientAmounts), Refusal> {
    let refuse_unsupported_call = || {
        refuse_unsupported("a Tempo transaction that is not a single token transfer or a split of one, such as a swap")
    };
    let token = transaction.calls.first().ok_or_else(refuse_unsupported_call)?.target;
    let mut distribution = RecipientAmounts::default();
    for call in &transaction.calls {
        match decode_transfer(call) {
            Some((recipient, amount)) if call.target == token => distribution.add_transfer(recipient, amount)?,
            _ => return Err(refuse_unsupported_call()),
        }
    }
    let terms = distribution.to_terms(transaction.chain.find_token(&token.to_string())?);
    let operation = if transaction.calls.len() == 1 { TempoOperation::Transfer } else { TempoOperation::SplitTransfer };
    Ok((transaction.to_signed_payment(operation, terms, transaction.hash), distribution))
}

/// Returns the recipient and the amount of a `transfer` or `transferWithMemo` call.
fn decode_transfer(call: &ContractCall) -> Option<(Address, U256)> {
    let without_memo = decode_call_arguments(&call.input).map(|transferCall { to, amount }| (to, amount));
    without_memo
        .or_else(|| decode_call_arguments(&call.input).map(|transferWithMemoCall { to, amount, .. }| (to, amount)))
}
