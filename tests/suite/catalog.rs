//! Tests of the service catalog: imports, Bazaar synchronization and the `routescore` commands.

mod bazaar;

use std::{fs, time::Duration};

use jiff::Timestamp;
use sentinel_core::{
    catalog::ServiceUrl,
    money::Usd,
    policy::Policy,
    score::{CallValue, DeliveryResult},
};
use sentinel_ledger::{Principal, catalog::CatalogListing};
use sentinel_proxy::gate::simulator::find_alternative_services;
use serde_json::{Value, json};

use crate::support::binary::{CommandOutput, TestHome};

const SERVICES_YAML: &str = "services:
  - { name: Good, category: search, domain: good.test, endpoint: /find, priceUSDC: 0.10, network: base }
  - { name: Good too, category: search, domain: good.test, endpoint: /find/more, priceUSDC: 0.20 }
  - { name: Cheap, category: search, domain: cheap.test, priceUSDC: 0.001 }
  - { name: Plain, category: search, domain: plain.test, priceUSDC: 0.002 }
  - { name: Dear, category: search, domain: dear.test, priceUSDC: 0.10 }
  - { name: Bad, category: search, domain: bad.test, priceUSDC: 0.001 }
  - { name: Denied, category: search, domain: denied.test, priceUSDC: 0 }
  - { name: Priceless, category: search, domain: priceless.test }
  - { name: Painter, category: images, domain: paint.test, priceUSDC: 0.001, description: Oils and inks }
";
const DENYLIST_POLICY: &str = "payments.denied_domains = ['denied.test', 'exa.ai']";

/// Writes `text` to `services.yml` and imports it.
fn import_services(home: &TestHome, text: &str) -> CommandOutput {
    fs::write(home.file_path("services.yml"), text).unwrap();
    home.run(&["--json", "routescore", "import", home.file_path("services.yml").to_str().unwrap()])
}

/// The kind of network on which calls were paid.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Network {
    Mainnet,
    Testnet,
}

/// Whether paid calls were delivered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    Delivered,
    Failed,
}

/// Records `call_count` paid calls of one cent to `host` on `network`, all with the same `delivery`.
pub(crate) fn record_paid_calls(home: &TestHome, host: &str, network: Network, delivery: Delivery, call_count: u32) {
    let success = DeliveryResult::Delivered {
        latency: Duration::from_millis(200),
        has_wrong_content_type: false,
        is_overpriced: false,
    };
    let call_value = CallValue::Paid { usd: Usd::from_cents(1), is_testnet: network == Network::Testnet };
    let delivery_result = if delivery == Delivery::Delivered { success } else { DeliveryResult::Failed };
    home.write_ledger(|ledger| {
        ledger.update_evidence(host, |evidence| {
            evidence.record_calls(call_value, delivery_result, call_count, Timestamp::now())
        })
    });
}

/// Creates a home with [`SERVICES_YAML`] imported, and with a delivery history for three of its hosts.
fn create_catalog_home() -> TestHome {
    let home = TestHome::with_policy(DENYLIST_POLICY);
    import_services(&home, SERVICES_YAML).assert_exit_code(0);
    record_paid_calls(&home, "good.test", Network::Mainnet, Delivery::Delivered, 60);
    record_paid_calls(&home, "denied.test", Network::Mainnet, Delivery::Delivered, 200);
    record_paid_calls(&home, "bad.test", Network::Mainnet, Delivery::Failed, 60);
    home
}

/// Runs `sentinel routescore` with the space-separated `arguments`, and returns its JSON output.
fn run_routescore(home: &TestHome, arguments: &str) -> Value {
    home.run_json(&["routescore"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>())
}

/// Joins `field` of each of `rows` with commas. A missing value is written as `-`.
fn join_column(rows: &Value, field: &str) -> String {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap_or("-")).collect::<Vec<_>>().join(", ")
}

fn find_listing(home: &TestHome, url: &str) -> CatalogListing {
    let (root, path) = url.split_at(url.match_indices('/').nth(2).unwrap().0);
    home.write_ledger(|ledger| ledger.find_listing(root.parse::<ServiceUrl>().unwrap().origin(), path))
}

