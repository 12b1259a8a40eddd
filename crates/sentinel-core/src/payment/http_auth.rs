//! Parses the payment protocols that use HTTP authentication: `WWW-Authenticate` challenges and `Authorization`
//! credentials.
//!
//! Some of them are paid out of band before the retry, so the only way to prevent a payment is to remove the challenge.

use http::{HeaderMap, HeaderValue, header::WWW_AUTHENTICATE};
use sentinel_util::text::quote_untrusted;
use serde_json::{Map, Value};

use super::{
    challenge::Offer,
    json::{refuse_ambiguous, refuse_malformed, refuse_unsupported},
    mpp,
};
use crate::{asset::AssetRegistry, refusal::Refusal};

const MPP_AUTH_SCHEME: &str = "payment";
/// The authentication schemes that sentinel cannot price, each with its description for a refusal.
const UNSUPPORTED_AUTH_SCHEMES: [(&str, &str); 3] =
    [("l402", "an L402 payment"), ("lsat", "an L402 payment"), ("x402", "a payment in an Authorization header")];

/// The `WWW-Authenticate` challenges of a response, each with its original bytes.
pub struct AuthChallenges(Vec<Vec<u8>>);

impl AuthChallenges {
    /// Splits the `WWW-Authenticate` values in `headers` into challenges.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        // Clients join the header lines before they parse them, so one challenge may span several.
        let lines: Vec<_> = headers.get_all(WWW_AUTHENTICATE).iter().map(HeaderValue::as_bytes).collect();
        let joined = lines.join(&b", "[..]);
        let mut challenges: Vec<Vec<u8>> = Vec::new();
        for item in split_list_items(&joined).filter(|item| !trim_leading_whitespace(item).is_empty()) {
            match challenges.last_mut() {
                Some(challenge) if !has_payment_scheme(item) && is_auth_parameter(item) => {
                    challenge.extend([b",", item].concat())
                }
                _ => challenges.push(trim_leading_whitespace(item).to_vec()),
            }
        }
        Self(challenges)
    }

    /// Returns each payment challenge in order, as an offer or as the refusal that explains why it cannot be priced.
    pub fn list_offers(&self, assets: &AssetRegistry) -> Vec<Result<Offer, Refusal>> {
        let parse_offer = |challenge: &Vec<u8>| match strip_auth_scheme(challenge, MPP_AUTH_SCHEME) {
            Some(parameters) => {
                Some(convert_parameters_to_json(parameters).and_then(|json| mpp::parse_offer(json.as_bytes(), assets)))
            }
            None => describe_unsupported_scheme(challenge).map(|description| Err(refuse_unsupported(description))),
        };
        self.0.iter().filter_map(parse_offer).collect()
    }

    /// Returns the parameters of each MPP challenge as a JSON object, which is the input of [`mpp::parse_offer`].
    pub(super) fn list_mpp_parameters(&self) -> Vec<Result<String, Refusal>> {
        self.0
            .iter()
            .filter_map(|challenge| strip_auth_scheme(challenge, MPP_AUTH_SCHEME))
            .map(convert_parameters_to_json)
            .collect()
    }

    /// Removes from `headers` the offers whose index in `keep_mask` is false. A challenge that requests no payment is
    /// always retained.
    pub fn retain_offers(&self, headers: &mut HeaderMap, keep_mask: &[bool]) {
        if !keep_mask.contains(&false) {
            return;
        }
        headers.remove(WWW_AUTHENTICATE);
        let mut keep_mask = keep_mask.iter();
        for challenge in &self.0 {
            if !has_payment_scheme(challenge) || keep_mask.next() == Some(&true) {
                let value = HeaderValue::from_bytes(challenge).expect("a challenge consists of valid header bytes");
                headers.append(WWW_AUTHENTICATE, value);
            }
        }
    }
}

/// Returns the token after the `Payment` scheme, if the header `value` is an MPP credential.
pub(super) fn extract_mpp_token(value: &[u8]) -> Option<&[u8]> {
    strip_auth_scheme(value, MPP_AUTH_SCHEME)
}

