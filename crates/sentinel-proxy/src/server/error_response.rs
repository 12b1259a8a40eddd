//! The only module that converts sentinel's own refusals and failures to HTTP.

use std::{borrow::Cow, net::IpAddr};

use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, PROXY_AUTHENTICATE},
};
use sentinel_core::{
    host::{HostError, HostPort},
    payment::{embedded::build_tool_error_result, scanner::MessageEnvelope},
    refusal::{PolicyDecision, Refusal},
};
use sentinel_net::upstream::UpstreamError;
use serde::Serialize;
use serde_json::{Value, json};

use super::{body::ResponseBody, context::RequestContext};

const DECISION_HEADER: HeaderName = HeaderName::from_static("sentinel-decision");
const ERROR_HEADER: HeaderName = HeaderName::from_static("sentinel-error");
/// JSON-RPC's generic server error. A2A assigns its own meanings to the codes from -32001 down.
const A2A_REFUSAL_CODE: i64 = -32000;

/// The result of handling a request.
pub(super) type ProxyResult = Result<Response<ResponseBody>, ProxyError>;

/// The reason that a request gets sentinel's own response. `Display` is the message in its body.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProxyError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("This proxy needs an agent's name and token, as in http://NAME:TOKEN@host:port.")]
    AuthenticationRequired,
    #[error("{0}")]
    BadRequest(Cow<'static, str>),
    #[error("This connection is to {0}, and the request names another host.")]
    Misdirected(HostPort),
    #[error("This proxy's parent leads back to it.")]
    LoopDetected,
    #[error("The request to {endpoint} failed: {error}.")]
    Upstream { endpoint: HostPort, error: UpstreamError, is_payment_sent: bool },
}

impl From<HostError> for ProxyError {
    fn from(error: HostError) -> Self {
        Self::bad_request(format!("{error}."))
    }
}

impl ProxyError {
    pub(super) fn bad_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::BadRequest(message.into())
    }

    /// Adapts a refusal to what inspection found in `context`: it mentions an unusable mandate, and becomes a response
    /// in the format of MCP or A2A if the client needs that. Any other error is returned unchanged.
    pub(super) fn adapt_to_request(self, context: &RequestContext<'_>) -> ProxyResult {
        let Self::Refused(mut refusal) = self else { return Err(self) };
        if let Some(warning) = &context.inspection.mandate_warning
            && refusal.requires_approval()
        {
            refusal.message = format!("{refusal} The mandate in the header covers nothing: {warning}.");
        }
        if let Some(rpc_request) = &context.inspection.rpc_request
            && let Some(response) = build_rpc_refusal_response(&rpc_request.envelope, &context.head.headers, &refusal)
        {
            return Ok(response);
        }
        Err(Self::Refused(refusal))
    }

    /// Returns the response with this error's status, code and JSON body.
    pub(super) fn into_response(self) -> Response<ResponseBody> {
        let (status, code) = match &self {
            Self::Refused(refusal) => {
                return build_refusal_response(StatusCode::FORBIDDEN, refusal, &build_refusal_json(refusal));
            }
            Self::AuthenticationRequired => (StatusCode::PROXY_AUTHENTICATION_REQUIRED, "sign_in_required"),
            Self::BadRequest(_) => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::Misdirected(_) => (StatusCode::MISDIRECTED_REQUEST, "host_mismatch"),
            Self::LoopDetected => (StatusCode::LOOP_DETECTED, "proxy_loop"),
            Self::Upstream { error, .. } => (get_upstream_status(error), error.code()),
        };
        let hint = matches!(self, Self::Upstream { is_payment_sent: true, .. })
            .then_some("The payment was sent and may be settled. Signing another may pay twice.");

        let body = format_failure_body(code, &self.to_string(), hint);
        let mut response = build_json_response(status, ERROR_HEADER, code, body);
        if matches!(self, Self::AuthenticationRequired) {
            response.headers_mut().insert(PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"sentinel\""));
        }
        response
    }
}

/// The reason that a connection is closed without any request being read. `Display` is the message in the response.
#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectionError<'a> {
    #[error("The proxy is at its limit of connections, with {connection_count} open from clients.")]
    Overloaded { connection_count: usize },
    #[error("This proxy does not serve {0}.")]
    ClientNotAllowed(IpAddr),
    #[error(
        "The connection to {0} carries neither TLS nor HTTP, so payments on it cannot be seen. \
         The owner can allow it by listing {host} in network.tunnel.",
        host = .0.host
    )]
    NotHttp(&'a HostPort),
    #[error(
        "A connection to port {port} carries neither HTTP nor TLS with a server name, so its host is unknown. \
         The owner can allow it with --allow-tcp HOST:{port}."
    )]
    UnknownHost { port: u16 },
}

