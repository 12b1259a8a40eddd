//! A blocking connection to PostgreSQL, and the conversion of the values that it sends and receives.

use std::{error::Error, thread, time::Duration};

use bytes::BytesMut;
use rusqlite::types::ValueRef;
use rustls::pki_types::CertificateDer;
use sentinel_config::{parse_certificates, read_text};
use sentinel_core::policy::LedgerUrl;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_postgres::{
    Client, Config,
    config::SslMode,
    types::{FromSql, IsNull, ToSql, Type, to_sql_checked},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::build_client_config;
use crate::{
    SqlError, SqlResult,
    sql::{SqlType, SqlValue},
};

/// The timeout for each host, unless the URL sets `connect_timeout`.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_APPLICATION_NAME: &str = "sentinel";

pub(super) struct PgConnection {
    pub(super) client: Client,
    /// The `application_name` of the startup message.
    pub(super) application_name: String,
    runtime: PgRuntime,
}

impl PgConnection {
    pub(super) fn connect(url: &LedgerUrl) -> SqlResult<Self> {
        let tls = MakeRustlsConnect::new(build_client_config(load_root_certificates(url)?, url.verify_pinned_host));
        let mut config = build_driver_config(url)?;
        let application_name = config.get_application_name().unwrap_or(DEFAULT_APPLICATION_NAME).to_owned();
        // Each host has its own timeout, so that an unreachable one leaves time for the next.
        let host_timeout = config.get_connect_timeout().copied().unwrap_or(DEFAULT_CONNECT_TIMEOUT);
        let total_timeout = host_timeout.saturating_mul(config.get_hosts().len() as u32);
        config.application_name(&application_name).connect_timeout(host_timeout);

        let runtime = PgRuntime::new()?;
        let client = runtime.block_on(total_timeout, async {
            let (client, connection) = config.connect(tls).await?;
            tokio::spawn(connection);
            Ok(client)
        })?;
        Ok(Self { client, application_name, runtime })
    }

    /// Drives the connection until `future` completes. Fails with [`SqlError::Unreachable`] after `timeout`.
    pub(super) fn block_on<T: Send>(
        &self,
        timeout: Duration,
        future: impl Future<Output = SqlResult<T>> + Send,
    ) -> SqlResult<T> {
        self.runtime.block_on(timeout, future)
    }
}

/// TLS is either required or disabled, so that a network attacker cannot downgrade it.
fn build_driver_config(url: &LedgerUrl) -> SqlResult<Config> {
    let mut config: Config = url.expose_driver_url().parse()?;
    config.ssl_mode(if url.requires_tls { SslMode::Require } else { SslMode::Disable });
    Ok(config)
}

fn load_root_certificates(url: &LedgerUrl) -> SqlResult<Vec<CertificateDer<'static>>> {
    let Some(path) = &url.root_certificates_file else { return Ok(Vec::new()) };
    let build_error = |cause: String| SqlError::Unreachable(format!("sslrootcert {}: {cause}", path.display()));
    let pem = read_text(path).map_err(|cause| build_error(cause.to_string()))?;
    parse_certificates(&pem).map_err(|cause| build_error(format!("it {cause}")))
}

/// Performs the connection's I/O on the caller's thread, and only while the caller waits.
struct PgRuntime(Option<Runtime>);

