//! Detects that a file has changed from its metadata, without reading it.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// An upper bound on the timestamp resolution of a file system that stores only whole seconds.
const COARSE_TICK_NANOS: u128 = 2_000_000_000;
/// An upper bound on the timestamp resolution of other file systems.
const FINE_TICK_NANOS: u128 = 20_000_000;

/// A hash of the metadata that changes whenever a file does. It includes the inode change time, which a program cannot
/// set.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatFingerprint {
    #[serde(rename = "mark")]
    pub(crate) hash: u64,
    /// False if the file was so recent that another change could fall in the same tick of the file system's clock.
    #[serde(rename = "is_settled")]
    is_stable: bool,
}

impl StatFingerprint {
    #[allow(clippy::unnecessary_cast, reason = "the types of these fields differ between systems")]
    pub(crate) fn from_stat(stat: &Stat, now: SystemTime) -> Self {
        let to_nanos = |seconds, nanos| (seconds as u64).wrapping_mul(NANOS_PER_SECOND).wrapping_add(nanos);
        let change_time = to_nanos(stat.st_ctime as i64, stat.st_ctime_nsec as u64);
        let words = [
            change_time,
            to_nanos(stat.st_mtime as i64, stat.st_mtime_nsec as u64),
            stat.st_size as u64,
            stat.st_ino as u64,
        ];
        let tick = if stat.st_ctime_nsec == 0 { COARSE_TICK_NANOS } else { FINE_TICK_NANOS };
        Self {
            hash: words.into_iter().chain([stat.st_mode.into()]).fold(0, mix_checksum),
            is_stable: now.duration_since(UNIX_EPOCH).is_ok_and(|now| now.as_nanos() > u128::from(change_time) + tick),
        }
    }

    pub(super) fn combine(self, other: Self) -> Self {
        Self { hash: mix_checksum(self.hash, other.hash), is_stable: self.is_stable && other.is_stable }
    }

    /// Returns whether this stored fingerprint proves that the file with the `current` one is unchanged.
    pub(crate) fn is_up_to_date(self, current: Self) -> bool {
        self.is_stable && self.hash == current.hash
    }
}

/// Mixes `word` into `checksum`. This detects accidental changes only, and is not cryptographic.
pub(crate) fn mix_checksum(checksum: u64, word: u64) -> u64 {
    (checksum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
