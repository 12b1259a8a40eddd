//! Opens connections. A name is resolved once, its addresses are checked, and only those that pass are dialed.

use std::{collections::VecDeque, io, net::SocketAddr, pin::Pin, sync::OnceLock, time::Duration};

use http::HeaderMap;
use rustix::net::sockopt;
use rustls::pki_types::CertificateDer;
use sentinel_config::liveness::LivenessLocks;
use sentinel_core::{
    host::{Host, HostPort, HttpOrigin},
    policy::{NetworkPolicy, ParentProxy},
};
use tokio::{net::TcpStream, task::JoinSet};
use tower::{ServiceBuilder, ServiceExt, limit::GlobalConcurrencyLimitLayer};

use super::{UpstreamError, UpstreamRequestKind, UpstreamSocket, admin_ports, parent_proxy, tls::UpstreamTlsConnector};
use crate::transport::{AsyncIo, ReadAheadIo, descriptors};

/// The timeout for resolving, connecting and the TLS handshake together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The most dials in progress at once. Further dials wait.
const MAX_CONCURRENT_DIALS: usize = 1024;
/// The delay before the next address is tried in parallel with the previous one (RFC 8305).
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The idle time before TCP keep-alive probes, which preserve NAT mappings and detect a dead peer.
const TCP_KEEPALIVE_IDLE: Duration = Duration::from_secs(45);

/// Whether the addresses of a destination are checked against the network policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AddressPolicy {
    /// The agent chose the destination, so its addresses are checked.
    Checked,
    /// The owner configured the destination, which permits its addresses.
    Trusted,
    /// The name is passed to the parent proxy, if there is one, without being resolved here.
    ResolvedByParent,
}

type DialFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, UpstreamError>> + Send + 'a>>;

/// A connection on which no HTTP has been sent yet.
pub(super) struct DialedConnection {
    pub(super) io: Box<dyn AsyncIo>,
    pub(super) is_http2: bool,
    /// Set for plain HTTP through a parent proxy, which is sent absolute URLs and these headers.
    pub(super) parent_headers: Option<HeaderMap>,
}

/// Opens connections under one network policy.
pub(super) struct UpstreamDialer {
    pub(super) network: NetworkPolicy,
    /// Identifies the admin ports of this machine. It is set only for a dialer that serves agents.
    pub(super) liveness_locks: OnceLock<LivenessLocks>,
    tls: UpstreamTlsConnector,
    /// The `Via` value that identifies this process to a parent proxy.
    via_header: String,
    concurrency_limit: GlobalConcurrencyLimitLayer,
}

/// The next hop towards a destination.
enum DialRoute<'a> {
    Direct(Vec<SocketAddr>),
    Parent(&'a ParentProxy),
}

impl UpstreamDialer {
    pub(super) fn new(network: NetworkPolicy, extra_roots: &[CertificateDer<'static>], via_header: &str) -> Self {
        Self {
            network,
            liveness_locks: OnceLock::new(),
            tls: UpstreamTlsConnector::new(extra_roots),
            via_header: via_header.to_owned(),
            concurrency_limit: GlobalConcurrencyLimitLayer::new(MAX_CONCURRENT_DIALS),
        }
    }

    /// Runs `dial` within [`MAX_CONCURRENT_DIALS`] and [`CONNECT_TIMEOUT`].
    pub(super) fn apply_limits<'a, T: 'a>(&self, dial: DialFuture<'a, T>) -> DialFuture<'a, T> {
        let limits = ServiceBuilder::new().layer(&self.concurrency_limit).timeout(CONNECT_TIMEOUT);
        let service = limits.service_fn(|dial: DialFuture<'a, T>| dial).map_err(|error| {
            match error.downcast::<UpstreamError>() {
                Ok(error) => *error,
                Err(_) => UpstreamError::ConnectTimeout(CONNECT_TIMEOUT),
            }
        });
        Box::pin(service.oneshot(dial))
    }

    /// Opens a connection to `origin` for a request of `kind`, with TLS if the origin uses it.
    pub(super) async fn dial(
        &self,
        origin: &HttpOrigin,
        address_policy: AddressPolicy,
        kind: UpstreamRequestKind,
    ) -> Result<DialedConnection, UpstreamError> {
        if origin.is_tls {
            let stream = self.open_stream(&origin.endpoint, address_policy).await?;
            let offer_http2 = kind != UpstreamRequestKind::Upgrade;
            return self.tls.connect(origin.host(), stream.eager(), offer_http2).await;
        }
        match self.resolve_route(&origin.endpoint, address_policy).await? {
            // Parent proxies commonly refuse a CONNECT to port 80.
            DialRoute::Parent(parent) if kind == UpstreamRequestKind::Standard => Ok(DialedConnection {
                io: Box::new(connect_to_parent(parent).await?),
                is_http2: false,
                parent_headers: Some(parent_proxy::build_headers(parent, &self.via_header)),
            }),
            route => Ok(DialedConnection {
                io: Box::new(self.connect_route(route, &origin.endpoint).await?),
                is_http2: kind == UpstreamRequestKind::CleartextHttp2,
                parent_headers: None,
            }),
        }
    }

    /// Opens a byte stream to `endpoint`, directly or through a tunnel of the parent proxy.
    pub(super) async fn open_stream(
        &self,
        endpoint: &HostPort,
        address_policy: AddressPolicy,
    ) -> Result<ReadAheadIo<UpstreamSocket>, UpstreamError> {
        let route = self.resolve_route(endpoint, address_policy).await?;
        self.connect_route(route, endpoint).await
    }

    async fn connect_route(
        &self,
        route: DialRoute<'_>,
        endpoint: &HostPort,
    ) -> Result<ReadAheadIo<UpstreamSocket>, UpstreamError> {
        match route {
            DialRoute::Direct(addresses) => match connect_happy_eyeballs(addresses).await {
                Ok(socket) => Ok(ReadAheadIo::new(socket)),
                Err(error) => Err(UpstreamError::Connect(error.to_string())),
            },
            DialRoute::Parent(parent) => {
                let socket = connect_to_parent(parent).await?;
                let headers = parent_proxy::build_headers(parent, &self.via_header);
                parent_proxy::open_tunnel(socket, endpoint, &headers).await
            }
        }
    }

    /// Resolves `endpoint`, checks its addresses, and selects the next hop.
    async fn resolve_route(
        &self,
        endpoint: &HostPort,
        address_policy: AddressPolicy,
    ) -> Result<DialRoute<'_>, UpstreamError> {
        if let Some(host_override) = self.network.hosts.get(&endpoint.host) {
            let addresses = vec![host_override.to_socket_address(endpoint.port)];
            self.check_admin_ports(endpoint, &addresses)?;
            return Ok(DialRoute::Direct(addresses));
        }
        let parent = self.network.parent_proxy.as_ref();
        if let Some(parent) = parent
            && address_policy == AddressPolicy::ResolvedByParent
        {
            return Ok(DialRoute::Parent(parent));
        }

        let lookup_result = resolve_addresses(endpoint).await;
        self.check_admin_ports(endpoint, lookup_result.as_deref().unwrap_or_default())?;
        let addresses = match (lookup_result, parent) {
            (Ok(addresses), _) => addresses,
            // Behind a parent proxy, often only the parent can resolve external names.
            (Err(_), Some(parent)) => return Ok(DialRoute::Parent(parent)),
            (Err(error), None) => return Err(UpstreamError::Resolve(error.to_string())),
        };

        if address_policy != AddressPolicy::Trusted {
            return self.select_checked_route(&endpoint.host, addresses);
        }
        let is_loopback = addresses.iter().all(|address| address.ip().is_loopback());
        Ok(match parent {
            Some(parent) if !is_loopback => DialRoute::Parent(parent),
            _ => DialRoute::Direct(addresses),
        })
    }

