//! The streaming JSON lexer.
//!
//! It follows the structure of a document, so text inside a string is never mistaken for a key. It does not validate,
//! because servers accept more than RFC 8259 does. It keeps no stack, so any depth is read in constant memory, and it
//! also accepts a sequence of concatenated documents.

mod strings;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, ops::Range};

use self::strings::{ends_in_escape, find_closing_quote, unescape_string};
use super::{LEADING_BYTES, append_bounded};

/// The number of bytes of a string that are retained by default. It fits a 42-byte key in which every character is
/// written as `\uXXXX`.
const STRING_PREFIX_BYTES: usize = 256;
/// Separates the documents of a JSON text sequence (RFC 7464).
const RECORD_SEPARATOR: u8 = 0x1e;

/// One lexical element of a document.
#[derive(Debug, PartialEq)]
pub struct JsonToken<'a> {
    pub(crate) kind: JsonTokenKind<'a>,
    /// The number of containers around the token. The brackets of a container are outside it.
    pub(crate) depth: usize,
    /// The byte offsets in the whole input. The span of a key includes its colon, and that of a literal or a captured
    /// value is empty.
    pub(crate) span: Range<u64>,
}

/// The type and content of a [`JsonToken`].
#[derive(Debug, PartialEq)]
pub(crate) enum JsonTokenKind<'a> {
    ObjectStart,
    ArrayStart,
    /// The end of an object or an array.
    End,
    Comma,
    /// An unescaped key. A key that exceeds the retained prefix is truncated or empty.
    Key(&'a [u8]),
    String(JsonString<'a>),
    /// The first byte of a number, `true`, `false` or `null`.
    Literal(u8),
    /// The source of the value that [`LexerAction::Capture`] requested, or `None` if it exceeds the capture limit. It
    /// follows the value's own tokens.
    Captured(Option<&'a [u8]>),
    /// The input is not a JSON object or array. No token follows.
    NotJson,
}

/// A string value, of which only a prefix may have been retained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct JsonString<'a> {
    /// The retained bytes after the opening quote, still escaped.
    pub(crate) prefix: &'a [u8],
    /// The number of bytes between the quotes.
    pub(crate) length: u64,
}

impl<'a> JsonString<'a> {
    /// Returns the unescaped text, or `None` if only a prefix was retained.
    pub(crate) fn to_text(self) -> Option<Cow<'a, [u8]>> {
        (self.prefix.len() as u64 == self.length).then(|| unescape_string(self.prefix))
    }
}

/// A visitor's response to a token.
#[derive(Clone, Copy, PartialEq)]
pub enum LexerAction {
    /// Requests nothing further.
    Continue,
    /// In response to a key, requests the source of its value. It is ignored while another value is being captured.
    Capture,
}

/// Splits JSON into tokens. The tokens do not depend on where the input is split into chunks.
pub struct JsonLexer {
    max_value_bytes: usize,
    /// Selects, by their prefix, the strings of which up to `max_value_bytes` are retained.
    retains_whole_string: fn(&[u8]) -> bool,
    state: JsonLexerState,
    depth: usize,
    /// The offset of the next chunk in the whole input.
    offset: u64,
    /// The retained bytes of the string at `string_span`.
    string: Vec<u8>,
    /// The span of a string that has not been emitted. Only the byte after it shows whether it is a key.
    string_span: Option<Range<u64>>,
    /// The depth of the member whose value is being copied to `captured`.
    capture_depth: Option<usize>,
    captured: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum JsonLexerState {
    /// Between tokens.
    Structure,
    /// Inside a number, `true`, `false` or `null`.
    Literal,
    /// Inside a string.
    String,
    /// Inside a string, after a backslash that ended the previous chunk.
    Escape,
    /// The input is not JSON, and the rest is skipped.
    NotJson,
}

impl JsonLexer {
    /// Creates a lexer that captures values of up to `max_value_bytes`.
    pub fn new(max_value_bytes: usize) -> Self {
        Self {
            max_value_bytes,
            retains_whole_string: |_| false,
            state: JsonLexerState::Structure,
            depth: 0,
            offset: 0,
            string: Vec::new(),
            string_span: None,
            capture_depth: None,
            captured: Vec::new(),
        }
    }

