use proptest::{prelude::*, strategy::Strategy};
use sentinel_test_util::build_proptest_config;

use super::*;
use crate::{
    payment::unpriced::UnpricedEffect,
    testing::{parse_host, parse_policy, parse_usd},
};

const NOW_SECONDS: i64 = 1_800_000_000;
const BASE_POLICY: &str = "
    agents.small = { token = 't', max_daily = 1, max_per_request = 0.5 }
    agents.greedy = { token = 't', max_per_request = 100 }
    network.denied_domains = ['walled.test']
    payments.max_per_request = 2
    payments.approval_above = 1
    payments.trusted_domains = ['trusted.test', 'walled.test']
    payments.denied_domains = ['bad.trusted.test']
";

/// The inputs of one decision. Its policy is [`BASE_POLICY`] followed by `extra_policy`.
#[derive(Debug)]
struct DecisionCase {
    extra_policy: &'static str,
    agent: &'static str,
    host: &'static str,
    amount: Usd,
    validity_seconds: Option<u64>,
    quoted_amount: Option<Usd>,
    facts: DecisionFacts,
}

fn build_case(amount: &str, host: &'static str) -> DecisionCase {
    DecisionCase {
        extra_policy: "",
        agent: "default",
        host,
        amount: parse_usd(amount),
        validity_seconds: None,
        quoted_amount: None,
        facts: DecisionFacts::default(),
    }
}

fn build_mandate(budget: BudgetUsage) -> MandateLimits {
    MandateLimits { lifetime_budget: budget, max_per_request: budget.limit }
}

fn build_budget(spent: &str, limit: &str) -> BudgetUsage {
    BudgetUsage { limit: parse_usd(limit), spent: parse_usd(spent) }
}

fn build_score(points: i64) -> Option<RouteScore> {
    Some(points.try_into().unwrap())
}

impl DecisionCase {
    fn with_facts(mut self, update: impl FnOnce(&mut DecisionFacts)) -> Self {
        update(&mut self.facts);
        self
    }

    fn with_policy(self, extra_policy: &'static str) -> Self {
        Self { extra_policy, ..self }
    }

    fn compute_verdict(&self) -> PolicyVerdict {
        let proposal = PaymentProposal {
            agent: &self.agent.parse().unwrap(),
            host: &parse_host(self.host),
            amount: self.amount,
            valid_before: self.validity_seconds.map(|seconds| seconds.saturating_add(NOW_SECONDS as u64)),
            quoted_amount: self.quoted_amount,
        };
        let policy = parse_policy(&format!("{BASE_POLICY}\n{}", self.extra_policy));
        decide_payment(&proposal, &policy, &self.facts, Timestamp::from_second(NOW_SECONDS).unwrap())
    }

    #[track_caller]
    fn assert_verdict(self, expected: &str) {
        assert_eq!(self.compute_verdict().map_or_else(|refusal| refusal.code.as_str(), AllowReason::as_str), expected);
    }
}

#[test]
fn allows_each_tier_up_to_its_limit() {
    build_case("1", "api.trusted.test").assert_verdict("trusted");
    build_case("1.000001", "trusted.test").assert_verdict("approval_threshold");
    build_case("2", "trusted.test").assert_verdict("approval_threshold");
    build_case("2.000001", "trusted.test").assert_verdict("per_request_exceeded");

    build_case("1", "trusted.test")
        .with_facts(|facts| facts.is_spoofable = true)
        .assert_verdict("unknown_trial_exceeded");

    build_case("0.02", "new.test").assert_verdict("trial");
    build_case("0.020001", "new.test").assert_verdict("unknown_trial_exceeded");
    build_case("0.02", "new.test")
        .with_policy("payments.unknown.approval_above = 0.01")
        .assert_verdict("unknown_trial_exceeded");
    build_case("0.02", "new.test")
        .with_facts(|facts| facts.trial_spent_today = parse_usd("0.23"))
        .assert_verdict("trial");
    build_case("0.02", "new.test")
        .with_facts(|facts| facts.trial_spent_today = parse_usd("0.230001"))
        .assert_verdict("trial_pool_exhausted");

    let build_catalog_case = |points| {
        build_case("1", "new.test").with_facts(|facts| {
            facts.is_in_catalog = true;
            facts.score = build_score(points);
        })
    };
    build_catalog_case(80).assert_verdict("known");
    build_catalog_case(79).assert_verdict("unknown_trial_exceeded");
    build_case("1", "new.test")
        .with_facts(|facts| facts.score = build_score(100))
        .assert_verdict("unknown_trial_exceeded");
    build_case("1", "new.test").with_facts(|facts| facts.is_in_catalog = true).assert_verdict("unknown_trial_exceeded");
}

