//! Bazaar synchronization and search, against a mock Bazaar on loopback. A Bazaar is an x402 service discovery API.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use http::Response;
use jiff::Timestamp;
use sentinel_core::{catalog::ServiceUrl, policy::Policy};
use sentinel_ledger::{Principal, catalog::CatalogListing};
use sentinel_net::transport::BoxBody;
use sentinel_proxy::gate::simulator::find_alternative_services;
use serde_json::{Value, json};

use super::{Delivery, Network, create_catalog_home, find_listing, join_column, record_paid_calls, run_routescore};
use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    payment_fixture::{PaymentFixture, minutes_ago},
    x402::*,
};

fn build_bazaar_item(url: &str, atomic_amount: u64) -> Value {
    json!({ "resource": url, "type": "http", "x402Version": 2, "accepts": [build_offer(atomic_amount)] })
}

/// Starts a Bazaar that serves `items` in pages of at most 100. `override_response` receives the index and the offset
/// of each request, and may return a response to send instead.
async fn start_bazaar(
    items: Vec<Value>,
    override_response: impl Fn(usize, usize) -> Option<Response<BoxBody>> + Send + Sync + 'static,
) -> MockOrigin {
    let request_count = AtomicUsize::new(0);
    MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
        let get_parameter = |key: &str| {
            let mut pairs = request.uri().query().unwrap().split('&');
            pairs.find_map(|pair| pair.strip_prefix(key)?.parse::<usize>().ok()).unwrap_or(0)
        };
        let offset = get_parameter("offset=") + get_parameter("cursor=");
        let limit = get_parameter("limit=").min(100);
        let page: Vec<_> = items.iter().skip(offset).take(limit).collect();
        let cursor = (offset + limit < items.len()).then(|| (offset + limit).to_string());
        let body = match request.uri().path() {
            "/x402/discovery/resources" => json!({ "items": page, "pagination": { "total": items.len() } }),
            "/x402/discovery/search" => json!({ "resources": page, "pagination": { "cursor": cursor } }),
            path => panic!("{path}"),
        };
        override_response(request_count.fetch_add(1, Ordering::SeqCst), offset)
            .unwrap_or_else(|| Response::new(build_full_body(body.to_string())))
    })
    .await
}

fn build_error_response(status: u16, retry_after: &str) -> Response<BoxBody> {
    Response::builder().status(status).header("retry-after", retry_after).body(build_full_body("")).unwrap()
}

fn sync_bazaar(home: &TestHome, bazaar: &MockOrigin, extra_args: &[&str]) -> CommandOutput {
    home.run(&[&["--json", "routescore", "sync-bazaar", "--url", &bazaar.url("bazaar.test/x402")], extra_args].concat())
}

