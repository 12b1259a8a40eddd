//! The `[network]` table: the hosts and addresses that agents may connect to.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use base64::prelude::*;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;

use super::{PolicyDuration, SecretString};
use crate::{
    host::{Host, HostMap, HostPattern, HostPort, HostSet, HttpOrigin, address::classify_private_address},
    refusal::{Refusal, RefusalCode},
};

/// The `[network]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkPolicy {
    /// The hosts that are always blocked.
    pub denied_domains: HostSet,
    /// The hosts that remain reachable when `block_unknown` is set.
    pub allowed_domains: HostSet,
    /// Whether hosts outside `allowed_domains` are blocked.
    pub block_unknown: bool,
    /// The exceptions to the rule that blocks private addresses.
    pub allow_private: PrivateAddressAllowlist,
    /// The hosts whose connections are relayed without interception.
    pub tunnel: HostSet,
    /// PEM files with additional root certificates for upstream connections.
    pub extra_roots: Vec<PathBuf>,
    /// The proxy for outgoing connections. Secret resolution fills it from `parent_proxy_env` or `parent_proxy_file`.
    pub parent_proxy: Option<ParentProxy>,
    /// The environment variable that contains the parent proxy's URL.
    pub parent_proxy_env: Option<String>,
    /// The file that contains the parent proxy's URL.
    pub parent_proxy_file: Option<PathBuf>,
    /// How long a connection or request may transfer no data. Its total duration is not limited.
    pub idle_timeout: PolicyDuration,
    /// Fixed addresses that replace DNS resolution.
    pub hosts: HostMap<HostAddressOverride>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self {
            denied_domains: HostSet::default(),
            allowed_domains: HostSet::default(),
            block_unknown: false,
            allow_private: PrivateAddressAllowlist::default(),
            tunnel: HostSet::default(),
            extra_roots: Vec::new(),
            parent_proxy: None,
            parent_proxy_env: None,
            parent_proxy_file: None,
            idle_timeout: PolicyDuration::from_secs(3600),
            hosts: HostMap::default(),
        }
    }
}

impl NetworkPolicy {
    /// Applies the name-based rules, and returns a refusal if `host` is denied or not allowed.
    pub fn check_host(&self, host: &Host) -> Result<(), Refusal> {
        if self.denied_domains.matches_host(host) {
            return Err(RefusalCode::HostDenied.with_message(format!("The owner has denied {host}.")));
        }
        if self.block_unknown && !self.allowed_domains.matches_host(host) {
            return Err(RefusalCode::HostNotAllowed
                .with_message(format!("{host} is not among the hosts that the owner allows.")));
        }
        Ok(())
    }

    /// Returns whether requests to `origin` cross a public network without TLS to authenticate the server.
    pub fn is_spoofable(&self, origin: &HttpOrigin) -> bool {
        let host = origin.host();
        let is_private = matches!(host, Host::Ip(ip) if classify_private_address(*ip).is_some()) || host.is_localhost();
        !origin.is_tls && !is_private && !self.allow_private.hosts.matches_host(host) && self.hosts.get(host).is_none()
    }

    /// Applies the address-based rules to the `ip` that `host` resolved to. Returns a refusal if the address is denied,
    /// or is private and not in `allow_private`.
    pub fn check_address(&self, host: &Host, ip: IpAddr) -> Result<(), Refusal> {
        let ip = ip.to_canonical();
        if self.denied_domains.matches_host(&Host::Ip(ip)) {
            return Err(RefusalCode::HostDenied.with_message(format!("The owner has denied the address of {host}.")));
        }
        let PrivateAddressAllowlist { hosts, networks } = &self.allow_private;
        match classify_private_address(ip) {
            Some(kind) if !hosts.matches_host(host) && !networks.iter().any(|network| network.contains(&ip)) => {
                Err(RefusalCode::PrivateAddress
                    .with_message(format!("{host} has a {kind} address, which the owner has not allowed for agents.")))
            }
            _ => Ok(()),
        }
    }
}

/// The host names and CIDR ranges that are allowed to have private addresses.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Vec<PrivateAllowlistEntry>")]
pub struct PrivateAddressAllowlist {
    hosts: HostSet,
    networks: Vec<IpNet>,
}

