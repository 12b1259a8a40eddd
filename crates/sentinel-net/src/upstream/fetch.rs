//! Sentinel's own requests to servers that the owner configured. They follow no redirect, and errors omit the URL.

pub(crate) mod throttle;

use std::{fmt::Display, sync::Arc};

use bytes::Bytes;
use http::{
    HeaderMap, Request, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, USER_AGENT},
    request::Builder,
};
use http_body_util::{BodyExt, Full, Limited};
use sentinel_core::policy::SecretUrl;

use super::{ConnectionPool, InformationalSink, OutboundRequest, SendTracker, UpstreamRequestKind};
use crate::transport::BoxBody;

/// The reason that a request returned no body.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The request failed, or the response body was truncated or too long. The cause has the host name redacted.
    #[error("{0}")]
    Unreachable(String),
    /// The response status was not 2xx.
    #[error("the server responded with HTTP {status}")]
    Status {
        /// The status of the response.
        status: StatusCode,
        /// The value of its `Retry-After` header.
        retry_after: Option<String>,
    },
}

/// Sends a GET for JSON to `url`, and returns a response body of at most `max_bytes`.
pub async fn get(pool: &Arc<ConnectionPool>, url: &SecretUrl, max_bytes: usize) -> Result<Bytes, FetchError> {
    let request = Request::get(url.path_and_query.expose()).header(ACCEPT, "application/json");
    send_request(pool, url, request, None, max_bytes).await
}

/// Posts `json` to `url`, and returns a response body of at most `max_bytes`. The request must be idempotent, because
/// it may be sent twice.
pub async fn post(
    pool: &Arc<ConnectionPool>,
    url: &SecretUrl,
    json: String,
    max_bytes: usize,
) -> Result<Bytes, FetchError> {
    let request = Request::post(url.path_and_query.expose())
        .header(CONTENT_TYPE, "application/json")
        .header(CONTENT_LENGTH, json.len());
    let body = BoxBody::new(Full::from(json).map_err(Into::into));
    send_request(pool, url, request, Some(body), max_bytes).await
}

async fn send_request(
    pool: &Arc<ConnectionPool>,
    url: &SecretUrl,
    request: Builder,
    body: Option<BoxBody>,
    max_bytes: usize,
) -> Result<Bytes, FetchError> {
    // Some providers put the API key in the host name, which a TLS error would include.
    let redact_error =
        |error: &dyn Display| FetchError::Unreachable(error.to_string().replace(&url.origin.host().to_string(), "..."));

    let mut request = request.header(USER_AGENT, "sentinel");
    if let Some(credentials) = &url.credentials {
        request = request.header(AUTHORIZATION, credentials.expose());
    }
    let (head, ()) = request.body(()).map_err(|error| redact_error(&error))?.into_parts();
    let request = OutboundRequest {
        head: &head,
        authority: &url.origin.authority().parse().map_err(|error| redact_error(&error))?,
        kind: UpstreamRequestKind::Standard,
        send_tracker: &SendTracker::default(),
        is_idempotent: true,
        informational_sink: Arc::new(NoopInformationalSink),
    };

    let response = pool.send_request(request, body).await.map_err(|error| redact_error(&error))?;
    if !response.status().is_success() {
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()).map(String::from);
        return Err(FetchError::Status { status: response.status(), retry_after });
    }
    let body = Limited::new(response.into_body(), max_bytes).collect().await;
    Ok(body.map_err(|error| redact_error(&error))?.to_bytes())
}

/// An [`InformationalSink`] that discards every 1xx response.
pub struct NoopInformationalSink;

impl InformationalSink for NoopInformationalSink {
    fn send_informational(&self, _: StatusCode, _: &HeaderMap) {}
}
