//! Allocates payment ids, and indexes the id at which each day starts, so that a search by time reads only its days.

use std::mem;

use jiff::Timestamp;

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::{LookupKey, PendingChanges},
};

pub(crate) const DAY_MS: i64 = 86_400_000;

const INSERT_DAY_INDEX_ROW: BatchStatement =
    BatchStatement::new("INSERT INTO day_starts (payment, day) VALUES ($1, $2)");

/// A range of payment ids that excludes both bounds.
#[derive(Clone, Copy)]
pub(crate) struct PaymentIdRange {
    pub after: i64,
    pub before: i64,
}

impl PaymentIdRange {
    pub(crate) const ALL: Self = Self { after: 0, before: i64::MAX };
    const EMPTY: Self = Self { after: 0, before: 0 };
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct LastPaymentKey;

/// The newest payment. In an empty ledger its id is 0, and it has no day.
#[derive(Default)]
pub(crate) struct LastPayment {
    id: i64,
    epoch_day: Option<i64>,
}

impl LookupKey for LastPaymentKey {
    type Value = LastPayment;

    const SELECT: BatchStatement<'static> =
        BatchStatement::new("SELECT id, at_ms FROM payments ORDER BY id DESC LIMIT 1");

    fn to_params(&self) -> OwnedParams {
        Vec::new()
    }

    fn add_row(last_payment: &mut LastPayment, row: &SqlRow) -> SqlResult<()> {
        *last_payment = LastPayment { id: row.get(0)?, epoch_day: Some(to_epoch_day(row.get(1)?)) };
        Ok(())
    }
}

impl LedgerState {
    /// Returns the id for a payment that is recorded at `now`.
    pub(crate) fn allocate_payment_id(&mut self, now: Timestamp) -> i64 {
        let last_payment = self.last_payment.get_mut(&LastPaymentKey);
        let epoch_day = to_epoch_day(now);
        last_payment.id += 1;
        if last_payment.epoch_day.replace(epoch_day) != Some(epoch_day) {
            self.changes.new_day_index_rows.push(owned_params![last_payment.id, epoch_day]);
        }
        last_payment.id
    }
}

impl LedgerTransaction<'_> {
    /// Returns a range that contains every payment from `since` to `until`, even if a clock was set back. It also
    /// contains the other payments of the same days.
    pub(crate) fn find_period_id_range(
        &self,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> SqlResult<PaymentIdRange> {
        if since.is_none() && until.is_none() {
            return Ok(PaymentIdRange::ALL);
        }
        let first_day = to_epoch_day(since.unwrap_or(Timestamp::MIN));
        let last_day = to_epoch_day(until.unwrap_or(Timestamp::MAX));
        let range = self.query_optional(
            "SELECT earliest, (SELECT min(payment) FROM day_starts WHERE payment > latest) FROM (
                 SELECT min(payment) AS earliest, max(payment) AS latest FROM day_starts WHERE day >= $1 AND day <= $2
             ) AS starts WHERE earliest IS NOT NULL",
            params![first_day, last_day],
            |row| {
                let first_id: i64 = row.get(0)?;
                let next_day_id: Option<i64> = row.get(1)?;
                Ok(PaymentIdRange { after: first_id - 1, before: next_day_id.unwrap_or(i64::MAX) })
            },
        )?;
        Ok(range.unwrap_or(PaymentIdRange::EMPTY))
    }

    pub(crate) fn write_day_index_rows(&self, changes: &mut PendingChanges) -> SqlResult<()> {
        self.execute_batch(INSERT_DAY_INDEX_ROW, mem::take(&mut changes.new_day_index_rows))
    }
}

/// Returns the number of whole UTC days from 1970 to `time`.
pub(crate) fn to_epoch_day(time: Timestamp) -> i64 {
    time.as_millisecond() / DAY_MS
}
