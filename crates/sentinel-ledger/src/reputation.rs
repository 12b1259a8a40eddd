//! The scores that other sentinel instances publish: the latest directory of each signer, stored as one row per host.
//!
//! The table `priors` holds the imported scores, and the table `directories` identifies each stored directory.

use alloy_primitives::{Address, B256};
use jiff::{Timestamp, civil::Date};
use sentinel_core::{
    directory::{
        ProviderDirectory,
        reputation::{self, ImportedScore},
    },
    host::Host,
};

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::LookupKey,
};

/// The result of importing a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectoryImportOutcome {
    /// It replaced the signer's previous directory, if there was one.
    Imported,
    /// The same directory is already stored.
    Unchanged,
    /// It is no newer than the stored directory.
    Stale {
        /// The date of the stored directory.
        issued: Date,
        /// The serial number of the stored directory.
        serial: u32,
    },
}

struct StoredDirectory {
    issued: Date,
    serial: u32,
    digest: B256,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ReputationKey(Host);

impl LookupKey for ReputationKey {
    /// Each signer's score of the host.
    type Value = Vec<(Address, ImportedScore)>;

    const SELECT: BatchStatement<'static> = BatchStatement::new("SELECT * FROM priors WHERE host = $1")
        .with_array_form(
            "SELECT matched.*, ordinality FROM unnest($1) WITH ORDINALITY AS keys (host), LATERAL (
                 SELECT * FROM priors WHERE host = keys.host OFFSET 0
             ) AS matched",
        );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(scores: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        let score = ImportedScore {
            issued_at: row.get("issued_ms")?,
            score: row.get("score")?,
            confidence_percent: row.get("confidence")?,
        };
        scores.push((Address::new(row.get("signer")?), score));
        Ok(())
    }
}

impl LedgerState {
    /// Requests the rows that [`get_reputation`](Self::get_reputation) reads.
    pub fn request_reputation(&mut self, host: &Host, signers: &[Address]) {
        if !signers.is_empty() {
            self.reputations.request(ReputationKey(host.clone()));
        }
    }

    /// Returns the combined score of `host`, from 0 to 100, in the directories of `signers`.
    pub fn get_reputation(&self, host: &Host, signers: &[Address], now: Timestamp) -> Option<f64> {
        if signers.is_empty() {
            return None;
        }
        let scores = self.reputations.get(&ReputationKey(host.clone()));
        let trusted_scores = scores.iter().filter(|(signer, _)| signers.contains(signer)).map(|(_, score)| *score);
        reputation::combine_scores(trusted_scores, now)
    }
}

impl LedgerTransaction<'_> {
    /// Returns the combined score of `host`, from 0 to 100, in the directories of `signers`.
    pub fn get_reputation(&self, host: &Host, signers: &[Address], now: Timestamp) -> SqlResult<Option<f64>> {
        Ok(self.read_state(|state| state.request_reputation(host, signers))?.get_reputation(host, signers, now))
    }

    /// Replaces the stored directory of `signer` with `directory`, whose signature has been verified, if that is newer.
    pub fn import_directory(
        &self,
        signer: Address,
        directory: &ProviderDirectory,
    ) -> SqlResult<DirectoryImportOutcome> {
        let signer = signer.as_slice();
        let digest = directory.compute_digest();
        if let Some(StoredDirectory { issued, serial, digest: stored_digest }) = self.find_directory(signer)? {
            if stored_digest == digest {
                return Ok(DirectoryImportOutcome::Unchanged);
            }
            if (issued, serial) >= (directory.issued, directory.serial) {
                return Ok(DirectoryImportOutcome::Stale { issued, serial });
            }
        }

        self.execute("DELETE FROM directories WHERE signer = $1", params![signer])?;
        self.execute(
            "INSERT INTO directories VALUES ($1, $2, $3, $4)",
            params![signer, directory.issued, directory.serial, digest],
        )?;
        self.execute("DELETE FROM priors WHERE signer = $1", params![signer])?;
        for (host, ImportedScore { issued_at, score, confidence_percent }) in reputation::extract_scores(directory) {
            self.execute(
                "INSERT INTO priors VALUES ($1, $2, $3, $4, $5)
                 ON CONFLICT (host, signer) DO UPDATE SET issued_ms = $3, score = $4, confidence = $5",
                params![host, signer, issued_at, score, confidence_percent],
            )?;
        }
        Ok(DirectoryImportOutcome::Imported)
    }

    /// Returns the next serial number, from 1, for a directory that is built here on `day`.
    pub fn allocate_directory_serial(&self, day: Date) -> SqlResult<u32> {
        let sql = "INSERT INTO directory_builds VALUES ($1, 1)
                   ON CONFLICT (day) DO UPDATE SET serial = directory_builds.serial + 1 RETURNING serial";
        Ok(self.query_value(sql, params![day])?.unwrap_or(1))
    }

    fn find_directory(&self, signer: &[u8]) -> SqlResult<Option<StoredDirectory>> {
        self.query_optional("SELECT * FROM directories WHERE signer = $1", params![signer], |row| {
            Ok(StoredDirectory { issued: row.parse("issued")?, serial: row.get("serial")?, digest: row.get("digest")? })
        })
    }
}
