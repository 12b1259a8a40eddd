//! Tests of Bazaar item parsing and pagination.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;
use serde_json::{Value, json};

use super::*;
use crate::testing::parse_usd;

const USDC: &str = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913";
const TEST_USDC: &str = "0x036CbD53842c5426634e7929541eC2318f3dCF7e";
const PAYEE: &str = "0x1111111111111111111111111111111111111111";

fn build_offer(network: &str, asset: &str, amount: &str) -> Value {
    json!({ "scheme": "exact", "network": network, "asset": asset, "amount": amount, "payTo": PAYEE })
}

fn build_item(number: usize) -> Value {
    json!({ "resource": format!("https://a.test/{number}"), "accepts": [build_offer("eip155:8453", USDC, "500")] })
}

fn parse_item(item: &Value) -> Option<CatalogService> {
    entry::parse_service(&item.to_string(), &AssetRegistry::default())
}

/// Runs a paginator to completion. `serve` receives each request and its offset, and returns the page.
fn fetch_all_pages(
    query: Option<&str>,
    limit: Option<u32>,
    mut serve: impl FnMut(&str, usize) -> Value,
) -> Result<(Vec<CatalogService>, BazaarFetchStats), BazaarPaginationError> {
    let assets = AssetRegistry::default();
    let mut paginator = BazaarPaginator::new(&assets, query, limit);
    while let Some(request) = paginator.build_next_request() {
        let offset = request.split_once("offset=").map_or(0, |(_, offset)| offset.parse().unwrap());
        paginator.process_page(serve(&request, offset).to_string().as_bytes())?;
    }
    Ok((paginator.services, paginator.stats))
}

#[test]
fn prices_offers_with_the_asset_registry() {
    let offer_with_18_decimals =
        build_offer("eip155:4326", "0xFAfDdbb3FC7688494971a79cc65DCa3EF82079E7", "10000000000000000");
    let mainnet_offer = |amount| build_offer("eip155:8453", USDC, amount);
    let testnet_offer = build_offer("eip155:84532", TEST_USDC, "1");
    for (accepts, expected) in [
        (json!([mainnet_offer("500")]), Some("0.0005")),
        (json!([offer_with_18_decimals]), Some("0.01")),
        (json!([testnet_offer, mainnet_offer("30000"), mainnet_offer("20000")]), Some("0.02")),
        (json!([build_offer("eip155:8453", PAYEE, "500")]), None),
        (json!([build_offer("mars:1", USDC, "500")]), None),
        (json!([mainnet_offer(&"9".repeat(40))]), None),
    ] {
        let service = parse_item(&json!({ "resource": "https://a.test", "accepts": accepts })).unwrap();
        assert_eq!(service.price_usd, expected.map(parse_usd), "{accepts}");
    }
}

#[test]
fn reads_version_1_metadata_from_offer() {
    let offer = json!({
        "scheme": "exact", "network": "base", "asset": USDC, "maxAmountRequired": "25000", "payTo": PAYEE,
        "description": "Crawl a site", "mimeType": "text/html",
    });
    let service =
        parse_item(&json!({ "x402Version": 1, "resource": "https://a.test/x?k=1", "accepts": [offer] })).unwrap();
    assert_eq!(
        json!(service),
        json!({
            "url": "https://a.test/x", "name": "a.test", "category": "scraping", "source": "bazaar",
            "price_usd": "0.025", "network": "eip155:8453", "mime_type": "text/html", "description": "Crawl a site",
        })
    );
}

#[test]
fn rejects_item_without_url_or_offer() {
    let build_item_with = |key: &str, value| {
        let mut item = build_item(0);
        item[key] = value;
        item
    };
    for item in [
        json!(null),
        json!([1]),
        build_item_with("resource", json!(7)),
        build_item_with("resource", json!("javascript:alert(1)")),
        build_item_with("accepts", json!([])),
        build_item_with("accepts", json!([build_offer("eip155:8453", USDC, "0.01")])),
    ] {
        assert_eq!(parse_item(&item), None, "{item}");
    }
    assert_eq!(
        parse_item(&build_item_with("source", json!("seed"))).unwrap().source,
        crate::catalog::CatalogSource::Bazaar
    );
}

