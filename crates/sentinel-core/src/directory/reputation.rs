//! Combines the scores that imported directories give a host. [`score::compute_prior`] limits their effect.

use jiff::{SignedDuration, Timestamp};

use super::{ProviderDirectory, get_day_start};
use crate::{host::Host, policy::ScoreThresholds, score};

const HALF_LIFE: SignedDuration = SignedDuration::from_hours(7 * 24);
/// The age at which an imported score is ignored. Its weight has decayed below 1% by then.
pub const MAX_AGE: SignedDuration = SignedDuration::from_hours(60 * 24);

/// One signer's score for one host.
#[derive(Clone, Copy, Debug)]
pub struct ImportedScore {
    /// The start of the directory's day of issue.
    pub issued_at: Timestamp,
    /// The score, from 0 to 100.
    pub score: u8,
    /// The percentage of the score that is based on paid calls.
    pub confidence_percent: u8,
}

/// Returns the score of a host with no recorded calls. Every exported score uses it as its Bayesian prior, so that
/// exports do not depend on the signer's thresholds or imports.
pub fn get_neutral_score() -> f64 {
    score::compute_prior(&ScoreThresholds::default(), None)
}

/// Returns the usable scores in `directory`. It skips testnet entries, whose calls cost nothing, and entries with zero
/// confidence.
pub fn extract_scores(directory: &ProviderDirectory) -> impl Iterator<Item = (&Host, ImportedScore)> {
    let issued_at = get_day_start(directory.issued);
    directory.providers.iter().filter(|provider| !provider.testnet && provider.confidence_percent > 0).map(
        move |provider| {
            (
                &provider.domain,
                ImportedScore {
                    issued_at,
                    score: f64::from(provider.score) as u8,
                    confidence_percent: provider.confidence_percent,
                },
            )
        },
    )
}

/// Returns the mean of `scores`, weighted by confidence and recency, after decaying each toward neutral. Returns `None`
/// if none has any weight at `now`.
pub fn combine_scores(scores: impl IntoIterator<Item = ImportedScore>, now: Timestamp) -> Option<f64> {
    let mut weighted_offset = 0.0;
    let mut total_weight = 0.0;
    for imported in scores {
        let age = now.duration_since(imported.issued_at).max(SignedDuration::ZERO);
        let decay_factor = if age < MAX_AGE { (-age.div_duration_f64(HALF_LIFE)).exp2() } else { 0.0 };
        let weight = decay_factor * f64::from(imported.confidence_percent);
        weighted_offset += weight * decay_factor * (f64::from(imported.score) - get_neutral_score());
        total_weight += weight;
    }
    (total_weight > 0.0).then(|| (get_neutral_score() + weighted_offset / total_weight).clamp(0.0, 100.0))
}
