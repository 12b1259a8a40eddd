//! A per-thread pool of I/O buffers. A connection borrows one only while it has bytes to store.

use std::cell::RefCell;

pub(crate) const BUFFER_BYTES: usize = super::MAX_WRITE_BYTES;
const MAX_POOLED_BUFFERS_PER_THREAD: usize = 8;

thread_local! {
    static POOL: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Returns a buffer of [`BUFFER_BYTES`]. A reused buffer is not cleared.
pub(crate) fn acquire_buffer() -> Vec<u8> {
    POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; BUFFER_BYTES])
}

/// Takes `buffer`, leaving it empty, and pools it if it has the standard size and the pool is not full.
pub(crate) fn release_buffer(buffer: &mut Vec<u8>) {
    let buffer = std::mem::take(buffer);
    if buffer.len() == BUFFER_BYTES {
        POOL.with_borrow_mut(|pool| {
            if pool.len() < MAX_POOLED_BUFFERS_PER_THREAD {
                pool.push(buffer);
            }
        });
    }
}
