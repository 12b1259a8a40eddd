//! Content encodings, and request bodies that are sent in timed chunks.

use std::{io::Write, time::Duration};

use flate2::{Compression, GzBuilder, write};

use super::raw::{RawHttpConnection, RawHttpMessage};

/// A way to encode a body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TestBodyEncoding {
    Identity,
    /// Gzip with this modification time in its header.
    Gzip(u32),
    Zlib,
    RawDeflate,
    Brotli,
    Zstd,
    Utf16,
}

impl TestBodyEncoding {
    /// Returns the `Content-Encoding` value for this encoding.
    pub(crate) fn get_label(self) -> &'static str {
        match self {
            Self::Identity | Self::Utf16 => "identity",
            Self::Gzip(_) => "gzip",
            Self::Zlib | Self::RawDeflate => "deflate",
            Self::Brotli => "br",
            Self::Zstd => "zstd",
        }
    }

    /// Returns `bytes` in this encoding.
    pub(crate) fn encode(self, bytes: &[u8]) -> Vec<u8> {
        let level = Compression::fast();
        let mut output = Vec::new();
        // Each encoder completes its stream when it is dropped.
        match self {
            Self::Identity => output.write_all(bytes),
            Self::Gzip(time) => GzBuilder::new().mtime(time).write(&mut output, level).write_all(bytes),
            Self::Zlib => write::ZlibEncoder::new(&mut output, level).write_all(bytes),
            Self::RawDeflate => write::DeflateEncoder::new(&mut output, level).write_all(bytes),
            Self::Brotli => output.write_all(&encode_stored_brotli(bytes)),
            Self::Zstd => zstd::stream::copy_encode(bytes, &mut output, 1),
            Self::Utf16 => {
                let units = str::from_utf8(bytes).unwrap().encode_utf16();
                output.write_all(&units.flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            }
        }
        .unwrap();
        output
    }
}

/// Returns `bytes` as uncompressed brotli meta-blocks (RFC 7932, 9.2).
fn encode_stored_brotli(bytes: &[u8]) -> Vec<u8> {
    const UNCOMPRESSED_FLAG: u32 = 1 << 19;
    const LAST_EMPTY_BLOCK: u8 = 0b11;
    let mut output = Vec::new();
    for (index, block) in bytes.chunks(1 << 16).enumerate() {
        let header = (block.len() as u32 - 1) << 3 | UNCOMPRESSED_FLAG;
        // The stream starts with one zero bit, which selects a 64 KiB window.
        output.extend(&(header << u32::from(index == 0)).to_le_bytes()[..3]);
        output.extend(block);
    }
    output.push(LAST_EMPTY_BLOCK);
    output
}

/// An HTTP/1.1 POST whose body is written in chunks, each after a delay.
pub(crate) struct TimedUpload {
    /// Header lines, each ending in CRLF.
    pub headers: String,
    /// Each chunk of the body, with the delay before it.
    pub chunks: Vec<(Duration, Vec<u8>)>,
    /// Whether to send `Content-Length` instead of using chunked transfer coding.
    pub declares_length: bool,
}

impl TimedUpload {
    /// Sends the request to `path`, and returns the response. The proxy may answer before the body has been sent.
    pub(crate) async fn send(&self, mut client: RawHttpConnection, path: &str) -> RawHttpMessage {
        let length: usize = self.chunks.iter().map(|(_, chunk)| chunk.len()).sum();
        let framing = if self.declares_length {
            format!("content-length: {length}")
        } else {
            "transfer-encoding: chunked".into()
        };
        client.send_request_head(&format!("POST {path}"), &format!("{}{framing}\r\n", self.headers)).await;
        // The body ends with an empty chunk. If the last of `chunks` is empty, its delay applies to that terminator.
        let terminator = self.chunks.last().filter(|(_, chunk)| chunk.is_empty()).cloned().unwrap_or_default();
        for (delay, chunk) in self.chunks.iter().filter(|(_, chunk)| !chunk.is_empty()).chain([&terminator]) {
            if !delay.is_zero() {
                tokio::time::sleep(*delay).await;
            }
            let encode_chunk = || [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat();
            if client.try_send(if self.declares_length { chunk.clone() } else { encode_chunk() }).await.is_err() {
                break;
            }
        }
        client.read_message().await
    }
}

/// Splits `bytes` at the sorted `offsets`, with `delay` before each chunk but the first.
pub(crate) fn split_at_offsets(bytes: &[u8], offsets: &[usize], delay: Duration) -> Vec<(Duration, Vec<u8>)> {
    let starts = [&[0], offsets].concat();
    let ends = [offsets, &[bytes.len()]].concat();
    let to_chunk =
        |(start, end): (usize, usize)| (if start == 0 { Duration::ZERO } else { delay }, bytes[start..end].to_vec());
    starts.into_iter().zip(ends).map(to_chunk).collect()
}
