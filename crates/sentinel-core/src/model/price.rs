//! Model prices. A call's cost is computed exactly and rounded up once, to a millionth of a dollar.

use std::collections::BTreeMap;

use alloy_primitives::U256;
use serde::Deserialize;

use super::TokenUsage;
use crate::money::Usd;

const MILLION: u64 = 1_000_000;

/// Prices in US dollars per million tokens. `cache_read` and `cache_write` default to `input`, and `cache_write_long`
/// defaults to `cache_write`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelPrice {
    pub(crate) input: Usd,
    pub(crate) output: Usd,
    pub(crate) cache_read: Option<Usd>,
    pub(crate) cache_write: Option<Usd>,
    /// The price of a prompt cache write that has the longer retention period.
    pub(crate) cache_write_long: Option<Usd>,
    /// The price of one web search.
    #[serde(default)]
    web_search: Usd,
    /// The prices that replace the token prices above for a long prompt.
    #[serde(rename = "long")]
    long_context: Option<LongContextPrice>,
    /// The multiplier of token prices for each service tier, speed or region that a response may name.
    #[serde(default)]
    factors: BTreeMap<String, Usd>,
}

/// The prices of an entire call whose prompt exceeds `threshold_tokens`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct LongContextPrice {
    #[serde(rename = "above")]
    threshold_tokens: u64,
    input: Usd,
    output: Usd,
    cache_read: Option<Usd>,
    cache_write: Option<Usd>,
    cache_write_long: Option<Usd>,
}

impl ModelPrice {
    /// Returns the cost of `usage`, with token costs multiplied by the entry in `factors` for each of `modes`.
    pub(super) fn compute_cost(&self, usage: TokenUsage, modes: &[String]) -> Usd {
        let rates = self.select_rates(usage.prompt_tokens());
        let cache_write_rate = rates.cache_write.unwrap_or(rates.input);
        let long_write_tokens = usage.cache_write_long.min(usage.cache_write);
        let token_costs = [
            multiply_price(rates.input, usage.input),
            multiply_price(rates.output, usage.output),
            multiply_price(rates.cache_read.unwrap_or(rates.input), usage.cache_read),
            multiply_price(cache_write_rate, usage.cache_write - long_write_tokens),
            multiply_price(rates.cache_write_long.unwrap_or(cache_write_rate), long_write_tokens),
        ];

        // The cost stays a fraction until the end, so that it is rounded only once.
        let mut numerator = token_costs.into_iter().fold(U256::ZERO, U256::saturating_add);
        let mut denominator = U256::from(MILLION);
        for factor in modes.iter().filter_map(|mode| self.factors.get(mode)) {
            numerator = numerator.saturating_mul(factor.micros());
            denominator = denominator.saturating_mul(U256::from(MILLION));
        }

        let search_cost = multiply_price(self.web_search, usage.web_searches);
        Usd::from_micros_u256(numerator.div_ceil(denominator).saturating_add(search_cost))
    }

    fn select_rates(&self, prompt_tokens: u64) -> TokenRates {
        match self.long_context {
            Some(LongContextPrice { threshold_tokens, input, output, cache_read, cache_write, cache_write_long })
                if prompt_tokens > threshold_tokens =>
            {
                TokenRates { input, output, cache_read, cache_write, cache_write_long }
            }
            _ => {
                let Self { input, output, cache_read, cache_write, cache_write_long, .. } = *self;
                TokenRates { input, output, cache_read, cache_write, cache_write_long }
            }
        }
    }
}

/// The token prices that apply to one call.
struct TokenRates {
    input: Usd,
    output: Usd,
    cache_read: Option<Usd>,
    cache_write: Option<Usd>,
    cache_write_long: Option<Usd>,
}

/// Returns `price` times `count`, in millionths of a dollar.
fn multiply_price(price: Usd, count: u64) -> U256 {
    price.micros().saturating_mul(U256::from(count))
}
