//! Runs the `sentinel` binary as a user would.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use rustls::ClientConfig;
use sentinel_config::parse_certificates;
use sentinel_ledger::LedgerLocation;
use sentinel_net::ca::encode_pem;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::{TEST_TIMEOUT, database, origin::ORIGIN_CA, raw::build_tls_config_with_roots, wait_until};

/// Policy lines that resolve every `.test` name to loopback and trust the mock origins' CA.
pub(crate) const TEST_NETWORK_POLICY: &str = "network.extra_roots = ['origin.pem']\nnetwork.hosts.test = '127.0.0.1'\n";

/// A temporary `SENTINEL_HOME`, which is deleted when it is dropped.
pub(crate) struct TestHome {
    directory: TempDir,
    /// The ledger's URL, if the ledger is in PostgreSQL.
    pub database_url: Option<String>,
}

/// The exit code and output of a finished command.
pub(crate) struct CommandOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Runs `command` to completion.
    pub(crate) fn capture(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let to_text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Self { exit_code: output.status.code(), stdout: to_text(output.stdout), stderr: to_text(output.stderr) }
    }

    /// Asserts that the command exited with `code`, and returns the output for further checks.
    #[track_caller]
    pub(crate) fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.exit_code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Parses stdout as JSON.
    #[track_caller]
    pub(crate) fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON:\n{}\n{}", self.stdout, self.stderr))
    }
}

impl TestHome {
    /// Creates a home with no files.
    pub(crate) fn empty() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), database_url: None }
    }

    /// Creates a home whose policy is [`TEST_NETWORK_POLICY`] followed by `rules`, which must use dotted keys.
    pub(crate) fn with_policy(rules: &str) -> Self {
        Self::with_database(database::create_test_database(), rules)
    }

    /// Like [`with_policy`](Self::with_policy), with the ledger at `database_url`, or in SQLite if that is `None`.
    pub(crate) fn with_database(database_url: Option<String>, rules: &str) -> Self {
        let home = Self { database_url, ..Self::empty() };
        fs::write(home.file_path("origin.pem"), encode_pem(ORIGIN_CA.certificates())).unwrap();
        home.write_policy(rules);
        home
    }

    /// Replaces the policy with `rules`, keeping the test network and ledger settings.
    pub(crate) fn write_policy(&self, rules: &str) {
        let ledger = self.database_url.as_ref().map(|url| format!("ledger.url = '{url}'\n")).unwrap_or_default();
        fs::write(self.file_path("sentinel.toml"), format!("{TEST_NETWORK_POLICY}{ledger}{rules}\n")).unwrap();
    }

    pub(crate) fn ledger_location(&self) -> LedgerLocation {
        LedgerLocation {
            file: self.file_path("ledger.db"),
            server_url: self.database_url.as_ref().map(|url| url.parse().unwrap()),
        }
    }

    /// Returns the path of `name` in the home.
    pub(crate) fn file_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Builds a `sentinel` command for this home, without any inherited `SENTINEL_` variable.
    pub(crate) fn build_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sentinel"));
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("SENTINEL_") {
                command.env_remove(name);
            }
        }
        // Tests must not take the default admin port from other processes on the machine.
        command.env("SENTINEL_ADMIN", "off");
        command.env("SENTINEL_HOME", self.directory.path()).args(args).stdin(Stdio::null());
        command
    }

    /// Runs `sentinel` with `args`.
    pub(crate) fn run(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(&mut self.build_command(args))
    }

    /// Runs `sentinel` with `args` and the admin token, and asserts that it succeeds.
    #[track_caller]
    pub(crate) fn run_as_admin(&self, args: &[&str]) -> CommandOutput {
        let token = fs::read_to_string(self.file_path("admin.token")).unwrap();
        CommandOutput::capture(self.build_command(args).env("SENTINEL_ADMIN_TOKEN", token)).assert_exit_code(0)
    }

    /// Runs `sentinel --json` with `args`, asserts that it succeeds, and returns its output.
    #[track_caller]
    pub(crate) fn run_json(&self, args: &[&str]) -> Value {
        self.run(&[&["--json"], args].concat()).assert_exit_code(0).parse_json()
    }

    /// Returns today's spend in USD, such as `0.01`.
    #[track_caller]
    pub(crate) fn get_daily_spend(&self) -> String {
        self.run_json(&["spend"])["today_usd"].as_str().unwrap().to_owned()
    }

    /// Waits until no payment is still reserved, and returns all payments, oldest first.
    #[track_caller]
    pub(crate) fn wait_for_payments(&self) -> Vec<Value> {
        wait_until("every payment has an outcome", || {
            let mut payments = self.run_json(&["payments", "list", "--limit", "1000"]).as_array()?.clone();
            payments.reverse();
            payments.iter().all(|payment| payment["state"] != "reserved").then_some(payments)
        })
    }

    /// Starts a proxy on an ephemeral loopback port.
    pub(crate) fn start_proxy(&self) -> ProxyProcess {
        self.start_proxy_with_args(&["--listen", "127.0.0.1:0"])
    }

    /// Starts `sentinel --json proxy` with `args`.
    pub(crate) fn start_proxy_with_args(&self, args: &[&str]) -> ProxyProcess {
        ProxyProcess::start(self.build_command(&[&["--json", "proxy"], args].concat()))
    }
}

