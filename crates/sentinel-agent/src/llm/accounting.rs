//! The ledger operations that the model client needs. Inside a run, the outer proxy provides them.

use sentinel_core::{
    model::{MeteredCall, ModelCallUsage, ModelName},
    refusal::Refusal,
};
use sentinel_net::transport::BoxError;

/// Admits and records model calls. Each method fails if the policy or the ledger cannot be accessed.
pub trait ModelAccounting {
    /// Returns the refusal if the model budgets do not allow a call to `model`.
    fn check_budget(&self, model: &ModelName) -> Result<Option<Refusal>, BoxError>;

    /// Prices `usage`, and records it unless a proxy has already done so.
    fn record_usage(&self, usage: ModelCallUsage) -> Result<MeteredCall, BoxError>;
}
