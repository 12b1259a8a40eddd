//! Replays the history under a proposed policy. Each event is decided again, in order, against the totals that the
//! proposed policy would have accumulated by then.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use jiff::{Timestamp, civil::Date};
use sentinel_core::{
    decide::{AllowReason, BudgetUsage, DecisionFacts, MandateLimits, PaymentProposal, PolicyVerdict, decide_payment},
    money::{AmountTotal, Usd},
    policy::{Policy, RouteScore},
    refusal::RefusalCode,
};
use sentinel_ledger::{
    LedgerTransaction, SqlResult,
    payments::NO_DEADLINE,
    timeline::{TimelineEvent, TimelineEventKind},
    totals::to_utc_date,
};
use serde::Serialize;

/// When the report has this many changes, those of further hosts are summed under [`OTHER_HOSTS`].
const MAX_CHANGES: usize = 1000;
const OTHER_HOSTS: &str = "(other hosts)";

/// The refusals that depend only on the policy and on what the ledger stores.
const REPLAYABLE_CODES: [RefusalCode; 10] = [
    RefusalCode::HostDenied,
    RefusalCode::HostNotAllowed,
    RefusalCode::PerRequestExceeded,
    RefusalCode::DailyBudgetExceeded,
    RefusalCode::AgentBudgetExceeded,
    RefusalCode::ApprovalThreshold,
    RefusalCode::UnknownTrialExceeded,
    RefusalCode::TrialPoolExhausted,
    RefusalCode::HostUntrusted,
    RefusalCode::MandateRequired,
];

const CAVEATS: [&str; 5] = [
    "An agent that had received different responses would have sent different requests.",
    "Each retry of a blocked call is replayed as another purchase, so newly paid is an upper bound.",
    "Your approvals and mandates are assumed to remain valid. New approval requests are assumed to go unanswered.",
    "Pauses, run budgets, rates, quotes, scores, payee changes and repeats are not replayed; their refusals are kept.",
    "Released payments are omitted, and only the latest refusals are stored. The policy is replayed as if enforced.",
];

/// How the proposed policy changes the decision on an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplayChangeKind {
    /// A payment would have been blocked.
    NewlyBlocked,
    /// A payment would have required approval.
    #[serde(rename = "newly_asked")]
    NewlyRequiresApproval,
    /// A refused payment would have been allowed.
    NewlyPaid,
}

/// The events of one host whose decisions change in the same way.
#[derive(Debug, Serialize)]
pub struct ReplayChange {
    /// How the decisions change.
    #[serde(rename = "change")]
    pub kind: ReplayChangeKind,
    /// The seller's host.
    pub host: String,
    /// The code of the refusal that would have been added or removed.
    pub code: RefusalCode,
    /// The total of the events.
    #[serde(flatten)]
    pub sum: AmountTotal,
}

/// The result of a replay.
#[derive(Debug, Default, Serialize)]
pub struct ReplayReport {
    /// What was paid.
    pub paid: AmountTotal,
    /// What would have been paid.
    pub would_pay: AmountTotal,
    /// The payments that would have been blocked.
    pub newly_blocked: AmountTotal,
    /// The payments that would have required approval.
    #[serde(rename = "newly_asked")]
    pub newly_requires_approval: AmountTotal,
    /// The refusals that would have been allowed.
    pub newly_paid: AmountTotal,
    /// The refusals that would have been refused again.
    pub still_refused: AmountTotal,
    /// The refusals whose reasons cannot be replayed.
    pub not_replayed: AmountTotal,
    /// The changes by host, largest first.
    pub changes: Vec<ReplayChange>,
    /// The assumptions of the replay.
    pub caveats: Vec<&'static str>,
}

/// Replays the history under `policy`. Events before `since` are not reported, but do use the budget of their day.
pub fn replay_history(
    transaction: &LedgerTransaction,
    policy: &Policy,
    since: Option<Timestamp>,
) -> SqlResult<ReplayReport> {
    let mut report = ReplayReport { caveats: CAVEATS.into(), ..ReplayReport::default() };
    let mut changes = ChangesByHost::default();
    let mut day_totals = ReplayDayTotals::default();
    transaction.for_each_timeline_event(since, |event| {
        let date = to_utc_date(event.timestamp);
        if day_totals.date != date {
            day_totals = ReplayDayTotals { date, ..ReplayDayTotals::default() };
        }
        let verdict = day_totals.evaluate_event(&event, policy);
        let cost = get_event_cost(&event);
        day_totals.record_event(&event, verdict.as_ref(), cost);
        if since.is_none_or(|since| event.timestamp >= since)
            && let Some((kind, code)) = report.record_event(&event.kind, verdict, cost)
        {
            changes.add_event(kind, code, event.host, cost);
        }
    })?;

    report.changes = changes.0.into_values().collect();
    report.changes.sort_by_key(|change| Reverse(change.sum.usd));
    Ok(report)
}

fn get_event_cost(event: &TimelineEvent) -> Usd {
    if let TimelineEventKind::Paid { charged_usd, .. } = event.kind { charged_usd } else { event.usd }
}

fn parse_replayable_code(text: &str) -> Option<RefusalCode> {
    REPLAYABLE_CODES.into_iter().find(|code| code.as_str() == text)
}

