//! A payment that a transport has received, and the recording of its outcome.

use std::{
    mem,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Instant,
};

use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use sentinel_core::payment::{receipt::SettlementReceipt, responses::RpcResponse};
use sentinel_ledger::{Durability, payments::PaymentOutcome};
use sentinel_net::upstream::{NothingWritten, SendTracker};

use super::{Permit, Reservation};
use crate::gate::{
    delivery::{ExpectedDelivery, ResponseObservation},
    settlement::SettlementJob,
};

/// Completes when the ledger has recorded that a payment's request failed.
pub type FailureRecordFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A payment that counts as sent. Dropping it records the outcome that has been observed.
///
/// It is refunded only if its tracker yields a [`NothingWritten`], and otherwise it is assumed to be sent.
/// That proof cannot be constructed outside the connection pool:
///
/// ```compile_fail,E0423
/// use sentinel_net::upstream::NothingWritten;
/// let proof = NothingWritten(());
/// ```
#[must_use = "dropping it records the payment as sent and undelivered"]
pub struct SentPayment {
    /// `None` for a payment that the ledger does not count.
    reservation: Option<Reservation>,
    send_tracker: SendTracker,
    /// Whether a receipt for less than the signed amount lowers the recorded charge.
    trusts_reported_charge: bool,
    /// Whether a 2xx status delivers the purchase, before the response body has ended.
    is_delivered_by_status: bool,
    is_failure_recorded: AtomicBool,
    /// When the permit was created. Latency is measured from then.
    issue_time: Instant,
    outcome: PaymentOutcome,
    expected_delivery: Option<ExpectedDelivery>,
    observation: ResponseObservation,
}

impl SentPayment {
    pub(super) fn from_permit<M>(mut permit: Permit<M>) -> (M, Self) {
        let payment = Self {
            reservation: permit.reservation.0.take(),
            send_tracker: SendTracker::default(),
            trusts_reported_charge: permit.trusts_reported_charge,
            is_delivered_by_status: permit.is_delivered_by_status,
            is_failure_recorded: AtomicBool::new(false),
            issue_time: permit.issue_time,
            outcome: PaymentOutcome::default(),
            expected_delivery: permit.expected_delivery,
            observation: ResponseObservation::default(),
        };
        (permit.message, payment)
    }

    /// Returns the tracker to pass to the connection pool with the request that carries this payment.
    pub(crate) fn send_tracker(&self) -> &SendTracker {
        &self.send_tracker
    }

    /// Records the `status` and `headers` of the response to the payment's request.
    pub(crate) fn record_http_response(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.record_latency();
        self.outcome.status = Some(status.as_u16());
        self.outcome.receipt = SettlementReceipt::from_headers(headers);
        self.observation.content_type =
            headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).map(String::from);
        if matches!(status.as_u16(), 402 | 408 | 429 | 500..) {
            self.mark_failed();
        } else if self.is_delivered_by_status && status.is_success() {
            self.mark_delivered();
        }
    }

    /// Records the JSON-RPC `response` to a payment that was embedded in a message.
    pub(crate) fn record_rpc_response(&mut self, response: RpcResponse) {
        // A tool advertises the type of its result, which is not the type of the message around it.
        if let Some(expected_delivery) = &mut self.expected_delivery {
            expected_delivery.mime_type = None;
        }
        if response.receipt.is_some() {
            self.outcome.receipt = response.receipt;
        }
        if response.is_failure {
            self.mark_failed();
        }
        // The agent receives the seller's rejection of a resent authorization, so its next retry needs approval.
        if response.requires_payment
            && let Some(reservation) = &self.reservation
            && reservation.in_flight.is_retry()
        {
            reservation.in_flight.discard_credential();
        }
    }

    /// Records a JSON-RPC `response` that arrived without an HTTP response around it.
    pub fn record_bare_rpc_response(&mut self, response: RpcResponse) {
        self.record_latency();
        self.record_rpc_response(response);
    }

    /// Records that the seller closed the connection or timed out.
    pub fn mark_upstream_failed(&mut self) {
        self.observation.has_upstream_failed = true;
        self.mark_failed();
    }

    /// Records that the request will not deliver the purchase.
    pub(crate) fn mark_failed(&self) {
        if let Some(reservation) = &self.reservation {
            reservation.in_flight.mark_failed();
        }
    }

    /// Returns the ledger write for a failed request, at most once. The client must not learn of the failure before
    /// that completes, because it may retry at once through another process, which sees only the ledger.
    pub fn record_failure(&self) -> Option<FailureRecordFuture> {
        let Reservation { ledger, in_flight } = self.reservation.as_ref()?;
        if !in_flight.has_failed()
            || self.send_tracker.prove_nothing_written().is_some()
            || self.is_failure_recorded.swap(true, SeqCst)
        {
            return None;
        }
        let ledger = ledger.clone();
        let job = SettlementJob::from_outcome(in_flight.payment_id, self.outcome.clone());
        Some(Box::pin(async move {
            // If this job fails or times out, the one that is queued when the payment is dropped is retried.
            let _ = ledger.run_job(Durability::Unsynced, job).await;
        }))
    }

    /// Records that the whole response has been passed to the agent, which delivers the purchase unless it failed.
    pub fn complete(mut self) {
        self.mark_delivered();
    }

    fn record_latency(&mut self) {
        self.outcome.latency_ms = self.issue_time.elapsed().as_millis().try_into().ok();
    }

    fn mark_delivered(&mut self) {
        if !self.outcome.is_delivered
            && let Some(reservation) = &self.reservation
        {
            self.outcome.is_delivered = reservation.in_flight.mark_served();
        }
    }

    fn refund(&mut self, _proof: NothingWritten) {
        if let Some(reservation) = self.reservation.take() {
            reservation.void();
        }
    }

    /// Queues the write of the outcome, the seller's score and any lower charge.
    fn settle(&mut self) {
        let Some(Reservation { ledger, mut in_flight }) = self.reservation.take() else { return };
        let payment_id = in_flight.payment_id;
        let outcome = mem::take(&mut self.outcome);
        let reported_charge = match &outcome.receipt {
            Some(receipt) if receipt.is_success && self.trusts_reported_charge => receipt.amount,
            _ => None,
        };
        in_flight.is_delivered = Some(outcome.is_delivered);
        let job = SettlementJob {
            payment_id,
            outcome,
            guard: Some(in_flight),
            expected_delivery: self.expected_delivery.take(),
            observation: ResponseObservation { elapsed: self.issue_time.elapsed(), ..mem::take(&mut self.observation) },
        };
        job.enqueue(&ledger, reported_charge);
    }
}

impl Drop for SentPayment {
    fn drop(&mut self) {
        match self.send_tracker.prove_nothing_written() {
            Some(proof) => self.refund(proof),
            None => self.settle(),
        }
    }
}
