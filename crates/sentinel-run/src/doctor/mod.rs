//! Diagnoses an installation, for `sentinel doctor`: the policy, the CA, the ledger, the port and the sandbox.

mod client_probes;

use std::{
    env, fs, io,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::Duration,
};

use jiff::Timestamp;
use sentinel_config::{ConfigError, PolicyFile, home::HomeDirectory};
use sentinel_core::{host::Host, policy::collect_warnings};
use sentinel_ledger::{
    Durability, LedgerError, LedgerLocation, LedgerStore,
    totals::{TotalScope, to_utc_date},
};
use sentinel_net::ca::{CaError, CertificateAuthority};
use sentinel_proxy::server::ProxyOpenError;
use sentinel_util::error::format_error_chain;
use serde::Serialize;

pub use self::client_probes::{ProbeOrigin, probe_http_clients};

const GROUP_AND_OTHER_PERMISSIONS: u32 = 0o077;
const PORT_READ_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PORT_RESPONSE_BYTES: u64 = 4096;

/// The result of one diagnostic check.
#[derive(Serialize)]
pub struct Diagnostic {
    /// The name of the check.
    pub check: &'static str,
    /// Whether the check passed.
    pub status: DiagnosticStatus,
    /// What the check found.
    pub detail: String,
}

impl Diagnostic {
    fn new(check: &'static str, status: DiagnosticStatus, detail: impl Into<String>) -> Self {
        Self { check, status, detail: detail.into() }
    }

    /// Converts the `result` of a check. The detail of a failure includes every source of the error.
    fn from_result(check: &'static str, result: Result<String, DoctorError>) -> Self {
        match result {
            Ok(detail) => Self::new(check, DiagnosticStatus::Ok, detail),
            Err(error) => Self::new(check, DiagnosticStatus::Fail, format_error_chain(&error)),
        }
    }
}

/// The severity of a [`Diagnostic`].
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DiagnosticStatus {
    /// The check passed.
    Ok,
    /// Sentinel works, but the finding deserves attention.
    Warn,
    /// The check failed.
    Fail,
}

