//! The gate: admission control for every payment. It loads the facts from the ledger, calls
//! [`decide_payment`](sentinel_core::decide::decide_payment), and records the result.
//!
//! Admission of a signed payment is what enforces the policy. Filtering a challenge's offers only keeps an agent from
//! signing a payment that would be refused.

mod admission;
mod admission_job;
pub mod approvals;
mod budget_warnings;
pub(crate) mod decision_inputs;
mod decision_log;
mod delivery;
mod evaluation;
mod in_flight;
pub mod mandates;
mod model_usage;
mod offer_cache;
mod offer_filter;
mod permit;
mod push;
mod rate_limit;
mod received_payments;
mod refusals;
mod route_queries;
pub mod runs;
mod settlement;
pub mod simulator;
pub mod stdio;
mod task_purchases;
pub(crate) mod telemetry;
mod tempo;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use alloy_primitives::B256;
use sentinel_config::{ResolvedConfig, liveness::LivenessLocks, watch::ReloadingPolicy};
use sentinel_core::{
    payment::{Payment, challenge::Offer, credential::PaymentCredential, purchase::PurchaseId, x402},
    policy::{AgentName, Policy},
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::{Durability, LedgerHandle, RequestInfo, counters::COUNTERS, purchase_locks::PurchaseKey};
use sentinel_util::random;
use sha2::{Digest, Sha256};
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::sync::CancellationToken;

pub(crate) use self::permit::PaymentCarrier;
use self::{
    admission::{AdmissionInput, RetryAction},
    admission_job::{AdmissionJob, AdmittedPayment},
    evaluation::JobContext,
    in_flight::InFlightPayments,
    offer_cache::OfferCache,
    push::TempoChallengeCache,
    rate_limit::AgentRateLimiter,
    refusals::{Enforcement, PricedRefusal},
};
pub use self::{
    in_flight::DisconnectProbe,
    permit::{FailureRecordFuture, Permit, SentPayment},
};
use crate::alert::AlertQueue;

/// The maximum number of requests that wait for the owner's approval. Further requests are refused immediately.
const MAX_APPROVAL_WAITERS: usize = 256;
/// How long a retry waits while another request resends the original authorization.
const RETRY_WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The maximum number of token decimals in a payment whose signature is unverified.
const MAX_UNVERIFIED_DECIMALS: u8 = 6;

/// A payment as a request presents it, before it is decoded.
pub struct PaymentRequest {
    request_info: Arc<RequestInfo>,
    query: Option<String>,
    /// The signed authorization.
    pub credential: PaymentCredential,
    /// What distinguishes this purchase from others at its URL.
    pub purchase: PurchaseId,
    disconnect_probe: Option<DisconnectProbe>,
}

impl PaymentRequest {
    /// Returns the payment with `credential` for `purchase`, in the request with `request_info` and `query`.
    pub fn new(
        request_info: Arc<RequestInfo>,
        query: Option<&str>,
        credential: PaymentCredential,
        purchase: PurchaseId,
        disconnect_probe: Option<DisconnectProbe>,
    ) -> Self {
        Self { request_info, query: query.map(String::from), credential, purchase, disconnect_probe }
    }
}

/// The offers of one challenge, each priced or with the reason that it cannot be.
pub(crate) type ParsedOffers = Vec<Result<Offer, Refusal>>;

/// Admits payments and model calls for one proxy process.
pub struct AdmissionController {
    /// The policy, which is reloaded when its file changes.
    pub policy: ReloadingPolicy,
    /// The ledger, which also provides the clock.
    pub ledger: LedgerHandle,
    /// Cancelled when the process is asked to stop.
    pub shutdown: CancellationToken,
    /// The request counts that have not been written to the ledger yet.
    pub telemetry: telemetry::TelemetryCollector,
    /// The alerts for the owner's webhook.
    pub alerts: Arc<AlertQueue>,
    /// The purchase that each A2A task was created for.
    pub task_purchases: task_purchases::TaskPurchases,
    mandate_headers: mandates::MandateHeaderCache,
    /// The mandates that wait for capacity in the ledger's queue.
    deferred_mandates: mandates::DeferredMandates,
    in_flight: Arc<InFlightPayments>,
    offer_cache: OfferCache,
    /// The recent Tempo challenges, which identify the seller of a transfer that a client sends to an RPC node.
    tempo_challenges: TempoChallengeCache,
    request_limiter: AgentRateLimiter,
    payment_limiter: AgentRateLimiter,
    /// Limits the number of requests that wait for the owner's approval.
    approval_waiters: Semaphore,
    pending_usage: Arc<model_usage::PendingModelUsage>,
    /// Limits each agent's concurrent model calls.
    model_call_slots: model_usage::ModelCallSlots,
}

impl AdmissionController {
    /// Returns a gate that enforces `policy` on `ledger`. `liveness_locks` shows other processes that this one is alive.
    pub fn new(policy: ReloadingPolicy, ledger: LedgerHandle, liveness_locks: LivenessLocks) -> Self {
        Self {
            policy,
            in_flight: InFlightPayments::new(ledger.instance_id.to_string(), liveness_locks),
            ledger,
            shutdown: CancellationToken::new(),
            telemetry: Default::default(),
            alerts: Arc::default(),
            task_purchases: Default::default(),
            mandate_headers: Default::default(),
            deferred_mandates: Default::default(),
            offer_cache: OfferCache::default(),
            tempo_challenges: TempoChallengeCache::default(),
            request_limiter: AgentRateLimiter::new(RefusalCode::RequestRateExceeded, "requests"),
            payment_limiter: AgentRateLimiter::new(RefusalCode::PaymentRateExceeded, "payments"),
            approval_waiters: Semaphore::new(MAX_APPROVAL_WAITERS),
            pending_usage: Arc::default(),
            model_call_slots: Default::default(),
        }
    }

    /// Counts one request, paid or free, and refuses it if `agent` exceeds its rate limit.
    pub(crate) fn count_request(&self, agent: &AgentName, policy: &Policy) -> Result<(), Refusal> {
        COUNTERS.requests.inc();
        self.request_limiter.check_limit(agent, policy.resolve_rate_limits(agent).requests_per_minute)
    }

    /// Decides on `payment`. When this returns a permit, the payment is on disk.
    pub(crate) async fn admit_payment(&self, payment: &PaymentRequest) -> Result<Permit, Refusal> {
        let request = &payment.request_info;
        let config = self.policy.load_latest().await;
        let policy = &config.policy;
        let mut input = match self.build_admission_input(payment, policy) {
            Ok(input) => input,
            Err(refusal) => return self.handle_unpriced_payment(request, refusal).await,
        };
        if input.precheck_refusal.as_ref().is_none_or(|refusal| refusal.code == RefusalCode::ChallengeNotSeen)
            && received_payments::is_received_payment(&payment.credential, &input.payment, policy)
        {
            return Ok(Permit::new(None, None, None));
        }

        if input.precheck_refusal.is_none() {
            let agent = &request.principal.agent;
            let limit = policy.resolve_rate_limits(agent).payments_per_minute;
            input.precheck_refusal = self.payment_limiter.check_limit(agent, limit).err();
        }
        let seller_request = self.tempo_challenges.attribute_transfer(&mut input, request, policy);
        let request = seller_request.as_ref().unwrap_or(request);
        let input = Arc::new(input);
        self.wait_for_approval(request, payment.disconnect_probe.as_ref(), || self.admit_after_retries(request, &input))
            .await
    }

    /// Returns the refusal of `payment`, whose seller has rejected the original authorization that was resent for it.
    pub(crate) async fn refuse_unresolved_retry(&self, payment: &PaymentRequest) -> Option<Refusal> {
        let request = &payment.request_info;
        let input = Arc::new(self.build_admission_input(payment, &self.policy.current().policy).ok()?);
        let refusal = self.try_admit(request, &input, RetryAction::RequestApproval).await.err()?;
        let PricedRefusal { refusal, amount, .. } = self.assign_approval_id(request, refusal).await;
        Some(self.record_refusal(request, amount, *refusal, Enforcement::Enforced).await)
    }

    fn build_admission_input(&self, presented: &PaymentRequest, policy: &Policy) -> Result<AdmissionInput, Refusal> {
        let PaymentRequest { request_info: request, credential, purchase, .. } = presented;
        let query = presented.query.as_deref();
        self.offer_cache.with_host_offers(request, |host_offers| {
            let mut payment = credential.decode(&policy.assets, host_offers)?;
            let payer_alias = self.policy.current().wallet.as_ref().and_then(|keys| keys.resolve_alias(&payment.payer));
            let mut content_hash = purchase.to_stored(payer_alias.as_ref().unwrap_or(&payment.payer));
            // Each request with a reusable credential is billed, so none is a repeat or a retry of another.
            if credential.is_reusable() {
                payment.fingerprint = random::generate_bytes().into();
                content_hash = random::generate_bytes().into();
            }
            let quote = self.offer_cache.find_highest_offer(request, query, &payment.terms);
            Ok(AdmissionInput {
                purchase: PurchaseKey {
                    request_hash: compute_request_hash(request, query),
                    content_hash,
                    target_hash: compute_target_hash(request),
                },
                quoted_price: quote.as_ref().map(|offer| offer.terms.to_usd()),
                mime_type: quote.and_then(|offer| offer.mime_type),
                precheck_refusal: find_precheck_refusal(&payment, host_offers, request),
                credential: credential.clone(),
                disconnect_probe: presented.disconnect_probe.clone(),
                node_request: None,
                payment,
            })
        })
    }

    /// Admits `input` once no other request is resending the original authorization for its purchase.
    async fn admit_after_retries(
        &self,
        request: &Arc<RequestInfo>,
        input: &Arc<AdmissionInput>,
    ) -> Result<Permit, PricedRefusal> {
        let deadline = Instant::now() + RETRY_WAIT_TIMEOUT;
        loop {
            let retry_action =
                if Instant::now() < deadline { RetryAction::ResendOriginal } else { RetryAction::RequestApproval };
            if let Some(permit) = self.try_admit(request, input, retry_action).await? {
                return Ok(permit);
            }
            tokio::time::sleep(RETRY_POLL_INTERVAL).await;
        }
    }

    /// Runs one admission. Returns `None` if a retry of the same purchase is in progress.
    async fn try_admit(
        &self,
        request: &Arc<RequestInfo>,
        input: &Arc<AdmissionInput>,
        retry_action: RetryAction,
    ) -> Result<Option<Permit>, PricedRefusal> {
        if !self.deferred_mandates.try_enqueue(&self.ledger, &request.principal.agent) {
            return Err(PricedRefusal::ledger_unavailable(Some(input.payment.terms.to_usd())));
        }
        let job = AdmissionJob {
            context: self.build_job_context(Arc::clone(&self.policy.current()), request),
            input: input.clone(),
            retry_action,
            ledger: self.ledger.clone(),
            alerts: self.alerts.clone(),
            class: None,
        };
        let Ok(result) = self.ledger.run_job(Durability::Synced, job).await else {
            return Err(PricedRefusal::ledger_unavailable(Some(input.payment.terms.to_usd())));
        };
        let Some(AdmittedPayment { payment_id, grant, permit }) = result? else { return Ok(None) };
        decision_log::log_admission(request, payment_id, &grant);
        Ok(Some(permit))
    }

    fn build_job_context(&self, config: Arc<ResolvedConfig>, request: &Arc<RequestInfo>) -> JobContext {
        JobContext { config, in_flight: self.in_flight.clone(), request: request.clone() }
    }

    /// Writes the telemetry, deletes what has expired, and marks the payments of dead processes as undelivered.
    pub(crate) fn expire_state(&self) {
        let now = self.ledger.clock().now();
        let config = self.policy.current();
        self.in_flight.remove_expired(now);
        self.ledger.update_server_url(config.policy.ledger.url.as_ref());

        let in_flight = self.in_flight.clone();
        self.ledger.enqueue_best_effort(move |transaction| {
            let is_alive =
                |instance_id: &str| in_flight.is_instance_alive(instance_id, transaction.connected_instances());
            transaction.expire_purchase_locks(is_alive, now)
        });

        let telemetry = self.telemetry.take_snapshot(now);
        let retention_cutoff = config.policy.telemetry.retention.subtract_from(now);
        self.ledger.enqueue_best_effort(move |transaction| {
            telemetry.write_to_ledger(transaction)?;
            transaction.prune_telemetry(retention_cutoff)?;
            transaction.prune_unpaid_hosts(retention_cutoff)
        });
        self.flush_model_usage();
    }

    /// Writes the telemetry and the model usage, and closes the ledger. It blocks as [`LedgerHandle::close`] does.
    pub fn close(&self) {
        let telemetry = self.telemetry.take_snapshot(self.ledger.clock().now());
        self.ledger.enqueue_best_effort(move |transaction| telemetry.write_to_ledger(transaction));
        self.enqueue_final_usage_job();
        self.ledger.close();
    }
}

/// Returns the [`PurchaseKey::request_hash`] of `request` with `query`.
fn compute_request_hash(request: &RequestInfo, query: Option<&str>) -> B256 {
    let RequestInfo { principal, http_method, origin, path, route_hash } = request;
    let agent = &principal.agent;
    let identity = match route_hash {
        Some(route_hash) => format!("{agent} {http_method} {route_hash}"),
        None => format!("{agent} {http_method} {origin}{path}?{}", query.unwrap_or_default()),
    };
    compute_sha256(identity.as_bytes())
}

/// Returns the [`PurchaseKey::target_hash`] of `request`.
fn compute_target_hash(request: &RequestInfo) -> B256 {
    compute_sha256(format!("{}{}", request.origin, request.path).as_bytes())
}

pub(crate) fn compute_sha256(bytes: &[u8]) -> B256 {
    B256::new(Sha256::digest(bytes).into())
}

/// Refuses a `payment` that may move more than it states, because its signature cannot be verified.
fn find_precheck_refusal(payment: &Payment, host_offers: &[Offer], request: &RequestInfo) -> Option<Refusal> {
    if payment.is_signature_verified {
        return None;
    }
    // The stated token is unverified, and the same atomic amount of a six-decimal token would be worth far more.
    if payment.terms.asset.decimals > MAX_UNVERIFIED_DECIMALS {
        return Some(x402::refuse_unsupported("a smart wallet's payment in a token with more than six decimals"));
    }
    if host_offers.iter().any(|offer| offer.terms == payment.terms) {
        return None;
    }
    Some(RefusalCode::ChallengeNotSeen.with_message(format!(
        "A smart wallet's signature cannot be checked here, and {} has made no offer on these terms.",
        request.origin.host()
    )))
}
