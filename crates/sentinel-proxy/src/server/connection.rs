//! The lifecycle of a client connection: proxy requests until a CONNECT, then TLS, then the requests inside it.
//!
//! Every open connection holds the future of [`serve_connection`], so the states that are rare or brief are boxed.

use std::{
    io::Write,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::HeaderValue;
use sentinel_core::host::{Host, HostPort, HttpOrigin};
use sentinel_net::transport::{
    AsyncIo, MAX_WRITE_BYTES, ReadAheadIo, format_root_cause,
    protocol_detection::{DetectedProtocol, detect_protocol},
    tls,
};
use sentinel_util::sync::lock;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    ProxyServer,
    client_socket::ClientSocket,
    error_response::ConnectionError,
    http1, http2,
    listener::{ListenerConfig, dispatch_connection},
    pipeline::authenticate::CachedAccess,
    websocket::WebSocketRelay,
};

/// The longest that a connection is read after its last response.
const MAX_LINGER_DURATION: Duration = Duration::from_secs(30);
/// The idle timeout while a connection is read after its last response.
const LINGER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const RELAY_BUFFER_BYTES: usize = 16 * 1024;

type ClientTlsStream = Box<tokio_rustls::server::TlsStream<ReadAheadIo<ClientSocket>>>;

/// The state that the requests of one connection, or of the tunnel inside it, share.
pub(super) struct ClientSession {
    pub(super) proxy: Arc<ProxyServer>,
    pub(super) socket: ClientSocket,
    /// Cancelled when the proxy starts to drain.
    pub(super) drain_token: CancellationToken,
    /// Whether the client's address authenticates it while the policy lists no agents.
    pub(super) is_peer_trusted: bool,
    pub(super) listener: Arc<ListenerConfig>,
    pub(super) target: SessionTarget,
    pub(super) cached_access: Mutex<Option<CachedAccess>>,
    pending_upgrade: Mutex<Option<ConnectionUpgrade>>,
}

/// How the origin of a request is determined.
pub(super) enum SessionTarget {
    /// From its absolute URL, as sent to an explicit proxy.
    AbsoluteUri,
    /// From the CONNECT or the SNI that began the connection.
    Tunnel { origin: HttpOrigin, credentials: Option<HeaderValue> },
    /// From its `Host` header, on a captured connection without TLS.
    HostHeader { port: u16 },
}

/// What an HTTP/1 connection becomes after its current response.
pub(super) enum ConnectionUpgrade {
    /// A tunnel whose requests are inspected.
    Intercept(TunnelRequest),
    /// A tunnel whose bytes are copied to and from this upstream connection.
    Relay(Box<dyn AsyncIo>),
    WebSocket {
        upstream: Box<dyn AsyncIo>,
        relay: Box<WebSocketRelay>,
    },
}

/// The target and the `Proxy-Authorization` of an accepted CONNECT.
pub(super) struct TunnelRequest {
    pub(super) endpoint: HostPort,
    pub(super) credentials: Option<HeaderValue>,
}

impl ClientSession {
    /// Sets what the connection becomes after its current response.
    pub(super) fn set_upgrade(&self, upgrade: ConnectionUpgrade) {
        *lock(&self.pending_upgrade) = Some(upgrade);
    }

    /// Returns a new session on the same socket, for requests to `target`.
    pub(super) fn with_target(&self, target: SessionTarget) -> Arc<Self> {
        Arc::new(Self {
            proxy: self.proxy.clone(),
            socket: self.socket.clone(),
            drain_token: self.drain_token.clone(),
            is_peer_trusted: self.is_peer_trusted,
            listener: self.listener.clone(),
            target,
            cached_access: Mutex::default(),
            pending_upgrade: Mutex::default(),
        })
    }
}

/// Serves the connection `tcp` from `peer` until it closes or stalls.
pub(super) async fn serve_connection(
    proxy: Arc<ProxyServer>,
    listener: Arc<ListenerConfig>,
    tcp: TcpStream,
    peer: SocketAddr,
) {
    let session = Arc::new(ClientSession {
        socket: ClientSocket::new(tcp),
        // With a child token, connections do not contend for one lock each time they are woken.
        drain_token: proxy.admission.shutdown.child_token(),
        proxy,
        is_peer_trusted: listener.client_access.is_trusted(peer.ip()),
        listener,
        target: SessionTarget::AbsoluteUri,
        cached_access: Mutex::default(),
        pending_upgrade: Mutex::default(),
    });
    let get_idle_timeout = || session.proxy.admission.policy.current().policy.network.idle_timeout.duration();
    tokio::select! {
        biased;
        () = dispatch_connection(&session, ReadAheadIo::new(session.socket.clone())) => {}
        () = session.socket.wait_for_stall(get_idle_timeout) => {}
    }
}

/// Writes the response for `error` to `tcp` without reading or waiting, so that the connection costs nothing more.
pub(super) fn reject_connection(tcp: TcpStream, error: &ConnectionError<'_>) {
    if let Ok(mut tcp) = tcp.into_std() {
        let _ = tcp.write(&error.encode_response());
    }
}

