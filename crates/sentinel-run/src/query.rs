//! The read-only queries behind the reporting commands. They run against the home's ledger or, inside a run, in the
//! outer proxy.

use jiff::Timestamp;
use sentinel_core::{
    catalog,
    host::Host,
    model::{ModelName, budget},
    money::Usd,
    policy::{EnforcementMode, Policy},
};
use sentinel_ledger::{LedgerTransaction, Principal, SqlResult, search::HistoryFilter};
use sentinel_proxy::{
    gate::simulator::PolicySimulator,
    reports::{
        explain::explain_host, service_ranking, service_ranking::RankingPurpose, spend, spend::PaymentCheckRequest,
        stats::compute_stats,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The maximum number of rows that one query returns to an agent.
const MAX_AGENT_ROWS: u32 = 10_000;

/// A query for a report.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReportQuery {
    /// Today's spend against each budget.
    Spend,
    /// Model usage statistics.
    Stats {
        /// The number of most recent days to cover, or `None` for all.
        days: Option<std::num::NonZeroU32>,
    },
    /// The most recent payments.
    Payments {
        /// The maximum number of rows.
        limit: u32,
        /// The conditions that each payment must meet.
        filter: HistoryFilter,
    },
    /// The most recent refusals.
    Refusals {
        /// The maximum number of rows.
        limit: u32,
        /// The conditions that each refusal must meet.
        filter: HistoryFilter,
    },
    /// One payment.
    Payment {
        /// The payment's id in the ledger.
        id: i64,
    },
    /// The open approval requests.
    Approvals,
    /// The verdict that a payment would get now.
    Check(PaymentCheckRequest),
    /// The guard's verdict on the effects of a command or a file access.
    Guard(sentinel_guard::Effects),
    /// The configured model providers.
    Providers,
    /// The refusal that a call to a model would get now, if any.
    ModelCall(ModelName),
    /// The categories of the service catalog.
    Categories,
    /// The services in the catalog.
    Services {
        /// The conditions that each service must meet.
        filter: catalog::ServiceFilter,
        /// The maximum number of rows.
        limit: u32,
    },
    /// The services in the catalog, best first.
    Shortlist {
        /// The conditions that each service must meet.
        filter: catalog::ServiceFilter,
        /// The maximum number of rows.
        limit: u32,
        /// What the ranking is used for.
        purpose: RankingPurpose,
    },
    /// The explanation of a host's RouteScore and trust tier.
    Explain {
        /// The host to explain.
        host: Host,
        /// The payment amount to evaluate, if any.
        amount_usd: Option<Usd>,
    },
}

/// Runs `query` for `requester` and returns the report as JSON.
///
/// An agent sees its own records and the totals that apply to it. The owner, whose `requester` is `None`, sees all.
pub fn execute_query(
    transaction: &LedgerTransaction,
    policy: &Policy,
    requester: Option<&Principal>,
    query: ReportQuery,
    now: Timestamp,
) -> SqlResult<Value> {
    let agent_name = requester.map(|principal| principal.agent.as_str());
    let can_view = |record_agent: &str| agent_name.is_none_or(|name| name == record_agent);
    let clamp_limit = |limit: u32| if requester.is_some() { limit.min(MAX_AGENT_ROWS) } else { limit };
    let restrict_filter =
        |filter: HistoryFilter| HistoryFilter { agent: agent_name.map(String::from).or(filter.agent), ..filter };
    let default_principal = Principal::default();
    let principal = requester.unwrap_or(&default_principal);
    let create_simulator = || PolicySimulator::new(transaction, policy, principal, now);

    Ok(match query {
        ReportQuery::Spend => build_spend_report(transaction, policy, requester, now)?,
        ReportQuery::Stats { days } => json!(compute_stats(transaction, days, agent_name, now)?),
        ReportQuery::Payments { filter, .. } | ReportQuery::Refusals { filter, .. }
            if filter.agent.as_deref().is_some_and(|agent| !can_view(agent)) =>
        {
            json!([])
        }
        ReportQuery::Payments { limit, filter } => {
            json!(transaction.find_payments(&restrict_filter(filter), clamp_limit(limit))?)
        }
        ReportQuery::Refusals { limit, filter } => {
            json!(transaction.find_refusals(&restrict_filter(filter), clamp_limit(limit))?)
        }
        ReportQuery::Payment { id } => json!(transaction.get_payment(id)?.filter(|payment| can_view(&payment.agent))),
        ReportQuery::Approvals => {
            let mut approvals = transaction.list_open_approvals(now)?;
            approvals.retain(|approval| can_view(&approval.agent));
            json!(approvals)
        }
        ReportQuery::Check(request) => {
            let named_principal = Principal { agent: request.agent.clone().unwrap_or_default(), runs: Vec::new() };
            json!(spend::check_payment(transaction, policy, requester.unwrap_or(&named_principal), request, now)?)
        }
        ReportQuery::Providers => json!(policy.models.providers()),
        ReportQuery::ModelCall(model) => {
            let budgets = transaction.load_model_budgets(policy, principal, now)?;
            let refusal = budget::check_budgets(&budgets, &policy.models, &model).err();
            if policy.mode == EnforcementMode::Monitor { Value::Null } else { json!(refusal) }
        }
        ReportQuery::Guard(effects) => {
            let effects = effects.with_sentinel_home(Some(transaction.home_directory()));
            json!(sentinel_guard::evaluate_effects(policy, &effects))
        }
        ReportQuery::Categories => json!(service_ranking::list_categories(transaction)?),
        ReportQuery::Services { filter, limit } => {
            json!(service_ranking::build_inventory(&create_simulator(), &filter, clamp_limit(limit), agent_name)?)
        }
        ReportQuery::Shortlist { filter, limit, purpose } => {
            json!(service_ranking::rank_services(&create_simulator(), &filter, clamp_limit(limit), purpose)?)
        }
        ReportQuery::Explain { host, amount_usd } => json!(explain_host(&create_simulator(), host, amount_usd)?),
    })
}

/// Returns the spend report. For an agent, it omits other agents and all hosts, and adds the agent's enclosing runs.
fn build_spend_report(
    transaction: &LedgerTransaction,
    policy: &Policy,
    requester: Option<&Principal>,
    now: Timestamp,
) -> SqlResult<Value> {
    let mut report = spend::build_spend_report(transaction, policy, now)?;
    if let Some(principal) = requester {
        let agent_name = principal.agent.as_str();
        report.agents.retain(|subtotal| subtotal.name == agent_name);
        report.models.agents.retain(|subtotal| subtotal.name == agent_name);
        report.hosts.clear();
        report.runs =
            principal.runs.iter().map(|run| spend::summarize_run(transaction, run, now)).collect::<SqlResult<_>>()?;
    }
    Ok(json!(report))
}
