//! The rows of one kind that a [`LedgerState`](super::LedgerState) holds, by key.

use std::{
    any::type_name,
    collections::{HashMap, hash_map::Entry},
    hash::Hash,
};

use crate::{
    SqlResult,
    backend::{BatchQuery, BatchStatement},
    sql::{OwnedParams, SqlRow},
};

/// The key of an indexed look-up.
pub(crate) trait LookupKey: Eq + Hash {
    /// What the look-up returns. The default is its result when no row matches.
    type Value: Default;

    const SELECT: BatchStatement<'static>;

    /// Returns the parameters of [`SELECT`](Self::SELECT).
    fn to_params(&self) -> OwnedParams;

    /// Adds a matching `row` to `value`.
    fn add_row(value: &mut Self::Value, row: &SqlRow) -> SqlResult<()>;
}

/// Reading a key that was not requested and loaded is a bug, and panics. It must never read as an absent row, which
/// could mean that nothing was spent.
pub(crate) struct StateTable<K: LookupKey> {
    index_by_key: HashMap<K, usize>,
    /// The values in the order of their requests. The last `pending_keys.len()` are not loaded yet.
    slots: Vec<Slot<K::Value>>,
    pending_keys: Vec<OwnedParams>,
}

#[derive(Default)]
struct Slot<V> {
    value: V,
    is_changed: bool,
}

impl<K: LookupKey> Default for StateTable<K> {
    fn default() -> Self {
        Self { index_by_key: HashMap::new(), slots: Vec::new(), pending_keys: Vec::new() }
    }
}

impl<K: LookupKey> StateTable<K> {
    /// Includes `key` in the next load, unless it was requested before.
    pub(crate) fn request(&mut self, key: K) {
        if let Entry::Vacant(entry) = self.index_by_key.entry(key) {
            self.pending_keys.push(entry.key().to_params());
            entry.insert(self.slots.len());
            self.slots.push(Slot::default());
        }
    }

    pub(crate) fn get(&self, key: &K) -> &K::Value {
        &self.slots[self.get_loaded_index(key)].value
    }

    /// Returns the value of `key`, and marks it as changed.
    pub(crate) fn get_mut(&mut self, key: &K) -> &mut K::Value {
        let index = self.get_loaded_index(key);
        let slot = &mut self.slots[index];
        slot.is_changed = true;
        &mut slot.value
    }

    /// Returns the value of `key`, which becomes `value` if it was never requested. No load may be pending.
    pub(crate) fn get_or_insert(&mut self, key: K, value: K::Value) -> &mut K::Value {
        assert!(self.pending_keys.is_empty(), "a load of {} is pending", type_name::<K>());
        let index = *self.index_by_key.entry(key).or_insert(self.slots.len());
        if index == self.slots.len() {
            self.slots.push(Slot { value, is_changed: false });
        }
        &mut self.slots[index].value
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut K::Value> {
        self.slots.iter_mut().map(|slot| &mut slot.value)
    }

    /// Returns the entries that [`get_mut`](Self::get_mut) was called for.
    pub(crate) fn iter_changed(&self) -> impl Iterator<Item = (&K, &K::Value)> {
        self.index_by_key.iter().filter_map(|(key, index)| {
            let slot = &self.slots[*index];
            slot.is_changed.then_some((key, &slot.value))
        })
    }

    fn loaded_count(&self) -> usize {
        self.slots.len() - self.pending_keys.len()
    }

    fn get_loaded_index(&self, key: &K) -> usize {
        match self.index_by_key.get(key) {
            Some(index) if *index < self.loaded_count() => *index,
            _ => panic!("a {} was read before it was loaded", type_name::<K>()),
        }
    }
}

impl<K: LookupKey> BatchQuery for StateTable<K> {
    fn statement(&self) -> BatchStatement<'static> {
        K::SELECT
    }

    fn keys(&self) -> &[OwnedParams] {
        &self.pending_keys
    }

    fn add_row(&mut self, key_index: usize, row: &SqlRow) -> SqlResult<()> {
        let index = self.loaded_count() + key_index;
        K::add_row(&mut self.slots[index].value, row)
    }

    fn finish(&mut self) {
        self.pending_keys.clear();
    }
}
