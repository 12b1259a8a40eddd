//! Statistics of the sent payments by host. These queries scan the history, so only reports use them.
//!
//! The `presentations` column is the number of requests that have carried a payment.

use jiff::Timestamp;
use sentinel_core::{directory::statistics::PaymentSample, host::Host};

use crate::{LedgerTransaction, SqlResult, sql::params};

impl LedgerTransaction<'_> {
    /// Returns each host and network with its number of sent payments, of `agent` or of every agent.
    pub fn list_paid_hosts(&self, agent: Option<&str>) -> SqlResult<Vec<(Host, String, u32)>> {
        let sql = "SELECT host, network, count(*) FROM payments
                   WHERE presentations > 0 AND ($1 IS NULL OR agent = $1) GROUP BY host, network";
        self.query_all(sql, params![agent], |row| Ok((row.parse(0)?, row.get(1)?, row.get(2)?)))
    }

    /// Calls `visit` for each payment that was sent from `since` on and has an outcome.
    ///
    /// A seller collects nothing for a request that it rejects as a client error, so those are omitted.
    pub fn for_each_payment_sample(&self, since: Timestamp, mut visit: impl FnMut(PaymentSample)) -> SqlResult<()> {
        let sql =
            "SELECT host, network, amount_usd, state = 'settled', delivery = 'delivered', latency_ms FROM payments
             WHERE id > $1 AND id < $2 AND at_ms >= $3 AND presentations > 0 AND delivery <> 'pending'
               AND NOT (state <> 'settled' AND delivery = 'delivered' AND coalesce(status, 0) >= 400)";
        let id_range = self.find_period_id_range(Some(since), None)?;
        self.for_each_row(sql, params![id_range.after, id_range.before, since], |row| {
            visit(PaymentSample {
                host: row.parse(0)?,
                network: row.get_str(1)?,
                usd: row.get(2)?,
                is_settled: row.get(3)?,
                is_delivered: row.get(4)?,
                latency_ms: row.get(5)?,
            });
            Ok(())
        })
    }
}
