//! Simulates the decision on a payment, and finds alternatives to a refused one.

use std::{cmp::Reverse, collections::HashSet};

use jiff::Timestamp;
use sentinel_core::{
    catalog::{CatalogService, ServiceUrl},
    decide::{PaymentProposal, PolicyVerdict, TrustTier, classify_host, decide_payment},
    host::{Host, HostPort, HttpOrigin},
    money::Usd,
    policy::{Policy, RouteScore},
    refusal::Refusal,
    score::ScoreBreakdown,
};
use sentinel_ledger::{LedgerState, LedgerTransaction, Principal, SqlResult};
use serde::Serialize;

use super::decision_inputs::{DecisionInputs, PaymentDestination, compute_decision_inputs, request_decision_inputs};

const MAX_SUGGESTIONS: usize = 3;
/// The maximum number of hosts whose imported catalog entries are considered as alternatives.
const MAX_CANDIDATE_HOSTS: u32 = 64;

/// Decides on payments that one principal might make at one time, with admission's inputs and rules. It changes
/// nothing, and ignores approvals, which are bound to a signed payment.
pub struct PolicySimulator<'a> {
    pub(crate) transaction: &'a LedgerTransaction<'a>,
    pub(crate) policy: &'a Policy,
    principal: &'a Principal,
    pub(crate) now: Timestamp,
}

/// A payment to simulate.
#[derive(Clone, Copy)]
pub(crate) struct SimulatedPayment<'a> {
    pub destination: PaymentDestination<'a>,
    pub amount: Usd,
    /// Replaces the day's spend if it is higher.
    pub assumed_daily_spend: Option<Usd>,
    /// Replaces the host's score if it is lower.
    pub assumed_score: Option<RouteScore>,
}

impl<'a> SimulatedPayment<'a> {
    /// Returns a payment of `amount` for `path` at `origin`, whose network and payee are unknown. A mandate that is
    /// restricted to either does not cover it.
    pub(crate) fn new(origin: &'a HttpOrigin, path: &'a str, is_testnet: bool, amount: Usd) -> Self {
        let destination = PaymentDestination { origin, path, is_testnet, network: None, pay_to: None };
        Self { destination, amount, assumed_daily_spend: None, assumed_score: None }
    }

    /// Returns a payment of the listed price of `service`, or of zero if it has none.
    pub(crate) fn for_service(service: &'a CatalogService, policy: &Policy) -> Self {
        let is_testnet = service.is_on_testnet(&policy.assets);
        Self::new(service.url.origin(), service.url.path(), is_testnet, service.price_usd.unwrap_or_default())
    }
}

pub(crate) struct SimulationResult {
    /// The host's own rating.
    pub rating: ScoreBreakdown,
    /// The score that the decision used.
    pub score: RouteScore,
    pub tier: TrustTier,
    pub verdict: PolicyVerdict,
}

impl<'a> PolicySimulator<'a> {
    /// Returns a simulator of the payments of `principal` under `policy` at `now`.
    pub fn new(
        transaction: &'a LedgerTransaction<'a>,
        policy: &'a Policy,
        principal: &'a Principal,
        now: Timestamp,
    ) -> Self {
        Self { transaction, policy, principal, now }
    }

    pub(crate) fn simulate_payment(&self, payment: SimulatedPayment) -> SqlResult<SimulationResult> {
        Ok(self.decide(&self.load_state(&[payment])?, payment))
    }

    /// Simulates each of `payments` independently, in one round trip.
    pub(crate) fn simulate_payments(&self, payments: &[SimulatedPayment]) -> SqlResult<Vec<SimulationResult>> {
        let state = self.load_state(payments)?;
        Ok(payments.iter().map(|payment| self.decide(&state, *payment)).collect())
    }

    /// Simulates a payment for each of `services`, in one round trip.
    pub(crate) fn simulate_services(&self, services: &[CatalogService]) -> SqlResult<Vec<SimulationResult>> {
        let payments: Vec<_> =
            services.iter().map(|service| SimulatedPayment::for_service(service, self.policy)).collect();
        self.simulate_payments(&payments)
    }

