//! Endpoints for today's spend and the daily history, which are read from the ledger's running totals.

use std::collections::HashMap;

use axum::{Json, extract::State};
use jiff::{SignedDuration, Timestamp, civil::Date};
use sentinel_core::{money::Usd, policy::Policy, timestamp_arg};
use sentinel_ledger::{
    LedgerTransaction, SqlResult,
    model_usage::DailyModelUsage,
    totals::{SpendTotal, TotalScope, to_utc_date},
};
use sentinel_proxy::reports::{spend, spend::SpendSubtotal};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{AdminStateExtractor, ApiResult, QueryParamsResult, validate_range};
use crate::error::AdminApiError;

const DEFAULT_DAYS: u32 = 30;
const MAX_DAYS: u32 = 366;
/// The maximum number of agents, hosts or models in one breakdown.
const MAX_BREAKDOWN_ENTRIES: usize = 20;

pub(crate) async fn get_status(State(admin): AdminStateExtractor) -> ApiResult {
    let report = admin.run_blocking_read(|admin, policy| {
        let (mut spend, models) = admin.with_store(|store| {
            let now = Timestamp::now();
            store.read(|transaction| {
                Ok((
                    spend::build_spend_report(transaction, policy, now)?,
                    get_daily_model_spend(transaction, policy, to_utc_date(now))?,
                ))
            })
        })?;
        spend.hosts.truncate(MAX_BREAKDOWN_ENTRIES);

        // An agent with its own budget is listed even if it has spent nothing.
        for (name, agent) in policy.agents.iter().filter(|(_, agent)| agent.max_daily.is_some()) {
            if spend.agents.iter().all(|subtotal| subtotal.name != name.as_str()) {
                spend.agents.push(SpendSubtotal {
                    name: name.to_string(),
                    today_usd: Usd::ZERO,
                    payments: 0,
                    max_daily_usd: agent.max_daily,
                });
            }
        }
        Ok(json!({
            "version": env!("CARGO_PKG_VERSION"),
            "demo": admin.is_demo,
            "policy_fault": admin.cached_policy().load_error,
            "spend": spend,
            "model_spend": models,
        }))
    });
    report.await.map(Json)
}