#[test]
fn truncated_listing_is_incomplete() {
    let serve_fewer_than_total = |_: &str, offset| {
        let items: Vec<_> = (offset..3).map(build_item).collect();
        json!({ "items": items, "pagination": { "total": 9 } })
    };
    let (services, stats) = fetch_all_pages(None, None, serve_fewer_than_total).unwrap();
    assert_eq!((services.len(), stats.total, stats.complete), (3, Some(9), false));
    let serve_all =
        |_: &str, _| json!({ "items": [build_item(1), build_item(2), build_item(3)], "pagination": { "total": 3 } });
    assert_eq!([2, 3].map(|limit| fetch_all_pages(None, Some(limit), serve_all).unwrap().1.complete), [false, true]);
}

#[test]
fn detects_server_that_ignores_offset() {
    let serve_same_page =
        |_: &str, _| json!({ "items": [build_item(1), build_item(2)], "pagination": { "total": 50 } });
    assert_eq!(fetch_all_pages(None, None, serve_same_page).unwrap_err(), BazaarPaginationError::RepeatedPage);
    let (services, stats) =
        fetch_all_pages(None, None, |_, _| json!({ "items": [build_item(1), build_item(2)] })).unwrap();
    assert_eq!((services.len(), stats.duplicates, stats.complete), (2, 0, true));
}

#[test]
fn enforces_limits_and_rejects_malformed_page() {
    let serve_endlessly =
        |size: usize| move |_: &str, offset: usize| json!({ "items": (offset..offset + size).collect::<Vec<_>>() });
    assert_eq!(
        [1, 30_000].map(|size| fetch_all_pages(None, None, serve_endlessly(size)).unwrap_err()),
        [BazaarPaginationError::TooLarge, BazaarPaginationError::TooLarge]
    );
    assert_eq!(
        fetch_all_pages(None, None, |_, _| json!({ "error": "no" })).unwrap_err(),
        BazaarPaginationError::MalformedPage
    );
}

#[test]
fn search_follows_cursor() {
    let mut requests = Vec::new();
    let (services, stats) = fetch_all_pages(Some("a&b c"), None, |request, _| {
        requests.push(request.to_owned());
        let cursor = (requests.len() == 1).then_some("x/=");
        json!({ "resources": [build_item(requests.len())], "pagination": { "cursor": cursor } })
    })
    .unwrap();
    assert_eq!((services.len(), stats.complete), (2, true));
    assert_eq!(requests[1], "/discovery/search?query=a%26b+c&limit=20&cursor=x%2F%3D");
    let serve_partial_results =
        |_: &str, _| json!({ "resources": [build_item(1)], "partialResults": true, "pagination": null });
    assert!(!fetch_all_pages(Some("a"), None, serve_partial_results).unwrap().1.complete);
}

proptest! {
    #![proptest_config(build_proptest_config(64))]

    /// Each item is either malformed, or has a URL made from a number that may repeat.
    #[test]
    fn counts_each_item_once_for_any_page_size(
        items in prop::collection::vec(prop::option::weighted(0.9, 0..60_usize), 0..80),
        sizes in prop::collection::vec(1..12_usize, 1..5),
        reports_total: bool,
    ) {
        let all_items: Vec<_> = items.iter().enumerate().map(|(index, number)| {
            let mut item = number.map_or(json!({}), build_item);
            item["lastUpdated"] = index.into();
            item
        }).collect();
        let mut sizes = sizes.iter().cycle();
        let (services, stats) = fetch_all_pages(None, None, |_, offset| {
            let page: Vec<_> = all_items.iter().skip(offset).take(*sizes.next().unwrap()).collect();
            json!({ "items": page, "pagination": { "total": reports_total.then_some(all_items.len()) } })
        }).unwrap();
        let valid_count = items.iter().flatten().count();
        let distinct_count = items.iter().flatten().collect::<HashSet<_>>().len();
        prop_assert_eq!((services.len(), stats.complete), (distinct_count, true));
        let expected_counts = [valid_count - distinct_count, items.len() - valid_count];
        prop_assert_eq!([stats.duplicates, stats.malformed], expected_counts.map(|count| count as u64));
    }
}
