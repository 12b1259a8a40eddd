//! The fifth stage: sends an admitted request upstream, and receives the head of its response.

use std::{pin::pin, time::Instant};

use futures_util::future::OptionFuture;
use http::{HeaderValue, Response, StatusCode, Version, request::Parts};
use hyper_util::rt::TokioIo;
use sentinel_core::{
    model::{METERING_COUNTED_VALUE, METERING_HEADER},
    payment::headers::find_payment_header,
};
use sentinel_net::{
    transport::BoxBody,
    upstream::{OutboundRequest, UpstreamBody, UpstreamError, UpstreamRequestKind},
};

use super::{
    admit::{AdmittedBody, AdmittedPayment, AdmittedRequest, PaymentDetails},
    log::{self, UpstreamAttempt},
};
use crate::{
    gate::SentPayment,
    server::{
        body::ResponseBody,
        connection::ConnectionUpgrade,
        context::RequestContext,
        error_response::{ProxyError, ProxyResult},
        hop_by_hop,
        meter::ModelCallMeter,
        revocable_stream::RevocableStream,
        websocket::WebSocketRelay,
    },
};

/// The response to a request, and the payment that the request carried.
pub(in crate::server) struct Exchange {
    pub(in crate::server) response: Response<ResponseBody>,
    pub(super) payment: Option<Box<ExchangePayment>>,
}

pub(super) struct ExchangePayment {
    pub(super) sent: SentPayment,
    pub(super) details: PaymentDetails,
}

/// Sends `request` to the origin of `context`.
pub(in crate::server) async fn send(
    context: &RequestContext<'_>,
    request: AdmittedRequest,
) -> Result<Exchange, ProxyError> {
    match request.body {
        AdmittedBody::Unpaid(body) => {
            let response = send_upstream(context, body, request.meter, None).await?;
            Ok(Exchange { response, payment: None })
        }
        AdmittedBody::Paid(payment) => Box::pin(send_paid_request(context, payment, request.meter)).await,
    }
}

/// Consumes the permit of `payment` and sends its request. A failure is returned only after the ledger has recorded it.
async fn send_paid_request(
    context: &RequestContext<'_>,
    payment: Box<AdmittedPayment>,
    meter: Option<Box<ModelCallMeter>>,
) -> Result<Exchange, ProxyError> {
    let AdmittedPayment { permit, details } = *payment;
    let (body, mut sent) = permit.send();
    let result = {
        let mut pending_response = pin!(send_upstream(context, body, meter, Some(&sent)));
        tokio::select! {
            biased;
            result = &mut pending_response => result,
            // An HTTP/1 client abandons a request by closing its connection, which does not cancel this future.
            () = context.session.socket.wait_for_disconnect(), if context.head.version != Version::HTTP_2 => {
                sent.mark_failed();
                let (result, _) = tokio::join!(pending_response, OptionFuture::from(sent.record_failure()));
                result
            }
        }
    };

    match &result {
        Ok(response) => sent.record_http_response(response.status(), response.headers()),
        Err(ProxyError::Upstream { error, .. }) if error.is_missing_response() => sent.mark_upstream_failed(),
        Err(_) => sent.mark_failed(),
    }
    if let Some(failure_record) = sent.record_failure() {
        failure_record.await;
    }
    Ok(Exchange { response: result?, payment: Some(Box::new(ExchangePayment { sent, details })) })
}

async fn send_upstream(
    context: &RequestContext<'_>,
    body: Option<BoxBody>,
    meter: Option<Box<ModelCallMeter>>,
    payment: Option<&SentPayment>,
) -> ProxyResult {
    let start_time = context.access.config.policy.telemetry.enabled.then(Instant::now);
    let describe_attempt = || UpstreamAttempt {
        latency: start_time.map(|start_time| start_time.elapsed()).unwrap_or_default(),
        is_paid: payment.is_some(),
        is_payment_sent: payment.is_some_and(|payment| payment.send_tracker().prove_nothing_written().is_none()),
    };
    let report_error = |error| log::report_failed_attempt(context, describe_attempt(), error);

    let head_with_credential = inject_route_credential(context);
    let request = OutboundRequest {
        head: head_with_credential.as_deref().unwrap_or(&context.head),
        authority: &context.authority,
        kind: context.inspection.kind,
        send_tracker: payment.map_or(&context.send_tracker, SentPayment::send_tracker),
        is_idempotent: payment.is_none() && context.head.method.is_idempotent(),
        informational_sink: context.informational_sink.clone(),
    };
    let (mut response, meter) = {
        let result = context.access.pool.send_request(request, body).await;
        let meter = meter.and_then(|meter| meter.begin_response(&result));
        (result.map_err(report_error)?, meter)
    };

    if meter.is_some() && context.head.headers.contains_key(METERING_HEADER) {
        response.headers_mut().insert(METERING_HEADER, HeaderValue::from_static(METERING_COUNTED_VALUE));
    }
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        Box::pin(switch_to_websocket(context, &mut response)).await.map_err(report_error)?;
    } else if hop_by_hop::has_unsupported_transfer_coding(response.headers()) {
        let cause = "the origin used a transfer coding other than chunked";
        return Err(report_error(UpstreamError::ConnectionLost(cause.into())));
    } else {
        hop_by_hop::strip_headers(response.headers_mut());
    }
    *response.version_mut() = Version::HTTP_11;
    log::record_telemetry(context, describe_attempt(), Ok(response.status()));
    Ok(ResponseBody::wrap_upstream_response(response, meter))
}

/// Returns a copy of the head with the credential of a route's endpoint, if there is one to add. It replaces the
/// agent's own credential, but not an MPP payment, which uses the same header.
fn inject_route_credential(context: &RequestContext<'_>) -> Option<Box<Parts>> {
    let (name, value) = context.route.as_ref()?.credential.as_ref()?;
    let headers = &context.head.headers;
    let payment = find_payment_header(headers).ok().flatten();
    if headers.get_all(name).iter().any(|existing_value| Some(existing_value) == payment) {
        return None;
    }
    let mut head = Box::new(context.head.clone());
    head.headers.insert(name, value.clone());
    Some(head)
}

/// Takes the upstream connection from a 101 `response`, to be relayed once the client has received that response.
async fn switch_to_websocket(
    context: &RequestContext<'_>,
    response: &mut Response<UpstreamBody>,
) -> Result<(), UpstreamError> {
    if context.inspection.kind != UpstreamRequestKind::Upgrade || !hop_by_hop::is_websocket(response.headers()) {
        return Err(UpstreamError::ConnectionLost("the origin switched to a protocol that was not requested".into()));
    }
    let upgraded = hyper::upgrade::on(response).await.map_err(|error| UpstreamError::from_connection_error(&error))?;
    let RequestContext { session, access, .. } = context;
    let upstream = RevocableStream::new_boxed(
        TokioIo::new(upgraded),
        &session.proxy,
        &access.config,
        &access.principal.agent,
        access.origin.host(),
    );
    session.set_upgrade(ConnectionUpgrade::WebSocket { upstream, relay: Box::new(WebSocketRelay::new(context)) });
    Ok(())
}
