//! The token and call limits of a session. They are checked between calls, so the last call may exceed them.

use sentinel_core::{model::MeteredCall, money::Usd};
use serde::Serialize;

const WARNING_PERCENT: u64 = 80;

/// The model usage of a session, with its limits.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ChatBudget {
    /// Input and output tokens, including those that the provider served from its cache.
    pub tokens: UsageCounter,
    /// Model calls.
    pub turns: UsageCounter,
    /// The cost of the calls that have a known price.
    pub usd: Usd,
    /// The number of calls with no known price.
    pub unpriced_calls: u64,
    /// The number of calls whose token count was estimated from their size.
    pub estimated_calls: u64,
}

/// A usage count with an optional limit.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct UsageCounter {
    /// The amount used so far.
    pub used: u64,
    /// The limit, or `None` for unlimited use.
    pub limit: Option<u64>,
}

impl UsageCounter {
    pub(crate) fn percent_used(self) -> Option<u64> {
        self.limit.map(|limit| self.used.saturating_mul(100) / limit.max(1))
    }
}

impl ChatBudget {
    /// Creates an unused budget that allows `max_tokens` and `max_turns`.
    pub fn new(max_tokens: Option<u64>, max_turns: Option<u64>) -> Self {
        Self {
            tokens: UsageCounter { used: 0, limit: max_tokens },
            turns: UsageCounter { used: 0, limit: max_turns },
            ..Self::default()
        }
    }

    pub(crate) fn record_call(&mut self, call: &MeteredCall) {
        self.tokens.used = self.tokens.used.saturating_add(call.usage.total_tokens());
        self.turns.used += 1;
        self.usd = self.usd + call.cost.unwrap_or_default();
        self.unpriced_calls += u64::from(call.cost.is_none());
        self.estimated_calls += u64::from(call.is_estimated);
    }

    /// Returns the highest percentage used of any limit, or `None` if there are no limits.
    pub fn percent_used(&self) -> Option<u64> {
        self.tokens.percent_used().max(self.turns.percent_used())
    }

    /// Returns whether the usage of any limit has reached `WARNING_PERCENT`.
    pub(crate) fn is_low(&self) -> bool {
        self.percent_used() >= Some(WARNING_PERCENT)
    }

    /// Returns whether any limit has been reached.
    pub fn is_exhausted(&self) -> bool {
        self.percent_used() >= Some(100)
    }
}
