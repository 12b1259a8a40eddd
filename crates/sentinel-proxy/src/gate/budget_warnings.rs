//! Finds the budgets whose warning threshold an amount has just crossed.

use jiff::civil::Date;
use sentinel_core::{
    decide::{AllowReason, BudgetUsage, PolicyVerdict},
    money::Usd,
    policy::Policy,
};
use sentinel_ledger::{LedgerState, Principal, totals::TotalScope};

use crate::alert::{Alert, BudgetScope};

/// An amount that has just been added to the totals in `state`.
pub(super) struct CountedSpend<'a> {
    pub state: &'a LedgerState,
    pub policy: &'a Policy,
    pub principal: &'a Principal,
    pub amount: Usd,
    pub day: Date,
}

impl CountedSpend<'_> {
    /// Returns the warnings for a payment that was admitted with `verdict`.
    pub(super) fn find_payment_warnings(&self, verdict: &PolicyVerdict) -> Vec<Alert> {
        let Principal { agent, runs } = self.principal;
        let payments = &self.policy.payments;
        let is_trial = *verdict == Ok(AllowReason::Trial);
        let daily_limits = [
            (TotalScope::All, Some(payments.max_daily)),
            (TotalScope::Agent(agent.as_str()), self.policy.agents.get(agent).and_then(|agent| agent.max_daily)),
            (TotalScope::Trial, is_trial.then_some(payments.unknown.max_daily)),
        ];
        let run_limits = runs.iter().map(|run| (TotalScope::Run(&run.id), run.budget));
        daily_limits
            .into_iter()
            .chain(run_limits)
            .filter_map(|(scope, limit)| self.find_warning(scope, limit?))
            .collect()
    }

    /// Returns the warnings for model calls.
    pub(super) fn find_model_warnings(&self) -> Vec<Alert> {
        let limits = self.principal.iter_model_limits(self.policy);
        limits.filter_map(|limit| self.find_warning(limit.total_scope, limit.limit)).collect()
    }

    fn find_warning(&self, scope: TotalScope, limit: Usd) -> Option<Alert> {
        let usage = BudgetUsage { limit, spent: self.state.get_total(scope, self.day).usd };
        Alert::from_threshold_crossing(usage, self.amount, || self.to_budget_scope(scope))
    }

    fn to_budget_scope(&self, scope: TotalScope) -> BudgetScope {
        let daily = |kind, name: Option<&str>| BudgetScope { kind, name: name.map(String::from), day: Some(self.day) };
        let per_run = |kind, id: &str| BudgetScope { kind, name: Some(id.to_owned()), day: None };
        match scope {
            TotalScope::Trial => daily("trial", None),
            TotalScope::Agent(name) => daily("agent", Some(name)),
            TotalScope::Run(id) => per_run("run", id),
            TotalScope::Models => daily("model_daily", None),
            TotalScope::AgentModels(name) => daily("model_agent", Some(name)),
            TotalScope::RunModels(id) => per_run("model_run", id),
            _ => daily("daily", None),
        }
    }
}
