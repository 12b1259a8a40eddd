//! RouteScore and telemetry, computed from traffic through the proxy.

use std::fs;

use http::Response;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    wait_until,
    x402::*,
};

/// Starts a seller that advertises JSON and serves `/STATUS/SUBTYPE` with that status and content type. The query
/// `free` makes a request free.
async fn start_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        let mut segments = request.uri().path().split('/').skip(1);
        let status = segments.next().unwrap().parse().unwrap();
        let subtype = segments.next().unwrap_or("json");
        if !has_payment_header(request) && request.uri().query() != Some("free") {
            let challenge =
                set_json_pointer(build_challenge(&[build_offer_cents(1)]), "/resource/mimeType", "application/json");
            return Response::builder()
                .status(402)
                .header("payment-required", encode_json_header(&challenge))
                .body(build_full_body(""))
                .unwrap();
        }
        let mut response = build_receipt_response(status, status == 200, "{}");
        response.headers_mut().insert("content-type", format!("application/{subtype}").parse().unwrap());
        response
    })
    .await
}

/// Waits for pending payments, and returns the verdict of `check-payment` on ten cents to `host` on `network`.
fn check_payment(home: &TestHome, host: &str, network: &str) -> Value {
    home.wait_for_payments();
    home.run(&["--json", "check-payment", "--domain", host, "--amount", "0.1", "--network", network]).parse_json()
}

fn get_score(home: &TestHome, host: &str) -> Value {
    check_payment(home, host, "base-sepolia")["route_score"].clone()
}

/// Imports one web search service for each pair of a domain and an endpoint in `services`.
fn import_services(home: &TestHome, services: &[(&str, String)]) {
    let build_service = |(domain, endpoint): &(&str, String)| {
        json!({
            "name": domain, "category": "web_search", "domain": domain, "endpoint": endpoint,
            "priceUSDC": "0.01", "network": "base-sepolia",
        })
    };
    let file = home.file_path("services.json");
    fs::write(&file, json!({ "services": services.iter().map(build_service).collect::<Vec<_>>() }).to_string())
        .unwrap();
    // This initializes the home, so that the admin token exists.
    home.run_json(&["spend"]);
    home.run_as_admin(&["routescore", "import", file.to_str().unwrap()]);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_qualifying_deliveries_promote_catalogued_host_to_known_tier() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("payments.unknown.max_daily = 1\ntelemetry.enabled = true");
    import_services(&home, &["good.test", "farm.test"].map(|host| (host, seller.url(&format!("{host}/200")))));
    let mut proxy = home.start_proxy();
    let client = proxy.build_client();

    let reused_payment = sign_payment_cents(1);
    for _ in 0..16 {
        for host in ["good.test", "unlisted.test"] {
            assert_eq!(fetch_with_payment(&client, &seller.url(&format!("{host}/200"))).await.status, 200);
        }

        // `farm.test` tries to inflate its score. Its requests succeed, but must not promote it to the `known` tier.
        let url = seller.url("farm.test/200");
        let expired_offer = set_json_pointer(build_offer_cents(1), "/maxTimeoutSeconds", 0);
        assert_eq!(send_payment(&client, &url, &sign_offer(&expired_offer)).await.status, 200);
        assert_eq!(send_payment_cents(&client, &seller.url("farm.test/201"), 1).await, "201");
        assert_eq!(send_get(&client, &format!("{url}?free")).await.status, 200);
        assert_eq!(send_payment(&client, &url, &sign_offer(&build_offer(999))).await.status, 200);
        assert_eq!(send_payment(&client, &url, &reused_payment).await.status, 200);
    }

    // Ten cents exceed the trial limit for unknown hosts, so only the promoted host is paid.
    assert_eq!(send_payment_cents(&client, &seller.url("good.test/200/json/dear"), 10).await, "200");
    assert_eq!(send_payment_cents(&client, &seller.url("farm.test/200/json/dear"), 10).await, "unknown_trial_exceeded");

    proxy.send_signal(Signal::TERM);
    proxy.wait_for_exit();
    let format_tier_and_score = |host, network| {
        let verdict = check_payment(&home, host, network);
        format!("{} {}", verdict["tier"].as_str().unwrap(), verdict["route_score"])
    };
    assert_eq!(format_tier_and_score("good.test", "base-sepolia"), "known 80");
    assert_eq!(format_tier_and_score("good.test", "base"), "unknown 70");
    assert_eq!(format_tier_and_score("unlisted.test", "base-sepolia"), "unknown 80");
    assert_eq!(format_tier_and_score("farm.test", "base-sepolia"), "unknown 71");

    let args_with_claimed_score = ["check-payment", "--domain", "farm.test", "--amount", "0.1", "--route-score", "100"];
    home.run(&args_with_claimed_score).assert_exit_code(5);
}

