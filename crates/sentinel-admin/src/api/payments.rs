//! Endpoints for payments and refusals: paginated lists, one payment's details, and the CSV export.

use std::sync::Arc;

use axum::{Json, body, extract::State, response::IntoResponse};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use jiff::Timestamp;
use sentinel_core::{host::Host, timestamp_arg};
use sentinel_ledger::{
    dashboard::PaymentPage,
    payments::{PaymentRecord, PaymentState},
    search::HistoryFilter,
};
use sentinel_util::csv_export::{CsvExporter, EXPORT_PAGE_SIZE, PAYMENT_COLUMNS};
use serde::Deserialize;
use serde_json::json;

use super::{AdminStateExtractor, ApiResult, PathParamsResult, QueryParamsResult, validate_row_limit};
use crate::{AdminState, error::AdminApiError};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PaymentSearchParams {
    agent: Option<String>,
    host: Option<Host>,
    state: Option<PaymentState>,
    since: Option<String>,
    until: Option<String>,
    #[serde(default)]
    undelivered: bool,
    /// The pagination cursor: only payments with a lower id are returned.
    before: Option<i64>,
    limit: Option<u32>,
}

impl PaymentSearchParams {
    fn into_filter(self) -> Result<HistoryFilter, AdminApiError> {
        let Self { agent, host, state, undelivered, before, .. } = self;
        let reject_parameter = |name| move |error| AdminApiError::bad_request(format!("{name}: {error}"));
        let since =
            self.since.as_deref().map(timestamp_arg::parse_since).transpose().map_err(reject_parameter("since"))?;
        let until =
            self.until.as_deref().map(timestamp_arg::parse_until).transpose().map_err(reject_parameter("until"))?;
        Ok(HistoryFilter {
            agent,
            host,
            since,
            until,
            state,
            undelivered,
            before_id: before,
            ..HistoryFilter::default()
        })
    }
}

