//! Endpoints for the owner's actions: deciding approval requests, pausing, and revoking mandates.
//! Each change is logged.

use std::sync::Arc;

use axum::{Json, extract::State};
use jiff::Timestamp;
use sentinel_config::edit;
use sentinel_core::{mandate::document::parse_mandate_id, money::Usd, policy::PolicyDuration};
use sentinel_ledger::{SqlResult, approvals::ApprovalResponse};
use sentinel_proxy::gate::{approvals, mandates::summarize_mandate};
use sentinel_run::query::ReportQuery;
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;
use serde_json::json;

use super::{AdminStateExtractor, ApiResult, JsonBodyResult, PathParamsResult, run_query};
use crate::{AdminState, error::AdminApiError};

pub(crate) async fn list_approvals(State(admin): AdminStateExtractor) -> ApiResult {
    run_query(&admin, ReportQuery::Approvals).await
}

/// The body of an approve request, which has the same options as `sentinel approve`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ApproveRequestBody {
    /// The total amount of an allowance. `None` approves a single payment.
    up_to: Option<Usd>,
    /// How long the approval stays valid.
    #[serde(rename = "for")]
    period: Option<PolicyDuration>,
    /// Whether to also add the host to the policy's trusted domains.
    #[serde(default)]
    trust: bool,
}

pub(crate) async fn approve_request(
    State(admin): AdminStateExtractor,
    id: PathParamsResult<String>,
    body: JsonBodyResult<ApproveRequestBody>,
) -> ApiResult {
    let id = id?.0;
    let ApproveRequestBody { up_to, period, trust } = body?.0;
    let response = up_to.map_or(ApprovalResponse::ApproveOnce, ApprovalResponse::GrantAllowance);
    if trust {
        trust_requested_host(&admin, id.clone(), response).await?;
    }
    let default_period = up_to.is_some().then_some(approvals::DEFAULT_ALLOWANCE_PERIOD);
    record_approval_decision(&admin, id, response, period.or(default_period)).await
}

/// Adds the host of the approval request `id` to the policy's trusted domains, if `response` is valid for the request.
async fn trust_requested_host(
    admin: &Arc<AdminState>,
    id: String,
    response: ApprovalResponse,
) -> Result<(), AdminApiError> {
    admin
        .run_blocking_write(move |admin, _| {
            let request = admin.with_store(|store| {
                store.read(|transaction| {
                    approvals::validate_approval_response(transaction, &id, response, Timestamp::now())
                })
            })??;
            edit::add_trusted_domain(&admin.policy_file, &request.host.parse().map_err(AdminApiError::internal)?)?;
            tracing::info!(event = "host_trusted", host = request.host, "The owner now trusts {}.", request.host);
            Ok(())
        })
        .await
}

pub(crate) async fn deny_request(State(admin): AdminStateExtractor, id: PathParamsResult<String>) -> ApiResult {
    record_approval_decision(&admin, id?.0, ApprovalResponse::Deny, None).await
}

/// Stores `response` for the approval request `id`. It expires after `period`, or the policy's default if that is `None`.
async fn record_approval_decision(
    admin: &Arc<AdminState>,
    id: String,
    response: ApprovalResponse,
    period: Option<PolicyDuration>,
) -> ApiResult {
    let request = admin
        .write_ledger(move |transaction, policy| {
            let now = Timestamp::now();
            let expires_at = period.unwrap_or(policy.payments.approval_expiry).add_to(now);
            approvals::apply_approval_response(transaction, &id, response, now, expires_at)
        })
        .await??;
    let id = request.id.as_str();
    let state = request.state.as_str();
    tracing::info!(event = "answered", approval_id = id, state, "The owner answered request {id}: {state}.");
    Ok(Json(json!(request)))
}

pub(crate) async fn set_paused(admin: Arc<AdminState>, paused: bool) -> ApiResult {
    admin.write_ledger(move |transaction, _| transaction.set_paused(paused, Timestamp::now())).await?;
    let event = if paused { "paused" } else { "resumed" };
    tracing::info!(event, "The owner {event} payments.");
    Ok(Json(json!({ "paused": paused })))
}

pub(crate) async fn list_mandates(State(admin): AdminStateExtractor) -> ApiResult {
    let summaries = admin.read_ledger(|transaction, policy| {
        transaction
            .list_mandates()?
            .iter()
            .map(|mandate| summarize_mandate(transaction, policy, mandate, Timestamp::now()))
            .collect::<SqlResult<Vec<_>>>()
    });
    Ok(Json(json!(summaries.await?)))
}

/// Revokes a stored mandate. An unknown id is an error, so that a typo is not mistaken for a revocation.
pub(crate) async fn revoke_mandate(State(admin): AdminStateExtractor, id: PathParamsResult<String>) -> ApiResult {
    let id_text = id?.0;
    let id = parse_mandate_id(&id_text);
    let revocation = admin.write_ledger(move |transaction, policy| {
        let stored = transaction.list_mandates()?.into_iter().find(|mandate| Some(&mandate.id) == id.as_ref());
        let Some(mandate) = stored else { return Ok(None) };
        transaction.revoke_mandate(&mandate.id, Timestamp::now())?;
        summarize_mandate(transaction, policy, &mandate, Timestamp::now()).map(Some)
    });
    let revoked = revocation
        .await?
        .ok_or_else(|| AdminApiError::not_found(format!("there is no mandate {}", quote_untrusted(&id_text))))?;
    tracing::info!(event = "mandate_revoked", mandate = revoked.id, "The owner revoked mandate {}.", revoked.id);
    Ok(Json(json!(revoked)))
}
