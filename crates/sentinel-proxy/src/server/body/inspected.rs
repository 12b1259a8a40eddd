//! A request body whose every chunk is scanned for payments before it is forwarded.
//!
//! A body in which a payment is expected is buffered, so that the payment can be admitted before anything is sent. Any
//! other body streams: bytes that could belong to a payment are withheld, and the body is aborted if they do.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderMap, Method, Uri, Version,
    header::{CONTENT_LENGTH, CONTENT_TYPE, EXPECT},
};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use sentinel_core::{
    payment::{
        embedded::EmbeddedPayment, headers::find_payment_header, scanner::PaymentScanner, x402::refuse_unsupported,
    },
    refusal::Refusal,
};
use sentinel_net::transport::{
    BoxBody, BoxError,
    buffer_limit::{BacklogReservation, BufferKind, BufferLimitExceeded, BufferReservation, FramePoll},
    http2::SMALL_WINDOW_BYTES,
    spool::{BodySpool, SpoolBody},
};
use tokio::time::Instant;

use super::{
    buffered::BufferedBody,
    inspector::{BodyInspector, ChunkRelease},
    parse_content_length,
};
use crate::server::{
    ProxyServer,
    context::{OriginAccess, RequestContext},
};

/// JSON of up to this declared length is buffered regardless of its keys, unless it is a request to a model.
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;
/// The memory that the buffers on both sides use for an upload that the origin does not read.
const MAX_BACKLOG_BYTES: usize = 256 << 10;
/// How long buffering waits for the next chunk.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(10);
/// The chunk timeout that applies when the client may be waiting for the server to send first.
const DUPLEX_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a body of undeclared length is buffered, since it may never end.
const UNDECLARED_LENGTH_TIMEOUT: Duration = Duration::from_secs(60);

type PendingPaymentDecision = Pin<Box<dyn Future<Output = Result<(), Refusal>> + Send>>;

/// How much of a body is buffered before its request is sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BufferingMode {
    /// The body is buffered for as long as it may contain a payment.
    WhilePaymentPossible,
    /// The whole body is buffered, because it may be sent again or must be priced.
    Whole,
    /// The whole body is buffered, with a longer timeout for its first chunk, because it identifies a purchase.
    Purchase,
}

/// A request body that yields only the chunks that have been scanned.
pub(crate) struct InspectedBody {
    source: BoxBody,
    has_source_ended: bool,
    /// `None` once a decision has admitted the body.
    inspector: Option<BodyInspector>,
    /// Chunks that have been scanned and may be forwarded.
    released: SpoolBody,
    /// Chunks that follow `released`, and that may hold the start of a payment.
    withheld: Option<BodySpool>,
    trailers: Option<Box<HeaderMap>>,
    /// Set if the entire body is buffered, until it starts to be forwarded.
    whole_body: Option<Box<BufferedBody>>,
    /// The pending decision on a payment that was found while streaming.
    decision: Option<PendingPaymentDecision>,
    /// The memory for what an HTTP/2 client may send before it is read.
    window_reservation: BufferReservation,
    /// The memory for forwarded bytes that the origin has not read yet.
    backlog: BacklogReservation,
    forwarded_bytes: usize,
    request: RequestHandle,
}

/// The request data needed to refuse a payment in a streaming body. It is copied, as the body outlives its context.
struct RequestHandle {
    proxy: Arc<ProxyServer>,
    access: Arc<OriginAccess>,
    method: Method,
    uri: Uri,
}

/// Returns whether it is harmless or necessary to wait for the body of a request with `headers` before sending it.
pub(crate) fn should_buffer_body(headers: &HeaderMap) -> bool {
    is_json(headers) || (headers.contains_key(CONTENT_LENGTH) && !headers.contains_key(EXPECT))
}

