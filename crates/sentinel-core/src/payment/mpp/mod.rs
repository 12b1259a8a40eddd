//! Parses the challenges and credentials of MPP, the Machine Payments Protocol.
//!
//! A credential echoes its challenge. The echo is unsigned: it suggests a chain and a token, and it must agree with
//! what was signed. Offers and echoes both pass through `MppRequest::parse`, so a challenge that is priced as an offer
//! is also accepted in a credential.

mod charge;
mod request;
mod session;

use base64::{Engine, engine::general_purpose::URL_SAFE_PAD_INDIFFERENT};
use jiff::Timestamp;
use sentinel_util::text::quote_untrusted;

use self::request::{MppIntent, MppRequest};
use super::{
    Payment,
    challenge::Offer,
    json::{JsonFields, StrictJson, refuse_ambiguous, refuse_malformed, refuse_unsupported},
    x402::check_payment_size,
};
use crate::{asset::AssetRegistry, refusal::Refusal};

/// The allowed values of a challenge's `header`. Clients would otherwise set any header that it names.
const CREDENTIAL_HEADERS: [&str; 2] = ["authorization", "payment-authorization"];

/// Decodes the base64url `token` that follows the `Payment` scheme in a header.
pub(super) fn decode_token(token: &[u8], assets: &AssetRegistry, recent_offers: &[Offer]) -> Result<Payment, Refusal> {
    let json = decode_base64url(check_payment_size(token)?).ok_or_else(|| refuse_malformed("it is not base64url"))?;
    decode_credential(&json, assets, recent_offers)
}

/// Decodes, verifies and prices the credential in `json`. `recent_offers` holds the offers that the host made recently.
pub fn decode_credential(json: &[u8], assets: &AssetRegistry, recent_offers: &[Offer]) -> Result<Payment, Refusal> {
    let json = StrictJson::parse(check_payment_size(json)?)?;
    let credential = JsonFields::from_json(&json, "credential")?;
    let challenge = credential.get_object("challenge")?;
    let request = MppRequest::parse(challenge, assets)?;

    let (scheme, mut signed) = match &request.intent {
        MppIntent::EvmCharge => ("charge", charge::price_evm_charge(credential, &request, recent_offers)?),
        MppIntent::TempoCharge(distribution) => {
            ("charge", charge::price_tempo_charge(credential, &request, distribution, assets)?)
        }
        MppIntent::TempoSession => ("session", session::price_session_action(credential, &request, assets)?),
    };

    let payer = format!("did:pkh:{}:{}", signed.terms.asset.network, signed.payer);
    if credential.get_optional_string("source")?.is_some_and(|source| !source.eq_ignore_ascii_case(&payer)) {
        return Err(refuse_ambiguous(format_args!("{payer} signed, but credential.source says otherwise")));
    }
    signed.details.push(("challenge_id", challenge.get_string("id")?.into()));
    Ok(signed.into_payment("mpp", None, scheme))
}

/// Prices a challenge, given as a JSON object. A session is priced as one unit, which is also its smallest deposit.
pub fn parse_offer(json: &[u8], assets: &AssetRegistry) -> Result<Offer, Refusal> {
    let json = StrictJson::parse(check_payment_size(json)?)?;
    let challenge = JsonFields::from_json(&json, "challenge")?;
    if let Some(name) = challenge.get_optional_string("header")?
        && !CREDENTIAL_HEADERS.iter().any(|allowed| name.eq_ignore_ascii_case(allowed))
    {
        return Err(refuse_unsupported(&format!("an MPP charge that is paid in the header {}", quote_untrusted(name))));
    }

    let request = MppRequest::parse(challenge, assets)?;
    let mut offer = Offer::from_terms(request.terms);
    match request.intent {
        MppIntent::EvmCharge => offer.max_timeout_seconds = get_remaining_seconds(challenge)?,
        MppIntent::TempoCharge(_) => {}
        MppIntent::TempoSession => offer.min_deposit = Some(offer.terms.atomic_amount),
    }
    Ok(offer)
}

/// Decodes URL-safe base64, with or without padding.
pub(super) fn decode_base64url(value: &[u8]) -> Option<Vec<u8>> {
    URL_SAFE_PAD_INDIFFERENT.decode(value).ok()
}

/// Returns the time until `challenge` expires, which a client signs as the deadline of an EVM authorization.
/// It is rounded down to whole minutes, so that successive challenges of one seller are equal offers.
fn get_remaining_seconds(challenge: JsonFields) -> Result<Option<u64>, Refusal> {
    let expires_at = challenge.get_optional_string("expires")?.and_then(|text| text.parse::<Timestamp>().ok());
    let minutes = expires_at.map(|expires_at| expires_at.duration_since(Timestamp::now()).as_mins());
    Ok(minutes.map(|minutes| minutes.max(0).cast_unsigned() * 60))
}
