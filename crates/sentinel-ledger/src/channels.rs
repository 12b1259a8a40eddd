//! Payment channels. A channel counts as the greater of its total deposits and its highest voucher, so that nothing is
//! counted twice.

use std::mem;

use alloy_primitives::U256;
use sentinel_core::{
    host::Host,
    payment::{ChannelUpdate, Payment, PaymentTerms, tempo::TempoOperation},
    policy::AgentName,
};

use crate::{
    LedgerState, LedgerTransaction, RequestInfo, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::{LookupKey, PendingChanges},
};

/// A row of `channel_moves` holds a channel's totals after one payment.
const INSERT_CHANNEL_UPDATE: BatchStatement =
    BatchStatement::new("INSERT INTO channel_moves VALUES ($1, $2, $3, $4, $5)");

/// A channel's totals, in the token's atomic units.
#[derive(Clone, Copy, Default)]
pub(crate) struct ChannelTotals {
    total_deposits: U256,
    highest_voucher: U256,
}

impl ChannelTotals {
    /// Reads a row whose first columns are `deposits` and `voucher`.
    fn from_row(row: &SqlRow) -> SqlResult<Self> {
        let read_number = |column: usize| row.get::<_, [u8; 32]>(column).map(U256::from_be_bytes);
        Ok(Self { total_deposits: read_number(0)?, highest_voucher: read_number(1)? })
    }

    fn compute_exposure(self) -> U256 {
        self.total_deposits.max(self.highest_voucher)
    }

    /// Returns the deposit that no voucher has claimed, after a payment with `method`.
    fn compute_session_balance(self, method: &str) -> U256 {
        let is_closed = method == TempoOperation::Close.as_str();
        if is_closed { U256::ZERO } else { self.total_deposits.saturating_sub(self.highest_voucher) }
    }
}

/// The change that a payment would make to its channel's totals.
pub struct ChannelTotalsUpdate {
    before: ChannelTotals,
    after: ChannelTotals,
}

impl ChannelTotalsUpdate {
    /// Returns the increase in the amount that the channel counts as, in atomic units.
    pub fn exposure_increase(&self) -> U256 {
        self.after.compute_exposure() - self.before.compute_exposure()
    }

    /// Returns whether the channel has a counted deposit, and the payment neither adds to it nor claims more than it.
    pub fn is_within_deposit(&self) -> bool {
        let deposits = self.before.total_deposits;
        !deposits.is_zero() && self.after.total_deposits == deposits && self.after.highest_voucher <= deposits
    }

    /// Returns the increase in the highest voucher, in atomic units.
    pub fn voucher_increase(&self) -> U256 {
        self.after.highest_voucher - self.before.highest_voucher
    }
}

/// A network and a channel id.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ChannelKey(String);

impl ChannelKey {
    fn new(payment: &Payment, channel: &ChannelUpdate) -> Self {
        Self(format!("{}/{}", payment.terms.asset.network, channel.id))
    }
}

impl LookupKey for ChannelKey {
    type Value = ChannelTotals;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT deposits, voucher FROM channel_moves WHERE channel = $1 ORDER BY payment DESC LIMIT 1",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(totals: &mut ChannelTotals, row: &SqlRow) -> SqlResult<()> {
        *totals = ChannelTotals::from_row(row)?;
        Ok(())
    }
}

/// Identifies a deposit's authorization, which settles once whichever vouchers it is sent with.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct DepositKey(String);

impl DepositKey {
    /// Returns `None` if `channel` has no deposit.
    fn new(payment: &Payment, channel: &ChannelUpdate) -> Option<Self> {
        if channel.deposit_amount.is_zero() {
            return None;
        }
        let ChannelKey(channel_key) = ChannelKey::new(payment, channel);
        Some(Self(format!("{channel_key}/{}/{}/{}", payment.method, payment.nonce, channel.deposit_amount)))
    }
}

impl LookupKey for DepositKey {
    /// Whether the deposit has been counted.
    type Value = bool;

    const SELECT: BatchStatement<'static> =
        BatchStatement::new("SELECT 1 FROM channel_moves WHERE deposit = $1 LIMIT 1");

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(is_counted: &mut bool, _row: &SqlRow) -> SqlResult<()> {
        *is_counted = true;
        Ok(())
    }
}

/// The latest session of an agent with one host, payee and token.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct SessionKey {
    agent: AgentName,
    host: Host,
    pay_to: String,
    asset: String,
    network: String,
}

impl SessionKey {
    fn new(request: &RequestInfo, terms: &PaymentTerms) -> Self {
        Self {
            agent: request.principal.agent.clone(),
            host: request.origin.host().clone(),
            pay_to: terms.pay_to.clone(),
            asset: terms.asset.address.clone(),
            network: terms.asset.network.clone(),
        }
    }
}

