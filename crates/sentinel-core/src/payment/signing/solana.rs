//! Builds the transaction of an x402 `exact` payment on Solana, which the seller's fee payer signs afterwards.

use std::sync::Arc;

use alloy_primitives::hex;
use serde_json::Value;
use solana_address::Address;
use solana_message::{v0, v1};
use solana_transaction::{
    AccountMeta, Hash, Instruction, Signature, VersionedMessage, versioned::VersionedTransaction,
};

use super::{NodeQuery, SigningContext, SigningError, SolanaSigner, WalletKeys};
use crate::{
    asset::{Asset, is_token_2022},
    payment::solana::{
        ASSOCIATED_TOKEN_PROGRAM, COMPUTE_BUDGET_PROGRAM, CREATE_IDEMPOTENT, MAX_TRANSACTION_BYTES, MEMO_PROGRAM,
        SET_COMPUTE_UNIT_LIMIT, SET_COMPUTE_UNIT_PRICE, SYSTEM_PROGRAM, SolanaRecipient, TOKEN_PROGRAMS,
        TRANSFER_CHECKED, derive_token_account,
    },
};

/// The scheme's limit on `extra.memo`.
const MAX_MEMO_BYTES: usize = 256;
/// The number of random bytes in the memo of a payment whose seller sets none.
const RANDOM_MEMO_BYTES: usize = 16;

// The compute budget of the official client, which the limits of facilitators are based on.
const BASE_COMPUTE_UNITS: u32 = 20_000;
const SPLIT_COMPUTE_UNITS: u32 = 15_000;
const ACCOUNT_CREATION_COMPUTE_UNITS: u32 = 40_000;
const MAX_COMPUTE_UNITS: u32 = 400_000;
const UNIT_PRICE_MICROLAMPORTS: u64 = 1;
const PRIORITY_FEE_LAMPORTS: u64 = 1;
const LOADED_ACCOUNTS_BYTES: u32 = 4 << 20;
/// The memo program consumes compute units per byte, and the base budget covers only a short memo.
const MEMO_BYTE_COMPUTE_UNITS: u32 = 400;

/// A transfer of an SPL token from the wallet to one or more recipients.
pub(crate) struct SolanaTransfer<'a> {
    key: &'a SolanaSigner,
    asset: Arc<Asset>,
    mint: Address,
    token_program: Address,
    source_account: Address,
    fee_payer: Address,
    transaction_version: u8,
    destinations: Vec<TransferDestination>,
    seller_memo: Option<String>,
    offered_blockhash: Option<Hash>,
}

struct TransferDestination {
    recipient: SolanaRecipient,
    token_account: Address,
    /// Whether the transaction must create `token_account` before it transfers to it.
    requires_creation: bool,
}

impl<'a> SolanaTransfer<'a> {
    /// Returns the transfer for an offer. `extra` is the offer's raw `extra`, and the other arguments are its validated
    /// terms.
    pub(crate) fn new(
        keys: &'a WalletKeys,
        asset: &Arc<Asset>,
        fee_payer: Option<Address>,
        transaction_version: u8,
        recipients: &[SolanaRecipient],
        extra: &Value,
    ) -> Result<Self, SigningError> {
        let key = keys.solana.as_ref().ok_or(SigningError::MissingKey("Solana"))?;
        // As fee payer, the wallet would spend SOL on fees and rent, which no budget counts.
        let fee_payer = fee_payer
            .filter(|fee_payer| *fee_payer != key.address())
            .ok_or(SigningError::Unsupported("a Solana offer whose extra.feePayer is missing or is the wallet"))?;
        let seller_memo = extra["memo"].as_str().filter(|memo| !memo.is_empty());
        if seller_memo.is_some_and(|memo| memo.len() > MAX_MEMO_BYTES) {
            return Err(SigningError::Unsupported("a Solana offer whose extra.memo exceeds 256 bytes"));
        }

        let build_error = || SigningError::Unsupported("a Solana transfer without an associated token account");
        let mint: Address = asset.address.parse().map_err(|_| build_error())?;
        let [original_program, token_2022_program] = TOKEN_PROGRAMS;
        let token_program = if is_token_2022(asset) { token_2022_program } else { original_program };
        let derive_account =
            |owner: &Address| derive_token_account(owner, &token_program, &mint).ok_or_else(build_error);

        // `extra` describes payTo, and each entry of `extra.splits` describes the next recipient.
        let descriptions = [extra].into_iter().chain(extra["splits"].as_array().into_iter().flatten());
        let destinations = recipients.iter().zip(descriptions).map(|(recipient, description)| {
            Ok(TransferDestination {
                recipient: *recipient,
                token_account: derive_account(&recipient.address)?,
                requires_creation: description["ataCreationRequired"] == true,
            })
        });
        Ok(Self {
            key,
            asset: asset.clone(),
            mint,
            token_program,
            source_account: derive_account(&key.address())?,
            fee_payer,
            transaction_version,
            destinations: destinations.collect::<Result<_, SigningError>>()?,
            seller_memo: seller_memo.map(String::from),
            offered_blockhash: parse_blockhash(&extra["recentBlockhash"]),
        })
    }

    /// Returns the node queries to run before signing this payment.
    pub(crate) fn list_queries(&self) -> Vec<NodeQuery> {
        let mut queries = vec![NodeQuery::for_solana_balance(self.source_account)];
        if self.offered_blockhash.is_none() {
            queries.push(NodeQuery::for_blockhash());
        }
        queries
    }

