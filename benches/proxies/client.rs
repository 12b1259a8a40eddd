//! The benchmark's HTTPS client. It accepts only status 200 with the expected body length, so that a failing proxy
//! cannot appear fast.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::origin::{FillerBody, Origin, SMALL_BODY_BYTES};

/// How much of an error response is quoted in the error message.
const MAX_ERROR_BODY_BYTES: usize = 200;

/// A request body: generated filler bytes, or a JSON document.
type Payload = Either<FillerBody, Full<Bytes>>;

/// The parameters for connecting to an origin, directly or through a proxy.
#[derive(Clone)]
pub(crate) struct Route {
    /// The address of the TCP connection: that of the proxy, or of the origin itself.
    pub first_hop: SocketAddr,
    /// Whether to open a tunnel with `CONNECT`. Otherwise the TLS handshake is sent directly to `first_hop`.
    pub uses_connect: bool,
    pub origin: Origin,
    pub tls: Arc<ClientConfig>,
    /// Whether the client uses HTTP/2 instead of HTTP/1.1.
    pub uses_http2: bool,
}

/// A request to send, which also determines the expected length of the response.
#[derive(Clone)]
pub(crate) enum RequestSpec {
    /// A GET of this many bytes.
    Download(u64),
    /// A POST of this many bytes.
    Upload(u64),
    /// A POST of this JSON body.
    Json(Bytes),
    /// A GET of the numbered item, with this `payment-signature` header.
    Paid(usize, HeaderValue),
    /// A GET of this many server-sent events.
    EventStream(u64),
}

/// A GET of 1 KiB.
pub(crate) const SMALL_REQUEST: RequestSpec = RequestSpec::Download(SMALL_BODY_BYTES);

/// One HTTPS connection to an origin.
pub(crate) struct Client {
    sender: Sender,
    authority: HeaderValue,
    /// The scheme and authority that precede the path in HTTP/2. It is empty for HTTP/1.1.
    uri_prefix: String,
    /// The task that performs the I/O of the connection. Dropping it closes the connection.
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

enum Sender {
    Http1(http1::SendRequest<Payload>),
    Http2(http2::SendRequest<Payload>),
}

impl Route {
    /// Opens a connection and completes the TLS and HTTP handshakes.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let authority = format!("{}:{}", self.origin.host, self.origin.address.port());
        let mut tcp = TcpStream::connect(self.first_hop).await?;
        tcp.set_nodelay(true)?;
        if self.uses_connect {
            open_tunnel(&mut tcp, &authority).await?;
        }
        let protocol: &[u8] = if self.uses_http2 { b"h2" } else { b"http/1.1" };
        let connector = TlsConnector::from(self.tls.clone());
        let server_name = self.origin.host.clone().try_into()?;
        let io = TokioIo::new(connector.with_alpn(vec![protocol.into()]).connect(server_name, tcp).await?);
        let (sender, driver, uri_prefix) = if self.uses_http2 {
            let (sender, driver) = http2::handshake(TokioExecutor::new(), io).await?;
            (Sender::Http2(sender), tokio::spawn(driver), format!("https://{authority}"))
        } else {
            let (sender, driver) = http1::handshake(io).await?;
            (Sender::Http1(sender), tokio::spawn(driver), String::new())
        };
        Ok(Client { sender, authority: authority.parse()?, uri_prefix, _driver: AbortOnDropHandle::new(driver) })
    }

    /// Opens a connection and completes one small request on it.
    pub(crate) async fn connect_and_warm_up(&self) -> Result<Client> {
        let mut client = self.connect().await?;
        client.fetch(SMALL_REQUEST).await?;
        Ok(client)
    }
}

/// Sends `CONNECT` for `authority` on `tcp`. Fails unless the proxy responds with status 200.
async fn open_tunnel(tcp: &mut TcpStream, authority: &str) -> Result<()> {
    tcp.write_all(format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n").as_bytes()).await?;
    let mut head = Vec::with_capacity(512);
    while !head.windows(4).any(|window| window == b"\r\n\r\n") {
        ensure!(tcp.read_buf(&mut head).await? > 0, "the proxy closed the connection without responding to CONNECT");
    }
    ensure!(head.get(9..12) == Some(b"200"), "CONNECT failed with the response {}", head.escape_ascii());
    Ok(())
}

impl Client {
    /// Sends the request `spec` and reads the whole response. Fails if the body does not have the expected length.
    pub(crate) async fn fetch(&mut self, spec: RequestSpec) -> Result<()> {
        let expected = if let RequestSpec::Download(length) = spec { length } else { SMALL_BODY_BYTES };
        let mut body = self.send_request(spec).await?;
        let mut length = 0;
        while let Some(frame) = body.frame().await {
            length += frame?.data_ref().map_or(0, Bytes::len) as u64;
        }
        ensure!(length == expected, "the response body has {length} bytes, expected {expected}");
        Ok(())
    }

    /// Sends the request `spec` and returns the unread response body. Fails unless the status is 200.
    pub(crate) async fn send_request(&mut self, spec: RequestSpec) -> Result<Incoming> {
        let mut request = self.build_request(spec)?;
        let response = match &mut self.sender {
            Sender::Http1(sender) => {
                request.headers_mut().insert(header::HOST, self.authority.clone());
                sender.ready().await.context("the connection was not kept open")?;
                sender.send_request(request).await?
            }
            Sender::Http2(sender) => sender.send_request(request).await?,
        };
        let (head, body) = response.into_parts();
        if head.status != StatusCode::OK {
            let body = body.collect().await?.to_bytes();
            anyhow::bail!(
                "the request failed with status {}: {}",
                head.status,
                body[..body.len().min(MAX_ERROR_BODY_BYTES)].escape_ascii()
            );
        }
        Ok(body)
    }

    fn build_request(&self, spec: RequestSpec) -> Result<Request<Payload>> {
        let request = Request::builder()
            .header(header::USER_AGENT, HeaderValue::from_static("load/1.0"))
            .header(header::ACCEPT, HeaderValue::from_static("*/*"))
            .header(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip, deflate"));
        let empty_body = Either::Left(FillerBody(0));
        let uri_prefix = &self.uri_prefix;
        let request = match spec {
            RequestSpec::Download(length) => request.uri(format!("{uri_prefix}/bytes/{length}")).body(empty_body),
            RequestSpec::EventStream(count) => request.uri(format!("{uri_prefix}/events/{count}")).body(empty_body),
            RequestSpec::Paid(item, payment) => {
                request.header("payment-signature", payment).uri(format!("{uri_prefix}/paid/{item}")).body(empty_body)
            }
            RequestSpec::Upload(length) => request
                .method(Method::POST)
                .uri(format!("{uri_prefix}/upload/{length}"))
                .body(Either::Left(FillerBody(length))),
            RequestSpec::Json(json) => request
                .method(Method::POST)
                .header(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))
                .uri(format!("{uri_prefix}/upload/{}/v1/messages", json.len()))
                .body(Either::Right(Full::new(json))),
        };
        Ok(request?)
    }
}
