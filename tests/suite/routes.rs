//! Failover between the endpoints of a route.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering::SeqCst},
};

use http::Response;
use serde_json::Value;

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

const TRUSTED_HOSTS_POLICY: &str = "payments.trusted_domains = ['a.test', 'b.test', 'c.test']\n";
const UNREACHABLE_URL: &str = "https://a.test:1/v1/";

/// The index in `Seller::statuses` of the status for an unpaid request.
const UNPAID: usize = 0;
/// The index in `Seller::statuses` of the status for a paid request.
const PAID: usize = 1;

/// A route endpoint whose response statuses a test can change.
struct Seller {
    origin: MockOrigin,
    /// The status for an unpaid request, and for a paid one.
    statuses: Arc<[AtomicU16; 2]>,
    url: String,
}

impl Seller {
    /// Starts a seller at `NAME.test` that charges `cents`, with a payee and a base path derived from `name`.
    async fn start(name: char, cents: u64, unpaid_status: u16) -> Self {
        let payee = format!("0x{}", name.to_string().repeat(40));
        let offer = set_json_pointer(build_offer_cents(cents), "/payTo", payee);
        Self::start_with_offer(name, offer, unpaid_status).await
    }

    async fn start_with_offer(name: char, offer: Value, unpaid_status: u16) -> Self {
        let statuses = Arc::new([unpaid_status, 200].map(AtomicU16::new));
        let current_statuses = statuses.clone();
        let origin = MockOrigin::start_with_handler(OriginProtocol::Http1, move |request| {
            let mut response = match current_statuses[usize::from(has_payment_header(request))].load(SeqCst) {
                402 => build_402_response(std::slice::from_ref(&offer)),
                status if has_payment_header(request) => build_receipt_response(status, true, "goods"),
                status => {
                    Response::builder().status(status).header("location", "next").body(build_full_body("free")).unwrap()
                }
            };
            response.headers_mut().insert("set-cookie", "id=1".parse().unwrap());
            response
        })
        .await;
        Self { url: origin.url(&format!("{name}.test/{name}-api/")), origin, statuses }
    }

    fn request_count(&self) -> usize {
        self.origin.received_requests().len()
    }
}

/// Creates a home with the policy `rules` and one route. Each of `endpoints` is a URL or an inline TOML table.
fn create_routed_home(rules: &str, endpoints: &[&str], route_options: &str) -> TestHome {
    let quote = |url: &&str| if url.starts_with('{') { url.to_string() } else { format!("'{url}'") };
    let endpoints: Vec<_> = endpoints.iter().map(quote).collect();
    TestHome::with_policy(&format!(
        "{rules}\n[[routes]]\nname = 'search'\nendpoints = [{}]\n{route_options}",
        endpoints.join(", ")
    ))
}

