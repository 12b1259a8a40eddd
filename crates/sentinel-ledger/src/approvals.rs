//! Approval requests, and the owner's responses: a single-use approval, an allowance or a denial.

use alloy_primitives::B256;
use jiff::{SignedDuration, Timestamp};
use sentinel_core::{
    decide::BudgetUsage, host::Host, money::Usd, payment::PaymentTerms, policy::AgentName, refusal::Refusal,
};
use sentinel_util::random;
use serde::{Deserialize, Serialize};

use crate::{
    LedgerState, LedgerTransaction, RequestInfo, SqlResult,
    approval_binding::compute_request_digest,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params, string_enum},
    state::{LookupKey, PendingChanges},
};

/// The maximum number of pending approval requests per agent.
pub const MAX_PENDING_PER_AGENT: u32 = 1000;
/// How long an expired request is kept, so that a late `approve` can report that it expired.
const EXPIRED_RETENTION: SignedDuration = SignedDuration::from_hours(24);

const UPDATE_APPROVAL_USAGE: BatchStatement =
    BatchStatement::new("UPDATE approvals SET state = $2, allowance_spent_usd = $3 WHERE id = $1");

string_enum! {
    /// The state of an approval request.
    ApprovalState {
        /// The owner has not responded.
        Pending = "pending",
        /// It allows one payment.
        Approved = "approved",
        /// The payment that it allowed has been made.
        Used = "used",
        /// The owner denied it.
        Denied = "denied",
        /// It allows payments of its agent to its host and payee, up to a limit.
        Allowance = "allowance",
    }
}

/// The owner's response to an approval request.
#[derive(Clone, Copy, Debug)]
pub enum ApprovalResponse {
    /// Allows the requested payment once.
    ApproveOnce,
    /// Allows payments up to this total.
    GrantAllowance(Usd),
    /// Refuses the requested payment.
    Deny,
}

/// A row of `approvals`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApprovalRequest {
    /// The id that the owner responds to: six hexadecimal digits.
    pub id: String,
    /// The owner's response, if any.
    pub state: ApprovalState,
    /// When the request was created.
    #[serde(rename = "asked_at")]
    pub requested_at: Timestamp,
    /// When the request, or the response to it, expires.
    pub expires_at: Timestamp,
    /// The name of the agent that would pay.
    pub agent: String,
    /// The host that would be paid.
    pub host: String,
    /// The redacted path of the paid request.
    pub path: String,
    /// The amount of the payment.
    pub amount_usd: Usd,
    /// The amount in the token's atomic units.
    pub amount_atomic: String,
    /// The CAIP-2 id of the network.
    pub network: String,
    /// The token's address.
    pub asset: String,
    /// The payee's address.
    pub pay_to: String,
    /// The code of the refusal that required approval.
    pub code: String,
    /// The message of that refusal.
    pub message: String,
    /// The limit of an allowance.
    pub allowance_usd: Option<Usd>,
    /// What has been spent from an allowance.
    pub allowance_spent_usd: Option<Usd>,
}

impl ApprovalRequest {
    /// Returns the limit and the spend, if this is an allowance.
    pub fn get_allowance(&self) -> Option<BudgetUsage> {
        Some(BudgetUsage { limit: self.allowance_usd?, spent: self.allowance_spent_usd? })
    }
}

/// A binding from [`approval_binding`](crate::approval_binding).
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct BindingKey(B256);

impl LookupKey for BindingKey {
    /// Each request, with its request digest.
    type Value = Vec<(ApprovalRequest, Option<B256>)>;

    const SELECT: BatchStatement<'static> =
        BatchStatement::new("SELECT * FROM approvals WHERE binding = $1 AND state NOT IN ('used', 'allowance')")
            .with_array_form(
                "SELECT matched.*, ordinality FROM unnest($1) WITH ORDINALITY AS keys (binding), LATERAL (
                     SELECT * FROM approvals WHERE binding = keys.binding AND state NOT IN ('used', 'allowance') OFFSET 0
                 ) AS matched",
            );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(candidates: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        candidates.push((read_approval_row(row)?, row.get("request_digest")?));
        Ok(())
    }
}

/// Selects the allowances of `agent` that are unexpired at `now`. The owner grants each manually, so there are few.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct AllowanceKey {
    agent: AgentName,
    now: Timestamp,
}

