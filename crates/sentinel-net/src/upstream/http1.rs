//! HTTP/1.1 to an origin.
//!
//! A connection has no task of its own. The task that awaits the response polls it, which saves two task switches for
//! each request.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Request, StatusCode, Uri, Version,
    header::{CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING},
    uri::{Authority, Scheme},
};
use hyper::{
    body::{Body, Frame, Incoming},
    client::conn::http1::{Builder, SendRequest},
};
use hyper_util::rt::TokioIo;

use super::{
    ConnectionPool, OutboundRequest, UpstreamBody, UpstreamError,
    dial::DialedConnection,
    error::{AttemptError, SendProgress},
    parent_proxy,
    pool::MAX_IDLE_DURATION,
    replay_body::{ReplayBody, ReplayBodyReader},
    request::{AttemptResult, LATE_UPLOAD_TIMEOUT, UpstreamBodySource},
};
use crate::transport::{AsyncIo, BoxError, MAX_HEAD_BYTES, MAX_HEADERS, remove_length_for_trailers};

type Http1Driver = hyper::client::conn::http1::Connection<TokioIo<Box<dyn AsyncIo>>, ReplayBodyReader>;

/// An HTTP/1.1 connection. Its state is boxed, because it moves between the pool, a request and a response body.
pub(super) struct Http1Connection(Box<Http1ConnectionState>);

struct Http1ConnectionState {
    sender: SendRequest<ReplayBodyReader>,
    /// `None` once the connection has closed.
    driver: Option<Http1Driver>,
    /// The headers added to each request, if the connection is plain HTTP to a parent proxy.
    parent_headers: Option<HeaderMap>,
    /// The time until which the connection may be reused. `None` if it has not been used yet.
    reuse_deadline: Option<Instant>,
    idle_timeout: Duration,
}

impl Http1Connection {
    /// Starts HTTP/1.1 on `connection`.
    pub(super) async fn open(connection: DialedConnection) -> Result<Self, UpstreamError> {
        let (sender, driver) = perform_handshake(connection.io).await?;
        Ok(Self(Box::new(Http1ConnectionState {
            sender,
            driver: Some(driver),
            parent_headers: connection.parent_headers,
            reuse_deadline: None,
            idle_timeout: MAX_IDLE_DURATION,
        })))
    }

    /// Returns whether an idle connection can take another request. It cannot if the server may be closing it.
    pub(super) fn is_reusable(&mut self) -> bool {
        self.0.reuse_deadline.is_some_and(|deadline| Instant::now() < deadline) && self.is_ready()
    }

    /// Sends `request` with `body`. The response body returns the connection to `pool`.
    pub(super) async fn send_request(
        mut self,
        pool: &Arc<ConnectionPool>,
        request: &OutboundRequest<'_>,
        body: &ReplayBody,
    ) -> AttemptResult {
        let message = build_request(request, body, self.0.parent_headers.as_ref());
        let mut pending_response = pin!(self.0.sender.try_send_request(message));
        let result = poll_fn(|cx| {
            self.poll_driver(cx);
            pending_response.as_mut().poll(cx)
        });
        let response = result.await.map_err(|error| {
            let progress = match error.message() {
                Some(_) => SendProgress::NothingWritten,
                None if self.0.reuse_deadline.is_some() && !error.error().is_parse() => SendProgress::StaleConnection,
                None => SendProgress::Unknown,
            };
            AttemptError { error: UpstreamError::from_connection_error(error.error()), progress }
        })?;

        if self.0.parent_headers.is_some() && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            let error = parent_proxy::build_status_error(response.status().as_u16());
            return Err(AttemptError { error, progress: SendProgress::Unknown });
        }
        let keep_alive_timeout = parse_keep_alive_timeout(response.headers());
        self.0.idle_timeout = keep_alive_timeout.map_or(MAX_IDLE_DURATION, |timeout| timeout.min(MAX_IDLE_DURATION));
        let lease = Http1Lease { connection: self, pool: pool.clone() };
        Ok(response.map(|body| Http1UpstreamBody::wrap_incoming(body, Some(lease))))
    }

    fn is_ready(&mut self) -> bool {
        self.poll_driver(&mut Context::from_waker(Waker::noop()));
        self.0.driver.is_some() && self.0.sender.is_ready()
    }

    fn poll_driver(&mut self, cx: &mut Context<'_>) {
        // The driver's errors are also delivered to the response or its body.
        if self.0.driver.as_mut().is_some_and(|driver| Pin::new(driver).poll(cx).is_ready()) {
            self.0.driver = None;
        }
    }

    fn release_to_pool(mut self, pool: &ConnectionPool) {
        self.0.reuse_deadline = Some(Instant::now() + self.0.idle_timeout);
        pool.release_connection(self);
    }

    /// Finishes an upload to which the server responded early, and then releases the connection to `pool`.
    async fn finish_late_upload(mut self, pool: Arc<ConnectionPool>) {
        let upload = poll_fn(|cx| {
            self.poll_driver(cx);
            self.0.sender.poll_ready(cx)
        });
        if let Ok(Ok(())) = tokio::time::timeout(LATE_UPLOAD_TIMEOUT, upload).await {
            self.release_to_pool(&pool);
        }
    }
}

