//! Provider-independent token counts, and totals over many calls.

use std::ops::Add;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::MeteredCall;
use crate::money::Usd;

/// The cap on a reported count, which is far above the usage of any real call.
const MAX_TOKEN_COUNT: u64 = 1 << 32;
/// The JSON pointers at which providers report each field of [`TokenUsage`], in field order, followed by those of the
/// total.
const USAGE_JSON_POINTERS: [&[&str]; 7] = [
    &["/input_tokens", "/prompt_tokens"],
    &["/output_tokens", "/completion_tokens"],
    &[
        "/cache_read_input_tokens",
        "/prompt_tokens_details/cached_tokens",
        "/input_tokens_details/cached_tokens",
        "/prompt_cache_hit_tokens",
    ],
    &[
        "/cache_creation_input_tokens",
        "/prompt_tokens_details/cache_write_tokens",
        "/input_tokens_details/cache_write_tokens",
    ],
    &["/cache_creation/ephemeral_1h_input_tokens", "/input_tokens_details/cache_write_tokens_details/ttl_12h_tokens"],
    &["/server_tool_use/web_search_requests"],
    &["/total_tokens"],
];

/// The token counts of a call. The first four fields are disjoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenUsage {
    /// Prompt tokens that were neither read from nor written to a cache.
    pub input: u64,
    /// Generated tokens, including reasoning.
    pub output: u64,
    /// Prompt tokens read from a cache.
    pub cache_read: u64,
    /// Prompt tokens written to a cache.
    pub cache_write: u64,
    /// The part of `cache_write` that has the longer, more expensive retention.
    pub cache_write_long: u64,
    /// The number of server-side web searches.
    pub web_searches: u64,
}

impl TokenUsage {
    /// Parses the `usage` object of an Anthropic or OpenAI-compatible response. Returns `None` if every count is zero.
    pub fn from_json(usage: &Value) -> Option<Self> {
        let read_count = |pointers: &[&str]| {
            let counts = pointers.iter().filter_map(|pointer| usage.pointer(pointer)?.as_f64());
            counts.map(|count| (count.ceil() as u64).min(MAX_TOKEN_COUNT)).max().unwrap_or(0)
        };
        let [input, output, cache_read, cache_write, cache_write_long, web_searches, total] =
            USAGE_JSON_POINTERS.map(read_count);
        let mut parsed = Self { input, output, cache_read, cache_write, cache_write_long, web_searches };
        // Anthropic excludes cached tokens from its input count, and other providers include them.
        if usage.get("prompt_tokens").or(usage.get("input_tokens_details")).is_some() {
            // Some servers report reasoning tokens only in the total.
            parsed.output = parsed.output.max(total.saturating_sub(parsed.input));
            parsed.input = parsed.input.saturating_sub(parsed.cache_read + parsed.cache_write);
        } else if parsed == Self::default() {
            parsed.input = total;
        }
        (parsed != Self::default()).then_some(parsed)
    }

    /// Returns the number of prompt tokens, cached or not.
    pub fn prompt_tokens(self) -> u64 {
        self.input.saturating_add(self.cache_read).saturating_add(self.cache_write)
    }

    /// Returns the number of prompt and output tokens.
    pub fn total_tokens(self) -> u64 {
        self.prompt_tokens().saturating_add(self.output)
    }
}

/// Returns the top-level keys of a `usage` object that contain counts.
pub(super) fn list_count_keys() -> impl Iterator<Item = &'static str> {
    USAGE_JSON_POINTERS.into_iter().flatten().filter_map(|pointer| pointer.split('/').nth(1))
}

impl Add for TokenUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            output: self.output.saturating_add(other.output),
            cache_read: self.cache_read.saturating_add(other.cache_read),
            cache_write: self.cache_write.saturating_add(other.cache_write),
            cache_write_long: self.cache_write_long.saturating_add(other.cache_write_long),
            web_searches: self.web_searches.saturating_add(other.web_searches),
        }
    }
}

/// The totals of several calls. Counts are signed to match the ledger's columns, and addition saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelUsageTotals {
    /// The cost of the calls that have a price.
    pub usd: Usd,
    /// The number of calls.
    pub calls: i64,
    /// The number of calls whose model has no price.
    pub unpriced_calls: i64,
    /// The number of calls whose usage was estimated.
    pub estimated_calls: i64,
    /// The sum of [`TokenUsage::input`].
    pub input_tokens: i64,
    /// The sum of [`TokenUsage::output`].
    pub output_tokens: i64,
    /// The sum of [`TokenUsage::cache_read`].
    pub cache_read_tokens: i64,
    /// The sum of [`TokenUsage::cache_write`].
    pub cache_write_tokens: i64,
}

impl From<&MeteredCall> for ModelUsageTotals {
    fn from(call: &MeteredCall) -> Self {
        let to_signed = |count: u64| count.try_into().unwrap_or(i64::MAX);
        Self {
            usd: call.cost.unwrap_or_default(),
            calls: 1,
            unpriced_calls: call.cost.is_none().into(),
            estimated_calls: call.is_estimated.into(),
            input_tokens: to_signed(call.usage.input),
            output_tokens: to_signed(call.usage.output),
            cache_read_tokens: to_signed(call.usage.cache_read),
            cache_write_tokens: to_signed(call.usage.cache_write),
        }
    }
}

impl Add for ModelUsageTotals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            usd: self.usd + other.usd,
            calls: self.calls.saturating_add(other.calls),
            unpriced_calls: self.unpriced_calls.saturating_add(other.unpriced_calls),
            estimated_calls: self.estimated_calls.saturating_add(other.estimated_calls),
            input_tokens: self.input_tokens.saturating_add(other.input_tokens),
            output_tokens: self.output_tokens.saturating_add(other.output_tokens),
            cache_read_tokens: self.cache_read_tokens.saturating_add(other.cache_read_tokens),
            cache_write_tokens: self.cache_write_tokens.saturating_add(other.cache_write_tokens),
        }
    }
}