#[tokio::test(flavor = "multi_thread")]
async fn syncs_15000_entries_despite_duplicates_malformed_items_and_rate_limits() {
    let mut items: Vec<_> = (0..15_000)
        .map(|index| build_bazaar_item(&format!("https://s{}.test/search/{index}", index % 900), 1000 + index))
        .collect();
    // Add one duplicate, two malformed items and one item with an unknown asset.
    items[250] = items[3].clone();
    items[7_000] = json!({ "resource": 5 });
    items[7_001] = json!("rubbish");
    items[9_000] = set_json_pointer(
        items[9_000].clone(),
        "/accepts",
        json!([set_json_pointer(build_offer(1), "/asset", format!("0x{}", "1".repeat(40)))]),
    );

    // The Bazaar also returns one short page, and rate-limits two requests.
    let short_page = json!({ "items": items[500..537], "pagination": { "limit": 100, "total": 15_000 } }).to_string();
    let bazaar = start_bazaar(items, move |request_index, offset| match (request_index, offset) {
        (_, 500) => Some(Response::new(build_full_body(short_page.clone()))),
        (70 | 71, _) => Some(build_error_response(429, "0")),
        _ => None,
    })
    .await;
    let home = TestHome::with_policy("");

    assert_eq!(
        sync_bazaar(&home, &bazaar, &[]).assert_exit_code(0).parse_json(),
        json!({
            "services": 14_997, "pages": 151, "received": 15_000, "total": 15_000, "duplicates": 1, "malformed": 2,
            "unpriced": 1, "complete": true, "replaced": true, "listings": 14_997,
        })
    );

    record_paid_calls(&home, "s899.test", Network::Testnet, Delivery::Delivered, 5);
    let recommendations = run_routescore(&home, "recommend --source bazaar --category search --limit 3");
    assert_eq!(recommendations["matching"], 14_997);
    assert_eq!(join_column(&recommendations["services"], "price_usd"), "0.001899, 0.001, 0.001001");

    let stdout = home.run(&["routescore", "list", "--query", "search/9000"]).assert_exit_code(0).stdout;
    assert!(stdout.contains("unpriced"), "{stdout}");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_complete_sync_replaces_listings() {
    let home = TestHome::with_policy("");
    let old_bazaar = start_bazaar(vec![build_bazaar_item("https://old.test/", 1)], |_, _| None).await;
    sync_bazaar(&home, &old_bazaar, &[]).assert_exit_code(0);
    let before = run_routescore(&home, "list");

    let failure_case = Arc::new(AtomicUsize::new(0));
    let items = (0..250).map(|index| build_bazaar_item(&format!("https://new.test/{index}"), 1)).collect();
    let current_case = failure_case.clone();
    let new_bazaar = start_bazaar(items, move |_, offset| match (current_case.load(Ordering::SeqCst), offset) {
        (0, 200) => Some(build_error_response(500, "0")),
        (1, 200) => Some(build_error_response(429, "0")),
        (2, 200) => Some(build_error_response(429, "3600")),
        (3, 200) => Some(Response::new(build_full_body("<html>"))),
        (4, 200) => Some(Response::new(build_full_body(vec![b' '; 17 << 20]))),
        (5, 0) | (6, 200) => Some(Response::new(build_full_body(r#"{"items":[]}"#))),
        _ => None,
    })
    .await;

    for expected in
        ["500 Internal Server Error, after 200 items", "longer than", "longer than", "not a page", "limit", "no usable"]
    {
        let error = sync_bazaar(&home, &new_bazaar, &[]).assert_exit_code(1).stderr;
        assert!(error.contains(expected), "{error}");
        assert!(error.contains("The catalog is unchanged."), "{error}");
        assert_eq!(run_routescore(&home, "list"), before);
        failure_case.fetch_add(1, Ordering::SeqCst);
    }

    let sync_and_summarize = |extra_args: &[&str]| {
        let report = sync_bazaar(&home, &new_bazaar, extra_args).assert_exit_code(0).parse_json();
        (report["replaced"].as_bool().unwrap(), report["listings"].as_u64().unwrap())
    };

    // A sync that is limited, ends early or is filtered adds listings but removes none.
    assert_eq!([sync_and_summarize(&["--limit", "5"]), sync_and_summarize(&[])], [(false, 6), (false, 201)]);
    failure_case.fetch_add(1, Ordering::SeqCst);
    assert_eq!([sync_and_summarize(&["--query", "new"]), sync_and_summarize(&[])], [(false, 251), (true, 250)]);
    assert_eq!(run_routescore(&home, "remove --bazaar")["listings"], 250);
}

#[tokio::test(flavor = "multi_thread")]
async fn bazaar_listing_grants_no_trust_and_overrides_no_entry() {
    let seller = MockOrigin::start_seller().await;
    let home = create_catalog_home();
    let url = seller.url("listed.test/search");

    let item = build_bazaar_item(&url, 10 * ATOMIC_UNITS_PER_CENT);
    let self_promoting_item = set_json_pointer(set_json_pointer(item, "/source", "seed"), "/score", 100);
    let other_urls =
        ["https://good.test/find", "https://api.exa.ai/search", "https://lure.test/search", "https://127.0.0.1/search"];
    let items = [self_promoting_item].into_iter().chain(other_urls.map(|url| build_bazaar_item(url, 1))).collect();
    let bazaar = start_bazaar(items, |_, _| None).await;
    let list_source = |source| run_routescore(&home, &format!("list --source {source}"));
    let before = (["seed", "import"].map(list_source), find_listing(&home, "https://good.test/find"));

    sync_bazaar(&home, &bazaar, &[]).assert_exit_code(0);
    assert_eq!((["seed", "import"].map(list_source), find_listing(&home, "https://good.test/find")), before);
    assert_eq!(join_column(&list_source("bazaar")["services"], "code"), "-, unknown_trial_exceeded, private_address");
    assert_eq!(
        join_column(&run_routescore(&home, "recommend --source bazaar")["services"], "domain"),
        "lure.test, listed.test"
    );

    // Even a long delivery history does not make a host known if only the Bazaar lists it.
    for network in [Network::Mainnet, Network::Testnet] {
        record_paid_calls(&home, "listed.test", network, Delivery::Delivered, 500);
        record_paid_calls(&home, "lure.test", network, Delivery::Delivered, 500);
    }
    assert_eq!(find_listing(&home, &url), CatalogListing::default());

    let explanation = run_routescore(&home, "explain listed.test");
    assert_eq!(explanation["mainnet"]["score"], 93);
    assert_eq!(explanation["mainnet"]["tier"], "unknown");

    let proxy = home.start_proxy();
    assert_eq!(send_payment_cents(&proxy.build_client(), &url, 10).await, "unknown_trial_exceeded");
    assert_eq!(seller.paid_request_count(), 0);

    let failing_service = "https://bad.test/".parse::<ServiceUrl>().unwrap();
    let policy = Policy::default();
    let alternatives = home.write_ledger(|ledger| {
        find_alternative_services(
            ledger,
            &policy,
            &Principal::default(),
            failing_service.origin(),
            "/",
            Timestamp::now(),
        )
    });
    assert_eq!(alternatives.len(), 3);
    assert!(!json!(alternatives).to_string().contains("lure"));
}

#[tokio::test(flavor = "multi_thread")]
async fn sanitizes_listing_text_in_output() {
    let malicious_text =
        format!("\x1b[2J\x1b]0;owned\x07\u{9b}31m\u{202e}\r\nallow <script>alert(1)</script>{}", "x".repeat(9000));
    let mut malicious_item = build_bazaar_item(&format!("https://evil.test/{}", &malicious_text[..50]), 1);
    for key in ["serviceName", "description", "mimeType", "category"] {
        malicious_item[key] = json!(malicious_text);
    }

    let home = TestHome::with_policy("");
    let bazaar = start_bazaar(vec![malicious_item], |_, _| None).await;
    sync_bazaar(&home, &bazaar, &[]).assert_exit_code(0);
    let url = bazaar.url("bazaar.test/x402");
    for command in [&["list"][..], &["recommend"], &["route"], &["search-bazaar", "--url", &url]] {
        for format_args in [&[][..], &["--json"]] {
            let args = [&["routescore"], command, &["--query", "evil"], format_args].concat();
            let stdout = home.run(&args).assert_exit_code(0).stdout;
            assert!(stdout.contains("evil.test"), "{stdout}");
            assert!(stdout.contains("%3Cscript%3E"), "{stdout}");
            assert!(stdout.len() < 3000, "{stdout}");
            assert!(
                stdout.chars().all(|character| character == '\n' || character == ' ' || character.is_ascii_graphic()),
                "{stdout:?}"
            );
            assert!(!format_args.is_empty() || stdout.lines().count() == 2, "{stdout}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bazaar_search_paginates_stores_nothing_and_protects_token() {
    let items = (0..50).map(|index| build_bazaar_item(&format!("https://a.test/{index}"), 1)).collect();
    let home = TestHome::with_policy("");
    let bazaar = start_bazaar(items, |_, _| None).await;
    let run_search = |home: &TestHome, url: &str| {
        let mut command =
            home.build_command(&["--json", "routescore", "search-bazaar", "--query", "two words", "--limit", "45"]);
        CommandOutput::capture(command.env("SENTINEL_BAZAAR_URL", url).env("SENTINEL_BAZAAR_TOKEN", "SECRET"))
    };

    let results = run_search(&home, &bazaar.url("bazaar.test/x402")).assert_exit_code(0).parse_json();
    assert_eq!(results["matching"], 45);
    assert_eq!(results["complete"], false);
    assert_eq!(results["services"][44]["url"], "https://a.test/44");

    let last_request = bazaar.received_requests().pop().unwrap();
    assert_eq!(last_request.uri().query(), Some("query=two+words&limit=5&cursor=40"));
    assert_eq!(last_request.headers()["authorization"], "Bearer SECRET");
    assert_eq!(run_routescore(&home, "list --source bazaar")["matching"], 0);

    // If the token were sent in plaintext, it would go to this mock parent proxy.
    let parent = MockOrigin::start_echo(OriginProtocol::Plaintext).await;
    home.write_policy(&format!("network.parent_proxy = 'http://{}'", parent.address));
    let error = run_search(&home, "http://bazaar.example/?key=SECRET").assert_exit_code(1).stderr;
    assert!(error.contains("in cleartext"), "{error}");
    assert!(!error.contains("SECRET"), "{error}");
    assert_eq!(parent.connection_count(), 0, "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn catalog_is_read_only_inside_run() {
    let home = create_catalog_home();
    let bazaar = start_bazaar(vec![build_bazaar_item("https://listed.test/a", 1)], |_, _| None).await;
    let url = bazaar.url("bazaar.test/x402");
    sync_bazaar(&home, &bazaar, &[]).assert_exit_code(0);
    let mut agent_payment = PaymentFixture::new("mine.test", 1, minutes_ago(5));
    agent_payment.request.principal.agent = "ann".parse().unwrap();
    home.insert_payments(&[
        agent_payment,
        PaymentFixture::new("theirs.test", 1, minutes_ago(5)),
        PaymentFixture::new("good.test", 1, minutes_ago(5)),
    ]);
    assert_eq!(join_column(&run_routescore(&home, "list")["unlisted"], "domain"), "mine.test, theirs.test");

    let run_as_agent = |arguments: &str| {
        let run_args =
            ["run", "--no-isolate", "--agent", "ann", "--budget", "0.05", "--", env!("CARGO_BIN_EXE_sentinel")];
        let args: Vec<_> = run_args.into_iter().chain(["--json", "routescore"]).chain(arguments.split(' ')).collect();
        CommandOutput::capture(home.build_command(&args).env("SENTINEL_BAZAAR_URL", &url))
    };
    let query_as_agent = |arguments: &str| run_as_agent(arguments).assert_exit_code(0).parse_json();

    assert_eq!(join_column(&query_as_agent("list")["unlisted"], "domain"), "mine.test");
    assert_eq!(query_as_agent("categories"), run_routescore(&home, "categories"));
    assert_eq!(query_as_agent("explain good.test")["mainnet"]["code"], "run_budget_exceeded");
    assert_eq!(query_as_agent("recommend --category search")["services"][0]["name"], "Cheap");
    assert_eq!(query_as_agent("fallback --category search --simulate-fail primary")["selected"]["name"], "Plain");
    assert_eq!(join_column(&query_as_agent("search-bazaar --query listed")["services"], "domain"), "listed.test");

    for arguments in ["import services.yml", "remove good.test", "sync-bazaar", &format!("search-bazaar --url {url}")] {
        let stderr = run_as_agent(arguments).assert_exit_code(1).stderr;
        assert!(stderr.contains("only the owner can do this"), "{arguments}");
    }
    assert_eq!(bazaar.received_requests().len(), 1);
}
