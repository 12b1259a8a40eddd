//! Byte-level HTTP clients and servers, for behavior that an ordinary library would hide or correct.

use std::{io, sync::Arc};

use bytes::Bytes;
use h2::{RecvStream, client::SendRequest};
use http::{HeaderMap, Request, Response};
use rustls::{ClientConfig, pki_types::ServerName};
use sentinel_net::transport::AsyncIo;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    sync::{Mutex, mpsc},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    SeededRng, TEST_TIMEOUT,
    binary::ProxyProcess,
    origin::{MockOrigin, OriginProtocol},
};

pub(crate) const OK_RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
pub(crate) const CHUNKED_RESPONSE_HEAD: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

/// Awaits `future`, and panics if it takes longer than [`TEST_TIMEOUT`].
pub(crate) async fn await_with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, future).await.expect("the operation exceeded TEST_TIMEOUT")
}

/// Returns `length` deterministic bytes in which a lost, repeated or reordered range is detectable.
pub(crate) fn generate_test_bytes(length: usize) -> Bytes {
    let mut rng = SeededRng(length as u64);
    let block: Vec<u8> = (0..4099).map(|_| rng.next_below(256) as u8).collect();
    Bytes::from(block.repeat(length / block.len() + 1)).slice(..length)
}

/// Returns a bound socket and its port, which refuses connections for as long as the socket is kept.
pub(crate) fn reserve_closed_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

/// Either end of an HTTP/1 connection.
pub(crate) struct RawHttpConnection(pub BufReader<Box<dyn AsyncIo>>);

/// An HTTP/1 request or response.
#[derive(Debug)]
pub(crate) struct RawHttpMessage {
    /// The start line and the header lines, each ending in CRLF.
    pub head: String,
    pub body: Vec<u8>,
    pub trailers: String,
}

impl RawHttpMessage {
    /// Returns the status code of a response.
    pub(crate) fn status(&self) -> u16 {
        self.head[9..12].parse().unwrap()
    }

    /// Returns the value of the first header called `name`, ignoring case.
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(header_name, _)| header_name.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// Returns the refusal or error code if sentinel generated the response, and otherwise the status.
    pub(crate) fn outcome_code(&self) -> String {
        match self.header("sentinel-error").or(self.header("sentinel-decision")) {
            Some(_) => {
                serde_json::from_slice::<serde_json::Value>(&self.body).unwrap()["code"].as_str().unwrap().into()
            }
            None => self.status().to_string(),
        }
    }
}

impl RawHttpConnection {
    pub(crate) fn new(io: impl AsyncIo) -> Self {
        Self(BufReader::new(Box::new(io)))
    }

    pub(crate) async fn connect_to_proxy(proxy: &ProxyProcess) -> Self {
        let tcp = TcpStream::connect(proxy.address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        Self::new(tcp)
    }

    /// Sends a CONNECT request for `authority`, and returns the response.
    pub(crate) async fn send_connect(&mut self, authority: &str) -> RawHttpMessage {
        self.send(format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n")).await;
        self.read_message().await
    }

    /// Connects to `proxy`, and asserts that it accepts a CONNECT request for `authority`.
    pub(crate) async fn open_tunnel(proxy: &ProxyProcess, authority: &str) -> Self {
        let mut connection = Self::connect_to_proxy(proxy).await;
        let response = connection.send_connect(authority).await;
        assert_eq!(response.status(), 200, "{authority}: {response:?}");
        connection
    }

    /// Performs a client TLS handshake for `host` over this connection.
    pub(crate) async fn handshake_tls(
        self,
        config: ClientConfig,
        host: &str,
    ) -> io::Result<TlsStream<BufReader<Box<dyn AsyncIo>>>> {
        let name = ServerName::try_from(host.to_owned()).unwrap();
        await_with_timeout(TlsConnector::from(Arc::new(config)).connect(name, self.0)).await
    }

    /// Opens a tunnel to `origin` as `a.test`, with TLS if the origin uses it.
    pub(crate) async fn open(proxy: &ProxyProcess, origin: &MockOrigin) -> Self {
        Self::open_with_alpn("http/1.1", proxy, origin).await
    }

    async fn open_with_alpn(alpn: &str, proxy: &ProxyProcess, origin: &MockOrigin) -> Self {
        let connection = Self::open_tunnel(proxy, &origin.authority("a.test")).await;
        match origin.protocol {
            OriginProtocol::Plaintext => connection,
            _ => Self::new(connection.handshake_tls(proxy.build_tls_config(&[alpn]), "a.test").await.unwrap()),
        }
    }

    /// Writes and flushes `bytes`. Fails if the peer has closed the connection.
    pub(crate) async fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        await_with_timeout(self.0.write_all(bytes.as_ref())).await?;
        await_with_timeout(self.0.flush()).await
    }

    pub(crate) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_send(bytes).await.unwrap();
    }

