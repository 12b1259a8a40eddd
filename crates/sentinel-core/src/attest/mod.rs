//! Audit bundles: records committed to by one Merkle root, so that any change, insertion, removal or reordering is
//! detectable.
//!
//! A [`BundleHeader`] contains the root, and is what a key signs and EAS records. A bundle is a header with all of its
//! items, and a proof is a header with one item. `docs/attest.md` specifies the formats.

pub mod canonical;
pub mod eas;
mod header;
mod item;
mod merkle_tree;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use alloy_primitives::{Address, B256};
use serde::{Deserialize, Serialize};

pub use self::{
    header::{BundleHeader, BundleTimeRange},
    item::{BundleItem, BundleItemKind, BundleTotals},
    reader::{BundleReadError, VerifiedBundle, read_bundle},
    writer::BundleWriter,
};

/// The limit on items in a bundle. The Merkle tree uses 96 bytes of memory per item.
const MAX_BUNDLE_ITEMS: u64 = 50_000_000;

/// The `format` field of a document.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BundleFormat {
    /// A header with all of its items.
    #[serde(rename = "sentinel-bundle/1")]
    Bundle,
    /// A header with one item and its audit path.
    #[serde(rename = "sentinel-proof/1")]
    Proof,
}

/// A proof that one item is in a bundle. It reveals only hashes of the other items, which are salted against guessing.
#[derive(Debug, Serialize)]
pub struct BundleInclusionProof {
    format: BundleFormat,
    /// The proven item.
    pub item: BundleItem,
    /// The item's index in the bundle.
    pub index: u64,
    /// The Merkle audit path: the sibling hashes from the item up to the root.
    path: Vec<B256>,
    /// The bundle's header.
    pub header: BundleHeader,
}

/// The reason that a bundle, a proof or an attestation fails verification.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BundleVerificationError {
    /// The document cannot be parsed, for this reason.
    #[error("it is not a valid bundle or proof: {0}")]
    Malformed(String),
    /// The number of items differs from the header's count.
    #[error("it holds {actual} items, and its header states {expected}")]
    ItemCountMismatch {
        /// The number of items in the document.
        actual: u64,
        /// The count in the header.
        expected: u64,
    },
    /// The items do not hash to the header's root.
    #[error("its items do not hash to the Merkle root in its header; an item or the root was changed")]
    MerkleRootMismatch,
    /// The proof's item and audit path do not hash to the header's root.
    #[error("its item and path do not hash to the Merkle root in its header")]
    InvalidMerklePath,
    /// The signature does not match the header and its declared signer.
    #[error("its signature does not match its header and declared signer")]
    InvalidSignature,
    /// The header is unsigned, but a signature by this address is required.
    #[error("it is not signed, and a signature by {0} is required")]
    Unsigned(Address),
    /// The signature is valid, but is not by the required signer.
    #[error("it is signed by {actual}, not by {expected}")]
    SignerMismatch {
        /// The address that signed.
        actual: Address,
        /// The required signer.
        expected: Address,
    },
    /// No item matches the current contents of this file.
    #[error("it does not cover {0} in its current state")]
    FileNotCovered(String),
    /// The chain has no attestation with the UID.
    #[error("the chain has no attestation with that UID")]
    AttestationNotFound,
    /// The attestation does not use sentinel's schema.
    #[error("the attestation does not use sentinel's schema")]
    SchemaMismatch,
    /// The attestation is not by the required attester.
    #[error("the attestation was made by {actual}, not by {expected}")]
    AttesterMismatch {
        /// The address that attested.
        actual: Address,
        /// The required attester.
        expected: Address,
    },
    /// The attestation describes a different bundle.
    #[error("the attestation is for another bundle")]
    BundleMismatch,
    /// The attester revoked the attestation.
    #[error("the attestation was revoked")]
    Revoked,
    /// The attestation's expiration time has passed.
    #[error("the attestation has expired")]
    Expired,
}
