//! Requests for an endpoint of a route.
//!
//! An unpaid request is tried at one endpoint after another until one serves it. A paid request is sent only to the
//! endpoint whose challenge it pays. Each endpoint has its own context, with which the usual stages run.

mod attempt;
mod endpoint_selection;
mod fallback;
mod state;

use http::header::CONTENT_TYPE;
use sentinel_core::{
    policy::RouteMatch,
    refusal::RefusalCode,
    route::cross_origin::{detect_possible_secret, is_origin_bound},
};
use sentinel_net::upstream::UpstreamRequestKind;

use self::attempt::{RouteAttempt, RoutedRequest};
pub(super) use self::state::RouterState;
use super::{
    body::{BufferedBody, InspectedBody, create_unknown_purchase, get_whole_body},
    context::RequestContext,
    error_response::ProxyResult,
    payment_request::find_header_credential,
    pipeline::{admit::admit, inspect_response::inspect_response, send::send, settle::settle},
};

/// The size limit for checking a body for secrets. A longer body is sent only to the requested endpoint.
const MAX_FALLBACK_BODY_BYTES: usize = 32 << 20;

/// Selects the endpoint of `route_match` for an inspected request with `body`, and runs the remaining stages there.
pub(super) async fn forward_request(
    context: &RequestContext<'_>,
    route_match: RouteMatch<'_>,
    body: Option<InspectedBody>,
) -> ProxyResult {
    let whole_body = get_whole_body(body.as_ref());
    let purchase = match &whole_body {
        Some(whole_body) => context.identify_purchase(whole_body).await,
        None => create_unknown_purchase(),
    };
    let request = RoutedRequest::new(context, route_match, purchase);
    let has_embedded_payment = body.as_ref().is_some_and(InspectedBody::needs_decision);
    let may_cross_origin =
        whole_body.as_ref().is_some_and(|whole_body| can_cross_origin(&request, whole_body, has_embedded_payment));
    let mut attempts = request.build_attempts(may_cross_origin);

    let payment = find_header_credential(&context.head.headers).transpose();
    let is_paid = payment.is_some();
    if let Some(whole_body) = whole_body
        && !is_paid
        && attempts.len() > 1
    {
        return fallback::forward_with_fallback(&request, attempts, whole_body).await;
    }

    let endpoint_index = match payment {
        Some(Ok(credential)) => endpoint_selection::select_endpoint(&request, &credential).await,
        _ => Some(route_match.endpoint_index),
    };
    let attempt_index = attempts.iter().position(|attempt| Some(attempt.endpoint_index) == endpoint_index);
    if attempt_index.is_none() {
        let refusal = RefusalCode::ChallengeNotSeen.with_message(match endpoint_index {
            Some(_) => "This payment is for another endpoint of the route, which this request may not go to.",
            None => "No endpoint of this route has been seen to ask for this payment.",
        });
        // Monitor mode lets the payment continue to the requested endpoint, which is the first.
        context.gate().handle_unpriced_payment(&attempts[0].context.build_request_info(), refusal).await?;
    }
    let mut attempt = attempts.swap_remove(attempt_index.unwrap_or(0));
    let result = forward_to_endpoint(&mut attempt.context, body).await;
    attempt.update_circuit_breaker(result.as_ref().map(|response| response.status()), is_paid);
    Ok(attempt.rewrite_response(result?))
}

async fn forward_to_endpoint(context: &mut RequestContext<'_>, body: Option<InspectedBody>) -> ProxyResult {
    let request = admit(context, body).await?;
    let mut exchange = send(context, request).await?;
    inspect_response(context, &mut exchange).await?;
    Ok(settle(context, exchange))
}

/// Returns whether `request`, with `body`, may be sent to other endpoints than the requested one.
fn can_cross_origin(request: &RoutedRequest<'_>, body: &BufferedBody, has_embedded_payment: bool) -> bool {
    let RequestContext { head, inspection, .. } = request.context;
    // MCP keeps its session and its challenges at one server, and an embedded payment has no challenge to match.
    if inspection.kind != UpstreamRequestKind::Standard
        || inspection.expects_rpc_response
        || inspection.head_payment.is_checkout
        || has_embedded_payment
        || is_origin_bound(head)
    {
        return false;
    }
    let route = request.route_match.route;
    let content = body.decode(&head.headers, MAX_FALLBACK_BODY_BYTES);
    let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let query = request.fallback_query.as_deref();
    let Some(reason) = detect_possible_secret(route, query, content_type, content.as_deref()) else { return true };
    let route = &route.name;
    tracing::info!(event = "not_routed", route, "route  {route}: a request has no fallback, as {reason}.");
    false
}
