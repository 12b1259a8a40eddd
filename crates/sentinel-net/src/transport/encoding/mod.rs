//! Decodes the `Content-Encoding` of a body for inspection. The forwarded bytes are not modified.

mod coding;
mod labels;

use std::{
    io::{self, Write},
    sync::{Arc, Mutex},
};

use http::HeaderMap;
use sentinel_core::stream::ChunkReader;
use sentinel_util::sync::lock;

use self::labels::parse_codings;
pub use self::{
    coding::ContentCoding,
    labels::{EncodingLabels, MAGIC_BYTES, has_unknown_coding},
};
use super::buffer_limit::{BufferKind, BufferLimitExceeded, BufferReservation};

/// The limit on stacked encodings. Real senders apply one, and each layer needs a decoder's memory.
const MAX_LAYERS: usize = 3;
/// A compressed body may expand to this size, plus [`MAX_EXPANSION_FACTOR`] times its own. Text expands about tenfold.
const BASE_EXPANSION_BYTES: usize = 64 << 20;
const MAX_EXPANSION_FACTOR: usize = 200;
/// The memory of a decoder apart from its window.
const DECODER_STATE_BYTES: usize = 48 << 10;

type DecoderSink = Box<dyn Write + Send>;

/// The reason that a body cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum DecodeError {
    /// The bytes are invalid in the declared encoding.
    #[error("it is not in the declared encoding")]
    Malformed,
    /// The body has too many stacked encodings.
    #[error("it has more than {MAX_LAYERS} content encodings")]
    TooManyLayers,
    /// The decoded size exceeds the expansion limit.
    #[error("it expands more than {MAX_EXPANSION_FACTOR}-fold")]
    ExcessiveExpansion,
    /// The decoder's memory cannot be reserved.
    #[error(transparent)]
    BufferLimit(#[from] BufferLimitExceeded),
}

/// Feeds a reader the decoded form of a body.
pub struct ContentDecoder<R> {
    reader: Arc<Mutex<R>>,
    state: ContentDecoderState,
}

enum ContentDecoderState {
    Identity,
    Decoding(DecoderSink, Arc<Mutex<DecoderLimits>>),
    /// The reader needs no further input.
    Done,
    Failed(DecodeError),
}

/// The limits on a decoder's output, which is checked as it is produced.
struct DecoderLimits {
    max_output_bytes: usize,
    output_bytes: usize,
    state_bytes: usize,
    max_window_bytes: usize,
    reservation: BufferReservation,
    error: Option<DecodeError>,
}

impl DecoderLimits {
    fn add_output(&mut self, bytes: usize) -> Result<(), DecodeError> {
        self.output_bytes += bytes;
        if self.output_bytes > self.max_output_bytes {
            return Err(DecodeError::ExcessiveExpansion);
        }
        // A window becomes resident only as output fills it.
        let resident_bytes = self.state_bytes + self.output_bytes.min(self.max_window_bytes);
        Ok(self.reservation.try_grow_to(resident_bytes, BufferKind::Required)?)
    }
}

impl<R: ChunkReader> ContentDecoder<R> {
    /// Creates a decoder for the codings that `headers` declare.
    pub fn from_headers(headers: &HeaderMap, reader: R) -> Self {
        Self::new(&parse_codings(headers), reader)
    }

    /// Creates a decoder that removes `codings`, which are listed in the order of application.
    pub fn new(codings: &[ContentCoding], reader: R) -> Self {
        let mut decoder = Self { reader: Arc::new(Mutex::new(reader)), state: ContentDecoderState::Identity };
        if !codings.is_empty() {
            match decoder.build_pipeline(codings) {
                Ok(state) => decoder.state = state,
                Err(error) => decoder.fail(error),
            }
        }
        decoder
    }

    /// Returns the reader, which other owners may share.
    pub fn reader(&self) -> &Arc<Mutex<R>> {
        &self.reader
    }

    /// Returns the error that stopped decoding, if any.
    pub fn get_error(&self) -> Option<DecodeError> {
        if let ContentDecoderState::Failed(error) = self.state { Some(error) } else { None }
    }

    /// Decodes the next chunk of the body.
    pub fn feed(&mut self, chunk: &[u8]) {
        let (sink, limits) = match &mut self.state {
            ContentDecoderState::Identity => return lock(&self.reader).feed(chunk),
            ContentDecoderState::Decoding(sink, limits) => (sink, limits),
            ContentDecoderState::Done | ContentDecoderState::Failed(_) => return,
        };
        lock(limits).max_output_bytes += chunk.len() * MAX_EXPANSION_FACTOR;
        if sink.write_all(chunk).and_then(|()| sink.flush()).is_ok() {
            return;
        }
        let error = lock(limits).error.unwrap_or(DecodeError::Malformed);
        if lock(&self.reader).is_done() {
            self.state = ContentDecoderState::Done;
        } else {
            self.fail(error);
        }
    }

    fn fail(&mut self, error: DecodeError) {
        self.state = ContentDecoderState::Failed(error);
        lock(&self.reader).handle_decode_error();
    }

    fn build_pipeline(&self, codings: &[ContentCoding]) -> Result<ContentDecoderState, DecodeError> {
        if codings.len() > MAX_LAYERS {
            return Err(DecodeError::TooManyLayers);
        }
        let state_bytes = codings.len() * DECODER_STATE_BYTES;
        let limits = Arc::new(Mutex::new(DecoderLimits {
            max_output_bytes: BASE_EXPANSION_BYTES,
            output_bytes: 0,
            state_bytes,
            max_window_bytes: codings.iter().map(|coding| coding.get_max_window_bytes()).sum(),
            reservation: BufferReservation::try_new(state_bytes, BufferKind::Required)?,
            error: None,
        }));
        let output: DecoderSink = Box::new(DecoderOutput { reader: self.reader.clone(), limits: limits.clone() });
        // The coding that was applied first is removed last.
        let sink = codings.iter().try_fold(output, |sink, coding| coding.wrap_sink(sink));
        Ok(ContentDecoderState::Decoding(sink.or(Err(DecodeError::Malformed))?, limits))
    }
}

