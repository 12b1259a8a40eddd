//! The body that is sent to a client: any buffered bytes, and then the rest of the upstream body.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::{HeaderValue, Response, header::CONTENT_LENGTH};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use sentinel_net::{
    transport::{
        BoxError,
        buffer_limit::{BacklogReservation, BufferKind, BufferReservation, FramePoll},
    },
    upstream::UpstreamBody,
};

use super::parse_content_length;
use crate::{
    gate::FailureRecordFuture,
    server::{meter::ModelCallMeter, settlement::SettlementTracker},
};

/// The memory that a response uses while its client does not read: the origin's flow-control window, and the read
/// and write buffers.
const MAX_BACKLOG_BYTES: u64 = 320 << 10;

/// A response body, which settles its payment and meters its model call as it streams. The default is empty.
#[derive(Default)]
pub(crate) struct ResponseBody {
    buffered: Bytes,
    /// The trailers or the error that ended buffering.
    final_frame: Option<Box<Result<Frame<Bytes>, BoxError>>>,
    upstream_body: Option<UpstreamBody>,
    /// The part of `Content-Length` that is still to be sent. hyper stops polling once this reaches zero.
    remaining_bytes: Option<u64>,
    has_failed: bool,
    settlement: Option<Box<SettlementTracker>>,
    meter: Option<Box<ModelCallMeter>>,
    delayed_frame: Option<Box<DelayedFrame>>,
    /// The memory of `buffered`.
    reservation: BufferReservation,
    /// The memory for upstream bytes that the client has not read yet.
    backlog: BacklogReservation,
}

/// A frame that shows a payment's failure, and the ledger write that must complete before the client receives it.
struct DelayedFrame {
    failure_record: FailureRecordFuture,
    frame: FramePoll,
}

impl ResponseBody {
    /// Wraps the body of `response`, and passes its chunks to `meter`.
    pub(in crate::server) fn wrap_upstream_response(
        response: Response<UpstreamBody>,
        meter: Option<Box<ModelCallMeter>>,
    ) -> Response<Self> {
        let mut body = Self::default();
        body.meter = meter;
        body.remaining_bytes = parse_content_length(response.headers());
        response.map(|upstream_body| {
            body.upstream_body = Some(upstream_body);
            body
        })
    }

    /// Makes `bytes` the whole body of `response`, and sets its length.
    pub(crate) fn replace_body(response: &mut Response<Self>, bytes: impl Into<Bytes>) {
        let mut body = Self::default();
        body.buffered = bytes.into();
        response.headers_mut().insert(CONTENT_LENGTH, HeaderValue::from(body.buffered.len()));
        *response.body_mut() = body;
    }

    /// Returns the whole body if it arrives within `max_bytes` and `timeout`. Either way, all of it is still sent.
    pub(crate) async fn buffer_body(&mut self, max_bytes: usize, timeout: Duration) -> Option<Bytes> {
        if self.upstream_body.is_none() && self.final_frame.as_ref().is_none_or(|frame| frame.is_ok()) {
            return Some(self.buffered.clone());
        }
        let mut buffer = BytesMut::from(&*self.buffered);
        let is_whole = tokio::time::timeout(timeout, self.read_to_end(&mut buffer, max_bytes)).await.unwrap_or(false);
        self.buffered = buffer.freeze();
        is_whole.then(|| self.buffered.clone())
    }

    /// Returns the buffered bytes, if nothing more is to be read from upstream.
    pub(crate) fn get_buffered_body(&self) -> Option<&Bytes> {
        self.upstream_body.is_none().then_some(&self.buffered)
    }

    /// Returns whether all of the body has been passed on without an error.
    pub(crate) fn is_complete(&self) -> bool {
        !self.has_failed && (self.is_drained() || self.remaining_bytes == Some(0))
    }

    pub(in crate::server) fn attach_settlement(&mut self, settlement: SettlementTracker) {
        self.settlement = Some(Box::new(settlement));
    }

