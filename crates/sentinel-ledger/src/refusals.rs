//! The latest refusals. They moved no money, so the oldest are deleted, and a looping agent cannot fill the disk.

use std::mem;

use jiff::Timestamp;
use sentinel_core::{money::Usd, refusal::Refusal};
use serde::{Deserialize, Serialize};

use crate::{
    LedgerState, LedgerTransaction, RequestInfo, SqlResult,
    backend::BatchStatement,
    sql::{SqlRow, owned_params, params},
    state::PendingChanges,
};

const MAX_STORED_REFUSALS: i64 = 100_000;

const INSERT_REFUSAL: BatchStatement = BatchStatement::new(
    "INSERT INTO refusals VALUES ((SELECT coalesce(max(id), 0) + 1 FROM refusals), $1, $2, $3, $4, $5, $6, $7, $8, $9)",
);

/// A row of `refusals`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusalRecord {
    /// When the request was refused.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The name of the agent that sent the request.
    pub agent: String,
    /// The request's host.
    pub host: String,
    /// The request's redacted path.
    pub path: String,
    /// The amount of the payment, or `None` if it could not be priced.
    pub amount_usd: Option<Usd>,
    /// Whether it was blocked or requires approval.
    pub decision: String,
    /// The refusal's code.
    pub code: String,
    /// The refusal's message.
    pub message: String,
    /// The approval request that would allow it.
    pub approval_id: Option<String>,
}

impl LedgerState {
    /// Records the `refusal` of a payment of `amount` in `request`. It reads no row.
    pub fn record_refusal(&mut self, request: &RequestInfo, amount: Option<Usd>, refusal: &Refusal, now: Timestamp) {
        self.changes.new_refusals.push(owned_params![
            now,
            request.principal.agent.as_str(),
            request.origin.host(),
            request.to_redacted_path(),
            amount,
            refusal.decision().as_str(),
            refusal.code.as_str(),
            refusal.message,
            refusal.approval_id,
        ]);
    }
}

impl LedgerTransaction<'_> {
    /// Records the `refusal` of a payment of `amount` in `request`.
    pub fn record_refusal(
        &self,
        request: &RequestInfo,
        amount: Option<Usd>,
        refusal: &Refusal,
        now: Timestamp,
    ) -> SqlResult<()> {
        self.apply_write_only_change(|state| state.record_refusal(request, amount, refusal, now))
    }

    pub(crate) fn write_refusals(&self, changes: &mut PendingChanges) -> SqlResult<()> {
        if changes.new_refusals.is_empty() {
            return Ok(());
        }
        self.execute_batch(INSERT_REFUSAL, mem::take(&mut changes.new_refusals))?;
        let sql = "DELETE FROM refusals WHERE id <= (SELECT max(id) FROM refusals) - $1";
        self.execute(sql, params![MAX_STORED_REFUSALS])
    }
}

pub(crate) fn read_refusal_row(row: &SqlRow) -> SqlResult<RefusalRecord> {
    Ok(RefusalRecord {
        timestamp: row.get("at_ms")?,
        agent: row.get("agent")?,
        host: row.get("host")?,
        path: row.get("path")?,
        amount_usd: row.get("amount_usd")?,
        decision: row.get("decision")?,
        code: row.get("code")?,
        message: row.get("message")?,
        approval_id: row.get("approval_id")?,
    })
}