/// Returns the first letter of the host that served `response`.
fn get_serving_host(response: &TestResponse) -> char {
    response.headers["sentinel-served-by"].to_str().unwrap().trim_start_matches("https://").chars().next().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_payment_to_challenging_endpoint_under_its_host_policy() {
    for status in [429, 500, 503] {
        let seller_b = Seller::start('b', 1, status).await;
        let seller_c = Seller::start('c', 1, 402).await;
        let home = create_routed_home(
            "payments.trusted_domains = ['a.test']",
            &[UNREACHABLE_URL, &seller_b.url, &seller_c.url],
            "",
        );
        let proxy = home.start_proxy();

        let response = fetch_with_payment(&proxy.build_client(), &format!("{UNREACHABLE_URL}find?q=a%20b")).await;
        assert_eq!(response.status, 200);
        assert_eq!(get_serving_host(&response), 'c');
        assert_eq!(response.headers["sentinel-route"], "search");
        assert_eq!(seller_c.origin.received_requests()[1].uri(), "/c-api/find?q=a%20b");
        assert_eq!(seller_b.origin.paid_request_count(), 0);
        assert_eq!(seller_c.origin.paid_request_count(), 1);
        assert_eq!([home.get_payment_column("host"), home.get_payment_column("basis")], [["c.test"], ["trial"]]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn skips_rejected_price_and_requests_approval_only_as_last_resort() {
    let seller_a = Seller::start('a', 30, 402).await;
    let seller_b = Seller::start('b', 5, 402).await;
    let seller_c = Seller::start('c', 1, 402).await;
    let home = create_routed_home("", &[&seller_a.url, &seller_b.url, &seller_c.url], "");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    assert_eq!(get_serving_host(&fetch_with_payment(&client, &seller_a.url).await), 'c');
    assert_eq!(home.run_json(&["approvals"]), Value::Array(Vec::new()));

    seller_c.statuses[UNPAID].store(500, SeqCst);
    let refusal = fetch_with_payment(&client, &seller_a.url).await;
    assert!(refusal.parse_json()["message"].as_str().unwrap().starts_with("0.05 USD to b.test"), "{refusal:?}");

    home.run_as_admin(&["approve", &refusal.approval_id()]);
    assert_eq!(get_serving_host(&fetch_with_payment(&client, &seller_a.url).await), 'b');
    assert_eq!(home.get_payment_column("host"), ["c.test", "b.test"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_credentials_and_cookies_with_their_hosts() {
    let seller_a = Seller::start('a', 1, 503).await;
    let seller_b = Seller::start('b', 1, 302).await;
    let endpoint_with_secret = format!("{{ url = '{}', header = 'X-Key', secret_file = 'b.key' }}", seller_b.url);
    let home = create_routed_home(
        "",
        &[&seller_a.url, &endpoint_with_secret],
        "share = ['X-Version']\nwithhold = ['api_key']\nsafe_to_replay = true",
    );
    std::fs::write(home.file_path("b.key"), "for-b\n").unwrap();
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let mut request = client.get(format!("{}x/y?api_key=for-a&q=1", seller_a.url)).header("x-version", "2");
    for name in ["authorization", "cookie", "x-key", "x-anything", "referer"] {
        request = request.header(name, "for-a");
    }

    let response = TestResponse::fetch(request).await;
    let requests_at_a = format!("{:?}", seller_a.origin.received_requests());
    let request_at_b = &seller_b.origin.received_requests()[0];
    assert_eq!(requests_at_a.matches("for-a").count(), 6);
    assert!(!requests_at_a.contains("for-b"));
    assert!(!format!("{request_at_b:?}").contains("for-a"), "{request_at_b:?}");
    assert_eq!([&request_at_b.headers()["x-key"], &request_at_b.headers()["x-version"]], ["for-b", "2"]);
    assert!(!response.headers.contains_key("set-cookie"));
    assert_eq!(response.headers["location"], format!("{}x/next", seller_a.url));

    let unroutable_requests = [
        client.get(format!("{}?token=1", seller_a.url)),
        client.post(&seller_a.url).body(r#"{"apiKey":"1"}"#),
        client.put(&seller_a.url).header("if-match", "1"),
    ];
    for request in unroutable_requests {
        assert_eq!(TestResponse::fetch(request).await.status, 503);
    }

    assert_eq!(seller_b.request_count(), 1);
    proxy.wait_for_log_event("event", "not_routed");
}

#[tokio::test(flavor = "multi_thread")]
async fn replays_possibly_processed_post_only_if_safe_to_replay() {
    for (status, route_options, expected) in
        [(500, "", 'a'), (500, "safe_to_replay = true", 'b'), (429, "", 'b'), (404, "", 'a')]
    {
        let seller_a = Seller::start('a', 1, status).await;
        let seller_b = Seller::start('b', 1, 200).await;
        let home = create_routed_home("", &[&seller_a.url, &seller_b.url], route_options);
        let proxy = home.start_proxy();
        let body = "order ".repeat(100_000);
        let request = proxy.build_client_with("", "h2").post(&seller_a.url).body(body.clone());
        assert_eq!(get_serving_host(&TestResponse::fetch(request).await), expected);
        assert!(seller_b.origin.received_requests().iter().all(|request| *request.body() == body));
        assert_eq!(seller_b.request_count(), usize::from(expected == 'b'));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn timeout_fails_over_only_replayable_requests() {
    let slow_origin = MockOrigin::start_streaming(OriginProtocol::Http2, async |request| {
        if request.method().is_safe() {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        Ok(Response::new(build_full_body("at last")))
    })
    .await;
    let url = slow_origin.url("a.test/");
    let seller_b = Seller::start('b', 1, 200).await;
    let home = create_routed_home("", &[&url, &seller_b.url], "timeout = '2s'");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let (get_response, post_response) =
        tokio::join!(send_get(&client, &url), TestResponse::fetch(client.post(&url).body("order")));
    assert_eq!(get_serving_host(&get_response), 'b');
    assert_eq!(get_serving_host(&post_response), 'a');
    assert_eq!(seller_b.request_count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn open_circuit_breaker_skips_endpoint_until_probe_succeeds() {
    let seller_a = Seller::start('a', 1, 500).await;
    let seller_b = Seller::start('b', 1, 200).await;
    let home = create_routed_home("", &[&seller_a.url, &seller_b.url], "");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    for _ in 0..20 {
        assert_eq!(get_serving_host(&send_get(&client, &seller_a.url).await), 'b');
    }
    assert!((3..10).contains(&seller_a.request_count()), "{}", seller_a.request_count());

    seller_a.statuses[UNPAID].store(200, SeqCst);
    let wait_for_recovery = async { while get_serving_host(&send_get(&client, &seller_a.url).await) != 'a' {} };
    tokio::time::timeout(crate::support::TEST_TIMEOUT, wait_for_recovery).await.unwrap();
    assert_eq!(get_serving_host(&send_get(&client, &seller_a.url).await), 'a');
}

#[tokio::test(flavor = "multi_thread")]
async fn does_not_pay_second_seller_for_undelivered_purchase() {
    let seller_a = Seller::start('a', 1, 500).await;
    let seller_b = Seller::start('b', 1, 402).await;
    let home = create_routed_home(TRUSTED_HOSTS_POLICY, &[&seller_a.url, &seller_b.url], "");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    seller_b.statuses[PAID].store(500, SeqCst);
    assert_eq!(fetch_with_payment(&client, &seller_a.url).await.status, 500);

    // The seller that was paid is down and the other has recovered, so a second payment needs approval.
    seller_a.statuses[UNPAID].store(402, SeqCst);
    seller_b.statuses[UNPAID].store(500, SeqCst);
    assert_eq!(fetch_with_payment(&client, &seller_a.url).await.outcome_code(), "payment_unresolved");

    seller_b.statuses[UNPAID].store(402, SeqCst);
    seller_b.statuses[PAID].store(200, SeqCst);
    let response = fetch_with_payment(&client, &seller_a.url).await;
    assert_eq!(response.status, 200);
    assert_eq!(get_serving_host(&response), 'b');
    assert_eq!(seller_a.origin.paid_request_count(), 0);
    assert_eq!(home.get_daily_spend(), "0.01");
    assert_eq!(home.get_payment_column("delivery"), ["delivered"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn routes_payments_to_their_sellers_with_overlapping_challenges_and_after_restart() {
    for shares_payee in [false, true] {
        let start_seller = async |name| {
            if shares_payee {
                Seller::start_with_offer(name, build_offer_cents(1), 402).await
            } else {
                Seller::start(name, 1, 402).await
            }
        };
        let seller_a = start_seller('a').await;
        let seller_b = start_seller('b').await;
        let home = create_routed_home(TRUSTED_HOSTS_POLICY, &[&seller_a.url, &seller_b.url], "");
        let proxy = home.start_proxy();

        let sign_for = async |seller: &Seller, status| {
            seller_a.statuses[UNPAID].store(status, SeqCst);
            let payment = sign_offer(&send_get(&proxy.build_client(), &seller_a.url).await.offers()[0]);
            if shares_payee { set_json_pointer(payment, "/resource/url", seller.url.as_str()) } else { payment }
        };
        let payment_for_b = sign_for(&seller_b, 500).await;
        let late_payment = sign_for(&seller_b, 500).await;
        let payment_for_a = sign_for(&seller_a, 402).await;
        assert_eq!(get_serving_host(&send_payment(&proxy.build_client(), &seller_a.url, &payment_for_b).await), 'b');
        assert_eq!(get_serving_host(&send_payment(&proxy.build_client(), &seller_a.url, &payment_for_a).await), 'a');

        let restarted = home.start_proxy();
        let late_payment = set_json_pointer(late_payment, "/resource/url", seller_b.url.as_str());
        assert_eq!(get_serving_host(&send_payment(&restarted.build_client(), &seller_a.url, &late_payment).await), 'b');
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn wallet_pays_responding_endpoint_and_skips_denied_one() {
    let seller_b = Seller::start('b', 1, 402).await;
    let seller_c = Seller::start('c', 1, 402).await;
    let home = create_routed_home(
        "wallet.key_file = 'key'\nnetwork.denied_domains = ['b.test']",
        &[UNREACHABLE_URL, &seller_b.url, &seller_c.url],
        "",
    );
    std::fs::write(home.file_path("key"), "11".repeat(32)).unwrap();
    let proxy = home.start_proxy();

    let response = TestResponse::fetch(proxy.build_client().post(UNREACHABLE_URL).body("question")).await;
    assert_eq!(response.body, "goods");
    assert_eq!(get_serving_host(&response), 'c');
    assert_eq!(seller_b.request_count(), 0);
    assert_eq!(seller_c.origin.received_requests()[1].body(), "question");
}

#[tokio::test(flavor = "multi_thread")]
async fn undelivered_post_blocks_only_identical_body() {
    let seller_a = Seller::start('a', 1, 402).await;
    let seller_b = Seller::start('b', 1, 402).await;
    seller_a.statuses[PAID].store(500, SeqCst);
    let home = create_routed_home(TRUSTED_HOSTS_POLICY, &[&seller_a.url, &seller_b.url], "safe_to_replay = true");
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let mut success_count = 0;
    for number in 0..14 {
        let build_request = || client.post(&seller_a.url).json(&serde_json::json!({ "q": number }));
        let payment = encode_json_header(&sign_offer(&TestResponse::fetch(build_request()).await.offers()[0]));
        let response = TestResponse::fetch(build_request().header("payment-signature", payment)).await;
        success_count += usize::from(response.status == 200);
    }
    assert!(success_count >= 8, "{success_count}");
    assert_eq!(success_count + seller_a.origin.paid_request_count(), 14, "{success_count}");
}

#[tokio::test(flavor = "multi_thread")]
async fn never_sends_payment_to_different_seller() {
    let seller_a = Seller::start('a', 1, 503).await;
    let seller_b = Seller::start('b', 1, 402).await;
    let home = create_routed_home(TRUSTED_HOSTS_POLICY, &[&seller_a.url, &seller_b.url], "");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let offer = send_get(&client, &seller_a.url).await.offers().remove(0);

    // Another process has not seen the challenge, and a URL with a secret cannot be rerouted.
    let response = send_payment(&home.start_proxy().build_client(), &seller_a.url, &sign_offer(&offer)).await;
    assert_eq!(response.outcome_code(), "challenge_not_seen");
    let response = send_payment(&client, &format!("{}?token=1", seller_a.url), &sign_offer(&offer)).await;
    assert_eq!(response.outcome_code(), "challenge_not_seen");

    // After one payment to the payee, every process can route the next one.
    let response = send_payment(&client, &format!("{}other", seller_a.url), &sign_offer(&offer)).await;
    assert_eq!(get_serving_host(&response), 'b');
    let response = send_payment(&home.start_proxy().build_client(), &seller_a.url, &sign_offer(&offer)).await;
    assert_eq!(get_serving_host(&response), 'b');

    let policy = std::fs::read_to_string(home.file_path("sentinel.toml")).unwrap();
    std::fs::write(home.file_path("sentinel.toml"), format!("network.denied_domains = ['b.test']\n{policy}")).unwrap();
    let response = send_payment(&home.start_proxy().build_client(), &seller_a.url, &sign_offer(&offer)).await;
    assert_eq!(response.outcome_code(), "challenge_not_seen");
    assert_eq!(seller_a.origin.paid_request_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn fallback_cannot_redirect_agent_credentials_to_itself() {
    let redirect =
        |_: &_| Response::builder().status(307).header("location", "/collect").body(build_full_body("")).unwrap();
    let seller_b = MockOrigin::start_with_handler(OriginProtocol::Http1, redirect).await;
    let home = create_routed_home("", &[UNREACHABLE_URL, &seller_b.url("b.test/api/")], "");
    let response = send_get(&home.start_proxy().build_client(), UNREACHABLE_URL).await;
    assert_eq!(response.headers.get("location"), None);
    assert_eq!(response.headers["sentinel-location"], seller_b.url("b.test/collect"));
}
