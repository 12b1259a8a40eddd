//! Records whether any byte of a request may have been written, which decides whether its payment can be refunded.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

/// No transport has reported on the request, so it may have been written.
const UNREPORTED: u8 = 0;
/// The connection pool has the request, and has written none of it.
const NOTHING_WRITTEN: u8 = 1;
/// The connection pool has given the request to a connection.
const WRITE_STARTED: u8 = 2;

/// Proof that no byte of a request has been written to any connection.
///
/// Only [`SendTracker::prove_nothing_written`] returns one, and only after a report from the connection pool.
#[derive(Debug)]
pub struct NothingWritten(());

/// The send progress of one request. Only the connection pool can update it, and it stays accurate if the future that
/// sends the request is dropped.
#[derive(Debug)]
pub struct SendTracker(AtomicU8);

impl Default for SendTracker {
    fn default() -> Self {
        Self(AtomicU8::new(UNREPORTED))
    }
}

/// The state of a [`SendTracker`] before one attempt to write the request.
pub(super) struct WriteAttempt<'a> {
    tracker: &'a SendTracker,
    previous_state: u8,
}

impl SendTracker {
    /// Returns the proof if the connection pool has reported that it wrote nothing. Otherwise returns `None`.
    pub fn prove_nothing_written(&self) -> Option<NothingWritten> {
        (self.0.load(SeqCst) == NOTHING_WRITTEN).then_some(NothingWritten(()))
    }

    /// Returns whether the connection pool may have written part of the request. A refund must not rely on this,
    /// because it is also false when there is no report.
    pub fn has_started_writing(&self) -> bool {
        self.0.load(SeqCst) == WRITE_STARTED
    }

    /// Reports that the connection pool has received the request. An earlier write remains recorded.
    pub(super) fn report_received(&self) {
        self.0.fetch_max(NOTHING_WRITTEN, SeqCst);
    }

    /// Reports that a write is about to start. It must be called before the first byte can be written.
    pub(super) fn begin_write(&self) -> WriteAttempt<'_> {
        WriteAttempt { tracker: self, previous_state: self.0.swap(WRITE_STARTED, SeqCst) }
    }
}

impl WriteAttempt<'_> {
    /// Reports that the connection returned the request without writing any of it.
    pub(super) fn report_nothing_written(self) {
        self.tracker.0.store(self.previous_state, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_no_proof_without_a_report() {
        assert!(SendTracker::default().prove_nothing_written().is_none());
    }

    #[test]
    fn gives_proof_only_while_every_attempt_wrote_nothing() {
        let tracker = SendTracker::default();
        tracker.report_received();
        assert!(tracker.prove_nothing_written().is_some());

        let attempt = tracker.begin_write();
        assert!(tracker.prove_nothing_written().is_none());
        attempt.report_nothing_written();
        assert!(tracker.prove_nothing_written().is_some());

        tracker.begin_write();
        tracker.report_received();
        tracker.begin_write().report_nothing_written();
        assert!(tracker.prove_nothing_written().is_none());
        assert!(tracker.has_started_writing());
    }
}
