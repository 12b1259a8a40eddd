//! Mock servers on loopback that accept any host name.

use std::{
    net::SocketAddr,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use sentinel_net::{
    ca::CertificateAuthority,
    transport::{AsyncIo, BoxBody, BoxError},
};
use tokio::{net::TcpListener, task::AbortHandle};

/// The CA that signs the certificate of every mock origin. It is not the proxy's CA.
pub(crate) static ORIGIN_CA: LazyLock<CertificateAuthority> =
    LazyLock::new(|| CertificateAuthority::new_ephemeral().unwrap());

/// The protocols that a mock origin accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OriginProtocol {
    /// No TLS.
    Plaintext,
    /// TLS with only HTTP/1.1.
    Http1,
    /// TLS with HTTP/2 and HTTP/1.1.
    Http2,
}

/// A server on an ephemeral loopback port, which stops accepting connections when it is dropped.
pub(crate) struct MockOrigin {
    pub address: SocketAddr,
    pub protocol: OriginProtocol,
    connection_count: Arc<AtomicUsize>,
    received_requests: Arc<Mutex<Vec<Request<Bytes>>>>,
    task: AbortHandle,
}

/// Returns a response body that consists of `bytes`.
pub(crate) fn build_full_body(bytes: impl Into<Bytes>) -> BoxBody {
    BoxBody::new(Full::new(bytes.into()).map_err(Into::into))
}

impl MockOrigin {
    /// Starts an origin that buffers each request, answers it with `handler`, and records it for
    /// [`received_requests`](Self::received_requests).
    pub(crate) async fn start_with_handler(
        protocol: OriginProtocol,
        handler: impl Fn(&Request<Bytes>) -> Response<BoxBody> + Send + Sync + 'static,
    ) -> Self {
        let handler = Arc::new(handler);
        let received_requests = Arc::new(Mutex::new(Vec::new()));
        let recorded_requests = received_requests.clone();
        let mut origin = Self::start_streaming(protocol, move |request| {
            let handler = handler.clone();
            let recorded_requests = recorded_requests.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect().await?.to_bytes());
                let response = handler(&request);
                recorded_requests.lock().unwrap().push(request);
                Ok(response)
            }
        })
        .await;
        origin.received_requests = received_requests;
        origin
    }

    /// Starts an origin that echoes each request body, or answers `ok` if the body is empty.
    pub(crate) async fn start_echo(protocol: OriginProtocol) -> Self {
        Self::start_with_handler(protocol, |request| match request.body().clone() {
            body if body.is_empty() => Response::new(build_full_body("ok")),
            body => Response::new(build_full_body(body)),
        })
        .await
    }

    /// Starts an origin that answers `ok` and presents a certificate for `host` from `ca`, whatever name is requested.
    pub(crate) async fn start_with_certificate(ca: &CertificateAuthority, host: &str) -> Self {
        let acceptor = tokio_rustls::TlsAcceptor::from(ca.get_server_config(&host.parse().unwrap()).unwrap());
        let mut origin = Self::start_raw(OriginProtocol::Plaintext, move |io| {
            let accepted = acceptor.accept(io);
            async move {
                let Ok(tls) = accepted.await else { return };
                let service = service_fn(async |_| {
                    Ok::<_, std::convert::Infallible>(Response::new(Full::new(Bytes::from("ok"))))
                });
                drop(auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(tls), service).await);
            }
        })
        .await;
        origin.protocol = OriginProtocol::Http2;
        origin
    }

    /// Starts an origin that passes each request to `handler` without buffering. An error aborts the connection or
    /// stream.
    pub(crate) async fn start_streaming<F>(
        protocol: OriginProtocol,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response<BoxBody>, BoxError>> + Send + 'static,
    {
        Self::start_raw(protocol, move |io| {
            let service = service_fn(handler.clone());
            let builder = auto::Builder::new(TokioExecutor::new());
            let connection = builder.serve_connection_with_upgrades(TokioIo::new(io), service).into_owned();
            async move { drop(connection.await) }
        })
        .await
    }

    /// Starts an origin that passes each connection to `handler`, after the TLS handshake if `protocol` has one.
    pub(crate) async fn start_raw<F>(
        protocol: OriginProtocol,
        handler: impl Fn(Box<dyn AsyncIo>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener: TcpListener = sentinel_proxy::server::bind_listener(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let handler = Arc::new(handler);
        let connection_count = Arc::new(AtomicUsize::new(0));
        let counter = connection_count.clone();
        let task = tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                counter.fetch_add(1, Ordering::SeqCst);
                tcp.set_nodelay(true).unwrap();
                let handler = handler.clone();
                tokio::spawn(async move {
                    if let Some(io) = accept_optional_tls(tcp, protocol).await {
                        handler(io).await;
                    }
                });
            }
        });
        Self { address, protocol, connection_count, received_requests: Arc::default(), task: task.abort_handle() }
    }

    /// Returns the URL of `host_and_path`, such as `seller.test/a?b`, with this origin's scheme and port.
    pub(crate) fn url(&self, host_and_path: &str) -> String {
        let (host, path) = host_and_path.split_once('/').unwrap_or((host_and_path, ""));
        let scheme = if self.protocol == OriginProtocol::Plaintext { "http" } else { "https" };
        format!("{scheme}://{host}:{}/{path}", self.address.port())
    }

    /// Returns `host` with this origin's port.
    pub(crate) fn authority(&self, host: &str) -> String {
        format!("{host}:{}", self.address.port())
    }

    /// Returns the number of connections accepted so far.
    pub(crate) fn connection_count(&self) -> usize {
        self.connection_count.load(Ordering::SeqCst)
    }

    /// Returns the requests answered so far. Only an origin that buffers requests records them.
    pub(crate) fn received_requests(&self) -> Vec<Request<Bytes>> {
        self.received_requests.lock().unwrap().clone()
    }
}

impl Drop for MockOrigin {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Performs the TLS handshake that `protocol` requires, if any. Returns `None` if the handshake fails.
async fn accept_optional_tls(tcp: tokio::net::TcpStream, protocol: OriginProtocol) -> Option<Box<dyn AsyncIo>> {
    if protocol == OriginProtocol::Plaintext {
        return Some(Box::new(tcp));
    }
    let hello = tokio_rustls::LazyConfigAcceptor::new(Default::default(), tcp).await.ok()?;
    let host = hello.client_hello().server_name().unwrap_or("127.0.0.1").parse().unwrap();
    let mut config = Arc::unwrap_or_clone(ORIGIN_CA.get_server_config(&host).unwrap());
    config.alpn_protocols.retain(|name| name != b"h2" || protocol == OriginProtocol::Http2);
    Some(Box::new(hello.into_stream(Arc::new(config)).await.ok()?))
}
