//! Streams the records of a period as the items of an attestation bundle.
//!
//! A bundle is given to third parties, so its columns are listed by name. Paths and the owner's notes are omitted.

use std::ops::ControlFlow;

use jiff::Timestamp;
use sentinel_core::attest::{BundleItem, BundleItemKind, BundleTimeRange};

use crate::{
    LedgerTransaction, SqlResult,
    day_index::PaymentIdRange,
    sql::{SqlRow, params},
};

struct ExportTable {
    item_kind: BundleItemKind,
    name: &'static str,
    /// The integer column that orders the rows.
    order_column: &'static str,
    /// The exported columns other than the id, the time and the transaction.
    columns: &'static [&'static str],
}

/// The `proof` column is the payment's resolution: its final result from the chain or the owner.
const PAYMENTS_TABLE: ExportTable = ExportTable {
    item_kind: BundleItemKind::Payment,
    name: "payments",
    order_column: "id",
    columns: &[
        "agent",
        "host",
        "amount_usd",
        "signed_usd",
        "amount_atomic",
        "charged_atomic",
        "scheme",
        "network",
        "asset",
        "pay_to",
        "payer",
        "nonce",
        "state",
        "delivery",
        "proof",
    ],
};

const RECEIPTS_TABLE: ExportTable = ExportTable {
    item_kind: BundleItemKind::X402Receipt,
    name: "receipts",
    order_column: "rowid",
    columns: &["host", "amount_usd", "status", "network", "payer", "pay_to"],
};

impl LedgerTransaction<'_> {
    /// Calls `visit` for every payment in `time_range`, released or not, and then for every ingested receipt. It stops
    /// at the first error of `visit`, and returns that as the inner result.
    pub fn export_items<E>(
        &self,
        time_range: BundleTimeRange,
        mut visit: impl FnMut(BundleItem) -> Result<(), E>,
    ) -> SqlResult<Result<(), E>> {
        let since = time_range.since.unwrap_or(Timestamp::MIN);
        let until = time_range.until.unwrap_or(Timestamp::MAX);
        let payment_ids = self.find_period_id_range(time_range.since, time_range.until)?;
        for (table, id_range) in [(PAYMENTS_TABLE, payment_ids), (RECEIPTS_TABLE, PaymentIdRange::ALL)] {
            let ExportTable { name, order_column, .. } = table;
            let column_list = table.columns.join(", ");
            let sql = format!(
                "SELECT at_ms, CAST(id AS TEXT) AS name, {column_list}, transaction_id FROM {name}
                 WHERE at_ms >= $1 AND at_ms < $2 AND {order_column} > $3 AND {order_column} < $4
                 ORDER BY {order_column}"
            );
            let mut visit_result = Ok(());
            self.try_for_each_row(&sql, params![since, until, id_range.after, id_range.before], &mut |row| {
                visit_result = visit(read_item_row(&table, row)?);
                Ok(if visit_result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })?;
            if visit_result.is_err() {
                return Ok(visit_result);
            }
        }
        Ok(Ok(()))
    }
}

fn read_item_row(table: &ExportTable, row: &SqlRow) -> SqlResult<BundleItem> {
    let mut item = BundleItem::new(table.item_kind, row.get::<_, String>(1)?);
    item.set_field("at", row.get::<_, Timestamp>(0)?.to_string());
    for (column_index, field_name) in (2..).zip(table.columns.iter().chain(&["transaction"])) {
        if let Some(value) = row.get_ref(column_index)?.as_str_or_null()? {
            item.set_field(field_name, value);
        }
    }
    Ok(item)
}