    /// Selects the next hop from those `addresses` of `host` that the network policy allows.
    fn select_checked_route(&self, host: &Host, addresses: Vec<SocketAddr>) -> Result<DialRoute<'_>, UpstreamError> {
        let mut allowed_addresses = Vec::new();
        let mut last_refusal = None;
        for address in addresses {
            match self.network.check_address(host, address.ip()) {
                Ok(()) => allowed_addresses.push(address),
                Err(refusal) => last_refusal = Some(refusal),
            }
        }
        let parent = self.network.parent_proxy.as_ref();
        match (last_refusal, parent) {
            // A parent proxy chooses among the addresses itself, so all of them must be allowed.
            (Some(refusal), _) if allowed_addresses.is_empty() || parent.is_some() => Err(refusal.into()),
            (_, Some(parent)) => Ok(DialRoute::Parent(parent)),
            (_, None) => Ok(DialRoute::Direct(allowed_addresses)),
        }
    }

    fn check_admin_ports(&self, endpoint: &HostPort, addresses: &[SocketAddr]) -> Result<(), UpstreamError> {
        if let Some(locks) = self.liveness_locks.get() {
            admin_ports::check_destination(locks, endpoint, addresses)?;
        }
        Ok(())
    }
}

async fn connect_to_parent(parent: &ParentProxy) -> Result<UpstreamSocket, UpstreamError> {
    let convert_error = |error| UpstreamError::ParentProxy(format!("{} cannot be reached ({error})", parent.endpoint));
    let addresses = resolve_addresses(&parent.endpoint).await.map_err(convert_error)?;
    connect_happy_eyeballs(addresses).await.map_err(convert_error)
}

async fn resolve_addresses(endpoint: &HostPort) -> io::Result<Vec<SocketAddr>> {
    Ok(match &endpoint.host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, endpoint.port)],
        Host::Name(name) => tokio::net::lookup_host((&**name, endpoint.port)).await?.collect(),
    })
}

/// Connects to the first of `addresses` that accepts. The address families alternate, so that a broken IPv6 route
/// costs only one [`CONNECTION_ATTEMPT_DELAY`].
async fn connect_happy_eyeballs(addresses: Vec<SocketAddr>) -> io::Result<UpstreamSocket> {
    if !descriptors::has_capacity() {
        return Err(io::Error::other("the proxy has as many connections open as its `ulimit -n` allows"));
    }
    let descriptor_guard = descriptors::register_socket();
    let mut untried_addresses = VecDeque::from(addresses);
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::other("the name has no address");
    let tcp = loop {
        if let Some(address) = untried_addresses.pop_front() {
            let other_family_index = untried_addresses.iter().position(|next| next.is_ipv4() != address.is_ipv4());
            if let Some(index) = other_family_index {
                untried_addresses.swap(0, index);
            }
            attempts.spawn(TcpStream::connect(address));
        }
        tokio::select! {
            result = attempts.join_next() => match result.transpose()? {
                Some(Ok(tcp)) => break tcp,
                Some(Err(error)) => last_error = error,
                None => return Err(last_error),
            },
            () = tokio::time::sleep(CONNECTION_ATTEMPT_DELAY), if !untried_addresses.is_empty() => {}
        }
    };

    tcp.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&tcp, true)?;
    sockopt::set_tcp_keepidle(&tcp, TCP_KEEPALIVE_IDLE)?;
    Ok(UpstreamSocket::new(tcp, descriptor_guard))
}
