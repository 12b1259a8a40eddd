//! A bounded cache with expiry, which stores only a hash of each key.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::OnceLock,
    time::Duration,
};

use moka::sync::Cache;

/// A cache whose keys are reduced to a randomly keyed hash, because a path or a query may contain a secret.
///
/// Its storage is allocated at the first write, so an unused cache takes no memory.
pub(crate) struct KeyedCache<V> {
    entries: OnceLock<Cache<u64, V>>,
    hasher: RandomState,
    capacity: u64,
    time_to_live: Duration,
    get_weight: Option<fn(&V) -> u32>,
}

impl<V: Clone + Send + Sync + 'static> KeyedCache<V> {
    /// Creates a cache of at most `capacity` entries, each of which expires `time_to_live` after it was written.
    pub(crate) fn new(capacity: u64, time_to_live: Duration) -> Self {
        Self { entries: OnceLock::new(), hasher: RandomState::new(), capacity, time_to_live, get_weight: None }
    }

    /// Makes each entry count as `get_weight(value)` against the capacity.
    pub(crate) fn with_weights(self, get_weight: fn(&V) -> u32) -> Self {
        Self { get_weight: Some(get_weight), ..self }
    }

    /// Returns a clone of the value for `key`.
    pub(crate) fn get(&self, key: impl Hash) -> Option<V> {
        self.entries.get()?.get(&self.hasher.hash_one(key))
    }

    /// Sets the value for `key`.
    pub(crate) fn insert(&self, key: impl Hash, value: V) {
        self.get_or_create_entries().insert(self.hasher.hash_one(key), value);
    }

    /// Atomically sets the value for `key` to the result of `update`, which receives the previous value.
    pub(crate) fn upsert(&self, key: impl Hash, update: impl FnOnce(Option<&V>) -> V) {
        let entry = self.get_or_create_entries().entry(self.hasher.hash_one(key));
        entry.and_upsert_with(|previous| update(previous.as_ref().map(|previous| previous.value())));
    }

    fn get_or_create_entries(&self) -> &Cache<u64, V> {
        self.entries.get_or_init(|| {
            let builder = Cache::builder().max_capacity(self.capacity).time_to_live(self.time_to_live);
            match self.get_weight {
                Some(get_weight) => builder.weigher(move |_, value| get_weight(value)).build(),
                None => builder.build(),
            }
        })
    }
}
