//! The intercepting proxy. `connection` handles each client connection, and `pipeline` handles each request.

mod body;
mod client_access;
mod client_socket;
mod connection;
mod context;
mod error_response;
mod hop_by_hop;
mod http1;
mod http2;
mod listener;
mod meter;
mod offer_filter;
mod payment_request;
mod pipeline;
mod revocable_stream;
mod route;
mod rpc_request;
mod settlement;
mod tunnel;
mod wallet_signer;
mod websocket;

use std::{
    io,
    net::SocketAddr,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sentinel_config::{
    ConfigError, PolicyFile, ResolvedConfig, home::HomeDirectory, liveness::LivenessLocks, watch::ReloadingPolicy,
};
use sentinel_ledger::{LedgerHandle, LedgerLocation, counters::COUNTERS};
use sentinel_net::{
    ca::{CaError, ReloadingCa},
    transport::{buffer_limit, descriptors, memory},
    upstream::UpstreamClient,
};
use sentinel_util::{random, sync::lock};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::task::TaskTracker;

use self::error_response::ConnectionError;
pub use self::{
    client_access::{ClientAccessPolicy, ClientNetwork, InvalidClientNetworkError, UnrestrictedListenerError},
    error_response::build_refusal_json,
    listener::{IngressMode, ListenerConfig, RunAccess},
};
use crate::{gate::AdmissionController, reconcile};

const MAX_CONNECTIONS: u64 = 65_536;
/// The file descriptors that are kept free for the ledger, certificates and DNS lookups.
const RESERVED_DESCRIPTORS: u64 = 128;
/// The smallest peak of connections after which memory is returned to the system, once three quarters have closed.
const MEMORY_TRIM_MIN_CONNECTIONS: usize = 64;
const LISTEN_BACKLOG: u32 = 4096;
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);
/// The delay after a failed `accept`.
/// The call fails when descriptors or memory are exhausted, and an immediate retry would be a busy loop.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The reason that a proxy cannot start.
#[derive(Debug, thiserror::Error)]
pub enum ProxyOpenError {
    /// The policy is invalid, or the home directory cannot be initialized.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The certificate authority cannot be loaded or created.
    #[error(transparent)]
    Ca(#[from] CaError),
}

/// The state that all the listeners and connections of one proxy share.
pub struct ProxyServer {
    /// Decides on payments and model calls, and owns the policy and the ledger.
    pub admission: AdmissionController,
    /// Issues the certificates of intercepted hosts.
    pub ca: ReloadingCa,
    upstream: Mutex<ConfiguredUpstream>,
    /// This process's name in a `Via` header.
    via_header: String,
    liveness_locks: LivenessLocks,
    /// The directory in which a buffered body overflows to an unnamed file.
    spool_directory: Arc<Path>,
    router: route::RouterState,
    connections: TaskTracker,
    /// The peak number of open connections since memory was last returned to the system.
    peak_connections: AtomicUsize,
    max_connections: usize,
}

/// An upstream client, and the latest policy that it is known to match.
struct ConfiguredUpstream {
    config: Arc<ResolvedConfig>,
    client: Arc<UpstreamClient>,
}

impl ProxyServer {
    /// Loads the policy from `policy_file`, creates whatever `home` lacks, and starts the ledger's writer.
    pub fn open(home: &HomeDirectory, policy_file: PolicyFile) -> Result<Arc<Self>, ProxyOpenError> {
        let policy = ReloadingPolicy::load(policy_file)?;
        home.initialize()?;
        let ca = ReloadingCa::open(home)?;
        let via_header = format!("1.1 sentinel-{}", random::generate_hex::<8>());
        let config = Arc::clone(&policy.current());
        let client = build_upstream_client(&config, &via_header, home.liveness_locks());
        let ledger = LedgerHandle::start(LedgerLocation::new(home, config.policy.ledger.url.clone()));
        Ok(Arc::new(Self {
            admission: AdmissionController::new(policy, ledger, home.liveness_locks()),
            ca,
            upstream: Mutex::new(ConfiguredUpstream { config, client }),
            via_header,
            liveness_locks: home.liveness_locks(),
            spool_directory: home.path().into(),
            router: route::RouterState::default(),
            connections: TaskTracker::new(),
            peak_connections: AtomicUsize::new(0),
            max_connections: configure_connection_limit(),
        }))
    }

    /// Accepts connections from `listener`, and serves them as `config` specifies, until the proxy drains.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, config: ListenerConfig) {
        let config = Arc::new(config);
        while let Some(accepted) = self.admission.shutdown.run_until_cancelled(accept_connection(&listener)).await {
            if let Some((tcp, peer)) = accepted {
                self.start_connection(&config, tcp, peer);
            }
        }
    }

