//! The second stage: decides whether the agent may send a request to the origin.
//!
//! The origin's addresses are checked later, when a connection is dialed.

use std::sync::Arc;

use http::{HeaderValue, header::HOST, request::Parts, uri::Authority};
use sentinel_core::{host::HostPort, policy::Policy, refusal::RefusalCode};
use sentinel_ledger::Principal;
use sentinel_net::upstream::AddressPolicy;
use sentinel_util::sync::lock;

use super::{
    authenticate::{CachedAccess, NewIdentity, RequestIdentity},
    log,
};
use crate::server::{connection::ClientSession, context::OriginAccess, error_response::ProxyError};

/// Applies the host rules and the rate limit to the request with `identity` and `head`. Returns the agent's access,
/// and the origin as the request spells it.
pub(super) fn apply_network_rules(
    session: &ClientSession,
    identity: RequestIdentity,
    head: &Parts,
) -> Result<(Arc<OriginAccess>, Authority), ProxyError> {
    let access = match identity {
        RequestIdentity::Cached(access) => access,
        RequestIdentity::New(NewIdentity { config, principal, origin, cache_key }) => {
            check_host_rules(session, &config.policy, &principal, &origin.endpoint)?;
            let access = Arc::new(OriginAccess::new(session, config, principal, origin));
            *lock(&session.cached_access) = Some(CachedAccess { key: cache_key, access: access.clone() });
            access
        }
    };
    let authority = validate_authority(&access, head)?;
    check_request_rate(session, &access.config.policy, &access.principal, &access.origin.endpoint)?;
    Ok((access, authority))
}

/// Fails unless the host rules of `policy` let `principal` connect to `endpoint`.
pub(in crate::server) fn check_host_rules(
    session: &ClientSession,
    policy: &Policy,
    principal: &Principal,
    endpoint: &HostPort,
) -> Result<(), ProxyError> {
    let Err(refusal) = policy.network.check_host(&endpoint.host) else { return Ok(()) };
    // An endpoint that the owner allowed on the command line need not also be on the allow list.
    let is_allowed_by_flag = session.listener.get_address_policy(endpoint) != AddressPolicy::Checked;
    if is_allowed_by_flag && refusal.code != RefusalCode::HostDenied {
        return Ok(());
    }
    Err(log::report_network_denial(principal, endpoint, refusal))
}

/// Counts one request by `principal` to `endpoint`, and fails if it exceeds the agent's rate limit.
pub(in crate::server) fn check_request_rate(
    session: &ClientSession,
    policy: &Policy,
    principal: &Principal,
    endpoint: &HostPort,
) -> Result<(), ProxyError> {
    let result = session.proxy.admission.count_request(&principal.agent, policy);
    result.map_err(|refusal| log::report_network_denial(principal, endpoint, refusal))
}

/// Returns the origin as `head` spells it. The rules were applied to the host that is dialed, so a request that names
/// another host is refused: a shared CDN would route it to a site that was never checked (domain fronting).
fn validate_authority(access: &OriginAccess, head: &Parts) -> Result<Authority, ProxyError> {
    let mut host_headers = head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
    let spellings = [head.uri.authority().map(|authority| authority.as_str().as_bytes()), host_headers.next()];
    if host_headers.next().is_some() {
        return Err(ProxyError::bad_request("The request has more than one Host header."));
    }

    let endpoint = &access.origin.endpoint;
    let is_endpoint =
        |authority: &Authority| HostPort::parse(authority.as_str(), Some(endpoint.port)).as_ref() == Ok(endpoint);
    let mut authority = access.authority.clone();
    for spelling in spellings.into_iter().flatten() {
        if spelling != access.authority.as_str().as_bytes() {
            let valid_authority = Authority::try_from(spelling).ok().filter(is_endpoint);
            authority = valid_authority.ok_or_else(|| ProxyError::Misdirected(endpoint.clone()))?;
        }
    }
    Ok(authority)
}
