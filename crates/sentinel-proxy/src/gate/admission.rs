//! Decides on a signed payment against the ledger's state: whether it is new, whether it is a retry, and whether it
//! may be sent.

use std::sync::Arc;

use alloy_primitives::B256;
use sentinel_core::{
    decide::{AllowReason, ApprovalReason, PolicyVerdict},
    money::Usd,
    payment::{Payment, PaymentTerms, credential::PaymentCredential, tempo::TempoOperation},
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::{
    LedgerState, RequestInfo,
    approval_binding::compute_binding,
    catalog::CatalogListing,
    channels::ChannelTotalsUpdate,
    payees::{PayeeKey, PayeeStatus},
    purchase_locks::PurchaseKey,
    reservations::{CountedPayment, Reservation},
    totals::to_utc_date,
};

use super::{
    budget_warnings::CountedSpend,
    delivery::ExpectedDelivery,
    evaluation::{DecisionContext, PaymentCandidate, PolicyEvaluation, UndeliveredPayment, is_monitor_override},
    in_flight::{DisconnectProbe, InFlightGuard, RetryState},
    received_payments::is_facilitator_call,
    refusals::PricedRefusal,
    tempo,
};
use crate::alert::Alert;

/// A decoded payment, with everything that is known about it without the ledger.
pub(crate) struct AdmissionInput {
    pub payment: Payment,
    pub credential: PaymentCredential,
    pub purchase: PurchaseKey,
    /// The price in its challenge.
    pub quoted_price: Option<Usd>,
    /// The response type that its challenge advertised.
    pub mime_type: Option<String>,
    /// A reason to refuse it that does not depend on the ledger.
    pub precheck_refusal: Option<Refusal>,
    pub disconnect_probe: Option<DisconnectProbe>,
    /// The request to the RPC node, if the client submits (pushes) a Tempo transfer itself and it is evaluated as a
    /// payment to its seller.
    pub node_request: Option<Arc<RequestInfo>>,
}

impl AdmissionInput {
    /// Returns the content hash by which earlier payments are matched. An RPC node does not receive the purchase's
    /// body, so a transfer that is sent to one may be a retry of any purchase at the seller's URL.
    fn get_content_hash(&self) -> Option<B256> {
        self.node_request.is_none().then_some(self.purchase.content_hash)
    }

    /// Returns whether the payment belongs to an MPP session, which pays with vouchers on a payment channel.
    fn is_session(&self) -> bool {
        self.payment.scheme == "session"
    }

    /// Returns the price that the payment must not exceed. A session's challenge quotes one unit, and one voucher may
    /// pay for many.
    fn get_price_ceiling(&self) -> Option<Usd> {
        if self.is_session() { None } else { self.quoted_price }
    }
}

/// What to do about an undelivered payment for the same purchase.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RetryAction {
    ResendOriginal,
    RequestApproval,
}

pub(super) enum AdmissionOutcome {
    Granted(Box<Admission>),
    /// An earlier authorization is being resent, and its outcome decides this payment.
    RetryInProgress,
    /// A seller passes the counted payment with this id to a facilitator, which is not a delivery.
    FacilitatorSettlement(i64),
    Refused(PricedRefusal),
}

pub(super) struct Admission {
    pub guard: InFlightGuard,
    pub grant: AdmissionGrant,
    /// `None` if the outcome must not affect the seller's score.
    pub expected_delivery: Option<ExpectedDelivery>,
    /// The budget warnings to raise if the transaction commits.
    pub warnings: Vec<Alert>,
}

pub(super) enum AdmissionGrant {
    /// The payment was counted for this amount. A verdict that is a refusal was overridden by monitor mode.
    New(Usd, PolicyVerdict),
    /// The same authorization was counted before.
    AlreadyCounted,
    /// This earlier authorization is sent instead.
    ResendOriginal(PaymentCredential),
}

impl AdmissionOutcome {
    /// Returns the grant of a request that adds nothing to the spend.
    fn grant_repeat(guard: InFlightGuard, grant: AdmissionGrant) -> Self {
        Self::Granted(Box::new(Admission { guard, grant, expected_delivery: None, warnings: Vec::new() }))
    }
}

