//! Search criteria for catalog entries.

use serde::{Deserialize, Serialize};

use super::{CatalogService, CatalogSource, ServiceCategory};
use crate::{asset::to_caip2, money::Usd};

/// The limit on query terms. An agent controls the query, and every term is searched in every entry.
const MAX_QUERY_TERMS: usize = 16;

/// The conditions that a service must all satisfy. `None` imposes no condition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceFilter {
    /// The required category.
    pub category: Option<ServiceCategory>,
    /// The highest price. Setting it also excludes services without a price.
    pub max_price_usd: Option<Usd>,
    /// Whitespace-separated terms that must each occur in the URL, name, category or description.
    pub query: Option<String>,
    /// The required network, by name or CAIP-2 identifier.
    pub network: Option<String>,
    /// The required source.
    pub source: Option<CatalogSource>,
}

impl ServiceFilter {
    /// Returns a predicate that tests a service against this filter.
    pub fn build_matcher(&self) -> impl Fn(&CatalogService) -> bool {
        let terms = self.parse_query_terms();
        move |service| {
            let is_on_network =
                |network: &str| service.network.as_deref().is_some_and(|listed| listed.eq_ignore_ascii_case(network));
            let build_search_text = || {
                let CatalogService { url, name, category, description, .. } = service;
                format!("{url} {name} {category} {}", description.as_deref().unwrap_or_default())
            };
            self.category.is_none_or(|category| category == service.category)
                && self.source.is_none_or(|source| source == service.source)
                && self.max_price_usd.is_none_or(|max_price| service.price_usd.is_some_and(|price| price <= max_price))
                && self.network.as_deref().is_none_or(|network| is_on_network(to_caip2(&network.to_lowercase())))
                && (terms.is_empty() || contains_all_terms(&build_search_text(), &terms))
        }
    }

    /// Returns whether the filter matches a `host` that has no catalog entry, so that only its name is known.
    pub fn matches_unlisted_host(&self, host: &str) -> bool {
        *self == Self { query: self.query.clone(), ..Self::default() }
            && contains_all_terms(host, &self.parse_query_terms())
    }

    fn parse_query_terms(&self) -> Vec<String> {
        self.query
            .iter()
            .flat_map(|query| query.split_whitespace())
            .take(MAX_QUERY_TERMS)
            .map(str::to_lowercase)
            .collect()
    }
}

fn contains_all_terms(text: &str, terms: &[String]) -> bool {
    let text = text.to_lowercase();
    terms.iter().all(|term| text.contains(term))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{catalog::get_seed_services, testing::parse_usd};

    #[test]
    fn requires_every_condition() {
        let default_filter = ServiceFilter::default;
        for (filter, expected) in [
            (ServiceFilter { category: "search".parse().ok(), ..default_filter() }, "Exa search"),
            (ServiceFilter { max_price_usd: Some(parse_usd("0.01")), ..default_filter() }, "Exa search, Exa contents"),
            (ServiceFilter { query: Some(" EXA  extraction ".into()), ..default_filter() }, "Exa contents"),
            (ServiceFilter { query: Some("%".into()), ..default_filter() }, ""),
            (
                ServiceFilter {
                    source: Some(CatalogSource::Watchlist),
                    max_price_usd: Some(parse_usd("0.02")),
                    ..default_filter()
                },
                "Venice, Alchemy",
            ),
            (
                ServiceFilter { network: Some("Base".into()), query: Some("nansen".into()), ..default_filter() },
                "Nansen",
            ),
            (ServiceFilter { network: Some("base-sepolia".into()), ..default_filter() }, ""),
        ] {
            let matches = filter.build_matcher();
            let names: Vec<_> =
                get_seed_services().iter().filter(|seed| matches(seed)).map(|seed| seed.name.as_str()).collect();
            assert_eq!(names.join(", "), expected);
        }
        let unpriced = CatalogService { price_usd: None, ..get_seed_services()[0].clone() };
        assert!(
            default_filter().build_matcher()(&unpriced)
                && !ServiceFilter { max_price_usd: Some(parse_usd("9")), ..default_filter() }.build_matcher()(
                    &unpriced
                )
        );
    }
}
