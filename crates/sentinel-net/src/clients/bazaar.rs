//! Fetches the pages of an x402 facilitator's Bazaar (its directory of paid services), and retries on rate limits.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use sentinel_core::{
    catalog::bazaar::{BazaarPaginationError, BazaarPaginator},
    policy::{SecretString, SecretUrl},
};
use tokio::time::{sleep, timeout};

use crate::upstream::{
    AddressPolicy, ConnectionPool, UpstreamClient, fetch,
    fetch::{FetchError, throttle::get_retry_delay},
};

const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const TOTAL_TIMEOUT: Duration = Duration::from_mins(15);
/// The size limit of a page. Entries include their schemas, so a hundred can take several megabytes.
const MAX_PAGE_BYTES: usize = 16 << 20;
const MAX_PAGE_RETRIES: u32 = 5;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The reason that a Bazaar cannot be fetched.
#[derive(Debug, thiserror::Error)]
pub enum BazaarError {
    /// The connection failed, for this reason.
    #[error("the Bazaar cannot be read: {0}")]
    Unreachable(String),
    /// A page or the whole listing exceeded this timeout.
    #[error("the Bazaar did not respond within {} seconds", .0.as_secs())]
    Timeout(Duration),
    /// The server responded with this status, which is not retried.
    #[error("the Bazaar answered with HTTP {0}")]
    Status(StatusCode),
    /// The server responded with this retryable status beyond the retry limits.
    #[error("the Bazaar responded with HTTP {0} for longer than the retry limit")]
    RetriesExhausted(StatusCode),
    /// A page is invalid, or pagination exceeded a limit.
    #[error(transparent)]
    Paging(#[from] BazaarPaginationError),
}

/// A client for one facilitator's Bazaar.
pub struct BazaarClient {
    pool: Arc<ConnectionPool>,
    facilitator_url: SecretUrl,
}

impl BazaarClient {
    /// Creates a client for the facilitator at `facilitator_url`.
    pub fn new(upstream: &UpstreamClient, facilitator_url: SecretUrl) -> Self {
        Self { pool: upstream.get_pool(&facilitator_url.origin, AddressPolicy::Trusted), facilitator_url }
    }

    /// Fetches each page that `paginator` requests, and passes it the response.
    pub async fn fetch_all_pages(&self, paginator: &mut BazaarPaginator<'_>) -> Result<(), BazaarError> {
        let pages = async {
            while let Some(request) = paginator.build_next_request() {
                paginator.process_page(&self.fetch_page(&request).await?)?;
            }
            Ok(())
        };
        timeout(TOTAL_TIMEOUT, pages).await.or(Err(BazaarError::Timeout(TOTAL_TIMEOUT)))?
    }

    async fn fetch_page(&self, request: &str) -> Result<Bytes, BazaarError> {
        let target = SecretString::new(build_request_target(self.facilitator_url.path_and_query.expose(), request));
        let url = SecretUrl { path_and_query: target, ..self.facilitator_url.clone() };
        let mut retry_count = 0;
        loop {
            let result = timeout(PAGE_TIMEOUT, fetch::get(&self.pool, &url, MAX_PAGE_BYTES)).await;
            let (status, retry_after) = match result.or(Err(BazaarError::Timeout(PAGE_TIMEOUT)))? {
                Ok(page) => return Ok(page),
                Err(FetchError::Unreachable(cause)) => return Err(BazaarError::Unreachable(cause)),
                Err(FetchError::Status { status, retry_after }) => (status, retry_after),
            };
            if ![StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&status) {
                return Err(BazaarError::Status(status));
            }
            let delay = get_bounded_retry_delay(retry_after.as_deref(), retry_count, Timestamp::now());
            sleep(delay.ok_or(BazaarError::RetriesExhausted(status))?).await;
            retry_count += 1;
        }
    }
}

/// Appends `request` to the facilitator's `base_target`, which may already end in a discovery path and may have a
/// query.
fn build_request_target(base_target: &str, request: &str) -> String {
    let (path, query) = base_target.split_once('?').map_or((base_target, None), |(path, query)| (path, Some(query)));
    let path = path.trim_end_matches('/');
    let mut suffixes = ["/discovery/resources", "/discovery/search", "/discovery"].into_iter();
    let base = suffixes.find_map(|suffix| path.strip_suffix(suffix)).unwrap_or(path);
    format!("{base}{request}{}", query.map(|query| format!("&{query}")).unwrap_or_default())
}

/// Returns the delay before the next attempt after `retry_count` retries, or `None` if the count or the delay exceeds
/// its limit.
fn get_bounded_retry_delay(retry_after: Option<&str>, retry_count: u32, now: Timestamp) -> Option<Duration> {
    let delay = get_retry_delay(retry_after, retry_count, now);
    (retry_count < MAX_PAGE_RETRIES && delay <= MAX_RETRY_DELAY).then_some(delay)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn honors_retry_after_within_limits() {
        let now = "2027-01-04T10:00:00Z".parse().unwrap();
        for (retry_after, retry_count, expected_seconds) in [
            (Some("7"), 0, Some(7)),
            (Some("Mon, 04 Jan 2027 10:00:20 GMT"), 0, Some(20)),
            (Some("Mon, 04 Jan 2027 09:00:00 GMT"), 0, Some(0)),
            (Some("soon"), 0, Some(1)),
            (None, 4, Some(16)),
            (Some("0"), 5, None),
            (Some("61"), 0, None),
        ] {
            assert_eq!(
                get_bounded_retry_delay(retry_after, retry_count, now),
                expected_seconds.map(Duration::from_secs),
                "{retry_after:?}"
            );
        }
    }

    #[test]
    fn normalizes_facilitator_url() {
        for base_target in ["/x402", "/x402/", "/x402/discovery/resources"] {
            assert_eq!(
                build_request_target(base_target, "/discovery/search?limit=1"),
                "/x402/discovery/search?limit=1"
            );
        }
        assert_eq!(
            build_request_target("/?key=k", "/discovery/resources?limit=1"),
            "/discovery/resources?limit=1&key=k"
        );
    }
}
