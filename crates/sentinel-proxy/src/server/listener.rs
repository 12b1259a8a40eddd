//! The kinds of listener, and how a connection to each finds its destination.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use sentinel_core::host::{Host, HostPort, HttpOrigin};
use sentinel_net::{
    transport::{
        ReadAheadIo,
        protocol_detection::{DetectedProtocol, detect_protocol, peek_server_name},
    },
    upstream::AddressPolicy,
};

use super::{
    client_access::ClientAccessPolicy,
    client_socket::ClientSocket,
    connection::{
        ClientSession, SessionTarget, intercept_tunnel, refuse_unknown_protocol, relay_bytes, serve_http1,
        serve_intercepted,
    },
    error_response::ConnectionError,
    tunnel::open_relay,
};
use crate::gate::runs::RunRegistry;

/// How long a client of a local port may be idle before the proxy checks whether the server sends first.
const SERVER_GREETING_DELAY: Duration = Duration::from_millis(50);

/// The settings of one listening socket.
#[derive(Default)]
pub struct ListenerConfig {
    /// How a connection specifies its destination.
    pub ingress_mode: IngressMode,
    /// The run that this listener belongs to. Without one, clients authenticate as the policy's agents.
    pub run_access: Option<Arc<RunAccess>>,
    /// The client addresses that may connect.
    pub client_access: ClientAccessPolicy,
}

/// How the connections to a listener specify their destination.
#[derive(Default)]
pub enum IngressMode {
    /// The client uses the listener as an explicit proxy.
    #[default]
    Proxy,
    /// The connection was captured on its way to the host in its SNI or `Host` header.
    Transparent {
        /// The port that the client connected to.
        port: u16,
    },
    /// The connection was captured on its way to this machine's loopback interface.
    LocalPort {
        /// The port that the client connected to.
        port: u16,
    },
    /// The connection was captured on its way to this endpoint, and is relayed without inspection.
    RawTcp(HostPort),
}

/// The budgets of a run's traffic, and the destinations that its command line allows.
pub struct RunAccess {
    /// The run and the runs that are nested in it.
    pub runs: Arc<RunRegistry>,
    /// The allowed loopback ports.
    pub local_ports: Vec<u16>,
    /// The endpoints that are allowed without inspection.
    pub raw_endpoints: Vec<HostPort>,
}

impl ListenerConfig {
    /// Returns `Trusted` for an `endpoint` that the run's command line allows, and otherwise `Checked`.
    pub(super) fn get_address_policy(&self, endpoint: &HostPort) -> AddressPolicy {
        let is_local_port = self
            .run_access
            .as_ref()
            .is_some_and(|run_access| endpoint.host.is_localhost() && run_access.local_ports.contains(&endpoint.port));
        if is_local_port || self.is_raw_endpoint(endpoint) { AddressPolicy::Trusted } else { AddressPolicy::Checked }
    }

    pub(super) fn is_raw_endpoint(&self, endpoint: &HostPort) -> bool {
        self.run_access.as_ref().is_some_and(|run_access| run_access.raw_endpoints.contains(endpoint))
    }
}

/// Serves a new connection according to its listener's [`IngressMode`].
pub(super) async fn dispatch_connection(session: &Arc<ClientSession>, io: ReadAheadIo<ClientSocket>) {
    // The futures of the other modes are boxed, so that a `Proxy` connection does not include their state.
    match &session.listener.ingress_mode {
        IngressMode::Proxy => {
            if let Some((io, tunnel)) = serve_http1(session, io).await {
                intercept_tunnel(session, io, tunnel).await;
            }
        }
        IngressMode::Transparent { port } => Box::pin(serve_transparent(session, io, *port, None)).await,
        IngressMode::LocalPort { port } => Box::pin(serve_local_port(session, io, *port)).await,
        IngressMode::RawTcp(endpoint) => Box::pin(relay_to_endpoint(session, io, endpoint)).await,
    }
}

/// Serves a connection that was captured on `port`. `local_endpoint` is its destination if that is a local port, to
/// which protocols other than HTTP are relayed.
async fn serve_transparent(
    session: &ClientSession,
    mut io: ReadAheadIo<ClientSocket>,
    port: u16,
    local_endpoint: Option<HostPort>,
) {
    let protocol = detect_protocol(&mut io).await;
    let target = match (protocol, &local_endpoint) {
        (DetectedProtocol::Closed, _) => return,
        (DetectedProtocol::Http1 | DetectedProtocol::Http2, _) => SessionTarget::HostHeader { port },
        (DetectedProtocol::Other, Some(endpoint)) => return relay_to_endpoint(session, io, endpoint).await,
        (DetectedProtocol::Other | DetectedProtocol::TimedOut, _) => {
            return refuse_unknown_protocol(io, ConnectionError::UnknownHost { port }).await;
        }
        (DetectedProtocol::Tls, _) => {
            let host = match peek_server_name(&mut io).await {
                Some(host) if local_endpoint.is_none() || host.is_localhost() => host,
                _ if local_endpoint.is_some() => Host::Ip(Ipv4Addr::LOCALHOST.into()),
                _ => return refuse_unknown_protocol(io, ConnectionError::UnknownHost { port }).await,
            };
            let endpoint = HostPort { host, port };
            if session.proxy.admission.policy.load_latest().await.policy.network.tunnel.matches_host(&endpoint.host) {
                return relay_to_endpoint(session, io, &endpoint).await;
            }
            SessionTarget::Tunnel { origin: HttpOrigin { endpoint, is_tls: true }, credentials: None }
        }
    };
    serve_intercepted(&session.with_target(target), io, protocol).await;
}

/// Inspects HTTP to the local `port`, and relays any other protocol. An idle client alone never starts the relay,
/// because an HTTP client may connect long before it has a request.
async fn serve_local_port(session: &ClientSession, mut io: ReadAheadIo<ClientSocket>, port: u16) {
    let endpoint = HostPort { host: Host::Name("localhost".into()), port };
    session.socket.set_awaiting_head(false);
    let server_greeting = async {
        tokio::time::sleep(SERVER_GREETING_DELAY).await;
        let mut server = ReadAheadIo::new(open_relay(session, None, &endpoint).await.ok()?);
        server.peek().await.ok()?;
        Some(server)
    };
    let greeting_server = tokio::select! {
        biased;
        _ = io.peek() => None,
        server = server_greeting => match server {
            Some(server) => Some(server),
            None => return,
        },
    };
    match greeting_server {
        Some(server) => relay_bytes(&session.socket, io, Box::new(server)).await,
        None => serve_transparent(session, io, port, Some(endpoint)).await,
    }
}

async fn relay_to_endpoint(session: &ClientSession, io: ReadAheadIo<ClientSocket>, endpoint: &HostPort) {
    session.socket.set_awaiting_head(false);
    // The client's protocol is unknown, so an error cannot be sent to it. The error is in the owner's log.
    if let Ok(upstream) = open_relay(session, None, endpoint).await {
        relay_bytes(&session.socket, io, upstream).await;
    }
}
