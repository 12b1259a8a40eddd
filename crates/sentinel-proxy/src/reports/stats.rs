//! Sums model spend and payments by agent, project, command and model. It reads only running totals.

use std::{cmp::Reverse, collections::BTreeMap, num::NonZeroU32};

use jiff::{Span, Timestamp, civil::Date};
use sentinel_core::{model::ModelUsageTotals, money::Usd};
use sentinel_ledger::{
    JobLabel, LedgerTransaction, SqlResult,
    totals::{SpendTotal, to_utc_date},
};
use serde::{Deserialize, Serialize};

/// A date before every record in a ledger.
const EARLIEST_DATE: Date = Date::constant(1, 1, 1);

/// The spend of a period. Each list is sorted by cost, highest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpendStats {
    /// The first UTC day of the period, or `None` for the whole history.
    pub since: Option<Date>,
    /// The whole spend.
    pub total: SpendStatsRow,
    /// The spend of each agent.
    pub agents: Vec<SpendStatsRow>,
    /// The spend of each project.
    pub projects: Vec<SpendStatsRow>,
    /// The spend of each command.
    pub commands: Vec<SpendStatsRow>,
    /// The spend on each model.
    pub models: Vec<SpendStatsRow>,
}

/// The JSON form of one group's [`SpendTotal`] and [`ModelUsageTotals`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SpendStatsRow {
    /// The group's name, or `None` if it is unknown.
    pub name: Option<String>,
    /// The sum of the payments and the priced model calls.
    pub total_usd: Usd,
    /// The sum of the payments.
    pub x402_usd: Usd,
    /// The number of payments.
    pub payments: i64,
    /// The sum of the priced model calls, or `None` if there were calls and none has a price.
    pub model_usd: Option<Usd>,
    /// The number of model calls.
    pub calls: i64,
    /// The number of calls that have no price.
    pub unpriced_calls: i64,
    /// The number of calls whose usage was estimated.
    pub estimated_calls: i64,
    /// The input tokens that were neither read from a cache nor written to one.
    pub input_tokens: i64,
    /// The output tokens.
    pub output_tokens: i64,
    /// The input tokens that were read from a cache.
    pub cache_read_tokens: i64,
    /// The input tokens that were written to a cache.
    pub cache_write_tokens: i64,
}

/// Returns the spend of the last `day_count` UTC days including that of `now`, or of the whole history. With `agent`,
/// other agents are omitted.
pub fn compute_stats(
    transaction: &LedgerTransaction,
    day_count: Option<NonZeroU32>,
    agent: Option<&str>,
    now: Timestamp,
) -> SqlResult<SpendStats> {
    let since = day_count.and_then(|day_count| compute_first_day(day_count, now));
    let first_day = since.unwrap_or(EARLIEST_DATE);
    let is_included = |row_agent: &str| agent.is_none_or(|agent| agent == row_agent);

    let mut groups = SpendGroups::default();
    for row in transaction.list_payment_totals_since(first_day)?.iter().filter(|row| is_included(&row.agent)) {
        groups.add_spend(&row.agent, &row.job, Spend { payments: row.total, ..Spend::default() });
    }
    for row in transaction.list_model_usage_since(first_day)?.iter().filter(|row| is_included(&row.agent)) {
        let spend = Spend { usage: row.usage, ..Spend::default() };
        groups.add_spend(&row.agent, &row.job, spend);
        groups.models.add_spend(&row.model, spend);
    }
    Ok(SpendStats {
        since,
        total: groups.total.into_row(String::new()),
        agents: groups.agents.into_rows(),
        projects: groups.projects.into_rows(),
        commands: groups.commands.into_rows(),
        models: groups.models.into_rows(),
    })
}

/// Returns the first of the last `day_count` days, or `None` if that is before every record.
fn compute_first_day(day_count: NonZeroU32, now: Timestamp) -> Option<Date> {
    let span = Span::new().try_days(day_count.get() - 1).ok()?;
    to_utc_date(now).checked_sub(span).ok().filter(|first_day| *first_day > EARLIEST_DATE)
}

#[derive(Clone, Copy, Default)]
struct Spend {
    payments: SpendTotal,
    usage: ModelUsageTotals,
}

impl Spend {
    fn accumulate(&mut self, addend: Self) {
        self.payments = self.payments + addend.payments;
        self.usage = self.usage + addend.usage;
    }

    fn into_row(self, name: String) -> SpendStatsRow {
        let Self { payments, usage } = self;
        SpendStatsRow {
            name: (!name.is_empty()).then_some(name),
            total_usd: payments.usd + usage.usd,
            x402_usd: payments.usd,
            payments: payments.count,
            model_usd: (usage.calls == 0 || usage.unpriced_calls < usage.calls).then_some(usage.usd),
            calls: usage.calls,
            unpriced_calls: usage.unpriced_calls,
            estimated_calls: usage.estimated_calls,
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            cache_read_tokens: usage.cache_read_tokens,
            cache_write_tokens: usage.cache_write_tokens,
        }
    }
}

#[derive(Default)]
struct SpendGroups {
    total: Spend,
    agents: SpendByName,
    projects: SpendByName,
    commands: SpendByName,
    models: SpendByName,
}

impl SpendGroups {
    fn add_spend(&mut self, agent: &str, job: &JobLabel, spend: Spend) {
        self.total.accumulate(spend);
        self.agents.add_spend(agent, spend);
        self.projects.add_spend(&job.project, spend);
        self.commands.add_spend(&job.command, spend);
    }
}

#[derive(Default)]
struct SpendByName(BTreeMap<String, Spend>);

impl SpendByName {
    fn add_spend(&mut self, name: &str, spend: Spend) {
        self.0.entry(name.to_owned()).or_default().accumulate(spend);
    }

    fn into_rows(self) -> Vec<SpendStatsRow> {
        let mut rows: Vec<_> = self.0.into_iter().map(|(name, spend)| spend.into_row(name)).collect();
        rows.sort_by_key(|row| Reverse(row.total_usd));
        rows
    }
}
