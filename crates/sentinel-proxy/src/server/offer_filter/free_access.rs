//! Keeps the free alternatives of a 402 available when its offers are refused.
//!
//! A seller may let a client sign in instead of paying, to use credit or to fetch a past purchase. Replacing its 402
//! with a 403 would hide that. So the client first gets a 402 with those alternatives and no offers, and gets the 403
//! once its request shows that it has tried them.

use std::collections::BTreeMap;

use base64::prelude::*;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{AUTHORIZATION, SET_COOKIE, WWW_AUTHENTICATE},
};
use sentinel_core::{
    payment::{headers::PAYMENT_REQUIRED, http_auth::AuthChallenges, x402::decode_standard_base64},
    refusal::Refusal,
};
use sentinel_net::transport::copy_headers_except;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::{RawValue, to_raw_value};

use super::read_body;
use crate::server::{
    body::ResponseBody,
    context::RequestContext,
    error_response::{ProxyError, build_refusal_json},
};

const SIGN_IN_WITH_X: &str = "sign-in-with-x";
const EXTENSIONS_KEY: &str = "extensions";

/// A JSON object whose values are preserved byte for byte.
type SignInJsonObject = BTreeMap<String, Box<RawValue>>;

/// The free alternatives in a 402 that the request has not tried. There may be none.
#[derive(Default)]
pub(crate) struct FreeAccess {
    /// The x402 challenge in `PAYMENT-REQUIRED`, if it has a sign-in extension.
    header_challenge: Option<SignInChallenge>,
    /// The x402 challenge in the body, if it has one.
    body_challenge: Option<SignInChallenge>,
    /// The `WWW-Authenticate` challenges that ask for no payment.
    authentication_challenges: Vec<HeaderValue>,
    /// The response's `Set-Cookie` values, which a sign-in may depend on.
    cookies: Vec<HeaderValue>,
}

/// An x402 challenge with a sign-in extension.
struct SignInChallenge {
    /// The challenge, with an empty `accepts`.
    members: SignInJsonObject,
    sign_in_extensions: SignInJsonObject,
}

/// Combines the `verdict` of offer filtering on `response` with the free alternatives that the request has not tried.
///
/// # Errors
///
/// Returns the refusal in `verdict`, if there is no such alternative.
pub(in crate::server) async fn preserve_free_access(
    context: &RequestContext<'_>,
    response: &mut Response<ResponseBody>,
    verdict: Result<(), Refusal>,
) -> Result<(), Refusal> {
    let requested_free_access = context.route.as_ref().and_then(|route| route.requested_free_access.as_ref());
    match (verdict, requested_free_access) {
        (Ok(()), None) => {}
        (Ok(()), Some(free_access)) => free_access.add_to_challenge(response.headers_mut()),
        (Err(refusal), Some(free_access)) => *response = free_access.build_response(refusal)?,
        (Err(refusal), None) => {
            *response = FreeAccess::parse(&context.head.headers, response).await.build_response(refusal)?;
        }
    }
    Ok(())
}

impl FreeAccess {
    /// Returns the free alternatives in `response`, other than those for which `request_headers` has a credential.
    pub(crate) async fn parse(request_headers: &HeaderMap, response: &mut Response<ResponseBody>) -> Self {
        let parse_challenge = |json: Vec<u8>| SignInChallenge::parse(&json, request_headers);
        let body_challenge = read_body(response).await.and_then(parse_challenge);
        let headers = response.headers();
        let header_json = headers.get(PAYMENT_REQUIRED).and_then(|value| decode_standard_base64(value.as_bytes()));

        let mut authentication = HeaderMap::new();
        if !request_headers.contains_key(AUTHORIZATION) {
            authentication = copy_headers_except(headers, |name| name != WWW_AUTHENTICATE);
            // This removes every offer, because offers beyond the end of the mask are removed too.
            AuthChallenges::from_headers(headers).retain_offers(&mut authentication, &[false]);
        }
        Self {
            header_challenge: header_json.and_then(parse_challenge),
            body_challenge,
            authentication_challenges: authentication.values().cloned().collect(),
            cookies: headers.get_all(SET_COOKIE).iter().cloned().collect(),
        }
    }

