//! Parses server-sent events (HTML Living Standard, 9.2.6). It buffers nothing and reports only `data` fields.

/// The prefix of a `data` field's line.
const DATA_FIELD: &[u8] = b"data:";

/// A part of a stream of messages.
#[derive(Debug, PartialEq)]
pub enum MessagePart<'a> {
    /// The next bytes of the current message.
    Data(&'a [u8]),
    /// The end of a message that had data.
    End,
}

/// Splits an event stream into the data of its events.
#[derive(Default)]
pub struct SseParser {
    state: SseParserState,
    /// Whether the current event has had a `data` field.
    event_has_data: bool,
}

/// The position of the parser within a line.
#[derive(Clone, Copy, Default, PartialEq)]
enum SseParserState {
    #[default]
    LineStart,
    /// After a carriage return, where a line feed belongs to the same line ending.
    AfterCarriageReturn,
    /// In a field name that matches this many bytes of [`DATA_FIELD`].
    FieldName(usize),
    /// After the colon, where one space is not part of the data.
    DataStart,
    /// In the value of a `data` field.
    Data,
    /// In a comment or any other field, which is skipped.
    OtherField,
}

impl SseParser {
    /// Passes `visit` the parts that `chunk` contains. The lines of one event are joined with a line feed.
    pub fn feed(&mut self, mut chunk: &[u8], visit: &mut impl FnMut(MessagePart)) {
        while let Some(&byte) = chunk.first() {
            let (consumed_length, next_state) = match (self.state, byte) {
                (SseParserState::AfterCarriageReturn, b'\n') => (1, SseParserState::LineStart),
                (SseParserState::AfterCarriageReturn, _) => (0, SseParserState::LineStart),
                (state, b'\r' | b'\n') => {
                    if state == SseParserState::LineStart && std::mem::take(&mut self.event_has_data) {
                        visit(MessagePart::End);
                    }
                    (1, if byte == b'\r' { SseParserState::AfterCarriageReturn } else { SseParserState::LineStart })
                }
                // The bytes of a UTF-8 byte order mark are skipped.
                (SseParserState::LineStart, 0xef | 0xbb | 0xbf) => (1, SseParserState::LineStart),
                (SseParserState::LineStart, _) => (0, SseParserState::FieldName(0)),
                (SseParserState::FieldName(matched_length), _) if byte != DATA_FIELD[matched_length] => {
                    (1, SseParserState::OtherField)
                }
                (SseParserState::FieldName(matched_length), _) if matched_length + 1 < DATA_FIELD.len() => {
                    (1, SseParserState::FieldName(matched_length + 1))
                }
                (SseParserState::FieldName(_), _) => {
                    if std::mem::replace(&mut self.event_has_data, true) {
                        visit(MessagePart::Data(b"\n"));
                    }
                    (1, SseParserState::DataStart)
                }
                (SseParserState::DataStart, _) => (usize::from(byte == b' '), SseParserState::Data),
                (state @ (SseParserState::Data | SseParserState::OtherField), _) => {
                    let line_length = memchr::memchr2(b'\r', b'\n', chunk).unwrap_or(chunk.len());
                    if state == SseParserState::Data {
                        visit(MessagePart::Data(&chunk[..line_length]));
                    }
                    (line_length, state)
                }
            };
            self.state = next_state;
            chunk = &chunk[consumed_length..];
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    proptest! {
        #![proptest_config(build_proptest_config(256))]

        #[test]
        fn yields_event_data_for_any_line_ending_and_chunk_size(
            events in prop::collection::vec(prop::collection::vec("( |:|data:|é|x){0,5}", 1..4), 0..5),
            line_ending in "\n|\r\n|\r",
            chunk_bytes in 1..30usize,
        ) {
            let mut stream = format!("\u{feff}: comment{line_ending}{line_ending}");
            for lines in &events {
                stream += &format!("event: data:{line_ending}dat: x{line_ending}");
                stream.extend(lines.iter().map(|line| format!("data: {line}{line_ending}")));
                stream += &line_ending;
            }
            let mut parser = SseParser::default();
            let mut messages = Vec::new();
            let mut message = Vec::new();
            for chunk in stream.as_bytes().chunks(chunk_bytes) {
                parser.feed(chunk, &mut |part| match part {
                    MessagePart::Data(data) => message.extend_from_slice(data),
                    MessagePart::End => messages.push(std::mem::take(&mut message)),
                });
            }
            prop_assert_eq!(messages, events.iter().map(|lines| lines.join("\n").into_bytes()).collect::<Vec<_>>());
        }
    }
}
