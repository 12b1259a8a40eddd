//! `sentinel deny`: denies a request, or revokes its approval.

use anyhow::Result;
use sentinel_ledger::approvals::ApprovalResponse;

use super::approve::record_response;
use crate::cli::context::CommandContext;

#[derive(clap::Args)]
pub(crate) struct DenyArgs {
    /// The request's id
    id: String,
}

pub(crate) fn run(context: &CommandContext, args: DenyArgs) -> Result<()> {
    // A denial only restricts spending, so it must work even if the policy is invalid.
    let period = context.policy.load_policy().unwrap_or_default().payments.approval_expiry;
    context.print_report(&record_response(context, &args.id, ApprovalResponse::Deny, period)?, |request| {
        format!("Denied. For {period}, {} USD to {} on these terms is blocked.", request.amount_usd, request.host)
    })
}
