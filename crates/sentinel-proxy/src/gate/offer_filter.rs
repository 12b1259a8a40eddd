//! Removes the offers that would be refused from a challenge, so that an agent does not sign them.
//!
//! Each offer is evaluated as if it were signed now. Nothing is reserved, and no approval is used.

use std::{mem, sync::Arc};

use alloy_primitives::B256;
use jiff::Timestamp;
use sentinel_core::{decide::get_decision, payment::challenge::Offer, policy::EnforcementMode, refusal::Refusal};
use sentinel_ledger::{Durability, LedgerJob, LedgerState, RequestInfo, approval_binding::compute_binding};

use super::{
    AdmissionController, ParsedOffers, compute_request_hash,
    evaluation::{JobContext, PaymentCandidate, PolicyEvaluation},
    refusals::PricedRefusal,
    tempo,
};

/// For each offer, whether it stays in the challenge, or the refusal if none does.
type OfferFilterResult = Result<Vec<bool>, PricedRefusal>;

impl AdmissionController {
    /// Returns for each of `offers` whether it may stay in the challenge to `request`. Refuses if none may, and then
    /// requests approval of the cheapest one that the owner could approve.
    pub(crate) async fn filter_offers(
        &self,
        request: &Arc<RequestInfo>,
        query: Option<&str>,
        offers: ParsedOffers,
    ) -> Result<Vec<bool>, Refusal> {
        let offers = self.record_offers(request, query, offers);
        self.wait_for_approval(request, None, || self.evaluate_offers(request, query, &offers)).await
    }

    /// Like [`filter_offers`](Self::filter_offers), but keeps all offers instead of refusing if none is allowed.
    pub(crate) async fn filter_offers_leniently(
        &self,
        request: &Arc<RequestInfo>,
        query: Option<&str>,
        offers: ParsedOffers,
    ) -> Vec<bool> {
        let offers = self.record_offers(request, query, offers);
        self.evaluate_offers(request, query, &offers).await.unwrap_or_else(|_| vec![true; offers.len()])
    }

    /// Returns what [`filter_offers`](Self::filter_offers) would, without recording anything or requesting approval.
    pub(crate) async fn preview_offers(
        &self,
        request: &Arc<RequestInfo>,
        query: Option<&str>,
        offers: ParsedOffers,
    ) -> Result<Vec<bool>, Refusal> {
        self.evaluate_offers(request, query, &Arc::new(offers)).await.map_err(|priced| *priced.refusal)
    }

    /// Caches the `offers` in the challenge to `request`, so that a payment can be checked against them.
    pub(crate) fn record_offers(
        &self,
        request: &RequestInfo,
        query: Option<&str>,
        offers: ParsedOffers,
    ) -> Arc<ParsedOffers> {
        let priced_offers: Vec<_> = offers.iter().flatten().collect();
        self.offer_cache.insert_offers(request, query, &priced_offers);
        for offer in priced_offers {
            self.tempo_challenges.record_offer(request, query, offer);
        }
        Arc::new(offers)
    }

    async fn evaluate_offers(
        &self,
        request: &Arc<RequestInfo>,
        query: Option<&str>,
        offers: &Arc<ParsedOffers>,
    ) -> OfferFilterResult {
        let config = self.policy.load_latest().await;
        if config.policy.mode == EnforcementMode::Monitor {
            return Ok(vec![true; offers.len()]);
        }
        let job = OfferFilterJob {
            context: self.build_job_context(config, request),
            request_hash: compute_request_hash(request, query),
            bindings: offers.iter().flatten().map(|offer| compute_binding(request, &offer.terms, None)).collect(),
            offers: offers.clone(),
            evaluations: Vec::new(),
        };
        let result = self.ledger.run_job(Durability::Unsynced, job).await;
        result.unwrap_or_else(|_| Err(PricedRefusal::ledger_unavailable(None)))
    }
}

