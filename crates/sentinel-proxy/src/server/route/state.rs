//! The in-memory state of routes: each endpoint's circuit breaker, and the offers forwarded to each agent.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::{Arc, Mutex},
    time::Duration,
};

use sentinel_core::{payment::PaymentTerms, policy::RouteEndpoint, route::circuit_breaker::CircuitBreaker};
use sentinel_util::sync::lock;

use crate::keyed_cache::KeyedCache;

/// How long a forwarded offer is cached. This is far longer than a client takes to sign a payment.
const OFFER_TIME_TO_LIVE: Duration = Duration::from_mins(10);
const MAX_CACHED_REQUESTS: u64 = 100_000;
/// The maximum number of cached offers for one request. The oldest are evicted.
const MAX_OFFERS_PER_REQUEST: usize = 64;

/// The state of all routes. Endpoints are stored as a keyed hash, because a path may contain a secret.
pub(in crate::server) struct RouterState {
    hasher: RandomState,
    breakers: Mutex<HashMap<u64, CircuitBreaker>>,
    /// The offers for each request, with the newest first.
    forwarded_offers: KeyedCache<Arc<[ForwardedOffer]>>,
}

#[derive(Clone, PartialEq)]
struct ForwardedOffer {
    endpoint_hash: u64,
    terms: PaymentTerms,
}

impl Default for RouterState {
    fn default() -> Self {
        Self {
            hasher: RandomState::new(),
            breakers: Mutex::default(),
            forwarded_offers: KeyedCache::new(MAX_CACHED_REQUESTS, OFFER_TIME_TO_LIVE),
        }
    }
}

impl RouterState {
    /// Applies `operation` to the circuit breaker of `endpoint`.
    pub(super) fn with_breaker<T>(
        &self,
        endpoint: &RouteEndpoint,
        operation: impl FnOnce(&mut CircuitBreaker) -> T,
    ) -> T {
        operation(lock(&self.breakers).entry(self.hash_endpoint(endpoint)).or_default())
    }

    /// Records that the agent received `offers` from `endpoint`, in response to the request with `request_key`.
    pub(super) fn record_forwarded_offers(
        &self,
        request_key: impl Hash,
        endpoint: &RouteEndpoint,
        offers: Vec<PaymentTerms>,
    ) {
        let endpoint_hash = self.hash_endpoint(endpoint);
        let new_offers: Vec<_> = offers.into_iter().map(|terms| ForwardedOffer { endpoint_hash, terms }).collect();
        self.forwarded_offers.upsert(request_key, |entry| {
            let old_offers = entry.iter().flat_map(|offers| offers.iter()).filter(|offer| !new_offers.contains(offer));
            new_offers.iter().chain(old_offers).take(MAX_OFFERS_PER_REQUEST).cloned().collect()
        });
    }

    /// Returns the offers of `endpoint` for `request_key`, each with its index among the offers of all endpoints.
    /// The newest offer has index 0.
    pub(super) fn list_forwarded_offers(
        &self,
        request_key: impl Hash,
        endpoint: &RouteEndpoint,
    ) -> Vec<(usize, PaymentTerms)> {
        let offers = self.forwarded_offers.get(request_key).unwrap_or_default();
        let endpoint_hash = self.hash_endpoint(endpoint);
        let endpoint_offers = offers.iter().enumerate().filter(|(_, offer)| offer.endpoint_hash == endpoint_hash);
        endpoint_offers.map(|(index, offer)| (index, offer.terms.clone())).collect()
    }

    fn hash_endpoint(&self, endpoint: &RouteEndpoint) -> u64 {
        self.hasher.hash_one((&endpoint.origin, &endpoint.path))
    }
}
