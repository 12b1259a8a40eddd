//! Creates the Tokio runtime on which a proxy runs, and shuts the proxy down in order.

use std::{io, sync::Arc, thread, time::Duration};

use sentinel_net::transport::memory;
use tokio::runtime::Builder;

use crate::server::ProxyServer;

const RUNTIME_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs `future` to completion alongside the maintenance task of `proxy`, then flushes alerts and closes the ledger.
///
/// Returns the result of `future`, or an error if the runtime cannot be created.
pub fn run_with_proxy<T, E: From<io::Error>>(
    proxy: &Arc<ProxyServer>,
    future: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    memory::configure_allocator();
    // On a single core, a worker thread would only add context switches.
    let mut builder = match thread::available_parallelism().map_or(1, usize::from) {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;

    runtime.spawn(proxy.clone().run_maintenance());
    let result = runtime.block_on(future);

    runtime.block_on(proxy.admission.alerts.flush());
    // Shutdown drops the remaining requests. Each one that carries a payment records its progress as it is dropped,
    // so the ledger must be closed afterwards.
    runtime.shutdown_timeout(RUNTIME_SHUTDOWN_TIMEOUT);
    proxy.admission.close();
    result
}
