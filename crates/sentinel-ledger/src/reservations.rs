//! The payment lifecycle: a payment is reserved before it is sent, and is then settled, or voided if nothing was sent.

use std::mem;

use alloy_primitives::{B256, U256};
use jiff::Timestamp;
use sentinel_core::{
    decide::{AllowReason, PolicyVerdict},
    money::Usd,
    payment::{Payment, PaymentTerms, tempo::TempoOperation},
};
use sentinel_util::text::truncate_chars;

use crate::{
    LedgerState, LedgerTransaction, RequestInfo, SqlResult,
    backend::BatchStatement,
    day_index::LastPaymentKey,
    payments::{NO_DEADLINE, PaymentOutcome, list_base_scopes, read_payment_row},
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::{LookupKey, PendingChanges},
    totals::{SpendTotal, TotalScope, to_utc_date},
};

const MAX_HTTP_METHOD_CHARS: usize = 32;

/// `basis` is the allow reason, `waived` is the refusal code that monitor mode overrode, and `recovered` is whether the
/// signature was verified.
const INSERT_PAYMENT: BatchStatement = BatchStatement::new(
    "INSERT INTO payments (id, at_ms, agent, host, port, http_method, path, scheme, method, network, asset, pay_to,
                           payer, nonce, amount_atomic, amount_usd, valid_before, fingerprint, basis, waived,
                           approval_id, runs, mandates, recovered, testnet, job, presentations, state, delivery)
     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23,
             $24, $25, $26, 1, 'reserved', 'pending')",
)
.with_array_form(
    "INSERT INTO payments (id, at_ms, agent, host, port, http_method, path, scheme, method, network, asset, pay_to,
                           payer, nonce, amount_atomic, amount_usd, valid_before, fingerprint, basis, waived,
                           approval_id, runs, mandates, recovered, testnet, job, presentations, state, delivery)
     SELECT *, 1, 'reserved', 'pending' FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15,
                                                    $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26)",
);

/// The `presentations` column is the number of requests that have carried the payment.
const ADD_SEND_COUNT: BatchStatement =
    BatchStatement::new("UPDATE payments SET presentations = presentations + $2 WHERE id = $1");

/// A later request with the same payment cannot undo a settlement or a delivery.
const RECORD_OUTCOME: BatchStatement = BatchStatement::new(
    "UPDATE payments SET
         state = CASE WHEN $2 = 1 OR state = 'settled' THEN 'settled' ELSE 'unknown' END,
         delivery = CASE WHEN $3 = 1 OR delivery = 'delivered' THEN 'delivered' ELSE 'undelivered' END,
         status = CASE delivery WHEN 'delivered' THEN status ELSE coalesce($4, status) END,
         latency_ms = coalesce(latency_ms, $5),
         transaction_id = CASE state WHEN 'settled' THEN transaction_id ELSE coalesce($6, transaction_id) END
     WHERE id = $1 AND state <> 'released'",
)
.with_array_form(
    "UPDATE payments SET
         state = CASE WHEN is_settled = 1 OR state = 'settled' THEN 'settled' ELSE 'unknown' END,
         delivery = CASE WHEN is_delivered = 1 OR delivery = 'delivered' THEN 'delivered' ELSE 'undelivered' END,
         status = CASE delivery WHEN 'delivered' THEN status ELSE coalesce(new_status, status) END,
         latency_ms = coalesce(latency_ms, new_latency_ms),
         transaction_id = CASE state WHEN 'settled' THEN transaction_id
                                     ELSE coalesce(new_transaction_id, transaction_id) END
     FROM unnest($1, $2, $3, $4, $5, $6)
         AS outcomes (payment_id, is_settled, is_delivered, new_status, new_latency_ms, new_transaction_id)
     WHERE id = payment_id AND state <> 'released'",
);

/// A payment to be counted.
#[derive(Clone, Copy)]
pub struct Reservation<'a> {
    /// The request that carries the payment.
    pub request: &'a RequestInfo,
    /// The decoded payment.
    pub payment: &'a Payment,
    /// The terms to count. On a channel, their amount is the increase in exposure.
    pub terms: &'a PaymentTerms,
    /// The policy's verdict. A refusal is one that monitor mode overrode.
    pub verdict: &'a PolicyVerdict,
    /// The approval or allowance that the payment uses. The caller consumes it.
    pub approval_id: Option<&'a str>,
    /// The mandates that the payment counts against.
    pub mandate_ids: &'a [String],
}

