//! WebSocket framing (RFC 6455, section 5.2). Payloads are read in chunks, so a frame of any length needs constant
//! memory.

use std::io;

use sentinel_util::random;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::transport::ReadAheadIo;

const FIN_BIT: u8 = 0x80;
const RESERVED_BITS: u8 = 0x70;
const CONTROL_OPCODE_BIT: u8 = 0x08;
const MASK_BIT: u8 = 0x80;
const TEXT_OPCODE: u8 = 0x01;
const CLOSE_OPCODE: u8 = 0x08;

/// The values of the 7-bit length field that announce a 16-bit or a 64-bit length.
const LENGTH_16_MARKER: u8 = 126;
const LENGTH_64_MARKER: u8 = 127;
const BASE_HEADER_BYTES: usize = 2;
const MASK_BYTES: usize = 4;
/// The 125-byte payload limit of a control frame, minus the close code.
const MAX_CLOSE_REASON_BYTES: usize = 123;

/// A frame whose header has been read, and whose payload is being read.
pub struct WebSocketFrame {
    /// The header bytes as received.
    pub header: Vec<u8>,
    payload_length: u64,
    read_bytes: u64,
    mask: [u8; 4],
}

impl WebSocketFrame {
    /// Reads the next frame header from `stream`, or returns `None` at the end of the stream. Fails if a reserved bit
    /// is set.
    pub async fn read_header<R: AsyncRead + Unpin>(stream: &mut ReadAheadIo<R>) -> io::Result<Option<Self>> {
        if stream.peek().await?.is_empty() {
            return Ok(None);
        }
        let mut header = vec![0; BASE_HEADER_BYTES];
        stream.read_exact(&mut header).await?;
        let short_length = header[1] & !MASK_BIT;
        let length_bytes = match short_length {
            LENGTH_16_MARKER => 2,
            LENGTH_64_MARKER => 8,
            _ => 0,
        };
        let mask_bytes = if header[1] & MASK_BIT == 0 { 0 } else { MASK_BYTES };
        header.resize(BASE_HEADER_BYTES + length_bytes + mask_bytes, 0);
        stream.read_exact(&mut header[BASE_HEADER_BYTES..]).await?;

        let (length_field, mask_field) = header[BASE_HEADER_BYTES..].split_at(length_bytes);
        let extended_length =
            length_field.iter().map(|byte| u64::from(*byte)).reduce(|length, byte| length << 8 | byte);
        let payload_length = extended_length.unwrap_or(short_length.into());
        let mask = mask_field.try_into().unwrap_or_default();
        // No extension is negotiated, so a reserved bit could only hide the payload from inspection.
        if header[0] & RESERVED_BITS != 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Some(Self { header, payload_length, read_bytes: 0, mask }))
    }

    /// Returns whether this is a close, ping or pong frame.
    pub fn is_control(&self) -> bool {
        self.header[0] & CONTROL_OPCODE_BIT != 0
    }

    /// Returns whether this is the last frame of its message.
    pub fn is_final(&self) -> bool {
        self.header[0] & FIN_BIT != 0
    }

    /// Returns whether the whole payload has been read.
    pub fn is_fully_read(&self) -> bool {
        self.read_bytes == self.payload_length
    }

    /// Reads the next chunk of the payload from `stream`, and returns it both as received and unmasked.
    pub async fn read_chunk<R: AsyncRead + Unpin>(
        &mut self,
        stream: &mut ReadAheadIo<R>,
    ) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let available_bytes = if self.is_fully_read() { 0 } else { stream.peek().await?.len().max(1) };
        let mut chunk = vec![0; (self.payload_length - self.read_bytes).min(available_bytes as u64) as usize];
        stream.read_exact(&mut chunk).await?;
        let unmasked = apply_mask(&chunk, self.mask, self.read_bytes);
        self.read_bytes += chunk.len() as u64;
        Ok((chunk, unmasked))
    }
}

