//! Runs the payment scanner over each view of a request body that a server might parse: with the declared content
//! encoding removed, with a detected one removed, and undecoded.

use http::HeaderMap;
use sentinel_core::{
    payment::{json::refuse_unsupported, scanner::PaymentScanner},
    refusal::Refusal,
    stream::{ChunkReader, wide_text::WideTextFilter},
};
use sentinel_net::transport::encoding::{ContentCoding, ContentDecoder, DecodeError, EncodingLabels, MAGIC_BYTES};
use sentinel_util::sync::lock;

/// Scans one body, chunk by chunk.
pub(crate) struct BodyInspector {
    /// Whether a blockchain transaction in a JSON-RPC call counts as a payment.
    meters_rpc: bool,
    /// The content encodings that the headers declare.
    labels: EncodingLabels,
    /// The first bytes of the body, up to [`MAGIC_BYTES`].
    prefix: Vec<u8>,
    raw_scanner: WideTextFilter<PaymentScanner>,
    decoded_views: Vec<DecodedView>,
}

/// The scanner of the body with one sequence of content codings removed.
struct DecodedView {
    codings: Vec<ContentCoding>,
    decoder: ContentDecoder<WideTextFilter<PaymentScanner>>,
}

/// Which chunks may be forwarded, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ChunkRelease {
    /// A possible payment began in an earlier chunk, and is still undecided.
    Nothing,
    /// A possible payment begins in the latest chunk.
    EarlierChunks,
    /// No possible payment is undecided.
    Everything,
}

impl BodyInspector {
    /// Creates an inspector for a body with `headers`. With `meters_rpc`, a JSON-RPC transaction is a payment.
    pub(crate) fn new(meters_rpc: bool, headers: &HeaderMap) -> Self {
        Self {
            meters_rpc,
            labels: EncodingLabels::from_headers(headers),
            prefix: Vec::new(),
            raw_scanner: WideTextFilter::new(PaymentScanner::new(meters_rpc)),
            decoded_views: Vec::new(),
        }
    }

    /// Scans the next `chunk`, and returns which chunks may now be forwarded.
    pub(crate) fn feed(&mut self, chunk: &[u8]) -> ChunkRelease {
        self.create_views(chunk);
        let offset = self.raw_scanner.reader.offset();
        self.raw_scanner.feed(chunk);
        let mut release = compute_release(&self.raw_scanner.reader, offset);
        for DecodedView { decoder, .. } in &mut self.decoded_views {
            let offset = lock(decoder.reader()).reader.offset();
            decoder.feed(chunk);
            if decoder.get_error().is_none() {
                release = release.min(compute_release(&lock(decoder.reader()).reader, offset));
            }
        }
        release
    }

    /// Marks the end of the body.
    pub(crate) fn finish(&mut self) {
        let finish_scanner = |filter: &mut WideTextFilter<PaymentScanner>| {
            filter.finish();
            filter.reader.finish();
        };
        finish_scanner(&mut self.raw_scanner);
        for view in &self.decoded_views {
            finish_scanner(&mut lock(view.decoder.reader()));
        }
    }

    /// Returns whether any view of the body has a payment.
    pub(crate) fn has_payment(&self) -> bool {
        self.count_views_with_payment() > 0
    }

    /// Returns a refusal if some view of the body could not be scanned to its end.
    pub(crate) fn check_decoding(&self) -> Result<(), Refusal> {
        let mut errors = self.decoded_views.iter().filter_map(|view| view.decoder.get_error());
        match errors.find(|error| *error != DecodeError::Malformed) {
            Some(error) => {
                Err(refuse_unsupported(&format!("a compressed body that cannot be inspected, because {error}")))
            }
            None => Ok(()),
        }
    }

    /// Returns whether `predicate` holds for a view of the body that has decoded so far.
    pub(crate) fn has_view(&self, predicate: impl Fn(&PaymentScanner) -> bool) -> bool {
        self.find_view(predicate, |_, _| ()).is_some()
    }

    /// Applies `read` to the scanner and the codings of the most likely view that satisfies `predicate`.
    pub(crate) fn find_view<T>(
        &self,
        predicate: impl Fn(&PaymentScanner) -> bool,
        read: impl FnOnce(&PaymentScanner, &[ContentCoding]) -> T,
    ) -> Option<T> {
        for view in self.decoded_views.iter().filter(|view| view.decoder.get_error().is_none()) {
            let filter = lock(view.decoder.reader());
            if predicate(&filter.reader) {
                return Some(read(&filter.reader, &view.codings));
            }
        }
        predicate(&self.raw_scanner.reader).then(|| read(&self.raw_scanner.reader, &[]))
    }

    /// Returns the number of views, including those that failed to decode later, in which a payment was found.
    pub(crate) fn count_views_with_payment(&self) -> usize {
        let decoded = self.decoded_views.iter().filter(|view| lock(view.decoder.reader()).reader.has_payment());
        decoded.count() + usize::from(self.raw_scanner.reader.has_payment())
    }

    /// Returns the codings that the body most likely has, based on its headers and its first bytes alone.
    pub(crate) fn get_likely_codings(&self) -> Vec<ContentCoding> {
        self.labels.get_likely_codings(&self.prefix)
    }

    /// Creates the decoded views when `chunk` completes the prefix, and feeds them the bytes before `chunk`.
    fn create_views(&mut self, chunk: &[u8]) {
        let earlier_length = self.prefix.len();
        self.prefix.extend(chunk.iter().take(MAGIC_BYTES - earlier_length));
        if earlier_length == MAGIC_BYTES || self.prefix.len() < MAGIC_BYTES {
            return;
        }
        for codings in self.labels.list_interpretations(&self.prefix) {
            let mut decoder = ContentDecoder::new(&codings, WideTextFilter::new(PaymentScanner::new(self.meters_rpc)));
            decoder.feed(&self.prefix[..earlier_length]);
            self.decoded_views.push(DecodedView { codings, decoder });
        }
    }
}

/// Returns what `scanner` allows after the chunk that starts at `chunk_offset`.
fn compute_release(scanner: &PaymentScanner, chunk_offset: u64) -> ChunkRelease {
    match scanner.get_undecided_offset() {
        None => ChunkRelease::Everything,
        Some(offset) if offset >= chunk_offset => ChunkRelease::EarlierChunks,
        Some(_) => ChunkRelease::Nothing,
    }
}
