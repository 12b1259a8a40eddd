//! Decodes a Solana transaction, classifies its instructions and verifies its signatures.

use alloy_primitives::keccak256;
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use sentinel_util::hash::sha256_hex;
use solana_address::Address;
use solana_transaction::{VersionedMessage, versioned::VersionedTransaction};

use super::{
    ASSOCIATED_TOKEN_PROGRAM, COMPUTE_BUDGET_PROGRAM, CREATE, CREATE_IDEMPOTENT, MAX_TRANSACTION_BYTES, MEMO_PROGRAM,
    SET_COMPUTE_UNIT_LIMIT, SET_COMPUTE_UNIT_PRICE, SYSTEM_PROGRAM, TOKEN_PROGRAMS,
};
use crate::{
    payment::{
        PaymentTerms,
        chain::KnownChain,
        json::{refuse_malformed, refuse_unsupported},
        signed::SignedPayment,
        unpriced::UnpricedEffect,
    },
    refusal::Refusal,
};

/// The network's size limit for a version 1 transaction.
const MAX_V1_TRANSACTION_BYTES: usize = 4096;
const MICROLAMPORTS_PER_LAMPORT: u128 = 1_000_000;
/// The maximum number of compute units that a transaction can be charged for.
const MAX_COMPUTE_UNITS: u32 = 1_400_000;
/// The highest priority fee that needs no approval, 0.0001 SOL. Sentinel has no price for SOL.
const MAX_PRIORITY_MICROLAMPORTS: u128 = 100_000 * MICROLAMPORTS_PER_LAMPORT;

/// A decoded transaction whose accounts are all static.
pub(crate) struct SolanaTransaction {
    pub(crate) instructions: PaymentInstructions,
    /// The program of every instruction, in order.
    programs: Vec<Address>,
    priority_microlamports: u128,
    versioned_transaction: VersionedTransaction,
}

/// The instructions of a transaction, apart from its compute budget and memos.
pub(crate) struct PaymentInstructions {
    /// The first instruction that does not create a token account.
    pub(super) first: SolanaInstruction,
    /// The remaining instructions that do not create a token account.
    pub(super) rest: Vec<SolanaInstruction>,
    pub(super) account_creations: Vec<AccountCreation>,
}

/// An instruction that creates an associated token account.
pub(super) struct AccountCreation {
    pub(super) rent_payer: Address,
    pub(super) account: Address,
}

/// An instruction with its account indices resolved to addresses.
pub(crate) struct SolanaInstruction {
    pub program: Address,
    pub accounts: Vec<Address>,
    pub data: Vec<u8>,
}

impl SolanaTransaction {
    /// Decodes `bytes`. Fails if the transaction is malformed, uses a lookup table or has no payment instruction.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let transaction = decode_versioned_transaction(bytes)
            .ok_or_else(|| refuse_malformed("it holds no well-formed Solana transaction"))?;
        if transaction.message.address_table_lookups().is_some_and(|tables| !tables.is_empty()) {
            return Err(refuse_unsupported("a Solana transaction whose accounts are in a lookup table"));
        }

        let mut payment_instructions = Vec::new();
        let mut account_creations = Vec::new();
        let mut programs = Vec::new();
        let mut budget = ComputeBudget::default();
        for instruction in resolve_instructions(&transaction.message)? {
            programs.push(instruction.program);
            if instruction.program == MEMO_PROGRAM || budget.apply_instruction(&instruction) {
                continue;
            }
            match AccountCreation::parse(&instruction) {
                Some(creation) => account_creations.push(creation),
                None => payment_instructions.push(instruction),
            }
        }

