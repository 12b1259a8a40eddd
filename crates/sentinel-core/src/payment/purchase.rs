//! Identifies a purchase by the content of its request, so that a retry is recognized regardless of its formatting.

use std::ops::Range;

use alloy_primitives::B256;
use aws_lc_rs::digest::{Context, SHA256, digest};
use http::{HeaderMap, header::CONTENT_TYPE};
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::stream::{
    ChunkReader,
    spans::{SpanSegment, SpanSplitter},
};

/// A message up to this size is also normalized for white space and the order of keys.
const MAX_CANONICAL_BYTES: usize = 256 << 10;
/// The JSON that is hashed in place of a volatile value: one that a client regenerates for each retry.
const OMITTED_VALUE: &str = r#""\u0000omitted""#;
/// The number of leading zero bytes that mark a stored digest as that of a `PurchaseId::Uncertain`.
const UNCERTAIN_MARKER_BYTES: usize = 8;

/// The identity of a purchase, derived from the body of its request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PurchaseId {
    /// The digest of the whole content.
    Certain(B256),
    /// The digest of content that does not determine the purchase, or a random value where the content is unknown.
    Uncertain(B256),
}

/// The result of comparing the purchases of two requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PurchaseMatch {
    /// The earlier authorization may be sent with the later request.
    Same,
    /// The later request must be treated as a retry, but must not carry the earlier authorization.
    Possible,
    /// The requests are for different purchases.
    Different,
}

impl PurchaseId {
    /// Returns the id of a request whose whole content is `bytes`.
    pub fn from_content(bytes: &[u8]) -> Self {
        Self::Certain(hash_bytes(bytes))
    }

    /// Returns the digest.
    pub fn get_digest(self) -> B256 {
        let (Self::Certain(digest) | Self::Uncertain(digest)) = self;
        digest
    }

    /// Returns the value that the ledger stores for this purchase by `payer`.
    pub fn to_stored(self, payer: &str) -> B256 {
        let mut stored = hash_bytes(&[payer.as_bytes(), self.get_digest().as_slice()].concat());
        if matches!(self, Self::Uncertain(_)) {
            stored[..UNCERTAIN_MARKER_BYTES].fill(0);
        }
        stored
    }

    /// Returns whether a value from [`to_stored`](Self::to_stored) is that of an uncertain id.
    pub fn is_stored_uncertain(stored: B256) -> bool {
        stored.starts_with(&[0; UNCERTAIN_MARKER_BYTES])
    }

    /// Compares two values from [`to_stored`](Self::to_stored).
    pub fn compare_stored(first: B256, second: B256) -> PurchaseMatch {
        if first == second {
            PurchaseMatch::Same
        } else if Self::is_stored_uncertain(first) || Self::is_stored_uncertain(second) {
            PurchaseMatch::Possible
        } else {
            PurchaseMatch::Different
        }
    }
}

/// Computes the digest of a decoded body, without the parts that differ between attempts.
pub struct PurchaseHasher {
    context: Context,
    normalization: BodyNormalization,
}

/// The transformation that is applied to a body before it is hashed.
enum BodyNormalization {
    None,
    /// The volatile spans of a JSON message are omitted. `json` is the remainder while it is small enough to parse.
    Message {
        splitter: SpanSplitter,
        json: Option<Vec<u8>>,
    },
    /// Each delimiter is replaced by a constant. `carry` is the end of the input, which may begin a delimiter.
    Multipart {
        delimiter: Box<Finder<'static>>,
        carry: Vec<u8>,
    },
}

impl PurchaseHasher {
    /// Creates a hasher that omits `volatile_spans`, or else the multipart boundary that `headers` declare.
    pub fn new(headers: &HeaderMap, volatile_spans: Vec<Range<u64>>) -> Self {
        let normalization = if !volatile_spans.is_empty() {
            BodyNormalization::Message { splitter: SpanSplitter::new(volatile_spans), json: Some(Vec::new()) }
        } else if let Some(boundary) = parse_boundary(headers) {
            let delimiter = Box::new(Finder::new(&format!("--{boundary}")).into_owned());
            BodyNormalization::Multipart { delimiter, carry: Vec::new() }
        } else {
            BodyNormalization::None
        };
        Self { context: Context::new(&SHA256), normalization }
    }

    /// Returns the digest of the chunks that have been fed.
    pub fn compute_digest(&self) -> B256 {
        let mut context = self.context.clone();
        match &self.normalization {
            BodyNormalization::Message { json: Some(json), .. } => {
                let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
                if let Some(canonical) = canonicalize_json(json) {
                    return hash_bytes(canonical.as_bytes());
                }
            }
            BodyNormalization::Multipart { carry, .. } => context.update(carry),
            _ => {}
        }
        B256::from_slice(context.finish().as_ref())
    }
}

