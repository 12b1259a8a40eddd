//! Posts alerts to the owner's webhook. The URL is a secret, so no message includes it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::StatusCode;
use sentinel_config::{ResolvedConfig, watch::ReloadingPolicy};
use sentinel_core::policy::SecretUrl;
use sentinel_ledger::counters::COUNTERS;
use sentinel_net::upstream::{AddressPolicy, UpstreamClient, fetch, fetch::FetchError};

use super::{AlertQueue, message};

/// Slack accepts one message per second. Alerts that arrive in between are batched into the next message.
const POST_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ALERTS_PER_MESSAGE: usize = 10;
const MAX_ATTEMPTS: u32 = 5;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// The reason that a message was not delivered.
#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    /// The connection failed or timed out, for this reason.
    #[error("the webhook cannot be reached: {0}")]
    Unreachable(String),
    /// The webhook responded with an error status.
    #[error("the webhook answered {status}")]
    Status {
        /// The response status.
        status: StatusCode,
        /// The delay from the `Retry-After` header.
        retry_after: Option<Duration>,
    },
}

impl AlertQueue {
    /// Posts queued alerts to the current policy's webhook, until the future is dropped. `get_upstream` returns the
    /// client for a configuration.
    pub(crate) async fn run_delivery_loop(
        &self,
        policy: &ReloadingPolicy,
        get_upstream: impl Fn(&Arc<ResolvedConfig>) -> Arc<UpstreamClient>,
    ) {
        let mut receiver = self.receiver.lock().await;
        loop {
            let mut batch = Vec::new();
            receiver.recv_many(&mut batch, MAX_ALERTS_PER_MESSAGE).await;
            let config = policy.load_latest().await;
            let dropped_count = self.dropped_count.swap(0, Relaxed);
            let Some(url) = &config.policy.alerts.webhook else { continue };
            let text = message::format_alerts(batch.iter().map(|(alert, _)| alert), dropped_count);
            let result = post_with_retry(&get_upstream(&config), url, &text).await;
            let alert_count = batch.len();
            COUNTERS.record_alerts(if result.is_ok() { "sent" } else { "failed" }, alert_count);
            if let Err(error) = result {
                tracing::error!(
                    event = "alert_failed",
                    alerts = alert_count,
                    "An alert was not delivered, as {error}."
                );
            }
            // Release the queue slots before sleeping, so that `flush` can return.
            drop(batch);
            tokio::time::sleep(POST_INTERVAL).await;
        }
    }
}

async fn post_with_retry(upstream: &UpstreamClient, url: &SecretUrl, text: &str) -> Result<(), WebhookError> {
    let mut attempt = 1;
    loop {
        let Err(error) = post_message(upstream, url, text).await else { return Ok(()) };
        tokio::time::sleep(error.get_retry_delay(attempt).ok_or(error)?).await;
        attempt += 1;
    }
}

/// Posts `text` to the webhook at `url` once, without retrying.
pub async fn post_message(upstream: &UpstreamClient, url: &SecretUrl, text: &str) -> Result<(), WebhookError> {
    let pool = upstream.get_pool(&url.origin, AddressPolicy::Trusted);
    let request = fetch::post(&pool, url, message::build_payload(text), MAX_RESPONSE_BYTES);
    match tokio::time::timeout(ATTEMPT_TIMEOUT, request).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(FetchError::Unreachable(cause))) => Err(WebhookError::Unreachable(cause)),
        Ok(Err(FetchError::Status { status, retry_after })) => {
            let retry_after = retry_after.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
            Err(WebhookError::Status { status, retry_after })
        }
        Err(_) => Err(WebhookError::Unreachable(format!("no response within {} seconds", ATTEMPT_TIMEOUT.as_secs()))),
    }
}

impl WebhookError {
    /// Returns the delay after the one-based `attempt` failed with this error, or `None` if it should not be retried.
    pub(super) fn get_retry_delay(&self, attempt: u32) -> Option<Duration> {
        let requested_delay = match self {
            Self::Status { status, retry_after } if matches!(status.as_u16(), 408 | 429 | 500..) => *retry_after,
            Self::Status { .. } => return None,
            Self::Unreachable(_) => None,
        };
        let backoff = || POST_INTERVAL * 2u32.pow(attempt - 1);
        (attempt < MAX_ATTEMPTS).then(|| backoff().max(requested_delay.unwrap_or_default().min(MAX_RETRY_AFTER)))
    }
}
