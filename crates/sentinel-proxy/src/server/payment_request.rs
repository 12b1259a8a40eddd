//! Converts between the payments in HTTP requests and WebSocket messages, and the gate's description of them.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use sentinel_core::{
    payment::{credential::PaymentCredential, embedded::EmbeddedPayment, headers::find_payment_header},
    refusal::Refusal,
};
use sentinel_ledger::RequestInfo;

use crate::gate::{AdmissionController, DisconnectProbe, PaymentRequest};

/// Describes a `payment` in the body of the request `request_info`, or in a message on its WebSocket.
pub(super) fn build_embedded_payment_request(
    gate: &AdmissionController,
    request_info: &Arc<RequestInfo>,
    query: Option<&str>,
    payment: &EmbeddedPayment,
    disconnect_probe: Option<DisconnectProbe>,
) -> PaymentRequest {
    let purchase = gate.task_purchases.identify_purchase(request_info, payment);
    let request_info = scope_to_tool(request_info, payment.envelope.get_tool_name());
    PaymentRequest::new(request_info, query, payment.credential.clone(), purchase, disconnect_probe)
}

/// Appends `tool_name` to the path of `request_info`. Approvals and quotes are bound to a path, and all the tools of an
/// MCP server have the same one.
pub(super) fn scope_to_tool(request_info: &Arc<RequestInfo>, tool_name: Option<&str>) -> Arc<RequestInfo> {
    let Some(tool_name) = tool_name else { return request_info.clone() };
    let path = format!("{}#{tool_name}", request_info.path);
    Arc::new(RequestInfo { path, route_hash: None, ..RequestInfo::clone(request_info) })
}

/// Returns the payment in `headers`, and fails if they are ambiguous.
pub(super) fn find_header_credential(headers: &HeaderMap) -> Result<Option<PaymentCredential>, Refusal> {
    let Some(payment) = find_payment_header(headers)? else { return Ok(None) };
    let header = headers.iter().find(|(_, value)| std::ptr::eq(*value, payment));
    Ok(header.map(|(name, value)| PaymentCredential::Header(name.clone(), Bytes::copy_from_slice(value.as_bytes()))))
}

/// Removes every header whose value is `old_credential`, and appends `new_credential` if that is a header.
pub(super) fn set_payment_header(
    headers: &mut HeaderMap,
    old_credential: Option<&PaymentCredential>,
    new_credential: &PaymentCredential,
) {
    let old_value = old_credential.map(|credential| &credential.as_bytes()[..]);
    *headers = headers
        .iter()
        .filter(|(_, value)| old_value != Some(value.as_bytes()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    if let PaymentCredential::Header(name, value) = new_credential {
        headers.append(name, HeaderValue::from_maybe_shared(value.clone()).expect("the value came from a header"));
    }
}
