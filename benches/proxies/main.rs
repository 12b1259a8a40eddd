//! Benchmarks sentinel against other intercepting proxies on loopback. `scripts/bench` installs the other proxies and
//! runs this benchmark, and `docs/performance.md` describes the method.
//!
//! The proxy named `loaded` is sentinel with telemetry enabled and 10,000 host rules.

mod certificates;
mod client;
mod harness;
mod latency;
mod load;
mod origin;
mod paid;
mod process;
mod prompt;
mod proxies;
mod report;
mod shared_ledger;
mod targets;
mod workloads;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use self::{
    harness::{BenchHarness, Trial},
    proxies::Proxy,
    report::Results,
    workloads::Workload,
};

/// How long a trial may run, in addition to four times `--seconds`, before it fails.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(120);

/// Compares TLS-intercepting proxies in interleaved rounds, and prints Markdown tables.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench", after_help = workloads::format_help())]
struct Args {
    /// The workloads to run [default: all]
    #[arg(long, short, value_delimiter = ',', value_name = "NAME,...")]
    workloads: Vec<String>,
    /// Any of sentinel, loaded (sentinel with many rules), hudsucker, nginx, squid, mitmproxy [default: all installed]
    #[arg(long, short, value_delimiter = ',', value_name = "NAME,...")]
    proxies: Vec<String>,
    /// How many times each proxy runs each workload
    #[arg(long, short, default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each trial is measured, in seconds
    #[arg(long, short, default_value = "0.8", value_parser = parse_seconds)]
    seconds: Duration,
    /// The sentinel binary to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_sentinel"), hide_default_value = true, value_name = "FILE")]
    sentinel: PathBuf,
    /// A second sentinel binary, for a column named "other"
    #[arg(long, value_name = "FILE")]
    other: Option<PathBuf>,
    /// Print the process id of one proxy, and repeat one workload on it until Ctrl-C, for a profiler to attach to
    #[arg(long = "hold")]
    repeat_for_profiler: bool,
    /// Start each proxy under this command, such as "strace -fc -o calls.txt"
    #[arg(long = "under", value_name = "COMMAND")]
    wrapper: Option<String>,
    /// Ignored. `cargo bench` passes this flag.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Parses `text` as a positive, possibly fractional, number of seconds.
fn parse_seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "the duration must be greater than zero");
    Ok(duration)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let workloads = workloads::select_workloads(&args.workloads)?;
    let proxies = proxies::select_proxies(&args)?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let harness = BenchHarness::new(&args)?;
    let benchmark = async {
        match (args.repeat_for_profiler, &workloads[..], &proxies[..]) {
            (false, ..) => compare_proxies(&harness, &workloads, &proxies, args.rounds).await,
            (true, [workload], [proxy]) => repeat_for_profiler(&harness, workload, proxy).await,
            (true, ..) => bail!("--hold requires exactly one workload and one proxy"),
        }
    };
    // Dropping the benchmark future stops the running proxy.
    tokio::select! {
        outcome = benchmark => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

/// Runs every workload on every proxy that supports it, `rounds` times, and prints the report. Fails if any trial
/// failed.
async fn compare_proxies(
    harness: &BenchHarness,
    workloads: &[&Workload],
    proxies: &[Proxy],
    rounds: u32,
) -> Result<()> {
    let mut results = Results::default();
    for round in 0..rounds {
        eprintln!("Round {} of {rounds}", round + 1);
        for workload in workloads {
            let mut order: Vec<_> = proxies.iter().filter(|proxy| (workload.supports)(proxy.kind)).collect();
            // Alternate the order, so that drift in the machine's speed does not favour any proxy.
            if round % 2 == 1 {
                order.reverse();
            }
            for proxy in order {
                let trial = async { (workload.run)(&mut Trial::start(harness, proxy, workload, round).await?).await };
                let outcome = tokio::time::timeout(TRIAL_TIMEOUT + 4 * harness.duration, trial)
                    .await
                    .context("the trial timed out");
                results.add(workload.name, proxy.name, round, outcome.flatten());
            }
        }
    }
    println!("{}", report::render_report(&results, proxies));
    ensure!(!results.has_failures(), "some trials failed");
    Ok(())
}

/// Prints the process ID of `proxy`, then runs `workload` on that process until interrupted.
async fn repeat_for_profiler(harness: &BenchHarness, workload: &Workload, proxy: &Proxy) -> Result<()> {
    ensure!((workload.supports)(proxy.kind), "{} does not run {}", proxy.name, workload.name);
    let mut trial = Trial::start(harness, proxy, workload, 0).await?;
    println!("{} is process {}", proxy.name, trial.process.id());
    loop {
        let measurements = (workload.run)(&mut trial).await?;
        let measurements: Vec<_> =
            measurements.iter().map(|(unit, value)| format!("{} {unit}", report::format_number(*value))).collect();
        println!("{}", measurements.join(", "));
        trial.round += 1;
    }
}
