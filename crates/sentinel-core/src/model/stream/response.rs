//! Extracts the usage from a model response, which is either one JSON value or server-sent events.

use super::field_extractor::{JsonFieldEvent, JsonFieldExtractor, MAX_VALUE_BYTES, find_key};
use crate::{
    model::{TokenEstimate, UsageAccumulator, metering::WRAPPER_KEYS},
    stream::{ChunkReader, messages::MessageLexer},
};

/// The members that a [`UsageAccumulator`] records, and the event type.
const EXTRACTED_KEYS: [&str; 5] = ["model", "usage", "tool_usage", "service_tier", "type"];
const TERMINAL_EVENT_TYPES: [&str; 4] =
    ["message_stop", "response.completed", "response.incomplete", "response.failed"];
/// The keys of strings that contain generated text.
const OUTPUT_TEXT_KEYS: [&str; 8] =
    ["content", "text", "thinking", "partial_json", "arguments", "reasoning", "reasoning_content", "refusal"];

/// An incremental parser for the body of a model response.
pub struct ModelResponseParser {
    lexer: MessageLexer,
    extractor: JsonFieldExtractor,
    state: UsageState,
}

#[derive(Default)]
struct UsageState {
    usage_accumulator: UsageAccumulator,
    output_text_tokens: u64,
    /// Counted separately, because the Responses API streams text as `delta` strings and then repeats it in full
    /// several times.
    delta_tokens: u64,
    /// Whether the current top-level JSON value contains an object key.
    has_key: bool,
    /// Whether the most recent top-level JSON value has been read to its end.
    has_value_ended: bool,
    /// Whether the current event has a type that ends the stream.
    is_terminal_event: bool,
    is_complete: bool,
}

impl Default for ModelResponseParser {
    fn default() -> Self {
        Self {
            lexer: MessageLexer::new(MAX_VALUE_BYTES),
            extractor: JsonFieldExtractor::new(&EXTRACTED_KEYS, &WRAPPER_KEYS),
            state: UsageState::default(),
        }
    }
}

impl ModelResponseParser {
    /// Returns the usage reported so far.
    pub fn usage_accumulator(&self) -> &UsageAccumulator {
        &self.state.usage_accumulator
    }

    /// Returns the number of output tokens so far, estimated from the text length.
    pub fn estimate_tokens(&self) -> u64 {
        if self.state.delta_tokens > 0 { self.state.delta_tokens } else { self.state.output_text_tokens }
    }

    /// Returns whether the response has signalled completion. A client may act on that before the body ends.
    pub fn is_complete(&self) -> bool {
        self.state.is_complete
            || (!self.lexer.is_event_stream() && self.state.has_value_ended && self.state.usage_accumulator.is_final())
    }
}

impl ChunkReader for ModelResponseParser {
    fn feed(&mut self, bytes: &[u8]) {
        self.lexer
            .feed(bytes, &mut |token| self.extractor.visit_token(token, &mut |event| self.state.handle_event(event)));
    }
}

impl UsageState {
    fn handle_event(&mut self, event: JsonFieldEvent) {
        match event {
            JsonFieldEvent::Key(_) => {
                self.has_key = true;
                self.has_value_ended = false;
            }
            JsonFieldEvent::Member { wrapper: None, key: "type", value: Some(event_type) } => {
                self.is_terminal_event = TERMINAL_EVENT_TYPES.iter().any(|terminal_type| event_type == *terminal_type);
            }
            JsonFieldEvent::Member { wrapper, key, value: Some(value) } => {
                self.usage_accumulator.record_member(wrapper, key, &value)
            }
            JsonFieldEvent::StringLength(b"delta", bytes) => self.delta_tokens += TokenEstimate::estimate_tokens(bytes),
            JsonFieldEvent::StringLength(key, bytes) if find_key(&OUTPUT_TEXT_KEYS, key).is_some() => {
                self.output_text_tokens += TokenEstimate::estimate_tokens(bytes);
            }
            JsonFieldEvent::End => {
                // `[DONE]` is the one event that has no key.
                let is_done = !std::mem::take(&mut self.has_key) && self.usage_accumulator.is_final();
                self.is_complete |= is_done || self.is_terminal_event;
                self.has_value_ended = true;
            }
            _ => {}
        }
    }
}
