//! Formats the spend summaries that `run`, `spend` and `stats` share.

use sentinel_core::money::Usd;
use sentinel_ledger::model_usage::ModelCallSummary;
use sentinel_proxy::reports::spend::RunSpendSummary;

use crate::cli::output::format_count;

/// Formats the payments and model calls of one run.
pub(crate) fn format_run_spend(summary: &RunSpendSummary) -> String {
    let budget = format_budget_suffix(summary.budget_usd);
    let models = format_model_spend(summary.models, summary.model_budget_usd)
        .map(|text| format!(", and {text}"))
        .unwrap_or_default();
    format!("{}{budget} USD in {}{models}", summary.spent_usd, format_count(summary.payments, "payment"))
}

/// Formats `summary` as in "0.42 of 1.00 USD in 3 model calls (1 unpriced)".
///
/// Returns `None` if there is neither a call nor a `budget`.
pub(crate) fn format_model_spend(summary: ModelCallSummary, budget: Option<Usd>) -> Option<String> {
    let calls = format_count(summary.calls, "model call")
        + &format_inexact_calls(summary.unpriced_calls, summary.estimated_calls);
    match budget {
        None if summary.calls <= 0 => None,
        None if summary.unpriced_calls == summary.calls => Some(format!("an unknown amount in {calls}")),
        _ => Some(format!("{}{} USD in {calls}", summary.usd, format_budget_suffix(budget))),
    }
}

/// Formats `budget` as " of 1.00", or returns an empty string if there is none.
pub(crate) fn format_budget_suffix(budget: Option<Usd>) -> String {
    budget.map(|budget| format!(" of {budget}")).unwrap_or_default()
}

/// Formats the nonzero counts as in " (1 unpriced, 2 estimated)".
pub(crate) fn format_inexact_calls(unpriced_count: i64, estimated_count: i64) -> String {
    match (unpriced_count > 0, estimated_count > 0) {
        (true, true) => format!(" ({unpriced_count} unpriced, {estimated_count} estimated)"),
        (true, false) => format!(" ({unpriced_count} unpriced)"),
        (false, true) => format!(" ({estimated_count} estimated)"),
        (false, false) => String::new(),
    }
}
