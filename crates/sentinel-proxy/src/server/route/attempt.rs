//! A request on a route, and the form in which it is sent to each endpoint.

use std::{hash::Hash, sync::Arc, time::Instant};

use alloy_primitives::B256;
use http::{
    HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header::HOST, request::Parts, uri::Authority,
};
use sentinel_core::{
    payment::{headers::find_payment_header, purchase::PurchaseId},
    policy::{RouteEndpoint, RouteMatch},
    route::{
        EndpointAttemptResult,
        cross_origin::{
            is_forwardable_request_header, is_forwardable_response_header, rewrite_location_header,
            strip_withheld_parameters,
        },
    },
};
use sentinel_net::{
    transport::copy_headers_except,
    upstream::{UpstreamError, fetch::NoopInformationalSink},
};

use crate::{
    gate::compute_sha256,
    server::{
        body::ResponseBody,
        context::{HeadPayment, OriginAccess, RequestContext, RouteEndpointContext},
        error_response::ProxyError,
    },
};

const SERVED_BY_HEADER: HeaderName = HeaderName::from_static("sentinel-served-by");
const ROUTE_HEADER: HeaderName = HeaderName::from_static("sentinel-route");

/// The parts of a request that are the same at every endpoint of its route.
pub(super) struct RoutedRequest<'a> {
    /// The request as the client sent it.
    pub(super) context: &'a RequestContext<'a>,
    pub(super) route_match: RouteMatch<'a>,
    /// The part of the query that may be sent to another host.
    pub(super) fallback_query: Option<String>,
    /// Identifies the purchase across endpoints, so that an undelivered purchase is not paid for again at another.
    route_hash: B256,
}

impl<'a> RoutedRequest<'a> {
    pub(super) fn new(context: &'a RequestContext<'a>, route_match: RouteMatch<'a>, purchase: PurchaseId) -> Self {
        let RouteMatch { route, path_suffix, .. } = route_match;
        let fallback_query = strip_withheld_parameters(route, context.head.uri.query());
        let query = fallback_query.as_deref().unwrap_or_default();
        let description = format!("{} {}{path_suffix}?{query}", purchase.get_digest(), route.name);
        Self { context, route_match, fallback_query, route_hash: compute_sha256(description.as_bytes()) }
    }

    /// Returns the key under which the offers that were forwarded for this request are cached.
    pub(super) fn build_offer_key(&self) -> impl Hash {
        let RequestContext { access, head, .. } = self.context;
        (&access.principal.agent, &head.method, &access.origin, head.uri.path(), head.uri.query())
    }

    /// Returns an attempt for each endpoint that the request may be sent to, starting with the requested one. Without
    /// `may_cross_origin`, only the requested endpoint is included.
    pub(super) fn build_attempts(&self, may_cross_origin: bool) -> Vec<RouteAttempt<'a>> {
        let mut attempts: Vec<_> = (0..self.route_match.route.endpoints.len())
            .filter(|index| may_cross_origin || *index == self.route_match.endpoint_index)
            .filter_map(|index| self.build_attempt(index))
            .collect();
        attempts.sort_by_key(|attempt| !attempt.is_requested());
        attempts
    }

    /// Returns `None` if the request may not be sent to the endpoint at `endpoint_index`.
    fn build_attempt(&self, endpoint_index: usize) -> Option<RouteAttempt<'a>> {
        let requested = self.context;
        let endpoint = &self.route_match.route.endpoints[endpoint_index];
        let access = Arc::new(self.authorize_endpoint(endpoint)?);
        let mut inspection = requested.inspection.clone();
        let mut context = if endpoint_index == self.route_match.endpoint_index {
            let sink = requested.informational_sink.clone();
            RequestContext::new(requested.session, access, requested.head.clone(), requested.authority.clone(), sink)
        } else {
            let authority = access.authority.clone();
            let head = self.build_fallback_head(endpoint, &authority)?;
            inspection.head_payment = HeadPayment::from_head(&head);
            RequestContext::new(requested.session, access, head, authority, Arc::new(NoopInformationalSink))
        };
        context.inspection = inspection;

        let credential = match endpoint.build_credential_header().ok()? {
            // A server responds to TRACE with the request's headers, which would reveal the credential.
            Some(value) if requested.head.method != Method::TRACE => Some((endpoint.header.clone(), value)),
            _ => None,
        };
        context.route = Some(Box::new(RouteEndpointContext { credential, requested_free_access: None }));
        Some(RouteAttempt { context, endpoint, endpoint_index, route_match: self.route_match })
    }

    /// Returns the agent's access to `endpoint` for this one request, if the host rules allow it.
    fn authorize_endpoint(&self, endpoint: &RouteEndpoint) -> Option<OriginAccess> {
        let OriginAccess { config, principal, origin, .. } = &*self.context.access;
        if endpoint.origin != *origin && config.policy.network.check_host(endpoint.origin.host()).is_err() {
            return None;
        }
        let mut access =
            OriginAccess::new(self.context.session, config.clone(), principal.clone(), endpoint.origin.clone());
        access.route_hash = Some(self.route_hash);
        // The body was scanned for payments under the rules of the requested host.
        (access.meters_rpc() == self.context.access.meters_rpc()).then_some(access)
    }

    /// Returns the head for the fallback `endpoint` at `authority`, with only the headers that may cross origins.
    fn build_fallback_head(&self, endpoint: &RouteEndpoint, authority: &Authority) -> Option<Parts> {
        let original = &self.context.head;
        let (mut head, ()) = Request::new(()).into_parts();
        head.method = original.method.clone();
        head.version = original.version;
        head.extensions = original.extensions.clone();

        let path = [&endpoint.path, self.route_match.path_suffix].concat();
        let query = self.fallback_query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
        head.uri = Uri::try_from(format!("{}{query}", if path.is_empty() { "/" } else { &path })).ok()?;

        head.headers.insert(HOST, authority.as_str().parse().ok()?);
        let payment = find_payment_header(&original.headers).ok().flatten();
        for (name, value) in &original.headers {
            let is_payment = payment.is_some_and(|payment| std::ptr::eq(payment, value));
            if is_payment || is_forwardable_request_header(self.route_match.route, name) {
                head.headers.append(name, value.clone());
            }
        }
        Some(head)
    }
}

