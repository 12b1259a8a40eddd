//! `[ledger]`: the PostgreSQL database that several sentinel instances share. Its URL contains a password, so no
//! message includes it.
//!
//! The URL is validated here, when the policy loads, by the rules of the driver that later connects to it.

use std::{fmt, net::IpAddr, path::PathBuf, str::FromStr};

use percent_encoding::percent_decode_str;
use serde::Deserialize;

const DEFAULT_PORT: u16 = 5432;
const PERCENT_ENCODING_HINT: &str = "write any @, ? or % of a password as %40, %3F or %25";

/// The `[ledger]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LedgerConfig {
    /// The database's URL. It is filled from `url_env` or `url_file` when the policy is loaded.
    pub url: Option<LedgerUrl>,
    /// The environment variable that holds the URL.
    pub url_env: Option<String>,
    /// The file that holds the URL.
    pub url_file: Option<PathBuf>,
}

/// A validated PostgreSQL URL. It displays as its hosts and its database only.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct LedgerUrl {
    /// The server, the database and the credentials.
    pub connection: ConnectionParameters,
    /// Whether TLS is required. Otherwise it is not attempted, so that a network attacker cannot downgrade it.
    pub requires_tls: bool,
    /// A PEM file of certificates to trust besides the system's roots.
    pub root_certificates_file: Option<PathBuf>,
    /// Whether a server certificate that is itself in `root_certificates_file` must also name the host. Any other
    /// certificate always must.
    pub verify_pinned_host: bool,
}

/// The parts of a [`LedgerUrl`] other than its TLS settings.
#[derive(Clone, Default, PartialEq)]
pub struct ConnectionParameters {
    /// The URL without `sslmode` and `sslrootcert`, which the driver does not interpret as libpq does.
    driver_url: String,
    user: Option<String>,
    /// Host names, IP addresses and socket directories.
    hosts: Vec<String>,
    host_addresses: Vec<IpAddr>,
    ports: Vec<u16>,
    database: Option<String>,
    options: Option<String>,
}

/// The reason that a string is not a [`LedgerUrl`]. It never contains the password.
#[derive(Debug, thiserror::Error)]
pub enum LedgerUrlError {
    /// The scheme is not `postgres` or `postgresql`.
    #[error("expected a URL such as postgres://USER:PASSWORD@HOST/DATABASE")]
    UnsupportedScheme,
    /// A delimiter is missing or misplaced, or a part is not UTF-8.
    #[error("this is not a PostgreSQL URL; {PERCENT_ENCODING_HINT}")]
    InvalidSyntax,
    /// The query has a parameter with this name, which is not supported.
    #[error("this is not a PostgreSQL URL (unknown option `{0}`); {PERCENT_ENCODING_HINT}")]
    UnknownOption(String),
    /// The parameter with this name has an invalid value.
    #[error("this is not a PostgreSQL URL (invalid value for option `{0}`); {PERCENT_ENCODING_HINT}")]
    InvalidValue(String),
    /// The URL has no user or no host.
    #[error("the URL has to name a user and a host, as in postgres://USER:PASSWORD@HOST/DATABASE")]
    MissingUserOrHost,
    /// `sslmode` is not one of libpq's values.
    #[error("sslmode is either disable or verify-full")]
    InvalidSslMode,
}

impl LedgerUrl {
    /// Returns the URL for the driver, which includes the password.
    pub fn expose_driver_url(&self) -> &str {
        &self.connection.driver_url
    }

    /// Returns whether `other_url` names the same ledger, whatever its credentials are.
    pub fn is_same_ledger(&self, other_url: &Self) -> bool {
        self.to_string() == other_url.to_string() && self.connection.options == other_url.connection.options
    }
}

impl FromStr for LedgerUrl {
    type Err = LedgerUrlError;