    /// Returns the serialized transaction, with the wallet's signature and an empty one for the fee payer.
    pub(crate) fn sign_transaction(&self, context: &SigningContext) -> Result<Vec<u8>, SigningError> {
        let blockhash = self.offered_blockhash.as_ref().or(context.chain_state.blockhash.as_ref());
        let blockhash = blockhash.ok_or_else(|| SigningError::MissingBlockhash(self.asset.network.clone()))?;
        let build_size_error = || SigningError::Unsupported("a Solana transaction above the size limit of its version");
        let message =
            self.compile_message(Hash::new_from_array(blockhash.to_bytes()), context).ok_or_else(build_size_error)?;

        // The fee payer is the first signer, and the wallet is the only other one.
        let signatures = vec![Signature::default(), self.key.sign_message(&message.serialize()).into()];
        let bytes =
            wincode::serialize(&VersionedTransaction { signatures, message }).map_err(|_| build_size_error())?;
        let max_bytes = if self.transaction_version == 0 { MAX_TRANSACTION_BYTES } else { v1::MAX_TRANSACTION_SIZE };
        if bytes.len() > max_bytes {
            return Err(build_size_error());
        }
        Ok(bytes)
    }

    /// Compiles the transaction's message. Returns `None` if it exceeds the limits of its version.
    fn compile_message(&self, blockhash: Hash, context: &SigningContext) -> Option<VersionedMessage> {
        let random = context.derive_random("nonce");
        let memo = self.seller_memo.clone().unwrap_or_else(|| hex::encode(&random[..RANDOM_MEMO_BYTES]));
        let unit_limit =
            self.compute_unit_limit(u16::from_le_bytes([random[RANDOM_MEMO_BYTES], random[RANDOM_MEMO_BYTES + 1]]));

        let creations = self.destinations.iter().filter(|destination| destination.requires_creation);
        let instructions = creations
            .map(|destination| self.build_account_creation(destination))
            .chain(self.destinations.iter().map(|destination| self.build_transfer(destination)))
            .chain([Instruction { program_id: MEMO_PROGRAM, accounts: Vec::new(), data: memo.into_bytes() }]);

        if self.transaction_version == 0 {
            let budget = [
                build_budget_instruction(SET_COMPUTE_UNIT_LIMIT, &unit_limit.to_le_bytes()),
                build_budget_instruction(SET_COMPUTE_UNIT_PRICE, &UNIT_PRICE_MICROLAMPORTS.to_le_bytes()),
            ];
            let instructions: Vec<_> = budget.into_iter().chain(instructions).collect();
            return v0::Message::try_compile(&self.fee_payer, &instructions, &[], blockhash)
                .ok()
                .map(VersionedMessage::V0);
        }

        let config = v1::TransactionConfig::empty()
            .with_priority_fee(PRIORITY_FEE_LAMPORTS)
            .with_compute_unit_limit(unit_limit)
            .with_loaded_accounts_data_size_limit(LOADED_ACCOUNTS_BYTES);
        let instructions: Vec<_> = instructions.collect();
        v1::Message::try_compile_with_config(&self.fee_payer, &instructions, blockhash, config)
            .ok()
            .map(VersionedMessage::V1)
    }

    /// Returns the compute unit limit.
    ///
    /// If the seller's memo replaces the random one, `random` varies the limit instead. Two purchases with the same
    /// blockhash would otherwise be the same transaction.
    fn compute_unit_limit(&self, random: u16) -> u32 {
        let creation_count = self.destinations.iter().filter(|destination| destination.requires_creation).count();
        let units = BASE_COMPUTE_UNITS
            + SPLIT_COMPUTE_UNITS * self.destinations.len().saturating_sub(1) as u32
            + ACCOUNT_CREATION_COMPUTE_UNITS * creation_count as u32;
        match &self.seller_memo {
            Some(memo) => {
                let units = units + MEMO_BYTE_COMPUTE_UNITS * memo.len() as u32;
                let extra_units = u32::from(random >> 2);
                if units + extra_units <= MAX_COMPUTE_UNITS {
                    units + extra_units
                } else {
                    MAX_COMPUTE_UNITS - extra_units
                }
            }
            None => units.min(MAX_COMPUTE_UNITS),
        }
    }

    fn build_transfer(&self, destination: &TransferDestination) -> Instruction {
        let amount = destination.recipient.amount.to_le_bytes();
        Instruction {
            program_id: self.token_program,
            accounts: vec![
                AccountMeta::new(self.source_account, false),
                AccountMeta::new_readonly(self.mint, false),
                AccountMeta::new(destination.token_account, false),
                AccountMeta::new_readonly(self.key.address(), true),
            ],
            data: [&[TRANSFER_CHECKED], &amount[..], &[self.asset.decimals]].concat(),
        }
    }

    /// Returns the instruction that creates the token account of `destination`. The fee payer funds its rent.
    fn build_account_creation(&self, destination: &TransferDestination) -> Instruction {
        Instruction {
            program_id: ASSOCIATED_TOKEN_PROGRAM,
            accounts: vec![
                AccountMeta::new(self.fee_payer, true),
                AccountMeta::new(destination.token_account, false),
                AccountMeta::new_readonly(destination.recipient.address, false),
                AccountMeta::new_readonly(self.mint, false),
                AccountMeta::new_readonly(SYSTEM_PROGRAM, false),
                AccountMeta::new_readonly(self.token_program, false),
            ],
            data: vec![CREATE_IDEMPOTENT],
        }
    }
}

/// Returns the blockhash in `value`, if it is 32 bytes in base58.
pub(crate) fn parse_blockhash(value: &Value) -> Option<Hash> {
    let address: Address = value.as_str()?.parse().ok()?;
    Some(Hash::new_from_array(address.to_bytes()))
}

fn build_budget_instruction(discriminator: u8, value: &[u8]) -> Instruction {
    Instruction { program_id: COMPUTE_BUDGET_PROGRAM, accounts: Vec::new(), data: [&[discriminator], value].concat() }
}
