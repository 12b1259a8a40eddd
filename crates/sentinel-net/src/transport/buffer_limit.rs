//! The process-wide limit on the total memory of request and response buffers.
//!
//! The owner of each body buffer holds a [`BufferReservation`] for it. Each [`BufferKind`] has a ceiling, so
//! buffers that have a fallback are denied long before a request has to fail.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::Poll,
};

use bytes::Bytes;
use hyper::body::Frame;

use super::BoxError;

const MIB: usize = 1 << 20;
/// The limit on all reservations. With the rest of the process, it fits a container of 512 MiB.
pub(crate) const MAX_BUFFERED_BYTES: usize = 352 * MIB;
/// A buffer of at most this size may use the part of the limit that larger ones cannot.
pub const SMALL_BUFFER_BYTES: usize = 64 << 10;

/// The totals up to which each kind of buffer can be reserved.
const LARGE_WINDOW_CEILING_BYTES: usize = 64 * MIB;
const OPTIONAL_CEILING_BYTES: usize = 96 * MIB;
const LARGE_REQUIRED_CEILING_BYTES: usize = 320 * MIB;
/// The smallest peak after which trimming the heap is worthwhile.
const MIN_TRIM_PEAK_BYTES: usize = 16 * MIB;

static RESERVED_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The purpose of a buffer, which decides how much of the limit it may use.
#[derive(Clone, Copy)]
pub enum BufferKind {
    /// A large HTTP/2 receive window. The fallback is a small window.
    LargeWindow,
    /// A buffer with a fallback, such as a file or streaming.
    Optional,
    /// A buffer without which the request fails.
    Required,
}

/// The error for a reservation that would exceed its ceiling.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the proxy's buffers are at their limit of {} MiB", MAX_BUFFERED_BYTES / MIB)]
pub struct BufferLimitExceeded;

/// A share of the limit, which is released when this is dropped.
#[derive(Default)]
pub struct BufferReservation {
    bytes: usize,
}

impl BufferReservation {
    /// Reserves `bytes` for a buffer of `kind`.
    pub fn try_new(bytes: usize, kind: BufferKind) -> Result<Self, BufferLimitExceeded> {
        let mut reservation = Self::default();
        reservation.try_grow_to(bytes, kind)?;
        Ok(reservation)
    }

    /// Grows the reservation to `total_bytes`. On failure it is unchanged.
    pub fn try_grow_to(&mut self, total_bytes: usize, kind: BufferKind) -> Result<(), BufferLimitExceeded> {
        if total_bytes <= self.bytes {
            return Ok(());
        }
        let ceiling = match kind {
            BufferKind::LargeWindow => LARGE_WINDOW_CEILING_BYTES,
            BufferKind::Optional => OPTIONAL_CEILING_BYTES,
            BufferKind::Required if total_bytes > SMALL_BUFFER_BYTES => LARGE_REQUIRED_CEILING_BYTES,
            BufferKind::Required => MAX_BUFFERED_BYTES,
        };
        let added_bytes = total_bytes - self.bytes;
        let add_within_ceiling = |reserved: usize| reserved.checked_add(added_bytes).filter(|sum| *sum <= ceiling);
        let previous = RESERVED_BYTES.try_update(Relaxed, Relaxed, add_within_ceiling).or(Err(BufferLimitExceeded))?;
        if previous + added_bytes > PEAK_BYTES.load(Relaxed) {
            PEAK_BYTES.store(previous + added_bytes, Relaxed);
        }
        self.bytes = total_bytes;
        Ok(())
    }

    /// Returns the size of the reservation.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for BufferReservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            RESERVED_BYTES.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// Returns whether a large amount has been released since the last call that returned true, so that returning free
/// memory to the operating system is worthwhile.
pub fn should_trim_heap() -> bool {
    let reserved_bytes = RESERVED_BYTES.load(Relaxed);
    let peak_bytes = PEAK_BYTES.load(Relaxed);
    let is_large = peak_bytes >= MIN_TRIM_PEAK_BYTES && reserved_bytes <= peak_bytes / 4;
    if is_large {
        PEAK_BYTES.store(reserved_bytes, Relaxed);
    }
    is_large
}

/// The result of polling a body for its next frame.
pub type FramePoll = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Accounts for the bytes of a streamed body that wait in the buffers of the HTTP and TLS layers.
///
/// A receiver that stalls stops polling after it was given a frame, whereas one that keeps up polls until the source
/// is pending. The reservation is therefore held from each frame to the next pending poll, and an idle stream has none.
#[derive(Default)]
pub struct BacklogReservation {
    reservation: BufferReservation,
}

impl BacklogReservation {
    /// Returns `polled`, or an error in its place if the limit has no capacity for a backlog of `max_bytes`.
    pub fn account_for(&mut self, polled: FramePoll, max_bytes: usize) -> FramePoll {
        if !matches!(polled, Poll::Ready(Some(Ok(_)))) {
            self.reservation = BufferReservation::default();
            return polled;
        }
        match self.reservation.try_grow_to(max_bytes, BufferKind::Required) {
            Ok(()) => polled,
            Err(error) => Poll::Ready(Some(Err(error.into()))),
        }
    }
}