/// A request as it is sent to one endpoint.
pub(super) struct RouteAttempt<'a> {
    pub(super) context: RequestContext<'a>,
    pub(super) endpoint: &'a RouteEndpoint,
    pub(super) endpoint_index: usize,
    route_match: RouteMatch<'a>,
}

impl RouteAttempt<'_> {
    /// Returns whether this is the endpoint that the client requested.
    pub(super) fn is_requested(&self) -> bool {
        self.endpoint_index == self.route_match.endpoint_index
    }

    /// Returns whether the route lets the request move to another endpoint after `result`.
    pub(super) fn should_fail_over(&self, result: EndpointAttemptResult) -> bool {
        result.should_fail_over(self.route_match.route, &self.context.head.method, self.is_requested())
    }

    /// Reports `outcome` to the endpoint's circuit breaker. Sentinel's refusals and the agent's errors do not count.
    pub(super) fn update_circuit_breaker(&self, outcome: Result<StatusCode, &ProxyError>, is_paid: bool) {
        self.context.session.proxy.router.with_breaker(self.endpoint, |breaker| match outcome {
            Ok(status) if EndpointAttemptResult::Responded(status).is_outage() => {
                breaker.record_failure(is_paid, Instant::now());
            }
            Ok(StatusCode::PAYMENT_REQUIRED) => breaker.record_challenge(),
            Ok(status) if !status.is_client_error() => breaker.record_success(),
            Err(ProxyError::Upstream {
                error: UpstreamError::RequestBody(_) | UpstreamError::BufferLimit(_), ..
            }) => {}
            Err(ProxyError::Upstream { is_payment_sent, .. }) => {
                breaker.record_failure(*is_payment_sent, Instant::now())
            }
            _ => {}
        });
    }

    /// Names the endpoint and the route in `response`. From a fallback's response it also removes the state that the
    /// client would store under the requested host.
    pub(super) fn rewrite_response(&self, mut response: Response<ResponseBody>) -> Response<ResponseBody> {
        let RouteMatch { route, endpoint_index: requested_index, .. } = self.route_match;
        let headers = response.headers_mut();
        if !self.is_requested() {
            *headers = copy_headers_except(headers, |name| !is_forwardable_response_header(name));
            rewrite_location_header(
                headers,
                self.endpoint,
                self.context.head.uri.path(),
                &route.endpoints[requested_index],
            );
        }
        let to_value = |text: &str| HeaderValue::from_str(text).expect("origins and route names are visible ASCII");
        headers.insert(SERVED_BY_HEADER, to_value(&self.endpoint.origin.to_string()));
        headers.insert(ROUTE_HEADER, to_value(&route.name));
        response
    }
}
