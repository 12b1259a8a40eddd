//! The offers that hosts have made recently, against which payments are checked.

use std::{
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use sentinel_core::payment::{PaymentTerms, challenge::Offer};
use sentinel_ledger::RequestInfo;

use crate::keyed_cache::KeyedCache;

/// How long an offer is cached. A client needs far less time to sign a payment.
const TIME_TO_LIVE: Duration = Duration::from_mins(10);
/// An entry that already has the offers is rewritten, to extend its TTL, only when it is at least this old.
const REFRESH_INTERVAL: Duration = Duration::from_mins(1);
const MAX_TOTAL_OFFERS: u64 = 100_000;
/// The maximum number of offers for one URL or one origin. The oldest are evicted.
const MAX_OFFERS_PER_KEY: usize = 256;
/// A seller chooses the length of a token's name and version, so this many bytes of them count as one more offer.
const TOKEN_DOMAIN_BYTES_PER_OFFER: usize = 256;

/// Recent offers, by origin and by agent and URL.
pub(crate) struct OfferCache(KeyedCache<Arc<CachedOffers>>);

struct CachedOffers {
    /// The newest comes first.
    offers: Vec<Offer>,
    update_time: Instant,
}

impl Default for OfferCache {
    fn default() -> Self {
        Self(KeyedCache::new(MAX_TOTAL_OFFERS, TIME_TO_LIVE).with_weights(compute_weight))
    }
}

impl OfferCache {
    /// Records `offers` as the response to `request` with `query`.
    pub(crate) fn insert_offers(&self, request: &RequestInfo, query: Option<&str>, offers: &[&Offer]) {
        if !offers.is_empty() {
            self.merge_offers(build_url_key(request, query), offers);
            self.merge_offers(&request.origin, offers);
        }
    }

    /// Applies `read` to the offers that the origin of `request` has made for any URL.
    pub(crate) fn with_host_offers<T>(&self, request: &RequestInfo, read: impl FnOnce(&[Offer]) -> T) -> T {
        self.with_offers(&request.origin, read)
    }

    /// Applies `read` to the offers that were made for `request` with `query`.
    pub(crate) fn with_url_offers<T>(
        &self,
        request: &RequestInfo,
        query: Option<&str>,
        read: impl FnOnce(&[Offer]) -> T,
    ) -> T {
        self.with_offers(build_url_key(request, query), read)
    }

    /// Returns the most expensive offer for `request` with `query` in the token of `signed_terms`, or if there is none,
    /// in any token.
    pub(crate) fn find_highest_offer(
        &self,
        request: &RequestInfo,
        query: Option<&str>,
        signed_terms: &PaymentTerms,
    ) -> Option<Offer> {
        let get_rank = |offer: &&Offer| (offer.terms.asset == signed_terms.asset, offer.terms.to_usd());
        self.with_url_offers(request, query, |offers| offers.iter().rev().max_by_key(get_rank).cloned())
    }

    fn with_offers<T>(&self, key: impl Hash, read: impl FnOnce(&[Offer]) -> T) -> T {
        read(self.0.get(key).as_ref().map_or(&[], |entry| &entry.offers))
    }

    fn merge_offers(&self, key: impl Hash, new_offers: &[&Offer]) {
        let is_up_to_date = self.0.get(&key).is_some_and(|entry| {
            entry.update_time.elapsed() < REFRESH_INTERVAL
                && new_offers.iter().all(|offer| entry.offers.contains(offer))
        });
        if is_up_to_date {
            return;
        }
        // Concurrent requests may be quoted different prices, so a new offer does not replace an old one.
        self.0.upsert(&key, |entry| {
            let old_offers = entry.iter().flat_map(|entry| &entry.offers).filter(|offer| !new_offers.contains(offer));
            let offers = new_offers.iter().copied().chain(old_offers).take(MAX_OFFERS_PER_KEY).cloned().collect();
            Arc::new(CachedOffers { offers, update_time: Instant::now() })
        });
    }
}

fn build_url_key<'a>(request: &'a RequestInfo, query: Option<&'a str>) -> impl Hash {
    (&request.principal.agent, &request.origin, &request.http_method, &request.path, query)
}

fn compute_weight(entry: &Arc<CachedOffers>) -> u32 {
    let token_domains = entry.offers.iter().filter_map(Offer::get_token_domain);
    let domain_bytes: usize = token_domains.map(|(name, version)| name.len() + version.len()).sum();
    (entry.offers.len() + domain_bytes / TOKEN_DOMAIN_BYTES_PER_OFFER).try_into().unwrap_or(u32::MAX)
}