#[test]
fn strategy_selects_hosts_that_require_approval() {
    build_case("0.01", "new.test").with_policy("payments.strategy = 'strict'").assert_verdict("host_untrusted");
    build_case("0.01", "trusted.test").with_policy("payments.strategy = 'strict'").assert_verdict("trusted");
    build_case("0.01", "new.test").with_policy("payments.unknown.allow_trial = false").assert_verdict("host_untrusted");
    build_case("1", "new.test").with_policy("payments.strategy = 'explorer'").assert_verdict("explorer");
    build_case("1.01", "new.test").with_policy("payments.strategy = 'explorer'").assert_verdict("approval_threshold");
}

#[test]
fn block_rules_apply_to_trusted_hosts() {
    build_case("0", "bad.trusted.test").assert_verdict("host_denied");
    build_case("0", "walled.test").assert_verdict("host_denied");
    build_case("0", "trusted.test").with_policy("network.block_unknown = true").assert_verdict("host_not_allowed");
    build_case("0", "trusted.test").with_facts(|facts| facts.is_paused = true).assert_verdict("paused");
    build_case("1", "trusted.test").with_facts(|facts| facts.spent_today = parse_usd("4")).assert_verdict("trusted");
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.spent_today = parse_usd("4.000001"))
        .assert_verdict("daily_budget_exceeded");
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.run_budgets = vec![build_budget("0", "9"), build_budget("1", "2")])
        .assert_verdict("trusted");
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.run_budgets = vec![build_budget("0", "9"), build_budget("1.1", "2")])
        .assert_verdict("run_budget_exceeded");
    build_case("1", "trusted.test").with_facts(|facts| facts.score = build_score(34)).assert_verdict("score_too_low");
    build_case("1", "trusted.test").with_facts(|facts| facts.score = build_score(35)).assert_verdict("score_low");
    build_case("1", "trusted.test").with_facts(|facts| facts.score = build_score(60)).assert_verdict("trusted");
    DecisionCase { validity_seconds: Some(31 * 86_400), ..build_case("1", "trusted.test") }.assert_verdict("trusted");
    DecisionCase { validity_seconds: Some(31 * 86_400 + 1), ..build_case("1", "trusted.test") }
        .assert_verdict("validity_too_long");
    DecisionCase {
        extra_policy: "payments.max_validity = '1h'",
        validity_seconds: Some(3601),
        ..build_case("1", "trusted.test")
    }
    .assert_verdict("validity_too_long");
    DecisionCase { validity_seconds: Some(u64::MAX), ..build_case("1", "trusted.test") }
        .assert_verdict("validity_too_long");
    DecisionCase { quoted_amount: Some(parse_usd("1")), ..build_case("1", "trusted.test") }.assert_verdict("trusted");
    DecisionCase { quoted_amount: Some(parse_usd("0.999999")), ..build_case("1", "trusted.test") }
        .assert_verdict("above_quote");
}

