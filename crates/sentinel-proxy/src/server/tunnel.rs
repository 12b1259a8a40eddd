//! CONNECT requests, and the upstream side of connections that are relayed without inspection.

use http::{HeaderValue, Response, header::PROXY_AUTHORIZATION, request::Parts};
use sentinel_core::host::HostPort;
use sentinel_net::transport::{AsyncIo, copy_header_value};

use super::{
    body::ResponseBody,
    connection::{ClientSession, ConnectionUpgrade, SessionTarget, TunnelRequest},
    error_response::{ProxyError, ProxyResult},
    pipeline::{
        authenticate::{authenticate_client, check_for_loop},
        log,
        network_rules::{check_host_rules, check_request_rate},
    },
    revocable_stream::RevocableStream,
};

/// Authorizes the CONNECT with `head`, and sets `session` to be intercepted or relayed after the response.
pub(super) async fn handle_connect(session: &ClientSession, head: Parts) -> ProxyResult {
    if !matches!(session.target, SessionTarget::AbsoluteUri) {
        return Err(ProxyError::bad_request("A tunnel cannot be opened inside a tunnel."));
    }
    check_for_loop(session, &head)?;
    let endpoint: HostPort = head.uri.authority().map_or("", |authority| authority.as_str()).parse()?;
    let credentials = head.headers.get(PROXY_AUTHORIZATION);

    let config = session.proxy.admission.policy.load_latest().await;
    if config.policy.network.tunnel.matches_host(&endpoint.host) || session.listener.is_raw_endpoint(&endpoint) {
        session.set_upgrade(ConnectionUpgrade::Relay(open_relay(session, credentials, &endpoint).await?));
    } else {
        let principal = authenticate_client(session, &config.policy, credentials)?;
        check_host_rules(session, &config.policy, &principal, &endpoint)?;
        let credentials = credentials.map(copy_header_value);
        session.set_upgrade(ConnectionUpgrade::Intercept(TunnelRequest { endpoint, credentials }));
    }
    Ok(Response::new(ResponseBody::default()))
}

/// Connects to `endpoint` for a relay. The client's `credentials` and the network rules are checked as for a request.
pub(super) async fn open_relay(
    session: &ClientSession,
    credentials: Option<&HeaderValue>,
    endpoint: &HostPort,
) -> Result<Box<dyn AsyncIo>, ProxyError> {
    let config = session.proxy.admission.policy.load_latest().await;
    let principal = authenticate_client(session, &config.policy, credentials)?;
    check_host_rules(session, &config.policy, &principal, endpoint)?;
    check_request_rate(session, &config.policy, &principal, endpoint)?;

    let address_policy = session.listener.get_address_policy(endpoint);
    let result = session.proxy.get_upstream_client(&config).connect(endpoint, address_policy).await;
    let upstream = result.map_err(|error| log::report_upstream_error(&principal, endpoint, error, false))?;
    Ok(RevocableStream::new_boxed(upstream, &session.proxy, &config, &principal.agent, &endpoint.host))
}