    fn load_state(&self, payments: &[SimulatedPayment]) -> SqlResult<LedgerState> {
        self.transaction.read_state(|state| {
            for payment in payments {
                request_decision_inputs(state, self.policy, self.principal, payment.destination, self.now);
            }
        })
    }

    fn decide(&self, state: &LedgerState, payment: SimulatedPayment) -> SimulationResult {
        let Self { policy, principal, now, .. } = *self;
        let SimulatedPayment { destination, amount, assumed_daily_spend, assumed_score } = payment;
        let DecisionInputs { mut facts, rating, .. } =
            compute_decision_inputs(state, policy, principal, destination, amount, now);
        let score = assumed_score.map_or(rating.score, |score| score.min(rating.score));
        facts.score = Some(score);
        facts.spent_today = facts.spent_today.max(assumed_daily_spend.unwrap_or_default());

        let host = destination.origin.host();
        let proposal =
            PaymentProposal { agent: &principal.agent, host, amount, valid_before: None, quoted_amount: None };
        let verdict = check_network_rules(policy, host).and_then(|()| decide_payment(&proposal, policy, &facts, now));
        SimulationResult { rating, score, tier: classify_host(host, policy, &facts), verdict }
    }
}

/// Applies the network rules that need no DNS look-up. The proxy applies them before it sees any payment.
fn check_network_rules(policy: &Policy, host: &Host) -> Result<(), Refusal> {
    policy.network.check_host(host)?;
    match host {
        Host::Ip(address) if policy.network.hosts.get(host).is_none() => policy.network.check_address(host, *address),
        _ => Ok(()),
    }
}

/// Returns the origin that a simulation assumes for `host`.
pub(crate) fn build_https_origin(host: &Host) -> HttpOrigin {
    HttpOrigin { endpoint: HostPort { host: host.clone(), port: HttpOrigin::default_port(true) }, is_tls: true }
}

/// Returns the message of the `verdict` on a simulated payment of `amount` to `host`.
pub(crate) fn describe_verdict(verdict: &PolicyVerdict, amount: Usd, host: &Host) -> String {
    match verdict {
        Ok(reason) => format!("{amount} USD to {host} would be paid without asking ({}).", reason.as_str()),
        Err(refusal) => refusal.message.clone(),
    }
}

/// An alternative to a refused service. A model reads it, so it holds no text that a seller wrote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ServiceSuggestion {
    /// The service's URL.
    pub url: ServiceUrl,
    /// Its listed price.
    pub price: Usd,
    /// Its host's score.
    pub score: RouteScore,
}

/// Returns the best services of other hosts in the category of `path` at `origin` that `principal` could pay at `now`
/// without approval, best first. It runs four queries, however many candidates there are.
///
/// Only built-in and imported catalog entries are suggested, because anyone can list a URL in an x402 Bazaar (a public
/// service directory), and an agent trusts sentinel's suggestions.
pub fn find_alternative_services(
    transaction: &LedgerTransaction,
    policy: &Policy,
    principal: &Principal,
    origin: &HttpOrigin,
    path: &str,
    now: Timestamp,
) -> SqlResult<Vec<ServiceSuggestion>> {
    let Some(category) = transaction.find_listing(origin, path)?.category else { return Ok(Vec::new()) };
    let mut services = transaction.list_curated_services(category, MAX_CANDIDATE_HOSTS)?;
    services.retain(|service| service.url.host() != origin.host());
    let results = PolicySimulator::new(transaction, policy, principal, now).simulate_services(&services)?;

    let mut suggestions = Vec::new();
    for (service, result) in services.into_iter().zip(results) {
        if let Some(price) = service.price_usd
            && result.verdict.is_ok()
        {
            suggestions.push(ServiceSuggestion { url: service.url, price, score: result.score });
        }
    }
    suggestions.sort_by_key(|suggestion| (Reverse(suggestion.score), suggestion.price));
    let mut suggested_hosts = HashSet::new();
    suggestions.retain(|suggestion| suggested_hosts.insert(suggestion.url.host().clone()));
    suggestions.truncate(MAX_SUGGESTIONS);
    Ok(suggestions)
}
