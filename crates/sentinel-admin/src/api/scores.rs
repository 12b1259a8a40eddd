//! Endpoints for RouteScores, the service catalog and the scores of each route's endpoints.

use axum::{Json, extract::State};
use jiff::Timestamp;
use sentinel_core::{
    catalog,
    host::Host,
    policy::{FallbackRoute, Policy, RouteEndpoint},
};
use sentinel_ledger::{LedgerTransaction, Principal, SqlResult, principal::redact_path};
use sentinel_proxy::{
    gate::simulator::PolicySimulator,
    reports::{explain::explain_host, service_ranking::RankingPurpose},
};
use sentinel_run::query::ReportQuery;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    AdminStateExtractor, ApiResult, MAX_ROW_LIMIT, PathParamsResult, QueryParamsResult, run_query, validate_row_limit,
};
use crate::AdminState;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScoreSearchParams {
    /// The search text.
    q: Option<String>,
    limit: Option<u32>,
}

pub(crate) async fn list_scores(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<ScoreSearchParams>,
) -> ApiResult {
    let ScoreSearchParams { q, limit } = params?.0;
    let host_substring = q.unwrap_or_default().trim().to_lowercase();
    let limit = validate_row_limit(limit)?;
    query_with_simulator(&admin, move |transaction, _, simulator| {
        let hosts =
            transaction.list_scored_hosts(&host_substring, limit)?.into_iter().filter_map(|host| host.parse().ok());
        hosts.map(|host| Ok(json!(explain_host(simulator, host, None)?))).collect()
    })
    .await
}

pub(crate) async fn get_host_score(State(admin): AdminStateExtractor, host: PathParamsResult<Host>) -> ApiResult {
    let host = host?.0;
    query_with_simulator(&admin, move |transaction, _, simulator| {
        let mut services = transaction.list_host_services(&host)?;
        services.truncate(MAX_ROW_LIMIT as usize);
        Ok(json!({ "score": explain_host(simulator, host, None)?, "services": services }))
    })
    .await
}

pub(crate) async fn list_services(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<ScoreSearchParams>,
) -> ApiResult {
    let ScoreSearchParams { q, limit } = params?.0;
    let filter = catalog::ServiceFilter { query: q, ..catalog::ServiceFilter::default() };
    run_query(
        &admin,
        ReportQuery::Shortlist { filter, limit: validate_row_limit(limit)?, purpose: RankingPurpose::List },
    )
    .await
}

pub(crate) async fn list_routes(State(admin): AdminStateExtractor) -> ApiResult {
    query_with_simulator(&admin, |_, policy, simulator| {
        // The path is redacted because some services take an API key in it.
        let describe_endpoint = |RouteEndpoint { origin, path, .. }: &RouteEndpoint| {
            let score = explain_host(simulator, origin.host().clone(), None)?;
            Ok(json!({ "url": format!("{origin}{}", redact_path(path)), "score": score }))
        };
        let describe_route = |FallbackRoute { name, endpoints, safe_to_replay, timeout, .. }: &FallbackRoute| {
            let endpoints = endpoints.iter().map(describe_endpoint).collect::<SqlResult<Value>>()?;
            Ok(json!({ "name": name, "safe_to_replay": safe_to_replay, "timeout": timeout.to_string(), "endpoints": endpoints }))
        };
        policy.routes.groups.iter().map(describe_route).collect()
    })
    .await
}

/// Runs `build_response` in a read transaction, with a simulator for the default agent.
async fn query_with_simulator(
    admin: &std::sync::Arc<AdminState>,
    build_response: impl FnOnce(&LedgerTransaction, &Policy, &PolicySimulator) -> SqlResult<Value> + Send + 'static,
) -> ApiResult {
    let response = admin.read_ledger(|transaction, policy| {
        build_response(
            transaction,
            policy,
            &PolicySimulator::new(transaction, policy, &Principal::default(), Timestamp::now()),
        )
    });
    response.await.map(Json)
}
