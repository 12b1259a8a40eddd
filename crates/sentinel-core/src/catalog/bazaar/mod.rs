//! The pagination state machine for a Bazaar, the service index of an x402 facilitator. It builds each request and
//! parses each response, without I/O.
//!
//! A facilitator may return fewer items than requested, so the offset advances by the number received.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::{CatalogService, ServiceUrl};
use crate::asset::AssetRegistry;

const LIST_PAGE_SIZE: usize = 100;
/// The maximum page size of Coinbase's search endpoint.
const SEARCH_PAGE_SIZE: usize = 20;
const MAX_ITEMS: u64 = 100_000;
const MAX_PAGES: u32 = 10_000;
const MAX_CURSOR_BYTES: usize = 4096;

/// The reason that pagination cannot continue.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BazaarPaginationError {
    /// The response does not have the format of a page.
    #[error("the response is not a page of a Bazaar")]
    MalformedPage,
    /// The response repeats the previous page.
    #[error("the Bazaar returned the same page twice in a row")]
    RepeatedPage,
    /// The item limit or the page limit was exceeded.
    #[error("the Bazaar has more than {MAX_ITEMS} items or {MAX_PAGES} pages")]
    TooLarge,
}

/// Counts over the pages processed so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct BazaarFetchStats {
    /// The number of pages.
    pub pages: u32,
    /// The number of items, including duplicate and malformed ones.
    pub received: u64,
    /// The most recent total that the Bazaar reported.
    pub total: Option<u64>,
    /// The number of items whose URL had already been seen.
    pub duplicates: u64,
    /// The number of items that could not be parsed.
    pub malformed: u64,
    /// The number of services without a usable price.
    pub unpriced: u64,
    /// Whether the last page was reached and no item was skipped.
    pub complete: bool,
}

/// Collects the services from successive pages of a listing or a search.
pub struct BazaarPaginator<'a> {
    assets: &'a AssetRegistry,
    query: Option<&'a str>,
    limit: usize,
    cursor: Option<String>,
    seen_urls: HashSet<ServiceUrl>,
    last_page_digest: [u8; 32],
    is_finished: bool,
    /// The distinct services collected so far.
    pub services: Vec<CatalogService>,
    /// The counts so far.
    pub stats: BazaarFetchStats,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BazaarPage<'a> {
    #[serde(borrow, alias = "resources")]
    items: Vec<&'a RawValue>,
    pagination: Option<BazaarPagination>,
    partial_results: Option<bool>,
}

#[derive(Default, Deserialize)]
struct BazaarPagination {
    total: Option<u64>,
    cursor: Option<String>,
}

impl<'a> BazaarPaginator<'a> {
    /// Creates a paginator that searches for `query`, or lists everything if it is `None`. It stops after `limit`
    /// services.
    pub fn new(assets: &'a AssetRegistry, query: Option<&'a str>, limit: Option<u32>) -> Self {
        Self {
            assets,
            query,
            limit: limit.map_or(usize::MAX, |limit| limit as usize),
            cursor: None,
            seen_urls: HashSet::new(),
            last_page_digest: [0; 32],
            is_finished: false,
            services: Vec::new(),
            stats: BazaarFetchStats::default(),
        }
    }

    /// Returns the path and query of the next page relative to the facilitator's URL, or `None` when finished.
    pub fn build_next_request(&self) -> Option<String> {
        let remaining_count = self.limit - self.services.len();
        if remaining_count == 0 || self.is_finished {
            return None;
        }
        let Some(query) = self.query else {
            return Some(format!(
                "/discovery/resources?limit={}&offset={}",
                remaining_count.min(LIST_PAGE_SIZE),
                self.stats.received
            ));
        };
        let mut query_string = url::form_urlencoded::Serializer::new(String::new());
        query_string
            .append_pair("query", query)
            .append_pair("limit", &remaining_count.min(SEARCH_PAGE_SIZE).to_string());
        if let Some(cursor) = &self.cursor {
            query_string.append_pair("cursor", cursor);
        }
        Some(format!("/discovery/search?{}", query_string.finish()))
    }

    /// Processes the `response_body` of the most recent request.
    pub fn process_page(&mut self, response_body: &[u8]) -> Result<(), BazaarPaginationError> {
        let BazaarPage { items, pagination, partial_results } =
            serde_json::from_slice(response_body).or(Err(BazaarPaginationError::MalformedPage))?;
        let BazaarPagination { total, cursor } = pagination.unwrap_or_default();
        let cursor = cursor.filter(|cursor| !cursor.is_empty());
        if cursor.as_ref().is_some_and(|cursor| cursor.len() > MAX_CURSOR_BYTES) {
            return Err(BazaarPaginationError::MalformedPage);
        }
        self.stats.pages += 1;
        self.stats.total = total.or(self.stats.total);
        if self.is_repeated_page(&items) {
            // A server that reports neither a total nor a cursor does not paginate, and has already sent everything.
            self.is_finished = true;
            self.stats.complete = self.stats.total.is_none() && cursor.is_none();
            return if self.stats.complete { Ok(()) } else { Err(BazaarPaginationError::RepeatedPage) };
        }
        if self.stats.pages > MAX_PAGES || self.stats.received + items.len() as u64 > MAX_ITEMS {
            return Err(BazaarPaginationError::TooLarge);
        }

        let mut unprocessed_items = items.iter();
        while self.services.len() < self.limit
            && let Some(item) = unprocessed_items.next()
        {
            self.process_item(item);
        }
        let is_last_page = match (self.query, self.stats.total) {
            (Some(_), _) => cursor.is_none() && partial_results != Some(true),
            (None, Some(total)) => self.stats.received >= total,
            (None, None) => items.is_empty(),
        };
        let has_no_next_page = if self.query.is_some() { cursor.is_none() } else { items.is_empty() };
        self.is_finished = is_last_page || has_no_next_page;
        self.stats.complete = is_last_page && unprocessed_items.len() == 0;
        self.cursor = cursor;
        Ok(())
    }

    /// Returns whether `items` repeats the previous page. If a total is known, a repeated single item counts as an
    /// ordinary duplicate instead.
    fn is_repeated_page(&mut self, items: &[&RawValue]) -> bool {
        let digest = items.iter().fold(Sha256::new(), |hash, item| hash.chain_update(item.get())).finalize().into();
        let may_be_duplicate_item = items.len() == 1 && self.stats.total.is_some();
        std::mem::replace(&mut self.last_page_digest, digest) == digest && !may_be_duplicate_item
    }

    fn process_item(&mut self, item: &RawValue) {
        self.stats.received += 1;
        match entry::parse_service(item.get(), self.assets) {
            None => self.stats.malformed += 1,
            Some(service) if !self.seen_urls.insert(service.url.clone()) => self.stats.duplicates += 1,
            Some(service) => {
                self.stats.unpriced += u64::from(service.price_usd.is_none());
                self.services.push(service);
            }
        }
    }
}