/// An error that fails a check, or that prevents the client probes from running.
#[derive(Debug, thiserror::Error)]
pub enum DoctorError {
    /// Other users have access to the CA key at the given path.
    #[error("other users may read {}; set its mode to 600", .0.display())]
    ExposedCaKey(PathBuf),
    /// The ledger failed its integrity check.
    #[error("{location} is damaged: {detail}")]
    CorruptLedger {
        /// The ledger's file or database.
        location: String,
        /// What the integrity check reported.
        detail: String,
    },
    /// The home or the policy cannot be read or written.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A certificate authority cannot be opened or created.
    #[error(transparent)]
    Ca(#[from] CaError),
    /// The ledger cannot be read or written.
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    /// The temporary proxy cannot be started.
    #[error(transparent)]
    Proxy(#[from] ProxyOpenError),
    /// A file or socket operation failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Checks `policy_file`, the CA and the ledger of `home`, the availability of `proxy_address`, sandbox support, and the
/// inherited `NO_PROXY` variable.
pub fn check_installation(
    home: &HomeDirectory,
    policy_file: &PolicyFile,
    proxy_address: SocketAddr,
) -> Vec<Diagnostic> {
    let mut diagnostics = check_policy(policy_file);
    diagnostics.push(Diagnostic::from_result("ca", check_ca(home)));
    diagnostics.push(Diagnostic::from_result("ledger", check_ledger(home, policy_file)));
    diagnostics.push(check_port(proxy_address));
    diagnostics.push(check_sandbox_support());
    diagnostics.extend(check_no_proxy_variable());
    diagnostics
}

fn check_policy(policy_file: &PolicyFile) -> Vec<Diagnostic> {
    let policy = match policy_file.load_config() {
        Ok(config) => config.policy,
        Err(error) => return vec![Diagnostic::new("policy", DiagnosticStatus::Fail, format_error_chain(&error))],
    };
    let source = if policy_file.path.exists() { policy_file.path.display().to_string() } else { "the defaults".into() };
    let summary = format!("{source}: {} USD a day", policy.payments.max_daily);
    let mut diagnostics = vec![Diagnostic::new("policy", DiagnosticStatus::Ok, summary)];
    for warning in collect_warnings(&policy) {
        diagnostics.push(Diagnostic::new("policy", DiagnosticStatus::Warn, warning));
    }
    diagnostics
}

fn check_ca(home: &HomeDirectory) -> Result<String, DoctorError> {
    home.initialize()?;
    CertificateAuthority::open(home)?;
    let key_path = home.ca_key_path();
    if fs::metadata(&key_path)?.permissions().mode() & GROUP_AND_OTHER_PERMISSIONS != 0 {
        return Err(DoctorError::ExposedCaKey(key_path));
    }
    Ok(home.ca_certificate_path().display().to_string())
}

fn check_ledger(home: &HomeDirectory, policy_file: &PolicyFile) -> Result<String, DoctorError> {
    home.initialize()?;
    let location = LedgerLocation::from_policy(home, policy_file)?;
    let mut store = LedgerStore::open(&location)?;
    let (corruption, daily_total) = store.read(|transaction| {
        Ok((transaction.check_integrity()?, transaction.get_total(TotalScope::All, to_utc_date(Timestamp::now()))?))
    })?;
    if let Some(detail) = corruption {
        store.close();
        return Err(DoctorError::CorruptLedger { location: location.to_string(), detail });
    }

    // An empty transaction shows that the ledger is writable.
    store.write(Durability::Synced, |_| Ok(()))?;
    store.close();
    Ok(format!("{location}: intact and writable, with {} USD spent today", daily_total.usd))
}

fn check_port(address: SocketAddr) -> Diagnostic {
    match TcpListener::bind(address) {
        Ok(_) => Diagnostic::new("port", DiagnosticStatus::Ok, format!("{address} is free")),
        Err(_) if is_sentinel_listening(address).unwrap_or(false) => {
            Diagnostic::new("port", DiagnosticStatus::Ok, format!("sentinel is listening on {address}"))
        }
        Err(error) => {
            let detail = format!("{address}: {error}; give `sentinel proxy` another with --listen");
            Diagnostic::new("port", DiagnosticStatus::Warn, detail)
        }
    }
}

/// Sends a request that is not a proxy request, which sentinel rejects with a `sentinel-error` header.
fn is_sentinel_listening(address: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PORT_READ_TIMEOUT))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut response = String::new();
    stream.take(MAX_PORT_RESPONSE_BYTES).read_to_string(&mut response)?;
    Ok(response.contains("sentinel-error"))
}

fn check_sandbox_support() -> Diagnostic {
    match sentinel_sandbox::probe_sandbox_support() {
        Ok(()) => Diagnostic::new("confinement", DiagnosticStatus::Ok, "`sentinel run` can sandbox an agent here"),
        Err(error) => Diagnostic::new(
            "confinement",
            DiagnosticStatus::Warn,
            format!("{error}. {}", error.hint().unwrap_or_default()),
        ),
    }
}

/// Returns a warning if the inherited `NO_PROXY` exempts a host other than loopback from the proxy.
fn check_no_proxy_variable() -> Option<Diagnostic> {
    let entries = ["NO_PROXY", "no_proxy"].map(|name| env::var(name).unwrap_or_default()).join(",");
    let exempt_host = entries
        .split(',')
        .map(str::trim)
        .find(|entry| !entry.is_empty() && !entry.parse().is_ok_and(|host: Host| host.is_localhost()))?;
    let detail = format!(
        "this shell lists {exempt_host}, which bypasses the budget unless `sentinel env` or `run` resets the variable"
    );
    Some(Diagnostic::new("NO_PROXY", DiagnosticStatus::Warn, detail))
}
