//! Scalar value types of the policy: durations, scores and secrets.

use std::{fmt, str::FromStr, time::Duration};

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Deserializer, de};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// A duration written with a unit, such as `90s`, `1h` or `7d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct PolicyDuration(Duration);

/// The value is not a duration. It is stored quoted for display.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a duration; specify a number and a unit, such as \"90s\", \"1h\" or \"7d\"")]
pub struct InvalidDuration(String);

impl PolicyDuration {
    /// Creates a duration of `seconds`.
    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// Returns the value as a standard duration.
    pub fn duration(self) -> Duration {
        self.0
    }

    /// Returns `end` minus this duration, saturating at the earliest timestamp.
    pub fn subtract_from(self, end: Timestamp) -> Timestamp {
        end.checked_sub(self.0).unwrap_or(Timestamp::MIN)
    }

    /// Returns `start` plus this duration, saturating at the latest timestamp.
    pub fn add_to(self, start: Timestamp) -> Timestamp {
        start.checked_add(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl FromStr for PolicyDuration {
    type Err = InvalidDuration;

    fn from_str(text: &str) -> Result<Self, InvalidDuration> {
        let parse_duration = || {
            let span: Span = text.trim().to_lowercase().parse().ok()?;
            span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
        };
        parse_duration().map(Self).ok_or_else(|| InvalidDuration(quote_untrusted(text)))
    }
}

impl TryFrom<toml::Value> for PolicyDuration {
    type Error = InvalidDuration;

    fn try_from(value: toml::Value) -> Result<Self, InvalidDuration> {
        value.as_str().ok_or_else(|| InvalidDuration(value.to_string()))?.parse()
    }
}

impl serde::Serialize for PolicyDuration {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for PolicyDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX))
    }
}

/// A host's reliability score, from 0 to 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, serde::Serialize)]
#[serde(try_from = "i64")]
pub struct RouteScore(pub(super) u8);

/// The number is outside the range of a [`RouteScore`].
#[derive(Debug, thiserror::Error)]
#[error("{0} is not a score from 0 to 100")]
pub struct ScoreOutOfRange(i64);

impl TryFrom<i64> for RouteScore {
    type Error = ScoreOutOfRange;

    fn try_from(number: i64) -> Result<Self, ScoreOutOfRange> {
        let score = u8::try_from(number).ok().filter(|score| *score <= 100);
        score.map(Self).ok_or(ScoreOutOfRange(number))
    }
}

impl RouteScore {
    /// Rounds `points` and clamps the result to the range 0 to 100.
    pub fn from_points(points: f64) -> Self {
        Self(points.round().clamp(0.0, 100.0) as u8)
    }
}

impl From<RouteScore> for f64 {
    fn from(score: RouteScore) -> Self {
        score.0.into()
    }
}

impl fmt::Display for RouteScore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A token or password. It prints as redacted and compares in constant time.
#[derive(Clone)]
pub struct SecretString(String);

impl SecretString {
    /// Wraps `text` as a secret.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// Returns the plaintext. Do not log it.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Returns whether `candidate` equals the secret. Digests are compared, so the timing does not reveal the length
    /// either.
    pub fn matches(&self, candidate: &[u8]) -> bool {
        Sha256::digest(&self.0).as_slice().ct_eq(Sha256::digest(candidate).as_slice()).into()
    }
}

impl PartialEq for SecretString {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.0.as_bytes())
    }
}

impl fmt::Debug for SecretString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

impl<'de> Deserialize<'de> for SecretString {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The default error message would include the secret.
        String::deserialize(deserializer).map(Self).map_err(|_| de::Error::custom("expected text in quotes"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_requires_a_unit_and_is_not_negative() {
        for (text, seconds) in [("90s", 90), ("1H", 3600), ("1h 30m", 5400), ("7d", 604_800), ("2 hours", 7200)] {
            assert_eq!(text.parse(), Ok(PolicyDuration::from_secs(seconds)));
        }
        for text in ["", "60", "-1h", "1 month", "soon"] {
            assert!(text.parse::<PolicyDuration>().is_err(), "{text}");
        }
    }
}