struct OfferFilterJob {
    context: JobContext,
    request_hash: B256,
    offers: Arc<ParsedOffers>,
    /// The approval binding of each priced offer.
    bindings: Vec<B256>,
    /// For each priced offer, the evaluation that refuses it, or `None` if it may stay.
    evaluations: Vec<Option<PolicyEvaluation>>,
}

impl OfferFilterJob {
    /// Returns the evaluation that refuses `offer`, or `None` if it may stay.
    fn evaluate_offer(
        &self,
        state: &LedgerState,
        offer: &Offer,
        approval_binding: B256,
        now: Timestamp,
    ) -> Option<PolicyEvaluation> {
        let context = self.context.to_decision_context(now);
        let candidate = PaymentCandidate {
            terms: &offer.terms,
            valid_before: offer.max_timeout_seconds.map(|seconds| seconds.saturating_add_signed(now.as_second())),
            quoted_price: None,
            voucher_increase: None,
            approval_reason: None,
            approval_binding,
        };
        let evaluation = context.evaluate_policy(state, candidate);
        let is_allowed = evaluation.verdict.is_ok()
            || (tempo::is_offer_free(state, context.request, offer)
                && context.find_resend_refusal(state, None).is_none());
        (!is_allowed).then_some(evaluation)
    }

    /// Returns whether the request may be a retry, for which an undelivered authorization would be resent.
    fn may_be_retry(&self, state: &LedgerState, now: Timestamp) -> bool {
        let context = self.context.to_decision_context(now);
        let undelivered_payments = context.find_undelivered_payments(state, self.request_hash, None);
        context.find_undelivered_for_target(&undelivered_payments).is_some()
            && context.find_resend_refusal(state, None).is_none()
    }
}

impl LedgerJob for OfferFilterJob {
    type Decision = OfferFilterResult;
    type Output = OfferFilterResult;

    const IS_CANCELLABLE: bool = true;

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        let context = self.context.to_decision_context(now);
        for (offer, binding) in self.offers.iter().flatten().zip(&self.bindings) {
            context.request_evaluation(state, &offer.terms, *binding);
            tempo::request_offer_rows(state, context.request, offer);
        }
    }

    /// The locks of every purchase at the URL matter only if every offer is refused.
    fn request_dependent_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        let priced_offers = self.offers.iter().flatten().zip(&self.bindings);
        self.evaluations =
            priced_offers.map(|(offer, binding)| self.evaluate_offer(state, offer, *binding, now)).collect();
        if !self.evaluations.is_empty() && self.evaluations.iter().all(Option::is_some) {
            state.request_purchase_locks(self.request_hash, None);
        }
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> OfferFilterResult {
        let evaluations = mem::take(&mut self.evaluations);
        let mut priced_verdicts = evaluations.iter().map(Option::is_none);
        let verdicts: Vec<bool> =
            self.offers.iter().map(|offer| offer.is_ok() && priced_verdicts.next() == Some(true)).collect();
        if verdicts.contains(&true) {
            return Ok(verdicts);
        }

        let refused_offers = evaluations.into_iter().flatten().zip(self.offers.iter().flatten());
        let best_offer =
            refused_offers.min_by_key(|(evaluation, offer)| (get_decision(&evaluation.verdict), offer.terms.to_usd()));
        match best_offer {
            // The agent must sign in order to retry, although its new signature will not be forwarded.
            Some(_) if self.may_be_retry(state, now) => Ok(self.offers.iter().map(Result::is_ok).collect()),
            Some((evaluation, offer)) => Err(evaluation.into_refusal(&offer.terms)),
            None => match self.offers.iter().find_map(|offer| offer.as_ref().err()) {
                Some(refusal) => Err(PricedRefusal::new(refusal.clone(), None)),
                None => Ok(verdicts),
            },
        }
    }

    fn finish(self, result: OfferFilterResult) -> OfferFilterResult {
        result
    }
}
