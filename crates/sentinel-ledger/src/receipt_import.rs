//! Imports and totals the receipts of x402 payments that were made outside sentinel.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use sentinel_core::{
    money::{AmountTotal, Usd},
    payment::external_receipt::ExternalReceipt,
};
use serde::Serialize;

use crate::{
    LedgerTransaction, SqlResult,
    principal::redact_path,
    receipts::{ReceiptIngestOutcome, ReceiptRecord},
};

/// How far the clock of a receipt's issuer may be ahead of this machine's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// Receipts that have been validated and are ready to be stored.
pub struct ReceiptImport {
    records: Vec<ReceiptRecord>,
    /// The number of receipts that were skipped because the ledger already counts their payments.
    in_ledger_count: usize,
}

/// The result of [`ReceiptImport::apply`].
#[derive(Default, Serialize)]
pub struct ReceiptImportSummary {
    /// The number of new receipts.
    pub added: u64,
    /// The number of receipts that had been imported before.
    pub repeated: u64,
    /// The number of receipts that were skipped because their payments went through sentinel.
    pub in_ledger: usize,
    /// The amount by which the counted spend increased.
    pub added_usd: Usd,
}

/// The error for a receipt that cannot be imported.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct InvalidReceiptError {
    /// The line of the input on which the receipt starts.
    pub line_number: usize,
    reason: &'static str,
}

/// The totals of all imported receipts.
#[derive(Default, Serialize)]
pub struct ReceiptTotals {
    /// The overall total.
    #[serde(flatten)]
    pub total: AmountTotal,
    /// The total for each receipt status.
    pub statuses: BTreeMap<String, AmountTotal>,
    /// The total for each host.
    pub hosts: BTreeMap<String, AmountTotal>,
}

impl ReceiptImport {
    /// Validates `receipts`, skipping those whose payments `transaction` already counts.
    ///
    /// The outer error is a database failure, and the inner error is the first invalid receipt.
    pub fn prepare(
        transaction: &LedgerTransaction,
        receipts: &[ExternalReceipt],
        now: Timestamp,
    ) -> SqlResult<Result<Self, InvalidReceiptError>> {
        let transaction_ids = receipts.iter().filter_map(|receipt| receipt.transaction.as_deref()).collect();
        let counted_ids = transaction.find_counted_transactions(&transaction_ids)?;
        let records: Result<Vec<_>, _> = receipts
            .iter()
            .filter(|receipt| !counted_ids.contains(&receipt.id))
            .map(|receipt| build_record(receipt, now))
            .collect();
        Ok(records.map(|records| Self { in_ledger_count: receipts.len() - records.len(), records }))
    }

    /// Stores the receipts, and counts each against the budget of its day.
    pub fn apply(&self, transaction: &LedgerTransaction) -> SqlResult<ReceiptImportSummary> {
        let mut summary = ReceiptImportSummary { in_ledger: self.in_ledger_count, ..ReceiptImportSummary::default() };
        for record in &self.records {
            let added_usd = match transaction.ingest_receipt(record)? {
                ReceiptIngestOutcome::New => {
                    summary.added += 1;
                    record.amount_usd
                }
                ReceiptIngestOutcome::Duplicate(increase_usd) => {
                    summary.repeated += 1;
                    increase_usd
                }
            };
            summary.added_usd = summary.added_usd + added_usd;
        }
        Ok(summary)
    }
}

/// Totals every imported receipt, overall and by status and host.
pub fn sum_receipts(transaction: &LedgerTransaction) -> SqlResult<ReceiptTotals> {
    let mut totals = ReceiptTotals::default();
    transaction.for_each_receipt(u32::MAX, |record| {
        totals.total.add_amount(record.amount_usd);
        totals.statuses.entry(record.status).or_default().add_amount(record.amount_usd);
        totals.hosts.entry(record.host).or_default().add_amount(record.amount_usd);
    })?;
    Ok(totals)
}

fn build_record(receipt: &ExternalReceipt, now: Timestamp) -> Result<ReceiptRecord, InvalidReceiptError> {
    let reject = |reason| InvalidReceiptError { line_number: receipt.line_number, reason };
    let timestamp = receipt.timestamp.unwrap_or(now);
    if timestamp.duration_since(now) > MAX_CLOCK_SKEW {
        return Err(reject("the receipt is dated in the future"));
    }
    let host =
        receipt.host.as_ref().ok_or_else(|| reject("the receipt names no host: add domain, or give --domain"))?;
    let amount_usd =
        receipt.amount_usd.ok_or_else(|| reject("the receipt states no amount: add amountUSDC, or give --amount"))?;
    Ok(ReceiptRecord {
        id: receipt.id.clone(),
        timestamp: timestamp.min(now),
        host: host.to_string(),
        path: receipt.path.as_deref().map(redact_path),
        amount_usd,
        status: receipt.status.as_str().to_owned(),
        network: receipt.network.clone(),
        payer: receipt.payer.clone(),
        pay_to: receipt.pay_to.clone(),
        transaction: receipt.transaction.clone(),
    })
}
