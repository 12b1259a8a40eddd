//! The EIP-712 messages of the `exact` scheme, the domains that all schemes share, and ECDSA signing and recovery.

use std::cell::Cell;

use alloy_primitives::{Address, B256, U256, address, keccak256};
use alloy_sol_types::{Eip712Domain, SolStruct, sol};
use secp256k1::{
    Message, PublicKey, SecretKey,
    ecdsa::{RecoverableSignature, RecoveryId},
};

/// The address of the Permit2 contract on every EVM chain.
pub const PERMIT2_ADDRESS: Address = address!("0x000000000022D473030F116dDEE9F6B43aC78BA3");
/// The Permit2 spender of the `exact` scheme. Only this contract is certain to transfer to the witness's recipient.
pub(crate) const EXACT_PERMIT2_PROXY: Address = address!("0x402085c248EeA27D92E8b30b2C58ed07f9E20001");
/// The Permit2 spender of the `upto` scheme.
pub const UPTO_PERMIT2_PROXY: Address = address!("0x4020A4f3b7b90ccA423B9fabCc0CE57C6C240002");
/// The length of the signature of an externally owned account: `r`, `s` and `v`. A smart wallet's is longer.
pub(crate) const EOA_SIGNATURE_BYTES: usize = 65;
/// The value of `v` in an Ethereum signature with recovery id 0.
const RECOVERY_ID_OFFSET: u8 = 27;

sol! {
    /// An EIP-3009 authorization.
    struct TransferWithAuthorization {
        /// The payer.
        address from;
        /// The recipient.
        address to;
        /// The amount in atomic units.
        uint256 value;
        /// The Unix time after which the authorization is valid.
        uint256 validAfter;
        /// The Unix time at which the authorization expires.
        uint256 validBefore;
        /// A value that the payer can use only once.
        bytes32 nonce;
    }

    /// The Permit2 message of the `exact` scheme.
    struct PermitWitnessTransferFrom {
        /// The token and the amount.
        TokenPermissions permitted;
        /// The contract that may transfer the tokens.
        address spender;
        /// A value that the payer can use only once.
        uint256 nonce;
        /// The Unix time at which the permit expires.
        uint256 deadline;
        /// The terms that the spender enforces.
        Witness witness;
    }

    /// The token and the amount of a Permit2 message.
    struct TokenPermissions {
        /// The token contract.
        address token;
        /// The amount in atomic units.
        uint256 amount;
    }

    /// The terms that the `exact` Permit2 proxy enforces.
    struct Witness {
        /// The recipient.
        address to;
        /// The Unix time after which the permit is valid.
        uint256 validAfter;
    }
}

impl TransferWithAuthorization {
    /// Returns the signing hash in the domain with `name` and `version` of `token` on `chain_id`. The message itself
    /// names neither chain nor token, so only the domain binds them.
    pub fn compute_digest(&self, chain_id: u64, token: Address, name: &str, version: &str) -> B256 {
        self.eip712_signing_hash(&build_domain(chain_id, token, name, Some(version)))
    }
}

impl PermitWitnessTransferFrom {
    pub(crate) fn compute_digest(&self, chain_id: u64) -> B256 {
        self.eip712_signing_hash(&build_permit2_domain(chain_id))
    }
}

pub(super) fn build_domain(chain_id: u64, contract: Address, name: &str, version: Option<&str>) -> Eip712Domain {
    let name = Some(name.to_owned().into());
    let version = version.map(|version| version.to_owned().into());
    Eip712Domain::new(name, version, Some(U256::from(chain_id)), Some(contract), None)
}

pub(super) fn build_permit2_domain(chain_id: u64) -> Eip712Domain {
    build_domain(chain_id, PERMIT2_ADDRESS, "Permit2", None)
}

/// Returns the address whose key made `signature` over `digest`, or `None` if the signature is malformed.
pub(crate) fn recover_signer(digest: B256, signature: &[u8]) -> Option<Address> {
    thread_local! {
        /// The most recent recovery. A routed payment is decoded twice in succession, for routing and for
        /// admission, each time against a different host's offers, and recovery dominates the cost of decoding.
        static LAST_RECOVERY: Cell<Option<CachedRecovery>> = const { Cell::new(None) };
    }

    let signature_hash = keccak256(signature);
    if let Some(cached) = LAST_RECOVERY.get()
        && cached.digest == digest
        && cached.signature_hash == signature_hash
    {
        return cached.signer;
    }
    let signer = recover_signer_uncached(digest, signature);
    LAST_RECOVERY.set(Some(CachedRecovery { digest, signature_hash, signer }));
    signer
}

/// The inputs and the result of one call to [`recover_signer`].
#[derive(Clone, Copy)]
struct CachedRecovery {
    digest: B256,
    signature_hash: B256,
    signer: Option<Address>,
}

fn recover_signer_uncached(digest: B256, signature: &[u8]) -> Option<Address> {
    let (compact, recovery_id) = match signature.split_at_checked(EOA_SIGNATURE_BYTES - 1)? {
        (compact, [0 | 27]) => (compact, RecoveryId::Zero),
        (compact, [1 | 28]) => (compact, RecoveryId::One),
        _ => return None,
    };
    let key =
        RecoverableSignature::from_compact(compact, recovery_id).ok()?.recover(Message::from_digest(digest.0)).ok()?;
    Some(derive_address(&key))
}

fn derive_address(key: &PublicKey) -> Address {
    Address::from_raw_public_key(&key.serialize_uncompressed()[1..])
}

/// A secp256k1 private key. `Debug` prints only its address.
pub struct EvmSigner(SecretKey);

impl std::fmt::Debug for EvmSigner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the key of {}", self.address())
    }
}

impl EvmSigner {
    /// Creates a signer from `secret`. Returns `None` if it is zero or not below the order of the curve.
    pub fn new(secret: [u8; 32]) -> Option<Self> {
        SecretKey::from_secret_bytes(secret).ok().map(Self)
    }

    /// Returns the address of the key.
    pub fn address(&self) -> Address {
        derive_address(&PublicKey::from_secret_key(&self.0))
    }

    /// Signs `digest`, and returns the 65 bytes of `r`, `s` and `v`.
    pub fn sign_digest(&self, digest: B256) -> Vec<u8> {
        let signature = RecoverableSignature::sign_ecdsa_recoverable(Message::from_digest(digest.0), &self.0);
        let (recovery_id, compact) = signature.serialize_compact();
        [&compact[..], &[RECOVERY_ID_OFFSET + recovery_id.to_u8()]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recovery_cache_is_keyed_by_digest_and_signature() {
        let [first_key, second_key] = [1, 2].map(|byte| EvmSigner::new([byte; 32]).unwrap());
        let digest = B256::repeat_byte(7);
        for key in [&first_key, &first_key, &second_key, &first_key] {
            assert_eq!(recover_signer(digest, &key.sign_digest(digest)), Some(key.address()));
        }
        assert_ne!(recover_signer(B256::repeat_byte(8), &first_key.sign_digest(digest)), Some(first_key.address()));
    }
}
