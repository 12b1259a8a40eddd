//! Session tokens, which a browser stores instead of the admin token, and the single-use login tokens in sign-in links.
//!
//! A session token is its expiry time, signed with the admin token. It is therefore valid across restarts and on every
//! proxy that has the same admin token, and rotating the admin token revokes all sessions.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use alloy_primitives::hex;
use aws_lc_rs::hmac;
use axum::{Json, extract::State};
use http::HeaderMap;
use jiff::{SignedDuration, Timestamp};
use sentinel_core::policy::SecretString;
use sentinel_util::{random, sync::lock};
use serde_json::{Value, json};

use crate::{AdminState, access, error::AdminApiError};

const SESSION_TTL: SignedDuration = SignedDuration::from_hours(7 * 24);
const LOGIN_TOKEN_TTL: Duration = Duration::from_secs(600);

/// The unredeemed login tokens, with their issue times. Each is single-use, because a link remains visible in the
/// terminal, the process list and the browser history.
#[derive(Default)]
pub(crate) struct LoginTokenStore(Mutex<Vec<(SecretString, Instant)>>);

impl AdminState {
    /// Returns a new single-use token with which a browser can create a session.
    pub fn issue_login_token(&self) -> String {
        let login_token = random::generate_hex::<16>();
        lock(&self.login_tokens.0).push((SecretString::new(&login_token), Instant::now()));
        login_token
    }
}

impl LoginTokenStore {
    /// Consumes `candidate`, and returns whether it was an unexpired login token.
    fn redeem(&self, candidate: &str) -> bool {
        let mut tokens = lock(&self.0);
        let is_match = |(token, issued_at): &(SecretString, Instant)| {
            token.matches(candidate.as_bytes()) && issued_at.elapsed() < LOGIN_TOKEN_TTL
        };
        let Some(index) = tokens.iter().position(is_match) else { return false };
        tokens.swap_remove(index);
        true
    }
}

/// Exchanges the admin token or a login token for a session token.
///
/// A session token is not accepted, because that would let a session renew itself indefinitely.
pub(crate) async fn create_session(
    State(admin): State<Arc<AdminState>>,
    headers: HeaderMap,
) -> Result<Json<Value>, AdminApiError> {
    let bearer_token = access::parse_bearer_token(&headers)?;
    let admin_token = access::load_admin_token(&admin)?;
    if !admin_token.matches(bearer_token.as_bytes()) && !admin.login_tokens.redeem(bearer_token) {
        return Err(AdminApiError::unauthorized("that is not this home's admin token"));
    }
    let expires_at = Timestamp::now() + SESSION_TTL;
    Ok(Json(json!({ "session": sign_session_token(&admin_token, expires_at.as_second()), "expires_at": expires_at })))
}

/// Returns whether `candidate` is a session token that `admin_token` signed and that has not expired at `now`.
pub(crate) fn is_valid_session(admin_token: &SecretString, candidate: &str, now: Timestamp) -> bool {
    let Some(expiry_second) = candidate.split_once('.').and_then(|(prefix, _)| prefix.parse().ok()) else {
        return false;
    };
    let expected = SecretString::new(sign_session_token(admin_token, expiry_second));
    expected.matches(candidate.as_bytes()) && now.as_second() < expiry_second
}

fn sign_session_token(admin_token: &SecretString, expiry_second: i64) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, admin_token.expose().as_bytes());
    let signature = hmac::sign(&key, format!("dashboard session until {expiry_second}").as_bytes());
    format!("{expiry_second}.{}", hex::encode(signature))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn session_is_valid_only_unmodified_unexpired_and_under_its_admin_token() {
        let to_timestamp = |second| Timestamp::from_second(second).unwrap();
        let admin_token = SecretString::new("one");
        let session = sign_session_token(&admin_token, 5000);

        assert!(is_valid_session(&admin_token, &session, to_timestamp(4999)));
        assert!(!is_valid_session(&admin_token, &session, to_timestamp(5000)));
        assert!(!is_valid_session(&SecretString::new("two"), &session, to_timestamp(0)));
        for index in 0..session.len() {
            let replacement = if &session[index..=index] == "9" { "8" } else { "9" };
            let modified = [&session[..index], replacement, &session[index + 1..]].concat();
            assert!(!is_valid_session(&admin_token, &modified, to_timestamp(0)), "{index}");
        }
    }
}
