//! Evaluates the policy for one request against the ledger's state, for admission and for offer filtering.

use std::sync::Arc;

use alloy_primitives::B256;
use jiff::Timestamp;
use sentinel_config::ResolvedConfig;
use sentinel_core::{
    catalog::is_testnet,
    decide::{
        AllowReason, ApprovalReason, DecisionFacts, PaymentProposal, PolicyVerdict, decide_payment, get_decision,
    },
    money::Usd,
    payment::{
        PaymentTerms,
        purchase::{PurchaseId, PurchaseMatch},
    },
    policy::{EnforcementMode, Policy},
    refusal::{PolicyDecision, Refusal, RefusalCode},
};
use sentinel_ledger::{
    LedgerState, RequestInfo,
    approvals::{ApprovalRequest, ApprovalState},
    payees::PayeeStatus,
};

use super::{
    compute_target_hash,
    decision_inputs::{DecisionInputs, PaymentDestination, compute_decision_inputs, request_decision_inputs},
    in_flight::{InFlightPayments, RetryState},
    refusals::{ApprovalDraft, PricedRefusal},
};

/// The owned values from which a queued ledger job builds a [`DecisionContext`].
pub(super) struct JobContext {
    pub config: Arc<ResolvedConfig>,
    pub in_flight: Arc<InFlightPayments>,
    pub request: Arc<RequestInfo>,
}

impl JobContext {
    pub(super) fn to_decision_context(&self, now: Timestamp) -> DecisionContext<'_> {
        DecisionContext { policy: &self.config.policy, in_flight: &self.in_flight, request: &self.request, now }
    }
}

/// Everything other than the ledger's state that the decisions on one request depend on.
pub(super) struct DecisionContext<'a> {
    pub policy: &'a Policy,
    pub in_flight: &'a Arc<InFlightPayments>,
    pub request: &'a RequestInfo,
    pub now: Timestamp,
}

/// A signed payment or an offer, to be evaluated.
pub(super) struct PaymentCandidate<'a> {
    pub terms: &'a PaymentTerms,
    /// The authorization's deadline in Unix seconds.
    pub valid_before: Option<u64>,
    pub quoted_price: Option<Usd>,
    /// On a payment channel, how much this voucher adds to the previous one.
    pub voucher_increase: Option<Usd>,
    /// A reason to require approval whatever the amount is.
    pub approval_reason: Option<ApprovalReason>,
    /// The lookup key of its approvals. Their rows must have been requested from the ledger state.
    pub approval_binding: B256,
}

pub(super) struct PolicyEvaluation {
    pub verdict: PolicyVerdict,
    /// The approval or allowance that an allowed payment uses, or the request that is pending for a refused one.
    pub approval: Option<ApprovalRequest>,
    pub payee_status: PayeeStatus,
    /// The ids of the mandates that the payment counts against.
    pub mandate_ids: Vec<String>,
    /// The lookup key of the payment's approvals.
    approval_binding: B256,
}

impl PolicyEvaluation {
    pub(super) fn is_refused_with(&self, code: RefusalCode) -> bool {
        self.verdict.as_ref().is_err_and(|refusal| refusal.code == code)
    }

    /// Returns the refusal of the payment with `terms`. The verdict must be a refusal.
    pub(super) fn into_refusal(self, terms: &PaymentTerms) -> PricedRefusal {
        let refusal = self.verdict.expect_err("the verdict is a refusal");
        let approval_draft = refusal.requires_approval().then(|| {
            let pending_id = self.approval.map(|approval| approval.id);
            Box::new(ApprovalDraft { terms: terms.clone(), binding: self.approval_binding, pending_id })
        });
        PricedRefusal { approval_draft, ..PricedRefusal::new(refusal, Some(terms.to_usd())) }
    }
}

/// A payment that was sent and whose purchase was not delivered. The sort order is that of [`RetryState`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UndeliveredPayment {
    pub retry_state: RetryState,
    pub payment_id: i64,
    /// The hash of the origin and the path that it was sent to.
    pub target_hash: B256,
    /// Whether admitting the new payment releases its lock. A payment with a `PurchaseId::Uncertain` does not
    /// supersede one with a `PurchaseId::Certain`.
    pub is_superseded: bool,
}

/// Returns whether monitor mode overrides `refusal`. A pause stops payments in every mode.
pub(super) fn is_monitor_override(policy: &Policy, refusal: &Refusal) -> bool {
    policy.mode == EnforcementMode::Monitor && refusal.code != RefusalCode::Paused
}

