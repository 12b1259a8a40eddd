//! Selects the x402 facilitator whose Bazaar (directory of paid services) is read, and fetches its listings.

use std::env;

use sentinel_core::{
    catalog::{
        CatalogService,
        bazaar::{BazaarFetchStats, BazaarPaginator},
    },
    policy::{NetworkPolicy, Policy, SecretString, SecretUrl},
};

use crate::{
    clients::bazaar::{BazaarClient, BazaarError},
    upstream::UpstreamClient,
};

const DEFAULT_URL: &str = "https://api.cdp.coinbase.com/platform/v2/x402";
const URL_VARIABLE: &str = "SENTINEL_BAZAAR_URL";
const TOKEN_VARIABLE: &str = "SENTINEL_BAZAAR_TOKEN";

/// The parameters of a Bazaar fetch.
pub struct BazaarRequest<'a> {
    /// The facilitator's URL. Defaults to `SENTINEL_BAZAAR_URL`, and then to Coinbase's facilitator.
    pub url: Option<&'a str>,
    /// The search terms, or `None` for every listing.
    pub query: Option<&'a str>,
    /// The maximum number of services to fetch.
    pub limit: Option<u32>,
}

/// The result of a Bazaar fetch.
pub struct BazaarListings {
    /// The usable services.
    pub services: Vec<CatalogService>,
    /// The counts of pages and items that were received or skipped.
    pub stats: BazaarFetchStats,
}

/// An error from [`fetch_bazaar_listings`]. No message includes the URL, which may contain an API key.
#[derive(Debug, thiserror::Error)]
pub enum FacilitatorError {
    /// The facilitator's URL cannot be parsed.
    #[error("the facilitator must be a URL like {DEFAULT_URL}")]
    InvalidUrl,
    /// Credentials would be sent over an unencrypted connection to a public host.
    #[error("credentials are not sent across the internet in cleartext; name the facilitator with https")]
    InsecureCredentials,
    /// The fetch failed before any item was received.
    #[error(transparent)]
    Fetch(BazaarError),
    /// The fetch failed after some items were received.
    #[error("{error}, after {received_count} item{}", if *received_count == 1 { "" } else { "s" })]
    Interrupted {
        /// The failure.
        error: BazaarError,
        /// The number of items received before the failure.
        received_count: u64,
    },
}

/// Fetches the listings that match `request`, and prices them with the assets of `policy`.
pub async fn fetch_bazaar_listings(
    upstream: &UpstreamClient,
    policy: &Policy,
    request: &BazaarRequest<'_>,
) -> Result<BazaarListings, FacilitatorError> {
    let url = resolve_facilitator_url(request.url, &policy.network)?;
    let mut paginator = BazaarPaginator::new(&policy.assets, request.query, request.limit);
    let result = BazaarClient::new(upstream, url).fetch_all_pages(&mut paginator).await;
    match (result, paginator.stats.received) {
        (Ok(()), _) => Ok(BazaarListings { services: paginator.services, stats: paginator.stats }),
        (Err(error), 0) => Err(FacilitatorError::Fetch(error)),
        (Err(error), received_count) => Err(FacilitatorError::Interrupted { error, received_count }),
    }
}

/// Returns the facilitator's URL. A token in `SENTINEL_BAZAAR_TOKEN` replaces any credentials in the URL.
fn resolve_facilitator_url(explicit_url: Option<&str>, network: &NetworkPolicy) -> Result<SecretUrl, FacilitatorError> {
    let environment_url = read_nonblank_variable(URL_VARIABLE);
    let url_text = explicit_url.or(environment_url.as_deref()).unwrap_or(DEFAULT_URL);
    let mut url: SecretUrl = url_text.parse().map_err(|_| FacilitatorError::InvalidUrl)?;
    if let Some(token) = read_nonblank_variable(TOKEN_VARIABLE) {
        url.credentials = Some(SecretString::new(format!("Bearer {}", token.trim())));
    }
    if url.credentials.is_some() && network.is_spoofable(&url.origin) {
        return Err(FacilitatorError::InsecureCredentials);
    }
    Ok(url)
}

fn read_nonblank_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}
