//! Scores a seller by the outcome of one paid request. An outcome that the agent may have caused is not scored.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sentinel_core::{
    asset::Asset,
    money::Usd,
    score::{CallValue, DeliveryResult},
};
use sentinel_ledger::{LedgerState, payments::PaymentOutcome};

/// A request that its client abandons without a response counts against the seller only after this long.
const UNRESPONSIVE_SELLER_TIMEOUT: Duration = Duration::from_secs(60);

/// What a seller advertised for a payment. Only the first request with an authorization has one, so that sending the
/// authorization again cannot raise the score.
pub(crate) struct ExpectedDelivery {
    pub(crate) host: String,
    pub(crate) asset: Arc<Asset>,
    /// The amount that the payment authorizes for this request.
    pub(crate) usd: Usd,
    /// Whether the scheme is `upto`, whose receipt states the actual charge.
    pub(crate) is_metered: bool,
    /// The advertised type of the response.
    pub(crate) mime_type: Option<String>,
    /// The price in the owner's catalog.
    pub(crate) listed_price: Option<Usd>,
    /// The price in the challenge.
    pub(crate) quoted_price: Option<Usd>,
}

/// The facts about a response that affect the score and are not part of its [`PaymentOutcome`].
#[derive(Default)]
pub(crate) struct ResponseObservation {
    pub(crate) content_type: Option<String>,
    /// Whether the seller closed the connection or timed out.
    pub(crate) has_upstream_failed: bool,
    /// The time from the admission to the end of the request.
    pub(crate) elapsed: Duration,
}

impl ExpectedDelivery {
    /// Adds `outcome` and `observation` to the seller's evidence, if they are attributable to the seller.
    pub(crate) fn record_outcome(
        &self,
        state: &mut LedgerState,
        outcome: &PaymentOutcome,
        observation: &ResponseObservation,
        now: Timestamp,
    ) {
        let Some((usd, result)) = self.classify_outcome(outcome, observation) else { return };
        let value = CallValue::Paid { usd, is_testnet: self.asset.is_testnet };
        state.get_evidence_mut(&self.host).record_calls(value, result, 1, now);
    }

    /// Returns the weight and the result of the call, or `None` if it is not scored.
    fn classify_outcome(
        &self,
        outcome: &PaymentOutcome,
        observation: &ResponseObservation,
    ) -> Option<(Usd, DeliveryResult)> {
        let receipt = outcome.receipt.as_ref().filter(|receipt| receipt.is_success);
        let has_seller_failed = match outcome.status {
            None => {
                observation.has_upstream_failed
                    || (observation.elapsed >= UNRESPONSIVE_SELLER_TIMEOUT && !outcome.is_delivered)
            }
            Some(500..) => true,
            // The agent may have caused these, so they count only if the seller also settled the payment.
            Some(402 | 408 | 429) => receipt.is_some(),
            Some(200..300) => observation.has_upstream_failed,
            Some(_) => return None,
        };
        if has_seller_failed {
            return Some((self.usd, DeliveryResult::Failed));
        }
        if !outcome.is_delivered {
            return None;
        }

        // A response without a receipt may be a free page that ignored the payment.
        let charge = match receipt?.amount {
            Some(atomic_amount) if self.is_metered => self.asset.convert_to_usd(atomic_amount),
            _ => self.usd,
        };
        let content_type = observation.content_type.as_deref().unwrap_or_default();
        let result = DeliveryResult::Delivered {
            latency: Duration::from_millis(outcome.latency_ms.unwrap_or(0).into()),
            has_wrong_content_type: outcome.status != Some(204)
                && self.mime_type.as_deref().is_some_and(|advertised| !matches_content_type(content_type, advertised)),
            is_overpriced: [self.listed_price, self.quoted_price].into_iter().flatten().any(|price| charge > price),
        };
        Some((charge.min(self.usd), result))
    }
}

