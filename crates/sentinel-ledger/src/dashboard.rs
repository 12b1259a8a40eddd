//! The dashboard's queries. Each reads a bounded part of the history, however long that is.

use jiff::{Timestamp, civil::Date};
use sentinel_core::money::Usd;
use serde::Serialize;

use crate::{
    LedgerTransaction, SqlResult,
    payments::{PaymentRecord, read_payment_row},
    refusals::{RefusalRecord, read_refusal_row},
    search::HistoryFilter,
    sql::params,
    totals::{SpendTotal, TotalScope},
};

/// The maximum number of payments that one page of a search scans. An index for each filter would slow every payment.
const MAX_SCANNED_PAYMENTS: i64 = 100_000;
/// The maximum number of undelivered payments that are summed.
const MAX_SUMMED_PAYMENTS: u32 = 10_000;
/// The condition of the partial index `payments_undelivered`.
const UNDELIVERED_CONDITION: &str = "delivery = 'undelivered' AND state <> 'released'";

/// One page of payments.
#[derive(Debug, Serialize)]
pub struct PaymentPage {
    /// The payments, newest first.
    pub payments: Vec<PaymentRecord>,
    /// The `before_id` of the next page. A page that is short or empty may still have one.
    #[serde(rename = "next")]
    pub next_cursor: Option<i64>,
}

/// The total of undelivered payments.
#[derive(Debug, Serialize)]
pub struct UndeliveredTotal {
    /// The sum of their amounts.
    pub usd: Usd,
    /// Their number.
    pub payments: usize,
    /// Whether there were too many to sum all of them.
    #[serde(rename = "at_least")]
    pub is_lower_bound: bool,
}

/// How often a payment has been sent, and how long its purchase is locked against being paid for again.
#[derive(Debug, Serialize)]
pub struct PaymentRetryStatus {
    /// The number of requests that have carried the payment.
    #[serde(rename = "presentations")]
    send_count: i64,
    /// When the payment's purchase lock expires, or `None` if it holds no lock.
    #[serde(rename = "held_until")]
    locked_until: Option<Timestamp>,
}

impl PaymentPage {
    /// Creates a page. The next cursor is the last id if there are `limit` payments, and `unscanned_cursor` otherwise.
    fn new(payments: Vec<PaymentRecord>, limit: u32, unscanned_cursor: Option<i64>) -> Self {
        let next_cursor = match payments.last() {
            Some(last_payment) if payments.len() == limit as usize => Some(last_payment.id),
            _ => unscanned_cursor,
        };
        Self { payments, next_cursor }
    }
}

