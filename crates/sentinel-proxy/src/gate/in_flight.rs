//! This process's payments that are in flight or undelivered.
//!
//! The ledger stores no signature, so only this table can resend an authorization, and only until a restart.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use jiff::Timestamp;
use sentinel_config::liveness::{LivenessGuard, LivenessLocks};
use sentinel_core::payment::credential::PaymentCredential;
use sentinel_ledger::{INSTANCE_ID_PREFIX, purchase_locks::PurchaseLock};
use sentinel_util::sync::lock;

/// An authorization that exceeds either limit is not retained, and a retry of its purchase requires approval.
const MAX_RETAINED_CREDENTIALS: usize = 10_000;
const MAX_CREDENTIAL_BYTES: usize = 16 * 1024;
/// How long an authorization without a deadline is retained.
const DEFAULT_RETENTION_SECONDS: u64 = 600;
/// Authorizations that are valid for weeks would otherwise fill the table. A later retry requires approval.
const MAX_RETENTION_SECONDS: u64 = 24 * 3600;

/// Returns whether a request's client has disconnected.
pub type DisconnectProbe = Arc<dyn Fn() -> bool + Send + Sync>;

pub(crate) struct InFlightPayments {
    /// The id under which this process holds purchase locks.
    pub(crate) instance_id: String,
    /// The lock files that show which processes are alive.
    liveness_locks: LivenessLocks,
    /// If it could not be acquired, other processes treat this one as dead, and so lock more purchases than necessary.
    _liveness_lock: Option<LivenessGuard>,
    payments: Mutex<HashMap<i64, InFlightPayment>>,
}

struct InFlightPayment {
    credential: Option<PaymentCredential>,
    /// When the credential is discarded, in Unix seconds.
    retention_deadline: u64,
    /// Whether a request was sent with it and ended without delivering the purchase.
    is_undelivered: bool,
    requests: Vec<Arc<InFlightRequest>>,
}

struct InFlightRequest {
    disconnect_probe: Option<DisconnectProbe>,
    has_failed: AtomicBool,
    /// Whether the client was still waiting when the end of the response was about to be written.
    is_served: AtomicBool,
    /// Whether the request carries the retained authorization instead of its own.
    is_retry: bool,
}

/// What an undelivered payment means for a new one for the same purchase. States sort in order of preference.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RetryState {
    /// Its authorization is retained, and can be sent instead of the new one.
    Resendable,
    /// Its authorization is being resent now.
    InProgress,
    /// Its authorization cannot be resent, so the new payment requires approval.
    Unresolved,
}

impl InFlightPayments {
    pub(crate) fn new(instance_id: String, liveness_locks: LivenessLocks) -> Arc<Self> {
        liveness_locks.remove_stale(INSTANCE_ID_PREFIX);
        Arc::new(Self {
            _liveness_lock: liveness_locks.acquire(&instance_id).ok(),
            instance_id,
            liveness_locks,
            payments: Mutex::default(),
        })
    }

    /// Returns whether `instance_id` is this process, one of `connected_instances`, or a live process that shares
    /// sentinel's home directory.
    pub(crate) fn is_instance_alive(&self, instance_id: &str, connected_instances: &[String]) -> bool {
        instance_id == self.instance_id
            || connected_instances.iter().any(|connected_id| connected_id == instance_id)
            || self.liveness_locks.is_held(instance_id)
    }

    /// Returns the state of the payment that holds `purchase_lock`, or `None` if it does not block a new payment,
    /// because its request was served or is in flight with its client waiting. `is_instance_alive` is whether the
    /// process that the lock names is alive.
    pub(crate) fn get_retry_state(
        &self,
        purchase_lock: &PurchaseLock,
        is_instance_alive: bool,
        now: Timestamp,
    ) -> Option<RetryState> {
        let payments = lock(&self.payments);
        let Some(payment) = payments.get(&purchase_lock.payment_id) else {
            return (!is_instance_alive).then_some(RetryState::Unresolved);
        };
        let awaited_request = payment.requests.iter().find(|request| request.is_client_waiting());
        // `is_served` is read after the disconnect probe, because it is set before a served client can disconnect.
        if payment.requests.iter().any(|request| request.is_served.load(SeqCst)) {
            return None;
        }
        match awaited_request {
            Some(request) => {
                (request.is_retry || purchase_lock.instance_id.is_none()).then_some(RetryState::InProgress)
            }
            None if payment.credential.is_some() && payment.is_unexpired(now) => Some(RetryState::Resendable),
            None => Some(RetryState::Unresolved),
        }
    }

    /// Registers a request that carries `credential`, the authorization of `payment_id`, whose deadline in Unix seconds
    /// is `valid_before`.
    pub(crate) fn register_payment(
        self: &Arc<Self>,
        payment_id: i64,
        credential: &PaymentCredential,
        valid_before: Option<u64>,
        disconnect_probe: Option<DisconnectProbe>,
        now: Timestamp,
    ) -> InFlightGuard {
        let now_seconds = now.as_second().cast_unsigned();
        let retention_deadline =
            valid_before.unwrap_or(now_seconds + DEFAULT_RETENTION_SECONDS).min(now_seconds + MAX_RETENTION_SECONDS);
        let mut payments = lock(&self.payments);
        let may_retain =
            payments.len() < MAX_RETAINED_CREDENTIALS && credential.as_bytes().len() <= MAX_CREDENTIAL_BYTES;
        let payment = payments.entry(payment_id).or_insert_with(|| InFlightPayment {
            credential: may_retain.then(|| credential.clone()),
            retention_deadline,
            is_undelivered: false,
            requests: Vec::new(),
        });
        self.register_request(payment_id, payment, disconnect_probe, false)
    }

