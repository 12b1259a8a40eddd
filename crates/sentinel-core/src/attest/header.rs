//! The header of a bundle, which is a verifiable export of records. It contains no payment details or totals, because
//! every inclusion proof discloses it.

use alloy_primitives::{Address, B256, Bytes};
use alloy_sol_types::sol;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::BundleVerificationError;
use crate::{eip712, payment::evm::EvmSigner};

pub(super) const BUNDLE_VERSION: &str = "1";

sol! {
    struct Bundle {
        string version;
        string createdAt;
        string since;
        string until;
        uint64 itemCount;
        bytes32 merkleRoot;
        address signer;
    }
}

/// The period that a bundle covers. `None` is unbounded.
#[derive(Clone, Copy, Debug, Default)]
pub struct BundleTimeRange {
    /// The inclusive start.
    pub since: Option<Timestamp>,
    /// The exclusive end, so that adjacent bundles share no record.
    pub until: Option<Timestamp>,
}

/// The metadata and Merkle root of a bundle, with an optional signature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BundleHeader {
    /// The time at which the bundle was written.
    pub created_at: Timestamp,
    /// The inclusive start of the covered period.
    pub since: Option<Timestamp>,
    /// The exclusive end of the covered period.
    pub until: Option<Timestamp>,
    /// The number of items.
    pub item_count: u64,
    /// The root of the Merkle tree over the item hashes.
    pub merkle_root: B256,
    /// The declared signer.
    pub signer: Option<Address>,
    /// The EIP-712 signature over the other fields.
    pub signature: Option<Bytes>,
}

impl BundleHeader {
    /// Returns the EIP-712 digest, which identifies the bundle whether or not it is signed.
    pub fn compute_hash(&self) -> B256 {
        eip712::hash_message(&self.to_eip712_message())
    }

    pub(super) fn sign(&mut self, signing_key: &EvmSigner) {
        self.signer = Some(signing_key.address());
        self.signature = Some(eip712::sign_message(signing_key, &self.to_eip712_message()).into());
    }

    /// Verifies the signature if there is one. If `required_signer` is set, the header must be signed by that address.
    pub(super) fn verify_signature(&self, required_signer: Option<Address>) -> Result<(), BundleVerificationError> {
        let (signer, signature) = match (self.signer, &self.signature, required_signer) {
            (None, None, None) => return Ok(()),
            (None, None, Some(expected)) => return Err(BundleVerificationError::Unsigned(expected)),
            (Some(signer), Some(signature), _) => (signer, signature),
            _ => return Err(BundleVerificationError::InvalidSignature),
        };
        if eip712::recover_message_signer(&self.to_eip712_message(), signature) != Some(signer) {
            return Err(BundleVerificationError::InvalidSignature);
        }
        match required_signer {
            Some(expected) if expected != signer => {
                Err(BundleVerificationError::SignerMismatch { actual: signer, expected })
            }
            _ => Ok(()),
        }
    }

    /// Returns the signed message. It includes the signer, so that removing or replacing the signature invalidates an
    /// attestation.
    fn to_eip712_message(&self) -> Bundle {
        let format_time = |time: Option<Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
        Bundle {
            version: BUNDLE_VERSION.into(),
            createdAt: self.created_at.to_string(),
            since: format_time(self.since),
            until: format_time(self.until),
            itemCount: self.item_count,
            merkleRoot: self.merkle_root,
            signer: self.signer.unwrap_or_default(),
        }
    }
}