impl LookupKey for AllowanceKey {
    type Value = Vec<ApprovalRequest>;

    const SELECT: BatchStatement<'static> =
        BatchStatement::new("SELECT * FROM approvals WHERE state = 'allowance' AND expires_ms > $2 AND agent = $1");

    fn to_params(&self) -> OwnedParams {
        owned_params![self.agent.as_str(), self.now]
    }

    fn add_row(allowances: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        allowances.push(read_approval_row(row)?);
        Ok(())
    }
}

impl LedgerState {
    /// Requests the rows that [`find_approval_request`](Self::find_approval_request) reads.
    pub fn request_approvals(&mut self, binding: B256) {
        self.approvals.request(BindingKey(binding));
    }

    /// Returns the unexpired approval request with `binding` for exactly `request` and `terms`. A denial takes
    /// precedence over an approval, and an approval over a pending request.
    pub fn find_approval_request(
        &self,
        request: &RequestInfo,
        terms: &PaymentTerms,
        binding: B256,
        now: Timestamp,
    ) -> Option<&ApprovalRequest> {
        let candidates = self.approvals.get(&BindingKey(binding)).iter().filter_map(|(stored, request_digest)| {
            let approval = self.get_current_approval(stored);
            let is_match = approval.state != ApprovalState::Used
                && approval.expires_at > now
                && request_digest
                    .is_none_or(|digest| digest == compute_request_digest(request, terms, &approval.message));
            is_match.then_some(approval)
        });
        candidates.min_by_key(|approval| {
            (approval.state != ApprovalState::Denied, approval.state != ApprovalState::Approved, approval.expires_at)
        })
    }

    /// Requests the rows that [`find_allowance`](Self::find_allowance) reads.
    pub fn request_allowances(&mut self, agent: &AgentName, now: Timestamp) {
        self.allowances.request(AllowanceKey { agent: agent.clone(), now });
    }

    /// Returns the unexpired allowance for `agent`, `host` and `pay_to` that has the most remaining.
    pub fn find_allowance(
        &self,
        agent: &AgentName,
        host: &Host,
        pay_to: &str,
        now: Timestamp,
    ) -> Option<&ApprovalRequest> {
        let host = host.to_string();
        self.allowances
            .get(&AllowanceKey { agent: agent.clone(), now })
            .iter()
            .filter(|allowance| allowance.host == host && allowance.pay_to == pay_to)
            .map(|stored| self.get_current_approval(stored))
            .max_by_key(|allowance| allowance.get_allowance().map(BudgetUsage::remaining_amount))
    }

    /// Marks a single-use `approval` as used, or adds `amount` to the spend of an allowance.
    pub fn consume_approval(&mut self, mut approval: ApprovalRequest, amount: Usd) {
        if approval.state == ApprovalState::Approved {
            approval.state = ApprovalState::Used;
        }
        approval.allowance_spent_usd = approval.allowance_spent_usd.map(|spent| spent + amount);
        self.changes.approvals.insert(approval.id.clone(), approval);
    }

    /// Returns `stored` with the changes of this transaction.
    fn get_current_approval<'a>(&'a self, stored: &'a ApprovalRequest) -> &'a ApprovalRequest {
        self.changes.approvals.get(&stored.id).unwrap_or(stored)
    }
}