/// XORs `bytes` with `mask`. `offset` is their position in the payload.
fn apply_mask(bytes: &[u8], mut mask: [u8; 4], offset: u64) -> Vec<u8> {
    mask.rotate_left((offset % 4) as usize);
    bytes.iter().enumerate().map(|(index, byte)| byte ^ mask[index % 4]).collect()
}

/// Encodes `payload` as a single text frame, which is masked if `is_client`.
pub fn encode_text(payload: &[u8], is_client: bool) -> Vec<u8> {
    TextFrameEncoder::new(payload.len(), is_client).encode(payload)
}

/// Returns a server's close frame with `code`, and as much of `reason` as fits.
pub fn encode_close(code: u16, reason: &str) -> Vec<u8> {
    let reason = &reason[..reason.floor_char_boundary(MAX_CLOSE_REASON_BYTES)];
    [&[FIN_BIT | CLOSE_OPCODE, 2 + reason.len() as u8][..], &code.to_be_bytes(), reason.as_bytes()].concat()
}

/// Encodes a text message as one frame, from a payload in chunks.
pub struct TextFrameEncoder {
    /// The frame header, which is empty once it has been emitted.
    header: Vec<u8>,
    mask: [u8; 4],
    offset: u64,
}

impl TextFrameEncoder {
    /// Creates an encoder for a payload of `length` bytes. Only a client masks what it sends.
    pub fn new(length: usize, is_client: bool) -> Self {
        let mask_flag = if is_client { MASK_BIT } else { 0 };
        let mut header = match length {
            short @ ..126 => vec![FIN_BIT | TEXT_OPCODE, mask_flag | short as u8],
            medium @ ..0x1_0000 => {
                [&[FIN_BIT | TEXT_OPCODE, mask_flag | LENGTH_16_MARKER][..], &(medium as u16).to_be_bytes()].concat()
            }
            long => [&[FIN_BIT | TEXT_OPCODE, mask_flag | LENGTH_64_MARKER][..], &(long as u64).to_be_bytes()].concat(),
        };
        let mut mask = [0; 4];
        if is_client {
            mask = random::generate_bytes();
            header.extend(mask);
        }
        Self { header, mask, offset: 0 }
    }

    /// Returns the bytes to send for the next `chunk` of the payload.
    pub fn encode(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.header);
        bytes.extend(apply_mask(chunk, self.mask, self.offset));
        self.offset += chunk.len() as u64;
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    /// Reads frames from `first` followed by `second`, and returns the raw bytes and the unmasked payloads.
    fn read_all_frames(first: &[u8], second: &[u8]) -> io::Result<(Vec<u8>, Vec<u8>)> {
        tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
            let mut stream = ReadAheadIo::new(AsyncReadExt::chain(first, second));
            let mut raw = Vec::new();
            let mut unmasked = Vec::new();
            while let Some(mut frame) = WebSocketFrame::read_header(&mut stream).await? {
                raw.extend(&frame.header);
                while !frame.is_fully_read() {
                    let (raw_chunk, unmasked_chunk) = frame.read_chunk(&mut stream).await?;
                    raw.extend(raw_chunk);
                    unmasked.extend(unmasked_chunk);
                }
            }
            Ok((raw, unmasked))
        })
    }

    proptest! {
        #![proptest_config(build_proptest_config(64))]

        #[test]
        fn frame_round_trips_for_any_split(
            length in prop_oneof![0..130usize, 65_530..65_540usize],
            is_client: bool,
            split_index: prop::sample::Index,
        ) {
            let payload: Vec<u8> = (0..length).map(|index| index as u8).collect();
            let encoded = encode_text(&payload, is_client);
            let (first, second) = encoded.split_at(split_index.index(encoded.len()));
            prop_assert!(read_all_frames(first, second)? == (encoded.clone(), payload));
        }

        #[test]
        fn arbitrary_bytes_are_preserved_or_rejected(bytes: Vec<u8>) {
            prop_assert!(read_all_frames(&bytes, &[]).map_or(true, |(raw, _)| raw == bytes));
        }
    }
}
