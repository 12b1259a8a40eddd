//! A private PostgreSQL server that tests can kill and restart.

use std::{
    fs::{self, File},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{self, Child, Command},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

/// A running PostgreSQL server, which is stopped when it is dropped.
pub(crate) struct TestPostgresServer {
    pub address: SocketAddr,
    directory: TempDir,
    process: Child,
}

impl TestPostgresServer {
    pub(crate) fn start() -> Self {
        Self::start_with(|_| {})
    }

    /// Calls `prepare` with the server's empty directory, and then starts the server. `prepare` may write a certificate
    /// to `db.pem` and its key to `db.key`.
    pub(crate) fn start_with(prepare: impl FnOnce(&Path)) -> Self {
        static SERVER_COUNTER: AtomicU8 = AtomicU8::new(1);
        // Each server has its own loopback address, so nothing else can take its port while it is down.
        let ip = [127, 6, process::id() as u8, SERVER_COUNTER.fetch_add(1, Relaxed)];
        let address = (ip, 15432).into();
        // /tmp may be in memory, where fsync does nothing.
        let directory = tempfile::tempdir_in("/var/tmp").unwrap();
        prepare(directory.path());
        Self { process: spawn_server(&directory, address), address, directory }
    }

    /// Returns the connection URL of the unprivileged `sentinel` user.
    pub(crate) fn url(&self) -> String {
        format_postgres_url(self.address)
    }

    /// Returns the connection URL of the superuser, whose password `scripts/postgres-server` takes from the first line
    /// of `db.key`.
    pub(crate) fn superuser_url(&self) -> String {
        let key = fs::read_to_string(self.directory.path().join("db.key")).unwrap();
        format!("postgres://owner:{}@{}/postgres", key.lines().next().unwrap().replace(' ', "%20"), self.address)
    }

    /// Returns the path of the certificate that the server presents as `db.test`.
    pub(crate) fn certificate_path(&self) -> PathBuf {
        self.directory.path().join("db.pem")
    }

    /// Sends `signal` to the server and to each of its child processes.
    pub(crate) fn send_signal(&self, signal: Signal) {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.process.id())).unwrap();
        let children = children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        for pid in children.chain([Pid::from_child(&self.process)]) {
            // A child may have exited since it was listed.
            let _ = kill_process(pid, signal);
        }
    }

    /// Kills the server without a clean shutdown, and waits for it to exit.
    pub(crate) fn kill(&mut self) {
        self.send_signal(Signal::KILL);
        self.process.wait().unwrap();
    }

    /// Starts the server again with the same data and address.
    pub(crate) fn restart(&mut self) {
        self.process = spawn_server(&self.directory, self.address);
    }
}

/// Returns the connection URL of the `sentinel` user at `address`.
pub(crate) fn format_postgres_url(address: SocketAddr) -> String {
    format!("postgres://sentinel:sentinel@{address}/sentinel")
}

/// Spawns the server, and waits until it accepts connections.
fn spawn_server(directory: &TempDir, address: SocketAddr) -> Child {
    let start_time = Instant::now();
    let log_path = directory.path().join("log");
    let spawn = || {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/postgres-server"));
        command.arg(directory.path()).args([address.ip().to_string(), address.port().to_string()]);
        command.stderr(File::create(&log_path).unwrap()).spawn().unwrap()
    };
    let mut server = spawn();
    while !fs::read_to_string(&log_path).unwrap().contains("ready to accept connections") {
        assert!(
            start_time.elapsed() < STARTUP_TIMEOUT,
            "PostgreSQL did not start: {}",
            fs::read_to_string(&log_path).unwrap()
        );
        sleep(Duration::from_millis(50));
        // After a kill, the server exits on startup until the last of its old processes is gone.
        if server.try_wait().unwrap().is_some() {
            server = spawn();
        }
    }
    server
}

impl Drop for TestPostgresServer {
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            self.send_signal(Signal::CONT);
            let _ = kill_process(Pid::from_child(&self.process), Signal::QUIT);
            let _ = self.process.wait();
        }
    }
}
