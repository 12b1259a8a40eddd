//! The record of a payment. [`reservations`](crate::reservations) creates and settles it.

use jiff::Timestamp;
use sentinel_core::{decide::AllowReason, money::Usd, payment::receipt::SettlementReceipt};
use serde::{Deserialize, Serialize};

use crate::{
    LedgerTransaction, SqlResult,
    corrections::PaymentResolution,
    sql::{SqlRow, params, string_enum},
    totals::TotalScope,
};

/// The `valid_before` of a payment that has no deadline.
pub const NO_DEADLINE: i64 = i64::MAX;

string_enum! {
    /// The settlement state of a payment. Every state but `Released` counts against budgets.
    PaymentState {
        /// It is in flight, or its proxy ended before it could record an outcome.
        Reserved = "reserved",
        /// The seller's receipt, or the chain, shows that it was collected.
        Settled = "settled",
        /// It was sent, and nothing shows that it was collected. It remains spendable until it expires.
        Unknown = "unknown",
        /// It was never sent, it expired unspent, or the owner released it.
        Released = "released",
    }
}

string_enum! {
    /// Whether the agent received what it paid for.
    DeliveryState {
        /// Its request has not ended.
        Pending = "pending",
        /// The agent received a complete response.
        Delivered = "delivered",
        /// Its requests ended without a complete response.
        Undelivered = "undelivered",
    }
}

/// How a request that carried a payment ended.
#[derive(Clone, Debug, Default)]
pub struct PaymentOutcome {
    /// The HTTP status, if there was a response.
    pub status: Option<u16>,
    /// The time until the response's headers arrived.
    pub latency_ms: Option<u32>,
    /// The seller's receipt.
    pub receipt: Option<SettlementReceipt>,
    /// Whether the agent received what it paid for.
    pub is_delivered: bool,
}

/// A row of `payments`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PaymentRecord {
    /// The payment's id. Ids are consecutive, in the order in which payments were allowed.
    pub id: i64,
    /// The time at which the payment was allowed and reserved.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The name of the agent that paid.
    pub agent: String,
    /// The host of the request that first carried it.
    pub host: String,
    /// The port of that request.
    pub port: u16,
    /// The method of that request.
    pub http_method: String,
    /// The redacted path of that request.
    pub path: String,
    /// The amount that counts against budgets.
    pub amount_usd: Usd,
    /// The amount that was reserved, in the token's atomic units.
    pub amount_atomic: String,
    /// The payment scheme, such as `exact`.
    pub scheme: String,
    /// The transfer method, such as `eip3009`.
    pub method: String,
    /// The CAIP-2 id of the network.
    pub network: String,
    /// Whether the network is a testnet.
    pub testnet: bool,
    /// The token's address.
    pub asset: String,
    /// The payee's address.
    pub pay_to: String,
    /// The payer's address.
    pub payer: String,
    /// The authorization's nonce.
    pub nonce: String,
    /// The authorization's deadline in Unix seconds, or [`NO_DEADLINE`].
    pub valid_before: i64,
    /// The [`AllowReason`], or `monitor`.
    #[serde(rename = "basis")]
    pub allow_reason: String,
    /// The code of the refusal that monitor mode overrode.
    #[serde(rename = "waived")]
    pub monitor_override: Option<String>,
    /// The approval or allowance that it used.
    pub approval_id: Option<String>,
    /// The ids of the runs whose budgets it counts against.
    pub runs: Vec<String>,
    /// The ids of the mandates that it counts against.
    pub mandates: Vec<String>,
    /// The settlement state.
    pub state: PaymentState,
    /// Whether the agent received what it paid for.
    pub delivery: DeliveryState,
    /// The HTTP status of the response.
    pub status: Option<u16>,
    /// The time until the response's headers arrived.
    pub latency_ms: Option<u32>,
    /// The id of the transaction that settled it.
    pub transaction: Option<String>,
    /// The signed maximum of an `upto` payment whose `amount_usd` has been changed to what was charged.
    pub signed_usd: Option<Usd>,
    /// What was charged for an `upto` payment, in atomic units.
    pub charged_atomic: Option<String>,
    /// The final result from the chain or the owner.
    #[serde(rename = "proof")]
    pub resolution: Option<PaymentResolution>,
    /// The evidence for `resolution`: the block that was read from the chain, or the owner's reason.
    pub evidence: Option<String>,
    /// The time of the resolution.
    #[serde(rename = "proved_at")]
    pub resolved_at: Option<Timestamp>,
    /// The key of the [`TotalScope::Job`] that it counts against, or empty.
    #[serde(skip)]
    pub job_key: String,
}

impl PaymentRecord {
    /// Returns the totals that this payment counts against.
    pub(crate) fn list_scopes(&self) -> Vec<TotalScope<'_>> {
        let mut scopes = list_base_scopes(&self.agent, &self.host, &self.job_key);
        scopes.extend(self.runs.iter().map(|id| TotalScope::Run(id)));
        scopes.extend(self.mandates.iter().map(|id| TotalScope::Mandate(id)));
        if self.allow_reason == AllowReason::Trial.as_str() {
            scopes.push(TotalScope::Trial);
        }
        scopes
    }
}

/// Returns the daily totals that any payment of `agent` to `host` counts against. `job_key` may be empty.
pub(crate) fn list_base_scopes<'a>(agent: &'a str, host: &'a str, job_key: &'a str) -> Vec<TotalScope<'a>> {
    let mut scopes = vec![TotalScope::All, TotalScope::Agent(agent), TotalScope::Host(host)];
    if !job_key.is_empty() {
        scopes.push(TotalScope::Job(job_key));
    }
    scopes
}

impl LedgerTransaction<'_> {
    /// Returns the payment with `id`.
    pub fn get_payment(&self, id: i64) -> SqlResult<Option<PaymentRecord>> {
        self.query_optional("SELECT * FROM payments WHERE id = $1", params![id], read_payment_row)
    }
}

pub(crate) fn read_payment_row(row: &SqlRow) -> SqlResult<PaymentRecord> {
    Ok(PaymentRecord {
        id: row.get("id")?,
        timestamp: row.get("at_ms")?,
        agent: row.get("agent")?,
        host: row.get("host")?,
        port: row.get("port")?,
        http_method: row.get("http_method")?,
        path: row.get("path")?,
        amount_usd: row.get("amount_usd")?,
        amount_atomic: row.get("amount_atomic")?,
        scheme: row.get("scheme")?,
        method: row.get("method")?,
        network: row.get("network")?,
        testnet: row.get("testnet")?,
        asset: row.get("asset")?,
        pay_to: row.get("pay_to")?,
        payer: row.get("payer")?,
        nonce: row.get("nonce")?,
        valid_before: row.get("valid_before")?,
        allow_reason: row.get("basis")?,
        monitor_override: row.get("waived")?,
        approval_id: row.get("approval_id")?,
        runs: row.get_str("runs")?.split_whitespace().map(String::from).collect(),
        mandates: row.get_str("mandates")?.split_whitespace().map(String::from).collect(),
        state: row.get("state")?,
        delivery: row.get("delivery")?,
        status: row.get("status")?,
        latency_ms: row.get("latency_ms")?,
        transaction: row.get("transaction_id")?,
        signed_usd: row.get("signed_usd")?,
        charged_atomic: row.get("charged_atomic")?,
        job_key: row.get("job")?,
        resolution: row.get("proof")?,
        evidence: row.get("evidence")?,
        resolved_at: row.get("proved_ms")?,
    })
}