impl ChunkReader for PurchaseHasher {
    fn feed(&mut self, chunk: &[u8]) {
        match &mut self.normalization {
            BodyNormalization::None => self.context.update(chunk),
            BodyNormalization::Message { splitter, json } => splitter.split(chunk, |segment| {
                let bytes = match segment {
                    SpanSegment::Outside(bytes) => bytes,
                    SpanSegment::SpanStart => OMITTED_VALUE.as_bytes(),
                    SpanSegment::Inside(_) => return,
                };
                self.context.update(bytes);
                match json {
                    Some(buffer) if buffer.len() + bytes.len() <= MAX_CANONICAL_BYTES => {
                        buffer.extend_from_slice(bytes)
                    }
                    _ => *json = None,
                }
            }),
            BodyNormalization::Multipart { delimiter, carry } => {
                carry.extend_from_slice(chunk);
                let delimiter_length = delimiter.needle().len();
                let mut hashed_length = 0;
                for index in delimiter.find_iter(carry) {
                    self.context.update(&carry[hashed_length..index]);
                    self.context.update(b"--\0");
                    hashed_length = index + delimiter_length;
                }
                let safe_length = carry.len().saturating_sub(delimiter_length - 1).max(hashed_length);
                self.context.update(&carry[hashed_length..safe_length]);
                carry.drain(..safe_length);
            }
        }
    }
}

/// Returns `json` with sorted keys and no white space, unless that would lose the digits of a number.
fn canonicalize_json(json: &[u8]) -> Option<String> {
    let mut value: Value = serde_json::from_slice(json).ok()?;
    remove_omitted_members(&mut value, &serde_json::from_str(OMITTED_VALUE).ok()?);
    value.sort_all_objects();
    (!has_inexact_number(&value)).then(|| value.to_string())
}

/// Removes each member whose value is `omitted`, since a retry may add a volatile member that the first attempt lacked.
fn remove_omitted_members(value: &mut Value, omitted: &Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                remove_omitted_members(item, omitted);
            }
        }
        Value::Object(members) => {
            members.retain(|_, member| member != omitted);
            for member in members.values_mut() {
                remove_omitted_members(member, omitted);
            }
        }
        _ => {}
    }
}

/// Returns whether `value` has an integer beyond 64 bits, such as a token amount, which is parsed as a float.
fn has_inexact_number(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64() && number.as_f64().is_some_and(|float| float.abs() >= 2f64.powi(53)),
        Value::Array(items) => items.iter().any(has_inexact_number),
        Value::Object(members) => members.values().any(has_inexact_number),
        _ => false,
    }
}

/// Returns the `boundary` parameter of a multipart `Content-Type` in `headers`.
fn parse_boundary(headers: &HeaderMap) -> Option<&str> {
    const MULTIPART_PREFIX: &str = "multipart/";

    let mut parts = headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';');
    if !parts.next()?.trim().get(..MULTIPART_PREFIX.len())?.eq_ignore_ascii_case(MULTIPART_PREFIX) {
        return None;
    }
    let mut parameters = parts.filter_map(|parameter| parameter.split_once('='));
    let (_, boundary) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("boundary"))?;
    Some(boundary.trim().trim_matches('"')).filter(|boundary| !boundary.is_empty())
}

fn hash_bytes(bytes: &[u8]) -> B256 {
    B256::from_slice(digest(&SHA256, bytes).as_ref())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    fn hash_form(boundary: &str, content: &str, chunk_bytes: usize) -> B256 {
        let content_type = format!("Multipart/form-data; charset=utf-8; Boundary=\"{boundary}\"");
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
        let body = format!("--{boundary}\r\ncontent-type: text/plain\r\n\r\n{content}\r\n--{boundary}--\r\n");
        let mut hasher = PurchaseHasher::new(&headers, Vec::new());
        body.as_bytes().chunks(chunk_bytes).for_each(|chunk| hasher.feed(chunk));
        hasher.compute_digest()
    }

    #[test]
    fn uncertain_purchase_possibly_matches_any_other() {
        let to_stored = |id: PurchaseId| id.to_stored("payer");
        let [first, second] = [1, 2].map(B256::repeat_byte);
        for (left, right, expected) in [
            (PurchaseId::Certain(first), PurchaseId::Certain(first), PurchaseMatch::Same),
            (PurchaseId::Certain(first), PurchaseId::Certain(second), PurchaseMatch::Different),
            (PurchaseId::Certain(first), PurchaseId::Uncertain(second), PurchaseMatch::Possible),
            (PurchaseId::Uncertain(first), PurchaseId::Uncertain(second), PurchaseMatch::Possible),
            (PurchaseId::Uncertain(first), PurchaseId::Uncertain(first), PurchaseMatch::Same),
        ] {
            assert_eq!(PurchaseId::compare_stored(to_stored(left), to_stored(right)), expected);
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(256))]

        #[test]
        fn multipart_digest_depends_on_content_and_not_on_boundary(
            boundaries in ["-{0,5}[A-Z0-9]{1,40}", "-{0,5}[A-Z0-9]{1,40}"],
            content in "[a-c\r\n-]{0,80}",
            chunk_bytes in 1..60usize,
        ) {
            let expected = hash_form(&boundaries[0], &content, usize::MAX);
            prop_assert_eq!(hash_form(&boundaries[1], &content, chunk_bytes), expected);
            prop_assert_ne!(hash_form(&boundaries[1], &format!("{content}a"), chunk_bytes), expected);
        }
    }
}
