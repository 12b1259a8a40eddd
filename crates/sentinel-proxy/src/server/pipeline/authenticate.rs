//! The first stage: finds the origin that a request is for, and the agent that sent it.

use std::{borrow::Cow, sync::Arc};

use base64::prelude::*;
use http::{
    HeaderValue,
    header::{HOST, PROXY_AUTHORIZATION, VIA},
    request::Parts,
    uri::{Authority, Scheme},
};
use sentinel_config::ResolvedConfig;
use sentinel_core::{
    host::{Host, HostPort, HttpOrigin},
    policy::Policy,
};
use sentinel_ledger::Principal;
use sentinel_net::transport::copy_header_value;
use sentinel_util::sync::lock;

use crate::server::{
    connection::{ClientSession, SessionTarget},
    context::OriginAccess,
    error_response::ProxyError,
    listener::IngressMode,
};

/// The agent and the origin of a request.
pub(in crate::server) enum RequestIdentity {
    /// The agent, origin and policy match the connection's previous request, so the host rules have been applied.
    Cached(Arc<OriginAccess>),
    /// The host rules have yet to be applied.
    New(NewIdentity),
}

/// An authenticated agent, and the origin that it requests.
pub(in crate::server) struct NewIdentity {
    pub(super) config: Arc<ResolvedConfig>,
    pub(super) principal: Principal,
    pub(super) origin: HttpOrigin,
    pub(super) cache_key: AccessCacheKey,
}

/// The access of a connection's previous request.
pub(in crate::server) struct CachedAccess {
    pub(super) key: AccessCacheKey,
    pub(super) access: Arc<OriginAccess>,
}

/// What a cached access depends on, besides its policy and its origin.
pub(super) struct AccessCacheKey {
    credentials: Option<HeaderValue>,
    /// The version of the set of open runs, which decides whose budgets a request counts against.
    run_generation: Option<u64>,
}

/// Identifies the origin and the agent of the request with `head`.
pub(super) fn authenticate(session: &ClientSession, head: &Parts) -> Result<RequestIdentity, ProxyError> {
    let (origin, credentials) = match &session.target {
        SessionTarget::Tunnel { origin, credentials } => (Cow::Borrowed(origin), credentials.as_ref()),
        SessionTarget::AbsoluteUri => {
            check_for_loop(session, head)?;
            (Cow::Owned(parse_uri_origin(head)?), head.headers.get(PROXY_AUTHORIZATION))
        }
        SessionTarget::HostHeader { port } => (Cow::Owned(parse_host_origin(session, head, *port)?), None),
    };
    let run_generation = session.listener.run_access.as_ref().map(|run_access| run_access.runs.generation());
    let config = session.proxy.admission.policy.current();

    if let Some(CachedAccess { key, access }) = &*lock(&session.cached_access)
        && Arc::ptr_eq(&access.config, &config)
        && access.origin == *origin
        && key.run_generation == run_generation
        && key.credentials.as_ref() == credentials
    {
        return Ok(RequestIdentity::Cached(access.clone()));
    }
    Ok(RequestIdentity::New(NewIdentity {
        principal: authenticate_client(session, &config.policy, credentials)?,
        config: Arc::clone(&config),
        origin: origin.into_owned(),
        cache_key: AccessCacheKey { credentials: credentials.map(copy_header_value), run_generation },
    }))
}

/// Returns the principal that the `Proxy-Authorization` value `credentials` identifies on `session`.
pub(in crate::server) fn authenticate_client(
    session: &ClientSession,
    policy: &Policy,
    credentials: Option<&HeaderValue>,
) -> Result<Principal, ProxyError> {
    let credentials = credentials.and_then(BasicCredentials::parse);
    let principal = match &session.listener.run_access {
        Some(run_access) => {
            run_access.runs.resolve_principal(credentials.as_ref().map(|credentials| credentials.token.as_str()))
        }
        None if policy.agents.is_empty() => session.is_peer_trusted.then(Principal::default),
        None => credentials.and_then(|credentials| credentials.verify(policy)),
    };
    principal.ok_or(ProxyError::AuthenticationRequired)
}

/// Fails if the `Via` header of `head` shows that this proxy has already forwarded the request.
pub(in crate::server) fn check_for_loop(session: &ClientSession, head: &Parts) -> Result<(), ProxyError> {
    let names_this_proxy = |via: &HeaderValue| via.to_str().is_ok_and(|via| via.contains(&session.proxy.via_header));
    if head.headers.get_all(VIA).iter().any(names_this_proxy) { Err(ProxyError::LoopDetected) } else { Ok(()) }
}

/// Returns the origin in the absolute URL of a request to an explicit proxy.
fn parse_uri_origin(head: &Parts) -> Result<HttpOrigin, ProxyError> {
    let is_tls = head.uri.scheme() == Some(&Scheme::HTTPS);
    let authority = match head.uri.authority() {
        Some(authority) if is_tls || head.uri.scheme() == Some(&Scheme::HTTP) => authority.as_str(),
        _ => {
            return Err(ProxyError::bad_request(
                "This is a proxy. Send it CONNECT or a whole http:// or https:// URL, for example through HTTPS_PROXY.",
            ));
        }
    };
    if authority.contains('@') {
        return Err(ProxyError::bad_request("The URL contains credentials, which belong in a header."));
    }
    Ok(HttpOrigin { endpoint: HostPort::parse(authority, Some(HttpOrigin::default_port(is_tls)))?, is_tls })
}

/// Returns the origin of a request on a connection without TLS that was captured on `port`.
fn parse_host_origin(session: &ClientSession, head: &Parts, port: u16) -> Result<HttpOrigin, ProxyError> {
    let authority = head.uri.authority().map(Authority::as_str).or_else(|| head.headers.get(HOST)?.to_str().ok());
    let authority = authority.ok_or_else(|| ProxyError::bad_request("The request has no Host header."))?;
    let host = HostPort::parse(authority, Some(port))?.host;
    if matches!(session.listener.ingress_mode, IngressMode::LocalPort { .. }) && !host.is_localhost() {
        return Err(ProxyError::Misdirected(HostPort { host: Host::Name("localhost".into()), port }));
    }
    Ok(HttpOrigin { endpoint: HostPort { host, port }, is_tls: false })
}

/// The user name and password of Basic authentication.
struct BasicCredentials {
    agent_name: String,
    token: String,
}

impl BasicCredentials {
    fn parse(header: &HeaderValue) -> Option<Self> {
        let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
        let (agent_name, token) = decoded.split_once(':')?;
        Some(Self { agent_name: agent_name.to_owned(), token: token.to_owned() })
    }

    /// Returns the agent's principal if `policy` lists the agent with this token.
    fn verify(&self, policy: &Policy) -> Option<Principal> {
        let (agent, settings) = policy.agents.get_key_value(&self.agent_name.parse().ok()?)?;
        let is_valid = settings.token.as_ref()?.matches(self.token.as_bytes());
        is_valid.then(|| Principal { agent: agent.clone(), runs: Vec::new() })
    }
}
