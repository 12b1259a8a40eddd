//! A request body that has been buffered to its end: its purchase, its payment, and copies of it for sending.

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_LENGTH};
use sentinel_core::{
    payment::{
        credential::PaymentCredential,
        embedded::{EmbeddedPayment, PaymentExtractor},
        json::{refuse_ambiguous, refuse_malformed, refuse_unsupported},
        purchase::{PurchaseHasher, PurchaseId},
        scanner::{MessageEnvelope, PaymentScanner},
    },
    refusal::Refusal,
    stream::{
        ChunkReader,
        spans::{SpanSegment, SpanSplitter},
        wide_text::WideTextFilter,
    },
};
use sentinel_net::transport::{
    BoxBody, encoding,
    encoding::{ContentCoding, ContentDecoder, DecodeError},
    spool::{BodySpool, SpoolBody},
};
use sentinel_util::{random, sync::lock};

use super::inspector::BodyInspector;

/// The whole body of a request. The default is that of a request without one.
#[derive(Clone, Default)]
pub(crate) struct BufferedBody {
    spool: Option<Arc<BodySpool>>,
    /// The content codings that the body actually has, whatever its headers declare.
    codings: Vec<ContentCoding>,
    /// The JSON-RPC or A2A fields of the body. They are empty unless it is JSON.
    envelope: MessageEnvelope,
}

/// The reason that a buffered body cannot be read again.
#[derive(Debug, thiserror::Error)]
enum BodyReadError {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("its temporary file cannot be read ({0})")]
    Io(#[from] std::io::Error),
}

impl From<BodyReadError> for Refusal {
    fn from(error: BodyReadError) -> Self {
        refuse_unsupported(&format!("a payment in this body, because {error}"))
    }
}

/// Returns the id of a purchase whose content is not known.
pub(crate) fn create_unknown_purchase() -> PurchaseId {
    PurchaseId::Uncertain(random::generate_bytes().into())
}

impl BufferedBody {
    /// Creates the body that `spool` holds and that `inspector` has scanned to its end.
    pub(crate) fn new(spool: Arc<BodySpool>, inspector: &BodyInspector) -> Self {
        let read_view =
            |scanner: &PaymentScanner, codings: &[ContentCoding]| (codings.to_vec(), scanner.envelope().clone());
        let (codings, envelope) = inspector
            .find_view(PaymentScanner::has_payment, read_view)
            .or_else(|| inspector.find_view(PaymentScanner::has_document, read_view))
            .unwrap_or_else(|| (inspector.get_likely_codings(), MessageEnvelope::default()));
        Self { spool: Some(spool), codings, envelope }
    }

    /// Returns the JSON-RPC or A2A message in the body.
    pub(crate) fn envelope(&self) -> &MessageEnvelope {
        &self.envelope
    }

    /// Returns a copy to send, and sets its length in `headers`.
    pub(crate) fn to_body(&self, headers: &mut HeaderMap) -> Option<BoxBody> {
        let spool = self.spool.as_ref()?;
        headers.insert(CONTENT_LENGTH, spool.length().into());
        Some(BoxBody::new(spool.to_body()))
    }

    /// Returns the content, if it decodes as `headers` declare and fits `max_bytes`.
    pub(crate) fn decode(&self, headers: &HeaderMap, max_bytes: usize) -> Option<Vec<u8>> {
        encoding::decode_chunks(headers, self.to_chunks(), max_bytes)
    }

