//! Accumulates the usage that a model response reports, and prices the call.

use sentinel_util::text::truncate_chars;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ModelName, ModelPrice, ModelRegistry, TokenUsage, usage};
use crate::money::Usd;

/// The response members that affect pricing.
const USAGE_KEYS: [&str; 4] = ["model", "usage", "tool_usage", "service_tier"];
/// The keys under which a stream event may nest those members.
pub(super) const WRAPPER_KEYS: [&str; 2] = ["message", "response"];
/// The typical ratio for English text and source code.
const BYTES_PER_TOKEN: u64 = 4;
const MAX_MODE_CHARS: usize = 32;

/// The members of `usage` that select a price factor, in the order of `UsageAccumulator::pricing_modes`.
const PRICING_MODE_KEYS: [&str; 3] = ["service_tier", "speed", "inference_geo"];
const SERVICE_TIER_INDEX: usize = 0;

/// The usage that a response has reported so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UsageAccumulator {
    model: Option<ReportedModelName>,
    /// The latest value of each token count in `usage`.
    #[serde(rename = "counts")]
    usage_counts: Value,
    /// Whether the response has reported its final output count.
    is_final: bool,
    /// The service tier, the speed and the region.
    #[serde(rename = "modes")]
    pricing_modes: [String; 3],
    /// Usage that Anthropic bills but omits from the main counts, with the model that incurred it if one is named.
    #[serde(rename = "asides")]
    auxiliary_usage: Vec<(Option<ReportedModelName>, TokenUsage)>,
}

/// A model name from a response, which deserializes leniently.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ReportedModelName(#[serde(deserialize_with = "ModelName::deserialize_or_other")] ModelName);

impl ReportedModelName {
    fn new(text: &str) -> Self {
        Self(ModelName::parse_or_other(text))
    }
}

/// Token counts estimated from byte counts, for a response that reports no usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenEstimate {
    /// The estimated number of prompt tokens.
    pub input: u64,
    /// The estimated number of generated tokens.
    pub output: u64,
}

impl TokenEstimate {
    /// Estimates the tokens in a prompt of `prompt_bytes` and a response of `response_bytes`.
    pub fn from_byte_counts(prompt_bytes: u64, response_bytes: u64) -> Self {
        Self { input: Self::estimate_tokens(prompt_bytes), output: Self::estimate_tokens(response_bytes) }
    }

    pub(super) fn estimate_tokens(bytes: u64) -> u64 {
        bytes.div_ceil(BYTES_PER_TOKEN)
    }
}

/// The usage and cost of one call, as recorded in the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeteredCall {
    /// The model whose price was applied, or otherwise the best available name.
    #[serde(deserialize_with = "ModelName::deserialize_or_other")]
    pub model: ModelName,
    /// The token counts, including auxiliary usage.
    pub usage: TokenUsage,
    /// The cost, or `None` if the model has no price.
    pub cost: Option<Usd>,
    /// Whether an estimate replaced a missing final count.
    pub is_estimated: bool,
}

impl UsageAccumulator {
    /// Records the usage in `json`, which is a complete response or the data of one stream event.
    pub fn record_event(&mut self, json: &Value) {
        let wrapped = WRAPPER_KEYS.into_iter().map(|wrapper| (Some(wrapper), &json[wrapper]));
        for (wrapper, object) in wrapped.chain([(None, json)]) {
            for key in USAGE_KEYS {
                self.record_member(wrapper, key, &object[key]);
            }
        }
    }

    /// Records the response member `key`. `wrapper` is the key of the enclosing object, or `None` at the top level.
    pub(super) fn record_member(&mut self, wrapper: Option<&str>, key: &str, value: &Value) {
        match (key, value) {
            ("model", Value::String(name)) if !name.is_empty() => self.model = Some(ReportedModelName::new(name)),
            ("service_tier", _) => self.record_pricing_mode(SERVICE_TIER_INDEX, value),
            // OpenAI reports searches next to `usage`, and Anthropic inside it.
            ("tool_usage", _) => {
                if let Some(searches) = value["web_search"]["num_requests"].as_u64().filter(|count| *count > 0) {
                    self.usage_counts["server_tool_use"] = json!({ "web_search_requests": searches });
                }
            }
            ("usage", Value::Object(_)) => self.record_usage(wrapper, value),
            _ => {}
        }
    }

