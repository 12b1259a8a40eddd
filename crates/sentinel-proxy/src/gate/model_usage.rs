//! Loads model budgets, and records the usage of each model call.
//!
//! No call waits for its record. Usage that could not be written is kept in memory, and must be written before a budget
//! is read. Otherwise a ledger that is readable but not writable would make every budget unlimited.

use std::{
    collections::HashMap,
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use jiff::{Timestamp, civil::Date};
use sentinel_config::ResolvedConfig;
use sentinel_core::{
    model::{MeteredCall, ModelName, ModelUsageTotals, budget::ModelBudget},
    policy::{AgentName, EnforcementMode},
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::{
    Durability, JobLabel, LedgerJob, LedgerState, Principal, RequestInfo, model_usage::ModelUsageEntry,
    totals::to_utc_date,
};
use sentinel_util::sync::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{AdmissionController, budget_warnings::CountedSpend, refusals::Enforcement};
use crate::alert::{Alert, AlertQueue};

/// The maximum number of concurrent budgeted calls per agent, which bounds overspending. Further calls wait.
const MAX_CONCURRENT_CALLS: usize = 64;
/// When this many entries are pending, new ones are recorded without their model's name.
const MAX_PENDING_ENTRIES: usize = 4096;

/// A semaphore of [`MAX_CONCURRENT_CALLS`] permits for each agent.
pub(super) type ModelCallSlots = Mutex<HashMap<AgentName, Arc<Semaphore>>>;

impl AdmissionController {
    /// Queues the usage of `call`, which `principal` made, to be recorded.
    pub fn count_model_call(&self, principal: &Principal, call: &MeteredCall) {
        let key = UsageKey {
            day: to_utc_date(self.ledger.clock().now()),
            agent: principal.agent.clone(),
            run_ids: principal.runs.iter().map(|run| run.id.clone()).collect(),
            model: call.model.clone(),
        };
        self.pending_usage.add_usage(key, principal, call.into());
        self.flush_model_usage();
    }

    /// Queues a job that writes the pending usage, unless there is none or such a job is queued already.
    pub(super) fn flush_model_usage(&self) {
        let is_empty = lock(&self.pending_usage.entries).is_empty();
        if is_empty || self.pending_usage.is_flush_queued.swap(true, SeqCst) {
            return;
        }
        let mut job = self.build_usage_job(Arc::clone(&self.policy.current()));
        job.is_queued_flush = true;
        self.ledger.enqueue_job(job);
    }

    /// Queues a job that writes the pending usage even if there is none now, because a running job makes its entries
    /// pending again if its transaction fails.
    pub(super) fn enqueue_final_usage_job(&self) {
        self.ledger.enqueue_job(self.build_usage_job(Arc::clone(&self.policy.current())));
    }

    /// Waits until `agent` may have another call in flight. The permit must be held until that call has been counted.
    pub(crate) async fn acquire_model_call_slot(&self, agent: &AgentName) -> Option<OwnedSemaphorePermit> {
        if self.policy.current().policy.mode == EnforcementMode::Monitor {
            return None;
        }
        let create_semaphore = || Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS));
        let semaphore = lock(&self.model_call_slots).entry(agent.clone()).or_insert_with(create_semaphore).clone();
        semaphore.acquire_owned().await.ok()
    }

    /// Returns the model budgets that apply to `principal`, including every call that has ended.
    pub(crate) async fn load_model_budgets(
        &self,
        principal: &Principal,
        config: &Arc<ResolvedConfig>,
    ) -> Result<Vec<ModelBudget>, Refusal> {
        let mut job = self.build_usage_job(config.clone());
        job.budget_principal = Some(principal.clone());
        self.ledger.run_job(Durability::Unsynced, job).await.map_err(|_| {
            RefusalCode::LedgerUnavailable.with_message(
                "The ledger cannot record calls to models now, so none that is on a budget is let through.",
            )
        })
    }

    /// Records the `refusal` of a model call, and returns it except in monitor mode.
    pub(crate) async fn refuse_model_call(&self, request: &Arc<RequestInfo>, refusal: Refusal) -> Result<(), Refusal> {
        if self.policy.current().policy.mode == EnforcementMode::Monitor {
            self.record_refusal(request, None, refusal, Enforcement::Overridden).await;
            return Ok(());
        }
        Err(self.record_refusal(request, None, refusal, Enforcement::Enforced).await)
    }

    /// Returns whether the origin of `request` has recently sent a payment challenge.
    pub(crate) fn is_seller(&self, request: &RequestInfo) -> bool {
        self.offer_cache.with_host_offers(request, |offers| !offers.is_empty())
    }

    fn build_usage_job(&self, config: Arc<ResolvedConfig>) -> ModelUsageJob {
        ModelUsageJob {
            pending_usage: self.pending_usage.clone(),
            config,
            alerts: self.alerts.clone(),
            entries: Vec::new(),
            budget_principal: None,
            is_queued_flush: false,
        }
    }
}

/// The usage that has not been written to the ledger.
#[derive(Default)]
pub(super) struct PendingModelUsage {
    entries: Mutex<HashMap<UsageKey, PendingUsage>>,
    /// Whether a job that will take the entries is queued. It keeps the queue short however many calls end.
    is_flush_queued: AtomicBool,
}

#[derive(PartialEq, Eq, Hash)]
struct UsageKey {
    day: Date,
    agent: AgentName,
    run_ids: Vec<String>,
    model: ModelName,
}

