//! The errors of a request to an origin.

use std::time::Duration;

use sentinel_core::{policy::PolicyDuration, refusal::Refusal};

use crate::transport::{BoxError, buffer_limit::BufferLimitExceeded, format_root_cause};

/// The reason that a request got no response.
///
/// Causes are kept as text, because one failed dial is reported to every request that waited for it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum UpstreamError {
    /// The policy refused the destination's address, or a payment or model call in the request body.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The DNS lookup failed.
    #[error("the host name does not resolve ({0})")]
    Resolve(String),
    /// No address accepted a TCP connection.
    #[error("no connection could be made ({0})")]
    Connect(String),
    /// Resolving, connecting and the TLS handshake together exceeded this timeout.
    #[error("no connection was made within {} seconds", .0.as_secs())]
    ConnectTimeout(Duration),
    /// The TLS handshake or the verification of the certificate failed.
    #[error("the TLS handshake failed ({0})")]
    Tls(String),
    /// The parent proxy was unreachable or rejected the request.
    #[error("the parent proxy {0}")]
    ParentProxy(String),
    /// The connection closed, or the origin sent something that is not a usable response.
    #[error("the connection failed before a response ({0})")]
    ConnectionLost(String),
    /// The origin sent no response head within this timeout.
    #[error("the origin sent no response for {0}")]
    ResponseTimeout(PolicyDuration),
    /// Reading the request body from the client failed.
    #[error("the request body ended prematurely ({0})")]
    RequestBody(String),
    /// The request needed more memory than the buffer limit allows.
    #[error(transparent)]
    BufferLimit(#[from] BufferLimitExceeded),
}

impl UpstreamError {
    /// Converts an `error` that a request body returned.
    pub fn from_body_error(error: &BoxError) -> Self {
        if let Some(refusal) = error.downcast_ref::<Refusal>() {
            Self::Refused(refusal.clone())
        } else if let Some(exceeded) = error.downcast_ref() {
            Self::BufferLimit(*exceeded)
        } else {
            Self::RequestBody(format_root_cause(&**error))
        }
    }

    /// Converts an `error` from an established connection.
    pub fn from_connection_error(error: &(dyn std::error::Error + 'static)) -> Self {
        Self::ConnectionLost(format_root_cause(error))
    }

    /// Returns the stable code that responses, metrics and telemetry use for this error.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Resolve(_) => "dns_failed",
            Self::Connect(_) => "connect_failed",
            Self::Tls(_) => "tls_failed",
            Self::ParentProxy(_) => "parent_proxy_failed",
            Self::ConnectionLost(_) | Self::Refused(_) => "connection_broken",
            Self::ConnectTimeout(_) => "connect_timeout",
            Self::ResponseTimeout(_) => "response_timeout",
            Self::RequestBody(_) => "request_body_broken",
            Self::BufferLimit(_) => "buffer_limit_exceeded",
        }
    }

    /// Returns whether the origin closed the connection or did not respond, possibly after it acted on the request.
    pub fn is_missing_response(&self) -> bool {
        matches!(self, Self::ConnectionLost(_) | Self::ResponseTimeout(_))
    }
}

/// The failure of one attempt to send a request on one connection.
pub(super) struct AttemptError {
    pub(super) error: UpstreamError,
    pub(super) progress: SendProgress,
}

/// How far a failed attempt got, which decides whether the request may be retried.
pub(super) enum SendProgress {
    /// The connection returned the request without writing any of it.
    NothingWritten,
    /// The request was written, but the server stated that it did not process it.
    Unprocessed,
    /// The request was written to a connection that had been idle, and that the server may have been closing.
    StaleConnection,
    /// The server may have processed the request.
    Unknown,
}