    fn from_str(text: &str) -> Result<Self, LedgerUrlError> {
        let text = text.trim();
        let (base_url, query) = text.split_once('?').unwrap_or((text, ""));
        let Some(("postgres" | "postgresql", authority_and_path)) = base_url.split_once("://") else {
            return Err(LedgerUrlError::UnsupportedScheme);
        };
        // A password with an unescaped `@` or `?` would be split there, and its end shown as a host or an option.
        if base_url.matches('@').count() > 1 || (query.contains('@') && !base_url.contains('@')) {
            return Err(LedgerUrlError::InvalidSyntax);
        }

        let mut connection = ConnectionParameters::parse(authority_and_path)?;
        let mut ssl_mode = None;
        let mut root_certificates_file = None;
        let mut driver_pairs = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').ok_or(LedgerUrlError::InvalidSyntax)? {
                ("sslmode", value) => ssl_mode = Some(value),
                ("sslrootcert", "system") => {}
                ("sslrootcert", path) => {
                    root_certificates_file = Some(percent_decode_str(path).decode_utf8_lossy().as_ref().into());
                }
                (name, value) => {
                    connection.set_option(&percent_decode(name)?, percent_decode(value)?)?;
                    driver_pairs.push(pair);
                }
            }
        }
        connection.driver_url = format!("{base_url}?{}", driver_pairs.join("&"));
        if connection.hosts.is_empty() || connection.user.is_none() {
            return Err(LedgerUrlError::MissingUserOrHost);
        }

        let requires_tls = match ssl_mode {
            Some("disable") => false,
            None | Some("allow" | "prefer") => !connection.is_local() || root_certificates_file.is_some(),
            Some("require" | "verify-ca" | "verify-full") => true,
            Some(_) => return Err(LedgerUrlError::InvalidSslMode),
        };
        let verify_pinned_host = matches!(ssl_mode, None | Some("verify-full"));
        Ok(Self { connection, requires_tls, root_certificates_file, verify_pinned_host })
    }
}

impl ConnectionParameters {
    /// Parses `[USER[:PASSWORD]@][HOST[:PORT],...][/DATABASE]`.
    fn parse(text: &str) -> Result<Self, LedgerUrlError> {
        let mut parameters = Self::default();
        let mut remainder = text;
        if let Some((credentials, suffix)) = text.split_once('@') {
            parameters.user = Some(percent_decode(credentials.split(':').next().unwrap_or_default())?);
            remainder = suffix;
        }

        let (endpoints, database) = remainder.split_once('/').unwrap_or((remainder, ""));
        if !endpoints.is_empty() {
            for endpoint in endpoints.split(',') {
                let (host, port) = split_endpoint(endpoint).ok_or(LedgerUrlError::InvalidValue("host".into()))?;
                parameters.set_option("host", percent_decode(host)?)?;
                parameters.set_option("port", percent_decode(port)?)?;
            }
        }
        if !database.is_empty() {
            parameters.database = Some(percent_decode(database)?);
        }
        Ok(parameters)
    }

    /// Validates the option `name`, and stores `value` if it identifies the ledger.
    fn set_option(&mut self, name: &str, value: String) -> Result<(), LedgerUrlError> {
        let build_error = || LedgerUrlError::InvalidValue(name.to_owned());
        match name {
            "user" => self.user = Some(value),
            "dbname" => self.database = Some(value),
            "options" => self.options = Some(value),
            "host" => self.hosts.push(value),
            "hostaddr" => {
                for address in value.split(',') {
                    self.host_addresses.push(address.parse().map_err(|_| build_error())?);
                }
            }
            "port" => {
                for port in value.split(',') {
                    let port = if port.is_empty() { DEFAULT_PORT } else { port.parse().map_err(|_| build_error())? };
                    self.ports.push(port);
                }
            }
            _ if is_valid_driver_option(name, &value)? => {}
            _ => return Err(build_error()),
        }
        Ok(())
    }