impl LookupKey for SessionKey {
    /// The session's balance.
    type Value = U256;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT deposits, voucher, method FROM (
             SELECT id, method FROM payments
             WHERE scheme = 'session' AND agent = $1 AND host = $2 AND pay_to = $3 AND asset = $4 AND network = $5
               AND state <> 'released' ORDER BY id DESC LIMIT 1
         ) AS latest JOIN channel_moves ON payment = id",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.agent.as_str(), self.host, self.pay_to, self.asset, self.network]
    }

    fn add_row(balance: &mut U256, row: &SqlRow) -> SqlResult<()> {
        *balance = ChannelTotals::from_row(row)?.compute_session_balance(row.get_str(2)?);
        Ok(())
    }
}

impl LedgerState {
    /// Requests the rows of the channel that `payment` is on, if any.
    pub fn request_channel(&mut self, payment: &Payment) {
        let Some(channel) = &payment.channel_update else { return };
        self.channels.request(ChannelKey::new(payment, channel));
        if let Some(key) = DepositKey::new(payment, channel) {
            self.deposits.request(key);
        }
    }

    /// Returns the change that `payment` would make to its channel, or `None` if it is not on a channel.
    pub fn compute_channel_update(&self, payment: &Payment) -> Option<ChannelTotalsUpdate> {
        let channel = payment.channel_update.as_ref()?;
        let before = *self.channels.get(&ChannelKey::new(payment, channel));
        // A signature that is not verified may be for a different authorization than the one that it states.
        let is_counted = payment.is_signature_verified
            && DepositKey::new(payment, channel).is_some_and(|key| *self.deposits.get(&key));
        let new_deposit = if is_counted { U256::ZERO } else { channel.deposit_amount };
        let after = ChannelTotals {
            total_deposits: before.total_deposits.saturating_add(new_deposit),
            highest_voucher: before.highest_voucher.max(channel.voucher_amount),
        };
        Some(ChannelTotalsUpdate { before, after })
    }

    /// Records `update`, which was computed for `payment` in `request`, under `payment_id`.
    pub fn apply_channel_update(
        &mut self,
        payment_id: i64,
        request: &RequestInfo,
        payment: &Payment,
        update: &ChannelTotalsUpdate,
    ) {
        let Some(channel) = &payment.channel_update else { return };
        let channel_key = ChannelKey::new(payment, channel);
        let deposit_key = DepositKey::new(payment, channel);
        self.changes.new_channel_updates.push(owned_params![
            payment_id,
            channel_key.0,
            deposit_key.as_ref().map(|key| &key.0),
            update.after.total_deposits.to_be_bytes::<32>(),
            update.after.highest_voucher.to_be_bytes::<32>(),
        ]);

        *self.channels.get_mut(&channel_key) = update.after;
        if let Some(key) = deposit_key {
            *self.deposits.get_mut(&key) = true;
        }
        if payment.scheme == "session" {
            let balance = update.after.compute_session_balance(payment.method);
            *self.sessions.get_or_insert(SessionKey::new(request, &payment.terms), U256::ZERO) = balance;
        }
    }

    /// Requests the rows that [`get_session_balance`](Self::get_session_balance) reads.
    pub fn request_session_balance(&mut self, request: &RequestInfo, terms: &PaymentTerms) {
        self.sessions.request(SessionKey::new(request, terms));
    }

    /// Returns the counted deposit that no voucher has claimed, in the latest session of the agent and host of
    /// `request` with the token and payee of `terms`. Returns zero if there is no such session, or if it was closed.
    pub fn get_session_balance(&self, request: &RequestInfo, terms: &PaymentTerms) -> U256 {
        *self.sessions.get(&SessionKey::new(request, terms))
    }
}

impl LedgerTransaction<'_> {
    /// Reverts the channel update of `payment_id`, if it has one. Returns false, and changes nothing, if a later
    /// payment on the channel was priced relative to it.
    pub(crate) fn revert_channel_update(&self, payment_id: i64) -> SqlResult<bool> {
        let sql = "SELECT 1 FROM channel_moves AS earlier JOIN channel_moves AS later
                   ON later.channel = earlier.channel AND later.payment > earlier.payment
                   WHERE earlier.payment = $1 LIMIT 1";
        if self.has_row(sql, params![payment_id])? {
            return Ok(false);
        }
        self.execute("DELETE FROM channel_moves WHERE payment = $1", params![payment_id])?;
        Ok(true)
    }

    pub(crate) fn write_channel_updates(&self, changes: &mut PendingChanges) -> SqlResult<()> {
        self.execute_batch(INSERT_CHANNEL_UPDATE, mem::take(&mut changes.new_channel_updates))
    }
}