    /// Identifies the purchase of a request with `headers` and this body, which contains no payment.
    pub(crate) async fn identify_purchase(&self, headers: &HeaderMap) -> PurchaseId {
        let hasher = PurchaseHasher::new(headers, self.envelope.list_volatile_spans().collect());
        let digest = match self.feed_decoded(&self.codings, hasher, |hasher| hasher.compute_digest()).await {
            Ok(digest) if self.codings.is_empty() || digest != PurchaseId::from_content(b"").get_digest() => Ok(digest),
            // A body that does not decode is identified by its raw bytes.
            Ok(_) | Err(BodyReadError::Decode(DecodeError::Malformed | DecodeError::ExcessiveExpansion)) => {
                self.feed_decoded(&[], PurchaseHasher::new(headers, Vec::new()), |hasher| hasher.compute_digest()).await
            }
            Err(error) => Err(error),
        };
        digest.map_or_else(|_| create_unknown_purchase(), PurchaseId::Certain)
    }

    /// Parses the payment that `inspector` found in this body.
    pub(crate) async fn extract_payment(&self, inspector: BodyInspector) -> Result<EmbeddedPayment, Refusal> {
        inspector.check_decoding()?;
        if inspector.count_views_with_payment() > 1 {
            return Err(refuse_ambiguous("the body holds a payment under more than one content encoding"));
        }
        let extractor = inspector
            .find_view(PaymentScanner::has_payment, |scanner, _| PaymentExtractor::new(scanner))
            .ok_or_else(|| refuse_malformed("its body stops decoding after the payment"))??;
        self.feed_decoded(&self.codings, extractor, |extractor| extractor.to_payment()).await?
    }

    /// Returns the decoded body with `credential` in place of `payment`. It overflows to a file in `directory`.
    pub(crate) async fn replace_payment(
        &self,
        payment: &EmbeddedPayment,
        credential: &PaymentCredential,
        directory: &Arc<Path>,
    ) -> Result<Self, Refusal> {
        let replacer = SpanReplacer {
            splitter: SpanSplitter::new([payment.span.clone()]),
            replacement: credential.to_replacement_for(&payment.credential),
            output: BodySpool::new(directory),
        };
        let take_output =
            |replacer: &mut SpanReplacer| std::mem::replace(&mut replacer.output, BodySpool::new(directory));
        let spool = self.feed_decoded(&self.codings, replacer, take_output).await?;
        if spool.is_full() {
            return Err(refuse_unsupported("a retry whose decoded body is too large to buffer"));
        }
        Ok(Self { spool: Some(Arc::new(spool)), ..Self::default() })
    }

    /// Returns the length of the body as it was received.
    pub(crate) fn length(&self) -> usize {
        self.spool.as_ref().map_or(0, |spool| spool.length())
    }

    /// Returns the chunks of the body as it was received.
    pub(crate) fn to_chunks(&self) -> SpoolBody {
        self.spool.as_ref().map(BodySpool::to_body).unwrap_or_default()
    }

    /// Feeds `reader` the body with `codings` removed, and returns what `take_result` takes from it.
    async fn feed_decoded<R: ChunkReader, T>(
        &self,
        codings: &[ContentCoding],
        reader: R,
        take_result: impl FnOnce(&mut R) -> T,
    ) -> Result<T, BodyReadError> {
        let mut decoder = ContentDecoder::new(codings, WideTextFilter::new(reader));
        for chunk in self.to_chunks() {
            decoder.feed(&chunk?);
            if let Some(error) = decoder.get_error() {
                return Err(error.into());
            }
            tokio::task::coop::consume_budget().await;
        }
        let mut filter = lock(decoder.reader());
        filter.finish();
        Ok(take_result(&mut filter.reader))
    }
}

/// Copies a body to a spool, with one span replaced.
struct SpanReplacer {
    splitter: SpanSplitter,
    replacement: Bytes,
    output: BodySpool,
}

impl ChunkReader for SpanReplacer {
    fn feed(&mut self, chunk: &[u8]) {
        self.splitter.split(chunk, |segment| match segment {
            _ if self.output.is_full() => {}
            SpanSegment::Outside(bytes) => self.output.extend(bytes),
            SpanSegment::SpanStart => self.output.extend(&self.replacement),
            SpanSegment::Inside(_) => {}
        });
    }
}