    /// Retains up to `max_value_bytes` of each string whose prefix satisfies `predicate`.
    pub(crate) fn retain_strings(self, predicate: fn(&[u8]) -> bool) -> Self {
        Self { retains_whole_string: predicate, ..self }
    }

    /// Returns the number of bytes that have been read.
    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// Returns whether the input has turned out not to be JSON.
    pub(crate) fn is_not_json(&self) -> bool {
        self.state == JsonLexerState::NotJson
    }

    /// Returns the start offset and the retained prefix of a string that has begun and has not been emitted.
    pub(crate) fn get_partial_string(&self) -> Option<(u64, &[u8])> {
        self.string_span.as_ref().map(|span| (span.start, &self.string[..]))
    }

    /// Discards any unfinished document, so that the next chunk starts a new one.
    pub(crate) fn reset(&mut self) {
        self.state = JsonLexerState::Structure;
        self.depth = 0;
        self.string_span = None;
        self.capture_depth = None;
    }

    /// Passes `visit` each token that `chunk` completes.
    pub fn feed(&mut self, chunk: &[u8], visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        let mut index = 0;
        while index < chunk.len() {
            let was_capturing = self.capture_depth.is_some();
            let rest = &chunk[index..];
            let length = match self.state {
                JsonLexerState::NotJson => rest.len(),
                JsonLexerState::Structure | JsonLexerState::Literal => {
                    let string_length = if rest[0] == b'"' { self.read_complete_string(rest, visit) } else { None };
                    if let Some(length) = string_length {
                        length
                    } else {
                        self.read_structure(rest[0], visit);
                        1
                    }
                }
                JsonLexerState::Escape => {
                    self.retain_string_bytes(&rest[..1]);
                    self.state = JsonLexerState::String;
                    1
                }
                JsonLexerState::String => self.read_string(rest),
            };
            if was_capturing && self.capture_depth.is_some() {
                append_bounded(&mut self.captured, &rest[..length], self.max_value_bytes + 1);
            }
            index += length;
            self.offset += length as u64;
        }
    }

    /// Ends the input. A pending string at the end of a truncated input is emitted as a value.
    pub fn finish(&mut self, visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        if self.state != JsonLexerState::Structure
            && let Some(span) = &mut self.string_span
        {
            span.end = self.offset + 1;
        }
        self.emit_string_value(visit);
    }

    /// Processes one `byte` outside a string.
    fn read_structure(&mut self, byte: u8, visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => self.state = JsonLexerState::Structure,
            b'{' | b'[' => {
                self.emit_string_value(visit);
                let kind = if byte == b'{' { JsonTokenKind::ObjectStart } else { JsonTokenKind::ArrayStart };
                self.emit_token(kind, 1, visit);
                self.depth += 1;
            }
            _ if self.depth == 0 => {
                if byte != RECORD_SEPARATOR && !LEADING_BYTES.contains(&byte) {
                    self.emit_token(JsonTokenKind::NotJson, 0, visit);
                    self.state = JsonLexerState::NotJson;
                }
            }
            b'"' => {
                self.emit_string_value(visit);
                self.string.clear();
                self.string_span = Some(self.offset..self.offset);
                self.state = JsonLexerState::String;
            }
            b':' => self.emit_key(visit),
            b',' | b'}' | b']' => {
                self.emit_string_value(visit);
                self.emit_captured_value(visit);
                if byte == b',' {
                    self.emit_token(JsonTokenKind::Comma, 1, visit);
                } else {
                    self.depth -= 1;
                    self.emit_token(JsonTokenKind::End, 1, visit);
                }
            }
            _ if self.state == JsonLexerState::Literal => {}
            _ => {
                self.emit_string_value(visit);
                self.emit_token(JsonTokenKind::Literal(byte), 0, visit);
                self.state = JsonLexerState::Literal;
            }
        }
    }

