//! Removes the offers that would be refused from a 402. A 402 with no readable terms is passed on unchanged.

mod free_access;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Response};
use sentinel_core::{
    asset::AssetRegistry,
    payment::{
        PaymentTerms,
        challenge::{Challenge, Offer},
        headers::PAYMENT_REQUIRED,
        http_auth::AuthChallenges,
    },
    policy::{EnforcementMode, Policy},
    refusal::{Refusal, RefusalCode},
};
use sentinel_ledger::RequestInfo;
use sentinel_net::transport::{copy_headers_except, encoding};

pub(super) use self::free_access::{FreeAccess, preserve_free_access};
use super::body::ResponseBody;
use crate::gate::{AdmissionController, ParsedOffers};

/// The size limit for parsing a 402 body. A larger body is forwarded unparsed, and a payment for it is still checked.
pub(super) const MAX_BODY_BYTES: usize = 1 << 20;
/// The timeout for buffering a 402 body. A slower body is forwarded unparsed.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// The headers that become invalid when the body is replaced.
const BODY_DEPENDENT_HEADERS: [&str; 6] =
    ["etag", "digest", "content-digest", "repr-digest", "content-md5", "content-encoding"];

/// Removes the offers that would be refused from the `response` to `request_info` with `query`, and fails if all would.
///
/// With `is_after_payment` it never fails, because a refusal would hide the seller's reason and tell the agent that its
/// payment was not sent.
pub(super) async fn filter_offers(
    gate: &AdmissionController,
    request_info: &Arc<RequestInfo>,
    query: Option<&str>,
    response: &mut Response<ResponseBody>,
    is_after_payment: bool,
) -> Result<(), Refusal> {
    let config = gate.policy.load_latest().await;
    let host = request_info.origin.host();
    let challenges = ParsedChallenges::from_response(response, &config.policy.assets).await;
    let offers = challenges.list_offers();
    if offers.is_empty() {
        tracing::info!(
            event = "challenge_unread", %host,
            "{host} sent a 402 with no readable terms, which was passed on.",
        );
        return Ok(());
    }

    let mut mask = match response.extensions_mut().remove() {
        Some(PreviewedOfferMask(mask)) if mask.len() == offers.len() => {
            gate.record_offers(request_info, query, offers);
            mask
        }
        _ if is_after_payment => gate.filter_offers_leniently(request_info, query, offers).await,
        _ => gate.filter_offers(request_info, query, offers).await?,
    };
    exclude_unpriced_offers(&mut mask, challenges.iter_offers(), &config.policy);
    let authentication_mask = mask.split_off(challenges.x402_offers.len());
    challenges.filter_headers(response.headers_mut(), &mask, &authentication_mask);

    let Some(body_challenge) = &challenges.body_challenge else { return Ok(()) };
    let body_offers = body_challenge.list_offers(&config.policy.assets);
    if challenges.header_challenge.is_some() && iter_terms(&body_offers).ne(iter_terms(&challenges.x402_offers)) {
        tracing::warn!(
            event = "challenge_mismatch", %host,
            "{host} states one price in its header and another in its body.",
        );
        mask = gate.filter_offers_leniently(request_info, query, body_offers.clone()).await;
        exclude_unpriced_offers(&mut mask, body_offers.iter(), &config.policy);
    }
    if mask.contains(&false) {
        let headers = response.headers_mut();
        *headers = copy_headers_except(headers, |name| BODY_DEPENDENT_HEADERS.contains(&name.as_str()));
        ResponseBody::replace_body(response, body_challenge.to_json(&mask));
    }
    Ok(())
}

/// Returns the result that [`filter_offers`] would, without requesting approval or removing any offer.
pub(super) async fn preview_offers(
    gate: &AdmissionController,
    request_info: &Arc<RequestInfo>,
    query: Option<&str>,
    response: &mut Response<ResponseBody>,
) -> Result<(), Refusal> {
    let config = gate.policy.load_latest().await;
    let offers = ParsedChallenges::from_response(response, &config.policy.assets).await.list_offers();
    if offers.is_empty() {
        return Err(RefusalCode::PaymentUnsupported.with_message("The challenge has no readable terms."));
    }
    let mask = gate.preview_offers(request_info, query, offers).await?;
    response.extensions_mut().insert(PreviewedOfferMask(mask));
    Ok(())
}

