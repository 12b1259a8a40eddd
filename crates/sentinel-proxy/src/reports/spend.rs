//! Reports the spend of a day or a run against its budgets, and checks or describes a single payment.

use jiff::{Timestamp, civil::Date};
use sentinel_core::{
    asset::{parse_evm_address, to_caip2},
    catalog::is_testnet,
    decide::{AllowReason, TrustTier, get_decision},
    host::Host,
    money::Usd,
    payment::Payment,
    policy::{AgentName, EnforcementMode, Policy, RouteScore},
    refusal::{PolicyDecision, RefusalCode},
};
use sentinel_ledger::{
    LedgerTransaction, Principal, RunContext, SqlResult,
    approvals::ApprovalState,
    model_usage::ModelCallSummary,
    principal::RefusalCount,
    totals::{SpendTotal, TotalScope, to_utc_date},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::gate::{
    decision_inputs::PaymentDestination,
    simulator::{PolicySimulator, SimulatedPayment, SimulationResult, build_https_origin, describe_verdict},
};

/// Today's spend against each budget.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpendReport {
    /// The UTC date.
    pub day: Date,
    /// Everything that counts against the daily budget.
    pub today_usd: Usd,
    /// The daily budget.
    pub max_daily_usd: Usd,
    /// What remains of the daily budget.
    pub remaining_usd: Usd,
    /// The number of payments.
    pub payments: i64,
    /// The spend on trials of unknown hosts.
    pub trial_usd: Usd,
    /// The daily budget for trials.
    pub trial_max_daily_usd: Usd,
    /// Whether the policy is enforced or only monitored.
    pub mode: EnforcementMode,
    /// Whether payments are paused.
    pub paused: bool,
    /// The number of approval requests that await a response.
    pub pending_approvals: usize,
    /// The spend of each agent, largest first.
    pub agents: Vec<SpendSubtotal>,
    /// The spend on each host, largest first.
    pub hosts: Vec<SpendSubtotal>,
    /// The spend on model calls, which is not part of `today_usd`.
    #[serde(default)]
    pub models: ModelSpendReport,
    /// The runs that the caller is inside, outermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<RunSpendSummary>,
}

/// Today's spend of one agent or on one host.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpendSubtotal {
    /// The agent's or the host's name.
    pub name: String,
    /// The sum of the payments.
    pub today_usd: Usd,
    /// The number of payments.
    pub payments: i64,
    /// The agent's own daily budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_daily_usd: Option<Usd>,
}

impl SpendSubtotal {
    fn from_total((name, total): (String, SpendTotal)) -> Self {
        Self { name, today_usd: total.usd, payments: total.count, max_daily_usd: None }
    }
}

/// Today's spend on model calls.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ModelSpendReport {
    /// The totals of all agents.
    #[serde(flatten)]
    pub today: ModelCallSummary,
    /// The daily model budget.
    pub max_daily_usd: Option<Usd>,
    /// The agents that have their own model budget.
    pub agents: Vec<AgentModelSpend>,
}

/// Today's spend on model calls of an agent that has its own model budget.
#[derive(Debug, Serialize, Deserialize)]
pub struct AgentModelSpend {
    /// The agent's name.
    pub name: String,
    /// The agent's totals.
    #[serde(flatten)]
    pub today: ModelCallSummary,
    /// The agent's daily model budget.
    pub max_daily_usd: Usd,
}

