//! The admin API, which `docs/dashboard.md` describes. It calls the same library functions as the commands do.

mod admin_actions;
mod payments;
mod plans;
mod policy;
mod scores;
mod spend;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{
        Path, Query, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    routing::{get, post},
};
use jiff::Timestamp;
use sentinel_run::query;
use serde_json::Value;

use crate::{AdminState, error::AdminApiError};

const DEFAULT_ROW_LIMIT: u32 = 50;
const MAX_ROW_LIMIT: u32 = 500;

type AdminStateExtractor = State<Arc<AdminState>>;
type ApiResult = Result<Json<Value>, AdminApiError>;
// Handlers take extractors as results, so that invalid input gets the same response format as any other error.
type JsonBodyResult<T> = Result<Json<T>, JsonRejection>;
type PathParamsResult<T> = Result<Path<T>, PathRejection>;
type QueryParamsResult<T> = Result<Query<T>, QueryRejection>;

pub(crate) fn build_router() -> Router<Arc<AdminState>> {
    Router::new()
        .route("/api/status", get(spend::get_status))
        .route("/api/history", get(spend::get_history))
        .route("/api/decisions", get(payments::list_decisions))
        .route("/api/payments", get(payments::list_payments))
        .route("/api/payments.csv", get(payments::export_payments))
        .route("/api/payments/{id}", get(payments::get_payment_details))
        .route("/api/undelivered", get(payments::list_undelivered))
        .route("/api/approvals", get(admin_actions::list_approvals))
        .route("/api/approvals/{id}/approve", post(admin_actions::approve_request))
        .route("/api/approvals/{id}/deny", post(admin_actions::deny_request))
        .route("/api/pause", post(|State(admin): AdminStateExtractor| admin_actions::set_paused(admin, true)))
        .route("/api/resume", post(|State(admin): AdminStateExtractor| admin_actions::set_paused(admin, false)))
        .route("/api/mandates", get(admin_actions::list_mandates))
        .route("/api/mandates/{id}/revoke", post(admin_actions::revoke_mandate))
        .route("/api/scores", get(scores::list_scores))
        .route("/api/scores/{host}", get(scores::get_host_score))
        .route("/api/services", get(scores::list_services))
        .route("/api/routes", get(scores::list_routes))
        .route("/api/policy", get(policy::get_policy))
        .route("/api/check", post(policy::check_policy))
        .route("/api/plans", get(plans::list_plans))
        .route("/api/plans/{kind}/{name}", get(plans::get_plan))
}

/// Runs `report_query` with the owner's permissions.
async fn run_query(admin: &Arc<AdminState>, report_query: query::ReportQuery) -> ApiResult {
    admin
        .read_ledger(|transaction, policy| {
            query::execute_query(transaction, policy, None, report_query, Timestamp::now())
        })
        .await
        .map(Json)
}

fn validate_row_limit(limit: Option<u32>) -> Result<u32, AdminApiError> {
    validate_range("limit", limit.unwrap_or(DEFAULT_ROW_LIMIT), MAX_ROW_LIMIT)
}

/// Returns `value` if it is from 1 to `max`, and otherwise an error that names the parameter `name`.
fn validate_range(name: &str, value: u32, max: u32) -> Result<u32, AdminApiError> {
    if !(1..=max).contains(&value) {
        return Err(AdminApiError::bad_request(format!("{name} must be from 1 to {max}")));
    }
    Ok(value)
}