    /// Returns whether every server is on this machine.
    fn is_local(&self) -> bool {
        let is_local_host = |host: &String| {
            host == "localhost" || host.starts_with('/') || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        self.hosts.iter().all(is_local_host) && self.host_addresses.iter().all(IpAddr::is_loopback)
    }
}

/// Returns whether `value` is valid for the option `name`, which only the driver interprets.
fn is_valid_driver_option(name: &str, value: &str) -> Result<bool, LedgerUrlError> {
    Ok(match name {
        "password" | "application_name" => true,
        "connect_timeout" | "tcp_user_timeout" | "keepalives_idle" | "keepalives_interval" => {
            value.parse::<i64>().is_ok()
        }
        "keepalives" => value.parse::<u64>().is_ok(),
        "keepalives_retries" => value.parse::<u32>().is_ok(),
        "sslnegotiation" => matches!(value, "postgres" | "direct"),
        "target_session_attrs" => matches!(value, "any" | "read-write" | "read-only"),
        "channel_binding" => matches!(value, "disable" | "prefer" | "require"),
        "load_balance_hosts" => matches!(value, "disable" | "random"),
        _ => return Err(LedgerUrlError::UnknownOption(name.to_owned())),
    })
}

/// Splits `HOST[:PORT]` or `[IPV6][:PORT]`. The port is empty if it is absent.
fn split_endpoint(endpoint: &str) -> Option<(&str, &str)> {
    let Some(bracketed) = endpoint.strip_prefix('[') else {
        return Some(endpoint.split_once(':').unwrap_or((endpoint, "")));
    };
    match bracketed.split_once(']')? {
        (host, "") => Some((host, "")),
        (host, suffix) => Some((host, suffix.strip_prefix(':')?)),
    }
}

fn percent_decode(text: &str) -> Result<String, LedgerUrlError> {
    percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| LedgerUrlError::InvalidSyntax)
}

impl TryFrom<String> for LedgerUrl {
    type Error = LedgerUrlError;

    fn try_from(text: String) -> Result<Self, LedgerUrlError> {
        text.parse()
    }
}

impl fmt::Display for LedgerUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ConnectionParameters { user, hosts, ports, database, .. } = &self.connection;
        let format_endpoint = |(index, host): (usize, &String)| {
            format!("{host}:{}", ports.get(index).or(ports.first()).unwrap_or(&DEFAULT_PORT))
        };
        let endpoints: Vec<_> = hosts.iter().enumerate().map(format_endpoint).collect();
        let database = database.as_deref().or(user.as_deref()).unwrap_or_default();
        write!(formatter, "postgres://{}/{database}", endpoints.join(","))
    }
}

impl fmt::Debug for LedgerUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requires_tls_for_remote_hosts_unless_disabled() {
        for (suffix, expected) in [
            ("db.example/ledger", true),
            ("db.example/ledger?sslmode=prefer", true),
            ("db.example/ledger?connect_timeout=3&sslmode=verify-full", true),
            ("localhost,db.example/ledger", true),
            ("localhost/ledger?host=db.example", true),
            ("localhost/ledger?hostaddr=192.0.2.1", true),
            ("localhost/ledger?sslrootcert=ca.pem", true),
            ("127.0.0.1/ledger?sslmode=require", true),
            ("db.example/ledger?sslmode=disable", false),
            ("127.0.0.1:6000/ledger", false),
            ("%2Frun%2Fpostgresql/ledger", false),
        ] {
            let url: LedgerUrl = format!("postgres://me:PRIVATE@{suffix}").parse().unwrap();
            assert_eq!(url.requires_tls, expected, "{suffix}");
            assert!(!format!("{url} {url:?}").contains("PRIVATE"));
        }
    }

    #[test]
    fn reports_error_without_password() {
        for (text, expected) in [
            ("mysql://me:PRIVATE@db/ledger", "expected a URL"),
            ("postgres://me:PRIVATE@db:port/ledger", "port"),
            ("postgres://me:PRIVATE@db/ledger?sslmode=on", "sslmode"),
            ("postgres://me:PRIVATE@db/ledger?colour=red", "colour"),
            ("postgres://db/ledger", "user"),
            ("postgres://me:x?PRIVATE=y@db/ledger", "%3F"),
            ("postgres://me:x@PRIVATE@db/ledger", "%40"),
        ] {
            let message = text.parse::<LedgerUrl>().unwrap_err().to_string();
            assert!(message.contains(expected) && !message.contains("PRIVATE"), "{message}");
        }
    }
}
