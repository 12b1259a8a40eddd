//! Converts refusals and failures into JSON-RPC responses.

use sentinel_core::{payment::embedded::build_tool_error_result, policy::mcp::McpServerId, refusal::Refusal};
use sentinel_guard::GuardVerdict;
use sentinel_proxy::server::build_refusal_json;
use serde_json::{Value, json};

use crate::message::{INTERNAL_ERROR, JsonRpcMessage, REQUEST_REFUSED};

/// The reason why the relay answers a request itself.
pub(crate) enum RelayError {
    /// The policy refused the request. Holds the same body that the HTTP proxy sends.
    Refused(Value),
    Failed(RelayFailure),
    /// The request is invalid. Holds the JSON-RPC error code and message.
    InvalidRequest(i64, String),
}

/// A failure of a server or of sentinel, with a stable code and a hint for the model.
#[derive(Clone)]
pub(crate) struct RelayFailure {
    code: &'static str,
    pub message: String,
    hint: &'static str,
}

impl RelayFailure {
    pub(crate) fn server_ended(server: &McpServerId, description: &str) -> Self {
        let hint = "Do not retry. Other servers are not affected; tell the owner if the task needs this one.";
        Self { code: "server_ended", message: format!("The server {server} {description}."), hint }
    }

    pub(crate) fn server_timeout(server: &McpServerId, description: &str) -> Self {
        let hint = "The call may still have had its effect. Check that before you retry.";
        Self { code: "server_timeout", message: format!("The server {server} {description}."), hint }
    }

    pub(crate) fn evaluation_failed(cause: impl std::fmt::Display) -> Self {
        let message = format!("Sentinel cannot check this call: {cause}.");
        Self { code: "undecided", message, hint: "Nothing was sent. Tell the owner." }
    }
}

impl From<RelayFailure> for RelayError {
    fn from(failure: RelayFailure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Refusal> for RelayError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(build_refusal_json(&refusal))
    }
}

impl From<GuardVerdict> for RelayError {
    fn from(verdict: GuardVerdict) -> Self {
        Self::Refused(crate::build_refusal_json(&verdict))
    }
}

impl RelayError {
    /// Builds the response to `request`. A tool call gets an error result, which the model can read. Clients validate
    /// `structuredContent` against the output schema even in an error, so it is omitted if the tool `has_schema`.
    pub(crate) fn into_response(self, request: &JsonRpcMessage, has_schema: bool) -> JsonRpcMessage {
        let (code, body) = match self {
            Self::InvalidRequest(code, message) => return JsonRpcMessage::error(&request.id, code, &message, None),
            Self::Refused(body) => (REQUEST_REFUSED, body),
            Self::Failed(RelayFailure { code, message, hint }) => {
                (INTERNAL_ERROR, json!({ "error": "sentinel_failed", "code": code, "message": message, "hint": hint }))
            }
        };
        if request.method() != "tools/call" {
            let message = [&body["message"], &body["hint"]].map(|text| text.as_str().unwrap_or_default()).join(" ");
            return JsonRpcMessage::error(&request.id, code, &message, Some(body));
        }

        let mut result = build_tool_error_result(&body);
        if !has_schema {
            result["structuredContent"] = body;
        }
        JsonRpcMessage::result(&request.id, result)
    }
}
