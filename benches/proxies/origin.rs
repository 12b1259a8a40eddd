//! The origin servers behind the proxy. They run in the same process as the load generator.
//!
//! | Path | Response |
//! |---|---|
//! | `/bytes/N` | N bytes |
//! | `/upload/N` | 1 KiB, after a request body of exactly N bytes; `/v1/messages` may follow |
//! | `/paid/N` | 1 KiB and a receipt, to a request with a payment |
//! | `/events/N` | N server-sent events, each with the time at which it was written |

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Either};
use hyper::{
    body::{Body, Frame, Incoming, SizeHint},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::ServerConfig;
use sentinel::demo::encode_json_header;
use serde_json::json;
use tokio::time::Interval;
use tokio_rustls::TlsAcceptor;

use crate::certificates::CertificateAuthority;

/// The length of a small response body.
pub(crate) const SMALL_BODY_BYTES: u64 = 1024;
/// The reference point of event timestamps, which the client shares.
pub(crate) static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The time between two server-sent events.
pub(crate) const EVENT_INTERVAL: Duration = Duration::from_millis(2);
/// One body chunk. Its size is the maximum of a TLS record and the default maximum of an HTTP/2 frame.
static FILLER_CHUNK: [u8; 16 * 1024] = [b'x'; 16 * 1024];
static RECEIPT: LazyLock<HeaderValue> = LazyLock::new(|| {
    let receipt = json!({ "success": true, "transaction": format!("0x{:064x}", 1), "network": "eip155:84532" });
    encode_json_header(&receipt).parse().expect("base64 is a header value")
});

/// The host name and address of a running origin server.
#[derive(Clone)]
pub(crate) struct Origin {
    pub host: String,
    pub address: SocketAddr,
}

impl Origin {
    /// Starts a server for `host`, which is `localhost` or a loopback address. It presents a certificate from
    /// `authority` and offers the ALPN `protocols`.
    pub(crate) fn start(authority: &CertificateAuthority, host: &str, protocols: &[&str]) -> Result<Self> {
        let listener = sentinel_proxy::server::bind_listener((host.parse().unwrap_or(Ipv4Addr::LOCALHOST), 0).into())?;
        let address = listener.local_addr()?;
        let tls = authority.build_server_config(host, protocols)?;
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tokio::spawn(serve_tls_connection(tcp, tls.clone()));
            }
        });
        Ok(Self { host: host.into(), address })
    }
}

async fn serve_tls_connection(
    tcp: tokio::net::TcpStream,
    tls: Arc<ServerConfig>,
) -> Result<(), sentinel_net::transport::BoxError> {
    tcp.set_nodelay(true)?;
    let io = TokioIo::new(TlsAcceptor::from(tls).accept(tcp).await?);
    auto::Builder::new(TokioExecutor::new()).serve_connection(io, service_fn(handle_request)).await
}

async fn handle_request(request: Request<Incoming>) -> Result<Response<Either<FillerBody, EventStream>>> {
    let (head, mut body) = request.into_parts();
    let mut received_bytes = 0;
    while let Some(frame) = body.frame().await {
        received_bytes += frame?.data_ref().map_or(0, Bytes::len) as u64;
    }
    let (route, number) = head.uri.path().trim_end_matches("/v1/messages").rsplit_once('/').unwrap_or_default();
    let response = Response::builder().header("server", "origin").header("cache-control", "no-store");
    let (response, length) = match (route, number.parse()?) {
        ("/events", remaining_count) => {
            let events = EventStream { remaining_count, ticks: tokio::time::interval(EVENT_INTERVAL) };
            return Ok(response.header("content-type", "text/event-stream").body(Either::Right(events))?);
        }
        ("/bytes", length) => (response, length),
        ("/upload", length) if length == received_bytes => (response, SMALL_BODY_BYTES),
        ("/paid", _) if head.headers.contains_key("payment-signature") => {
            (response.header("payment-response", &*RECEIPT), SMALL_BODY_BYTES)
        }
        _ => (response.status(400), 0),
    };
    Ok(response.header("content-type", "text/plain").body(Either::Left(FillerBody(length)))?)
}

/// A body of filler bytes. The field is the number of bytes that remain to be sent.
pub(crate) struct FillerBody(pub u64);

impl Body for FillerBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let length = self.0.min(FILLER_CHUNK.len() as u64);
        self.0 -= length;
        Poll::Ready((length > 0).then(|| Ok(Frame::data(Bytes::from_static(&FILLER_CHUNK[..length as usize])))))
    }

    fn is_end_stream(&self) -> bool {
        self.0 == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0)
    }
}

/// A body of server-sent events, each of which contains the nanoseconds since [`EPOCH`].
struct EventStream {
    remaining_count: u64,
    ticks: Interval,
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.remaining_count == 0 {
            return Poll::Ready(None);
        }
        ready!(self.ticks.poll_tick(cx));
        self.remaining_count -= 1;
        Poll::Ready(Some(Ok(Frame::data(format!("data: {}\n\n", EPOCH.elapsed().as_nanos()).into()))))
    }
}
