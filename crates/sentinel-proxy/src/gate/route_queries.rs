//! The router's queries to the gate. None of them decides or records anything.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sentinel_core::{
    payment::{PaymentTerms, credential::PaymentCredential},
    route::EndpointRank,
};
use sentinel_ledger::{
    Durability, LedgerJob, LedgerState, RequestInfo,
    payees::{PayeeKey, PayeeStatus},
};

use super::{
    AdmissionController, compute_request_hash, compute_target_hash,
    decision_inputs::{compute_host_rating, request_host_rating},
    evaluation::JobContext,
};

/// How long a request that may turn out to be free waits for the ledger.
const RANKING_TIMEOUT: Duration = Duration::from_millis(250);

impl AdmissionController {
    /// Returns the rank of each of `requests`, which are one purchase at each endpoint of a route. If the ledger fails
    /// or is slow, every rank is the default.
    pub(crate) async fn load_endpoint_ranks(&self, requests: Vec<Arc<RequestInfo>>) -> Vec<EndpointRank> {
        let Some(first_request) = requests.first() else { return Vec::new() };
        let endpoint_count = requests.len();
        let context = self.build_job_context(Arc::clone(&self.policy.current()), first_request);
        let ranks = self.ledger.run_job(Durability::Unsynced, EndpointRankJob { context, requests });
        match tokio::time::timeout(RANKING_TIMEOUT, ranks).await {
            Ok(Ok(ranks)) => ranks,
            _ => vec![EndpointRank::default(); endpoint_count],
        }
    }

    /// Returns the terms that the URL of `request` and `query` has offered recently.
    pub(crate) fn list_offered_terms(&self, request: &RequestInfo, query: Option<&str>) -> Vec<PaymentTerms> {
        self.offer_cache
            .with_url_offers(request, query, |offers| offers.iter().map(|offer| offer.terms.clone()).collect())
    }

    /// Returns whether the origin of `request` has recently offered terms that match `predicate`, for any URL.
    pub(crate) fn has_offered(&self, request: &RequestInfo, predicate: impl Fn(&PaymentTerms) -> bool) -> bool {
        self.offer_cache.with_host_offers(request, |offers| offers.iter().any(|offer| predicate(&offer.terms)))
    }

    /// Returns for each of `requests` whether its host has been paid at the payee of `terms`.
    pub(crate) async fn check_known_payees(&self, requests: Vec<Arc<RequestInfo>>, terms: PaymentTerms) -> Vec<bool> {
        let to_payee =
            |request: &Arc<RequestInfo>| PayeeKey::new(request.origin.host(), &terms.asset.network, &terms.pay_to);
        let job = KnownPayeeJob { payees: requests.iter().map(to_payee).collect() };
        self.ledger.run_job(Durability::Unsynced, job).await.unwrap_or_else(|_| vec![false; requests.len()])
    }

    /// Returns the terms that `credential` in `request` was signed for, or `None` if it cannot be decoded.
    pub(crate) fn decode_signed_terms(
        &self,
        request: &RequestInfo,
        credential: &PaymentCredential,
    ) -> Option<PaymentTerms> {
        let assets = &self.policy.current().policy.assets;
        self.offer_cache.with_host_offers(request, |offers| Some(credential.decode(assets, offers).ok()?.terms))
    }
}

struct EndpointRankJob {
    /// The context of the first request. On a route, all of them have the same request hash.
    context: JobContext,
    requests: Vec<Arc<RequestInfo>>,
}

impl LedgerJob for EndpointRankJob {
    type Decision = Vec<EndpointRank>;
    type Output = Vec<EndpointRank>;

    fn request_rows(&mut self, state: &mut LedgerState, _now: Timestamp) {
        state.request_purchase_locks(compute_request_hash(&self.context.request, None), None);
        for request in &self.requests {
            request_host_rating(state, &self.context.config.policy, request.origin.host());
        }
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> Vec<EndpointRank> {
        let context = self.context.to_decision_context(now);
        let undelivered_payments =
            context.find_undelivered_payments(state, compute_request_hash(context.request, None), None);
        let undelivered_target = undelivered_payments.first().map(|payment| payment.target_hash);
        let rank_endpoint = |request: &Arc<RequestInfo>| {
            let mainnet = compute_host_rating(state, context.policy, request.origin.host(), false, now);
            let testnet = compute_host_rating(state, context.policy, request.origin.host(), true, now);
            // The network is not known before the challenge, so the score with more evidence is used.
            let rating = if testnet.confidence > mainnet.confidence { testnet } else { mainnet };
            EndpointRank {
                has_undelivered_payment: undelivered_target.is_some_and(|hash| hash == compute_target_hash(request)),
                score: Some(rating.score),
                ..EndpointRank::default()
            }
        };
        self.requests.iter().map(rank_endpoint).collect()
    }

    fn finish(self, ranks: Vec<EndpointRank>) -> Vec<EndpointRank> {
        ranks
    }
}

struct KnownPayeeJob {
    payees: Vec<PayeeKey>,
}

impl LedgerJob for KnownPayeeJob {
    type Decision = Vec<bool>;
    type Output = Vec<bool>;

    fn request_rows(&mut self, state: &mut LedgerState, _now: Timestamp) {
        for payee in &self.payees {
            state.request_payee_status(payee.clone());
        }
    }

    fn decide(&mut self, state: &mut LedgerState, _now: Timestamp) -> Vec<bool> {
        self.payees.iter().map(|payee| state.get_payee_status(payee) == PayeeStatus::Known).collect()
    }

    fn finish(self, known_flags: Vec<bool>) -> Vec<bool> {
        known_flags
    }
}
