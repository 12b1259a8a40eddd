//! Handles a refusal: requests the owner's approval and waits for it, records the refusal, and suggests alternatives.

use std::{sync::Arc, time::Duration};

use alloy_primitives::B256;
use jiff::Timestamp;
use sentinel_core::{
    money::Usd,
    payment::PaymentTerms,
    policy::EnforcementMode,
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::{
    Durability, JOB_TIMEOUT, LedgerJob, LedgerState, LedgerTransaction, RequestInfo, SqlResult,
    approvals::MAX_PENDING_PER_AGENT,
};
use tokio::time::Instant;

use super::{
    AdmissionController, DisconnectProbe, Permit,
    decision_log::{self, RefusalAction},
    simulator::{self, ServiceSuggestion},
};
use crate::alert::{Alert, ApprovalAlert};

/// The owner responds through the ledger, from another process, so the ledger is polled.
const APPROVAL_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A refusal is sent without alternatives if computing them takes longer than this.
const ALTERNATIVES_TIMEOUT: Duration = Duration::from_secs(2);

/// A refusal, with the amount of the refused payment.
pub(super) struct PricedRefusal {
    pub refusal: Box<Refusal>,
    /// The amount of the refused payment, if it is known.
    pub amount: Option<Usd>,
    /// Set if the owner can approve the payment and `refusal` has no approval id yet.
    pub approval_draft: Option<Box<ApprovalDraft>>,
}

impl PricedRefusal {
    pub(super) fn new(refusal: Refusal, amount: Option<Usd>) -> Self {
        Self { refusal: Box::new(refusal), amount, approval_draft: None }
    }

    /// The ledger's error names a path, so it goes to the owner's log and not to the agent.
    pub(super) fn ledger_unavailable(amount: Option<Usd>) -> Self {
        let message = "The ledger cannot record payments now, so none is let through.";
        Self::new(RefusalCode::LedgerUnavailable.with_message(message), amount)
    }
}

/// What is needed to request the owner's approval of a refused payment.
pub(super) struct ApprovalDraft {
    pub terms: PaymentTerms,
    /// The hash of the request and the terms, under which the approval is stored.
    pub binding: B256,
    /// The id of the request that is already pending for the payment.
    pub pending_id: Option<String>,
}

/// The result of [`ApprovalDraft::submit`].
pub(super) enum ApprovalSubmission {
    Created(String),
    /// A concurrent request for the same payment created the one with this id.
    Existing(String),
    TooManyPending,
}

impl ApprovalDraft {
    /// Creates the approval request for the `refusal` of `request`, unless one exists.
    pub(super) fn submit(
        &self,
        transaction: &LedgerTransaction,
        request: &RequestInfo,
        refusal: &Refusal,
        now: Timestamp,
        expires_at: Timestamp,
    ) -> SqlResult<ApprovalSubmission> {
        let state = transaction.read_state(|state| state.request_approvals(self.binding))?;
        if let Some(existing) = state.find_approval_request(request, &self.terms, self.binding, now) {
            return Ok(ApprovalSubmission::Existing(existing.id.clone()));
        }
        let id = transaction.insert_approval_request(request, &self.terms, self.binding, refusal, now, expires_at)?;
        Ok(id.map_or(ApprovalSubmission::TooManyPending, ApprovalSubmission::Created))
    }
}

/// Whether a refusal stops its request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Enforcement {
    Enforced,
    /// Monitor mode forwards the request.
    Overridden,
}

impl AdmissionController {
    /// Records the `refusal` of a payment that cannot be priced. Returns a permit instead of it in monitor mode, unless
    /// payments are paused.
    pub(crate) async fn handle_unpriced_payment(
        &self,
        request: &Arc<RequestInfo>,
        refusal: Refusal,
    ) -> Result<Permit, Refusal> {
        let is_overridden = self.policy.load_latest().await.policy.mode == EnforcementMode::Monitor
            && self.read_pause_state().await == Some(false);
        if is_overridden {
            self.record_refusal(request, None, refusal, Enforcement::Overridden).await;
            return Ok(Permit::new(None, None, None));
        }
        Err(self.record_refusal(request, None, refusal, Enforcement::Enforced).await)
    }

