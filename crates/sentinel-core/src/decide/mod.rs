//! Decides whether the policy allows a payment, blocks it or requires approval.
//!
//! [`decide_payment`] is a pure function, which admission, offer filtering and simulation all call.

mod approval_reason;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::approval_reason::ApprovalReason;
use crate::{
    host::Host,
    money::Usd,
    policy::{AgentName, PaymentStrategy, Policy, RouteScore},
    refusal::{PolicyDecision, Refusal, RefusalCode},
};

/// The properties of a payment, an offer or a simulated payment that the rules evaluate.
#[derive(Clone, Copy, Debug)]
pub struct PaymentProposal<'a> {
    /// The agent that pays.
    pub agent: &'a AgentName,
    /// The host that receives the request.
    pub host: &'a Host,
    /// The maximum amount that the payment can transfer.
    pub amount: Usd,
    /// The time at which the signature expires, in Unix seconds.
    pub valid_before: Option<u64>,
    /// The highest price in the host's challenge, if a challenge was seen.
    pub quoted_amount: Option<Usd>,
}

impl PaymentProposal<'_> {
    /// Returns a refusal whose message states the amount and the host, followed by `reason`.
    fn build_refusal(&self, code: RefusalCode, reason: &str) -> Refusal {
        code.with_message(format!("{} USD to {} {reason}.", self.amount, self.host))
    }
}

/// The ledger and catalog state that the decision on a [`PaymentProposal`] depends on.
#[derive(Clone, Debug, Default)]
pub struct DecisionFacts {
    /// Whether the owner has paused all payments.
    pub is_paused: bool,
    /// The amount that all agents have spent in the current UTC day.
    pub spent_today: Usd,
    /// The amount that the proposal's agent has spent in the current UTC day.
    pub agent_spent_today: Usd,
    /// The amount spent today from the trial pool, the daily budget that all unknown hosts share.
    pub trial_spent_today: Usd,
    /// The budget of each enclosing `sentinel run` session of the agent.
    pub run_budgets: Vec<BudgetUsage>,
    /// For a channel payment, the increase of the cumulative voucher. It is compared with the quote instead of the
    /// amount.
    pub voucher_increase: Option<Usd>,
    /// Whether the host has been paid before, and never to this payee.
    pub has_payee_changed: bool,
    /// If set, only an approval of this specific payment can admit it. No rule, mandate or allowance can.
    pub approval_reason: Option<ApprovalReason>,
    /// Whether a network attacker could impersonate the host, as with plain HTTP over the internet.
    pub is_spoofable: bool,
    /// The host's RouteScore (its reliability score from 0 to 100), if it has one.
    pub score: Option<RouteScore>,
    /// Whether the host has a trusted built-in catalog entry, or one that the owner imported.
    pub is_in_catalog: bool,
    /// The limits of a mandate whose scope covers the proposal.
    pub mandate: Option<MandateLimits>,
    /// Whether the owner has approved this specific payment, and the approval is unused.
    pub is_approved: bool,
    /// An unexpired allowance for this agent, host and payee.
    pub allowance: Option<BudgetUsage>,
}

/// The spending limits of a mandate.
#[derive(Clone, Copy, Debug)]
pub struct MandateLimits {
    /// The mandate's total cap, and the amount spent under it.
    pub lifetime_budget: BudgetUsage,
    /// The maximum amount of one payment.
    pub max_per_request: Usd,
}

/// A spending limit and the amount spent against it.
#[derive(Clone, Copy, Debug)]
pub struct BudgetUsage {
    /// The maximum total.
    pub limit: Usd,
    /// The total so far.
    pub spent: Usd,
}

impl BudgetUsage {
    /// Returns whether spending `amount` keeps the total within the limit.
    pub fn can_afford(self, amount: Usd) -> bool {
        !amount.exceeds_limit(self.limit, self.spent)
    }

    /// Returns the unspent amount, or zero if the limit has been exceeded.
    pub fn remaining_amount(self) -> Usd {
        self.limit.saturating_sub(self.spent)
    }
}

/// The level of trust in a host, which selects the limits that apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrustTier {
    /// The host is in `payments.denied_domains` or `network.denied_domains`.
    Denied,
    /// The host is in `payments.trusted_domains`.
    Trusted,
    /// The host is in the catalog, with a RouteScore of at least `auto_allow_min`.
    Known,
    /// Any other host, including one that could be impersonated.
    Unknown,
}

/// The rule that allows a payment, which also determines the budget that it is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AllowReason {
    /// The host is trusted.
    Trusted,
    /// The host is in the catalog and has a high RouteScore.
    Known,
    /// The host is unknown, and the strategy is `explorer`.
    Explorer,
    /// The host is unknown, and the payment is within the trial limits.
    Trial,
    /// A mandate covers the payment.
    Mandate,
    /// The owner approved this specific payment.
    Approval,
    /// An allowance that the owner granted covers the payment.
    Allowance,
    /// The payment does not increase spending, like a session voucher within a deposit that has already been counted.
    NoCharge,
}