impl DecisionContext<'_> {
    /// Requests the rows that [`evaluate_policy`](Self::evaluate_policy) reads for `terms` and `approval_binding`.
    pub(super) fn request_evaluation(&self, state: &mut LedgerState, terms: &PaymentTerms, approval_binding: B256) {
        let principal = &self.request.principal;
        request_decision_inputs(state, self.policy, principal, self.build_destination(terms), self.now);
        state.request_approvals(approval_binding);
        state.request_allowances(&principal.agent, self.now);
    }

    /// Decides on `candidate`, taking the owner's approvals, allowances and denials into account.
    pub(super) fn evaluate_policy(&self, state: &LedgerState, candidate: PaymentCandidate) -> PolicyEvaluation {
        let Self { policy, request, now, .. } = *self;
        let PaymentCandidate { terms, valid_before, quoted_price, voucher_increase, approval_reason, approval_binding } =
            candidate;
        let proposal = self.build_proposal(terms.to_usd(), valid_before, quoted_price);
        let destination = self.build_destination(terms);
        let DecisionInputs { facts, payee_status, mandate_ids, .. } =
            compute_decision_inputs(state, policy, &request.principal, destination, proposal.amount, now);
        let mut facts = DecisionFacts { voucher_increase, approval_reason, ..facts };
        let verdict = decide_payment(&proposal, policy, &facts, now);
        let mut evaluation = PolicyEvaluation { verdict, approval: None, payee_status, mandate_ids, approval_binding };
        if get_decision(&evaluation.verdict) == PolicyDecision::Block {
            return evaluation;
        }

        let approval = state.find_approval_request(request, terms, approval_binding, now);
        if let Some(ApprovalRequest { state: ApprovalState::Denied, id, .. }) = approval {
            let message = format!("The owner denied request {id} for this payment.");
            evaluation.verdict = Err(RefusalCode::ApprovalDenied.with_message(message));
            return evaluation;
        }
        // A payment that is already allowed does not consume an approval.
        if evaluation.verdict.is_ok() {
            return evaluation;
        }

        let allowance = state.find_allowance(proposal.agent, proposal.host, &terms.pay_to, now);
        facts.is_approved = approval.is_some_and(|approval| approval.state == ApprovalState::Approved);
        facts.allowance = allowance.and_then(ApprovalRequest::get_allowance);
        evaluation.verdict = decide_payment(&proposal, policy, &facts, now);
        evaluation.approval =
            if evaluation.verdict == Ok(AllowReason::Allowance) { allowance } else { approval }.cloned();
        evaluation
    }

    /// Returns the undelivered payments that lock the purchase with `request_hash` and `content_hash`, resendable
    /// first. If `content_hash` is `None`, every purchase with `request_hash` matches.
    pub(super) fn find_undelivered_payments(
        &self,
        state: &LedgerState,
        request_hash: B256,
        content_hash: Option<B256>,
    ) -> Vec<UndeliveredPayment> {
        let mut payments = Vec::new();
        for lock in state.list_purchase_locks(request_hash, content_hash, self.now) {
            let is_instance_alive = lock
                .instance_id
                .as_ref()
                .is_some_and(|instance_id| self.in_flight.is_instance_alive(instance_id, state.connected_instances()));
            let Some(retry_state) = self.in_flight.get_retry_state(&lock, is_instance_alive, self.now) else {
                continue;
            };
            let locked_hash = lock.purchase.content_hash;
            let is_same_purchase =
                content_hash.is_none_or(|hash| PurchaseId::compare_stored(hash, locked_hash) == PurchaseMatch::Same);
            payments.push(UndeliveredPayment {
                // An authorization is never sent with a request that may be for another purchase.
                retry_state: if is_same_purchase { retry_state } else { RetryState::Unresolved },
                payment_id: lock.payment_id,
                target_hash: lock.purchase.target_hash,
                is_superseded: is_same_purchase || PurchaseId::is_stored_uncertain(locked_hash),
            });
        }
        payments.sort();
        payments
    }

    /// Returns the first of `payments` that was sent to this request's target. On a route, the others were sent to
    /// other sellers.
    pub(super) fn find_undelivered_for_target<'p>(
        &self,
        payments: &'p [UndeliveredPayment],
    ) -> Option<&'p UndeliveredPayment> {
        let is_routed = self.request.route_hash.is_some();
        payments.iter().find(|payment| !is_routed || payment.target_hash == compute_target_hash(self.request))
    }

    /// Returns the refusal of a payment that adds nothing to the spend. No budget applies to it, but a pause, a denied
    /// host and `precheck_refusal` do.
    pub(super) fn find_resend_refusal(
        &self,
        state: &LedgerState,
        precheck_refusal: Option<Refusal>,
    ) -> Option<Refusal> {
        let facts = DecisionFacts { is_paused: state.is_paused(), ..DecisionFacts::default() };
        let verdict = decide_payment(&self.build_proposal(Usd::ZERO, None, None), self.policy, &facts, self.now);
        let block = verdict.err().filter(|refusal| refusal.decision() == PolicyDecision::Block);
        block.or(precheck_refusal).filter(|refusal| !is_monitor_override(self.policy, refusal))
    }

    fn build_proposal(
        &self,
        amount: Usd,
        valid_before: Option<u64>,
        quoted_amount: Option<Usd>,
    ) -> PaymentProposal<'_> {
        let agent = &self.request.principal.agent;
        PaymentProposal { agent, host: self.request.origin.host(), amount, valid_before, quoted_amount }
    }

    fn build_destination<'d>(&'d self, terms: &'d PaymentTerms) -> PaymentDestination<'d> {
        PaymentDestination {
            origin: &self.request.origin,
            path: &self.request.path,
            is_testnet: is_testnet(&terms.asset.network, &self.policy.assets),
            network: Some(&terms.asset.network),
            pay_to: Some(&terms.pay_to),
        }
    }
}
