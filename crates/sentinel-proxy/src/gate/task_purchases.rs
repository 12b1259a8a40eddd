//! The purchase that each A2A task was created for.
//!
//! An A2A payment is sent in a message that names only its task, and a client that retries gets a new task. The
//! purchase is therefore the message to which the seller responded with its challenge.

use std::{hash::Hash, time::Duration};

use sentinel_core::payment::{embedded::EmbeddedPayment, purchase::PurchaseId};
use sentinel_ledger::RequestInfo;

use super::compute_sha256;
use crate::keyed_cache::KeyedCache;

/// Long enough for an approval between the challenge and the payment.
const TIME_TO_LIVE: Duration = Duration::from_hours(24);
const MAX_TASK_COUNT: u64 = 50_000;

/// The purchase of each task, by agent, origin and task id.
pub struct TaskPurchases(KeyedCache<PurchaseId>);

impl Default for TaskPurchases {
    fn default() -> Self {
        Self(KeyedCache::new(MAX_TASK_COUNT, TIME_TO_LIVE))
    }
}

impl TaskPurchases {
    /// Records that the origin of `request` requires payment for `purchase` in the task `task_id`.
    pub(crate) fn record_purchase(&self, request: &RequestInfo, task_id: &str, purchase: PurchaseId) {
        self.0.insert(build_key(request, task_id), purchase);
    }

    /// Returns what `payment` buys. That is uncertain for a task whose challenge this process has not seen.
    pub(crate) fn identify_purchase(&self, request: &RequestInfo, payment: &EmbeddedPayment) -> PurchaseId {
        let Some(task_id) = &payment.envelope.task_id else { return payment.purchase_id };
        self.0.get(build_key(request, task_id)).unwrap_or_else(|| {
            let message_digest = payment.purchase_id.get_digest();
            PurchaseId::Uncertain(compute_sha256(&[message_digest.as_slice(), task_id.as_bytes()].concat()))
        })
    }
}

fn build_key<'a>(request: &'a RequestInfo, task_id: &'a str) -> impl Hash {
    (&request.principal.agent, &request.origin, task_id)
}