impl AllowReason {
    /// Returns the name that the ledger, JSON output and metrics use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Trusted => "trusted",
            Self::Known => "known",
            Self::Explorer => "explorer",
            Self::Trial => "trial",
            Self::Mandate => "mandate",
            Self::Approval => "approval",
            Self::Allowance => "allowance",
            Self::NoCharge => "no_charge",
        }
    }
}

/// The reason that a payment is allowed, or its refusal.
pub type PolicyVerdict = Result<AllowReason, Refusal>;

/// Returns whether `verdict` allows the payment, blocks it or requires approval.
pub fn get_decision(verdict: &PolicyVerdict) -> PolicyDecision {
    verdict.as_ref().map_or_else(Refusal::decision, |_| PolicyDecision::Allow)
}

/// Evaluates `proposal` against `policy` at the time `now`.
///
/// The strictest applicable rule wins: the order of precedence is block, require approval, allow.
pub fn decide_payment(
    proposal: &PaymentProposal,
    policy: &Policy,
    facts: &DecisionFacts,
    now: Timestamp,
) -> PolicyVerdict {
    let tier = classify_host(proposal.host, policy, facts);
    check_block_rules(proposal, policy, facts, tier, now)?;
    if let Some(reason) = &facts.approval_reason {
        return if facts.is_approved { Ok(AllowReason::Approval) } else { Err(reason.to_refusal()) };
    }
    match check_approval_rules(proposal, policy, facts, tier) {
        Err(_) if facts.is_approved => Ok(AllowReason::Approval),
        Err(_) if facts.allowance.is_some_and(|allowance| allowance.can_afford(proposal.amount)) => {
            Ok(AllowReason::Allowance)
        }
        verdict => verdict,
    }
}

/// Returns the trust tier of `host`.
pub fn classify_host(host: &Host, policy: &Policy, facts: &DecisionFacts) -> TrustTier {
    let payments = &policy.payments;
    if payments.denied_domains.matches_host(host) || policy.network.denied_domains.matches_host(host) {
        TrustTier::Denied
    } else if facts.is_spoofable {
        TrustTier::Unknown
    } else if payments.trusted_domains.matches_host(host) {
        TrustTier::Trusted
    } else if facts.is_in_catalog && facts.score.is_some_and(|score| score >= payments.route_score.auto_allow_min) {
        TrustTier::Known
    } else {
        TrustTier::Unknown
    }
}

/// Applies the rules that block a payment. No approval, allowance or mandate overrides them.
fn check_block_rules(
    proposal: &PaymentProposal,
    policy: &Policy,
    facts: &DecisionFacts,
    tier: TrustTier,
    now: Timestamp,
) -> Result<(), Refusal> {
    let PaymentProposal { host, amount, .. } = *proposal;
    if facts.is_paused {
        return Err(RefusalCode::Paused.with_message("The owner has paused all payments."));
    }
    if tier == TrustTier::Denied {
        return Err(RefusalCode::HostDenied.with_message(format!("The owner has denied payments to {host}.")));
    }
    policy.network.check_host(host)?;

    let billed_amount = facts.voucher_increase.unwrap_or(amount);
    if let Some(quoted_amount) = proposal.quoted_amount
        && billed_amount > quoted_amount
    {
        let message = format!("{billed_amount} USD was signed, but {host} asked for {quoted_amount} USD.");
        return Err(RefusalCode::AboveQuote.with_message(message));
    }
    check_spending_limits(proposal, policy, facts)?;

    let min_score = policy.payments.route_score.block_below;
    if let Some(score) = facts.score
        && score < min_score
    {
        let message = format!("{host} has a RouteScore of {score}, below the minimum of {min_score}.");
        return Err(RefusalCode::ScoreTooLow.with_message(message));
    }

    let max_validity = policy.payments.max_validity;
    let max_deadline = u64::try_from(max_validity.add_to(now).as_second()).unwrap_or(0);
    if proposal.valid_before.is_some_and(|deadline| deadline > max_deadline) {
        let message = format!("A payment to {host} on these terms stays spendable for longer than {max_validity}.");
        return Err(RefusalCode::ValidityTooLong.with_message(message));
    }
    Ok(())
}