/// A payment that is already in the ledger, and where it was first sent.
#[derive(Clone)]
pub struct CountedPayment {
    /// The payment's id.
    pub id: i64,
    /// The host of the request that first carried it.
    pub host: String,
    /// The port of that request.
    pub port: u16,
    /// The scheme that it was counted under.
    pub scheme: String,
}

impl CountedPayment {
    fn from_row(row: &SqlRow) -> SqlResult<Self> {
        Ok(Self { id: row.get(0)?, host: row.get(1)?, port: row.get(2)?, scheme: row.get(3)? })
    }
}

/// Identifies a signed authorization.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct AuthorizationKey {
    valid_before: i64,
    fingerprint: B256,
}

impl AuthorizationKey {
    fn new(payment: &Payment) -> Self {
        let valid_before = payment.valid_before.and_then(|deadline| deadline.try_into().ok()).unwrap_or(NO_DEADLINE);
        Self { valid_before, fingerprint: payment.fingerprint }
    }
}

impl LookupKey for AuthorizationKey {
    type Value = Option<CountedPayment>;

    const SELECT: BatchStatement<'static> =
        BatchStatement::new("SELECT id, host, port, scheme FROM payments WHERE valid_before = $1 AND fingerprint = $2")
            .with_array_form(
                "SELECT matched.*, ordinality
                 FROM unnest($1, $2) WITH ORDINALITY AS keys (valid_before, fingerprint), LATERAL (
                     SELECT id, host, port, scheme FROM payments
                     WHERE valid_before = keys.valid_before AND fingerprint = keys.fingerprint OFFSET 0
                 ) AS matched",
            );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.valid_before, self.fingerprint]
    }

    fn add_row(payment: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        *payment = Some(CountedPayment::from_row(row)?);
        Ok(())
    }
}

/// Identifies a Tempo transfer by its transaction hash and its terms. A hash credential only claims its terms, so a
/// hash that was counted as one cent must not cover a transaction of one dollar.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct TempoTransferKey {
    transaction_hash: String,
    network: String,
    asset: String,
    pay_to: String,
    atomic_amount: U256,
}

impl TempoTransferKey {
    /// Returns `None` unless `payment` is a Tempo transfer.
    fn new(payment: &Payment) -> Option<Self> {
        let PaymentTerms { asset, pay_to, atomic_amount, .. } = &payment.terms;
        TempoOperation::from_payment(payment).is_some_and(TempoOperation::is_transfer).then(|| Self {
            transaction_hash: payment.nonce.clone(),
            network: asset.network.clone(),
            asset: asset.address.clone(),
            pay_to: pay_to.clone(),
            atomic_amount: *atomic_amount,
        })
    }
}

impl LookupKey for TempoTransferKey {
    type Value = Option<CountedPayment>;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT id, host, port, scheme FROM payments
         WHERE method IN ('tempo/transaction', 'tempo/split', 'tempo/hash') AND nonce = $1
           AND network = $2 AND asset = $3 AND pay_to = $4 AND amount_atomic = $5 AND state <> 'released' LIMIT 1",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.transaction_hash, self.network, self.asset, self.pay_to, self.atomic_amount.to_string()]
    }

    fn add_row(payment: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        *payment = Some(CountedPayment::from_row(row)?);
        Ok(())
    }
}

impl LedgerState {
    /// Requests the rows that [`find_counted_payment`](Self::find_counted_payment) reads.
    pub fn request_counted_payment(&mut self, payment: &Payment) {
        self.authorizations.request(AuthorizationKey::new(payment));
        if let Some(key) = TempoTransferKey::new(payment) {
            self.tempo_transfers.request(key);
        }
    }

