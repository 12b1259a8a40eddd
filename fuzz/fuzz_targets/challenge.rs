//! Fuzzes the parsers of seller responses: x402 challenges, `WWW-Authenticate` headers and settlement receipts.
//! A filtered challenge contains exactly the retained offers.

#![no_main]

use http::{HeaderMap, HeaderValue, header::WWW_AUTHENTICATE};
use sentinel_core::{
    asset::AssetRegistry,
    payment::{challenge::Challenge, http_auth::AuthChallenges, mpp, receipt::SettlementReceipt},
};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let assets = AssetRegistry::default();
    check_x402_filtering(data, &assets);
    check_auth_filtering(data, &assets);
    assert!(mpp::parse_offer(data, &assets).iter().all(|offer| offer.terms.asset.network.starts_with("eip155:")));

    let receipts = [SettlementReceipt::from_x402(data), SettlementReceipt::from_mpp(data)];
    for transaction_id in receipts.into_iter().filter_map(|receipt| receipt?.transaction_id) {
        assert!(transaction_id.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    }
});

/// Parses `data` as an x402 challenge, removes the invalid offers, and asserts that exactly the valid ones remain.
fn check_x402_filtering(data: &[u8], assets: &AssetRegistry) {
    let Some(challenge) = Challenge::from_json(data).or_else(|| Challenge::from_header(data)) else { return };
    let mut offers = challenge.list_offers(assets);
    let keep_mask: Vec<_> = offers.iter().map(Result::is_ok).collect();
    let filtered = Challenge::from_json(&challenge.to_json(&keep_mask));

    offers.retain(Result::is_ok);
    assert_eq!(filtered.map_or(Vec::new(), |filtered| filtered.list_offers(assets)), offers);
}

/// Parses each line of `data` as a `WWW-Authenticate` header, removes the invalid offers, and asserts that exactly the
/// valid ones remain.
fn check_auth_filtering(data: &[u8], assets: &AssetRegistry) {
    let values = data.split(|byte| *byte == b'\n').filter_map(|line| HeaderValue::from_bytes(line).ok());
    let mut headers: HeaderMap = values.map(|value| (WWW_AUTHENTICATE, value)).collect();
    let challenges = AuthChallenges::from_headers(&headers);
    let mut offers = challenges.list_offers(assets);
    let keep_mask: Vec<_> = offers.iter().map(Result::is_ok).collect();
    challenges.retain_offers(&mut headers, &keep_mask);

    offers.retain(Result::is_ok);
    assert_eq!(AuthChallenges::from_headers(&headers).list_offers(assets), offers);
}
