//! Tries an unpaid request at the endpoints of its route, in order of rank, until one serves it.

use std::time::Instant;

use http::StatusCode;
use sentinel_core::{
    policy::PolicyDuration,
    refusal::PolicyDecision,
    route::{EndpointAttemptResult, EndpointRank},
};
use sentinel_net::upstream::UpstreamError;

use super::{RouteAttempt, RoutedRequest};
use crate::server::{
    body::BufferedBody,
    error_response::{ProxyError, ProxyResult},
    offer_filter::{self, FreeAccess},
    pipeline::{
        admit::admit_unpaid_request,
        inspect_response::inspect_response,
        log::{self, UpstreamAttempt},
        send::{Exchange, send},
        settle::settle,
    },
};

type SendResult = Result<Exchange, ProxyError>;

/// An attempt that has been sent, and whose result may be the one that the client receives.
struct Candidate<'a> {
    attempt: RouteAttempt<'a>,
    result: SendResult,
    /// `Allow` if `result` is final, `ApprovalRequired` if the owner could approve the payment, and otherwise `Block`.
    decision: PolicyDecision,
}

/// The reason that an endpoint did not serve the request.
struct Rejection {
    decision: PolicyDecision,
    /// A status or an error code, for the log.
    reason: String,
}

/// Sends `request` with `body` to each of `attempts` until one serves it. If none does, the client gets the result of
/// an endpoint that the owner could approve, or else of the first.
pub(super) async fn forward_with_fallback(
    request: &RoutedRequest<'_>,
    attempts: Vec<RouteAttempt<'_>>,
    body: BufferedBody,
) -> ProxyResult {
    let route = request.route_match.route;
    let attempt_count = attempts.len();
    let mut best_candidate: Option<Candidate> = None;
    let mut free_access = FreeAccess::default();
    for (index, mut attempt) in rank_attempts(request, attempts).await.into_iter().enumerate() {
        let has_next = index + 1 < attempt_count;
        let mut result = send_attempt(&mut attempt, &body, route.timeout, has_next).await;
        attempt.update_circuit_breaker(result.as_ref().map(|exchange| exchange.response.status()), false);

        let rejection = find_rejection(&attempt, &mut result, &mut free_access).await;
        if let Some(Rejection { reason, .. }) = &rejection
            && has_next
        {
            let route = &route.name;
            let origin = &attempt.endpoint.origin;
            tracing::info!(event = "fallback", route, %origin, reason, "route  {route}: skipped {origin} ({reason})");
        }
        let decision = rejection.map_or(PolicyDecision::Allow, |rejection| rejection.decision);
        if best_candidate.as_ref().is_none_or(|candidate| decision < candidate.decision) {
            best_candidate = Some(Candidate { attempt, result, decision });
        }
        if decision == PolicyDecision::Allow {
            break;
        }
    }

    let Candidate { mut attempt, result, .. } = best_candidate.expect("a route has at least one endpoint");
    if !attempt.is_requested()
        && let Some(route_context) = &mut attempt.context.route
    {
        route_context.requested_free_access = Some(free_access);
    }
    if attempt.context.access.config.wallet.is_some() {
        attempt.context.replay_body = Some(body);
    }
    finish_attempt(request, attempt, result?).await
}

/// Sorts `attempts` by their undelivered payments, circuit breakers and scores.
async fn rank_attempts<'a>(request: &RoutedRequest<'_>, attempts: Vec<RouteAttempt<'a>>) -> Vec<RouteAttempt<'a>> {
    let proxy = &request.context.session.proxy;
    let request_infos = attempts.iter().map(|attempt| attempt.context.build_request_info()).collect();
    let ledger_ranks = proxy.admission.load_endpoint_ranks(request_infos).await;

    let mut ranked_attempts = Vec::with_capacity(attempts.len());
    for (attempt, ledger_rank) in attempts.into_iter().zip(ledger_ranks) {
        let is_circuit_open =
            !proxy.router.with_breaker(attempt.endpoint, |breaker| breaker.allow_request(Instant::now()));
        let rank = EndpointRank { is_requested: attempt.is_requested(), is_circuit_open, ..ledger_rank };
        ranked_attempts.push((rank, attempt));
    }
    ranked_attempts.sort_by_key(|(rank, _)| rank.to_sort_key());
    ranked_attempts.into_iter().map(|(_, attempt)| attempt).collect()
}