#[test]
fn import_is_atomic_idempotent_and_removable() {
    let home = TestHome::with_policy("");
    let invalid_yaml = format!("{SERVICES_YAML}  - name: Last\n    domain: last.test\n    priceUSDC: cheap\n");
    let output = import_services(&home, &invalid_yaml);
    assert!(output.assert_exit_code(1).stderr.contains(r#"services.yml:13: service 10 (\"Last\"): priceUSDC"#));
    assert_eq!(run_routescore(&home, "list --source import")["matching"], 0);

    let import_and_count = |text: &str| {
        let report = import_services(&home, text).assert_exit_code(0).parse_json();
        ["added", "updated", "unchanged"].map(|key| report[key].as_u64().unwrap())
    };

    assert_eq!(import_and_count(SERVICES_YAML), [9, 0, 0]);
    let before = run_routescore(&home, "list");
    assert_eq!(import_and_count(SERVICES_YAML), [0, 0, 9]);
    assert_eq!(run_routescore(&home, "list"), before);
    assert_eq!(import_and_count(r#"{"services": [{"domain": "cheap.test", "priceUSDC": 5e-6}]}"#), [0, 1, 0]);
    assert_eq!(join_column(&run_routescore(&home, "list --query cheap")["services"], "price_usd"), "0.000005");

    assert_eq!(run_routescore(&home, "remove https://GOOD.test/find/more")["imports"], 1);
    assert_eq!(run_routescore(&home, "explain good.test")["catalogued"], true);
    assert_eq!(run_routescore(&home, "remove good.test")["imports"], 1);
    assert_eq!(run_routescore(&home, "explain good.test")["catalogued"], false);
    assert!(home.run(&["routescore", "remove", "good.test"]).assert_exit_code(1).stderr.contains("no such entry"));
    assert!(home.run(&["routescore", "remove", "api.exa.ai"]).assert_exit_code(1).stderr.contains("is a seed"));
}

#[test]
fn matches_request_to_longest_catalog_prefix() {
    let home = TestHome::with_policy("");
    let services = "services:
      - { endpoint: 'https://a.test/v1', category: search, priceUSDC: 0.01, mimeType: text/csv }
      - { endpoint: 'https://a.test/v1/paint', category: images }
      - { endpoint: 'https://b.test/only', category: storage }
      - { endpoint: 'https://api.exa.ai/contents', category: search, priceUSDC: 0.03 }";
    import_services(&home, services).assert_exit_code(0);

    for (url, expected) in [
        ("https://a.test/v1", "true web_search 0.01 text/csv"),
        ("https://a.test/v1/painter", "true web_search - -"),
        ("https://a.test/v1/paint/oil", "true image_generation - -"),
        ("https://a.test/v1/x/../paint", "true - - -"),
        ("https://a.test/v10", "true - - -"),
        ("https://a.test:8443/v1", "true - - -"),
        ("https://b.test/other", "true storage - -"),
        ("https://sub.b.test/only", "false - - -"),
        ("https://api.exa.ai/search", "true web_search 0.005 application/json"),
        ("https://api.exa.ai/contents", "true web_search 0.03 -"),
        ("https://api.exa.ai/other", "true web_search - -"),
        ("https://api.venice.ai/chat", "false inference - -"),
    ] {
        let CatalogListing { is_catalogued, category, price, mime_type } = find_listing(&home, url);
        let optional_fields =
            [category.map(|value| value.to_string()), price.map(|value| value.to_string()), mime_type];
        let fields = optional_fields.map(|value| value.unwrap_or("-".into())).join(" ");
        assert_eq!(format!("{is_catalogued} {fields}"), expected, "{url}");

        let host = url.parse::<ServiceUrl>().unwrap().host().clone();
        assert_eq!(home.write_ledger(|ledger| ledger.is_catalogued(&host)), is_catalogued, "{url}");
    }
}

#[test]
fn ranks_services_by_policy_then_score_then_price() {
    let home = create_catalog_home();
    let services = &run_routescore(&home, "list --category search --source import")["services"];
    assert_eq!(join_column(services, "name"), "Good, Good too, Cheap, Plain, Dear, Priceless, Denied, Bad");
    assert_eq!(join_column(services, "code"), "-, -, -, -, unknown_trial_exceeded, -, host_denied, score_too_low");
    assert_eq!([&services[0]["tier"], &services[2]["tier"]], ["known", "unknown"]);

    let list_recommended =
        |arguments: &str| join_column(&run_routescore(&home, &format!("recommend {arguments}"))["services"], "name");
    assert_eq!(list_recommended("--category serp --limit 20"), "Good, Cheap, Plain, Dear, Priceless, Bad");
    assert_eq!(list_recommended("--category search --max-price 0.001"), "Cheap, Bad");
    assert_eq!(list_recommended("--query INKS"), "Painter");
    assert_eq!(list_recommended("--query denied"), "");

    let categories = run_routescore(&home, "categories");
    assert_eq!(categories.as_array().unwrap().len(), 15);
    assert_eq!(categories[0]["services"], 9);

    let stderr = home.run(&["routescore", "list", "--category", "serch"]).assert_exit_code(2).stderr;
    assert!(stderr.contains("mean web_search?"), "{stderr}");

    home.write_policy("network.block_unknown = true\nnetwork.allowed_domains = ['plain.test']");
    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(list_recommended("--limit 20"), "Plain");
}

#[test]
fn route_falls_back_to_other_payable_hosts() {
    let home = create_catalog_home();
    let plan = run_routescore(&home, "route --category search");
    assert_eq!([&plan["primary"]["name"], &plan["selected"]["name"]], ["Good", "Good"]);
    assert_eq!(join_column(&plan["fallbacks"], "name"), "Cheap, Plain, Dear");
    assert_eq!(run_routescore(&home, "route"), plan);

    let fallback = run_routescore(&home, "fallback --category search --simulate-fail primary");
    assert_eq!(fallback["failed"], json!(["https://good.test/find"]));
    assert_eq!(fallback["selected"]["name"], "Cheap");
    assert_eq!(
        run_routescore(&home, "fallback --category search --simulate-fail primary,cheap.test")["selected"]["name"],
        "Plain"
    );

    let run_fallback = |extra_args: &[&str]| home.run(&[&["routescore", "fallback"], extra_args].concat());
    assert!(run_fallback(&["--simulate-fail", "all"]).assert_exit_code(1).stdout.contains("No service is left."));
    assert!(run_fallback(&["--query", "bad.test"]).assert_exit_code(1).stdout.contains("none could be paid now"));
    run_fallback(&["--simulate-fail", "primry"]).assert_exit_code(2);
}

#[test]
fn suggests_only_alternatives_payable_without_approval() {
    let home = create_catalog_home();
    let policy = toml::from_str::<Policy>(DENYLIST_POLICY).unwrap();
    let find_alternatives = |url: &str| {
        let url: ServiceUrl = url.parse().unwrap();
        let principal = Principal::default();
        let now = Timestamp::now();
        let alternatives = home.write_ledger(|ledger| {
            find_alternative_services(ledger, &policy, &principal, url.origin(), url.path(), now)
        });
        json!(alternatives)
    };

    assert_eq!(
        find_alternatives("https://bad.test/x")[0],
        json!({ "url": "https://good.test/find", "price": "0.10", "score": 88 })
    );
    assert_eq!(join_column(&find_alternatives("https://bad.test/x"), "price"), "0.10, 0.001, 0.002");
    assert_eq!(
        join_column(&find_alternatives("https://good.test/find"), "url"),
        "https://cheap.test/, https://plain.test/"
    );
    assert_eq!(find_alternatives("https://paint.test/"), json!([]));
    assert_eq!(find_alternatives("https://stranger.test/"), json!([]));

    home.run(&["pause"]).assert_exit_code(0);
    assert_eq!(find_alternatives("https://bad.test/x"), json!([]));
}

#[test]
fn explain_terms_sum_to_score_and_separate_testnets() {
    let home = create_catalog_home();
    record_paid_calls(&home, "good.test", Network::Mainnet, Delivery::Failed, 3);

    let explanation = run_routescore(&home, "explain GOOD.test");
    let get_term = |name: &str| explanation["mainnet"][name].as_f64().unwrap();
    let penalty: f64 = ["failed", "slow", "wrong_type", "overpriced", "minor"].map(get_term).iter().sum();
    assert!(penalty > 3.0, "{explanation}");
    assert_eq!((get_term("prior") + get_term("delivered") - penalty).round(), get_term("score"), "{explanation}");
    assert_eq!(explanation["amount_usd"], "0.10");
    assert_eq!(explanation["mainnet"]["basis"], "known");
    assert_eq!(explanation["testnet"], Value::Null);
    assert_eq!(run_routescore(&home, "explain good.test --amount 1")["mainnet"]["code"], "per_request_exceeded");

    record_paid_calls(&home, "dear.test", Network::Testnet, Delivery::Delivered, 60);
    let testnet_only = run_routescore(&home, "explain dear.test");
    assert_eq!([&testnet_only["mainnet"]["tier"], &testnet_only["testnet"]["tier"]], ["unknown", "known"]);

    let text = home.run(&["routescore", "explain", "dear.test"]).assert_exit_code(0).stdout;
    assert!(text.contains("Mainnet: score 70, tier unknown"), "{text}");
    assert!(text.contains("for 60 paid calls"), "{text}");
}
