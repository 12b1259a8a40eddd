//! Streams the counted payments, the priced refusals and the receipts in chronological order.

use jiff::Timestamp;
use sentinel_core::money::Usd;

use crate::{
    LedgerTransaction, SqlResult,
    day_index::{DAY_MS, to_epoch_day},
    sql::{SqlRow, params},
};

/// An approval request appears once however often it was repeated, and not at all if the payment that it allowed
/// appears. The database sorts in temporary files, so memory does not grow with the number of rows. The `basis` column
/// is the reason that a payment was allowed.
const SELECT_TIMELINE_SQL: &str = "
    SELECT at_ms, 0 AS kind, id, agent, host, coalesce(signed_usd, amount_usd) AS usd, amount_usd, valid_before,
           basis AS reason
    FROM payments WHERE id > $2 AND id < $3 AND at_ms >= $1 AND state <> 'released'
    UNION ALL
    SELECT at_ms, 1, id, agent, host, amount_usd, NULL, NULL, code
    FROM refusals WHERE at_ms >= $1 AND amount_usd IS NOT NULL AND (approval_id IS NULL OR id IN (
        SELECT min(id) FROM refusals
        WHERE approval_id NOT IN (SELECT id FROM approvals WHERE state IN ('used', 'allowance'))
        GROUP BY approval_id
    ))
    UNION ALL
    SELECT at_ms, 2, 0, '', host, amount_usd, NULL, NULL, NULL FROM receipts WHERE at_ms >= $1
    ORDER BY at_ms, kind, id";
/// The values of the `kind` column.
const PAYMENT_KIND: i64 = 0;
const REFUSAL_KIND: i64 = 1;

/// A payment, a refusal or a receipt.
pub struct TimelineEvent {
    /// When it happened.
    pub timestamp: Timestamp,
    /// The agent's name, which is empty for a receipt.
    pub agent: String,
    /// The seller's host.
    pub host: String,
    /// The amount that was signed, requested or reported.
    pub usd: Usd,
    /// What happened.
    pub kind: TimelineEventKind,
}

/// The kind of a [`TimelineEvent`].
pub enum TimelineEventKind {
    /// A payment that is counted.
    Paid {
        /// The amount that counts against budgets.
        charged_usd: Usd,
        /// The authorization's deadline in Unix seconds.
        valid_before: i64,
        /// The reason that it was allowed.
        allow_reason: String,
    },
    /// A payment that was refused.
    Refused {
        /// The refusal's code.
        code: String,
    },
    /// A receipt for a payment that was made outside sentinel.
    Reported,
}

impl LedgerTransaction<'_> {
    /// Calls `visit` for each event from the start of the UTC day of `since`, oldest first.
    pub fn for_each_timeline_event(
        &self,
        since: Option<Timestamp>,
        mut visit: impl FnMut(TimelineEvent),
    ) -> SqlResult<()> {
        let start_ms = to_epoch_day(since.unwrap_or(Timestamp::MIN)) * DAY_MS;
        let id_range = self.find_period_id_range(since, None)?;
        self.for_each_row(SELECT_TIMELINE_SQL, params![start_ms, id_range.after, id_range.before], |row| {
            read_event_row(row).map(&mut visit)
        })
    }
}

fn read_event_row(row: &SqlRow) -> SqlResult<TimelineEvent> {
    let kind = match row.get("kind")? {
        PAYMENT_KIND => TimelineEventKind::Paid {
            charged_usd: row.get("amount_usd")?,
            valid_before: row.get("valid_before")?,
            allow_reason: row.get("reason")?,
        },
        REFUSAL_KIND => TimelineEventKind::Refused { code: row.get("reason")? },
        _ => TimelineEventKind::Reported,
    };
    Ok(TimelineEvent {
        timestamp: row.get("at_ms")?,
        agent: row.get("agent")?,
        host: row.get("host")?,
        usd: row.get("usd")?,
        kind,
    })
}