/// Returns the spend of the UTC day of `now` against the budgets of `policy`.
pub fn build_spend_report(transaction: &LedgerTransaction, policy: &Policy, now: Timestamp) -> SqlResult<SpendReport> {
    let day = to_utc_date(now);
    let total = transaction.get_total(TotalScope::All, day)?;
    let open_approvals = transaction.list_open_approvals(now)?;
    let list_subtotals = |scope_variant| -> SqlResult<Vec<_>> {
        Ok(transaction.list_totals_by(scope_variant, day)?.into_iter().map(SpendSubtotal::from_total).collect())
    };
    let mut agents = list_subtotals(TotalScope::Agent as fn(_) -> _)?;
    for subtotal in &mut agents {
        subtotal.max_daily_usd = subtotal.name.parse().ok().and_then(|name| policy.agents.get(&name)?.max_daily);
    }
    Ok(SpendReport {
        day,
        today_usd: total.usd,
        max_daily_usd: policy.payments.max_daily,
        remaining_usd: policy.payments.max_daily.saturating_sub(total.usd),
        payments: total.count,
        trial_usd: transaction.get_total(TotalScope::Trial, day)?.usd,
        trial_max_daily_usd: policy.payments.unknown.max_daily,
        mode: policy.mode,
        paused: transaction.is_paused()?,
        pending_approvals: open_approvals.iter().filter(|approval| approval.state == ApprovalState::Pending).count(),
        agents,
        hosts: list_subtotals(TotalScope::Host)?,
        models: build_model_spend_report(transaction, policy, day)?,
        runs: Vec::new(),
    })
}

fn build_model_spend_report(
    transaction: &LedgerTransaction,
    policy: &Policy,
    day: Date,
) -> SqlResult<ModelSpendReport> {
    let day_text = day.to_string();
    let mut rows = transaction.list_model_usage_since(day)?;
    rows.retain(|row| row.day == day_text);
    let sum_usage = |agent: Option<&str>| {
        let agent_rows = rows.iter().filter(|row| agent.is_none_or(|agent| agent == row.agent));
        agent_rows.map(|row| row.usage).reduce(|sum, usage| sum + usage).unwrap_or_default().into()
    };
    let agents = policy.agents.iter().filter_map(|(name, agent)| {
        let max_daily_usd = agent.model_max_daily?;
        Some(AgentModelSpend { name: name.to_string(), today: sum_usage(Some(name.as_str())), max_daily_usd })
    });
    Ok(ModelSpendReport { today: sum_usage(None), max_daily_usd: policy.models.max_daily, agents: agents.collect() })
}

/// What one `sentinel run` has spent and has been refused.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunSpendSummary {
    /// The run's id.
    #[serde(rename = "run")]
    pub run_id: String,
    /// The sum of its payments.
    pub spent_usd: Usd,
    /// Its budget for payments.
    pub budget_usd: Option<Usd>,
    /// The number of its payments.
    pub payments: i64,
    /// Its refusals, grouped by code and host.
    #[serde(rename = "refused")]
    pub refusal_counts: Vec<RefusalCount>,
    /// The totals of its model calls.
    #[serde(default)]
    pub models: ModelCallSummary,
    /// Its budget for model calls.
    pub model_budget_usd: Option<Usd>,
}

/// Returns the spend and the refusals of `run`.
pub fn summarize_run(transaction: &LedgerTransaction, run: &RunContext, now: Timestamp) -> SqlResult<RunSpendSummary> {
    let total = transaction.get_total(TotalScope::Run(&run.id), to_utc_date(now))?;
    Ok(RunSpendSummary {
        run_id: run.id.clone(),
        spent_usd: total.usd,
        budget_usd: run.budget,
        payments: total.count,
        refusal_counts: run.refusal_counts(),
        models: transaction.summarize_run_model_calls(&run.id, now)?,
        model_budget_usd: run.model_budget,
    })
}

/// A hypothetical payment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PaymentCheckRequest {
    /// The agent that would pay. It is used only if the owner makes the request.
    pub agent: Option<AgentName>,
    /// The host that would be paid.
    pub domain: Host,
    /// The amount.
    pub amount_usd: Usd,
    /// The day's spend to assume. It is used only if it is higher than the ledger's.
    pub daily_spent_usd: Option<Usd>,
    /// The score to assume. It is used only if it is lower than the host's.
    pub route_score: Option<RouteScore>,
    /// The network's name or CAIP-2 id.
    pub network: Option<String>,
    /// The payee's address.
    pub pay_to: Option<String>,
}

