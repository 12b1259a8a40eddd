//! The admin server: the dashboard, its API, metrics and health probes.
//!
//! Every endpoint that reads or changes data requires the admin token, even on loopback.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

mod access;
mod api;
mod assets;
mod connections;
mod error;
mod session;
mod state;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{DefaultBodyLimit, State},
    middleware::{from_fn_with_state, map_response},
    response::IntoResponse,
    routing::{any, get, post},
};
use http::{StatusCode, header::CONTENT_TYPE};
use sentinel_config::liveness::{
    LivenessGuard, LivenessLocks, format_admin_endpoint_lock_name, format_admin_port_lock_name,
    format_fleet_port_lock_name,
};
use sentinel_ledger::Durability;
use sentinel_proxy::metrics;
use tokio::net::TcpListener;

use self::error::AdminApiError;
pub use self::{access::AdminHostName, state::AdminState};

const MAX_BODY_BYTES: usize = 64 << 10;
const LIVENESS_LOCK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Blocks agents' access to the port of `listener`, and returns a future that serves the admin API on it.
///
/// Proxies refuse to connect to an admin endpoint whose liveness lock is held, so the future stops serving if it loses
/// one of those locks.
pub fn serve_admin(admin: Arc<AdminState>, listener: TcpListener) -> io::Result<impl Future<Output = ()>> {
    let locks = admin.home.liveness_locks();
    let lock_names = get_liveness_lock_names(&admin, listener.local_addr()?);
    let guards = lock_names.iter().map(|name| locks.acquire(name)).collect::<io::Result<_>>()?;
    Ok(async move {
        tokio::select! {
            () = connections::accept_connections(build_router(admin), listener) => {}
            error = maintain_liveness_locks(&locks, &lock_names, guards) => {
                tracing::error!(event = "admin_closed", "Closed the admin port, because its lock was lost: {error}.");
            }
        }
    })
}

/// Reacquires each lock in `lock_names` when it disappears, and returns only on failure.
///
/// Two processes that share a home directory can hold the same lock, and the first to exit removes its file.
async fn maintain_liveness_locks(
    locks: &LivenessLocks,
    lock_names: &[String],
    mut guards: Vec<LivenessGuard>,
) -> io::Error {
    loop {
        tokio::time::sleep(LIVENESS_LOCK_CHECK_INTERVAL).await;
        for (index, name) in lock_names.iter().enumerate().filter(|(_, name)| !locks.is_held(name)) {
            // Dropping a guard removes the file, so the old guard must be dropped before the new one is acquired.
            drop(guards.remove(index));
            match locks.acquire(name) {
                Ok(guard) => guards.insert(index, guard),
                Err(error) => return error,
            }
        }
    }
}

/// Returns the names of the locks that mark `address` as an admin port: one for each public endpoint, one for the port,
/// and an additional one if `address` is not a loopback address.
fn get_liveness_lock_names(admin: &AdminState, address: SocketAddr) -> Vec<String> {
    let port = address.port();
    let endpoints = admin.host_names.iter().flat_map(|name| name.get_endpoints(port));
    let mut lock_names: Vec<_> = endpoints.map(|endpoint| format_admin_endpoint_lock_name(&endpoint)).collect();
    lock_names.push(format_admin_port_lock_name(port));
    if !address.ip().is_loopback() {
        lock_names.push(format_fleet_port_lock_name(port));
    }
    lock_names.sort();
    lock_names.dedup();
    lock_names
}

fn build_router(admin: Arc<AdminState>) -> Router {
    api::build_router()
        .route("/metrics", get(get_metrics))
        .route_layer(from_fn_with_state(admin.clone(), access::require_admin_auth))
        .route("/api/session", post(session::create_session))
        .fallback(get(assets::serve_asset))
        .layer(from_fn_with_state(admin.clone(), access::require_known_host))
        // Probes skip the host check, because platforms send arbitrary host names and the responses contain no data.
        .route("/healthz", any("ok\n"))
        .route("/readyz", any(check_readiness))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(access::add_security_headers))
        .with_state(admin)
}

async fn check_readiness(State(admin): State<Arc<AdminState>>) -> (StatusCode, &'static str) {
    let is_ledger_available = match &admin.proxy {
        Some(proxy) if proxy.admission.shutdown.is_cancelled() => {
            return (StatusCode::SERVICE_UNAVAILABLE, "draining\n");
        }
        Some(proxy) => {
            proxy.admission.ledger.write(Durability::Unsynced, |transaction| transaction.is_paused()).await.is_ok()
        }
        None => admin.read_ledger(|transaction, _| transaction.is_paused()).await.is_ok(),
    };
    if is_ledger_available {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the ledger is unavailable\n")
    }
}

async fn get_metrics(State(admin): State<Arc<AdminState>>) -> Result<impl IntoResponse, AdminApiError> {
    let proxy = admin
        .proxy
        .as_ref()
        .ok_or_else(|| AdminApiError::not_found("metrics are on the admin port of `sentinel proxy`"))?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render_metrics(proxy).await))
}
