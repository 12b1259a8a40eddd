//! The metrics that come from the ledger, which are identical for every proxy that shares it.

use std::{collections::HashMap, sync::atomic::AtomicU64};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use sentinel_core::{money::Usd, policy::Policy};
use sentinel_ledger::{
    LedgerTransaction, SqlResult, approvals,
    totals::{TotalScope, to_utc_date},
};

use super::build_boolean_gauge;

type UsdGaugeFamily = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;

/// A snapshot of the pause state, pending approvals and budgets.
#[derive(Default)]
pub(crate) struct LedgerMetrics {
    is_paused: bool,
    pending_approval_count: usize,
    limit_gauges: UsdGaugeFamily,
    spent_gauges: UsdGaugeFamily,
}

/// Loads today's metrics for the budgets in `policy`. The number of SQL statements is independent of the number of
/// agents, hosts and payments.
pub(crate) fn load_ledger_metrics(
    transaction: &LedgerTransaction,
    policy: &Policy,
    now: Timestamp,
) -> SqlResult<LedgerMetrics> {
    let day = to_utc_date(now);
    let open_approvals = transaction.list_open_approvals(now)?;
    let metrics = LedgerMetrics {
        is_paused: transaction.is_paused()?,
        pending_approval_count: open_approvals
            .iter()
            .filter(|request| request.state == approvals::ApprovalState::Pending)
            .count(),
        ..LedgerMetrics::default()
    };
    metrics.add_budget(
        "daily",
        None,
        Some(policy.payments.max_daily),
        transaction.get_total(TotalScope::All, day)?.usd,
    );
    metrics.add_budget(
        "trial",
        None,
        Some(policy.payments.unknown.max_daily),
        transaction.get_total(TotalScope::Trial, day)?.usd,
    );
    metrics.add_budget(
        "model_daily",
        None,
        policy.models.max_daily,
        transaction.get_total(TotalScope::Models, day)?.usd,
    );
    let payment_totals: HashMap<_, _> = transaction.list_totals_by(TotalScope::Agent, day)?.into_iter().collect();
    let model_totals: HashMap<_, _> = transaction.list_totals_by(TotalScope::AgentModels, day)?.into_iter().collect();
    for (name, agent) in &policy.agents {
        for (budget, limit, totals) in
            [("agent", agent.max_daily, &payment_totals), ("model_agent", agent.model_max_daily, &model_totals)]
        {
            metrics.add_budget(
                budget,
                Some(name.as_str()),
                limit,
                totals.get(name.as_str()).map_or(Usd::ZERO, |total| total.usd),
            );
        }
    }
    Ok(metrics)
}

impl LedgerMetrics {
    /// Sets the gauges of one `budget`. The limit gauge is omitted if there is no `limit`.
    fn add_budget(&self, budget: &str, agent: Option<&str>, limit: Option<Usd>, spent: Usd) {
        let mut labels = vec![("budget", budget.to_owned())];
        if let Some(name) = agent {
            labels.push(("agent", name.to_owned()));
        }
        self.spent_gauges.get_or_create(&labels).set(spent.ratio_to(Usd::ONE));
        if let Some(limit) = limit {
            self.limit_gauges.get_or_create(&labels).set(limit.ratio_to(Usd::ONE));
        }
    }

    pub(crate) fn register(self, registry: &mut Registry) {
        registry.register("paused", "1 while the owner has paused payments", build_boolean_gauge(self.is_paused));
        registry.register(
            "approvals_pending",
            "Approval requests that await a decision",
            ConstGauge::new(self.pending_approval_count),
        );
        registry.register("budget_limit_usd", "Budget limit per UTC day", self.limit_gauges);
        registry.register("budget_spent_usd", "Amount counted against the budget today", self.spent_gauges);
    }
}
