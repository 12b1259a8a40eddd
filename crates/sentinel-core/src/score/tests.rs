//! Simulations of seller behaviour. `cargo test -p sentinel-core --lib score -- --nocapture` prints the results.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::*;
use crate::testing::parse_usd;

const SUCCESSFUL_DELIVERY: DeliveryResult = DeliveryResult::Delivered {
    latency: Duration::from_millis(800),
    has_wrong_content_type: false,
    is_overpriced: false,
};
const ONE_CENT_CALL: CallValue = CallValue::Paid { usd: Usd::from_cents(1), is_testnet: false };
const SIMULATION_RUN_COUNT: u64 = 201;

/// A seller that is called once a minute.
#[derive(Clone, Default)]
struct SimulatedSeller {
    evidence: ScoreEvidence,
    now: Timestamp,
    rng_state: u64,
}

impl SimulatedSeller {
    fn from_seed(seed: u64) -> Self {
        Self { rng_state: seed, ..Self::default() }
    }

    fn compute_score(&self) -> f64 {
        self.evidence
            .compute_score(compute_prior(&ScoreThresholds::default(), None), false, self.now)
            .limit_minor_penalty(&ScoreThresholds::default())
            .score
            .into()
    }

    fn simulate_call(&mut self, value: CallValue, result: DeliveryResult, failure_rate: f64) {
        self.rng_state = self
            .rng_state
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
            .wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let is_failure = ((self.rng_state >> 11) as f64) < failure_rate * (1u64 << 53) as f64;
        self.now += SignedDuration::from_mins(1);
        self.evidence.record_calls(value, if is_failure { DeliveryResult::Failed } else { result }, 1, self.now);
    }

    fn simulate_calls(mut self, calls: u32, value: CallValue, result: DeliveryResult, failure_rate: f64) -> Self {
        for _ in 0..calls {
            self.simulate_call(value, result, failure_rate);
        }
        self
    }

    fn simulate_paid_calls(self, calls: u32, failure_rate: f64) -> Self {
        self.simulate_calls(calls, ONE_CENT_CALL, SUCCESSFUL_DELIVERY, failure_rate)
    }

    fn count_calls_until(mut self, failure_rate: f64, is_detected: impl Fn(f64) -> bool) -> f64 {
        let calls = (1..10_000).find(|_| {
            self.simulate_call(ONE_CENT_CALL, SUCCESSFUL_DELIVERY, failure_rate);
            is_detected(self.compute_score())
        });
        calls.expect("the change is detected").into()
    }
}

/// Returns the minimum, median and maximum of `run` over many seeds, and prints them with `label`.
fn compute_min_median_max(label: &str, run: impl Fn(SimulatedSeller) -> f64) -> [f64; 3] {
    let mut results: Vec<_> = (0..SIMULATION_RUN_COUNT).map(|seed| run(SimulatedSeller::from_seed(seed))).collect();
    results.sort_by(f64::total_cmp);
    let summary = [results[0], results[results.len() / 2], results[results.len() - 1]];
    println!("{label}: {} ({} to {})", summary[1], summary[0], summary[2]);
    summary
}

#[test]
fn ranks_sellers_by_paid_deliveries() {
    let dust = CallValue::Paid { usd: parse_usd("0.000999"), is_testnet: false };
    let on_testnet = CallValue::Paid { usd: parse_usd("1"), is_testnet: true };
    let add_costless_calls = |seller: SimulatedSeller| {
        [CallValue::Free, dust, on_testnet]
            .into_iter()
            .fold(seller, |seller, value| seller.simulate_calls(1000, value, SUCCESSFUL_DELIVERY, 0.0))
    };
    let degraded_delivery = DeliveryResult::Delivered {
        latency: Duration::from_secs(30),
        has_wrong_content_type: true,
        is_overpriced: false,
    };

    let reliable =
        compute_min_median_max("reliable, 1% failing", |seller| seller.simulate_paid_calls(300, 0.01).compute_score());
    let recovered = compute_min_median_max("100 failures, then 200 reliable", |seller| {
        seller.simulate_paid_calls(100, 1.0).simulate_paid_calls(200, 0.01).compute_score()
    });
    let costless_only = compute_min_median_max("free, dust and testnet calls only", |seller| {
        add_costless_calls(seller).compute_score()
    });
    let flaky =
        compute_min_median_max("flaky, 40% failing", |seller| seller.simulate_paid_calls(300, 0.4).compute_score());
    let degraded = compute_min_median_max("always slow and of the wrong type", |seller| {
        seller.simulate_calls(300, ONE_CENT_CALL, degraded_delivery, 0.0).compute_score()
    });
    let fraudulent = compute_min_median_max("costless calls, and fails 90% of real payments", |seller| {
        add_costless_calls(seller.simulate_paid_calls(300, 0.9)).compute_score()
    });

    let medians = [reliable, recovered, costless_only, flaky, degraded, fraudulent].map(|[_, median, _]| median);
    assert!(medians.is_sorted_by(|a, b| a > b), "{medians:?}");
    assert!(reliable[0] >= 80.0 && flaky[2] < 80.0, "only the reliable seller reaches auto_allow_min");
    assert_eq!(costless_only, [70.0; 3]);
    assert!(fraudulent[2] < 60.0);
}

