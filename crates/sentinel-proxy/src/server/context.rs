//! The state that the stages of one request share.

use std::sync::{Arc, OnceLock};

use alloy_primitives::B256;
use http::{HeaderName, HeaderValue, Method, Uri, Version, request::Parts, uri::Authority};
use sentinel_config::ResolvedConfig;
use sentinel_core::{
    host::HttpOrigin,
    payment::{headers::find_payment_header, purchase::PurchaseId, unsigned::is_checkout_path},
    policy::RouteMatch,
};
use sentinel_ledger::{Principal, RequestInfo};
use sentinel_net::upstream::{ConnectionPool, InformationalSink, SendTracker, UpstreamRequestKind};

use super::{body::BufferedBody, connection::ClientSession, offer_filter::FreeAccess, rpc_request::RpcRequest};
use crate::gate::{AdmissionController, DisconnectProbe, decision_inputs::normalize_path};

/// The length of the shortest checkout path. Checking it spares most requests the normalization of their path.
const MIN_CHECKOUT_PATH_BYTES: usize = "/checkout_sessions/x/complete".len();

/// One request to one origin. Each field is set by one stage and read by the later ones.
///
/// A request on a route has one more context for each endpoint that it may be sent to.
pub(super) struct RequestContext<'a> {
    pub(super) session: &'a ClientSession,
    pub(super) access: Arc<OriginAccess>,
    /// The request head. The stages edit it into the head that is sent upstream.
    pub(super) head: Parts,
    /// The origin as the client spelled it.
    pub(super) authority: Authority,
    /// Passes 1xx responses to the client.
    pub(super) informational_sink: Arc<dyn InformationalSink>,
    /// What request inspection found.
    pub(super) inspection: RequestInspection,
    /// Set in the context of a route's endpoint.
    pub(super) route: Option<Box<RouteEndpointContext>>,
    /// The body, if the wallet may have to send the request again with a payment. Admission sets it.
    pub(super) replay_body: Option<BufferedBody>,
    /// The progress of the request if it is sent without a payment. A payment has a tracker of its own.
    pub(super) send_tracker: SendTracker,
}

/// The facts about a request that the inspection stage establishes.
#[derive(Clone)]
pub(super) struct RequestInspection {
    pub(super) kind: UpstreamRequestKind,
    pub(super) head_payment: HeadPayment,
    /// Whether the body is an MCP tool call or an A2A message, whose response may contain a challenge.
    pub(super) expects_rpc_response: bool,
    /// The tool call or A2A message, if it is the only one in the body.
    pub(super) rpc_request: Option<Arc<RpcRequest>>,
    /// The reason that a mandate in the headers cannot be used.
    pub(super) mandate_warning: Option<String>,
    /// The hash of a body without an embedded payment, which is computed when it is first needed.
    purchase_id: OnceLock<PurchaseId>,
}

/// The indicators of a payment in a request head.
#[derive(Clone, Copy, Default)]
pub(super) struct HeadPayment {
    /// Whether there is a payment header. One that is ambiguous counts, so that the gate sees it.
    pub(super) has_header: bool,
    /// Whether the request completes a checkout.
    pub(super) is_checkout: bool,
}

/// The part of a context that exists only for an endpoint of a route.
pub(super) struct RouteEndpointContext {
    /// The owner's credential for this endpoint.
    pub(super) credential: Option<(HeaderName, HeaderValue)>,
    /// For a fallback endpoint, the sign-in options in the 402 of the requested endpoint. A client signs in only to
    /// the host that it requested, so it cannot use the fallback's sign-in options.
    pub(super) requested_free_access: Option<FreeAccess>,
}

impl<'a> RequestContext<'a> {
    /// Creates the context of a request that has not been inspected.
    pub(super) fn new(
        session: &'a ClientSession,
        access: Arc<OriginAccess>,
        head: Parts,
        authority: Authority,
        informational_sink: Arc<dyn InformationalSink>,
    ) -> Self {
        Self {
            session,
            access,
            head,
            authority,
            informational_sink,
            inspection: RequestInspection {
                kind: UpstreamRequestKind::Standard,
                head_payment: HeadPayment::default(),
                expects_rpc_response: false,
                rpc_request: None,
                mandate_warning: None,
                purchase_id: OnceLock::new(),
            },
            route: None,
            replay_body: None,
            send_tracker: SendTracker::default(),
        }
    }