    /// Sends a request head for `a.test`. `method_and_target` is, for example, `GET /`. Each line of `headers` must end
    /// in CRLF.
    pub(crate) async fn send_request_head(&mut self, method_and_target: &str, headers: &str) {
        self.send(format!("{method_and_target} HTTP/1.1\r\nHost: a.test\r\n{headers}\r\n")).await;
    }

    /// Sends a GET request for `target`, and returns the response.
    pub(crate) async fn get(&mut self, target: &str) -> RawHttpMessage {
        self.send_request_head(&format!("GET {target}"), "").await;
        self.read_message().await
    }

    /// Sends `data` as one chunk of a chunked body.
    pub(crate) async fn send_chunk(&mut self, data: &str) {
        self.send(format!("{:x}\r\n{data}\r\n", data.len())).await;
    }

    pub(crate) async fn shutdown_write(&mut self) {
        await_with_timeout(self.0.shutdown()).await.unwrap();
    }

    async fn read_line(&mut self) -> String {
        let mut line = String::new();
        await_with_timeout(self.0.read_line(&mut line)).await.unwrap();
        assert!(line.ends_with("\r\n"), "the connection ended after {line:?}");
        line
    }

    async fn read_header_lines(&mut self) -> String {
        let mut lines = String::new();
        loop {
            let line = self.read_line().await;
            if line == "\r\n" {
                return lines;
            }
            lines += &line;
        }
    }

    /// Reads the next head, and leaves its body unread.
    pub(crate) async fn read_head(&mut self) -> RawHttpMessage {
        RawHttpMessage { head: self.read_header_lines().await, body: Vec::new(), trailers: String::new() }
    }

    /// Reads the next head, and the body that its `Content-Length` or chunked coding delimits.
    pub(crate) async fn read_message(&mut self) -> RawHttpMessage {
        let mut message = self.read_head().await;
        if message.header("transfer-encoding").is_some() {
            while let chunk @ [_, ..] = &self.read_chunk().await[..] {
                message.body.extend(chunk);
            }
            message.trailers = self.read_header_lines().await;
        } else if let Some(length) = message.header("content-length") {
            message.body = self.read_bytes(length.parse().unwrap()).await;
        }
        message
    }

    /// Reads one chunk of a chunked body. The last chunk is empty.
    pub(crate) async fn read_chunk(&mut self) -> Vec<u8> {
        let length = usize::from_str_radix(self.read_line().await.trim(), 16).unwrap();
        let chunk = self.read_bytes(length).await;
        if length > 0 {
            assert_eq!(self.read_line().await, "\r\n");
        }
        chunk
    }

    pub(crate) async fn read_bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        await_with_timeout(self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    /// Reads until the peer closes the connection. Fails if the connection is reset.
    pub(crate) async fn read_to_end(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        await_with_timeout(self.0.read_to_end(&mut bytes)).await.map(|_| bytes)
    }

    /// Like [`read_to_end`](Self::read_to_end), but slower than any sender, so that every buffer on the path fills.
    pub(crate) async fn read_to_end_slowly(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        while await_with_timeout((&mut self.0).take(64 * 1024).read_to_end(&mut bytes)).await.unwrap() > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        bytes
    }

    /// Waits for data or a close, and returns whether the connection was closed or reset with no more data.
    pub(crate) async fn is_at_eof(&mut self) -> bool {
        !matches!(await_with_timeout(self.0.fill_buf()).await, Ok([_, ..]))
    }
}

/// An origin that hands each accepted connection to the test, which then acts as the server.
pub(crate) struct ManualOrigin {
    pub origin: MockOrigin,
    accepted_connections: Mutex<mpsc::UnboundedReceiver<RawHttpConnection>>,
}

impl ManualOrigin {
    pub(crate) async fn start(protocol: OriginProtocol) -> Self {
        let (sender, accepted) = mpsc::unbounded_channel();
        let origin = MockOrigin::start_raw(protocol, move |io| {
            drop(sender.send(RawHttpConnection::new(io)));
            async {}
        })
        .await;
        Self { origin, accepted_connections: Mutex::new(accepted) }
    }

