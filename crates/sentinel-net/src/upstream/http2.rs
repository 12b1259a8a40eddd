//! HTTP/2 to an origin. One connection carries the requests of many clients, and batches their writes.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Instant,
};

use bytes::Bytes;
use h2::{Reason, client::SendRequest};
use http::{
    Request, Uri, Version,
    header::HOST,
    uri::{PathAndQuery, Scheme},
};
use hyper::body::Body;
use tokio_util::task::AbortOnDropHandle;

use super::{
    OutboundRequest, UpstreamBody, UpstreamError,
    error::{AttemptError, SendProgress},
    pool::MAX_IDLE_DURATION,
    replay_body::ReplayBody,
    request::{AttemptResult, LATE_UPLOAD_TIMEOUT, UpstreamBodySource},
};
use crate::transport::{
    AsyncIo, MAX_HEAD_BYTES,
    buffer_limit::{BufferKind, BufferReservation},
    coalesce_writes, copy_headers_except,
    http2::{
        CONNECTION_WINDOW_BYTES, Http2RecvBody, LARGE_WINDOW_BYTES, MAX_FRAME_BYTES, MAX_STREAMS, SMALL_WINDOW_BYTES,
        detach_headers, send_body,
    },
};

/// The stream limit that RFC 9113 recommends for servers. It is assumed until the server's settings arrive.
const ASSUMED_MAX_STREAMS: usize = 100;

/// Whether a connection accepts new requests. Each request in flight holds a clone, so the reference count tracks them.
type ConnectionOpenFlag = Arc<AtomicBool>;

/// A pooled HTTP/2 connection, which a task of its own drives.
pub(super) struct Http2Connection {
    sender: SendRequest<Bytes>,
    open_flag: ConnectionOpenFlag,
    has_large_windows: bool,
    /// The time at which [`should_retain`](Self::should_retain) first found the connection unused.
    idle_since: Option<Instant>,
}

impl Http2Connection {
    /// Starts HTTP/2 on `io`, and returns the connection with a lease on its first stream.
    pub(super) async fn open(io: Box<dyn AsyncIo>) -> Result<(Self, Http2StreamLease), UpstreamError> {
        let (io, flusher) = coalesce_writes(io);
        let window_reservation = reserve_large_window();
        let has_large_windows = window_reservation.is_some();
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(if has_large_windows { LARGE_WINDOW_BYTES } else { SMALL_WINDOW_BYTES })
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .initial_max_send_streams(ASSUMED_MAX_STREAMS)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .handshake(io);
        let (sender, driver) = handshake.await.map_err(|error| UpstreamError::from_connection_error(&error))?;

        let open_flag = Arc::new(AtomicBool::new(true));
        let weak_open_flag = Arc::downgrade(&open_flag);
        tokio::spawn(async move {
            // The driver's errors are also delivered to each stream.
            flusher.run_with_flush(driver).await;
            if let Some(open_flag) = weak_open_flag.upgrade() {
                open_flag.store(false, Relaxed);
            }
        });

        let lease = Http2StreamLease {
            sender: sender.clone(),
            open_flag: open_flag.clone(),
            is_reused: false,
            window_reservation: window_reservation.unwrap_or_default(),
        };
        Ok((Self { sender, open_flag, has_large_windows, idle_since: None }, lease))
    }

