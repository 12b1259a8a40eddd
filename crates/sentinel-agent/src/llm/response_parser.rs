//! Parses Anthropic and OpenAI responses, streamed or not. A response is complete only if the provider marks its end.

use http::HeaderMap;
use sentinel_core::{
    model::UsageAccumulator,
    stream::sse::{MessagePart, SseParser},
};
use sentinel_net::transport::is_event_stream;
use sentinel_util::text::quote_untrusted;
use serde_json::Value;

/// The size limit of the response text, and of each event.
const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// An incremental parser for one response body.
#[derive(Default)]
pub(crate) struct LlmResponseParser {
    /// The parser of an event stream, or `None` if the response is a single JSON document.
    sse_parser: Option<SseParser>,
    /// The data of the current event, or the whole document.
    event_buffer: Vec<u8>,
    pub text: String,
    pub reported_usage: UsageAccumulator,
    /// The size of the reasoning text, which is billed but not displayed.
    pub reasoning_bytes: usize,
    /// The provider's code for why the model stopped.
    stop_reason: Option<String>,
    /// Whether the provider has marked the end of the response.
    has_ended: bool,
    error: Option<String>,
}

impl LlmResponseParser {
    pub(crate) fn new(headers: &HeaderMap) -> Self {
        Self { sse_parser: is_event_stream(headers).then(SseParser::default), ..Self::default() }
    }

    /// Parses the next `bytes` of the body. `None` marks the end of the body.
    pub(crate) fn feed(&mut self, bytes: Option<&[u8]>) {
        let mut sse_parser = self.sse_parser.take();
        let mut buffer = std::mem::take(&mut self.event_buffer);
        match (&mut sse_parser, bytes) {
            (Some(sse_parser), Some(bytes)) => sse_parser.feed(bytes, &mut |part| match part {
                MessagePart::Data(data) => buffer.extend_from_slice(data),
                MessagePart::End => self.process_event(&std::mem::take(&mut buffer)),
            }),
            (None, Some(bytes)) => buffer.extend_from_slice(bytes),
            // The last event may lack its terminating blank line.
            (_, None) => {
                self.process_event(&std::mem::take(&mut buffer));
                self.has_ended |= self.stop_reason.is_some();
            }
        }

        if buffer.len().max(self.text.len()) > MAX_RESPONSE_BYTES {
            self.error.get_or_insert(format!("sent a reply of over {} MiB", MAX_RESPONSE_BYTES >> 20));
        }
        self.sse_parser = sse_parser;
        self.event_buffer = buffer;
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.has_ended || self.error.is_some()
    }

    /// Returns the truncation reason, or `None` for a complete response. An error is phrased to follow the provider's
    /// name.
    pub(crate) fn check_completion(&self) -> Result<Option<String>, String> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        Ok(Some(match self.stop_reason.as_deref() {
            None if !self.has_ended => return Err("sent an incomplete reply".into()),
            None | Some("end_turn" | "stop" | "stop_sequence" | "eos") if self.text.trim().is_empty() => {
                return Err("sent an empty reply".into());
            }
            None | Some("end_turn" | "stop" | "stop_sequence" | "eos") => return Ok(None),
            Some("max_tokens" | "length") => "it reached the output token limit".into(),
            Some("model_context_window_exceeded") => "it filled the model's context".into(),
            Some("refusal" | "content_filter") => "the provider refused to continue".into(),
            Some(code) => format!("the provider ended it with {}", quote_untrusted(code)),
        }))
    }

    fn process_event(&mut self, data: &[u8]) {
        let event: Value = match data.trim_ascii() {
            data if data.is_empty() || self.is_finished() => return,
            b"[DONE]" => {
                self.has_ended = true;
                return;
            }
            data => match serde_json::from_slice(data) {
                Ok(event) => event,
                // Skipping the event could leave a gap in a file that the model is writing.
                Err(_) => {
                    self.error = Some("sent something that is not a model's reply".into());
                    return;
                }
            },
        };

        self.reported_usage.record_event(&event);
        if !event["error"].is_null() {
            self.error =
                Some(format!("reported an error: {}", extract_error_message(&event).unwrap_or("none is named")));
        }

        // An event is in either OpenAI's format (`choices`) or Anthropic's (`content`, `content_block` and `delta`).
        // Indexing an absent field yields null, so both are read unconditionally.
        let choice = &event["choices"][0];
        let message = if choice["delta"].is_null() { &choice["message"] } else { &choice["delta"] };
        let blocks =
            event["content"].as_array().into_iter().flatten().chain([&event["content_block"], &event["delta"]]);
        let texts = blocks.map(|block| &block["text"]).chain([&message["content"], &message["refusal"]]);
        self.text.extend(texts.filter_map(Value::as_str));
        let reasoning = [&event["delta"]["thinking"], &message["reasoning_content"]];
        self.reasoning_bytes += reasoning.into_iter().filter_map(Value::as_str).map(str::len).sum::<usize>();
        let reasons = [&event["delta"]["stop_reason"], &event["stop_reason"], &choice["finish_reason"]];
        if let Some(reason) = reasons.into_iter().filter_map(Value::as_str).find(|reason| !reason.is_empty()) {
            self.stop_reason = Some(reason.into());
        }
        self.has_ended |= event["type"] == "message_stop";
    }
}