/// Returns whether the `Authorization` header `value` is an MPP credential. Fails if it contains any other payment, or
/// an MPP credential after another credential.
pub(super) fn has_mpp_credential(value: &[u8]) -> Result<bool, Refusal> {
    if let Some(description) = split_list_items(value).find_map(describe_unsupported_scheme) {
        return Err(refuse_unsupported(description));
    }
    // The reference server splits at every comma, quoted or not. In base64, a JSON object begins with `e`.
    let mut pieces = value.split(|byte| *byte == b',').skip(1);
    if split_list_items(value).skip(1).any(has_payment_scheme)
        || pieces.any(|piece| extract_mpp_token(piece).is_some_and(|token| token.starts_with(b"e")))
    {
        return Err(refuse_ambiguous("an MPP credential shares its header with another"));
    }
    Ok(extract_mpp_token(value).is_some())
}

/// Converts the `parameters` of a challenge to a JSON object. Fails if one is malformed or duplicated.
fn convert_parameters_to_json(parameters: &[u8]) -> Result<String, Refusal> {
    let mut object = Map::new();
    for item in split_list_items(parameters) {
        let item = String::from_utf8_lossy(item);
        let build_error =
            || refuse_malformed(format_args!("its challenge has the parameter {}", quote_untrusted(&item)));
        let (name, value) = item.split_once('=').ok_or_else(build_error)?;
        let name = name.trim_ascii().to_ascii_lowercase();
        let value = value.trim_ascii();
        // Escapes are not decoded: no value that sentinel uses may contain one, and clients decode them differently.
        let value = match value.strip_prefix('"').and_then(|value| value.strip_suffix('"')) {
            Some(inner) if !inner.replace("\\\\", "").replace("\\\"", "").contains('"') => inner,
            None if value.bytes().all(|byte| is_token_byte(byte) || byte == b'=') => value,
            _ => return Err(build_error()),
        };
        if !name.bytes().all(is_token_byte) {
            return Err(build_error());
        }
        if object.insert(name.clone(), value.into()).is_some() {
            return Err(refuse_ambiguous(format_args!(
                "the parameter {} appears twice in its challenge",
                quote_untrusted(&name)
            )));
        }
    }
    Ok(Value::Object(object).to_string())
}

/// Splits `value` at each comma that is outside a quoted string.
fn split_list_items(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut in_quotes = false;
    let mut is_escaped = false;
    value.split(move |byte| {
        in_quotes ^= *byte == b'"' && !is_escaped;
        is_escaped = in_quotes && !is_escaped && *byte == b'\\';
        *byte == b',' && !in_quotes
    })
}

fn has_payment_scheme(item: &[u8]) -> bool {
    extract_mpp_token(item).is_some() || describe_unsupported_scheme(item).is_some()
}

fn describe_unsupported_scheme(item: &[u8]) -> Option<&'static str> {
    UNSUPPORTED_AUTH_SCHEMES
        .iter()
        .find_map(|(scheme, description)| strip_auth_scheme(item, scheme).map(|_| *description))
}

/// Returns whether `item` has the form `name=value`, and so continues the previous challenge.
fn is_auth_parameter(item: &[u8]) -> bool {
    let item = trim_leading_whitespace(item);
    let name_length = item.iter().take_while(|byte| is_token_byte(**byte)).count();
    trim_leading_whitespace(&item[name_length..]).starts_with(b"=")
}

/// Returns the rest of `item` if its first word is `scheme`, compared case-insensitively.
fn strip_auth_scheme<'a>(item: &'a [u8], scheme: &str) -> Option<&'a [u8]> {
    let (word, rest) = trim_leading_whitespace(item).split_at_checked(scheme.len())?;
    let is_match = word.eq_ignore_ascii_case(scheme.as_bytes()) && rest.first().is_none_or(is_whitespace);
    is_match.then(|| trim_leading_whitespace(rest))
}

fn trim_leading_whitespace(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|byte| is_whitespace(byte)).count()..]
}

/// Returns whether `byte` is white space to JavaScript, which decodes a header as Latin-1 and includes the no-break
/// space.
fn is_whitespace(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || *byte == 0xa0
}

/// Returns whether `byte` is a `tchar` (RFC 9110, section 5.6.2).
fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}
