//! `sentinel approvals`: lists pending approval requests and the decisions in effect.

use anyhow::Result;
use sentinel_ledger::approvals::{ApprovalRequest, ApprovalState};
use sentinel_run::query::ReportQuery;

use crate::cli::{
    context::CommandContext,
    output::{format_table_or, format_time},
};

pub(crate) fn run(context: &CommandContext) -> Result<()> {
    let requests: Vec<ApprovalRequest> = context.run_query(ReportQuery::Approvals)?;
    context.print_report(&requests, |requests| {
        let header = ["ID", "STATE", "AGENT", "USD", "TO", "WHY", "UNTIL (UTC)"];
        let table = format_table_or("No approval request is pending.", &header, requests.iter().map(build_row));
        let can_answer =
            !context.is_inside_run() && requests.iter().any(|request| request.state == ApprovalState::Pending);
        if can_answer { table + "\n\nAnswer with `sentinel approve ID` or `sentinel deny ID`." } else { table }
    })
}

fn build_row(request: &ApprovalRequest) -> Vec<String> {
    let amount = match request.get_allowance() {
        Some(allowance) => format!("{} of {}", allowance.spent, allowance.limit),
        None => request.amount_usd.to_string(),
    };
    let path = if request.state == ApprovalState::Allowance { "" } else { &request.path };
    vec![
        request.id.clone(),
        request.state.as_str().into(),
        request.agent.clone(),
        amount,
        format!("{}{path}", request.host),
        request.code.clone(),
        format_time(request.expires_at),
    ]
}
