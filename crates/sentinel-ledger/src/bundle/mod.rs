//! Creates attestation bundles from the ledger and from files, verifies them, and extracts inclusion proofs.

mod file_items;
mod pending_file;
mod read;

use std::{
    collections::HashSet,
    fs, io,
    io::BufWriter,
    path::{Path, PathBuf},
};

use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use sentinel_config::{ConfigError, home::HomeDirectory};
use sentinel_core::{
    attest::{BundleTimeRange, BundleTotals, BundleVerificationError, BundleWriter},
    payment::evm::EvmSigner,
};
use sentinel_util::{random, text::quote_untrusted};

use self::pending_file::PendingFile;
pub use self::{
    file_items::{FileItem, hash_file, hash_work_receipt},
    read::{DocumentSummary, VerifiedDocument, build_proof, read_document, verify_document, write_proof},
};
use crate::{LedgerTransaction, SqlResult};

/// An error from creating or reading a bundle or a proof.
#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    /// The given file cannot be read.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// The given file or directory cannot be written.
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// The output file already exists.
    #[error("{} exists already; name another file with --out", .0.display())]
    OutputExists(PathBuf),
    /// The given work receipt is not valid JSON.
    #[error("{} is not a work receipt in JSON", .0.display())]
    InvalidWorkReceipt(PathBuf, #[source] serde_json::Error),
    /// The bundle does not contain the requested item.
    #[error("{} holds no {kind} with the id {}", path.display(), quote_untrusted(id))]
    ItemNotFound {
        /// The bundle.
        path: PathBuf,
        /// The type of the item.
        kind: String,
        /// The id of the item.
        id: String,
    },
    /// The given file is a proof, but a whole bundle is required.
    #[error("{} is a proof already; give the bundle", .0.display())]
    NotABundle(PathBuf),
    /// The document was read, but does not verify.
    #[error(transparent)]
    Verification(#[from] BundleVerificationError),
    /// The home directory cannot be initialized.
    #[error(transparent)]
    Config(#[from] ConfigError),
}

/// A bundle file that is being written. It appears at its path only when [`Self::write_contents`] and
/// [`Self::persist`] have both succeeded.
pub struct BundleFile<'a> {
    file: PendingFile<'a>,
}

/// What a new bundle covers, and who signs it.
pub struct BundleSpec<'a> {
    /// The period whose payments and x402 receipts are covered.
    pub time_range: BundleTimeRange,
    /// The files that are covered. Duplicates are written once.
    pub files: Vec<FileItem>,
    /// The signing key, or `None` for an unsigned bundle.
    pub signer: Option<&'a EvmSigner>,
}

impl<'a> BundleFile<'a> {
    /// Starts a bundle that will be stored at `path`. Fails if `path` exists.
    pub fn create(path: &'a Path) -> Result<Self, BundleError> {
        Ok(Self { file: PendingFile::create(path)? })
    }

    /// Writes the items that `spec` covers, reading payments and x402 receipts from `transaction`.
    ///
    /// The outer error is a database failure, and the inner error is a failure to write the file.
    pub fn write_contents(
        &mut self,
        transaction: &LedgerTransaction,
        spec: BundleSpec,
    ) -> SqlResult<Result<DocumentSummary, BundleError>> {
        let path = self.file.path;
        let write_error = |error| BundleError::Write(path.to_owned(), error);
        let mut writer = match BundleWriter::new(BufWriter::new(self.file.as_file_mut())) {
            Ok(writer) => writer,
            Err(error) => return Ok(Err(write_error(error))),
        };
        let mut totals = BundleTotals::default();
        let mut write_item = |item| {
            totals.add_item(&item);
            writer.write_item(item, random::generate_bytes())
        };

        let mut seen_items = HashSet::new();
        let mut file_items =
            spec.files.into_iter().map(|file| file.item).filter(|item| seen_items.insert(item.clone()));
        let created_at = round_up_to_millisecond(Timestamp::now());
        let header = transaction
            .export_items(spec.time_range, &mut write_item)?
            .and_then(|()| file_items.try_for_each(write_item))
            .and_then(|()| writer.finish(spec.time_range, created_at, spec.signer));
        Ok(header.map(|header| DocumentSummary::new(header, Some(totals))).map_err(write_error))
    }

    /// Syncs the bundle to disk and moves it to its path.
    pub fn persist(self) -> Result<(), BundleError> {
        self.file.persist()
    }
}

/// Rounds `time` up to the ledger's resolution, which turns the last instant of a date into the following midnight.
pub fn round_up_to_millisecond(time: Timestamp) -> Timestamp {
    time.round(TimestampRound::new().smallest(Unit::Millisecond).mode(RoundMode::Ceil)).unwrap_or(time)
}

/// Returns a new file name in the `attestations` directory of `home`, and creates that directory.
///
/// The working directory is avoided because an agent can read it and a commit can publish it.
pub fn create_default_bundle_path(home: &HomeDirectory) -> Result<PathBuf, BundleError> {
    home.initialize()?;
    let directory = home.path().join("attestations");
    fs::create_dir_all(&directory).map_err(|error| BundleError::Write(directory.clone(), error))?;
    let timestamp = Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    Ok(directory.join(format!("{timestamp}-{}.json", random::generate_hex::<3>())))
}