pub(crate) async fn list_payments(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<PaymentSearchParams>,
) -> ApiResult {
    let params = params?.0;
    let limit = validate_row_limit(params.limit)?;
    let filter = params.into_filter()?;
    Ok(Json(json!(admin.read_ledger(move |transaction, _| transaction.get_payment_page(&filter, limit)).await?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PaginationParams {
    /// The pagination cursor: only payments with a lower id are returned.
    before: Option<i64>,
    limit: Option<u32>,
}

pub(crate) async fn list_undelivered(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<PaginationParams>,
) -> ApiResult {
    let PaginationParams { before, limit } = params?.0;
    let limit = validate_row_limit(limit)?;
    Ok(Json(json!(admin.read_ledger(move |transaction, _| transaction.get_undelivered_page(before, limit)).await?)))
}

/// Streams the matching payments as CSV, reading each page in its own transaction.
///
/// An error after the first page aborts the connection, so that a client cannot mistake a partial export for a whole one.
pub(crate) async fn export_payments(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<PaymentSearchParams>,
) -> Result<impl IntoResponse, AdminApiError> {
    let params = params?.0;
    if params.limit.is_some() {
        return Err(AdminApiError::bad_request("an export contains every matching payment, and takes no limit"));
    }

    let (first_page, next_filter) = export_page(&admin, params.into_filter()?, true).await?;
    let later_pages = stream::try_unfold((admin, next_filter), async |(admin, filter)| {
        let Some(filter) = filter else { return Ok::<_, AdminApiError>(None) };
        let (page, next_filter) = export_page(&admin, filter, false).await?;
        Ok(Some((page, (admin, next_filter))))
    });
    let headers =
        [(CONTENT_TYPE, "text/csv; charset=utf-8"), (CONTENT_DISPOSITION, "attachment; filename=payments.csv")];
    Ok((headers, body::Body::from_stream(stream::iter([Ok(first_page)]).chain(later_pages))))
}

/// Returns one page of payments as CSV, and the filter for the next page if there is one.
async fn export_page(
    admin: &Arc<AdminState>,
    filter: HistoryFilter,
    include_header: bool,
) -> Result<(Vec<u8>, Option<HistoryFilter>), AdminApiError> {
    admin
        .run_blocking_read(move |admin, _| {
            let PaymentPage { payments, next_cursor } = admin.with_store(|store| {
                store.read(|transaction| transaction.get_payment_page(&filter, EXPORT_PAGE_SIZE))
            })?;
            let csv = encode_csv(&payments, include_header).map_err(AdminApiError::internal)?;
            Ok((csv, next_cursor.map(|id| HistoryFilter { before_id: Some(id), ..filter })))
        })
        .await
}

fn encode_csv(payments: &[PaymentRecord], include_header: bool) -> anyhow::Result<Vec<u8>> {
    let mut csv = Vec::new();
    let mut exporter = if include_header {
        CsvExporter::with_header(&mut csv, PAYMENT_COLUMNS)?
    } else {
        CsvExporter::without_header(&mut csv, PAYMENT_COLUMNS)
    };
    for payment in payments {
        exporter.write_record(payment)?;
    }
    exporter.finish()?;
    Ok(csv)
}

/// Returns a payment, its approval request and, under the JSON key `repeats`, its retry status.
pub(crate) async fn get_payment_details(State(admin): AdminStateExtractor, id: PathParamsResult<i64>) -> ApiResult {
    let id = id?.0;
    let details = admin.read_ledger(move |transaction, _| {
        let Some(payment) = transaction.get_payment(id)? else { return Ok(None) };
        let approval = payment.approval_id.as_deref().map(|id| transaction.get_approval_request(id)).transpose()?;
        Ok(Some(json!({ "payment": payment, "approval": approval, "repeats": transaction.get_retry_status(id)? })))
    });
    details.await?.map(Json).ok_or_else(|| AdminApiError::not_found(format!("there is no payment {id}")))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DecisionListParams {
    /// The kind of decision to list. `None` lists both kinds.
    only: Option<DecisionKindFilter>,
    /// The pagination cursor for payments: only lower ids are returned.
    before_payment: Option<i64>,
    /// The pagination cursor for refusals: only lower ids are returned.
    before_refusal: Option<i64>,
    limit: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DecisionKindFilter {
    Payments,
    Refusals,
}

/// Lists payments and refusals merged by time, newest first. Each kind stays in id order, so pagination skips no row.
pub(crate) async fn list_decisions(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<DecisionListParams>,
) -> ApiResult {
    let DecisionListParams { only, mut before_payment, mut before_refusal, limit } = params?.0;
    let limit = validate_row_limit(limit)?;

    // One extra row shows whether there is another page.
    let get_fetch_limit = move |kind| if only.is_none_or(|only| only == kind) { limit + 1 } else { 0 };
    let rows = admin.read_ledger(move |transaction, _| {
        let payments =
            transaction.list_payments_before(before_payment, get_fetch_limit(DecisionKindFilter::Payments))?;
        Ok((payments, transaction.list_refusals_before(before_refusal, get_fetch_limit(DecisionKindFilter::Refusals))?))
    });
    let (payments, refusals) = rows.await?;

    let mut payments = payments.into_iter().peekable();
    let mut refusals = refusals.into_iter().peekable();
    let mut decisions = Vec::new();
    while decisions.len() < limit as usize {
        let refused_at: Option<Timestamp> = refusals.peek().map(|(_, refusal)| refusal.timestamp);
        if let Some(payment) = payments.next_if(|payment| Some(payment.timestamp) >= refused_at) {
            before_payment = Some(payment.id);
            decisions.push(json!({ "payment": payment }));
        } else if let Some((id, refusal)) = refusals.next() {
            before_refusal = Some(id);
            decisions.push(json!({ "refusal": refusal }));
        } else {
            break;
        }
    }

    let has_more = payments.peek().is_some() || refusals.peek().is_some();
    let next = has_more.then(|| json!({ "before_payment": before_payment, "before_refusal": before_refusal }));
    Ok(Json(json!({ "decisions": decisions, "next": next })))
}
