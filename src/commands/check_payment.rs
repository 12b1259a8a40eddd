//! `sentinel check-payment`: simulates the policy decision for a payment.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_core::{host::Host, money::Usd, policy::AgentName};
use sentinel_proxy::reports::spend::{PaymentCheckRequest, PaymentCheckResult};
use sentinel_run::{query::ReportQuery, setup::find_listed_agent};

use crate::cli::{context::CommandContext, error::get_decision_exit_code};

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if it would be allowed, 3 if blocked, and 5 if it would need approval.")]
pub(crate) struct CheckPaymentArgs {
    /// The host that would be paid
    #[arg(long, value_name = "HOST")]
    domain: Host,
    /// The amount
    #[arg(long, value_name = "USD", allow_hyphen_values = true)]
    amount: Usd,
    /// The agent whose own limits also apply
    #[arg(long, value_name = "NAME")]
    agent: Option<AgentName>,
    /// The network, for a mandate that names one and for a testnet's score
    #[arg(long)]
    network: Option<String>,
    /// The payee, for a mandate that names its payees
    #[arg(long, value_name = "ADDRESS")]
    pay_to: Option<String>,
    /// Assume this spend for today, if it exceeds the amount in the ledger
    #[arg(long, value_name = "USD")]
    daily_spent: Option<Usd>,
    /// Assume this RouteScore for the host, which can only make the decision stricter
    #[arg(long, value_name = "0-100", value_parser = clap::value_parser!(i64).range(0..=100))]
    route_score: Option<i64>,
}

pub(crate) fn run(context: &CommandContext, args: CheckPaymentArgs) -> Result<ExitCode> {
    if args.agent.is_some() && !context.is_inside_run() {
        find_listed_agent(&context.policy.load_policy()?, args.agent.as_ref())?;
    }
    let request = PaymentCheckRequest {
        agent: args.agent,
        domain: args.domain,
        amount_usd: args.amount,
        daily_spent_usd: args.daily_spent,
        route_score: args.route_score.and_then(|score| score.try_into().ok()),
        network: args.network,
        pay_to: args.pay_to,
    };
    let result: PaymentCheckResult = context.run_query(ReportQuery::Check(request))?;
    context.print_report(&result, |result| format!("{}: {}", result.decision.as_str(), result.message))?;
    Ok(get_decision_exit_code(result.decision))
}
