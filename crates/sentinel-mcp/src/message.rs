//! A JSON-RPC message, stored as its original text. An edit replaces one value and preserves every other byte.

use std::collections::BTreeMap;

use sentinel_core::{
    payment::json::{JsonFields, StrictJson},
    refusal::Refusal,
};
use serde_json::{Value, json, value::RawValue};

pub(crate) const PARSE_ERROR: i64 = -32700;
pub(crate) const INVALID_REQUEST: i64 = -32600;
pub(crate) const METHOD_NOT_FOUND: i64 = -32601;
pub(crate) const INVALID_PARAMS: i64 = -32602;
pub(crate) const INTERNAL_ERROR: i64 = -32603;
/// The code of a refusal, which is the same as on a proxied WebSocket.
pub(crate) const REQUEST_REFUSED: i64 = -32003;

/// A message that different JSON parsers could interpret differently.
#[derive(Debug, thiserror::Error)]
#[error("The message is ambiguous: {0}")]
pub(crate) struct AmbiguousMessageError(String);

pub(crate) type JsonRpcMembers<'a> = BTreeMap<String, &'a RawValue>;

/// A request, notification or response.
#[derive(Clone)]
pub(crate) struct JsonRpcMessage {
    pub text: String,
    /// The request ID, or `Null` for a notification.
    pub id: Value,
    /// The method name, or `None` for a response.
    pub method: Option<String>,
}

impl JsonRpcMessage {
    /// Parses `text`, or returns `None` if it is not a request, a notification or a response.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let members: JsonRpcMembers = serde_json::from_str(text).ok()?;
        let get_member = |key| members.get(key).map_or(Some(Value::Null), |raw| serde_json::from_str(raw.get()).ok());
        let is_response = members.contains_key("result") || members.contains_key("error");
        let method = match get_member("method")? {
            Value::String(method) if !is_response => Some(method),
            Value::Null if is_response => None,
            _ => return None,
        };
        let id = get_member("id").filter(|id| id.is_null() || id.is_string() || id.is_number())?;
        // In valid JSON a carriage return can only be whitespace, but Python's line readers end a line at it.
        Some(Self { text: text.trim().replace('\r', " "), id, method })
    }

    /// Returns the messages in `line`, or `None` if it is not a batch.
    pub(crate) fn split_batch(line: &str) -> Option<Vec<&str>> {
        serde_json::from_str::<Vec<&RawValue>>(line).ok().map(|items| items.into_iter().map(RawValue::get).collect())
    }

    pub(crate) fn request(id: Value, method: &str, params: Value) -> Self {
        let mut message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
        if !id.is_null() {
            message["id"] = id.clone();
        }
        Self { text: message.to_string(), id, method: Some(method.into()) }
    }

    pub(crate) fn notification(method: &str, params: Value) -> Self {
        Self::request(Value::Null, method, params)
    }

    /// Builds a response to the request `id`. `result` must display as JSON.
    pub(crate) fn result(id: &Value, result: impl std::fmt::Display) -> Self {
        Self { text: format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#), id: id.clone(), method: None }
    }

    pub(crate) fn error(id: &Value, code: i64, message: &str, data: Option<Value>) -> Self {
        let mut error = json!({ "code": code, "message": message });
        if let Some(data) = data {
            error["data"] = data;
        }
        Self { text: json!({ "jsonrpc": "2.0", "id": id, "error": error }).to_string(), id: id.clone(), method: None }
    }

    pub(crate) fn method(&self) -> &str {
        self.method.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_error(&self) -> bool {
        self.get_raw(&["result"]).is_none()
    }

    /// Returns the JSON text of the value at `path`.
    pub(crate) fn get_raw(&self, path: &[&str]) -> Option<&str> {
        get_raw_value(&self.text, path)
    }

    pub(crate) fn get_value(&self, path: &[&str]) -> Value {
        self.get_raw(path).and_then(|raw| serde_json::from_str(raw).ok()).unwrap_or_default()
    }

    pub(crate) fn get_string(&self, path: &[&str]) -> Option<String> {
        serde_json::from_str(self.get_raw(path)?).ok()
    }

    /// Replaces the value at `path` with `new_value`. Does nothing if there is no such value.
    pub(crate) fn with_value(mut self, path: &[&str], new_value: impl Into<Value>) -> Self {
        let new_value = new_value.into();
        self.text = replace_raw_value(&self.text, path, &new_value);
        if path == ["id"] {
            self.id = new_value;
        }
        self
    }

    /// Rejects a message that a server could parse differently from the guards: one with a duplicate key, or with a key
    /// that differs from a significant one only in case.
    pub(crate) fn ensure_unambiguous(&self) -> Result<(), AmbiguousMessageError> {
        let check = || -> Result<(), Refusal> {
            let json = StrictJson::parse(self.text.as_bytes())?;
            let message = JsonFields::from_json(&json, "message")?;
            for key in ["id", "method"] {
                // A lookup fails if another key differs from `key` only in case.
                message.get(key)?;
            }
            let Some(params @ StrictJson::Object(_)) = message.get("params")? else { return Ok(()) };
            let params = JsonFields::from_json(params, "params")?;
            for key in ["name", "arguments", "uri", "_meta"] {
                params.get(key)?;
            }
            Ok(())
        };

        // The strict parser's message starts with a phrase about payments, so keep only the cause.
        check().map_err(|refusal| {
            AmbiguousMessageError(refusal.message.split_once(": ").map_or("", |(_, cause)| cause).to_owned())
        })
    }
}

/// Returns the slice of `json` that holds the value at `path`.
pub(crate) fn get_raw_value<'a>(json: &'a str, path: &[&str]) -> Option<&'a str> {
    path.iter().try_fold(json, |json, key| Some(serde_json::from_str::<JsonRpcMembers>(json).ok()?.get(*key)?.get()))
}

