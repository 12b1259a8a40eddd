//! The stages of a request, which [`run_stages`] lists in order.
//!
//! | Stage | What it does |
//! |---|---|
//! | [`authenticate`](mod@authenticate) | Finds the origin and the agent |
//! | [`network_rules`](mod@network_rules) | Applies the host rules and the request rate limit |
//! | [`inspect_request`](mod@inspect_request) | Removes the proxy's own headers, and buffers and scans the body |
//! | [`admit`](mod@admit) | Reserves a payment in the ledger, and applies model budgets |
//! | [`send`](mod@send) | Consumes the permit and sends the request upstream |
//! | [`inspect_response`](mod@inspect_response) | Filters the offers of a 402, and lets the wallet pay it |
//! | [`settle`](mod@settle) | Attaches the payment to the response body, whose end records the outcome |
//! | [`log`](mod@log) | Records each upstream attempt, denial and failure, when the other stages report it |
//!
//! Every rare path is boxed, so that the future of an ordinary request does not include its state.

pub(super) mod admit;
pub(super) mod authenticate;
mod inspect_request;
pub(super) mod inspect_response;
pub(super) mod log;
pub(super) mod network_rules;
pub(super) mod send;
pub(super) mod settle;

use std::sync::Arc;

use http::{Method, Request, Response, request::Parts};
use sentinel_net::{transport::BoxBody, upstream::InformationalSink};

use self::{
    admit::admit, authenticate::authenticate, inspect_request::inspect_request, inspect_response::inspect_response,
    network_rules::apply_network_rules, send::send, settle::settle,
};
use super::{
    body::ResponseBody,
    connection::ClientSession,
    context::RequestContext,
    error_response::{ProxyError, ProxyResult},
    route, tunnel,
};

/// Returns the response to a `request` on `session`. Any 1xx responses go to `informational_sink` first.
pub(super) async fn handle_request(
    session: &ClientSession,
    request: Request<Option<BoxBody>>,
    informational_sink: Arc<dyn InformationalSink>,
) -> Response<ResponseBody> {
    let (head, body) = request.into_parts();
    let result = match head.method {
        Method::CONNECT => Box::pin(tunnel::handle_connect(session, head)).await,
        _ => run_stages(session, head, body, informational_sink).await,
    };
    result.unwrap_or_else(ProxyError::into_response)
}

async fn run_stages(
    session: &ClientSession,
    head: Parts,
    body: Option<BoxBody>,
    informational_sink: Arc<dyn InformationalSink>,
) -> ProxyResult {
    let identity = authenticate(session, &head)?;
    let (access, authority) = apply_network_rules(session, identity, &head)?;
    let mut context = RequestContext::new(session, access, head, authority, informational_sink);

    let result = async {
        let body = inspect_request(&mut context, body).await?;
        if let Some(route_match) = context.match_route() {
            // A route runs the remaining stages with the context of each endpoint that it tries.
            return Box::pin(route::forward_request(&context, route_match, body)).await;
        }
        let request = admit(&mut context, body).await?;
        let mut exchange = send(&context, request).await?;
        inspect_response(&mut context, &mut exchange).await?;
        Ok(settle(&context, exchange))
    }
    .await;
    result.or_else(|error| error.adapt_to_request(&context))
}
