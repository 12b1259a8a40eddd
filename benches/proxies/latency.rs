//! The workloads that measure latency and startup time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;

use crate::{
    client::{RequestSpec, SMALL_REQUEST},
    harness::Trial,
    load::Latencies,
    origin::{EPOCH, EVENT_INTERVAL},
    workloads::Measurements,
};

/// The unit of a median duration.
pub(crate) const MILLIS: &str = "ms";
/// The unit of a maximum duration.
pub(crate) const SLOWEST_MILLIS: &str = "slowest ms";
/// The maximum number of process starts that one trial measures.
const MAX_START_COUNT: usize = 9;
const STALLED_DOWNLOAD_COUNT: usize = 8;
/// The latency at which a request counts as stalled and is abandoned.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Measures the median time from starting the proxy to its first response.
pub(crate) async fn measure_startup(trial: &mut Trial<'_>) -> Result<Measurements> {
    let start_time = Instant::now();
    let mut latencies = Latencies::default();
    while latencies.0.is_empty()
        || (latencies.0.len() < MAX_START_COUNT && start_time.elapsed() < trial.harness.duration)
    {
        latencies.0.push(trial.restart().await?);
    }
    Ok(vec![(MILLIS, latencies.compute_percentile_micros(50) / 1e3)])
}

/// Measures the median duration of `sentinel run -- true`.
pub(crate) async fn measure_sandbox_startup(trial: &mut Trial<'_>) -> Result<Measurements> {
    trial.process.stop();
    let launcher = &trial.launcher;
    let mut latencies = Latencies::default();
    let arguments = ["--home", &launcher.directory.to_string_lossy(), "run", "--", "true"].map(str::to_owned);
    for _ in 0..MAX_START_COUNT {
        let mut process = launcher.launch(&arguments)?;
        ensure!(process.wait()?.success(), "`sentinel run` failed: {}", launcher.read_output());
        latencies.0.push(process.start_time.elapsed());
    }
    Ok(vec![(MILLIS, latencies.compute_percentile_micros(50) / 1e3)])
}

/// Measures the latency that the proxy adds, by alternating proxied and direct requests.
pub(crate) async fn measure_added_latency(trial: &Trial<'_>) -> Result<Measurements> {
    let mut proxied = trial.route.connect_and_warm_up().await?;
    let mut direct = trial.harness.build_direct_route()?.connect_and_warm_up().await?;
    let start_time = Instant::now();
    let mut proxied_latencies = Latencies::default();
    let mut direct_latencies = Latencies::default();
    while start_time.elapsed() < trial.harness.duration / 2 {
        proxied_latencies.record(proxied.fetch(SMALL_REQUEST)).await?;
        direct_latencies.record(direct.fetch(SMALL_REQUEST)).await?;
    }
    let mut compute_added_micros = |percent| {
        proxied_latencies.compute_percentile_micros(percent) - direct_latencies.compute_percentile_micros(percent)
    };
    Ok(vec![("p50 µs", compute_added_micros(50)), ("p99 µs", compute_added_micros(99))])
}

/// Measures the time from the origin's write of a server-sent event to the client's read.
pub(crate) async fn measure_event_delay(trial: &Trial<'_>) -> Result<Measurements> {
    let count = trial.harness.duration.div_duration_f64(EVENT_INTERVAL).ceil() as u64;
    let mut client = trial.route.connect_and_warm_up().await?;
    let mut body = client.send_request(RequestSpec::EventStream(count)).await?;
    let mut buffer = String::new();
    let mut delays = Latencies::default();
    while let Some(frame) = body.frame().await {
        let now = EPOCH.elapsed();
        buffer += str::from_utf8(&frame?.into_data().unwrap_or_default())?;
        while let Some((event, rest)) = buffer.split_once("\n\n") {
            let written_nanos = event.strip_prefix("data: ").context("an event has no `data: ` prefix")?.parse()?;
            delays.0.push(now - Duration::from_nanos(written_nanos));
            buffer = rest.to_owned();
        }
    }
    ensure!(delays.0.len() as u64 == count, "received {} events, expected {count}", delays.0.len());
    Ok(vec![("p50 µs", delays.compute_percentile_micros(50)), ("p99 µs", delays.compute_percentile_micros(99))])
}

/// Measures the slowest small request while other clients leave their downloads unread. A proxy that uses HTTP/2
/// upstream multiplexes all of these requests on one connection.
pub(crate) async fn measure_with_stalled_downloads(trial: &Trial<'_>) -> Result<Measurements> {
    let mut client = trial.route.connect_and_warm_up().await?;
    let mut stalled = Vec::new();
    let mut latencies = Latencies::default();
    let measurement = async {
        for _ in 0..STALLED_DOWNLOAD_COUNT {
            let mut reader = trial.route.connect().await?;
            stalled.push((reader.send_request(RequestSpec::Download(1 << 40)).await?, reader));
        }
        // Let every buffer between the origin and the stalled clients fill.
        tokio::time::sleep(Duration::from_millis(300)).await;
        let start_time = Instant::now();
        while start_time.elapsed() < trial.harness.duration / 2 {
            latencies.record(client.fetch(SMALL_REQUEST)).await?;
        }
        anyhow::Ok(())
    };
    match tokio::time::timeout(trial.harness.duration + 2 * STALL_TIMEOUT, measurement).await {
        Ok(outcome) => outcome?,
        Err(_) => latencies.0.push(STALL_TIMEOUT),
    }
    Ok(vec![(SLOWEST_MILLIS, (latencies.compute_percentile_micros(100) / 1e3).min(STALL_TIMEOUT.as_secs_f64() * 1e3))])
}
