//! Spaces out the requests to a server that has responded with a rate limit.

use std::time::Duration;

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use tokio::time::Instant;

const INITIAL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// Each response that is not a rate limit shortens the interval by this fraction of itself.
const DECAY_DIVISOR: u32 = 32;

/// The minimum interval between requests. It is zero until the first rate limit.
#[derive(Default)]
pub(crate) struct RequestThrottle {
    interval: Duration,
    last_request_time: Option<Instant>,
}

impl RequestThrottle {
    /// Reserves the earliest permitted time for the next request, and returns it.
    pub(crate) fn reserve_request_time(&mut self) -> Instant {
        let now = Instant::now();
        let request_time = self.last_request_time.map_or(now, |last_time| now.max(last_time + self.interval));
        *self.last_request_time.insert(request_time)
    }

    /// Doubles the interval, after a rate limit.
    pub(crate) fn increase_interval(&mut self) {
        self.interval = (self.interval * 2).clamp(INITIAL_INTERVAL, MAX_INTERVAL);
    }

    /// Shortens the interval, after a response that is not a rate limit.
    pub(crate) fn decrease_interval(&mut self) {
        self.interval -= self.interval / DECAY_DIVISOR;
    }
}

/// Returns the delay that a `Retry-After` value requests, in seconds or as a date. Without a valid value, the delay
/// is one second doubled for each of the `retry_count` earlier retries.
pub(crate) fn get_retry_delay(retry_after: Option<&str>, retry_count: u32, now: Timestamp) -> Duration {
    let parse_delay = |value: &str| match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => {
            let retry_time = DateTimeParser::new().parse_timestamp(value).ok()?;
            Some(retry_time.duration_since(now).try_into().unwrap_or_default())
        }
    };
    retry_after.map(str::trim).and_then(parse_delay).unwrap_or(Duration::from_secs(2u64.saturating_pow(retry_count)))
}