        let mut payment_instructions = payment_instructions.into_iter();
        let first =
            payment_instructions.next().ok_or_else(|| refuse_unsupported("a Solana transaction that pays nobody"))?;
        let instructions = PaymentInstructions { first, rest: payment_instructions.collect(), account_creations };
        let priority_microlamports = budget.compute_priority_fee(&transaction.message);
        Ok(Self { instructions, programs, priority_microlamports, versioned_transaction: transaction })
    }

    pub(crate) fn fee_payer(&self) -> Address {
        *self.versioned_transaction.message.static_account_keys().first().expect("a sanitized message has a fee payer")
    }

    /// Returns whether the signature slot of `account` is filled. The slot of a seller's fee payer is empty.
    pub(crate) fn has_signature_for(&self, account: Address) -> bool {
        find_signature(&self.versioned_transaction, account)
            .is_some_and(|signature| signature.iter().any(|byte| *byte != 0))
    }

    /// Verifies that `payer` signed the transaction, and returns it as a payment of `terms`, which the caller derived
    /// from it.
    pub(crate) fn verify_payment(
        &self,
        method: &'static str,
        terms: PaymentTerms,
        payer: Address,
        chain: KnownChain,
    ) -> Result<SignedPayment, Refusal> {
        let message = self.versioned_transaction.message.serialize();
        if find_verified_signature(&self.versioned_transaction, payer).is_none() {
            return Err(chain.build_signature_mismatch(payer));
        }

        let nonce = sha256_hex(&message);
        let has_high_fee =
            self.has_signature_for(self.fee_payer()) && self.priority_microlamports > MAX_PRIORITY_MICROLAMPORTS;
        let lamports = self.priority_microlamports.div_ceil(MICROLAMPORTS_PER_LAMPORT);
        Ok(SignedPayment {
            unpriced_effects: has_high_fee.then(|| UnpricedEffect::PriorityFee { lamports }.into()),
            details: vec![
                ("fee_payer", self.fee_payer().to_string().into()),
                ("programs", self.programs.iter().map(Address::to_string).collect()),
            ],
            ..SignedPayment::new(method, terms, payer.to_string(), nonce, keccak256(&message))
        })
    }
}

/// Returns the instructions of `message`, with each account index replaced by its address.
fn resolve_instructions(message: &VersionedMessage) -> Result<Vec<SolanaInstruction>, Refusal> {
    let keys = message.static_account_keys();
    let get_account =
        |index: &u8| keys.get(usize::from(*index)).copied().ok_or_else(|| refuse_malformed("an account is missing"));
    message
        .instructions()
        .iter()
        .map(|compiled| {
            Ok(SolanaInstruction {
                program: get_account(&compiled.program_id_index)?,
                accounts: compiled.accounts.iter().map(get_account).collect::<Result<_, _>>()?,
                data: compiled.data.clone(),
            })
        })
        .collect()
}

/// The values that a transaction's compute budget instructions set.
#[derive(Default)]
struct ComputeBudget {
    unit_limit: Option<u32>,
    unit_price_microlamports: Option<u64>,
}

impl ComputeBudget {
    /// Records the value that `instruction` sets, and returns true. Returns false if it is malformed, repeats a
    /// setting, or sets neither the unit limit nor the unit price.
    fn apply_instruction(&mut self, instruction: &SolanaInstruction) -> bool {
        match (instruction.program, &instruction.data[..]) {
            (COMPUTE_BUDGET_PROGRAM, [SET_COMPUTE_UNIT_LIMIT, value @ ..]) if self.unit_limit.is_none() => {
                self.unit_limit = value.try_into().ok().map(u32::from_le_bytes);
                self.unit_limit.is_some()
            }
            (COMPUTE_BUDGET_PROGRAM, [SET_COMPUTE_UNIT_PRICE, value @ ..])
                if self.unit_price_microlamports.is_none() =>
            {
                self.unit_price_microlamports = value.try_into().ok().map(u64::from_le_bytes);
                self.unit_price_microlamports.is_some()
            }
            _ => false,
        }
    }

