//! RouteScore: an estimate, from 0 to 100, of how likely a host is to deliver what it is paid for.
//!
//! The score is the mean of a Beta posterior. Each call has a value from 0 to 1, the prior weighs as much as
//! `PRIOR_WEIGHT` calls, and old calls decay with time and as new calls arrive. Evidence that a seller can generate at
//! no cost can only lower the score. Such calls are termed minor: they are free, or pay less than `DUST_THRESHOLD`.

#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    money::Usd,
    policy::{RouteScore, ScoreThresholds},
};

/// The weight of the prior, in calls. With the default thresholds, one call changes a score by at most 2.3.
pub(crate) const PRIOR_WEIGHT: f64 = 30.0;
pub(crate) const HALF_LIFE: SignedDuration = SignedDuration::from_hours(72);
/// The maximum total weight of paid calls, so that a long history cannot hide a recent change.
const MAX_PAID_WEIGHT: f64 = 100.0;
/// The maximum total weight of minor calls.
const MAX_MINOR_WEIGHT: f64 = PRIOR_WEIGHT;
const FREE_CALL_WEIGHT: f64 = 0.25;
/// The price at which a call has weight 1. Cheaper calls weigh proportionally less, so splitting payments does not make
/// a high score cheaper.
const FULL_WEIGHT_PRICE: Usd = Usd::from_cents(1);
/// The amount below which a payment counts as a minor call.
const DUST_THRESHOLD: Usd = Usd::from_micros(1_000);

/// The maximum penalty for latency. The three penalties sum to less than 1, so a delivered call always outranks a
/// failure.
const LATENCY_PENALTY: f64 = 0.15;
const WRONG_TYPE_PENALTY: f64 = 0.3;
const OVERPRICED_PENALTY: f64 = 0.25;
/// The latencies between which the penalty grows logarithmically from zero to [`LATENCY_PENALTY`].
const LATENCY_PENALTY_RANGE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];

/// The amount paid for a call.
#[derive(Clone, Copy, Debug)]
pub enum CallValue {
    /// The call carried a payment.
    Paid {
        /// The amount of the payment.
        usd: Usd,
        /// Whether the payment was on a testnet.
        is_testnet: bool,
    },
    /// The call carried no payment.
    Free,
}

/// The outcome of a call. Calls whose outcome is not attributable to the seller are not recorded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeliveryResult {
    /// The seller did not deliver.
    Failed,
    /// The seller delivered a response.
    Delivered {
        /// The response latency.
        latency: Duration,
        /// Whether the content type differed from the advertised one.
        has_wrong_content_type: bool,
        /// Whether the price exceeded the listed or quoted price.
        is_overpriced: bool,
    },
}

/// Weighted sums over calls. The last four fields are the weight lost to each kind of penalty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightedCallStats {
    /// The number of calls, without weighting or decay, for display.
    pub(crate) calls: f64,
    pub(crate) weight: f64,
    pub(crate) failed: f64,
    pub(crate) slow: f64,
    pub(crate) wrong_type: f64,
    pub(crate) overpriced: f64,
}

/// The accumulated observations of one host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ScoreEvidence {
    /// Paid calls on mainnets.
    pub mainnet: WeightedCallStats,
    /// Paid calls on testnets.
    pub testnet: WeightedCallStats,
    /// Free requests and dust payments.
    pub minor: WeightedCallStats,
    /// The time up to which decay has been applied.
    pub decayed_at: Timestamp,
}

/// A score and its terms, in points. The unrounded score is `prior + delivered` minus the five penalties.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScoreBreakdown {
    /// The rounded score.
    pub score: RouteScore,
    /// The fraction of the score that is based on paid calls rather than the prior, from 0 to 1.
    pub confidence: f64,
    /// The number of paid calls.
    pub paid_calls: u64,
    /// The number of free requests and dust payments.
    pub minor_calls: u64,
    /// The score of a host with no history.
    pub prior: f64,
    /// The points that the paid calls would add without any penalty.
    pub delivered: f64,
    /// The penalty for failed calls.
    pub failed: f64,
    /// The penalty for latency.
    pub slow: f64,
    /// The penalty for wrong content types.
    pub wrong_type: f64,
    /// The penalty for overpriced calls.
    pub overpriced: f64,
    /// The penalty from free requests and dust payments.
    pub minor: f64,
}