    /// Returns the entry for `payment`, found by its authorization or by its Tempo transaction hash.
    pub fn find_counted_payment(&self, payment: &Payment) -> Option<&CountedPayment> {
        let by_authorization = self.authorizations.get(&AuthorizationKey::new(payment)).as_ref();
        by_authorization.or_else(|| self.tempo_transfers.get(&TempoTransferKey::new(payment)?).as_ref())
    }

    /// Requests the rows that [`reserve_payment`](Self::reserve_payment) changes for a payment in `request`, other than
    /// the totals of mandates.
    pub fn request_reservation(&mut self, request: &RequestInfo, now: Timestamp) {
        let host = request.origin.host().to_string();
        let job_key = request.principal.build_job_key();
        let day = to_utc_date(now);
        for scope in list_request_scopes(request, &host, &job_key) {
            self.request_total(scope, day);
        }
        self.request_total(TotalScope::Trial, day);
        self.last_payment.request(LastPaymentKey);
    }

    /// Records a payment, adds it to its totals, and returns its id.
    pub fn reserve_payment(&mut self, reservation: Reservation, now: Timestamp) -> i64 {
        let Reservation { request, payment, terms, verdict, approval_id, mandate_ids } = reservation;
        let id = self.allocate_payment_id(now);
        let amount = terms.to_usd();
        let host = request.origin.host().to_string();
        let port = request.origin.endpoint.port;
        let job_key = request.principal.build_job_key();
        let run_ids: Vec<&str> = request.principal.runs.iter().map(|run| run.id.as_str()).collect();
        let authorization = AuthorizationKey::new(payment);
        self.changes.new_payments.push(owned_params![
            id,
            now,
            request.principal.agent.as_str(),
            host,
            port,
            truncate_chars(request.http_method.as_str(), MAX_HTTP_METHOD_CHARS),
            request.to_redacted_path(),
            payment.scheme,
            payment.method,
            terms.asset.network,
            terms.asset.address,
            terms.pay_to,
            payment.payer,
            payment.nonce,
            terms.atomic_amount.to_string(),
            amount,
            authorization.valid_before,
            authorization.fingerprint,
            verdict.as_ref().map_or("monitor", |reason| reason.as_str()),
            verdict.as_ref().err().map(|refusal| refusal.code.as_str()),
            approval_id,
            run_ids.join(" "),
            mandate_ids.join(" "),
            payment.is_signature_verified,
            terms.asset.is_testnet,
            job_key,
        ]);

        let mut scopes = list_request_scopes(request, &host, &job_key);
        scopes.extend(mandate_ids.iter().map(|id| TotalScope::Mandate(id)));
        if *verdict == Ok(AllowReason::Trial) {
            scopes.push(TotalScope::Trial);
        }
        let day = to_utc_date(now);
        for scope in scopes {
            self.update_total(scope, day, |total| total + SpendTotal::from_payment(amount));
        }

        let counted_payment = CountedPayment { id, host, port, scheme: payment.scheme.to_owned() };
        if let Some(key) = TempoTransferKey::new(payment) {
            *self.tempo_transfers.get_or_insert(key, None) = Some(counted_payment.clone());
        }
        *self.authorizations.get_or_insert(authorization, None) = Some(counted_payment);
        id
    }

    /// Records that one more request carries the payment with `id`.
    pub fn increment_send_count(&mut self, id: i64) {
        *self.changes.send_counts.entry(id).or_default() += 1;
    }

    /// Records how a request that carried the payment with `id` ended. It reads no row.
    pub fn settle_payment(&mut self, id: i64, outcome: &PaymentOutcome) {
        if outcome.is_delivered {
            self.release_purchase_lock(id);
        } else {
            self.mark_lock_undelivered(id);
        }
        self.changes.outcomes.entry(id).or_default().push(outcome.clone());
    }
}

/// Returns the totals that any payment in `request` counts against.
fn list_request_scopes<'a>(request: &'a RequestInfo, host: &'a str, job_key: &'a str) -> Vec<TotalScope<'a>> {
    let mut scopes = list_base_scopes(request.principal.agent.as_str(), host, job_key);
    scopes.extend(request.principal.runs.iter().map(|run| TotalScope::Run(&run.id)));
    scopes
}

