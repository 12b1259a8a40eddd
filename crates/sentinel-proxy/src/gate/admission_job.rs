//! Runs an admission in the ledger's shared transaction, and turns its outcome into a permit once that has committed.

use std::sync::Arc;

use jiff::Timestamp;
use sentinel_core::decide::{DecisionFacts, TrustTier, classify_host};
use sentinel_ledger::{LedgerHandle, LedgerJob, LedgerState};

use super::{
    Permit,
    admission::{Admission, AdmissionGrant, AdmissionInput, AdmissionOutcome, PaymentClass, RetryAction},
    evaluation::JobContext,
    refusals::PricedRefusal,
    tempo,
};
use crate::alert::AlertQueue;

pub(super) struct AdmissionJob {
    pub context: JobContext,
    pub input: Arc<AdmissionInput>,
    pub retry_action: RetryAction,
    pub ledger: LedgerHandle,
    pub alerts: Arc<AlertQueue>,
    /// Set by `request_dependent_rows` for `decide`.
    pub class: Option<PaymentClass>,
}

pub(super) struct AdmittedPayment {
    pub payment_id: i64,
    pub grant: AdmissionGrant,
    pub permit: Permit,
}

impl LedgerJob for AdmissionJob {
    type Decision = AdmissionOutcome;
    /// `None` means that a retry of the same purchase is in progress, and the job must be repeated.
    type Output = Result<Option<AdmittedPayment>, PricedRefusal>;

    /// If the caller has stopped waiting, the payment is never sent, so its reservation would only be voided again.
    const IS_CANCELLABLE: bool = true;

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        self.context.to_decision_context(now).request_admission(state, &self.input);
    }

    fn request_dependent_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        self.class = Some(self.context.to_decision_context(now).classify_payment(state, &self.input));
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> AdmissionOutcome {
        let class = self.class.take().expect("the payment is classified before it is decided");
        self.context.to_decision_context(now).admit_payment(state, &self.input, class, self.retry_action)
    }

    /// The permit is created here, so that it voids the reservation if the caller has stopped waiting.
    fn finish(self, outcome: AdmissionOutcome) -> Self::Output {
        match outcome {
            AdmissionOutcome::Granted(admission) => Ok(Some(self.issue_permit(*admission))),
            AdmissionOutcome::FacilitatorSettlement(payment_id) => {
                let permit = Permit::new(None, None, None);
                Ok(Some(AdmittedPayment { payment_id, grant: AdmissionGrant::AlreadyCounted, permit }))
            }
            AdmissionOutcome::RetryInProgress => Ok(None),
            AdmissionOutcome::Refused(refusal) => Err(refusal),
        }
    }
}

impl AdmissionJob {
    fn issue_permit(self, admission: Admission) -> AdmittedPayment {
        let Admission { guard, grant, expected_delivery, warnings } = admission;
        self.alerts.raise_alerts(warnings);

        let payment_id = guard.payment_id;
        let replacement_credential = match &grant {
            AdmissionGrant::ResendOriginal(credential) => Some(credential.clone()),
            AdmissionGrant::New(..) | AdmissionGrant::AlreadyCounted => None,
        };
        // A reported charge applies to this payment only if the request carries this payment's own authorization.
        let trusts_reported_charge =
            self.input.payment.scheme == "upto" && replacement_credential.is_none() && self.is_host_trusted();
        let mut permit = Permit::new(Some((self.ledger, guard)), replacement_credential, expected_delivery);
        permit.trusts_reported_charge = trusts_reported_charge;
        permit.is_delivered_by_status = tempo::is_delivered_by_status(&self.input);
        AdmittedPayment { payment_id, grant, permit }
    }

    fn is_host_trusted(&self) -> bool {
        let policy = &self.context.config.policy;
        let origin = &self.context.request.origin;
        let facts = DecisionFacts { is_spoofable: policy.network.is_spoofable(origin), ..DecisionFacts::default() };
        classify_host(origin.host(), policy, &facts) == TrustTier::Trusted
    }
}
