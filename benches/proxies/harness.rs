//! The state that all trials share, and the setup of a single trial.

use std::{
    env,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::ClientConfig;
use tempfile::TempDir;

use crate::{
    Args,
    certificates::CertificateAuthority,
    client::Route,
    origin::Origin,
    paid::PaymentCache,
    process::{self, Process},
    proxies::{Proxy, ProxyKind},
    workloads::{TrialSetup, Workload},
};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OPEN_FILES: u64 = 65_536;
const DISTINCT_ORIGIN_COUNT: u8 = 250;

/// The certificate authorities, origin servers and temporary directory that all trials share.
pub(crate) struct BenchHarness {
    /// How long each trial is measured.
    pub duration: Duration,
    pub proxy_ca: CertificateAuthority,
    pub origin_ca: CertificateAuthority,
    /// Origins that each have a distinct host and certificate.
    pub distinct_origins: Vec<Origin>,
    pub payment_cache: PaymentCache,
    /// The default origin, which offers HTTP/2 and HTTP/1.1.
    origin: Origin,
    http1_origin: Origin,
    /// The client configuration that trusts `proxy_ca`.
    client_tls: Arc<ClientConfig>,
    /// The available cores. The proxy runs on the first one or two, and this process on the last.
    cores: Vec<usize>,
    /// The command from `--under`, which precedes each proxy's command line.
    wrapper: Vec<String>,
    /// The parent of the configuration directory of every trial.
    root: TempDir,
}

impl BenchHarness {
    /// Pins this thread to the last core, raises the open file limit and starts the origin servers.
    pub(crate) fn new(args: &Args) -> Result<Self> {
        let cores = process::get_affinity()?;
        ensure!(cores.len() >= 2, "the benchmark needs two cores");
        process::set_affinity(&cores[cores.len() - 1..])?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum.map(|limit| limit.min(MAX_OPEN_FILES)), maximum })?;

        // /tmp may be a tmpfs, where fsync costs nothing. The mode lets Squid read its files after dropping root.
        let root = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir_in("/var/tmp")?;
        let proxy_ca = CertificateAuthority::new("proxy CA")?;
        let origin_ca = CertificateAuthority::new("origin CA")?;
        let start_origin = |host: &str| Origin::start(&origin_ca, host, &["h2", "http/1.1"]);
        Ok(Self {
            duration: args.seconds,
            distinct_origins: (1..=DISTINCT_ORIGIN_COUNT)
                .map(|number| start_origin(&format!("127.0.1.{number}")))
                .collect::<Result<_>>()?,
            payment_cache: PaymentCache::default(),
            origin: start_origin("localhost")?,
            http1_origin: Origin::start(&origin_ca, "localhost", &["http/1.1"])?,
            client_tls: proxy_ca.build_client_config()?,
            proxy_ca,
            origin_ca,
            cores,
            wrapper: args.wrapper.iter().flat_map(|command| command.split_whitespace()).map(str::to_owned).collect(),
            root,
        })
    }

    /// Returns a route to the origin that bypasses the proxy.
    pub(crate) fn build_direct_route(&self) -> Result<Route> {
        let origin = self.origin.clone();
        let tls = self.origin_ca.build_client_config()?;
        Ok(Route { first_hop: origin.address, uses_connect: false, origin, tls, uses_http2: false })
    }
}

/// One run of one workload on a new process of one proxy.
pub(crate) struct Trial<'a> {
    pub harness: &'a BenchHarness,
    /// The zero-based index of the round. Each round runs every workload once on every proxy.
    pub round: u32,
    pub process: Process,
    pub route: Route,
    pub launcher: Launcher<'a>,
}

/// Starts processes of a proxy with the configuration directory and the cores of a trial.
pub(crate) struct Launcher<'a> {
    pub directory: PathBuf,
    harness: &'a BenchHarness,
    proxy: &'a Proxy,
    pub cores: &'a [usize],
    arguments: Vec<String>,
}

