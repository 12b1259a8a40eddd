//! Determines a body's content encoding from its headers and its first bytes.

use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};

use super::{ContentCoding, MAX_LAYERS};

/// The number of leading bytes that [`EncodingLabels`] needs.
pub const MAGIC_BYTES: usize = 4;

/// Returns the codings that `headers` declare, in the order of application. Unknown names are ignored, as clients
/// and servers also ignore them.
pub(super) fn parse_codings(headers: &HeaderMap) -> Vec<ContentCoding> {
    parse_coding_names(headers).flatten().take(MAX_LAYERS + 1).collect()
}

/// Returns whether `headers` declare a content encoding that sentinel cannot remove.
pub fn has_unknown_coding(headers: &HeaderMap) -> bool {
    parse_coding_names(headers).any(|coding| coding.is_none())
}

/// Returns each declared coding other than `identity`, or `None` for a name that is not known.
fn parse_coding_names(headers: &HeaderMap) -> impl Iterator<Item = Option<ContentCoding>> {
    let names = headers.get_all(CONTENT_ENCODING).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let names = names.map(|name| name.trim_ascii().to_ascii_lowercase());
    names.filter(|name| !matches!(&**name, b"" | b"identity")).map(|name| match &*name {
        b"gzip" | b"x-gzip" => Some(ContentCoding::Gzip),
        b"deflate" => Some(ContentCoding::Zlib),
        b"br" => Some(ContentCoding::Brotli),
        b"zstd" => Some(ContentCoding::Zstd),
        _ => None,
    })
}

/// The encoding that a request's headers declare for its body, which may be incorrect.
pub struct EncodingLabels {
    declared: Vec<ContentCoding>,
    has_content_encoding: bool,
    is_json: bool,
}

impl EncodingLabels {
    /// Reads the labels in `headers`.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        Self {
            declared: parse_codings(headers),
            has_content_encoding: headers.contains_key(CONTENT_ENCODING),
            is_json: content_type.windows(4).any(|window| window.eq_ignore_ascii_case(b"json")),
        }
    }

    /// Returns each list of codings that a server might remove from a body that starts with `prefix`: the declared
    /// list, then what the content indicates. The caller must also consider the undecoded body.
    pub fn list_interpretations(&self, prefix: &[u8]) -> Vec<Vec<ContentCoding>> {
        let is_mislabelled = self.has_content_encoding || (self.is_json && !prefix.is_ascii());
        let detected = match ContentCoding::from_magic(prefix) {
            Some(coding) => vec![coding],
            // Brotli and raw deflate have no magic number.
            None if is_mislabelled => vec![ContentCoding::Brotli, ContentCoding::RawDeflate],
            None => Vec::new(),
        };
        let undeclared = detected.into_iter().filter(|coding| self.declared != [*coding]).map(|coding| vec![coding]);
        let declared = (!self.declared.is_empty()).then(|| self.declared.clone());
        declared.into_iter().chain(undeclared).collect()
    }

    /// Returns the codings that a body which starts with `prefix` most likely has.
    pub fn get_likely_codings(&self, prefix: &[u8]) -> Vec<ContentCoding> {
        match ContentCoding::from_magic(prefix) {
            // Ordinary text can start with the two bytes of a zlib header.
            Some(coding) if coding != ContentCoding::Zlib && self.declared.len() <= 1 => vec![coding],
            _ => self.declared.clone(),
        }
    }
}
