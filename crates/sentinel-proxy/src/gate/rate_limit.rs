//! Per-agent rate limits within this process. An agent may use a whole minute's quota in one burst.

use std::{collections::HashMap, num::NonZeroU32, sync::Mutex};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use sentinel_core::{
    policy::AgentName,
    refusal::{Refusal, RefusalCode},
};
use sentinel_util::sync::lock;

pub(crate) struct AgentRateLimiter {
    refusal_code: RefusalCode,
    /// The plural noun for what is counted.
    unit: &'static str,
    /// An agent's bucket survives a policy edit that does not change its limit.
    buckets: Mutex<HashMap<AgentName, TokenBucket>>,
}

struct TokenBucket {
    limit_per_minute: NonZeroU32,
    limiter: DefaultDirectRateLimiter,
}

impl AgentRateLimiter {
    pub(crate) fn new(refusal_code: RefusalCode, unit: &'static str) -> Self {
        Self { refusal_code, unit, buckets: Mutex::default() }
    }

    /// Counts one event of `agent`, and refuses it if it exceeds `limit_per_minute`.
    pub(crate) fn check_limit(&self, agent: &AgentName, limit_per_minute: Option<NonZeroU32>) -> Result<(), Refusal> {
        let Some(limit_per_minute) = limit_per_minute else { return Ok(()) };
        let mut buckets = lock(&self.buckets);
        if buckets.get(agent).is_none_or(|bucket| bucket.limit_per_minute != limit_per_minute) {
            let limiter = RateLimiter::direct(Quota::per_minute(limit_per_minute));
            buckets.insert(agent.clone(), TokenBucket { limit_per_minute, limiter });
        }
        buckets[agent].limiter.check().map_err(|_| {
            let message = format!("This agent is over its limit of {limit_per_minute} {} a minute.", self.unit);
            self.refusal_code.with_message(message)
        })
    }
}
