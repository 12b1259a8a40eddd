//! The in-memory state that decisions read and change, and the interface of a decision.

mod table;

use std::collections::BTreeMap;

use jiff::Timestamp;

pub(crate) use self::table::{LookupKey, StateTable};
use crate::{
    LedgerTransaction, SqlResult,
    approvals::{AllowanceKey, ApprovalRequest, BindingKey},
    backend::BatchQuery,
    catalog::{CatalogHostKey, ImportKey},
    channels::{ChannelKey, DepositKey, SessionKey},
    day_index::LastPaymentKey,
    mandates::MandateKey,
    model_usage::ModelGroupKey,
    pause::PauseKey,
    payees::PayeeKey,
    payments::PaymentOutcome,
    purchase_locks::{LockChange, LockRangeKey},
    reputation::ReputationKey,
    reservations::{AuthorizationKey, TempoTransferKey},
    scores::EvidenceKey,
    sql::OwnedParams,
    totals::TotalKey,
};

/// A decision on the ledger's state. Jobs that are queued together share one load and one commit.
///
/// If a shared transaction is rolled back, the job's decision is dropped, and every step is run again in a new one.
pub trait LedgerJob {
    /// The result of [`decide`](Self::decide), which is valid only if the transaction commits.
    type Decision;
    /// What the job's caller receives.
    type Output;

    /// Whether the job is dropped if its caller stops waiting before its transaction starts. It must be false for a job
    /// that records something that has happened, such as a settlement.
    const IS_CANCELLABLE: bool = false;

    /// Requests the rows that the job reads. It is called again, with a new `state`, if `now` has become stale.
    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp);

    /// Requests the rows whose keys depend on other rows. It is called immediately before [`decide`](Self::decide).
    /// Requesting a row that is not loaded yet costs the transaction a round trip.
    fn request_dependent_rows(&mut self, _state: &mut LedgerState, _now: Timestamp) {}

    /// Reads and changes `state`, which includes the changes of the jobs before this one.
    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> Self::Decision;

    /// Runs after the commit, even if the caller has stopped waiting. An RAII guard in its result is always dropped.
    fn finish(self, decision: Self::Decision) -> Self::Output;
}

/// The rows that have been loaded for one transaction, with the changes that have been made to them.
///
/// It performs no I/O. A `request_*` method names rows for the next [`LedgerTransaction::load_state`], and the methods
/// that read those rows panic until then.
#[derive(Default)]
pub struct LedgerState {
    pub(crate) allowances: StateTable<AllowanceKey>,
    pub(crate) approvals: StateTable<BindingKey>,
    pub(crate) authorizations: StateTable<AuthorizationKey>,
    pub(crate) catalog_hosts: StateTable<CatalogHostKey>,
    pub(crate) channels: StateTable<ChannelKey>,
    pub(crate) deposits: StateTable<DepositKey>,
    /// The call statistics from which each host's score is computed.
    pub(crate) evidence: StateTable<EvidenceKey>,
    /// The catalog services that the owner imported.
    pub(crate) imports: StateTable<ImportKey>,
    pub(crate) last_payment: StateTable<LastPaymentKey>,
    pub(crate) mandates: StateTable<MandateKey>,
    pub(crate) model_usage: StateTable<ModelGroupKey>,
    pub(crate) pause: StateTable<PauseKey>,
    pub(crate) payees: StateTable<PayeeKey>,
    pub(crate) purchase_locks: StateTable<LockRangeKey>,
    pub(crate) reputations: StateTable<ReputationKey>,
    pub(crate) sessions: StateTable<SessionKey>,
    pub(crate) tempo_transfers: StateTable<TempoTransferKey>,
    pub(crate) totals: StateTable<TotalKey>,
    pub(crate) connected_instances: Vec<String>,
    pub(crate) changes: PendingChanges,
}

