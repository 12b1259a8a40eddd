//! Reconciles the ledger with the chain: it settles authorizations that were used, and releases those that expired
//! unused.
//!
//! Only finalized blocks are trusted. If the node fails in any way, payments keep counting against the budgets.

mod authorization_status;
mod chain;
mod log_search;
mod upto;

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use jiff::Timestamp;
use sentinel_config::ResolvedConfig;
use sentinel_core::{money::Usd, policy::RpcNode};
use sentinel_ledger::{
    Durability, LedgerError, LedgerHandle,
    payments::{PaymentRecord, PaymentState},
};
use sentinel_net::upstream::{UpstreamClient, rpc::RpcClient};
use serde::Serialize;

use self::{
    authorization_status::{AuthorizationStatus, fetch_authorization_status},
    chain::{ChainError, ChainSnapshot},
};
use crate::gate::AdmissionController;

const RECONCILE_INTERVAL: Duration = Duration::from_secs(60);
/// The number of payments that are checked and then recorded together in one short transaction.
const PAGE_SIZE: u32 = 20;
/// After this many rejected requests, the node is not queried again until the next pass.
const MAX_ERRORS: usize = 10;
/// After this many failed lookups of an `upto` charge, a pass continues without further lookups.
const MAX_FAILED_LOOKUPS: usize = 10;

/// The result of one reconciliation pass on one network.
#[derive(Debug, Default, Serialize)]
pub struct ReconciliationReport {
    /// The network's CAIP-2 identifier.
    pub network: String,
    /// The block that was examined, or `None` if the node was unreachable or no payment was due.
    pub finalized_block: Option<u64>,
    /// The time of `finalized_block`.
    pub finalized_at: Option<Timestamp>,
    /// The number of used authorizations that the seller had reported as settled.
    pub confirmed: u64,
    /// The number of used authorizations that the seller had not reported as settled.
    pub settled: u64,
    /// The number of authorizations that expired unused.
    pub released: u64,
    /// The sum of the released payments.
    pub released_usd: Usd,
    /// The number of `upto` payments whose amount was reduced to the actual charge.
    pub lowered: u64,
    /// The sum of those reductions.
    pub lowered_usd: Usd,
    /// The number of payments that remain unreconciled: still spendable, newer than the finalized block, or not
    /// checked.
    pub open: u32,
    /// The errors that occurred during the pass.
    pub errors: Vec<String>,
    /// How many of `errors` are failed charge lookups, which do not end the pass.
    #[serde(skip)]
    failed_lookup_count: usize,
}

/// A payment that reconciliation resolved, with its previous state and amount.
struct ReconciledPayment {
    previous_state: PaymentState,
    previous_usd: Usd,
    record: PaymentRecord,
}

/// Periodically reconciles each configured EVM network, until the future is dropped. `get_upstream` returns the client
/// for a configuration.
pub(crate) async fn run_reconciliation_loop(
    admission: &AdmissionController,
    get_upstream: impl Fn(&Arc<ResolvedConfig>) -> Arc<UpstreamClient>,
) {
    loop {
        let config = admission.policy.load_latest().await;
        for node in config.policy.rpc.list_evm_nodes() {
            // The ledger's writer already logs ledger failures.
            let Ok(ReconciliationReport { network, errors, .. }) =
                reconcile_network(&admission.ledger, &get_upstream(&config), node).await
            else {
                break;
            };
            if let Some(error) = errors.last() {
                tracing::warn!(event = "reconcile_failed", network, "Payments on {network} stay counted: {error}.");
            }
        }
        tokio::time::sleep(RECONCILE_INTERVAL).await;
    }
}