    /// Waits for the next connection.
    pub(crate) async fn accept(&self) -> RawHttpConnection {
        await_with_timeout(self.accepted_connections.lock().await.recv()).await.unwrap()
    }

    /// Waits for the next connection, and returns it with the head of its first request.
    pub(crate) async fn accept_request(&self) -> (RawHttpConnection, RawHttpMessage) {
        let mut connection = self.accept().await;
        let head = connection.read_head().await;
        (connection, head)
    }

    /// Waits for the next connection, performs the HTTP/2 handshake, and returns a receiver of its streams.
    pub(crate) async fn accept_http2(&self) -> Http2StreamReceiver {
        let mut connection = await_with_timeout(h2::server::handshake(self.accept().await.0)).await.unwrap();
        let (sender, streams) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Ok(stream)) = connection.accept().await {
                drop(sender.send(stream));
            }
        });
        Http2StreamReceiver(streams)
    }
}

impl std::ops::Deref for ManualOrigin {
    type Target = MockOrigin;

    fn deref(&self) -> &MockOrigin {
        &self.origin
    }
}

type Http2ServerStream = (Request<RecvStream>, h2::server::SendResponse<Bytes>);

/// The incoming streams of one HTTP/2 server connection.
pub(crate) struct Http2StreamReceiver(mpsc::UnboundedReceiver<Http2ServerStream>);

impl Http2StreamReceiver {
    pub(crate) async fn accept_stream(&mut self) -> Http2ServerStream {
        await_with_timeout(self.0.recv()).await.unwrap()
    }
}

/// Opens an HTTP/2 connection through `proxy` to `origin` as `a.test`, with TLS if the origin uses it.
pub(crate) async fn connect_http2(proxy: &ProxyProcess, origin: &MockOrigin) -> SendRequest<Bytes> {
    let io = RawHttpConnection::open_with_alpn("h2", proxy, origin).await.0;
    let handshake = h2::client::Builder::new().initial_connection_window_size(1 << 30).handshake(io);
    let (sender, connection) = await_with_timeout(handshake).await.unwrap();
    tokio::spawn(connection);
    await_with_timeout(sender.ready()).await.unwrap()
}

/// Builds a request for `path` at `origin` as `a.test`.
pub(crate) fn build_http2_request(method: &str, origin: &MockOrigin, path: &str) -> Request<()> {
    Request::builder().method(method).uri(origin.url(&format!("a.test{path}"))).body(()).unwrap()
}

pub(crate) fn build_status_response(status: u16) -> Response<()> {
    Response::builder().status(status).body(()).unwrap()
}

/// Reads the next DATA frame of `stream` and releases its flow-control capacity. Returns `None` at the end.
pub(crate) async fn read_http2_data(stream: &mut RecvStream) -> Option<Result<Bytes, h2::Error>> {
    let data = await_with_timeout(stream.data()).await?;
    if let Ok(bytes) = &data {
        // The peer may already have closed the stream, and then the window no longer matters.
        let _ = stream.flow_control().release_capacity(bytes.len());
    }
    Some(data)
}

/// Reads the rest of `stream`, and returns its body and trailers.
pub(crate) async fn read_http2_body(mut stream: RecvStream) -> Result<(Vec<u8>, HeaderMap), h2::Error> {
    let mut body = Vec::new();
    while let Some(data) = read_http2_data(&mut stream).await {
        body.extend_from_slice(&data?);
    }
    Ok((body, await_with_timeout(stream.trailers()).await?.unwrap_or_default()))
}

/// Builds a TLS configuration that trusts only `roots`.
pub(crate) fn build_tls_config_with_roots(roots: &[rustls::pki_types::CertificateDer<'static>]) -> ClientConfig {
    let mut store = rustls::RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    let config = ClientConfig::builder_with_provider(sentinel_net::transport::tls::get_crypto_provider());
    config.with_safe_default_protocol_versions().unwrap().with_root_certificates(store).with_no_client_auth()
}