#[test]
fn agent_limits_cannot_raise_global_limits() {
    let build_agent_case = |agent, amount| DecisionCase { agent, ..build_case(amount, "trusted.test") };
    build_agent_case("small", "0.5")
        .with_facts(|facts| facts.agent_spent_today = parse_usd("0.5"))
        .assert_verdict("trusted");
    build_agent_case("small", "0.5")
        .with_facts(|facts| facts.agent_spent_today = parse_usd("0.51"))
        .assert_verdict("agent_budget_exceeded");
    build_agent_case("small", "0.51").assert_verdict("per_request_exceeded");
    build_agent_case("greedy", "3").assert_verdict("per_request_exceeded");
}

#[test]
fn mandate_overrides_trust_rules_but_not_score_rule() {
    let build_mandated_case = |amount, host| {
        build_case(amount, host).with_facts(|facts| facts.mandate = Some(build_mandate(build_budget("1", "3"))))
    };
    build_mandated_case("2", "new.test")
        .with_policy("payments.strategy = 'strict'\npayments.require_mandate = true")
        .assert_verdict("mandate");
    build_mandated_case("1", "new.test").with_facts(|facts| facts.score = build_score(59)).assert_verdict("score_low");
    build_case("0.01", "trusted.test")
        .with_policy("payments.require_mandate = true")
        .assert_verdict("mandate_required");
    build_case("0.01", "trusted.test")
        .with_facts(|facts| facts.mandate = Some(build_mandate(build_budget("3", "3"))))
        .assert_verdict("mandate_exhausted");
    let low_limit_mandate =
        MandateLimits { lifetime_budget: build_budget("0", "3"), max_per_request: parse_usd("0.05") };
    build_case("0.05", "trusted.test")
        .with_facts(|facts| facts.mandate = Some(low_limit_mandate))
        .assert_verdict("mandate");
    build_case("0.06", "trusted.test")
        .with_facts(|facts| facts.mandate = Some(low_limit_mandate))
        .assert_verdict("mandate_per_request_exceeded");
}

#[test]
fn uses_approval_or_allowance_only_when_approval_is_required() {
    build_case("1", "new.test")
        .with_facts(|facts| facts.is_approved = true)
        .with_facts(|facts| facts.score = build_score(40))
        .assert_verdict("approval");
    build_case("1", "new.test")
        .with_facts(|facts| facts.allowance = Some(build_budget("1", "2")))
        .assert_verdict("allowance");
    build_case("1", "new.test")
        .with_facts(|facts| facts.allowance = Some(build_budget("1.01", "2")))
        .assert_verdict("unknown_trial_exceeded");
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.is_approved = true)
        .with_facts(|facts| facts.allowance = Some(build_budget("0", "2")))
        .assert_verdict("trusted");
}

#[test]
fn mandate_does_not_admit_changed_payee_or_unpriced_payment() {
    let large_budget = Some(build_budget("0", "9"));
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.has_payee_changed = true)
        .with_facts(|facts| facts.mandate = large_budget.map(build_mandate))
        .assert_verdict("payee_changed");
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.has_payee_changed = true)
        .with_facts(|facts| facts.allowance = large_budget)
        .assert_verdict("allowance");
    build_case("1", "trusted.test")
        .with_facts(|facts| facts.has_payee_changed = true)
        .with_policy("payments.rotating_payees = ['trusted.test']")
        .assert_verdict("trusted");
    let reason = ApprovalReason::new(None, Some(UnpricedEffect::ChannelRent.into()));
    let build_unpriced_case =
        || build_case("0", "trusted.test").with_facts(|facts| facts.approval_reason = reason.clone());
    build_unpriced_case()
        .with_facts(|facts| facts.mandate = large_budget.map(build_mandate))
        .with_facts(|facts| facts.allowance = large_budget)
        .assert_verdict("payment_unpriced");
    build_unpriced_case().with_facts(|facts| facts.is_approved = true).assert_verdict("approval");
    build_unpriced_case()
        .with_facts(|facts| facts.is_approved = true)
        .with_facts(|facts| facts.is_paused = true)
        .assert_verdict("paused");
}

fn any_usd() -> impl Strategy<Value = Usd> {
    prop_oneof![0..4u64, 0..30u64, 0..600u64].prop_map(Usd::from_cents)
}