/// Returns the content of a request with `body`, unless part of it is still to be streamed.
pub(crate) fn get_whole_body(body: Option<&InspectedBody>) -> Option<BufferedBody> {
    match body {
        Some(body) => body.whole_body().cloned(),
        None => Some(BufferedBody::default()),
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    let media_type = get_media_type(headers);
    media_type == b"application/json" || media_type.ends_with(b"+json")
}

fn get_media_type(headers: &HeaderMap) -> Vec<u8> {
    let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    content_type.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii().to_ascii_lowercase()
}

impl InspectedBody {
    /// Wraps `source`, the body of the request of `context`. Fails if the buffer limit has no capacity for its HTTP/2
    /// flow-control window.
    pub(in crate::server) fn new(source: BoxBody, context: &RequestContext<'_>) -> Result<Self, BufferLimitExceeded> {
        let RequestContext { session, access, head, .. } = context;
        let window_bytes = match head.version {
            Version::HTTP_2 => parse_content_length(&head.headers).unwrap_or(u64::MAX).min(SMALL_WINDOW_BYTES.into()),
            _ => 0,
        };
        Ok(Self {
            source,
            has_source_ended: false,
            inspector: Some(BodyInspector::new(access.meters_rpc(), &head.headers)),
            released: SpoolBody::default(),
            withheld: None,
            trailers: None,
            whole_body: None,
            decision: None,
            window_reservation: BufferReservation::try_new(window_bytes as usize, BufferKind::Required)?,
            backlog: BacklogReservation::default(),
            forwarded_bytes: 0,
            request: RequestHandle {
                proxy: session.proxy.clone(),
                access: access.clone(),
                method: head.method.clone(),
                uri: head.uri.clone(),
            },
        })
    }

    /// Reads ahead as far as `mode` requires, unless a timeout or a size limit is reached first.
    pub(crate) async fn buffer_body(&mut self, mode: BufferingMode, headers: &HeaderMap) -> Result<(), BoxError> {
        let declared_length = parse_content_length(headers);
        let deadline = declared_length.is_none().then(|| Instant::now() + UNDECLARED_LENGTH_TIMEOUT);
        let (mut timeout, next_timeout) = choose_timeouts(mode, headers);
        let mut spool = BodySpool::new(&self.request.proxy.spool_directory);
        let mut release = ChunkRelease::Everything;
        while !self.has_source_ended
            && !spool.is_full()
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
            && (mode != BufferingMode::WhilePaymentPossible || self.may_have_payment(declared_length))
        {
            let Ok(frame) = tokio::time::timeout(timeout, self.source.frame()).await else { break };
            release = self.buffer_frame(frame.transpose()?, &mut spool);
            timeout = next_timeout;
        }
        // The end of a body can follow its last byte separately, and only a whole message is matched with its response.
        if !self.has_source_ended
            && !spool.is_full()
            && self.expects_rpc_response()
            && let Ok(frame) = tokio::time::timeout(DUPLEX_TIMEOUT, self.source.frame()).await
        {
            release = self.buffer_frame(frame.transpose()?, &mut spool);
        }
        if release != ChunkRelease::Everything {
            self.withheld = Some(spool);
            return Ok(());
        }
        let spool = Arc::new(spool);
        self.released = spool.to_body();
        if self.has_source_ended && self.trailers.is_none() {
            self.whole_body = self.inspector.as_ref().map(|inspector| Box::new(BufferedBody::new(spool, inspector)));
        }
        Ok(())
    }

    fn buffer_frame(&mut self, frame: Option<Frame<Bytes>>, spool: &mut BodySpool) -> ChunkRelease {
        let (chunk, release) = self.scan_frame(frame);
        spool.push(chunk);
        release
    }

    /// Returns the body if all of it is buffered.
    pub(crate) fn whole_body(&self) -> Option<&BufferedBody> {
        self.whole_body.as_deref()
    }

    /// Returns whether what has been read must not be forwarded without a decision.
    pub(crate) fn needs_decision(&self) -> bool {
        self.find_refusal().is_some()
    }

    /// Returns the payment for which [`needs_decision`](Self::needs_decision) holds, or the reason that it cannot be
    /// read. The caller decides on it, so the body is not scanned any further.
    pub(crate) async fn take_payment(&mut self) -> Result<EmbeddedPayment, Refusal> {
        let refusal = self.find_refusal();
        let Some((inspector, body)) = self.inspector.take().zip(self.whole_body.as_deref()) else {
            return Err(refusal.unwrap_or_else(|| refuse_unsupported("this request")));
        };
        body.extract_payment(inspector).await
    }

    /// Returns whether what has been read is a call of an MCP tool or an A2A message.
    pub(crate) fn expects_rpc_response(&self) -> bool {
        let is_call = |scanner: &PaymentScanner| scanner.envelope().is_tool_call() || scanner.envelope().is_a2a();
        self.inspector.as_ref().is_some_and(|inspector| inspector.has_view(is_call))
    }

    /// Returns whether a body of `declared_length` has a payment, or may still turn out to have one.
    fn may_have_payment(&self, declared_length: Option<u64>) -> bool {
        let is_small = declared_length.is_some_and(|length| length <= MAX_DOCUMENT_BYTES);
        let is_undecided = if is_small { PaymentScanner::is_open_document } else { PaymentScanner::is_open_envelope };
        self.inspector.as_ref().is_some_and(|inspector| inspector.has_payment() || inspector.has_view(is_undecided))
    }

    /// Returns the refusal that applies unless the body is buffered whole and its payment is admitted.
    fn find_refusal(&self) -> Option<Refusal> {
        let inspector = self.inspector.as_ref()?;
        match self.trailers.as_deref().map(find_payment_header) {
            Some(Err(refusal)) => return Some(refusal),
            Some(Ok(Some(_))) => return Some(refuse_unsupported("a payment in a trailer")),
            _ => {}
        }
        if let Err(refusal) = inspector.check_decoding() {
            return Some(refusal);
        }
        let description = "a payment in a body that is too long, too slow, or not one JSON message";
        inspector.has_payment().then(|| refuse_unsupported(description))
    }

    /// Scans the next frame, or with `None` the end of the body. Returns its data and what may now be forwarded.
    fn scan_frame(&mut self, frame: Option<Frame<Bytes>>) -> (Bytes, ChunkRelease) {
        let chunk = match frame.map(Frame::into_data) {
            Some(Ok(chunk)) => Some(chunk),
            Some(Err(frame)) => {
                self.trailers = frame.into_trailers().ok().map(Box::new);
                None
            }
            None => None,
        };
        self.has_source_ended = chunk.is_none() || self.source.is_end_stream();
        let chunk = chunk.unwrap_or_default();
        let mut release = self.inspector.as_mut().map_or(ChunkRelease::Everything, |inspector| inspector.feed(&chunk));
        if self.has_source_ended {
            if let Some(inspector) = &mut self.inspector {
                inspector.finish();
            }
            self.window_reservation = BufferReservation::default();
            release = ChunkRelease::Everything;
        }
        (chunk, release)
    }

    fn poll_next_frame(&mut self, cx: &mut Context<'_>) -> FramePoll {
        self.whole_body = None;
        loop {
            if let Some(decision) = &mut self.decision {
                let verdict = ready!(decision.as_mut().poll(cx));
                self.decision = None;
                if let Err(refusal) = verdict {
                    // Nothing that was read may follow the error, even if the body is polled again.
                    self.source = BoxBody::default();
                    self.withheld = None;
                    self.trailers = None;
                    return Poll::Ready(Some(Err(refusal.into())));
                }
            }
            if let Some(chunk) = self.released.next() {
                return Poll::Ready(Some(Ok(Frame::data(chunk?))));
            }
            if self.withheld.is_some() && (self.has_source_ended || self.inspector.is_none()) {
                self.release_withheld();
                continue;
            }
            if self.has_source_ended {
                return Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))));
            }
            if self.withheld.as_ref().is_some_and(BodySpool::is_full) {
                return Poll::Ready(Some(Err(BufferLimitExceeded.into())));
            }
            let frame = ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose()?;
            if let Some(chunk) = self.stream_frame(frame) {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
    }

    /// Scans a frame that was not buffered. Returns its data if that can be forwarded at once, and otherwise queues it.
    fn stream_frame(&mut self, frame: Option<Frame<Bytes>>) -> Option<Bytes> {
        let (chunk, mut release) = self.scan_frame(frame);
        if let Some(refusal) = self.find_refusal() {
            let RequestHandle { proxy, access, method, uri } = &self.request;
            let proxy = proxy.clone();
            let request_info = access.build_request_info(method, uri);
            self.decision = Some(Box::pin(async move {
                proxy.admission.handle_unpriced_payment(&request_info, refusal).await.map(drop)
            }));
            self.inspector = None;
            release = ChunkRelease::Nothing;
        }
        if release == ChunkRelease::Everything && self.withheld.is_none() {
            return (!chunk.is_empty()).then_some(chunk);
        }
        if release == ChunkRelease::EarlierChunks {
            self.release_withheld();
        }
        self.withheld.get_or_insert_with(|| BodySpool::new(&self.request.proxy.spool_directory)).push(chunk);
        if release == ChunkRelease::Everything {
            self.release_withheld();
        }
        None
    }

    fn release_withheld(&mut self) {
        self.released = self.withheld.take().map(|spool| Arc::new(spool).to_body()).unwrap_or_default();
    }
}

