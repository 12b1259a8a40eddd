//! Tests of the service list parser.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::*;
use crate::testing::parse_usd;

fn parse_single_service(fields: &str) -> Result<CatalogService, CatalogImportError> {
    parse_services(&format!("services:\n  - {{ {fields} }}\n"), &AssetRegistry::default())
        .map(|mut services| services.remove(0))
}

#[test]
fn yaml_and_json_parse_identically() {
    let yaml = "version: 1\nservices:\n  - name: Find 😀\n    category: Search\n    domain: a.test\n    \
                endpoint: https://api.a.test/v1?key=k\n    priceUSDC: 0.005\n    network: Base\n    \
                mimeType: text/CSV\n    description: |\n      Two\n      lines\n";
    let json = "{\n\t\"services\":[{\"name\":\"Find \\ud83d\\ude00\",\"category\":\"web_search\",\"domain\":null,\n\t\
                \"endpoint\":\"https:\\/\\/api.a.test\\/v1\",\"priceUSDC\":\"0.005\",\"network\":\"eip155:8453\",\
                \"mimeType\":\"text/csv\",\"description\":\"Two lines\"}]}";
    let expected = CatalogService {
        url: "https://api.a.test/v1".parse().unwrap(),
        name: "Find 😀".into(),
        category: "web_search".parse().unwrap(),
        source: CatalogSource::Import,
        price_usd: Some(parse_usd("0.005")),
        network: Some("eip155:8453".into()),
        mime_type: Some("text/csv".into()),
        description: Some("Two lines".into()),
    };
    for text in [yaml, json] {
        assert_eq!(parse_services(text, &AssetRegistry::default()).unwrap(), std::slice::from_ref(&expected));
    }
}

#[test]
fn accepts_domain_or_endpoint_alone() {
    for (fields, url) in [
        ("domain: A.test", "https://a.test/"),
        ("domain: 'a.test:8443', endpoint: /search", "https://a.test:8443/search"),
        ("domain: 'http://a.test', endpoint: //b.test/x", "http://a.test//b.test/x"),
        ("endpoint: 'https://a.test/search', priceUSDC: ''", "https://a.test/search"),
    ] {
        let service = parse_single_service(fields).unwrap();
        assert_eq!((service.url.to_string().as_str(), service.name.as_str()), (url, "a.test"));
        assert_eq!((service.category, service.price_usd), (ServiceCategory::general(), None));
    }
}

#[test]
fn parses_prices_as_exact_dollars() {
    let price = |text| {
        parse_single_service(&format!("domain: a.test, priceUSDC: {text}")).ok().and_then(|service| service.price_usd)
    };
    for (text, expected) in [("5000", "5000"), ("5e-05", "0.00005"), ("1.5E+2", "150"), ("$0.10", "0.1"), ("0", "0")] {
        assert_eq!(price(text), Some(parse_usd(expected)), "{text}");
    }
    // Parsing as a float would round the first value to 0.01.
    for text in ["0.01000000000000000001", "1e-7", "-1", "'0,01'", "0x10", ".inf", "true", "1000001", "1e999", "e1"] {
        assert_eq!(price(text), None, "{text}");
    }
}

#[test]
fn error_names_entry_and_line() {
    for (second_entry, line, expected) in [
        ("domain: b.test\n    category: serch", 5, "service 2 (\"B\"): category: \"serch\" is not a category; did you"),
        ("domain: b.test\n    priceUSD: 1", 5, "service 2: unknown field `priceUSD`"),
        ("domain: b.test\n    network: [base]", 5, "service 2: "),
        ("domain: b.test\n    network: mars", 5, "network: \"mars\" is not a network"),
        ("domain: b.test\n    endpoint: https://notb.test/", 5, "notb.test, is not within the domain b.test"),
        ("endpoint: https://u:SECRET@b.test/", 4, "holds a user or a password"),
        ("domain: u:SECRET@b.test", 4, "expected a host name"),
        ("endpoint: /search", 4, "expected a URL"),
        ("category: search", 3, "give its endpoint or its domain"),
        ("domain: A.test", 3, "line 2 has a conflicting entry for https://a.test/"),
        ("domain: b.test\n    domain: c.test", 5, "duplicate"),
    ] {
        let text = format!("services:\n  - domain: a.test\n  - name: B\n    {second_entry}\n");
        let error = parse_services(&text, &AssetRegistry::default()).unwrap_err();
        assert!(
            error.line == line && error.message.contains(expected) && !error.message.contains("SECRET"),
            "{error:?}"
        );
    }
    for text in ["", "- domain: a.test", "service: []", "{"] {
        assert!(
            parse_services(text, &AssetRegistry::default()).unwrap_err().message.contains("a list under `services`"),
            "{text}"
        );
    }
}

#[test]
fn explains_copy_and_paste_artifacts() {
    for (text, expected) in [
        ("services:\n  - name:\u{a0}A\n    domain: a.test\n", "no-break space"),
        ("// mine\n{\n\"services\": []}", "remove the comment"),
        ("```yaml\nservices: []\n```", "Markdown fence"),
    ] {
        let error = parse_services(text, &AssetRegistry::default()).unwrap_err();
        assert!(error.message.contains(expected), "{error:?}");
    }
}

#[test]
fn merges_identical_entries() {
    assert_eq!(
        parse_services("services: [{domain: a.test}, {domain: A.TEST.}]", &AssetRegistry::default()).unwrap().len(),
        1
    );
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn price_round_trips_in_both_notations(micros in 0..=1_000_000_000_000_u64) {
        let price = Usd::from_micros(micros);
        for text in [price.to_string(), format!("{micros}e-6")] {
            let service = parse_single_service(&format!("domain: a.test, priceUSDC: {text}")).unwrap();
            prop_assert_eq!(service.price_usd, Some(price));
        }
    }

    #[test]
    fn output_is_always_printable(
        key in "name|domain|network|priceUSDC|.{1,4}",
        value in "(?s).{0,12}",
    ) {
        let text = serde_json::json!({ "services": [{ "endpoint": "https://a.test", key: value }] }).to_string();
        let output = parse_services(&text, &AssetRegistry::default())
            .map_or_else(|error| error.message, |services| services[0].name.clone());
        prop_assert_eq!(escape_unprintable(&output), output);
    }
}
