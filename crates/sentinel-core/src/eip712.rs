//! Sentinel's own EIP-712 messages: mandates, attestations and directories. They share one domain.

use alloy_primitives::{Address, B256};
use alloy_sol_types::{Eip712Domain, SolStruct, eip712_domain};

use crate::payment::evm::{EvmSigner, recover_signer};

/// The domain of these messages. No contract verifies them, so it has neither a verifying contract nor a chain id.
pub(crate) const SENTINEL_DOMAIN: Eip712Domain = eip712_domain! { name: "Sentinel", version: "1", };

/// Returns the EIP-712 signing hash of `message` in [`SENTINEL_DOMAIN`].
pub(crate) fn hash_message(message: &impl SolStruct) -> B256 {
    message.eip712_signing_hash(&SENTINEL_DOMAIN)
}

/// Signs `message` with `key`, and returns the 65-byte signature.
pub fn sign_message(key: &EvmSigner, message: &impl SolStruct) -> Vec<u8> {
    key.sign_digest(hash_message(message))
}

/// Returns the address that signed `message`. Any well-formed `signature` recovers to some address, so the caller must
/// compare the result with its trusted signers.
pub(crate) fn recover_message_signer(message: &impl SolStruct, signature: &[u8]) -> Option<Address> {
    recover_signer(hash_message(message), signature)
}
