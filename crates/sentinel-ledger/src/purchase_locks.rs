//! Locks on the purchases that have been paid for and not delivered, so that a retry does not pay for one again.
//!
//! The locks are stored in the table `holds`, whose `carrier` column is the id of the proxy instance that is sending
//! the payment. A purchase is *uncertain* if its request body could not be fully identified, so it may match any other
//! purchase with the same request hash.

use alloy_primitives::{B256, b256};
use jiff::{SignedDuration, Timestamp};
use sentinel_core::payment::purchase::PurchaseId;

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    payments::PaymentOutcome,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::{LookupKey, PendingChanges},
};

/// A payment locks its purchase until its authorization expires, and for at least this long.
const MIN_LOCK_DURATION: SignedDuration = SignedDuration::from_mins(10);
/// The content hash of an uncertain purchase starts with eight zero bytes, so all of them are one range of the index.
const MAX_UNCERTAIN_CONTENT_HASH: B256 = b256!("0000000000000000ffffffffffffffffffffffffffffffffffffffffffffffff");

const UPSERT_LOCK: BatchStatement = BatchStatement::new(
    "INSERT INTO holds VALUES ($1, $2, $3, $4, $5, $6)
     ON CONFLICT (payment) DO UPDATE SET request = excluded.request, contents = excluded.contents,
         target = excluded.target, carrier = excluded.carrier, until_ms = excluded.until_ms",
)
.with_array_form(
    "INSERT INTO holds SELECT * FROM unnest($1, $2, $3, $4, $5, $6)
     ON CONFLICT (payment) DO UPDATE SET request = excluded.request, contents = excluded.contents,
         target = excluded.target, carrier = excluded.carrier, until_ms = excluded.until_ms",
);
const MARK_LOCK_UNDELIVERED: BatchStatement = BatchStatement::new("UPDATE holds SET carrier = NULL WHERE payment = $1")
    .with_array_form("UPDATE holds SET carrier = NULL WHERE payment = ANY ($1)");
const DELETE_LOCK: BatchStatement = BatchStatement::new("DELETE FROM holds WHERE payment = $1")
    .with_array_form("DELETE FROM holds WHERE payment = ANY ($1)");

/// The hashes that identify a purchase.
#[derive(Clone, Copy, Debug, Default)]
pub struct PurchaseKey {
    /// The hash of the agent, the method and the URL, which is all that is known when a challenge is filtered.
    pub request_hash: B256,
    /// The hash of the payer and the body.
    pub content_hash: B256,
    /// The hash of the origin and the path. On a route, one purchase can be made at several endpoints.
    pub target_hash: B256,
}

/// A payment's lock on its purchase. It is deleted when the purchase is delivered.
#[derive(Clone)]
pub struct PurchaseLock {
    /// The payment that holds the lock.
    pub payment_id: i64,
    /// The purchase that is locked.
    pub purchase: PurchaseKey,
    /// The process in which the payment's request is in flight, or `None` once that has ended undelivered.
    pub instance_id: Option<String>,
    /// When the lock expires, in Unix milliseconds. A seller may choose a deadline that no `Timestamp` can hold.
    pub expiry_ms: i64,
}

/// An uncommitted change to a lock. `Undelivered` keeps the lock and clears its `instance_id`.
pub(crate) enum LockChange {
    Acquired(PurchaseLock),
    Undelivered,
    Released,
}

/// The locks with one request hash whose content hashes are in an inclusive range.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct LockRangeKey {
    request_hash: B256,
    min_content_hash: B256,
    max_content_hash: B256,
}

impl LockRangeKey {
    /// Returns disjoint ranges that contain every lock that may be for the purchase with `content_hash`.
    fn list_ranges(request_hash: B256, content_hash: Option<B256>) -> Vec<Self> {
        let build_range =
            |min_content_hash, max_content_hash| Self { request_hash, min_content_hash, max_content_hash };
        match content_hash {
            Some(hash) if !PurchaseId::is_stored_uncertain(hash) => {
                vec![build_range(hash, hash), build_range(B256::ZERO, MAX_UNCERTAIN_CONTENT_HASH)]
            }
            _ => vec![build_range(B256::ZERO, B256::repeat_byte(u8::MAX))],
        }
    }

    fn contains(&self, purchase: &PurchaseKey) -> bool {
        purchase.request_hash == self.request_hash
            && (self.min_content_hash..=self.max_content_hash).contains(&purchase.content_hash)
    }
}