    /// Returns the maximum priority fee of `message`, in microlamports.
    fn compute_priority_fee(&self, message: &VersionedMessage) -> u128 {
        match message {
            // Version 1 states the total fee in its header, and the runtime ignores its compute budget instructions.
            VersionedMessage::V1(message) => {
                u128::from(message.config.priority_fee.unwrap_or(0)) * MICROLAMPORTS_PER_LAMPORT
            }
            VersionedMessage::Legacy(_) | VersionedMessage::V0(_) => {
                let unit_limit = self.unit_limit.unwrap_or(MAX_COMPUTE_UNITS);
                u128::from(unit_limit) * u128::from(self.unit_price_microlamports.unwrap_or(0))
            }
        }
    }
}

impl PaymentInstructions {
    /// Returns the payment instruction, or a refusal if there is more than one.
    pub(crate) fn get_only_instruction(&self) -> Result<&SolanaInstruction, Refusal> {
        match self.rest.first() {
            Some(second) => Err(refuse_second_instruction(second.program)),
            None if self.account_creations.is_empty() => Ok(&self.first),
            None => Err(refuse_second_instruction(ASSOCIATED_TOKEN_PROGRAM)),
        }
    }
}

pub(super) fn refuse_second_instruction(program: Address) -> Refusal {
    refuse_unsupported(&format!("a Solana transaction with a second instruction, for {program}"))
}

impl AccountCreation {
    /// Parses the associated token program's `Create` or `CreateIdempotent`. Returns `None` for any other instruction.
    fn parse(instruction: &SolanaInstruction) -> Option<Self> {
        match (instruction.program, &instruction.data[..], &instruction.accounts[..]) {
            (
                ASSOCIATED_TOKEN_PROGRAM,
                [] | [CREATE] | [CREATE_IDEMPOTENT],
                &[rent_payer, account, _owner, _mint, SYSTEM_PROGRAM, token_program],
            ) if TOKEN_PROGRAMS.contains(&token_program) => Some(Self { rent_payer, account }),
            _ => None,
        }
    }
}

impl SolanaInstruction {
    pub(crate) fn refuse_unknown_instruction(&self) -> Refusal {
        refuse_unsupported(&format!("this instruction for the Solana program {}", self.program))
    }
}

/// Returns the id of the transaction in `bytes`, which is its fee payer's signature, if that is present and valid.
pub(crate) fn get_transaction_id(bytes: &[u8]) -> Option<String> {
    let transaction = decode_versioned_transaction(bytes)?;
    let signature = find_verified_signature(&transaction, *transaction.message.static_account_keys().first()?)?;
    Some(bs58::encode(signature).into_string())
}

/// Deserializes `bytes`, if they are a valid transaction in canonical form and within the size limit of its version.
fn decode_versioned_transaction(bytes: &[u8]) -> Option<VersionedTransaction> {
    let transaction: VersionedTransaction =
        wincode::deserialize_exact(bytes.get(..MAX_V1_TRANSACTION_BYTES).unwrap_or(bytes)).ok()?;
    if bytes.len() > MAX_TRANSACTION_BYTES && !matches!(transaction.message, VersionedMessage::V1(_)) {
        return None;
    }
    // Signatures are verified over the reserialized message, so it must equal the bytes that were sent.
    let is_canonical =
        transaction.sanitize().is_ok() && wincode::serialize(&transaction).is_ok_and(|serialized| serialized == bytes);
    is_canonical.then_some(transaction)
}

fn find_signature(transaction: &VersionedTransaction, account: Address) -> Option<&[u8]> {
    let mut signers = transaction.message.static_account_keys().iter().zip(&transaction.signatures);
    signers.find(|(key, _)| **key == account).map(|(_, signature)| signature.as_ref())
}

fn find_verified_signature(transaction: &VersionedTransaction, account: Address) -> Option<&[u8]> {
    let key = UnparsedPublicKey::new(&ED25519, account.to_bytes());
    find_signature(transaction, account)
        .filter(|signature| key.verify(&transaction.message.serialize(), signature).is_ok())
}
