//! The table of workloads, and the workloads that measure the CPU time or memory of unpaid traffic.

use std::{
    iter,
    pin::Pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    client::{RequestSpec, Route, SMALL_REQUEST},
    harness::{ElapsedTime, Trial},
    latency,
    load::{ClientPool, RequestSource, repeat_request, send_on_new_connections},
    paid, prompt,
    proxies::ProxyKind::{self, *},
    shared_ledger,
};

/// The unit of CPU time per request. The report prints this and the following units as row labels.
pub(crate) const CPU_MICROS: &str = "CPU µs";
pub(crate) const CPU_PER_GIB: &str = "CPU s/GiB";
pub(crate) const PEAK_MIB: &str = "peak MiB";
/// The unit of resident memory per idle connection.
pub(crate) const KIB_PER_CONNECTION: &str = "KiB each";
pub(crate) const REQUESTS_PER_SECOND: &str = "a second";
/// How many connections the sustained workloads use.
pub(crate) const CONNECTION_COUNT: usize = 64;
/// The body size in the `download` and `upload` workloads.
const BULK_BYTES: u64 = 64 << 20;
const MAX_IDLE_CONNECTIONS: usize = 2000;

/// The results of one trial, as pairs of unit and value.
pub(crate) type Measurements = Vec<(&'static str, f64)>;
type WorkloadFn = for<'a> fn(&'a mut Trial<'_>) -> Pin<Box<dyn Future<Output = Result<Measurements>> + 'a>>;

/// A named load pattern and the function that measures it.
pub(crate) struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    /// Returns whether a kind of proxy can run this workload.
    pub supports: fn(ProxyKind) -> bool,
    pub setup: TrialSetup,
    pub run: WorkloadFn,
}

/// How a trial differs from the standard setup: one core, free traffic, an HTTP/1.1 client and an origin that offers
/// HTTP/2.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TrialSetup {
    Standard,
    Http2Client,
    Http1Origin,
    TwoCores,
    Paid,
    PaidOnTwoCores,
    /// Paid traffic, with the proxy's directory preserved between rounds.
    PaidWithHistory,
}

// Predicates for `Workload::supports`. `Loaded` is sentinel with telemetry enabled and many host rules.
const ALL_PROXIES: fn(ProxyKind) -> bool = |_| true;
const ANY_SENTINEL: fn(ProxyKind) -> bool = |kind| matches!(kind, Sentinel | Loaded);
const DEFAULT_SENTINEL: fn(ProxyKind) -> bool = |kind| kind == Sentinel;
const RUST_PROXIES: fn(ProxyKind) -> bool = |kind| matches!(kind, Sentinel | Loaded | Hudsucker);
const FAST_PROXIES: fn(ProxyKind) -> bool = |kind| !matches!(kind, Squid | Mitmproxy);

macro_rules! workloads {
    ($($name:literal, $supports:expr, $setup:ident, $run:path, $description:literal;)*) => {
        &[$(Workload {
            name: $name,
            description: $description,
            supports: $supports,
            setup: TrialSetup::$setup,
            run: |trial| Box::pin($run(trial)),
        }),*]
    };
}

/// All workloads. Those that a target compares are adjacent, so that the machine's speed drifts little between them.
pub(crate) static WORKLOADS: &[Workload] = workloads! {
    "h2", |kind| kind != Squid, Http2Client, measure_keep_alive, "1 KiB GETs on 64 HTTP/2 connections";
    "h1", ALL_PROXIES, Standard, measure_keep_alive, "1 KiB GETs on 64 HTTP/1.1 connections";
    "paid", ANY_SENTINEL, Paid, paid::measure_new_ledger, "paid GETs on 64 connections";
    "million", ANY_SENTINEL, PaidWithHistory, paid::measure_large_ledger, "as paid, on a ledger of a million payments";
    "sqlite", DEFAULT_SENTINEL, PaidOnTwoCores, paid::measure_new_ledger, "as paid, with two cores for the proxy";
    "postgres-1", DEFAULT_SENTINEL, PaidOnTwoCores, shared_ledger::measure_paid_requests::<1>, "as sqlite, on PostgreSQL, which shares those cores";
    "postgres-2", DEFAULT_SENTINEL, PaidOnTwoCores, shared_ledger::measure_paid_requests::<2>, "as postgres-1, through two proxies, on one budget";
    "postgres-4", DEFAULT_SENTINEL, PaidOnTwoCores, shared_ledger::measure_paid_requests::<4>, "as postgres-1, through four proxies";
    "h1-origin", FAST_PROXIES, Http1Origin, measure_keep_alive, "as h1, to an origin without HTTP/2";
    "two-cores", RUST_PROXIES, TwoCores, measure_keep_alive, "as h1, with two cores for the proxy";
    "connect", ALL_PROXIES, Standard, measure_new_connections, "a new connection for each GET, 8 at once";
    "first", |kind| kind != Nginx, Standard, measure_new_hosts, "a new host for each GET";
    "download", ALL_PROXIES, Standard, measure_download, "64 MiB bodies, one at a time";
    "upload", |kind| kind != Squid, Standard, measure_upload, "64 MiB bodies, one at a time";
    "prompt", FAST_PROXIES, Standard, measure_prompts, "POSTs of 200 KiB of JSON on 8 connections";
    "idle", ALL_PROXIES, Standard, measure_idle_memory, "up to 2,000 connections, each after one GET";
    "start", ALL_PROXIES, Standard, latency::measure_startup, "from starting the proxy to its first response";
    "run", ANY_SENTINEL, Standard, latency::measure_sandbox_startup, "`sentinel run -- true`";
    "latency", ALL_PROXIES, Standard, latency::measure_added_latency, "latency added to a GET on a single connection";
    "events", FAST_PROXIES, Standard, latency::measure_event_delay, "from the origin's write of an event to the client's read";
    "mixed", ANY_SENTINEL, Paid, paid::measure_mixed_traffic, "free GETs on one connection, beside 8 others";
    "stall", RUST_PROXIES, Standard, latency::measure_with_stalled_downloads, "GETs beside 8 unread downloads";
};