    /// Registers a request that will carry the retained authorization of `payment_id`, and returns that authorization.
    pub(crate) fn register_retry(
        self: &Arc<Self>,
        payment_id: i64,
        disconnect_probe: Option<DisconnectProbe>,
    ) -> Option<(InFlightGuard, PaymentCredential)> {
        let mut payments = lock(&self.payments);
        let payment = payments.get_mut(&payment_id)?;
        let credential = payment.credential.clone()?;
        Some((self.register_request(payment_id, payment, disconnect_probe, true), credential))
    }

    fn register_request(
        self: &Arc<Self>,
        payment_id: i64,
        payment: &mut InFlightPayment,
        disconnect_probe: Option<DisconnectProbe>,
        is_retry: bool,
    ) -> InFlightGuard {
        let request =
            Arc::new(InFlightRequest { disconnect_probe, has_failed: false.into(), is_served: false.into(), is_retry });
        payment.requests.push(request.clone());
        InFlightGuard { in_flight: self.clone(), payment_id, request, is_delivered: None }
    }

    /// Removes the payments that have no request and whose retention has ended at `now`.
    pub(crate) fn remove_expired(&self, now: Timestamp) {
        lock(&self.payments).retain(|_, payment| !payment.requests.is_empty() || payment.is_unexpired(now));
    }
}

impl InFlightRequest {
    fn is_client_waiting(&self) -> bool {
        !self.has_failed.load(SeqCst)
            && !self.disconnect_probe.as_ref().is_some_and(|is_disconnected| is_disconnected())
    }
}

impl InFlightPayment {
    fn is_unexpired(&self, now: Timestamp) -> bool {
        u64::try_from(now.as_second()).is_ok_and(|now_seconds| now_seconds < self.retention_deadline)
    }
}

/// One request's registration with a payment. Dropping it removes the request.
pub(crate) struct InFlightGuard {
    in_flight: Arc<InFlightPayments>,
    pub(crate) payment_id: i64,
    request: Arc<InFlightRequest>,
    /// `None` for a request that was never sent.
    pub(crate) is_delivered: Option<bool>,
}

impl InFlightGuard {
    /// Marks the request as failed. A client may retry as soon as it sees an error status, before the response ends.
    pub(crate) fn mark_failed(&self) {
        self.request.has_failed.store(true, SeqCst);
    }

    /// Records that the end of the response is about to be written, and returns whether that delivers the purchase.
    /// The client may disconnect from then on, well before the ledger records the outcome.
    pub(crate) fn mark_served(&self) -> bool {
        let is_client_waiting = self.request.is_client_waiting();
        self.request.is_served.store(is_client_waiting, SeqCst);
        is_client_waiting
    }

    /// Returns whether [`mark_failed`](Self::mark_failed) has been called.
    pub(crate) fn has_failed(&self) -> bool {
        self.request.has_failed.load(SeqCst)
    }

    pub(crate) fn is_retry(&self) -> bool {
        self.request.is_retry
    }

    /// Prevents the authorization from being resent.
    pub(crate) fn discard_credential(&self) {
        if let Some(payment) = lock(&self.in_flight.payments).get_mut(&self.payment_id) {
            payment.credential = None;
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        let mut payments = lock(&self.in_flight.payments);
        let Some(payment) = payments.get_mut(&self.payment_id) else { return };
        payment.requests.retain(|request| !Arc::ptr_eq(request, &self.request));
        payment.is_undelivered |= self.is_delivered == Some(false);
        if self.is_delivered == Some(true) || (payment.requests.is_empty() && !payment.is_undelivered) {
            payments.remove(&self.payment_id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the state of a payment whose client disconnects while the ledger still has it in flight.
    fn get_state_after_disconnect(is_served_first: bool) -> Option<RetryState> {
        let directory = tempfile::tempdir().unwrap();
        let in_flight = InFlightPayments::new("proxy-a".into(), LivenessLocks(directory.path().into()));
        let credential = PaymentCredential::Header(http::header::AUTHORIZATION, "signed".into());
        let is_disconnected = Arc::new(AtomicBool::new(false));
        let probed_flag = is_disconnected.clone();
        let probe: DisconnectProbe = Arc::new(move || probed_flag.load(SeqCst));
        let now = Timestamp::UNIX_EPOCH;

        let guard = in_flight.register_payment(1, &credential, None, Some(probe), now);
        assert!(!is_served_first || guard.mark_served());
        is_disconnected.store(true, SeqCst);

        let instance_id = Some(in_flight.instance_id.clone());
        let purchase_lock = PurchaseLock { payment_id: 1, purchase: Default::default(), instance_id, expiry_ms: 1 };
        in_flight.get_retry_state(&purchase_lock, true, now)
    }

    #[test]
    fn resends_only_if_client_disconnects_before_it_is_served() {
        assert_eq!(get_state_after_disconnect(true), None);
        assert_eq!(get_state_after_disconnect(false), Some(RetryState::Resendable));
    }
}
