//! The checks at the end of the soak test, including that each injected failure actually occurred.

use std::{collections::BTreeMap, process::ExitCode};

use jiff::Timestamp;
use sentinel_core::money::Usd;
use serde::Deserialize;

use crate::{
    SoakConfig,
    buyers::{Date, OutcomeCounts, Scenario, format_utc_date},
    sellers::ReceivedPayments,
    support::{TEST_TIMEOUT, binary::CommandOutput},
};

/// The daily budget that all unknown hosts share.
pub(crate) const TRIAL_BUDGET: Usd = Usd::from_cents(2);
/// The permitted memory growth late in the run. SQLite's page cache and the ten-minute caches of offers and undelivered
/// payments are still filling then.
const MEMORY_SLACK_KIB: u64 = 3 * 1024;

/// An entry in the output of `sentinel payments list`.
#[derive(Deserialize)]
struct ListedPayment {
    /// The time at which the proxy admitted the payment.
    at: Timestamp,
    host: String,
    nonce: String,
    amount_usd: Usd,
    state: String,
}

/// The payment totals of one UTC day.
#[derive(Default)]
struct DailyTotals {
    /// The amount recorded in the ledger.
    ledger: Usd,
    /// The amount that all sellers received.
    sellers: Usd,
    /// The amount that the unknown seller received, which counts toward [`TRIAL_BUDGET`].
    trial: Usd,
}

/// Prints the result of each check, and tracks whether any failed.
#[derive(Default)]
struct CheckReport {
    has_failed: bool,
}

/// Prints the outcome counts and the result of every check, and returns a failure code if any check failed.
pub(crate) fn run_checks(
    config: &SoakConfig,
    log: &str,
    received_payments: &ReceivedPayments,
    outcome_counts: &OutcomeCounts,
    samples_kib: &[u64],
) -> ExitCode {
    for ((day, scenario, outcome), count) in outcome_counts {
        println!("{day} {count:>7}  {scenario:?}: {outcome}");
    }

    let mut report = CheckReport::default();
    report.check_traffic(outcome_counts, log);
    report.check_memory(samples_kib);
    report.check_ledger(config, received_payments, outcome_counts);
    ExitCode::from(u8::from(report.has_failed))
}

/// Returns the total count of the outcomes whose date, scenario and code satisfy `predicate`.
fn count_outcomes(outcome_counts: &OutcomeCounts, predicate: impl Fn(&str, Scenario, &str) -> bool) -> u64 {
    outcome_counts
        .iter()
        .filter(|((day, scenario, outcome), _)| predicate(day, *scenario, outcome))
        .map(|(_, count)| count)
        .sum()
}

impl CheckReport {
    fn record_check(&mut self, has_passed: bool, description: String) {
        println!("[{}] {description}", if has_passed { "OK" } else { "FAIL" });
        self.has_failed |= !has_passed;
    }

    /// Checks that requests failed only for expected reasons, and that the full disk and the policy edits had an
    /// effect.
    fn check_traffic(&mut self, outcome_counts: &OutcomeCounts, log: &str) {
        let free_count = count_outcomes(outcome_counts, |_, scenario, _| scenario.is_free());
        let failed_count =
            count_outcomes(outcome_counts, |_, scenario, outcome| scenario.is_free() && outcome != "200");
        self.record_check(
            free_count > 0 && failed_count == 0,
            format!("{failed_count} of {free_count} free requests failed"),
        );

        let is_expected_outcome =
            |outcome: &str| ["200", "ledger_unavailable", "daily_budget_exceeded"].contains(&outcome);
        let has_reliable_seller = |scenario| matches!(scenario, Scenario::Buy | Scenario::BuyStream);
        let unexpected_count = count_outcomes(outcome_counts, |_, scenario, outcome| {
            has_reliable_seller(scenario) && !is_expected_outcome(outcome)
        });
        self.record_check(
            unexpected_count == 0,
            format!("{unexpected_count} purchases from a reliable seller failed unexpectedly"),
        );

        let blocked_count = count_outcomes(outcome_counts, |_, _, outcome| outcome == "ledger_unavailable");
        self.record_check(blocked_count > 0, format!("the full disk stopped {blocked_count} payments"));

        let applied_count = log.matches("policy_applied").count();
        let refused_count = log.matches("policy_refused").count();
        self.record_check(
            applied_count > 0 && refused_count > 0,
            format!("{applied_count} policy edits were applied, and {refused_count} refused"),
        );
    }