impl PrivateAddressAllowlist {
    /// Returns the host patterns, followed by the CIDR ranges.
    pub fn patterns(&self) -> Vec<String> {
        self.hosts.list_patterns().into_iter().chain(self.networks.iter().map(IpNet::to_string)).collect()
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
enum PrivateAllowlistEntry {
    Hosts(HostPattern),
    Network(IpNet),
}

/// An invalid address in the `[network]` table.
#[derive(Debug, thiserror::Error)]
pub enum NetworkAddressError {
    /// An entry of `allow_private` is invalid.
    #[error("{} is neither a host, such as localhost, nor a CIDR, such as 10.0.0.0/8", quote_untrusted(.0))]
    AllowlistEntry(String),
    /// A value of `[network.hosts]` is invalid.
    #[error("{} is not an IP address with an optional port, such as 127.0.0.1:8443", quote_untrusted(.0))]
    HostOverride(String),
}

impl TryFrom<String> for PrivateAllowlistEntry {
    type Error = NetworkAddressError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match (text.trim().parse(), text.parse()) {
            (Ok(network), _) => Ok(Self::Network(network)),
            (_, Ok(HostPattern::HostAndSubdomains(Host::Ip(ip)))) => Ok(Self::Network(ip.into())),
            (_, Ok(pattern)) => Ok(Self::Hosts(pattern)),
            _ => Err(NetworkAddressError::AllowlistEntry(text)),
        }
    }
}

impl From<Vec<PrivateAllowlistEntry>> for PrivateAddressAllowlist {
    fn from(entries: Vec<PrivateAllowlistEntry>) -> Self {
        let mut hosts = Vec::new();
        let mut networks = Vec::new();
        for entry in entries {
            match entry {
                PrivateAllowlistEntry::Hosts(pattern) => hosts.push(pattern),
                PrivateAllowlistEntry::Network(network) => networks.push(network),
            }
        }
        Self { hosts: hosts.into(), networks }
    }
}

/// The `IP` or `IP:PORT` that `[network.hosts]` assigns to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostAddressOverride {
    ip: IpAddr,
    port: Option<u16>,
}

impl HostAddressOverride {
    /// Returns the address to connect to, using `requested_port` if the override has no port.
    pub fn to_socket_address(self, requested_port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, self.port.unwrap_or(requested_port))
    }
}

impl TryFrom<String> for HostAddressOverride {
    type Error = NetworkAddressError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match (text.trim().parse::<SocketAddr>(), text.trim().parse()) {
            (Ok(address), _) => Ok(Self { ip: address.ip(), port: Some(address.port()) }),
            (_, Ok(ip)) => Ok(Self { ip, port: None }),
            _ => Err(NetworkAddressError::HostOverride(text)),
        }
    }
}

/// The HTTP proxy through which sentinel makes outgoing connections.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ParentProxy {
    /// The proxy's host and port.
    pub endpoint: HostPort,
    /// The value of `Proxy-Authorization`.
    pub credentials: Option<SecretString>,
}

/// The text is not a proxy URL. The message never includes the text, which may contain a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a URL like http://user:password@proxy.example:3128")]
pub struct InvalidProxyUrl;

impl FromStr for ParentProxy {
    type Err = InvalidProxyUrl;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = url::Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http").ok_or(InvalidProxyUrl)?;
        let host = url.host_str().and_then(|host| host.parse().ok()).ok_or(InvalidProxyUrl)?;
        let credentials = encode_basic_credentials(&url);
        Ok(Self { endpoint: HostPort { host, port: url.port().unwrap_or(80) }, credentials })
    }
}

/// Returns the user name and password of `url` as a `Basic` header value, or `None` if it has no user name.
pub(super) fn encode_basic_credentials(url: &url::Url) -> Option<SecretString> {
    (!url.username().is_empty()).then(|| {
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        SecretString::new(format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>())))
    })
}

impl TryFrom<String> for ParentProxy {
    type Error = InvalidProxyUrl;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{parse_host, parse_policy};

    #[test]
    fn denied_domains_take_precedence() {
        let rules = "network = { block_unknown = true, allowed_domains = ['a.test'], denied_domains = ['x.a.test'] }";
        let network = parse_policy(rules).network;
        let get_refusal_code = |name| network.check_host(&parse_host(name)).err().map(|refusal| refusal.code);
        assert_eq!(get_refusal_code("y.a.test"), None);
        assert_eq!(get_refusal_code("X.a.test."), Some(RefusalCode::HostDenied));
        assert_eq!(get_refusal_code("b.test"), Some(RefusalCode::HostNotAllowed));
    }

    #[test]
    fn allows_private_addresses_by_name_or_range() {
        let rules = "network = { allow_private = ['db.test', '10.1.0.0/16', '::1'], denied_domains = ['10.1.9.9'] }";
        let network = parse_policy(rules).network;
        let get_refusal_code = |name, ip: &str| {
            network.check_address(&parse_host(name), ip.parse().unwrap()).err().map(|refusal| refusal.code)
        };
        assert_eq!(get_refusal_code("any.test", "8.8.8.8"), None);
        assert_eq!(get_refusal_code("db.test", "192.168.0.1"), None);
        assert_eq!(get_refusal_code("any.test", "::ffff:10.1.2.3"), None);
        assert_eq!(get_refusal_code("any.test", "::1"), None);
        assert_eq!(get_refusal_code("any.test", "10.2.0.1"), Some(RefusalCode::PrivateAddress));
        assert_eq!(get_refusal_code("any.test", "169.254.169.254"), Some(RefusalCode::PrivateAddress));
        assert_eq!(get_refusal_code("db.test", "10.1.9.9"), Some(RefusalCode::HostDenied));
    }
}