/// Returns the score of a host with no history: the midpoint between the approval and auto-allow `thresholds`. Imported
/// reputation can `shift` it by at most a quarter of that range.
pub fn compute_prior(thresholds: &ScoreThresholds, shift: Option<f64>) -> f64 {
    let low = get_score_floor(thresholds);
    let high = f64::from(thresholds.auto_allow_min).max(low);
    let max_shift = (high - low) / 4.0;
    low.midpoint(high) + shift.unwrap_or(0.0).clamp(-max_shift, max_shift)
}

impl ScoreEvidence {
    /// Records `call_count` calls that have the same `value` and `result`.
    pub fn record_calls(&mut self, value: CallValue, result: DeliveryResult, call_count: u32, now: Timestamp) {
        self.apply_decay(now);
        let (stats, weight, window) = match value {
            CallValue::Paid { usd, is_testnet } if usd >= DUST_THRESHOLD => {
                let weight = usd.min(FULL_WEIGHT_PRICE).ratio_to(FULL_WEIGHT_PRICE);
                (if is_testnet { &mut self.testnet } else { &mut self.mainnet }, weight, MAX_PAID_WEIGHT)
            }
            _ => (&mut self.minor, FREE_CALL_WEIGHT, MAX_MINOR_WEIGHT),
        };
        stats.add_calls(WeightedCallStats::from_result(result), weight, window, call_count);
    }

    /// Records free requests of unknown order, as that many calls with their mean result.
    pub fn record_free_calls(&mut self, served: u32, failed: u32, mean_latency: Duration, now: Timestamp) {
        self.apply_decay(now);
        let Some(calls) = served.checked_add(failed).filter(|calls| *calls > 0) else { return };
        let success = WeightedCallStats::from_result(DeliveryResult::Delivered {
            latency: mean_latency,
            has_wrong_content_type: false,
            is_overpriced: false,
        });
        let failure_ratio = f64::from(failed) / f64::from(calls);
        let mean = success
            .scale_weights(1.0 - failure_ratio)
            .merge(WeightedCallStats::from_result(DeliveryResult::Failed).scale_weights(failure_ratio));
        self.minor.add_calls(mean, FREE_CALL_WEIGHT, MAX_MINOR_WEIGHT, calls);
    }

    /// Returns the score at `now`, based on testnet calls if `is_testnet` and on mainnet calls otherwise.
    pub fn compute_score(mut self, prior: f64, is_testnet: bool, now: Timestamp) -> ScoreBreakdown {
        self.apply_decay(now);
        let paid = if is_testnet { self.testnet } else { self.mainnet };
        let compute_posterior_mean = |stats: WeightedCallStats| {
            (prior * PRIOR_WEIGHT + 100.0 * stats.compute_success_weight()) / (PRIOR_WEIGHT + stats.weight)
        };
        let unrounded_score = compute_posterior_mean(paid).min(compute_posterior_mean(paid.merge(self.minor)));
        let points_per_weight = 100.0 / (PRIOR_WEIGHT + paid.weight);
        let confidence = paid.weight / (PRIOR_WEIGHT + paid.weight);
        ScoreBreakdown {
            score: RouteScore::from_points(unrounded_score),
            confidence,
            paid_calls: paid.calls as u64,
            minor_calls: self.minor.calls as u64,
            prior,
            delivered: (100.0 - prior) * confidence,
            failed: paid.failed * points_per_weight,
            slow: paid.slow * points_per_weight,
            wrong_type: paid.wrong_type * points_per_weight,
            overpriced: paid.overpriced * points_per_weight,
            minor: compute_posterior_mean(paid) - unrounded_score,
        }
    }