    /// Reloads the policy and the CA, expires state, reconciles payments and delivers alerts, until it is dropped.
    pub async fn run_maintenance(self: Arc<Self>) {
        let gate = &self.admission;
        tokio::join!(
            gate.policy.watch_files(),
            self.ca.watch_files(),
            self.run_cleanup_loop(),
            reconcile::run_reconciliation_loop(gate, |config| self.get_upstream_client(config)),
            gate.alerts.run_delivery_loop(&gate.policy, |config| self.get_upstream_client(config)),
        );
    }

    /// Stops accepting connections, closes the idle ones, and waits for the requests in flight.
    pub async fn drain(&self) {
        self.admission.shutdown.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Spawns the task for the connection `tcp` from `peer`, or rejects it.
    fn start_connection(self: &Arc<Self>, listener: &Arc<ListenerConfig>, tcp: TcpStream, peer: SocketAddr) {
        if !listener.client_access.is_allowed(peer.ip()) {
            let peer = peer.ip().to_canonical();
            COUNTERS.record_rejected_connection("client_not_allowed");
            tracing::warn!(
                event = "client_refused", %peer,
                "Refused a connection from {peer}, which is not in --allow-clients.",
            );
            return connection::reject_connection(tcp, &ConnectionError::ClientNotAllowed(peer));
        }
        let connection_count = self.connections.len();
        if connection_count >= self.max_connections || !descriptors::has_capacity() {
            COUNTERS.record_rejected_connection("overloaded");
            tracing::warn!(event = "overloaded", "Refused a connection: {connection_count} are open.");
            return connection::reject_connection(tcp, &ConnectionError::Overloaded { connection_count });
        }
        COUNTERS.connections.inc();
        self.connections.spawn(connection::serve_connection(self.clone(), listener.clone(), tcp, peer));
        self.peak_connections.fetch_max(self.connections.len(), Relaxed);
    }

    async fn run_cleanup_loop(&self) {
        loop {
            self.admission.expire_state();
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            self.get_upstream_client(&self.admission.policy.current()).close_idle_connections();
            self.trim_memory_after_peak();
        }
    }

    fn trim_memory_after_peak(&self) {
        let peak_count = self.peak_connections.load(Relaxed);
        let open_count = self.connections.len();
        let has_peak_ended = peak_count >= MEMORY_TRIM_MIN_CONNECTIONS && open_count <= peak_count / 4;
        if buffer_limit::should_trim_heap() || has_peak_ended {
            self.peak_connections.store(open_count, Relaxed);
            tokio::task::spawn_blocking(memory::trim_heap);
        }
    }

    /// Returns the upstream client for `config`. A pooled connection was checked only when it was dialed, so a change
    /// to the network rules replaces the client and its pools.
    fn get_upstream_client(&self, config: &Arc<ResolvedConfig>) -> Arc<UpstreamClient> {
        let mut upstream = lock(&self.upstream);
        if !Arc::ptr_eq(&upstream.config, config) {
            if upstream.config.policy.network != config.policy.network
                || upstream.config.extra_roots != config.extra_roots
            {
                upstream.client = build_upstream_client(config, &self.via_header, self.liveness_locks.clone());
            }
            upstream.config = config.clone();
        }
        upstream.client.clone()
    }
}

fn build_upstream_client(
    config: &ResolvedConfig,
    via_header: &str,
    liveness_locks: LivenessLocks,
) -> Arc<UpstreamClient> {
    let client = UpstreamClient::new(config.policy.network.clone(), &config.extra_roots, via_header);
    Arc::new(client.with_admin_port_guard(liveness_locks))
}

/// Listens on `address`, with address reuse and a backlog that absorbs a burst of connections.
pub fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// Returns the next connection of `listener`. After a failure it logs the error, waits, and returns `None`.
pub async fn accept_connection(listener: &TcpListener) -> Option<(TcpStream, SocketAddr)> {
    let error = match listener.accept().await {
        Ok(accepted) => return Some(accepted),
        Err(error) => error,
    };
    if error.kind() != io::ErrorKind::ConnectionAborted {
        tracing::warn!(event = "accept_failed", "Cannot accept a connection: {error}.");
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
    None
}

/// Raises the descriptor limit as far as is allowed and useful, and returns the limit on client connections. That
/// leaves a third of the sockets for upstream connections.
fn configure_connection_limit() -> usize {
    let target_limit = 2 * MAX_CONNECTIONS + RESERVED_DESCRIPTORS;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current_limit = current.unwrap_or(target_limit);
    let raised_limit = maximum.unwrap_or(target_limit).min(target_limit);
    let is_raised = raised_limit > current_limit
        && setrlimit(Resource::Nofile, Rlimit { current: Some(raised_limit), maximum }).is_ok();
    let descriptor_limit = if is_raised { raised_limit } else { current_limit.min(target_limit) };

    let socket_limit = descriptor_limit.saturating_sub(RESERVED_DESCRIPTORS).max(2);
    descriptors::set_socket_limit(socket_limit as usize);
    (socket_limit * 2 / 3).min(MAX_CONNECTIONS) as usize
}
