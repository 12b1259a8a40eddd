//! Counts client and upstream sockets against one limit, so that file descriptors remain available for files.
//!
//! Limiting only clients is insufficient: one HTTP/2 client can need an upstream connection for each of its streams.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static SOCKET_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static OPEN_SOCKET_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Sets the process-wide limit on open sockets to `max_sockets`.
pub fn set_socket_limit(max_sockets: usize) {
    SOCKET_LIMIT.store(max_sockets, Relaxed);
}

/// Returns whether the number of open sockets is below the limit.
pub fn has_capacity() -> bool {
    OPEN_SOCKET_COUNT.load(Relaxed) < SOCKET_LIMIT.load(Relaxed)
}

/// Counts one open socket until it is dropped.
pub struct DescriptorGuard(());

/// Counts a new socket, without checking the limit. Store the guard with the socket.
pub fn register_socket() -> DescriptorGuard {
    OPEN_SOCKET_COUNT.fetch_add(1, Relaxed);
    DescriptorGuard(())
}

impl Drop for DescriptorGuard {
    fn drop(&mut self) {
        OPEN_SOCKET_COUNT.fetch_sub(1, Relaxed);
    }
}