/// A running `sentinel --json proxy`, which is killed when this is dropped.
pub(crate) struct ProxyProcess {
    pub address: SocketAddr,
    /// The JSON line that the proxy printed when it started listening.
    pub startup_info: Value,
    child: Child,
    log: NamedTempFile,
}

impl ProxyProcess {
    /// Spawns `command`, and waits for its startup line.
    pub(crate) fn start(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut child = command.stdout(Stdio::piped()).stderr(File::create(log.path()).unwrap()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let line =
            line.unwrap_or_else(|| panic!("the proxy did not start: {}", fs::read_to_string(log.path()).unwrap()));
        let startup_info: Value = serde_json::from_str(&line.unwrap()).unwrap();
        Self { address: startup_info["listen"].as_str().unwrap().parse().unwrap(), startup_info, child, log }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the environment variables that the proxy tells clients to set.
    pub(crate) fn env_vars(&self) -> impl Iterator<Item = (&str, &str)> {
        self.startup_info["env"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str().unwrap()))
    }

    /// Returns everything that the proxy has written to stderr.
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Waits for the first log event whose `field` equals `value`, and returns it.
    #[track_caller]
    pub(crate) fn wait_for_log_event(&self, field: &str, value: &str) -> Value {
        wait_until(&format!("the log has {field} = {value}"), || {
            self.log()
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|event| event[field] == value)
        })
    }

    pub(crate) fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the proxy exits", || self.child.try_wait().unwrap())
    }

    /// Builds a TLS configuration that offers `alpn` and trusts only this proxy's CA, so that bypassing the proxy
    /// fails.
    pub(crate) fn build_tls_config(&self, alpn: &[&str]) -> ClientConfig {
        let ca_pem = fs::read_to_string(self.startup_info["ca"].as_str().unwrap()).unwrap();
        let mut config = build_tls_config_with_roots(&parse_certificates(&ca_pem).unwrap());
        config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        config
    }

    /// Builds an HTTP/1.1 client that uses this proxy without credentials.
    pub(crate) fn build_client(&self) -> reqwest::Client {
        self.build_client_with("", "http/1.1")
    }

    /// Builds a client that uses this proxy and offers `alpn`. `credentials` is empty or `name:token@`.
    pub(crate) fn build_client_with(&self, credentials: &str, alpn: &str) -> reqwest::Client {
        reqwest::Client::builder()
            .proxy(reqwest::Proxy::all(format!("http://{credentials}{}", self.address)).unwrap())
            .tls_backend_preconfigured(self.build_tls_config(&[alpn]))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(TEST_TIMEOUT)
            .build()
            .unwrap()
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- the proxy's log ---\n{}", self.log());
        }
    }
}
