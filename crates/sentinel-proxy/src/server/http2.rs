//! HTTP/2 with a client. Each stream has a task of its own.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
};

use bytes::Bytes;
use h2::{Reason, RecvStream, server::SendResponse};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use hyper::body::Body;
use sentinel_net::{
    transport::{
        AsyncIo, BoxBody, MAX_HEAD_BYTES, ReadAheadIo, coalesce_writes,
        http2::{
            CONNECTION_WINDOW_BYTES, Http2RecvBody, MAX_FRAME_BYTES, MAX_STREAMS, SMALL_WINDOW_BYTES, detach_headers,
            send_body,
        },
    },
    upstream::InformationalSink,
};
use sentinel_util::sync::lock;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    connection::{ClientSession, close_with_linger},
    hop_by_hop, pipeline,
};

/// The maximum number of 1xx responses per request. They are exempt from flow control, so an origin could otherwise
/// queue any number for a client that does not read.
const MAX_INFORMATIONAL_RESPONSES: usize = 16;

/// Serves the streams on `io` until the client closes it or the proxy has drained.
pub(super) async fn serve_connection<T: AsyncIo>(session: &Arc<ClientSession>, mut io: ReadAheadIo<T>) {
    let (coalesced_io, flusher) = coalesce_writes(&mut io);
    flusher.run_with_flush(accept_streams(session, coalesced_io)).await;
    close_with_linger(&mut io).await;
}

async fn accept_streams(session: &Arc<ClientSession>, io: impl AsyncRead + AsyncWrite + Unpin) {
    let handshake = h2::server::Builder::new()
        .initial_window_size(SMALL_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .handshake(io);
    let Some(Ok(mut connection)) = session.drain_token.run_until_cancelled(handshake).await else { return };

    let mut drain_signal = pin!(session.drain_token.cancelled());
    let mut is_draining = false;
    let mut is_shut_down = false;
    poll_fn(|cx| {
        if !is_draining && drain_signal.as_mut().poll(cx).is_ready() {
            is_draining = true;
            connection.graceful_shutdown();
        }
        loop {
            match connection.poll_accept(cx) {
                Poll::Ready(Some(Ok((request, responder)))) => {
                    tokio::spawn(serve_stream(session.clone(), request, responder));
                }
                // A graceful shutdown waits for the acknowledgement of a ping, which an idle client may never read.
                // An abrupt one still writes the queued frames.
                Poll::Pending if is_draining && !is_shut_down && !connection.has_streams() => {
                    is_shut_down = true;
                    connection.abrupt_shutdown(Reason::NO_ERROR);
                }
                Poll::Pending => return Poll::Pending,
                Poll::Ready(_) => return Poll::Ready(()),
            }
        }
    })
    .await;
}

async fn serve_stream(session: Arc<ClientSession>, request: Request<RecvStream>, responder: SendResponse<Bytes>) {
    let responder =
        Arc::new(Http2Responder { stream: Mutex::new(responder), informational_count: AtomicUsize::new(0) });
    let is_head = request.method() == Method::HEAD;
    let request = request.map(|body| (!body.is_end_stream()).then(|| BoxBody::new(Http2RecvBody(body))));
    let response = tokio::select! {
        biased;
        response = pipeline::handle_request(&session, request, responder.clone()) => response,
        _ = poll_fn(|cx| lock(&responder.stream).poll_reset(cx)) => return,
    };

    let (mut head, body) = response.into_parts();
    detach_headers(&mut head.headers);
    // Dropping an empty body now releases its upstream connection before the client can send another request.
    let has_body = !is_head && !body.is_end_stream();
    let body = has_body.then_some(body);
    let result = lock(&responder.stream).send_response(Response::from_parts(head, ()), !has_body);
    if let Ok(stream) = result
        && let Some(body) = body
    {
        send_body(body, stream).await;
    }
}

/// The sender of one stream's 1xx responses and final response.
struct Http2Responder {
    stream: Mutex<SendResponse<Bytes>>,
    informational_count: AtomicUsize,
}

impl InformationalSink for Http2Responder {
    fn send_informational(&self, status: StatusCode, headers: &HeaderMap) {
        if self.informational_count.fetch_add(1, Relaxed) >= MAX_INFORMATIONAL_RESPONSES {
            return;
        }
        let mut response = Response::new(());
        *response.status_mut() = status;
        *response.headers_mut() = hop_by_hop::copy_end_to_end_headers(headers);
        // A closed stream is detected when the final response is sent.
        let _ = lock(&self.stream).send_informational(response);
    }
}
