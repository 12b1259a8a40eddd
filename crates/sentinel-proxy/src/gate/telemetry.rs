//! Passive telemetry. A request only updates a bucket in memory, and the buckets are written to the ledger periodically.

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::Mutex,
    time::Duration,
};

use http::{Method, StatusCode};
use jiff::Timestamp;
use sentinel_core::host::{Host, HostPort};
use sentinel_ledger::{LedgerTransaction, SqlResult, principal::redact_path, telemetry::TelemetryEvent};
use sentinel_net::upstream::UpstreamError;
use sentinel_util::sync::lock;

/// The maximum number of buckets between two writes, and of seller endpoints. A request that needs a further bucket is
/// not counted.
const MAX_BUCKETS: usize = 10_000;
/// Any other method is recorded as `other`.
const STANDARD_METHODS: [&str; 7] = ["GET", "POST", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"];
const HTTPS_PORT: u16 = 443;

/// Aggregates the requests that have been sent upstream since the last write.
#[derive(Default)]
pub struct TelemetryCollector(Mutex<TelemetryBuffer>);

#[derive(Default)]
struct TelemetryBuffer {
    buckets: HashMap<TelemetryKey, TelemetryBucket>,
    /// The endpoints that have requested or received a payment. Requests to a host's other ports, except 443, do not
    /// affect its score.
    seller_endpoints: HashSet<HostPort>,
}

/// One request that was sent upstream.
pub(crate) struct RequestSample<'a> {
    pub endpoint: &'a HostPort,
    pub method: &'a Method,
    pub path: &'a str,
    pub is_paid: bool,
    /// Whether a network attacker could have responded instead of the host.
    pub is_spoofable: bool,
    pub outcome: Result<StatusCode, &'a UpstreamError>,
    pub latency: Duration,
}

#[derive(PartialEq, Eq, Hash)]
struct TelemetryKey {
    host: Host,
    method: &'static str,
    path: String,
    is_paid: bool,
    /// The status, or the code of the error.
    outcome: Result<StatusCode, &'static str>,
    /// Whether the host served the request, or `None` if the request does not affect its score.
    is_served: Option<bool>,
}

#[derive(Default)]
struct TelemetryBucket {
    request_count: u32,
    total_latency: Duration,
    max_latency: Duration,
}

impl TelemetryCollector {
    pub(crate) fn record_request(&self, sample: RequestSample) {
        let is_served = match sample.outcome {
            Err(UpstreamError::Refused(_) | UpstreamError::RequestBody(_) | UpstreamError::BufferLimit(_)) => return,
            // These are as likely to be caused by this machine as by the host.
            Err(UpstreamError::Resolve(_) | UpstreamError::ParentProxy(_)) => None,
            Err(_) => Some(false),
            Ok(status) if status.is_client_error() && status != StatusCode::PAYMENT_REQUIRED => None,
            Ok(status) => Some(!status.is_server_error()),
        };
        let is_paid_endpoint = sample.is_paid || matches!(sample.outcome, Ok(StatusCode::PAYMENT_REQUIRED));
        let TelemetryBuffer { buckets, seller_endpoints } = &mut *lock(&self.0);
        if is_paid_endpoint && seller_endpoints.len() < MAX_BUCKETS {
            seller_endpoints.insert(sample.endpoint.clone());
        }

        let is_seller_endpoint = sample.endpoint.port == HTTPS_PORT || seller_endpoints.contains(sample.endpoint);
        // A paid request is scored when its payment is settled.
        let is_scored = is_seller_endpoint && !sample.is_paid && !sample.is_spoofable;
        let key = TelemetryKey {
            host: sample.endpoint.host.clone(),
            method: STANDARD_METHODS.into_iter().find(|method| sample.method == method).unwrap_or("other"),
            // The path of a paid endpoint names a product. Any other path may contain private data.
            path: if is_paid_endpoint { redact_path(sample.path) } else { String::new() },
            is_paid: sample.is_paid,
            outcome: sample.outcome.map_err(UpstreamError::code),
            is_served: if is_scored { is_served } else { None },
        };
        if buckets.len() < MAX_BUCKETS || buckets.contains_key(&key) {
            let bucket = buckets.entry(key).or_default();
            bucket.request_count += 1;
            bucket.total_latency += sample.latency;
            bucket.max_latency = bucket.max_latency.max(sample.latency);
        }
    }

    /// Removes and returns the buckets, which are recorded under the time `now`.
    pub(super) fn take_snapshot(&self, now: Timestamp) -> TelemetrySnapshot {
        TelemetrySnapshot { buckets: mem::take(&mut lock(&self.0).buckets), timestamp: now }
    }
}

pub(super) struct TelemetrySnapshot {
    buckets: HashMap<TelemetryKey, TelemetryBucket>,
    timestamp: Timestamp,
}

/// The free requests to one host that affect its score.
#[derive(Default)]
struct FreeCallTotals {
    served_count: u32,
    served_latency: Duration,
    failed_count: u32,
}

impl TelemetrySnapshot {
    /// Stores the buckets as events, and adds them to their hosts' evidence.
    pub(super) fn write_to_ledger(&self, transaction: &LedgerTransaction) -> SqlResult<()> {
        for (key, bucket) in &self.buckets {
            transaction.add_telemetry(&self.build_event(key, bucket))?;
        }

        let totals_by_host = self.sum_free_calls();
        let mut state = transaction.read_state(|state| {
            for host in totals_by_host.keys() {
                state.request_evidence(host);
            }
        })?;
        for (host, FreeCallTotals { served_count, served_latency, failed_count }) in totals_by_host {
            let mean_latency = served_latency / served_count.max(1);
            state.get_evidence_mut(&host).record_free_calls(served_count, failed_count, mean_latency, self.timestamp);
        }
        transaction.apply_changes(state)
    }

    fn build_event(&self, key: &TelemetryKey, bucket: &TelemetryBucket) -> TelemetryEvent {
        let to_milliseconds = |duration: Duration| duration.as_secs_f64() * 1000.0;
        TelemetryEvent {
            timestamp: self.timestamp,
            host: key.host.to_string(),
            method: key.method.into(),
            path: key.path.clone(),
            paid: key.is_paid,
            outcome: key.outcome.map_or_else(String::from, |status| status.as_str().into()),
            requests: bucket.request_count.into(),
            mean_latency_ms: to_milliseconds(bucket.total_latency / bucket.request_count),
            max_latency_ms: to_milliseconds(bucket.max_latency),
        }
    }

    fn sum_free_calls(&self) -> HashMap<String, FreeCallTotals> {
        let mut totals_by_host: HashMap<String, FreeCallTotals> = HashMap::new();
        for (key, bucket) in &self.buckets {
            let Some(is_served) = key.is_served else { continue };
            let totals = totals_by_host.entry(key.host.to_string()).or_default();
            if is_served {
                totals.served_count += bucket.request_count;
                totals.served_latency += bucket.total_latency;
            } else {
                totals.failed_count += bucket.request_count;
            }
        }
        totals_by_host
    }
}
