//! Tests that budgets are enforced under concurrency, across processes and across restarts.

use tokio::task::JoinSet;

use crate::support::{binary::TestHome, origin::MockOrigin, raw::reserve_closed_port, x402::*};

/// Sends `count` concurrent one-cent payments, cycling through `clients` and `urls`. Returns how many succeeded.
async fn pay_concurrently(clients: &[reqwest::Client], urls: &[String], count: usize) -> usize {
    let mut payment_tasks = JoinSet::new();
    for (client, url) in clients.iter().cycle().zip(urls.iter().cycle()).take(count) {
        let client = client.clone();
        let url = url.clone();
        payment_tasks.spawn(async move { send_payment_cents(&client, &url, 1).await });
    }
    payment_tasks.join_all().await.iter().filter(|outcome| *outcome == "200").count()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_proxies_stop_exactly_at_shared_daily_budget() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.5"));
    let proxies = [home.start_proxy(), home.start_proxy()];
    let clients = [proxies[0].build_client(), proxies[1].build_client_with("", "h2")];

    assert_eq!(pay_concurrently(&clients, &[seller.url("seller.test/a")], 200).await, 50);
    assert_eq!(seller.paid_request_count(), 50);
    assert_eq!(home.get_daily_spend(), "0.50");

    drop(proxies);
    let restarted = home.start_proxy();
    let outcome = send_payment_cents(&restarted.build_client(), &seller.url("seller.test/a"), 1).await;
    assert_eq!(outcome, "daily_budget_exceeded");
    assert_eq!(send_get(&restarted.build_client(), &seller.url("seller.test/free")).await.body, "gratis");
}

#[tokio::test(flavor = "multi_thread")]
async fn unknown_hosts_share_one_trial_budget() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();

    let urls: Vec<_> = (0..20).map(|number| seller.url(&format!("host{number}.test/a"))).collect();
    assert_eq!(pay_concurrently(&[proxy.build_client()], &urls, 60).await, 25);

    let spend = home.run_json(&["spend"]);
    assert_eq!(spend["today_usd"], "0.25");
    assert_eq!(spend["trial_usd"], "0.25");
    assert_eq!(seller.paid_request_count(), 25);
}

#[tokio::test(flavor = "multi_thread")]
async fn authenticates_each_agent_and_enforces_its_budget() {
    let agents = "agents.ann = { token = 'a:1', max_daily = 0.02 }\nagents.bob = { token = 'b' }\n";
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}{agents}payments.max_daily = 0.05"));
    let proxy = home.start_proxy();
    let url = seller.url("seller.test/a");

    for invalid_credentials in ["", "ann:b@", "eve:b@", "bob:@"] {
        let client = proxy.build_client_with(invalid_credentials, "h2");
        assert!(client.get(&url).send().await.is_err(), "{invalid_credentials}");
        let response = send_get(&client, "http://seller.test/").await;
        assert_eq!(response.status, 407);
    }
    assert_eq!(seller.connection_count(), 0);

    let ann = proxy.build_client_with("ann:a%3A1@", "h2");
    let bob = proxy.build_client_with("bob:b@", "http/1.1");
    assert_eq!(send_payment_cents(&ann, &url, 2).await, "200");
    assert_eq!(send_payment_cents(&ann, &url, 1).await, "agent_budget_exceeded");
    assert_eq!(send_payment_cents(&bob, &url, 3).await, "200");
    assert_eq!(send_payment_cents(&bob, &url, 1).await, "daily_budget_exceeded");

    let agent_spend = home.run_json(&["spend"])["agents"].clone();
    let expected = serde_json::json!([
        { "name": "bob", "today_usd": "0.03", "payments": 1 },
        { "name": "ann", "today_usd": "0.02", "payments": 1, "max_daily_usd": "0.02" },
    ]);
    assert_eq!(agent_spend, expected);

    // A revoked token stops working on a connection that is already open.
    home.write_policy("agents.ann.token = 'new'");
    proxy.wait_for_log_event("event", "policy_applied");
    assert_eq!(send_get(&ann, &url).await.status, 407);
}

#[tokio::test(flavor = "multi_thread")]
async fn applies_rate_limits_per_agent() {
    let rules = "rate_limits.payments_per_minute = 2
                 agents.ann = { token = 'a', requests_per_minute = 1 }
                 agents.bob = { token = 'b' }";
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(rules);
    let proxy = home.start_proxy();
    let url = seller.url("seller.test/free");
    let ann = proxy.build_client_with("ann:a@", "h2");
    let bob = proxy.build_client_with("bob:b@", "h2");

    assert_eq!(send_get(&ann, &url).await.outcome_code(), "200");
    assert_eq!(send_get(&ann, &url).await.outcome_code(), "request_rate_exceeded");

    for expected in ["200", "200", "payment_rate_exceeded"] {
        assert_eq!(send_payment_cents(&bob, &url, 1).await, expected);
    }
    assert_eq!(send_get(&bob, &url).await.status, 200);
    assert_eq!(home.get_daily_spend(), "0.02");
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_authorization_once_and_binds_it_to_first_host() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.max_daily = 0.01");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let payment = sign_payment_cents(1);
    let lowercase_payer = payment["payload"]["authorization"]["from"].as_str().unwrap().to_lowercase();
    assert_eq!(send_payment(&client, &seller.url("a.test/one"), &payment).await.outcome_code(), "200");

    let lowercase_payment = set_json_pointer(payment.clone(), "/payload/authorization/from", lowercase_payer);
    assert_eq!(send_payment(&client, &seller.url("A.test./two"), &lowercase_payment).await.outcome_code(), "200");
    assert_eq!(send_payment(&client, &seller.url("b.test/one"), &payment).await.outcome_code(), "authorization_reused");
    assert_eq!(home.wait_for_payments().len(), 1);
    assert_eq!(home.get_daily_spend(), "0.01");

    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(send_payment(&client, &seller.url("a.test/one"), &payment).await.outcome_code(), "paused");
    assert_eq!(seller.paid_request_count(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn releases_payment_that_was_never_sent() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("payments.max_daily = 0.01");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let payment = sign_payment_cents(1);
    let (_socket, closed_port) = reserve_closed_port();
    let unreachable_url = format!("https://a.test:{closed_port}/");
    assert_eq!(send_payment(&client, &unreachable_url, &payment).await.outcome_code(), "connect_failed");
    assert_eq!(send_payment(&client, &seller.url("localhost/"), &payment).await.outcome_code(), "private_address");
    assert_eq!(send_payment(&client, &seller.url("a.test/"), &payment).await.outcome_code(), "200");
    assert_eq!(home.get_payment_column("state"), ["released", "released", "settled"]);
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn monitor_mode_records_verdict_and_forwards_payment() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("mode = 'monitor'");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("a.test/?price=9000000");

    assert_eq!(fetch_with_payment(&client, &url).await.outcome_code(), "200");
    assert_eq!(send_payment(&client, &url, &"unreadable".into()).await.outcome_code(), "200");

    // `basis` is the reason that the payment was allowed, and `waived` is the refusal that monitor mode suppressed.
    let payment = &home.wait_for_payments()[0];
    assert_eq!(
        [&payment["basis"], &payment["waived"], &payment["amount_usd"]],
        ["monitor", "per_request_exceeded", "9.00"]
    );
    assert_eq!(home.run_json(&["payments", "list", "--refused"])[0]["code"], "payment_malformed");

    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(fetch_with_payment(&client, &url).await.outcome_code(), "paused");
    assert_eq!(send_payment(&client, &url, &"unreadable".into()).await.status, 403);
    assert_eq!(seller.paid_request_count(), 2);
}