impl<'a> Trial<'a> {
    /// Configures and starts `proxy` for `workload`, and completes one request through it.
    pub(crate) async fn start(
        harness: &'a BenchHarness,
        proxy: &'a Proxy,
        workload: &Workload,
        round: u32,
    ) -> Result<Self> {
        let setup = workload.setup;
        let directory = harness.root.path().join(format!("{}-{}", proxy.name, workload.name));
        if directory.exists() && setup != TrialSetup::PaidWithHistory {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(&directory)?;

        let origin = if setup == TrialSetup::Http1Origin { &harness.http1_origin } else { &harness.origin };
        let address = find_free_address()?;
        let allows_payments =
            matches!(setup, TrialSetup::Paid | TrialSetup::PaidWithHistory | TrialSetup::PaidOnTwoCores);
        let arguments = proxy.write_config(harness, &directory, address.port(), origin, allows_payments)?;
        let core_count = if matches!(setup, TrialSetup::TwoCores | TrialSetup::PaidOnTwoCores) { 2 } else { 1 };
        let cores = &harness.cores[..core_count];
        let launcher = Launcher { directory, harness, proxy, cores, arguments };

        let route = Route {
            first_hop: address,
            uses_connect: proxy.kind != ProxyKind::Nginx,
            origin: origin.clone(),
            tls: harness.client_tls.clone(),
            uses_http2: setup == TrialSetup::Http2Client,
        };
        let process = launcher.launch_and_wait(&launcher.arguments, address)?;
        route.connect_and_warm_up().await?;
        Ok(Self { harness, round, process, route, launcher })
    }

    /// Restarts the proxy with its existing files, and returns the time from process start to the first response.
    pub(crate) async fn restart(&mut self) -> Result<Duration> {
        self.process.stop();
        self.process = self.launcher.launch_and_wait(&self.launcher.arguments, self.route.first_hop)?;
        self.route.connect_and_warm_up().await?;
        Ok(self.process.start_time.elapsed())
    }

    /// Awaits `operation`, and returns its result with the time that it took.
    pub(crate) async fn measure_time<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<(T, ElapsedTime)> {
        let initial_cpu_time = self.process.read_cpu_time();
        let start_time = Instant::now();
        let outcome = operation.await?;
        let wall = start_time.elapsed();
        // Include the work that a proxy does after responding, such as closing connections or writing the ledger.
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok((outcome, ElapsedTime { cpu: self.process.read_cpu_time().saturating_sub(initial_cpu_time), wall }))
    }
}

/// The CPU time of the proxy and the wall-clock time of an operation.
pub(crate) struct ElapsedTime {
    pub cpu: Duration,
    pub wall: Duration,
}

impl Launcher<'_> {
    /// Starts the proxy's program with `arguments` and a minimal environment, and redirects its output to a file.
    pub(crate) fn launch(&self, arguments: &[String]) -> Result<Process> {
        let mut command_line = self.harness.wrapper.iter().map(AsRef::as_ref).chain([self.proxy.program.as_os_str()]);
        let mut command = Command::new(command_line.next().expect("there is at least the program"));
        let log = File::create(self.directory.join("output.log"))?;
        command.args(command_line).args(arguments).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.harness.root.path()).env("OPENSSL_CONF", self.directory.join("openssl.cnf"));
        Process::start(&mut command, self.cores)
    }

    /// Returns the output of the most recently launched process.
    pub(crate) fn read_output(&self) -> String {
        fs::read_to_string(self.directory.join("output.log")).unwrap_or_default()
    }

    /// Starts another sentinel with the same home directory. The listen address, which is the last argument, is
    /// replaced with a free one.
    pub(crate) fn launch_additional(&self) -> Result<(Process, SocketAddr)> {
        let address = find_free_address()?;
        let leading_arguments = &self.arguments[..self.arguments.len() - 1];
        Ok((self.launch_and_wait(&[leading_arguments, &[address.to_string()]].concat(), address)?, address))
    }

    /// Launches the proxy and waits until it accepts connections on `address`. Fails if it exits or [`START_TIMEOUT`]
    /// elapses.
    fn launch_and_wait(&self, arguments: &[String], address: SocketAddr) -> Result<Process> {
        let mut process = self.launch(arguments)?;
        // This blocks the thread, because the timers of the runtime have a resolution of one millisecond.
        while TcpStream::connect(address).is_err() {
            let is_starting = !process.has_exited() && process.start_time.elapsed() < START_TIMEOUT;
            ensure!(is_starting, "the proxy did not start: {}", self.read_output());
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(process)
    }
}

fn find_free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}