#[test]
fn detects_change_within_tens_of_calls() {
    let compute_median = |label, before: (u32, f64), failure_rate, is_detected: fn(f64) -> bool| {
        compute_min_median_max(label, |seller| {
            seller.simulate_paid_calls(before.0, before.1).count_calls_until(failure_rate, is_detected)
        })[1]
    };
    assert_eq!(compute_median("new and reliable, until known", (0, 0.0), 0.01, |score| score >= 80.0), 15.0);
    assert_eq!(compute_median("new and down, until approval is required", (0, 0.0), 1.0, |score| score < 60.0), 6.0);
    assert!(
        compute_median("reliable, then down, until no longer known", (300, 0.01), 1.0, |score| score < 80.0) <= 20.0
    );
    assert!(
        compute_median("reliable, then down, until approval is required", (300, 0.01), 1.0, |score| score < 60.0)
            <= 60.0
    );
    assert!(
        compute_median("reliable, then 40% failing, until no longer known", (300, 0.01), 0.4, |score| score < 80.0)
            <= 60.0
    );
    assert!(
        compute_median("down for 100 calls, then reliable, until no approval is required", (100, 1.0), 0.01, |score| {
            score >= 60.0
        }) <= 70.0
    );
}

#[test]
fn blocked_seller_recovers_through_decay() {
    let mut seller = SimulatedSeller::default();
    while seller.compute_score() >= 35.0 {
        seller.simulate_call(ONE_CENT_CALL, SUCCESSFUL_DELIVERY, 1.0);
    }
    let mut count_hours_until = |score| {
        (1..).find(|_| {
            seller.now += SignedDuration::from_hours(1);
            seller.compute_score() >= score
        })
    };
    let hours_to_unblock = count_hours_until(35.0).unwrap();
    let hours_to_auto_allow = count_hours_until(60.0).unwrap();
    println!("without calls: unblocked after {hours_to_unblock} hours, allowed after {hours_to_auto_allow} more");
    assert!(hours_to_unblock < 12 && hours_to_auto_allow < 8 * 24);
}

#[test]
fn free_failures_never_require_approval() {
    let mut seller = SimulatedSeller::default();
    seller.evidence.record_free_calls(0, 1_000_000, Duration::ZERO, seller.now);
    assert_eq!(seller.compute_score(), 60.0);
}

#[test]
fn prior_shift_is_clamped() {
    let thresholds = ScoreThresholds::default();
    assert_eq!(
        [None, Some(-70.0), Some(2.0), Some(30.0)].map(|shift| compute_prior(&thresholds, shift)),
        [70.0, 65.0, 72.0, 75.0]
    );
}

fn arbitrary_call() -> impl Strategy<Value = (CallValue, DeliveryResult, i64)> {
    let paid = (0..300_000u64, any::<bool>())
        .prop_map(|(micros, testnet)| CallValue::Paid { usd: Usd::from_micros(micros), is_testnet: testnet });
    let delivered = (0..60_000u64, any::<[bool; 2]>()).prop_map(|(latency_ms, [wrong_type, overpriced])| {
        DeliveryResult::Delivered {
            latency: Duration::from_millis(latency_ms),
            has_wrong_content_type: wrong_type,
            is_overpriced: overpriced,
        }
    });
    (prop_oneof![Just(CallValue::Free), paid], prop_oneof![Just(DeliveryResult::Failed), delivered], -100..5000i64)
}

proptest! {
    #![proptest_config(build_proptest_config(128))]

    #[test]
    fn one_call_has_bounded_effect_and_only_mainnet_payments_raise_score(
        calls in prop::collection::vec(arbitrary_call(), 0..200),
    ) {
        let mut all_evidence = ScoreEvidence::default();
        let mut mainnet_evidence = ScoreEvidence::default();
        let mut now = Timestamp::UNIX_EPOCH;
        for (value, result, minutes) in calls {
            now += SignedDuration::from_mins(minutes);
            let compute_unrounded_score = |evidence: ScoreEvidence| {
                let terms = evidence.compute_score(70.0, false, now);
                let penalties = terms.failed + terms.slow + terms.wrong_type + terms.overpriced + terms.minor;
                let sum = terms.prior + terms.delivered - penalties;
                assert!((sum - f64::from(terms.score)).abs() <= 0.5 + 1e-9, "the terms add up to the score");
                sum
            };
            let before = compute_unrounded_score(all_evidence);
            all_evidence.record_calls(value, result, 1, now);
            let is_mainnet_payment =
                matches!(value, CallValue::Paid { usd, is_testnet: false } if usd >= DUST_THRESHOLD);
            mainnet_evidence.record_calls(value, result, is_mainnet_payment.into(), now);
            prop_assert!((compute_unrounded_score(all_evidence) - before).abs() <= 2.3);
            prop_assert!(compute_unrounded_score(all_evidence) <= compute_unrounded_score(mainnet_evidence) + 1e-9);
        }
    }
}
