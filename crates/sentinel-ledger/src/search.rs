//! Searches of the history, for reports. No decision depends on them.

use jiff::Timestamp;
use sentinel_core::host::Host;
use serde::{Deserialize, Serialize};

use crate::{
    LedgerTransaction, SqlResult,
    day_index::PaymentIdRange,
    payments::{PaymentRecord, PaymentState, read_payment_row},
    refusals::{RefusalRecord, read_refusal_row},
    sql::params,
};

/// The condition on the agent (`$1`), the host (`$2`) and the time (`$3` and `$4`).
const COMMON_FILTER_CONDITION: &str = "($1 IS NULL OR agent = $1)
    AND ($2 IS NULL OR host = $2 OR length(host) > length($2) AND substr(host, length(host) - length($2)) = '.' || $2)
    AND ($3 IS NULL OR at_ms >= $3) AND ($4 IS NULL OR at_ms < $4)";

/// A filter on the history. A record must match every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HistoryFilter {
    /// The agent's name.
    pub agent: Option<String>,
    /// The host, which also matches its subdomains.
    pub host: Option<Host>,
    /// The inclusive start of the period.
    pub since: Option<Timestamp>,
    /// The exclusive end of the period.
    pub until: Option<Timestamp>,
    /// The payment's state.
    pub state: Option<PaymentState>,
    /// Whether to match only counted payments whose response has not reached the agent.
    pub undelivered: bool,
    /// The exclusive upper bound on ids, which is where the previous page ended.
    pub before_id: Option<i64>,
    /// The exclusive lower bound on ids.
    pub after_id: Option<i64>,
}

impl LedgerTransaction<'_> {
    /// Returns at most `limit` payments that match `filter`, newest first.
    pub fn find_payments(&self, filter: &HistoryFilter, limit: u32) -> SqlResult<Vec<PaymentRecord>> {
        let HistoryFilter { agent, host, since, until, state, undelivered, .. } = filter;
        let PaymentIdRange { after, before } = self.find_filter_id_range(filter)?;
        let sql = format!(
            "SELECT * FROM payments WHERE {COMMON_FILTER_CONDITION} AND ($5 IS NULL OR state = $5)
                AND ($6 = 0 OR (state <> 'released' AND delivery <> 'delivered')) AND id > $7 AND id < $8
             ORDER BY id DESC LIMIT $9"
        );
        self.query_all(
            &sql,
            params![agent, host, since, until, state, undelivered, after, before, limit],
            read_payment_row,
        )
    }

    /// Returns at most `limit` refusals that match the agent, the host and the period of `filter`, newest first.
    pub fn find_refusals(&self, filter: &HistoryFilter, limit: u32) -> SqlResult<Vec<RefusalRecord>> {
        let HistoryFilter { agent, host, since, until, .. } = filter;
        let sql = format!("SELECT * FROM refusals WHERE {COMMON_FILTER_CONDITION} ORDER BY id DESC LIMIT $5");
        self.query_all(&sql, params![agent, host, since, until, limit], read_refusal_row)
    }

    /// Returns a range that contains every payment that matches `filter`.
    pub(crate) fn find_filter_id_range(&self, filter: &HistoryFilter) -> SqlResult<PaymentIdRange> {
        let PaymentIdRange { after, before } = self.find_period_id_range(filter.since, filter.until)?;
        Ok(PaymentIdRange {
            after: after.max(filter.after_id.unwrap_or(0)),
            before: before.min(filter.before_id.unwrap_or(i64::MAX)),
        })
    }
}