impl LedgerTransaction<'_> {
    /// Records a payment without deciding on it, for a demonstration or a test, and returns its id. The parameters are
    /// the fields of a [`Reservation`].
    pub fn reserve_payment(
        &self,
        request: &RequestInfo,
        payment: &Payment,
        terms: &PaymentTerms,
        verdict: &PolicyVerdict,
        approval_id: Option<&str>,
        now: Timestamp,
    ) -> SqlResult<i64> {
        let mut state = self.read_state(|state| state.request_reservation(request, now))?;
        let reservation = Reservation { request, payment, terms, verdict, approval_id, mandate_ids: &[] };
        let id = state.reserve_payment(reservation, now);
        self.apply_changes(state)?;
        Ok(id)
    }

    /// Counts `amount`, that of the payment with `id` from [`reserve_payment`](Self::reserve_payment), against
    /// `mandate_ids` as well.
    pub fn add_to_mandate_totals(&self, mandate_ids: &[String], id: i64, amount: Usd, now: Timestamp) -> SqlResult<()> {
        let scopes = mandate_ids.iter().map(|mandate_id| TotalScope::Mandate(mandate_id));
        self.update_totals(scopes, to_utc_date(now), |total| total + SpendTotal::from_payment(amount))?;
        self.execute("UPDATE payments SET mandates = $1 WHERE id = $2", params![mandate_ids.join(" "), id])
    }

    /// Records how a request that carried the payment with `id` ended.
    pub fn settle_payment(&self, id: i64, outcome: &PaymentOutcome) -> SqlResult<()> {
        self.apply_write_only_change(|state| state.settle_payment(id, outcome))
    }

    /// Records that a request with the payment with `id` was never sent. If that is true of every request that carried
    /// it, the payment is released, and its payee pin and its approval are reverted.
    pub fn void_reservation(&self, id: i64) -> SqlResult<()> {
        let sql = "UPDATE payments SET presentations = presentations - 1 WHERE id = $1 RETURNING presentations";
        if self.query_value::<i64>(sql, params![id])? != Some(0) {
            return Ok(());
        }
        self.release_purchase_lock(id)?;
        if !self.revert_channel_update(id)? {
            return self.settle_payment(id, &PaymentOutcome::default());
        }

        let sql = "UPDATE payments SET state = 'released', delivery = 'undelivered', fingerprint = NULL
                   WHERE id = $1 AND presentations = 0 AND state = 'reserved' RETURNING *";
        let Some(payment) = self.query_optional(sql, params![id], read_payment_row)? else { return Ok(()) };
        self.update_totals(payment.list_scopes(), to_utc_date(payment.timestamp), |total| {
            total.saturating_sub(SpendTotal::from_payment(payment.amount_usd))
        })?;
        self.unpin_payee(&payment.host, id)?;
        match &payment.approval_id {
            Some(approval_id) => self.restore_approval(approval_id, payment.amount_usd),
            None => Ok(()),
        }
    }

    pub(crate) fn write_payments(&self, changes: &mut PendingChanges) -> SqlResult<()> {
        self.execute_batch(INSERT_PAYMENT, mem::take(&mut changes.new_payments))?;
        self.execute_batch(ADD_SEND_COUNT, changes.send_counts.iter().map(|(id, count)| owned_params![id, count]))?;

        // One statement can change a row only once, so a payment's second outcome goes in a second statement.
        let statement_count = changes.outcomes.values().map(Vec::len).max().unwrap_or(0);
        for index in 0..statement_count {
            let outcomes = changes.outcomes.iter().filter_map(|(id, outcomes)| Some((*id, outcomes.get(index)?)));
            self.execute_batch(RECORD_OUTCOME, outcomes.map(|(id, outcome)| build_outcome_params(id, outcome)))?;
        }
        Ok(())
    }
}

fn build_outcome_params(id: i64, outcome: &PaymentOutcome) -> OwnedParams {
    let is_settled = outcome.receipt.as_ref().is_some_and(|receipt| receipt.is_success);
    let transaction_id = outcome.receipt.as_ref().and_then(|receipt| receipt.transaction_id.as_deref());
    owned_params![id, is_settled, outcome.is_delivered, outcome.status, outcome.latency_ms, transaction_id]
}
