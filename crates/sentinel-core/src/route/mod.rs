//! The rules for failing over from one endpoint of a route to another.

pub mod circuit_breaker;
pub mod cross_origin;

use http::{Method, StatusCode};

use crate::policy::{FallbackRoute, RouteScore};

/// The properties that determine the order in which a request tries an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointRank {
    /// Whether the client addressed this endpoint.
    pub is_requested: bool,
    /// Whether the endpoint was paid for this request and has not delivered.
    pub has_undelivered_payment: bool,
    /// Whether its circuit breaker is open.
    pub is_circuit_open: bool,
    /// The RouteScore of the endpoint's host, if available.
    pub score: Option<RouteScore>,
}

impl EndpointRank {
    /// Returns a key by which the smallest is tried first. An endpoint with an open circuit is still tried after the
    /// others fail.
    pub fn to_sort_key(self) -> impl Ord {
        (!self.has_undelivered_payment, self.is_circuit_open, !self.is_requested, std::cmp::Reverse(self.score))
    }
}

/// The result of an unpaid request at one endpoint.
#[derive(Clone, Copy, Debug)]
pub enum EndpointAttemptResult {
    /// The endpoint responded with this status.
    Responded(StatusCode),
    /// No response was received.
    Failed {
        /// Whether any part of the request may have been sent.
        may_have_been_sent: bool,
    },
}

impl EndpointAttemptResult {
    /// Returns whether the result indicates that the endpoint is unavailable.
    pub fn is_outage(self) -> bool {
        match self {
            Self::Responded(status) => status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
            Self::Failed { .. } => true,
        }
    }

    /// Returns whether to try the next endpoint of `route`. `is_requested` is whether the client addressed the endpoint
    /// that gave this result.
    pub fn should_fail_over(self, route: &FallbackRoute, method: &Method, is_requested: bool) -> bool {
        match self {
            Self::Failed { may_have_been_sent: false } | Self::Responded(StatusCode::TOO_MANY_REQUESTS) => true,
            // A fallback endpoint does not receive the agent's credentials, so its rejection does not apply to the
            // agent.
            Self::Responded(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => !is_requested,
            // PUT and DELETE are idempotent at one server, but not across two servers.
            _ => self.is_outage() && (method.is_safe() || route.safe_to_replay),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_policy;

    #[test]
    fn replays_unsafe_requests_only_if_the_route_allows() {
        let policy = parse_policy(
            "routes = [{ name = 'a', endpoints = ['https://a.test'] },
                       { name = 'b', endpoints = ['https://b.test'], safe_to_replay = true }]",
        );
        let [default_route, replayable_route] = &policy.routes.groups[..] else { panic!() };
        let build_response = |status: u16| EndpointAttemptResult::Responded(status.try_into().unwrap());
        for (attempt, expected_get, expected_put, expected_replayable_post) in [
            (EndpointAttemptResult::Failed { may_have_been_sent: false }, true, true, true),
            (build_response(429), true, true, true),
            (EndpointAttemptResult::Failed { may_have_been_sent: true }, true, false, true),
            (build_response(503), true, false, true),
            (build_response(200), false, false, false),
            (build_response(401), false, false, false),
            (build_response(404), false, false, false),
        ] {
            let requests =
                [(default_route, Method::GET), (default_route, Method::PUT), (replayable_route, Method::POST)];
            assert_eq!(
                requests.map(|(route, method)| attempt.should_fail_over(route, &method, true)),
                [expected_get, expected_put, expected_replayable_post]
            );
        }
        assert!(build_response(401).should_fail_over(default_route, &Method::POST, false));
    }

    #[test]
    fn orders_by_undelivered_payment_then_request_then_score() {
        let build_rank =
            |points| EndpointRank { score: Some(RouteScore::from_points(points)), ..EndpointRank::default() };
        let order = [
            EndpointRank { has_undelivered_payment: true, is_circuit_open: true, ..build_rank(10.0) },
            EndpointRank { is_requested: true, ..build_rank(61.0) },
            build_rank(90.0),
            build_rank(70.0),
            EndpointRank { is_requested: true, is_circuit_open: true, ..build_rank(93.0) },
        ];
        assert!(order.windows(2).all(|pair| pair[0].to_sort_key() < pair[1].to_sort_key()));
    }
}