    pub(super) fn gate(&self) -> &'a AdmissionController {
        &self.session.proxy.admission
    }

    /// Returns the route that has an endpoint at the request's URL.
    pub(super) fn match_route(&self) -> Option<RouteMatch<'_>> {
        if !self.access.has_routes {
            return None;
        }
        self.access.config.policy.routes.match_request(&self.access.origin, self.head.uri.path())
    }

    /// Returns the request as the gate and the ledger describe it.
    pub(super) fn build_request_info(&self) -> Arc<RequestInfo> {
        self.access.build_request_info(&self.head.method, &self.head.uri)
    }

    /// Returns the purchase that `body` identifies. It must be this request's body, and have no embedded payment.
    pub(super) async fn identify_purchase(&self, body: &BufferedBody) -> PurchaseId {
        if let Some(purchase_id) = self.inspection.purchase_id.get() {
            return *purchase_id;
        }
        let purchase_id = body.identify_purchase(&self.head.headers).await;
        *self.inspection.purchase_id.get_or_init(|| purchase_id)
    }

    /// Returns a probe for an HTTP/1 client, which abandons a request only by closing its connection. An HTTP/2 client
    /// needs none, because resetting its stream cancels the request.
    pub(super) fn create_disconnect_probe(&self) -> Option<DisconnectProbe> {
        if self.head.version == Version::HTTP_2 {
            return None;
        }
        let socket = self.session.socket.clone();
        Some(Arc::new(move || socket.is_disconnected()))
    }
}

impl HeadPayment {
    pub(super) fn from_head(head: &Parts) -> Self {
        let path = head.uri.path();
        Self {
            has_header: !matches!(find_payment_header(&head.headers), Ok(None)),
            is_checkout: head.method == Method::POST
                && path.len() >= MIN_CHECKOUT_PATH_BYTES
                && is_checkout_path(&normalize_path(path)),
        }
    }

    /// Returns whether the request is a payment, regardless of its body.
    pub(super) fn is_present(self) -> bool {
        self.has_header || self.is_checkout
    }
}

/// An authenticated agent's access to an origin that the host rules allow. The requests of a connection share one
/// until the policy changes.
pub(super) struct OriginAccess {
    /// The policy that allowed the access.
    pub(super) config: Arc<ResolvedConfig>,
    pub(super) principal: Principal,
    pub(super) origin: HttpOrigin,
    /// The normalized spelling of `origin`.
    pub(super) authority: Authority,
    pub(super) pool: Arc<ConnectionPool>,
    /// Whether a route has an endpoint at this origin.
    has_routes: bool,
    /// For one request on a route, the hash that identifies its purchase at every endpoint.
    pub(super) route_hash: Option<B256>,
}

impl OriginAccess {
    /// Creates the access of `principal` to `origin`, which the caller has checked against the host rules of `config`.
    pub(super) fn new(
        session: &ClientSession,
        config: Arc<ResolvedConfig>,
        principal: Principal,
        origin: HttpOrigin,
    ) -> Self {
        let address_policy = session.listener.get_address_policy(&origin.endpoint);
        Self {
            pool: session.proxy.get_upstream_client(&config).get_pool(&origin, address_policy),
            authority: origin.authority().parse().expect("a normalized host and a port form an authority"),
            has_routes: config.policy.routes.has_origin(&origin),
            route_hash: None,
            config,
            principal,
            origin,
        }
    }

    /// Returns whether transactions in JSON-RPC calls to this origin count as payments.
    pub(super) fn meters_rpc(&self) -> bool {
        !self.config.policy.payments.unmetered_rpc.matches_host(self.origin.host())
    }

    /// Returns whether any model budget applies to the principal.
    pub(super) fn has_model_budget(&self) -> bool {
        self.principal.iter_model_limits(&self.config.policy).next().is_some()
    }

    /// Returns a request with `method` and `uri` as the gate and the ledger describe it.
    pub(super) fn build_request_info(&self, method: &Method, uri: &Uri) -> Arc<RequestInfo> {
        Arc::new(RequestInfo {
            principal: self.principal.clone(),
            origin: self.origin.clone(),
            http_method: method.clone(),
            path: uri.path().to_owned(),
            route_hash: self.route_hash,
        })
    }
}
