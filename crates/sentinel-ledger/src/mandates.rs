//! The mandates that have been added by the owner or sent by an agent, and the revocations. No signature is stored.

use jiff::Timestamp;
use rusqlite::types::FromSqlError;
use sentinel_core::{mandate::Mandate, policy::AgentName};

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::LookupKey,
    totals::{SpendTotal, TotalKey, TotalScope, to_utc_date},
};

/// Selects the mandates of `agent` that are not revoked and have not expired at `now`.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct MandateKey {
    agent: AgentName,
    now: Timestamp,
}

#[derive(Default)]
pub(crate) struct AgentMandates {
    mandates: Vec<Mandate>,
    /// The total of each mandate, until it is moved to the state's totals.
    loaded_totals: Vec<(TotalKey, SpendTotal)>,
}

impl LookupKey for MandateKey {
    type Value = AgentMandates;

    /// The totals are joined, since their keys are not known before the mandates are.
    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT message, signer, coalesce(usd, '0') AS usd, coalesce(payments, 0) AS payments
         FROM mandates LEFT JOIN totals ON day = '' AND scope = 'mandate:' || id
         WHERE agent = $1 AND expiry_ms > $2 AND id NOT IN (SELECT id FROM revocations)",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.agent.as_str(), self.now]
    }

    fn add_row(value: &mut AgentMandates, row: &SqlRow) -> SqlResult<()> {
        let mandate = read_mandate_row(row)?;
        value.loaded_totals.push((TotalKey::for_mandate(&mandate.id), SpendTotal::from_row(row)?));
        value.mandates.push(mandate);
        Ok(())
    }
}

impl LedgerState {
    /// Requests the mandates that [`list_agent_mandates`](Self::list_agent_mandates) returns, and their totals.
    pub fn request_agent_mandates(&mut self, agent: &AgentName, now: Timestamp) {
        self.mandates.request(MandateKey { agent: agent.clone(), now });
    }

    /// Returns the mandates of `agent` that are not revoked and have not expired at `now`.
    pub fn list_agent_mandates(&self, agent: &AgentName, now: Timestamp) -> &[Mandate] {
        &self.mandates.get(&MandateKey { agent: agent.clone(), now }).mandates
    }

    /// Adds the totals that were loaded with mandates to the other totals.
    pub(crate) fn register_mandate_totals(&mut self) {
        for (key, total) in self.mandates.values_mut().flat_map(|value| value.loaded_totals.drain(..)) {
            self.totals.get_or_insert(key, total);
        }
    }
}

impl LedgerTransaction<'_> {
    /// Stores `mandate`, whose signature has been verified, unless it is stored already.
    pub fn add_mandate(&self, mandate: &Mandate) -> SqlResult<()> {
        let Mandate { id, signer, agent, expiry, message, .. } = mandate;
        let message = serde_json::to_string(message).expect("a mandate holds only strings and numbers");
        self.execute(
            "INSERT INTO mandates VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
            params![id, signer.to_string(), agent.as_str(), expiry, message],
        )
    }

    /// Revokes the mandate with `id`, which need not have been stored.
    pub fn revoke_mandate(&self, id: &str, now: Timestamp) -> SqlResult<()> {
        self.execute("INSERT INTO revocations VALUES ($1, $2) ON CONFLICT DO NOTHING", params![id, now])
    }

    /// Returns whether the mandate with `id` has been revoked.
    pub fn is_mandate_revoked(&self, id: &str) -> SqlResult<bool> {
        self.has_row("SELECT 1 FROM revocations WHERE id = $1", params![id])
    }

    /// Returns what has been spent under the mandate with `id`.
    pub fn get_mandate_total(&self, id: &str, now: Timestamp) -> SqlResult<SpendTotal> {
        self.get_total(TotalScope::Mandate(id), to_utc_date(now))
    }

    /// Returns every stored mandate, newest first.
    pub fn list_mandates(&self) -> SqlResult<Vec<Mandate>> {
        self.query_all("SELECT * FROM mandates ORDER BY rowid DESC", &[], read_mandate_row)
    }
}

fn read_mandate_row(row: &SqlRow) -> SqlResult<Mandate> {
    let message = serde_json::from_str(row.get_str("message")?).map_err(FromSqlError::other)?;
    Mandate::new(message, row.parse("signer")?).map_err(|error| FromSqlError::Other(error.into()).into())
}
