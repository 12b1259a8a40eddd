//! Locates and configures the proxies that are compared.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{Args, harness::BenchHarness, origin::Origin};

/// How many host rules the `loaded` configuration has.
const HOST_RULE_COUNT: usize = 10_000;
/// The directories outside `PATH` in which distributions install servers and their helper programs.
const SYSTEM_DIRECTORIES: [&str; 5] =
    ["/usr/sbin", "/usr/local/sbin", "/usr/lib/squid", "/usr/lib64/squid", "/usr/libexec/squid"];

/// A proxy implementation, or a configuration of sentinel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProxyKind {
    Sentinel,
    /// Sentinel with telemetry on and many host rules.
    Loaded,
    Hudsucker,
    Nginx,
    Squid,
    Mitmproxy,
}

/// An installed proxy. `name` is its column heading in the report.
#[derive(Clone)]
pub(crate) struct Proxy {
    pub name: &'static str,
    pub kind: ProxyKind,
    pub program: PathBuf,
}

/// Returns the installed proxies that `args` selects. Fails if a requested proxy is unknown or not installed.
pub(crate) fn select_proxies(args: &Args) -> Result<Vec<Proxy>> {
    let canonicalize = |path: &Path| path.canonicalize().with_context(|| format!("cannot find {}", path.display()));
    let candidates = [
        ("sentinel", ProxyKind::Sentinel, Some(canonicalize(&args.sentinel)?)),
        ("other", ProxyKind::Sentinel, args.other.as_deref().map(canonicalize).transpose()?),
        ("loaded", ProxyKind::Loaded, Some(canonicalize(&args.sentinel)?)),
        ("hudsucker", ProxyKind::Hudsucker, find_program("hudsucker-peer")),
        ("nginx", ProxyKind::Nginx, find_program("nginx")),
        ("squid", ProxyKind::Squid, find_program("security_file_certgen").and(find_program("squid"))),
        ("mitmproxy", ProxyKind::Mitmproxy, find_program("mitmdump")),
    ];
    let mut proxies: Vec<_> = candidates
        .into_iter()
        .filter_map(|(name, kind, program)| Some(Proxy { name, kind, program: program? }))
        .collect();
    for name in &args.proxies {
        ensure!(proxies.iter().any(|proxy| proxy.name == name), "{name} is unknown or not installed");
    }
    let is_selected = |name| args.proxies.is_empty() || args.proxies.iter().any(|selected| selected == name);
    proxies.retain(|proxy| proxy.name == "other" || is_selected(proxy.name));
    Ok(proxies)
}

/// Searches `PATH` and [`SYSTEM_DIRECTORIES`] for `program`.
fn find_program(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(SYSTEM_DIRECTORIES.map(PathBuf::from));
    directories.map(|directory| directory.join(program)).find(|file| file.is_file())
}

impl Proxy {
    /// Writes the configuration for listening on `port` into `directory`, and returns the proxy's command-line
    /// arguments. All proxies sign with the same P-256 CA.
    pub(crate) fn write_config(
        &self,
        harness: &BenchHarness,
        directory: &Path,
        port: u16,
        origin: &Origin,
        allows_payments: bool,
    ) -> Result<Vec<String>> {
        let expand_placeholders = |text: &str| {
            let text = text.replace("{directory}", &directory.to_string_lossy()).replace("{port}", &port.to_string());
            text.replace("{origin}", &origin.address.to_string())
        };
        let write_file = |name: &str, text: &str| fs::write(directory.join(name), expand_placeholders(text));
        let certificate = harness.proxy_ca.certificate_pem();
        let key = harness.proxy_ca.key_pem();
        write_file("ca.pem", &certificate)?;
        write_file("ca.key", &key)?;
        write_file("origin.pem", &harness.origin_ca.certificate_pem())?;
        write_file("openssl.cnf", include_str!("openssl.cnf"))?;
        let arguments = match self.kind {
            ProxyKind::Sentinel | ProxyKind::Loaded => {
                write_file("sentinel.toml", &build_policy(self.kind == ProxyKind::Loaded, allows_payments))?;
                "--home {directory} proxy --listen 127.0.0.1:{port}"
            }
            ProxyKind::Hudsucker => "{port} {directory}/origin.pem {directory}/ca.pem {directory}/ca.key",
            ProxyKind::Nginx => {
                let (leaf, key) = harness.proxy_ca.issue_leaf(&origin.host)?;
                write_file("leaf.pem", &leaf.pem())?;
                write_file("leaf.key", &key.serialize_pem())?;
                write_file("nginx.conf", include_str!("nginx.conf"))?;
                "-e stderr -p {directory} -c {directory}/nginx.conf"
            }
            ProxyKind::Squid => {
                let helper = find_program("security_file_certgen").context("Squid's certificate helper is missing")?;
                write_file("squid.conf", &include_str!("squid.conf").replace("{certgen}", &helper.to_string_lossy()))?;
                write_file("hosts", "127.0.0.1 localhost\n")?;
                "-N -d0 -n bench{port} -f {directory}/squid.conf"
            }
            ProxyKind::Mitmproxy => {
                write_file("mitmproxy-ca.pem", &(key + &certificate))?;
                "-q --listen-host 127.0.0.1 --listen-port {port} --set confdir={directory} --set onboarding=false \
                 --set stream_large_bodies=1 --set ssl_verify_upstream_trusted_ca={directory}/origin.pem"
            }
        };
        Ok(arguments.split_whitespace().map(expand_placeholders).collect())
    }
}

/// Returns a policy that differs from the default by permitting the loopback origins. `is_loaded` adds telemetry and
/// host rules, and `allows_payments` adds a budget for the paid workloads.
fn build_policy(is_loaded: bool, allows_payments: bool) -> String {
    let mut policy = "network.allow_private = ['localhost', '127.0.0.0/8']\n".to_owned();
    policy += "network.extra_roots = ['origin.pem']\n";
    if allows_payments {
        policy += "payments.trusted_domains = ['localhost']\npayments.max_daily = 1000000\n";
    }
    if is_loaded {
        for list in ["network", "payments"] {
            let hosts: Vec<_> = (0..HOST_RULE_COUNT / 2).map(|number| format!("{list}-{number}.example")).collect();
            policy += &format!("{list}.denied_domains = {hosts:?}\n");
        }
        policy += "telemetry.enabled = true\n";
    }
    policy
}
