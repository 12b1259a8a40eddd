//! A circuit breaker that skips an endpoint after consecutive failures, then probes it with exponential backoff.

use std::time::{Duration, Instant};

const FAILURE_THRESHOLD: u32 = 3;
const INITIAL_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// The failure state of one endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct CircuitBreaker {
    unpaid_failures: u32,
    /// Counted separately, because a seller that fails after payment sends a valid challenge between failures.
    paid_failures: u32,
    /// The time of the next probe and the current backoff, while the circuit is open.
    open_state: Option<(Instant, Duration)>,
}

impl CircuitBreaker {
    /// Returns whether a request may try the endpoint at `now`. An open circuit allows one probe per backoff interval.
    pub fn allow_request(&mut self, now: Instant) -> bool {
        let Some((next_probe, backoff)) = self.open_state else { return true };
        if now >= next_probe {
            let backoff = (backoff * 2).min(MAX_BACKOFF);
            self.open_state = Some((now + backoff, backoff));
        }
        now >= next_probe
    }

    /// Records a failed request, and opens the circuit at the threshold. `is_paid` is whether the request carried a
    /// payment.
    pub fn record_failure(&mut self, is_paid: bool, now: Instant) {
        let failures = if is_paid { &mut self.paid_failures } else { &mut self.unpaid_failures };
        *failures = failures.saturating_add(1);
        if *failures >= FAILURE_THRESHOLD {
            self.open_state.get_or_insert((now + INITIAL_BACKOFF, INITIAL_BACKOFF));
        }
    }

    /// Records a valid payment challenge, which clears only the unpaid failures.
    pub fn record_challenge(&mut self) {
        self.unpaid_failures = 0;
        if self.paid_failures < FAILURE_THRESHOLD {
            self.open_state = None;
        }
    }

    /// Records a successful response, which closes the circuit.
    pub fn record_success(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_on_third_failure_and_probes_with_backoff() {
        let mut breaker = CircuitBreaker::default();
        let start = Instant::now();
        for _ in 0..3 {
            assert!(breaker.allow_request(start));
            breaker.record_failure(false, start);
        }
        let probes = (0..200).filter(|second| breaker.allow_request(start + Duration::from_secs(*second)));
        assert_eq!(probes.collect::<Vec<_>>(), [2, 6, 14, 30, 62, 122, 182]);
        breaker.record_challenge();
        assert!(breaker.allow_request(start));
    }

    #[test]
    fn valid_challenge_does_not_reset_paid_failures() {
        let mut breaker = CircuitBreaker::default();
        let now = Instant::now();
        for _ in 0..3 {
            breaker.record_failure(true, now);
            breaker.record_challenge();
        }
        assert!(!breaker.allow_request(now));
        breaker.record_success();
        assert!(breaker.allow_request(now));
    }
}