/// The last stage of a pipeline, which feeds the reader. It fails a write to stop the preceding decoders.
struct DecoderOutput<R> {
    reader: Arc<Mutex<R>>,
    limits: Arc<Mutex<DecoderLimits>>,
}

impl<R: ChunkReader> Write for DecoderOutput<R> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut limits = lock(&self.limits);
        let mut reader = lock(&self.reader);
        limits.error = limits.error.or_else(|| limits.add_output(bytes.len()).err());
        if limits.error.is_some() || reader.is_done() {
            return Err(io::ErrorKind::Other.into());
        }
        reader.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the decoded form of a whole body, if it decodes as `headers` declare and fits `max_bytes`.
pub fn decode_body(headers: &HeaderMap, body: &[u8], max_bytes: usize) -> Option<Vec<u8>> {
    decode_chunks(headers, [Ok(body)], max_bytes)
}

/// Like [`decode_body`], for a body in `chunks`.
pub fn decode_chunks(
    headers: &HeaderMap,
    chunks: impl IntoIterator<Item = io::Result<impl AsRef<[u8]>>>,
    max_bytes: usize,
) -> Option<Vec<u8>> {
    let mut decoder = ContentDecoder::from_headers(headers, BoundedCollector { bytes: Vec::new(), max_bytes });
    for chunk in chunks {
        decoder.feed(chunk.ok()?.as_ref());
        if lock(decoder.reader()).is_done() {
            return None;
        }
    }
    let bytes = std::mem::take(&mut lock(decoder.reader()).bytes);
    decoder.get_error().is_none().then_some(bytes)
}

struct BoundedCollector {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl ChunkReader for BoundedCollector {
    fn feed(&mut self, chunk: &[u8]) {
        self.bytes.extend_from_slice(chunk);
    }

    fn is_done(&self) -> bool {
        self.bytes.len() > self.max_bytes
    }
}

#[cfg(test)]
mod tests {
    use http::header::CONTENT_ENCODING;

    use super::*;

    fn build_headers(encoding: &str) -> HeaderMap {
        HeaderMap::from_iter([(CONTENT_ENCODING, encoding.parse().unwrap())])
    }

    #[test]
    fn zstd_decodes_with_any_window_that_a_server_accepts() {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(27).unwrap();
        encoder.write_all(b"{}").unwrap();
        assert_eq!(decode_body(&build_headers("zstd"), &encoder.finish().unwrap(), 10).as_deref(), Some(&b"{}"[..]));
    }

    #[test]
    fn brotli_with_a_large_window_is_not_decoded() {
        // A window of 2^30 bytes, then the last meta-block, which is empty.
        assert_eq!(decode_body(&build_headers("br"), &[0x11, 0xde], 10), None);
        assert_eq!(decode_body(&build_headers("br"), &[0x06], 10), Some(Vec::new()));
    }

    #[test]
    fn does_not_mistake_text_for_zlib() {
        assert_eq!(EncodingLabels::from_headers(&HeaderMap::new()).get_likely_codings(b"x^2+"), []);
    }

    #[test]
    fn output_of_a_flushed_unfinished_stream_does_not_lag_behind_its_input() {
        use flate2::{Compression, write};

        let text = vec![b'x'; 1_000_003];
        macro_rules! encode_unfinished {
            ($encoder:expr) => {{
                let mut encoder = $encoder;
                encoder.write_all(&text).unwrap();
                encoder.flush().unwrap();
                encoder.get_ref().clone()
            }};
        }
        for (coding, chunk) in [
            (ContentCoding::Gzip, encode_unfinished!(write::GzEncoder::new(Vec::new(), Compression::fast()))),
            (ContentCoding::Zlib, encode_unfinished!(write::ZlibEncoder::new(Vec::new(), Compression::fast()))),
            (
                ContentCoding::RawDeflate,
                encode_unfinished!(write::DeflateEncoder::new(Vec::new(), Compression::fast())),
            ),
            (ContentCoding::Zstd, encode_unfinished!(zstd::Encoder::new(Vec::new(), 1).unwrap())),
        ] {
            let collector = BoundedCollector { bytes: Vec::new(), max_bytes: usize::MAX };
            let mut decoder = ContentDecoder::new(&[coding], collector);
            decoder.feed(&chunk);
            assert_eq!(lock(decoder.reader()).bytes.len(), text.len(), "{coding:?}");
        }
    }

    #[test]
    fn brotli_output_does_not_lag_behind_its_input() {
        const BLOCK_BYTES: u32 = 1 << 16;
        const RECEIVED_BYTES: usize = 60_000;
        // A 64 KiB window, and then the header of an uncompressed meta-block (RFC 7932, section 9.2).
        let header = ((BLOCK_BYTES - 1) << 3 | 1 << 19) << 1;
        let chunk = [&header.to_le_bytes()[..3], &[b'x'; RECEIVED_BYTES]].concat();

        let collector = BoundedCollector { bytes: Vec::new(), max_bytes: usize::MAX };
        let mut decoder = ContentDecoder::new(&[ContentCoding::Brotli], collector);
        decoder.feed(&chunk);
        assert_eq!(lock(decoder.reader()).bytes.len(), RECEIVED_BYTES);
    }
}
