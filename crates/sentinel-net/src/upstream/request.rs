//! Sends one request through a connection pool, with its response timeout and its retries.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, request::Parts, uri::Authority};
use hyper::body::{Body, Frame};

use super::{
    ConnectionPool, SendTracker, UpstreamError,
    error::{AttemptError, SendProgress},
    http1, http2,
    pool::ConnectionLease,
    replay_body::ReplayBody,
};
use crate::transport::{BoxBody, BoxError};

/// The most connections that one request is tried on. Each retry follows a connection that proved to be closed.
const MAX_ATTEMPTS: usize = 4;
/// How long an upload may continue after the whole response has arrived.
pub(super) const LATE_UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// The result of one attempt to send a request on one connection.
pub(super) type AttemptResult = Result<Response<UpstreamBody>, AttemptError>;

/// A request to an origin, without its body.
pub struct OutboundRequest<'a> {
    /// The request head. It has no hop-by-hop headers, other than those of an upgrade.
    pub head: &'a Parts,
    /// The origin as the client spelled it.
    pub authority: &'a Authority,
    /// The kind of connection that the request needs.
    pub kind: UpstreamRequestKind,
    /// Receives the report of whether any byte may have been written.
    pub send_tracker: &'a SendTracker,
    /// Whether the request may be sent again when the server may already have processed it.
    pub is_idempotent: bool,
    /// Receives the 1xx responses.
    pub informational_sink: Arc<dyn InformationalSink>,
}

/// The kind of connection that a request needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UpstreamRequestKind {
    /// Any pooled connection.
    Standard,
    /// A dedicated HTTP/1.1 connection, because the request switches protocols.
    Upgrade,
    /// HTTP/2 without TLS, because the client used that, as gRPC does.
    CleartextHttp2,
}

/// Receives the 1xx responses that precede a final response.
pub trait InformationalSink: Send + Sync {
    /// Passes on a 1xx response with `status` and `headers`.
    fn send_informational(&self, status: StatusCode, headers: &HeaderMap);
}

impl ConnectionPool {
    /// Sends `request` with `body`, and returns the response once its head has arrived.
    ///
    /// The timeout is `network.idle_timeout`, counted from the last byte of the upload.
    pub async fn send_request(
        self: &Arc<Self>,
        request: OutboundRequest<'_>,
        body: Option<BoxBody>,
    ) -> Result<Response<UpstreamBody>, UpstreamError> {
        request.send_tracker.report_received();
        let body = ReplayBody::new(body, &request.head.headers);
        let idle_timeout = self.dialer.network.idle_timeout;
        let mut attempts = pin!(self.send_with_retries(&request, &body));
        let mut remaining_time = idle_timeout.duration();
        loop {
            if let Ok(result) = tokio::time::timeout(remaining_time, &mut attempts).await {
                return result.map_err(|error| body.get_error().unwrap_or(error));
            }
            remaining_time = body
                .get_idle_duration()
                .and_then(|idle_duration| idle_timeout.duration().checked_sub(idle_duration))
                .ok_or(UpstreamError::ResponseTimeout(idle_timeout))?;
        }
    }

    async fn send_with_retries(
        self: &Arc<Self>,
        request: &OutboundRequest<'_>,
        body: &ReplayBody,
    ) -> Result<Response<UpstreamBody>, UpstreamError> {
        let mut attempt_number = 1;
        loop {
            // After one stale connection, the other idle connections in the pool are likely to be stale too.
            let skip_idle = attempt_number > 1;
            let lease = self.acquire_connection(request.kind, skip_idle).await?;

            let write_attempt = request.send_tracker.begin_write();
            let result = match lease {
                ConnectionLease::Http1(connection) => connection.send_request(self, request, body).await,
                ConnectionLease::Http2(stream) => stream.send_request(self.origin.is_tls, request, body).await,
                ConnectionLease::Upgrade(connection) => {
                    Box::pin(http1::send_upgrade_request(connection, request)).await
                }
            };
            let AttemptError { error, progress } = match result {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };

            let may_retry = match progress {
                SendProgress::NothingWritten => {
                    write_attempt.report_nothing_written();
                    true
                }
                SendProgress::Unprocessed => true,
                SendProgress::StaleConnection => request.is_idempotent,
                SendProgress::Unknown => false,
            };
            if !may_retry || attempt_number == MAX_ATTEMPTS || !body.rewind() {
                return Err(error);
            }
            attempt_number += 1;
        }
    }
}

/// A response body. It owns the connection or stream that it is read from, and releases that when it is dropped.
pub struct UpstreamBody(pub(super) UpstreamBodySource);

pub(super) enum UpstreamBodySource {
    Http1(http1::Http1UpstreamBody),
    Http2(http2::Http2UpstreamBody),
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.0 {
            UpstreamBodySource::Http1(source) => source.poll_frame(cx),
            UpstreamBodySource::Http2(source) => Pin::new(&mut source.body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            UpstreamBodySource::Http1(source) => source.is_end_stream(),
            UpstreamBodySource::Http2(source) => source.body.is_end_stream(),
        }
    }
}