impl ConnectionError<'_> {
    /// Returns the bytes of a complete HTTP/1.1 response.
    pub(super) fn encode_response(&self) -> Vec<u8> {
        let (status, code) = match self {
            Self::Overloaded { .. } => (StatusCode::SERVICE_UNAVAILABLE, "too_many_connections"),
            Self::ClientNotAllowed(_) => (StatusCode::FORBIDDEN, "client_not_allowed"),
            Self::NotHttp(_) | Self::UnknownHost { .. } => (StatusCode::FORBIDDEN, "not_http"),
        };
        let body = format_failure_body(code, &self.to_string(), None);
        let headers = format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
        format!("HTTP/1.1 {status}\r\nsentinel-error: {code}\r\n{headers}\r\n\r\n{body}").into_bytes()
    }
}

#[derive(Serialize)]
struct ProxyErrorBody<'a> {
    error: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    decision: Option<PolicyDecision>,
    code: &'static str,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval_id: Option<&'a str>,
}

/// Returns the JSON that describes `refusal` to an agent.
pub fn build_refusal_json(refusal: &Refusal) -> Value {
    json!(ProxyErrorBody {
        error: "sentinel_refused",
        decision: Some(refusal.decision()),
        code: refusal.code.as_str(),
        message: &refusal.message,
        hint: Some(&refusal.format_hint()),
        approval_id: refusal.approval_id.as_deref(),
    })
}

fn format_failure_body(code: &'static str, message: &str, hint: Option<&str>) -> String {
    let body = ProxyErrorBody { error: "sentinel_failed", decision: None, code, message, hint, approval_id: None };
    serde_json::to_string(&body).expect("the body contains only strings") + "\n"
}

fn get_upstream_status(error: &UpstreamError) -> StatusCode {
    match error {
        UpstreamError::ConnectTimeout(_) | UpstreamError::ResponseTimeout(_) => StatusCode::GATEWAY_TIMEOUT,
        UpstreamError::RequestBody(_) => StatusCode::BAD_REQUEST,
        UpstreamError::BufferLimit(_) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_GATEWAY,
    }
}

/// Returns `refusal` in the protocol of the request with `envelope` and `headers`, if a plain 403 would be lost.
///
/// In an MCP session it is the tool's own error: at a 403 the official Python client ends the session, including the
/// paid calls in flight, and tells the model nothing. For A2A it is a 403 in the error format of the request's binding,
/// because the official client discards other bodies.
fn build_rpc_refusal_response(
    envelope: &MessageEnvelope,
    headers: &HeaderMap,
    refusal: &Refusal,
) -> Option<Response<ResponseBody>> {
    let refusal_json = build_refusal_json(refusal);
    let is_in_mcp_session = headers.contains_key("mcp-protocol-version") || headers.contains_key("mcp-session-id");
    if envelope.is_tool_call() && is_in_mcp_session {
        let result = build_tool_error_result(&refusal_json);
        let body = json!({ "jsonrpc": "2.0", "id": envelope.get_id(), "result": result });
        return Some(build_refusal_response(StatusCode::OK, refusal, &body));
    }
    if envelope.is_a2a() && headers.contains_key("a2a-version") {
        let body = build_a2a_error(envelope, &refusal_json.to_string());
        return Some(build_refusal_response(StatusCode::FORBIDDEN, refusal, &body));
    }
    None
}

/// Returns a JSON-RPC error with `message` if `envelope` is a JSON-RPC request, and otherwise a `google.rpc.Status`.
fn build_a2a_error(envelope: &MessageEnvelope, message: &str) -> Value {
    if envelope.is_json_rpc() {
        json!({ "jsonrpc": "2.0", "id": envelope.get_id(), "error": { "code": A2A_REFUSAL_CODE, "message": message } })
    } else {
        json!({ "error": { "code": 403, "status": "PERMISSION_DENIED", "message": message } })
    }
}

fn build_refusal_response(status: StatusCode, refusal: &Refusal, body: &Value) -> Response<ResponseBody> {
    build_json_response(status, DECISION_HEADER, refusal.decision().as_str(), format!("{body}\n"))
}

fn build_json_response(
    status: StatusCode,
    header_name: HeaderName,
    header_value: &'static str,
    body: String,
) -> Response<ResponseBody> {
    let mut response = Response::new(ResponseBody::default());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header_name, HeaderValue::from_static(header_value));
    ResponseBody::replace_body(&mut response, body);
    response
}
