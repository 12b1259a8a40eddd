//! A client for an external service that detects and removes watermarks. Its reports are unverified, and are never
//! treated as evidence.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use sentinel_core::policy::{NetworkPolicy, SecretString, SecretUrl};
use sentinel_util::text::{escape_unprintable, quote_untrusted};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::upstream::{AddressPolicy, ConnectionPool, UpstreamClient, fetch, fetch::FetchError};

/// The size limit of a file sent to the service.
pub const MAX_FILE_BYTES: usize = 64 << 20;
/// The size limit of a response, which is enough for a base64-encoded file and a report.
const MAX_RESPONSE_BYTES: usize = 2 * MAX_FILE_BYTES;

/// The reason that a request to the artifact service failed.
#[derive(Debug, thiserror::Error)]
pub enum ArtifactError {
    /// The service's URL is not allowed, for this reason.
    #[error("the service's URL cannot be used: {0}")]
    InvalidUrl(String),
    /// The service is remote, and `allow_remote` is not set.
    #[error("the service is not on this machine; the owner can allow that with --allow-remote")]
    RemoteNotAllowed,
    /// The request would upload a file to a remote service, and `allow_upload` is not set.
    #[error("the file would leave this machine; the owner can allow that with --acknowledge-data-upload")]
    UploadNotAllowed,
    /// The connection failed, for this reason.
    #[error("the service cannot be reached: {}. It is a separate program; start it, or name it with --service-url", escape_unprintable(.0))]
    Unreachable(String),
    /// No response arrived within this timeout.
    #[error("the service did not answer within {} seconds", .0.as_secs())]
    Timeout(Duration),
    /// This endpoint responded with this error status.
    #[error("the service answered /{0} with HTTP {1}")]
    Status(&'static str, StatusCode),
    /// This endpoint responded with `"ok": false` and this reason.
    #[error("the service refused /{0}: {1}")]
    Rejected(&'static str, String),
    /// The response of this endpoint does not have the described format.
    #[error("the service's answer to /{0} is not {1}")]
    InvalidResponse(&'static str, &'static str),
}

/// The settings of an [`ArtifactClient`].
pub struct ArtifactClientConfig {
    /// The service's base URL.
    pub url: SecretUrl,
    /// The bearer token, which takes precedence over credentials in `url`.
    pub api_key: Option<SecretString>,
    /// Whether the service may be on a non-loopback host.
    pub allow_remote: bool,
    /// Whether files may be sent to a non-loopback host.
    pub allow_upload: bool,
    /// The timeout of each request.
    pub timeout: Duration,
}

/// A client for one artifact service.
pub struct ArtifactClient {
    pool: Arc<ConnectionPool>,
    config: ArtifactClientConfig,
}

/// The service's assessment of a file.
#[derive(Serialize)]
pub struct ArtifactInspection {
    /// Whether the service marked the file as suspicious or reported any finding or metadata.
    pub flagged: bool,
    /// The findings as text.
    pub findings: Vec<String>,
    /// The complete report.
    pub report: Value,
}

impl ArtifactClientConfig {
    /// Checks, without any I/O, that these settings and `network` allow contacting the service.
    fn validate(&self, network: &NetworkPolicy) -> Result<(), ArtifactError> {
        let origin = &self.url.origin;
        if self.url.path_and_query.expose().contains('?') {
            return Err(ArtifactError::InvalidUrl("it has a query".into()));
        }
        if self.is_local() {
            return Ok(());
        }
        if !self.allow_remote {
            return Err(ArtifactError::RemoteNotAllowed);
        }
        if (self.api_key.is_some() || self.url.credentials.is_some()) && network.is_spoofable(origin) {
            return Err(ArtifactError::InvalidUrl("its key would cross the internet in cleartext; use https".into()));
        }
        network.check_host(origin.host()).map_err(|refusal| ArtifactError::InvalidUrl(refusal.message))
    }

    fn is_local(&self) -> bool {
        self.url.origin.host().is_loopback()
    }
}

impl ArtifactClient {
    /// Creates a client. Fails if `config` or `network` does not allow contacting the service.
    pub fn new(
        upstream: &UpstreamClient,
        network: &NetworkPolicy,
        config: ArtifactClientConfig,
    ) -> Result<Self, ArtifactError> {
        config.validate(network)?;
        Ok(Self { pool: upstream.get_pool(&config.url.origin, AddressPolicy::Trusted), config })
    }

    /// Returns the service's version and capabilities.
    pub async fn fetch_capabilities(&self) -> Result<Value, ArtifactError> {
        let health = self.send_request("health", None).await?;
        Ok(json!({ "version": health.get("version"), "capabilities": self.send_request("capabilities", None).await? }))
    }

    /// Submits the file `name` with `contents` for inspection.
    pub async fn inspect_file(&self, name: &str, contents: &[u8]) -> Result<ArtifactInspection, ArtifactError> {
        let mut response = self.send_request("inspect", Some((name, contents))).await?;
        let report = response.remove("report").filter(Value::is_object);
        let report = report.ok_or(ArtifactError::InvalidResponse("inspect", "an object with a `report`"))?;
        // The service reports findings under any of these three keys.
        let listed_findings =
            ["findings", "hits", "layer_a_hits"].into_iter().filter_map(|key| report[key].as_array()).flatten();
        let findings: Vec<_> =
            listed_findings.map(|item| item.as_str().map_or_else(|| item.to_string(), String::from)).collect();
        let flags = [response.get("suspicious"), report.get("has_c2pa"), report.get("has_ai_metadata")];
        Ok(ArtifactInspection {
            flagged: !findings.is_empty() || flags.contains(&Some(&Value::Bool(true))),
            findings,
            report,
        })
    }

    /// Submits the file `name` with `contents` for cleaning, and returns the cleaned contents and the report.
    pub async fn clean_file(&self, name: &str, contents: &[u8]) -> Result<(Vec<u8>, Value), ArtifactError> {
        let mut response = self.send_request("clean", Some((name, contents))).await?;
        let cleaned =
            response.get("cleaned").and_then(Value::as_str).and_then(|text| BASE64_STANDARD.decode(text).ok());
        let cleaned = cleaned.ok_or(ArtifactError::InvalidResponse("clean", "an object with `cleaned` in base64"))?;
        Ok((cleaned, response.remove("report").unwrap_or_default()))
    }

    /// Calls `endpoint` and returns its JSON object. The request is a POST if `file`, a name and its contents, is set,
    /// and a GET otherwise.
    async fn send_request(
        &self,
        endpoint: &'static str,
        file: Option<(&str, &[u8])>,
    ) -> Result<Map<String, Value>, ArtifactError> {
        let ArtifactClientConfig { timeout, allow_upload, .. } = &self.config;
        if file.is_some() && !allow_upload && !self.config.is_local() {
            return Err(ArtifactError::UploadNotAllowed);
        }
        let url = self.build_endpoint_url(endpoint);
        let body =
            file.map(|(name, contents)| json!({ "file": BASE64_STANDARD.encode(contents), "name": name }).to_string());
        let response_body = tokio::time::timeout(*timeout, async {
            match body {
                Some(body) => fetch::post(&self.pool, &url, body, MAX_RESPONSE_BYTES).await,
                None => fetch::get(&self.pool, &url, MAX_RESPONSE_BYTES).await,
            }
        });
        let response_body =
            response_body.await.or(Err(ArtifactError::Timeout(*timeout)))?.map_err(|error| match error {
                FetchError::Unreachable(cause) => ArtifactError::Unreachable(cause),
                FetchError::Status { status, .. } => ArtifactError::Status(endpoint, status),
            })?;
        let response: Map<_, _> = serde_json::from_slice(&response_body)
            .or(Err(ArtifactError::InvalidResponse(endpoint, "a JSON object")))?;
        if response.get("ok") == Some(&Value::Bool(false)) {
            let cause =
                response.get("error").and_then(Value::as_str).map_or("no reason was given".into(), quote_untrusted);
            return Err(ArtifactError::Rejected(endpoint, cause));
        }
        Ok(response)
    }

    fn build_endpoint_url(&self, endpoint: &str) -> SecretUrl {
        let ArtifactClientConfig { url, api_key, .. } = &self.config;
        let base_path = url.path_and_query.expose().trim_end_matches('/');
        let bearer_token = api_key.as_ref().map(|key| SecretString::new(format!("Bearer {}", key.expose())));
        SecretUrl {
            origin: url.origin.clone(),
            path_and_query: SecretString::new(format!("{base_path}/{endpoint}")),
            credentials: bearer_token.or_else(|| url.credentials.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remote_service_requires_opt_in() {
        let is_allowed = |url: &str, allow_remote, key: Option<&str>| {
            let url = url.parse().unwrap();
            let key = key.map(SecretString::new);
            ArtifactClientConfig { url, api_key: key, allow_remote, allow_upload: false, timeout: Duration::ZERO }
                .validate(&NetworkPolicy::default())
                .is_ok()
        };
        for local in ["http://127.0.0.1:8765", "http://127.9.9.9", "http://[::1]/base/", "http://LOCALHOST."] {
            assert!(is_allowed(local, false, Some("key")), "{local}");
        }
        for remote in ["http://10.0.0.1", "http://localhost.a.test", "http://127.0.0.1@a.test", "http://a.localhost"] {
            assert!(!is_allowed(remote, false, None), "{remote}");
        }
        assert!(is_allowed("https://a.test", true, Some("key")) && is_allowed("http://a.test", true, None));
        assert!(!is_allowed("http://a.test", true, Some("key")));
    }
}
