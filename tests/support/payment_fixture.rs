//! Writes payments directly into a home's ledger, with any timestamp, as admission would have recorded them.

use alloy_primitives::U256;
use jiff::Timestamp;
use sentinel_core::{
    asset::AssetRegistry,
    decide::AllowReason,
    host::HttpOrigin,
    payment::{Payment, receipt::SettlementReceipt, x402::decode_header},
};
use sentinel_ledger::{
    Durability, LedgerStore, LedgerTransaction, Principal, RequestInfo, SqlResult, payments::PaymentOutcome,
};

use super::{binary::TestHome, x402::*};

/// A payment to insert into a ledger.
pub(crate) struct PaymentFixture {
    pub request: RequestInfo,
    pub payment: Payment,
    pub allow_reason: AllowReason,
    pub timestamp: Timestamp,
    /// The transaction in the seller's receipt. If `None`, the outcome is unknown and nothing was delivered.
    pub receipt_transaction: Option<String>,
}

impl PaymentFixture {
    /// Creates an EIP-3009 payment of `cents` to the trusted `host`, made at `timestamp` and valid for one minute.
    pub(crate) fn new(host: &str, cents: u64, timestamp: Timestamp) -> Self {
        let header = encode_json_header(&sign_payment_cents(cents));
        let mut payment = decode_header(header.as_bytes(), &AssetRegistry::default(), &[]).unwrap();
        payment.valid_before = Some(timestamp.as_second() as u64 + 60);
        let origin = HttpOrigin { endpoint: format!("{host}:443").parse().unwrap(), is_tls: true };
        let request = RequestInfo {
            principal: Principal::default(),
            origin,
            http_method: http::Method::GET,
            path: "/a".into(),
            route_hash: None,
        };
        Self { request, payment, allow_reason: AllowReason::Trusted, timestamp, receipt_transaction: None }
    }

    /// Turns the payment into a Permit2 payment with `scheme` and `nonce`.
    pub(crate) fn with_permit2(mut self, scheme: &'static str, nonce: u64) -> Self {
        self.payment.scheme = scheme;
        self.payment.method = "permit2";
        self.payment.nonce = nonce.to_string();
        self
    }

    /// Marks the payment as delivered and settled by `transaction`.
    pub(crate) fn with_receipt(self, transaction: impl ToString) -> Self {
        Self { receipt_transaction: Some(transaction.to_string()), ..self }
    }

    pub(crate) fn nonce(&self) -> U256 {
        self.payment.nonce.parse().unwrap()
    }

    /// Reserves and settles the payment in `ledger`, and returns its id.
    pub(crate) fn write_to_ledger(&self, ledger: &LedgerTransaction) -> SqlResult<i64> {
        let id = ledger.reserve_payment(
            &self.request,
            &self.payment,
            &self.payment.terms,
            &Ok(self.allow_reason),
            None,
            self.timestamp,
        )?;
        let receipt = SettlementReceipt {
            is_success: self.receipt_transaction.is_some(),
            transaction_id: self.receipt_transaction.clone(),
            amount: None,
        };
        ledger.settle_payment(
            id,
            &PaymentOutcome { is_delivered: receipt.is_success, receipt: Some(receipt), ..PaymentOutcome::default() },
        )?;
        Ok(id)
    }
}

impl TestHome {
    /// Runs `operation` in a write transaction on the home's ledger, and returns its result.
    pub(crate) fn write_ledger<T>(&self, operation: impl FnOnce(&LedgerTransaction) -> SqlResult<T>) -> T {
        LedgerStore::open(&self.ledger_location()).unwrap().write(Durability::Unsynced, operation).unwrap()
    }

    /// Writes `payments` to the ledger in one transaction.
    pub(crate) fn insert_payments(&self, payments: &[PaymentFixture]) {
        self.write_ledger(|ledger| payments.iter().try_for_each(|fixture| fixture.write_to_ledger(ledger).map(drop)));
    }

    /// Waits for pending payments, and returns `field` of each payment, oldest first. A missing value is `-`.
    pub(crate) fn get_payment_column(&self, field: &str) -> Vec<String> {
        self.wait_for_payments().iter().map(|payment| payment[field].as_str().unwrap_or("-").to_owned()).collect()
    }
}

/// Returns the time `minutes` before now.
pub(crate) fn minutes_ago(minutes: i64) -> Timestamp {
    Timestamp::now() - jiff::SignedDuration::from_mins(minutes)
}
