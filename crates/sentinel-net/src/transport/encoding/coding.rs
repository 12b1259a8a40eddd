//! The compression formats, and a decoder for each.

use std::io::{self, Write};

use brotli_decompressor::DecompressorWriter;

use super::DecoderSink;

/// The largest window that servers accept with the defaults of libzstd: 128 MiB.
const MAX_ZSTD_WINDOW_LOG: u32 = 27;

const BROTLI_BUFFER_BYTES: usize = 16 * 1024;

/// A compression format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContentCoding {
    /// Gzip (RFC 1952).
    Gzip,
    /// Deflate with a zlib header (RFC 1950).
    Zlib,
    /// Deflate without the zlib header, which some clients send as `deflate`.
    RawDeflate,
    /// Brotli (RFC 7932).
    Brotli,
    /// Zstandard (RFC 8878).
    Zstd,
}

impl ContentCoding {
    /// Returns the format whose magic number starts `prefix`, if any.
    pub(super) fn from_magic(prefix: &[u8]) -> Option<Self> {
        match *prefix {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            [0x78, flags, ..] if u16::from_be_bytes([0x78, flags]).is_multiple_of(31) => Some(Self::Zlib),
            _ => None,
        }
    }

    pub(super) fn get_max_window_bytes(self) -> usize {
        match self {
            Self::Gzip | Self::Zlib | Self::RawDeflate => 32 << 10,
            Self::Brotli => 16 << 20,
            Self::Zstd => 1 << MAX_ZSTD_WINDOW_LOG,
        }
    }

    /// Returns a writer that decodes this format and writes the result to `sink`.
    pub(super) fn wrap_sink(self, sink: DecoderSink) -> io::Result<DecoderSink> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::write::MultiGzDecoder::new(sink)),
            Self::Zlib => Box::new(flate2::write::ZlibDecoder::new(sink)),
            Self::RawDeflate => Box::new(flate2::write::DeflateDecoder::new(sink)),
            Self::Brotli => Box::new(StandardBrotliDecoder {
                decoder: DecompressorWriter::new(CountingSink { sink, written_bytes: 0 }, BROTLI_BUFFER_BYTES),
                has_started: false,
            }),
            Self::Zstd => {
                let mut decoder = zstd::stream::write::Decoder::new(sink)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }
}

/// A brotli decoder without the large-window extension, which RFC 7932 does not have and which allows a 1 GiB window.
struct StandardBrotliDecoder {
    decoder: DecompressorWriter<CountingSink>,
    has_started: bool,
}

impl Write for StandardBrotliDecoder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const LARGE_WINDOW_MARKER: u8 = 0x11;
        if !self.has_started && bytes.first().is_some_and(|byte| byte & 0x7f == LARGE_WINDOW_MARKER) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.has_started |= !bytes.is_empty();
        self.decoder.write(bytes)
    }

    /// Writes all the output that the input so far determines. The library writes only one buffer of it when the input
    /// runs out, and a scanner that lagged behind would let the bytes of a payment be forwarded.
    fn flush(&mut self) -> io::Result<()> {
        loop {
            let written_bytes = self.decoder.get_ref().written_bytes;
            let _ = self.decoder.write(&[])?;
            if self.decoder.get_ref().written_bytes == written_bytes {
                return self.decoder.flush();
            }
        }
    }
}

/// Counts the bytes that are written to `sink`.
struct CountingSink {
    sink: DecoderSink,
    written_bytes: usize,
}

impl Write for CountingSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let byte_count = self.sink.write(bytes)?;
        self.written_bytes += byte_count;
        Ok(byte_count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