    /// Applies exponential decay up to `now`. If the clock moves backward, no interval is applied twice.
    fn apply_decay(&mut self, now: Timestamp) {
        let decay_factor = (-now.duration_since(self.decayed_at).div_duration_f64(HALF_LIFE).max(0.0)).exp2();
        for stats in [&mut self.mainnet, &mut self.testnet, &mut self.minor] {
            *stats = stats.scale_weights(decay_factor);
        }
        self.decayed_at = self.decayed_at.max(now);
    }
}

impl ScoreBreakdown {
    /// Caps the penalty from minor calls. An agent can cause those failures at no cost, so they may lower a host's rank
    /// but must not trigger an approval request.
    pub fn limit_minor_penalty(self, thresholds: &ScoreThresholds) -> Self {
        let paid_score = self.prior + self.delivered - self.failed - self.slow - self.wrong_type - self.overpriced;
        let minor = self.minor.min((paid_score - get_score_floor(thresholds)).max(0.0));
        Self { score: RouteScore::from_points(paid_score - minor), minor, ..self }
    }
}

/// Returns the lowest score at which a payment is neither blocked nor requires approval.
fn get_score_floor(thresholds: &ScoreThresholds) -> f64 {
    thresholds.approval_below.max(thresholds.block_below).into()
}

impl WeightedCallStats {
    /// Returns the statistics of one call of weight 1.
    fn from_result(result: DeliveryResult) -> Self {
        let unit_call = Self { weight: 1.0, ..Self::default() };
        let DeliveryResult::Delivered { latency, has_wrong_content_type, is_overpriced } = result else {
            return Self { failed: 1.0, ..unit_call };
        };
        let [min_latency, max_latency] = LATENCY_PENALTY_RANGE;
        Self {
            slow: LATENCY_PENALTY
                * latency
                    .clamp(min_latency, max_latency)
                    .div_duration_f64(min_latency)
                    .log(max_latency.div_duration_f64(min_latency)),
            wrong_type: WRONG_TYPE_PENALTY * f64::from(has_wrong_content_type),
            overpriced: OVERPRICED_PENALTY * f64::from(is_overpriced),
            ..unit_call
        }
    }

    /// Adds `call_count` copies of `call`. Each first scales the sums by `1 - weight / window`, so the total weight
    /// approaches `window` without exceeding it.
    fn add_calls(&mut self, call: Self, weight: f64, window: f64, call_count: u32) {
        let retained_fraction = (1.0 - weight / window).powf(call_count.into());
        *self = self.scale_weights(retained_fraction).merge(call.scale_weights(window * (1.0 - retained_fraction)));
        self.calls += f64::from(call_count);
    }

    fn compute_success_weight(self) -> f64 {
        self.weight - self.failed - self.slow - self.wrong_type - self.overpriced
    }

    fn scale_weights(self, factor: f64) -> Self {
        Self { calls: self.calls, ..Self::from(<[f64; 6]>::from(self).map(|sum| sum * factor)) }
    }

    fn merge(self, other: Self) -> Self {
        let left = <[f64; 6]>::from(self);
        let right = <[f64; 6]>::from(other);
        Self::from(std::array::from_fn(|index| left[index] + right[index]))
    }
}

impl From<WeightedCallStats> for [f64; 6] {
    fn from(WeightedCallStats { calls, weight, failed, slow, wrong_type, overpriced }: WeightedCallStats) -> Self {
        [calls, weight, failed, slow, wrong_type, overpriced]
    }
}

impl From<[f64; 6]> for WeightedCallStats {
    fn from([calls, weight, failed, slow, wrong_type, overpriced]: [f64; 6]) -> Self {
        Self { calls, weight, failed, slow, wrong_type, overpriced }
    }
}
