//! HTTP/1 with a client.
//!
//! hyper runs the connection only while a request is in flight. Between requests its buffers are freed and the bare
//! stream is polled, so an idle connection costs little more than its TLS state.

mod body;
mod client_io;

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::Poll,
};

use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH},
};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1::Builder,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use sentinel_net::{
    transport::{
        AsyncIo, BoxBody, MAX_HEAD_BYTES, MAX_HEADERS, ReadAheadIo, encode_headers, remove_length_for_trailers,
    },
    upstream::InformationalSink,
};
use sentinel_util::sync::lock;

use self::{
    body::{Http1RequestBody, Http1ResponseBody, OpenBodyGuard},
    client_io::Http1ClientIo,
};
use super::{connection::ClientSession, hop_by_hop, pipeline};

static CONNECTION_BUILDER: LazyLock<Builder> = LazyLock::new(|| {
    let mut builder = Builder::new();
    builder.half_close(true).preserve_header_case(true).auto_date_header(false).header_read_timeout(None);
    builder.max_headers(MAX_HEADERS).max_buf_size(MAX_HEAD_BYTES);
    builder
});

/// The reason that hyper stopped running a connection.
enum StopReason {
    /// The connection is between requests, and can take another.
    Idle,
    /// HTTP has ended, and the connection must be upgraded or closed gracefully.
    Finished,
    Failed,
}

/// Serves the requests on `io`. Returns it if it must be upgraded or closed gracefully, and otherwise `None`.
pub(super) async fn serve_requests<T: AsyncIo>(
    session: &Arc<ClientSession>,
    mut io: ReadAheadIo<T>,
) -> Option<ReadAheadIo<T>> {
    let mut drain_signal = pin!(session.drain_token.cancelled());
    let state = Arc::new(ExchangeState::default());
    loop {
        tokio::select! {
            biased;
            input = io.peek() => if !matches!(input, Ok([_, ..])) {
                return None;
            },
            () = &mut drain_signal => return None,
        }
        session.socket.set_awaiting_head(true);
        state.is_reusable.store(false, SeqCst);

        let service = service_fn(|request| state.begin_exchange(session, request));
        let mut connection = Box::new(
            CONNECTION_BUILDER.serve_connection(TokioIo::new(Http1ClientIo { io, state: state.clone() }), service),
        );
        let mut is_draining = false;
        let stop_reason = poll_fn(|cx| {
            if !is_draining && drain_signal.as_mut().poll(cx).is_ready() {
                is_draining = true;
                Pin::new(&mut *connection).graceful_shutdown();
            }
            // `poll_without_shutdown` is not used, because it can finish with part of a response still buffered.
            match Pin::new(&mut *connection).poll(cx) {
                // After a parse error, hyper has written a response that the client should receive.
                Poll::Ready(Err(error)) if !error.is_parse() => Poll::Ready(StopReason::Failed),
                Poll::Ready(_) => Poll::Ready(StopReason::Finished),
                Poll::Pending if is_draining || !state.is_idle() => Poll::Pending,
                Poll::Pending if state.is_reusable.load(SeqCst) => Poll::Ready(StopReason::Idle),
                Poll::Pending => {
                    // hyper keeps the connection, and the next thing that it reads is a request head.
                    session.socket.set_awaiting_head(true);
                    Poll::Pending
                }
            }
        })
        .await;

        session.socket.set_awaiting_head(false);
        let parts = connection.into_parts();
        io = parts.io.into_inner().io;
        io.prepend_bytes(&parts.read_buf);
        match stop_reason {
            StopReason::Idle => {}
            StopReason::Finished => return Some(io),
            StopReason::Failed => return None,
        }
    }
}

/// Tracks whether hyper is between requests, with nothing partly read or partly written.
#[derive(Default)]
struct ExchangeState {
    /// The number of request and response bodies that have not been dropped.
    open_body_count: AtomicUsize,
    /// Whether the last request was complete, and left the connection usable for another.
    is_reusable: AtomicBool,
    /// Whether hyper may still have part of a finished response in its buffer.
    has_unflushed_bytes: AtomicBool,
    /// Whether the request has a body that has not been read to its end.
    is_uploading: AtomicBool,
    /// Whether a failed response body is waiting for `has_unflushed_bytes` to clear.
    is_aborting: AtomicBool,
    /// Whether the client may be sent 1xx responses, which HTTP/1.0 does not have.
    accepts_informational: AtomicBool,
    /// Encoded 1xx responses, which hyper cannot send. They are written before whatever hyper writes next.
    informational_queue: Mutex<Vec<u8>>,
}

impl ExchangeState {
    /// Returns the future of the response to `request`.
    fn begin_exchange(
        self: &Arc<Self>,
        session: &Arc<ClientSession>,
        request: Request<Incoming>,
    ) -> Pin<Box<impl Future<Output = Result<Response<Http1ResponseBody>, Infallible>> + use<>>> {
        session.socket.set_awaiting_head(false);
        let is_http11 = request.version() == Version::HTTP_11;
        let has_body = !request.body().is_end_stream();
        self.accepts_informational.store(is_http11, SeqCst);
        self.is_reusable.store(is_http11 && !hop_by_hop::may_end_connection(&request), SeqCst);
        self.is_uploading.store(has_body, SeqCst);

        let request = request.map(|body| has_body.then(|| BoxBody::new(Http1RequestBody::new(body, self))));
        let session = session.clone();
        let guard = OpenBodyGuard::new(self);
        Box::pin(async move {
            let response = pipeline::handle_request(&session, request, guard.state.clone()).await;
            let (mut head, body) = response.into_parts();
            // The rest of the upload may never be read, and the next request could not then be found after it.
            if guard.state.is_uploading.load(SeqCst) {
                guard.state.is_reusable.store(false, SeqCst);
                head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
            }
            if is_http11 && !body.is_end_stream() {
                remove_length_for_trailers(&mut head.headers);
            }
            let is_close_delimited = !is_http11 && !head.headers.contains_key(CONTENT_LENGTH);
            let close_delimited_socket = is_close_delimited.then(|| session.socket.clone());
            Ok(Response::from_parts(head, Http1ResponseBody::new(body, close_delimited_socket, guard)))
        })
    }

    fn is_idle(&self) -> bool {
        self.open_body_count.load(SeqCst) == 0 && !self.has_unflushed_bytes.load(SeqCst)
    }
}

impl InformationalSink for ExchangeState {
    fn send_informational(&self, status: StatusCode, headers: &HeaderMap) {
        let mut queue = lock(&self.informational_queue);
        // hyper sends 100 itself, when the request body is first read.
        let should_send = status != StatusCode::CONTINUE && self.accepts_informational.load(SeqCst);
        if should_send && !self.has_unflushed_bytes.load(SeqCst) && queue.len() < MAX_HEAD_BYTES {
            let reason = status.canonical_reason().unwrap_or_default();
            queue.extend(format!("HTTP/1.1 {} {reason}\r\n", status.as_str()).bytes());
            queue.extend(encode_headers(&hop_by_hop::copy_end_to_end_headers(headers)));
        }
    }
}
