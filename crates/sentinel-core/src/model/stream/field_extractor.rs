//! Extracts selected members from the JSON tokens of a model request or response.

use serde_json::Value;

use crate::stream::json::{JsonToken, JsonTokenKind, LexerAction};

/// The size limit of an extracted value, which is enough for a `usage` with a few hundred iterations.
pub(crate) const MAX_VALUE_BYTES: usize = 64 << 10;

/// An event that a [`JsonFieldExtractor`] reports.
pub(crate) enum JsonFieldEvent<'a> {
    /// A key of the top-level object, lowercased because some servers match keys case-insensitively.
    Key(&'a [u8]),
    /// A selected member. `value` is `None` if it exceeds [`MAX_VALUE_BYTES`] or is not valid JSON.
    Member { wrapper: Option<&'static str>, key: &'static str, value: Option<Value> },
    /// The key and the encoded length in bytes of a string at any depth.
    StringLength(&'a [u8], u64),
    /// The end of a top-level value.
    End,
    /// The input is not JSON.
    NotJson,
}

/// Selects the members named in `keys` from the top-level object, and from the objects under `wrapper_keys`.
pub(crate) struct JsonFieldExtractor {
    keys: &'static [&'static str],
    /// The top-level keys whose nested members are also examined.
    wrapper_keys: &'static [&'static str],
    current_wrapper: Option<&'static str>,
    /// The key of the value that is being read, or empty.
    current_key: Vec<u8>,
    /// The key of the member that the lexer is capturing.
    captured_key: Option<&'static str>,
}

impl JsonFieldExtractor {
    pub(crate) fn new(keys: &'static [&'static str], wrapper_keys: &'static [&'static str]) -> Self {
        Self { keys, wrapper_keys, current_wrapper: None, current_key: Vec::new(), captured_key: None }
    }

    /// Calls `report` with the event for `token`, if any, and returns the lexer's next action.
    pub(crate) fn visit_token(&mut self, token: JsonToken, report: &mut impl FnMut(JsonFieldEvent)) -> LexerAction {
        match token.kind {
            JsonTokenKind::Key(key) => return self.visit_key(key, token.depth, report),
            JsonTokenKind::ObjectStart | JsonTokenKind::ArrayStart if token.depth == 0 => self.captured_key = None,
            JsonTokenKind::ObjectStart | JsonTokenKind::ArrayStart if token.depth == 1 => {
                self.current_wrapper = find_key(self.wrapper_keys, &self.current_key);
            }
            JsonTokenKind::String(string) if !self.current_key.is_empty() => {
                report(JsonFieldEvent::StringLength(&self.current_key, string.length))
            }
            JsonTokenKind::Captured(json) => {
                if let Some(key) = self.captured_key.take() {
                    let wrapper = if token.depth == 2 { self.current_wrapper } else { None };
                    let value = json.and_then(|json| serde_json::from_slice(json).ok());
                    report(JsonFieldEvent::Member { wrapper, key, value });
                }
            }
            JsonTokenKind::End if token.depth == 0 => report(JsonFieldEvent::End),
            JsonTokenKind::NotJson => report(JsonFieldEvent::NotJson),
            _ => {}
        }
        self.current_key.clear();
        LexerAction::Continue
    }

    fn visit_key(&mut self, key: &[u8], depth: usize, report: &mut impl FnMut(JsonFieldEvent)) -> LexerAction {
        key.clone_into(&mut self.current_key);
        let is_selectable = depth == 1 || (depth == 2 && self.current_wrapper.is_some());
        if self.captured_key.is_some() || !is_selectable {
            return LexerAction::Continue;
        }
        self.current_key.make_ascii_lowercase();
        if depth == 1 {
            report(JsonFieldEvent::Key(&self.current_key));
        }
        self.captured_key = find_key(self.keys, &self.current_key);
        if self.captured_key.is_some() { LexerAction::Capture } else { LexerAction::Continue }
    }
}

/// Returns the element of `candidates` that equals `key`.
pub(crate) fn find_key(candidates: &[&'static str], key: &[u8]) -> Option<&'static str> {
    candidates.iter().copied().find(|candidate| candidate.as_bytes() == key)
}
