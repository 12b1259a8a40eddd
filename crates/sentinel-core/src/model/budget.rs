//! Checks model calls against the model budgets. A call's cost is known only after it completes, so the last call may
//! exceed a limit.

use super::{ModelName, ModelRegistry};
use crate::{
    money::Usd,
    refusal::{Refusal, RefusalCode},
};

/// A model budget that applies to the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModelBudget {
    /// The calls that count against the budget.
    pub scope: ModelBudgetScope,
    /// The amount that may be spent.
    pub limit: Usd,
    /// The amount spent so far.
    pub spent: Usd,
}

/// The calls that count against a [`ModelBudget`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelBudgetScope {
    /// The calls of all agents in a UTC day.
    GlobalDaily,
    /// The calls of one agent in a UTC day.
    Agent,
    /// The calls of one run.
    Run,
}

/// Returns a refusal if one of `budgets` is exhausted, or if there is a budget and `model` has no price in `models`.
pub fn check_budgets(budgets: &[ModelBudget], models: &ModelRegistry, model: &ModelName) -> Result<(), Refusal> {
    if let Some(ModelBudget { scope, limit, spent }) = budgets.iter().find(|budget| budget.spent >= budget.limit) {
        let (code, budget_owner) = match scope {
            ModelBudgetScope::GlobalDaily => (RefusalCode::ModelBudgetExceeded, "Today's"),
            ModelBudgetScope::Agent => (RefusalCode::AgentModelBudgetExceeded, "This agent's daily"),
            ModelBudgetScope::Run => (RefusalCode::RunModelBudgetExceeded, "This run's"),
        };
        return Err(code.with_message(format!(
            "{budget_owner} model budget of {limit} USD is spent: calls have cost {spent} USD."
        )));
    }
    if !budgets.is_empty() && models.find_price(model).is_none() {
        let message =
            format!("The model {model} has no price, so a call to it cannot be counted against the model budget.");
        return Err(RefusalCode::ModelUnpriced.with_message(message));
    }
    Ok(())
}

/// Returns the refusal for a call whose cost cannot be determined. `reason` completes a sentence that starts with "This
/// request".
pub fn build_unmetered_refusal(reason: &str) -> Refusal {
    RefusalCode::ModelUnmetered
        .with_message(format!("This request {reason}, so it cannot be counted against the model budget."))
}
