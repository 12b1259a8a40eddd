//! Tests against recorded exchanges of the official SDKs.

use std::{fs, path::Path};

use http::HeaderMap;
use sentinel_core::{
    asset::AssetRegistry,
    payment::{challenge::Challenge, receipt::SettlementReceipt},
};
use serde_json::Value;

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol},
    x402::*,
};

/// One recorded purchase from `tests/captures`.
pub(crate) struct Capture {
    /// The name of the capture, such as `v2-upto`.
    pub name: String,
    /// The fields that the payment must decode to.
    expected_fields: Value,
    /// The request that carried the payment.
    request: Value,
    /// The response headers of the paid exchange.
    receipt: HeaderMap,
    /// The response headers of the first exchange.
    challenge: HeaderMap,
}

/// Loads every capture, sorted by name.
pub(crate) fn load_captures() -> Vec<Capture> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let json_paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
    let mut captures: Vec<_> = json_paths.map(|path| Capture::read(&path)).collect();
    captures.sort_by(|left, right| left.name.cmp(&right.name));
    assert_eq!(captures.len(), 33);
    captures
}

/// Loads the capture called `name`.
pub(crate) fn load_capture(name: &str) -> Capture {
    load_captures().into_iter().find(|capture| capture.name == name).unwrap()
}

/// Returns the name and value of each header of the recorded `message`.
fn iter_headers(message: &Value) -> impl Iterator<Item = (&str, &str)> {
    message["headers"].as_array().unwrap().iter().map(|pair| (pair[0].as_str().unwrap(), pair[1].as_str().unwrap()))
}

