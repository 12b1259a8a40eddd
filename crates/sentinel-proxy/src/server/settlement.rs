//! Observes a response body until it ends, to record the outcome of the request's payment.

use std::sync::Arc;

use http::HeaderMap;
use sentinel_core::payment::{
    purchase::PurchaseId,
    responses::{RpcResponse, RpcResponseReader},
};
use sentinel_ledger::RequestInfo;
use sentinel_net::transport::{encoding::ContentDecoder, is_event_stream};
use sentinel_util::sync::lock;
use serde_json::Value;

use super::ProxyServer;
use crate::gate::{FailureRecordFuture, SentPayment};

/// Observes one response body for the payment of its request, and for challenges in MCP or A2A responses.
pub(super) struct SettlementTracker {
    /// `None` for an unpaid request, and once the outcome is decided.
    payment: Option<SentPayment>,
    rpc_responses: Option<RpcResponseTracker>,
    /// The ledger write that must commit before the client receives a failed response.
    failure_record: Option<FailureRecordFuture>,
}

/// Parses MCP and A2A responses. Their status is always 200, so the receipt, failure or challenge is in the body.
struct RpcResponseTracker {
    decoder: ContentDecoder<RpcResponseReader>,
    is_event_stream: bool,
    /// The id of the request that contains the payment.
    paid_request_id: Option<Value>,
    recorder: ChallengeRecorder,
}

impl SettlementTracker {
    pub(super) fn new(payment: Option<SentPayment>) -> Self {
        Self { payment, rpc_responses: None, failure_record: None }
    }

    /// Parses the body, which has `headers`, as MCP or A2A responses. The response to `paid_request_id` determines
    /// the payment's outcome, and challenges go to `recorder`.
    pub(super) fn track_rpc_responses(
        &mut self,
        headers: &HeaderMap,
        paid_request_id: Option<Value>,
        recorder: ChallengeRecorder,
    ) {
        self.rpc_responses = Some(RpcResponseTracker {
            decoder: ContentDecoder::from_headers(headers, RpcResponseReader::default()),
            is_event_stream: is_event_stream(headers),
            paid_request_id,
            recorder,
        });
    }

    /// Observes `chunk` before it is sent to the client, so that the client's next request finds the gate up to date.
    pub(super) fn observe_chunk(&mut self, chunk: &[u8]) {
        let Some(tracker) = &mut self.rpc_responses else { return };
        tracker.decoder.feed(chunk);
        let responses = lock(tracker.decoder.reader()).take_responses();
        for response in responses {
            tracker.recorder.record_challenge(&response);
            if tracker.paid_request_id.as_ref() == Some(&response.id)
                && let Some(failure_record) = apply_rpc_response(&mut self.payment, response)
            {
                self.failure_record = Some(failure_record);
            }
        }
    }

    /// Records that the upstream connection failed before the end of the body.
    pub(super) fn record_connection_lost(&mut self) {
        if let Some(payment) = &mut self.payment {
            payment.mark_upstream_failed();
            self.failure_record = payment.record_failure();
        }
    }

    /// Records that the end of the body is about to be sent to the client.
    pub(super) fn complete(&mut self) {
        let Some(payment) = self.payment.take() else { return };
        // An event stream that ends without the response to the paid request has delivered nothing.
        let is_response_missing = self
            .rpc_responses
            .as_ref()
            .is_some_and(|tracker| tracker.paid_request_id.is_some() && tracker.is_event_stream);
        if is_response_missing {
            payment.mark_failed();
            self.failure_record = payment.record_failure();
        } else {
            payment.complete();
        }
    }

    /// Returns the ledger write that records a failure. It must commit before the client receives the failed response.
    pub(super) fn take_failure_record(&mut self) -> Option<FailureRecordFuture> {
        self.failure_record.take()
    }
}

/// Applies `response` to `payment`, and completes the payment unless further responses follow. Returns the write that
/// records a failure.
pub(super) fn apply_rpc_response(
    payment: &mut Option<SentPayment>,
    response: RpcResponse,
) -> Option<FailureRecordFuture> {
    let is_progress = response.is_progress;
    payment.as_mut()?.record_rpc_response(response);
    if is_progress {
        return None;
    }
    let payment = payment.take()?;
    let failure_record = payment.record_failure();
    payment.complete();
    failure_record
}

/// Records the challenges in the responses to one MCP or A2A request.
pub(super) struct ChallengeRecorder {
    pub(super) proxy: Arc<ProxyServer>,
    pub(super) request_info: Arc<RequestInfo>,
    /// For an A2A message without a payment, what a payment for the resulting task will buy.
    pub(super) task_purchase: Option<PurchaseId>,
}

impl ChallengeRecorder {
    /// If `response` is a challenge, records its offers and the task that they are for.
    pub(super) fn record_challenge(&self, response: &RpcResponse) {
        if !response.requires_payment {
            return;
        }
        let gate = &self.proxy.admission;
        gate.record_offers(&self.request_info, None, response.list_offers(&gate.policy.current().policy.assets));
        if let Some(task_id) = &response.task_id
            && let Some(purchase) = self.task_purchase
        {
            gate.task_purchases.record_purchase(&self.request_info, task_id, purchase);
        }
    }
}
