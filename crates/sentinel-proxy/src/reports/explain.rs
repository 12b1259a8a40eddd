//! Explains a host's score and trust tier, and what the decision on a payment to it would be.

use sentinel_core::{
    catalog::CatalogSource,
    decide::{AllowReason, TrustTier, get_decision},
    host::Host,
    money::Usd,
    policy::{RouteScore, ScoreThresholds},
    refusal::{PolicyDecision, RefusalCode},
    score::ScoreBreakdown,
};
use sentinel_ledger::SqlResult;
use serde::{Deserialize, Serialize};

use crate::gate::simulator::{
    PolicySimulator, SimulatedPayment, SimulationResult, build_https_origin, describe_verdict,
};

/// The amount that is simulated for a host that has no listed price.
const DEFAULT_SIMULATED_PRICE: Usd = Usd::from_cents(1);

/// A host's score, with the thresholds that it is compared to.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostExplanation {
    /// The host.
    pub domain: Host,
    /// Whether it is in the catalog, so that a high score can raise it to the `Known` trust tier.
    pub catalogued: bool,
    /// The sources of its catalog entries, most trusted first.
    pub sources: Vec<CatalogSource>,
    /// Its score in imported directories, before that is clamped to the range of a host's initial score.
    pub reputation: Option<f64>,
    /// The lowest score at which a catalogued host has the `Known` trust tier.
    pub auto_allow_min: RouteScore,
    /// The score below which a payment requires approval.
    pub approval_below: RouteScore,
    /// The score below which a payment is blocked.
    pub block_below: RouteScore,
    /// The amount of the simulated payment.
    pub amount_usd: Usd,
    /// The assessment for a payment on a mainnet.
    pub mainnet: HostAssessment,
    /// The assessment for a payment on a testnet, if the host has been paid on one.
    pub testnet: Option<HostAssessment>,
}

/// A host's rating on one kind of network, and the decision on the simulated payment.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostAssessment {
    /// The score and its components.
    #[serde(flatten)]
    pub rating: ScoreBreakdown,
    /// The host's trust tier.
    pub tier: TrustTier,
    /// The decision.
    pub decision: PolicyDecision,
    /// The reason, if the payment would be allowed.
    pub basis: Option<AllowReason>,
    /// The refusal's code, if it would not.
    pub code: Option<RefusalCode>,
    /// The decision as a sentence.
    pub message: String,
}

/// Explains `domain` with a simulated payment of `amount_usd`. The default amount is the lowest price among the
/// entries of the host's most trusted source.
pub fn explain_host(simulator: &PolicySimulator, domain: Host, amount_usd: Option<Usd>) -> SqlResult<HostExplanation> {
    let PolicySimulator { transaction, policy, now, .. } = *simulator;
    let services = transaction.list_host_services(&domain)?;
    let best_listing = services.iter().filter_map(|service| Some((service.source, service.price_usd?))).min();
    let amount_usd = amount_usd.or(best_listing.map(|(_, price)| price)).unwrap_or(DEFAULT_SIMULATED_PRICE);
    let mut sources: Vec<_> = services.iter().map(|service| service.source).collect();
    sources.sort();
    sources.dedup();

    let mainnet = assess_host(simulator, &domain, false, amount_usd)?;
    let testnet = assess_host(simulator, &domain, true, amount_usd)?;
    let ScoreThresholds { auto_allow_min, approval_below, block_below } = policy.payments.route_score;
    Ok(HostExplanation {
        catalogued: transaction.is_catalogued(&domain)?,
        sources,
        reputation: transaction.get_reputation(&domain, &policy.directory.signers, now)?,
        auto_allow_min,
        approval_below,
        block_below,
        amount_usd,
        mainnet,
        testnet: (testnet.rating.paid_calls > 0).then_some(testnet),
        domain,
    })
}

fn assess_host(simulator: &PolicySimulator, host: &Host, is_testnet: bool, amount: Usd) -> SqlResult<HostAssessment> {
    let origin = build_https_origin(host);
    let SimulationResult { rating, tier, verdict, .. } =
        simulator.simulate_payment(SimulatedPayment::new(&origin, "/", is_testnet, amount))?;
    Ok(HostAssessment {
        rating,
        tier,
        decision: get_decision(&verdict),
        basis: verdict.as_ref().ok().copied(),
        code: verdict.as_ref().err().map(|refusal| refusal.code),
        message: describe_verdict(&verdict, amount, host),
    })
}