    /// Returns a 402 with these alternatives, no offers, and the body and decision header of `refusal`.
    fn build_response(&self, refusal: Refusal) -> Result<Response<ResponseBody>, Refusal> {
        if self.header_challenge.is_none() && self.body_challenge.is_none() && self.authentication_challenges.is_empty()
        {
            return Err(refusal);
        }
        let refusal_members = build_refusal_json(&refusal);
        let mut response = ProxyError::Refused(refusal).into_response();
        *response.status_mut() = StatusCode::PAYMENT_REQUIRED;
        if let Some(challenge) = &self.body_challenge {
            let mut body = challenge.members.clone();
            let members = refusal_members.as_object().into_iter().flatten();
            body.extend(members.map(|(key, value)| (key.clone(), serialize_json(value))));
            ResponseBody::replace_body(&mut response, serialize_json(&body).get().to_owned());
        }
        let headers = response.headers_mut();
        if let Some(challenge) = &self.header_challenge {
            set_challenge_header(headers, &challenge.members);
        }
        for cookie in &self.cookies {
            headers.append(SET_COOKIE, cookie.clone());
        }
        self.append_authentication_challenges(headers);
        Ok(response)
    }

    /// Adds these alternatives to the `headers` of another endpoint's 402.
    fn add_to_challenge(&self, headers: &mut HeaderMap) {
        self.append_authentication_challenges(headers);
        let Some(sign_in) = self.header_challenge.as_ref().or(self.body_challenge.as_ref()) else { return };
        let json = headers.get(PAYMENT_REQUIRED).and_then(|value| decode_standard_base64(value.as_bytes()));
        let Some(mut challenge) = json.and_then(|json| serde_json::from_slice::<SignInJsonObject>(&json).ok()) else {
            return;
        };
        // The endpoint checks that a payment repeats its extensions unchanged, so they take precedence.
        let mut extensions = sign_in.sign_in_extensions.clone();
        extensions.extend(parse_extensions(&challenge));
        challenge.insert(EXTENSIONS_KEY.into(), serialize_json(&extensions));
        set_challenge_header(headers, &challenge);
    }

    fn append_authentication_challenges(&self, headers: &mut HeaderMap) {
        for challenge in &self.authentication_challenges {
            headers.append(WWW_AUTHENTICATE, challenge.clone());
        }
    }
}

impl SignInChallenge {
    /// Returns `None` unless `json` has a sign-in extension that `request_headers` does not answer. The answer to one
    /// is a header with the extension's name.
    fn parse(json: &[u8], request_headers: &HeaderMap) -> Option<Self> {
        let mut members: SignInJsonObject = serde_json::from_slice(json).ok()?;
        let mut sign_in_extensions = parse_extensions(&members);
        sign_in_extensions
            .retain(|name, extension| is_sign_in(name, extension) && !request_headers.contains_key(name.as_str()));
        if sign_in_extensions.is_empty() {
            return None;
        }
        members.insert("accepts".into(), serialize_json(&[(); 0]));
        Some(Self { members, sign_in_extensions })
    }
}

/// Returns whether `extension` is `sign-in-with-x`, or has the same form under another `name`.
fn is_sign_in(name: &str, extension: &RawValue) -> bool {
    #[derive(Deserialize)]
    struct SignInExtension {
        #[serde(rename = "supportedChains")]
        supported_chains: Vec<IgnoredAny>,
    }
    name == SIGN_IN_WITH_X
        || serde_json::from_str::<SignInExtension>(extension.get())
            .is_ok_and(|sign_in| !sign_in.supported_chains.is_empty())
}

fn parse_extensions(challenge: &SignInJsonObject) -> SignInJsonObject {
    challenge.get(EXTENSIONS_KEY).and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default()
}

fn set_challenge_header(headers: &mut HeaderMap, challenge: &SignInJsonObject) {
    let value = BASE64_STANDARD.encode(serialize_json(challenge).get());
    headers.insert(PAYMENT_REQUIRED, HeaderValue::try_from(value).expect("base64 is a valid header value"));
}

fn serialize_json(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("a JSON value with string keys can be serialized")
}