fn get_daily_model_spend(transaction: &LedgerTransaction, policy: &Policy, day: Date) -> SqlResult<Value> {
    let build_subtotal = |name: &str, scope, max_daily_usd| {
        let SpendTotal { usd, count } = transaction.get_total(scope, day)?;
        Ok(SpendSubtotal { name: name.into(), today_usd: usd, payments: count, max_daily_usd })
    };
    let agents_with_limits = policy.agents.iter().filter(|(_, agent)| agent.model_max_daily.is_some());
    let agents = agents_with_limits.map(|(name, agent)| {
        build_subtotal(name.as_str(), TotalScope::AgentModels(name.as_str()), agent.model_max_daily)
    });
    let agents = agents.collect::<SqlResult<Vec<_>>>()?;
    Ok(json!({ "all": build_subtotal("all", TotalScope::Models, policy.models.max_daily)?, "agents": agents }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SpendHistoryParams {
    days: Option<u32>,
}

/// A date, the name of an agent, host or model, and its total on that date.
type DailySpendRow = (String, String, SpendTotal);

/// The spend of one agent, host or model.
#[derive(Serialize)]
struct SpendSeries {
    name: String,
    #[serde(flatten)]
    total: SpendTotal,
    daily_usd: Vec<Usd>,
}

pub(crate) async fn get_history(
    State(admin): AdminStateExtractor,
    params: QueryParamsResult<SpendHistoryParams>,
) -> ApiResult {
    let day_count = validate_range("days", params?.days.unwrap_or(DEFAULT_DAYS), MAX_DAYS)?;
    let now = Timestamp::now();
    let to_date = |days_ago: u32| to_utc_date(now - SignedDuration::from_hours(24) * days_ago as i32);
    let days: Vec<_> = (0..day_count).rev().map(to_date).collect();
    let since = timestamp_arg::parse_since(&days[0].to_string()).map_err(AdminApiError::internal)?;
    let report = admin.read_ledger(move |transaction, _| {
        let (total, daily_usd) = get_daily_totals(transaction, TotalScope::All, &days)?;
        Ok(json!({
            "days": days,
            "total": total,
            "daily_usd": daily_usd,
            "agents": build_top_series(transaction.list_totals_since(TotalScope::Agent(""), days[0])?, &days),
            "hosts": build_top_series(transaction.list_totals_since(TotalScope::Host(""), days[0])?, &days),
            "model_spend": get_model_history(transaction, &days)?,
            "undelivered": transaction.sum_undelivered_since(since)?,
        }))
    });
    report.await.map(Json)
}

/// Returns the total of `scope` over `days`, and its spend on each day.
fn get_daily_totals(
    transaction: &LedgerTransaction,
    scope: TotalScope,
    days: &[Date],
) -> SqlResult<(SpendTotal, Vec<Usd>)> {
    let series = build_top_series(transaction.list_totals_since(scope, days[0])?, days).pop();
    Ok(series.map_or_else(
        || (SpendTotal::default(), vec![Usd::ZERO; days.len()]),
        |series| (series.total, series.daily_usd),
    ))
}

/// Returns the model spend over `days`. In these totals, the JSON field `payments` counts model calls.
fn get_model_history(transaction: &LedgerTransaction, days: &[Date]) -> SqlResult<Value> {
    let rows = transaction.list_model_usage_since(days[0])?;
    let unpriced_calls: i64 = rows.iter().map(|row| row.usage.unpriced_calls).sum();
    let to_spend_row = |DailyModelUsage { day, model, usage, .. }: DailyModelUsage| {
        (day, model, SpendTotal { usd: usage.usd, count: usage.calls })
    };
    let models = build_top_series(rows.into_iter().map(to_spend_row).collect(), days);
    let (total, daily_usd) = get_daily_totals(transaction, TotalScope::Models, days)?;
    Ok(json!({ "total": total, "daily_usd": daily_usd, "unpriced_calls": unpriced_calls, "models": models }))
}

/// Returns a series over `days` for each of the names in `rows` with the largest totals, largest first.
fn build_top_series(rows: Vec<DailySpendRow>, days: &[Date]) -> Vec<SpendSeries> {
    let dates: Vec<_> = days.iter().map(Date::to_string).collect();
    let mut spend_by_name = HashMap::<String, SparseSpend>::new();
    for (date, name, total) in rows {
        let Ok(day_index) = dates.binary_search(&date) else { continue };
        let spend = spend_by_name.entry(name).or_default();
        spend.total = SpendTotal { usd: spend.total.usd + total.usd, count: spend.total.count + total.count };
        spend.usd_by_day_index.push((day_index, total.usd));
    }

    let mut ranked: Vec<_> = spend_by_name.into_iter().collect();
    ranked.sort_by(|(left_name, left), (right_name, right)| {
        right.total.usd.cmp(&left.total.usd).then_with(|| left_name.cmp(right_name))
    });
    ranked.into_iter().take(MAX_BREAKDOWN_ENTRIES).map(|(name, spend)| spend.into_series(name, days.len())).collect()
}

/// The spend of one agent, host or model, without the days that have no spend. Only the entries with the largest totals
/// are expanded to a dense series.
#[derive(Default)]
struct SparseSpend {
    total: SpendTotal,
    usd_by_day_index: Vec<(usize, Usd)>,
}

impl SparseSpend {
    fn into_series(self, name: String, day_count: usize) -> SpendSeries {
        let mut daily_usd = vec![Usd::ZERO; day_count];
        for (day_index, usd) in self.usd_by_day_index {
            daily_usd[day_index] = daily_usd[day_index] + usd;
        }
        SpendSeries { name, total: self.total, daily_usd }
    }
}
