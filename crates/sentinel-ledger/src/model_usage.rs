//! Model spend. It is stored only as running totals: by day, agent, job and model, and for each budget.

use std::collections::{HashMap, HashSet};

use jiff::{Timestamp, civil::Date};
use sentinel_core::{
    model::{
        MeteredCall, ModelName, ModelUsageTotals,
        budget::{ModelBudget, ModelBudgetScope},
    },
    money::Usd,
    policy::{AgentName, Policy},
};
use serde::{Deserialize, Serialize};

use crate::{
    JobLabel, LedgerState, LedgerTransaction, Principal, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::LookupKey,
    totals::{SpendTotal, TotalScope, to_utc_date},
};

/// The maximum number of model names stored for one agent, day and job. Further models are counted as `(other)`.
pub const MAX_DISTINCT_MODELS: i64 = 100;

const UPSERT_MODEL_USAGE: BatchStatement = BatchStatement::new(
    "INSERT INTO model_totals (day, agent, project, command, model, usd, calls, unpriced_calls, estimated_calls,
                               input_tokens, output_tokens, cache_read_tokens, cache_write_tokens)
     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)
     ON CONFLICT (day, agent, project, command, model) DO UPDATE
     SET usd = $6, calls = $7, unpriced_calls = $8, estimated_calls = $9, input_tokens = $10, output_tokens = $11,
         cache_read_tokens = $12, cache_write_tokens = $13",
);

/// One day's calls to one model by one agent on one job.
#[derive(Clone, Debug)]
pub struct DailyModelUsage {
    /// The UTC date.
    pub day: String,
    /// The agent's name.
    pub agent: String,
    /// The project and the command.
    pub job: JobLabel,
    /// The model's name.
    pub model: String,
    /// The totals of the calls.
    pub usage: ModelUsageTotals,
}

/// The totals of the model calls of a run or a day.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCallSummary {
    /// The cost of the calls that have a price.
    pub usd: Usd,
    /// The number of calls.
    pub calls: i64,
    /// The number of calls that have no price.
    pub unpriced_calls: i64,
    /// The number of calls whose usage was estimated.
    pub estimated_calls: i64,
}

impl From<ModelUsageTotals> for ModelCallSummary {
    fn from(ModelUsageTotals { usd, calls, unpriced_calls, estimated_calls, .. }: ModelUsageTotals) -> Self {
        Self { usd, calls, unpriced_calls, estimated_calls }
    }
}

/// A model budget that applies to a principal.
pub struct ModelLimit<'a> {
    /// The kind of budget.
    pub budget_scope: ModelBudgetScope,
    /// The total that the budget limits.
    pub total_scope: TotalScope<'a>,
    /// The spending limit.
    pub limit: Usd,
}

impl Principal {
    /// Returns the model budgets of `policy` and of this principal's runs that apply to it.
    pub fn iter_model_limits<'a>(&'a self, policy: &Policy) -> impl Iterator<Item = ModelLimit<'a>> + use<'a> {
        let build_limit = |budget_scope, total_scope, limit: Option<Usd>| {
            Some(ModelLimit { budget_scope, total_scope, limit: limit? })
        };
        let agent_limit = policy.agents.get(&self.agent).and_then(|agent| agent.model_max_daily);
        let daily_limits = [
            build_limit(ModelBudgetScope::GlobalDaily, TotalScope::Models, policy.models.max_daily),
            build_limit(ModelBudgetScope::Agent, TotalScope::AgentModels(self.agent.as_str()), agent_limit),
        ];
        let run_limits = self
            .runs
            .iter()
            .map(move |run| build_limit(ModelBudgetScope::Run, TotalScope::RunModels(&run.id), run.model_budget));
        daily_limits.into_iter().chain(run_limits).flatten()
    }
}

/// The rows of one day, agent and job.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ModelGroupKey {
    day: Date,
    agent: AgentName,
    job: JobLabel,
}

