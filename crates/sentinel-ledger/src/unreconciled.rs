//! The queue of payments that the chain can still resolve. It is the partial index `payments_unproved`, so it does not
//! grow with the history. The `awaits_chain` column is true for the payments in the queue.

use jiff::Timestamp;

use crate::{
    LedgerTransaction, SqlResult,
    payments::{PaymentRecord, read_payment_row},
    sql::params,
};

impl LedgerTransaction<'_> {
    /// Returns the networks that have queued payments. It takes one index probe for each.
    pub fn list_unreconciled_networks(&self) -> SqlResult<Vec<String>> {
        let sql = "SELECT network FROM payments WHERE awaits_chain AND network > $1 ORDER BY network LIMIT 1";
        let mut networks: Vec<String> = Vec::new();
        loop {
            let previous_network = networks.last().map_or("", String::as_str);
            let Some(network) = self.query_value(sql, params![previous_network])? else { return Ok(networks) };
            networks.push(network);
        }
    }

    /// Returns the number of queued payments on `network`.
    pub fn count_unreconciled(&self, network: &str) -> SqlResult<u32> {
        let sql = "SELECT count(*) FROM payments WHERE awaits_chain AND network = $1";
        Ok(self.query_value(sql, params![network])?.unwrap_or(0))
    }

    /// Returns at most `limit` queued payments on `network` that were due by `due_time` and made by `admission_time`.
    pub fn list_due_unreconciled(
        &self,
        network: &str,
        due_time: Timestamp,
        admission_time: Timestamp,
        limit: u32,
    ) -> SqlResult<Vec<PaymentRecord>> {
        self.query_all(
            "SELECT * FROM payments WHERE awaits_chain AND network = $1 AND check_after_ms <= $2 AND at_ms / 1000 <= $3
             ORDER BY check_after_ms, id LIMIT $4",
            params![network, due_time, admission_time.as_second(), limit],
            read_payment_row,
        )
    }

    /// Makes the payment with `id` due at `due_time`.
    pub fn postpone_reconciliation(&self, id: i64, due_time: Timestamp) -> SqlResult<()> {
        self.execute("UPDATE payments SET check_after_ms = $1 WHERE id = $2", params![due_time, id])
    }

    /// Makes every queued payment on `network` due now.
    pub fn reset_reconciliation_schedule(&self, network: &str) -> SqlResult<()> {
        let sql = "UPDATE payments SET check_after_ms = 0 WHERE awaits_chain AND network = $1 AND check_after_ms > 0";
        self.execute(sql, params![network])
    }
}
