//! Tokenizes a response body that is either JSON or server-sent events with JSON data.

use super::{
    LEADING_BYTES,
    json::{JsonLexer, JsonToken, LexerAction},
    sse::{MessagePart, SseParser},
};

/// A [`JsonLexer`] that also accepts event stream framing. The first significant byte selects the framing, because
/// servers often send an inaccurate `Content-Type`.
pub(crate) struct MessageLexer {
    framing: MessageFraming,
    lexer: JsonLexer,
}

enum MessageFraming {
    Undetected,
    Json,
    EventStream(SseParser),
}

impl MessageLexer {
    /// Creates a lexer that captures values of up to `max_value_bytes`.
    pub(crate) fn new(max_value_bytes: usize) -> Self {
        Self { framing: MessageFraming::Undetected, lexer: JsonLexer::new(max_value_bytes) }
    }

    /// Returns whether the body has begun and is not plain JSON.
    pub(crate) fn is_event_stream(&self) -> bool {
        matches!(self.framing, MessageFraming::EventStream(_))
    }

    /// Passes `visit` each token that `chunk` completes. A malformed event does not affect the next one.
    pub(crate) fn feed(&mut self, mut chunk: &[u8], visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        if matches!(self.framing, MessageFraming::Undetected) {
            let Some(start) = chunk.iter().position(|byte| !LEADING_BYTES.contains(byte)) else { return };
            chunk = &chunk[start..];
            self.framing = match chunk[0] {
                b'{' | b'[' => MessageFraming::Json,
                _ => MessageFraming::EventStream(SseParser::default()),
            };
        }
        match &mut self.framing {
            MessageFraming::EventStream(parser) => parser.feed(chunk, &mut |part| match part {
                MessagePart::Data(data) => self.lexer.feed(data, visit),
                MessagePart::End => self.lexer.reset(),
            }),
            _ => self.lexer.feed(chunk, visit),
        }
    }
}