    /// Returns whether payments are paused, or `None` if the ledger fails or exceeds [`JOB_TIMEOUT`].
    async fn read_pause_state(&self) -> Option<bool> {
        let query = self.ledger.write(Durability::Unsynced, |transaction| transaction.is_paused());
        tokio::time::timeout(JOB_TIMEOUT, query).await.ok()?.ok()
    }

    /// Repeats `attempt` while it requires approval and the owner may still respond in time. Records a final refusal.
    pub(super) async fn wait_for_approval<T, F>(
        &self,
        request: &Arc<RequestInfo>,
        disconnect_probe: Option<&DisconnectProbe>,
        attempt: impl Fn() -> F,
    ) -> Result<T, Refusal>
    where
        F: Future<Output = Result<T, PricedRefusal>>,
    {
        let start_time = Instant::now();
        let mut waiter_slot = None;
        let mut logged_approval_id = None;
        let (refusal, amount) = loop {
            let PricedRefusal { refusal, amount, .. } = match attempt().await {
                Ok(value) => return Ok(value),
                Err(refusal) => self.assign_approval_id(request, refusal).await,
            };
            let timeout = self.policy.current().policy.payments.approval_wait.duration();
            if !refusal.requires_approval() || start_time.elapsed() >= timeout || self.shutdown.is_cancelled() {
                break (refusal, amount);
            }
            waiter_slot = waiter_slot.or_else(|| self.approval_waiters.try_acquire().ok());
            if waiter_slot.is_none() {
                break (refusal, amount);
            }

            if logged_approval_id != refusal.approval_id {
                decision_log::log_refusal(RefusalAction::Hold, request, amount, &refusal);
                logged_approval_id.clone_from(&refusal.approval_id);
            }
            tokio::time::sleep(APPROVAL_POLL_INTERVAL).await;
            // The approval is kept for the client's retry, rather than used for a response that nobody would read.
            if disconnect_probe.is_some_and(|is_disconnected| is_disconnected()) {
                break (refusal, amount);
            }
        };
        drop(waiter_slot);
        Err(self.record_refusal(request, amount, *refusal, Enforcement::Enforced).await)
    }

    /// Gives a refusal that requires approval the id of its pending request, and creates that if there is none.
    pub(super) async fn assign_approval_id(&self, request: &Arc<RequestInfo>, priced: PricedRefusal) -> PricedRefusal {
        let PricedRefusal { refusal, amount, approval_draft } = priced;
        let mut refusal = *refusal;
        let Some(mut draft) = approval_draft else { return PricedRefusal::new(refusal, amount) };
        let submission = match draft.pending_id.take() {
            Some(id) => Some(ApprovalSubmission::Existing(id)),
            None => self.submit_approval_request(request.clone(), refusal.clone(), *draft).await,
        };
        match submission {
            Some(ApprovalSubmission::Created(id) | ApprovalSubmission::Existing(id)) => refusal.approval_id = Some(id),
            Some(ApprovalSubmission::TooManyPending) => {
                let message = format!("This agent already has {MAX_PENDING_PER_AGENT} requests waiting for the owner.");
                refusal = RefusalCode::TooManyApprovalRequests.with_message(message);
            }
            None => return PricedRefusal::ledger_unavailable(amount),
        }
        PricedRefusal::new(refusal, amount)
    }