/// How a payment relates to those in the ledger.
pub(super) enum PaymentClass {
    Counted(CountedPayment),
    New(Box<NewPayment>),
}

pub(super) struct NewPayment {
    /// The terms to count. On a payment channel, their amount is the increase in what the payer could be charged.
    terms: PaymentTerms,
    channel_update: Option<ChannelTotalsUpdate>,
    /// Whether it adds nothing to the spend.
    is_free: bool,
    purchase: PurchaseKey,
    undelivered_payments: Vec<UndeliveredPayment>,
    /// A reason to require approval whatever the amount is.
    approval_reason: Option<ApprovalReason>,
    /// The hash of the request and the terms, under which the payment's approvals are stored.
    approval_binding: B256,
}

impl DecisionContext<'_> {
    /// Requests the rows that the admission of `input` reads, assuming that it is not a retry and not on a channel.
    pub(super) fn request_admission(&self, state: &mut LedgerState, input: &AdmissionInput) {
        let payment = &input.payment;
        let approval_reason = ApprovalReason::new(None, payment.unpriced_effects.clone());
        let approval_binding = compute_binding(self.request, &payment.terms, approval_reason.as_ref());
        self.request_evaluation(state, &payment.terms, approval_binding);
        state.request_counted_payment(payment);
        state.request_channel(payment);
        state.request_purchase_locks(tempo::identify_purchase(input).request_hash, input.get_content_hash());
        state.request_listing(&self.request.origin, &self.request.path);
        state.request_reservation(self.get_carrying_request(input), self.now);
    }

    /// Classifies `input`, and requests its approvals, whose key depends on earlier payments.
    pub(super) fn classify_payment(&self, state: &mut LedgerState, input: &AdmissionInput) -> PaymentClass {
        let payment = &input.payment;
        if let Some(counted_payment) = state.find_counted_payment(payment) {
            return PaymentClass::Counted(counted_payment.clone());
        }
        let channel_update = state.compute_channel_update(payment);
        let mut terms = payment.terms.clone();
        if let Some(update) = &channel_update {
            terms.atomic_amount = update.exposure_increase();
        }

        let purchase = tempo::identify_purchase(input);
        let undelivered_payments =
            self.find_undelivered_payments(state, purchase.request_hash, input.get_content_hash());
        let unresolved_payment_id = undelivered_payments.first().map(|undelivered| undelivered.payment_id);
        let approval_reason = ApprovalReason::new(unresolved_payment_id, payment.unpriced_effects.clone());
        let approval_binding = compute_binding(self.request, &terms, approval_reason.as_ref());
        state.request_approvals(approval_binding);
        PaymentClass::New(Box::new(NewPayment {
            terms,
            is_free: tempo::is_payment_free(payment, channel_update.as_ref()),
            channel_update,
            purchase,
            undelivered_payments,
            approval_reason,
            approval_binding,
        }))
    }

    /// Decides on `input`, and records it in `state` if it may be sent.
    pub(super) fn admit_payment(
        &self,
        state: &mut LedgerState,
        input: &AdmissionInput,
        class: PaymentClass,
        retry_action: RetryAction,
    ) -> AdmissionOutcome {
        let new_payment = match class {
            PaymentClass::Counted(counted_payment) => {
                return self.admit_counted_payment(state, input, &counted_payment);
            }
            PaymentClass::New(new_payment) => new_payment,
        };
        let evaluation = self.evaluate_new_payment(state, input, &new_payment);
        let is_refused = evaluation.verdict.as_ref().is_err_and(|refusal| !is_monitor_override(self.policy, refusal));
        if !is_refused {
            return AdmissionOutcome::Granted(Box::new(self.reserve_payment(state, input, &new_payment, evaluation)));
        }
        // A retry costs nothing, so it proceeds even if the first payment used up the budget or the approval.
        if retry_action == RetryAction::ResendOriginal
            && let Some(outcome) = self.try_resend_original(state, input, &new_payment.undelivered_payments)
        {
            return outcome;
        }
        AdmissionOutcome::Refused(evaluation.into_refusal(&new_payment.terms))
    }

    fn evaluate_new_payment(
        &self,
        state: &LedgerState,
        input: &AdmissionInput,
        new_payment: &NewPayment,
    ) -> PolicyEvaluation {
        let NewPayment { terms, channel_update, .. } = new_payment;
        let candidate = PaymentCandidate {
            terms,
            valid_before: input.payment.valid_before,
            quoted_price: input.get_price_ceiling(),
            voucher_increase: channel_update
                .as_ref()
                .map(|update| terms.asset.convert_to_usd(update.voucher_increase())),
            approval_reason: new_payment.approval_reason.clone(),
            approval_binding: new_payment.approval_binding,
        };
        let mut evaluation = self.evaluate_policy(state, candidate);
        if new_payment.is_free {
            let refusal = self.find_resend_refusal(state, tempo::get_counted_precheck_refusal(input));
            evaluation.verdict = refusal.map_or(Ok(AllowReason::NoCharge), Err);
            evaluation.approval = None;
        } else if let Some(refusal) = &input.precheck_refusal
            && !evaluation.is_refused_with(RefusalCode::Paused)
        {
            evaluation.verdict = Err(refusal.clone());
        }
        evaluation
    }

    /// Returns the outcome if the authorization of one of `undelivered_payments` is resent instead of `input`.
    fn try_resend_original(
        &self,
        state: &mut LedgerState,
        input: &AdmissionInput,
        undelivered_payments: &[UndeliveredPayment],
    ) -> Option<AdmissionOutcome> {
        if !tempo::is_replaceable(input) || self.find_resend_refusal(state, input.precheck_refusal.clone()).is_some() {
            return None;
        }
        let original = self.find_undelivered_for_target(undelivered_payments)?;
        match original.retry_state {
            RetryState::InProgress => Some(AdmissionOutcome::RetryInProgress),
            RetryState::Resendable => {
                let (guard, credential) =
                    self.in_flight.register_retry(original.payment_id, input.disconnect_probe.clone())?;
                state.increment_send_count(original.payment_id);
                Some(AdmissionOutcome::grant_repeat(guard, AdmissionGrant::ResendOriginal(credential)))
            }
            RetryState::Unresolved => None,
        }
    }

    /// Counts an allowed payment, and locks its purchase.
    fn reserve_payment(
        &self,
        state: &mut LedgerState,
        input: &AdmissionInput,
        new_payment: &NewPayment,
        evaluation: PolicyEvaluation,
    ) -> Admission {
        let Self { policy, request, now, .. } = *self;
        let PolicyEvaluation { verdict, approval, payee_status, mandate_ids, .. } = evaluation;
        let payment = &input.payment;
        let terms = &new_payment.terms;
        let amount = terms.to_usd();
        let used_approval = if verdict.is_ok() { approval } else { None };
        let reservation = Reservation {
            request: self.get_carrying_request(input),
            payment,
            terms,
            verdict: &verdict,
            approval_id: used_approval.as_ref().map(|approval| approval.id.as_str()),
            mandate_ids: &mandate_ids,
        };
        let payment_id = state.reserve_payment(reservation, now);
        if let Some(approval) = used_approval {
            state.consume_approval(approval, amount);
        }

        // Allowing this payment accepts the risk of paying twice, so the payments that it supersedes are unlocked.
        for superseded in new_payment.undelivered_payments.iter().filter(|undelivered| undelivered.is_superseded) {
            state.release_purchase_lock(superseded.payment_id);
        }
        let instance_id = &self.in_flight.instance_id;
        state.acquire_purchase_lock(payment_id, new_payment.purchase, instance_id, payment.valid_before, now);
        if let Some(update) = &new_payment.channel_update {
            state.apply_channel_update(payment_id, self.get_carrying_request(input), payment, update);
        }
        if payee_status != PayeeStatus::Known && payment.scheme != "unpriced" && !new_payment.is_free {
            state.pin_payee(PayeeKey::new(request.origin.host(), &terms.asset.network, &terms.pay_to), payment_id);
        }

        let spend = CountedSpend { state, policy, principal: &request.principal, amount, day: to_utc_date(now) };
        Admission {
            guard: self.register_request(payment_id, input),
            expected_delivery: self.build_expected_delivery(state, input, new_payment),
            warnings: spend.find_payment_warnings(&verdict),
            grant: AdmissionGrant::New(amount, verdict),
        }
    }

    /// Returns what the seller advertised, or `None` if the response must not affect the seller's score.
    fn build_expected_delivery(
        &self,
        state: &LedgerState,
        input: &AdmissionInput,
        new_payment: &NewPayment,
    ) -> Option<ExpectedDelivery> {
        let RequestInfo { origin, path, .. } = self.request;
        let NewPayment { terms, channel_update, .. } = new_payment;
        let payment = &input.payment;
        // An RPC node is not a seller, and the response of a spoofable host may come from an attacker.
        let is_sale = payment.protocol != "rpc" && !self.policy.network.is_spoofable(origin);
        let is_spendable = payment.valid_before.is_none_or(|deadline| deadline > self.now.as_second().cast_unsigned());
        let billed_atomic = channel_update.as_ref().map_or(terms.atomic_amount, ChannelTotalsUpdate::voucher_increase);
        // The Tempo operations `Proof`, `TopUp` and `Close` do not buy a response.
        let buys_nothing = billed_atomic.is_zero() && (input.is_session() || new_payment.is_free);
        if !is_sale || !is_spendable || buys_nothing {
            return None;
        }

        // The catalog lists the price of a whole response, which does not apply to a session's voucher.
        let listing = if input.is_session() { CatalogListing::default() } else { state.find_listing(origin, path) };
        Some(ExpectedDelivery {
            host: origin.host().to_string(),
            asset: terms.asset.clone(),
            usd: terms.asset.convert_to_usd(billed_atomic),
            is_metered: payment.scheme == "upto",
            mime_type: input.mime_type.clone().or(listing.mime_type),
            listed_price: listing.price,
            quoted_price: input.get_price_ceiling(),
        })
    }

    /// Admits `input` without counting it, since the ledger already has it as `counted_payment`.
    fn admit_counted_payment(
        &self,
        state: &mut LedgerState,
        input: &AdmissionInput,
        counted_payment: &CountedPayment,
    ) -> AdmissionOutcome {
        let payment = &input.payment;
        let CountedPayment { id, host, port, .. } = counted_payment;
        let endpoint = &self.request.origin.endpoint;
        let is_different_endpoint = *host != endpoint.host.to_string() || *port != endpoint.port;
        let is_settlement = is_different_endpoint && is_facilitator_call(self.request, &input.credential);
        let precheck_refusal =
            if is_different_endpoint && !is_settlement && !tempo::may_change_host(payment, counted_payment) {
                let message = format!("This authorization was already sent to {host}:{port}, as payment {id}.");
                Some(RefusalCode::AuthorizationReused.with_message(message))
            } else {
                tempo::get_counted_precheck_refusal(input)
            };
        if let Some(refusal) = self.find_resend_refusal(state, precheck_refusal) {
            return AdmissionOutcome::Refused(PricedRefusal::new(refusal, Some(payment.terms.to_usd())));
        }
        if is_settlement {
            return AdmissionOutcome::FacilitatorSettlement(*id);
        }

        state.increment_send_count(*id);
        // The RPC node's response released the transfer's purchase lock, but only the seller's response is a delivery.
        if TempoOperation::from_payment(payment) == Some(TempoOperation::Hash) {
            state.acquire_purchase_lock(*id, input.purchase, &self.in_flight.instance_id, None, self.now);
        }
        AdmissionOutcome::grant_repeat(self.register_request(*id, input), AdmissionGrant::AlreadyCounted)
    }

    /// Returns the request that carries `input`, under which the payment is recorded.
    fn get_carrying_request<'r>(&'r self, input: &'r AdmissionInput) -> &'r RequestInfo {
        input.node_request.as_deref().unwrap_or(self.request)
    }

    fn register_request(&self, payment_id: i64, input: &AdmissionInput) -> InFlightGuard {
        let AdmissionInput { credential, payment, disconnect_probe, .. } = input;
        self.in_flight.register_payment(
            payment_id,
            credential,
            payment.valid_before,
            disconnect_probe.clone(),
            self.now,
        )
    }
}