/// Checks each payment that is due on the network of `node`, and records the results in `ledger`. The node is not
/// contacted if no payment is due.
pub async fn reconcile_network(
    ledger: &LedgerHandle,
    upstream: &UpstreamClient,
    node: &RpcNode,
) -> Result<ReconciliationReport, LedgerError> {
    let start_time = Timestamp::now();
    let mut report = ReconciliationReport { network: node.network.clone(), ..ReconciliationReport::default() };
    let list_due_payments = |created_before, limit| {
        let network = node.network.clone();
        ledger.write(Durability::Unsynced, move |transaction| {
            transaction.list_due_unreconciled(&network, start_time, created_before, limit)
        })
    };
    if let Some(url) = &node.url
        && let Some(chain_id) = node.chain_id
        && !list_due_payments(start_time, 1).await?.is_empty()
    {
        match ChainSnapshot::open(RpcClient::new(upstream, url), chain_id).await {
            Ok(chain) => {
                report.finalized_block = Some(chain.finalized_block.number.to());
                report.finalized_at = Some(chain.time);
                loop {
                    let payments = list_due_payments(chain.time, PAGE_SIZE).await?;
                    if report.reconcile_page(ledger, &chain, payments).await?.is_break() {
                        break;
                    }
                }
            }
            Err(error) => report.errors.push(error.to_string()),
        }
    }
    let network = node.network.clone();
    report.open =
        ledger.write(Durability::Unsynced, move |transaction| transaction.count_unreconciled(&network)).await?;
    Ok(report)
}

impl ReconciliationReport {
    /// Checks and records `payments`, and returns whether the pass should continue with another page.
    async fn reconcile_page(
        &mut self,
        ledger: &LedgerHandle,
        chain: &ChainSnapshot,
        payments: Vec<PaymentRecord>,
    ) -> Result<ControlFlow<()>, LedgerError> {
        let (statuses, flow) = self.fetch_statuses(chain, payments).await;

        let block = &chain.finalized_block;
        let evidence = format!("finalized block {} ({}), of {}", block.number, block.hash, chain.time);
        // No sync is needed: the next pass repeats any correction that a power failure loses.
        let changes = ledger.write(Durability::Unsynced, move |transaction| {
            statuses
                .iter()
                .map(|(payment, status)| status.apply_to_ledger(transaction, payment, &evidence, Timestamp::now()))
                .collect::<Result<Vec<_>, _>>()
        });

        for change in changes.await?.iter().flatten() {
            self.record_change(change);
        }
        Ok(flow)
    }

    /// Fetches the status of each of `payments`, until an error ends the pass. A payment whose check fails is pending.
    async fn fetch_statuses(
        &mut self,
        chain: &ChainSnapshot,
        payments: Vec<PaymentRecord>,
    ) -> (Vec<(PaymentRecord, AuthorizationStatus)>, ControlFlow<()>) {
        let mut statuses = Vec::new();
        if payments.is_empty() {
            return (statuses, ControlFlow::Break(()));
        }

        for payment in payments {
            let look_up_charge = self.failed_lookup_count < MAX_FAILED_LOOKUPS;
            let error = match fetch_authorization_status(chain, &payment, look_up_charge).await {
                Ok(status) => {
                    statuses.push((payment, status));
                    continue;
                }
                Err(error) => error,
            };

            self.errors.push(format!("payment {}: {error}", payment.id));
            self.failed_lookup_count += usize::from(matches!(error, ChainError::ChargeLookup(_)));
            if error.is_invalid_response() {
                statuses.clear();
            }
            statuses.push((payment, AuthorizationStatus::Pending));
            if !error.is_payment_specific() || self.errors.len() - self.failed_lookup_count >= MAX_ERRORS {
                return (statuses, ControlFlow::Break(()));
            }
        }
        (statuses, ControlFlow::Continue(()))
    }

    /// Adds `change` to the counts, and logs it if the state or the amount changed.
    fn record_change(&mut self, change: &ReconciledPayment) {
        let ReconciledPayment { previous_state, previous_usd, .. } = *change;
        let PaymentRecord { id, state, amount_usd, .. } = change.record;
        match (previous_state, state) {
            (_, PaymentState::Released) => {
                self.released += 1;
                self.released_usd = self.released_usd + amount_usd;
            }
            (PaymentState::Settled, _) => self.confirmed += 1,
            _ => self.settled += 1,
        }
        if amount_usd < previous_usd {
            self.lowered += 1;
            self.lowered_usd = self.lowered_usd + previous_usd.saturating_sub(amount_usd);
        }
        if (previous_state, previous_usd) != (state, amount_usd) {
            let previous_state = previous_state.as_str();
            let state = state.as_str();
            tracing::info!(
                event = "reconciled", payment_id = id, was = previous_state, state, %amount_usd,
                "chain  payment {id} was {previous_state} at {previous_usd} USD, and is {state} at {amount_usd} USD",
            );
        }
    }
}
