//! Fuzzes the parsers of service files and Bazaar pages. Each endpoint is unique and has no query, all text is safe to
//! print, and no service from a Bazaar is trusted.

#![no_main]

use std::{collections::HashSet, sync::LazyLock};

use sentinel_core::{
    asset::AssetRegistry,
    catalog::{CatalogService, bazaar::BazaarPaginator, import::parse_services},
};
use sentinel_util::text::escape_unprintable;

static ASSETS: LazyLock<AssetRegistry> = LazyLock::new(AssetRegistry::default);

libfuzzer_sys::fuzz_target!(|text: &str| {
    match parse_services(text, &ASSETS) {
        Ok(services) => assert_service_invariants(&services, true),
        Err(error) => {
            assert!(error.line > 0, "{error:?}");
            assert_eq!(error.message, escape_unprintable(&error.message));
        }
    }

    let mut paginator = BazaarPaginator::new(&ASSETS, None, None);
    if paginator.process_page(text.as_bytes()).is_ok() {
        assert_service_invariants(&paginator.services, false);
    }
});

/// Asserts that `services` are unique and printable, and that their source is trusted exactly if `is_trusted`.
fn assert_service_invariants(services: &[CatalogService], is_trusted: bool) {
    let mut seen_urls = HashSet::new();
    for service in services {
        let url = service.url.to_string();
        assert!(seen_urls.insert(&service.url), "{url} is a duplicate");
        assert!(!url.contains(['?', '#']), "{url} has a query or fragment");
        assert_eq!(url.parse().ok().as_ref(), Some(&service.url), "the ledger must be able to parse the stored URL");
        assert_eq!(service.source.is_trusted(), is_trusted);
        for text in [&url, &service.name].into_iter().chain(&service.description).chain(&service.mime_type) {
            assert_eq!(*text, escape_unprintable(text));
        }
    }
}
