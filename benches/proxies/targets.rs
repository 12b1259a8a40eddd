//! The performance targets of sentinel.

use crate::{
    latency::{MILLIS, SLOWEST_MILLIS},
    workloads::{CPU_MICROS, CPU_PER_GIB, KIB_PER_CONNECTION, PEAK_MIB, REQUESTS_PER_SECOND},
};

/// Identifies one metric of one workload on one proxy.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MetricKey {
    pub workload: &'static str,
    pub unit: &'static str,
    pub proxy: &'static str,
}

/// A condition on a metric, either absolute or relative to a baseline metric.
pub(crate) enum Target {
    /// The baseline is at least this factor times the metric.
    BetterBy(f64, MetricKey),
    /// The metric is at most this factor times the baseline.
    AtMost(f64, MetricKey),
    /// The metric is at least this factor times the baseline.
    AtLeast(f64, MetricKey),
    /// The metric is at most this value.
    Under(f64),
}

/// Returns each metric that has a target, with that target. `workloads.rs` describes each workload name.
///
/// For example, `first` is the first request to each new host, and `million` uses a ledger of a million payments.
pub(crate) fn list_targets() -> Vec<(MetricKey, Target)> {
    let build_key = |workload, unit, proxy| MetricKey { workload, unit, proxy };
    let build_sentinel_key = |workload, unit| build_key(workload, unit, "sentinel");
    let build_peer_target = |workload, unit, factor, peer| {
        (build_sentinel_key(workload, unit), Target::BetterBy(factor, build_key(workload, unit, peer)))
    };
    let mut targets = Vec::new();
    for workload in ["h1", "h2"] {
        targets.extend([
            build_peer_target(workload, CPU_MICROS, 2.0, "nginx"),
            // Squid has no HTTP/2.
            (build_sentinel_key(workload, CPU_MICROS), Target::BetterBy(6.0, build_key("h1", CPU_MICROS, "squid"))),
            build_peer_target(workload, CPU_MICROS, 60.0, "mitmproxy"),
            build_peer_target(workload, CPU_MICROS, 1.3, "hudsucker"),
        ]);
    }
    targets.extend([
        build_peer_target("connect", CPU_MICROS, 3.0, "squid"),
        build_peer_target("connect", CPU_MICROS, 1.0, "hudsucker"),
        build_peer_target("first", CPU_MICROS, 2.0, "hudsucker"),
        build_peer_target("download", CPU_PER_GIB, 1.3, "hudsucker"),
        (build_sentinel_key("download", PEAK_MIB), Target::Under(32.0)),
        build_peer_target("upload", CPU_PER_GIB, 1.3, "hudsucker"),
        (build_sentinel_key("upload", PEAK_MIB), Target::Under(32.0)),
        build_peer_target("idle", KIB_PER_CONNECTION, 2.0, "hudsucker"),
        (build_sentinel_key("paid", CPU_MICROS), Target::BetterBy(1.0, build_key("h1", CPU_MICROS, "squid"))),
        (build_sentinel_key("million", CPU_MICROS), Target::AtMost(1.2, build_sentinel_key("paid", CPU_MICROS))),
        build_peer_target("prompt", CPU_MICROS, 1.0, "hudsucker"),
        build_peer_target("start", MILLIS, 2.0, "hudsucker"),
        (build_sentinel_key("run", MILLIS), Target::AtMost(2.0, build_sentinel_key("start", MILLIS))),
        (build_sentinel_key("stall", SLOWEST_MILLIS), Target::Under(100.0)),
    ]);
    for workload in ["postgres-1", "postgres-2", "postgres-4"] {
        targets.extend(["paid", "sqlite"].map(|baseline| {
            (
                build_sentinel_key(workload, REQUESTS_PER_SECOND),
                Target::AtLeast(0.5, build_sentinel_key(baseline, REQUESTS_PER_SECOND)),
            )
        }));
    }
    let cpu_metrics = ["h1", "h2", "connect", "first", "paid", "prompt"].map(|workload| (workload, CPU_MICROS));
    let other_metrics =
        [("download", CPU_PER_GIB), ("upload", CPU_PER_GIB), ("idle", KIB_PER_CONNECTION), ("start", MILLIS)];
    // The `loaded` proxy is sentinel with telemetry enabled and many host rules.
    let build_loaded_target = |(workload, unit)| {
        (build_key(workload, unit, "loaded"), Target::AtMost(1.1, build_sentinel_key(workload, unit)))
    };
    targets.extend(cpu_metrics.into_iter().chain(other_metrics).map(build_loaded_target));
    targets
}
