//! Registers the mandate in a request's header, finds the mandates that a payment counts against, and summarizes one.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use alloy_primitives::B256;
use jiff::Timestamp;
use moka::sync::Cache;
use sentinel_core::{
    decide::{BudgetUsage, MandateLimits},
    mandate::{InvalidReason, Mandate, MandateError, MandateSubject, document::MandateDocument},
    money::Usd,
    policy::{AgentName, Policy},
};
use sentinel_ledger::{
    LedgerHandle, LedgerState, LedgerTransaction, SqlResult,
    totals::{TotalScope, to_utc_date},
};
use sentinel_util::sync::lock;
use serde::Serialize;

use super::{AdmissionController, compute_sha256};

/// A client sends its header with every request, so the header is verified and stored only this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
const MAX_CACHED_HEADERS: u64 = 4096;

/// The hashes of the headers whose mandates were stored recently.
#[derive(Default)]
pub(crate) struct MandateHeaderCache(OnceLock<Cache<B256, ()>>);

impl MandateHeaderCache {
    fn get_or_create(&self) -> &Cache<B256, ()> {
        self.0.get_or_init(|| Cache::builder().max_capacity(MAX_CACHED_HEADERS).time_to_live(RECHECK_INTERVAL).build())
    }
}

/// The valid mandates that could not be queued for storage, because the ledger's queue was full. The mutex is created
/// for the first one, so an admission normally takes no lock.
#[derive(Default)]
pub(super) struct DeferredMandates(OnceLock<Mutex<Vec<Arc<Mandate>>>>);

impl DeferredMandates {
    fn insert_mandate(&self, mandate: Arc<Mandate>) {
        let mut mandates = lock(self.0.get_or_init(Mutex::default));
        if !mandates.iter().any(|deferred| deferred.id == mandate.id && deferred.signer == mandate.signer) {
            mandates.push(mandate);
        }
    }

    /// Queues the deferred mandates for storage. Returns false if a mandate of `agent` is still deferred, because
    /// an admission would not apply its limits.
    pub(super) fn try_enqueue(&self, ledger: &LedgerHandle, agent: &AgentName) -> bool {
        let Some(mandates) = self.0.get() else { return true };
        let mut mandates = lock(mandates);
        mandates.retain(|mandate| !enqueue_mandate(ledger, mandate.clone()));
        mandates.iter().all(|mandate| mandate.agent != *agent)
    }
}

/// Queues `mandate` for storage in `ledger`. Returns false if the queue is full.
fn enqueue_mandate(ledger: &LedgerHandle, mandate: Arc<Mandate>) -> bool {
    ledger.enqueue_idempotent(move |transaction| transaction.add_mandate(&mandate))
}

impl AdmissionController {
    /// Stores the mandate in `header` if it is valid for `agent`, so that omitting the header does not escape its
    /// limits. Otherwise returns the reason that it is invalid. Fails if the header cannot be parsed.
    pub(crate) fn register_mandate_header(
        &self,
        agent: &AgentName,
        header: &[u8],
    ) -> Result<Option<String>, MandateError> {
        let cache = self.mandate_headers.get_or_create();
        let cache_key = compute_sha256(&[agent.as_str().as_bytes(), b" ", header].concat());
        if cache.contains_key(&cache_key) {
            return Ok(None);
        }
        let mandate = match MandateDocument::parse(header)?.into_mandate() {
            Ok(mandate) if mandate.agent == *agent => mandate,
            Ok(_) => return Ok(Some("it is another agent's".into())),
            Err(error) => return Ok(Some(error.to_string())),
        };
        if let Some(reason) = mandate.find_invalid_reason(&self.policy.current().policy, self.ledger.clock().now()) {
            return Ok(Some(reason.to_string()));
        }
        let mandate = Arc::new(mandate);
        // It is queued before it is cached, so that a request that finds it cached is decided after it is stored.
        if enqueue_mandate(&self.ledger, mandate.clone()) {
            cache.insert(cache_key, ());
        } else {
            self.deferred_mandates.insert_mandate(mandate);
        }
        Ok(None)
    }
}

#[derive(Default)]
pub(super) struct ApplicableMandates {
    /// The ids of the mandates that a payment counts against.
    pub ids: Vec<String>,
    /// The limits of the mandate that is best able to cover the payment.
    pub best_limits: Option<MandateLimits>,
}

/// Returns the valid mandates of `agent` that apply to a payment of `amount` for `subject`.
pub(super) fn find_applicable_mandates(
    state: &LedgerState,
    policy: &Policy,
    agent: &AgentName,
    subject: MandateSubject,
    amount: Usd,
    now: Timestamp,
) -> ApplicableMandates {
    let mut ids = Vec::new();
    let mut candidates = Vec::new();
    for mandate in state.list_agent_mandates(agent, now) {
        let is_applicable = mandate.find_invalid_reason(policy, now).is_none() && mandate.matches_subject(subject);
        // One mandate is stored once for each of its signers.
        if is_applicable && !ids.contains(&mandate.id) {
            let spent = state.get_total(TotalScope::Mandate(&mandate.id), to_utc_date(now)).usd;
            let lifetime_budget = BudgetUsage { limit: mandate.cap, spent };
            candidates.push(MandateLimits { lifetime_budget, max_per_request: mandate.max_per_request });
            ids.push(mandate.id.clone());
        }
    }
    let best_limits = candidates
        .into_iter()
        .max_by_key(|limits| (limits.lifetime_budget.can_afford(amount), amount <= limits.max_per_request));
    ApplicableMandates { ids, best_limits }
}