/// Returns how long buffering waits for the first chunk, and for each later one.
fn choose_timeouts(mode: BufferingMode, headers: &HeaderMap) -> (Duration, Duration) {
    let media_type = get_media_type(headers);
    if media_type.starts_with(b"application/grpc") || media_type.starts_with(b"application/connect+") {
        (DUPLEX_TIMEOUT, DUPLEX_TIMEOUT)
    } else if mode == BufferingMode::Purchase || (is_json(headers) && headers.contains_key(CONTENT_LENGTH)) {
        (CHUNK_TIMEOUT, CHUNK_TIMEOUT)
    } else {
        (DUPLEX_TIMEOUT, CHUNK_TIMEOUT)
    }
}

impl Body for InspectedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> FramePoll {
        let poll = self.poll_next_frame(cx);
        if let Poll::Ready(Some(Ok(frame))) = &poll {
            self.forwarded_bytes = self.forwarded_bytes.saturating_add(frame.data_ref().map_or(0, Bytes::len));
        }
        let backlog_bytes = self.forwarded_bytes.min(MAX_BACKLOG_BYTES);
        self.backlog.account_for(poll, backlog_bytes)
    }

    fn is_end_stream(&self) -> bool {
        let is_drained = self.released.is_end_stream() && self.withheld.is_none() && self.trailers.is_none();
        is_drained && self.decision.is_none() && self.has_source_ended
    }
}
