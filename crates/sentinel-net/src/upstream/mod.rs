//! Pooled connections to origins, over HTTP/1.1 or HTTP/2 as each origin offers.
//!
//! Whatever happens to a request, its [`SendTracker`] tells the caller whether any of it may have been written.

mod admin_ports;
mod dial;
mod error;
pub mod fetch;
mod http1;
mod http2;
mod parent_proxy;
mod pool;
mod replay_body;
mod request;
pub mod rpc;
mod send_tracker;
mod socket;
mod tls;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rustls::pki_types::CertificateDer;
use sentinel_config::liveness::LivenessLocks;
use sentinel_core::{
    host::{HostPort, HttpOrigin},
    policy::NetworkPolicy,
};
use sentinel_util::sync::lock;

use self::dial::UpstreamDialer;
pub use self::{
    dial::AddressPolicy,
    error::UpstreamError,
    pool::ConnectionPool,
    request::{InformationalSink, OutboundRequest, UpstreamBody, UpstreamRequestKind},
    send_tracker::{NothingWritten, SendTracker},
    socket::UpstreamSocket,
};
use crate::transport::ReadAheadIo;

/// When the number of pools reaches a multiple of this, the pools that no client is using are closed.
const MAX_POOLED_ORIGINS: usize = 1024;

/// The connection pools of all origins, under one network policy.
pub struct UpstreamClient {
    dialer: Arc<UpstreamDialer>,
    pools: Mutex<HashMap<(HttpOrigin, AddressPolicy), Arc<ConnectionPool>>>,
}

impl UpstreamClient {
    /// Creates a client that applies `network`, and trusts `extra_roots` as well as the system's roots.
    ///
    /// `via_header` identifies this process to a parent proxy, so that a request that loops back can be detected.
    pub fn new(network: NetworkPolicy, extra_roots: &[CertificateDer<'static>], via_header: &str) -> Self {
        Self { dialer: Arc::new(UpstreamDialer::new(network, extra_roots, via_header)), pools: Mutex::default() }
    }

    /// Makes the client refuse every admin port that is registered in `liveness_locks`, whatever the policy or the
    /// command line allows.
    pub fn with_admin_port_guard(self, liveness_locks: LivenessLocks) -> Self {
        self.dialer.liveness_locks.get_or_init(|| liveness_locks);
        self
    }

    /// Returns the pool of connections to `origin` under `address_policy`, which all clients share.
    pub fn get_pool(&self, origin: &HttpOrigin, address_policy: AddressPolicy) -> Arc<ConnectionPool> {
        let mut pools = lock(&self.pools);
        let key = (origin.clone(), address_policy);
        if let Some(pool) = pools.get(&key) {
            return pool.clone();
        }
        if pools.len() % MAX_POOLED_ORIGINS == MAX_POOLED_ORIGINS - 1 {
            pools.retain(|_, pool| is_in_use(pool));
        }
        let pool = Arc::new(ConnectionPool::new(origin.clone(), address_policy, self.dialer.clone()));
        pools.insert(key, pool.clone());
        pool
    }

    /// Opens an unpooled TCP connection to `endpoint`, for bytes that are relayed without inspection.
    pub async fn connect(
        &self,
        endpoint: &HostPort,
        address_policy: AddressPolicy,
    ) -> Result<ReadAheadIo<UpstreamSocket>, UpstreamError> {
        self.dialer.apply_limits(Box::pin(self.dialer.open_stream(endpoint, address_policy))).await
    }

    /// Closes the connections that have exceeded their idle timeout, and removes the pools that are then unused.
    pub fn close_idle_connections(&self) {
        lock(&self.pools).retain(|_, pool| {
            let has_connections = pool.close_idle_connections();
            has_connections || is_in_use(pool)
        });
    }
}

/// Returns whether anything other than the client's own map refers to `pool`.
fn is_in_use(pool: &Arc<ConnectionPool>) -> bool {
    Arc::strong_count(pool) > 1
}