#[derive(Default)]
pub(crate) struct ModelGroup {
    usage_by_model: HashMap<String, ModelUsageTotals>,
    changed_models: HashSet<String>,
}

impl LookupKey for ModelGroupKey {
    type Value = ModelGroup;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT * FROM model_totals WHERE day = $1 AND agent = $2 AND project = $3 AND command = $4",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.day, self.agent.as_str(), self.job.project, self.job.command]
    }

    fn add_row(group: &mut ModelGroup, row: &SqlRow) -> SqlResult<()> {
        group.usage_by_model.insert(row.get("model")?, read_model_usage_row(row)?);
        Ok(())
    }
}

/// Model calls to be recorded.
#[derive(Clone, Copy)]
pub struct ModelUsageEntry<'a> {
    /// The agent and the runs that made the calls.
    pub principal: &'a Principal,
    /// The project and the command.
    pub job: &'a JobLabel,
    /// The model that was called.
    pub model: &'a ModelName,
    /// The totals of the calls.
    pub usage: ModelUsageTotals,
    /// The UTC day that the calls count against.
    pub day: Date,
}

impl<'a> ModelUsageEntry<'a> {
    fn to_group_key(self) -> ModelGroupKey {
        ModelGroupKey { day: self.day, agent: self.principal.agent.clone(), job: self.job.clone() }
    }

    /// Returns each total that the entry changes, with the increment.
    fn list_increments(self) -> Vec<(TotalScope<'a>, SpendTotal)> {
        let ModelUsageTotals { usd, calls, unpriced_calls, estimated_calls, .. } = self.usage;
        let spend = SpendTotal { usd, count: calls };
        let mut increments =
            vec![(TotalScope::Models, spend), (TotalScope::AgentModels(self.principal.agent.as_str()), spend)];
        for run in &self.principal.runs {
            increments.extend([
                (TotalScope::RunModels(&run.id), spend),
                (TotalScope::RunUnpriced(&run.id), SpendTotal { usd: Usd::ZERO, count: unpriced_calls }),
                (TotalScope::RunEstimated(&run.id), SpendTotal { usd: Usd::ZERO, count: estimated_calls }),
            ]);
        }
        increments.retain(|(_, increment)| increment.count != 0);
        increments
    }
}

impl LedgerState {
    /// Requests the rows that [`list_model_budgets`](Self::list_model_budgets) reads.
    pub fn request_model_budgets(&mut self, policy: &Policy, principal: &Principal, day: Date) {
        for limit in principal.iter_model_limits(policy) {
            self.request_total(limit.total_scope, day);
        }
    }

    /// Returns the limit and the spend on `day` of each model budget that applies to `principal`.
    pub fn list_model_budgets(&self, policy: &Policy, principal: &Principal, day: Date) -> Vec<ModelBudget> {
        let to_budget = |ModelLimit { budget_scope, total_scope, limit }| ModelBudget {
            scope: budget_scope,
            limit,
            spent: self.get_total(total_scope, day).usd,
        };
        principal.iter_model_limits(policy).map(to_budget).collect()
    }

    /// Requests the rows that [`record_model_usage`](Self::record_model_usage) changes.
    pub fn request_model_usage(&mut self, entry: ModelUsageEntry) {
        for (scope, _) in entry.list_increments() {
            self.request_total(scope, entry.day);
        }
        self.model_usage.request(entry.to_group_key());
    }

    /// Adds `entry` to its totals.
    pub fn record_model_usage(&mut self, entry: ModelUsageEntry) {
        for (scope, increment) in entry.list_increments() {
            self.update_total(scope, entry.day, |total| total + increment);
        }

        let group = self.model_usage.get_mut(&entry.to_group_key());
        let has_capacity = (group.usage_by_model.len() as i64) < MAX_DISTINCT_MODELS;
        let model = if has_capacity || group.usage_by_model.contains_key(entry.model.as_str()) {
            entry.model.as_str().to_owned()
        } else {
            ModelName::other().as_str().to_owned()
        };
        group.changed_models.insert(model.clone());
        let usage = group.usage_by_model.entry(model).or_default();
        *usage = *usage + entry.usage;
    }
}