#[tokio::test(flavor = "multi_thread")]
async fn scores_seller_failures_but_not_agent_errors() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("payments.strategy = 'explorer'");
    import_services(&home, &[("down.test", seller.url("down.test/500")), ("other.test", seller.url("other.test/200"))]);
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    // `down.test` fails with 500, `agent.test` reports client errors, and `liar.test` sends the wrong content type.
    for number in 0..6 {
        for target in ["down.test/500/json", "agent.test/400/json", "agent.test/429/json", "liar.test/200/xml"] {
            let response = fetch_with_payment(&client, &seller.url(&format!("{target}/{number}"))).await;
            assert!(!response.headers.contains_key("sentinel-decision"));
        }
        assert_eq!(send_payment_cents(&client, &seller.url("agent.test/200"), 26).await, "per_request_exceeded");
    }
    assert_eq!(["down.test", "agent.test", "liar.test"].map(|host| get_score(&home, host)), [59, 70, 70]);

    let refusal = fetch_with_payment(&client, &seller.url("down.test/500/json/next")).await;
    let suggestion = format!("{} at 0.01 USD, RouteScore 70", seller.url("other.test/200"));
    assert_eq!(refusal.outcome_code(), "score_low");
    assert!(refusal.parse_json()["hint"].as_str().unwrap().contains(&suggestion), "{refusal:?}");
    assert!(
        seller.received_requests().iter().all(|request| request.uri().host() != Some("other.test")),
        "a request was rerouted to another host in the category"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn telemetry_is_opt_in_and_expires_after_retention() {
    let seller = start_seller().await;
    let home = TestHome::with_policy("");
    let generate_traffic = async || {
        let mut proxy = home.start_proxy();
        let client = proxy.build_client();
        send_get(&client, &seller.url("s.test/200")).await;
        for status in [503; 40].into_iter().chain([404, 200]) {
            send_get(&client, &seller.url(&format!("s.test/{status}/private?free"))).await;
            // `clumsy.test` returns only client errors, which must not lower its score.
            send_get(&client, &seller.url("clumsy.test/404?free")).await;
            send_get(&client, "https://shop.test:1/").await;
        }
        fetch_with_payment(&client, &seller.url("shop.test/200")).await;
        proxy.send_signal(Signal::TERM);
        proxy.wait_for_exit();
    };

    generate_traffic().await;
    assert_eq!(home.run_json(&["telemetry", "events"]), json!([]));
    assert_eq!(get_score(&home, "s.test"), 70);

    assert_eq!(home.run_json(&["telemetry", "enable"])["enabled"], true);
    generate_traffic().await;
    let summary = home.run_json(&["telemetry", "summary"]);
    let get_counts =
        |host: &Value| ["requests", "challenges", "paid", "failed"].map(|name| host[name].as_u64().unwrap());
    assert_eq!(
        summary.as_array().unwrap().iter().map(get_counts).collect::<Vec<_>>(),
        [[44, 1, 1, 42], [43, 1, 0, 40], [42, 0, 0, 0]]
    );
    assert_eq!(["s.test", "clumsy.test", "shop.test"].map(|host| get_score(&home, host)), [60, 70, 72]);
    assert_eq!(home.run_json(&["telemetry", "events", "--host", "s.test"]).to_string().matches("\"/200\"").count(), 1);
    assert!(!home.run(&["telemetry", "events"]).stdout.contains("private"));

    home.write_policy("telemetry.retention = '1ms'");
    let _proxy = home.start_proxy();
    wait_until("the telemetry rows are deleted", || {
        home.write_ledger(|ledger| ledger.summarize_telemetry_by_host(jiff::Timestamp::MIN)).is_empty().then_some(())
    });
    assert_eq!(get_score(&home, "s.test"), 70);
}
