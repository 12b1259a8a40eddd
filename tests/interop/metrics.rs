//! Tests `/metrics` with the parser of the Prometheus client library.

use std::{collections::BTreeMap, fs};

use crate::{
    harness::environment::{InteropEnvironment, SOURCE_DIRECTORY},
    support::{
        binary::{ProxyProcess, TestHome},
        origin::MockOrigin,
        x402::{TRUSTED_SELLER_POLICY, send_get, send_payment_cents},
    },
};

const ADMIN_ARGUMENTS: [&str; 4] = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"];

/// Returns each sample's value, keyed by its name and label values joined with spaces.
fn scrape_metrics(home: &TestHome, proxy: &ProxyProcess) -> BTreeMap<String, f64> {
    let url = format!("http://{}/metrics", proxy.startup_info["admin"].as_str().unwrap());
    let token = fs::read_to_string(home.file_path("admin.token")).unwrap();
    let output =
        InteropEnvironment::new().run(&["python", &format!("{SOURCE_DIRECTORY}/tools/scrape.py"), &url, token.trim()]);
    serde_json::from_value(output.parse_json()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_count_decisions_without_per_host_series() {
    let rules = "payments.max_daily = 0.3\nnetwork.denied_domains = ['denied.test']\nmodels.max_daily = 7\n\
                 agents.bot = { token = 't', max_daily = 0.2 }";
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}{rules}"));
    let proxy = home.start_proxy_with_args(&ADMIN_ARGUMENTS);
    let idle_proxy = home.start_proxy_with_args(&ADMIN_ARGUMENTS);
    let client = proxy.build_client_with("bot:t@", "http/1.1");

    for (host, cents, outcome) in [
        ("seller.test", 5, "200"),
        ("seller.test", 7, "200"),
        ("new.test", 1, "200"),
        ("new.test", 3, "unknown_trial_exceeded"),
        ("seller.test", 8, "agent_budget_exceeded"),
    ] {
        assert_eq!(send_payment_cents(&client, &seller.url(host), cents).await, outcome);
    }
    assert_eq!(send_get(&client, "http://denied.test/").await.outcome_code(), "host_denied");

    // Counters belong to one process, while gauges come from the shared ledger.
    let active_samples = scrape_metrics(&home, &proxy);
    let idle_samples = scrape_metrics(&home, &idle_proxy);
    for (series, expected_active, expected_idle) in [
        ("requests_total", 5.0, Some(0.0)),
        ("decisions_total allow trusted", 2.0, None),
        ("decisions_total approval_required unknown_trial_exceeded", 1.0, Some(0.0)),
        ("decisions_total block agent_budget_exceeded", 1.0, Some(0.0)),
        ("decisions_total block host_denied", 1.0, Some(0.0)),
        ("payments_total trusted", 2.0, None),
        ("payments_usd_total trial", 0.01, None),
        ("budget_spent_usd daily", 0.13, Some(0.13)),
        ("budget_spent_usd trial", 0.01, Some(0.01)),
        ("budget_spent_usd agent bot", 0.13, Some(0.13)),
        ("budget_limit_usd agent bot", 0.2, Some(0.2)),
        ("budget_limit_usd model_daily", 7.0, Some(7.0)),
        ("approvals_pending", 1.0, Some(1.0)),
        ("ledger_up", 1.0, Some(1.0)),
    ] {
        let name = format!("sentinel_{series}");
        assert_eq!(
            (active_samples.get(&name).copied(), idle_samples.get(&name).copied()),
            (Some(expected_active), expected_idle),
            "{series}"
        );
    }
    assert!(
        active_samples["sentinel_ledger_commit_seconds_count"] >= 5.0
            && active_samples["sentinel_open_connections"] >= 2.0
    );

    // New hosts and paths must not add series.
    for number in 0..3 {
        assert_eq!(send_payment_cents(&client, &seller.url(&format!("host{number}.test/{number}")), 1).await, "200");
    }
    assert!(scrape_metrics(&home, &proxy).keys().eq(active_samples.keys()));
}

#[test]
fn corrupt_ledger_is_reported_as_down_without_budget_series() {
    let home = TestHome::empty();
    fs::write(home.file_path("ledger.db"), "this is no ledger").unwrap();
    let samples = scrape_metrics(&home, &home.start_proxy_with_args(&ADMIN_ARGUMENTS));
    assert!(samples["sentinel_ledger_up"] == 0.0 && samples["sentinel_ledger_failures_total"] >= 1.0);
    assert!(!samples.keys().any(|series| series.starts_with("sentinel_budget")), "{samples:?}");
}