/// Returns whether the `actual` content type satisfies the `advertised` one, ignoring case and parameters.
fn matches_content_type(actual: &str, advertised: &str) -> bool {
    let get_essence = |media_type: &str| media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    let actual = get_essence(actual);
    let advertised = get_essence(advertised);
    let Some((main_type, subtype)) = advertised.split_once('/') else { return true };
    // The agent chooses whether a response is streamed.
    actual == "text/event-stream"
        || actual == advertised
        || main_type == "*"
        || (subtype == "*" && actual.split('/').next() == Some(main_type))
        || actual.rsplit_once('+').is_some_and(|(_, suffix)| suffix == subtype)
}

#[cfg(test)]
mod tests {
    use alloy_primitives::U256;
    use sentinel_core::{asset::AssetRegistry, payment::receipt::SettlementReceipt, testing::parse_usd};

    use super::*;

    fn classify_response(
        status: Option<u16>,
        settled_amount: Option<u64>,
        observation: &ResponseObservation,
    ) -> Option<(Usd, DeliveryResult)> {
        let expected_delivery = ExpectedDelivery {
            host: "s.test".into(),
            asset: AssetRegistry::default().iter_by_network("eip155:8453").next().unwrap().clone(),
            usd: parse_usd("0.02"),
            is_metered: true,
            mime_type: None,
            listed_price: Some(parse_usd("0.01")),
            quoted_price: None,
        };
        let receipt = settled_amount.map(|amount| SettlementReceipt {
            is_success: true,
            transaction_id: None,
            amount: Some(U256::from(amount)),
        });
        let is_delivered =
            !observation.has_upstream_failed && status.is_some_and(|status| !matches!(status, 402 | 408 | 429 | 500..));
        let outcome = PaymentOutcome { status, latency_ms: None, receipt, is_delivered };
        expected_delivery.classify_outcome(&outcome, observation)
    }

    #[test]
    fn scores_only_outcomes_that_the_seller_caused() {
        let normal = ResponseObservation::default();
        let disconnected = ResponseObservation { has_upstream_failed: true, ..ResponseObservation::default() };
        let timed_out = ResponseObservation { elapsed: UNRESPONSIVE_SELLER_TIMEOUT, ..ResponseObservation::default() };
        let failure = Some((parse_usd("0.02"), DeliveryResult::Failed));

        for status in [Some(200), Some(302), Some(400), Some(402), Some(404), Some(429), None] {
            assert_eq!(classify_response(status, None, &normal), None, "{status:?}");
        }
        assert_eq!(classify_response(Some(400), Some(1), &normal), None);
        assert_eq!(classify_response(Some(402), Some(1), &normal), failure);
        assert_eq!(classify_response(Some(503), None, &normal), failure);
        assert_eq!(classify_response(Some(200), None, &disconnected), failure);
        assert_eq!(classify_response(None, None, &disconnected), failure);
        assert_eq!(classify_response(None, None, &timed_out), failure);
    }

    #[test]
    fn weighs_metered_call_by_its_charge() {
        let build_result = |is_overpriced| DeliveryResult::Delivered {
            latency: Duration::ZERO,
            has_wrong_content_type: false,
            is_overpriced,
        };
        let classify_charge = |amount| classify_response(Some(200), Some(amount), &ResponseObservation::default());
        assert_eq!(classify_charge(1), Some((parse_usd("0.000001"), build_result(false))));
        assert_eq!(classify_charge(15_000), Some((parse_usd("0.015"), build_result(true))));
        assert_eq!(classify_charge(90_000), Some((parse_usd("0.02"), build_result(true))));
    }

    #[test]
    fn compares_content_types_without_case_or_parameters() {
        for (actual, advertised, expected) in [
            ("Application/JSON; charset=utf-8", "application/json", true),
            ("application/geo+json", "application/json", true),
            ("text/event-stream", "application/json", true),
            ("image/png", "image/*", true),
            ("text/html", "", true),
            ("text/html", "application/json", false),
            ("", "application/json", false),
        ] {
            assert_eq!(matches_content_type(actual, advertised), expected, "{actual} for {advertised}");
        }
    }
}
