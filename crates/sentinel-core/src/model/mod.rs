//! Token usage, pricing and budgets for calls to language models.
//!
//! A [`UsageAccumulator`] collects the usage from a response, whole or event by event, and
//! [`ModelRegistry::meter_call`] prices it.

pub mod budget;
mod call_usage;
mod metering;
mod name;
mod price;
mod registry;
pub mod stream;
#[cfg(test)]
mod tests;
mod usage;

pub(crate) use self::price::ModelPrice;
pub use self::{
    call_usage::ModelCallUsage,
    metering::{MeteredCall, TokenEstimate, UsageAccumulator},
    name::ModelName,
    registry::{EffortLevel, ModelApi, ModelProvider, ModelRegistry},
    usage::{ModelUsageTotals, TokenUsage},
};

/// The request header that sentinel's own model client sends. A proxy that meters the call returns it in the response,
/// so that the call is not counted twice.
pub const METERING_HEADER: &str = "sentinel-metering";
/// The value of [`METERING_HEADER`] in a response.
pub const METERING_COUNTED_VALUE: &str = "counted";