    /// Leases a stream for one request.
    ///
    /// Returns `None` if the connection is full, because a request must not queue behind streams that may last for
    /// hours. A connection with large windows is also full when the buffer limit has no capacity for another window.
    pub(super) fn try_lease_stream(&mut self) -> Option<Http2StreamLease> {
        if !self.is_open() {
            return None;
        }
        let max_streams = self.sender.current_max_send_streams().min(MAX_STREAMS as usize);
        if self.count_active_streams() >= max_streams {
            return None;
        }
        let window_reservation =
            if self.has_large_windows { reserve_large_window()? } else { BufferReservation::default() };
        self.idle_since = None;
        Some(Http2StreamLease {
            sender: self.sender.clone(),
            open_flag: self.open_flag.clone(),
            is_reused: true,
            window_reservation,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        self.open_flag.load(Relaxed)
    }

    /// Returns whether the connection is open and has not exceeded its idle timeout, which this call may start.
    pub(super) fn should_retain(&mut self) -> bool {
        self.is_open()
            && (self.count_active_streams() > 0
                || self.idle_since.get_or_insert_with(Instant::now).elapsed() < MAX_IDLE_DURATION)
    }

    fn count_active_streams(&self) -> usize {
        Arc::strong_count(&self.open_flag) - 1
    }
}

/// The right to open one stream on a connection.
pub(super) struct Http2StreamLease {
    sender: SendRequest<Bytes>,
    open_flag: ConnectionOpenFlag,
    is_reused: bool,
    window_reservation: BufferReservation,
}

impl Http2StreamLease {
    /// Sends `request` with `body`. `is_tls` selects the `:scheme`.
    pub(super) async fn send_request(
        mut self,
        is_tls: bool,
        request: &OutboundRequest<'_>,
        body: &ReplayBody,
    ) -> AttemptResult {
        let reader = body.create_reader();
        let has_body = !reader.is_end_stream();
        let (mut pending_response, stream) =
            self.sender.send_request(build_request(is_tls, request), !has_body).map_err(|error| {
                self.open_flag.store(false, Relaxed);
                let error = UpstreamError::from_connection_error(&error);
                AttemptError { error, progress: SendProgress::NothingWritten }
            })?;
        let Self { open_flag, is_reused, window_reservation, .. } = self;
        let upload_task = has_body.then(move || AbortOnDropHandle::new(tokio::spawn(send_body(reader, stream))));

        let result = poll_fn(|cx| {
            while let Poll::Ready(Some(informational)) = pending_response.poll_informational(cx) {
                let response = informational?;
                body.handle_informational(response.status(), response.headers(), &*request.informational_sink);
            }
            Pin::new(&mut pending_response).poll(cx)
        });
        let response = result.await.map_err(|error| handle_stream_error(&error, &open_flag, is_reused))?;
        Ok(response.map(|body| {
            UpstreamBody(UpstreamBodySource::Http2(Http2UpstreamBody {
                body: Http2RecvBody(body),
                upload_task,
                in_flight_guard: open_flag,
                _window_reservation: window_reservation,
            }))
        }))
    }
}

/// Classifies the `error` of a stream, and clears `open_flag` if it ended the whole connection.
fn handle_stream_error(error: &h2::Error, open_flag: &AtomicBool, is_reused: bool) -> AttemptError {
    let is_connection_lost = error.is_go_away() || error.is_io();
    if is_connection_lost {
        open_flag.store(false, Relaxed);
    }
    let is_declined = error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
    let progress = if is_declined && error.is_remote() {
        SendProgress::Unprocessed
    } else if is_connection_lost && is_reused {
        SendProgress::StaleConnection
    } else {
        SendProgress::Unknown
    };
    AttemptError { error: UpstreamError::from_connection_error(error), progress }
}

/// A response body, with the resources that its stream uses.
pub(super) struct Http2UpstreamBody {
    pub(super) body: Http2RecvBody,
    /// Aborted with the exchange, since an upload that waits for the origin's window cannot detect a client disconnect.
    upload_task: Option<AbortOnDropHandle<()>>,
    /// Counts this stream as active on its connection until it is dropped.
    in_flight_guard: ConnectionOpenFlag,
    _window_reservation: BufferReservation,
}

impl Drop for Http2UpstreamBody {
    fn drop(&mut self) {
        // A server that has sent its whole response early may still be reading the upload.
        if let Some(upload_task) = self.upload_task.take()
            && !upload_task.is_finished()
            && self.body.is_end_stream()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let in_flight_guard = self.in_flight_guard.clone();
            runtime.spawn(async move {
                let _ = tokio::time::timeout(LATE_UPLOAD_TIMEOUT, upload_task).await;
                drop(in_flight_guard);
            });
        }
    }
}

/// Reserves memory for a large window. A small window needs none, since its response's `BacklogReservation` covers it.
fn reserve_large_window() -> Option<BufferReservation> {
    BufferReservation::try_new(LARGE_WINDOW_BYTES as usize, BufferKind::LargeWindow).ok()
}

fn build_request(is_tls: bool, request: &OutboundRequest<'_>) -> Request<()> {
    let mut target = http::uri::Parts::default();
    target.scheme = Some(if is_tls { Scheme::HTTPS } else { Scheme::HTTP });
    target.authority = Some(request.authority.clone());
    target.path_and_query = Some(build_path_and_query(&request.head.uri));

    let mut message = Request::new(());
    *message.method_mut() = request.head.method.clone();
    *message.uri_mut() = Uri::from_parts(target).expect("the target has a scheme, an authority and a path");
    *message.version_mut() = Version::HTTP_2;
    *message.headers_mut() = copy_headers_except(&request.head.headers, |name| name == HOST);
    detach_headers(message.headers_mut());
    message
}

/// Returns the `:path` for `uri`. It must start with a slash, which a URL such as `https://example.com?a` omits.
fn build_path_and_query(uri: &Uri) -> PathAndQuery {
    match uri.path_and_query() {
        Some(query) if query.as_str().starts_with('?') => {
            format!("/{}", query.as_str()).try_into().unwrap_or_else(|_| query.clone())
        }
        Some(path) => path.clone(),
        None => PathAndQuery::from_static("/"),
    }
}