impl LookupKey for LockRangeKey {
    type Value = Vec<PurchaseLock>;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT * FROM holds WHERE request = $1 AND contents BETWEEN $2 AND $3
           AND (carrier IS NOT NULL OR (SELECT state FROM payments WHERE id = payment) <> 'released')",
    )
    .with_array_form(
        "SELECT matched.*, ordinality
         FROM unnest($1, $2, $3) WITH ORDINALITY AS keys (request, min_contents, max_contents), LATERAL (
             SELECT * FROM holds WHERE request = keys.request AND contents BETWEEN min_contents AND max_contents
               AND (carrier IS NOT NULL OR (SELECT state FROM payments WHERE id = payment) <> 'released') OFFSET 0
         ) AS matched",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.request_hash, self.min_content_hash, self.max_content_hash]
    }

    fn add_row(locks: &mut Vec<PurchaseLock>, row: &SqlRow) -> SqlResult<()> {
        locks.push(PurchaseLock {
            payment_id: row.get(0)?,
            purchase: PurchaseKey { request_hash: row.get(1)?, content_hash: row.get(2)?, target_hash: row.get(3)? },
            instance_id: row.get(4)?,
            expiry_ms: row.get(5)?,
        });
        Ok(())
    }
}

impl LedgerState {
    /// Requests the rows that [`list_purchase_locks`](Self::list_purchase_locks) reads.
    pub fn request_purchase_locks(&mut self, request_hash: B256, content_hash: Option<B256>) {
        for range in LockRangeKey::list_ranges(request_hash, content_hash) {
            self.purchase_locks.request(range);
        }
    }

    /// Returns the unexpired locks with `request_hash` that may be for the purchase with `content_hash`, or all of them
    /// if that is `None`.
    pub fn list_purchase_locks(
        &self,
        request_hash: B256,
        content_hash: Option<B256>,
        now: Timestamp,
    ) -> Vec<PurchaseLock> {
        let changes = &self.changes.purchase_locks;
        let mut locks = Vec::new();
        for range in LockRangeKey::list_ranges(request_hash, content_hash) {
            for lock in self.purchase_locks.get(&range) {
                match changes.get(&lock.payment_id) {
                    None => locks.push(lock.clone()),
                    Some(LockChange::Undelivered) => locks.push(PurchaseLock { instance_id: None, ..*lock }),
                    Some(LockChange::Acquired(_) | LockChange::Released) => {}
                }
            }
            for change in changes.values() {
                if let LockChange::Acquired(lock) = change
                    && range.contains(&lock.purchase)
                {
                    locks.push(lock.clone());
                }
            }
        }
        locks.retain(|lock| lock.expiry_ms > now.as_millisecond());
        locks
    }

    /// Locks `purchase` for `payment_id`, which is in flight in `instance_id`, replacing any lock of that payment.
    /// `valid_before` is the deadline of its authorization in Unix seconds.
    pub fn acquire_purchase_lock(
        &mut self,
        payment_id: i64,
        purchase: PurchaseKey,
        instance_id: &str,
        valid_before: Option<u64>,
        now: Timestamp,
    ) {
        let deadline_ms = i64::try_from(valid_before.unwrap_or(0)).unwrap_or(i64::MAX).saturating_mul(1000);
        let expiry_ms = deadline_ms.max((now + MIN_LOCK_DURATION).as_millisecond());
        let lock = PurchaseLock { payment_id, purchase, instance_id: Some(instance_id.to_owned()), expiry_ms };
        self.changes.purchase_locks.insert(payment_id, LockChange::Acquired(lock));
    }

    /// Deletes the lock of `payment_id`.
    pub fn release_purchase_lock(&mut self, payment_id: i64) {
        self.changes.purchase_locks.insert(payment_id, LockChange::Released);
    }

    pub(crate) fn mark_lock_undelivered(&mut self, payment_id: i64) {
        if let LockChange::Acquired(lock) =
            self.changes.purchase_locks.entry(payment_id).or_insert(LockChange::Undelivered)
        {
            lock.instance_id = None;
        }
    }
}