/// Checks the amount against the per-request limit, then against the daily, agent and run budgets.
fn check_spending_limits(proposal: &PaymentProposal, policy: &Policy, facts: &DecisionFacts) -> Result<(), Refusal> {
    let PaymentProposal { agent, host, amount, .. } = *proposal;
    let payments = &policy.payments;
    let agent_policy = policy.agents.get(agent);

    // An agent's limit can lower the global limit, and cannot raise it.
    let agent_limit = agent_policy.and_then(|agent_policy| agent_policy.max_per_request);
    let max_amount = agent_limit.unwrap_or(payments.max_per_request).min(payments.max_per_request);
    if amount > max_amount {
        let message = format!("{amount} USD to {host} is above the {max_amount} USD limit for one payment.");
        return Err(RefusalCode::PerRequestExceeded.with_message(message));
    }

    let check_budget = |budget: BudgetUsage, code: RefusalCode, name: &str| {
        if budget.can_afford(amount) {
            return Ok(());
        }
        let limit = budget.limit;
        let remaining = budget.remaining_amount();
        let message = format!("{amount} USD to {host} would exceed {name} of {limit} USD; {remaining} USD is left.");
        Err(code.with_message(message))
    };
    let daily_budget = BudgetUsage { limit: payments.max_daily, spent: facts.spent_today };
    check_budget(daily_budget, RefusalCode::DailyBudgetExceeded, "the daily budget")?;
    if let Some(limit) = agent_policy.and_then(|agent_policy| agent_policy.max_daily) {
        let agent_budget = BudgetUsage { limit, spent: facts.agent_spent_today };
        check_budget(agent_budget, RefusalCode::AgentBudgetExceeded, "this agent's daily budget")?;
    }
    for run_budget in &facts.run_budgets {
        check_budget(*run_budget, RefusalCode::RunBudgetExceeded, "this run's budget")?;
    }
    Ok(())
}

/// Applies the rules that require approval.
///
/// An approval or an allowance overrides any of them. A mandate overrides all but the score and payee rules.
fn check_approval_rules(
    proposal: &PaymentProposal,
    policy: &Policy,
    facts: &DecisionFacts,
    tier: TrustTier,
) -> PolicyVerdict {
    let PaymentProposal { host, amount, .. } = *proposal;
    let payments = &policy.payments;

    let min_score = payments.route_score.approval_below;
    if let Some(score) = facts.score
        && score < min_score
    {
        let reason = format!("needs approval, as its RouteScore of {score} is under {min_score}");
        return Err(proposal.build_refusal(RefusalCode::ScoreLow, &reason));
    }
    if facts.has_payee_changed && !payments.rotating_payees.matches_host(host) {
        let reason = "would go to an address that this host has not been paid at before";
        return Err(proposal.build_refusal(RefusalCode::PayeeChanged, reason));
    }

    if let Some(mandate) = facts.mandate {
        return check_mandate_limits(proposal, mandate);
    }
    if payments.require_mandate {
        return Err(proposal.build_refusal(RefusalCode::MandateRequired, "is not covered by a mandate"));
    }

    if tier != TrustTier::Trusted && (payments.strategy == PaymentStrategy::Strict || !payments.unknown.allow_trial) {
        let reason = "needs approval, as only trusted hosts are paid without it";
        return Err(proposal.build_refusal(RefusalCode::HostUntrusted, reason));
    }
    let allow_reason = match tier {
        TrustTier::Trusted => AllowReason::Trusted,
        TrustTier::Known => AllowReason::Known,
        _ if payments.strategy == PaymentStrategy::Explorer => AllowReason::Explorer,
        _ => AllowReason::Trial,
    };
    if allow_reason == AllowReason::Trial {
        check_trial_limits(proposal, policy, facts)?;
    }

    if amount > payments.approval_above {
        let reason = format!("is above the {} USD approval threshold", payments.approval_above);
        return Err(proposal.build_refusal(RefusalCode::ApprovalThreshold, &reason));
    }
    Ok(allow_reason)
}

/// Checks the amount against the lifetime cap and the per-request limit of `mandate`.
fn check_mandate_limits(proposal: &PaymentProposal, mandate: MandateLimits) -> PolicyVerdict {
    if !mandate.lifetime_budget.can_afford(proposal.amount) {
        let reason = format!("would exceed its mandate's cap of {} USD", mandate.lifetime_budget.limit);
        return Err(proposal.build_refusal(RefusalCode::MandateExhausted, &reason));
    }
    if proposal.amount > mandate.max_per_request {
        let reason = format!("is above its mandate's {} USD for one payment", mandate.max_per_request);
        return Err(proposal.build_refusal(RefusalCode::MandatePerRequestExceeded, &reason));
    }
    Ok(AllowReason::Mandate)
}

/// Checks the amount against the per-request and daily limits for unknown hosts.
fn check_trial_limits(proposal: &PaymentProposal, policy: &Policy, facts: &DecisionFacts) -> Result<(), Refusal> {
    let trial = &policy.payments.unknown;
    let max_amount = trial.max_per_request.min(trial.approval_above);
    if proposal.amount > max_amount {
        let reason = format!("is above the {max_amount} USD trial limit for unknown hosts");
        return Err(proposal.build_refusal(RefusalCode::UnknownTrialExceeded, &reason));
    }
    if proposal.amount.exceeds_limit(trial.max_daily, facts.trial_spent_today) {
        let reason = format!("would exceed the {} USD a day that unknown hosts share", trial.max_daily);
        return Err(proposal.build_refusal(RefusalCode::TrialPoolExhausted, &reason));
    }
    Ok(())
}