fn any_budget() -> impl Strategy<Value = BudgetUsage> {
    (any_usd(), any_usd()).prop_map(|(limit, spent)| BudgetUsage { limit: limit + Usd::ONE, spent })
}

prop_compose! {
    fn any_case()(
        extra_policy in prop::sample::select(&[
            "", "payments.strategy = 'strict'", "payments.strategy = 'explorer'",
            "payments.unknown.allow_trial = false", "payments.require_mandate = true",
        ][..]),
        agent in prop::sample::select(&["default", "small"][..]),
        host in prop::sample::select(&["trusted.test", "new.test", "other.test", "bad.trusted.test"][..]),
        amount in any_usd(),
        spent in [any_usd(), any_usd(), any_usd()],
        run_budgets in prop::collection::vec(any_budget(), 0..2),
        points in prop::option::of(30..=100i64),
        is_in_catalog in any::<bool>(),
        is_approved in prop::bool::weighted(0.2),
        mandate in prop::option::weighted(0.3, any_budget().prop_map(build_mandate)),
        allowance in prop::option::weighted(0.3, any_budget()),
    ) -> DecisionCase {
        let [spent_today, agent_spent_today, trial_spent_today] = spent;
        let facts = DecisionFacts {
            spent_today,
            agent_spent_today,
            trial_spent_today,
            run_budgets,
            score: points.and_then(build_score),
            is_in_catalog,
            mandate,
            is_approved,
            allowance,
            ..DecisionFacts::default()
        };
        DecisionCase { extra_policy, agent, host, amount, validity_seconds: None, quoted_amount: None, facts }
    }
}

proptest! {
    #![proptest_config(build_proptest_config(2000))]

    #[test]
    fn higher_spending_never_relaxes_decision(case in any_case(), increases in prop::array::uniform6(any_usd())) {
        let before = get_decision(&case.compute_verdict());
        let after = case.with_facts(|facts| {
            facts.spent_today = facts.spent_today + increases[0];
            facts.agent_spent_today = facts.agent_spent_today + increases[1];
            facts.trial_spent_today = facts.trial_spent_today + increases[2];
            let mandate_budgets = facts.mandate.iter_mut().map(|mandate| &mut mandate.lifetime_budget);
            let budgets = mandate_budgets.chain(&mut facts.allowance).chain(&mut facts.run_budgets);
            for (budget, increase) in budgets.zip(&increases[3..]) {
                budget.spent = budget.spent + *increase;
            }
        });
        prop_assert!(get_decision(&after.compute_verdict()) >= before);
    }

    #[test]
    fn higher_amount_never_relaxes_decision(case in any_case(), increase in any_usd()) {
        let before = get_decision(&case.compute_verdict());
        let after = DecisionCase { amount: case.amount + increase, ..case };
        prop_assert!(get_decision(&after.compute_verdict()) >= before);
    }

    #[test]
    fn approval_allowance_and_mandate_never_override_block(case in any_case()) {
        let is_blocked = get_decision(&case.compute_verdict()) == PolicyDecision::Block;
        let large_budget = Some(build_budget("0", "1000"));
        let granted_case = case.with_facts(|facts| {
            facts.is_approved = true;
            facts.allowance = large_budget;
            facts.mandate = large_budget.map(build_mandate);
        });
        let expected = if is_blocked { PolicyDecision::Block } else { PolicyDecision::Allow };
        prop_assert_eq!(get_decision(&granted_case.compute_verdict()), expected);
    }

    #[test]
    fn allowed_payment_fits_daily_budgets(case in any_case()) {
        if let Ok(allow_reason) = case.compute_verdict() {
            prop_assert!(case.facts.spent_today + case.amount <= parse_usd("5"));
            let trial_total = case.facts.trial_spent_today + case.amount;
            prop_assert!(allow_reason != AllowReason::Trial || trial_total <= parse_usd("0.25"));
        }
    }
}
