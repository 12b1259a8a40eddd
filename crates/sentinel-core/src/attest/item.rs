//! Bundle items. Each is a flat object of strings, which any JSON library can reserialize byte for byte.

use std::collections::BTreeMap;

use alloy_primitives::{B256, hex};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::canonical::UniqueKeyMap;
use crate::money::{AmountTotal, Usd};

/// The kind of record that an item represents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BundleItemKind {
    /// A payment from the ledger.
    Payment,
    /// An imported x402 receipt.
    X402Receipt,
    /// A receipt for an agent's work.
    WorkReceipt,
    /// The digest of a file.
    File,
}

impl BundleItemKind {
    /// Returns the value of an item's `type` field.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Payment => "payment",
            Self::X402Receipt => "x402-receipt",
            Self::WorkReceipt => "work-receipt",
            Self::File => "file",
        }
    }
}

/// One record of a bundle.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "UniqueKeyMap<String>")]
pub struct BundleItem(BTreeMap<String, String>);

impl BundleItem {
    /// Creates an item that has only its `kind` and `id`.
    pub fn new(kind: BundleItemKind, id: impl Into<String>) -> Self {
        Self(BTreeMap::from([("type".into(), kind.as_str().into()), ("id".into(), id.into())]))
    }

    /// Sets `field` to `value`, replacing any previous value.
    pub fn set_field(&mut self, field: &str, value: impl Into<String>) {
        self.0.insert(field.into(), value.into());
    }

    /// Returns the value of `field`, if it is set.
    pub fn get_field(&self, field: &str) -> Option<&str> {
        self.0.get(field).map(String::as_str)
    }

    pub(crate) fn kind(&self) -> Option<BundleItemKind> {
        let type_name = self.get_field("type")?;
        [BundleItemKind::Payment, BundleItemKind::X402Receipt, BundleItemKind::WorkReceipt, BundleItemKind::File]
            .into_iter()
            .find(|kind| kind.as_str() == type_name)
    }

    /// Returns whether `other` has the same type and ID.
    pub fn has_same_identity(&self, other: &Self) -> bool {
        ["id", "type"].iter().all(|field| self.get_field(field) == other.get_field(field))
    }

    pub(super) fn set_salt(&mut self, salt: [u8; 16]) {
        self.set_field("salt", hex::encode(salt));
    }

    /// Serializes the item with sorted keys and no whitespace.
    pub(super) fn to_canonical_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a map of strings is JSON")
    }
}

/// Returns the Merkle tree entry for an item's `canonical_json`.
pub(super) fn hash_item(canonical_json: &[u8]) -> B256 {
    B256::new(Sha256::digest(canonical_json).into())
}

/// A bundle item lacks a required field.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an item needs a known type, an id and a salt")]
pub struct IncompleteItem;

impl TryFrom<UniqueKeyMap<String>> for BundleItem {
    type Error = IncompleteItem;

    fn try_from(UniqueKeyMap(fields): UniqueKeyMap<String>) -> Result<Self, Self::Error> {
        let item = Self(fields);
        let has_required_fields =
            item.kind().is_some() && item.get_field("id").is_some() && item.get_field("salt").is_some();
        has_required_fields.then_some(item).ok_or(IncompleteItem)
    }
}

/// The totals of a bundle's items. A released payment adds to the count but not to the amount.
#[derive(Default, Serialize)]
pub struct BundleTotals {
    /// The count and amount of payments.
    pub payments: AmountTotal,
    /// The count and amount of x402 receipts.
    pub x402_receipts: AmountTotal,
    /// The number of work receipts.
    pub work_receipts: u64,
    /// The number of files.
    pub files: u64,
}

impl BundleTotals {
    /// Adds `item` to the totals.
    pub fn add_item(&mut self, item: &BundleItem) {
        let is_released = item.get_field("state") == Some("released");
        let amount = if is_released { None } else { item.get_field("amount_usd") };
        let usd = amount.and_then(|amount| amount.parse().ok()).unwrap_or(Usd::ZERO);
        match item.kind() {
            Some(BundleItemKind::Payment) => self.payments.add_amount(usd),
            Some(BundleItemKind::X402Receipt) => self.x402_receipts.add_amount(usd),
            Some(BundleItemKind::WorkReceipt) => self.work_receipts += 1,
            Some(BundleItemKind::File) | None => self.files += 1,
        }
    }
}
