//! The environment variables that send a program's traffic through the proxy and make it trust the CA.

pub mod files;
pub mod wrappers;

use std::{
    env,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sentinel_config::home::CA_BUNDLE_FILE_NAME;
use sentinel_core::policy::{AgentName, NetworkPolicy};
use serde::{Deserialize, Serialize};

/// The loopback names, in `NO_PROXY` syntax, at which an agent reaches the servers that it starts.
pub const LOOPBACK_HOSTS: &str = "localhost,127.0.0.1,::1";

const PROXY_VARIABLES: [&str; 10] = [
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "ALL_PROXY",
    "all_proxy",
    "grpc_proxy",
    "npm_config_proxy",
    "npm_config_https_proxy",
    "CARGO_HTTP_PROXY",
];
const NO_PROXY_VARIABLES: [&str; 4] = ["NO_PROXY", "no_proxy", "no_grpc_proxy", "npm_config_noproxy"];
/// The variables from which tools read the path of their CA certificates.
/// All but `NODE_EXTRA_CA_CERTS` replace the trust store, so each names the full bundle.
const CA_VARIABLES: [&str; 14] = [
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "npm_config_cafile",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "CODEX_CA_CERTIFICATE",
];

/// The variable that holds `TOKEN@IP:PORT` of the control server inside a run.
pub(crate) const RUN_VARIABLE: &str = "SENTINEL_RUN";

/// The names and values of environment variables.
pub type EnvironmentVariables = Vec<(&'static str, String)>;

/// The settings from which an agent's environment variables are built.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProxyEnvironment {
    /// The address on which the proxy listens.
    #[serde(rename = "proxy")]
    pub proxy_address: SocketAddr,
    /// The user name in the proxy URL.
    pub agent: AgentName,
    /// The password in the proxy URL. Without one, the URL has no credentials.
    pub token: Option<String>,
    /// The value of `NO_PROXY`.
    pub no_proxy: String,
    /// The directory that [`files::write_public_files`] populated.
    #[serde(rename = "public")]
    pub public_directory: PathBuf,
    /// The address of the control server, inside a run.
    #[serde(rename = "control")]
    pub control_address: Option<SocketAddr>,
}

impl ProxyEnvironment {
    pub(crate) fn with_token(&self, token: Option<String>) -> Self {
        Self { token, ..self.clone() }
    }

    /// Returns the variables to set. A list variable, such as `PYTHONPATH`, keeps this process's entries.
    pub fn build_variables(&self) -> EnvironmentVariables {
        let get_public_path = |name| self.public_directory.join(name).to_string_lossy().into_owned();
        let proxy_url = self.build_proxy_url();
        let bundle_path = get_public_path(CA_BUNDLE_FILE_NAME);
        let escaped_shim_path = get_public_path(files::NODE_SHIM_PATH).replace('\\', r"\\").replace('"', "\\\"");

        let mut variables = Vec::new();
        variables.extend(PROXY_VARIABLES.map(|name| (name, proxy_url.clone())));
        variables.extend(NO_PROXY_VARIABLES.map(|name| (name, self.no_proxy.clone())));
        variables.extend(CA_VARIABLES.map(|name| (name, bundle_path.clone())));
        variables.extend([
            ("NODE_USE_ENV_PROXY", "1".into()),
            // Some releases of git hang in a large push over HTTP/2, which sentinel offers for every host.
            prepend_to_variable("GIT_CONFIG_PARAMETERS", "'http.version=HTTP/1.1'".into(), ' '),
            prepend_to_variable("NODE_OPTIONS", format!("--require \"{escaped_shim_path}\""), ' '),
            prepend_to_variable("PYTHONPATH", get_public_path(files::PYTHON_SHIM_DIRECTORY), ':'),
        ]);
        if let Some(control_address) = self.control_address {
            let token = self.token.as_deref().unwrap_or_default();
            variables.push((RUN_VARIABLE, format!("{token}@{control_address}")));
        }
        variables
    }

    fn build_proxy_url(&self) -> String {
        let mut address = self.proxy_address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        match &self.token {
            Some(token) => format!("http://{}:{}@{address}", self.agent, utf8_percent_encode(token, NON_ALPHANUMERIC)),
            None => format!("http://{address}"),
        }
    }
}

/// Returns the list variable `name` with `entry` added at the front, unless it already contains `entry`.
fn prepend_to_variable(name: &'static str, entry: String, separator: char) -> (&'static str, String) {
    let current = env::var(name).unwrap_or_default();
    let value = if current.contains(&entry) {
        current
    } else if current.is_empty() {
        entry
    } else {
        format!("{entry}{separator}{current}")
    };
    (name, value)
}

/// Returns the value of `NO_PROXY` for an agent that shares the owner's loopback interface.
///
/// A loopback name that `network` allows is omitted, because it may be a seller whose payments must be metered.
pub fn build_no_proxy(network: &NetworkPolicy) -> String {
    let addresses: [IpAddr; 3] = [Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let is_denied_by_policy = |(name, ip): &(&str, IpAddr)| {
        name.parse().is_ok_and(|host| network.check_address(&host, *ip).is_err() && network.hosts.get(&host).is_none())
    };
    let hosts = LOOPBACK_HOSTS.split(',').zip(addresses).filter(is_denied_by_policy);
    hosts.map(|(name, _)| name).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use sentinel_core::testing::parse_policy;

    use super::*;

    #[test]
    fn loopback_bypasses_proxy_unless_policy_allows_it() {
        assert_eq!(build_no_proxy(&parse_policy("").network), LOOPBACK_HOSTS);
        assert_eq!(build_no_proxy(&parse_policy("network.allow_private = ['localhost']").network), "127.0.0.1,::1");
        assert_eq!(build_no_proxy(&parse_policy("network.allow_private = ['127.0.0.0/8']").network), "::1");
    }

    #[test]
    fn proxy_url_percent_encodes_token() {
        let environment = ProxyEnvironment {
            proxy_address: "0.0.0.0:1".parse().unwrap(),
            agent: AgentName::default(),
            token: Some("p@evil/#".into()),
            no_proxy: String::new(),
            public_directory: PathBuf::new(),
            control_address: None,
        };
        assert_eq!(environment.build_proxy_url(), "http://default:p%40evil%2F%23@127.0.0.1:1");
    }
}
