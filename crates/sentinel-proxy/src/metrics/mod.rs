//! Prometheus metrics: this process's [`counters`](sentinel_ledger::counters), and the current budgets from the ledger.
//!
//! Label values are constants or agent names from the policy, and never hosts or paths.

mod ledger_metrics;

use std::time::Duration;

use prometheus_client::{
    encoding::text::encode,
    metrics::{gauge::ConstGauge, info::Info},
    registry::Registry,
};
use sentinel_core::policy::EnforcementMode;
use sentinel_ledger::{Durability, counters::COUNTERS};

use crate::server::ProxyServer;

/// The `Content-Type` of the output of [`render_metrics`].
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The timeout of the ledger query. It is well below Prometheus's default scrape timeout of 10 seconds, so that an
/// unresponsive ledger is reported and the scrape still succeeds.
const LEDGER_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns the body of `/metrics` for `proxy`. If the ledger is unavailable, its metrics are omitted rather than
/// reported as zero.
pub async fn render_metrics(proxy: &ProxyServer) -> String {
    let mut registry = Registry::with_prefix("sentinel");
    let config = proxy.admission.policy.load_latest().await;
    let is_monitor_mode = config.policy.mode == EnforcementMode::Monitor;
    let now = proxy.admission.ledger.clock().now();
    let query = proxy.admission.ledger.write(Durability::Unsynced, move |transaction| {
        ledger_metrics::load_ledger_metrics(transaction, &config.policy, now)
    });
    let ledger_metrics = tokio::time::timeout(LEDGER_TIMEOUT, query).await.ok().and_then(Result::ok);

    registry.register("build", "The version", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    registry.register(
        "monitor_mode",
        "1 if decisions are recorded and not enforced",
        build_boolean_gauge(is_monitor_mode),
    );
    registry.register(
        "ledger_up",
        "1 if the ledger answered this scrape",
        build_boolean_gauge(ledger_metrics.is_some()),
    );
    registry.register("open_connections", "Connections from clients", ConstGauge::new(proxy.connection_count()));
    register_counters(&mut registry);
    if let Some(ledger_metrics) = ledger_metrics {
        ledger_metrics.register(&mut registry);
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a String cannot fail");
    text
}

fn register_counters(registry: &mut Registry) {
    let counters = &*COUNTERS;
    registry.register("requests", "Requests and relayed tunnels, paid or free", counters.requests.clone());
    registry.register("connections", "Connections accepted from clients", counters.connections.clone());
    registry.register("connections_refused", "Rejected connections", counters.rejected_connections.clone());
    registry.register("upstream_failures", "Requests that got no response", counters.upstream_failures.clone());
    registry.register("decisions", "Decisions, by refusal code or allow reason", counters.decisions.clone());
    registry.register("payments", "New payments admitted", counters.payments.clone());
    registry.register("payments_usd", "Signed amount of admitted payments", counters.paid_usd.clone());
    registry.register("ledger_commit_seconds", "Time taken by a ledger transaction", counters.commit_seconds.clone());
    registry.register("ledger_failures", "Ledger transactions that failed", counters.commit_failures.clone());
    registry.register("alerts", "Alerts for the webhook, by delivery result", counters.alerts.clone());
}

fn build_boolean_gauge(is_set: bool) -> ConstGauge {
    ConstGauge::new(is_set.into())
}