impl PgRuntime {
    fn new() -> SqlResult<Self> {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => Ok(Self(Some(runtime))),
            Err(error) => Err(SqlError::Unreachable(error.to_string())),
        }
    }

    fn block_on<T: Send>(&self, timeout: Duration, future: impl Future<Output = SqlResult<T>> + Send) -> SqlResult<T> {
        let runtime = self.0.as_ref().expect("the runtime is taken only on drop");
        let wait = || match runtime.block_on(async { tokio::time::timeout(timeout, future).await }) {
            Ok(result) => result,
            Err(_) => Err(SqlError::Unreachable(format!("it sent no response within {} seconds", timeout.as_secs()))),
        };
        if Handle::try_current().is_err() {
            return wait();
        }
        // One runtime cannot be driven from inside another.
        thread::scope(|scope| scope.spawn(wait).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for PgRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// Returns the message of `error` with its cause. The driver's own message gives only the kind of error.
pub(crate) fn describe_error(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(error), _) => error.message().to_owned(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

pub(super) fn to_scalar_type(sql_type: SqlType) -> Type {
    match sql_type {
        SqlType::Integer => Type::INT8,
        SqlType::Text => Type::TEXT,
        SqlType::Blob => Type::BYTEA,
    }
}

pub(super) fn to_array_type(sql_type: SqlType) -> Type {
    match sql_type {
        SqlType::Integer => Type::INT8_ARRAY,
        SqlType::Text => Type::TEXT_ARRAY,
        SqlType::Blob => Type::BYTEA_ARRAY,
    }
}

type PgConversionError = Box<dyn Error + Sync + Send>;

/// The conversion must never fail: a statement that is not sent would not abort the commit that is pipelined after it.
impl ToSql for SqlValue<'_> {
    fn to_sql(&self, _column_type: &Type, output: &mut BytesMut) -> Result<IsNull, PgConversionError> {
        match self {
            Self::Null(_) => return Ok(IsNull::Yes),
            Self::Integer(number) => output.extend_from_slice(&number.to_be_bytes()),
            // PostgreSQL rejects NUL in text, and a seller's text must not be able to fail a transaction.
            Self::Text(text) => output.extend_from_slice(text.replace('\0', "\u{fffd}").as_bytes()),
            Self::Blob(bytes) => output.extend_from_slice(bytes),
        }
        Ok(IsNull::No)
    }

    fn accepts(_column_type: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// A column's value, converted to SQLite's representation.
pub(crate) struct PgValue<'a>(pub ValueRef<'a>);

impl<'a> FromSql<'a> for PgValue<'a> {
    fn from_sql(column_type: &Type, bytes: &'a [u8]) -> Result<Self, PgConversionError> {
        Ok(Self(match *column_type {
            Type::INT8 => ValueRef::Integer(i64::from_sql(column_type, bytes)?),
            Type::INT4 => ValueRef::Integer(i32::from_sql(column_type, bytes)?.into()),
            Type::BOOL => ValueRef::Integer(bool::from_sql(column_type, bytes)?.into()),
            Type::TEXT => ValueRef::Text(bytes),
            Type::BYTEA => ValueRef::Blob(bytes),
            _ => return Err(format!("the ledger has no values of type {column_type}").into()),
        }))
    }

    fn from_sql_null(_column_type: &Type) -> Result<Self, PgConversionError> {
        Ok(Self(ValueRef::Null))
    }

    fn accepts(_column_type: &Type) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::Host;

    use super::*;

    /// Formats `config` as [`LedgerUrl`] displays itself.
    fn format_config(config: &Config) -> String {
        let ports = config.get_ports();
        let format_host = |(index, host): (usize, &Host)| {
            let port = ports.get(index).or(ports.first()).unwrap_or(&5432);
            match host {
                Host::Tcp(name) => format!("{name}:{port}"),
                Host::Unix(directory) => format!("{}:{port}", directory.display()),
            }
        };
        let hosts: Vec<_> = config.get_hosts().iter().enumerate().map(format_host).collect();
        format!("postgres://{}/{}", hosts.join(","), config.get_dbname().or(config.get_user()).unwrap())
    }

    #[test]
    fn policy_and_driver_parse_urls_identically() {
        for suffix in [
            "db.example",
            "db.example/ledger?sslmode=disable",
            "a:1,[::1]:2,b/le%64ger?target_session_attrs=read-write",
            "a:/ledger?h%6fst=b&port=7&dbname=other",
            "/ledger?host=%2Frun%2Fpostgresql&user=admin",
            "localhost?hostaddr=127.0.0.1,::1&connect_timeout=-1&keepalives=0&keepalives_retries=2",
            "a?channel_binding=require&load_balance_hosts=random&sslnegotiation=direct&application_name=x",
            "a?options=-csearch_path%3Dx&tcp_user_timeout=1&keepalives_idle=1&keepalives_interval=1&password=x",
            "a:port",
            "a:65536",
            "[::1",
            "[::1]x",
            "a/%ff",
            "a?hostaddr=name",
            "a?connect_timeout=soon",
            "a?keepalives=-1",
            "a?target_session_attrs=primary",
            "a?unknown=1",
            "a?options",
        ] {
            let text = format!("postgres://me:secret@{suffix}");
            let expected = text.parse::<Config>().ok().map(|config| format_config(&config));
            let url = text.parse::<LedgerUrl>().ok();
            assert_eq!(url.as_ref().map(LedgerUrl::to_string), expected, "{suffix}");
            assert_eq!(url.map(|url| format_config(&build_driver_config(&url).unwrap())), expected, "{suffix}");
        }
    }
}
