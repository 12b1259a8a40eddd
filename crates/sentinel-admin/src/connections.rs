//! Accepts admin connections. Unauthenticated ones are evicted at the limit, so that they cannot starve health probes.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::Router;
use http::Request;
use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinSet},
    time::{Instant, timeout, timeout_at},
};
use tower::ServiceExt;

/// The connection limit. At this limit, a new connection evicts an unauthenticated one or waits in the listen backlog.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 32 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// A new connection is not evicted during this time, so that it has a chance to authenticate.
const AUTH_GRACE_PERIOD: Duration = Duration::from_millis(50);
/// The maximum lifetime of a connection. It is long enough for an export of millions of payments.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(600);

/// A request extension that, once set, protects the connection from eviction.
#[derive(Clone, Default)]
pub(crate) struct ConnectionAuthFlag(Arc<AtomicBool>);

impl ConnectionAuthFlag {
    pub(crate) fn mark_authenticated(&self) {
        self.0.store(true, Relaxed);
    }
}

struct UnauthenticatedConnection {
    auth_flag: ConnectionAuthFlag,
    task: AbortHandle,
    grace_deadline: Instant,
}

/// Serves `router` on each connection to `listener`. Never returns.
pub(crate) async fn accept_connections(router: Router, listener: TcpListener) {
    let mut connection_tasks = JoinSet::new();
    let mut unauthenticated = VecDeque::new();
    let mut http = Builder::new();
    http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    loop {
        let Some((tcp, _)) = sentinel_proxy::server::accept_connection(&listener).await else { continue };
        wait_for_capacity(&mut connection_tasks, &mut unauthenticated).await;

        let auth_flag = ConnectionAuthFlag::default();
        let router = router.clone();
        let request_flag = auth_flag.clone();
        let service = service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(request_flag.clone());
            router.clone().oneshot(request)
        });
        let task =
            connection_tasks.spawn(timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(tcp), service)));
        unauthenticated.push_back(UnauthenticatedConnection {
            auth_flag,
            task,
            grace_deadline: Instant::now() + AUTH_GRACE_PERIOD,
        });
    }
}

/// Waits until `connection_tasks` is below the limit, evicting from `unauthenticated`, which is ordered oldest first.
async fn wait_for_capacity<T: 'static>(
    connection_tasks: &mut JoinSet<T>,
    unauthenticated: &mut VecDeque<UnauthenticatedConnection>,
) {
    loop {
        while connection_tasks.try_join_next().is_some() {}
        unauthenticated.retain(|connection| !connection.auth_flag.0.load(Relaxed) && !connection.task.is_finished());
        if connection_tasks.len() < MAX_CONNECTIONS {
            return;
        }
        match unauthenticated.front() {
            Some(oldest) if Instant::now() < oldest.grace_deadline => {
                let _ = timeout_at(oldest.grace_deadline, connection_tasks.join_next()).await;
            }
            oldest => {
                if let Some(oldest) = oldest {
                    oldest.task.abort();
                }
                connection_tasks.join_next().await;
            }
        }
    }
}
