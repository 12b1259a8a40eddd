//! The counters of this process since it started, which `/metrics` exposes.
//!
//! Every label is a string constant, so no agent or seller can add a series.

use std::{
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    histogram::{Histogram, exponential_buckets},
};
use sentinel_core::{money::Usd, refusal::RefusalCode};

/// The counters of this process.
pub static COUNTERS: LazyLock<ProcessCounters> = LazyLock::new(ProcessCounters::new);

/// A metric for each combination of values of its `N` labels.
pub type LabeledMetric<const N: usize, M = Counter> = Family<[(&'static str, &'static str); N], M>;

/// The counters and histograms. Free traffic changes only `requests` and `connections`, with one atomic addition each.
pub struct ProcessCounters {
    /// Requests and relayed tunnels, paid or free.
    pub requests: Counter,
    /// Accepted client connections.
    pub connections: Counter,
    /// Rejected client connections, by reason.
    pub rejected_connections: LabeledMetric<1>,
    /// Failed upstream requests, by error code.
    pub upstream_failures: LabeledMetric<1>,
    /// Decisions, by decision and code.
    pub decisions: LabeledMetric<2>,
    /// New payments, by allow reason.
    pub payments: LabeledMetric<1>,
    /// The amount of new payments, by allow reason.
    pub paid_usd: LabeledMetric<1, Counter<f64, AtomicU64>>,
    /// The duration of committed ledger transactions.
    pub commit_seconds: Histogram,
    /// Failed ledger transactions.
    pub commit_failures: Counter,
    /// Webhook alerts, by outcome.
    pub alerts: LabeledMetric<1>,
}

impl ProcessCounters {
    fn new() -> Self {
        let counters = Self {
            requests: Counter::default(),
            connections: Counter::default(),
            rejected_connections: LabeledMetric::default(),
            upstream_failures: LabeledMetric::default(),
            decisions: LabeledMetric::default(),
            payments: LabeledMetric::default(),
            paid_usd: LabeledMetric::default(),
            // The buckets range from 0.25 ms to 16 s, which covers the ten seconds that a process waits for the lock.
            commit_seconds: Histogram::new(exponential_buckets(0.00025, 4.0, 9)),
            commit_failures: Counter::default(),
            alerts: LabeledMetric::default(),
        };
        // PromQL's `increase()` misses the first event of a series that did not exist before it.
        for code in RefusalCode::ALL {
            drop(counters.decisions.get_or_create(&[("decision", code.decision().as_str()), ("code", code.as_str())]));
        }
        counters
    }

    /// Counts a `decision`. `code` is a refusal code or an allow reason.
    pub fn record_decision(&self, decision: &'static str, code: &'static str) {
        self.decisions.get_or_create(&[("decision", decision), ("code", code)]).inc();
    }

    /// Counts a refusal with `code`.
    pub fn record_refusal(&self, code: RefusalCode) {
        self.record_decision(code.decision().as_str(), code.as_str());
    }

    /// Counts a new payment of `amount` that was allowed for `allow_reason`.
    pub fn record_payment(&self, allow_reason: &'static str, amount: Usd) {
        // The exported label `basis` holds the allow reason.
        self.payments.get_or_create(&[("basis", allow_reason)]).inc();
        self.paid_usd.get_or_create(&[("basis", allow_reason)]).inc_by(amount.ratio_to(Usd::ONE));
    }

    /// Counts a client connection that was rejected for `reason`.
    pub fn record_rejected_connection(&self, reason: &'static str) {
        self.rejected_connections.get_or_create(&[("reason", reason)]).inc();
    }

    /// Counts an upstream request that failed with `code`.
    pub fn record_upstream_failure(&self, code: &'static str) {
        self.upstream_failures.get_or_create(&[("code", code)]).inc();
    }

    pub(crate) fn record_commit(&self, duration: Duration, has_succeeded: bool) {
        if has_succeeded {
            self.commit_seconds.observe(duration.as_secs_f64());
        } else {
            self.commit_failures.inc();
        }
    }

    /// Counts `alert_count` alerts with `outcome`.
    pub fn record_alerts(&self, outcome: &'static str, alert_count: usize) {
        self.alerts.get_or_create(&[("outcome", outcome)]).inc_by(alert_count as u64);
    }
}