/// Serves HTTP/1 on `io`, and returns it if a CONNECT has made it a tunnel to intercept.
pub(super) async fn serve_http1<T: AsyncIo>(
    session: &Arc<ClientSession>,
    io: ReadAheadIo<T>,
) -> Option<(ReadAheadIo<T>, TunnelRequest)> {
    let mut io = http1::serve_requests(session, io).await?;
    let upgrade = lock(&session.pending_upgrade).take();
    match upgrade {
        Some(ConnectionUpgrade::Intercept(tunnel)) => return Some((io, tunnel)),
        Some(ConnectionUpgrade::Relay(upstream)) => Box::pin(relay_bytes(&session.socket, io, upstream)).await,
        Some(ConnectionUpgrade::WebSocket { upstream, relay }) => Box::pin(relay.run(io, upstream)).await,
        None => Box::pin(close_with_linger(&mut io)).await,
    }
    None
}

/// Detects the protocol inside `tunnel`, and serves its requests.
pub(super) async fn intercept_tunnel(
    outer_session: &ClientSession,
    mut io: ReadAheadIo<ClientSocket>,
    tunnel: TunnelRequest,
) {
    let protocol = Box::pin(outer_session.drain_token.run_until_cancelled(detect_protocol(&mut io))).await;
    match protocol {
        None | Some(DetectedProtocol::Closed) => {}
        Some(DetectedProtocol::Other | DetectedProtocol::TimedOut) => {
            Box::pin(refuse_unknown_protocol(io, ConnectionError::NotHttp(&tunnel.endpoint))).await;
        }
        Some(protocol) => {
            let session = outer_session.with_target(SessionTarget::Tunnel {
                origin: HttpOrigin { endpoint: tunnel.endpoint, is_tls: protocol == DetectedProtocol::Tls },
                credentials: tunnel.credentials,
            });
            serve_intercepted(&session, io, protocol).await;
        }
    }
}

/// Serves the requests on `io`, which begins with `protocol`, in the role of the origin that the client requested.
pub(super) async fn serve_intercepted(
    session: &Arc<ClientSession>,
    io: ReadAheadIo<ClientSocket>,
    protocol: DetectedProtocol,
) {
    match &session.target {
        SessionTarget::Tunnel { origin, .. } if origin.is_tls => {
            let Some(stream) = Box::pin(accept_tls(session, io, origin.host())).await else { return };
            if stream.get_ref().1.alpn_protocol() == Some(tls::ALPN_H2) {
                Box::pin(http2::serve_connection(session, ReadAheadIo::new(stream))).await;
            } else {
                serve_http1(session, ReadAheadIo::new(stream)).await;
            }
        }
        _ if protocol == DetectedProtocol::Http2 => {
            session.socket.set_awaiting_head(false);
            Box::pin(http2::serve_connection(session, io)).await;
        }
        _ => {
            Box::pin(serve_http1(session, io)).await;
        }
    }
}

/// Performs the server's side of a TLS handshake as `host`. A failure is logged.
async fn accept_tls(session: &ClientSession, io: ReadAheadIo<ClientSocket>, host: &Host) -> Option<ClientTlsStream> {
    let log_failure =
        |cause: String| tracing::warn!(event = "handshake_failed", %host, "No TLS with a client for {host}: {cause}");
    session.socket.set_awaiting_head(true);
    let config = match session.proxy.ca.current().get_server_config(host) {
        Ok(config) => config,
        Err(error) => {
            log_failure(error.to_string());
            return None;
        }
    };
    let result = TlsAcceptor::from(config).accept(io.eager()).await;
    session.socket.set_awaiting_head(false);

    match result {
        Ok(mut stream) => {
            stream.get_mut().1.set_buffer_limit(Some(MAX_WRITE_BYTES));
            Some(Box::new(stream))
        }
        Err(error) => {
            let hint = match tls::to_server_name(host) {
                Ok(_) => "Does it trust sentinel's CA? `sentinel env` prints the variables".to_owned(),
                Err(name_error) => name_error.to_string(),
            };
            log_failure(format!("{}. {hint}.", format_root_cause(&error)));
            None
        }
    }
}

/// Copies bytes between `client` and `upstream`. A half-close is passed on in its own direction, and an error resets
/// the client's `socket`.
pub(super) async fn relay_bytes(socket: &ClientSocket, mut client: impl AsyncIo, mut upstream: Box<dyn AsyncIo>) {
    let result =
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, RELAY_BUFFER_BYTES, RELAY_BUFFER_BYTES)
            .await;
    if result.is_err() {
        socket.reset_on_close();
    }
}

/// Logs `error`, sends its response on a connection whose protocol cannot be inspected, and closes the connection.
/// The log's event name for a network denial is `barred`.
pub(super) async fn refuse_unknown_protocol(mut io: ReadAheadIo<ClientSocket>, error: ConnectionError<'_>) {
    let host = match &error {
        ConnectionError::NotHttp(endpoint) => Some(tracing::field::display(&endpoint.host)),
        _ => None,
    };
    tracing::info!(event = "barred", code = "not_http", host, "block  not_http: {error}");
    let _ = io.write_all(&error.encode_response()).await;
    close_with_linger(&mut io).await;
}

/// Shuts down `io`, and discards its input until the client closes or is idle. Closing with unread input would send a
/// reset, which destroys a response that the client has not read yet.
pub(super) async fn close_with_linger<T: AsyncIo>(io: &mut ReadAheadIo<T>) {
    if io.shutdown().await.is_err() {
        return;
    }
    let deadline = Instant::now() + MAX_LINGER_DURATION;
    while let Ok(Ok([_, ..])) = timeout_at(deadline.min(Instant::now() + LINGER_IDLE_TIMEOUT), io.peek()).await {
        io.discard_buffer();
    }
}
