//! Computes what an agent's work is charged: the spend that the proxy measured, which the agent's own report can raise
//! but never lower.

use std::sync::LazyLock;

use regex::Regex;
use sentinel_core::money::Usd;
use sentinel_ledger::model_usage::ModelCallSummary;
use serde::{Deserialize, Serialize};

static COST_LINE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let number = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?";
    Regex::new(&format!(r"(?:SENTINEL|MYTHIFY)_COST[ \t]*=[ \t]*\$?({number})")).expect("the pattern is valid")
});

/// The measured, reported and charged cost of one agent run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentCost {
    /// The spend in the ledger, or `None` if it could not be read.
    pub measured_usd: Option<Usd>,
    /// The sum of the cost lines that the agent printed, if any.
    pub reported_usd: Option<Usd>,
    /// The amount that counts against the budget.
    pub charged_usd: Usd,
    /// The number of calls to models without a price, which `measured_usd` omits.
    #[serde(default)]
    pub unpriced_calls: i64,
}

/// The payments and model calls that the proxy recorded for a run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MeasuredSpend {
    pub(crate) payments_usd: Usd,
    pub(crate) model_totals: ModelCallSummary,
}

impl AgentCost {
    /// Computes the charge. If `measured` is unavailable, the whole `budget` is charged. Under a budget and without a
    /// `reported` cost, one dollar is added if some calls are unpriced, or if an unsandboxed agent shows no traffic and
    /// so may have bypassed the proxy.
    pub(crate) fn calculate(
        measured: Option<MeasuredSpend>,
        reported: Option<Usd>,
        budget: Option<Usd>,
        is_sandboxed: bool,
    ) -> Self {
        let unpriced_calls = measured.map_or(0, |measured| measured.model_totals.unpriced_calls);
        let may_have_bypassed_proxy = measured
            .is_some_and(|spend| !is_sandboxed && spend.payments_usd == Usd::ZERO && spend.model_totals.calls == 0);
        let has_unknown_cost =
            (may_have_bypassed_proxy || unpriced_calls > 0) && budget.is_some() && reported.is_none();
        let measured = measured.map(|measured| measured.payments_usd + measured.model_totals.usd);
        let minimum_charge =
            measured.or(budget).unwrap_or_default() + if has_unknown_cost { Usd::ONE } else { Usd::ZERO };
        Self {
            measured_usd: measured,
            reported_usd: reported,
            charged_usd: minimum_charge.max(reported.unwrap_or_default()),
            unpriced_calls,
        }
    }
}

/// Sums the cost lines in `streams`. A negative amount counts as zero, and fractions of a micro-dollar round up.
pub(crate) fn parse_reported_cost(streams: &[&str]) -> Option<Usd> {
    let numbers = streams.iter().flat_map(|stream| COST_LINE_PATTERN.captures_iter(stream));
    // The cast saturates at both ends. Rounding to billionths first removes the floating-point error.
    let convert_float = |number: f64| Usd::from_micros(((number * 1e9).round() / 1e3).ceil() as u64);
    let parse_amount = |text: &str| text.parse().unwrap_or_else(|_| convert_float(text.parse().unwrap_or_default()));
    numbers.map(|captures| parse_amount(&captures[1])).reduce(|sum, amount| sum + amount)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_core::testing::parse_usd;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    #[test]
    fn sums_all_cost_lines() {
        for (stdout, stderr, sum) in [
            ("done", "COST=3", None),
            ("MYTHIFY_COST=2.5\r\n", "", Some("2.5")),
            ("SENTINEL_COST=0\nso SENTINEL_COST = $0.10.", "MYTHIFY_COST=.2", Some("0.3")),
            ("SENTINEL_COST=4 SENTINEL_COST=-4", "", Some("4")),
            ("SENTINEL_COST=7e-2", "SENTINEL_COST=+1.", Some("1.07")),
            ("SENTINEL_COST=0.0000001", "", Some("0.000001")),
            ("SENTINEL_COST=nan", "SENTINEL_COST=1e999", Some("18446744073709.551615")),
        ] {
            assert_eq!(parse_reported_cost(&[stdout, stderr]), sum.map(parse_usd), "{stdout}");
        }
    }

    #[test]
    fn reported_cost_only_raises_measured_cost() {
        for (measured, reported, budget, is_sandboxed, charged) in [
            (Some("0.4"), Some("0"), Some("5"), true, "0.4"),
            (Some("0.4"), Some("2"), Some("5"), true, "2"),
            (Some("0"), None, Some("5"), true, "0"),
            (Some("0"), None, Some("5"), false, "1"),
            (Some("0"), None, None, false, "0"),
            (Some("0"), Some("0.1"), Some("5"), false, "0.1"),
            (Some("0.4"), None, Some("5"), false, "0.4"),
            (None, Some("0.1"), Some("5"), true, "5"),
        ] {
            let measured = measured.map(|amount| MeasuredSpend {
                payments_usd: parse_usd(amount),
                model_totals: ModelCallSummary::default(),
            });
            let cost = AgentCost::calculate(measured, reported.map(parse_usd), budget.map(parse_usd), is_sandboxed);
            assert_eq!(cost.charged_usd, parse_usd(charged), "{cost:?}");
        }
    }

    #[test]
    fn adds_model_cost_and_charges_for_unpriced_calls() {
        for (models, unpriced_calls, reported, budget, charged) in [
            ("0.3", 0, None, Some("5"), "0.4"),
            ("0.3", 0, Some("0.3"), Some("5"), "0.4"),
            ("0.3", 1, None, Some("5"), "1.4"),
            ("0.3", 1, Some("0.5"), Some("5"), "0.5"),
            ("0.3", 1, None, None, "0.4"),
        ] {
            let models = ModelCallSummary { usd: parse_usd(models), calls: 2, unpriced_calls, estimated_calls: 0 };
            let cost = AgentCost::calculate(
                Some(MeasuredSpend { payments_usd: parse_usd("0.1"), model_totals: models }),
                reported.map(parse_usd),
                budget.map(parse_usd),
                true,
            );
            assert_eq!(cost.charged_usd, parse_usd(charged), "{cost:?}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(256))]

        #[test]
        fn later_output_never_lowers_reported_cost(cents in 0..100_000u64, noise in "(SENTINEL_COST=|[-+.eE0-9 \n]|\\PC){0,40}") {
            let amount = Usd::from_cents(cents);
            let output = format!("SENTINEL_COST={amount}\n{noise}");
            prop_assert!(parse_reported_cost(&[&output]) >= Some(amount));
        }
    }
}
