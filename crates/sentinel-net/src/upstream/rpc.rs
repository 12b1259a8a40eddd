//! A JSON-RPC client for a blockchain node that the owner configured.
//!
//! No error includes the node's URL or its error messages, because either may contain an API key.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use sentinel_core::{payment::node_response, policy::SecretUrl};
use sentinel_util::sync::lock;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    AddressPolicy, ConnectionPool, UpstreamClient,
    fetch::{
        self, FetchError,
        throttle::{RequestThrottle, get_retry_delay},
    },
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The size limit of a response, which fits the hashes of a full block or several thousand logs.
const MAX_RESPONSE_BYTES: usize = 4 << 20;
/// The most retries of a rate-limited request.
const MAX_RETRIES: u32 = 4;
/// The longest total delay before the retries of one request.
const MAX_TOTAL_RETRY_DELAY: Duration = Duration::from_secs(30);
/// The shortest time for which a method that stays rate-limited is not called.
const MIN_SUSPENSION: Duration = Duration::from_mins(1);
/// The longest time for which a rate-limited method is not called, whatever `Retry-After` requests.
const MAX_SUSPENSION: Duration = Duration::from_hours(1);

/// The reason that a JSON-RPC call returned no result.
#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    /// The HTTP request failed with this cause.
    #[error("the node cannot be reached: {0}")]
    Unreachable(String),
    /// The node exceeded the request timeout.
    #[error("the node did not answer within {} seconds", REQUEST_TIMEOUT.as_secs())]
    Timeout,
    /// The HTTP status was neither a success nor a rate limit.
    #[error("the node answered {method} with HTTP {status}")]
    Status {
        /// The JSON-RPC method that was called.
        method: &'static str,
        /// The status of the response.
        status: StatusCode,
    },
    /// The rate limit outlasted the retries, or its `Retry-After` is too long to wait for.
    #[error("the node's rate limit for {0} is exceeded")]
    RateLimited(&'static str),
    /// The node returned a JSON-RPC error.
    #[error("the node refused {method} with error {code}")]
    Rejected {
        /// The JSON-RPC method that was called.
        method: &'static str,
        /// The JSON-RPC error code.
        code: i64,
    },
    /// The response to this method is not a JSON-RPC result of the expected type.
    #[error("the node's response to {0} is malformed")]
    InvalidResponse(&'static str),
}

impl RpcError {
    /// Returns whether the node rejected this particular request, so that repeating it would not help.
    pub fn is_request_rejected(&self) -> bool {
        match self {
            Self::Rejected { .. } => true,
            Self::Status { status, .. } => matches!(status.as_u16(), 400 | 413 | 422),
            _ => false,
        }
    }
}

/// A client for one node, which adapts its request rate to the node's rate limits.
pub struct RpcClient {
    pool: Arc<ConnectionPool>,
    url: SecretUrl,
    throttle: Mutex<RequestThrottle>,
    /// When the suspension of each rate-limited method ends. Providers limit expensive methods separately.
    suspended_until: Mutex<HashMap<&'static str, Instant>>,
}

impl RpcClient {
    /// Creates a client for the node at `url`, which connects through `upstream`.
    pub fn new(upstream: &UpstreamClient, url: &SecretUrl) -> Self {
        Self {
            pool: upstream.get_pool(&url.origin, AddressPolicy::Trusted),
            url: url.clone(),
            throttle: Mutex::default(),
            suspended_until: Mutex::default(),
        }
    }

    /// Calls `method` with `params`, and returns its result. The call must be idempotent, because it may be sent twice.
    pub async fn call_method<T: DeserializeOwned>(&self, method: &'static str, params: Value) -> Result<T, RpcError> {
        // The id fits a signed 32-bit integer.
        let id = u32::from_le_bytes(sentinel_util::random::generate_bytes()) >> 1;
        let request = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
        let response = self.post_with_retries(method, request.to_string()).await?;
        node_response::parse_result(&response, id).map_err(|error| match error {
            node_response::NodeResponseError::ErrorCode(code) => RpcError::Rejected { method, code },
            node_response::NodeResponseError::Malformed => RpcError::InvalidResponse(method),
        })
    }

    /// Posts `body`, which calls `method`, and retries while the node responds with a rate limit.
    async fn post_with_retries(&self, method: &'static str, body: String) -> Result<Bytes, RpcError> {
        if lock(&self.suspended_until).get(method).is_some_and(|end_time| Instant::now() < *end_time) {
            return Err(RpcError::RateLimited(method));
        }
        let mut retry_count = 0;
        let mut total_delay = Duration::ZERO;
        loop {
            let request_time = lock(&self.throttle).reserve_request_time();
            sleep_until(request_time).await;
            let response =
                timeout(REQUEST_TIMEOUT, fetch::post(&self.pool, &self.url, body.clone(), MAX_RESPONSE_BYTES)).await;
            let retry_after = match response.or(Err(RpcError::Timeout))? {
                Ok(response_body) => {
                    lock(&self.throttle).decrease_interval();
                    return Ok(response_body);
                }
                Err(FetchError::Unreachable(cause)) => return Err(RpcError::Unreachable(cause)),
                Err(FetchError::Status { status, retry_after }) => match (status, &retry_after) {
                    (StatusCode::TOO_MANY_REQUESTS, _) | (StatusCode::SERVICE_UNAVAILABLE, Some(_)) => retry_after,
                    _ => return Err(RpcError::Status { method, status }),
                },
            };
            let delay = get_retry_delay(retry_after.as_deref(), retry_count, Timestamp::now());
            total_delay = total_delay.saturating_add(delay);
            if retry_count == MAX_RETRIES || total_delay > MAX_TOTAL_RETRY_DELAY {
                let end_time = Instant::now() + delay.clamp(MIN_SUSPENSION, MAX_SUSPENSION);
                lock(&self.suspended_until).insert(method, end_time);
                return Err(RpcError::RateLimited(method));
            }
            // The interval increases once per request, so that a single limited method does not delay the others much.
            if retry_count == 0 {
                lock(&self.throttle).increase_interval();
            }
            retry_count += 1;
            sleep(delay).await;
        }
    }
}
