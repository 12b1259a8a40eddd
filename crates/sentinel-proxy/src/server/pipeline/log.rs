//! The log stage: records upstream attempts, network denials and upstream failures. The gate logs its own decisions.
//!
//! The other stages call it as each event occurs, because a request on a route or in wallet mode has several attempts.

use std::time::Duration;

use http::StatusCode;
use sentinel_core::{
    host::HostPort,
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::{Principal, counters::COUNTERS};
use sentinel_net::upstream::UpstreamError;

use crate::{
    gate::telemetry::RequestSample,
    server::{context::RequestContext, error_response::ProxyError},
};

/// One attempt to send a request to an origin.
#[derive(Clone, Copy)]
pub(in crate::server) struct UpstreamAttempt {
    /// The time until the response head or the failure. It is measured only if telemetry is enabled.
    pub(in crate::server) latency: Duration,
    pub(in crate::server) is_paid: bool,
    /// Whether the request has a payment that may have been written.
    pub(in crate::server) is_payment_sent: bool,
}

/// Adds the `outcome` of `attempt` to the telemetry, if the policy enables that.
pub(super) fn record_telemetry(
    context: &RequestContext<'_>,
    attempt: UpstreamAttempt,
    outcome: Result<StatusCode, &UpstreamError>,
) {
    let policy = &context.access.config.policy;
    if !policy.telemetry.enabled {
        return;
    }
    context.gate().telemetry.record_request(RequestSample {
        endpoint: &context.access.origin.endpoint,
        method: &context.head.method,
        path: context.head.uri.path(),
        is_paid: attempt.is_paid,
        is_spoofable: policy.network.is_spoofable(&context.access.origin),
        outcome,
        latency: attempt.latency,
    });
}

/// Records that `attempt` failed with `error`, and returns the error for the client.
pub(in crate::server) fn report_failed_attempt(
    context: &RequestContext<'_>,
    attempt: UpstreamAttempt,
    error: UpstreamError,
) -> ProxyError {
    record_telemetry(context, attempt, Err(&error));
    report_upstream_error(&context.access.principal, &context.access.origin.endpoint, error, attempt.is_payment_sent)
}

/// Logs and counts the `error` of a request by `principal` to `endpoint`, and returns the error for the client.
pub(in crate::server) fn report_upstream_error(
    principal: &Principal,
    endpoint: &HostPort,
    error: UpstreamError,
    is_payment_sent: bool,
) -> ProxyError {
    if let UpstreamError::Refused(refusal) = error {
        return match refusal.code {
            RefusalCode::PrivateAddress | RefusalCode::HostDenied | RefusalCode::AdminPort => {
                report_network_denial(principal, endpoint, refusal)
            }
            // The gate refused something in a streamed body, and has logged that.
            _ => ProxyError::Refused(refusal),
        };
    }
    let agent = &principal.agent;
    let host = &endpoint.host;
    COUNTERS.record_upstream_failure(error.code());
    tracing::warn!(event = "upstream_failed", %agent, %host, "failed {agent} -> {endpoint}  {error}");
    ProxyError::Upstream { endpoint: endpoint.clone(), error, is_payment_sent }
}

/// Logs and counts the `refusal` of `principal`'s access to `endpoint`, and returns the error for the client.
/// The log's event name for a network denial is `barred`.
pub(super) fn report_network_denial(principal: &Principal, endpoint: &HostPort, refusal: Refusal) -> ProxyError {
    let agent = &principal.agent;
    let host = &endpoint.host;
    let code = refusal.code.as_str();
    principal.count_refusal(host, &refusal);
    COUNTERS.record_refusal(refusal.code);
    let hint = match refusal.code {
        RefusalCode::PrivateAddress => " To allow it, list it in network.allow_private.",
        RefusalCode::HostNotAllowed => " To allow it, list it in network.allowed_domains.",
        _ => "",
    };
    tracing::info!(event = "barred", code, %agent, %host, "block  {agent} -> {endpoint}  {code}: {refusal}{hint}");
    ProxyError::Refused(refusal)
}