/// A mandate as it is shown to its owner.
#[derive(Serialize)]
pub struct MandateSummary {
    /// Its EIP-712 digest.
    pub id: String,
    /// Whether it can cover a payment now.
    #[serde(rename = "in_force")]
    pub is_active: bool,
    /// `active`, or the reason that it is not.
    pub status: String,
    /// The agent that it is for.
    pub agent: AgentName,
    /// The address that signed it.
    pub signer: String,
    /// The domains that it is restricted to.
    pub domains: Vec<String>,
    /// The service categories that it is restricted to.
    pub categories: Vec<String>,
    /// The payees that it is restricted to.
    pub payees: Vec<String>,
    /// The network that it is restricted to.
    pub network: String,
    /// Its limit on one payment.
    pub max_per_request_usd: Usd,
    /// Its limit on all payments.
    pub cap_usd: Usd,
    /// What has been spent under it.
    pub spent_usd: Usd,
    /// When it becomes valid.
    pub not_before: Timestamp,
    /// When it expires.
    pub expiry: Timestamp,
    /// The value for a `Sentinel-Mandate` header, if the signature is available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// The reason that it is not active.
    #[serde(skip)]
    pub invalid_reason: Option<InvalidReason>,
}

/// Returns the status and the spend of `mandate` at `now`.
pub fn summarize_mandate(
    transaction: &LedgerTransaction,
    policy: &Policy,
    mandate: &Mandate,
    now: Timestamp,
) -> SqlResult<MandateSummary> {
    let spent_usd = transaction.get_mandate_total(&mandate.id, now)?.usd;
    let invalid_reason = if transaction.is_mandate_revoked(&mandate.id)? {
        Some(InvalidReason::Revoked)
    } else {
        let is_exhausted = spent_usd >= mandate.cap;
        mandate.find_invalid_reason(policy, now).or(is_exhausted.then_some(InvalidReason::CapExhausted))
    };
    let status = match invalid_reason {
        None => "active",
        Some(InvalidReason::UntrustedSigner) => "unlisted_signer",
        Some(InvalidReason::Revoked) => "revoked",
        Some(InvalidReason::Expired) => "expired",
        Some(InvalidReason::NotYetValid) => "not_yet_valid",
        Some(InvalidReason::CapExhausted) => "exhausted",
    };
    let message = mandate.message.clone();
    Ok(MandateSummary {
        id: mandate.id.clone(),
        is_active: invalid_reason.is_none(),
        status: status.into(),
        agent: mandate.agent.clone(),
        signer: mandate.signer.to_string(),
        domains: message.domains,
        categories: message.categories,
        payees: message.payees,
        network: message.network,
        max_per_request_usd: mandate.max_per_request,
        cap_usd: mandate.cap,
        spent_usd,
        not_before: mandate.not_before,
        expiry: mandate.expiry,
        header: None,
        invalid_reason,
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use alloy_primitives::{Address, U256};
    use sentinel_core::mandate::document::SpendMandate;
    use sentinel_ledger::{Durability, LedgerLocation};

    use super::*;

    fn build_mandate() -> Mandate {
        let message = SpendMandate {
            agent: "default".into(),
            domains: vec!["a.test".into()],
            categories: vec!["*".into()],
            payees: vec!["*".into()],
            network: "*".into(),
            maxPerRequestMicroUsd: U256::from(50_000),
            capMicroUsd: U256::from(1_000_000),
            notBefore: 100,
            expiry: 200,
            salt: B256::ZERO,
        };
        Mandate::new(message, Address::ZERO).unwrap()
    }

    #[tokio::test]
    async fn deferred_mandate_blocks_its_agent_until_it_is_queued() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = LedgerHandle::start(LedgerLocation { file: directory.path().join("ledger.db"), server_url: None });
        let (release_sender, release_receiver) = mpsc::channel::<()>();
        ledger.enqueue_best_effort(move |_| {
            let _ = release_receiver.recv();
            Ok(())
        });
        while ledger.enqueue_idempotent(|_| Ok(())) {}

        let mandate = build_mandate();
        let agent = mandate.agent.clone();
        let deferred_mandates = DeferredMandates::default();
        deferred_mandates.insert_mandate(Arc::new(mandate));
        assert!(!deferred_mandates.try_enqueue(&ledger, &agent));
        assert!(deferred_mandates.try_enqueue(&ledger, &"second".parse().unwrap()));

        drop(release_sender);
        ledger.write(Durability::Unsynced, |_| Ok(())).await.unwrap();
        assert!(deferred_mandates.try_enqueue(&ledger, &agent));
        let stored_mandates = ledger.write(Durability::Unsynced, |transaction| transaction.list_mandates()).await;
        assert_eq!(stored_mandates.unwrap().len(), 1);
    }
}