struct PendingUsage {
    principal: Principal,
    /// The project and the command under which the usage is recorded.
    job: JobLabel,
    totals: ModelUsageTotals,
}

impl PendingUsage {
    fn to_entry<'a>(&'a self, key: &'a UsageKey) -> ModelUsageEntry<'a> {
        ModelUsageEntry {
            principal: &self.principal,
            job: &self.job,
            model: &key.model,
            usage: self.totals,
            day: key.day,
        }
    }
}

impl PendingModelUsage {
    fn add_usage(&self, mut key: UsageKey, principal: &Principal, totals: ModelUsageTotals) {
        let mut entries = lock(&self.entries);
        if entries.len() >= MAX_PENDING_ENTRIES && !entries.contains_key(&key) {
            key.model = ModelName::other();
        }
        let usage = entries.entry(key).or_insert_with(|| PendingUsage {
            principal: principal.clone(),
            job: principal.get_job(),
            totals: ModelUsageTotals::default(),
        });
        usage.totals = usage.totals + totals;
    }
}

/// Writes the pending usage, and then reads the budgets of `budget_principal`.
struct ModelUsageJob {
    pending_usage: Arc<PendingModelUsage>,
    config: Arc<ResolvedConfig>,
    alerts: Arc<AlertQueue>,
    /// The usage that this job has taken. Dropping the job returns it to `pending_usage`.
    entries: Vec<(UsageKey, PendingUsage)>,
    budget_principal: Option<Principal>,
    /// Whether this job is the one that `is_flush_queued` was set for.
    is_queued_flush: bool,
}

impl ModelUsageJob {
    fn clear_flush_flag(&mut self) {
        if mem::take(&mut self.is_queued_flush) {
            self.pending_usage.is_flush_queued.store(false, SeqCst);
        }
    }
}

impl LedgerJob for ModelUsageJob {
    /// The budgets, and the warnings to raise.
    type Decision = (Vec<ModelBudget>, Vec<Alert>);
    type Output = Vec<ModelBudget>;

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        // The flag is cleared first, so that usage which is added after the entries are taken queues another job.
        self.clear_flush_flag();
        self.entries.extend(lock(&self.pending_usage.entries).drain());

        let policy = &self.config.policy;
        for (key, usage) in &self.entries {
            state.request_model_usage(usage.to_entry(key));
            state.request_model_budgets(policy, &usage.principal, key.day);
        }
        if let Some(principal) = &self.budget_principal {
            state.request_model_budgets(policy, principal, to_utc_date(now));
        }
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> Self::Decision {
        let policy = &self.config.policy;
        let mut warnings = Vec::new();
        for (key, usage) in &self.entries {
            state.record_model_usage(usage.to_entry(key));
            let spend =
                CountedSpend { state, policy, principal: &usage.principal, amount: usage.totals.usd, day: key.day };
            warnings.extend(spend.find_model_warnings());
        }
        let budgets = match &self.budget_principal {
            Some(principal) => state.list_model_budgets(policy, principal, to_utc_date(now)),
            None => Vec::new(),
        };
        (budgets, warnings)
    }

    fn finish(mut self, (budgets, warnings): Self::Decision) -> Vec<ModelBudget> {
        self.entries.clear();
        self.alerts.raise_alerts(warnings);
        budgets
    }
}

impl Drop for ModelUsageJob {
    fn drop(&mut self) {
        self.clear_flush_flag();
        for (key, usage) in self.entries.drain(..) {
            self.pending_usage.add_usage(key, &usage.principal, usage.totals);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use sentinel_config::{PolicyFile, liveness::LivenessLocks, watch::ReloadingPolicy};
    use sentinel_ledger::{LedgerHandle, LedgerLocation, LedgerStore};

    use super::*;

    #[test]
    fn close_writes_usage_that_a_failing_job_has_taken() {
        let directory = tempfile::tempdir().unwrap();
        let policy_file = PolicyFile { is_required: false, ..PolicyFile::from_path(directory.path().join("none")) };
        let location = LedgerLocation { file: directory.path().join("ledger.db"), server_url: None };
        let gate = AdmissionController::new(
            ReloadingPolicy::load(policy_file).unwrap(),
            LedgerHandle::start(location.clone()),
            LivenessLocks(directory.path().join("locks")),
        );
        let now = gate.ledger.clock().now();
        let day = to_utc_date(now);
        let principal = Principal { agent: "default".parse().unwrap(), runs: Vec::new() };
        let key = UsageKey { day, agent: principal.agent.clone(), run_ids: Vec::new(), model: ModelName::other() };
        gate.pending_usage.add_usage(key, &principal, ModelUsageTotals { calls: 1, ..Default::default() });

        // The job takes the usage, and is dropped uncommitted while the gate is closing.
        let mut job = gate.build_usage_job(Arc::clone(&gate.policy.current()));
        job.request_rows(&mut LedgerState::default(), now);
        let mut running_job = Some(job);
        gate.ledger.enqueue_best_effort(move |_| {
            thread::sleep(Duration::from_millis(200));
            drop(running_job.take());
            Ok(())
        });
        gate.close();

        let mut store = LedgerStore::open(&location).unwrap();
        assert_eq!(store.read(|transaction| transaction.list_model_usage_since(day)).unwrap().len(), 1);
    }
}
