//! Attributes a Tempo transfer to the seller whose MPP challenge it pays, when the client submits (pushes) the
//! transfer to an RPC node itself.
//!
//! The transfer is then evaluated against that seller's trust, payee pin, mandates and approvals, as its challenge was.
//! Otherwise every seller would share the trial limits and the pinned payee of the node.

use std::{hash::Hash, sync::Arc, time::Duration};

use alloy_primitives::B256;
use sentinel_core::{
    payment::{
        PaymentTerms,
        challenge::Offer,
        tempo::{TempoOperation, is_tempo_network},
    },
    policy::Policy,
};
use sentinel_ledger::RequestInfo;

use super::{admission::AdmissionInput, compute_request_hash, compute_target_hash};
use crate::keyed_cache::KeyedCache;

/// Twice the default lifetime of a challenge in `mppx`, the TypeScript SDK for MPP.
const TIME_TO_LIVE: Duration = Duration::from_mins(10);
const MAX_ENTRY_COUNT: u64 = 10_000;
/// A request with a longer path is not recorded, which bounds the size of an entry.
const MAX_PATH_BYTES: usize = 2048;

/// The latest request that was challenged with each Tempo charge, by agent and terms.
pub(crate) struct TempoChallengeCache(KeyedCache<Arc<ChallengedRequest>>);

struct ChallengedRequest {
    request_info: RequestInfo,
    request_hash: B256,
    terms: PaymentTerms,
}

impl Default for TempoChallengeCache {
    fn default() -> Self {
        Self(KeyedCache::new(MAX_ENTRY_COUNT, TIME_TO_LIVE))
    }
}

impl TempoChallengeCache {
    /// Records `offer` as the response to `request` with `query`, if it is a Tempo charge.
    pub(crate) fn record_offer(&self, request: &RequestInfo, query: Option<&str>, offer: &Offer) {
        let is_tempo_charge = is_tempo_network(&offer.terms.asset.network) && offer.min_deposit.is_none();
        if !is_tempo_charge || request.path.len() > MAX_PATH_BYTES {
            return;
        }
        let entry = ChallengedRequest {
            request_info: request.clone(),
            request_hash: compute_request_hash(request, query),
            terms: offer.terms.clone(),
        };
        self.0.insert(build_key(request, &offer.terms), Arc::new(entry));
    }

    /// If `input` is a transfer in `node_request` that pays a recorded offer, makes it a payment for that purchase and
    /// returns the request to the seller.
    ///
    /// A split payment is never attributed: its terms name only one recipient, and an RPC node checks no others.
    pub(crate) fn attribute_transfer(
        &self,
        input: &mut AdmissionInput,
        node_request: &Arc<RequestInfo>,
        policy: &Policy,
    ) -> Option<Arc<RequestInfo>> {
        let payment = &input.payment;
        let is_push =
            payment.protocol == "rpc" && TempoOperation::from_payment(payment) == Some(TempoOperation::Transfer);
        if !is_push || policy.payments.denied_domains.matches_host(node_request.origin.host()) {
            return None;
        }
        let entry = self.0.get(build_key(node_request, &payment.terms))?;
        if entry.terms != payment.terms || entry.request_info.principal.agent != node_request.principal.agent {
            return None;
        }

        input.purchase.request_hash = entry.request_hash;
        input.purchase.target_hash = compute_target_hash(&entry.request_info);
        input.node_request = Some(node_request.clone());
        Some(Arc::new(RequestInfo { principal: node_request.principal.clone(), ..entry.request_info.clone() }))
    }
}

fn build_key<'a>(request: &'a RequestInfo, terms: &'a PaymentTerms) -> impl Hash {
    (&request.principal.agent, &terms.asset.network, &terms.asset.address, &terms.pay_to, &terms.atomic_amount)
}
