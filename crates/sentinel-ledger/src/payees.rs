//! The addresses at which each host has been paid, so that a change of payee is detected. A stored address is called
//! a pin, as in certificate pinning. The `chains` column of the table `payees` holds a CAIP-2 namespace.

use sentinel_core::host::Host;

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::{LookupKey, PendingChanges},
};

const INSERT_PIN: BatchStatement =
    BatchStatement::new("INSERT INTO payees VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING");

/// How a payee relates to those that its host has been paid at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PayeeStatus {
    /// The host has not been paid in this chain namespace.
    #[default]
    Unpinned,
    /// The host has been paid at this address.
    Known,
    /// The host has been paid only at other addresses.
    Changed,
}

/// A host, and an address at which it asks to be paid.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PayeeKey {
    host: Host,
    /// A CAIP-2 namespace. An address is the same on every EVM network, so changing the network must not introduce a
    /// new payee without approval.
    namespace: String,
    pay_to: String,
}

impl PayeeKey {
    /// Returns the key of `host` and the address `pay_to` on the CAIP-2 `network`.
    pub fn new(host: &Host, network: &str, pay_to: &str) -> Self {
        let namespace = network.split(':').next().unwrap_or_default();
        Self { host: host.clone(), namespace: namespace.to_owned(), pay_to: pay_to.to_owned() }
    }
}

impl LookupKey for PayeeKey {
    type Value = PayeeStatus;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT EXISTS (SELECT 1 FROM payees WHERE host = $1 AND chains = $2 AND pay_to = $3),
                EXISTS (SELECT 1 FROM payees WHERE host = $1 AND chains = $2)",
    )
    .with_array_form(
        "SELECT EXISTS (SELECT 1 FROM payees
                        WHERE host = keys.host AND chains = keys.chains AND pay_to = keys.pay_to OFFSET 0),
                EXISTS (SELECT 1 FROM payees WHERE host = keys.host AND chains = keys.chains OFFSET 0),
                ordinality
         FROM unnest($1, $2, $3) WITH ORDINALITY AS keys (host, chains, pay_to)",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.host, self.namespace, self.pay_to]
    }

    fn add_row(status: &mut PayeeStatus, row: &SqlRow) -> SqlResult<()> {
        let is_pinned: bool = row.get(0)?;
        let has_any_pin: bool = row.get(1)?;
        if is_pinned {
            *status = PayeeStatus::Known;
        } else if has_any_pin {
            *status = PayeeStatus::Changed;
        }
        Ok(())
    }
}

impl LedgerState {
    /// Requests the status of `payee`.
    pub fn request_payee_status(&mut self, payee: PayeeKey) {
        self.payees.request(payee);
    }

    /// Returns the status of `payee`.
    pub fn get_payee_status(&self, payee: &PayeeKey) -> PayeeStatus {
        let mut status = *self.payees.get(payee);
        for (pin, _) in &self.changes.new_payee_pins {
            if pin == payee {
                return PayeeStatus::Known;
            }
            if status == PayeeStatus::Unpinned && pin.host == payee.host && pin.namespace == payee.namespace {
                status = PayeeStatus::Changed;
            }
        }
        status
    }

    /// Records that `payment_id` is the first payment to `payee`.
    pub fn pin_payee(&mut self, payee: PayeeKey, payment_id: i64) {
        self.changes.new_payee_pins.push((payee, payment_id));
    }
}

impl LedgerTransaction<'_> {
    /// Removes the pin of the voided `payment_id`, unless a later payment to the same payee was admitted under that pin
    /// and is not voided. The pin then passes to the first such payment.
    pub(crate) fn unpin_payee(&self, host: &str, payment_id: i64) -> SqlResult<()> {
        self.execute(
            "UPDATE payees SET payment = coalesce((
                 SELECT later.id FROM payments AS later
                 WHERE later.id > $2 AND later.host = $1 AND later.pay_to = payees.pay_to
                   AND later.network || ':' LIKE payees.chains || ':%' AND later.scheme <> 'unpriced'
                   AND (later.state <> 'released' OR later.presentations > 0)
                 ORDER BY later.id LIMIT 1), $2)
             WHERE host = $1 AND payment = $2",
            params![host, payment_id],
        )?;
        self.execute("DELETE FROM payees WHERE host = $1 AND payment = $2", params![host, payment_id])
    }

    pub(crate) fn write_payee_pins(&self, changes: &PendingChanges) -> SqlResult<()> {
        let pins = changes.new_payee_pins.iter();
        let rows = pins.map(|(pin, payment_id)| owned_params![pin.host, pin.namespace, pin.pay_to, payment_id]);
        self.execute_batch(INSERT_PIN, rows)
    }
}