/// The decision on a hypothetical payment.
#[derive(Debug, Serialize, Deserialize)]
pub struct PaymentCheckResult {
    /// The decision.
    pub decision: PolicyDecision,
    /// The host that would be paid.
    pub domain: Host,
    /// The amount.
    pub amount_usd: Usd,
    /// The host's trust tier.
    pub tier: TrustTier,
    /// The score that the decision used.
    pub route_score: Option<RouteScore>,
    /// The reason, if the payment would be allowed.
    pub basis: Option<AllowReason>,
    /// The refusal's code, if it would not.
    pub code: Option<RefusalCode>,
    /// The decision as a sentence.
    pub message: String,
}

/// Returns the decision that the gate would make on `request` by `principal` at `now`, if no approval applied.
pub fn check_payment(
    transaction: &LedgerTransaction,
    policy: &Policy,
    principal: &Principal,
    request: PaymentCheckRequest,
    now: Timestamp,
) -> SqlResult<PaymentCheckResult> {
    let PaymentCheckRequest { domain, amount_usd, daily_spent_usd, route_score, network, pay_to, .. } = request;
    let network = network.as_deref().map(to_caip2);
    // A decoded payment has its EVM payee in checksum case, and so does the stored payee that it is compared to.
    let pay_to = pay_to.map(|text| parse_evm_address(&text).map_or(text, |address| address.to_string()));
    let destination = PaymentDestination {
        origin: &build_https_origin(&domain),
        path: "",
        is_testnet: network.is_some_and(|network| is_testnet(network, &policy.assets)),
        network,
        pay_to: pay_to.as_deref(),
    };
    let payment = SimulatedPayment {
        destination,
        amount: amount_usd,
        assumed_daily_spend: daily_spent_usd,
        assumed_score: route_score,
    };
    let SimulationResult { score, tier, verdict, .. } =
        PolicySimulator::new(transaction, policy, principal, now).simulate_payment(payment)?;
    Ok(PaymentCheckResult {
        decision: get_decision(&verdict),
        amount_usd,
        tier,
        route_score: Some(score),
        basis: verdict.as_ref().ok().copied(),
        code: verdict.as_ref().err().map(|refusal| refusal.code),
        message: describe_verdict(&verdict, amount_usd, &domain),
        domain,
    })
}

/// Returns every decoded field of `payment` as JSON, and whether it has expired at `now`.
pub fn describe_payment(payment: &Payment, now: Timestamp) -> Value {
    let terms = &payment.terms;
    let asset = &terms.asset;
    let expires_at = payment.valid_before.and_then(|second| Timestamp::from_second(second.try_into().ok()?).ok());
    let allowances: Vec<_> = payment
        .allowance_extensions
        .iter()
        .map(
            |extension| json!({ "extension": extension.name, "amount_atomic": extension.allowance_atomic.to_string() }),
        )
        .collect();
    json!({
        "protocol": payment.protocol,
        "version": payment.version,
        "scheme": payment.scheme,
        "method": payment.method,
        "amount_usd": terms.to_usd(),
        "amount_atomic": terms.atomic_amount.to_string(),
        "network": asset.network,
        "testnet": asset.is_testnet,
        "asset": asset.address,
        "symbol": asset.symbol,
        "decimals": asset.decimals,
        "pay_to": terms.pay_to,
        "payer": payment.payer,
        "payer_recovered": payment.is_signature_verified,
        "nonce": payment.nonce,
        "valid_before": payment.valid_before,
        "expires_at": expires_at,
        "expired": expires_at.is_some_and(|expires_at| expires_at <= now),
        "allowances": allowances,
        "unpriced": payment.unpriced_effects.as_ref().map(ToString::to_string),
        "details": (!payment.details.is_empty()).then(|| payment.details.iter().cloned().collect::<Value>()),
    })
}
