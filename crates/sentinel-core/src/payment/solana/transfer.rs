//! Parses and prices the SPL token transfers of a Solana transaction.

use std::sync::Arc;

use alloy_primitives::U256;
use solana_address::Address;

use super::{
    MAX_SPLITS, SolanaRecipient, TOKEN_PROGRAMS, TRANSFER, TRANSFER_CHECKED, derive_token_account, format_payee,
    transaction::{PaymentInstructions, SolanaInstruction, SolanaTransaction, refuse_second_instruction},
};
use crate::{
    asset::Asset,
    payment::{
        PaymentTerms, chain::KnownChain, json::refuse_unsupported, signed::SignedPayment, unpriced::UnpricedEffect,
    },
    refusal::{Refusal, RefusalCode},
};

/// A transfer of a known SPL token with a single authority, which may be split between recipients.
pub(crate) struct SplTransfer {
    /// The token program.
    pub program: Address,
    pub mint: Address,
    pub asset: Arc<Asset>,
    /// The token account that the first instruction pays.
    pub destination: Address,
    /// The amount that `destination` receives, in atomic units.
    pub amount: u64,
    /// The recipients of the other instructions.
    pub splits: Vec<SolanaRecipient>,
    /// Whether every instruction is a `TransferChecked`, which states its mint.
    pub is_checked: bool,
    /// The account whose signature authorizes the transfer.
    authority: Address,
}

impl SplTransfer {
    /// Parses `instructions`, which must all transfer the same one of `known_assets`, each to a different account. They
    /// may also create those accounts.
    pub(crate) fn from_instructions<'a>(
        instructions: &PaymentInstructions,
        known_assets: impl Iterator<Item = &'a Arc<Asset>>,
    ) -> Result<Self, Refusal> {
        if let Some(instruction) =
            instructions.rest.iter().find(|instruction| instruction.program != instructions.first.program)
        {
            return Err(refuse_second_instruction(instruction.program));
        }
        if instructions.rest.len() > MAX_SPLITS {
            return Err(refuse_unsupported(&format!("a Solana transaction with more than {MAX_SPLITS} splits")));
        }

        let mut transfer = Self::parse_instruction(&instructions.first, known_assets)?;
        for instruction in &instructions.rest {
            let split = Self::parse_instruction(instruction, std::iter::once(&transfer.asset))
                .map_err(|_| refuse_second_instruction(instruction.program))?;
            if split.authority != transfer.authority || transfer.has_destination(split.destination) {
                return Err(refuse_second_instruction(instruction.program));
            }
            transfer.is_checked &= split.is_checked;
            transfer.splits.push(SolanaRecipient { address: split.destination, amount: split.amount });
        }

        if !instructions.account_creations.iter().all(|creation| transfer.has_destination(creation.account)) {
            return Err(refuse_unsupported("a Solana transaction that creates a token account which it does not pay"));
        }
        Ok(transfer)
    }

    fn has_destination(&self, account: Address) -> bool {
        self.destination == account || self.splits.iter().any(|split| split.address == account)
    }

    /// Parses a `Transfer` or `TransferChecked` of one of `known_assets`.
    fn parse_instruction<'a>(
        instruction: &SolanaInstruction,
        known_assets: impl Iterator<Item = &'a Arc<Asset>>,
    ) -> Result<Self, Refusal> {
        let program = instruction.program;
        let TransferArguments { amount, mint_and_decimals, source, destination, authority } =
            TransferArguments::decode(instruction).ok_or_else(|| instruction.refuse_unknown_instruction())?;

        let (asset, mint) = known_assets
            .filter_map(|asset| Some((asset, asset.address.parse::<Address>().ok()?)))
            .find(|(asset, mint)| match mint_and_decimals {
                Some(stated) => stated == (*mint, asset.decimals),
                // The address of an associated token account proves its mint.
                None => derive_token_account(&authority, &program, mint) == Some(source),
            })
            .ok_or_else(|| {
                RefusalCode::UnknownAsset
                    .with_message(format!("Sentinel does not know the value of the token in account {source}."))
            })?;
        let is_checked = mint_and_decimals.is_some();
        Ok(Self { program, mint, asset: asset.clone(), destination, amount, splits: Vec::new(), is_checked, authority })
    }

    /// Verifies the authority's signature, and prices the transfer as the sum of its parts. `pay_to` is the first
    /// recipient.
    pub(crate) fn verify_payment(
        &self,
        transaction: &SolanaTransaction,
        pay_to: Address,
        chain: KnownChain,
    ) -> Result<SignedPayment, Refusal> {
        let recipients = [&[SolanaRecipient { address: pay_to, amount: self.amount }], &self.splits[..]].concat();
        let terms = PaymentTerms {
            asset: self.asset.clone(),
            pay_to: format_payee(&recipients),
            atomic_amount: recipients.iter().map(|recipient| U256::from(recipient.amount)).sum(),
            split_count: self.splits.len(),
        };
        let method = if self.is_checked { "spl-transfer-checked" } else { "spl-transfer" };
        let mut signed = transaction.verify_payment(method, terms, self.authority, chain)?;

        signed.details.push(("destination_token_account", self.destination.to_string().into()));
        if !self.splits.is_empty() {
            let describe_split = |split: &SolanaRecipient| format!("{} to {}", split.amount, split.address);
            signed.details.push(("splits_atomic", self.splits.iter().map(describe_split).collect()));
        }

        let creations = transaction.instructions.account_creations.iter();
        let account_count = creations.filter(|creation| transaction.has_signature_for(creation.rent_payer)).count();
        if account_count > 0 {
            signed.add_unpriced_effect(UnpricedEffect::TokenAccountRent { account_count });
        }
        Ok(signed)
    }
}

/// The arguments and accounts of a `Transfer` or `TransferChecked` instruction.
struct TransferArguments {
    amount: u64,
    /// The mint and its decimals, which only `TransferChecked` states.
    mint_and_decimals: Option<(Address, u8)>,
    source: Address,
    destination: Address,
    authority: Address,
}

impl TransferArguments {
    /// Returns `None` if `instruction` is not a transfer with a single authority.
    fn decode(instruction: &SolanaInstruction) -> Option<Self> {
        if !TOKEN_PROGRAMS.contains(&instruction.program) {
            return None;
        }
        let parse_amount = |bytes: &[u8]| bytes.try_into().ok().map(u64::from_le_bytes);
        match (&instruction.data[..], &instruction.accounts[..]) {
            ([TRANSFER_CHECKED, amount @ .., decimals], &[source, mint, destination, authority]) => {
                let mint_and_decimals = Some((mint, *decimals));
                Some(Self { amount: parse_amount(amount)?, mint_and_decimals, source, destination, authority })
            }
            ([TRANSFER, amount @ ..], &[source, destination, authority]) => {
                Some(Self { amount: parse_amount(amount)?, mint_and_decimals: None, source, destination, authority })
            }
            _ => None,
        }
    }
}