    /// Emits the string at the start of `bytes` without copying it, if `bytes` also holds the delimiter that shows
    /// whether it is a key. Returns the number of bytes consumed.
    fn read_complete_string(
        &mut self,
        bytes: &[u8],
        visit: &mut impl FnMut(JsonToken) -> LexerAction,
    ) -> Option<usize> {
        if self.state != JsonLexerState::Structure || self.depth == 0 || self.string_span.is_some() {
            return None;
        }
        let content = &bytes[1..][..find_closing_quote(&bytes[1..])?];
        let prefix = &content[..content.len().min(self.get_retention_limit(content))];
        let quoted_length = content.len() + 2;
        let end = self.offset + quoted_length as u64;
        match bytes.get(quoted_length)? {
            b':' => {
                let action = visit(JsonToken {
                    kind: JsonTokenKind::Key(&unescape_string(prefix)),
                    depth: self.depth,
                    span: self.offset..end + 1,
                });
                self.apply_action(action);
                Some(quoted_length + 1)
            }
            b',' | b'}' | b']' => {
                let string = JsonString { prefix, length: content.len() as u64 };
                visit(JsonToken { kind: JsonTokenKind::String(string), depth: self.depth, span: self.offset..end });
                Some(quoted_length)
            }
            _ => None,
        }
    }

    /// Returns how many bytes are retained of a string that begins with `start`.
    fn get_retention_limit(&self, start: &[u8]) -> usize {
        match start.get(..STRING_PREFIX_BYTES) {
            Some(prefix) if (self.retains_whole_string)(prefix) => self.max_value_bytes.max(STRING_PREFIX_BYTES),
            _ => STRING_PREFIX_BYTES,
        }
    }

    fn apply_action(&mut self, action: LexerAction) {
        if action == LexerAction::Capture && self.capture_depth.is_none() {
            self.capture_depth = Some(self.depth);
            self.captured.clear();
        }
    }

    /// Reads up to the end of the current string, and returns the number of bytes consumed.
    fn read_string(&mut self, bytes: &[u8]) -> usize {
        let Some(quote_index) = find_closing_quote(bytes) else {
            self.retain_string_bytes(bytes);
            self.state = if ends_in_escape(bytes) { JsonLexerState::Escape } else { JsonLexerState::String };
            return bytes.len();
        };
        self.retain_string_bytes(&bytes[..quote_index]);
        self.state = JsonLexerState::Structure;
        if let Some(span) = &mut self.string_span {
            span.end = self.offset + quote_index as u64 + 1;
        }
        quote_index + 1
    }

    /// Appends `bytes` to the current string, up to its retention limit.
    fn retain_string_bytes(&mut self, bytes: &[u8]) {
        let prefix_length = STRING_PREFIX_BYTES.saturating_sub(self.string.len()).min(bytes.len());
        let (prefix, rest) = bytes.split_at(prefix_length);
        self.string.extend_from_slice(prefix);
        let retention_limit = self.get_retention_limit(&self.string);
        append_bounded(&mut self.string, rest, retention_limit);
    }

    fn emit_token(&mut self, kind: JsonTokenKind, length: u64, visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        self.state = JsonLexerState::Structure;
        visit(JsonToken { kind, depth: self.depth, span: self.offset..self.offset + length });
    }

    fn emit_key(&mut self, visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        self.state = JsonLexerState::Structure;
        let Some(Range { start, .. }) = self.string_span.take() else { return };
        let span = start..self.offset + 1;
        let action =
            visit(JsonToken { kind: JsonTokenKind::Key(&unescape_string(&self.string)), depth: self.depth, span });
        self.apply_action(action);
    }

    /// Emits the pending string, if there is one, as a value.
    fn emit_string_value(&mut self, visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        let Some(span) = self.string_span.take() else { return };
        let string = JsonString { prefix: &self.string, length: span.end - span.start - 2 };
        visit(JsonToken { kind: JsonTokenKind::String(string), depth: self.depth, span });
    }

    /// Emits the captured value if it ends at the current depth.
    fn emit_captured_value(&mut self, visit: &mut impl FnMut(JsonToken) -> LexerAction) {
        if self.capture_depth.take_if(|depth| *depth == self.depth).is_some() {
            let value = (self.captured.len() <= self.max_value_bytes).then_some(&self.captured[..]);
            visit(JsonToken {
                kind: JsonTokenKind::Captured(value),
                depth: self.depth,
                span: self.offset..self.offset,
            });
        }
    }
}
