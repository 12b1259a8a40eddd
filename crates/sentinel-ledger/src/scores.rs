//! The call statistics (`ScoreEvidence`) from which each host's RouteScore is computed. Each host has one row.

use jiff::Timestamp;
use sentinel_core::score::{ScoreEvidence, WeightedCallStats};

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::LookupKey,
};

/// The number of doubles in one [`WeightedCallStats`].
const STATS_LENGTH: usize = 6;
/// The size of the `sums` column: the `mainnet`, `testnet` and `minor` fields of [`ScoreEvidence`], as little-endian
/// doubles.
const SUMS_BYTES: usize = 3 * STATS_LENGTH * size_of::<f64>();

const UPSERT_EVIDENCE: BatchStatement = BatchStatement::new(
    "INSERT INTO evidence VALUES ($1, $2, $3)
     ON CONFLICT (host) DO UPDATE SET at_ms = excluded.at_ms, sums = excluded.sums",
)
.with_array_form(
    "INSERT INTO evidence SELECT * FROM unnest($1, $2, $3)
     ON CONFLICT (host) DO UPDATE SET at_ms = excluded.at_ms, sums = excluded.sums",
);

/// A host name.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct EvidenceKey(String);

impl LookupKey for EvidenceKey {
    type Value = ScoreEvidence;

    const SELECT: BatchStatement<'static> = BatchStatement::new("SELECT at_ms, sums FROM evidence WHERE host = $1")
        .with_array_form(
            "SELECT matched.*, ordinality FROM unnest($1) WITH ORDINALITY AS keys (host), LATERAL (
                 SELECT at_ms, sums FROM evidence WHERE host = keys.host OFFSET 0
             ) AS matched",
        );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(evidence: &mut ScoreEvidence, row: &SqlRow) -> SqlResult<()> {
        let bytes: [u8; SUMS_BYTES] = row.get("sums")?;
        let (doubles, _) = bytes.as_chunks();
        let [mainnet, testnet, minor] = std::array::from_fn(|stats_index| {
            let start = stats_index * STATS_LENGTH;
            WeightedCallStats::from(std::array::from_fn(|index| f64::from_le_bytes(doubles[start + index])))
        });
        *evidence = ScoreEvidence { mainnet, testnet, minor, decayed_at: row.get("at_ms")? };
        Ok(())
    }
}

impl LedgerState {
    /// Requests the evidence of `host`.
    pub fn request_evidence(&mut self, host: &str) {
        self.evidence.request(EvidenceKey(host.to_owned()));
    }

    /// Returns the evidence of `host`.
    pub fn get_evidence(&self, host: &str) -> &ScoreEvidence {
        self.evidence.get(&EvidenceKey(host.to_owned()))
    }

    /// Returns the evidence of `host`, to be changed.
    pub fn get_evidence_mut(&mut self, host: &str) -> &mut ScoreEvidence {
        self.evidence.get_mut(&EvidenceKey(host.to_owned()))
    }
}

impl LedgerTransaction<'_> {
    /// Returns the evidence of `host`.
    pub fn get_evidence(&self, host: &str) -> SqlResult<ScoreEvidence> {
        Ok(*self.read_state(|state| state.request_evidence(host))?.get_evidence(host))
    }

    /// Applies `update` to the evidence of `host`.
    pub fn update_evidence(&self, host: &str, update: impl FnOnce(&mut ScoreEvidence)) -> SqlResult<()> {
        let mut state = self.read_state(|state| state.request_evidence(host))?;
        update(state.get_evidence_mut(host));
        self.apply_changes(state)
    }

    /// Deletes the evidence of hosts that were last seen before `cutoff` and have never been paid.
    pub fn prune_unpaid_hosts(&self, cutoff: Timestamp) -> SqlResult<()> {
        self.execute("DELETE FROM evidence WHERE at_ms < $1 AND host NOT IN (SELECT host FROM payees)", params![cutoff])
    }

    pub(crate) fn write_evidence(&self, state: &LedgerState) -> SqlResult<()> {
        let rows = state.evidence.iter_changed().map(|(EvidenceKey(host), evidence)| {
            let ScoreEvidence { mainnet, testnet, minor, decayed_at } = *evidence;
            let sums = [mainnet, testnet, minor].map(|stats| <[f64; STATS_LENGTH]>::from(stats).map(f64::to_le_bytes));
            owned_params![host, decayed_at, sums.as_flattened().as_flattened()]
        });
        self.execute_batch(UPSERT_EVIDENCE, rows)
    }
}
