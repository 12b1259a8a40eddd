//! The third stage: removes hop-by-hop and mandate headers, and buffers and scans as much of the body as needed.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, StatusCode, Version,
    header::{EXPECT, SEC_WEBSOCKET_EXTENSIONS},
};
use sentinel_net::{
    transport::{BoxBody, copy_headers_except},
    upstream::{UpstreamError, UpstreamRequestKind},
};

use super::log;
use crate::server::{
    body::{BufferingMode, InspectedBody, should_buffer_body},
    context::{HeadPayment, RequestContext},
    error_response::ProxyError,
    hop_by_hop, meter,
    rpc_request::RpcRequest,
};

const MANDATE_HEADER: HeaderName = HeaderName::from_static("sentinel-mandate");
/// The maximum number of mandate headers that are read from one request. Each costs a signature recovery.
const MAX_MANDATES: usize = 8;

/// Fills in `context.inspection`, and returns `body` wrapped so that its unread part is scanned as it is sent.
pub(super) async fn inspect_request(
    context: &mut RequestContext<'_>,
    body: Option<BoxBody>,
) -> Result<Option<InspectedBody>, ProxyError> {
    strip_hop_by_hop_headers(context, body.is_some())?;
    take_mandate_headers(context)?;
    context.inspection.head_payment = HeadPayment::from_head(&context.head);

    let Some(source) = body else { return Ok(None) };
    let mut body = InspectedBody::new(source, context).map_err(|error| report_body_error(context, error.into()))?;
    if let Some(mode) = choose_buffering_mode(context) {
        // No origin has seen the request yet, so the proxy has to tell the client to send the body.
        if context.head.headers.contains_key(EXPECT) {
            context.informational_sink.send_informational(StatusCode::CONTINUE, &HeaderMap::new());
        }
        let result = body.buffer_body(mode, &context.head.headers).await;
        result.map_err(|error| report_body_error(context, UpstreamError::from_body_error(&error)))?;
    }

    if body.expects_rpc_response() {
        context.inspection.expects_rpc_response = true;
        context.inspection.rpc_request = Box::pin(RpcRequest::from_body(context, &mut body)).await.map(Arc::new);
    }
    Ok(Some(body))
}

/// Determines the kind of upstream connection from the hop-by-hop headers, and removes them.
fn strip_hop_by_hop_headers(context: &mut RequestContext<'_>, has_body: bool) -> Result<(), ProxyError> {
    let headers = &mut context.head.headers;
    if hop_by_hop::has_unsupported_transfer_coding(headers) {
        return Err(ProxyError::bad_request("Only the chunked transfer coding is supported."));
    }
    context.inspection.kind = match context.head.version {
        Version::HTTP_2 if !context.access.origin.is_tls => UpstreamRequestKind::CleartextHttp2,
        Version::HTTP_11 if !has_body && hop_by_hop::is_websocket(headers) => UpstreamRequestKind::Upgrade,
        _ => UpstreamRequestKind::Standard,
    };
    hop_by_hop::strip_headers(headers);
    if context.inspection.kind == UpstreamRequestKind::Upgrade {
        // A message that an extension has compressed could not be scanned.
        *headers = copy_headers_except(headers, |name| name == SEC_WEBSOCKET_EXTENSIONS);
        hop_by_hop::set_websocket_headers(headers);
    }
    Ok(())
}

/// Registers the mandates in the headers with the gate, and removes them from the request.
fn take_mandate_headers(context: &mut RequestContext<'_>) -> Result<(), ProxyError> {
    if !context.head.headers.contains_key(MANDATE_HEADER) {
        return Ok(());
    }
    for value in context.head.headers.get_all(MANDATE_HEADER).iter().take(MAX_MANDATES) {
        let warning =
            context.gate().register_mandate_header(&context.access.principal.agent, value.as_bytes()).map_err(
                |error| ProxyError::bad_request(format!("The Sentinel-Mandate header cannot be read: {error}.")),
            )?;
        if let Some(warning) = warning {
            context.inspection.mandate_warning = Some(warning.to_string());
        }
    }
    context.head.headers = copy_headers_except(&context.head.headers, |name| name == MANDATE_HEADER);
    Ok(())
}

/// Returns how much of the body is read before the request is sent, or `None` if it streams from its first byte.
fn choose_buffering_mode(context: &RequestContext<'_>) -> Option<BufferingMode> {
    if context.inspection.head_payment.is_present() {
        return Some(BufferingMode::Purchase);
    }
    if !should_buffer_body(&context.head.headers) {
        return None;
    }
    let may_be_sent_again = context.access.config.wallet.is_some() || context.match_route().is_some();
    let must_be_priced = context.access.has_model_budget() && meter::classify_request(context).is_some();
    Some(if may_be_sent_again || must_be_priced { BufferingMode::Whole } else { BufferingMode::WhilePaymentPossible })
}

fn report_body_error(context: &RequestContext<'_>, error: UpstreamError) -> ProxyError {
    log::report_upstream_error(&context.access.principal, &context.access.origin.endpoint, error, false)
}
