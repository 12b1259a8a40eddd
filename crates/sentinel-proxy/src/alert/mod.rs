//! Notifies the owner (the user who sets the policy) of new approval requests and of nearly exhausted budgets.
//!
//! An alert originates in the one transaction that creates the request or crosses the threshold, so exactly one of the
//! proxies that share a ledger raises it. Raising an alert never blocks: [`webhook`] posts from a bounded queue.

mod message;
#[cfg(test)]
mod tests;
pub mod webhook;

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use alloy_primitives::U256;
use jiff::{Timestamp, civil::Date};
use sentinel_core::{decide::BudgetUsage, money::Usd, policy::AgentName};
use sentinel_ledger::counters::COUNTERS;
use sentinel_util::sync::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const WARNING_THRESHOLD_PERCENT: u8 = 80;
/// The queue's capacity. Further alerts are dropped, and the next message reports their count.
const MAX_QUEUED_ALERTS: u32 = 256;
/// The queue slots that approval alerts cannot use, so that a flood of them cannot displace a budget warning.
const RESERVED_WARNING_SLOTS: usize = 32;
const MAX_TRACKED_WARNINGS: usize = 4096;
/// How long shutdown waits for the queue to drain.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// A notification for the owner.
#[derive(Clone, Debug)]
pub enum Alert {
    /// A payment requires approval.
    ApprovalRequest(ApprovalAlert),
    /// Spending reached the warning threshold of a budget.
    BudgetWarning(BudgetWarning),
}

/// The details of a new approval request.
#[derive(Clone, Debug)]
pub struct ApprovalAlert {
    /// The ID to pass to `sentinel approve`.
    pub id: String,
    /// The agent that attempted the payment.
    pub agent: AgentName,
    /// The host, and the path as the ledger stores it.
    pub target: String,
    /// The amount of the payment.
    pub amount: Usd,
    /// The reason that approval is required.
    pub reason: String,
    /// The time at which the request expires.
    pub expires_at: Timestamp,
}

/// A budget that reached the warning threshold, with its usage.
#[derive(Clone, Debug)]
pub struct BudgetWarning {
    pub(crate) scope: BudgetScope,
    pub(crate) budget: BudgetUsage,
}

/// Identifies one budget in one period.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BudgetScope {
    /// `daily`, `agent`, `trial` or `run`. Model budgets have the prefix `model_`.
    /// `trial` is the daily budget that all unknown hosts share.
    pub kind: &'static str,
    /// The agent's name or the run's ID, if the budget belongs to one.
    pub name: Option<String>,
    /// The UTC day, or `None` for a budget that never resets.
    pub day: Option<Date>,
}

impl Alert {
    /// Returns a warning if `added`, which `budget.spent` already includes, made spending reach the warning threshold.
    /// `build_scope` is called only in that case.
    pub(crate) fn from_threshold_crossing(
        budget: BudgetUsage,
        added: Usd,
        build_scope: impl FnOnce() -> BudgetScope,
    ) -> Option<Self> {
        let threshold = budget.limit.prorate(U256::from(WARNING_THRESHOLD_PERCENT), U256::from(100))?;
        let has_crossed = budget.spent >= threshold && budget.spent.saturating_sub(added) < threshold;
        has_crossed.then(|| Self::BudgetWarning(BudgetWarning { scope: build_scope(), budget }))
    }
}

/// An alert with its queue slot, which is held until delivery succeeds or is abandoned.
type QueuedAlert = (Alert, OwnedSemaphorePermit);

/// A bounded queue of alerts that await delivery to the webhook.
pub struct AlertQueue {
    sender: mpsc::UnboundedSender<QueuedAlert>,
    receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<QueuedAlert>>,
    capacity: Arc<Semaphore>,
    dropped_count: AtomicUsize,
    /// The scope and limit of each warning already raised. An unsent payment is refunded, so its retries would cross
    /// the same threshold repeatedly.
    raised_warnings: Mutex<HashSet<(BudgetScope, Usd)>>,
}

impl Default for AlertQueue {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self {
            sender,
            receiver: receiver.into(),
            capacity: Arc::new(Semaphore::new(MAX_QUEUED_ALERTS as usize)),
            dropped_count: AtomicUsize::new(0),
            raised_warnings: Mutex::default(),
        }
    }
}

impl AlertQueue {
    /// Enqueues the `alerts` of a committed transaction, and logs budget warnings. The admission controller has already
    /// logged approval requests.
    pub(crate) fn raise_alerts(&self, alerts: impl IntoIterator<Item = Alert>) {
        for alert in alerts {
            match &alert {
                Alert::ApprovalRequest(_) => self.enqueue(alert, RESERVED_WARNING_SLOTS),
                Alert::BudgetWarning(warning) if self.mark_warning_raised(warning) => {
                    let BudgetScope { kind, name: owner, .. } = &warning.scope;
                    let BudgetUsage { limit, spent } = warning.budget;
                    tracing::warn!(
                        event = "budget_warning", budget = kind, owner, spent_usd = %spent, limit_usd = %limit,
                        "warn   {warning}"
                    );
                    self.enqueue(alert, 0);
                }
                Alert::BudgetWarning(_) => {}
            }
        }
    }

    /// Waits briefly for queued alerts to be posted, since a run often ends right after its agent's payment is
    /// rejected.
    pub async fn flush(&self) {
        if tokio::time::timeout(FLUSH_TIMEOUT, self.capacity.acquire_many(MAX_QUEUED_ALERTS)).await.is_err() {
            tracing::error!(event = "alert_failed", "Stopped before the webhook had accepted every alert.");
        }
    }

    /// Records `warning`, and returns whether it is new.
    fn mark_warning_raised(&self, warning: &BudgetWarning) -> bool {
        let mut raised_warnings = lock(&self.raised_warnings);
        if raised_warnings.len() >= MAX_TRACKED_WARNINGS {
            raised_warnings.clear();
        }
        raised_warnings.insert((warning.scope.clone(), warning.budget.limit))
    }

    /// Enqueues `alert` if at least `reserved_slots` remain free afterward, and otherwise counts it as dropped.
    fn enqueue(&self, alert: Alert, reserved_slots: usize) {
        if let Ok(permit) = self.capacity.clone().try_acquire_owned()
            && self.capacity.available_permits() >= reserved_slots
        {
            // The queue owns the receiver, so sending cannot fail.
            let _ = self.sender.send((alert, permit));
            return;
        }
        self.dropped_count.fetch_add(1, Relaxed);
        COUNTERS.record_alerts("dropped", 1);
    }
}
