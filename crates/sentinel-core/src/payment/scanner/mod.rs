//! Detects payments in a streamed JSON request body by their content, in constant memory.
//!
//! The `finder` module recognizes a payment at any depth, and `envelope` parses the JSON-RPC or A2A message around it.

mod context;
mod envelope;
mod finder;
mod keys;
#[cfg(test)]
mod tests;

use self::{envelope::EnvelopeReader, finder::PaymentFinder, keys::JsonKeyClass};
pub use self::{
    envelope::MessageEnvelope,
    finder::{PaymentFinding, PaymentKind},
};
use crate::stream::{
    ChunkReader,
    json::{JsonLexer, JsonToken, JsonTokenKind, LexerAction},
};

/// The longest string that is examined: a payment of the maximum size, in base64.
const MAX_STRING_BYTES: usize = 96 << 10;
/// The maximum number of bytes that are buffered after the start of a possible payment. Every payment is shorter.
const MAX_UNDECIDED_BYTES: u64 = 256 << 10;

/// Scans one request body or one WebSocket message.
pub struct PaymentScanner {
    lexer: JsonLexer,
    finder: PaymentFinder,
    envelope_reader: EnvelopeReader,
}

impl PaymentScanner {
    /// Creates a scanner. If `meter_rpc` is false, a JSON-RPC request that sends a transaction does not count as a
    /// payment.
    pub fn new(meter_rpc: bool) -> Self {
        Self {
            lexer: JsonLexer::new(MAX_STRING_BYTES).retain_strings(finder::may_be_encoded_payment),
            finder: PaymentFinder::new(meter_rpc, true),
            envelope_reader: EnvelopeReader::default(),
        }
    }

    /// Returns the scanner of a complete `body`.
    pub fn scan_body(body: &[u8], meter_rpc: bool) -> Self {
        let mut scanner = Self::new(meter_rpc);
        scanner.feed(body);
        scanner.finish();
        scanner
    }

    /// Scans the `json` that was decoded from a string. Strings inside it are not decoded again.
    fn scan_decoded_string(json: &[u8]) -> Self {
        let mut scanner = Self { finder: PaymentFinder::new(false, false), ..Self::new(false) };
        scanner.feed(json);
        scanner
    }

    /// Returns whether an object has `_meta` twice. Servers differ in which one they use.
    pub(crate) fn has_repeated_meta(&self) -> bool {
        self.finder.has_repeated_meta()
    }

    /// Marks the end of the body.
    pub fn finish(&mut self) {
        self.lexer.finish(&mut |token| visit_token(&mut self.finder, &mut self.envelope_reader, &token));
    }

    /// Returns whether a payment has been recognized. The chunk that makes this true must not be sent without a decision.
    pub fn has_payment(&self) -> bool {
        self.finder.has_payment() || self.envelope().is_checkout()
    }

    /// Returns the payments that have been read completely. Their number is bounded, however many the body has.
    pub fn findings(&self) -> &[PaymentFinding] {
        self.finder.findings()
    }

    /// Returns the offset of the first byte that may be part of a payment which is not yet recognizable, for example a
    /// signature that precedes its `x402Version`. No byte from there on may be sent yet.
    pub fn get_undecided_offset(&self) -> Option<u64> {
        let partial_string = self.lexer.get_partial_string();
        let encoded = partial_string.filter(|(_, prefix)| finder::may_be_encoded_payment(prefix));
        let offsets = self.finder.list_undecided_offsets().chain(encoded.map(|(start, _)| start));
        offsets.filter(|start| self.lexer.offset() - start <= MAX_UNDECIDED_BYTES).min()
    }

    /// Returns the number of bytes that have been read.
    pub fn offset(&self) -> u64 {
        self.lexer.offset()
    }

    /// Returns the envelope of the message that contains the payment, or else of the first message.
    pub fn envelope(&self) -> &MessageEnvelope {
        self.envelope_reader.envelope()
    }

    /// Returns whether the body holds a complete JSON document, and nothing that is not JSON.
    pub fn has_document(&self) -> bool {
        self.envelope_reader.has_ended() && !self.is_done()
    }

    /// Returns whether the body so far is an unfinished JSON-RPC or A2A message, in which a payment is expected.
    pub fn is_open_envelope(&self) -> bool {
        self.is_open_document() && !self.envelope_reader.has_foreign_key()
    }

    /// Returns whether the body so far is an unfinished JSON document that is not a prompt for a model.
    pub fn is_open_document(&self) -> bool {
        !self.is_done() && !self.envelope_reader.has_ended() && !self.envelope_reader.is_prompt()
    }
}

impl ChunkReader for PaymentScanner {
    fn feed(&mut self, chunk: &[u8]) {
        self.lexer.feed(chunk, &mut |token| visit_token(&mut self.finder, &mut self.envelope_reader, &token));
    }

    fn is_done(&self) -> bool {
        self.lexer.is_not_json()
    }
}

/// Classifies `token` if it is a key, and passes it to `finder` and then to `envelope_reader`.
fn visit_token(finder: &mut PaymentFinder, envelope_reader: &mut EnvelopeReader, token: &JsonToken) -> LexerAction {
    let key = match token.kind {
        JsonTokenKind::Key(_) if finder.is_in_tool_data() => JsonKeyClass::Other,
        JsonTokenKind::Key(name) => JsonKeyClass::classify(name),
        _ => JsonKeyClass::None,
    };
    finder.visit_token(token, key);
    envelope_reader.visit_token(token, key, finder)
}
