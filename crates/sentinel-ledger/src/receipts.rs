//! Receipts of payments that were made outside sentinel. Each counts once against its day, and none can lower a total.

use std::collections::HashSet;

use jiff::Timestamp;
use sentinel_core::{money::Usd, payment::external_receipt::normalize_id};
use serde::Serialize;

use crate::{
    LedgerTransaction, SqlResult,
    sql::{SqlRow, params},
    totals::{SpendTotal, TotalScope, to_utc_date},
};

/// A row of `receipts`.
#[derive(Clone, Debug, Serialize)]
pub struct ReceiptRecord {
    /// The transaction's id, or else a hash of the receipt.
    pub id: String,
    /// The time of the payment.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The host that was paid.
    pub host: String,
    /// The path that was paid for.
    pub path: Option<String>,
    /// The amount of the payment.
    pub amount_usd: Usd,
    /// `settled`, `failed`, `pending` or `unknown`. All of them count.
    pub status: String,
    /// The payment's network.
    pub network: Option<String>,
    /// The payer's address.
    pub payer: Option<String>,
    /// The payee's address.
    pub pay_to: Option<String>,
    /// The transaction's id.
    pub transaction: Option<String>,
}

/// The result of ingesting a receipt.
pub enum ReceiptIngestOutcome {
    /// It was not stored before.
    New,
    /// It was stored before, and its amount has increased by this much.
    Duplicate(Usd),
}

impl LedgerTransaction<'_> {
    /// Returns those of `transaction_ids` that a counted payment has. It scans the whole history, since an index on
    /// transaction ids would cost every payment a write to a random page.
    pub fn find_counted_transactions(&self, transaction_ids: &HashSet<&str>) -> SqlResult<HashSet<String>> {
        let sql = "SELECT transaction_id FROM payments WHERE transaction_id IS NOT NULL AND state <> 'released'";
        let mut counted_ids = HashSet::new();
        self.for_each_row(sql, &[], |row| {
            let id = normalize_id(row.get_str(0)?);
            if transaction_ids.contains(id.as_str()) {
                counted_ids.insert(id);
            }
            Ok(())
        })?;
        Ok(counted_ids)
    }

    /// Stores and counts `receipt`. A duplicate can only raise the stored amount or mark the payment as settled.
    pub fn ingest_receipt(&self, receipt: &ReceiptRecord) -> SqlResult<ReceiptIngestOutcome> {
        let stored =
            self.query_optional("SELECT * FROM receipts WHERE id = $1", params![receipt.id], read_receipt_row)?;
        let stored_usd = stored.as_ref().map_or(Usd::ZERO, |stored| stored.amount_usd);
        let increase = receipt.amount_usd.saturating_sub(stored_usd);
        self.execute(
            "INSERT INTO receipts VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (id) DO UPDATE
             SET amount_usd = excluded.amount_usd,
                 status = CASE excluded.status WHEN 'settled' THEN 'settled' ELSE receipts.status END",
            params![
                receipt.id,
                receipt.timestamp,
                receipt.host,
                receipt.path,
                stored_usd + increase,
                receipt.status,
                receipt.network,
                receipt.payer,
                receipt.pay_to,
                receipt.transaction,
            ],
        )?;

        let original = stored.as_ref().unwrap_or(receipt);
        let increment = SpendTotal { usd: increase, count: i64::from(stored.is_none()) };
        let scopes = [TotalScope::All, TotalScope::Host(&original.host)];
        self.update_totals(scopes, to_utc_date(original.timestamp), |total| total + increment)?;
        Ok(if stored.is_some() { ReceiptIngestOutcome::Duplicate(increase) } else { ReceiptIngestOutcome::New })
    }

    /// Calls `visit` for each of the newest `limit` receipts, newest first.
    pub fn for_each_receipt(&self, limit: u32, mut visit: impl FnMut(ReceiptRecord)) -> SqlResult<()> {
        let sql = "SELECT * FROM receipts ORDER BY at_ms DESC, rowid DESC LIMIT $1";
        self.for_each_row(sql, params![limit], |row| read_receipt_row(row).map(&mut visit))
    }
}

fn read_receipt_row(row: &SqlRow) -> SqlResult<ReceiptRecord> {
    Ok(ReceiptRecord {
        id: row.get("id")?,
        timestamp: row.get("at_ms")?,
        host: row.get("host")?,
        path: row.get("path")?,
        amount_usd: row.get("amount_usd")?,
        status: row.get("status")?,
        network: row.get("network")?,
        payer: row.get("payer")?,
        pay_to: row.get("pay_to")?,
        transaction: row.get("transaction_id")?,
    })
}
