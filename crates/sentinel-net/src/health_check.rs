//! Queries the liveness and readiness endpoints on the admin port of a running proxy.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use http::StatusCode;
use sentinel_core::policy::{NetworkPolicy, SecretUrl};

use crate::upstream::{AddressPolicy, UpstreamClient, fetch, fetch::FetchError};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_RESPONSE_BYTES: usize = 1024;

/// The endpoint to query.
#[derive(Clone, Copy, Debug)]
pub enum HealthProbe {
    /// `/healthz`, which succeeds if the proxy is running.
    Liveness,
    /// `/readyz`, which succeeds if the proxy can accept payments.
    Readiness,
}

impl HealthProbe {
    /// Returns the state that a successful probe confirms: `running` or `ready`.
    pub fn state_name(self) -> &'static str {
        match self {
            Self::Liveness => "running",
            Self::Readiness => "ready",
        }
    }

    fn path(self) -> &'static str {
        match self {
            Self::Liveness => "healthz",
            Self::Readiness => "readyz",
        }
    }
}

/// An error from [`check_health`]. Each variant holds the address that was queried.
#[derive(Debug, thiserror::Error)]
pub enum HealthCheckError {
    /// The address cannot be written as a URL, for the given reason.
    #[error("{0} is not a valid admin address: {1}")]
    InvalidAddress(SocketAddr, String),
    /// The proxy responded to the probe with an error status.
    #[error("the proxy is not {state}: {0} answered {2}", state = .1.state_name())]
    ErrorStatus(SocketAddr, HealthProbe, StatusCode),
    /// The connection failed, for the given reason.
    #[error("no proxy answers on {0}: {1}")]
    Unreachable(SocketAddr, String),
    /// The proxy did not respond to the probe in time.
    #[error("the proxy is not {state}: {0} sent no response within {seconds} seconds", state = .1.state_name(), seconds = REQUEST_TIMEOUT.as_secs())]
    Timeout(SocketAddr, HealthProbe),
}

/// Sends `probe` to the admin port that listens on `address`, and returns the address that was queried.
///
/// An unspecified address, such as `0.0.0.0`, is queried on loopback.
pub async fn check_health(mut address: SocketAddr, probe: HealthProbe) -> Result<SocketAddr, HealthCheckError> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let url = format!("http://{address}/{}", probe.path())
        .parse::<SecretUrl>()
        .map_err(|error| HealthCheckError::InvalidAddress(address, error.to_string()))?;
    let pool = UpstreamClient::new(NetworkPolicy::default(), &[], "").get_pool(&url.origin, AddressPolicy::Trusted);
    match tokio::time::timeout(REQUEST_TIMEOUT, fetch::get(&pool, &url, MAX_RESPONSE_BYTES)).await {
        Ok(Ok(_)) => Ok(address),
        Ok(Err(FetchError::Status { status, .. })) => Err(HealthCheckError::ErrorStatus(address, probe, status)),
        Ok(Err(FetchError::Unreachable(error))) => Err(HealthCheckError::Unreachable(address, error.to_string())),
        Err(_) => Err(HealthCheckError::Timeout(address, probe)),
    }
}