/// Returns the workloads called `names`, or all workloads if `names` is empty. Fails on an unknown name.
pub(crate) fn select_workloads(names: &[String]) -> Result<Vec<&'static Workload>> {
    let find_workload = |name: &String| {
        WORKLOADS.iter().find(|workload| workload.name == name).with_context(|| format!("no workload is named {name}"))
    };
    if names.is_empty() { Ok(WORKLOADS.iter().collect()) } else { names.iter().map(find_workload).collect() }
}

/// Returns the list of workloads for `--help`.
pub(crate) fn format_help() -> String {
    let lines = WORKLOADS.iter().map(|workload| format!("\n  {:<10} {}", workload.name, workload.description));
    iter::once("Workloads:".to_owned()).chain(lines).collect()
}

fn compute_request_metrics(request_count: usize, elapsed: &ElapsedTime) -> Measurements {
    vec![
        (CPU_MICROS, elapsed.cpu.as_secs_f64() * 1e6 / request_count as f64),
        (REQUESTS_PER_SECOND, request_count as f64 / elapsed.wall.as_secs_f64()),
    ]
}

/// Keeps one of `requests` in flight on each of `connection_count` connections, and returns the CPU time per request
/// and the request rate.
pub(crate) async fn measure_sustained_load(
    trial: &Trial<'_>,
    connection_count: usize,
    requests: RequestSource,
) -> Result<Measurements> {
    let mut pool = ClientPool::connect(&trial.route, connection_count, trial.harness.duration / 5).await?;
    let (latencies, elapsed) = trial.measure_time(pool.run(requests, trial.harness.duration)).await?;
    Ok(compute_request_metrics(latencies.0.len(), &elapsed))
}

async fn measure_keep_alive(trial: &Trial<'_>) -> Result<Measurements> {
    measure_sustained_load(trial, CONNECTION_COUNT, repeat_request(SMALL_REQUEST)).await
}

async fn measure_prompts(trial: &Trial<'_>) -> Result<Measurements> {
    measure_sustained_load(trial, 8, repeat_request(RequestSpec::Json(prompt::build_conversation()))).await
}

async fn measure_new_connections(trial: &Trial<'_>) -> Result<Measurements> {
    let (request_count, elapsed) = trial
        .measure_time(send_on_new_connections(iter::repeat(trial.route.clone()), 8, trial.harness.duration))
        .await?;
    Ok(compute_request_metrics(request_count, &elapsed))
}

/// Measures requests to new hosts. For each, the proxy issues a certificate, connects upstream and verifies the origin.
async fn measure_new_hosts(trial: &Trial<'_>) -> Result<Measurements> {
    let routes =
        trial.harness.distinct_origins.iter().map(|origin| Route { origin: origin.clone(), ..trial.route.clone() });
    let (request_count, elapsed) =
        trial.measure_time(send_on_new_connections(routes, 1, trial.harness.duration)).await?;
    Ok(compute_request_metrics(request_count, &elapsed))
}

async fn measure_download(trial: &Trial<'_>) -> Result<Measurements> {
    measure_bulk_transfer(trial, RequestSpec::Download(BULK_BYTES)).await
}

async fn measure_upload(trial: &Trial<'_>) -> Result<Measurements> {
    measure_bulk_transfer(trial, RequestSpec::Upload(BULK_BYTES)).await
}

/// Repeats the transfer `spec` on one connection, and returns the CPU time per GiB and the peak memory.
async fn measure_bulk_transfer(trial: &Trial<'_>, spec: RequestSpec) -> Result<Measurements> {
    let mut pool = ClientPool::connect(&trial.route, 1, Duration::ZERO).await?;
    let (latencies, elapsed) = trial.measure_time(pool.run(repeat_request(spec), trial.harness.duration)).await?;
    let gib = (latencies.0.len() as u64 * BULK_BYTES) as f64 / f64::from(1 << 30);
    Ok(vec![
        (CPU_PER_GIB, elapsed.cpu.as_secs_f64() / gib),
        (PEAK_MIB, trial.process.read_memory_kib("VmHWM") / 1024.0),
    ])
}

/// Measures the growth of resident memory per idle connection.
async fn measure_idle_memory(trial: &Trial<'_>) -> Result<Measurements> {
    let initial_kib = trial.process.read_memory_kib("VmRSS");
    let start_time = Instant::now();
    let mut clients = Vec::new();
    while clients.len() < MAX_IDLE_CONNECTIONS && start_time.elapsed() < 2 * trial.harness.duration {
        clients.push(trial.route.connect_and_warm_up().await?);
    }
    tokio::time::sleep(Duration::from_millis(100)).await;
    let growth_kib = trial.process.read_memory_kib("VmRSS") - initial_kib;
    // A request on the oldest connection verifies that the proxy kept the connections open.
    clients[0].fetch(SMALL_REQUEST).await?;
    Ok(vec![(KIB_PER_CONNECTION, growth_kib / clients.len() as f64)])
}