#[derive(Default)]
struct ChangesByHost(BTreeMap<ChangeKey, ReplayChange>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ChangeKey {
    kind: ReplayChangeKind,
    code: &'static str,
    host: String,
}

impl ChangesByHost {
    fn add_event(&mut self, kind: ReplayChangeKind, code: RefusalCode, host: String, cost: Usd) {
        let mut key = ChangeKey { kind, code: code.as_str(), host };
        if self.0.len() >= MAX_CHANGES && !self.0.contains_key(&key) {
            key.host = OTHER_HOSTS.into();
        }
        let build_change =
            |key: &ChangeKey| ReplayChange { kind, host: key.host.clone(), code, sum: AmountTotal::default() };
        self.0.entry(key).or_insert_with_key(build_change).sum.add_amount(cost);
    }
}

/// One UTC day's totals under the proposed policy.
#[derive(Default)]
struct ReplayDayTotals {
    date: Date,
    total_usd: Usd,
    trial_usd: Usd,
    usd_by_agent: HashMap<String, Usd>,
}

impl ReplayDayTotals {
    /// Returns the verdict of `policy` on `event`, or `None` if the event cannot be replayed.
    fn evaluate_event(&self, event: &TimelineEvent, policy: &Policy) -> Option<PolicyVerdict> {
        let mut facts = DecisionFacts {
            spent_today: self.total_usd,
            trial_spent_today: self.trial_usd,
            agent_spent_today: self.usd_by_agent.get(&event.agent).copied().unwrap_or_default(),
            ..DecisionFacts::default()
        };
        let valid_before = match &event.kind {
            TimelineEventKind::Refused { code } if parse_replayable_code(code).is_some() => None,
            TimelineEventKind::Refused { .. } | TimelineEventKind::Reported => return None,
            TimelineEventKind::Paid { valid_before, allow_reason, .. } => {
                infer_facts(&mut facts, allow_reason, event.usd);
                (*valid_before != NO_DEADLINE).then_some(valid_before.cast_unsigned())
            }
        };
        let agent = &event.agent.parse().ok()?;
        let host = &event.host.parse().ok()?;
        let proposal = PaymentProposal { agent, host, amount: event.usd, valid_before, quoted_amount: None };
        Some(decide_payment(&proposal, policy, &facts, event.timestamp))
    }

    /// Adds `cost` to the totals if `event` would have been paid.
    fn record_event(&mut self, event: &TimelineEvent, verdict: Option<&PolicyVerdict>, cost: Usd) {
        match (verdict, &event.kind) {
            (Some(Err(_)), _) | (None, TimelineEventKind::Refused { .. }) => return,
            (Some(Ok(AllowReason::Trial)), _) => self.trial_usd = self.trial_usd + cost,
            _ => {}
        }
        self.total_usd = self.total_usd + cost;
        let agent_usd = self.usd_by_agent.entry(event.agent.clone()).or_default();
        *agent_usd = *agent_usd + cost;
    }
}

/// Sets the `facts` that must have held for a payment of `amount` to be allowed for `allow_reason`.
fn infer_facts(facts: &mut DecisionFacts, allow_reason: &str, amount: Usd) {
    let is_reason = |reason: AllowReason| reason.as_str() == allow_reason;
    facts.is_approved =
        [AllowReason::Approval, AllowReason::Allowance, AllowReason::NoCharge].into_iter().any(is_reason);
    if is_reason(AllowReason::Mandate) {
        let lifetime_budget = BudgetUsage { limit: amount, spent: Usd::ZERO };
        facts.mandate = Some(MandateLimits { lifetime_budget, max_per_request: amount });
    }
    if is_reason(AllowReason::Known) {
        facts.is_in_catalog = true;
        facts.score = RouteScore::try_from(100).ok();
    }
}

impl ReplayReport {
    /// Adds an event of `cost` to the totals, and returns how `verdict` differs from the original decision, if it does.
    fn record_event(
        &mut self,
        event_kind: &TimelineEventKind,
        verdict: Option<PolicyVerdict>,
        cost: Usd,
    ) -> Option<(ReplayChangeKind, RefusalCode)> {
        if matches!(event_kind, TimelineEventKind::Paid { .. }) {
            self.paid.add_amount(cost);
        }
        let (total, change) = match (event_kind, verdict) {
            (TimelineEventKind::Reported, _) => return None,
            (TimelineEventKind::Paid { .. }, None | Some(Ok(_))) => (&mut self.would_pay, None),
            (TimelineEventKind::Paid { .. }, Some(Err(refusal))) if refusal.requires_approval() => {
                (&mut self.newly_requires_approval, Some((ReplayChangeKind::NewlyRequiresApproval, refusal.code)))
            }
            (TimelineEventKind::Paid { .. }, Some(Err(refusal))) => {
                (&mut self.newly_blocked, Some((ReplayChangeKind::NewlyBlocked, refusal.code)))
            }
            (TimelineEventKind::Refused { .. }, None) => (&mut self.not_replayed, None),
            (TimelineEventKind::Refused { .. }, Some(Err(_))) => (&mut self.still_refused, None),
            (TimelineEventKind::Refused { code }, Some(Ok(_))) => {
                self.would_pay.add_amount(cost);
                (&mut self.newly_paid, parse_replayable_code(code).map(|code| (ReplayChangeKind::NewlyPaid, code)))
            }
        };
        total.add_amount(cost);
        change
    }
}