/// Returns `json` with the value at `path` replaced by `new_value`, or unchanged if there is no such value.
pub(crate) fn replace_raw_value(json: &str, path: &[&str], new_value: &Value) -> String {
    let Some(old_value) = get_raw_value(json, path) else { return json.to_owned() };
    // A raw value borrows from `json`, so its address gives its offset.
    let start = old_value.as_ptr().addr() - json.as_ptr().addr();
    format!("{}{new_value}{}", &json[..start], &json[start + old_value.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOOL_CALL_JSON: &str =
        r#"{ "x":1e400, "id":7,"method":"tools/call","params":{"arguments":{"name":1.10},"name": "a"}}"#;

    #[test]
    fn edit_preserves_other_bytes() {
        let edited = JsonRpcMessage::parse(TOOL_CALL_JSON)
            .unwrap()
            .with_value(&["params", "name"], "b")
            .with_value(&["absent"], 1);
        assert_eq!(edited.text, TOOL_CALL_JSON.replace("\"a\"", "\"b\""));
    }

    #[test]
    fn rejects_ambiguous_messages() {
        for (text, is_accepted) in [
            (r#"{"id":1,"method":"m","params":{"name":"a","arguments":{"Name":1,"name":2}}}"#, true),
            (r#"{"id":1,"method":"m","params":[1]}"#, true),
            (r#"{"id":1,"method":"m","method":"n"}"#, false),
            (r#"{"id":1,"method":"ping","Method":"tools/call"}"#, false),
            (r#"{"id":1,"method":"m","params":{"arguments":{},"argumentſ":{}}}"#, false),
            (r#"{"id":1,"method":"m","params":{"arguments":{"path":"a","path":"b"}}}"#, false),
            (r#"{"id":1,"method":"m","params":{"meta":{}}}"#, false),
            (r#"{"id":1,"method":"m","result":{}}"#, false),
            (r#"{"id":[],"method":"m"}"#, false),
        ] {
            assert_eq!(
                JsonRpcMessage::parse(text).is_some_and(|message| message.ensure_unambiguous().is_ok()),
                is_accepted,
                "{text}"
            );
        }
    }

    #[test]
    fn replaces_carriage_returns() {
        let inner = "{\"method\":\"notifications/a\",\"x\":\r{\"id\":1,\"method\":\"tools/call\"}\r}";
        assert!(!JsonRpcMessage::parse(inner).unwrap().text.contains('\r'));
    }

    proptest::proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(512))]

        #[test]
        fn edited_value_round_trips(index in 0..TOOL_CALL_JSON.len(), byte in 0..128u8, name in ".{0,8}") {
            let mut text = TOOL_CALL_JSON.as_bytes().to_vec();
            text[index] = byte;
            let path = ["params", "name"];
            if let Some(message) = JsonRpcMessage::parse(str::from_utf8(&text).unwrap())
                && message.get_raw(&path).is_some()
            {
                let edited = JsonRpcMessage::parse(&message.with_value(&path, name.as_str()).text).unwrap();
                proptest::prop_assert_eq!(edited.get_string(&path), Some(name));
            }
        }
    }
}