/// Returns the message in `error`, in any of the formats that providers, local servers and sentinel's proxy use.
pub(crate) fn extract_error_message(error: &Value) -> Option<&str> {
    [&error["error"]["message"], &error["message"], &error["error"], &error["detail"]]
        .into_iter()
        .find_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    const ANTHROPIC_EVENTS: &[&str] = &[
        r#"{"type":"message_start","message":{"content":[],"stop_reason":null,"usage":{"input_tokens":7}}}"#,
        r#"{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"hm"}}"#,
        r#"{"type":"ping"}"#,
        r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"né"}}"#,
        r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"\n✓"}}"#,
        r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":3}}"#,
        r#"{"type":"message_stop"}"#,
    ];
    const OPENAI_EVENTS: &[&str] = &[
        r#"{"choices":[{"delta":{"content":null,"reasoning_content":"hm"},"finish_reason":null}]}"#,
        r#"{"choices":[{"delta":{"content":"né"}}],"usage":null}"#,
        r#"{"choices":[{"delta":{"content":"\n✓"},"finish_reason":"stop"}]}"#,
        r#"{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}"#,
        "[DONE]",
    ];

    fn encode_sse_events(events: &[&str], line_ending: &str) -> Vec<u8> {
        events
            .iter()
            .flat_map(|data| format!(": hello{line_ending}data: {data}{line_ending}{line_ending}").into_bytes())
            .collect()
    }

    fn parse_in_chunks(content_type: &str, body: &[u8], chunk_size: usize) -> LlmResponseParser {
        let mut parser = LlmResponseParser::new(&HeaderMap::from_iter([(
            http::header::CONTENT_TYPE,
            content_type.parse().unwrap(),
        )]));
        for chunk in body.chunks(chunk_size) {
            parser.feed(Some(chunk));
        }
        parser.feed(None);
        parser
    }

    proptest! {
        #![proptest_config(build_proptest_config(64))]

        #[test]
        fn parses_stream_for_any_chunk_size(chunk_size in 1..90usize, line_ending in "\r?\n", is_anthropic: bool) {
            let events = if is_anthropic { ANTHROPIC_EVENTS } else { OPENAI_EVENTS };
            let parser = parse_in_chunks("text/event-stream", &encode_sse_events(events, &line_ending), chunk_size);
            prop_assert_eq!((&*parser.text, parser.check_completion()), ("né\n✓", Ok(None)));
            prop_assert_eq!((parser.reported_usage.usage().unwrap().total_tokens(), parser.reasoning_bytes), (10, 2));
        }
    }

    #[test]
    fn rejects_stream_prefix_with_missing_text() {
        for body in [encode_sse_events(ANTHROPIC_EVENTS, "\n"), encode_sse_events(OPENAI_EVENTS, "\n")] {
            for length in 0..body.len() {
                let parser = parse_in_chunks("text/event-stream", &body[..length], 64);
                assert!(parser.check_completion().is_err() || parser.text == "né\n✓", "{length}");
            }
        }
    }

    #[test]
    fn rejects_malformed_event_and_error_event() {
        for (event, cause) in [("{\"choices\":[{", "not a model's"), (r#"{"error":{"message":"Busy"}}"#, "Busy")] {
            let parser = parse_in_chunks(
                "text/event-stream",
                &encode_sse_events(&[OPENAI_EVENTS[1], event, OPENAI_EVENTS[2], OPENAI_EVENTS[4]], "\n"),
                9,
            );
            assert!(parser.check_completion().unwrap_err().contains(cause));
        }
    }

    #[test]
    fn parses_non_streaming_response() {
        let anthropic = r#"{"type":"message","content":[{"type":"text","text":"hi"}],"stop_reason":"end_turn"}"#;
        for body in [anthropic, r#"{"choices":[{"message":{"content":"hi"},"finish_reason":"stop"}]}"#] {
            let parser = parse_in_chunks("application/json", body.as_bytes(), 5);
            assert_eq!((&*parser.text, parser.check_completion()), ("hi", Ok(None)));
        }
    }
}
