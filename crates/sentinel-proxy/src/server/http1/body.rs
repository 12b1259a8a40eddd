//! The request and response bodies of an HTTP/1 client, which report their progress to the [`ExchangeState`].

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use sentinel_net::transport::{BoxError, buffer_limit::FramePoll};

use super::ExchangeState;
use crate::server::{body::ResponseBody, client_socket::ClientSocket};

/// Counts one body as open until it is dropped.
pub(super) struct OpenBodyGuard {
    pub(super) state: Arc<ExchangeState>,
}

impl OpenBodyGuard {
    pub(super) fn new(state: &Arc<ExchangeState>) -> Self {
        state.open_body_count.fetch_add(1, SeqCst);
        Self { state: state.clone() }
    }
}

impl Drop for OpenBodyGuard {
    fn drop(&mut self) {
        self.state.open_body_count.fetch_sub(1, SeqCst);
    }
}

/// A request body that reports when it has been read to its end.
pub(super) struct Http1RequestBody {
    body: Incoming,
    has_ended: bool,
    guard: OpenBodyGuard,
}

impl Http1RequestBody {
    pub(super) fn new(body: Incoming, state: &Arc<ExchangeState>) -> Self {
        Self { body, has_ended: false, guard: OpenBodyGuard::new(state) }
    }
}

impl Body for Http1RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> FramePoll {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        self.has_ended = frame.as_ref().is_none_or(Frame::is_trailers);
        self.guard.state.is_uploading.store(!self.is_end_stream(), SeqCst);
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended || self.body.is_end_stream()
    }
}

/// A response body whose failure reaches the client after the preceding bytes, and never looks like a normal end.
pub(super) struct Http1ResponseBody {
    body: ResponseBody,
    /// Withheld until the preceding bytes are flushed, because hyper discards its buffer when a body fails.
    pending_error: Option<BoxError>,
    /// Whether hyper has polled the body, which it does not for `HEAD`.
    has_started: bool,
    /// The socket, if only its close marks the end of this body.
    close_delimited_socket: Option<ClientSocket>,
    guard: OpenBodyGuard,
}

impl Http1ResponseBody {
    pub(super) fn new(body: ResponseBody, close_delimited_socket: Option<ClientSocket>, guard: OpenBodyGuard) -> Self {
        Self { body, pending_error: None, has_started: false, close_delimited_socket, guard }
    }
}

impl Body for Http1ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> FramePoll {
        self.has_started = true;
        if self.pending_error.is_none() {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
                Some(Err(error)) => self.pending_error = Some(error),
                frame => return Poll::Ready(frame),
            }
            self.guard.state.has_unflushed_bytes.store(true, SeqCst);
            self.guard.state.is_aborting.store(true, SeqCst);
        }
        // The flush that clears the flag wakes this task.
        if self.guard.state.has_unflushed_bytes.load(SeqCst) {
            return Poll::Pending;
        }
        Poll::Ready(self.pending_error.take().map(Err))
    }

    fn is_end_stream(&self) -> bool {
        self.pending_error.is_none() && self.body.is_end_stream()
    }
}

impl Drop for Http1ResponseBody {
    fn drop(&mut self) {
        self.guard.state.has_unflushed_bytes.store(true, SeqCst);
        if let Some(socket) = &self.close_delimited_socket
            && self.has_started
            && !self.body.is_complete()
        {
            socket.reset_on_close();
        }
    }
}
