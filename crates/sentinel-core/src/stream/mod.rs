//! Incremental parsers for bodies that arrive in chunks. Each uses a bounded amount of memory, whatever its input.

pub mod json;
pub(crate) mod messages;
pub mod spans;
pub mod sse;
pub mod wide_text;

/// The bytes that may precede a JSON document or an event stream: white space and a UTF-8 byte order mark.
const LEADING_BYTES: &[u8] = b" \t\r\n\xef\xbb\xbf";

/// Consumes a body chunk by chunk, after any content encoding has been removed.
pub trait ChunkReader: Send + 'static {
    /// Reads the next chunk.
    fn feed(&mut self, chunk: &[u8]);

    /// Returns whether the rest of the body is irrelevant, so that decoding can stop.
    fn is_done(&self) -> bool {
        false
    }

    /// Reports that the rest of the body cannot be decoded.
    fn handle_decode_error(&mut self) {}
}

/// Appends as much of `bytes` to `buffer` as fits within `max_bytes`.
fn append_bounded(buffer: &mut Vec<u8>, bytes: &[u8], max_bytes: usize) {
    let remaining_capacity = max_bytes.saturating_sub(buffer.len());
    buffer.extend_from_slice(&bytes[..bytes.len().min(remaining_capacity)]);
}
