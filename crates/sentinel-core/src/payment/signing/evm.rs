//! The EIP-712 signatures of the wallet: EIP-3009 authorizations, Permit2 transfers and EIP-2612 permits.

use std::ops::Range;

use alloy_primitives::{Address, B256, U256, hex};
use alloy_sol_types::SolStruct;
use serde_json::{Value, json};

use super::{SigningError, WalletKeys};
use crate::{
    asset::{parse_evm_address, parse_evm_chain_id},
    payment::{
        PaymentTerms,
        evm::{self, EXACT_PERMIT2_PROXY, EvmSigner, PERMIT2_ADDRESS, TransferWithAuthorization, UPTO_PERMIT2_PROXY},
        x402::{SigningDomain, allowance_extensions::Permit, upto},
    },
};

/// A transfer of an EVM token.
pub struct EvmTransfer<'a> {
    /// The payer's key.
    pub key: &'a EvmSigner,
    /// The EIP-155 id of the token's chain.
    pub chain_id: u64,
    /// The token contract.
    pub token: Address,
    /// The recipient.
    pub payee: Address,
    /// The amount in atomic units.
    pub amount: U256,
}

/// The fields of an EIP-712 message as JSON, and its signature as hex.
pub struct SignedMessage {
    fields: Value,
    signature: String,
}

impl<'a> EvmTransfer<'a> {
    /// Returns the transfer of the amount and token in `terms` to `payee`.
    pub fn new(keys: &'a WalletKeys, terms: &PaymentTerms, payee: &str) -> Result<Self, SigningError> {
        let build_error = || SigningError::Unsupported("this scheme outside EVM chains");
        Ok(Self {
            key: keys.evm.as_ref().ok_or(SigningError::MissingKey("EVM"))?,
            chain_id: parse_evm_chain_id(&terms.asset.network).ok_or_else(build_error)?,
            token: parse_evm_address(&terms.asset.address).ok_or_else(build_error)?,
            payee: parse_evm_address(payee).ok_or_else(build_error)?,
            amount: terms.atomic_amount,
        })
    }

    /// Returns the token's own EIP-712 domain with this `name` and `version`.
    pub fn build_token_domain(&self, name: &str, version: &str) -> SigningDomain {
        SigningDomain {
            name: name.into(),
            version: version.into(),
            chain_id: self.chain_id,
            verifying_contract: self.token,
        }
    }

    /// Signs a `TransferWithAuthorization` in `domain`. `validity` is in Unix seconds.
    pub fn sign_authorization(&self, domain: &SigningDomain, validity: Range<u64>, nonce: B256) -> SignedMessage {
        let message = TransferWithAuthorization {
            from: self.key.address(),
            to: self.payee,
            value: self.amount,
            validAfter: U256::from(validity.start),
            validBefore: U256::from(validity.end),
            nonce,
        };
        let fields = json!({
            "from": message.from.to_string(),
            "to": self.payee.to_string(),
            "value": self.amount.to_string(),
            "validAfter": validity.start.to_string(),
            "validBefore": validity.end.to_string(),
            "nonce": nonce,
        });
        self.sign_digest(fields, hash_message(&message, domain))
    }

    /// Signs a Permit2 transfer: for the `upto` scheme if there is a `facilitator`, and otherwise for `exact`.
    pub fn sign_permit2(&self, facilitator: Option<Address>, deadline: u64, nonce: B256) -> SignedMessage {
        let Self { token, amount, payee: to, .. } = *self;
        let nonce = U256::from_be_bytes(nonce.0);
        let deadline = U256::from(deadline);
        let spender = if facilitator.is_some() { UPTO_PERMIT2_PROXY } else { EXACT_PERMIT2_PROXY };

        let mut fields = json!({
            "from": self.key.address().to_string(),
            "permitted": { "token": token.to_string(), "amount": amount.to_string() },
            "spender": spender.to_string(),
            "nonce": nonce.to_string(),
            "deadline": deadline.to_string(),
            "witness": { "to": to.to_string(), "validAfter": "0" },
        });

        let digest = if let Some(facilitator) = facilitator {
            fields["witness"]["facilitator"] = facilitator.to_string().into();
            let permitted = upto::TokenPermissions { token, amount };
            let witness = upto::Witness { to, facilitator, validAfter: U256::ZERO };
            upto::PermitWitnessTransferFrom { permitted, spender, nonce, deadline, witness }
                .eip712_signing_hash(&evm::build_permit2_domain(self.chain_id))
        } else {
            let permitted = evm::TokenPermissions { token, amount };
            let witness = evm::Witness { to, validAfter: U256::ZERO };
            evm::PermitWitnessTransferFrom { permitted, spender, nonce, deadline, witness }
                .compute_digest(self.chain_id)
        };
        self.sign_digest(fields, digest)
    }

    /// Signs an EIP-2612 permit that lets Permit2 spend the amount of this transfer and no more.
    pub(crate) fn sign_permit(&self, domain: &SigningDomain, deadline: u64, nonce: U256) -> SignedMessage {
        let owner = self.key.address();
        let message =
            Permit { owner, spender: PERMIT2_ADDRESS, value: self.amount, nonce, deadline: U256::from(deadline) };
        let fields = json!({
            "from": owner.to_string(),
            "asset": self.token.to_string(),
            "spender": PERMIT2_ADDRESS.to_string(),
            "amount": self.amount.to_string(),
            "nonce": nonce.to_string(),
            "deadline": deadline.to_string(),
        });
        self.sign_digest(fields, hash_message(&message, domain))
    }

    fn sign_digest(&self, fields: Value, digest: B256) -> SignedMessage {
        SignedMessage { fields, signature: hex::encode_prefixed(self.key.sign_digest(digest)) }
    }
}

impl SignedMessage {
    /// Returns an x402 `payload` with the fields under `key`.
    pub fn into_payload(self, key: &str) -> Value {
        json!({ "signature": self.signature, key: self.fields })
    }

    /// Returns the fields with `signature` among them.
    pub(crate) fn into_flat_json(mut self) -> Value {
        self.fields["signature"] = self.signature.into();
        self.fields
    }
}

fn hash_message(message: &impl SolStruct, domain: &SigningDomain) -> B256 {
    let SigningDomain { name, version, chain_id, verifying_contract } = domain;
    message.eip712_signing_hash(&evm::build_domain(*chain_id, *verifying_contract, name, Some(version)))
}