impl LedgerTransaction<'_> {
    /// Returns a page of at most `limit` payments that match `filter`.
    pub fn get_payment_page(&self, filter: &HistoryFilter, limit: u32) -> SqlResult<PaymentPage> {
        let id_range = self.find_filter_id_range(filter)?;
        let sql = "SELECT id FROM payments WHERE id < $1 ORDER BY id DESC LIMIT 1";
        let newest_id: Option<i64> = self.query_value(sql, params![id_range.before])?;
        let after_id = newest_id.map(|id| id - MAX_SCANNED_PAYMENTS).filter(|id| *id > id_range.after);
        let payments = self.find_payments(&HistoryFilter { after_id, ..filter.clone() }, limit)?;
        Ok(PaymentPage::new(payments, limit, after_id.map(|id| id + 1)))
    }

    /// Returns a page of at most `limit` counted payments whose requests ended without a complete response.
    pub fn get_undelivered_page(&self, before_id: Option<i64>, limit: u32) -> SqlResult<PaymentPage> {
        let sql = format!("SELECT * FROM payments WHERE {UNDELIVERED_CONDITION} AND id < $1 ORDER BY id DESC LIMIT $2");
        let payments = self.query_all(&sql, params![before_id.unwrap_or(i64::MAX), limit], read_payment_row)?;
        Ok(PaymentPage::new(payments, limit, None))
    }

    /// Returns the total of the undelivered payments from `since` on.
    pub fn sum_undelivered_since(&self, since: Timestamp) -> SqlResult<UndeliveredTotal> {
        let sql = format!(
            "SELECT amount_usd FROM (
                 SELECT at_ms, amount_usd FROM payments WHERE {UNDELIVERED_CONDITION} ORDER BY id DESC LIMIT $1
             ) AS latest WHERE at_ms >= $2"
        );
        let amounts: Vec<Usd> = self.query_all(&sql, params![MAX_SUMMED_PAYMENTS, since], |row| row.get(0))?;
        Ok(UndeliveredTotal {
            usd: amounts.iter().fold(Usd::ZERO, |sum, amount| sum + *amount),
            payments: amounts.len(),
            is_lower_bound: amounts.len() == MAX_SUMMED_PAYMENTS as usize,
        })
    }

    /// Returns the day, the name and the total of `scope` for each day from `first_day` on. A scope with an empty name,
    /// such as `TotalScope::Agent("")`, matches every name.
    pub fn list_totals_since(
        &self,
        scope: TotalScope,
        first_day: Date,
    ) -> SqlResult<Vec<(String, String, SpendTotal)>> {
        let prefix = scope.to_key(first_day).scope;
        let upper_bound = if prefix.ends_with(':') { format!("{prefix}~") } else { prefix.clone() };
        self.query_all(
            "SELECT day, scope, usd, payments FROM totals WHERE day >= $1 AND scope >= $2 AND scope <= $3 AND payments > 0",
            params![first_day, prefix, upper_bound],
            |row| Ok((row.get(0)?, row.get_str(1)?[prefix.len()..].to_owned(), SpendTotal::from_row(row)?)),
        )
    }

    /// Returns at most `limit` payments before `before_id`, newest first. The query has no filter, so that no planner
    /// chooses a scan of the whole table.
    pub fn list_payments_before(&self, before_id: Option<i64>, limit: u32) -> SqlResult<Vec<PaymentRecord>> {
        let sql = "SELECT * FROM payments WHERE id < $1 ORDER BY id DESC LIMIT $2";
        self.query_all(sql, params![before_id.unwrap_or(i64::MAX), limit], read_payment_row)
    }

    /// Returns at most `limit` refusals before `before_id` with their ids, newest first.
    pub fn list_refusals_before(&self, before_id: Option<i64>, limit: u32) -> SqlResult<Vec<(i64, RefusalRecord)>> {
        self.query_all(
            "SELECT * FROM refusals WHERE id < $1 ORDER BY id DESC LIMIT $2",
            params![before_id.unwrap_or(i64::MAX), limit],
            |row| Ok((row.get("id")?, read_refusal_row(row)?)),
        )
    }

    /// Returns the retry status of the payment with `payment_id`.
    pub fn get_retry_status(&self, payment_id: i64) -> SqlResult<Option<PaymentRetryStatus>> {
        let sql = "SELECT presentations, until_ms FROM payments LEFT JOIN holds ON payment = id WHERE id = $1";
        self.query_optional(sql, params![payment_id], |row| {
            let expiry_ms: Option<i64> = row.get(1)?;
            // A seller may choose a deadline that no timestamp can hold.
            let locked_until = expiry_ms.map(|ms| Timestamp::from_millisecond(ms).unwrap_or(Timestamp::MAX));
            Ok(PaymentRetryStatus { send_count: row.get(0)?, locked_until })
        })
    }

    /// Returns at most `limit` hosts that have score data and whose names contain `substring`, most recent first.
    pub fn list_scored_hosts(&self, substring: &str, limit: u32) -> SqlResult<Vec<String>> {
        self.query_all(
            "SELECT host FROM evidence WHERE $1 = '' OR replace(host, $1, '') <> host ORDER BY at_ms DESC LIMIT $2",
            params![substring, limit],
            |row| row.get(0),
        )
    }
}