/// Sends a `request` to switch protocols on `connection`. After a 101, `hyper::upgrade::on` yields the connection.
pub(super) async fn send_upgrade_request(
    connection: Box<DialedConnection>,
    request: &OutboundRequest<'_>,
) -> AttemptResult {
    let (mut sender, driver) = perform_handshake(connection.io)
        .await
        .map_err(|error| AttemptError { error, progress: SendProgress::NothingWritten })?;
    tokio::spawn(driver.with_upgrades());
    match sender.send_request(build_request(request, &ReplayBody::default(), None)).await {
        Ok(response) => Ok(response.map(|body| Http1UpstreamBody::wrap_incoming(body, None))),
        Err(error) => {
            Err(AttemptError { error: UpstreamError::from_connection_error(&error), progress: SendProgress::Unknown })
        }
    }
}

async fn perform_handshake(
    io: Box<dyn AsyncIo>,
) -> Result<(SendRequest<ReplayBodyReader>, Http1Driver), UpstreamError> {
    let mut builder = Builder::new();
    builder.preserve_header_case(true).max_headers(MAX_HEADERS).max_buf_size(MAX_HEAD_BYTES);
    // RFC 9112 requires a proxy to repair these two defects in a response instead of rejecting it.
    builder.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
    builder.handshake(TokioIo::new(io)).await.map_err(|error| UpstreamError::from_connection_error(&error))
}

/// Converts `request` to HTTP/1.1. With `parent_headers`, it has the absolute form that a parent proxy expects.
fn build_request(
    request: &OutboundRequest<'_>,
    body: &ReplayBody,
    parent_headers: Option<&HeaderMap>,
) -> Request<ReplayBodyReader> {
    let mut head = request.head.clone();
    let mut target = http::uri::Parts::default();
    target.path_and_query = head.uri.path_and_query().cloned();
    if let Some(parent_headers) = parent_headers {
        target.scheme = Some(Scheme::HTTP);
        target.authority = Some(request.authority.clone());
        for (name, value) in parent_headers {
            head.headers.append(name, value.clone());
        }
    }
    head.uri = Uri::from_parts(target).unwrap_or_default();
    if !head.headers.contains_key(HOST) {
        prepend_host_header(&mut head.headers, request.authority);
    }

    let reader = body.create_reader();
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
        if !reader.is_end_stream() {
            remove_length_for_trailers(&mut head.headers);
        }
    }
    head.version = Version::HTTP_11;
    if !reader.is_end_stream() && !head.headers.contains_key(CONTENT_LENGTH) {
        head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }

    let mut message = Request::from_parts(head, reader);
    let informational_sink = request.informational_sink.clone();
    let body = body.clone();
    hyper::ext::on_informational(&mut message, move |response| {
        body.handle_informational(response.status(), response.headers(), &*informational_sink);
    });
    message
}

fn prepend_host_header(headers: &mut HeaderMap, authority: &Authority) {
    let host = HeaderValue::from_str(authority.as_str()).expect("an authority is visible ASCII");
    let other_headers = std::mem::replace(headers, HeaderMap::from_iter([(HOST, host)]));
    headers.extend(other_headers);
}

/// Joins the `Cookie` values, which HTTP/2 may split and HTTP/1.1 may not (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let values: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if values.len() > 1 {
        let joined_value = HeaderValue::from_bytes(&values.join(&b"; "[..])).expect("each part is a valid value");
        headers.insert(COOKIE, joined_value);
    }
}

/// Returns one second less than the server's `Keep-Alive: timeout=N`, so that no request races with its close.
fn parse_keep_alive_timeout(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = headers.get("keep-alive")?.to_str().ok()?.split(',');
    let seconds: u64 = parameters.find_map(|parameter| parameter.trim().strip_prefix("timeout="))?.parse().ok()?;
    Some(Duration::from_secs(seconds.saturating_sub(1)))
}

/// A connection that is in use, and the pool that it returns to.
struct Http1Lease {
    connection: Http1Connection,
    pool: Arc<ConnectionPool>,
}

/// A response body that drives its connection, and returns the connection to the pool if it is read to its end.
pub(super) struct Http1UpstreamBody {
    body: Incoming,
    has_ended: bool,
    /// `None` for the response to an upgrade request, whose connection is not pooled.
    lease: Option<Http1Lease>,
}

impl Http1UpstreamBody {
    fn wrap_incoming(body: Incoming, lease: Option<Http1Lease>) -> UpstreamBody {
        UpstreamBody(UpstreamBodySource::Http1(Self { body, has_ended: false, lease }))
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut poll = Pin::new(&mut self.body).poll_frame(cx);
        if poll.is_pending()
            && let Some(lease) = &mut self.lease
        {
            lease.connection.poll_driver(cx);
            poll = Pin::new(&mut self.body).poll_frame(cx);
        }
        let frame = ready!(poll);
        self.has_ended = frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.has_ended || self.body.is_end_stream()
    }
}

impl Drop for Http1UpstreamBody {
    fn drop(&mut self) {
        let Some(Http1Lease { mut connection, pool }) = self.lease.take() else { return };
        if !self.is_end_stream() {
            return;
        }
        if connection.is_ready() {
            connection.release_to_pool(&pool);
        } else if connection.0.driver.is_some()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(connection.finish_late_upload(pool));
        }
    }
}