/// Returns the response headers of the recorded `exchange`.
fn parse_response_headers(exchange: &Value) -> HeaderMap {
    iter_headers(&exchange["response"]).map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

impl Capture {
    fn read(path: &Path) -> Self {
        let capture: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        let paid_exchange = &capture["exchanges"][capture["expect"]["paid_exchange"].as_u64().unwrap() as usize];
        Self {
            name: capture["name"].as_str().unwrap().into(),
            expected_fields: capture["expect"].clone(),
            request: paid_exchange["request"].clone(),
            receipt: parse_response_headers(paid_exchange),
            challenge: parse_response_headers(&capture["exchanges"][0]),
        }
    }

    /// Returns the name and value of the x402 or MPP payment header, if the request has one.
    fn payment_header(&self) -> Option<(&str, &str)> {
        let is_x402 = |name: &str| ["payment-signature", "x-payment"].contains(&&*name.to_lowercase());
        iter_headers(&self.request).find(|(name, value)| is_x402(name) || value.starts_with("Payment "))
    }

    /// Returns the payment as a header value, even if it was sent in an MCP message.
    pub(crate) fn payment(&self) -> String {
        let encode_from_body = || {
            encode_json_header(&serde_json::from_str::<Value>(self.body()).unwrap()["params"]["_meta"]["x402/payment"])
        };
        self.payment_header().map_or_else(encode_from_body, |(_, value)| value.to_owned())
    }

    fn body(&self) -> &str {
        self.request["body"].as_str().unwrap()
    }
}

#[test]
fn decodes_every_capture_to_expected_fields() {
    let home = TestHome::empty();
    for capture in load_captures() {
        let decoded = home.run_json(&["payments", "decode", &capture.payment()]);
        let name = &capture.name;
        for (key, expected) in capture.expected_fields.as_object().unwrap() {
            let decoded_key = match key.as_str() {
                // These fields describe the exchange and are not part of the payment.
                "transport" | "paid_exchange" | "settled_amount_atomic" | "details" => continue,
                "signed_amount_atomic" => "amount_atomic",
                "replay_key" => "nonce",
                // Tempo's token address is in lower case, while sentinel prints the EIP-55 checksum form.
                "asset" if expected.as_str().unwrap().eq_ignore_ascii_case(decoded[key].as_str().unwrap()) => continue,
                unchanged_key => unchanged_key,
            };
            assert_eq!(decoded.get(decoded_key), Some(expected), "{name}: {decoded_key}");
        }

        let mut details = decoded["details"].as_object().cloned().unwrap_or_default();
        for extension in decoded["allowances"].as_array().unwrap() {
            let key = format!("{}_allowance_atomic", extension["extension"].as_str().unwrap());
            details.insert(key, extension["amount_atomic"].clone());
        }

        let mut expected = capture.expected_fields["details"].as_object().unwrap().clone();
        expected.retain(|key, _| !["replay_key_is", "previous_cumulative_atomic"].contains(&key.as_str()));
        assert_eq!(details, expected, "{name}");

        let cents = decoded["amount_atomic"].as_str().unwrap().parse::<u64>().unwrap() / ATOMIC_UNITS_PER_CENT;
        assert_eq!(decoded["amount_usd"], format!("0.{cents:02}"), "{name}");
        assert_eq!(decoded["payer_recovered"], true, "{name}");
        assert_eq!(decoded["unpriced"].is_string(), name == "v2-permit2-erc20-approval", "{name}");
    }
}

#[test]
fn captured_challenge_contains_paid_offer() {
    let mut schemes = std::collections::BTreeSet::new();
    for Capture { name, expected_fields, challenge, .. } in load_captures() {
        let Some(header) = challenge.get("payment-required") else { continue };
        let offers = Challenge::from_header(header.as_bytes()).unwrap().list_offers(&AssetRegistry::default());
        let price =
            expected_fields["details"].get("request_price_atomic").unwrap_or(&expected_fields["signed_amount_atomic"]);
        let offer = offers.iter().flatten().find(|offer| offer.terms.atomic_amount.to_string() == *price).expect(&name);
        assert_eq!(offer.terms.pay_to, expected_fields["pay_to"], "{name}");
        assert_eq!(offer.terms.asset.address, expected_fields["asset"], "{name}");
        assert_eq!(offer.min_deposit.is_some(), expected_fields["scheme"] == "batch-settlement", "{name}");
        schemes.insert(expected_fields["scheme"].to_string());
    }
    assert_eq!(schemes.len(), 5);
}

#[test]
fn parses_transaction_and_upto_charge_from_receipt() {
    for (name, amount, has_transaction) in [
        ("v2-upto", Some("23000"), true),
        ("v2-upto-solana", Some("23000"), true),
        ("v2-upto-zero", Some("0"), true),
        ("v2-batch-deposit-then-voucher", None, false),
        ("mpp-evm-charge", None, true),
        ("mpp-tempo-charge", None, true),
    ] {
        let receipt = SettlementReceipt::from_headers(&load_capture(name).receipt).unwrap();
        assert!(receipt.is_success, "{name}");
        assert_eq!(receipt.amount.map(|amount| amount.to_string()).as_deref(), amount, "{name}");
        assert_eq!(receipt.transaction_id.is_some(), has_transaction, "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn meters_or_rejects_every_captured_payment() {
    // This `max_validity` accepts every capture except the one that is valid for ten years, whenever the test runs.
    let max_seconds = (1_900_000_000 - jiff::Timestamp::now().as_second()).max(0);
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(200, true, "goods")).await;
    // The captures come from several sellers but are all sent to one host, so its payee must be allowed to rotate.
    let rules = format!(
        "{TRUSTED_SELLER_POLICY}payments.max_validity = '{max_seconds}s'\npayments.rotating_payees = ['seller.test']"
    );
    let home = TestHome::with_policy(&rules);
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    // A channel and an unlimited allowance do not count as one payment of their amount.
    let is_single_payment =
        |capture: &Capture| !capture.name.contains("batch") && !capture.name.contains("erc20-approval");
    for capture in load_captures().into_iter().filter(is_single_payment) {
        let mut request = client.post(seller.url("seller.test/")).body(capture.body().to_owned());
        if let Some((name, value)) = capture.payment_header() {
            request = request.header(name, value);
        }
        let expected = match &*capture.name {
            "v2-exact-ten-year-expiry" => "validity_too_long",
            _ => "200",
        };
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), expected, "{}", capture.name);
    }

    assert_eq!(seller.received_requests().len(), 28);
    assert_eq!(home.get_daily_spend(), "0.59");
}
