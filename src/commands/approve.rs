//! `sentinel approve`: approves a pending request, after confirming that the caller is the owner.

use anyhow::Result;
use jiff::Timestamp;
use sentinel_config::edit;
use sentinel_core::{money::Usd, policy::PolicyDuration};
use sentinel_ledger::approvals::{ApprovalRequest, ApprovalResponse};
use sentinel_proxy::gate::approvals;

use crate::cli::{confirm::OwnerArgs, context::CommandContext, output::format_labeled_values};

#[derive(clap::Args)]
pub(crate) struct ApproveArgs {
    /// The request's id, from the refusal or from `sentinel approvals`
    id: String,
    /// Allow this agent to pay this host and payee up to this total without further approval
    #[arg(long, value_name = "USD")]
    up_to: Option<Usd>,
    /// How long the approval lasts [default: 24h for an allowance, else the policy's approval_expiry]
    #[arg(long = "for", value_name = "TIME")]
    period: Option<PolicyDuration>,
    /// Also add the host to the policy's trusted_domains
    #[arg(long)]
    trust: bool,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub(crate) fn run(context: &CommandContext, args: ApproveArgs) -> Result<()> {
    let (response, period) = match args.up_to {
        Some(limit) => (ApprovalResponse::GrantAllowance(limit), approvals::DEFAULT_ALLOWANCE_PERIOD),
        None => (ApprovalResponse::ApproveOnce, context.policy.load_policy()?.payments.approval_expiry),
    };
    let period = args.period.unwrap_or(period);
    let request = context.read_ledger(|transaction| {
        approvals::validate_approval_response(transaction, &args.id, response, Timestamp::now())
    })??;

    let mut grant = match args.up_to {
        Some(limit) => format!("up to {limit} USD to {} within {period}", request.host),
        None => format!("one payment of {} USD to {} within {period}", request.amount_usd, request.host),
    };
    if args.trust {
        grant += &format!(", and trust in {} and its subdomains", request.host);
    }
    args.owner.confirm(context, &format!("{}\n\nApprove {grant}?", format_request(&request)))?;

    if args.trust {
        edit::add_trusted_domain(&context.policy, &request.host.parse()?)?;
    }
    context.print_report(&record_response(context, &request.id, response, period)?, |_| {
        format!("Approved {grant}. The agent can retry now.")
    })
}

/// Stores `response` to the request with `id`, in effect for `period`, and returns the updated request.
pub(super) fn record_response(
    context: &CommandContext,
    id: &str,
    response: ApprovalResponse,
    period: PolicyDuration,
) -> Result<ApprovalRequest> {
    let now = Timestamp::now();
    Ok(context.write_ledger(|transaction| {
        approvals::apply_approval_response(transaction, id, response, now, period.add_to(now))
    })??)
}

fn format_request(request: &ApprovalRequest) -> String {
    format_labeled_values([
        ("Agent", request.agent.clone()),
        ("Resource", format!("{}{}", request.host, request.path)),
        ("Price", format!("{} USD, in token {} on {}", request.amount_usd, request.asset, request.network)),
        ("Payee", request.pay_to.clone()),
        ("Reason", request.message.clone()),
    ])
}