impl LedgerTransaction<'_> {
    /// Creates a pending request for the payment that `refusal` stopped, and returns its id. Returns `None` if the
    /// agent already has [`MAX_PENDING_PER_AGENT`].
    pub fn insert_approval_request(
        &self,
        request: &RequestInfo,
        terms: &PaymentTerms,
        binding: B256,
        refusal: &Refusal,
        now: Timestamp,
        expires_at: Timestamp,
    ) -> SqlResult<Option<String>> {
        let agent = request.principal.agent.as_str();
        let sql = "DELETE FROM approvals WHERE state = 'pending' AND expires_ms < $1";
        self.execute(sql, params![now - EXPIRED_RETENTION])?;
        let sql = "SELECT count(*) FROM approvals WHERE state = 'pending' AND expires_ms > $1 AND agent = $2";
        if self.query_value(sql, params![now, agent])? >= Some(MAX_PENDING_PER_AGENT) {
            return Ok(None);
        }

        let id = self.generate_approval_id()?;
        self.execute(
            "INSERT INTO approvals
             VALUES ($1, $2, 'pending', $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, NULL, NULL, $15)",
            params![
                id,
                binding,
                now,
                expires_at,
                agent,
                request.origin.host(),
                request.to_redacted_path(),
                terms.asset.network,
                terms.asset.address,
                terms.pay_to,
                terms.atomic_amount.to_string(),
                terms.to_usd(),
                refusal.code.as_str(),
                refusal.message,
                compute_request_digest(request, terms, &refusal.message),
            ],
        )?;
        Ok(Some(id))
    }

    /// Records the owner's `response` to the request with `id`. It is valid until `expires_at`.
    pub fn record_approval_response(
        &self,
        id: &str,
        response: ApprovalResponse,
        expires_at: Timestamp,
    ) -> SqlResult<()> {
        let (state, limit) = match response {
            ApprovalResponse::ApproveOnce => (ApprovalState::Approved, None),
            ApprovalResponse::GrantAllowance(limit) => (ApprovalState::Allowance, Some(limit)),
            ApprovalResponse::Deny => (ApprovalState::Denied, None),
        };
        self.execute(
            "UPDATE approvals SET state = $1, expires_ms = $2, allowance_usd = $3, allowance_spent_usd = $4 WHERE id = $5",
            params![state, expires_at, limit, limit.and(Some(Usd::ZERO)), id],
        )
    }

    /// Returns the approval request with `id`.
    pub fn get_approval_request(&self, id: &str) -> SqlResult<Option<ApprovalRequest>> {
        self.query_optional("SELECT * FROM approvals WHERE id = $1", params![id], read_approval_row)
    }

    /// Returns the requests that are neither used nor expired, oldest first.
    pub fn list_open_approvals(&self, now: Timestamp) -> SqlResult<Vec<ApprovalRequest>> {
        self.query_all(
            "SELECT * FROM approvals WHERE state IN ('pending', 'approved', 'allowance', 'denied') AND expires_ms > $1
             ORDER BY asked_ms, id",
            params![now],
            read_approval_row,
        )
    }

    /// Reverts [`LedgerState::consume_approval`] for a voided payment of `amount`.
    pub(crate) fn restore_approval(&self, id: &str, amount: Usd) -> SqlResult<()> {
        self.execute("UPDATE approvals SET state = 'approved' WHERE id = $1 AND state = 'used'", params![id])?;
        self.update_allowance_spent(id, |spent| spent.saturating_sub(amount))
    }

    /// Applies `update` to the spend of the request with `id`, if it is an allowance.
    pub(crate) fn update_allowance_spent(&self, id: &str, update: impl FnOnce(Usd) -> Usd) -> SqlResult<()> {
        let Some(spent) = self.get_approval_request(id)?.and_then(|approval| approval.allowance_spent_usd) else {
            return Ok(());
        };
        self.execute("UPDATE approvals SET allowance_spent_usd = $1 WHERE id = $2", params![update(spent), id])
    }

    pub(crate) fn write_approvals(&self, changes: &PendingChanges) -> SqlResult<()> {
        let approvals = changes.approvals.values();
        let rows = approvals.map(|approval| owned_params![approval.id, approval.state, approval.allowance_spent_usd]);
        self.execute_batch(UPDATE_APPROVAL_USAGE, rows)
    }

    fn generate_approval_id(&self) -> SqlResult<String> {
        loop {
            let id = random::generate_hex::<3>();
            if self.get_approval_request(&id)?.is_none() {
                return Ok(id);
            }
        }
    }
}

fn read_approval_row(row: &SqlRow) -> SqlResult<ApprovalRequest> {
    Ok(ApprovalRequest {
        id: row.get("id")?,
        state: row.get("state")?,
        requested_at: row.get("asked_ms")?,
        expires_at: row.get("expires_ms")?,
        agent: row.get("agent")?,
        host: row.get("host")?,
        path: row.get("path")?,
        amount_usd: row.get("amount_usd")?,
        amount_atomic: row.get("amount_atomic")?,
        network: row.get("network")?,
        asset: row.get("asset")?,
        pay_to: row.get("pay_to")?,
        code: row.get("code")?,
        message: row.get("message")?,
        allowance_usd: row.get("allowance_usd")?,
        allowance_spent_usd: row.get("allowance_spent_usd")?,
    })
}
