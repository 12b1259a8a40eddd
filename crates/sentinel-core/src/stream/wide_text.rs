//! Converts JSON in UTF-16 or UTF-32 to ASCII. Python's `json.loads` and Jackson accept both without a charset label.

use std::io::Write;

use super::ChunkReader;

/// The number of leading bytes that determine the encoding.
const PREFIX_BYTES: usize = 4;
const BYTE_ORDER_MARK: u32 = 0xfeff;

/// Passes a body to `reader` unchanged, unless it is JSON in UTF-16 or UTF-32.
pub struct WideTextFilter<R> {
    /// The reader that receives the converted body.
    pub reader: R,
    encoding: Option<CodeUnitEncoding>,
    /// The start of the body while the encoding is unknown, and later an incomplete code unit.
    pending: Vec<u8>,
}

/// The size and the byte order of a text encoding's code units.
#[derive(Clone, Copy)]
struct CodeUnitEncoding {
    unit_bytes: usize,
    is_big_endian: bool,
}

impl CodeUnitEncoding {
    /// UTF-8, or any other encoding that is passed through unchanged.
    const NARROW: Self = Self { unit_bytes: 1, is_big_endian: true };

    /// Detects the encoding of a body that starts with `prefix`. Returns `None` if `prefix` is too short to decide.
    fn detect(prefix: &[u8]) -> Option<Self> {
        if prefix.len() < PREFIX_BYTES {
            // A slowly streamed body must not be delayed if it cannot be UTF-16 or UTF-32 JSON.
            let may_be_wide = matches!(
                prefix,
                [] | [0 | 0xfe | 0xff, ..] | [b'{' | b'[' | b' ' | b'\t' | b'\r' | b'\n'] | [_, 0, ..]
            );
            return (!may_be_wide).then_some(Self::NARROW);
        }
        let starts_json =
            |unit| unit == BYTE_ORDER_MARK || u8::try_from(unit).is_ok_and(|byte| b"{[ \t\r\n".contains(&byte));
        [(4, false), (4, true), (2, false), (2, true)]
            .map(|(unit_bytes, is_big_endian)| Self { unit_bytes, is_big_endian })
            .into_iter()
            .find(|encoding| starts_json(encoding.read_unit(&prefix[..encoding.unit_bytes])))
            .or(Some(Self::NARROW))
    }

    fn read_unit(self, bytes: &[u8]) -> u32 {
        let append_byte = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
        if self.is_big_endian { bytes.iter().fold(0, append_byte) } else { bytes.iter().rfold(0, append_byte) }
    }
}

impl<R: ChunkReader> WideTextFilter<R> {
    /// Creates a filter in front of `reader`.
    pub fn new(reader: R) -> Self {
        Self { reader, encoding: None, pending: Vec::new() }
    }

    /// Passes on any bytes that are still pending at the end of the body.
    pub fn finish(&mut self) {
        self.reader.feed(&std::mem::take(&mut self.pending));
    }

    /// Passes the complete code units in `pending` to the reader, with each non-ASCII unit as a `\u` escape.
    fn convert_pending_units(&mut self, encoding: CodeUnitEncoding) {
        let units = self.pending.chunks_exact(encoding.unit_bytes);
        let remainder = units.remainder().to_vec();
        let mut ascii = Vec::with_capacity(units.len());
        for unit in units.map(|bytes| encoding.read_unit(bytes)) {
            match u8::try_from(unit) {
                Ok(byte) if byte.is_ascii() => ascii.push(byte),
                _ if unit == BYTE_ORDER_MARK => {}
                _ => write!(ascii, "\\u{unit:04x}").expect("writing to a vector cannot fail"),
            }
        }
        self.pending = remainder;
        self.reader.feed(&ascii);
    }
}

impl<R: ChunkReader> ChunkReader for WideTextFilter<R> {
    fn feed(&mut self, chunk: &[u8]) {
        if self.encoding.is_none() {
            let prefix: Vec<u8> = self.pending.iter().chain(chunk).copied().take(PREFIX_BYTES).collect();
            self.encoding = CodeUnitEncoding::detect(&prefix);
        }
        match self.encoding {
            Some(CodeUnitEncoding { unit_bytes: 1, .. }) => {
                self.finish();
                self.reader.feed(chunk);
            }
            Some(encoding) => {
                self.pending.extend_from_slice(chunk);
                self.convert_pending_units(encoding);
            }
            None => self.pending.extend_from_slice(chunk),
        }
    }

    fn is_done(&self) -> bool {
        self.reader.is_done()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl ChunkReader for Vec<u8> {
        fn feed(&mut self, chunk: &[u8]) {
            self.extend_from_slice(chunk);
        }
    }

    fn filter_bytewise(body: &[u8]) -> Vec<u8> {
        let mut filter = WideTextFilter::new(Vec::new());
        body.chunks(1).for_each(|chunk| filter.feed(chunk));
        filter.reader
    }

    #[test]
    fn passes_utf8_through_without_buffering() {
        for body in ["x", "{}", "[1]"] {
            assert_eq!(filter_bytewise(body.as_bytes()), body.as_bytes());
        }
    }

    #[test]
    fn converts_utf16_and_utf32_in_either_byte_order() {
        for text in ["[\"é\"]", "\u{feff}[\"é\"]"] {
            let bodies: [Vec<u8>; 4] = [
                text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                text.chars().map(u32::from).flat_map(u32::to_le_bytes).collect(),
                text.chars().map(u32::from).flat_map(u32::to_be_bytes).collect(),
            ];
            for body in bodies {
                assert_eq!(filter_bytewise(&body), br#"["\u00e9"]"#);
            }
        }
    }
}
