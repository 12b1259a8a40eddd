//! Computes the facts for a decision from the ledger's state. Admission and every simulation share these functions.

use jiff::Timestamp;
use sentinel_core::{
    catalog::ServiceCategory,
    decide::{BudgetUsage, DecisionFacts},
    directory::reputation::get_neutral_score,
    host::{Host, HttpOrigin},
    mandate::MandateSubject,
    money::Usd,
    policy::Policy,
    score::{ScoreBreakdown, compute_prior},
};
use sentinel_ledger::{
    LedgerState, Principal,
    payees::{PayeeKey, PayeeStatus},
    totals::{TotalScope, to_utc_date},
};

use super::mandates::{ApplicableMandates, find_applicable_mandates};

/// Where a payment would go. A simulation may not know the network or the payee.
#[derive(Clone, Copy)]
pub(crate) struct PaymentDestination<'a> {
    pub origin: &'a HttpOrigin,
    pub path: &'a str,
    pub is_testnet: bool,
    pub network: Option<&'a str>,
    pub pay_to: Option<&'a str>,
}

impl PaymentDestination<'_> {
    fn to_payee_key(self) -> Option<PayeeKey> {
        Some(PayeeKey::new(self.origin.host(), self.network?, self.pay_to?))
    }
}

pub(crate) struct DecisionInputs {
    /// The facts other than those of approvals and of a signed payment.
    pub facts: DecisionFacts,
    pub rating: ScoreBreakdown,
    /// How the payee compares with the addresses at which the host was paid before.
    pub payee_status: PayeeStatus,
    /// The ids of the mandates that the payment would count against.
    pub mandate_ids: Vec<String>,
}

/// Requests the rows that [`compute_decision_inputs`] reads.
pub(crate) fn request_decision_inputs(
    state: &mut LedgerState,
    policy: &Policy,
    principal: &Principal,
    destination: PaymentDestination,
    now: Timestamp,
) {
    let day = to_utc_date(now);
    state.request_pause();
    for scope in [TotalScope::All, TotalScope::Agent(principal.agent.as_str()), TotalScope::Trial] {
        state.request_total(scope, day);
    }
    for run in &principal.runs {
        state.request_total(TotalScope::Run(&run.id), day);
    }

    let host = destination.origin.host();
    state.request_catalog_host(host);
    request_host_rating(state, policy, host);
    if let Some(payee) = destination.to_payee_key() {
        state.request_payee_status(payee);
    }

    if accepts_mandates(policy) {
        state.request_agent_mandates(&principal.agent, now);
        for path in list_path_spellings(destination.path) {
            state.request_listing(destination.origin, &path);
        }
    }
}

/// Returns the facts for a payment of `amount` by `principal` to `destination`.
pub(crate) fn compute_decision_inputs(
    state: &LedgerState,
    policy: &Policy,
    principal: &Principal,
    destination: PaymentDestination,
    amount: Usd,
    now: Timestamp,
) -> DecisionInputs {
    let PaymentDestination { origin, is_testnet, network, pay_to, .. } = destination;
    let host = origin.host();
    let is_spoofable = policy.network.is_spoofable(origin);
    let rating = compute_host_rating(state, policy, host, is_testnet, now);
    let payee_status = destination.to_payee_key().map_or(PayeeStatus::Unpinned, |payee| state.get_payee_status(&payee));
    let mandates = if accepts_mandates(policy) {
        let category = resolve_category(state, destination);
        let subject = MandateSubject { host, category: category.as_ref(), network, pay_to, is_spoofable };
        find_applicable_mandates(state, policy, &principal.agent, subject, amount, now)
    } else {
        ApplicableMandates::default()
    };

    let day = to_utc_date(now);
    let get_spent = |scope| state.get_total(scope, day).usd;
    let run_budgets = principal
        .runs
        .iter()
        .filter_map(|run| Some(BudgetUsage { limit: run.budget?, spent: get_spent(TotalScope::Run(&run.id)) }))
        .collect();
    let facts = DecisionFacts {
        is_paused: state.is_paused(),
        spent_today: get_spent(TotalScope::All),
        agent_spent_today: get_spent(TotalScope::Agent(principal.agent.as_str())),
        trial_spent_today: get_spent(TotalScope::Trial),
        run_budgets,
        has_payee_changed: payee_status == PayeeStatus::Changed,
        is_spoofable,
        score: Some(rating.score),
        is_in_catalog: state.is_catalogued(host),
        mandate: mandates.best_limits,
        ..DecisionFacts::default()
    };
    DecisionInputs { facts, rating, payee_status, mandate_ids: mandates.ids }
}

/// Requests the rows that [`compute_host_rating`] reads.
pub(crate) fn request_host_rating(state: &mut LedgerState, policy: &Policy, host: &Host) {
    state.request_reputation(host, &policy.directory.signers);
    state.request_evidence(&host.to_string());
}

/// Returns the score of `host` at `now`, from its imported reputation and the calls that the ledger has recorded.
/// `is_testnet` selects the score for payments in testnet tokens.
pub(crate) fn compute_host_rating(
    state: &LedgerState,
    policy: &Policy,
    host: &Host,
    is_testnet: bool,
    now: Timestamp,
) -> ScoreBreakdown {
    let thresholds = &policy.payments.route_score;
    let reputation = state.get_reputation(host, &policy.directory.signers, now);
    let prior = compute_prior(thresholds, reputation.map(|score| score - get_neutral_score()));
    state.get_evidence(&host.to_string()).compute_score(prior, is_testnet, now).limit_minor_penalty(thresholds)
}

fn accepts_mandates(policy: &Policy) -> bool {
    !policy.payments.mandate_signers.is_empty()
}

fn resolve_category(state: &LedgerState, destination: PaymentDestination) -> Option<ServiceCategory> {
    list_path_spellings(destination.path).iter().find_map(|path| state.find_listing(destination.origin, path).category)
}

/// Returns the spellings under which `path` is looked up in the catalog, in order. A different spelling must not
/// exempt a payment from a mandate's cap.
fn list_path_spellings(path: &str) -> [String; 2] {
    let normalized_path = normalize_path(path);
    let lowercase_path = normalized_path.to_lowercase();
    [normalized_path, lowercase_path]
}

/// Returns `path` as a lenient server interprets it: decoded, and without parameters, dot segments or empty segments.
pub(crate) fn normalize_path(path: &str) -> String {
    let decoded_path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let mut segments = Vec::new();
    for segment in decoded_path.split(['/', '\\']).filter_map(|segment| segment.split([';', '#']).next()) {
        match segment {
            "" | "." => {}
            ".." => {
                segments.pop();
            }
            name => segments.push(name),
        }
    }
    format!("/{}", segments.join("/"))
}
