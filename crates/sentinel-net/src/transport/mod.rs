//! The transport code shared by client and upstream connections: buffering, TLS settings, framing and content
//! encodings.

pub mod buffer_limit;
mod buffer_pool;
mod coalescing;
pub mod descriptors;
pub mod encoding;
pub mod http2;
pub mod memory;
pub mod protocol_detection;
mod read_ahead;
pub mod roots;
pub mod spool;
pub mod tls;
pub mod websocket_frames;

pub use sentinel_util::error::BoxError;

pub use self::{coalescing::coalesce_writes, read_ahead::ReadAheadIo};

/// A type-erased HTTP body.
pub type BoxBody = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;

/// The size limit of a request or response head. Common servers allow 8 to 64 KiB.
pub const MAX_HEAD_BYTES: usize = 256 * 1024;
/// The limit on header lines in an HTTP/1 head.
pub const MAX_HEADERS: usize = 256;

/// The limit on plaintext bytes per write. With TLS overhead it still fits the kernel's 64 KiB segmentation offload
/// unit, whereas a full 64 KiB would add a packet of a few bytes.
pub const MAX_WRITE_BYTES: usize = 63 * 1024;

/// Returns the `headers` whose names do not satisfy `is_excluded`. Unlike `HeaderMap::remove`, it preserves their
/// order.
pub fn copy_headers_except(
    headers: &http::HeaderMap,
    is_excluded: impl Fn(&http::HeaderName) -> bool,
) -> http::HeaderMap {
    let mut retained = http::HeaderMap::with_capacity(headers.len());
    for (name, value) in headers.iter().filter(|(name, _)| !is_excluded(name)) {
        retained.append(name, value.clone());
    }
    retained
}

/// Returns whether `headers` label a response as server-sent events.
pub fn is_event_stream(headers: &http::HeaderMap) -> bool {
    headers
        .get(http::header::CONTENT_TYPE)
        .is_some_and(|content_type| content_type.as_bytes().starts_with(b"text/event-stream"))
}

/// Returns a deep copy of `value`, which does not keep the connection's read buffer alive.
pub fn copy_header_value(value: &http::HeaderValue) -> http::HeaderValue {
    let mut copy = http::HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone());
    copy.set_sensitive(value.is_sensitive());
    copy
}

/// Removes `Content-Length` if `headers` announce trailers. HTTP/2 allows both, but HTTP/1.1 trailers require chunked
/// encoding.
pub fn remove_length_for_trailers(headers: &mut http::HeaderMap) {
    if headers.contains_key(http::header::TRAILER) {
        *headers = copy_headers_except(headers, |name| name == http::header::CONTENT_LENGTH);
    }
}

/// Serializes `headers` in HTTP/1 format, including the blank line that ends a head.
pub fn encode_headers(headers: &http::HeaderMap) -> Vec<u8> {
    let lines = headers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    lines.chain([&b"\r\n"[..]]).flatten().copied().collect()
}

/// Returns the message of the last error in the source chain of `error`.
pub fn format_root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// A bidirectional byte stream, with or without TLS.
pub trait AsyncIo: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static> AsyncIo for T {}
