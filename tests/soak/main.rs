//! The soak test, which runs a proxy under mixed traffic, policy edits, a full disk and a date change.
//! `scripts/soak` starts it.

mod buyers;
mod checks;
mod sellers;
#[path = "../support/mod.rs"]
mod support;

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::Arc,
    time::{Duration, Instant},
};

use clap::Parser;
use rustix::process::Signal;
use sentinel_core::money::Usd;
use sentinel_net::ca::encode_pem;
use tokio::task::JoinSet;

use self::{
    buyers::TrafficGenerator,
    sellers::Sellers,
    support::{
        binary::{ProxyProcess, TEST_NETWORK_POLICY},
        origin::ORIGIN_CA,
    },
};

/// The range of run progress (0 to 1) in which the disk is full. The simulated clock passes midnight at 0.6.
const FULL_DISK_PHASE: Range<f64> = 0.2..0.35;
/// The size limit of the file system to fill.
/// A larger file system is not the tmpfs of `scripts/soak`, and must not be filled.
const MAX_DISK_BYTES: u64 = 4 << 30;
const BUYER_COUNT: u64 = 8;
const POLICY_EDIT_INTERVAL_SECONDS: u64 = 3;

/// The parameters of a soak test run.
#[derive(Parser)]
struct SoakConfig {
    /// The duration of the run.
    minutes: u64,
    /// The sentinel binary to test.
    binary: PathBuf,
    /// A small file system for the home directory, which the test fills temporarily.
    disk: PathBuf,
    /// The directory of the policy file, which is not on `disk`.
    #[arg(skip = tempfile::tempdir().unwrap())]
    policy_directory: tempfile::TempDir,
    #[arg(skip = Instant::now())]
    start_time: Instant,
}

#[tokio::main(flavor = "multi_thread", worker_threads = 2)]
async fn main() -> ExitCode {
    let config = Arc::new(SoakConfig::parse());
    let disk_stats = rustix::fs::statvfs(&config.disk).unwrap();
    assert!(
        disk_stats.f_blocks * disk_stats.f_frsize < MAX_DISK_BYTES,
        "{} is too large to fill; run scripts/soak",
        config.disk.display()
    );
    fs::write(config.policy_directory.path().join("origin.pem"), encode_pem(ORIGIN_CA.certificates())).unwrap();
    config.write_policy(0);
    let proxy =
        ProxyProcess::start(config.build_command(&["proxy", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]));
    let traffic = Arc::new(TrafficGenerator::new(config.clone(), proxy, Sellers::start().await));
    let buyers: JoinSet<_> = (0..BUYER_COUNT).map(|seed| traffic.clone().run_buyer(seed)).collect();

    let mut memory_samples_kib = Vec::new();
    let filler_path = config.disk.join("filler");
    let mut ticker = tokio::time::interval(Duration::from_secs(1));
    for second in (0..).take_while(|_| config.get_progress() < 1.0) {
        ticker.tick().await;
        if second % POLICY_EDIT_INTERVAL_SECONDS == 0 {
            config.write_policy(second / POLICY_EDIT_INTERVAL_SECONDS);
        }
        if FULL_DISK_PHASE.contains(&config.get_progress()) {
            fill_disk(&filler_path);
        } else {
            // This fails except on the first tick after the full-disk phase, when the file exists.
            let _ = fs::remove_file(&filler_path);
        }
        memory_samples_kib.push(read_anonymous_memory_kib(traffic.proxy.pid()));
    }

    buyers.join_all().await;
    let TrafficGenerator { mut proxy, sellers, outcome_counts, .. } =
        Arc::into_inner(traffic).expect("the buyers have ended");
    proxy.send_signal(Signal::TERM);
    assert!(proxy.wait_for_exit().success());
    config.write_policy(0);
    checks::run_checks(
        &config,
        &proxy.log(),
        &sellers.get_received_payments(),
        &outcome_counts.into_inner().unwrap(),
        &memory_samples_kib,
    )
}

impl SoakConfig {
    /// Returns the elapsed fraction of the run, from 0 to 1.
    fn get_progress(&self) -> f64 {
        self.start_time.elapsed().as_secs_f64() / (60 * self.minutes) as f64
    }

    /// Returns the daily budget in millionths of a dollar. Purchases at the normal price use about a tenth of it.
    fn get_daily_budget_micros(&self) -> u64 {
        10_000_000 * self.minutes
    }

    /// Returns a sentinel command with `args` that uses the test's home directory and policy file.
    fn build_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.arg("--json").arg("--home").arg(self.disk.join("home"));
        command.arg("--policy").arg(self.policy_directory.path().join("sentinel.toml")).args(args);
        command
    }

    /// Writes version `edit_index` of the policy. Every third version has an invalid key after a line that would raise
    /// the budget if the file were partially applied.
    fn write_policy(&self, edit_index: u64) {
        let budget = Usd::from_micros(self.get_daily_budget_micros());
        let budget_lines = match edit_index % 3 {
            2 => "payments.max_daily = 1000000\npayments.max_dialy = 1".into(),
            _ => format!("payments.max_daily = '{budget}'"),
        };
        let policy = format!(
            "{TEST_NETWORK_POLICY}network.hosts.'{}' = '127.0.0.1'
             telemetry.enabled = true
             payments.trusted_domains = ['seller.test', 'flaky.test']
             payments.denied_domains = ['denied.test', 'edit{edit_index}.test']
             payments.max_per_request = '{budget}'
             payments.approval_above = '{budget}'
             payments.unknown.max_daily = '{}'
             payments.route_score = {{ approval_below = 0, block_below = 0 }}
             {budget_lines}",
            buyers::MODEL_HOST,
            checks::TRIAL_BUDGET,
        );
        fs::write(self.policy_directory.path().join("sentinel.toml"), policy).unwrap();
    }
}

/// Appends to the file at `path` until its file system is full.
fn fill_disk(path: &Path) {
    let mut file = File::options().create(true).append(true).open(path).unwrap();
    assert_eq!(io::copy(&mut io::repeat(1), &mut file).unwrap_err().kind(), io::ErrorKind::StorageFull);
}

/// Returns the anonymous resident memory of `pid`. This excludes the binary's pages, which are loaded as its code first
/// runs.
fn read_anonymous_memory_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("the proxy has exited");
    line.trim_end_matches("kB").trim().parse().unwrap()
}
