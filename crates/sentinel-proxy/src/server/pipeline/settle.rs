//! The seventh stage: attaches a payment to its response body, so that its outcome is recorded when the body ends.

use http::Response;

use super::send::Exchange;
use crate::server::{
    body::ResponseBody,
    context::RequestContext,
    payment_request::scope_to_tool,
    settlement::{ChallengeRecorder, SettlementTracker},
};

/// Returns the response of `exchange`, whose body settles its payment and records any MCP or A2A challenge in it.
pub(in crate::server) fn settle(context: &RequestContext<'_>, exchange: Exchange) -> Response<ResponseBody> {
    let Exchange { mut response, payment } = exchange;
    let expects_rpc_response = context.inspection.expects_rpc_response;
    let (sent_payment, response_id) = match payment {
        Some(payment) => (Some(payment.sent), payment.details.response_id),
        None if expects_rpc_response => (None, None),
        None => return response,
    };

    let mut tracker = SettlementTracker::new(sent_payment);
    if expects_rpc_response || response_id.is_some() {
        tracker.track_rpc_responses(response.headers(), response_id, create_challenge_recorder(context));
    }
    response.body_mut().attach_settlement(tracker);
    response
}

fn create_challenge_recorder(context: &RequestContext<'_>) -> ChallengeRecorder {
    let rpc_request = context.inspection.rpc_request.as_deref();
    let tool_name = rpc_request.and_then(|request| request.envelope.get_tool_name());
    ChallengeRecorder {
        proxy: context.session.proxy.clone(),
        request_info: scope_to_tool(&context.build_request_info(), tool_name),
        task_purchase: rpc_request.and_then(|request| request.task_purchase),
    }
}
