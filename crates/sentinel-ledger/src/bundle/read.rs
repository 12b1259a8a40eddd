//! Verifies bundle and proof files, and extracts inclusion proofs from bundles.

use std::{fs::File, io, io::Write, path::Path};

use alloy_primitives::{Address, B256};
use sentinel_core::attest::{
    self, BundleFormat, BundleHeader, BundleInclusionProof, BundleItem, BundleReadError, BundleTotals,
    BundleVerificationError, VerifiedBundle,
};
use serde::Serialize;

use super::{BundleError, FileItem, PendingFile};

/// The header of a bundle or a proof, with the values that are derived from the document.
#[derive(Serialize)]
pub struct DocumentSummary {
    /// The hash of `header`, which identifies the bundle.
    pub bundle_hash: B256,
    /// The bundle's header.
    #[serde(flatten)]
    pub header: BundleHeader,
    /// The totals of the bundle's items. `None` for a proof, which does not reveal them.
    #[serde(flatten)]
    pub totals: Option<BundleTotals>,
}

impl DocumentSummary {
    pub(super) fn new(header: BundleHeader, totals: Option<BundleTotals>) -> Self {
        Self { bundle_hash: header.compute_hash(), header, totals }
    }
}

/// A bundle or a proof that passed [`verify_document`].
#[derive(Serialize)]
pub struct VerifiedDocument {
    /// Whether the document is a bundle or a proof.
    pub format: BundleFormat,
    /// The header and the totals.
    #[serde(flatten)]
    pub summary: DocumentSummary,
    /// The item whose inclusion is proven. `None` for a bundle.
    #[serde(rename = "item", skip_serializing_if = "Option::is_none")]
    pub proven_item: Option<BundleItem>,
}

/// Verifies the bundle or proof at `path`, and checks that it covers each of `required_files`.
///
/// If `required_signer` is given, the document must be signed by that address.
pub fn verify_document(
    path: &Path,
    required_signer: Option<Address>,
    required_files: Vec<FileItem>,
) -> Result<VerifiedDocument, BundleError> {
    let mut missing_files = required_files;
    let mut totals = BundleTotals::default();
    let mut last_item = None;
    let bundle = read_document(path, required_signer, |_, item| {
        totals.add_item(&item);
        if item.get_field("name").is_some() {
            missing_files.retain(|file| !file.item.has_same_identity(&item));
        }
        last_item = Some(item);
    })?;
    if let Some(file) = missing_files.first() {
        return Err(BundleVerificationError::FileNotCovered(file.path.display().to_string()).into());
    }

    let format = bundle.format;
    Ok(if format == BundleFormat::Proof {
        VerifiedDocument { format, summary: DocumentSummary::new(bundle.header, None), proven_item: last_item }
    } else {
        VerifiedDocument { format, summary: DocumentSummary::new(bundle.header, Some(totals)), proven_item: None }
    })
}

/// Reads and verifies the bundle or proof at `path`, and calls `visit_item` with each item and its index.
pub fn read_document(
    path: &Path,
    required_signer: Option<Address>,
    visit_item: impl FnMut(u64, BundleItem),
) -> Result<VerifiedBundle, BundleError> {
    let file = File::open(path).map_err(|error| BundleError::Read(path.to_owned(), error))?;
    attest::read_bundle(file, required_signer, visit_item).map_err(|error| match error {
        BundleReadError::Verification(error) => BundleError::Verification(error),
        BundleReadError::Io(error) => BundleError::Read(path.to_owned(), error),
    })
}

/// Builds an inclusion proof for the first item of the bundle at `path` that has the type and id of `target`.
pub fn build_proof(path: &Path, target: &BundleItem) -> Result<BundleInclusionProof, BundleError> {
    let mut first_match = None;
    let bundle = read_document(path, None, |index, item| {
        if first_match.is_none() && item.has_same_identity(target) {
            first_match = Some((index, item));
        }
    })?;
    let (index, item) = first_match.ok_or_else(|| BundleError::ItemNotFound {
        path: path.to_owned(),
        kind: target.get_field("type").unwrap_or_default().to_owned(),
        id: target.get_field("id").unwrap_or_default().to_owned(),
    })?;
    bundle.build_inclusion_proof(index, item).ok_or_else(|| BundleError::NotABundle(path.to_owned()))
}

/// Writes `proof` to a new file at `path`. Fails if `path` exists.
pub fn write_proof(path: &Path, proof: &BundleInclusionProof) -> Result<(), BundleError> {
    let mut file = PendingFile::create(path)?;
    serde_json::to_string_pretty(proof)
        .map_err(io::Error::from)
        .and_then(|json| writeln!(file.as_file_mut(), "{json}"))
        .map_err(|error| BundleError::Write(path.to_owned(), error))?;
    file.persist()
}
