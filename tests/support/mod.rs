//! Shared support for end-to-end tests: the real binary in a temporary home, and mock servers on loopback.

#![allow(dead_code, reason = "each test binary uses only some of these helpers")]

pub(crate) mod admin;
#[cfg(target_os = "linux")]
pub(crate) mod resources;
pub(crate) use sentinel_test_util::database;
pub(crate) mod binary;
pub(crate) mod encodings;
pub(crate) mod llm_provider;
pub(crate) mod node;
pub(crate) mod origin;
pub(crate) mod payment_fixture;
pub(crate) mod postgres;
pub(crate) mod project;
pub(crate) mod raw;
pub(crate) mod terminal;
pub(crate) mod x402;

use std::time::{Duration, Instant};

/// The timeout of every wait. It is long enough for a loaded machine, and no passing test reaches it.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls `poll` until it returns a value. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub(crate) fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        match poll() {
            Some(value) => return value,
            None if Instant::now() > deadline => panic!("timed out waiting until {description}"),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// A small seeded generator (SplitMix64), so that a failing run can be repeated.
pub(crate) struct SeededRng(pub u64);

impl SeededRng {
    /// Returns `bytes` with one random byte replaced, inserted or removed.
    pub(crate) fn mutate_bytes(&mut self, bytes: &[u8]) -> Vec<u8> {
        const REPLACEMENT_BYTES: &[u8] = b"0123456789abcdefABCDEF\"\\{}[],:=_ \xff";
        let mut mutated = bytes.to_vec();
        let index = self.next_below(bytes.len() as u64) as usize;
        let byte = REPLACEMENT_BYTES[self.next_below(REPLACEMENT_BYTES.len() as u64) as usize];
        match self.next_below(3) {
            0 => mutated[index] = byte,
            1 => mutated.insert(index, byte),
            _ => drop(mutated.remove(index)),
        }
        mutated
    }

    /// Returns a random number in `0..bound`.
    pub(crate) fn next_below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }
}
