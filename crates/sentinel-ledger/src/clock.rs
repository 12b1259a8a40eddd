//! The source of the current time for the ledger and the proxy's payment checks.

use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};
use sentinel_util::sync::lock;

/// The system clock, or a manual one that a test advances. Clones share the same time.
#[derive(Clone, Debug)]
pub struct Clock {
    manual_time: Option<Arc<Mutex<Timestamp>>>,
}

impl Clock {
    /// Returns the system clock.
    pub fn system() -> Self {
        Self { manual_time: None }
    }

    /// Returns a clock that stays at `start_time` until it is advanced.
    pub fn manual(start_time: Timestamp) -> Self {
        Self { manual_time: Some(Arc::new(Mutex::new(start_time))) }
    }

    /// Returns the current time.
    pub fn now(&self) -> Timestamp {
        match &self.manual_time {
            Some(time) => *lock(time),
            None => Timestamp::now(),
        }
    }

    /// Advances a manual clock by `duration`.
    ///
    /// # Panics
    ///
    /// Panics if this is the system clock.
    pub fn advance(&self, duration: SignedDuration) {
        *lock(self.manual_time.as_ref().expect("only a manual clock can be advanced")) += duration;
    }
}