/// The changes that are not updates of a loaded value.
#[derive(Default)]
pub(crate) struct PendingChanges {
    pub new_payments: Vec<OwnedParams>,
    /// The payment id and epoch day of each payment whose UTC day differs from that of the previous payment.
    pub new_day_index_rows: Vec<OwnedParams>,
    /// A payment channel's totals after each new payment on that channel.
    pub new_channel_updates: Vec<OwnedParams>,
    pub new_refusals: Vec<OwnedParams>,
    /// Each newly pinned payee address, with the id of the first payment to it.
    pub new_payee_pins: Vec<(PayeeKey, i64)>,
    /// The number of additional requests that carry each payment, by payment id.
    pub send_counts: BTreeMap<i64, u32>,
    /// The outcomes of each payment in the order in which they were recorded, by payment id.
    pub outcomes: BTreeMap<i64, Vec<PaymentOutcome>>,
    /// The last change to each purchase lock, by payment id.
    pub purchase_locks: BTreeMap<i64, LockChange>,
    /// The new value of each approval that a payment has used, by approval id.
    pub approvals: BTreeMap<String, ApprovalRequest>,
}

impl LedgerState {
    /// Returns the ids of the other instances that are connected to PostgreSQL. Instances that share a file detect
    /// each other with lock files instead.
    pub fn connected_instances(&self) -> &[String] {
        &self.connected_instances
    }

    /// Calls `run_queries` with a query for each table that has requested keys.
    pub(crate) fn load_with<T, E>(
        &mut self,
        run_queries: impl FnOnce(&mut [&mut dyn BatchQuery]) -> Result<T, E>,
    ) -> Result<T, E> {
        let has_requested_mandates = !self.mandates.keys().is_empty();
        let tables: [&mut dyn BatchQuery; _] = [
            &mut self.allowances,
            &mut self.approvals,
            &mut self.authorizations,
            &mut self.catalog_hosts,
            &mut self.channels,
            &mut self.deposits,
            &mut self.evidence,
            &mut self.imports,
            &mut self.last_payment,
            &mut self.mandates,
            &mut self.model_usage,
            &mut self.pause,
            &mut self.payees,
            &mut self.purchase_locks,
            &mut self.reputations,
            &mut self.sessions,
            &mut self.tempo_transfers,
            &mut self.totals,
        ];
        let mut queries: Vec<_> = tables.into_iter().filter(|table| !table.keys().is_empty()).collect();
        let output = run_queries(&mut queries)?;
        if has_requested_mandates {
            self.register_mandate_totals();
        }
        Ok(output)
    }
}

impl LedgerTransaction<'_> {
    /// Loads the rows that have been requested in `state`, in one round trip, or in none if there are no such rows.
    pub fn load_state(&self, state: &mut LedgerState) -> SqlResult<()> {
        state.load_with(|queries| if queries.is_empty() { Ok(()) } else { self.executor.query_batch(queries) })
    }

    /// Writes the changes in `state`. No statement may have changed its rows since they were loaded.
    pub fn apply_changes(&self, mut state: LedgerState) -> SqlResult<()> {
        self.write_payments(&mut state.changes)?;
        self.write_day_index_rows(&mut state.changes)?;
        self.write_channel_updates(&mut state.changes)?;
        self.write_refusals(&mut state.changes)?;
        self.write_purchase_locks(&state.changes)?;
        self.write_payee_pins(&state.changes)?;
        self.write_approvals(&state.changes)?;
        self.write_totals(&state)?;
        self.write_model_usage(&state)?;
        self.write_evidence(&state)
    }

    /// Loads, decides and applies `job` alone, and returns its decision.
    pub fn run_job<J: LedgerJob>(&self, job: &mut J, now: Timestamp) -> SqlResult<J::Decision> {
        let mut state = LedgerState { connected_instances: self.connected_instances.clone(), ..Default::default() };
        job.request_rows(&mut state, now);
        self.load_state(&mut state)?;
        job.request_dependent_rows(&mut state, now);
        self.load_state(&mut state)?;
        let decision = job.decide(&mut state, now);
        self.apply_changes(state)?;
        Ok(decision)
    }

    /// Returns a state with the rows that `request_rows` requests.
    pub fn read_state(&self, request_rows: impl FnOnce(&mut LedgerState)) -> SqlResult<LedgerState> {
        let mut state = LedgerState::default();
        request_rows(&mut state);
        self.load_state(&mut state)?;
        Ok(state)
    }

    /// Applies the changes of `change`, which must not read any row.
    pub(crate) fn apply_write_only_change(&self, change: impl FnOnce(&mut LedgerState)) -> SqlResult<()> {
        let mut state = LedgerState::default();
        change(&mut state);
        self.apply_changes(state)
    }
}
