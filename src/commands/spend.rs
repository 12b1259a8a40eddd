//! `sentinel spend`: shows today's spend against each budget.

use anyhow::Result;
use sentinel_core::policy::EnforcementMode;
use sentinel_proxy::reports::spend::{SpendReport, SpendSubtotal};
use sentinel_run::query::ReportQuery;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_first_rows},
    spend_format::{format_budget_suffix, format_model_spend, format_run_spend},
};

pub(crate) fn run(context: &CommandContext) -> Result<()> {
    context.print_report(&context.run_query(ReportQuery::Spend)?, |spend| format_spend(spend, !context.is_inside_run()))
}

fn format_spend(spend: &SpendReport, is_for_owner: bool) -> String {
    let SpendReport { day, today_usd, max_daily_usd, remaining_usd, trial_usd, trial_max_daily_usd, .. } = spend;
    let payments = format_count(spend.payments, "payment");
    let mut sections = vec![format!(
        "{day} (UTC): {today_usd} of {max_daily_usd} USD in {payments}; {remaining_usd} USD left\n\
         Trial pool for unknown hosts: {trial_usd} of {trial_max_daily_usd} USD"
    )];
    sections.extend(
        [format_subtotals("AGENT", &spend.agents), format_subtotals("HOST", &spend.hosts)].into_iter().flatten(),
    );
    sections.extend(format_model_section(spend));
    sections.extend(spend.runs.last().map(|run| format!("This run: {}.", format_run_spend(run))));
    if spend.mode == EnforcementMode::Monitor {
        sections.push("Monitor mode: payments are recorded, and no budget is enforced.".into());
    }
    if spend.paused {
        let hint = if is_for_owner { " `sentinel resume` resumes them." } else { "" };
        sections.push(format!("Payments are paused.{hint}"));
    }
    if spend.pending_approvals > 0 {
        sections.push(format!(
            "Waiting for the owner: {}. See `sentinel approvals`.",
            format_count(spend.pending_approvals, "request")
        ));
    }
    sections.join("\n\n")
}

/// Formats today's model spend, in total and for each agent with a budget. Returns `None` if there is none to show.
fn format_model_section(spend: &SpendReport) -> Option<String> {
    let mut agent_lines = String::new();
    for agent in &spend.models.agents {
        if let Some(agent_spend) = format_model_spend(agent.today, Some(agent.max_daily_usd)) {
            agent_lines += &format!("\n  {}: {agent_spend}", agent.name);
        }
    }
    let total = format_model_spend(spend.models.today, spend.models.max_daily_usd);
    if total.is_none() && agent_lines.is_empty() {
        return None;
    }
    Some(format!("Models: {}{agent_lines}", total.as_deref().unwrap_or("no calls")))
}

fn format_subtotals(heading: &str, subtotals: &[SpendSubtotal]) -> Option<String> {
    let build_row = |subtotal: &SpendSubtotal| {
        let budget = format_budget_suffix(subtotal.max_daily_usd);
        vec![subtotal.name.clone(), format!("{}{budget}", subtotal.today_usd), subtotal.payments.to_string()]
    };
    format_first_rows(&[heading, "USD", "PAYMENTS"], subtotals, build_row)
}
