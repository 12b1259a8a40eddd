//! The open connections to one origin.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sentinel_core::host::HttpOrigin;
use sentinel_util::sync::lock;

use super::{
    AddressPolicy, UpstreamError, UpstreamRequestKind,
    dial::{DialedConnection, UpstreamDialer},
    http1::Http1Connection,
    http2::{Http2Connection, Http2StreamLease},
};

/// How long an unused connection stays in a pool.
pub(super) const MAX_IDLE_DURATION: Duration = Duration::from_secs(50);
const MAX_IDLE_HTTP1_CONNECTIONS: usize = 256;

/// The connections to one origin, which all clients share.
pub struct ConnectionPool {
    pub(super) origin: HttpOrigin,
    pub(super) dialer: Arc<UpstreamDialer>,
    address_policy: AddressPolicy,
    connections: Mutex<PooledConnections>,
    /// Held while dialing what may be an HTTP/2 connection, so that a burst of requests opens one and shares it.
    /// It stores the last failure for the requests that were waiting for that dial.
    dial_lock: tokio::sync::Mutex<Option<DialFailure>>,
}

#[derive(Default)]
struct PooledConnections {
    /// The idle HTTP/1.1 connections, with the most recently used last.
    http1: Vec<Http1Connection>,
    http2: Vec<Http2Connection>,
    /// Whether the latest connection negotiated HTTP/1.1, so that dials need not wait for one another.
    is_http1_only: bool,
}

struct DialFailure {
    time: Instant,
    error: UpstreamError,
}

/// A connection or a stream for one request.
pub(super) enum ConnectionLease {
    Http1(Http1Connection),
    Http2(Http2StreamLease),
    Upgrade(Box<DialedConnection>),
}

impl ConnectionPool {
    pub(super) fn new(origin: HttpOrigin, address_policy: AddressPolicy, dialer: Arc<UpstreamDialer>) -> Self {
        Self { origin, dialer, address_policy, connections: Mutex::default(), dial_lock: tokio::sync::Mutex::default() }
    }

    /// Returns a connection for one request of `kind`. With `skip_idle`, no idle HTTP/1.1 connection is reused.
    pub(super) async fn acquire_connection(
        &self,
        kind: UpstreamRequestKind,
        skip_idle: bool,
    ) -> Result<ConnectionLease, UpstreamError> {
        match self.try_reuse_connection(kind, skip_idle) {
            Some(lease) => Ok(lease),
            // The future is boxed, because the state of a handshake would otherwise enlarge every request.
            None => Box::pin(self.open_connection(kind, skip_idle)).await,
        }
    }

    /// Adds an idle `connection` to the pool, or closes it if the pool is full.
    pub(super) fn release_connection(&self, connection: Http1Connection) {
        let mut connections = lock(&self.connections);
        if connections.http1.len() < MAX_IDLE_HTTP1_CONNECTIONS {
            connections.http1.push(connection);
        }
    }

    /// Drops the connections that are closed or have exceeded their idle timeout, and returns whether any remain.
    pub(super) fn close_idle_connections(&self) -> bool {
        let mut connections = lock(&self.connections);
        connections.http1.retain_mut(Http1Connection::is_reusable);
        connections.http2.retain_mut(Http2Connection::should_retain);
        !connections.http1.is_empty() || !connections.http2.is_empty()
    }

    fn try_reuse_connection(&self, kind: UpstreamRequestKind, skip_idle: bool) -> Option<ConnectionLease> {
        if kind == UpstreamRequestKind::Upgrade {
            return None;
        }
        let requires_http2 = kind == UpstreamRequestKind::CleartextHttp2;
        if self.origin.is_tls || requires_http2 {
            let stream = lock(&self.connections).http2.iter_mut().find_map(Http2Connection::try_lease_stream);
            if stream.is_some() || requires_http2 {
                return stream.map(ConnectionLease::Http2);
            }
        }
        if skip_idle {
            return None;
        }
        loop {
            let mut connection = lock(&self.connections).http1.pop()?;
            if connection.is_reusable() {
                return Some(ConnectionLease::Http1(connection));
            }
        }
    }

    async fn open_connection(
        &self,
        kind: UpstreamRequestKind,
        skip_idle: bool,
    ) -> Result<ConnectionLease, UpstreamError> {
        if self.may_multiplex(kind) {
            let wait_start = Instant::now();
            let mut last_failure = self.dial_lock.lock().await;
            if let Some(lease) = self.try_reuse_connection(kind, skip_idle) {
                return Ok(lease);
            }
            if let Some(failure) = &*last_failure
                && failure.time > wait_start
            {
                return Err(failure.error.clone());
            }
            // The dial that this request waited for may have shown that the origin has only HTTP/1.1.
            if self.may_multiplex(kind) {
                let result = self.dial(kind).await;
                if let Err(error) = &result {
                    *last_failure = Some(DialFailure { time: Instant::now(), error: error.clone() });
                }
                return result;
            }
        }
        self.dial(kind).await
    }

    /// Returns whether a new connection for a request of `kind` may turn out to be HTTP/2.
    fn may_multiplex(&self, kind: UpstreamRequestKind) -> bool {
        match kind {
            UpstreamRequestKind::Standard => self.origin.is_tls && !lock(&self.connections).is_http1_only,
            UpstreamRequestKind::CleartextHttp2 => true,
            UpstreamRequestKind::Upgrade => false,
        }
    }

    async fn dial(&self, kind: UpstreamRequestKind) -> Result<ConnectionLease, UpstreamError> {
        let dial = Box::pin(self.dialer.dial(&self.origin, self.address_policy, kind));
        let connection = self.dialer.apply_limits(dial).await?;
        if kind == UpstreamRequestKind::Upgrade {
            return Ok(ConnectionLease::Upgrade(Box::new(connection)));
        }
        lock(&self.connections).is_http1_only = !connection.is_http2;
        if !connection.is_http2 {
            return Ok(ConnectionLease::Http1(Http1Connection::open(connection).await?));
        }

        let (connection, stream) = Http2Connection::open(connection.io).await?;
        let mut connections = lock(&self.connections);
        connections.http2.retain(Http2Connection::is_open);
        connections.http2.push(connection);
        Ok(ConnectionLease::Http2(stream))
    }
}
