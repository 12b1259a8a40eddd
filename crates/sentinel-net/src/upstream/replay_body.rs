//! A streamed request body whose start is buffered, so that the request can be retried on another connection.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header::EXPECT};
use hyper::body::{Body, Frame};
use sentinel_util::sync::lock;
use tokio::time::{Instant, Sleep};

use super::{InformationalSink, UpstreamError};
use crate::transport::{
    BoxBody, BoxError,
    buffer_limit::{BufferKind, BufferReservation, FramePoll, SMALL_BUFFER_BYTES},
};

/// The size limit of the replay buffer. Once more bytes have been read, the request cannot be retried.
const MAX_REPLAY_BYTES: usize = 256 * 1024;
/// The most buffered chunks. A chunk keeps the whole read buffer that it is part of allocated.
const MAX_REPLAY_CHUNKS: usize = 32;
/// A chunk below this size, other than the first, is copied so that it does not keep its read buffer allocated.
const SMALL_CHUNK_BYTES: usize = 4096;
/// How long a request with `Expect: 100-continue` waits for a server that may not support it.
const EXPECT_CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// A shared handle to the body of a request. The default is the absence of a body.
#[derive(Clone, Default)]
pub(super) struct ReplayBody(Option<Arc<Mutex<ReplayBodyState>>>);

struct ReplayBodyState {
    source: BoxBody,
    /// The chunks read so far. `None` once the body has exceeded the limits for a retry.
    replay_buffer: Option<Vec<Bytes>>,
    /// The memory of `replay_buffer`.
    reservation: BufferReservation,
    read_bytes: usize,
    /// The index of the latest attempt, whose reader is the only one that may read.
    attempt_index: usize,
    /// Delays the first read until the server sends 100, because reading tells the client to continue.
    continue_timer: Option<Pin<Box<Sleep>>>,
    last_read_time: Option<Instant>,
    error: Option<UpstreamError>,
}

impl ReplayBody {
    /// Wraps the `body` of a request with `headers`.
    pub(super) fn new(body: Option<BoxBody>, headers: &HeaderMap) -> Self {
        let Some(source) = body else { return Self(None) };
        let expects_continue = headers.contains_key(EXPECT);
        Self(Some(Arc::new(Mutex::new(ReplayBodyState {
            source,
            replay_buffer: Some(Vec::new()),
            reservation: BufferReservation::default(),
            read_bytes: 0,
            attempt_index: 0,
            continue_timer: expects_continue.then(|| Box::pin(tokio::time::sleep(EXPECT_CONTINUE_TIMEOUT))),
            last_read_time: None,
            error: None,
        }))))
    }

    /// Returns the reader for the current attempt, positioned at the start of the body.
    pub(super) fn create_reader(&self) -> ReplayBodyReader {
        let attempt_index = self.lock_state().map_or(0, |state| state.attempt_index);
        ReplayBodyReader { body: self.clone(), attempt_index, frames_read: 0 }
    }

    /// Invalidates the current reader, and returns whether a new one can read the body from its start.
    pub(super) fn rewind(&self) -> bool {
        let Some(mut state) = self.lock_state() else { return true };
        state.attempt_index += 1;
        state.replay_buffer.is_some() && state.error.is_none()
    }

    /// Returns the time since the latest read, or `None` if nothing has been read.
    pub(super) fn get_idle_duration(&self) -> Option<Duration> {
        Some(self.lock_state()?.last_read_time?.elapsed())
    }

    /// Returns the error of the body, which is the root cause of any failure of its request.
    pub(super) fn get_error(&self) -> Option<UpstreamError> {
        self.lock_state()?.error.clone()
    }

    /// Forwards a 1xx response with `status` and `headers` to `sink`. A 100 also starts the upload.
    pub(super) fn handle_informational(&self, status: StatusCode, headers: &HeaderMap, sink: &dyn InformationalSink) {
        if status == StatusCode::CONTINUE
            && let Some(mut state) = self.lock_state()
            && let Some(timer) = &mut state.continue_timer
        {
            timer.as_mut().reset(Instant::now());
        }
        sink.send_informational(status, headers);
    }

    fn lock_state(&self) -> Option<MutexGuard<'_, ReplayBodyState>> {
        self.0.as_ref().map(|state| lock(state))
    }
}

impl ReplayBodyState {
    fn poll_source(&mut self, cx: &mut Context<'_>) -> FramePoll {
        if let Some(timer) = &mut self.continue_timer {
            ready!(timer.as_mut().poll(cx));
            self.continue_timer = None;
        }
        let frame = ready!(Pin::new(&mut self.source).poll_frame(cx));
        self.last_read_time = Some(Instant::now());
        match &frame {
            Some(Ok(frame)) => self.buffer_frame(frame),
            Some(Err(error)) => self.error = Some(UpstreamError::from_body_error(error)),
            None => {}
        }
        Poll::Ready(frame)
    }

    /// Adds `frame` to the replay buffer, or discards the buffer if it would exceed a limit.
    fn buffer_frame(&mut self, frame: &Frame<Bytes>) {
        // Trailers cannot be replayed, so they count as exceeding the limit.
        self.read_bytes = self.read_bytes.saturating_add(frame.data_ref().map_or(usize::MAX, Bytes::len));
        let kind = if self.read_bytes <= SMALL_BUFFER_BYTES { BufferKind::Required } else { BufferKind::Optional };
        if let Some(chunks) = &mut self.replay_buffer
            && let Some(data) = frame.data_ref()
            && chunks.len() < MAX_REPLAY_CHUNKS
            && self.read_bytes <= MAX_REPLAY_BYTES
            && self.reservation.try_grow_to(self.read_bytes, kind).is_ok()
        {
            let should_copy = !chunks.is_empty() && data.len() < SMALL_CHUNK_BYTES;
            chunks.push(if should_copy { Bytes::copy_from_slice(data) } else { data.clone() });
        } else {
            self.replay_buffer = None;
            self.reservation = BufferReservation::default();
        }
    }

    fn get_buffered_chunk(&self, index: usize) -> Option<&Bytes> {
        self.replay_buffer.as_ref()?.get(index)
    }
}

/// The body as one attempt reads it: first the buffered chunks, then the rest of the source.
pub(super) struct ReplayBodyReader {
    body: ReplayBody,
    attempt_index: usize,
    frames_read: usize,
}

impl Body for ReplayBodyReader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> FramePoll {
        let reader = self.get_mut();
        let Some(mut state) = reader.body.lock_state() else { return Poll::Ready(None) };
        if state.attempt_index != reader.attempt_index {
            return Poll::Ready(Some(Err("the request was retried on another connection".into())));
        }
        let frame = match state.get_buffered_chunk(reader.frames_read) {
            Some(chunk) => Some(Ok(Frame::data(chunk.clone()))),
            None => ready!(state.poll_source(cx)),
        };
        reader.frames_read += 1;
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.lock_state().is_none_or(|state| {
            state.attempt_index == self.attempt_index
                && state.get_buffered_chunk(self.frames_read).is_none()
                && state.source.is_end_stream()
        })
    }
}