/// Whether each offer of a response may stay. It is stored in the response, so that the ledger is not queried again.
#[derive(Clone)]
struct PreviewedOfferMask(Vec<bool>);

/// All the challenges in a 402.
struct ParsedChallenges {
    header_challenge: Option<Challenge>,
    body_challenge: Option<Challenge>,
    /// The MPP and L402 challenges, in `WWW-Authenticate`.
    authentication_challenges: AuthChallenges,
    x402_offers: ParsedOffers,
    authentication_offers: ParsedOffers,
}

impl ParsedChallenges {
    async fn from_response(response: &mut Response<ResponseBody>, assets: &AssetRegistry) -> Self {
        let body_challenge = read_body(response).await.and_then(|json| Challenge::from_json(&json));
        let headers = response.headers();
        let header_challenge = headers.get(PAYMENT_REQUIRED).and_then(|value| Challenge::from_header(value.as_bytes()));
        // Clients prefer the header to the body.
        let x402_challenge = header_challenge.as_ref().or(body_challenge.as_ref());
        let authentication_challenges = AuthChallenges::from_headers(headers);
        Self {
            x402_offers: x402_challenge.map(|challenge| challenge.list_offers(assets)).unwrap_or_default(),
            authentication_offers: authentication_challenges.list_offers(assets),
            header_challenge,
            body_challenge,
            authentication_challenges,
        }
    }

    /// Returns the x402 offers, followed by the others.
    fn iter_offers(&self) -> impl Iterator<Item = &Result<Offer, Refusal>> {
        self.x402_offers.iter().chain(&self.authentication_offers)
    }

    fn list_offers(&self) -> ParsedOffers {
        self.iter_offers().cloned().collect()
    }

    /// Removes from `headers` the offers that are false in `x402_mask` and `authentication_mask`.
    fn filter_headers(&self, headers: &mut HeaderMap, x402_mask: &[bool], authentication_mask: &[bool]) {
        self.authentication_challenges.retain_offers(headers, authentication_mask);
        let Some(challenge) = &self.header_challenge else { return };
        if !x402_mask.contains(&false) {
            return;
        }
        headers.remove(PAYMENT_REQUIRED);
        // A client that supports both protocols fails on an empty x402 list, instead of paying a remaining MPP offer.
        if x402_mask.contains(&true) || !authentication_mask.contains(&true) {
            let value = HeaderValue::try_from(challenge.to_header(x402_mask)).expect("base64 is a valid header value");
            headers.insert(PAYMENT_REQUIRED, value);
        }
    }
}

/// Clears the entry in `mask` of each of `offers` that has no price, unless `policy` only monitors. Lenient filtering
/// may keep every offer, but an unpriced one could be paid in a way that the gate does not see.
fn exclude_unpriced_offers<'a>(
    mask: &mut [bool],
    offers: impl Iterator<Item = &'a Result<Offer, Refusal>>,
    policy: &Policy,
) {
    if policy.mode == EnforcementMode::Monitor {
        return;
    }
    for (is_kept, offer) in mask.iter_mut().zip(offers) {
        *is_kept &= offer.is_ok();
    }
}

/// Returns the decoded body of `response`, if it arrives within the size and time limits. The response keeps it.
async fn read_body(response: &mut Response<ResponseBody>) -> Option<Vec<u8>> {
    let body = response.body_mut().buffer_body(MAX_BODY_BYTES, BODY_TIMEOUT).await?;
    encoding::decode_body(response.headers(), &body, MAX_BODY_BYTES)
}

fn iter_terms(offers: &[Result<Offer, Refusal>]) -> impl Iterator<Item = Option<&PaymentTerms>> {
    offers.iter().map(|offer| offer.as_ref().ok().map(|offer| &offer.terms))
}
