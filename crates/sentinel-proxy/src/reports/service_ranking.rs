//! Ranks the catalog's services by what the policy would allow, then by score, and then by price.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    mem,
};

use sentinel_core::{
    catalog::{CatalogService, ServiceCategory, ServiceFilter, is_testnet},
    decide::{TrustTier, get_decision},
    host::Host,
    money::Usd,
    policy::RouteScore,
    refusal::{PolicyDecision, RefusalCode},
};
use sentinel_ledger::{LedgerTransaction, SqlResult};
use serde::{Deserialize, Serialize};

use crate::gate::simulator::{PolicySimulator, SimulatedPayment, SimulationResult, build_https_origin};

/// How many candidates beyond twice the limit are buffered before the worst are dropped.
const MAX_EXCESS_CANDIDATES: usize = 2048;
/// How many services are simulated in one round trip.
const SIMULATION_BATCH_SIZE: usize = 500;
/// The maximum number of fallbacks for a route's primary service.
const MAX_FALLBACKS: u32 = 3;

/// A service, with the decision on a payment of its listed price.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceCandidate {
    /// The catalog's entry.
    #[serde(flatten)]
    pub service: CatalogService,
    /// The service's host.
    pub domain: Host,
    /// Whether it is paid on a testnet.
    pub testnet: bool,
    /// The host's score.
    pub score: RouteScore,
    /// The number of paid calls that the score is based on.
    pub paid_calls: u64,
    /// The host's trust tier.
    pub tier: TrustTier,
    /// The decision, or `None` if it depends on a price that is not listed.
    pub decision: Option<PolicyDecision>,
    /// The refusal's code, if the decision is a refusal.
    pub code: Option<RefusalCode>,
}

/// Which services a ranking includes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RankingPurpose {
    /// Every service.
    List,
    /// The best service of each host that is not denied.
    Recommend,
    /// The best service of each host that could be paid now, with or without approval.
    Route,
}

/// The result of a ranking.
#[derive(Debug, Serialize, Deserialize)]
pub struct RankedServices {
    /// The number of services that matched the filter.
    #[serde(rename = "matching")]
    pub match_count: u64,
    /// The best services, best first.
    pub services: Vec<ServiceCandidate>,
}

/// The catalog's services, and the hosts outside it that have been paid.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceInventory {
    /// The catalog's services.
    #[serde(flatten)]
    pub listed: RankedServices,
    /// The paid hosts that have no entry, most often paid first.
    pub unlisted: Vec<UnlistedHost>,
}

/// A host that has been paid and has no catalog entry.
#[derive(Debug, Serialize, Deserialize)]
pub struct UnlistedHost {
    /// The host.
    pub domain: Host,
    /// Whether these payments were on a testnet.
    pub testnet: bool,
    /// The number of payments.
    pub payments: u32,
    /// The host's score.
    pub score: RouteScore,
    /// The host's trust tier.
    pub tier: TrustTier,
}

/// A service category.
#[derive(Debug, Serialize, Deserialize)]
pub struct CategorySummary {
    /// Its name.
    pub name: ServiceCategory,
    /// What its services do.
    pub description: String,
    /// The other names that are accepted for it.
    pub aliases: Vec<String>,
    /// The number of its services.
    #[serde(rename = "services")]
    pub service_count: u64,
}

/// Returns the best `limit` services that match `filter` and are eligible for `purpose`.
pub fn rank_services(
    simulator: &PolicySimulator,
    filter: &ServiceFilter,
    limit: u32,
    purpose: RankingPurpose,
) -> SqlResult<RankedServices> {
    let limit = limit as usize;
    let mut ranking = RankedServices { match_count: 0, services: Vec::new() };
    let mut rank_batch = |services: Vec<CatalogService>| {
        ranking.match_count += services.len() as u64;
        let results = simulator.simulate_services(&services)?;
        for (service, result) in services.into_iter().zip(results) {
            let candidate = ServiceCandidate::from_simulation(simulator, service, result);
            if candidate.is_eligible_for(purpose) {
                ranking.services.push(candidate);
            }
        }
        if ranking.services.len() > limit.saturating_mul(2).saturating_add(MAX_EXCESS_CANDIDATES) {
            retain_top_candidates(&mut ranking.services, limit, purpose);
        }
        SqlResult::Ok(())
    };

    let matches_filter = filter.build_matcher();
    let mut batch = Vec::new();
    simulator.transaction.for_each_service(filter.category, |service| {
        if matches_filter(&service) {
            batch.push(service);
        }
        if batch.len() < SIMULATION_BATCH_SIZE { Ok(()) } else { rank_batch(mem::take(&mut batch)) }
    })?;
    rank_batch(batch)?;
    retain_top_candidates(&mut ranking.services, limit, purpose);
    Ok(ranking)
}