impl LedgerTransaction<'_> {
    /// Returns the limit and the spend at `now` of each model budget that applies to `principal`.
    pub fn load_model_budgets(
        &self,
        policy: &Policy,
        principal: &Principal,
        now: Timestamp,
    ) -> SqlResult<Vec<ModelBudget>> {
        let day = to_utc_date(now);
        let state = self.read_state(|state| state.request_model_budgets(policy, principal, day))?;
        Ok(state.list_model_budgets(policy, principal, day))
    }

    /// Records one `call` that `principal` made for `job` at `now`.
    pub fn record_model_call(
        &self,
        principal: &Principal,
        job: &JobLabel,
        call: &MeteredCall,
        now: Timestamp,
    ) -> SqlResult<()> {
        self.record_model_calls(principal, job, &call.model, call.into(), to_utc_date(now))
    }

    /// Records the `usage` of `model` by `principal` for `job` on `day`.
    pub fn record_model_calls(
        &self,
        principal: &Principal,
        job: &JobLabel,
        model: &ModelName,
        usage: ModelUsageTotals,
        day: Date,
    ) -> SqlResult<()> {
        let entry = ModelUsageEntry { principal, job, model, usage, day };
        let mut state = self.read_state(|state| state.request_model_usage(entry))?;
        state.record_model_usage(entry);
        self.apply_changes(state)
    }

    /// Returns the usage of each day from `first_day` on, oldest first.
    pub fn list_model_usage_since(&self, first_day: Date) -> SqlResult<Vec<DailyModelUsage>> {
        self.query_all("SELECT * FROM model_totals WHERE day >= $1 ORDER BY day", params![first_day], |row| {
            Ok(DailyModelUsage {
                day: row.get("day")?,
                agent: row.get("agent")?,
                job: JobLabel { project: row.get("project")?, command: row.get("command")? },
                model: row.get("model")?,
                usage: read_model_usage_row(row)?,
            })
        })
    }

    /// Returns the totals of the model calls of the run with `run_id`.
    pub fn summarize_run_model_calls(&self, run_id: &str, now: Timestamp) -> SqlResult<ModelCallSummary> {
        let day = to_utc_date(now);
        let SpendTotal { usd, count: calls } = self.get_total(TotalScope::RunModels(run_id), day)?;
        Ok(ModelCallSummary {
            usd,
            calls,
            unpriced_calls: self.get_total(TotalScope::RunUnpriced(run_id), day)?.count,
            estimated_calls: self.get_total(TotalScope::RunEstimated(run_id), day)?.count,
        })
    }

    pub(crate) fn write_model_usage(&self, state: &LedgerState) -> SqlResult<()> {
        let mut rows = Vec::new();
        for (key, group) in state.model_usage.iter_changed() {
            for model in &group.changed_models {
                let usage = &group.usage_by_model[model];
                let mut row = key.to_params();
                row.extend(owned_params![
                    model,
                    usage.usd,
                    usage.calls,
                    usage.unpriced_calls,
                    usage.estimated_calls,
                    usage.input_tokens,
                    usage.output_tokens,
                    usage.cache_read_tokens,
                    usage.cache_write_tokens,
                ]);
                rows.push(row);
            }
        }
        self.execute_batch(UPSERT_MODEL_USAGE, rows)
    }
}

fn read_model_usage_row(row: &SqlRow) -> SqlResult<ModelUsageTotals> {
    Ok(ModelUsageTotals {
        usd: row.get("usd")?,
        calls: row.get("calls")?,
        unpriced_calls: row.get("unpriced_calls")?,
        estimated_calls: row.get("estimated_calls")?,
        input_tokens: row.get("input_tokens")?,
        output_tokens: row.get("output_tokens")?,
        cache_read_tokens: row.get("cache_read_tokens")?,
        cache_write_tokens: row.get("cache_write_tokens")?,
    })
}