/// Admits and sends `attempt` with a copy of `body`. `timeout` applies only if the request can fail over.
async fn send_attempt(
    attempt: &mut RouteAttempt<'_>,
    body: &BufferedBody,
    timeout: PolicyDuration,
    has_next: bool,
) -> SendResult {
    let body = body.to_body(&mut attempt.context.head.headers);
    let attempt = &*attempt;
    let exchange = async {
        let request = admit_unpaid_request(&attempt.context, body).await?;
        send(&attempt.context, request).await
    };
    let timeout_error = async {
        tokio::time::sleep(timeout.duration()).await;
        if !has_next || !attempt.should_fail_over(describe_failure(attempt)) {
            std::future::pending::<()>().await;
        }
        let timed_out = UpstreamAttempt { latency: timeout.duration(), is_paid: false, is_payment_sent: false };
        log::report_failed_attempt(&attempt.context, timed_out, UpstreamError::ResponseTimeout(timeout))
    };
    tokio::select! {
        biased;
        result = exchange => result,
        error = timeout_error => Err(error),
    }
}

/// Returns `None` if the `result` of `attempt` is final. A 402 from the requested endpoint also sets `free_access`.
async fn find_rejection(
    attempt: &RouteAttempt<'_>,
    result: &mut SendResult,
    free_access: &mut FreeAccess,
) -> Option<Rejection> {
    let context = &attempt.context;
    let attempt_result = match result {
        Ok(Exchange { response, .. }) if response.status() == StatusCode::PAYMENT_REQUIRED => {
            if attempt.is_requested() {
                *free_access = FreeAccess::parse(&context.head.headers, response).await;
            }
            let request_info = context.build_request_info();
            let preview =
                offer_filter::preview_offers(context.gate(), &request_info, context.head.uri.query(), response);
            let refusal = preview.await.err()?;
            return Some(Rejection { decision: refusal.decision(), reason: refusal.code.as_str().into() });
        }
        Ok(exchange) => EndpointAttemptResult::Responded(exchange.response.status()),
        Err(_) => describe_failure(attempt),
    };
    if !attempt.should_fail_over(attempt_result) {
        return None;
    }
    let reason = match result {
        Ok(exchange) => exchange.response.status().as_str().into(),
        Err(ProxyError::Upstream { error, .. }) => error.code().into(),
        Err(ProxyError::Refused(refusal)) => refusal.code.as_str().into(),
        Err(_) => "failed".into(),
    };
    Some(Rejection { decision: PolicyDecision::Block, reason })
}

fn describe_failure(attempt: &RouteAttempt<'_>) -> EndpointAttemptResult {
    EndpointAttemptResult::Failed { may_have_been_sent: attempt.context.send_tracker.has_started_writing() }
}

/// Runs the response stages on the selected `attempt`, and records which endpoint's offers the agent receives.
async fn finish_attempt(
    request: &RoutedRequest<'_>,
    mut attempt: RouteAttempt<'_>,
    mut exchange: Exchange,
) -> ProxyResult {
    let was_challenged = exchange.response.status() == StatusCode::PAYMENT_REQUIRED;
    let result = inspect_response(&mut attempt.context, &mut exchange).await;
    let context = &attempt.context;
    let result = result.map(|()| settle(context, exchange));

    let outcome = result.as_ref().map(|response| response.status());
    if matches!(outcome, Ok(StatusCode::PAYMENT_REQUIRED)) {
        let offers = context.gate().list_offered_terms(&context.build_request_info(), context.head.uri.query());
        context.session.proxy.router.record_forwarded_offers(request.build_offer_key(), attempt.endpoint, offers);
    } else if was_challenged {
        // The wallet has paid the challenge.
        attempt.update_circuit_breaker(outcome, true);
    }
    Ok(attempt.rewrite_response(result?))
}
