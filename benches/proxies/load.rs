//! Generates concurrent load and records request latencies.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::task::JoinSet;

use crate::client::{Client, RequestSpec, Route, SMALL_REQUEST};

/// Returns the next request for the connection with the given index, or `None` when there are no more.
pub(crate) type RequestSource = Arc<dyn Fn(usize) -> Option<RequestSpec> + Send + Sync>;

/// Returns a source that yields `spec` indefinitely.
pub(crate) fn repeat_request(spec: RequestSpec) -> RequestSource {
    Arc::new(move |_| Some(spec.clone()))
}

/// A set of connections that each keep one request in flight.
#[derive(Default)]
pub(crate) struct ClientPool(Vec<Client>);

impl ClientPool {
    /// Opens `connection_count` connections and sends requests for `warm_up`, which fills the proxy's upstream pools.
    pub(crate) async fn connect(route: &Route, connection_count: usize, warm_up: Duration) -> Result<Self> {
        let mut pool = Self(Vec::new());
        for _ in 0..connection_count {
            pool.0.push(route.connect_and_warm_up().await?);
        }
        pool.run(repeat_request(SMALL_REQUEST), warm_up).await?;
        Ok(pool)
    }

    /// Takes over the connections of `other_pool`.
    pub(crate) fn merge(&mut self, other_pool: Self) {
        self.0.extend(other_pool.0);
    }

    /// Sends `requests` on every connection until `duration` elapses or they are exhausted, and returns the latencies.
    pub(crate) async fn run(&mut self, requests: RequestSource, duration: Duration) -> Result<Latencies> {
        let deadline = Instant::now() + duration;
        let mut tasks = JoinSet::new();
        for (connection_index, mut client) in self.0.drain(..).enumerate() {
            let requests = requests.clone();
            tasks.spawn(async move {
                let mut latencies = Latencies::default();
                while Instant::now() < deadline
                    && let Some(spec) = requests(connection_index)
                {
                    latencies.record(client.fetch(spec)).await?;
                }
                anyhow::Ok((client, latencies))
            });
        }
        let mut all_latencies = Latencies::default();
        while let Some(finished) = tasks.join_next().await {
            let (client, latencies) = finished??;
            self.0.push(client);
            all_latencies.0.extend(latencies.0);
        }
        Ok(all_latencies)
    }
}

/// Sends one request on a new connection for each of `routes`, `concurrency` at a time, until `duration` elapses or the
/// routes are exhausted. Returns the number of completed requests.
pub(crate) async fn send_on_new_connections(
    mut routes: impl Iterator<Item = Route>,
    concurrency: usize,
    duration: Duration,
) -> Result<usize> {
    let deadline = Instant::now() + duration;
    let mut tasks = JoinSet::new();
    let mut request_count = 0;
    loop {
        let free_slots = if Instant::now() < deadline { concurrency - tasks.len() } else { 0 };
        for route in routes.by_ref().take(free_slots) {
            tasks.spawn(async move { route.connect_and_warm_up().await.map(drop) });
        }
        let Some(finished) = tasks.join_next().await else { return Ok(request_count) };
        finished??;
        request_count += 1;
    }
}

/// The durations of completed operations.
#[derive(Default)]
pub(crate) struct Latencies(pub Vec<Duration>);

impl Latencies {
    /// Awaits `operation` and records its duration if it succeeds.
    pub(crate) async fn record(&mut self, operation: impl Future<Output = Result<()>>) -> Result<()> {
        let start_time = Instant::now();
        operation.await?;
        self.0.push(start_time.elapsed());
        Ok(())
    }

    /// Returns the `percent`th percentile in microseconds, or NaN if there are no samples.
    pub(crate) fn compute_percentile_micros(&mut self, percent: usize) -> f64 {
        self.0.sort_unstable();
        let index = (self.0.len() * percent / 100).min(self.0.len().saturating_sub(1));
        self.0.get(index).map_or(f64::NAN, |time| time.as_secs_f64() * 1e6)
    }
}