    /// Appends the upstream body to `buffer` until that exceeds `max_bytes`. Returns whether the body ended normally.
    async fn read_to_end(&mut self, buffer: &mut BytesMut, max_bytes: usize) -> bool {
        while buffer.len() <= max_bytes && self.reservation.try_grow_to(buffer.capacity(), BufferKind::Required).is_ok()
        {
            let Some(upstream_body) = &mut self.upstream_body else { return false };
            let frame = upstream_body.frame().await;
            if let Some(Ok(frame)) = &frame
                && let Some(data) = frame.data_ref()
            {
                buffer.extend_from_slice(data);
                continue;
            }
            self.upstream_body = None;
            self.final_frame = frame.map(Box::new);
            return self.final_frame.as_ref().is_none_or(|frame| frame.is_ok());
        }
        false
    }

    fn poll_next_frame(&mut self, cx: &mut Context<'_>) -> FramePoll {
        if !self.buffered.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.buffered)))));
        }
        let Some(upstream_body) = &mut self.upstream_body else {
            return Poll::Ready(self.final_frame.take().map(|frame| *frame));
        };
        let poll = Pin::new(&mut *upstream_body).poll_frame(cx);
        let unread_bytes = if upstream_body.is_end_stream() { 0 } else { self.remaining_bytes.unwrap_or(u64::MAX) };
        self.backlog.account_for(poll, unread_bytes.min(MAX_BACKLOG_BYTES) as usize)
    }

    /// Passes `frame`, which is `None` at the end of the body, to the settlement and the meter.
    fn observe_frame(&mut self, frame: Option<&Result<Frame<Bytes>, BoxError>>) {
        let data = frame.and_then(|frame| frame.as_ref().ok()?.data_ref());
        if let Some(data) = data {
            self.remaining_bytes = self.remaining_bytes.map(|remaining| remaining.saturating_sub(data.len() as u64));
        } else if let Some(Err(_)) = frame {
            self.has_failed = true;
        } else {
            self.upstream_body = None;
        }
        let is_complete = self.is_complete();

        if let Some(settlement) = &mut self.settlement {
            match frame {
                Some(Ok(_)) => settlement.observe_chunk(data.map_or(&[], |data| data)),
                Some(Err(_)) => settlement.record_connection_lost(),
                None => {}
            }
            // A client that has the last bytes may close at once, which must not look like an abandoned request.
            if is_complete {
                settlement.complete();
            }
        }
        // Dropping the meter records the call. That precedes the last bytes, so that the client's next call sees it.
        if let Some(meter) = &mut self.meter
            && (data.is_some_and(|data| meter.observe_chunk(data)) || is_complete || self.has_failed)
        {
            self.meter = None;
        }
    }

    fn is_drained(&self) -> bool {
        self.buffered.is_empty()
            && self.final_frame.is_none()
            && self.upstream_body.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> FramePoll {
        if self.delayed_frame.is_none() {
            let frame = self.poll_next_frame(cx);
            if let Poll::Ready(frame) = &frame {
                self.observe_frame(frame.as_ref());
            }
            let failure_record = self.settlement.as_mut().and_then(|settlement| settlement.take_failure_record());
            let Some(failure_record) = failure_record else { return frame };
            self.delayed_frame = Some(Box::new(DelayedFrame { failure_record, frame }));
        }
        if let Some(delayed) = &mut self.delayed_frame {
            ready!(delayed.failure_record.as_mut().poll(cx));
        }
        self.delayed_frame.take().map_or(Poll::Ready(None), |delayed| delayed.frame)
    }

    fn is_end_stream(&self) -> bool {
        self.delayed_frame.is_none() && self.is_drained()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        if self.is_complete()
            && let Some(settlement) = &mut self.settlement
        {
            settlement.complete();
        }
        if let Some(mut meter) = self.meter.take()
            && !meter.observe_chunk(&self.buffered)
            && let Some(upstream_body) = self.upstream_body.take()
        {
            meter.drain_after_disconnect(upstream_body);
        }
    }
}