    /// Records a `usage` object, unless it contains no count.
    fn record_usage(&mut self, wrapper: Option<&str>, reported: &Value) {
        if TokenUsage::from_json(reported).is_none() {
            return;
        }
        if let Some(iterations) = reported["iterations"].as_array() {
            self.record_iterations(iterations);
        }

        // Counts are cumulative, and a later event may omit counts that an earlier one reported.
        for key in usage::list_count_keys().filter(|key| !reported[key].is_null() && reported[key] != 0) {
            self.usage_counts[key] = reported[key].clone();
        }
        // The usage inside `message` is the initial count at the start of a stream.
        self.is_final |= wrapper != Some("message");

        for (index, key) in PRICING_MODE_KEYS.into_iter().enumerate() {
            self.record_pricing_mode(index, &reported[key]);
        }
    }

    /// Records `usage.iterations`, Anthropic's usage for each model invocation within a call. After a fallback to
    /// another model, the main counts cover only the last model, although the stream started with the first.
    fn record_iterations(&mut self, iterations: &[Value]) {
        let get_model = |iteration: &Value| iteration["model"].as_str().map(ReportedModelName::new);
        let last = iterations
            .iter()
            .rfind(|iteration| iteration["type"] == "message" || iteration["type"] == "fallback_message");
        let final_model = last.and_then(get_model);
        let is_auxiliary = |iteration: &&Value| match iteration["type"].as_str() {
            Some("compaction" | "advisor_message") => true,
            Some("message") => {
                get_model(iteration).zip(final_model.as_ref()).is_some_and(|(model, final_model)| model != *final_model)
            }
            _ => false,
        };
        let auxiliary_usage = iterations
            .iter()
            .filter(is_auxiliary)
            .filter_map(|iteration| Some((get_model(iteration), TokenUsage::from_json(iteration)?)));
        self.auxiliary_usage = auxiliary_usage.collect();
        if let Some(iteration) = last.filter(|iteration| iteration["type"] == "fallback_message") {
            self.model = final_model.or(self.model.take());
            self.usage_counts = usage::list_count_keys().map(|key| (key, iteration[key].clone())).collect();
        }
    }

    fn record_pricing_mode(&mut self, index: usize, value: &Value) {
        if let Some(mode) = value.as_str() {
            truncate_chars(mode, MAX_MODE_CHARS).clone_into(&mut self.pricing_modes[index]);
        }
    }

    /// Returns the model named in the response.
    pub fn model(&self) -> Option<&ModelName> {
        self.model.as_ref().map(|ReportedModelName(name)| name)
    }

    /// Returns the counts reported so far, or `None` if there are none.
    pub fn usage(&self) -> Option<TokenUsage> {
        TokenUsage::from_json(&self.usage_counts)
    }

    /// Returns whether the response has reported its final count.
    pub(crate) fn is_final(&self) -> bool {
        self.is_final
    }
}

impl ModelRegistry {
    /// Prices a call as the model named in the response or, if that has no price, as `requested_model`. `estimate`
    /// replaces the counts that `reported` lacks.
    pub fn meter_call(
        &self,
        reported: &UsageAccumulator,
        requested_model: Option<&ModelName>,
        estimate: TokenEstimate,
    ) -> MeteredCall {
        let mut names = reported.model().into_iter().chain(requested_model);
        let priced_model = names.clone().find_map(|name| Some((name, self.find_price(name)?)));
        let mut usage = reported.usage().unwrap_or_default();
        if !reported.is_final {
            usage.output = usage.output.max(estimate.output);
            if usage.prompt_tokens() == 0 {
                usage.input = estimate.input;
            }
        }

        let cost = priced_model.map(|(_, price)| self.compute_total_cost(price, usage, reported));
        MeteredCall {
            model: priced_model.map(|(name, _)| name).or(names.next()).cloned().unwrap_or_else(ModelName::other),
            usage: reported.auxiliary_usage.iter().fold(usage, |sum, (_, auxiliary)| sum + *auxiliary),
            cost,
            is_estimated: !reported.is_final,
        }
    }

    /// Returns the cost of `main_usage` at `price`, plus the auxiliary usage in `reported` at each model's own price.
    fn compute_total_cost(&self, price: &ModelPrice, main_usage: TokenUsage, reported: &UsageAccumulator) -> Usd {
        let main_cost = price.compute_cost(main_usage, &reported.pricing_modes);
        reported.auxiliary_usage.iter().fold(main_cost, |total, (model, usage)| {
            let model_price = model.as_ref().and_then(|ReportedModelName(name)| self.find_price(name));
            total + model_price.unwrap_or(price).compute_cost(*usage, &reported.pricing_modes)
        })
    }
}