fn retain_top_candidates(candidates: &mut Vec<ServiceCandidate>, limit: usize, purpose: RankingPurpose) {
    candidates.sort_by_cached_key(|ServiceCandidate { service, score, decision, .. }| {
        let decision_rank = match decision {
            Some(PolicyDecision::Allow) => 0,
            Some(PolicyDecision::ApprovalRequired) => 1,
            None => 2,
            Some(PolicyDecision::Block) => 3,
        };
        let is_unpriced = service.price_usd.is_none();
        (decision_rank, Reverse(*score), is_unpriced, service.price_usd, service.source, service.url.to_string())
    });
    // A second service of the same host is no fallback for a failure of that host.
    if purpose != RankingPurpose::List {
        let mut hosts = HashSet::new();
        candidates.retain(|candidate| hosts.insert(candidate.domain.clone()));
    }
    candidates.truncate(limit);
}

impl ServiceCandidate {
    /// Simulates a payment of the listed price of `service`.
    pub fn evaluate_service(simulator: &PolicySimulator, service: CatalogService) -> SqlResult<Self> {
        let result = simulator.simulate_payment(SimulatedPayment::for_service(&service, simulator.policy))?;
        Ok(Self::from_simulation(simulator, service, result))
    }

    fn from_simulation(simulator: &PolicySimulator, service: CatalogService, result: SimulationResult) -> Self {
        let SimulationResult { rating, score, tier, verdict } = result;
        let decision = get_decision(&verdict);
        // A service without a price was simulated at zero, and what is blocked at zero is blocked at any price.
        let is_conclusive = service.price_usd.is_some() || decision == PolicyDecision::Block;
        Self {
            domain: service.url.host().clone(),
            testnet: service.is_on_testnet(&simulator.policy.assets),
            service,
            score,
            paid_calls: rating.paid_calls,
            tier,
            decision: is_conclusive.then_some(decision),
            code: if is_conclusive { verdict.err().map(|refusal| refusal.code) } else { None },
        }
    }

    fn is_eligible_for(&self, purpose: RankingPurpose) -> bool {
        match purpose {
            RankingPurpose::List => true,
            RankingPurpose::Recommend => {
                let is_unreachable = matches!(
                    self.code,
                    Some(RefusalCode::HostDenied | RefusalCode::HostNotAllowed | RefusalCode::PrivateAddress)
                );
                self.tier != TrustTier::Denied && !is_unreachable
            }
            RankingPurpose::Route => self.decision.is_some_and(|decision| decision != PolicyDecision::Block),
        }
    }
}

/// Returns the services that match `filter`, and the unlisted hosts that `agent`, or any agent, has paid. Each list has
/// at most `limit` entries.
pub fn build_inventory(
    simulator: &PolicySimulator,
    filter: &ServiceFilter,
    limit: u32,
    agent: Option<&str>,
) -> SqlResult<ServiceInventory> {
    let mut payment_counts = HashMap::<_, u32>::new();
    for (host, network, payment_count) in simulator.transaction.list_paid_hosts(agent)? {
        *payment_counts.entry((host, is_testnet(&network, &simulator.policy.assets))).or_default() += payment_count;
    }

    let mut unlisted = Vec::new();
    for ((domain, testnet), payments) in payment_counts {
        if filter.matches_unlisted_host(&domain.to_string())
            && simulator.transaction.list_host_services(&domain)?.is_empty()
        {
            let origin = build_https_origin(&domain);
            let SimulationResult { score, tier, .. } =
                simulator.simulate_payment(SimulatedPayment::new(&origin, "/", testnet, Usd::ZERO))?;
            unlisted.push(UnlistedHost { domain, testnet, payments, score, tier });
        }
    }
    unlisted.sort_by_cached_key(|host| (Reverse(host.payments), host.domain.to_string(), host.testnet));
    unlisted.truncate(limit as usize);
    Ok(ServiceInventory { listed: rank_services(simulator, filter, limit, RankingPurpose::List)?, unlisted })
}

/// Returns a primary service that matches `filter`, followed by its fallbacks. `rank` takes a filter and a limit, and
/// ranks with [`RankingPurpose::Route`].
pub fn select_route_services<E>(
    mut filter: ServiceFilter,
    rank: impl Fn(ServiceFilter, u32) -> Result<RankedServices, E>,
) -> Result<RankedServices, E> {
    // If the filter does not say what kind of service is needed, a fallback must be of the primary's kind.
    if filter.category.is_none() && filter.query.is_none() {
        filter.category = rank(filter.clone(), 1)?.services.first().map(|primary| primary.service.category);
    }
    rank(filter, 1 + MAX_FALLBACKS)
}

/// Returns every category, with its number of services.
pub fn list_categories(transaction: &LedgerTransaction) -> SqlResult<Vec<CategorySummary>> {
    let service_counts = transaction.count_services_by_category()?;
    let summarize_category = |name: ServiceCategory| CategorySummary {
        name,
        description: name.description().into(),
        aliases: name.aliases().into(),
        service_count: service_counts.get(&name).copied().unwrap_or_default(),
    };
    Ok(ServiceCategory::all().map(summarize_category).collect())
}
