//! Handles Ctrl-C by cancelling the current request. Between requests the session is already saved, so Ctrl-C exits.

use std::{
    io,
    sync::{Arc, Mutex},
};

use sentinel_sandbox::process;
use sentinel_util::sync::lock;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::cli::error::Failure;

/// Holds the cancellation token of the current request, if there is one.
pub(crate) struct InterruptHandler(Arc<Mutex<Option<CancellationToken>>>);

impl InterruptHandler {
    /// Starts the thread that handles SIGINT.
    pub(crate) fn install() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut signals = runtime.block_on(async { signal(SignalKind::interrupt()) })?;
        let handler = Self(Arc::default());
        let current_request = handler.0.clone();
        std::thread::spawn(move || {
            while runtime.block_on(signals.recv()).is_some() {
                match &*lock(&current_request) {
                    Some(request) => request.cancel(),
                    None => std::process::exit(Failure::Interrupted as i32),
                }
                process::interrupt_running_jobs();
            }
        });
        Ok(handler)
    }

    /// Runs `request` with a token that Ctrl-C cancels.
    pub(crate) fn run_cancellable<T>(&self, request: impl FnOnce(&CancellationToken) -> T) -> T {
        let cancellation = lock(&self.0).insert(CancellationToken::new()).clone();
        let result = request(&cancellation);
        *lock(&self.0) = None;
        result
    }
}