    /// Checks that memory did not grow between the third and the last of five equal parts of the run.
    fn check_memory(&mut self, samples_kib: &[u64]) {
        let compute_median = |samples: &[u64]| {
            let mut sorted = samples.to_vec();
            sorted.sort_unstable();
            sorted[sorted.len() / 2]
        };
        let medians: Vec<_> = samples_kib.chunks(samples_kib.len().div_ceil(5)).map(compute_median).collect();
        let is_flat = medians[4] <= medians[2] + MEMORY_SLACK_KIB;
        self.record_check(
            is_flat,
            format!("the proxy's median anonymous memory in each fifth of the run was {medians:?} KiB"),
        );
    }

    /// Checks that the ledger's payments are exactly those that the sellers received.
    fn check_ledger(
        &mut self,
        config: &SoakConfig,
        received_payments: &ReceivedPayments,
        outcome_counts: &OutcomeCounts,
    ) {
        let output =
            CommandOutput::capture(&mut config.build_command(&["payments", "list", "--all"])).assert_exit_code(0);
        let mut payments: Vec<ListedPayment> = serde_json::from_str(&output.stdout).unwrap();
        payments.retain(|payment| payment.state != "released");

        let mut days = BTreeMap::<Date, DailyTotals>::new();
        let mut matched_count = 0;
        for payment in &payments {
            // A payment that is admitted just before midnight may arrive after it.
            let received = received_payments
                .get(&payment.nonce)
                .filter(|(_, arrival_time)| (payment.at..payment.at + TEST_TIMEOUT).contains(arrival_time));
            let day = days.entry(format_utc_date(payment.at)).or_default();
            let received_amount = received.map(|(amount, _)| *amount);
            matched_count += usize::from(received_amount == Some(payment.amount_usd));
            day.ledger = day.ledger + payment.amount_usd;
            day.sellers = day.sellers + received_amount.unwrap_or_default();
            if payment.host == "stranger.test" {
                day.trial = day.trial + received_amount.unwrap_or_default();
            }
        }

        let ledger_count = payments.len();
        let received_count = received_payments.len();
        let description = format!(
            "the ledger counts {ledger_count} payments, the sellers saw {received_count}, and {matched_count} match"
        );
        self.record_check(matched_count == ledger_count && matched_count == received_count, description);
        let reserved_count = payments.iter().filter(|payment| payment.state == "reserved").count();
        self.record_check(reserved_count == 0, format!("{reserved_count} payments were left with no outcome"));
        self.record_check(days.len() == 2, format!("payments were made on {} days", days.len()));

        self.check_daily_totals(config, days, outcome_counts);
    }

    /// Checks that the sellers, the ledger and `sentinel spend` agree on each of `days`, and that no budget was
    /// exceeded.
    fn check_daily_totals(
        &mut self,
        config: &SoakConfig,
        days: BTreeMap<Date, DailyTotals>,
        outcome_counts: &OutcomeCounts,
    ) {
        let budget = Usd::from_micros(config.get_daily_budget_micros());
        for (date, DailyTotals { ledger, sellers, trial }) in days {
            let spend = CommandOutput::capture(
                config.build_command(&["spend"]).env("FAKETIME", format!("{date} 12:00:00")).env("TZ", "UTC"),
            );
            let total: Usd =
                serde_json::from_value(spend.assert_exit_code(0).parse_json()["today_usd"].take()).unwrap();
            let description = format!(
                "{date}: the sellers saw {sellers} USD, the payments sum to {ledger}, and `spend` says {total}"
            );
            self.record_check(sellers == ledger && ledger == total, description);
            let blocked_count =
                count_outcomes(outcome_counts, |day, _, outcome| day == date && outcome == "daily_budget_exceeded");
            let description = format!(
                "{date}: the budget of {budget} stopped {blocked_count}, and trials spent {trial} of {TRIAL_BUDGET}"
            );
            self.record_check(blocked_count > 0 && sellers <= budget && trial <= TRIAL_BUDGET, description);
        }
    }
}
