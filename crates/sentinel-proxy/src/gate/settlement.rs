//! Records in the ledger how a request that carried a payment ended.

use alloy_primitives::U256;
use jiff::Timestamp;
use sentinel_ledger::{LedgerHandle, LedgerJob, LedgerState, payments::PaymentOutcome};

use super::{
    delivery::{ExpectedDelivery, ResponseObservation},
    in_flight::InFlightGuard,
};

pub(super) struct SettlementJob {
    pub payment_id: i64,
    pub outcome: PaymentOutcome,
    /// The request's registration, if it has ended. It is dropped on the ledger's thread, so that an admission sees
    /// the table of payments in flight and the ledger change together.
    pub guard: Option<InFlightGuard>,
    /// `None` if the outcome must not affect the seller's score.
    pub expected_delivery: Option<ExpectedDelivery>,
    pub observation: ResponseObservation,
}

impl SettlementJob {
    /// Returns a job that records only `outcome`, for a request that has not ended yet.
    pub(super) fn from_outcome(payment_id: i64, outcome: PaymentOutcome) -> Self {
        Self { payment_id, outcome, guard: None, expected_delivery: None, observation: ResponseObservation::default() }
    }

    /// Queues the job. With `charged_atomic`, an `upto` payment is also lowered to that amount.
    pub(super) fn enqueue(mut self, ledger: &LedgerHandle, charged_atomic: Option<U256>) {
        let Some(charged_atomic) = charged_atomic else { return ledger.enqueue_idempotent_job(self) };
        // The totals to lower depend on the payment's row, so this takes a transaction of its own.
        let clock = ledger.clock().clone();
        ledger.enqueue_idempotent(move |transaction| {
            transaction.run_job(&mut self, clock.now())?;
            transaction.lower_charge(self.payment_id, charged_atomic)
        });
    }
}

impl LedgerJob for SettlementJob {
    type Decision = ();
    type Output = ();

    fn request_rows(&mut self, state: &mut LedgerState, _now: Timestamp) {
        if let Some(expected_delivery) = &self.expected_delivery {
            state.request_evidence(&expected_delivery.host);
        }
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) {
        self.guard = None;
        if let Some(expected_delivery) = &self.expected_delivery {
            expected_delivery.record_outcome(state, &self.outcome, &self.observation, now);
        }
        state.settle_payment(self.payment_id, &self.outcome);
    }

    fn finish(self, (): ()) {}
}
