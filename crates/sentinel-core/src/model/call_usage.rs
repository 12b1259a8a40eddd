//! The usage of a call made by sentinel's own model client.

use serde::{Deserialize, Serialize};

use super::{MeteredCall, ModelName, ModelRegistry, TokenEstimate, UsageAccumulator};

/// The usage of one call, before pricing.
#[derive(Serialize, Deserialize)]
pub struct ModelCallUsage {
    /// The usage that the response reported.
    #[serde(rename = "reading")]
    pub reported_usage: UsageAccumulator,
    /// The model named in the request.
    #[serde(rename = "asked")]
    pub requested_model: ModelName,
    /// The fallback for counts that the response did not report.
    pub estimate: TokenEstimate,
    /// Whether a sentinel proxy reported that it metered this call.
    #[serde(rename = "is_counted")]
    pub is_metered_by_proxy: bool,
}

impl ModelCallUsage {
    /// Prices the call with the prices in `models`.
    pub fn calculate_cost(&self, models: &ModelRegistry) -> MeteredCall {
        models.meter_call(&self.reported_usage, Some(&self.requested_model), self.estimate)
    }
}