    /// Submits `draft`, and alerts the owner to a new request. Returns `None` if the ledger fails or exceeds
    /// [`JOB_TIMEOUT`].
    async fn submit_approval_request(
        &self,
        request: Arc<RequestInfo>,
        refusal: Refusal,
        draft: ApprovalDraft,
    ) -> Option<ApprovalSubmission> {
        let ledger = self.ledger.clone();
        let alerts = self.alerts.clone();
        let now = ledger.clock().now();
        let expires_at = self.policy.current().policy.payments.approval_expiry.add_to(now);
        let agent = request.principal.agent.clone();
        let target = format!("{}{}", request.origin.host(), request.to_redacted_path());
        let amount = draft.terms.to_usd();
        let reason = refusal.message.clone();
        let submit =
            move |transaction: &LedgerTransaction| draft.submit(transaction, &request, &refusal, now, expires_at);
        // A spawned task raises the alert even if the client disconnects or the timeout expires meanwhile.
        let task = tokio::spawn(async move {
            let submission = ledger.write(Durability::Unsynced, submit).await.ok()?;
            if let ApprovalSubmission::Created(id) = &submission {
                let alert = ApprovalAlert { id: id.clone(), agent, target, amount, reason, expires_at };
                alerts.raise_alerts([Alert::ApprovalRequest(alert)]);
            }
            Some(submission)
        });
        tokio::time::timeout(JOB_TIMEOUT, task).await.ok()?.ok()?
    }

    /// Logs and records the `refusal` of a payment of `amount`, and returns it with the services that the agent could
    /// use instead.
    pub(super) async fn record_refusal(
        &self,
        request: &Arc<RequestInfo>,
        amount: Option<Usd>,
        mut refusal: Refusal,
        enforcement: Enforcement,
    ) -> Refusal {
        let mut job = RefusalJob { request: request.clone(), amount, refusal: refusal.clone() };
        if enforcement == Enforcement::Overridden {
            decision_log::log_refusal(RefusalAction::Override, request, amount, &refusal);
            job.refusal.message.push_str(" Monitor mode forwarded it.");
        } else {
            decision_log::log_refusal(RefusalAction::Refuse, request, amount, &refusal);
            request.principal.count_refusal(request.origin.host(), &refusal);
        }
        // The ledger has already failed for this request, so the agent does not wait for it again.
        if refusal.code == RefusalCode::LedgerUnavailable {
            self.ledger.enqueue_job(job);
            return refusal;
        }

        // The ledger's writer thread already logs failures.
        let has_category = self.ledger.run_job(Durability::Unsynced, job).await.unwrap_or(false);
        // Another seller does not help with a purchase that was paid for, or with a payment that could not be decoded.
        let is_seller_specific = amount.is_some() && refusal.code != RefusalCode::PaymentUnresolved;
        if has_category && is_seller_specific && enforcement == Enforcement::Enforced {
            refusal.alternatives = self.describe_alternatives(request.clone()).await;
        }
        refusal
    }

    /// Returns a line for each alternative to `request`. They are computed on a snapshot, without the write lock.
    async fn describe_alternatives(&self, request: Arc<RequestInfo>) -> Vec<String> {
        let config = Arc::clone(&self.policy.current());
        let now = self.ledger.clock().now();
        let suggestions = self.ledger.try_read(ALTERNATIVES_TIMEOUT, move |transaction| {
            let RequestInfo { principal, origin, path, .. } = &*request;
            simulator::find_alternative_services(transaction, &config.policy, principal, origin, path, now)
        });
        let describe = |ServiceSuggestion { url, price, score }| format!("{url} at {price} USD, RouteScore {score}");
        suggestions.await.into_iter().flatten().map(describe).collect()
    }
}

/// Records a refusal, and returns whether its request has a category in the catalog, in which there may be alternatives.
struct RefusalJob {
    request: Arc<RequestInfo>,
    amount: Option<Usd>,
    refusal: Refusal,
}

impl LedgerJob for RefusalJob {
    type Decision = bool;
    type Output = bool;

    fn request_rows(&mut self, state: &mut LedgerState, _now: Timestamp) {
        state.request_listing(&self.request.origin, &self.request.path);
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> bool {
        state.record_refusal(&self.request, self.amount, &self.refusal, now);
        state.find_listing(&self.request.origin, &self.request.path).category.is_some()
    }

    fn finish(self, has_category: bool) -> bool {
        has_category
    }
}
