//! Hosts and origins, normalized when they are parsed so that every rule compares the same form.

pub mod address;
mod pattern;

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
    sync::Arc,
};

use sentinel_util::{localhost::is_exact_localhost, text::quote_untrusted};
use serde::{Deserialize, Serialize};

pub use self::pattern::{HostMap, HostPattern, HostSet};

/// The maximum length of a DNS name.
const MAX_NAME_BYTES: usize = 253;

/// A name in lower-case ASCII without a trailing dot, or an IP address in its canonical form.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Host {
    /// A DNS name, in Punycode if it is internationalized.
    Name(Arc<str>),
    /// An IP address. An IPv4-mapped IPv6 address is stored as IPv4.
    Ip(IpAddr),
}

/// An error in parsing a host or an authority. Each variant holds the quoted input.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    /// The input is neither a host name nor an IP address.
    #[error("{0} is not a host name or IP address; write it like api.example.com, with no scheme, port or path")]
    Invalid(String),
    /// The input is not of the form `host:port`.
    #[error("{0} is not a host and port, such as example.com:443")]
    InvalidAuthority(String),
}

impl Host {
    /// Returns whether the host is `localhost`, `127.0.0.1` or `::1`. A subdomain of `localhost` does not match.
    pub fn is_localhost(&self) -> bool {
        match self {
            Self::Name(name) => is_exact_localhost(name),
            Self::Ip(ip) => *ip == Ipv4Addr::LOCALHOST || *ip == Ipv6Addr::LOCALHOST,
        }
    }

    /// Like [`is_localhost`](Self::is_localhost), but also matches the rest of `127.0.0.0/8`.
    pub fn is_loopback(&self) -> bool {
        self.is_localhost() || matches!(self, Self::Ip(ip) if ip.is_loopback())
    }
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let build_error = || HostError::Invalid(quote_untrusted(text));
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Ip(ip.to_canonical()));
        }
        // The URL standard's parser converts `0x7f.1` and `2130706433` to the same addresses that resolvers do.
        match url::Host::parse(text).map_err(|_| build_error())? {
            url::Host::Ipv4(ip) => Ok(Self::Ip(ip.into())),
            url::Host::Ipv6(ip) => Ok(Self::Ip(ip.to_canonical())),
            url::Host::Domain(name) => {
                let name = name.trim_suffix('.');
                let is_valid_label = |label: &str| {
                    !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
                };
                if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_valid_label) {
                    return Err(build_error());
                }
                Ok(Self::Name(name.into()))
            }
        }
    }
}

impl TryFrom<String> for Host {
    type Error = HostError;

    fn try_from(text: String) -> Result<Self, HostError> {
        text.parse()
    }
}

impl From<Host> for String {
    fn from(host: Host) -> Self {
        host.to_string()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

/// The destination of a TCP connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// The host name or IP address.
    pub host: Host,
    /// The TCP port.
    pub port: u16,
}

impl HostPort {
    /// Parses `authority` as `host:port`. The port may be omitted if there is a `default_port`.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, HostError> {
        let build_error = || HostError::InvalidAuthority(quote_untrusted(authority));
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, "")) => (host, default_port),
            Some((host, port)) if !port.ends_with(']') => (host, port.parse().ok()),
            _ => (authority, default_port),
        };
        if host.contains(':') && !host.starts_with('[') {
            return Err(build_error());
        }
        Ok(Self { host: host.parse().map_err(|_| build_error())?, port: port.ok_or_else(build_error)? })
    }
}

impl FromStr for HostPort {
    type Err = HostError;

    fn from_str(authority: &str) -> Result<Self, HostError> {
        Self::parse(authority, None)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

/// The scheme, host and port of an HTTP server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HttpOrigin {
    /// The host and port.
    pub endpoint: HostPort,
    /// Whether the scheme is `https`.
    pub is_tls: bool,
}

impl HttpOrigin {
    /// Returns the host.
    pub fn host(&self) -> &Host {
        &self.endpoint.host
    }

    /// Returns `https` or `http`.
    pub fn scheme(&self) -> &'static str {
        if self.is_tls { "https" } else { "http" }
    }

    /// Returns the default port of `https` if `is_tls`, and otherwise that of `http`.
    pub fn default_port(is_tls: bool) -> u16 {
        if is_tls { 443 } else { 80 }
    }

    /// Returns `host:port`, or only the host if the port is the scheme's default.
    pub fn authority(&self) -> String {
        let mut authority = self.endpoint.to_string();
        if self.endpoint.port == Self::default_port(self.is_tls) {
            authority.truncate(authority.rfind(':').expect("an endpoint prints its port"));
        }
        authority
    }
}

impl fmt::Display for HttpOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_host;

    #[test]
    fn normalizes_equivalent_host_forms() {
        for (input, expected) in [
            ("API.Example.COM.", "api.example.com"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("ｅxample。com。", "example.com"),
            ("_svc.a_b.example", "_svc.a_b.example"),
            ("0x7f.1", "127.0.0.1"),
            ("2130706433", "127.0.0.1"),
            ("[::FFFF:7f00:1]", "127.0.0.1"),
            ("[0:0::1]", "::1"),
        ] {
            assert_eq!(parse_host(input).to_string(), expected);
        }
    }

    #[test]
    fn rejects_invalid_hosts() {
        for input in ["", ".", "a..b", "example.com..", "a b", "https://a.com", "a.com:443", "a.com/x", "u@a.com", "*"]
        {
            assert!(input.parse::<Host>().is_err(), "{input}");
        }
        assert!("a.".repeat(128).parse::<Host>().is_err());
    }

    #[test]
    fn parses_explicit_or_default_port() {
        let parse = |text| HostPort::parse(text, Some(443)).map(|endpoint| endpoint.to_string()).ok();
        assert_eq!(parse("A.com").as_deref(), Some("a.com:443"));
        assert_eq!(parse("[::1]").as_deref(), Some("[::1]:443"));
        assert_eq!(parse("[::1]:8").as_deref(), Some("[::1]:8"));
        for text in ["a.com:70000", "a.com:x", "::1:8", "u:p@a.com:1"] {
            assert_eq!(parse(text), None, "{text}");
        }
        assert!("a.com".parse::<HostPort>().is_err());
    }
}
