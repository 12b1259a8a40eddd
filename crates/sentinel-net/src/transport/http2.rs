//! Sends and receives HTTP/2 bodies, propagating flow control between the client and upstream connections.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use hyper::body::{Body, Frame};

use super::{BoxError, copy_header_value};

/// The default stream window, which bounds what sentinel buffers for a slow reader. Client connections have low
/// latency, and always use it.
pub const SMALL_WINDOW_BYTES: u32 = 128 << 10;
/// The stream window for upstreams while the buffer limit allows, so that high latency does not limit throughput.
pub(crate) const LARGE_WINDOW_BYTES: u32 = 1 << 20;
/// The connection window. It exceeds the sum of the stream windows, so a stalled stream never blocks another.
pub const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// The limit on concurrent streams per connection.
pub const MAX_STREAMS: u32 = 512;
/// The largest frame that a peer may send.
pub const MAX_FRAME_BYTES: u32 = 64 * 1024;

/// The receiving half of a stream as an HTTP body. Reading it releases flow-control capacity.
pub struct Http2RecvBody(pub RecvStream);

impl Body for Http2RecvBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Poll::Ready(match ready!(self.0.poll_data(cx)) {
            Some(data) => {
                let data = data?;
                self.0.flow_control().release_capacity(data.len())?;
                Some(Ok(Frame::data(data)))
            }
            None => ready!(self.0.poll_trailers(cx))?.map(Frame::trailers).map(Ok),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}

/// Deep-copies the values of `headers` before they are sent. The HPACK table retains dozens of values for the
/// connection's lifetime, and each would otherwise keep its read buffer alive.
pub fn detach_headers(headers: &mut http::HeaderMap) {
    for value in headers.values_mut() {
        *value = copy_header_value(value);
    }
}

/// Sends `body` on `stream`. If the body fails or the future is dropped, the stream is reset, so that the peer cannot
/// mistake a partial body for a complete one.
pub async fn send_body<B>(mut body: B, stream: SendStream<Bytes>)
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let mut guard = StreamResetGuard { stream, reset_reason: Some(Reason::CANCEL) };
    let result = copy_body(&mut body, &mut guard.stream).await;
    guard.reset_reason = result.err().map(|error| select_reset_reason(&error));
}

/// Returns the reason from `error` if it is a stream reset that can be propagated, and `INTERNAL_ERROR` otherwise.
fn select_reset_reason(error: &BoxError) -> Reason {
    match error.downcast_ref::<h2::Error>().filter(|error| error.is_reset()).and_then(h2::Error::reason) {
        // These two reasons would tell the peer that the body is complete, or that the request was not processed.
        None | Some(Reason::NO_ERROR | Reason::REFUSED_STREAM) => Reason::INTERNAL_ERROR,
        Some(reason) => reason,
    }
}

/// Resets `stream` on drop, unless `reset_reason` is `None`.
struct StreamResetGuard {
    stream: SendStream<Bytes>,
    reset_reason: Option<Reason>,
}

impl Drop for StreamResetGuard {
    fn drop(&mut self) {
        if let Some(reason) = self.reset_reason {
            self.stream.send_reset(reason);
        }
    }
}

async fn copy_body<B>(body: &mut B, stream: &mut SendStream<Bytes>) -> Result<(), BoxError>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let mut is_first_frame = true;
    loop {
        let next_frame = poll_fn(|cx| match Pin::new(&mut *body).poll_frame(cx) {
            Poll::Pending => stream.poll_reset(cx).map(|_| Some(Err("the peer reset the stream".into()))),
            ready => ready.map_err(Into::into),
        });
        let data = match next_frame.await.transpose()?.map(Frame::into_data) {
            None => return Ok(stream.send_data(Bytes::new(), true)?),
            Some(Err(frame)) => return Ok(stream.send_trailers(frame.into_trailers().unwrap_or_default())?),
            Some(Ok(data)) => data,
        };
        // Wait for capacity after the first frame, so that at most one frame is buffered beyond the peer's window.
        if !is_first_frame && !data.is_empty() {
            stream.reserve_capacity(1);
            while stream.capacity() == 0 {
                poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or("the peer closed the stream")??;
            }
        }
        is_first_frame = false;

        let is_last_frame = body.is_end_stream();
        stream.send_data(data, is_last_frame)?;
        if is_last_frame {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};

    use super::*;

    #[test]
    fn detached_headers_release_buffer_and_stay_sensitive() {
        let buffer = Bytes::from(vec![b'a'; 8192]);
        let mut value = HeaderValue::from_maybe_shared(buffer.slice(..2)).unwrap();
        value.set_sensitive(true);
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, value)]);
        assert!(!buffer.is_unique());
        detach_headers(&mut headers);
        assert!(buffer.is_unique() && headers[AUTHORIZATION] == "aa" && headers[AUTHORIZATION].is_sensitive());
    }
}