impl LedgerTransaction<'_> {
    /// Returns the unexpired locks with `request_hash`.
    pub fn list_purchase_locks(&self, request_hash: B256, now: Timestamp) -> SqlResult<Vec<PurchaseLock>> {
        let state = self.read_state(|state| state.request_purchase_locks(request_hash, None))?;
        Ok(state.list_purchase_locks(request_hash, None, now))
    }

    /// Applies [`LedgerState::acquire_purchase_lock`] immediately.
    pub fn acquire_purchase_lock(
        &self,
        payment_id: i64,
        purchase: PurchaseKey,
        instance_id: &str,
        valid_before: Option<u64>,
        now: Timestamp,
    ) -> SqlResult<()> {
        self.apply_write_only_change(|state| {
            state.acquire_purchase_lock(payment_id, purchase, instance_id, valid_before, now)
        })
    }

    /// Marks as undelivered the payments of each instance for which `is_alive` is false, and deletes expired locks.
    pub fn expire_purchase_locks(&self, is_alive: impl Fn(&str) -> bool, now: Timestamp) -> SqlResult<()> {
        let sql = "SELECT DISTINCT carrier FROM holds WHERE carrier IS NOT NULL";
        let instance_ids: Vec<String> = self.query_all(sql, &[], |row| row.get(0))?;
        for instance_id in instance_ids.iter().filter(|instance_id| !is_alive(instance_id)) {
            let sql = "SELECT payment FROM holds WHERE carrier = $1";
            for payment_id in self.query_all(sql, params![instance_id], |row| row.get(0))? {
                self.settle_payment(payment_id, &PaymentOutcome::default())?;
            }
        }
        self.execute("DELETE FROM holds WHERE until_ms <= $1 AND carrier IS NULL", params![now])
    }

    pub(crate) fn release_purchase_lock(&self, payment_id: i64) -> SqlResult<()> {
        self.execute(DELETE_LOCK.sql, params![payment_id])
    }

    pub(crate) fn write_purchase_locks(&self, changes: &PendingChanges) -> SqlResult<()> {
        let mut acquired_rows = Vec::new();
        let mut undelivered_rows = Vec::new();
        let mut released_rows = Vec::new();
        for (payment_id, change) in &changes.purchase_locks {
            match change {
                LockChange::Acquired(PurchaseLock { purchase, instance_id, expiry_ms, .. }) => {
                    let PurchaseKey { request_hash, content_hash, target_hash } = purchase;
                    let row =
                        owned_params![payment_id, request_hash, content_hash, target_hash, instance_id, expiry_ms];
                    acquired_rows.push(row);
                }
                LockChange::Undelivered => undelivered_rows.push(owned_params![payment_id]),
                LockChange::Released => released_rows.push(owned_params![payment_id]),
            }
        }
        self.execute_batch(DELETE_LOCK, released_rows)?;
        self.execute_batch(MARK_LOCK_UNDELIVERED, undelivered_rows)?;
        self.execute_batch(UPSERT_LOCK, acquired_rows)
    }
}

#[cfg(test)]
mod tests {
    use alloy_primitives::{U256, keccak256};

    use super::*;
    use crate::{Durability, LedgerLocation, LedgerStore};

    #[test]
    fn uncertain_range_matches_stored_purchase_ids() {
        let next_hash = B256::from(U256::from_be_bytes(MAX_UNCERTAIN_CONTENT_HASH.0) + U256::ONE);
        assert!(PurchaseId::is_stored_uncertain(MAX_UNCERTAIN_CONTENT_HASH));
        assert!(!PurchaseId::is_stored_uncertain(next_hash));
    }

    #[test]
    fn loads_only_locks_that_may_be_for_the_purchase() {
        let directory = tempfile::tempdir().unwrap();
        let server_url = sentinel_test_util::database::create_test_database().map(|url| url.parse().unwrap());
        let mut store =
            LedgerStore::open(&LedgerLocation { file: directory.path().join("ledger.db"), server_url }).unwrap();
        let now = Timestamp::UNIX_EPOCH;
        let hash_content = |payment_id: i64| keccak256(payment_id.to_be_bytes());
        let lock_purchases = |_: &LedgerTransaction, state: &mut LedgerState| {
            for payment_id in 0..3000 {
                let content_hash = if payment_id == 0 { MAX_UNCERTAIN_CONTENT_HASH } else { hash_content(payment_id) };
                let purchase = PurchaseKey { content_hash, ..PurchaseKey::default() };
                state.acquire_purchase_lock(payment_id, purchase, "proxy-a", None, now);
            }
            Ok(())
        };
        store.write_state(Durability::Unsynced, LedgerState::default(), lock_purchases).unwrap();

        let mut load_payment_ids = |content_hash| -> Vec<i64> {
            let request_locks = |state: &mut LedgerState| state.request_purchase_locks(B256::ZERO, content_hash);
            let mut state = store.read(|transaction| transaction.read_state(request_locks)).unwrap();
            state.purchase_locks.values_mut().flatten().map(|lock| lock.payment_id).collect()
        };
        assert_eq!(load_payment_ids(Some(hash_content(7))), [7, 0]);
        assert_eq!(load_payment_ids(Some(B256::ZERO)).len(), 3000);
        assert_eq!(load_payment_ids(None).len(), 3000);
    }
}
