//! Runs asynchronous work for commands that do not start a proxy.

use std::io;

use anyhow::Result;
use sentinel_config::ResolvedConfig;
use sentinel_net::upstream::UpstreamClient;
use tokio::signal::unix::{SignalKind, signal};

/// Runs `future` on a new single-threaded runtime.
pub(crate) fn block_on<T, E: Into<anyhow::Error>>(future: impl Future<Output = Result<T, E>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    // A blocking task, such as a DNS lookup or a read of standard input, cannot be cancelled, so it is not awaited.
    runtime.shutdown_background();
    result.map_err(Into::into)
}

/// Creates an HTTP client with the network rules and root certificates of `config`. Call it inside a runtime.
pub(crate) fn create_upstream_client(config: &ResolvedConfig) -> UpstreamClient {
    UpstreamClient::new(config.policy.network.clone(), &config.extra_roots, "1.1 sentinel")
}

/// Listens for SIGTERM and SIGINT.
pub(crate) struct ShutdownSignals {
    terminate: tokio::signal::unix::Signal,
    interrupt: tokio::signal::unix::Signal,
}

impl ShutdownSignals {
    pub(crate) fn register() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Waits for the next of either signal.
    pub(crate) async fn wait(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
