//! Checks that each installed HTTP client uses the proxy when it is given the variables of `sentinel env`.
//!
//! Each client requests a URL from an HTTPS origin on loopback. Only the proxy trusts that origin's certificate, so a
//! request that arrives must have gone through the proxy.

use std::{
    env, fs, io,
    net::Ipv4Addr,
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use sentinel_config::{ResolvedConfig, home::HomeDirectory};
use sentinel_net::ca::{CertificateAuthority, encode_pem};
use sentinel_proxy::{
    runtime::run_with_proxy,
    server::{ListenerConfig, ProxyServer, bind_listener},
};

use super::{Diagnostic, DiagnosticStatus, DoctorError};
use crate::{
    environment::{EnvironmentVariables, wrappers::find_program},
    setup::prepare_environment,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The exit code with which [`PYTHON_SCRIPT`] reports that a library is not installed.
const NOT_INSTALLED_EXIT_CODE: i32 = 77;
/// Variables that disable certificate verification, which would let a client reach the origin without the proxy.
const INSECURE_VARIABLES: [&str; 2] = ["NODE_TLS_REJECT_UNAUTHORIZED", "GIT_SSL_NO_VERIFY"];
const PROBE_POLICY: &str = "network = { allow_private = ['localhost'], extra_roots = ['seller.pem'] }";

/// Takes a module name, an expression that sends the request, and the URL.
const PYTHON_SCRIPT: &str = "import importlib, sys
try: library = importlib.import_module(sys.argv[1])
except ImportError: sys.exit(77)
url = sys.argv[3]
eval(sys.argv[2])";

/// A command that makes one HTTP client request a URL.
struct ClientProbe {
    name: &'static str,
    program: &'static str,
    /// The arguments that precede the URL.
    args: &'static [&'static str],
}

static CLIENT_PROBES: [ClientProbe; 8] = [
    ClientProbe { name: "curl", program: "curl", args: &["--disable", "--silent"] },
    ClientProbe { name: "git", program: "git", args: &["ls-remote"] },
    ClientProbe { name: "node fetch", program: "node", args: &["-e", "fetch(process.argv[1]).catch(() => {})"] },
    ClientProbe {
        name: "node https",
        program: "node",
        args: &["-e", "https.get(process.argv[1], () => process.exit()).on('error', () => {})"],
    },
    ClientProbe {
        name: "python urllib",
        program: "python3",
        args: &["-c", PYTHON_SCRIPT, "urllib.request", "library.urlopen(url)"],
    },
    ClientProbe {
        name: "python requests",
        program: "python3",
        args: &["-c", PYTHON_SCRIPT, "requests", "library.get(url)"],
    },
    // The official x402 client passes httpx an explicit transport, so this probe does too.
    ClientProbe {
        name: "python httpx",
        program: "python3",
        args: &["-c", PYTHON_SCRIPT, "httpx", "library.Client(transport=library.HTTPTransport()).get(url)"],
    },
    ClientProbe { name: "deno", program: "deno", args: &["eval", "await fetch(Deno.args[0])"] },
];

/// An HTTPS server on loopback that records the paths of the requests it receives.
pub trait ProbeOrigin: Send + Sync + 'static {
    /// Returns the port on which the server listens.
    fn port(&self) -> u16;

    /// Returns whether the server has received a request whose path starts with `path_prefix`.
    fn has_received_request(&self, path_prefix: &str) -> bool;
}

/// Runs every installed client concurrently through a temporary proxy, and returns a diagnostic for each.
///
/// `start_origin` must start a server whose certificates are issued by the CA that it is given.
pub fn probe_http_clients<O: ProbeOrigin>(
    start_origin: impl AsyncFnOnce(CertificateAuthority) -> io::Result<Arc<O>>,
) -> Result<Vec<Diagnostic>, DoctorError> {
    let directory = tempfile::tempdir()?;
    let home = HomeDirectory::locate(Some(directory.path().to_owned()))?;
    let origin_ca = CertificateAuthority::new_ephemeral()?;
    fs::write(directory.path().join("seller.pem"), encode_pem(origin_ca.certificates()))?;
    let policy_file = home.resolve_policy_file(None);
    fs::write(&policy_file.path, PROBE_POLICY)?;
    // `extra_roots` stays empty here, so that the clients' trust store does not include the origin's CA.
    let client_config = ResolvedConfig { policy: policy_file.load_policy()?, ..ResolvedConfig::default() };

    let proxy = ProxyServer::open(&home, policy_file)?;
    run_with_proxy(&proxy, async {
        let origin = start_origin(origin_ca).await?;
        let listener = bind_listener((Ipv4Addr::LOCALHOST, 0).into())?;
        let environment = prepare_environment(&home, &proxy.ca.current(), &client_config, listener.local_addr()?)?;
        tokio::spawn(proxy.clone().serve(listener, ListenerConfig::default()));
        Ok(run_installed_probes(origin, environment.build_variables()).await?)
    })
}

async fn run_installed_probes(
    origin: Arc<impl ProbeOrigin>,
    variables: EnvironmentVariables,
) -> io::Result<Vec<Diagnostic>> {
    let mut tasks = Vec::new();
    for (index, probe) in CLIENT_PROBES.iter().enumerate() {
        if find_program(probe.program).is_none() {
            continue;
        }
        let origin = origin.clone();
        let variables = variables.clone();
        tasks.push(tokio::task::spawn_blocking(move || probe.run(&*origin, &format!("/probe{index}/"), &variables)));
    }

    let mut diagnostics = Vec::new();
    for task in tasks {
        diagnostics.extend(task.await?);
    }
    Ok(diagnostics)
}

impl ClientProbe {
    /// Requests `path` from `origin`. Returns `None` if the client's library is not installed.
    fn run(&self, origin: &impl ProbeOrigin, path: &str, variables: &EnvironmentVariables) -> Option<Diagnostic> {
        let url = format!("https://localhost:{}{path}", origin.port());
        if self.run_client(&url, variables) == Some(NOT_INSTALLED_EXIT_CODE) {
            return None;
        }
        Some(if origin.has_received_request(path) {
            Diagnostic::new(self.name, DiagnosticStatus::Ok, "goes through the proxy")
        } else {
            Diagnostic::new(self.name, DiagnosticStatus::Fail, "ignores the proxy environment variables")
        })
    }

    /// Returns the client's exit code, or `None` if it cannot be started or exceeds [`PROBE_TIMEOUT`].
    fn run_client(&self, url: &str, variables: &EnvironmentVariables) -> Option<i32> {
        let inherited_variables =
            env::vars_os().filter(|(name, _)| !INSECURE_VARIABLES.iter().any(|insecure_name| name == insecure_name));
        let mut child = Command::new(self.program)
            .args(self.args)
            .arg(url)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .current_dir("/")
            .env_clear()
            .envs(inherited_variables)
            .envs(variables.iter().cloned())
            .spawn()
            .ok()?;

        let start_time = Instant::now();
        while child.try_wait().ok()?.is_none() && start_time.elapsed() < PROBE_TIMEOUT {
            thread::sleep(EXIT_POLL_INTERVAL);
        }
        let _ = child.kill();
        child.wait().ok()?.code()
    }
}
